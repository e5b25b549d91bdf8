"""The Flax layers, against Flax's own and in sparse training."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    Promise,
    assert_close,
    assert_equal,
    bad_index,
    f32,
    grad_of_sum,
    i32,
    random_ids,
    random_values,
)

from .reference_optimizers import train_on_squared_error
from .training import assert_tracks, each_mechanism, is_row_grad, optimizer, regression

# Flax imports private names from JAX, so it may not load with a JAX that is newer than it is.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

from jax_aclnn.nnx import Embed, EmbedBag  # noqa: E402

IDS = i32([[4, 1, 1], [0, 2, 4]])

each_layer = pytest.mark.parametrize("layer_type", [Embed, EmbedBag])


def build(layer_type, seed=0, rows=5, **options):
    return layer_type(rows, 3, rngs=nnx.Rngs(seed), **options)


def halve(arrays, dtype, inexact=True):
    return tuple(x / 2 for x in arrays)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": BFLOAT16},
        {"param_dtype": BFLOAT16},
        {"embedding_init": nnx.initializers.constant(3)},
        {"promote_dtype": halve},
        {"embedding_metadata": {"role": "users"}},
    ],
    ids=lambda options: "-".join(options),
)
def test_embed_equals_the_layer_of_flax(options):
    ours, theirs = (build(layer_type, **options) for layer_type in (Embed, nnx.Embed))
    query = f32([[1, 2, 3]])
    assert isinstance(ours, nnx.Embed)
    assert_equal(nnx.state(ours), nnx.state(theirs))
    assert_equal((ours(IDS), ours.attend(query)), (theirs(IDS), theirs.attend(query)))


@each_layer
def test_a_layer_draws_the_random_numbers_of_flax(layer_type):
    def two_tables(first_type):
        rngs = nnx.Rngs(0)
        return [kind(5, 3, rngs=rngs).embedding[...] for kind in (first_type, nnx.Embed)]

    assert_equal(two_tables(layer_type), two_tables(nnx.Embed))


@each_layer
def test_the_stored_layout_is_one_table_named_embedding(layer_type):
    stored = nnx.to_pure_dict(nnx.state(build(layer_type)))
    assert jax.tree.map(jnp.shape, stored) == {"embedding": (5, 3)}


@each_layer
def test_a_checkpoint_of_flax_loads(layer_type):
    theirs, ours = build(nnx.Embed, seed=1), build(layer_type)
    stored = flax.serialization.to_bytes(nnx.to_pure_dict(nnx.state(theirs)))
    nnx.update(ours, flax.serialization.from_bytes(nnx.to_pure_dict(nnx.state(ours)), stored))
    assert_equal(nnx.state(ours), nnx.state(theirs))


@each_layer
@pytest.mark.needs(Promise.RAISES)
def test_a_negative_id_raises_by_default(backend, layer_type):
    op = "embedding" if layer_type is Embed else "embedding_bag"
    with bad_index(op, -1, "(0, 1)", 5):
        build(layer_type)([[0, -1]]).block_until_ready()


def test_wrap_reads_negative_ids_as_flax_does():
    assert_equal(build(Embed, out_of_range="wrap")(-IDS), build(nnx.Embed)(-IDS))


def test_the_padding_row_of_embed_gets_no_gradient():
    grads = grad_of_sum(lambda layer: layer(IDS))(build(Embed, padding_idx=1))
    assert_equal(grads.embedding[...][:, 0], f32([1, 0, 1, 0, 2]))


def test_out_sharding_places_the_rows():
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        spec = PartitionSpec(None, None, "x")
        ours, theirs = (build(kind)(jnp.asarray(IDS), spec) for kind in (Embed, nnx.Embed))
    assert ours.sharding.spec == spec
    assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({"mode": "max", "padding_idx": 4}, {}),
        ({"out_of_range": "ignore"}, {"indices": IDS - 1}),
        ({"mode": "sum"}, {"per_sample_weights": f32(IDS)}),
        ({"include_last_offset": True}, {"indices": IDS.ravel(), "offsets": i32([0, 1, 4])}),
    ],
)
def test_embed_bag_matches_the_reference(options, arguments):
    layer, arguments = build(EmbedBag, **options), dict(arguments)
    ids = arguments.pop("indices", IDS)
    table = np.asarray(layer.embedding[...])
    assert_close(
        layer(ids, **arguments), reference.embedding_bag(table, ids, **options, **arguments)
    )


def test_embed_bag_takes_weights_of_its_result_dtype():
    layer = build(EmbedBag, mode="sum", dtype=BFLOAT16)
    table = np.asarray(layer.embedding[...])
    expected = reference.embedding_bag(table, IDS, mode="sum", per_sample_weights=f32(IDS))
    assert_close(layer(IDS, per_sample_weights=IDS.astype(BFLOAT16)), expected.astype(BFLOAT16))


@each_layer
def test_the_gradient_is_sparse_although_the_result_is_cast(layer_type):
    def loss(layer):
        return jnp.sin(layer(IDS).astype(np.float32)).sum()

    layer = build(layer_type, dtype=BFLOAT16)
    grad = jax.jit(ja.sparse.grad(loss))(layer).embedding.get_value()
    assert is_row_grad(grad)
    assert_close(grad.to_dense(), jax.jit(jax.grad(loss))(layer).embedding[...])


@each_mechanism
def test_nnx_optimizer_trains_a_table(rng, name):
    @nnx.jit
    def step(layer, opt, ids, targets):
        grads = ja.sparse.grad(lambda layer: ((layer(ids) - targets) ** 2).sum() / 2)(layer)
        opt.update(layer, grads)

    table, batches = regression(rng, 4)
    layer = Embed(*table.shape, embedding_init=nnx.initializers.constant(table), rngs=nnx.Rngs(0))
    opt = nnx.Optimizer(layer, optimizer(name), wrt=nnx.Param)
    for batch in batches:
        step(layer, opt, *batch)
    assert_tracks(layer.embedding[...], train_on_squared_error(name, table, batches).param)


class Recommender(nnx.Module):
    def __init__(self, rows, rngs):
        self.users = Embed(rows, 8, rngs=rngs)
        self.history = EmbedBag(rows, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, users, history):
        return self.head(self.dropout(self.users(users) + self.history(history)))[:, 0]


def recommender(rows):
    model = Recommender(rows, nnx.Rngs(0))
    labels = nnx.map_state(
        lambda path, _: "table" if path[-1] == "embedding" else "dense", nnx.state(model, nnx.Param)
    )
    parts = {"table": ja.optim.rowwise_adagrad(0.1), "dense": optax.adam(0.05)}
    return model, nnx.Optimizer(model, optax.partition(parts, labels), wrt=nnx.Param)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, opt, users, history, targets):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        value = ((model(users, history) - targets) ** 2).mean()
        return value, nnx.state(model, nnx.Not(nnx.Param))

    (value, rest), grads = ja.sparse.value_and_grad(loss, has_aux=True)(params)
    nnx.update(model, rest)
    opt.update(model, grads)
    return value


def ratings(rng):
    return random_ids(rng, 16, 50), random_ids(rng, (16, 3), 50), random_values(rng, 16)


def test_a_model_with_dense_layers_and_dropout_learns(rng):
    (model, opt), batch = recommender(60), ratings(rng)
    unseen = np.array(model.users.embedding[50:])
    losses = [train_step(model, opt, *batch) for _ in range(30)]
    assert losses[-1] < losses[0] / 4
    assert model.dropout.rngs.count[...] == 30
    assert_equal(model.users.embedding[50:], unseen)


def test_a_step_of_that_model_holds_no_copy_of_a_table(rng):
    rows = 50_000
    memory = train_step.lower(*recommender(rows), *ratings(rng)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < rows
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < rows


def test_the_weights_of_a_half_bag_keep_their_precision():
    layer = EmbedBag(2, 1, mode="sum", param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.embedding[...] = jnp.ones((2, 1), jnp.bfloat16)
    pooled = layer(np.int32([[0, 1]]), per_sample_weights=np.float32([[1.001, -1]]))
    assert pooled.item() == pytest.approx(0.001, rel=0.01)
