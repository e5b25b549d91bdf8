"""The rows of a lookup that have not been read yet, so that a sum of them can be one call."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.arrays import (
    reshaped_from,
    resharded,
    spec_of,
    whole_along,
    with_trailing_axes,
)
from jax_aclnn._core.bounds import in_range, is_error, skipping
from jax_aclnn._core.dtypes import widened
from jax_aclnn._core.primitive import Record
from jax_aclnn._ops.bag_primitives import BagParams, Bags, bag_p
from jax_aclnn._ops.edge_primitives import EdgeParams, Edges, edge_reduce_p
from jax_aclnn._ops.embedding_primitives import RowParams, embedding_p, segment_sums
from jax_aclnn._ops.indexed import Read


@dataclasses.dataclass(frozen=True)
class Rows(Record):
    """It stands for `where(skipped, holes, table[ids] * weights)`, where an id out of range is
    skipped. The arrays but the table have the rank of the rows, and size 1 along a row, but that
    the weights and the holes may differ between heads, which are the first of several axes."""

    table: Array
    ids: Array
    p: RowParams
    dtype: np.dtype
    weights: Array | None = None  # They are widened.
    holes: Any = None  # An array or a float, or None if no id is skipped.

    @classmethod
    def of(cls, table: Array, ids: Array, p: RowParams, fill: float | None) -> "Rows":
        ids = with_trailing_axes(ids, ids.ndim + table.ndim - 1)
        return cls(table, ids, p, table.dtype, None, fill)

    @property
    def _id_rank(self) -> int:
        return self.ids.ndim - self.table.ndim + 1

    @property
    def _skipped(self) -> Array:
        return ~in_range(self.ids, len(self.table))

    def _flat(self, x: Array) -> Array:
        return lax.squeeze(x, range(self._id_rank, x.ndim))

    def _per_id(self, factor: Array) -> Array:
        """`factor` for each id, and sharded as the ids are."""
        factor = lax.broadcast_to_rank(jnp.asarray(factor), self.ids.ndim)
        whole = resharded(factor, (None,) * factor.ndim, self.ids)
        if factor.shape[: self._id_rank] == self.ids.shape[: self._id_rank]:
            return resharded(factor, spec_of(self.ids), self.ids)
        return jnp.where(jnp.ones_like(self.ids, bool), whole, whole)

    def _checked(self) -> "Rows":
        """Raises now for a bad id, while the ids are as the user gave them."""
        if not self.p.raises:
            return self
        ids = embedding_p.checked(Read(self.table, self._flat(self.ids)), self.p).ids
        ids = with_trailing_axes(ids, self.ids.ndim)
        marks = jnp.where(is_error(ids, len(self.table), self.p.raises), np.nan, 0.0)
        holes = marks if self.holes is None else marks + self.holes
        return self.but(ids=ids, p=self.p.but(raises=False), holes=holes)

    def scaled(self, factor: Any) -> "Rows":
        factor = self._per_id(factor).astype(widened(self.dtype))
        # Between arrays of one shape, XLA makes a `where` of a product with a mask. The holes would
        # then lose a NaN that the user's wider rows keep.
        if not self._has_no_holes() and math.prod(self.table.shape[1:]) > 1:
            factor = lax.optimization_barrier(factor)
        holes = None if self.holes is None else self._hole_values() * factor
        weights = factor if self.weights is None else self.weights * factor
        return self.but(weights=weights, holes=holes)

    def masked(self, kept: Array) -> "Rows":
        rows, kept = self._checked(), self._per_id(kept)
        holes = 0.0 if rows._has_no_holes() else jnp.where(kept, rows._hole_values(), 0)
        return rows.but(ids=skipping(rows.ids, ~kept), holes=holes)

    def moved(self, move: Callable[[Array, tuple[int, ...]], Array]) -> "Rows":
        """`move` rearranges the axes of the ids in an array, given the sizes of its other axes."""
        rows = self._checked()
        arrays = {k: x for k, x in vars(rows).items() if k != "table" and isinstance(x, Array)}
        return rows.but(**{k: move(x, x.shape[self._id_rank :]) for k, x in arrays.items()})

    def transposed(self, order: Sequence[int]) -> "Rows":
        if list(order) == sorted(order):
            return self
        return self.moved(lambda x, _: lax.transpose(x, (*order, *range(len(order), x.ndim))))

    def _merged_from(self, axis: int) -> "Rows":
        """Merges the axes of the ids from `axis` on into one."""
        if axis == self._id_rank - 1:
            return self
        count = math.prod(self.ids.shape[axis : self._id_rank])
        return self.moved(lambda x, rest: reshaped_from(x, axis, (count, *rest)))

    def _has_no_holes(self) -> bool:
        return self.holes is None or (isinstance(self.holes, float) and self.holes == 0)

    def _hole_values(self) -> Array:
        return jnp.where(self._skipped, self.holes, 0).astype(widened(self.dtype))

    def summed(self, axes: Sequence[int], mode: Literal["sum", "mean"] = "sum") -> Array:
        """The sum over these axes of the ids, as one bag for each position on the others."""
        # The kernel's mean takes no weights, counts no skipped id, and has the table's dtype.
        is_plain = self.weights is None and self.holes is None and self.dtype == self.table.dtype
        if mode == "mean" and not is_plain:
            return self.summed(axes) / math.prod(self.ids.shape[axis] for axis in axes)
        kept = [axis for axis in range(self._id_rank) if axis not in axes]
        rows = self.transposed([*kept, *sorted(axes)])._merged_from(len(kept))
        lists = rows.ids, rows.weights
        ids, weights = jax.tree.map(lambda x: whole_along(rows._flat(x), -1), lists)
        table, p = rows.table, rows.p
        own = BagParams(
            op=p.op, backend=p.backend, axis=0, raises=p.raises, mode=mode, padding=None
        ).but(widens=rows.dtype != table.dtype)

        def pool(table: Array) -> Array:
            return bag_p(Bags(table, ids, None, weights), own)

        if table.ndim <= 2:
            pooled = pool(table)
        else:  # It has no RowGrad. As a stack of one table, it does not make `strict` ask for one.
            stack = reshaped_from(table, 1, [math.prod(table.shape[1:])])[None]
            pooled = reshaped_from(jax.vmap(pool)(stack)[0], len(kept), table.shape[1:])
        return rows._with_holes(pooled, lambda holes: holes.sum(len(kept)))

    def aggregated(self, receivers: Array, bound: int, start: Array | None) -> Array:
        """The sum of the rows at each of `bound` receivers, added to `start`."""
        rows = self._checked()._merged_from(0)
        table, p, receivers = rows.table, rows.p, reshaped_from(receivers, 0, [receivers.size])
        weights = rows.weights
        heads = 1 if weights is None else weights.size // len(weights)
        shape = table.shape[1:] if table.ndim <= 2 else (heads, math.prod(table.shape[1:]) // heads)
        x = Edges(
            reshaped_from(table, 1, shape),
            rows._flat(rows.ids),
            receivers,
            None if weights is None else reshaped_from(weights, 1, [heads]),
            start=None if start is None else reshaped_from(start, 1, shape),
        )
        (sums,) = edge_reduce_p(x, EdgeParams(op=p.op, backend=p.backend, bound=bound))

        def totals(holes: Array) -> Array:
            ids = skipping(receivers, ~resharded(rows._flat(rows._skipped), spec_of(receivers)))
            return _segment_sums(holes, ids, bound, p)

        return rows._with_holes(reshaped_from(sums, 1, table.shape[1:]), totals)

    def _with_holes(self, sums: Array, total: Callable[[Array], Any]) -> Array:
        if not self._has_no_holes():
            holes = total(self._hole_values())
            spec = [
                axis if n > 1 else None for axis, n in zip(spec_of(sums), holes.shape, strict=True)
            ]
            sums = sums.astype(holes.dtype) + resharded(holes, spec, sums)
        return sums.astype(self.dtype)


# Outside jit, zeros on an explicit mesh would get no devices.
_segment_sums = jax.jit(segment_sums, static_argnums=(2, 3))
