"""What the program does with the operands and the results of the equation being lowered.

A wrong answer here costs only time.
"""

import collections
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jax_aclnn._core import workarounds

# The equation being lowered and those that enclose it, each with its jaxpr.
Path = Sequence[tuple[Jaxpr, JaxprEqn]]

# XLA inlines these before it fuses.
_CALLS = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2")
# These cost nothing, so what lies beyond them is the neighbour.
_VIEWS = ("reshape", "squeeze", "pvary", "stop_gradient", "sharding_constraint", "name")
# These need their operands and their results in memory. So do ours, but for `_OURS_FUSIBLE`.
_WALLS = (
    *("dot_general", "conv", "sort", "top_k", "cum", "fft", "scatter", "cond", "scan", "while"),
    *("shard_map", "all_", "psum", "ffi_call", "optimization_barrier", "jax_aclnn_"),
)
_OURS_FUSIBLE = ("jax_aclnn_lerp", "jax_aclnn_split", "jax_aclnn_concatenate")


class Neighbours:
    """If the equation cannot be found, it has none."""

    def __init__(self) -> None:
        self._path = workarounds.equations_being_lowered()

    def fuse_with_operands(self) -> bool:
        """Whether XLA could compute an operand as it reads it. A small one does not count."""
        return any(
            _is_fusible(other)
            for _, eqn in self._path[:1]
            for operand in eqn.invars
            if 4 * _size(operand) >= max(map(_size, eqn.outvars))
            for other in _writers(operand, self._path)
        )

    def fuse_with_table(self) -> bool:
        """Whether XLA could compute only those parts of the first operand that are read."""
        tables = [eqn.invars[0] for _, eqn in self._path[:1]]
        return any(_is_fusible(other) for table in tables for other in _writers(table, self._path))

    def fuse_with_results(self) -> bool:
        return any(_is_fusible(other) for other in self._readers())

    def add_result_to_another(self) -> bool:
        """JAX does that to a gradient if a `jit` or a checkpoint has hidden its running sum."""
        return any(other.primitive.name in ("add", "add_any") for other in self._readers())

    def _readers(self) -> Iterator[JaxprEqn]:
        for _, eqn in self._path[:1]:
            for result in eqn.outvars:
                yield from _readers(result, self._path)


def _size(atom: Any) -> int:
    return atom.aval.size


def _is_fusible(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name.startswith(("convert", *_OURS_FUSIBLE)) or not name.startswith(_WALLS)


class _Uses:
    def __init__(self, jaxpr: Jaxpr):
        self.writer = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.readers: dict[Var, list[tuple[JaxprEqn, int]]] = collections.defaultdict(list)
        for eqn in jaxpr.eqns:
            for position, atom in enumerate(eqn.invars):
                if isinstance(atom, Var):
                    self.readers[atom].append((eqn, position))


_USES: weakref.WeakKeyDictionary[Jaxpr, _Uses] = weakref.WeakKeyDictionary()


def _uses(jaxpr: Jaxpr) -> _Uses:
    return _USES.get(jaxpr) or _USES.setdefault(jaxpr, _Uses(jaxpr))


def _body(eqn: JaxprEqn) -> Jaxpr | None:
    return next(jaxprs_in_params(eqn.params), None) if eqn.primitive.name in _CALLS else None


def _caller(path: Path) -> JaxprEqn | None:
    """The call whose body holds the first equation of `path`."""
    body = _body(path[1][1]) if len(path) > 1 else None
    own = path[0][0]
    is_alike = body and (len(body.invars), len(body.outvars)) == (len(own.invars), len(own.outvars))
    return path[1][1] if is_alike else None


def _readers(var: Var, path: Path) -> Iterator[JaxprEqn]:
    jaxpr = path[0][0]
    for eqn, position in _uses(jaxpr).readers.get(var, ()):
        if body := _body(eqn):
            yield from _readers(body.invars[position], [(body, eqn), (jaxpr, eqn), *path[1:]])
        elif eqn.primitive.name in _VIEWS:
            yield from _readers(eqn.outvars[0], path)
        else:
            yield eqn
    if caller := _caller(path):
        for own, outer in zip(jaxpr.outvars, caller.outvars, strict=True):
            if own is var:
                yield from _readers(outer, path[1:])


def _writers(atom: Any, path: Path) -> Iterator[JaxprEqn]:
    jaxpr = path[0][0]
    if not isinstance(atom, Var):
        return
    if (eqn := _uses(jaxpr).writer.get(atom)) is None:
        if atom in jaxpr.invars and (caller := _caller(path)):
            yield from _writers(caller.invars[jaxpr.invars.index(atom)], path[1:])
    elif body := _body(eqn):
        inner = body.outvars[eqn.outvars.index(atom)]
        yield from _writers(inner, [(body, eqn), (jaxpr, eqn), *path[1:]])
    elif eqn.primitive.name in _VIEWS:
        yield from _writers(eqn.invars[0], path)
    else:
        yield eqn
