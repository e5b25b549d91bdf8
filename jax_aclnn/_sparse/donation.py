"""Warns when a sparse step must copy a large array, because the caller has not donated it."""

import functools
import warnings
import weakref
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_aclnn._core.backend import TARGET_PREFIX
from jax_aclnn._core.workarounds import equations_being_lowered, must_survive

_LEAST_BYTES = 64 << 20
# The result of each of these can be in the memory of its operand.
_MOVES = ("pvary", "reshard", "sharding_constraint")
_WARNED: "weakref.WeakSet[Jaxpr]" = weakref.WeakSet()


def replacing(old: Array, new: Array) -> Array:
    """Returns `new`, which is `old` with some rows changed. Warns if that takes a large copy."""
    if not isinstance(old.size, int) or old.size * old.dtype.itemsize < _LEAST_BYTES:
        return new
    if isinstance(new, jax.core.Tracer):
        return _replacing_p.bind(new, old)
    _warn_of_eager_step(old.shape)
    return new


@functools.cache
def _warn_of_eager_step(shape: tuple[int, ...]) -> None:
    _warn(shape, "it runs outside jit, where nothing is donated")


def _warn(shape: tuple[int, ...], reason: str) -> None:
    warnings.warn(
        f"This sparse step copies a whole array of shape {shape} on every call, because {reason}. "
        "Donate the parameters and the optimizer's state to the outermost jit, and return their "
        "new values: pass donate_argnums to jax.jit or nnx.jit, or donate to eqx.filter_jit.",
        stacklevel=1,
    )


def _lower(ctx: mlir.LoweringRuleContext, new: Any, old: Any) -> list[Any]:
    nested = equations_being_lowered()
    if nested and (program := nested[-1][0]) not in _WARNED:
        position, main = _argument_behind(nested), ctx.module_context.symbol_table["main"]
        if position and must_survive(list(main.regions[0].blocks[0].arguments)[position]):
            _WARNED.add(program)
            _warn(nested[0][1].invars[-1].aval.shape, "that array was not donated")  # type: ignore[attr-defined]
    return [new]


# It gives its first operand. What is donated is known only when the program is lowered.
_replacing_p = Primitive(TARGET_PREFIX + "replacing")
_replacing_p.def_impl(lambda new, old: new)
_replacing_p.def_abstract_eval(lambda new, old: new)
ad.primitive_jvps[_replacing_p] = lambda xs, tangents: (replacing(xs[1], xs[0]), tangents[0])
ad.primitive_transposes[_replacing_p] = lambda cotangent, new, old: [cotangent, None]
batching.fancy_primitive_batchers[_replacing_p] = lambda _, xs, dims: (
    replacing(xs[1], xs[0]),
    dims[0],
)
mlir.register_lowering(_replacing_p, _lower, cacheable=False)


def _argument_behind(nested: list[tuple[Jaxpr, JaxprEqn]]) -> int | None:
    """Which argument of the program is the last operand of the innermost equation, if any is.

    Positions count from the end. Calls, loops and branches all pass their last operands to a body.
    """
    position = -1
    for jaxpr, eqn in nested:
        if len(eqn.invars) < -position:
            return None
        variable = eqn.invars[position]
        for earlier in reversed(jaxpr.eqns):
            if earlier.primitive.name in _MOVES and earlier.outvars[0] is variable:
                variable = earlier.invars[0]
        found = [i for i, own in enumerate(jaxpr.invars) if own is variable]
        if not found:
            return None
        position = found[0] - len(jaxpr.invars)
    return position
