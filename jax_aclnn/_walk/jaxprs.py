"""An interpreter for jaxprs over any type of value, and helpers that read equations."""

import contextlib
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jax_aclnn._core.workarounds import checkpoint_of, custom_derivative_of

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
    jaxpr = jaxpr_of(program)
    consts = map(lift, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if is_variable(v)}
    last_use.update((v, -1) for v in jaxpr.outvars if is_variable(v))

    def read(atom: Any) -> V:
        return values[atom] if is_variable(atom) else lift(atom.val)

    for i, eqn in enumerate(jaxpr.eqns):
        with _as_traced(eqn):
            results = apply(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
        for variable in filter(is_variable, eqn.invars):
            if last_use[variable] == i:  # An eager pass would otherwise keep every array alive.
                values.pop(variable, None)
    return list(map(read, jaxpr.outvars))


def traced(function: Callable[..., Any], *args: Any) -> tuple[Program, Callable[..., Any]]:
    """Its jaxpr, and a function that makes its result of the jaxpr's. Any leaf may be no array."""
    outline: list[Any] = []

    def traced_leaves(*args: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*args))
        kept = {i: x for i, x in enumerate(leaves) if not isinstance(x, jax.core.Tracer)}
        outline[:] = structure, kept
        return [x for i, x in enumerate(leaves) if i not in kept]

    def result_of(arrays: Sequence[Any]) -> Any:
        (structure, kept), rest = outline, iter(arrays)
        return structure.unflatten(
            kept[i] if i in kept else next(rest) for i in range(structure.num_leaves)
        )

    return jax.make_jaxpr(traced_leaves)(*args), result_of


def is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)


@contextlib.contextmanager
def _as_traced(eqn: JaxprEqn) -> Iterator[None]:
    """Keeps the equation's line and name stack, for errors and profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def later(function: Callable[..., V]) -> Callable[..., V]:
    """Wraps `function` to run later with the current equation's source line and name stack."""
    now = source_info_util.current()

    def run(*args: Any) -> V:
        with source_info_util.user_context(now.traceback, name_stack=now.name_stack):
            return function(*args)

    return run


def bind(eqn: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def jaxpr_of(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def place_of(eqn: JaxprEqn) -> str:
    """The file, the line and the code that an equation comes from."""
    place = source_info_util.summarize(eqn.source_info)
    found = re.match(r"(.*?):(\d+)", place)
    code = found and linecache.getline(found[1], int(found[2])).strip()
    return f"{place}, `{code}`" if code else place


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    return checkpoint_of(eqn) or custom_derivative_of(eqn) or eqn.params


def body_of(eqn: JaxprEqn) -> Program:
    params = params_of(eqn)
    return params.get("jaxpr") or params["call_jaxpr"]


def equations_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """This one, and all that are nested in it."""
    yield eqn
    for jaxpr in jaxprs_in_params(params_of(eqn)):
        for inner in jaxpr.eqns:
            yield from equations_in(inner)


def type_of_operand(eqn: JaxprEqn) -> Any:
    return eqn.invars[0].aval


def type_of_result(eqn: JaxprEqn, position: int = 0) -> Any:
    return eqn.outvars[position].aval
