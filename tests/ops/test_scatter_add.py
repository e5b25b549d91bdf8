import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    DTYPES,
    INEXACT,
    WIDTHS,
    Call,
    X,
    assert_equal,
    check_calls,
    each_dtype,
    f32,
    grad_of_sum,
    i32,
    random_ids,
    random_values,
)


def random_scatter(rng, shape, dim, index_shape, src_shape=None, dtype=np.float32):
    index = random_ids(rng, index_shape, shape[dim])
    src = random_values(rng, src_shape or index_shape, dtype)
    return Call("scatter_add", random_values(rng, shape, dtype), dim, index, src)


@pytest.mark.also_auto
def test_an_index_smaller_than_both_operands(backend):
    def scatter(src):
        return ja.scatter_add(np.zeros((2, 2), np.float32), 1, [[1, 1]], src)

    assert_equal(scatter(X), f32([[0, 3], [0, 0]]))
    assert_equal(grad_of_sum(scatter)(X), f32([[1, 1, 0], [0, 0, 0]]))


@each_dtype(DTYPES)
def test_dtypes(backend, rng, dtype):
    along_rows = random_scatter(rng, (5, 37), 0, (11, 37), dtype=dtype)
    along_columns = random_scatter(rng, (5, 9), 1, (5, 37), dtype=dtype)
    check_calls(backend, [along_rows, along_columns])


@pytest.mark.parametrize("dim", [0, 1])
def test_widths(backend, rng, dim):
    check_calls(backend, [random_scatter(rng, (4, w), dim, (4, w)) for w in WIDTHS])


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, np.int64(-3)], ids=repr)
def test_every_axis_whole_and_cropped(backend, rng, dim):
    shape, whole, cropped = (3, 4, 2, 5), [3, 4, 2, 5], [2, 3, 1, 4]
    whole[dim] = cropped[dim] = 7
    larger_src = [size + 2 for size in cropped]
    calls = [
        random_scatter(rng, shape, dim, whole),
        random_scatter(rng, shape, dim, cropped, larger_src),
    ]
    check_calls(backend, calls)


def test_0d_counts_as_1d(backend):
    assert_equal(ja.scatter_add(f32(7), 0, i32(0), f32(2)), f32(9))
    assert_equal(ja.scatter_add(f32(7), -1, i32([0, 0]), f32([1, 2])), f32(10))
    assert_equal(ja.scatter_add(f32([7, 8]), 0, 1, 2.0), f32([7, 10]))


def test_an_empty_index_changes_nothing(backend):
    def scatter(x, src):
        return ja.scatter_add(x, 1, np.zeros((2, 0), np.int32), src)

    assert_equal(scatter(X, X), X)
    assert_equal(grad_of_sum(scatter, (0, 1))(X, X), (np.ones_like(X), np.zeros_like(X)))


def test_an_empty_destination(backend, rng):
    random_scatter(rng, (0, 3), 1, (0, 2)).check(backend)


@pytest.mark.parametrize("donate", [(), (0,)], ids=["kept", "donated"])
def test_x_and_src_may_be_the_same_array(backend, donate):
    # Each update reads a value that an earlier one has overwritten in the result.
    scatter = jax.jit(lambda x: ja.scatter_add(x, 0, [1, 2, 3, 0], x), donate_argnums=donate)
    assert_equal(scatter(jnp.copy(f32([1, 10, 100, 1000]))), f32([1001, 11, 110, 1100]))


def test_gradient_when_x_is_src(backend):
    def weighted(x):
        return ja.scatter_add(x, 0, [1, 1], x) * f32([1, 10, 100])

    assert_equal(grad_of_sum(weighted)(f32([1, 2, 3])), f32([11, 20, 100]))


@each_dtype(INEXACT)
def test_gradients_of_a_cropped_scatter(backend, rng, dtype):
    call = random_scatter(rng, (3, 4, 21), 1, (2, 6, 19), (4, 7, 20), dtype)
    _, index, src = call.arrays
    cotangent = random_values(rng, (3, 4, 21), dtype)
    src_grad = np.zeros_like(src)
    src_grad[:2, :6, :19] = reference.gather(cotangent, 1, index)
    call.check_vjp(backend, cotangent, [cotangent, src_grad])


@pytest.mark.parametrize(
    ("dim", "index_shape", "src_shape", "patterns"),
    [
        pytest.param(1, (2,), (2,), ["index"], id="index of lower rank"),
        pytest.param(1, (2, 2), (2, 2, 1), ["src"], id="src of higher rank"),
        pytest.param(1, (5, 1), (5, 1), ["index", r"\b5\b", r"\b2\b"], id="larger than x"),
        pytest.param(1, (2, 7), (2, 4), ["src", r"\b7\b", r"\b4\b"], id="larger than src on dim"),
        pytest.param(1, (2, 4), (1, 4), ["index", "src"], id="larger than src off dim"),
        pytest.param(2, (1, 1), (1, 1), ["dim", r"\b2\b"], id="dim too high"),
        pytest.param(-3, (1, 1), (1, 1), ["dim", "-3"], id="dim too low"),
    ],
)
def test_wrong_shapes(dim, index_shape, src_shape, patterns):
    index, src = np.zeros(index_shape, np.int32), np.zeros(src_shape, np.float32)
    Call("scatter_add", X, dim, index, src).check_refused(*patterns)
