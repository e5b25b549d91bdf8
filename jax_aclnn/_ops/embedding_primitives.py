"""The primitives that read, add and write whole rows.

They take a table [*groups, n, *row], ids [*groups, *count] and values [*groups, *count, *row].
`axis` counts the group axes, along which the ids may broadcast.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core.arrays import positions_along, replicated, zero_rows, zeros_like
from jax_aclnn._core.backend import Call, Work
from jax_aclnn._core.bounds import mark_of, skipping
from jax_aclnn._core.partition import INDEXED, Labels, Result, Signature, labels, unless_broadcast
from jax_aclnn._core.primitive import Batch, Tangents
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import accumulate, on_bits, order_after, shard_like
from jax_aclnn._ops import indexed, portable
from jax_aclnn._ops.indexed import Adds, Indexed, IndexParams, Read, Write, Writes


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowParams(IndexParams):
    padding: int | None = None  # A row whose derivative is zero.
    distinct: bool = False  # A copy may assume that no id in range repeats.

    def attributes(self) -> dict[str, int | str]:
        return super().attributes() | ({"distinct": 1} if self.distinct else {})


def for_rows(p: Any) -> RowParams:
    """The parameters with which another primitive reads or adds rows, whose ids it has checked."""
    return RowParams(op=p.op, backend=p.backend, axis=p.axis)


def _labels(x: Read, axis: int, count: Labels | None = None) -> dict[str, Labels]:
    groups, row = labels("group", axis), labels("column", x.table.ndim - axis - 1)
    count = labels("id", x.ids.ndim - axis) if count is None else count
    id_groups = unless_broadcast(groups, x.ids.shape[:axis], x.table.shape[:axis])
    return {
        "table": (*groups, INDEXED, *row),
        "ids": (*id_groups, *count),
        "values": (*groups, *count, *row),
    }


def _width(x: Read, p: RowParams) -> int:
    return math.prod(x.table.shape[p.axis + 1 :])


def _ids_of_each_group(x: Read, axis: int) -> Array:
    return jnp.broadcast_to(x.ids, x.table.shape[:axis] + x.ids.shape[axis:])


def as_scatter(x: Write, axis: int) -> tuple[Write, lax.ScatterDimensionNumbers]:
    """The operands with one axis of ids for each group, and how XLA pairs their axes."""
    groups, count = x.table.shape[:axis], math.prod(x.ids.shape[axis:])
    ids = _ids_of_each_group(x, axis).reshape(*groups, count)
    values = x.values.reshape(*groups, count, *x.table.shape[axis + 1 :])
    paired, row = tuple(range(axis)), tuple(range(axis + 1, values.ndim))
    axes = lax.ScatterDimensionNumbers(row, (axis,), (axis,), paired, paired)
    return Write(x.table, ids, values), axes


class Embedding(Indexed[Read, RowParams]):
    name = "embedding"
    operands = Read

    def signature(self, x: Read, p: RowParams) -> Signature:
        names, table = _labels(x, p.axis), x.table.shape
        shape = table[: p.axis] + x.ids.shape[p.axis :] + table[p.axis + 1 :]
        return Signature(names, [Result("values", shape, x.table.dtype, names["values"])])

    def portable(self, x: Read, p: RowParams) -> Array:
        def read(table: Array, ids: Array) -> Array:
            return table.at[ids].get(mode="clip", wrap_negative_indices=False)

        for _ in range(p.axis):
            read = jax.vmap(read)
        (result,) = self.signature(x, p).results
        ids, bound = _ids_of_each_group(x, p.axis), x.table.shape[p.axis]
        # In a loop, XLA would widen a whole bfloat16 table beforehand.
        return portable.read_or_zero(
            lambda ids: on_bits(lambda table: read(table, ids), x.table), ids, bound, result
        )

    def work(self, x: Read, p: RowParams) -> Work:
        (rows,) = self.signature(x, p).results
        work = Work("read", indexed.bytes_of(rows), _width(x, p), table=indexed.bytes_of(x.table))
        return work._replace(is_one_row=x.ids.size == 1)

    def _without_padding(self, x: Read, p: RowParams) -> tuple[Array, RowParams]:
        """The ids and the parameters of a derivative."""
        if p.padding is None:
            return x.ids, p
        ids = self.checked(x, p).ids
        return skipping(ids, ids == p.padding), p.but(padding=None, raises=False)

    def jvp(self, x: Read, dx: Tangents, p: RowParams) -> tuple[Array, Array]:
        ids, linear = self._without_padding(x, p)
        return self(x, p), embedding_p(Read(shard_like(dx["table"], x.table, p), ids), linear)

    def transpose(self, cotangent: Array, x: Read, linear: Tangents, p: RowParams) -> Tangents:
        ids, p = self._without_padding(x, p)
        start, p = indexed.for_gradient(x.table, linear["table"], p)
        return {"table": index_add_p(Write(start, ids, cotangent), p)}

    def batch(self, batch: Batch[Read], x: Read, p: RowParams) -> tuple[Array, int]:
        if not batch.maps("table"):  # More ids for one table.
            return self(x.but(ids=batch.stacked("ids", p.axis)), p), p.axis
        x = Read(batch.stacked("table"), batch.broadcastable("ids"))
        return self(x, p.under_vmap()), 0

    def marked(self, result: Array, x: Read, p: RowParams) -> Array:
        return indexed.mark_bad_reads(result, x, p)


class Take(Embedding):
    """`jnp.take`: the kernel itself writes NaN or the like for an id that is out of range."""

    name = "take"

    def call(self, x: Read, p: RowParams) -> Call:
        return super().call(x, p).with_operands(fill=jnp.asarray(mark_of(x.table.dtype)))

    def portable(self, x: Read, p: RowParams) -> Array:
        return indexed.mark_bad_reads(embedding_p(x, p), x, p.but(raises=True))

    def lower(self, site: Site, x: Read, p: RowParams) -> Array:
        # On a mesh, a device also skips the ids of rows that it does not hold.
        return self.portable(x, p) if site.explicit_axes else super().lower(site, x, p)


embedding_p, take_p = Embedding(), Take()


class IndexAdd(Adds[RowParams]):
    name = "index_add"
    read_p = embedding_p

    def signature(self, x: Write, p: RowParams) -> Signature:
        names = _labels(x, p.axis)
        return Signature(names, [Result.replacing("table", x.table, names["table"])])

    def portable(self, x: Write, p: RowParams) -> Array:
        x, axes = as_scatter(x, p.axis)
        read = None if p.from_zeros else lambda: embedding_p.portable(Read(x.table, x.ids), p)
        return portable.add_or_drop(x.table, x.ids, x.values, axes, read)

    def width(self, x: Write, p: RowParams) -> int:
        return _width(x, p)


class IndexCopy(Writes[RowParams]):
    """Overwrites rows. Each group has one axis of ids, and the last write to a row wins."""

    name = "index_copy"

    def signature(self, x: Write, p: RowParams) -> Signature:
        names = _labels(x, p.axis, count=(None,))
        return Signature(names, [Result.replacing("table", x.table, names["table"])])

    def portable(self, x: Write, p: RowParams) -> Array:
        x, axes = as_scatter(x, p.axis)
        kept = p.distinct or portable.is_last(x.ids, p.axis)
        return portable.write_or_drop(x.table, x.ids, x.values, kept, axes)

    def jvp(self, x: Write, dx: Tangents, p: RowParams) -> tuple[Array, Array]:
        return self(x, p), self(indexed.with_tangents(x, dx), p)

    def transpose(self, cotangent: Array, x: Write, linear: Tangents, p: RowParams) -> Tangents:
        ids, p = self.checked(x.but(table=cotangent), p).ids, p.but(raises=False)
        is_a_step = p.distinct
        if not p.distinct:
            ids, p = self._winners(ids, cotangent.shape[p.axis], p), p.but(distinct=True)
        rows = embedding_p(Read(cotangent, ids), p)
        # XLA then clears the rows in place, so a hypergradient copies no state at each step.
        if is_a_step and isinstance(rows, jax.core.Tracer):
            ids += order_after([rows], p.backend).astype(ids.dtype)
        return {"table": self(Write(cotangent, ids, zeros_like(x.values)), p), "values": rows}

    def _winners(self, ids: Array, bound: int, p: RowParams) -> Array:
        """The ids, without those that a later one overwrites."""
        ids = replicated(ids)
        positions = positions_along(ids, p.axis)
        slots = jnp.zeros((*ids.shape[:-1], bound), "int32")
        last = embedding_p(Read(self(Write(slots, ids, positions), p), ids), p)
        return skipping(ids, last != positions)


index_add_p, index_copy_p = IndexAdd(), IndexCopy()
accumulate(embedding_p, "table")


def segment_sums(values: Array, ids: Array, bound: int, p: RowParams) -> Array:
    """For each of `bound` ids, the sum of its rows."""
    return index_add_p(Write(zero_rows(values, p.axis, bound), ids, values), p.but(from_zeros=True))
