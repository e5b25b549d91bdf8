"""What each spelling becomes, and that its results stay those of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.ops import segment_max, segment_sum

import jax_aclnn as ja
from helpers import BFLOAT16, Promise, bad_index, i32

from .same import assert_alike, became, check_same

RNG = np.random.default_rng(0)
TABLE, WEIGHTS = RNG.standard_normal((5, 6), "float32"), RNG.standard_normal((2, 3), "float32")
IDS = i32([[4, -1, 0], [2, 2, -5]])
STRAY = i32([[4, -1, 0], [7, 2, -6]])


def take(table, ids):
    return jnp.take(table, ids, axis=0)


def column(w):
    return w[..., None]


def matrix(ids, w):
    return sparse.BCOO((w.ravel(), jnp.stack([ids.ravel(), ids.ravel()[::-1]], 1)), shape=(5, 5))


def segments(rows, ids):
    return segment_sum(rows, ids.ravel()[::-1], 4)


def masked_sum_of_ours(table, ids, weights):
    return ja.embedding(table, ids, out_of_range="ignore").sum(1, where=column(weights > 0))


def messages_with_heads(table, ids, weights):
    return segments(take(table.reshape(5, 2, 3), ids.ravel()) * column(table.T[:, :2]), ids)


def rows_and_their_sum(table, ids, weights):
    rows = table[ids]
    return rows + rows.sum(1, keepdims=True)


BAG, EDGES = ["embedding_bag"], ["aggregate", "part of the aggregate"]
# Functions of a table, ids and weights. Those that are marked True also get ids out of range.
CASES = {
    "index": (lambda t, i, w: t[i], ["embedding"], False),
    "the only column": (lambda t, i, w: t[:, :1][i, 0], ["embedding"], False),
    "one row": (lambda t, i, w: t[i[0, 1]], ["embedding"], False),
    "take": (lambda t, i, w: take(t, i), ["embedding"], True),
    "clip": (lambda t, i, w: jnp.take(t, i, 0, mode="clip"), ["embedding"], True),
    "fill": (lambda t, i, w: t.at[i].get(mode="fill", fill_value=3), ["embedding"], True),
    "last axis": (lambda t, i, w: jnp.take(t, i, 1), ["gather"], True),
    "middle axis": (lambda t, i, w: jnp.take(t.reshape(2, 5, 3), i, 1), ["embedding"], True),
    "along": (lambda t, i, w: jnp.take_along_axis(t[:2], i, 1), ["gather"], True),
    "along rows": (lambda t, i, w: jnp.take_along_axis(t[:, :3], i, 0), ["gather"], True),
    "integers": (lambda t, i, w: take(i.T, i), ["embedding"], True),
    "weak": (lambda t, i, w: jnp.full((5, 2), 2.0)[i] * t[0, :2].astype(BFLOAT16), ["emb"], False),
    "add": (lambda t, i, w: t.at[i].add(column(w)), ["index_add"], True),
    "add, clip": (lambda t, i, w: t.at[i].add(column(w), mode="clip"), ["index_add"], True),
    "add columns": (lambda t, i, w: t.at[:, i].add(w), ["scatter_add"], True),
    "segment sum": (lambda t, i, w: segments(t.T, i), ["index_add"], True),
    "segment max": (lambda t, i, w: segment_max(t.T, i.ravel(), 5), ["scatter_reduce"], True),
    "mean": (lambda t, i, w: take(t, i).mean(1), BAG, True),
    "plain mean": (lambda t, i, w: t[i].mean(1), BAG, False),
    "plain mean of halves": (lambda t, i, w: t.astype(BFLOAT16)[i].mean((0, 1)), BAG, False),
    "plain mean, 3-D": (lambda t, i, w: t.reshape(5, 2, 3)[i].mean(0), BAG, False),
    "plain mean, ours": (lambda t, i, w: ja.embedding(t, i % 5).mean(0), BAG, True),
    "sum over another number": (lambda t, i, w: t[i].sum(1) / 2, BAG, False),
    "a number over a sum": (lambda t, i, w: 3 / (9 + t**2)[i].sum(1), BAG, False),
    "sum of the first axis": (lambda t, i, w: t[i].sum(0), BAG, False),
    "sum of both": (lambda t, i, w: take(t, i).sum((0, 1), keepdims=True), BAG, True),
    "1-D": (lambda t, i, w: (take(t[:, 0], i) * w).sum(1), ["embedding (not fused"], True),
    "1-D, ours": (lambda t, i, w: (ja.embedding(t[:, 0], i % 5) * w).sum(1), BAG, True),
    "3-D": (lambda t, i, w: t.reshape(5, 2, 3)[i].sum(1), BAG, False),
    "half": (lambda t, i, w: (take(t.astype(BFLOAT16), i) * column(w > 0)).mean(1), BAG, True),
    "weights": (lambda t, i, w: (column(w) * take(t, i) * column(w[0])).sum(1), BAG, True),
    "where": (lambda t, i, w: jnp.where(column(i > 0), take(t, i), 0).sum(1), BAG, True),
    "where not": (lambda t, i, w: jnp.where(column(w > 0), 0, t[i] * column(w)).sum(1), BAG, False),
    "dropout": (lambda t, i, w: jnp.where(column(w > 0), t[i] / 0.9, 0).sum(1), BAG, False),
    "masked stray ids": (lambda t, i, w: (take(t, i) * column(abs(i) < 5)).sum(1), BAG, True),
    "mean where": (lambda t, i, w: take(t, i).mean(1, where=column(i < 5)), BAG, True),
    "einsum": (lambda t, i, w: jnp.einsum("bl,bld->bd", w, take(t, i)), BAG, True),
    "flat": (lambda t, i, w: t[i.ravel()].reshape(3, 2, 6).swapaxes(0, 1).sum(1), BAG, False),
    "mapped": (lambda t, i, w: jax.vmap(jax.vmap(lambda k: t[k]))(i).mean(1), BAG, False),
    "ours": (lambda t, i, w: (ja.embedding(t, i % 5) * column(w)).mean(1), BAG, True),
    "ours, ignoring": (masked_sum_of_ours, BAG, True),
    "messages": (lambda t, i, w: segments(take(t, i.ravel()) * w.reshape(6, 1), i), EDGES, True),
    "onto a table": (lambda t, i, w: t.at[i[::-1]].add(t[i]), EDGES, False),
    "heads": (messages_with_heads, EDGES, True),
    "BCOO": (lambda t, i, w: matrix(i, w) @ t, ["aggregate"], False),
    "BCOO on the right": (lambda t, i, w: t.T @ matrix(i, w), ["aggregate"], False),
    "BCOO and a vector": (lambda t, i, w: matrix(i, w) @ t[:, 0], ["left to XLA"], False),
    "rows needed": (rows_and_their_sum, ["embedding (not fused: its rows are needed"], False),
    "two lookups": (lambda t, i, w: (t[:, :1][i] * t[:, 1:2][i]).sum(1), [*BAG, "embed"], False),
    "two axes": (lambda t, i, w: t[i, i], ["left to XLA: it indexes several axes at once"], False),
    "a part": (lambda t, i, w: t[i, :2], ["left to XLA"], False),
    "set": (lambda t, i, w: t.at[i[0, ::2]].set(1), ["left to XLA"], False),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pattern_keeps_values_and_derivatives(backend, name):
    function, expected, may_stray = CASES[name]
    notes = became(function, *map(jnp.asarray, (TABLE, IDS, WEIGHTS)))
    assert [note[: len(start)] for note, start in zip(notes, expected, strict=True)] == expected
    check_same(function, TABLE, STRAY if may_stray else IDS, WEIGHTS)


@pytest.mark.parametrize(
    "read", [lambda t, i: t[i], lambda t, i: t[i].sum(1), lambda t, i: t[i[1, 0]]]
)
def test_an_index_out_of_range_is_clamped(backend, read):
    check_same(read, TABLE, STRAY, around=lambda f: f)


def test_ids_of_any_dtype(backend):
    def read(t, i):
        return [take(t, i.astype(dtype)).sum(1) for dtype in ("int8", "uint8", "uint32")]

    check_same(read, TABLE, STRAY, around=lambda f: f)


def test_a_long_sum_keeps_the_accuracy_of_xla():
    table, ids = jnp.full(2, 0.1), jnp.zeros(1 << 20, "int32")
    assert_alike(ja.accelerate(lambda: table[ids].sum())(), table[ids].sum())


@pytest.mark.needs(Promise.RAISES)
@pytest.mark.parametrize(
    "pool",
    [
        lambda rows: rows.sum(1),
        lambda rows: rows.sum(0, where=np.array([True, False])[:, None, None]),
        lambda rows: segment_sum(rows.reshape(6, 6), lax.iota("int32", 6), 6),
    ],
    ids=["bag", "masked", "edges"],
)
def test_a_fused_lookup_of_ours_still_raises(backend, pool):
    fast = jax.jit(ja.accelerate(lambda table, ids: pool(ja.embedding(table, ids))))
    with bad_index("embedding", 7, (1, 0), 5):
        fast(TABLE, i32([[0, 1, 2], [7, 0, 0]])).block_until_ready()


def test_a_plain_mean_is_divided_by_its_bag():
    mean = ja.accelerate(jax.vmap(lambda t, i: ja.embedding(t, i).mean(0), (None, 0)))
    assert "div" not in [eqn.primitive.name for eqn in jax.make_jaxpr(mean)(TABLE, IDS).eqns]
