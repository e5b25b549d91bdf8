"""Narrow rows, which have loops of their own, with enough ids for several blocks and threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import assert_close, assert_equal, f32, i32
from jax_aclnn._backends import current_backend
from jax_aclnn._ops.indexed import Write
from jax_aclnn._ops.scatter_primitives import ScatterParams, scatter_p

COUNT = 60_000


def reduced(ufunc, start, ids, rows, length):
    table = np.full((length, rows.shape[1]), start, rows.dtype)
    ufunc.at(table, ids[ids >= 0], rows[ids >= 0])
    return table


@pytest.mark.parametrize(("width", "length"), [(1, 300), (3, 300), (7, 200_000), (16, 300)])
def test_sums_and_maxima(backend, rng, width, length):
    x, rows = (f32(rng.integers(-9, 9, (size, width))) for size in (length, COUNT))
    senders, uniform = i32(rng.integers(0, length, (2, COUNT)))
    rows[uniform == 5] = -np.inf

    @jax.jit
    def run(x, rows, ids):
        pad = {"out_of_range": "pad"}
        bags, pull = jax.vjp(
            lambda x: ja.embedding_bag(x, ids.reshape(-1, 6), mode="sum", **pad), x
        )
        return (
            ja.embedding(x, ids, **pad),
            ja.segment_reduce(rows, ids, length, **pad),
            ja.segment_reduce(rows, ids, length, "max", **pad),
            ja.aggregate(x, senders, ids, length, **pad),
            *pull(rows[::6]),
            bags,
        )

    for ids in uniform, np.sort(uniform), np.where(uniform % 3, uniform, -1):
        is_named = np.isin(np.arange(length), ids)[:, None]
        expected = (
            np.where(ids[:, None] >= 0, x[ids], 0),
            reduced(np.add, 0, ids, rows, length),
            np.where(is_named, reduced(np.maximum, -np.inf, ids, rows, length), 0),
            reduced(np.add, 0, ids, x[senders], length),
            reduced(np.add, 0, ids, np.repeat(rows[::6], 6, 0), length),
            np.where(ids[:, None] >= 0, x[ids], 0).reshape(-1, 6, width).sum(1),
        )
        assert_equal(run(x, rows, ids), expected)


@pytest.mark.parametrize("size", [700, 1500])
def test_gradients_of_bags_that_span_blocks(backend, rng, size):
    x, ids = f32(rng.integers(-9, 9, (50, 2))), i32(rng.integers(0, 50, (5, size)))
    weights, cotangent = f32(rng.integers(-3, 3, ids.shape)), f32(rng.integers(-9, 9, (5, 2)))

    def ours(x, w):
        return ja.embedding_bag(x, ids, mode="sum", per_sample_weights=w) + ja.embedding_bag(x, ids)

    def plain(x, w):
        return (x[ids] * (w[..., None] + 1 / size)).sum(1)

    pull = jax.jit(lambda f: jax.vjp(f, x, weights)[1](cotangent), static_argnums=0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-2), pull(ours), pull(plain))


def test_a_scatter_may_name_whole_rows(backend, rng):
    def ours(table, ids, rows):
        p = ScatterParams(op="max", backend=current_backend(), axis=0, raises=True, reduce="max")
        return scatter_p(Write(table, ids[:, None], rows), p)

    def results(maximum, tables, ids, rows):
        loss = jax.value_and_grad(lambda t, r: jnp.sin(maximum(t, ids, r)).sum(), (0, 1))
        return loss(tables[0], rows), jax.vmap(loss, (0, None))(tables, rows)

    tables, rows = f32(rng.integers(0, 4, (2, 5, 3))), f32(rng.integers(0, 4, (12, 3)))
    operands, run = (tables, i32(rng.integers(0, 4, 12)), rows), jax.jit(results, static_argnums=0)
    assert_close(run(ours, *operands), run(lambda t, i, r: t.at[i].max(r), *operands))
