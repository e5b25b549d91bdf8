"""The primitives on sparse gradients.

Each has a fused kernel, and an equivalent that is composed of `embedding` and `index_add`. The
derivatives, `vmap` and the portable lowering all come from the equivalent.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._arguments import FLOATS, widened
from jax_aclnn._backend import current_backend
from jax_aclnn._ops.checks import in_range
from jax_aclnn._ops.indexed import CHECKED, Indexed
from jax_aclnn._ops.rows import embedding_p, index_add_p
from jax_aclnn._primitive import Batch, Operand, Operator, call_handler
from jax_aclnn._sharding import INDEXED, Placement, Result, Signature, axes_along, replicated
from jax_aclnn._sparse import rules


class Terms(NamedTuple):
    """Row `ids[k]` has the term `scales[k] * rows[sources[k]]`. Ids past the table are padding."""

    ids: Array
    rows: Array
    sources: Array | None = None  # k itself if None.
    scales: Array | None = None  # In the widened dtype; 1 if None.

    def source_numbers(self) -> Array:
        if self.sources is None:
            return jnp.arange(self.ids.shape[0], dtype=self.ids.dtype)
        return self.sources

    def expanded(self, backend: str) -> Array:
        """A widened row for each id."""
        rows = self.rows if self.sources is None else _take(self.rows, self.sources, backend)
        rows = rows.astype(widened(rows.dtype))
        return rows if self.scales is None else rows * self.scales[:, None]

    def gathered(self) -> "Terms":
        """With the whole list on every device of an explicit mesh."""
        return jax.tree.map(lambda x: replicated(x, 1), Terms(*self))


_TERM_LABELS = [(None,), (None, "column"), (None,), (None,)]


def _params(backend: str) -> dict[str, Any]:
    return {"axis": 0, "out_of_range": CHECKED, "op": "RowGrad", "backend": backend}


def _take(table: Array, ids: Array, backend: str) -> Array:
    return embedding_p(table, ids, padding=None, **_params(backend))


def _add(table: Array, ids: Array, rows: Array, backend: str) -> Array:
    return index_add_p(table, ids, rows, from_zeros=False, **_params(backend))


class _Fused(Operator):
    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

        def of_moving(values: dict[int, Array]) -> Any:
            return self.portable(*(values.get(i, x) for i, x in enumerate(primals)), **params)

        result, tangent = jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
        return result, jax.tree.map(lambda d: None if d.dtype == jax.float0 else d, tangent)

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        return jax.vmap(lambda *xs: self.portable(*xs, **params), tuple(batch.dims))(*operands), 0

    def lower(self, place: Placement, *operands: Operand, **params: Any) -> Any:
        # Given a sharded list, XLA would sum it into a table on each device and exchange those.
        terms = [None if x is None else place.whole_along_first_axis(x) for x in operands[1:5]]
        return super().lower(place, operands[0], *terms, *operands[5:], **params)


class SparseAdd(_Fused, Indexed):
    """(table, *terms) -> table + terms. The kernel sums a row's terms before it adds them."""

    name = "sparse_add"

    def signature(self, table: Operand, *terms: Operand, **params: Any) -> Signature:
        result = Result(table.shape, table.dtype, (INDEXED, "column"))
        return Signature([result.labels, *_TERM_LABELS], [result], updates=True)

    def transpose(self, cotangent: Array, *operands: Operand, **params: Any) -> Any:
        return {0: cotangent}

    def portable(self, table: Operand, *operands: Operand, backend: str, **_: Any) -> Array:
        terms = Terms(*operands).gathered()
        if terms.sources is not None and terms.scales is not None:
            # Terms that cancel get a huge scale from row-wise Adagrad. Added one at a time, they
            # would round away the row's own value.
            terms = Terms(*_merged(terms, table.shape[0], backend))
        return _add(table, terms.ids, terms.expanded(backend), backend)

    def native(self, table: Operand, *terms: Operand, **params: Any) -> Array:
        return call_handler(self.name, table, [table, *terms], in_place={0: 0}, **params)


class SparseStep(_Fused):
    """(settings, *terms, *state) -> (ids, steps, *state), by one of the rules in `rules.py`.

    The ids are sorted and distinct, and padded with `bound`. Row-wise Adagrad leaves the terms
    factored, and gives (ids, scales, sources, *state) for the same rows.
    """

    name = "sparse_step"
    multiple_results = True

    def signature(self, settings: Operand, *operands: Operand, rule: str, **_: Any) -> Signature:
        (ids, rows, _sources, _scales), state = operands[:4], operands[4:]
        new_ids = Result(ids.shape, ids.dtype, (None,))
        if rule == "rowwise_adagrad":
            step = [new_ids, new_ids._replace(dtype=settings.dtype), new_ids]
        else:
            step = [new_ids, Result((*ids.shape, rows.shape[1]), settings.dtype, (None, "column"))]
        kept = [Result(x.shape, x.dtype, (INDEXED, "column")[: x.ndim]) for x in state]
        return Signature([(None,), *_TERM_LABELS, *(x.labels for x in kept)], [*step, *kept])

    def portable(self, settings: Operand, *operands: Operand, **params: Any) -> list[Array]:
        terms, state = Terms(*operands[:4]).gathered(), operands[4:]
        rule, bound, backend = params["rule"], params["bound"], params["backend"]
        if rule == "merge":
            return _merged(terms, bound, backend)
        ids, gradient = self(settings, *terms, **params | {"rule": "merge"})
        old = [_take(x, ids, backend) for x in state]
        step, changes = rules.RULES[rule](rules.Settings(*settings), gradient, *old)
        new = [_add(x, ids, change, backend) for x, change in zip(state, changes, strict=True)]
        if rule == "adagrad":
            # Its change does not depend on the old sums, so XLA would copy them all to read them.
            step = gradient * rules.adaptive_rate(
                rules.Settings(*settings), _take(new[0], ids, backend)
            )
        if rule != "rowwise_adagrad":
            return [ids, step, *new]
        factors = rules.adaptive_rate(rules.Settings(*settings), _take(new[0], terms.ids, backend))
        scales = factors if terms.scales is None else factors * terms.scales
        return [terms.ids, scales, terms.source_numbers(), *new]

    def native(self, *operands: Operand, **params: Any) -> list[Array]:
        results = list(self.signature(*operands, **params).results)
        in_place = {i: len(results) - len(operands) + i for i in range(5, len(operands))}
        return call_handler(self.name, results, operands, in_place=in_place, **params)


def _merged(terms: Terms, bound: int, backend: str) -> list[Array]:
    ids = jnp.where(in_range(terms.ids, bound), terms.ids, bound)
    order = jnp.argsort(ids)
    ordered = ids[order]
    rank = jnp.cumsum(ordered != jnp.concatenate([ordered[:1], ordered[:-1]]), dtype=ids.dtype)
    slots = jnp.zeros_like(ids).at[order].set(jnp.where(ordered < bound, rank, -1))
    rows = terms.expanded(backend)
    distinct = jnp.full_like(ids, bound).at[rank].set(ordered)
    return [distinct, _add(jnp.zeros_like(rows), slots, rows, backend)]


class After(Operator):
    """A zero that XLA cannot have before all the operands.

    XLA copies a donated table if a read of it might come after the update. Adding this zero to the
    update's ids puts those reads first.
    """

    name = "after"

    def __call__(self, *operands: Operand, **params: Any) -> Array:
        # Under shard_map the result varies as operand 0 does, and a zero is the same everywhere.
        return self.primitive.bind(jnp.zeros((), "int32"), *operands, absent=(), **params)

    def signature(self, *operands: Operand, **params: Any) -> Signature:
        return Signature([(None,) * x.ndim for x in operands], [Result((), "int32", ())])

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        return self(*primals[1:], **params), None

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        return self(*operands[1:], **params), None

    def lower(self, place: Placement, *operands: Operand, **params: Any) -> Array:
        if not place.runs_handlers:
            return jnp.zeros((), "int32")
        # A custom call would gather a sharded operand.
        if place.explicit_axes:
            return jax.shard_map(
                lambda _, *shards: self(*shards, **params),
                axis_names=set(place.explicit_axes),
                out_specs=jax.P(),
                check_vma=False,
            )(*operands)
        whole = [x for x in operands if x.ndim == 0 or not place.automatic]
        return call_handler(self.name, Result((), "int32", ()), whole, op="grad", backend="cpu")


sparse_add_p, sparse_step_p, after_p = SparseAdd(), SparseStep(), After()


def add_terms(table: Array, terms: Terms) -> Array:
    add = sparse_add_p if table.dtype in FLOATS else sparse_add_p.portable
    return add(table, *terms, **_params(current_backend()))


def take_step(
    rule: str, settings: rules.Settings, terms: Terms, bound: int, state: Sequence[Array]
) -> tuple[Terms, list[Array]]:
    """The step, and the state after it."""
    dtype = widened(terms.rows.dtype)
    packed = jnp.stack([jnp.asarray(setting, dtype) for setting in settings])
    params: dict[str, Any] = {
        "rule": rule,
        "bound": bound,
        "op": rule,
        "backend": current_backend(),
    }
    operands = [packed, *terms, *state]
    # The kernel needs every row of the state and, for a row-wise mean, every column.
    composed = any(axes_along(x, 0) for x in state) or terms.rows.shape[1] == 0
    composed |= rule == "rowwise_adagrad" and bool(axes_along(terms.rows, 1))
    composed |= dtype not in FLOATS
    ids, step, *rest = (sparse_step_p.portable if composed else sparse_step_p)(*operands, **params)
    if rule == "rowwise_adagrad":
        return Terms(ids, terms.rows, rest[0], step), rest[1:]
    return Terms(ids, step), rest
