"""Reads and writes by id in plain JAX, with our rules for bad ids, bools and half types."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.arrays import positions_along, with_trailing_axes
from jax_aclnn._core.bounds import in_range
from jax_aclnn._core.dtypes import HALVES, exceeds, widened
from jax_aclnn._core.partition import Result
from jax_aclnn._core.workarounds import on_bits


def read_or_zero(read: Callable[[Array], Array], ids: Array, bound: int, result: Result) -> Array:
    """Calls `read`, which must clamp the ids, and puts zeros in place of those out of range."""
    valid = in_range(ids, bound)
    # With nothing to read, the result must still depend on the ids, or XLA would drop their check.
    values = read(ids) if bound != 0 else jnp.ones(result.shape, result.dtype)
    return zero_unless(valid, values)


def zero_unless(kept: Array, rows: Array) -> Array:
    """`kept` has the leading axes of `rows`."""
    return jnp.where(with_trailing_axes(kept, rows.ndim), rows, np.zeros((), rows.dtype))


def ties(values: Array, best: Array) -> Array:
    """Whether each value is the maximum or the minimum `best` that it took part in."""
    return (values == best) | jnp.isnan(values)


def is_last(ids: Array, axis: int) -> Array:
    """Whether no later position along `axis` holds the same id."""
    return jnp.flip(first_positions(jnp.flip(ids, axis), axis) == positions_along(ids, axis), axis)


def first_positions(ids: Array, axis: int) -> Array:
    """For each id, the first position along `axis` that holds the same id."""
    positions = positions_along(ids, axis)
    ordered, order = lax.sort((ids, positions), axis, is_stable=True)
    starts = jnp.where(ordered != jnp.roll(ordered, 1, axis), positions, 0)
    firsts = jnp.take_along_axis(order, lax.cummax(starts, axis), axis, mode="promise_in_bounds")
    return lax.sort((order, firsts), axis, is_stable=False)[1]


def _indices(ids: Array, axes: lax.ScatterDimensionNumbers) -> Array:
    """The ids are for the first axis that the scatter indexes. On others, positions correspond."""
    own = [positions_along(ids, axis, ids.dtype) for axis in axes.scatter_dims_to_operand_dims[1:]]
    return jnp.stack([ids, *own], -1)


def _droppable(ids: Array, bound: int, kept: Array | bool = True) -> Array:
    """The ids for a scatter with mode "drop", which skips all but the kept ids in range."""
    past_the_end = ~np.zeros((), ids.dtype) if exceeds(bound, ids.dtype) else bound
    return jnp.where(in_range(ids, bound) & kept, ids, past_the_end)


def write_or_drop(
    table: Array, ids: Array, values: Array, kept: Array | bool, axes: lax.ScatterDimensionNumbers
) -> Array:
    """Writes the kept values, whose ids must be distinct."""
    bound = table.shape[axes.scatter_dims_to_operand_dims[0]]
    if bound == 0:
        return table
    indices = _indices(_droppable(ids, bound, kept), axes)
    return on_bits(lambda x, new: lax.scatter(x, indices, new, axes, mode="drop"), table, values)


def reduce_or_drop(
    reduce: str, table: Array, ids: Array, values: Array, axes: lax.ScatterDimensionNumbers
) -> Array:
    """A scatter by "max", "min" or "prod"."""
    bound = table.shape[axes.scatter_dims_to_operand_dims[0]]
    if bound == 0:
        return table
    product = lax.scatter_min if table.dtype == bool else lax.scatter_mul
    scatter = {"max": lax.scatter_max, "min": lax.scatter_min, "prod": product}[reduce]
    return scatter(table, _indices(_droppable(ids, bound), axes), values, axes, mode="drop")


def add_or_drop(
    table: Array,
    ids: Array,
    values: Array,
    axes: lax.ScatterDimensionNumbers,
    read: Callable[[], Array] | None,
) -> Array:
    """A scatter that adds half types in float32, and takes the OR of bools.

    `read` gives the table's value for each id. With it, a half table need not be widened whole.
    """
    axis, dtype = axes.scatter_dims_to_operand_dims[0], widened(table.dtype)
    if table.shape[axis] == 0:
        return table
    is_small = isinstance(table.size + values.size, int) and table.size <= values.size
    if table.dtype in HALVES and read and not is_small:
        firsts = first_positions(ids, axis)
        old = read().astype(dtype)
        sums = lax.scatter_add(old, _indices(firsts, axes), values.astype(dtype), axes)
        is_first = firsts == positions_along(ids, axis)
        return write_or_drop(table, ids, sums.astype(table.dtype), is_first, axes)
    scatter = lax.scatter_max if table.dtype == bool else lax.scatter_add
    indices = _indices(_droppable(ids, table.shape[axis]), axes)
    sums = scatter(table.astype(dtype), indices, values.astype(dtype), axes, mode="drop")
    return sums.astype(table.dtype)
