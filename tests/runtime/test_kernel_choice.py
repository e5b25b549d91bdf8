"""Which calls `auto` gives to a kernel, and which to XLA."""

import jax
import jax.numpy as jnp
import pytest

import jax_aclnn as ja
from helpers import assert_same_bits, bad_index, random_ids, random_values

LARGE = jax.ShapeDtypeStruct((2048, 1024), "float32")


def uses_a_kernel(function, *args):
    return "@jax_aclnn_" in jax.jit(function).lower(*args).as_text()


def halves(x):
    return ja.split(x, 512, 1)


def mixed(x):
    return ja.lerp(x, x, 0.25)


@pytest.mark.parametrize("op", [mixed, lambda x: halves(x)[0], jax.jit(mixed)])
@pytest.mark.parametrize(
    ("around", "expected"),
    [
        (lambda op, x: op(x), True),
        (lambda op, x: op(x).ravel(), True),
        (lambda op, x: op(x @ x[:1024]) @ jnp.ones((op(x).shape[1], 2)), True),
        (lambda op, x: op(x[:8]), False),
        (lambda op, x: op(jnp.tanh(x)), False),
        (lambda op, x: op(jax.nn.relu(x)), False),
        (lambda op, x: jax.nn.silu(op(x)), False),
        (lambda op, x: op(x).ravel().sum(), False),
    ],
    ids=["alone", "view", "products", "small", "before", "in a call", "after", "sum"],
)
def test_lerp_and_split_fuse_if_they_have_neighbours(op, around, expected):
    jax.clear_caches()  # JAX lowers a `jit` once, for its first caller.
    assert uses_a_kernel(lambda x: around(op, x), LARGE) == expected


def write(op):
    return lambda x, ids, **mode: op(x, 0, ids, x[: len(ids)], **mode)


def each_column(op):
    return lambda x, ids, **mode: op(x, jnp.tile(ids[:, None], 16), **mode)


BY_ID = {
    "embedding": ja.embedding,
    "gather": each_column(lambda x, ids, **mode: ja.gather(x, 0, ids, **mode)),
    "index_add": write(ja.index_add),
    "scatter_add": each_column(write(ja.scatter_add)),
}


@pytest.mark.parametrize("name", BY_ID)
def test_only_a_tiny_unchecked_call_goes_to_xla_and_keeps_its_bits(rng, name):
    def unchecked(x, ids):
        return BY_ID[name](x, ids, out_of_range="ignore")

    x, ids = random_values(rng, (30, 16)), random_ids(rng, 30, 4, stray=True)
    assert uses_a_kernel(BY_ID[name], x, ids)
    assert uses_a_kernel(unchecked, x.repeat(5000, 0), ids.repeat(5000))
    assert not uses_a_kernel(unchecked, x, ids)
    with ja.backend("cpu"):
        expected = unchecked(x, ids)
    assert_same_bits(unchecked(x, ids), expected)


@pytest.mark.parametrize(
    "total",
    [
        lambda x, ids: ja.embedding_bag(x, ids[None], out_of_range="ignore"),
        lambda x, ids: ja.segment_reduce(x, ids, 4, out_of_range="ignore") + x,
        lambda x, ids: ja.aggregate(x, ids, ids, 4, out_of_range="ignore"),
    ],
    ids=["bag", "segments", "edges"],
)
def test_a_sum_that_xla_might_reorder_keeps_its_kernel(total):
    assert uses_a_kernel(total, jnp.ones((4, 2)), jnp.arange(4))


def test_a_few_rows_of_a_computed_table_go_to_xla_and_still_raise():
    def read(table, ids):
        return ja.embedding(jnp.tanh(table), ids)

    table, ids = jnp.ones((1000, 16)), jnp.arange(2000)
    few, many = (jax.jit(read).lower(table, own).as_text() for own in (ids[:100], ids))
    assert "@jax_aclnn_embedding" in many and "@jax_aclnn_embedding" not in few
    with bad_index("embedding", 1000, 1, 1000):
        jax.jit(read)(table, ids[999:1001]).block_until_ready()


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda x, ids: x[ids[0]], True),
        (lambda x, ids: x[:, ids[0]], True),
        (lambda x, ids: x[ids[0, :2]], False),
        (lambda x, ids: jnp.take_along_axis(x, ids, 0), False),
        (lambda x, ids: x.reshape(2, -1)[ids[0, 0]] + 1, False),
    ],
    ids=["rows", "columns", "tiny", "single numbers", "one row"],
)
def test_accelerate_leaves_to_xla_what_would_not_gain(read, expected):
    assert uses_a_kernel(ja.accelerate(read), LARGE, LARGE.update(dtype="int32")) == expected


@pytest.mark.parametrize(("pieces", "handlers"), [(4, 0), (4096, 1)])
def test_auto_leaves_only_a_few_small_pieces_to_xla(pieces, handlers):
    with ja.backend("auto"):
        text = jax.jit(lambda x: ja.split(x, 1)).lower(jnp.ones((pieces, 4))).as_text()
    assert text.count("custom_call @jax_aclnn_split") == handlers


@pytest.mark.parametrize(
    ("shape", "after", "expected"),
    [
        ((1000, 3), jnp.tanh, False),
        ((1000, 3), lambda rows: rows, True),
        ((1000, 8), jnp.tanh, True),
        ((10**6, 3), jnp.tanh, True),
    ],
    ids=["short rows", "alone", "longer rows", "large table"],
)
def test_short_cached_rows_fuse_with_their_reader(shape, after, expected):
    read = ja.accelerate(lambda table, ids: after(table[ids]))
    assert uses_a_kernel(read, LARGE.update(shape=shape), jnp.zeros(10**5, "int32")) == expected
