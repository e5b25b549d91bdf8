"""An interpreter for jaxprs over any type of value, and helpers that read equations."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jax_aclnn._core.workarounds import checkpoint_of

V = TypeVar("V")
# A jaxpr, with or without its constants.
Program = Any


def evaluate(
    program: Program,
    args: Sequence[V],
    apply: Callable[[JaxprEqn, list[V]], Sequence[V]],
    lift: Callable[[Any], V],
) -> list[V]:
    """`apply` evaluates an equation, and `lift` makes a value of a constant."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    consts = map(lift, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if _is_variable(v)}
    last_use.update((v, -1) for v in jaxpr.outvars if _is_variable(v))

    def read(atom: Any) -> V:
        return values[atom] if _is_variable(atom) else lift(atom.val)

    for i, eqn in enumerate(jaxpr.eqns):
        with _as_traced(eqn):
            results = apply(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
        for variable in filter(_is_variable, eqn.invars):
            if last_use[variable] == i:  # An eager pass would otherwise keep every array alive.
                values.pop(variable, None)
    return list(map(read, jaxpr.outvars))


def _is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)


@contextlib.contextmanager
def _as_traced(eqn: JaxprEqn) -> Iterator[None]:
    """Keeps the equation's line and name stack, for errors and profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def later(function: Callable[[], V]) -> Callable[[], V]:
    """Wraps `function` to run later with the current equation's source line and name stack."""
    now = source_info_util.current()

    def run() -> V:
        with source_info_util.user_context(now.traceback, name_stack=now.name_stack):
            return function()

    return run


def bind(eqn: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def body_of(eqn: JaxprEqn) -> Program:
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def equations_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """This one, and all that are nested in it."""
    yield eqn
    for jaxpr in jaxprs_in_params(checkpoint_of(eqn) or eqn.params):
        for inner in jaxpr.eqns:
            yield from equations_in(inner)


def type_of_operand(eqn: JaxprEqn) -> Any:
    return eqn.invars[0].aval


def type_of_result(eqn: JaxprEqn, position: int = 0) -> Any:
    return eqn.outvars[position].aval
