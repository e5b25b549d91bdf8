import jax
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    DTYPES,
    INEXACT,
    WIDTHS,
    Call,
    Promise,
    W,
    X,
    assert_equal,
    bad_index,
    check_calls,
    each_dtype,
    f32,
    grad_of_sum,
    i32,
    random_ids,
    random_values,
)


def random_gather(rng, shape, dim, index_shape, dtype=np.float32):
    index = random_ids(rng, index_shape, shape[dim])
    return Call("gather", random_values(rng, shape, dtype), dim, index)


@pytest.mark.also_auto
def test_a_smaller_index_crops_instead_of_broadcasting(backend):
    assert_equal(ja.gather(X, 1, [[2, 0]]), f32([[3, 1]]))


@pytest.mark.also_auto
@pytest.mark.needs(Promise.RAISES)
def test_the_bound_is_the_axis_and_not_the_buffer(backend):
    with bad_index("gather", 2, (0, 0), 2):
        ja.gather(W, 1, [[2]]).block_until_ready()


@each_dtype(DTYPES)
def test_dtypes(backend, rng, dtype):
    along_rows = random_gather(rng, (5, 37), 0, (7, 37), dtype)
    along_columns = random_gather(rng, (5, 9), 1, (5, 37), dtype)
    check_calls(backend, [along_rows, along_columns])


@pytest.mark.parametrize("dim", [0, 1])
def test_widths(backend, rng, dim):
    check_calls(backend, [random_gather(rng, (4, w), dim, (4, w)) for w in WIDTHS])


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -4, np.int64(1), np.int8(-2)], ids=repr)
def test_every_axis_whole_and_cropped(backend, rng, dim):
    shape, whole, cropped = (3, 4, 2, 5), [3, 4, 2, 5], [2, 3, 1, 4]
    whole[dim] = cropped[dim] = 7
    check_calls(backend, [random_gather(rng, shape, dim, s) for s in (whole, cropped)])


@pytest.mark.parametrize("dim", [0, -1])
def test_0d_counts_as_1d(backend, dim):
    assert_equal(ja.gather(f32(7), dim, i32(0)), f32(7))
    assert_equal(ja.gather(f32(7), dim, i32([0, 0])), f32([7, 7]))
    assert_equal(ja.gather(f32([7, 8]), dim, 1), f32(8))


@pytest.mark.parametrize(
    "index",
    [[], np.zeros((2, 0), np.int32), np.zeros((0, 1, 4), np.int32), np.zeros((0, 2), np.float32)],
    ids=["list", "same rank", "other rank", "float"],
)
def test_an_empty_index_skips_the_rank_and_dtype_checks(backend, index):
    assert_equal(ja.gather(X, 1, index), np.zeros(np.shape(index), np.float32))
    assert_equal(grad_of_sum(lambda x: ja.gather(x, 1, index))(X), np.zeros_like(X))


def test_an_empty_input(backend):
    Call("gather", np.zeros((0, 3), np.float32), 1, np.zeros((0, 2), np.int32)).check(backend)


@each_dtype(INEXACT)
def test_gradient_of_a_cropped_gather(backend, rng, dtype):
    call = random_gather(rng, (3, 4, 21), 1, (2, 30, 19), dtype)
    cotangent = random_values(rng, (2, 30, 19), dtype)
    call.check_vjp(backend, cotangent, [reference.gather_grad(cotangent, *call.args)])


def test_mapping_0d_operands(backend):
    pick = jax.jit(jax.vmap(lambda x, index: ja.gather(x, 0, index)))
    assert_equal(pick(X, i32([2, 0])), f32([3, 4]))
    assert_equal(pick(f32([7, 8]), i32([0, 0])), f32([7, 8]))


@pytest.mark.parametrize(
    ("dim", "index_shape", "patterns"),
    [
        pytest.param(1, (2,), ["index", r"\b1\b|\(2,\)", r"\b2\b"], id="lower rank"),
        pytest.param(1, (1, 1, 1), ["index", r"\b3\b", r"\b2\b"], id="higher rank"),
        pytest.param(1, (5, 1), ["index", r"\b5\b", r"\b2\b"], id="larger off dim"),
        pytest.param(2, (1, 1), ["dim", r"\b2\b"], id="dim too high"),
        pytest.param(-3, (1, 1), ["dim", "-3"], id="dim too low"),
        pytest.param(1.0, (1, 1), ["dim"], id="float dim"),
    ],
)
def test_wrong_shapes(dim, index_shape, patterns):
    Call("gather", X, dim, np.zeros(index_shape, np.int32)).check_refused(*patterns)


def test_x_is_not_broadcast_to_the_index():
    Call("gather", X[:1], 1, i32([[0], [1]])).check_refused("index")
