"""Index dtypes, and the out_of_range modes that do not raise."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    INTEGERS,
    Call,
    Promise,
    W,
    X,
    assert_close,
    assert_equal,
    check_calls,
    check_vmap,
    each_dtype,
    f32,
    i32,
    needs_x64,
    random_ids,
    random_values,
    refused,
)

from .differences import check_gradient
from .examples import READS, WRITES, each_indexed_op, indexed

each_lenient_mode = pytest.mark.parametrize("mode", ["ignore", "wrap"])


def extremes(dtype):
    """Ids at the ends of an axis of 3 and of `dtype`, and some that narrowing would make valid."""
    info = np.iinfo(dtype)
    ids = [0, 2, 3, -1, -3, -4, 2**8 + 1, 2**31 + 1, 2**32 + 1, 1 - 2**32, info.min, info.max]
    return np.array([i for i in ids if info.min <= i <= info.max], dtype)


@pytest.mark.also_auto
def test_ignore_and_wrap_on_known_values(backend):
    ids, zeros = [-1, 1, 3], np.zeros(3, np.float32)
    assert_equal(ja.embedding(W, ids, out_of_range="ignore"), f32([[0, 0], [3, 4], [0, 0]]))
    assert_equal(ja.embedding(W, ids, out_of_range="wrap"), f32([[5, 6], [3, 4], [1, 2]]))
    assert_equal(ja.scatter_add(zeros, 0, ids, X[1], out_of_range="ignore"), f32([0, 5, 0]))
    assert_equal(ja.scatter_add(zeros, 0, ids, X[1], out_of_range="wrap"), f32([6, 5, 4]))


@each_indexed_op
@pytest.mark.x64
def test_every_index_dtype(backend, rng, op):
    # The axis is longer than the narrowest dtypes can count.
    check_calls(backend, [indexed(op, rng, np.array([127, 0, 5, 5], d), 300) for d in INTEGERS])


@each_indexed_op
@each_lenient_mode
@pytest.mark.x64
def test_extreme_ids(backend, rng, op, mode):
    dtypes = ["int8", "int32", "uint32", "int64", "uint64"]
    check_calls(backend, [indexed(op, rng, extremes(d), out_of_range=mode) for d in dtypes])


@each_lenient_mode
@pytest.mark.parametrize("size", [3, 300, 70_000])
def test_narrow_and_unsigned_ids_with_x64_off(backend, rng, mode, size):
    all_ids = [extremes(d) for d in INTEGERS if not needs_x64(d)]
    check_calls(backend, [indexed("gather", rng, i, size, out_of_range=mode) for i in all_ids])


@each_indexed_op
@each_lenient_mode
def test_numpy_uint64_ids_are_resolved_before_they_are_narrowed(backend, rng, op, mode):
    call = indexed(op, rng, extremes(np.uint64), out_of_range=mode)
    assert_close(call.library(*call.arrays), call.expected())


@each_indexed_op
@pytest.mark.parametrize("mode", ["raise", "ignore", "wrap"])
def test_a_numpy_int64_id_is_never_truncated(rng, op, mode):
    for value in (2**32 + 1, 1 - 2**32, 2**31):
        call = indexed(op, rng, np.array([0, value], np.int64), out_of_range=mode)
        with refused(op, str(value), error=ValueError):
            call.library(*call.arrays)


@pytest.mark.parametrize(
    "ids", [2**32 + 1, [2**32 + 1], np.int64(2**32 + 1)], ids=["int", "list", "NumPy scalar"]
)
def test_other_concrete_ids_are_never_truncated(ids):
    with refused("embedding", str(2**32 + 1), error=ValueError):
        ja.embedding(W, ids)


@each_indexed_op
@each_dtype([np.float32, bool])
def test_float_and_bool_ids_are_type_errors(rng, op, dtype):
    call = indexed(op, rng, np.array([0, 1], dtype))
    call.check_refused(
        r"\b(index|indices|segment_ids|senders)\b", np.dtype(dtype).name, error=TypeError
    )


@pytest.mark.parametrize("ids", [[0.0, 1.0], [True, False], 1.0, True], ids=str)
def test_python_floats_and_bools_are_not_ids(ids):
    with refused("embedding", "indices", error=TypeError):
        ja.embedding(W, ids)


@each_indexed_op
def test_an_unknown_mode_lists_the_known_ones(rng, op):
    call = indexed(op, rng, i32([0]), out_of_range="clip")
    call.check_refused("out_of_range", "clip", "raise", "ignore", "wrap", error=ValueError)


@each_indexed_op
@each_lenient_mode
def test_gradients_follow_the_mode(backend, rng, op, mode):
    check_gradient(indexed(op, rng, i32([0, -1, 3, 1, 7, 1]), out_of_range=mode))


@each_lenient_mode
@pytest.mark.parametrize("dim", [0, 1])
def test_stray_ids_among_many(backend, rng, mode, dim):
    x, src = random_values(rng, (2, 37, 37))
    index = random_ids(rng, (37, 37), 37, stray=True)
    Call("gather", x, dim, index, out_of_range=mode).check(backend)
    Call("scatter_add", x, dim, index, src, out_of_range=mode).check(backend)


@pytest.mark.parametrize("op", READS)
def test_an_ignored_read_is_zero_whatever_the_table_holds(backend, rng, op):
    call = indexed(op, rng, i32([-1, 3]), out_of_range="ignore")
    table, *others = call.arrays
    result = call.library(np.full_like(table, np.nan), *others)
    assert_equal(result, np.zeros((2, *table.shape[1:]), np.float32))
    call.check_vjp(backend, np.full(result.shape, np.nan, np.float32), [np.zeros_like(table)])


@pytest.mark.parametrize("op", WRITES)
def test_an_ignored_write_is_dropped_whatever_it_holds(backend, rng, op):
    call = indexed(op, rng, i32([-1, 3]), out_of_range="ignore")
    x, ids, rows = call.arrays
    assert_equal(call.library(x, ids, np.full_like(rows, np.nan)), x)


@each_indexed_op
def test_an_empty_axis_ignores_every_id(backend, rng, op):
    indexed(op, rng, i32([0, -1]), size=0, out_of_range="ignore").check(backend)


@each_indexed_op
@pytest.mark.parametrize(("mode", "table_axis"), [("ignore", 0), ("ignore", None), ("wrap", 0)])
def test_a_stray_id_never_reaches_another_example(backend, rng, op, mode, table_axis):
    # Were the examples joined end to end, 3 and -1 would name a neighbour's rows.
    calls = [indexed(op, rng, i32(ids), out_of_range=mode) for ids in ([0, 3], [-1, 4], [-3, 2])]
    check_vmap(backend, calls, [table_axis] + [0] * (len(calls[0].arrays) - 1))


@pytest.mark.needs(Promise.FILLS)
class TestWhereRaisingIsImpossible:
    IDS = i32([1, 3, -1])

    @pytest.mark.parametrize("op", READS)
    def test_reads_give_nan(self, backend, rng, op):
        call = indexed(op, rng, self.IDS)
        expected = call.arrays[0][[1, 1, 1]]
        expected[1:] = np.nan
        assert_equal(call.library(*call.arrays), expected)

    @pytest.mark.parametrize("op", ["embedding", "gather"])
    @pytest.mark.parametrize(("dtype", "fill"), [("int8", -128), ("uint8", 255), ("bool", True)])
    def test_reads_of_exact_dtypes_give_the_fill_of_take(self, backend, rng, op, dtype, fill):
        call = indexed(op, rng, self.IDS, dtype=dtype)
        expected = call.arrays[0][[1, 1, 1]]
        expected[1:] = fill
        assert_equal(call.library(*call.arrays), expected)

    @pytest.mark.parametrize("op", WRITES)
    def test_writes_are_dropped(self, backend, rng, op):
        call = indexed(op, rng, self.IDS)
        x, ids, rows = call.arrays
        assert_equal(call.library(*call.arrays), call.reference(x, ids[:1], rows[:1]))

    @pytest.mark.parametrize("op", READS + WRITES)
    def test_a_bad_id_never_reaches_another_example(self, backend, rng, op):
        call = indexed(op, rng, i32([3, -1]))
        tables = np.stack([call.arrays[0], call.arrays[0] + 1])
        result = jax.vmap(lambda table: call.library(table, *call.arrays[1:]))(tables)
        assert_equal(result, tables if op in WRITES else np.full_like(tables[:, :2], np.nan))
