"""The Linen layers, against Flax's own and in sparse training."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_aclnn as ja
import reference
from helpers import BFLOAT16, Promise, assert_close, assert_equal, bad_index, f32, grad_of_sum, i32

from . import recurrent
from .training import is_row_grad

# Flax imports private names from JAX, so it may not load with a JAX that is newer than it is.
nn = pytest.importorskip("flax.linen", exc_type=ImportError)

from jax_aclnn.linen import Embed, EmbedBag  # noqa: E402

IDS = i32([[4, 1, 1], [0, 2, 4]])
TABLE = f32(np.arange(15).reshape(5, 3) % 7)
VARIABLES = {"params": {"embedding": TABLE}}

each_layer = pytest.mark.parametrize("layer_type", [Embed, EmbedBag])


def init(layer, seed=0):
    return layer.init(jax.random.key(seed), IDS)


def halve(*arrays, dtype, inexact=True):
    return [x / 2 for x in arrays]


each_option = pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": BFLOAT16},
        {"param_dtype": BFLOAT16},
        {"embedding_init": nn.initializers.constant(3)},
        {"embedding_init": nn.with_partitioning(nn.initializers.constant(3), ("x", None))},
        {"promote_dtype": halve},
    ],
    ids=["default", "dtype", "param_dtype", "embedding_init", "boxed", "promote_dtype"],
)


@each_option
def test_embed_equals_the_layer_of_flax(options):
    def outcome(layer):
        variables = init(layer)
        attended = layer.apply(variables, f32([[1, 2, 3]]), method="attend")
        return variables, layer.apply(variables, IDS), attended

    assert issubclass(Embed, nn.Embed)
    assert_equal(outcome(Embed(5, 3, **options)), outcome(nn.Embed(5, 3, **options)))


@each_option
def test_bags_of_one_id_equal_the_layer_of_flax(options):
    ours, theirs = EmbedBag(5, 3, **options), nn.Embed(5, 3, **options)
    variables = init(ours)
    assert_equal(variables, init(theirs))
    assert_equal(ours.apply(variables, IDS[..., None]), theirs.apply(variables, IDS))


def test_an_unnamed_embed_has_the_name_and_the_values_that_flax_gives():
    class Model(nn.Module):
        layer_type: type

        @nn.compact
        def __call__(self, ids):
            return self.layer_type(5, 3)(ids) + self.layer_type(5, 3)(ids)

    assert_equal(init(Model(Embed)), init(Model(nn.Embed)))


@each_layer
def test_the_stored_layout_is_one_table_named_embedding(layer_type):
    variables = init(layer_type(5, 3, padding_idx=1))
    assert jax.tree.map(jnp.shape, variables) == {"params": {"embedding": (5, 3)}}


@each_layer
def test_checkpoints_load_both_ways(layer_type):
    for writer, reader in (nn.Embed, layer_type), (layer_type, nn.Embed):
        saved = init(writer(5, 3), seed=1)
        stored = flax.serialization.to_bytes(saved)
        assert_equal(flax.serialization.from_bytes(init(reader(5, 3)), stored), saved)


@each_layer
@pytest.mark.needs(Promise.RAISES)
def test_a_negative_id_raises_by_default(backend, layer_type):
    op = "embedding" if layer_type is Embed else "embedding_bag"
    with bad_index(op, -1, "(0, 1)", 5):
        layer_type(5, 3).apply(VARIABLES, [[0, -1]]).block_until_ready()


def test_wrap_reads_negative_ids_as_flax_does():
    ours, theirs = Embed(5, 3, out_of_range="wrap"), nn.Embed(5, 3)
    assert_equal(ours.apply(VARIABLES, -IDS), theirs.apply(VARIABLES, -IDS))


def test_the_padding_row_of_embed_gets_no_gradient():
    grads = grad_of_sum(lambda variables: Embed(5, 3, padding_idx=1).apply(variables, IDS))
    assert_equal(grads(VARIABLES)["params"]["embedding"][:, 0], f32([1, 0, 1, 0, 2]))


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
    arguments = dict(arguments)
    ids = arguments.pop("indices", IDS)
    assert_close(
        EmbedBag(5, 3, **options).apply(VARIABLES, ids, **arguments),
        reference.embedding_bag(TABLE, ids, **options, **arguments),
    )


@pytest.mark.parametrize(
    ("table_dtype", "weights"), [(BFLOAT16, f32([[257, -256]])), (np.float32, [[3, -2]])]
)
def test_bag_weights_are_cast_but_not_to_a_half_type(table_dtype, weights):
    variables = {"params": {"embedding": np.ones((5, 3), table_dtype)}}
    pooled = EmbedBag(5, 3, mode="sum").apply(variables, [[0, 1]], per_sample_weights=weights)
    assert_equal(pooled, np.ones((1, 3), table_dtype))


@each_layer
def test_a_boxed_table_whose_rows_are_cast_gets_a_boxed_sparse_gradient(layer_type):
    def loss(variables):
        return jnp.sin(layer.apply(variables, IDS).astype(np.float32)).sum()

    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    boxed = nn.with_partitioning(nn.initializers.constant(TABLE), ("x", None), mesh)
    layer = layer_type(5, 3, dtype=BFLOAT16, embedding_init=boxed)
    variables = init(layer)
    grad, dense = (
        jax.jit(differentiate(loss))(variables)["params"]["embedding"]
        for differentiate in (ja.sparse.grad, jax.grad)
    )
    assert grad.names == ("x", None) and is_row_grad(grad.value)
    assert_close(grad.value.to_dense(), dense.value)


def test_strict_names_a_table_that_attend_reads():
    def loss(variables):
        return Embed(5, 3).apply(variables, method=lambda layer: layer.attend(layer(IDS))).sum()

    with pytest.raises(ValueError, match=r"\['params'\]\['embedding'\] is looked up"):
        jax.jit(ja.sparse.grad(loss, strict=True))(VARIABLES)


class Cell(nn.Module):
    layer_type: type
    param_dtype: np.dtype

    @nn.compact
    def __call__(self, hidden, tokens):
        dtypes = {"dtype": BFLOAT16, "param_dtype": self.param_dtype}
        rows = self.layer_type(recurrent.ROWS, recurrent.WIDTH, **dtypes)(tokens)
        return jnp.tanh(rows + nn.Dense(recurrent.WIDTH, **dtypes)(hidden) / 2), None


@pytest.mark.parametrize("param_dtype", [BFLOAT16, np.float32])
def test_a_recurrent_model_trains_as_a_dense_one_does_and_copies_no_table(rng, param_dtype):
    scanned = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})
    hidden, batches = jnp.zeros((3, recurrent.WIDTH), BFLOAT16), recurrent.batches(rng)

    def loss_with(layer_type):
        model = scanned(layer_type, param_dtype)
        return lambda variables, tokens, targets: recurrent.squared_error(
            model.apply(variables, hidden, tokens)[0], targets
        )

    def step(batch, variables, state):
        updates, state = recurrent.scaled_updates(loss_with(Embed), variables, state, *batch)
        return ja.optim.apply_updates(variables, updates), state

    variables = jax.jit(scanned(Embed, param_dtype).init)(jax.random.key(0), hidden, batches[0][0])
    expected = recurrent.dense_training(loss_with(nn.Embed), variables, batches)
    arguments = (recurrent.SCALES[0], *batches[0]), variables, recurrent.OPTIMIZER.init(variables)
    compiled = jax.jit(step, donate_argnums=(1, 2)).lower(*arguments).compile()
    recurrent.check_training(compiled, variables, batches, expected)
    recurrent.assert_copies_no_table(compiled)
