"""Decides what each gather and scatter of a body becomes."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn

from jax_aclnn._accelerate import fusion, single
from jax_aclnn._accelerate.graph import Graph, Left, Step
from jax_aclnn._walk import jaxprs
from jax_aclnn._walk.jaxprs import Program


def _no_pattern(eqn: JaxprEqn, graph: Graph) -> Step:
    raise Left("no kernel gains on it")


# What an equation becomes if it is not fused with others.
PATTERNS: dict[str, Callable[[JaxprEqn, Graph], Step]] = {
    "gather": single.gather,
    "dynamic_slice": single.one_row,
    "scatter-add": single.scatter_add,
    "scatter-max": single.scatter_extreme,
    "scatter-min": single.scatter_extreme,
    "bcoo_dot_general": single.bcoo_product,
    **dict.fromkeys(["scatter", "scatter-mul", "scatter-sub"], _no_pattern),
}


def is_candidate(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "dynamic_slice":
        return single.is_one_row(eqn)
    return eqn.primitive.name in (*PATTERNS, *fusion.LOOKUPS)


class Plan:
    def __init__(self, program: Program):
        self.graph = graph = Graph(program, is_candidate)
        self.steps: dict[int, Step] = {}  # A key is the identity of an equation.
        self.notes: dict[int, str] = {}  # Each candidate has one.
        for eqn in filter(is_candidate, graph.eqns):
            self.notes[id(eqn)] = self._match(eqn)

    def _match(self, eqn: JaxprEqn) -> str:
        name, unfused = eqn.primitive.name, ""
        if id(eqn) in self.steps:
            return f"part of the {self.steps[id(eqn)].becomes} above"
        atoms: list[Any] = [*eqn.invars, *eqn.outvars]
        specs = ((self.graph.explicit_sharding(x) or x.aval.sharding).spec for x in atoms)
        if any(spec.reduced or spec.unreduced for spec in specs):
            return "left to XLA: its sharding has reduced or unreduced axes"
        if name in fusion.LOOKUPS:
            try:
                chain = fusion.fused(eqn, self.graph)
                # Two lookups may meet in one product, and only the first can be fused with it.
                if chain.keys().isdisjoint(self.steps):
                    self.steps |= chain
                    return chain[id(eqn)].becomes
            except Left as reason:
                unfused = f" (not fused: {reason})"
        if name not in PATTERNS:
            return f"embedding{unfused}"
        try:
            self.steps[id(eqn)] = step = PATTERNS[name](eqn, self.graph)
        except Left as reason:
            return f"left to XLA: {reason}"
        return step.becomes + unfused

    def rewritten(self) -> Graph:
        """The graph, in which an equation that has a step holds that in its parameters."""
        graph, eqns = self.graph, list[JaxprEqn]()
        needed = set(filter(jaxprs.is_variable, graph.outvars))
        for eqn in reversed(graph.eqns):
            if step := self.steps.get(id(eqn)):
                own = {"step": step, "shardings": list(map(graph.explicit_sharding, step.operands))}
                eqn = eqn.replace(invars=list(step.operands), params=own)
            # A step reads a mask or zeros before their broadcast, which an eager call would fill.
            if eqn.primitive.name != "broadcast_in_dim" or eqn.outvars[0] in needed:
                needed.update(filter(jaxprs.is_variable, eqn.invars))
                eqns.append(eqn)
        graph.eqns = eqns[::-1]
        return graph
