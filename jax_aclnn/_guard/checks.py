"""Evaluates only the checks of a traced step, and the work on ids that leads to them.

None stands for a value that is left to the step, because it depends on a donated parameter or key
map. Working those out would mean running the model, or copying the map.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import shard_as, spec_of, vary_over, zeros_like
from jax_aclnn._core.dtypes import INEXACT
from jax_aclnn._core.primitive import primitive_of
from jax_aclnn._keys.primitives import insert_keys_p
from jax_aclnn._walk import jaxprs, walk
from jax_aclnn._walk.jaxprs import Program

Values = list[Array | None]


def run_checks(program: Program, args: Sequence[Array]) -> Array:
    """A scalar that cannot be had without running the checks of `program`."""
    inserts = [
        insert_keys_p.read(eqn, eqn.invars)[0]
        for outer in program.eqns
        for eqn in jaxprs.equations_in(outer)
        if eqn.primitive is insert_keys_p.primitive
    ]
    return _Checks({x.slots.aval.shape for x in inserts}).inside(program, args)[1]


class _Checks(walk.Walk[Array | None]):
    """The walk through one body of a loop, a branch or a shard_map, or through the whole step."""

    def __init__(self, map_shapes: set[tuple[int, ...]]):
        self._map_shapes = map_shapes
        self._witnesses: list[Array] = []

    def inside(self, program: Program, args: Sequence[Array | None]) -> tuple[Values, Array]:
        """The results of a body, and a scalar that depends on all of its checks."""
        inner = _Checks(self._map_shapes)
        results = inner(program, args)
        witness = functools.reduce(jnp.logical_or, inner._witnesses, jnp.zeros((), bool))
        return results, vary_over(witness, frozenset(jax.sharding.get_abstract_mesh().manual_axes))

    def apply(self, eqn: JaxprEqn, operands: Values) -> Values:
        if op := primitive_of(eqn):
            # An id of 0 passes every check, and so do offsets of 0.
            pairs: Any = zip(operands, eqn.invars, strict=True)
            arrays = [zeros_like(var.aval) if x is None else jnp.asarray(x) for x, var in pairs]
            with eqn.ctx.manager:
                self._witnesses += map(_witness, op.checks(*op.read(eqn, arrays)))
        if any(x is None for x in operands) or _acts(eqn):
            return [None] * len(eqn.outvars)
        return jaxprs.bind(eqn, operands)

    def call(self, eqn: JaxprEqn, operands: Values) -> Values:
        def entering(x: Array | None, kind: Any, is_donated: bool) -> Array | None:
            if x is None or (
                is_donated and (kind.dtype in INEXACT or kind.shape in self._map_shapes)
            ):
                return None
            return shard_as(x, kind) if isinstance(kind, jax.core.ShapedArray) else x

        body = jaxprs.body_of(eqn)
        donated = eqn.params.get("donated_invars", [False] * len(operands))
        kinds = [var.aval for var in jaxprs.jaxpr_of(body).invars]
        return self(body, list(map(entering, operands, kinds, donated)))

    checkpoint = custom_derivative = call

    def _witnessed(self, results: Values, witness: Array) -> Values:
        self._witnesses.append(witness.any())
        return results

    def _known(self, program: Program, args: Values) -> list[bool]:
        """Which results of a body are not left to the step."""
        results = jax.eval_shape(lambda: self.inside(program, args)[0])
        return [x is not None for x in results]

    def _carried(self, body: Program, consts: Values, carry: Values, others: Values) -> Values:
        """The carry, with None for each value that is left to the step on any turn of a loop."""
        while True:
            settled = _only(self._known(body, [*consts, *carry, *others]), carry)
            if all(a is b for a, b in zip(settled, carry, strict=True)):
                return carry
            carry = settled

    def scan(self, eqn: JaxprEqn, operands: Values) -> Values:
        body, (consts, start, xs) = jaxprs.body_of(eqn), walk.scan_parts(eqn, operands)
        kinds, carried = walk.scan_parts(eqn, body.in_avals)[2], len(start)
        slices = _only([x is not None for x in xs], map(zeros_like, kinds))
        start = self._carried(body, consts, start, slices)

        def step(carry: Values, slices: Values) -> Any:
            results, witness = self.inside(body, [*consts, *carry, *slices])
            return _only([x is not None for x in carry], results), (results[carried:], witness)

        carry, (ys, witnesses) = walk.scan_like(eqn, step, start, xs)
        return self._witnessed(carry + ys, witnesses)

    def while_loop(self, eqn: JaxprEqn, operands: Values) -> Values:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        start = self._carried(body, operands[first:second], operands[second:], [])
        (goes_on,), witness = self.inside(test, operands[:first] + start)
        if goes_on is None or jnp.ndim(goes_on):  # Under vmap, each example has its own condition.
            return self._witnessed([None] * len(start), witness)

        def turn(state: Any) -> Any:
            results, in_body = self.inside(body, operands[first:second] + state[1])
            carry = _only([x is not None for x in start], results)
            (goes_on,), in_test = self.inside(test, operands[:first] + carry)
            return goes_on, carry, state[2] | in_body | in_test

        end = lax.while_loop(lambda state: state[0], turn, (goes_on, start, witness))
        return self._witnessed(*end[1:])

    def cond(self, eqn: JaxprEqn, operands: Values) -> Values:
        (index, *others), branches = operands, eqn.params["branches"]
        if index is None:
            return [None] * len(eqn.outvars)
        known = list(map(all, zip(*(self._known(each, others) for each in branches), strict=True)))

        def taking(branch: Program) -> tuple[Values, Array]:
            results, witness = self.inside(branch, others)
            return _only(known, results), witness

        takings = [functools.partial(taking, each) for each in branches]
        return self._witnessed(*lax.switch(index, takings))

    def shard_map(self, eqn: JaxprEqn, operands: Values) -> Values:
        def on_shard(*shards: Array | None) -> Any:
            results, witness = self.inside(jaxprs.body_of(eqn), shards)
            axes = tuple(eqn.params["newly_manual_axes"])
            return tuple(results), lax.psum(witness.astype("int32"), axes)

        results, witness = walk.shard_map_like(eqn, on_shard, operands)
        return self._witnessed(list(results), witness)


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
