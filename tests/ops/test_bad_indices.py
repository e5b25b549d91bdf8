"""out_of_range="raise": the error under each transform, and that the next call works."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    RUN_TIME_ERRORS,
    Call,
    Promise,
    W,
    assert_close,
    at_each_simd_level,
    bad_index,
    i32,
    random_values,
    refused,
)

from .differences import assert_matches, energy, gradient_at
from .examples import each_indexed_op, indexed

pytestmark = pytest.mark.needs(Promise.RAISES)


def run_with_ids(function, call, ids):
    table, _, *others = call.arrays
    return jax.block_until_ready(function(table, ids, *others))


@each_indexed_op
@pytest.mark.also_auto
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_first_bad_id_is_named_and_the_next_call_works(backend, rng, op, wrap):
    call = indexed(op, rng, i32([0, 2, 1, 1]))
    function = wrap(call.library)
    for value in (3, -1, 2**31 - 1, -(2**31)):
        with bad_index(op, value, 2, 3):
            run_with_ids(function, call, i32([0, 2, value, 9]))
        assert_close(function(*call.arrays), call.expected())


@each_indexed_op
@pytest.mark.parametrize("table_axis", [0, None], ids=["own tables", "one table"])
def test_under_vmap(backend, rng, op, table_axis):
    call = indexed(op, rng, i32([0, 2, 1]))
    table, ids, *others = call.arrays
    tables = table if table_axis is None else np.stack([table, table])
    mapped = jax.vmap(lambda table, ids: call.library(table, ids, *others), (table_axis, 0))
    # 3 and -1 would be valid if the examples' tables were joined end to end.
    with bad_index(op, 3, (0, 2), 3):
        mapped(tables, i32([[0, 1, 3], [0, 1, 2]])).block_until_ready()
    with bad_index(op, -1, (1, 0), 3):
        mapped(tables, i32([[0, 1, 2], [-1, 1, 2]])).block_until_ready()
    assert_close(mapped(tables, np.stack([ids, ids])), np.stack([call.expected()] * 2))


@each_indexed_op
def test_under_grad(backend, rng, op):
    call = indexed(op, rng, i32([0, 2, 1]))
    grads = jax.jit(jax.grad(lambda *arrays: energy(call.library(*arrays)), call.differentiable))
    with bad_index(op, 7, 1, 3):
        run_with_ids(grads, call, i32([0, 7, 1]))
    estimate = gradient_at(lambda *a: energy(call.reference(*a)), call.arrays, call.differentiable)
    assert_matches(grads(*call.arrays), estimate)


@each_indexed_op
def test_under_grad_when_only_the_backward_pass_reads_the_ids(backend, rng, op):
    call = indexed(op, rng, i32([0, 2, 1]))
    grads = jax.jit(jax.grad(lambda *arrays: call.library(*arrays).sum(), call.differentiable))
    with bad_index(op, 7, 1, 3):
        run_with_ids(grads, call, i32([0, 7, 1]))


def test_under_scan(backend):
    def look_up_each(ids):
        return jax.lax.scan(lambda _, step: (None, ja.embedding(W, step)), None, ids)[1]

    with bad_index("embedding", 5, 1, 3):
        look_up_each(i32([[0, 1], [2, 5]])).block_until_ready()


@each_indexed_op
@pytest.mark.x64
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int8", -128), ("uint32", 2**32 - 1), ("int64", 2**32 + 1), ("uint64", 2**64 - 1)],
)
def test_the_value_is_named_as_it_was_given(backend, rng, op, dtype, value):
    call = indexed(op, rng, np.array([0, value], dtype))
    with bad_index(op, value, 1, 3):
        jax.jit(call.library)(*call.arrays).block_until_ready()


@pytest.mark.parametrize(("dtype", "value"), [("uint32", 2**32 - 1), ("uint64", 2**32 + 1)])
def test_unsigned_ids_are_checked_before_they_are_narrowed(backend, dtype, value):
    with refused("embedding", rf"\b{value}\b", error=RUN_TIME_ERRORS):
        ja.embedding(W, np.array([0, value], dtype)).block_until_ready()


@pytest.mark.parametrize("op", ["embedding", "embedding_bag", "gather", "scatter_add"])
def test_the_position_is_in_the_shape_of_the_index(backend, rng, op):
    ids = np.zeros((3, 37), np.int32)
    ids[1, 35], ids[2, 0] = 5, 6
    x = random_values(rng, (5, 40))
    args = {"gather": (x, 0, ids), "scatter_add": (x, 0, ids, x)}.get(op, (x, ids))
    call = Call(op, *args)

    def fail():
        with bad_index(op, 5, (1, 35), 5):
            call.library(*call.arrays).block_until_ready()

    at_each_simd_level(fail)


@each_indexed_op
def test_no_id_is_in_range_on_an_empty_axis(backend, rng, op):
    call = indexed(op, rng, i32([0]), size=0)
    with refused(op, "out of range for an axis of size 0", error=RUN_TIME_ERRORS):
        call.library(*call.arrays).block_until_ready()


@pytest.mark.parametrize("op", ["embedding", "gather", "embedding_bag"])
def test_there_is_nothing_to_wrap_to_on_an_empty_axis(backend, rng, op):
    call = indexed(op, rng, i32([0]), size=0, out_of_range="wrap")
    with refused(op, error=RUN_TIME_ERRORS):
        call.library(*call.arrays).block_until_ready()


def test_a_negative_padding_idx_does_not_excuse_a_negative_id(backend):
    for op in (ja.embedding, ja.embedding_bag):
        with bad_index(op.__name__, -1, (0, 1), 3):
            op(W, [[0, -1]], padding_idx=-1).block_until_ready()
