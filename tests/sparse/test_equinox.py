"""The Equinox layers, against Equinox's own and in sparse training."""

import io
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
    refused,
)

from . import recurrent

# Equinox imports private names from JAX, so it may not load with a JAX that is newer than it is.
eqx = pytest.importorskip("equinox", exc_type=ImportError)

from jax_aclnn.equinox import Embedding, EmbeddingBag  # noqa: E402

IDS = i32([[4, 1, 1], [0, 2, 4]])
TABLE = f32(np.arange(15).reshape(5, 3) % 7)

each_layer = pytest.mark.parametrize("layer_type", [Embedding, EmbeddingBag])


def build(layer_type, seed=0, **options):
    return layer_type(5, 3, key=jax.random.key(seed), **options)


def holding(layer_type, **options):
    return layer_type(weight=jnp.asarray(TABLE), **options)


@each_layer
@pytest.mark.parametrize("arguments", [(5, 3), (5, 3, None, BFLOAT16), (None, None, TABLE)])
def test_a_layer_takes_the_arguments_and_has_the_values_of_equinox(layer_type, arguments):
    ours, theirs = (
        kind(*arguments, key=jax.random.key(1)) for kind in (layer_type, eqx.nn.Embedding)
    )
    assert_equal(ours.weight, theirs.weight)
    assert (ours.num_embeddings, ours.embedding_size) == (5, 3)


def test_embedding_reads_what_equinox_does_with_or_without_vmap():
    ours, theirs = holding(Embedding), holding(eqx.nn.Embedding)
    expected = jax.vmap(jax.vmap(theirs))(IDS)
    assert isinstance(ours, eqx.nn.Embedding)
    assert_equal(ours(4, key=None), theirs(4))
    assert_equal((ours(IDS), jax.vmap(jax.vmap(ours))(IDS)), (expected, expected))


@each_layer
def test_the_stored_layout_is_one_leaf_named_weight(layer_type):
    leaves = jax.tree.leaves_with_path(build(layer_type, padding_idx=1))
    assert [(jax.tree_util.keystr(path), x.shape) for path, x in leaves] == [(".weight", (5, 3))]


@each_layer
def test_checkpoints_load_both_ways(layer_type):
    ours, theirs = build(layer_type, padding_idx=1), build(eqx.nn.Embedding, seed=1)
    for saved, like in (ours, theirs), (theirs, ours):
        file = io.BytesIO()
        eqx.tree_serialise_leaves(file, (saved, 7))
        file.seek(0)
        loaded, following = eqx.tree_deserialise_leaves(file, (like, 0))
        assert_equal(loaded.weight, saved.weight)
        assert following == 7


@each_layer
@pytest.mark.needs(Promise.RAISES)
def test_a_negative_id_raises_by_default(backend, layer_type):
    op = "embedding" if layer_type is Embedding else "embedding_bag"
    with bad_index(op, -1, "(0, 1)", 5):
        holding(layer_type)([[0, -1]]).block_until_ready()


def test_wrap_reads_negative_ids_as_equinox_does():
    assert_equal(holding(Embedding, out_of_range="wrap")(-2), holding(eqx.nn.Embedding)(-2))


def test_the_padding_row_of_embedding_gets_no_gradient():
    grads = grad_of_sum(lambda layer: layer(IDS))(holding(Embedding, padding_idx=1))
    assert_equal(grads.weight[:, 0], f32([1, 0, 1, 0, 2]))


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
def test_embedding_bag_matches_the_reference(options, arguments):
    arguments = dict(arguments)
    ids = arguments.pop("indices", IDS)
    assert_close(
        holding(EmbeddingBag, **options)(ids, **arguments),
        reference.embedding_bag(TABLE, ids, **options, **arguments),
    )


def test_flat_ids_without_offsets_are_one_bag():
    def pooled(ids):
        return layer(ids, per_sample_weights=ids)

    layer = holding(EmbeddingBag, mode="sum")
    expected = reference.embedding_bag(TABLE, IDS, mode="sum", per_sample_weights=f32(IDS))
    assert_equal(jax.vmap(pooled)(IDS), expected)
    assert_equal((pooled(IDS[0]), pooled(IDS[0].tolist())), (expected[0], expected[0]))


def test_one_bag_is_checked_as_many_are():
    layer = holding(EmbeddingBag, mode="sum", out_of_range="ignore")
    with refused("embedding_bag", "truncate"):
        layer(np.array([2**32 + 1, 2]))
    with refused("embedding_bag", "mask"):
        layer(np.ma.array([0, 1], mask=[0, 1]))


def test_bag_weights_are_not_rounded_to_a_half_table():
    layer = EmbeddingBag(weight=jnp.ones((5, 3), BFLOAT16), mode="sum")
    assert_equal(layer([0, 1], per_sample_weights=[257, -256]), np.ones(3, BFLOAT16))


def test_a_sparse_gradient_survives_the_filters_of_equinox():
    def loss(model):
        return jax.vmap(model)(IDS).sum()

    model = eqx.nn.Sequential([holding(EmbeddingBag, mode="sum")])
    grads = eqx.filter_jit(ja.sparse.grad(loss, strict=True))(model)
    grads = eqx.combine(*eqx.partition(grads, eqx.is_inexact_array))
    assert_equal(grads.layers[0].weight.to_dense()[:, 0], f32([1, 2, 1, 0, 2]))
    # The manual says so, and gives ja.optim.apply_updates instead.
    with pytest.raises(ValueError, match="RowGrad"):
        eqx.apply_updates(model, grads)


class Recurrent(eqx.Module):
    embed: eqx.nn.Embedding
    mix: eqx.nn.Linear
    activation: Callable = jnp.tanh
    gain: float = 0.5

    def __call__(self, tokens):
        def cell(hidden, token):
            return self.activation(self.embed(token) + self.gain * self.mix(hidden)), None

        return jax.lax.scan(cell, jnp.zeros(recurrent.WIDTH, BFLOAT16), tokens)[0]


def arrays_of(model):
    return eqx.filter(model, eqx.is_inexact_array)


def loss_of(model):
    """Mixed precision as Equinox users write it: the whole model is cast."""
    static = eqx.filter(model, eqx.is_inexact_array, inverse=True)

    def loss(params, tokens, targets):
        model = eqx.combine(jax.tree.map(lambda x: x.astype(BFLOAT16), params), static)
        return recurrent.squared_error(jax.vmap(model, 1)(tokens), targets)

    return loss


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_a_recurrent_model_trains_as_a_dense_one_does_and_copies_no_table(rng, dtype):
    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, state):
        updates, state = recurrent.scaled_updates(loss_of(model), arrays_of(model), state, *batch)
        return ja.optim.apply_updates(model, updates), state

    width, key, batches = recurrent.WIDTH, jax.random.key(0), recurrent.batches(rng)
    table = jnp.asarray(rng.normal(0, 0.3, (recurrent.ROWS, width)), dtype)
    mix = eqx.nn.Linear(width, width, dtype=dtype, key=key)
    ours, theirs = (Recurrent(kind(weight=table), mix) for kind in (Embedding, eqx.nn.Embedding))
    expected = recurrent.dense_training(loss_of(theirs), arrays_of(theirs), batches)
    batch = tuple(map(jnp.asarray, (recurrent.SCALES[0], *batches[0])))
    compiled = step.lower(batch, ours, recurrent.OPTIMIZER.init(arrays_of(ours))).compile()
    recurrent.check_training(compiled, ours, batches, expected, arrays_of)
    recurrent.assert_copies_no_table(compiled.compiled)
