"""Derivatives of NumPy functions by central differences in float64: no autodiff is involved.

The ops are polynomials, piecewise for `max`, so these are accurate to about STEP squared.
"""

import jax
import numpy as np

from helpers import fix_others

STEP = 1e-3


def along(function, directions):
    """The derivative of `function` along `directions`, as a function of the same arguments."""

    def derivative(*point):
        def moved(step):
            pairs = zip(point, directions, strict=True)
            return function(*(np.asarray(p + step * np.float64(d)) for p, d in pairs))

        return jax.tree.map(lambda a, b: (a - b) / (2 * STEP), moved(STEP), moved(-STEP))

    return derivative


def gradient(function):
    """The gradients of a scalar `function`, as a function of the same arguments."""

    def gradients(*point):
        result = tuple(np.zeros(np.shape(p)) for p in point)
        for argument, grad in enumerate(result):
            for cell in np.ndindex(grad.shape):
                unit = [np.zeros(np.shape(p)) for p in point]
                unit[argument][cell] = 1
                grad[cell] = along(function, unit)(*point)
        return result

    return gradients


def gradient_at(function, arrays, argnums):
    of_free, point = fix_others(function, arrays, argnums)
    return gradient(of_free)(*point)


def inner(first, second):
    """The sum of products of two pytrees. It conjugates neither, as JAX's transposes do not."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return sum((a * b).sum() for a, b in pairs)


def energy(result):
    """A scalar in NumPy or JAX that is cubic in `result` and weighs each element differently."""
    total, first = 0.0, 1
    for leaf in jax.tree.leaves(result):
        weights = np.cos(first + np.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype)
        total, first = total + (weights * leaf**3).sum(), first + leaf.size
    return total


def assert_matches(actual, estimate):
    """Compares float32 derivatives with estimates of the same structure."""
    assert jax.tree.structure(actual) == jax.tree.structure(estimate)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(estimate), strict=True):
        assert (got.shape, got.dtype) == (np.shape(wanted), np.float32)
        scale = np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale)


def check_gradient(call):
    """Compares the gradient of the call's energy with that of the reference."""
    grads = jax.grad(lambda *arrays: energy(call.library(*arrays)), call.differentiable)
    estimate = gradient_at(lambda *a: energy(call.reference(*a)), call.arrays, call.differentiable)
    assert_matches(jax.jit(grads)(*call.arrays), estimate)
