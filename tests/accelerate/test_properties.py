"""Random indexing expressions give the values, the types and the derivatives of plain JAX."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import jax_aclnn as ja
from helpers import BFLOAT16, random_values

from .same import check_same


def branched(f, *xs):
    return lax.cond(xs[1].sum() > 0, f, lambda *xs: 2 * f(*xs), *xs)


NESTINGS = {
    "jit": lambda f, *xs: jax.jit(f)(*xs),
    "checkpoint": lambda f, *xs: jax.checkpoint(f)(*xs),
    "cond": branched,
    "scan": lambda f, t, i, w: lax.map(lambda own: f(t, own, w), jnp.stack([i, i[::-1]])),
    "vmap of ids": lambda f, t, i, w: jax.vmap(f, (None, -1, None))(t, jnp.stack([i, ~i], -1), w),
    "vmap of tables": lambda f, t, i, w: jax.vmap(f, (1, None, None))(jnp.stack([t, -t], 1), i, w),
    "vmap of both": lambda f, *xs: jax.vmap(f)(*(jnp.stack([x, x[::-1]]) for x in xs)),
}


@st.composite
def programs(draw):
    """A function of a table, ids and a weight for each id, and those arguments."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    count = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)))
    axis = draw(st.sampled_from([0, 0, *range(len(shape))]))
    mode = draw(st.sampled_from(["fill", "clip", "promise_in_bounds"]))
    links = draw(st.lists(st.sampled_from(["weigh", "mask", "zero"]), max_size=2))
    ending = draw(st.sampled_from(["rows", "sum", "mean", "add", "max", "along"]))
    summed = axis + draw(st.integers(0, len(count) - 1))
    dtype = draw(st.sampled_from(["float32", "float32", BFLOAT16, "float16", "int32"]))
    # Out of range, the derivatives that JAX gives for these do not match its values.
    margin = 0 if mode == "promise_in_bounds" or ending == "max" else 2
    ids = rng.integers(-shape[axis] - margin, shape[axis] + margin, count)

    def function(table, ids, weights):
        def at(ids):
            return table.at[(slice(None),) * axis + (ids,)]

        if ending == "along":
            ids = jnp.resize(ids, (*shape[:axis], ids.size, *shape[axis + 1 :]))
            return jnp.take_along_axis(table, ids, axis, mode=mode)
        rows = at(ids).get(mode=mode)
        factor = weights.reshape(*count, *[1] * (len(shape) - axis - 1))
        for link in links:
            if link == "mask":
                rows = jnp.where(factor > 0, rows, 0)
            else:
                rows *= factor if link == "weigh" else factor > 0
        if ending in ("sum", "mean"):
            return getattr(rows, ending)(summed)
        return rows if ending == "rows" else getattr(at(ids[::-1]), ending)(rows, mode=mode)

    nestings = draw(st.lists(st.sampled_from(list(NESTINGS)), max_size=2))
    hypothesis.note(f"{axis=}, {mode=}, {links=}, {ending=}, {summed=}, {nestings=}")
    for name in nestings:
        function = functools.partial(NESTINGS[name], function)
    table, weights = (3 * random_values(rng, own) for own in (shape, count))
    ids = ids.astype(draw(st.sampled_from(["int32", "int16"])))
    return function, table.astype(dtype), ids, weights.astype(dtype)


# Each example compiles, so shrinking one would take minutes.
@hypothesis.settings(max_examples=2 * hypothesis.settings().max_examples, phases=["generate"])
@hypothesis.given(programs(), st.sampled_from(["cpu", "cpu", "auto"]))
def test_a_random_program_keeps_its_results(program, name):
    with ja.backend(name):
        check_same(*program)
