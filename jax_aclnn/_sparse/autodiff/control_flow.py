"""How `ja.sparse.grad` takes its values through calls, loops and branches.

In the forward pass, a table that was cast goes into a body along with its original parameter. In
the backward pass, a sparse gradient comes out of the body as terms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import zeros_like
from jax_aclnn._core.workarounds import checkpoint_of
from jax_aclnn._ops.terms import Terms, joined, unstacked
from jax_aclnn._sparse.autodiff.values import Part, Value
from jax_aclnn._walk import jaxprs, walk
from jax_aclnn._walk.jaxprs import Program, type_of_result

Values = list[Value]
Run = Callable[[Program, Sequence[Value]], Values]


def _evaluated(values: Sequence[Value]) -> Values:
    """Computes lazy values now, so that they do not cache the tracers of an inner trace."""
    return [x.holding(x.dense(), x.cast) for x in values]


def _checkpoint(run: Run, eqn: JaxprEqn, operands: Values) -> Values:
    params = checkpoint_of(eqn) or {}
    if not params.get("differentiated"):
        body = jaxprs.body_of(eqn)
        arrays = walk.checkpoint_like(eqn, lambda: [x.dense() for x in run(body, operands)])
        return list(map(Value.of, arrays))
    # The body is inlined, so a barrier stops XLA from reusing the forward pass.
    if params.get("prevent_cse", True):
        dense = {i: x.dense() for i, x in enumerate(operands) if x.parts is None}
        held = lax.optimization_barrier({i: x for i, x in dense.items() if isinstance(x, Array)})
        operands = [x.holding(held[i]) if i in held else x for i, x in enumerate(operands)]
    return run(params["jaxpr"], operands)


def _shard_map(run: Run, eqn: JaxprEqn, operands: Values) -> Values:
    """Rebuilds a shard_map. Only the gradient of a replicated table can leave it as terms."""
    params = eqn.params
    known: Values = []

    def on_shard(*shards: Any) -> Any:
        held = [x.holding(*own) for x, own in zip(operands, shards, strict=True)]
        results = run(jaxprs.body_of(eqn), held)
        known[:] = [x.holding(None) for x in results]
        return tuple(
            x.terms() if x.is_sparse and params["check_vma"] and not any(spec) else x.dense()
            for x, spec in zip(results, params["out_specs"], strict=True)
        ), ()

    results, _ = walk.shard_map_like(eqn, on_shard, [(x.dense(), x.cast) for x in operands])
    return [
        Value.sum_of(Part.of(x, out.aval))
        if isinstance(x, Terms)
        else Value.of(x, model.use or eqn, model.looked_up)
        for x, model, out in zip(results, known, eqn.outvars, strict=True)
    ]


class _RunningSum:
    """Stands for a carried value in the body of a scan, and notes whether the body reads it."""

    def __init__(self, table: Any):
        self.is_read = False
        rows = jnp.zeros((0, *table.shape[1:]), table.dtype) if table.ndim else None
        empty = Terms(jnp.zeros(0, "int32"), rows)  # type: ignore[arg-type]
        self.part = Part(
            lambda total: self._read(zeros_like(table) if total is None else total),
            lambda: self._read(empty),
        )
        self.value = Value(lambda: self.part.added_to(None), (self.part,))

    def _read(self, stand_in: Any) -> Any:
        self.is_read = True
        return stand_in

    def added(self, result: Value) -> list[Part] | None:
        """If `result` is this value plus some sparse parts, returns those parts. Else None."""
        parts = [part for part in result.parts or () if part is not self.part]
        return parts if len(result.parts or ()) == len(parts) + 1 else None


def _scan(run: Run, eqn: JaxprEqn, operands: Values) -> Values:
    """Rebuilds a scan, so that it does not carry a table's dense gradient.

    JAX carries that gradient as a running sum. Here each step outputs its terms, which are stacked.
    """
    body, (consts, starts, xs) = jaxprs.body_of(eqn), walk.scan_parts(eqn, operands)
    consts, xs, carried = _evaluated(consts), _evaluated(xs), len(starts)
    # `known` describes each result. `summed` has the carried values that may be running sums.
    known = [Value.of(None, None if x.parts == () else x.use, x.looked_up) for x in starts]
    summed = {i for i, x in enumerate(starts) if x.parts is not None}

    def step(carry: dict[int, Array], slices: list[Array]) -> Any:
        """Runs the body. A value stays in `summed` only if the body just adds terms to it."""
        sums = {i: _RunningSum(type_of_result(eqn, i)) for i in summed}
        held = [sums[i].value if i in sums else known[i].holding(carry[i]) for i in range(carried)]
        results = run(body, [*consts, *held, *map(Value.holding, xs, slices)])
        added = {i: total.added(results[i]) for i, total in sums.items()}
        arrays = {i: x.dense() for i, x in enumerate(results) if added.get(i) is None}
        terms = {i: joined([part.terms() for part in own]) for i, own in added.items() if own}
        summed.difference_update(i for i in sums if added[i] is None or sums[i].is_read)
        known[:carried] = [
            Value.of(None, new.use or old.use, new.looked_up or old.looked_up)
            for new, old in zip(results[:carried], known, strict=False)
        ]
        known[carried:] = [x.holding(None) for x in results[carried:]]
        return {i: arrays.pop(i) for i in carry}, (arrays, terms)

    def probe() -> None:
        carry = {i: zeros_like(type_of_result(eqn, i)) for i in range(carried) if i not in summed}
        step(carry, list(map(zeros_like, walk.scan_parts(eqn, body.in_avals)[2])))

    # One carried value can flow into another, so trace the body until nothing more changes.
    before = None
    while before != (now := (set(summed), [x.looked_up for x in known[:carried]])):
        before = now
        jax.make_jaxpr(functools.partial(probe))()  # JAX would not trace one function twice.

    kept = {i: x.dense() for i, x in enumerate(starts) if i not in summed}
    carry, (ys, terms) = walk.scan_like(eqn, step, kept, [x.dense() for x in xs])

    def finish(i: int) -> Value:
        if i in terms:
            part = Part.of(unstacked(terms[i]), type_of_result(eqn, i))
            return Value.sum_of(*(starts[i].parts or ()), part)
        if i in summed:
            return starts[i]
        return Value.of((carry | ys)[i], known[i].use or eqn, known[i].looked_up)

    return [finish(i) for i in range(len(eqn.outvars))]


def _cond(run: Run, eqn: JaxprEqn, operands: Values) -> Values:
    """Rebuilds a cond, so that gradients leave it as terms.

    All branches must return the same types. So each returns its own terms, and padding in the shape
    of every other branch's terms.
    """
    index, *others = _evaluated(operands)
    branches, outputs = eqn.params["branches"], range(len(eqn.outvars))
    known: dict[int, Value] = {}
    types: dict[tuple[int, int], Terms] = {}  # A key is an output and a branch.

    def terms_of(x: Value) -> Terms:
        return x.terms().but(tables=None)

    def probe() -> None:
        for i, own in enumerate(zip(*(run(branch, others) for branch in branches), strict=True)):
            use = next((x.use for x in own if x.parts is None and x.use), eqn)
            known[i] = Value.of(None, use, any(x.looked_up for x in own))
            if all(x.parts is not None for x in own):
                sparse = {(i, b): terms_of(x) for b, x in enumerate(own) if x.is_sparse}
                types.update(jax.tree.map(jax.typeof, sparse))

    jax.make_jaxpr(probe)()
    dense = [i for i in outputs if not any(i == own for own, _ in types)]

    def padding(i: int, b: int) -> Terms:
        terms = jax.tree.map(zeros_like, types[i, b])
        return terms.but(ids=terms.ids + type_of_result(eqn, i).shape[0])

    def branch(taken: int) -> Any:
        results = run(branches[taken], others)
        terms = {(i, b): terms_of(results[i]) if b == taken else padding(i, b) for i, b in types}
        return {i: results[i].dense() for i in dense}, terms

    taking = [functools.partial(branch, b) for b in range(len(branches))]
    arrays, terms = lax.switch(index.dense(), taking)

    def finish(i: int) -> Value:
        parts = [Part.of(own, type_of_result(eqn, i)) for (j, _), own in terms.items() if j == i]
        return Value.sum_of(*parts) if parts else known[i].holding(arrays[i])

    return list(map(finish, outputs))


class ValueWalk(walk.Walk[Value]):
    def __init__(
        self,
        enters: Callable[[JaxprEqn, Values], bool],
        apply: Callable[[JaxprEqn, Values], Values],
    ):
        self._enters, self._apply = enters, apply

    def lift(self, constant: Any) -> Value:
        return Value.of(constant)

    def enters(self, eqn: JaxprEqn, operands: Values) -> bool:
        return self._enters(eqn, operands)

    def apply(self, eqn: JaxprEqn, operands: Values) -> Values:
        return self._apply(eqn, operands)

    checkpoint, shard_map, scan, cond = _checkpoint, _shard_map, _scan, _cond
