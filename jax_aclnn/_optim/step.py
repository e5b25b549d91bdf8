"""One step of an optimizer on the rows that a gradient names.

Optax's protocol computes an update and later adds it. This primitive has a result for each: the
update, called "steps", and the table with the update added. A result that the program does not use
is pruned before lowering. So the usual step visits each row once, and stores no update.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from jax_aclnn._core.arrays import axes_along, spec_of
from jax_aclnn._core.dtypes import widened
from jax_aclnn._core.partition import INDEXED, Plan, Result, Signature, labels
from jax_aclnn._core.primitive import Dispatch
from jax_aclnn._core.workarounds import widen
from jax_aclnn._ops.embedding_primitives import for_rows, index_add_p
from jax_aclnn._ops.indexed import Write
from jax_aclnn._ops.portable import zero_unless
from jax_aclnn._ops.terms import (
    OnTerms,
    TermParams,
    Terms,
    merge_p,
    on_own_rows,
    precision_of,
    row_for_each_id,
    term_labels,
    terms_in,
)
from jax_aclnn._optim.rules import Named, Rule


@dataclasses.dataclass(frozen=True)
class StepOperands(Terms):
    table: Array | None = None
    named: Named = dataclasses.field(default_factory=dict)  # The rule's settings and state.

    def by_name(self) -> dict[str, Any]:
        return {**terms_in(self).by_name(), "table": self.table, **self.named}

    @classmethod
    def from_names(cls, named: Mapping[str, Any]) -> "StepOperands":
        fixed = {field.name for field in dataclasses.fields(cls)} & set(named)
        others = {name: x for name, x in named.items() if name not in fixed}
        return cls(**{name: named[name] for name in fixed}, named=others)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepParams(TermParams):
    rule: Rule
    step_dtype: np.dtype  # The steps are rounded to it before they are added to the table.
    wanted: tuple[str, ...]  # Which of "steps" and "table" to return, before the state.

    def attributes(self) -> dict[str, int | str]:
        return super().attributes() | {
            "rule": self.rule.name,
            "step_precision": precision_of(self.step_dtype),
        }

    @property
    def result_names(self) -> tuple[str, ...]:
        return (*self.wanted, *(state.name for state in self.rule.state))


class SparseStep(OnTerms[StepOperands, StepParams]):
    """Applies a rule. Each id's step is at its first position, as in merged rows."""

    name = "sparse_step"
    operands = StepOperands
    multiple_results = True

    def __init__(self) -> None:
        super().__init__()
        partial_eval.dce_rules[self.primitive] = self._prune

    def signature(self, x: StepOperands, p: StepParams) -> Signature:
        lists = term_labels(x, p)
        rows = lists["table"][: p.axis + 1]
        names = {s.name: rows if s.per_row else lists["table"] for s in p.rule.state} | lists
        names |= {name: labels("group", p.axis) for name in x.named if name not in names}
        results = [
            row_for_each_id(name, x, p, p.step_dtype)
            if name == "steps"
            else Result.replacing(name, x.by_name()[name], names[name])
            for name in p.result_names
        ]
        return Signature(names, results)

    def portable(self, x: StepOperands, p: StepParams) -> list[Array]:
        merging = TermParams(**{f.name: getattr(p, f.name) for f in dataclasses.fields(TermParams)})
        gradient, ids = merge_p(terms_in(x), merging)
        old = {state.name: p.take(x.named[state.name], ids) for state in p.rule.state}
        if x.table is not None and p.rule.needs_weights(x.named):
            old["weights"] = p.take(x.table, ids).astype(widened(p.dtype))
        steps, new = p.rule.step(widen(gradient), {**x.named, **old}, p.axis)
        steps = steps.astype(p.step_dtype)
        results = {name: p.put(x.named[name], ids, new[name]) for name in new}
        results["steps"] = zero_unless(ids < p.bound, steps)
        if x.table is not None and "table" in p.wanted:
            results["table"] = index_add_p(Write(x.table, ids, widen(steps)), for_rows(p))
        return [results[name] for name in p.result_names]

    def on_shard(self, plan: Plan, run: Dispatch, x: StepOperands, p: StepParams) -> list[Array]:
        if not (axes := plan.axes_of(INDEXED)):
            return run(self, x, p)
        rows = p.bound // lax.axis_size(axes)
        results = run(self, on_own_rows(plan, x, rows), p.but(bound=rows))
        pairs = zip(p.result_names, results, strict=True)
        return [lax.psum(result, axes) if name == "steps" else result for name, result in pairs]

    def _prune(self, used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        eqn: JaxprEqn = rest[-1]  # JAX 0.12 passes the live inputs before it.
        if not any(used):
            return [False] * len(eqn.invars), None
        names, p = eqn.params["names"], eqn.params["params"]
        kept = [u or name not in p.wanted for name, u in zip(p.result_names, used, strict=True)]
        p = p.but(wanted=tuple(name for name, u in zip(p.wanted, used, strict=False) if u))
        read = [
            name != "table" or "table" in p.wanted or p.rule.needs_weights(names) for name in names
        ]
        return read, eqn.replace(
            invars=_where(read, eqn.invars),
            outvars=_where(kept, eqn.outvars),
            params={"names": tuple(_where(read, names)), "params": p},
        )


def _where(mask: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    return [item for item, kept in zip(items, mask, strict=True) if kept]


step_p = SparseStep()


def take_step(x: StepOperands, p: StepParams) -> dict[str, Array]:
    """Returns "steps" and the new state by name, and the new "table" if one kernel can give it."""
    table, state = x.table, [x.named[each.name] for each in p.rule.state]
    # The kernel needs the table sharded as the state is and, for a row-wise mean, every column.
    is_alike = table is not None and all(spec_of(table)[: s.ndim] == spec_of(s) for s in state)
    fits = table is not None and is_alike and widened(table.dtype) == widened(p.dtype)
    # An eager call would copy the table for a result that may never be used.
    if fits and isinstance(table, jax.core.Tracer):
        p = p.but(wanted=("steps", "table"))
    elif not p.rule.needs_weights(x.named):
        x = x.but(table=None)
    wide = [each for each in (x.rows, x.table) if each is not None and each.ndim > 1]
    splits_rows = any(s.per_row for s in p.rule.state) and any(axes_along(w, 1) for w in wide)
    step = step_p.portable if splits_rows or (x.table is not None and not fits) else step_p
    return dict(zip(p.result_names, step(x, p), strict=True))
