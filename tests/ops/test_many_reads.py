"""Under plain `jax.grad`, a table that is read many times gets one gradient, built in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import BFLOAT16, Promise, assert_close, assert_equal, bad_index, i32, random_values

ROWS, WIDTH = 20_000, 4


def without_row_1(table, ids):
    return jnp.where((ids == 1)[..., None], lax.stop_gradient(table)[ids], table[ids])


def messages(table, ids):
    return jax.ops.segment_sum(table[ids[0]], ids[1] % 3, 3)


def features(table, ids):
    tables = ja.TableSet({"t": ja.Table(*table.shape)}, dict.fromkeys("ab", ja.Feature("t")))
    return tables.concat({tables.key_of("t"): table}, {"a": ids, "b": ids[:, 0]}, ["a", "b"])


# Each reads by ids of shape (2, WIDTH): our way, the plain way, and whether the table is 1-D.
READS = {
    "embedding": (ja.embedding, lambda t, i: t[i]),
    "padding_idx": (lambda t, i: ja.embedding(t, i, padding_idx=1), without_row_1),
    "index_select": (lambda t, i: ja.index_select(t, 0, i[0]), lambda t, i: t[i[0]]),
    "gather": (lambda t, i: ja.gather(t, 0, i), lambda t, i: jnp.take_along_axis(t, i, 0)),
    "bag": (ja.embedding_bag, lambda t, i: t[i].mean(1)),
    "bag, 1-D": (ja.embedding_bag, lambda t, i: t[i].mean(1)),
    "ragged bag": (
        lambda t, i: ja.embedding_bag(t, i.ravel(), [0, WIDTH], mode="sum"),
        lambda t, i: t[i].sum(1),
    ),
    "max bag, 1-D": (lambda t, i: ja.embedding_bag(t, i, mode="max"), lambda t, i: t[i].max(1)),
    "TableSet": (features, lambda t, i: jnp.hstack([t[i].mean(1), t[i[:, 0]]])),
    "aggregate": (lambda t, i: ja.aggregate(t, i[0], i[1] % 3, 3), messages),
    "aggregate, 1-D": (lambda t, i: ja.aggregate(t, i[0], i[1] % 3, 3), messages),
}


def unrolled(layer, table, ids):
    return sum(layer(table, own) for own in ids)


def scanned(layer, table, ids):
    return lax.map(lambda own: layer(table, own), ids).sum()


NESTINGS = {
    "in a branch": lambda layer, t, i: lax.cond(
        i[0, 0, 0] >= 0, lambda: unrolled(layer, t, i), lambda: scanned(layer, t, i)
    ),
    "in a checkpoint": lambda layer, t, i: jax.checkpoint(unrolled, static_argnums=0)(layer, t, i),
    "each in a jit": lambda layer, t, i: unrolled(jax.jit(layer), t, i),
    "each in a checkpoint": lambda layer, t, i: unrolled(jax.checkpoint(layer), t, i),
    "checkpoints in a scan": lambda layer, t, i: scanned(jax.checkpoint(layer), t, i),
}


def check_values(rng, name, nesting):
    def gradient(read):
        return jax.grad(lambda *args: nesting(lambda t, i: jnp.sin(read(t, i)).sum(), *args))

    table = random_values(rng, (ROWS,) if "1-D" in name else (ROWS, WIDTH))
    ids = i32([[rng.permutation(6)[:WIDTH] for _ in range(2)] for _ in range(3)])
    ours, plain = READS[name]
    compiled = jax.jit(gradient(ours)).lower(table, ids).compile()
    assert_close(compiled(table, ids), jax.jit(gradient(plain))(table, ids))
    return compiled, table


def check(rng, name, nesting):
    compiled, table = check_values(rng, name, nesting)
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 10


@pytest.mark.parametrize("nesting", [unrolled, scanned])
@pytest.mark.parametrize("name", READS)
def test_no_read_builds_a_table(rng, name, nesting):
    check(rng, name, nesting)


@pytest.mark.parametrize("name", [name for name in READS if "1-D" in name])
def test_a_1d_table_on_each_back_end(backend, rng, name):
    check_values(rng, name, scanned)


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("name", ["embedding", "gather", "bag", "TableSet", "aggregate"])
def test_nor_does_it_inside_other_transforms(rng, name, nesting):
    check(rng, name, NESTINGS[nesting])


@pytest.mark.parametrize("name", ["embedding", "gather", "bag", "TableSet", "aggregate"])
def test_a_gradient_goes_into_a_ref_in_place(rng, name):
    def add_gradient(total, table, ids, read):
        result, pull_back = jax.vjp(lambda table: read(table, ids), table)
        pull_back.with_refs(total)(jnp.ones_like(result))

    table, ids = random_values(rng, (ROWS, WIDTH)), i32([[0, 1, 2, 1], [5, 5, 4, 3]])
    (ours, plain), total = READS[name], jax.new_ref(jnp.ones_like(table))
    compiled = jax.jit(add_gradient, static_argnums=3).lower(total, table, ids, ours).compile()
    compiled(total, table, ids)
    assert_close(total[...], 1 + jax.grad(lambda table: plain(table, ids).sum())(table))
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 10


@pytest.mark.parametrize("name", ["padding_idx", "gather", "bag", "TableSet", "aggregate"])
def test_higher_derivatives(backend, rng, name):
    @jax.jit(static_argnums=0)
    def derivatives(read, table, ids):
        def loss(table):
            return scanned(lambda t, i: jnp.sin(read(t, i) * read(t, i[::-1])).sum(), table, ids)

        gradient = jax.grad(loss)
        return jax.jvp(gradient, [table], [table]), jax.grad(lambda t: (gradient(t) ** 2).sum())(
            table
        )

    args = random_values(rng, (3, WIDTH)), i32(rng.integers(0, 3, (2, 2, WIDTH)))
    assert_close(*(derivatives(read, *args) for read in READS[name]))


@pytest.mark.parametrize("read", [ja.embedding, lambda t, i: ja.embedding_bag(t, i, mode="sum")])
def test_each_read_of_a_half_table_rounds_once(backend, read):
    """One by one, the sum would stop at 256."""
    ids = np.zeros((2, 1, 512), "int32")
    gradient = jax.grad(lambda t: scanned(lambda t, i: read(t, i).sum(), t, ids))
    assert_equal(gradient(np.ones((2, 1), BFLOAT16)), np.array([[1024], [0]], BFLOAT16))


@pytest.mark.needs(Promise.RAISES)
def test_the_gradient_still_raises(backend):
    gradient = jax.grad(lambda t, ids: unrolled(lambda t, i: ja.embedding(t, i).sum(), t, ids))
    with bad_index("embedding", 7, 1, 3):
        jax.jit(gradient)(jnp.ones((3, 2)), i32([[0, 7], [1, 2]])).block_until_ready()
