"""A sparse gradient as a list of terms, and the primitives that merge it and add it to a table.

`vmap` adds leading axes to all the arrays. These are the group axes, and `axis` is their number.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import shortcuts
from jax_aclnn._core.arrays import (
    mesh_of,
    positions_along,
    replicated,
    whole_along,
    with_trailing_axes,
)
from jax_aclnn._core.backend import Call
from jax_aclnn._core.bounds import in_range
from jax_aclnn._core.dtypes import FLOATS, HALVES, widened
from jax_aclnn._core.partition import INDEXED, Labels, Plan, Result, Signature, labels
from jax_aclnn._core.primitive import Batch, Dispatch, Operands, Params, Primitive, Results
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import may_live_on, widen
from jax_aclnn._ops.embedding_primitives import embedding_p, for_rows, index_add_p, index_copy_p
from jax_aclnn._ops.indexed import Read, Write
from jax_aclnn._ops.portable import first_positions, zero_unless


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms(Operands):
    """A gradient whose repeated ids are not yet summed.

    Term k adds `scales[k] * rows[sources[k]]` to row `ids[k]` of the table. Each row's sum is then
    multiplied by `factor`. The factor comes last, so terms that cancel give 0 however large it is.
    """

    ids: Array  # Those outside the table are padding.
    rows: Array
    sources: Array | None = None  # If None, the ids share the rows evenly and in order.
    scales: Array | None = None  # None means all ones. Scales and factor have a widened dtype.
    factor: Array | None = None
    # An optional hint for an array that stacks several tables, when the ids are grouped by table.
    # For each table it has the number of ids, the first row and the number of rows. A kernel can
    # then step each table by itself.
    tables: Array | None = None

    def shares_rows(self, axis: int = 0) -> bool:
        return self.sources is not None or self.rows.shape[axis] != self.ids.shape[axis]

    def source_numbers(self, axis: int = 0) -> Array:
        if self.sources is not None:
            return self.sources
        positions = positions_along(self.ids, axis, self.ids.dtype)
        if not self.shares_rows(axis):
            return positions
        return positions // (self.ids.shape[axis] // self.rows.shape[axis])

    def scale_values(self) -> Array:
        if self.scales is None:
            return jnp.ones_like(self.ids, widened(self.rows.dtype))
        return self.scales

    def gathered(self) -> "Terms":
        """The same terms, replicated on every device of an explicit mesh."""
        return jax.tree.map(lambda x: replicated(x, min(x.ndim, 1)), self)


class _Reshaped(NamedTuple):
    """A note on rows: the cotangent that they are a reshape of."""

    cotangent: Array


def as_rows(cotangent: Array, row_shape: tuple[int, ...]) -> Array:
    """The cotangent of a lookup, as the rows of its terms.

    XLA would fuse this reshape with whatever makes the cotangent, and could then not do that in
    place. So the CPU's kernels get the cotangent itself, which can halve a step's temporaries.
    """
    leading = cotangent.shape[: cotangent.ndim - len(row_shape)]
    is_joined = cotangent.shape[len(leading) :] != row_shape  # Several rows lie side by side.
    rows = cotangent.reshape(-1 if is_joined else math.prod(leading), *row_shape)
    if rows.shape != cotangent.shape and mesh_of([rows]).size <= 1:
        shortcuts.remember(rows, _Reshaped(cotangent))
    return rows


def unreshaped(rows: Array) -> Array:
    note = shortcuts.recall(rows, _Reshaped)
    return note.cotangent if note else rows


def joined(lists: Sequence[Terms]) -> Terms:
    """Adds gradients by concatenating their terms. None of them may have a factor."""
    if len(lists) == 1:
        return lists[0]
    lists = [terms.gathered() for terms in lists]
    dtypes = {terms.rows.dtype for terms in lists}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(widened, dtypes))
    whole = Terms(
        jnp.concatenate([terms.ids for terms in lists]),
        jnp.concatenate([terms.rows.astype(dtype) for terms in lists]),
    )
    if any(terms.shares_rows() for terms in lists):
        starts = itertools.accumulate((terms.rows.shape[0] for terms in lists), initial=0)
        sources = [terms.source_numbers() + at for terms, at in zip(lists, starts, strict=False)]
        whole = whole.but(sources=jnp.concatenate(sources))
    if any(terms.scales is not None for terms in lists):
        scales = [terms.scale_values().astype(widened(dtype)) for terms in lists]
        whole = whole.but(scales=jnp.concatenate(scales))
    return whole


def unstacked(terms: Terms) -> Terms:
    """Sums a stack of gradients by flattening its leading axis. It must have no factor."""
    if terms.sources is not None:
        lists = positions_along(terms.sources, 0, terms.sources.dtype)
        terms = terms.but(sources=terms.sources + lists * terms.rows.shape[1])
    return jax.tree.map(lambda x: lax.collapse(replicated(x, 2), 0, 2), terms.but(tables=None))


def summed_over_devices(terms: Terms, axis_name: Any) -> Terms:
    """Gives each device the terms of all the devices. They must have no factor."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    for name in names:  # Only an axis of shard_map takes "invarying". One of vmap does not.
        kind = "invarying" if name in manual else "varying"
        gather = functools.partial(lax.all_gather, axis_name=name, to=kind)
        terms = unstacked(jax.tree.map(gather, terms))
    return terms


def for_dtype(terms: Terms, dtype: Any) -> Terms:
    """The same terms, in dtypes that a table of `dtype` takes."""
    wide = widened(dtype)
    rows = terms.rows if widened(terms.rows.dtype) == wide else terms.rows.astype(wide)
    scales, factor = jax.tree.map(lambda x: x.astype(wide), (terms.scales, terms.factor))
    return terms.but(rows=rows, scales=scales, factor=factor)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TermParams(Params):
    bound: int  # The number of rows in the table.
    dtype: np.dtype  # That of the gradient. Each merged row is rounded to it.
    axis: int = 0
    lasting: tuple[str, ...] = ()  # The operands that are worth moving to huge pages.
    made_as: tuple[int, ...] = ()  # The shape that the rows had before `as_rows`, if any.

    def attributes(self) -> dict[str, int | str]:
        texts = {"precision": precision_of(self.dtype), "lasting": " ".join(self.lasting)}
        return {"axis": self.axis, "bound": self.bound, **texts}

    def take(self, table: Array, ids: Array) -> Array:
        return embedding_p(Read(table, ids), for_rows(self))

    def put(self, table: Array, distinct_ids: Array, rows: Array) -> Array:
        write = Write(table, distinct_ids, rows.astype(table.dtype))
        return index_copy_p(write, for_rows(self).but(distinct=True))


def precision_of(dtype: np.dtype) -> str:
    return dtype.name if dtype in HALVES else "full"


def term_params(table: Any, op: str = "RowGrad") -> TermParams:
    """The parameters for a gradient that has the shape and the dtype of `table`."""
    return TermParams(op=op, backend=current_backend(), bound=table.shape[0], dtype=table.dtype)


@dataclasses.dataclass(frozen=True)
class OnTable(Terms):
    table: Array = dataclasses.field(kw_only=True)


T = TypeVar("T", bound=Terms)
P = TypeVar("P", bound=TermParams)
_LISTS = ("ids", "rows", "sources", "scales")


def terms_in(x: Terms) -> Terms:
    return Terms(x.ids, x.rows, x.sources, x.scales, x.factor, x.tables)


def term_labels(x: Terms, p: TermParams) -> dict[str, Labels]:
    """The labels of each operand's axes. The table comes first."""
    groups, columns = labels("group", p.axis), labels("column", x.rows.ndim - p.axis - 1)
    return {
        "table": (*groups, INDEXED, *columns),
        "rows": (*groups, None, *columns),
        **dict.fromkeys(["ids", "sources", "scales"], (*groups, None)),
        "factor": groups,
        "tables": (None, None),
    }


def on_own_rows(plan: Plan, x: T, rows: int) -> T:
    """The terms for this device's part of a table, which has `rows` rows."""
    if x.tables is not None and plan.axes_of(INDEXED):
        counts, firsts, sizes = x.tables.T
        begins, ends = (plan.local_ids(at, rows).clip(0, rows) for at in (firsts, firsts + sizes))
        x = x.but(tables=jnp.stack([counts, begins, ends - begins], 1))
    return x.but(ids=plan.local_ids(x.ids, rows))


def row_for_each_id(name: str, x: Terms, p: TermParams, dtype: np.dtype) -> Result:
    shape = (*x.ids.shape, *x.rows.shape[p.axis + 1 :])
    return Result(name, shape, dtype, term_labels(x, p)["rows"])


class OnTerms(Primitive[T, P]):
    """A primitive on `Terms`. It has a fused kernel, and differentiates its portable form."""

    def __call__(self, x: T, p: P) -> Results:
        if x.rows.dtype not in FLOATS:
            return self.portable(x, p)
        source = unreshaped(x.rows)
        return super().__call__(x, p.but(made_as=() if source is x.rows else source.shape))

    def call(self, x: T, p: P) -> Call:
        call = super().call(x, p)
        if not p.made_as:
            return call
        rows = x.rows.reshape(p.made_as)  # XLA cancels the two reshapes.
        return call.with_operands(rows=rows).with_attributes(rows_shape=x.rows.shape)

    def batch(self, batch: Batch[T], x: T, p: P) -> tuple[Results, int]:
        return self(batch.all_stacked().but(tables=None), p.but(axis=p.axis + 1)), 0

    def lower(self, site: Site, x: T, p: P) -> Results:
        # Given a sharded list, XLA would sum it into a table on each device and exchange those.
        lists = {name: x.by_name()[name] for name in _LISTS}
        whole = jax.tree.map(lambda each: site.whole_along(each, p.axis), lists)
        p = p.but(lasting=tuple(name for name, value in site.values.items() if may_live_on(value)))
        if site.backend.name != "cpu":
            p = p.but(made_as=())
        return super().lower(site, x.but(**whole), p)


class Merge(OnTerms[Terms, TermParams]):
    """Sums the terms of each id, and gives the merged rows and their ids.

    The ids [7, 3, 7] with the rows [a, b, c] give the rows [a + c, b, 0] and the ids [7, 3, bound].
    """

    name = "sparse_merge"
    operands = Terms
    multiple_results = True

    def signature(self, x: Terms, p: TermParams) -> Signature:
        names = term_labels(x, p)
        firsts = Result("firsts", x.ids.shape, x.ids.dtype, names["ids"])
        return Signature(names, [row_for_each_id("merged", x, p, p.dtype), firsts])

    def portable(self, x: Terms, p: TermParams) -> list[Array]:
        lists = {name: x.by_name()[name] for name in _LISTS}
        x = x.but(**jax.tree.map(lambda each: whole_along(each, p.axis), lists))
        slots = jnp.where(in_range(x.ids, p.bound), first_positions(x.ids, p.axis), -1)
        rows = widen(p.take(x.rows, x.source_numbers(p.axis)) if x.shares_rows(p.axis) else x.rows)
        if x.scales is not None:
            rows *= with_trailing_axes(x.scales, rows.ndim)
        sums = index_add_p(
            Write(jnp.zeros_like(rows), slots, rows), for_rows(p).but(from_zeros=True)
        )
        if x.factor is not None:
            sums *= with_trailing_axes(x.factor, sums.ndim)
        is_first = slots == positions_along(x.ids, p.axis)
        return [zero_unless(is_first, sums).astype(p.dtype), jnp.where(is_first, x.ids, p.bound)]


class SparseAdd(OnTerms[OnTable, TermParams]):
    """Gives the table plus the gradient."""

    name = "sparse_add"
    operands = OnTable

    def signature(self, x: OnTable, p: TermParams) -> Signature:
        names = term_labels(x, p)
        return Signature(names, [Result.replacing("table", x.table, names["table"])])

    def portable(self, x: OnTable, p: TermParams) -> Array:
        merged, firsts = merge_p(terms_in(x), p)
        return index_add_p(Write(x.table, firsts, widen(merged)), for_rows(p))

    def on_shard(self, plan: Plan, run: Dispatch, x: OnTable, p: TermParams) -> Array:
        rows = x.table.shape[p.axis]
        return run(self, on_own_rows(plan, x, rows), p.but(bound=rows))


merge_p, sparse_add_p = Merge(), SparseAdd()


def add_terms(table: Array, terms: Terms, dtype: np.dtype) -> Array:
    """`dtype` is that of the gradient, and must widen as the table's does."""
    operands = OnTable(**for_dtype(terms, dtype).by_name(), table=table)
    return sparse_add_p(operands, term_params(table).but(dtype=dtype))
