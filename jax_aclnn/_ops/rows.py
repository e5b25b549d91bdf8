"""`embedding` and `index_add`: reading whole rows, and adding them.

The primitives take a table [*groups, n, *row], ids [*groups, *count] and values
[*groups, *count, *row]. `axis` counts the group axes, along which the ids may broadcast.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn import _arguments as arguments
from jax_aclnn._arguments import ArrayInput, OutOfRange
from jax_aclnn._backend import current_backend
from jax_aclnn._ops.alike import sharded_alike
from jax_aclnn._ops.checks import checked_ids, skipping
from jax_aclnn._ops.indexed import Adding, Reading, add_or_drop, check_room, read_or_zero
from jax_aclnn._primitive import Batch, Operand, is_linear, type_of, zeros_like
from jax_aclnn._sharding import INDEXED, Labels, Result, Signature, labels, unless_broadcast


def embedding(
    weight: ArrayInput,
    indices: ArrayInput,
    *,
    padding_idx: int | None = None,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Looks up rows of a table: `result[...] = weight[indices[...]]`.

    Args:
        weight: The table, of shape `(n, width)`. It comes first, unlike in PyTorch.
        indices: Integers of any shape.
        padding_idx: A row whose derivative is zero. It is read like any other. May be negative.
        out_of_range: For an index outside `[0, n)`: `"raise"` an error, `"ignore"` it and read
            zeros, or `"wrap"` it modulo `n`.

    Returns:
        An array of shape `indices.shape + (width,)`.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    >>> ja.embedding(table, [2, 0, -1], out_of_range="ignore").tolist()
    [[5.0, 6.0], [1.0, 2.0], [0.0, 0.0]]
    """
    if not (isinstance(weight, Array) and isinstance(indices, Array) and padding_idx is None):
        weight, indices, padding_idx = lookup_arguments(
            "embedding", weight, indices, padding_idx, out_of_range
        )
    return _embedding(weight, indices, padding_idx, out_of_range)


def lookup_arguments(
    op: str, weight: ArrayInput, indices: ArrayInput, padding_idx: Any, out_of_range: str
) -> tuple[Array, Array, int | None]:
    arguments.check_out_of_range(op, out_of_range)
    weight = arguments.as_array(op, "weight", weight)
    if not isinstance(indices, Array):
        bound = weight.shape[0] if weight.ndim else 0
        indices = arguments.as_indices(op, "indices", indices, out_of_range, bound)
    padding = None if padding_idx is None else arguments.as_int(op, "padding_idx", padding_idx)
    return weight, indices, padding


def check_order(op: str, weight: Array, indices: Array) -> None:
    if weight.dtype in arguments.INTEGERS and indices.dtype in arguments.INEXACT:
        raise TypeError(
            f"{op}: weight is {weight.dtype} and indices are {indices.dtype}. Are they swapped? "
            f"The order is {op}(weight, indices), the reverse of PyTorch's."
        )


def check_lookup(op: str, weight: Array, indices: Array, padding: int | None) -> int | None:
    """Checks the table, and returns the padding row counted from its start."""
    check_order(op, weight, indices)
    if weight.ndim != 2:
        raise ValueError(f"{op}: weight must be 2-D, got shape {weight.shape}")
    rows = weight.shape[0]
    if padding is not None and not -rows <= padding < rows:
        raise ValueError(f"{op}: padding_idx must be in [{-rows}, {rows}), got {padding}")
    return None if padding is None else padding % rows


@arguments.staged(2, 3)
def _embedding(weight: Array, indices: Array, padding: int | None, mode: str) -> Array:
    op = "embedding"
    arguments.check_out_of_range(op, mode)
    padding = check_lookup(op, weight, indices, padding)
    arguments.check_dtype(op, "weight", weight)
    ids, mode = arguments.prepare_ids(op, "indices", indices, mode, weight.shape[0])
    return embedding_p(
        weight, ids, axis=0, padding=padding, out_of_range=mode, op=op, backend=current_backend()
    )


def index_add(
    x: ArrayInput,
    dim: int,
    index: ArrayInput,
    source: ArrayInput,
    *,
    alpha: ArrayInput = 1,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Adds slices along an axis. For `dim=0`: `result[index[k]] += alpha * source[k]`.

    Repeated indices add up, in order. Half types add in float32 and round once. With `x` donated
    it updates in place, at a cost that follows `source`.

    Args:
        x: The value that the result starts from.
        dim: The axis that `index` points into.
        index: 1-D integers.
        source: Like `x`, but with `len(index)` slices along `dim`.
        alpha: A scalar factor.
        out_of_range: For a bad index: `"raise"`, `"ignore"` its slice, or `"wrap"` it.

    >>> ja.index_add(jnp.zeros((2, 2)), 0, [1, 1], [[1, 2], [3, 4]]).tolist()
    [[0.0, 0.0], [4.0, 6.0]]
    """
    op = "index_add"
    arguments.check_out_of_range(op, out_of_range)
    x, source = arguments.as_values(op, {"x": x, "source": source})
    axis = arguments.as_axis(op, dim, x.ndim)
    index = arguments.as_indices(op, "index", index, out_of_range, (x.shape or (1,))[axis])
    if isinstance(alpha, int | float) and alpha == 1:
        alpha = None
    else:
        alpha = arguments.as_dtype(op, "alpha", alpha, arguments.widened(x.dtype))
    return _index_add(x, axis, index, source, alpha, out_of_range)


@arguments.staged(1, 5)
def _index_add(x: Array, axis: int, index: Array, source: Array, alpha: Any, mode: str) -> Array:
    op = "index_add"
    arguments.check_dtype(op, "x", x)
    if index.ndim > 1:
        raise ValueError(f"{op}: index must be 1-D, got shape {index.shape}")
    table, values = jnp.atleast_1d(x), jnp.atleast_1d(source)
    expected = (*table.shape[:axis], index.size, *table.shape[axis + 1 :])
    if values.shape != expected:
        raise ValueError(
            f"{op}: source must have shape {expected}, for x of shape {x.shape} and an index of "
            f"{index.size} along dim {axis}, got {source.shape}"
        )
    if alpha is not None:
        if alpha.ndim:
            raise ValueError(f"{op}: alpha must be a scalar, got shape {alpha.shape}")
        values = values.astype(alpha.dtype) * alpha
    ids, mode = arguments.prepare_ids(op, "index", jnp.atleast_1d(index), mode, table.shape[axis])
    check_room(op, table, ids, axis, mode)
    ids = lax.expand_dims(ids, range(axis))
    params = {"axis": axis, "out_of_range": mode, "op": op, "backend": current_backend()}
    return index_add_p(table, ids, values, from_zeros=False, **params).reshape(x.shape)


def _labels(table: Operand, ids: Operand, axis: int) -> tuple[Labels, Labels, Labels]:
    groups, count = labels("group", axis), labels("id", ids.ndim - axis)
    row = labels("column", table.ndim - axis - 1)
    id_groups = unless_broadcast(groups, ids.shape[:axis], table.shape[:axis])
    return (*groups, INDEXED, *row), (*id_groups, *count), (*groups, *count, *row)


def _for_each_group(ids: Array, table: Array, axis: int) -> Array:
    return jnp.broadcast_to(ids, table.shape[:axis] + ids.shape[axis:])


class Embedding(Reading):
    """The row `padding`, unless it is None, has a derivative of zero."""

    name = "embedding"

    def signature(self, table: Operand, ids: Operand, **params: Any) -> Signature:
        axis = params["axis"]
        *operands, values = _labels(table, ids, axis)
        shape = table.shape[:axis] + ids.shape[axis:] + table.shape[axis + 1 :]
        return Signature(operands, [Result(shape, table.dtype, values)])

    def _without_padding(self, table: Operand, ids: Array, **params: Any) -> tuple[Array, Any]:
        """The ids and the parameters of a derivative."""
        axis, padding = params["axis"], params.pop("padding")
        if padding is None:
            return ids, params
        ids = checked_ids(ids, type_of(table).shape[axis], axis, **params)
        return skipping(ids, ids == padding), params | {"out_of_range": "ignore"}

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        ids, linear = self._without_padding(*primals, **params)
        d_table = sharded_alike(tangents[0], primals[0], **params)
        return self(*primals, **params), self(d_table, ids, padding=None, **linear)

    def transpose(self, cotangent: Array, table: Operand, ids: Operand, **params: Any) -> Any:
        ids, params = self._without_padding(table, ids, **params)
        return {0: index_add_p(zeros_like(table), ids, cotangent, from_zeros=True, **params)}

    def batch(self, batch: Batch, table: Operand, ids: Operand, **params: Any) -> Any:
        axis = params["axis"]
        if batch.dims[0] is None:  # More ids for one table.
            return self(table, batch.stacked(1, axis), **params), axis
        return self(batch.stacked(0), batch.broadcastable(1), **params | {"axis": axis + 1}), 0

    def portable(self, table: Operand, ids: Operand, **params: Any) -> Array:
        axis = params["axis"]

        def read(table: Array, ids: Array) -> Array:
            return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)

        for _ in range(axis):
            read = jax.vmap(read)
        (result,) = self.signature(table, ids, axis=axis).results
        ids = _for_each_group(ids, table, axis)
        return read_or_zero(lambda valid: read(table, valid), ids, table.shape[axis], result)

    def native(self, table: Operand, ids: Operand, *, padding: Any, **params: Any) -> Array:
        return super().native(table, ids, **params)


class IndexAdd(Adding):
    """The values for a half table may be float32."""

    name = "index_add"

    def signature(self, table: Operand, ids: Operand, values: Operand, **params: Any) -> Signature:
        names = _labels(table, ids, params["axis"])
        return Signature(names, [Result(table.shape, table.dtype, names[0])], updates=True)

    def transpose(
        self, cotangent: Array, *operands: Operand, from_zeros: bool, **params: Any
    ) -> Any:
        _, ids, values = operands
        if not is_linear(values):
            return {0: cotangent}
        rows = embedding_p(cotangent, ids, padding=None, **params)
        return {0: cotangent, 2: rows.astype(values.aval.dtype)}

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        mapped = batch.stacked(0), batch.broadcastable(1), batch.stacked(2)
        return self(*mapped, **params | {"axis": params["axis"] + 1}), 0

    def portable(self, table: Operand, ids: Operand, values: Operand, **params: Any) -> Array:
        axis = params["axis"]
        groups, row = tuple(range(axis)), tuple(range(ids.ndim, values.ndim))
        dimensions = lax.ScatterDimensionNumbers(row, (axis,), (axis,), groups, groups)
        ids = _for_each_group(ids, table, axis)
        return add_or_drop(table, ids, values, table.shape[axis], dimensions)


embedding_p, index_add_p = Embedding(), IndexAdd()
