"""Refuses a transformation that chooses what to do with a table by the table's size.

`lazy` shows it a small table, so a function that gives labels or a mask by size would be misled.
"""

import collections
from typing import Any

import jax
from jax.extend.core import Literal

from jax_aclnn._walk import jaxprs

# How often these occur does not follow from shapes, as it does for a broadcast or a reduction.
_ARITHMETIC = ("add", "sub", "mul", "div", "sqrt", "rsqrt", "sign")


def check_ignores_sizes(update: Any, grads: list[Any], counts: dict[int, int]) -> None:
    """`update` takes dense gradients. `counts` has the rows of the small table of each RowGrad."""

    def arithmetic(rows: dict[int, int]) -> collections.Counter[Any]:
        types = [
            jax.ShapeDtypeStruct((rows.get(i) or g.shape[0], *g.shape[1:]), g.dtype)
            if i in counts
            else jax.ShapeDtypeStruct(jax.typeof(g).shape, jax.typeof(g).dtype)
            for i, g in enumerate(grads)
        ]
        eqns = (e for top in jax.make_jaxpr(update)(types).eqns for e in jaxprs.equations_in(top))
        return collections.Counter(
            _with_factors(e) for e in eqns if e.primitive.name in _ARITHMETIC
        )

    if arithmetic({}) != arithmetic(counts):
        raise ValueError(
            "lazy: the transformation chooses its steps by the size of a table, but it is shown "
            "only the named rows. Compute its labels or its mask from the real parameters, and "
            "pass that tree in place of the function."
        )


def _with_factors(eqn: Any) -> tuple[Any, ...]:
    """Two learning rates differ only in a factor. A mean's divisor is allowed to differ."""
    factors = eqn.invars if eqn.primitive.name == "mul" else ()
    return eqn.primitive.name, *(str(x.val) for x in factors if isinstance(x, Literal))
