"""`gather` and `scatter_add`: reading single elements, and adding them.

The primitives take a table, ids and values of one rank. The first `mapped_axes` axes come from
`vmap`, and there the table and the ids may broadcast. On the others, apart from `axis`, the table
is cropped to the ids.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn import _arguments as arguments
from jax_aclnn._arguments import ArrayInput, OutOfRange
from jax_aclnn._backend import current_backend
from jax_aclnn._ops.indexed import Adding, Reading, add_or_drop, check_room, read_or_zero
from jax_aclnn._primitive import Batch, Operand, is_linear, zeros_like
from jax_aclnn._sharding import INDEXED, Labels, Result, Signature, unless_broadcast

Shape = tuple[int, ...]


def gather(
    x: ArrayInput, dim: int, index: ArrayInput, *, out_of_range: OutOfRange = "raise"
) -> Array:
    """Reads elements along an axis. For `dim=1`: `result[i, k] = x[i, index[i, k]]`.

    Args:
        x: The array to read.
        dim: The axis that `index` points into.
        index: Integers, of the rank of `x`. On any other axis it may be smaller than `x`, which
            crops `x`: it never broadcasts.
        out_of_range: For a bad index: `"raise"`, `"ignore"` it and read zero, or `"wrap"` it.

    Returns:
        An array of the shape of `index`.

    >>> ja.gather([[1, 2, 3], [4, 5, 6]], 1, [[2, 0]]).tolist()
    [[3, 1]]
    """
    if not (isinstance(x, Array) and isinstance(index, Array) and type(dim) is int):
        x = arguments.as_array("gather", "x", x)
        dim, index = _index_arguments("gather", x, dim, index, out_of_range)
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
        src: The values to add.
        out_of_range: For a bad index: `"raise"`, `"ignore"` its value, or `"wrap"` it.

    >>> ja.scatter_add(jnp.zeros(3), 0, [2, 0, 2], [1, 10, 100]).tolist()
    [10.0, 0.0, 101.0]
    """
    x, src = arguments.as_values("scatter_add", {"x": x, "src": src})
    axis, index = _index_arguments("scatter_add", x, dim, index, out_of_range)
    return _scatter_add(x, axis, index, src, out_of_range)


def _index_arguments(op: str, x: Array, dim: int, index: Any, mode: str) -> tuple[int, Array]:
    arguments.check_out_of_range(op, mode)
    shape = x.shape or (1,)
    axis = arguments.as_axis(op, dim, len(shape))
    return axis, arguments.as_indices(op, "index", index, mode, shape[axis])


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


def _prepare(op: str, x: Array, axis: int, index: Array, mode: str) -> tuple[Array, Array, Any]:
    _check_fits(op, index, "x", x, axis)
    table = jnp.atleast_1d(x)
    ids, mode = arguments.prepare_ids(op, "index", jnp.atleast_1d(index), mode, table.shape[axis])
    params = {"axis": axis, "mapped_axes": 0, "out_of_range": mode}
    return table, ids, params | {"op": op, "backend": current_backend()}


@arguments.staged(1, 3)
def _gather(x: Array, dim: int, index: Array, mode: str) -> Array:
    # Checked here, once for each trace, because an eager call is short enough to feel the cost.
    axis, index = _index_arguments("gather", x, dim, index, mode)
    arguments.check_dtype("gather", "x", x)
    if index.size == 0:
        return index.astype(x.dtype)
    table, ids, params = _prepare("gather", x, axis, index, mode)
    return gather_p(table, ids, **params).reshape(index.shape)


@arguments.staged(1, 4)
def _scatter_add(x: Array, axis: int, index: Array, src: Array, mode: str) -> Array:
    arguments.check_dtype("scatter_add", "x", x)
    if index.size == 0:
        return x
    table, ids, params = _prepare("scatter_add", x, axis, index, mode)
    _check_fits("scatter_add", index, "src", src, None)
    check_room("scatter_add", table, ids, axis, params["out_of_range"])
    values = _cropped(jnp.atleast_1d(src), ids.shape)
    return scatter_add_p(table, ids, values, from_zeros=False, **params).reshape(x.shape)


def _cropped(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else lax.slice(x, [0] * x.ndim, shape)


def _reach(table: Operand, ids: Operand, **params: Any) -> Shape:
    """The shape of the part of the table that the ids can name."""
    return tuple(
        table.shape[i] if i < params["mapped_axes"] or i == params["axis"] else size
        for i, size in enumerate(ids.shape)
    )


def _labels(table: Operand, ids: Operand, shape: Shape, **params: Any) -> list[Labels]:
    """The labels of the table, the ids and values of `shape`. A cropped axis cannot be sharded."""
    whole = unless_broadcast(tuple(range(ids.ndim)), _reach(table, ids, **params), table.shape)
    own = list(unless_broadcast(whole, table.shape, shape))
    own[params["axis"]] = INDEXED
    return [tuple(own), unless_broadcast(whole, ids.shape, shape), whole]


def _one_more_mapped_axis(**params: Any) -> dict[str, Any]:
    return params | {"axis": params["axis"] + 1, "mapped_axes": params["mapped_axes"] + 1}


class Gather(Reading):
    name = "gather"

    def signature(self, table: Operand, ids: Operand, **params: Any) -> Signature:
        mapped = params["mapped_axes"]
        shape = lax.broadcast_shapes(table.shape[:mapped], ids.shape[:mapped]) + ids.shape[mapped:]
        *operands, values = _labels(table, ids, shape, **params)
        return Signature(operands, [Result(shape, table.dtype, values)])

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        return self(*primals, **params), self(tangents[0], primals[1], **params)

    def transpose(self, cotangent: Array, table: Operand, ids: Operand, **params: Any) -> Any:
        return {0: scatter_add_p(zeros_like(table), ids, cotangent, from_zeros=True, **params)}

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        mapped = batch.broadcastable(0), batch.broadcastable(1)
        return self(*mapped, **_one_more_mapped_axis(**params)), 0

    def portable(self, table: Operand, ids: Operand, **params: Any) -> Array:
        axis = params["axis"]

        def read(valid: Array) -> Array:
            reached = _cropped(table, _reach(table, ids, **params))
            return jnp.take_along_axis(
                reached, valid, axis, mode="promise_in_bounds", wrap_negative_indices=False
            )

        (result,) = self.signature(table, ids, **params).results
        return read_or_zero(read, ids, table.shape[axis], result)


class ScatterAdd(Adding):
    name = "scatter_add"

    def signature(self, table: Operand, ids: Operand, values: Operand, **params: Any) -> Signature:
        names = _labels(table, ids, values.shape, **params)
        return Signature(names, [Result(table.shape, table.dtype, names[0])], updates=True)

    def transpose(
        self, cotangent: Array, *operands: Operand, from_zeros: bool, **params: Any
    ) -> Any:
        _, ids, values = operands
        if not is_linear(values):
            return {0: cotangent}
        return {0: cotangent, 2: gather_p(cotangent, ids, **params)}

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        mapped = batch.stacked(0), batch.broadcastable(1), batch.stacked(2)
        return self(*mapped, **_one_more_mapped_axis(**params)), 0

    def portable(self, table: Operand, ids: Operand, values: Operand, **params: Any) -> Array:
        axis, reach = params["axis"], _reach(table, ids, **params)
        paired = tuple(i for i in range(ids.ndim) if i != axis and reach[i] == values.shape[i])
        others = tuple(i for i in range(ids.ndim) if i not in paired)
        dimensions = lax.ScatterDimensionNumbers((), others, (axis,), paired, paired)
        ids = jnp.broadcast_to(ids, values.shape)
        sums = add_or_drop(_cropped(table, reach), ids, values, table.shape[axis], dimensions)
        if reach == table.shape:
            return sums
        return lax.dynamic_update_slice(table, sums, [0] * table.ndim)


gather_p, scatter_add_p = Gather(), ScatterAdd()
