import numpy as np
import pytest

import jax_aclnn as ja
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


def random_index_add(rng, shape, dim, count, dtype=np.float32, **options):
    source_shape = list(shape)
    source_shape[dim] = count
    x, source = random_values(rng, shape, dtype), random_values(rng, source_shape, dtype)
    return Call("index_add", x, dim, random_ids(rng, count, shape[dim]), source, **options)


@pytest.mark.also_auto
def test_repeated_ids_add_up(backend):
    result = ja.index_add(np.zeros((2, 3), np.float32), 0, [1, 1], X)
    assert_equal(result, f32([[0, 0, 0], [5, 7, 9]]))


@each_dtype(DTYPES)
def test_dtypes(backend, rng, dtype):
    check_calls(backend, [random_index_add(rng, (7, 37), dim, 11, dtype) for dim in (0, 1)])


def test_widths(backend, rng):
    check_calls(backend, [random_index_add(rng, (5, w), 0, 23) for w in WIDTHS])


def test_every_axis(backend, rng):
    dims = [0, 1, 2, -1, np.int64(-2)]
    calls = [random_index_add(rng, (3, 4, 5), dim, 6) for dim in dims]
    check_calls(backend, [*calls, random_index_add(rng, (4,), 0, 9)])


def test_empty_operands(backend, rng):
    cases = [((3, 2), 0), ((0, 2), 0), ((3, 0), 2)]
    check_calls(backend, [random_index_add(rng, shape, 0, count) for shape, count in cases])


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        ("float32", 0.3),
        ("float32", 0),
        ("float32", -2),
        pytest.param("float64", 0.3, marks=pytest.mark.x64),
        ("bfloat16", -0.5),
        ("complex64", 0.5 - 2j),
        ("int32", -3),
        ("uint8", 3),
    ],
)
def test_alpha_scales_the_source(backend, rng, dtype, alpha):
    random_index_add(rng, (4, 19), 0, 9, dtype, alpha=alpha).check(backend)


def test_a_scaled_half_source_is_rounded_only_with_the_sum(backend):
    # 3 * 129 = 387 needs nine bits, and bfloat16 has eight.
    x, source = np.array([-384], "bfloat16"), np.array([129], "bfloat16")
    assert_equal(ja.index_add(x, 0, [0], source, alpha=3), np.array([3], "bfloat16"))


def test_x_and_source_may_be_the_same_array(backend):
    x = f32([1, 10, 100])
    assert_equal(ja.index_add(x, 0, [1, 2, 0], x), f32([101, 11, 110]))


@each_dtype(INEXACT)
def test_gradients(backend, rng, dtype):
    call = random_index_add(rng, (2, 5, 19), 1, 7, dtype, alpha=-2)
    cotangent = random_values(rng, (2, 5, 19), dtype)
    source_grad = (-2 * cotangent[:, call.arrays[1]]).astype(dtype)
    call.check_vjp(backend, cotangent, [cotangent, source_grad])


def test_gradient_of_the_source_alone(backend):
    def weighted(source):
        return ja.index_add(X, 1, i32([2, 2]), source) * X

    assert_equal(grad_of_sum(weighted)(X[:, :2]), f32([[3, 3], [6, 6]]))


@pytest.mark.parametrize(
    ("dim", "index_shape", "source_shape", "patterns"),
    [
        pytest.param(0, (2, 2), (2, 3), ["index", "1"], id="2-D index"),
        pytest.param(0, (4,), (5, 3), ["source", r"\b4\b", r"\b5\b"], id="too many slices"),
        pytest.param(0, (5,), (4, 3), ["source", r"\b4\b", r"\b5\b"], id="too few slices"),
        pytest.param(0, (2,), (2, 7), ["source", r"\b7\b", r"\b3\b"], id="other width"),
        pytest.param(0, (2,), (2, 1), ["source"], id="no broadcasting"),
        pytest.param(0, (2,), (2,), ["source"], id="source of lower rank"),
        pytest.param(2, (2,), (2, 3), ["dim", r"\b2\b"], id="dim too high"),
        pytest.param(-3, (2,), (2, 3), ["dim", "-3"], id="dim too low"),
    ],
)
def test_wrong_shapes(dim, index_shape, source_shape, patterns):
    index, source = np.zeros(index_shape, np.int32), np.zeros(source_shape, np.float32)
    Call("index_add", X, dim, index, source).check_refused(*patterns)


def test_a_fractional_alpha_is_not_truncated_for_integers():
    Call("index_add", i32([1, 2]), 0, i32([0]), i32([4]), alpha=0.5).check_refused("alpha")
