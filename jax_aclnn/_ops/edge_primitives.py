"""The primitives of `aggregate`, which never hold a row for each edge.

They take rows [*groups, nodes, heads, width], senders and receivers [*groups, edges], and weights
[*groups, edges, heads]. `axis` counts the group axes. Their results are widened. With one head,
the rows may lack that axis, or both: a reshape would hide a table's running sum of gradients.

A weighted sum over edges, dotted with a cotangent, is linear in the rows, in the weights and in the
cotangent. `edge_reduce` is its derivative by the cotangent and, with the edges reversed, by the
rows. `edge_dots` is its derivative by the weights. The linear part of a maximum is such a sum over
only the cells that tie for it.
"""

import dataclasses
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.arrays import positions_along, reshaped_from, shard_as, spec_of
from jax_aclnn._core.backend import Work
from jax_aclnn._core.bounds import checked_ids, fill_where, in_range, is_error, mode_of, skipping
from jax_aclnn._core.dtypes import HALVES, as_widened, widened
from jax_aclnn._core.partition import Labels, Plan, Result, Signature, labels
from jax_aclnn._core.primitive import Batch, Dispatch, Operands, Params, Primitive, Tangents
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import accumulate, is_zeros, must_survive
from jax_aclnn._ops import portable
from jax_aclnn._ops.embedding_primitives import (
    as_scatter,
    embedding_p,
    for_rows,
    index_add_p,
    segment_sums,
)
from jax_aclnn._ops.indexed import Read, Write


@dataclasses.dataclass(frozen=True)
class Edges(Operands):
    rows: Array
    senders: Array  # They name `rows`.
    receivers: Array  # They name the result's rows, of which there are `bound`.
    weights: Array | None = None  # They are widened.
    # With these widened operands, an edge counts only in the columns where its sender's key, times
    # its key weight, ties with its receiver's key. If the edges are `reversed`, so are those roles.
    sender_keys: Array | None = None
    receiver_keys: Array | None = None
    key_weights: Array | None = None
    pooled: Array | None = None  # For `edge_dots`: a row for each receiver, in the dtype of `rows`.
    # What a sum adds to, whose type the result then has. It may be half, and its rows may have any
    # shape of the right size, because XLA would copy a table that is reshaped around the call.
    start: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EdgeParams(Params):
    bound: int
    reduce: Literal["sum", "max", "min"] = "sum"
    counts_ties: bool = False  # A second result then has how many edges tie for each cell.
    reversed: bool = False
    senders_count_up: bool = False  # Edge k comes from row k. A sum makes no use of that.
    axis: int = 0
    row: tuple[int, ...] | None = None  # While a sum is lowered: the shape of the result's rows.

    def attributes(self) -> dict[str, int | str]:
        return {
            "axis": self.axis,
            "bound": self.bound,
            "reduce": self.reduce,
            "reversed": int(self.reversed),
            "senders_count_up": int(self.senders_count_up and self.reduce != "sum"),
            "out_of_range": mode_of(self.raises),
        }

    def under_vmap(self) -> Self:
        return self.but(axis=self.axis + 1)


_MOST_MASKED_COLUMNS = 32
_PER_NODE = ("rows", "pooled", "sender_keys", "receiver_keys")


def _labels(x: Edges, p: EdgeParams) -> dict[str, Labels]:
    groups = labels("group", p.axis)
    edges = (*groups, "edge" if p.reduce == "sum" else None)
    row = ("head", "column")[p.axis + 3 - x.rows.ndim :]
    return {
        **dict.fromkeys([*_PER_NODE, "start"], (*groups, None, *row)),
        **dict.fromkeys(["senders", "receivers"], edges),
        **dict.fromkeys(["weights", "key_weights"], (*edges, "head")),
    }


def _with_heads(x: Edges, p: EdgeParams) -> Edges:
    missing = range(p.axis + 1, 2 * p.axis + 4 - x.rows.ndim)
    own = {name: x.by_name()[name] for name in _PER_NODE}
    return x.but(**jax.tree.map(lambda each: lax.expand_dims(each, missing), own))


def _pooled_shape(x: Edges, p: EdgeParams) -> tuple[int, ...]:
    row = x.rows.shape[p.axis + 1 :] if p.row is None else p.row
    return (*x.rows.shape[: p.axis], p.bound, *row)


def _with_rows_like(x: Array, model: Array, p: EdgeParams) -> Array:
    """`x`, with the same values in rows of the model's shape."""
    first, row = p.axis + 1, model.shape[p.axis + 1 :]
    if x.shape[first:] == row:
        return x
    return reshaped_from(reshaped_from(x, first, [math.prod(row)]), first, row)


def _reversed(x: Edges, p: EdgeParams, rows: Array, total: Array | None = None) -> Array:
    """The sum of `rows`, which are the receivers', at the senders, added to any `total`."""
    swapped = Edges(
        rows, x.receivers, x.senders, x.weights, x.receiver_keys, x.sender_keys, x.key_weights
    )
    other = p.but(bound=x.rows.shape[p.axis], reversed=not p.reversed)
    return edge_reduce_p(swapped.but(start=total), other)[0].astype(x.rows.dtype)


def _mean_of_ties(x: Edges, tangent: Array, best: Array, p: EdgeParams) -> Array:
    """With one narrow row for each edge, a mask of the ties is small, and is quicker than keys."""
    own = for_rows(p)
    received = shard_as(embedding_p(Read(best, x.receivers), own), x.rows)
    wins = portable.ties(as_widened(x.rows), received)
    total = segment_sums(portable.zero_unless(wins, as_widened(tangent)), x.receivers, p.bound, own)
    return total / jnp.maximum(segment_sums(wins.astype(best.dtype), x.receivers, p.bound, own), 1)


class _PerEdge:
    """The portable forms, which do hold a row for each edge."""

    def __init__(self, x: Edges, p: EdgeParams):
        self._x, self._p = x, p
        self.valid = in_range(x.senders, x.rows.shape[p.axis]) & in_range(x.receivers, p.bound)

    def take(self, rows: Array, ids: Array, weights: Array | None = None) -> Array:
        taken = as_widened(embedding_p(Read(rows, ids), for_rows(self._p)))
        return taken if weights is None else taken * weights[..., None]

    def where_counted(self, messages: Array) -> Array:
        x, flips = self._x, self._p.reversed
        messages = portable.zero_unless(self.valid, messages)
        if x.sender_keys is None or x.receiver_keys is None:
            return messages
        sides = [(x.sender_keys, x.senders), (x.receiver_keys, x.receivers)]
        own, best = sides[::-1] if flips else sides
        wins = portable.ties(self.take(*own, x.key_weights), self.take(*best))
        return portable.zero_unless(wins, messages)

    def into(self, start: float, messages: Array) -> Write:
        table = self._x.start
        if table is None:
            table = jnp.full_like(messages, start, shape=_pooled_shape(self._x, self._p))
        messages = _with_rows_like(messages, table, self._p)
        return Write(table, skipping(self._x.receivers, ~self.valid), messages)

    def sum(self, messages: Array) -> Array:
        own = for_rows(self._p).but(from_zeros=self._x.start is None)
        return index_add_p(self.into(0, messages), own)


class OnEdges(Primitive[Edges, EdgeParams]):
    operands = Edges

    def checked(self, x: Edges, p: EdgeParams) -> Edges:
        senders = checked_ids(x.senders, x.rows.shape[p.axis], p.axis, p)
        return x.but(senders=senders, receivers=checked_ids(x.receivers, p.bound, p.axis, p))

    def work(self, x: Edges, p: EdgeParams) -> Work:
        row, size = math.prod(x.rows.shape[-2:]), x.rows.dtype.itemsize
        filled = 0 if x.start is not None or x.pooled is not None else p.bound * row * size
        is_exact = p.reversed and x.rows.dtype not in HALVES  # Both add a gradient in order.
        table = 0 if p.reversed else x.rows.size * size
        return Work("pool", x.senders.size * row * size, row, filled, is_exact, table)


class EdgeReduce(OnEdges):
    """A node that receives nothing gets zeros. Only a sum takes keys, or a start."""

    name = "edge_reduce"
    multiple_results = True

    def signature(self, x: Edges, p: EdgeParams) -> Signature:
        names, dtype = _labels(x, p), widened(x.rows.dtype)
        if x.start is not None:
            names["start"] = (*names["start"], *[None] * x.start.ndim)[: x.start.ndim]
            return Signature(
                names, [Result("pooled", x.start.shape, x.start.dtype, names["start"], "start")]
            )
        shape = _pooled_shape(x, p)
        results = ["pooled", "ties"][: 1 + p.counts_ties]
        return Signature(names, [Result(name, shape, dtype, names["rows"]) for name in results])

    def portable(self, x: Edges, p: EdgeParams) -> list[Array]:
        edges = _PerEdge(x, p)
        messages = edges.take(x.rows, x.senders, x.weights)
        if p.reduce == "sum":
            return [edges.sum(edges.where_counted(messages))]
        write, axes = as_scatter(
            edges.into(-np.inf if p.reduce == "max" else np.inf, messages), p.axis
        )
        best = portable.reduce_or_drop(p.reduce, write.table, write.ids, write.values, axes)
        ties = edges.sum(portable.ties(messages, edges.take(best, x.receivers)).astype(best.dtype))
        return [portable.zero_unless(ties > 0, best), ties][: 1 + p.counts_ties]

    def jvp(self, x: Edges, dx: Tangents, p: EdgeParams) -> tuple[list[Array], list[Array | None]]:
        moving = {name: dx[name] for name in ("rows", "weights") if name in dx}
        if p.reduce == "sum":
            (result,), total = self(x, p), dx.get("start")
            for name, d in moving.items():
                (total,) = self(x.but(start=total, **{name: d}), p)
            if total is not None:
                total = _with_rows_like(total, result, p).astype(result.dtype)
            return [result], [total]
        columns = math.prod(x.rows.shape[p.axis + 1 :])
        if p.senders_count_up and isinstance(columns, int) and columns <= _MOST_MASKED_COLUMNS:
            (best,) = self(x, p)
            return [best], [_mean_of_ties(x, dx["rows"], lax.stop_gradient(best), p)]
        best, ties = self(x, p.but(counts_ties=True))
        keys = lax.stop_gradient(
            {"sender_keys": as_widened(x.rows), "receiver_keys": best, "key_weights": x.weights}
        )
        tied = x.but(rows=as_widened(x.rows), **keys)
        linear = p.but(reduce="sum", counts_ties=False)
        total = self.multilinear_tangent(tied, jax.tree.map(as_widened, moving), linear)
        tangent = None if total is None else total / jnp.maximum(ties, 1)
        return [best, ties][: 1 + p.counts_ties], [tangent, None][: 1 + p.counts_ties]

    def transpose(
        self, cotangent: list[Array], x: Edges, linear: Tangents, p: EdgeParams
    ) -> Tangents:
        found, x, pooled = {"start": cotangent[0]}, x.but(start=None), as_widened(cotangent[0])
        pooled = _with_rows_like(pooled, x.rows, p)
        if "rows" in linear:
            found["rows"] = _reversed(x, p, pooled, linear["rows"])
        elif "weights" in linear:
            found["weights"] = edge_dots_p(
                x.but(rows=as_widened(x.rows), weights=None, pooled=pooled), p
            )
        return found

    def on_shard(self, plan: Plan, run: Dispatch, x: Edges, p: EdgeParams) -> list[Array]:
        if x.start is None or not plan.summed_axes:
            return super().on_shard(plan, run, x, p)
        (total,) = super().on_shard(plan, run, x.but(start=None), p)
        return [(as_widened(x.start) + total).astype(x.start.dtype)]

    def lower(self, site: Site, x: Edges, p: EdgeParams) -> list[Array]:
        (expected, *_), x = self.signature(x, p).results, _with_heads(x, p)
        if site.is_whole and p.reduce == "sum":
            p = p.but(row=expected.shape[p.axis + 1 :])
        if (start := x.start) is None:
            return [result.reshape(expected.shape) for result in super().lower(site, x, p)]
        spare = p.bound - x.senders.shape[-1]
        if not site.is_whole:  # Its axes must match their labels.
            x = x.but(start=_with_rows_like(start, x.rows, p))
        elif is_zeros(site.values["start"]):
            x = x.but(start=None)
        elif start.dtype in HALVES and isinstance(spare, int) and spare <= 0:
            # No kernel adds to halves, and these few cost less to widen than a row for each edge.
            x = x.but(start=as_widened(start))
        elif must_survive(site.values["start"]):
            p = p.but(in_place=False)
        (result,) = super().lower(site, x, p)
        return [shard_as(_with_rows_like(result, start, p).astype(start.dtype), start)]

    def marked(self, result: list[Array], x: Edges, p: EdgeParams) -> list[Array]:
        if not p.raises or p.reversed:
            return result
        bad = is_error(x.senders, x.rows.shape[p.axis], p.raises).astype("int32")
        zeros = jnp.zeros((*bad.shape[: p.axis], p.bound), "int32")
        counts = index_add_p(Write(zeros, x.receivers, bad), for_rows(p))
        return [fill_where(counts > 0, result[0]), *result[1:]]


class EdgeDots(OnEdges):
    """For each edge and head, its sender's row times its receiver's pooled row. All are widened."""

    name = "edge_dots"

    def signature(self, x: Edges, p: EdgeParams) -> Signature:
        heads = math.prod(x.rows.shape[p.axis + 1 : -1])
        names, shape = _labels(x, p), (*x.senders.shape, heads)
        return Signature(names, [Result("dots", shape, x.rows.dtype, names["weights"])])

    def portable(self, x: Edges, p: EdgeParams) -> Array:
        assert x.pooled is not None
        edges = _PerEdge(x, p)
        products = edges.take(x.rows, x.senders) * edges.take(x.pooled, x.receivers)
        return edges.where_counted(products).sum(-1)

    def jvp(self, x: Edges, dx: Tangents, p: EdgeParams) -> tuple[Array, Array | None]:
        moving = {name: dx[name] for name in ("rows", "pooled") if name in dx}
        return self(x, p), self.multilinear_tangent(x, moving, p)

    def transpose(self, cotangent: Array, x: Edges, linear: Tangents, p: EdgeParams) -> Tangents:
        assert x.pooled is not None
        weighted = x.but(weights=cotangent, pooled=None)
        if "rows" in linear:
            return {"rows": _reversed(weighted, p, x.pooled)}
        return {"pooled": edge_reduce_p(weighted, p)[0]}

    def batch(self, batch: Batch[Edges], x: Edges, p: EdgeParams) -> tuple[Array, int | None]:
        """Where it can, it joins the examples' graphs into one, and so repeats no unmapped rows."""
        is_sharded = any(any(spec_of(each)) for each in x.flatten()[1])
        if p.axis or p.raises or x.sender_keys is not None or is_sharded:
            return super().batch(batch, x, p)

        def joined(rows: str, ids: str) -> tuple[Array, Array]:
            own, table = batch.stacked(ids), x.by_name()[rows]
            if batch.maps(rows):
                count = (table := batch.stacked(rows)).shape[1]
                shifted = own + positions_along(own, 0, own.dtype) * count
                own, table = skipping(shifted, ~in_range(own, count)), lax.collapse(table, 0, 2)
            return table, own

        rows, senders = joined("rows", "senders")
        pooled, receivers = joined("pooled", "receivers")
        edges = Edges(rows, senders.ravel(), receivers.ravel(), pooled=pooled)
        dots = self(edges, p.but(bound=len(pooled)))
        return dots.reshape(*senders.shape, dots.shape[-1]), 0

    def lower(self, site: Site, x: Edges, p: EdgeParams) -> Array:
        return super().lower(site, _with_heads(x, p), p)


edge_reduce_p, edge_dots_p = EdgeReduce(), EdgeDots()
accumulate(edge_reduce_p, "rows")
