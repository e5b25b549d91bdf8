"""One body of a traced function as a flat list of equations, in which patterns are matched."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import NamedSharding, PartitionSpec

from jax_aclnn._walk import jaxprs
from jax_aclnn._walk.jaxprs import Program

# JAX's annotations do not say that these have the types of arrays.
Atom = Any  # A variable or a literal.
Equation = Any

# `jnp.take`, `jnp.where` and `jnp.mean` are small calls, and a pattern must see through them. A
# larger call is the user's own, and is traced and compiled only once if it stays a call.
_MOST_INLINED_EQUATIONS = 32
# With these, indexing prepares its operands.
_OF_INDEXING = ("lt", "select_n", "convert_element_type", "broadcast_in_dim")


class Step(NamedTuple):
    """What an equation becomes: `compute(*operands)` gives its one result."""

    becomes: str
    compute: Callable[..., Any]
    operands: Sequence[Atom]


class Left(Exception):
    """A pattern raises this to leave an equation as it is. The message is the reason."""


class Graph:
    """It has the fields of a jaxpr with constants, so a walk can evaluate it."""

    def __init__(self, program: Program, is_candidate: Callable[[JaxprEqn], bool]):
        jaxpr = jaxprs.jaxpr_of(program)
        self.constvars, self.consts = jaxpr.constvars, getattr(program, "consts", ())
        self.invars, self.eqns = jaxpr.invars, list[JaxprEqn]()
        self._is_candidate = is_candidate
        self._derived: set[Var] = set()  # They may come from a candidate, so may be in its pattern.
        self.outvars = self._add(jaxpr, {}, None)
        self._writers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._readers = collections.defaultdict[Var, list[JaxprEqn | None]](list)
        for reader, atoms in [*((eqn, eqn.invars) for eqn in self.eqns), (None, self.outvars)]:
            for var in filter(jaxprs.is_variable, atoms):
                self._readers[var].append(reader)

    def only_reader(self, var: Var) -> Equation | None:
        """The equation that reads `var`, if it does so once and nothing else needs it."""
        readers = self._readers[var]
        return readers[0] if len(readers) == 1 else None

    def unbroadcast(self, atom: Atom) -> tuple[Atom, tuple[int, ...]]:
        """What `atom` is a broadcast of, and the shape that gives that the rank of `atom`."""
        eqn = self._writers.get(atom) if jaxprs.is_variable(atom) else None
        if not eqn or eqn.primitive.name != "broadcast_in_dim":
            return atom, atom.aval.shape
        source, inner = self.unbroadcast(eqn.invars[0])
        sizes = dict(zip(eqn.params["broadcast_dimensions"], inner, strict=False))
        return source, tuple(sizes.get(axis, 1) for axis in range(atom.aval.ndim))

    def is_zero(self, atom: Atom) -> bool:
        while (eqn := jaxprs.is_variable(atom) and self._writers.get(atom)) and (
            eqn.primitive.name in ("broadcast_in_dim", "convert_element_type", "pvary")
        ):
            atom = eqn.invars[0]
        return isinstance(atom, Literal) and not np.any(atom.val)

    def explicit_sharding(self, atom: Atom) -> NamedSharding | None:
        """The sharding that an operand had, or would have had, before it left an explicit mesh.

        JAX 0.10 indexes with `out_sharding` on an automatic mesh, where no kernel can run.
        """
        eqn: Equation = self._writers.get(atom) if jaxprs.is_variable(atom) else None
        if not eqn or atom.aval.sharding.mesh.explicit_axes:
            return None
        name = eqn.primitive.name
        source: Atom = eqn.invars[0] if eqn.invars else None
        if name == "reshard":
            return source.aval.sharding if source.aval.sharding.mesh.explicit_axes else None
        if name not in _OF_INDEXING or not (found := self.explicit_sharding(source)):
            return None
        kept = eqn.params.get("broadcast_dimensions", range(source.aval.ndim))
        entries = dict(zip(kept, found.spec, strict=True))
        return found.update(spec=PartitionSpec(*map(entries.get, range(atom.aval.ndim))))

    def _add(self, jaxpr: Any, names: dict[Var, Atom], caller: JaxprEqn | None) -> list[Atom]:
        """Appends a body's equations. That of a call may be shared, so it gets new variables."""

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [names.get(x, x) if jaxprs.is_variable(x) else x for x in atoms]

        for old in jaxpr.eqns:
            eqn = old.replace(invars=renamed(old.invars))
            if caller:
                stack = caller.source_info.name_stack + old.source_info.name_stack
                source = caller.source_info.replace(name_stack=stack)
                eqn = eqn.replace(outvars=[Var(x.aval) for x in old.outvars], source_info=source)
            follows = any(x in self._derived for x in eqn.invars if jaxprs.is_variable(x))
            # Only a whole program that is one call keeps it, so that it is compiled once.
            if (caller or len(jaxpr.eqns) > 1) and self._inlines(eqn, follows):
                body = jaxprs.jaxpr_of(jaxprs.body_of(eqn))
                results = self._add(body, dict(zip(body.invars, eqn.invars, strict=True)), eqn)
            else:
                self.eqns.append(eqn)
                results = eqn.outvars
                if self._is_candidate(eqn) or (follows and eqn.primitive.name != "dot_general"):
                    self._derived.update(results)
            names.update(zip(old.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    def _inlines(self, eqn: JaxprEqn, follows_a_candidate: bool) -> bool:
        if eqn.primitive.name != "jit" or not _is_plain_call(eqn):
            return False
        inner = list(jaxprs.equations_in(eqn))
        is_wanted = follows_a_candidate or any(map(self._is_candidate, inner))
        return is_wanted and len(inner) <= _MOST_INLINED_EQUATIONS


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether a `jit` asks for nothing that inlining would lose, and has no constants, which the
    body of a checkpoint could not hold."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        params["jaxpr"].consts
        or any(hasattr(each, "device_set") for each in shardings)
        or any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
    )
