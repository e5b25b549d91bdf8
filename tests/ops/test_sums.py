"""The rules for sums, on values worked out by hand."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import HALVES, Promise, check, each_dtype, f32

WIDTH = 19


def by_scatter_add(x, rows):
    return ja.scatter_add(x[None], 0, np.zeros(rows.shape, np.int32), rows)[0]


def by_scatter_add_along_rows(x, rows):
    return ja.scatter_add(x[:, None], 1, np.zeros(rows.T.shape, np.int32), rows.T)[:, 0]


def by_index_add(x, rows):
    return ja.index_add(x[None], 0, np.zeros(len(rows), np.int32), rows)[0]


def by_embedding_bag(x, rows):
    table = jax.numpy.concatenate([x[None], rows])
    return ja.embedding_bag(table, np.arange(len(table))[None], mode="sum")[0]


def by_gradient_of(read):
    def add(x, rows):
        cotangent = jax.numpy.concatenate([x[None], rows])
        ids = np.zeros(cotangent.shape, np.int32)
        return jax.vjp(lambda table: read(table, ids), x[None])[1](cotangent)[0][0]

    return add


WRITES = {
    "scatter_add": by_scatter_add,
    "scatter_add along rows": by_scatter_add_along_rows,
    "index_add": by_index_add,
}
SUMS = {
    **WRITES,
    "embedding_bag": by_embedding_bag,
    "embedding gradient": by_gradient_of(lambda table, ids: ja.embedding(table, ids[:, 0])),
    "gather gradient": by_gradient_of(lambda table, ids: ja.gather(table, 0, ids)),
    "bag gradient": by_gradient_of(lambda table, ids: ja.embedding_bag(table, ids[:, :1])),
}
each_write = pytest.mark.parametrize("add", WRITES.values(), ids=list(WRITES))
each_sum = pytest.mark.parametrize("add", SUMS.values(), ids=list(SUMS))


def check_sum(backend, add, terms, total):
    """Adds `terms[1:]` to `terms[0]`, in each of WIDTH columns."""
    rows = np.repeat(terms[:, None], WIDTH, axis=1)
    add = jax.jit(add)
    check(backend, lambda: add(rows[0], rows[1:]), np.full(WIDTH, total, terms.dtype))


@each_sum
@pytest.mark.needs(Promise.ORDERED_SUMS)
def test_sums_start_from_the_destination_and_go_in_index_order(backend, add):
    # A 1 is lost while the total is 2**24, so only the three after it has gone are counted.
    check_sum(backend, add, f32([2**24, *[1] * 40, -(2**24), 1, 1, 1]), 3)


@each_sum
@each_dtype(HALVES)
def test_half_types_add_in_float32_and_round_once(backend, add, dtype):
    # Each 1 is below half a unit of 4096, in both types.
    check_sum(backend, add, np.array([4096, *[1] * 64], dtype), 4160)


@each_write
def test_the_destination_joins_a_half_sum_before_it_is_rounded(backend, add):
    check_sum(backend, add, np.array([-256, 256, 1], "bfloat16"), 1)


@each_write
def test_a_float16_sum_may_pass_the_largest_float16(backend, add):
    check_sum(backend, add, np.array([60000, 60000, -60000], np.float16), 60000)


@each_write
def test_integers_wrap(backend, add):
    check_sum(backend, add, np.array([127, 1, 2], np.int8), -126)
    check_sum(backend, add, np.array([2**32 - 1, 1, 2], np.uint32), 2)


@each_write
def test_bool_is_or(backend, add):
    # 256 is zero in a byte, and is even.
    check_sum(backend, add, np.ones(256, bool), True)
    check_sum(backend, add, np.zeros(256, bool), False)
