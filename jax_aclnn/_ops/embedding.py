"""`embedding`, `index_select`, `index_add` and `index_copy`: the ops on whole rows."""

from typing import Any

from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.arrays import with_an_axis
from jax_aclnn._core.dtypes import INEXACT, INTEGERS, widened
from jax_aclnn._ops.embedding_primitives import RowParams, embedding_p, index_add_p, index_copy_p
from jax_aclnn._ops.gather_primitives import ElementParams, gather_p
from jax_aclnn._ops.indexed import Read, Write, check_room
from jax_aclnn._ops.quantized_table import QuantizedTable, check_packed, decoded


def embedding(
    weight: ArrayInput,
    indices: ArrayInput,
    *,
    padding_idx: int | None = None,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Looks up rows of a table: `result[...] = weight[indices[...]]`.

    Args:
        weight: The table, of shape `(n, width)` or `(n,)`, or a `QuantizedTable`. It comes first,
            unlike in PyTorch.
        indices: Integers of any shape.
        padding_idx: A row whose derivative is zero. It is read like any other. May be negative.
        out_of_range: For an index outside `[0, n)`: `"raise"` an error, `"ignore"` it and read
            zeros, or `"wrap"` it modulo `n`. `"pad"` ignores -1, and raises for any other.

    Returns:
        An array of shape `indices.shape + weight.shape[1:]`.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    >>> ja.embedding(table, [2, 0, -1], out_of_range="pad").tolist()
    [[5.0, 6.0], [1.0, 2.0], [0.0, 0.0]]
    """
    if isinstance(weight, QuantizedTable):
        check_packed("embedding", weight)
        # The bytes of an ignored id decode to zeros, and those that mark a bad one to NaN.
        rows = embedding(weight.data, indices, padding_idx=padding_idx, out_of_range=out_of_range)
        return _decoded(rows, weight.bits)
    if not (isinstance(weight, Array) and isinstance(indices, Array) and padding_idx is None):
        weight, indices, padding_idx = lookup_arguments(
            "embedding", weight, indices, padding_idx, out_of_range
        )
    return _embedding(weight, indices, padding_idx, out_of_range)


_decoded = arguments.staged(1)(decoded)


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
    if weight.dtype in INTEGERS and indices.dtype in INEXACT:
        raise TypeError(
            f"{op}: weight is {weight.dtype} and indices are {indices.dtype}. Are they swapped? "
            f"The order is {op}(weight, indices), the reverse of PyTorch's."
        )


def check_lookup(op: str, weight: Array, indices: Array, padding: int | None) -> int | None:
    """Checks the table, and returns the padding row counted from its start."""
    check_order(op, weight, indices)
    if weight.ndim not in (1, 2):
        raise ValueError(f"{op}: weight must be 2-D or 1-D, got shape {weight.shape}")
    if padding is None:
        return None
    rows = weight.shape[0]
    if isinstance(rows, int) and not -rows <= padding < rows:
        raise ValueError(f"{op}: padding_idx must be in [{-rows}, {rows}), got {padding}")
    return padding + rows if padding < 0 else padding


@arguments.staged_read(2, 3)
def _embedding(weight: Array, indices: Array, padding: int | None, mode: str) -> Array:
    op = "embedding"
    arguments.check_out_of_range(op, mode)
    padding = check_lookup(op, weight, indices, padding)
    arguments.check_dtype(op, "weight", weight)
    ids, raises = arguments.prepare_ids(op, "indices", indices, mode, weight.shape[0])
    p = RowParams(op=op, backend=current_backend(), axis=0, raises=raises, padding=padding)
    return embedding_p(Read(weight, ids), p)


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
        out_of_range: As in `embedding`. The slice of a skipped index is dropped.

    >>> ja.index_add(jnp.zeros((2, 2)), 0, [1, 1], [[1, 2], [3, 4]]).tolist()
    [[0.0, 0.0], [4.0, 6.0]]
    """
    op = "index_add"
    x, source = arguments.as_values(op, {"x": x, "source": source})
    axis, index = arguments.as_index_along(op, x, dim, index, out_of_range)
    if isinstance(alpha, int | float) and alpha == 1:
        alpha = None
    else:
        alpha = arguments.as_dtype(op, "alpha", alpha, widened(x.dtype))
    return _index_add(x, axis, index, source, alpha, out_of_range)


def index_select(
    x: ArrayInput, dim: int, index: ArrayInput, *, out_of_range: OutOfRange = "raise"
) -> Array:
    """Reads slices along an axis. For `dim=0`: `result[k] = x[index[k]]`.

    Args:
        x: The array to read.
        dim: The axis that `index` points into.
        index: 1-D integers.
        out_of_range: As in `embedding`.

    >>> ja.index_select([[1, 2, 3], [4, 5, 6]], 1, [2, 0]).tolist()
    [[3, 1], [6, 4]]
    """
    x = arguments.as_array("index_select", "x", x)
    axis, index = arguments.as_index_along("index_select", x, dim, index, out_of_range)
    return _index_select(x, axis, index, out_of_range)


def index_copy(
    x: ArrayInput,
    dim: int,
    index: ArrayInput,
    source: ArrayInput,
    *,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Writes slices along an axis. For `dim=0`: `result[index[k]] = source[k]`.

    Where an index repeats, the last write wins, and only it gets a gradient. With `x` donated it
    updates in place. The arguments are those of `index_add`.

    >>> ja.index_copy(jnp.zeros((2, 2)), 0, [1, 1], [[1, 2], [3, 4]]).tolist()
    [[0.0, 0.0], [3.0, 4.0]]
    """
    x, source = arguments.as_values("index_copy", {"x": x, "source": source})
    axis, index = arguments.as_index_along("index_copy", x, dim, index, out_of_range)
    return _index_copy(x, axis, index, source, out_of_range)


def _slices(op: str, x: Array, axis: int, index: Array, mode: str) -> tuple[Read, RowParams]:
    arguments.check_dtype(op, "x", x)
    if index.ndim > 1:
        raise ValueError(f"{op}: index must be 1-D, got shape {index.shape}")
    table = with_an_axis(x)
    ids, raises = arguments.prepare_ids(op, "index", with_an_axis(index), mode, table.shape[axis])
    p = RowParams(op=op, backend=current_backend(), axis=axis, raises=raises)
    return Read(table, lax.expand_dims(ids, range(axis))), p


def _written_slices(
    op: str, x: Array, axis: int, index: Array, source: Array, mode: str
) -> tuple[Write, RowParams]:
    (target, p), values = _slices(op, x, axis, index, mode), with_an_axis(source)
    shape = target.table.shape
    if values.shape != (expected := (*shape[:axis], index.size, *shape[axis + 1 :])):
        raise ValueError(
            f"{op}: source must have shape {expected}, for x of shape {x.shape} and an index of "
            f"{index.size} along dim {axis}, got {source.shape}"
        )
    check_room(op, shape[axis], target.ids, p)
    return Write(target.table, target.ids, values), p


@arguments.staged(1, 5)
def _index_add(x: Array, axis: int, index: Array, source: Array, alpha: Any, mode: str) -> Array:
    write, p = _written_slices("index_add", x, axis, index, source, mode)
    if alpha is not None:
        if alpha.ndim:
            raise ValueError(f"index_add: alpha must be a scalar, got shape {alpha.shape}")
        write = write.but(values=write.values.astype(alpha.dtype) * alpha)
    return index_add_p(write, p).reshape(x.shape)


@arguments.staged_read(1, 3)
def _index_select(x: Array, axis: int, index: Array, mode: str) -> Array:
    read, p = _slices("index_select", x, axis, index, mode)
    if 0 < axis == x.ndim - 1 and x.size != 0:  # `gather` reads single elements faster.
        own = ElementParams(
            op=p.op, backend=p.backend, axis=axis, raises=p.raises, mapped_axes=axis
        )
        return gather_p(read, own)
    selected = embedding_p(read, p)
    return selected.reshape(()) if x.ndim == 0 and index.size == 1 else selected


@arguments.staged(1, 4)
def _index_copy(x: Array, axis: int, index: Array, source: Array, mode: str) -> Array:
    write, p = _written_slices("index_copy", x, axis, index, source, mode)
    return index_copy_p(write, p).reshape(x.shape)
