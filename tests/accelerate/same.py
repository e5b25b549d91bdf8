"""Compares an accelerated function with the plain one."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn as ja
from helpers import HALVES


def with_derivatives(function):
    """Its result, and both derivatives by its float arguments."""

    def run(*args):
        moving = {i: x for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)}

        def of_floats(moving):
            return function(*(moving.get(i, x) for i, x in enumerate(args)))

        result, tangent = jax.jvp(of_floats, [moving], [jax.tree.map(jnp.cos, moving)])
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return result
        cotangent = jnp.where(jnp.isfinite(result), jnp.cos(result / 8), 1).astype(result.dtype)
        return result, tangent, jax.vjp(of_floats, moving)[1](cotangent)

    return run


def assert_alike(got, wanted):
    """JAX rounds each partial sum of a half type, so those agree only roughly."""
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        tolerance = 0.1 if a.dtype in HALVES else 1e-4
        a, b = (np.asarray(x, "float64") for x in (a, b))
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def check_same(function, *args, around=with_derivatives):
    both = jax.jit(lambda *xs: [around(f)(*xs) for f in (ja.accelerate(function), function)])
    assert_alike(*both(*args))


def became(function, *args):
    """For each gather and scatter, what `explain` says of it."""
    lines = ja.accelerate(function).explain(*args).splitlines()
    return [line.partition(" -> ")[2] for line in lines[1::2]]
