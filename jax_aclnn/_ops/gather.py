"""`gather` and `scatter_add`: reading single elements, and adding them."""

import jax.numpy as jnp
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.arrays import shard_as, with_an_axis
from jax_aclnn._ops.gather_primitives import ElementParams, cropped, gather_p, scatter_add_p
from jax_aclnn._ops.indexed import Read, Write, check_room


def gather(
    x: ArrayInput, dim: int, index: ArrayInput, *, out_of_range: OutOfRange = "raise"
) -> Array:
    """Reads elements along an axis. For `dim=1`: `result[i, k] = x[i, index[i, k]]`.

    Args:
        x: The array to read.
        dim: The axis that `index` points into.
        index: Integers, of the rank of `x`. On any other axis it may be smaller than `x`, which
            crops `x`: it never broadcasts.
        out_of_range: As in `embedding`.

    Returns:
        An array of the shape of `index`.

    >>> ja.gather([[1, 2, 3], [4, 5, 6]], 1, [[2, 0]]).tolist()
    [[3, 1]]
    """
    if not (isinstance(x, Array) and isinstance(index, Array) and type(dim) is int):
        x = arguments.as_array("gather", "x", x)
        dim, index = arguments.as_index_along("gather", x, dim, index, out_of_range)
    return _gather(x, dim, index, out_of_range)


def scatter_add(
    x: ArrayInput,
    dim: int,
    index: ArrayInput,
    src: ArrayInput,
    *,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Adds elements along an axis. For `dim=1`: `result[i, index[i, k]] += src[i, k]`.

    Repeated indices add up, in order. Half types add in float32 and round once, integers wrap,
    and bools take their OR. With `x` donated it updates in place.

    Args:
        x: The value that the result starts from.
        dim: The axis that `index` points into.
        index: Integers, of the rank of `x`. It may be smaller than `src` on any axis, and than `x`
            on any but `dim`.
        src: The values to add, or a scalar.
        out_of_range: As in `embedding`. The value of a skipped index is dropped.

    >>> ja.scatter_add(jnp.zeros(3), 0, [2, 0, 2], [1, 10, 100]).tolist()
    [10.0, 0.0, 101.0]
    """
    operands = scatter_arguments("scatter_add", x, dim, index, src, out_of_range)
    return _scatter_add(*operands, out_of_range)


def scatter_arguments(
    op: str, x: ArrayInput, dim: int, index: ArrayInput, src: ArrayInput, mode: str
) -> tuple[Array, int, Array, Array]:
    x, src = arguments.as_values(op, {"x": x, "src": src})
    return x, *arguments.as_index_along(op, x, dim, index, mode), src


def _check_fits(op: str, index: Array, name: str, x: Array, free_axis: int | None) -> None:
    index_shape, shape = index.shape or (1,), x.shape or (1,)
    if len(index_shape) != len(shape):
        raise ValueError(
            f"{op}: index must have the rank of {name}, whose shape is {x.shape}, "
            f"got shape {index.shape}"
        )
    for axis, (size, limit) in enumerate(zip(index_shape, shape, strict=True)):
        if axis != free_axis and size > limit:
            raise ValueError(
                f"{op}: index must be no larger on axis {axis} than {name}, whose shape is "
                f"{x.shape}, got shape {index.shape}"
            )


def _prepare(op: str, x: Array, axis: int, index: Array, mode: str) -> tuple[Read, ElementParams]:
    _check_fits(op, index, "x", x, axis)
    table = with_an_axis(x)
    ids, raises = arguments.prepare_ids(op, "index", with_an_axis(index), mode, table.shape[axis])
    p = ElementParams(op=op, backend=current_backend(), axis=axis, raises=raises)
    return Read(table, ids), p


@arguments.staged_read(1, 3)
def _gather(x: Array, dim: int, index: Array, mode: str) -> Array:
    # Checked here, once for each trace, because an eager call is short enough to feel the cost.
    axis, index = arguments.as_index_along("gather", x, dim, index, mode)
    arguments.check_dtype("gather", "x", x)
    if index.size == 0:
        return index.astype(x.dtype)
    return gather_p(*_prepare("gather", x, axis, index, mode)).reshape(index.shape)


@arguments.staged(1, 4)
def _scatter_add(x: Array, axis: int, index: Array, src: Array, mode: str) -> Array:
    arguments.check_dtype("scatter_add", "x", x)
    if index.size == 0:
        return x
    write, p = scatter_operands("scatter_add", x, axis, index, src, mode)
    return scatter_add_p(write, p).reshape(x.shape)


def scatter_operands(
    op: str, x: Array, axis: int, index: Array, src: Array, mode: str
) -> tuple[Write, ElementParams]:
    target, p = _prepare(op, x, axis, index, mode)
    check_room(op, target.table.shape[axis], target.ids, p)
    if src.ndim == 0:
        values = shard_as(jnp.broadcast_to(src, target.ids.shape), target.ids)
    else:
        _check_fits(op, index, "src", src, None)
        values = cropped(src, target.ids.shape)
    return Write(target.table, target.ids, values), p
