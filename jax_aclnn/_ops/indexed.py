"""What the primitives that take ids share: bad ids, sharded tables and sums of half types."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._arguments import INEXACT, exceeds, widened
from jax_aclnn._ops.checks import checked_ids, in_range
from jax_aclnn._primitive import Operand, Operator, call_handler, zeros_like
from jax_aclnn._sharding import INDEXED, MeshAxes, Placement, Plan, shard_as

# A private value of `out_of_range`: as "ignore", and all checks have been made.
CHECKED = "checked"


class Indexed(Operator):
    """Operand 0 is a table, and operand 1 holds ids into its axis `axis`.

    `out_of_range` is "raise" or "ignore"; the public functions have applied "wrap". `portable`
    and `on_shard` always ignore, and `lower` adds what "raise" means on each back end.
    """

    def checked(self, *operands: Operand, **params: Any) -> Sequence[Operand]:
        """The operands, after checks that all the devices agree on."""
        table, ids, *others = operands
        hidden_axes = params.get("mapped_axes", params["axis"])
        return [
            table,
            checked_ids(ids, table.shape[params["axis"]], hidden_axes, **params),
            *others,
        ]

    def marked(self, result: Array, *operands: Operand, **params: Any) -> Array:
        """The result where nothing can raise: whatever a bad id read is marked."""
        return result

    def lower(self, place: Placement, *operands: Operand, **params: Any) -> Any:
        kernel_checks = place.runs_handlers and place.one_device and not place.explicit_axes
        if kernel_checks or params["out_of_range"] == CHECKED:
            return super().lower(place, *operands, **params)
        unchecked = params | {"out_of_range": CHECKED}
        if place.runs_handlers:
            return self(*self.checked(*operands, **params), **unchecked)
        result = self(*operands, **unchecked)
        return shard_as(self.marked(result, *operands, **params), result.aval)

    def on_shard(self, plan: Plan, *operands: Operand, **params: Any) -> Any:
        table, ids, *others = operands
        partial = self(table, local_ids(plan, ids, table.shape[params["axis"]]), *others, **params)
        if not plan.summed_axes:
            return partial
        # Nothing rounds here: each value comes from one device, or is already widened.
        addable = partial.astype("int8") if partial.dtype == bool else partial
        return plan.total(addable).astype(partial.dtype)


class Reading(Indexed):
    """Gives a value, or a row of them, for each id."""

    def marked(self, result: Array, table: Operand, ids: Operand, **params: Any) -> Array:
        if params["out_of_range"] != "raise":
            return result
        return fill_where(~in_range(ids, table.shape[params["axis"]]), result)


class Adding(Indexed):
    """Adds its last operand, the values, into the table.

    With the parameter `from_zeros`, the table is known to be zero and gives only its type. The
    kernel then fills the result itself, and XLA drops the zeros.
    """

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        (table, ids, _), (d_table, _, d_values) = primals, tangents
        result = self(*primals, **params)
        if d_values is None:
            return result, d_table
        start = zeros_like(table) if d_table is None else d_table
        return result, self(start, ids, d_values, **params | {"from_zeros": d_table is None})

    def native(self, table: Operand, *others: Operand, from_zeros: bool, **params: Any) -> Array:
        operands = [None if from_zeros else table, *others]
        return call_handler(self.name, table, operands, in_place={0: 0}, **params)

    def on_shard(self, plan: Plan, *operands: Operand, **params: Any) -> Any:
        table, ids, *others, values = operands
        ids = local_ids(plan, ids, table.shape[params["axis"]])
        if not plan.summed_axes:
            return self(table, ids, *others, values, **params)
        dtype = np.dtype("int32") if table.dtype == bool else widened(table.dtype)
        zeros = jnp.zeros(table.shape, dtype)
        partial = self(zeros, ids, *others, values.astype(dtype), **params | {"from_zeros": True})
        total = plan.total(partial)
        return (total if params["from_zeros"] else table.astype(dtype) + total).astype(table.dtype)


def check_room(op: str, table: Array, ids: Array, axis: int, mode: str) -> None:
    """XLA drops a call whose result is empty, so no kernel would see that these ids are bad."""
    if mode == "raise" and table.shape[axis] == 0 and ids.size != 0:
        raise ValueError(
            f"{op}: every index is out of range for an axis of size 0. "
            'Pass out_of_range="ignore" to skip them.'
        )


def local_ids(plan: Plan, ids: Array, shard_size: int) -> Array:
    """Ids into this device's part of the table. Those of other devices are out of range."""
    axes = plan.axes_of(INDEXED)
    return ids - first_row(axes, shard_size, ids.dtype) if axes else ids


def first_row(axes: MeshAxes, shard_size: int, dtype: np.dtype) -> Array:
    """Where this device's part of a table starts."""
    return lax.axis_index(axes).astype(dtype) * shard_size


def fill_where(bad: Array, result: Array) -> Array:
    """Marks values as `jnp.take` does. `bad` has the result's leading axes."""
    dtype = result.dtype
    if dtype in INEXACT:
        fill: Any = np.nan
    else:
        fill = dtype.kind == "b" or (np.iinfo(dtype).min or np.iinfo(dtype).max)
    return jnp.where(with_trailing_axes(bad, result.ndim), np.array(fill, dtype), result)


def with_trailing_axes(x: Array, rank: int) -> Array:
    return lax.expand_dims(x, range(x.ndim, rank))


def read_or_zero(read: Callable[[Array], Array], ids: Array, bound: int, result: Any) -> Array:
    """Calls `read` on ids that are all in range, and puts zeros in place of the others."""
    if bound == 0:
        return jnp.zeros(result.shape, result.dtype)
    valid = in_range(ids, bound)
    values = read(jnp.where(valid, ids, 0))
    return jnp.where(with_trailing_axes(valid, values.ndim), values, np.zeros((), values.dtype))


def add_or_drop(
    table: Array, ids: Array, values: Array, bound: int, dimensions: lax.ScatterDimensionNumbers
) -> Array:
    """A scatter that widens half types, takes the OR of bools, and drops bad ids."""
    if bound == 0:
        return table
    if not exceeds(bound, ids.dtype):
        ids = jnp.where(in_range(ids, bound), ids, bound)
    scatter = lax.scatter_max if table.dtype == bool else lax.scatter_add
    dtype = widened(table.dtype)
    sums = scatter(
        table.astype(dtype), ids[..., None], values.astype(dtype), dimensions, mode="drop"
    )
    return sums.astype(table.dtype)
