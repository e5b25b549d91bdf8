"""`segment_reduce`, `segment_softmax` and `aggregate`: the steps of a graph layer."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.arrays import (
    positions_along,
    reshaped_from,
    sharded_as_rows_of,
    with_trailing_axes,
    zero_rows,
)
from jax_aclnn._core.bounds import in_range
from jax_aclnn._core.dtypes import FLOATS, INEXACT, VALUES, widened
from jax_aclnn._ops.edge_primitives import EdgeParams, Edges, edge_reduce_p
from jax_aclnn._ops.embedding_primitives import RowParams, segment_sums
from jax_aclnn._ops.indexed import Write, check_room
from jax_aclnn._ops.scatter import Reduce, as_reduction, check_reducible
from jax_aclnn._ops.scatter_primitives import ScatterParams, scatter_p
from jax_aclnn._ops.softmax_primitive import Logits, softmax_p


def segment_reduce(
    data: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int,
    reduce: Reduce = "sum",
    *,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Reduces the rows of `data` that share an id. An empty segment gives zeros.

    Args:
        data: An array with a row for each id.
        segment_ids: 1-D integers, in any order.
        num_segments: The number of rows in the result.
        reduce: `"sum"`, `"mean"`, `"max"` or `"min"`. A NaN wins, and ties share the gradient.
        out_of_range: As in `embedding`. The row of a skipped id is left out.

    >>> ja.segment_reduce([1.0, 5.0, 5.0, 2.0], [0, 0, 0, 2], 3, "max").tolist()
    [5.0, 0.0, 2.0]
    """
    op = "segment_reduce"
    kind = as_reduction(op, reduce)
    (data,) = arguments.as_values(op, {"data": data}, least=float if kind == "mean" else bool)
    ids, count = _segment_arguments(op, segment_ids, num_segments, out_of_range)
    return _segment_reduce(data, ids, count, kind, out_of_range)


def segment_softmax(
    logits: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int,
    *,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Normalises the logits that share an id, for each trailing position, such as a head.

    A segment that is all `-inf`, and an ignored id, give zeros and zero gradients. The arguments
    are those of `segment_reduce`.

    >>> ja.segment_softmax([3.0, 7.0, 3.0], [0, 1, 0], 2).tolist()
    [0.5, 1.0, 0.5]
    """
    op = "segment_softmax"
    (logits,) = arguments.as_values(op, {"logits": logits}, least=float)
    ids, count = _segment_arguments(op, segment_ids, num_segments, out_of_range)
    return _segment_softmax(logits, ids, count, out_of_range)


def aggregate(
    x: ArrayInput,
    senders: ArrayInput,
    receivers: ArrayInput,
    num_nodes: int,
    *,
    weights: ArrayInput | None = None,
    reduce: Reduce = "sum",
    out_of_range: OutOfRange = "raise",
) -> Array:
    """`segment_reduce(x[senders] * weights, receivers, num_nodes, reduce)`, in one step.

    The kernels hold nothing the size of edges by features, forward or backward. Edges that are
    sorted by receiver need no sort, and the layers of one program that share edges share one.

    Args:
        x: Floats, with a row for each node that can send.
        senders: 1-D integers, which name rows of `x`.
        receivers: As many again, which name rows of the result.
        num_nodes: The number of rows in the result.
        weights: Differentiable factors: `(edges,)`, or `(edges, heads)` for an `x` of
            `(nodes, heads, width)`. They have the dtype of `x`, or float32 for a half `x`.
        reduce: As in `segment_reduce`. A mean divides by the number of edges.
        out_of_range: As in `embedding`. An edge with a skipped id at either end is left out.

    >>> ja.aggregate([[1, 2], [3, 4], [5, 6]], [0, 2, 1], [1, 1, 0], 3).tolist()
    [[3.0, 4.0], [6.0, 8.0], [0.0, 0.0]]
    """
    op = "aggregate"
    kind = as_reduction(op, reduce)
    x, weights = arguments.as_weighted(op, "x", x, "weights", weights)
    receivers, count = _segment_arguments(
        op, receivers, num_nodes, out_of_range, names=("receivers", "num_nodes")
    )
    senders = arguments.as_indices(op, "senders", senders, out_of_range, (x.shape or (0,))[0])
    return _aggregate(x, senders, receivers, weights, count, kind, out_of_range)


def _segment_arguments(
    op: str,
    ids: ArrayInput,
    count: Any,
    mode: str,
    names: tuple[str, str] = ("segment_ids", "num_segments"),
) -> tuple[Array, int]:
    arguments.check_out_of_range(op, mode)
    is_known = not jax.export.is_symbolic_dim(count)
    if is_known and (count := arguments.as_int(op, names[1], count)) < 0:
        raise ValueError(f"{op}: {names[1]} must not be negative, got {count}")
    return arguments.as_indices(op, names[0], ids, mode, count), count


@dataclasses.dataclass(frozen=True)
class _Segments:
    """Ids into `count` rows, and the steps that the three functions make of them."""

    ids: Array
    count: int
    p: RowParams

    @classmethod
    def of(cls, op: str, name: str, ids: Array, count: int, mode: str) -> "_Segments":
        if ids.ndim != 1:
            raise ValueError(f"{op}: {name} must be 1-D, got shape {ids.shape}")
        ids, raises = arguments.prepare_ids(op, name, ids, mode, count)
        p = RowParams(op=op, backend=current_backend(), axis=0, raises=raises)
        check_room(op, count, ids, p)
        return cls(ids, count, p)

    def check_fits(self, name: str, data: Array, dtypes: tuple[np.dtype, ...]) -> None:
        arguments.check_dtype(self.p.op, name, data, dtypes)
        if data.shape[:1] != self.ids.shape:
            raise ValueError(
                f"{self.p.op}: {name} must have a row for each of the {self.ids.shape[0]} ids, "
                f"got shape {data.shape}"
            )

    def edge_params(self, reduce: Any) -> EdgeParams:
        p = self.p
        return EdgeParams(
            op=p.op, backend=p.backend, bound=self.count, raises=p.raises, reduce=reduce
        )

    def zeros(self, like: Array) -> Array:
        return zero_rows(like, 0, self.count)

    def sum(self, data: Array) -> Array:
        return segment_sums(data, self.ids, self.count, self.p)

    def extreme(self, data: Array, reduce: Any) -> Array:
        if data.size == 0 or self.count == 0:
            return self.zeros(data)
        if data.dtype in FLOATS:
            edges = Edges(_in_heads(data, 1), positions_along(self.ids, 0), self.ids)
            params = self.edge_params(reduce).but(senders_count_up=True)
            return _like_rows(edge_reduce_p(edges, params)[0], data)
        ids = jnp.broadcast_to(with_trailing_axes(self.ids, data.ndim), data.shape)
        p = self.p
        own = ScatterParams(
            op=p.op, backend=p.backend, axis=0, raises=p.raises, reduce=reduce, include_self=False
        )
        return scatter_p(Write(self.zeros(data), ids, data), own)

    def mean_of(self, total: Array, counted: Array | None = None) -> Array:
        ones = jnp.ones_like(self.ids, "int32") if counted is None else counted.astype("int32")
        sizes = jnp.maximum(self.sum(ones), 1).astype(total.dtype)
        return total / with_trailing_axes(sizes, total.ndim)


def _in_heads(x: Array, heads: int) -> Array:
    """`x`, with rows as the edge primitives take them. Several heads are its second axis."""
    axis = 1 if heads == 1 else 2
    return x if x.ndim == 1 else reshaped_from(x, axis, [math.prod(x.shape[axis:])])


def _like_rows(pooled: Array, x: Array) -> Array:
    """Undoes `_in_heads`, for rows that have the trailing axes and the dtype of `x`."""
    axis = max(pooled.ndim - 1, 1)
    return reshaped_from(pooled, axis, x.shape[axis:]).astype(x.dtype)


@arguments.staged(2, 3, 4)
def _segment_reduce(data: Array, ids: Array, count: int, kind: str, mode: str) -> Array:
    segments = _Segments.of("segment_reduce", "segment_ids", ids, count, mode)
    segments.check_fits("data", data, INEXACT if kind == "mean" else VALUES)
    check_reducible("segment_reduce", kind, data.dtype)
    if kind == "mean":
        return segments.mean_of(segments.sum(data.astype(widened(data.dtype)))).astype(data.dtype)
    return segments.sum(data) if kind == "sum" else segments.extreme(data, kind)


@arguments.staged(2, 3)
def _segment_softmax(logits: Array, ids: Array, count: int, mode: str) -> Array:
    segments = _Segments.of("segment_softmax", "segment_ids", ids, count, mode)
    segments.check_fits("logits", logits, FLOATS)
    if logits.size == 0 or count == 0:
        return jnp.zeros_like(logits)
    wide = reshaped_from(logits, 1, [math.prod(logits.shape[1:])]).astype(widened(logits.dtype))
    ids = sharded_as_rows_of(segments.ids, wide)
    shares = softmax_p(Logits(wide, ids), segments.edge_params("sum"))
    return reshaped_from(shares, 1, logits.shape[1:]).astype(logits.dtype)


@arguments.staged_read(4, 5, 6)
def _aggregate(
    x: Array, senders: Array, receivers: Array, weights: Any, count: int, kind: str, mode: str
) -> Array:
    op = "aggregate"
    arguments.check_dtype(op, "x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError(f"{op}: x must have a row for each node, got a scalar")
    sources = _Segments.of(op, "senders", senders, x.shape[0], mode)
    segments = _Segments.of(op, "receivers", receivers, count, mode)
    if senders.shape != receivers.shape:
        raise ValueError(
            f"{op}: senders and receivers must have one shape, got {senders.shape} and "
            f"{receivers.shape}"
        )
    heads = 1
    if weights is not None:
        shapes = [senders.shape, senders.shape + x.shape[1:2]][: 1 + (x.ndim > 1)]
        if weights.shape not in shapes:
            raise ValueError(
                f"{op}: weights must have shape {' or '.join(map(str, shapes))}, for x of shape "
                f"{x.shape}, got {weights.shape}"
            )
        heads = math.prod(weights.shape[1:])
        weights = weights.reshape(senders.shape[0], heads).astype(widened(x.dtype))
    if 0 in (x.size, senders.size, count):
        return segments.zeros(x)
    edges = Edges(_in_heads(x, heads), sources.ids, segments.ids, weights)
    (pooled,) = edge_reduce_p(edges, segments.edge_params("sum" if kind == "mean" else kind))
    if kind == "mean":
        counted = in_range(sources.ids, sources.count) if mode in ("pad", "ignore") else None
        pooled = segments.mean_of(pooled, counted)
    return _like_rows(pooled, x)
