"""Whether all the devices of a shard_map reach an equation, so that it may hold a collective."""

import enum
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives

from jax_aclnn._core import workarounds
from jax_aclnn._core.arrays import varying_axes

# The mesh axes along which a value may differ between devices.
Axes = frozenset[str]

# These give one result to all the devices along their axes.
_AGREEING = ("psum", "pmax", "pmin", "all_gather")


class Flow(enum.Enum):
    """How the devices of a shard_map reach an equation."""

    UNIFORM = enum.auto()  # All of them do, or none does.
    DIVERGENT = enum.auto()  # It is in a branch or a loop whose condition may differ between them.
    UNKNOWN = enum.auto()  # The equations around it could not be found.


def enclosing_control_flow() -> Flow:
    """The flow of the equation that is being lowered, which must be under a shard_map.

    JAX lowers a shared `jit` only once, so it is divergent if any of its callers is.
    """
    enclosing = workarounds.equations_being_lowered()
    if not any(_is_shard_map(eqn) for _, eqn in enclosing):
        return Flow.UNKNOWN
    own = {id(eqn) for _, eqn in enclosing}
    is_divergent = any(own & _divergent_in(jaxpr) for jaxpr, _ in enclosing)
    return Flow.DIVERGENT if is_divergent else Flow.UNIFORM


_DIVERGENT: weakref.WeakKeyDictionary[Jaxpr, set[int]] = weakref.WeakKeyDictionary()


def _divergent_in(root: Jaxpr) -> set[int]:
    """The identities of the equations, at any depth, that only some devices may reach."""
    if root not in _DIVERGENT:
        walk = _Walk()
        walk.through(root, [Axes()] * len(root.invars), Axes(), Axes())
        _DIVERGENT[root] = walk.divergent
    return _DIVERGENT[root]


def _is_shard_map(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "shard_map"


def _names(axes: Any) -> Axes:
    return Axes(name for name in jax.tree.leaves(axes) if isinstance(name, str))


class _Walk:
    """Follows which values differ between devices, and notes the equations that they control.

    With `check_vma`, JAX's types say which values differ. Without it, a value may differ if it
    depends on a sharded input or on a collective such as `axis_index`.
    """

    def __init__(self) -> None:
        self.divergent: set[int] = set()
        self._seen: dict[Any, list[Axes]] = {}

    def through(self, jaxpr: Any, inputs: Sequence[Axes], guard: Axes, untyped: Axes) -> list[Axes]:
        """The axes along which each output differs.

        `guard` has the axes along which the enclosing conditions differ. `untyped` has those of
        the enclosing shard_maps that have `check_vma=False`.
        """
        jaxpr = jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr
        if (key := (jaxpr, tuple(inputs), guard, untyped)) in self._seen:
            return self._seen[key]
        found = dict(zip(jaxpr.invars, inputs, strict=True))

        def axes_of(var: Any) -> Axes:
            if isinstance(var.aval, jax.ref.AbstractRef):  # Any device may have written to it.
                return untyped
            typed = varying_axes(var.aval) if isinstance(var.aval, jax.core.ShapedArray) else Axes()
            return typed if isinstance(var, Literal) else typed | (found.get(var, typed) & untyped)

        for eqn in jaxpr.eqns:
            if guard:
                self.divergent.add(id(eqn))
            outputs = self._outputs(eqn, list(map(axes_of, eqn.invars)), guard, untyped)
            found.update(zip(eqn.outvars, outputs, strict=True))
        return self._seen.setdefault(key, list(map(axes_of, jaxpr.outvars)))

    def _outputs(self, eqn: JaxprEqn, inputs: list[Axes], guard: Axes, untyped: Axes) -> list[Axes]:
        params, inner = eqn.params, list(jaxprs_in_params(eqn.params))
        if eqn.primitive is primitives.cond_p:
            condition, *operands = inputs
            branches = [self.through(each, operands, guard | condition, untyped) for each in inner]
            return [condition.union(*axes) for axes in zip(*branches, strict=True)]
        if eqn.primitive is primitives.while_p:
            return self._while(eqn, inputs, guard, untyped)
        if eqn.primitive is primitives.scan_p:
            consts, carried = workarounds.scan_counts(eqn)
            while True:
                outputs = self.through(params["jaxpr"], inputs, guard, untyped)
                carry = _joined(inputs[consts : consts + carried], outputs[:carried])
                if carry == inputs[consts : consts + carried]:
                    return carry + outputs[carried:]
                inputs[consts : consts + carried] = carry
        if _is_shard_map(eqn):
            if not params["check_vma"]:
                untyped |= {name for name, size in params["mesh"].shape.items() if size > 1}
            inputs = _joined(inputs, [_names(tuple(spec)) for spec in params["in_specs"]])
            outputs = self.through(params["jaxpr"], inputs, guard, untyped)
            pairs = zip(outputs, params["out_specs"], strict=True)
            return [axes - _names(tuple(spec)) for axes, spec in pairs]
        if eqn.primitive is primitives.jit_p:
            return self.through(params["jaxpr"], inputs, guard, untyped)
        # For any other equation, every output may depend on every input.
        axes, own = Axes().union(*inputs), _names([params.get("axes"), params.get("axis_name")])
        agrees = eqn.primitive.name in _AGREEING and params["axis_index_groups"] is None
        axes = axes - own if agrees else axes | own
        for each in inner:
            axes = axes.union(*self.through(each, [axes] * len(each.invars), guard, untyped))
        return [axes] * len(eqn.outvars)

    def _while(self, eqn: JaxprEqn, inputs: list[Axes], guard: Axes, untyped: Axes) -> list[Axes]:
        params = eqn.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        condition, carry = Axes(), inputs[second:]
        while True:
            inside = guard | condition
            (found,) = self.through(params["cond_jaxpr"], inputs[:first] + carry, inside, untyped)
            body = self.through(params["body_jaxpr"], inputs[first:second] + carry, inside, untyped)
            if (found, joined := _joined(carry, body)) == (condition, carry):
                return [axes | condition for axes in carry]
            condition, carry = found, joined


def _joined(first: Sequence[Axes], second: Sequence[Axes]) -> list[Axes]:
    return [a | b for a, b in zip(first, second, strict=True)]
