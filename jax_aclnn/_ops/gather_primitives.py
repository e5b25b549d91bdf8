"""The primitives that read and add single elements.

They take a table, ids and values of one rank. The first `mapped_axes` axes come from `vmap`, and
there the table and the ids may broadcast. On the others, apart from `axis`, the table is cropped to
the ids.
"""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core.backend import Work
from jax_aclnn._core.partition import INDEXED, Labels, Result, Signature, unless_broadcast
from jax_aclnn._core.primitive import Batch, Tangents
from jax_aclnn._core.workarounds import accumulate
from jax_aclnn._ops import indexed, portable
from jax_aclnn._ops.indexed import Adds, Indexed, IndexParams, Read, Write

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElementParams(IndexParams):
    mapped_axes: int = 0

    @property
    def hidden_axes(self) -> int:
        return self.mapped_axes

    def attributes(self) -> dict[str, int | str]:
        return super().attributes() | {"mapped_axes": self.mapped_axes}

    def under_vmap(self) -> Self:
        return self.but(axis=self.axis + 1, mapped_axes=self.mapped_axes + 1)


def cropped(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else lax.slice(x, [0] * x.ndim, shape)


def _reach(x: Read, p: ElementParams) -> Shape:
    """The shape of the part of the table that the ids can name."""
    return tuple(
        x.table.shape[i] if i < p.mapped_axes or i == p.axis else size
        for i, size in enumerate(x.ids.shape)
    )


def element_labels(x: Read, shape: Shape, p: ElementParams) -> dict[str, Labels]:
    """The labels, if the values have `shape`. A cropped axis cannot be sharded."""
    values = unless_broadcast(tuple(range(x.ids.ndim)), _reach(x, p), x.table.shape)
    table = list(unless_broadcast(values, x.table.shape, shape))
    table[p.axis] = INDEXED
    ids = unless_broadcast(values, x.ids.shape, shape)
    return {"table": tuple(table), "ids": ids, "values": values}


def scatter_axes(x: Write, p: ElementParams) -> lax.ScatterDimensionNumbers:
    reach, shape = _reach(x, p), x.values.shape
    crops = tuple(i for i, size in enumerate(reach) if size != x.table.shape[i])
    placed = (p.axis, *crops)
    paired = tuple(i for i in range(len(shape)) if i not in placed and reach[i] == shape[i])
    others = tuple(i for i in range(len(shape)) if i not in paired)
    return lax.ScatterDimensionNumbers((), others, placed, paired, paired)


class Gather(Indexed[Read, ElementParams]):
    name = "gather"
    operands = Read

    def signature(self, x: Read, p: ElementParams) -> Signature:
        mapped = lax.broadcast_shapes(x.table.shape[: p.mapped_axes], x.ids.shape[: p.mapped_axes])
        shape = mapped + x.ids.shape[p.mapped_axes :]
        names = element_labels(x, shape, p)
        return Signature(names, [Result("values", shape, x.table.dtype, names["values"])])

    def portable(self, x: Read, p: ElementParams) -> Array:
        def read(ids: Array) -> Array:
            reached = cropped(x.table, _reach(x, p))
            return jnp.take_along_axis(
                reached, ids, p.axis, mode="clip", wrap_negative_indices=False
            )

        (result,) = self.signature(x, p).results
        return portable.read_or_zero(read, x.ids, x.table.shape[p.axis], result)

    def work(self, x: Read, p: ElementParams) -> Work:
        (values,), table = self.signature(x, p).results, indexed.bytes_of(x.table)
        width = math.prod(values.shape) // max(x.ids.size, 1)
        return Work("read", indexed.bytes_of(values), width, table=table)

    def jvp(self, x: Read, dx: Tangents, p: ElementParams) -> tuple[Array, Array]:
        return self(x, p), self(x.but(table=dx["table"]), p)

    def transpose(self, cotangent: Array, x: Read, linear: Tangents, p: ElementParams) -> Tangents:
        start, p = indexed.for_gradient(x.table, linear["table"], p)
        return {"table": scatter_add_p(Write(start, x.ids, cotangent), p)}

    def batch(self, batch: Batch[Read], x: Read, p: ElementParams) -> tuple[Array, int]:
        x = Read(batch.broadcastable("table"), batch.broadcastable("ids"))
        return self(x, p.under_vmap()), 0

    def marked(self, result: Array, x: Read, p: ElementParams) -> Array:
        return indexed.mark_bad_reads(result, x, p)


gather_p = Gather()


class ScatterAdd(Adds[ElementParams]):
    name = "scatter_add"
    read_p = gather_p

    def signature(self, x: Write, p: ElementParams) -> Signature:
        names = element_labels(x, x.values.shape, p)
        return Signature(names, [Result.replacing("table", x.table, names["table"])])

    def portable(self, x: Write, p: ElementParams) -> Array:
        ids, axes = jnp.broadcast_to(x.ids, x.values.shape), scatter_axes(x, p)
        broadcasts = len(axes.inserted_window_dims) > len(axes.scatter_dims_to_operand_dims)
        dense = p.from_zeros or broadcasts
        read = None if dense else lambda: gather_p.portable(Read(x.table, ids), p)
        return portable.add_or_drop(x.table, ids, x.values, axes, read)


scatter_add_p = ScatterAdd()
accumulate(gather_p, "table")
