"""The errors that it shares with lerp are in test_lerp.py, and its buffers in test_buffers.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    BFLOAT16,
    INEXACT,
    Call,
    X,
    assert_equal,
    check_calls,
    each_dtype,
    f32,
    grad_of_sum,
    random_values,
    refused,
)

pytestmark = pytest.mark.also_auto


@pytest.fixture
def start():
    """X in a buffer that JAX owns, and so can donate."""
    return jnp.copy(X)


def test_the_worked_values_of_lerp(backend):
    assert_equal(ja.lerp_inplace(jnp.float32(1e8), 1, 1), f32(1))
    assert_equal(ja.lerp_inplace(jnp.bfloat16(1024), 0, 0.999), np.array(1.0234375, BFLOAT16))
    grads = grad_of_sum(ja.lerp_inplace, (0, 1, 2))(f32([1, 2]), 5.0, 0.25)
    assert_equal(grads, (f32([0.75, 0.75]), f32(0.5), f32(7)))


@each_dtype(INEXACT)
def test_dtypes(backend, rng, dtype):
    start, end, weight = (random_values(rng, (2, 67), dtype) for _ in range(3))
    check_calls(backend, [Call("lerp_inplace", start, end, w) for w in (weight, 0.999)])


def test_end_and_weight_broadcast_to_start(backend, rng):
    cases = [[(3, 19), (19,), (3, 1)], [(3, 19), (), (19,)], [(0, 3), (3,), ()]]
    operands = [[random_values(rng, shape) for shape in shapes] for shapes in cases]
    check_calls(backend, [Call("lerp_inplace", *arrays) for arrays in operands])


def test_an_eager_call_consumes_only_start(backend, start):
    end, weight = jnp.copy(3 * X), jnp.copy(np.full_like(X, 0.25))
    assert_equal(ja.lerp_inplace(start, end, weight), 1.5 * X)
    assert start.is_deleted()
    assert_equal([end, weight], [3 * X, np.full_like(X, 0.25)])


def test_start_survives_when_it_is_also_end(backend, start):
    assert_equal(ja.lerp_inplace(start, start, 0.25), X)
    assert_equal(start, X)


def test_start_may_also_be_the_weight(backend, start):
    assert_equal(ja.lerp_inplace(start, 2 * X, start), X + X * X)


def test_a_numpy_start_is_left_alone(backend):
    # JAX can adopt a NumPy buffer without copying it, if it is aligned to 64 bytes.
    memory = np.ones(64, np.float32)
    start = memory[-memory.ctypes.data % 64 // 4 :][:32]
    assert_equal(ja.lerp_inplace(start, 5.0, 0.25), np.full(32, 2, np.float32))
    assert_equal(memory, np.ones(64, np.float32))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [(jax.jit, 1.25 * X), (jax.jacfwd, X), (jax.jacrev, X)],
    ids=["jit", "jacfwd", "jacrev"],
)
def test_start_survives_when_the_weight_is_a_tracer(backend, start, transform, expected):
    assert_equal(transform(lambda weight: ja.lerp_inplace(start, 2 * X, weight))(0.25), expected)
    assert_equal(start, X)


def test_an_unmapped_start_survives_vmap(backend, start):
    result = jax.vmap(lambda end: ja.lerp_inplace(start, end, 0.5))(np.stack([X, 3 * X]))
    assert_equal(result, np.stack([X, 2 * X]))
    assert_equal(start, X)


def test_start_survives_a_jit_that_does_not_donate_it(backend, start):
    assert_equal(jax.jit(ja.lerp_inplace)(start, 3 * X, 0.25), 1.5 * X)
    assert_equal(start, X)


def test_the_old_value_can_still_be_read_under_jit(backend, start):
    change = jax.jit(lambda x: ja.lerp_inplace(x, 3 * X, 0.25) - x, donate_argnums=0)
    assert_equal(change(start), 0.5 * X)


@pytest.mark.parametrize(
    ("end", "weight", "culprit"),
    [
        pytest.param(np.stack([X, X]), 0.5, "end", id="larger end"),
        pytest.param(X[None], 0.5, "end", id="end of higher rank"),
        pytest.param(X, np.stack([X, X]), "weight", id="larger weight"),
        pytest.param(X.astype(np.float16), 0.5, "end", id="other dtype"),
    ],
)
def test_start_survives_a_refused_call(start, end, weight, culprit):
    with refused("lerp_inplace", culprit):
        ja.lerp_inplace(start, end, weight)
    assert_equal(start, X)
