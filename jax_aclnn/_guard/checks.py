"""Evaluates only the checks of a traced step, and the work on ids that leads to them.

None stands for a value that is left to the step, because it depends on a donated parameter or key
map. Working those out would mean running the model, or copying the map.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import shard_as, spec_of, vary_over, zeros_like
from jax_aclnn._core.dtypes import INEXACT
from jax_aclnn._core.primitive import primitive_of
from jax_aclnn._core.workarounds import checkpoint_of, scan_counts
from jax_aclnn._keys.primitives import insert_keys_p
from jax_aclnn._sparse.autodiff import jaxprs
from jax_aclnn._sparse.autodiff.jaxprs import Program

Values = list[Array | None]
_CALLS = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")


def run_checks(program: Program, args: Sequence[Array]) -> Array:
    """A scalar that cannot be had without running the checks of `program`."""
    inserts = [
        insert_keys_p.read(eqn, eqn.invars)[0]
        for outer in program.eqns
        for eqn in jaxprs.equations_in(outer)
        if eqn.primitive is insert_keys_p.primitive
    ]
    return _Checks({x.slots.aval.shape for x in inserts}).inside(program, args)[1]


class _Checks:
    """The walk through one body of a loop, a branch or a shard_map, or through the whole step."""

    def __init__(self, map_shapes: set[tuple[int, ...]]):
        self._map_shapes = map_shapes
        self._witnesses: list[Array] = []

    def inside(self, program: Program, args: Sequence[Array | None]) -> tuple[Values, Array]:
        """The results of a body, and a scalar that depends on all of its checks."""
        inner = _Checks(self._map_shapes)
        results = inner._inline(program, args)
        witness = functools.reduce(jnp.logical_or, inner._witnesses, jnp.zeros((), bool))
        return results, vary_over(witness, frozenset(jax.sharding.get_abstract_mesh().manual_axes))

    def _inline(self, program: Program, args: Sequence[Array | None]) -> Values:
        return jaxprs.evaluate(program, args, self._equation, lambda x: x)

    def _equation(self, eqn: JaxprEqn, operands: Values) -> Values:
        if op := primitive_of(eqn):
            # An id of 0 passes every check, and so do offsets of 0.
            pairs: Any = zip(operands, eqn.invars, strict=True)
            arrays = [zeros_like(var.aval) if x is None else jnp.asarray(x) for x, var in pairs]
            with eqn.ctx.manager:
                self._witnesses += map(_witness, op.checks(*op.read(eqn, arrays)))
        elif checkpoint := checkpoint_of(eqn):
            return self._inline(checkpoint["jaxpr"], operands)
        elif eqn.primitive.name in _CALLS:
            return self._call(eqn, operands)
        elif (nested := _NESTED.get(eqn.primitive.name)) and not eqn.params.get(
            "branches_platforms"
        ):
            with eqn.ctx.manager:
                results, witness = nested(self, eqn, operands)
            self._witnesses.append(witness.any())
            return results
        if any(x is None for x in operands) or _acts(eqn):
            return [None] * len(eqn.outvars)
        return jaxprs.bind(eqn, operands)

    def _call(self, eqn: JaxprEqn, operands: Values) -> Values:
        def entering(x: Array | None, kind: Any, is_donated: bool) -> Array | None:
            if x is None or (
                is_donated and (kind.dtype in INEXACT or kind.shape in self._map_shapes)
            ):
                return None
            return shard_as(x, kind) if isinstance(kind, jax.core.ShapedArray) else x

        body = jaxprs.body_of(eqn)
        donated = eqn.params.get("donated_invars", [False] * len(operands))
        kinds = body.in_avals
        return self._inline(body, list(map(entering, operands, kinds, donated)))

    def _known(self, program: Program, args: Values) -> list[bool]:
        """Which results of a body are not left to the step."""
        results = jax.eval_shape(lambda: self.inside(program, args)[0])
        return [x is not None for x in results]

    def _carried(self, body: Program, consts: Values, carry: Values, others: Values) -> Values:
        """Without the values that are left to the step on any turn of a loop."""
        while True:
            settled = _only(self._known(body, [*consts, *carry, *others]), carry)
            if all(a is b for a, b in zip(settled, carry, strict=True)):
                return carry
            carry = settled

    def _scan(self, eqn: JaxprEqn, operands: Values) -> tuple[Values, Array]:
        body, (fixed, carried) = jaxprs.body_of(eqn), scan_counts(eqn)
        consts, xs = operands[:fixed], operands[fixed + carried :]
        slices = _only(
            [x is not None for x in xs], map(zeros_like, body.in_avals[fixed + carried :])
        )
        start = self._carried(body, consts, operands[fixed : fixed + carried], slices)

        def step(carry: Values, slices: Values) -> Any:
            results, witness = self.inside(body, [*consts, *carry, *slices])
            return _only([x is not None for x in carry], results), (results[carried:], witness)

        options = {name: eqn.params[name] for name in ("length", "reverse")}
        carry, (ys, witnesses) = lax.scan(step, start, xs, **options)
        return carry + ys, witnesses

    def _while(self, eqn: JaxprEqn, operands: Values) -> tuple[Values, Array]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        start = self._carried(body, operands[first:second], operands[second:], [])
        (goes_on,), witness = self.inside(test, operands[:first] + start)
        if goes_on is None or jnp.ndim(goes_on):  # Under vmap, each example has its own condition.
            return [None] * len(start), witness

        def turn(state: Any) -> Any:
            results, in_body = self.inside(body, operands[first:second] + state[1])
            carry = _only([x is not None for x in start], results)
            (goes_on,), in_test = self.inside(test, operands[:first] + carry)
            return goes_on, carry, state[2] | in_body | in_test

        return lax.while_loop(lambda state: state[0], turn, (goes_on, start, witness))[1:]

    def _cond(self, eqn: JaxprEqn, operands: Values) -> tuple[Values, Array]:
        (index, *others), branches = operands, eqn.params["branches"]
        if index is None:
            return [None] * len(eqn.outvars), jnp.zeros((), bool)
        known = list(map(all, zip(*(self._known(each, others) for each in branches), strict=True)))

        def taking(branch: Program) -> tuple[Values, Array]:
            results, witness = self.inside(branch, others)
            return _only(known, results), witness

        return lax.switch(index, [functools.partial(taking, each) for each in branches])

    def _shard_map(self, eqn: JaxprEqn, operands: Values) -> tuple[Values, Array]:
        params = eqn.params

        def on_shard(*shards: Array | None) -> Any:
            results, witness = self.inside(params["jaxpr"], shards)
            return tuple(results), lax.psum(
                witness.astype("int32"), tuple(params["newly_manual_axes"])
            )

        results, witness = jax.shard_map(
            on_shard,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(tuple(params["out_specs"]), jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)
        return list(results), witness


_NESTED: dict[str, Callable[[_Checks, JaxprEqn, Values], tuple[Values, Array]]] = {
    "scan": _Checks._scan,
    "while": _Checks._while,
    "cond": _Checks._cond,
    "shard_map": _Checks._shard_map,
}


def _only(known: Sequence[bool], values: Any) -> Values:
    """The first of `values`, one for each of `known`, with None for those that are not."""
    return [x if is_known else None for is_known, x in zip(known, values, strict=False)]


def _witness(checked: Array) -> Array:
    """Every element of a checked array depends on its check, so one is enough."""
    if any(spec_of(checked)):
        return checked.any()
    return lax.slice(checked, [0] * checked.ndim, [min(n, 1) for n in checked.shape]).any()


def _acts(eqn: JaxprEqn) -> bool:
    """Whether an equation prints or writes, which must not happen twice. Collectives do neither."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
