"""Retrieval from a table that is sharded by rows."""

import jax
import numpy as np
import pytest
from jax import P

import jax_aclnn as ja
from helpers import assert_close, assert_equal, i32
from retrieval.reference import small_integers, top_k

from .meshes import each_kind, exchanges, line, put, square

ROWS = 4000


@each_kind
@pytest.mark.parametrize("batch_spec", [P(), P("x")])
def test_only_candidates_travel(backend, kind, batch_spec, rng):
    table, queries, bias = (small_integers(rng, *s) for s in [(ROWS, 3), (8, 3), [ROWS]])
    mesh, exclude = line(kind), top_k(table, queries, 2, bias)[1]
    args = *put(mesh, (table, bias), P("x")), *put(mesh, (queries, exclude), batch_spec)
    search = jax.jit(lambda t, b, q, e: ja.top_k_rows(t, q, 20, bias=b, exclude=e))
    compiled = search.lower(*args).compile()
    assert_equal(compiled(*args), top_k(table, queries, 20, bias, exclude.tolist()))
    assert max(size for _, size in exchanges(compiled)) <= 4 * 8 * 20


@each_kind
@pytest.mark.parametrize("spec", [P(), P("y"), P(("x", "y"))])
def test_a_quantized_view_with_fewer_rows_than_k(kind, spec, rng):
    sizes = {"a": 5, "b": 6, "c": 5}
    tables = ja.TableSet({name: ja.Table(rows, 4) for name, rows in sizes.items()}, {})
    values, queries, bias = (small_integers(rng, *s) for s in [(16, 4), (2, 4), [6]])
    values[:, :2] = -5, 250
    (key,) = jax.eval_shape(tables.init, jax.random.key(0))
    params, lists = put(square(kind), {key: ja.quantize(values)}, spec), [[3], []]
    found = ja.top_k_rows(
        tables.view(params, "b"), queries, 7, bias=bias, exclude=ja.Ragged.from_lists(lists)
    )
    assert_equal(found, top_k(values[5:11], queries, 7, bias, lists))


@each_kind
def test_gradients(kind, rng):
    args = small_integers(rng, ROWS, 3), small_integers(rng, 8, 3), i32(np.arange(8) * 500)

    def loss(table, queries, labels):
        losses = ja.sampled_softmax_loss(table, queries, labels, labels)
        losses += ja.sampled_softmax_loss(table, queries, labels - 1, labels[:, None] + 1)
        return losses.sum() + ja.top_k_rows(table, queries, 2)[0].sum()

    grads = jax.jit(ja.sparse.grad(loss, strict=True))(*put(line(kind), args, P("x")))
    assert_close(grads.to_dense(), jax.grad(loss)(*args))


@each_kind
def test_num_rows_may_end_in_any_shard(backend, kind, rng):
    table, queries, bias = (small_integers(rng, *s) for s in [(ROWS, 3), (8, 3), [ROWS]])
    search = jax.jit(lambda t, b, count: ja.top_k_rows(t, queries, 5, bias=b, num_rows=count))
    sharded = put(line(kind), (table, bias), P("x"))
    for count in (0, 2, 1000, 2500, ROWS):
        assert_equal(search(*sharded, count), top_k(table[:count], queries, 5, bias[:count]))
