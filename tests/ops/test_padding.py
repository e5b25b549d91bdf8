"""out_of_range="pad": -1 is skipped, and any other id outside the table is an error."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    RUN_TIME_ERRORS,
    Call,
    Promise,
    W,
    assert_equal,
    bad_index,
    check_together,
    f32,
    i32,
    refused,
)

from .differences import check_gradient
from .examples import each_indexed_op, indexed


@pytest.mark.also_auto
def test_known_values(backend):
    assert_equal(ja.embedding(W, [2, -1], out_of_range="pad"), f32([[5, 6], [0, 0]]))
    assert_equal(ja.embedding_bag(W, [[2, -1, 0]], out_of_range="pad"), f32([[3, 4]]))


@each_indexed_op
def test_padding_takes_no_part_in_a_result_or_a_gradient(backend, rng, op):
    call = indexed(op, rng, i32([2, -1, 0, 2, -1]), out_of_range="pad")
    call.check(backend)
    check_gradient(call)


@pytest.mark.x64
@pytest.mark.needs(Promise.KERNELS)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("id_dtype", ["int32", "int64"])
def test_padding_reads_zeros_whatever_the_size_of_an_element(backend, rng, dtype, id_dtype):
    table = rng.integers(-99, 99, (7, 63)).astype(dtype)
    ids = rng.integers(-1, 7, (300, 63), id_dtype)
    taken = np.where(ids < 0, 0, np.take_along_axis(table, ids, 0)).astype(dtype)
    assert_equal(ja.gather(table, 0, ids, out_of_range="pad"), taken)
    for rows in (table, table[:, :3]):
        expected = np.where(ids[:, :1] < 0, 0, rows[ids[:, 0]]).astype(dtype)
        assert_equal(ja.embedding(rows, ids[:, 0], out_of_range="pad"), expected)


def test_an_edge_that_is_padded_at_either_end_leaves_a_mean(backend):
    edges = i32([0, -1, 2, 1]), i32([0, 0, -1, 0])
    reductions = [{"reduce": reduce, "out_of_range": "pad"} for reduce in ("mean", "max")]
    check_together([Call("aggregate", W, *edges, 2, **options) for options in reductions])


@each_indexed_op
@pytest.mark.needs(Promise.RAISES)
def test_any_other_bad_id_raises_also_in_a_gradient(backend, rng, op):
    call = indexed(op, rng, i32([-1, 0, 1]), out_of_range="pad")
    table, _, *others = call.arrays
    gradient = jax.grad(lambda *arrays: call.library(*arrays).sum(), call.differentiable)
    for function in map(jax.jit, (call.library, gradient)):
        for value in (3, -2, 2**31 - 1, -(2**31)):
            with bad_index(op, value, 1, 3):
                jax.block_until_ready(function(table, i32([-1, value, 9]), *others))


@pytest.mark.needs(Promise.RAISES)
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_no_unsigned_id_is_padding(backend, dtype):
    ids = np.array([0, np.iinfo(dtype).max], dtype)
    tables = ja.TableSet({"t": ja.Table(3, 2)}, {"f": ja.Feature("t", out_of_range="pad")})
    with refused("embedding", str(ids[1]), error=RUN_TIME_ERRORS):
        ja.embedding(W, ids, out_of_range="pad").block_until_ready()
    with refused("TableSet.lookup", "'f'", error=RUN_TIME_ERRORS):
        jax.block_until_ready(tables.lookup(tables.pack({"t": W}), {"f": ids}))


@pytest.mark.needs(Promise.RAISES)
def test_a_long_batch_is_checked_to_its_end(backend):
    ids = np.tile(i32([1, -1]), 400_000)
    assert ja.embedding(W[:, 0], ids, out_of_range="pad").sum() == 3 * 400_000
    ids[-2] = 3
    with bad_index("embedding", 3, len(ids) - 2, 3):
        ja.embedding(W[:, 0], ids, out_of_range="pad").block_until_ready()


@pytest.mark.needs(Promise.RAISES)
def test_padded_histories_of_a_table_set(backend):
    tables = ja.TableSet({"t": ja.Table(3, 2)}, {"seen": ja.Feature("t", out_of_range="pad")})
    params, good, bad = tables.pack({"t": W}), {"seen": [[0, -1, 2]]}, {"seen": [[0, -1, 99]]}
    gradient = ja.sparse.grad(lambda params, batch: tables.lookup(params, batch)["seen"].sum())
    tables.check(good)
    assert_equal(tables.lookup(params, good)["seen"], f32([[3, 4]]))
    for run in (tables.lookup, gradient, lambda _, batch: tables.check(batch)):
        with refused(
            "TableSet", r"99 at position \(0, 2\) of feature 'seen'", error=RUN_TIME_ERRORS
        ):
            jax.block_until_ready(run(params, bad))


@pytest.mark.needs(Promise.FILLS)
@pytest.mark.parametrize("op", ["embedding", "gather", "embedding_bag", "segment_softmax"])
def test_where_nothing_raises_only_other_bad_ids_are_marked(backend, rng, op):
    call = indexed(op, rng, i32([0, -1, -2, 3]), out_of_range="pad")
    marked = np.isnan(call.library(*call.arrays)).reshape(4, -1)
    assert marked.all(1).tolist() == marked.any(1).tolist() == [False, False, True, True]
