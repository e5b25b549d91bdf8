"""Seeded random calls against the reference, and the adjoint identity."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from helpers import DTYPES, FLOATS, INEXACT, check_vmap, fix_others, random_values

from . import strategies
from .differences import inner
from .examples import linear_operands

pytestmark = pytest.mark.x64

OPS = {
    "embedding": (strategies.embeddings, DTYPES),
    "gather": (strategies.gathers, DTYPES),
    "scatter_add": (strategies.scatter_adds, DTYPES),
    "index_add": (strategies.index_adds, DTYPES),
    "split": (strategies.splits, DTYPES),
    "lerp": (strategies.lerps, INEXACT),
    "lerp_inplace": (functools.partial(strategies.lerps, op="lerp_inplace"), INEXACT),
    "embedding_bag": (strategies.embedding_bags, FLOATS),
}
each_op = pytest.mark.parametrize("op", OPS)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def draw_maker(data, op):
    strategy, dtypes = OPS[op]
    # Floats come first, where Hypothesis looks most.
    return data.draw(strategy(data.draw(st.sampled_from(dtypes[::-1]))))


@each_op
@given(data=st.data(), rng=generators)
def test_values(backend, op, data, rng):
    call = draw_maker(data, op)(rng)
    note(repr(call))
    call.check(backend)


@each_op
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), rng=generators)
def test_vmap_over_any_axes(backend, op, data, rng):
    make = draw_maker(data, op)
    calls = [make(rng) for _ in range(data.draw(st.sampled_from([2, 3, 1])))]
    note(repr(calls))
    arrays = calls[0].arrays
    always_mapped = data.draw(st.integers(0, len(arrays) - 1))
    in_axes = [
        data.draw(st.integers(0, array.ndim))
        if i == always_mapped or data.draw(st.booleans())
        else None
        for i, array in enumerate(arrays)
    ]
    check_vmap(backend, calls, in_axes)


@each_op
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), rng=generators)
def test_adjoint_identity(backend, op, data, rng):
    """<A x, y> = <x, transpose(A) y>, with A x from the reference."""
    strategy, dtypes = OPS[op]
    if op == "embedding_bag":
        strategy = functools.partial(strategy, modes=("sum", "mean"))
    dtype = data.draw(st.sampled_from([d for d in dtypes if d.name in ("float64", "complex128")]))
    call = data.draw(strategy(dtype))(rng)
    note(repr(call))
    choices = [linear_operands(call)]
    if call.options.get("per_sample_weights") is not None:
        choices.append(call.differentiable[-1:])
    free = data.draw(st.sampled_from(choices))
    image = call.expected()
    cotangent = jax.tree.map(lambda leaf: random_values(rng, leaf.shape, dtype), image)

    @jax.jit
    def transposed(arrays, cotangent):
        function, point = fix_others(call.library, arrays, free)
        return jax.linear_transpose(function, *point)(cotangent)

    pulled_back = jax.device_get(transposed(call.arrays, cotangent))
    point = [call.arrays[i] for i in free]
    np.testing.assert_allclose(inner(point, pulled_back), inner(image, cotangent), 1e-10, 1e-10)
