import jax
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    HALVES,
    INEXACT,
    WIDTHS,
    Call,
    Promise,
    X,
    assert_equal,
    check,
    check_calls,
    each_dtype,
    f32,
    grad_of_sum,
    random_values,
)

pytestmark = pytest.mark.also_auto


def random_lerp(rng, *shapes, dtype=np.float32):
    return Call("lerp", *(random_values(rng, shape, dtype) for shape in shapes))


def test_weight_one_gives_the_end_exactly(backend):
    assert_equal(ja.lerp(1e8, 1, 1), f32(1))


def test_bfloat16_does_not_round_the_weight(backend):
    assert_equal(ja.lerp(np.array(1024, BFLOAT16), 0, 0.999), np.array(1.0234375, BFLOAT16))


def test_gradients_of_all_three_arguments(backend):
    grads = grad_of_sum(ja.lerp, (0, 1, 2))(f32([1, 2]), 5.0, 0.25)
    assert_equal(grads, (f32([0.75, 0.75]), f32(0.5), f32(7)))


def test_python_integers_are_taken_as_floats(backend):
    assert_equal(ja.lerp([1, 2], 5, 0.25), f32([2, 2.75]))


@each_dtype(INEXACT)
def test_dtypes(backend, rng, dtype):
    array_weight = random_lerp(rng, (2, 67), (2, 67), (2, 67), dtype=dtype)
    start, end, _ = array_weight.arrays
    check_calls(backend, [array_weight, *(Call("lerp", start, end, w) for w in (0.3, 0.7))])


def test_lengths(backend, rng):
    check_calls(backend, [random_lerp(rng, length, length, ()) for length in WIDTHS])


def test_the_formula_switches_at_half(backend, rng):
    start, end = random_values(rng, 67), random_values(rng, 67)
    below_half = np.nextafter(np.float32(0.5), np.float32(0))
    for weight in f32([0, below_half, 0.5, 1, 2.5, -below_half, -0.5, -3]):
        expected = reference.lerp(start, end, weight)
        check(backend, lambda w=weight: ja.lerp(start, end, w), expected, Promise.UNFUSED_LERP)


def test_weights_zero_and_one_give_the_ends_exactly(backend, rng):
    start, end = random_values(rng, 67) * 1e6, random_values(rng, 67)
    check(backend, lambda: [ja.lerp(start, end, 0.0), ja.lerp(start, end, 1.0)], [start, end])


def test_infinities_and_nans_follow_the_formula(backend):
    start, end = f32([np.inf, 1, np.nan, 1, 1, np.inf]), f32([1, np.inf, 1, 2, np.inf, 1])
    weight = f32([0.25, 0.25, 0.75, np.nan, 0.75, 0.75])
    expected = f32([np.nan, np.inf, np.nan, np.nan, np.nan, np.inf])
    check(backend, lambda: ja.lerp(start, end, weight), expected)


def test_float16_does_not_overflow_on_the_way(backend):
    start = np.full(19, -60000, np.float16)
    check(backend, lambda: ja.lerp(start, -start, 0.25), np.full(19, -30000, np.float16))


@each_dtype([*HALVES, np.float64, np.complex64])
def test_a_float32_scalar_weight_keeps_the_dtype(backend, rng, dtype):
    start, end = random_values(rng, 67, dtype), random_values(rng, 67, dtype)
    Call("lerp", start, end, f32(0.999)).check(backend)


@pytest.mark.x64
def test_a_python_weight_keeps_the_dtype_with_x64_on(backend):
    assert_equal(ja.lerp(X, 3 * X, 0.25), 1.5 * X)
    assert_equal(jax.jit(ja.lerp)(X, 3 * X, 0.25), 1.5 * X)


def test_a_complex_python_weight(backend, rng):
    start, end = (random_values(rng, 19, np.complex64) for _ in range(2))
    # The second weight is small in each part but not in modulus.
    check_calls(backend, [Call("lerp", start, end, w) for w in (0.1 + 0.2j, 0.4 - 0.4j)])


BROADCASTS = [
    [(), (), ()],
    [(3, 19), (19,), ()],
    [(), (3, 19), (3, 1)],
    [(3, 1), (1, 19), (19,)],
    [(), (), (3, 19)],
    [(2, 1, 4, 1, 3), (5, 1, 2, 1), (2, 5, 1, 1, 3)],
    [(0, 3), (3,), (1, 1)],
]


def test_broadcasting(backend, rng):
    check_calls(backend, [random_lerp(rng, *shapes) for shapes in BROADCASTS])


def test_a_new_weight_does_not_recompile(backend, caplog):
    def compilations(start, weights):
        caplog.clear()
        with jax.log_compiles():
            for weight in weights:
                assert_equal(ja.lerp(start, 3 * start, weight), start * f32(1 + 2 * weight))
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    # No other test uses this shape, so the first call shows that compilations are counted.
    start = np.ones((1, 1, 13, 1), np.float32)
    assert compilations(start, [0.25]) > 0
    assert compilations(start, [0.125, 0.75, 1.0]) == 0


@each_dtype(INEXACT)
def test_gradients_sum_over_broadcast_axes(backend, rng, dtype):
    # Small multiples of 1/4 keep every product and sum exact in every dtype.
    start, end, cotangent = (rng.integers(-2, 3, s) for s in [(3, 1), (5,), (3, 5)])
    weight = rng.integers(0, 5, (3, 5)) / 4
    if np.dtype(dtype).kind == "c":
        start, weight, cotangent = start * (1 + 1j), weight + 0.25j, cotangent + 1j
    expected = [
        (cotangent * (1 - weight)).sum(axis=1, keepdims=True),
        (cotangent * weight).sum(axis=0),
        cotangent * (end - start),
    ]
    call = Call("lerp", start.astype(dtype), end.astype(dtype), weight.astype(dtype))
    call.check_vjp(backend, cotangent.astype(dtype), [grad.astype(dtype) for grad in expected])


def test_half_gradients_use_the_unrounded_weight(backend):
    start, end = np.zeros(1001, BFLOAT16), np.ones(1001, BFLOAT16)
    start_grad, weight_grad = grad_of_sum(ja.lerp, (0, 2))(start, end, f32(0.999))
    assert_equal(start_grad, np.full(1001, 1 - f32(0.999)).astype(BFLOAT16))
    assert_equal(weight_grad, f32(1001))


@pytest.mark.parametrize("op", ["lerp", "lerp_inplace"])
class TestErrors:
    @each_dtype([np.int32, np.uint8, bool])
    def test_exact_dtypes(self, op, dtype):
        x = X.astype(dtype)
        Call(op, x, x, 0.5).check_refused(np.dtype(dtype).name, error=TypeError)

    def test_a_weight_array_of_another_dtype(self, op):
        x = X.astype(BFLOAT16)
        Call(op, x, x, X).check_refused("weight", "bfloat16", "float32", error=TypeError)

    def test_a_complex_weight_for_real_operands(self, op):
        Call(op, X, X, 0.5j).check_refused("weight", error=TypeError)

    def test_an_end_that_does_not_broadcast(self, op):
        Call(op, X, np.zeros(5, np.float32), 0.5).check_refused("end", r"\(2, 3\)", r"\(5,\)")

    def test_a_weight_that_does_not_broadcast(self, op):
        Call(op, X, X, np.zeros(5, np.float32)).check_refused("weight", r"\(2, 3\)", r"\(5,\)")
