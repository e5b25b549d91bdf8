"""Evaluates a jaxpr again, through its calls, loops and branches, over any type of value."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_aclnn._core.workarounds import checkpoint_of, custom_derivative_of, scan_counts
from jax_aclnn._walk import jaxprs
from jax_aclnn._walk.jaxprs import Program

V = TypeVar("V")


class Walk(Generic[V]):
    """It hands each equation that it `enters` to the method for its kind, and others to `apply`."""

    def __call__(self, program: Program, args: Sequence[V]) -> list[V]:
        return jaxprs.evaluate(program, args, self._equation, self.lift)

    def _equation(self, eqn: JaxprEqn, operands: list[V]) -> list[V]:
        if not (kind := kind_of(eqn)) or not self.enters(eqn, operands):
            return self.apply(eqn, operands)
        with eqn.ctx.manager:
            return getattr(self, kind, self.apply)(eqn, operands)

    def lift(self, constant: Any) -> V:
        return constant

    def enters(self, eqn: JaxprEqn, operands: list[V]) -> bool:
        return True

    def apply(self, eqn: JaxprEqn, operands: list[V]) -> list[V]:
        return jaxprs.bind(eqn, operands)

    def call(self, eqn: JaxprEqn, operands: list[V]) -> list[V]:
        return self(jaxprs.body_of(eqn), operands)


# The method of a walk for each primitive that has a body. A walk without it applies the equation.
_KINDS = {
    **dict.fromkeys(["jit", "closed_call", "eval_jaxpr"], "call"),
    "scan": "scan",
    "while": "while_loop",
    "cond": "cond",
    "shard_map": "shard_map",
}


def kind_of(eqn: JaxprEqn) -> str | None:
    if eqn.params.get("branches_platforms"):  # Only the original knows how to lower its branches.
        return None
    if custom_derivative_of(eqn):
        return "custom_derivative"
    return "checkpoint" if checkpoint_of(eqn) else _KINDS.get(eqn.primitive.name)


def scan_parts(eqn: JaxprEqn, operands: Sequence[V]) -> tuple[list[V], list[V], list[V]]:
    """The constants, the carried values and the scanned ones."""
    fixed, carried = scan_counts(eqn)
    return [*operands[:fixed]], [*operands[fixed : fixed + carried]], [*operands[fixed + carried :]]


# Each of these builds an equation like `eqn` around a new body, whose arguments are pytrees.


def scan_like(eqn: JaxprEqn, body: Callable[[Any, Any], Any], start: Any, xs: Any) -> Any:
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    return lax.scan(body, start, xs, **options)


def shard_map_like(eqn: JaxprEqn, body: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`body` returns its results in a tuple, and then a pytree that is the same on all devices."""
    params = eqn.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), jax.P()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)


def checkpoint_like(eqn: JaxprEqn, body: Callable[[], Any]) -> Any:
    params = checkpoint_of(eqn) or {}
    prevent_cse = bool(params.get("prevent_cse", True))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])()
