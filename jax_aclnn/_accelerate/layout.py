"""Reads XLA's gathers and scatters as our primitives do: by one array of ids into one axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._accelerate.graph import Equation, Left
from jax_aclnn._backends import current_backend
from jax_aclnn._core.arguments import as_kernel_integers
from jax_aclnn._core.arrays import spec_of
from jax_aclnn._core.dtypes import VALUES, exceeds
from jax_aclnn._core.primitive import STAND_IN
from jax_aclnn._ops.embedding_primitives import RowParams
from jax_aclnn._ops.gather_primitives import ElementParams

Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Indexing:
    """Our order for the values is the table's, with the axes of the ids in place of `axis`.

    The ids get that order too, with size 1 where they broadcast.
    """

    table: tuple[int, ...]  # Its shape.
    axis: int
    component: int  # Which of the indices' last axis holds the ids.
    clamps: bool  # If not, an id that is out of range is skipped.
    id_axes: tuple[int | None, ...]  # For each of our axes, that of the indices if they have one.
    value_axes: Axes  # For each of our axes, that of XLA's values.
    unit_axes: Axes  # The axis of XLA's values, if they keep one, for the slice of one row.

    @classmethod
    def of_gather(cls, eqn: Equation) -> "Indexing":
        table, indices, values = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
        window, collapsed, indexed, *batch = eqn.params["dimension_numbers"]
        clamps = eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
        check_types(table)
        found = cls._of(table, indices, values, window, collapsed, indexed, batch, clamps)
        if not found.is_a_plain_lookup:  # Such a lookup must get its RowGrad, whatever the batch.
            check_types(table, indices, values)
        return found

    @classmethod
    def of_scatter(cls, eqn: Equation) -> "Indexing":
        table, indices, values = (atom.aval for atom in eqn.invars)
        window, collapsed, indexed, *batch = eqn.params["dimension_numbers"]
        clamps = eqn.params["mode"] == lax.GatherScatterMode.CLIP
        check_types(table, indices, values)
        return cls._of(table, indices, values, window, collapsed, indexed, batch, clamps)

    @classmethod
    def _of(
        cls,
        table: Any,
        indices: Any,
        values: Any,
        window: Axes,
        collapsed: Axes,
        indexed: Axes,
        batch: Sequence[Axes],
        clamps: bool,
    ) -> "Indexing":
        paired = dict(zip(*batch, strict=True))
        kept = [i for i in range(table.ndim) if i not in collapsed and i not in paired]
        windows = dict(zip(kept, window, strict=True))
        sizes = {i: values.shape[windows[i]] if i in windows else 1 for i in range(table.ndim)}
        if not (singles := [i for i in indexed if sizes[i] == 1]):
            raise Left("it takes slices of several rows")
        axis = max(singles, key=lambda i: table.shape[i])
        others = [i for i in range(table.ndim) if i != axis and i not in paired]
        # A slice of a whole axis can only start at 0, if its start is clamped.
        if any(i in indexed and not (clamps and sizes[i] == table.shape[i]) for i in others):
            raise Left("it indexes several axes at once")
        if any(i not in windows or sizes[i] != table.shape[i] for i in others):
            raise Left("it takes only a part of each row")
        outer = [i for i in range(values.ndim) if i not in window]  # One for each axis of indices.
        own = [i for i in range(indices.ndim - 1) if i not in paired.values()]
        pairs = [
            (j, windows[i] if j is None else outer[j])
            for i in range(table.ndim)
            for j in (own if i == axis else [paired.get(i)])
        ]
        id_axes, value_axes = zip(*pairs, strict=True) if pairs else ((), ())
        unit = (windows[axis],) if axis in windows else ()
        found = cls(table.shape, axis, indexed.index(axis), clamps, id_axes, value_axes, unit)
        if not found.takes_rows and len(own) != 1 and any((*spec_of(values), *spec_of(indices))):
            raise Left("its indices are sharded, and would have to be reshaped")
        return found

    @property
    def row(self) -> tuple[int, ...]:
        return self.table[self.axis + 1 :]

    @property
    def count_axes(self) -> slice:
        return slice(self.axis, len(self.id_axes) - len(self.row))

    @property
    def takes_rows(self) -> bool:
        """If not, it takes single elements."""
        has_rows = bool(self.row) or self.axis == 0
        return has_rows and all(i is None for i in self.id_axes[self.count_axes.stop :])

    @property
    def is_a_plain_lookup(self) -> bool:
        """Whether the values are a row of the table's first axis for each id, in order."""
        in_order = sorted(self.value_axes) == list(self.value_axes)
        last_id = len(self.value_axes) - len(self.row)
        return (
            self.axis == 0 and self.takes_rows and in_order and max((0, *self.unit_axes)) <= last_id
        )

    def ids(self, indices: Array) -> Array:
        """They have no axes for the row, if it takes rows."""
        ids = lax.index_in_dim(indices, self.component, indices.ndim - 1, keepdims=False)
        ids = kernel_ids(ids, self.table[self.axis] if self.clamps else None)
        axes = self.id_axes[: self.count_axes.stop] if self.takes_rows else self.id_axes
        ids = lax.transpose(ids, [i for i in axes if i is not None])
        return lax.expand_dims(ids, [position for position, i in enumerate(axes) if i is None])

    def to_ours(self, values: Array) -> Array:
        moved = lax.transpose(values, (*self.unit_axes, *self.value_axes))
        return lax.squeeze(moved, range(len(self.unit_axes)))

    def from_ours(self, values: Array) -> Array:
        order = np.argsort((*self.unit_axes, *self.value_axes)).tolist()
        return lax.transpose(lax.expand_dims(values, range(len(self.unit_axes))), order)

    def with_one_id_axis(self, x: Array) -> Array:
        own = self.count_axes
        return x.reshape(*x.shape[: own.start], math.prod(x.shape[own]), *x.shape[own.stop :])

    def element_ids(self, indices: Array, by_rows: bool) -> Array:
        """An id for each element or each row, but that those before `axis` may broadcast."""
        ids = self.ids(indices)
        ids = lax.expand_dims(ids, range(ids.ndim, len(self.id_axes)))
        shape = ids.shape if by_rows else ids.shape[: self.count_axes.stop] + self.row
        return self.with_one_id_axis(jnp.broadcast_to(ids, shape))

    def for_rows(self) -> RowParams:
        return row_params(self.axis)

    def for_elements(self) -> ElementParams:
        own: Any = {"axis": self.axis, "mapped_axes": self.axis}
        return ElementParams(op=STAND_IN, backend=current_backend(), **own)


def row_params(axis: int = 0) -> RowParams:
    return RowParams(op=STAND_IN, backend=current_backend(), axis=axis)


def kernel_ids(ids: Array, clamp_below: int | None = None) -> Array:
    ids = as_kernel_integers(STAND_IN, "indices", ids)
    return ids if clamp_below is None else jnp.clip(ids, 0, clamp_below - 1)


def check_types(table: Any, *others: Any) -> None:
    sizes = [size for kind in (table, *others) for size in kind.shape]
    if not all(isinstance(size, int) for size in sizes):
        raise Left("its shapes are symbolic")
    if 0 in sizes:
        raise Left("it is empty")
    if table.dtype not in VALUES or exceeds(max(sizes, default=0), "int32"):
        raise Left(f"no kernel takes {table.str_short()}")
