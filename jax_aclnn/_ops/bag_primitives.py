"""The primitives of `embedding_bag`.

A weighted sum of bags, dotted with a cotangent, is linear in each of the table, the weights and the
cotangent. The three primitives here are its three partial derivatives, so each transposes into the
other two.

    mode      takes          gives
    "sum"     `weights`      the weighted sum
    "mean"                   the mean
    "max"                    the maximum
    "argmax"                 the position in its list of the first maximum, or -1
    "pick"    `positions`    the values there, which is the linear part of "max"
"""

import dataclasses
import math
from typing import Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.arrays import resharded, spec_of, zeros_like
from jax_aclnn._core.backend import Work
from jax_aclnn._core.bounds import bad_offsets, checked, fill_where, is_error
from jax_aclnn._core.dtypes import HALVES, widened
from jax_aclnn._core.partition import INDEXED, Labels, Plan, Result, Signature, labels
from jax_aclnn._core.primitive import Batch, Dispatch, Tangents
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import accumulate, shard_like
from jax_aclnn._ops import indexed
from jax_aclnn._ops.bag_membership import NO_POSITION, Membership
from jax_aclnn._ops.embedding_primitives import embedding_p, for_rows, index_add_p
from jax_aclnn._ops.indexed import Indexed, IndexParams, Read, Write
from jax_aclnn._ops.quantized_table import decoded, width_of


@dataclasses.dataclass(frozen=True)
class Bags(Read):
    """The table is [*groups, n, width], and the ids are [*groups, *lists, length].

    Until it is lowered, a table of width 1 may lack that axis, and its pooled rows then do too.
    """

    offsets: Array | None = None  # [*groups, *lists, bags + 1]. Without them, a list is one bag.
    weights: Array | None = None  # They have the shape of the ids, and are widened.
    positions: Array | None = None  # They have the shape of the pooled rows.


@dataclasses.dataclass(frozen=True)
class PooledBags(Bags):
    pooled: Array = dataclasses.field(kw_only=True)  # A cotangent for each bag.

    @classmethod
    def of(cls, x: Bags, pooled: Array) -> "PooledBags":
        return cls(**x.by_name() | {"pooled": pooled})

    def bags(self) -> Bags:
        return Bags(self.table, self.ids, self.offsets, self.weights, self.positions)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BagParams(IndexParams):
    mode: Literal["sum", "mean", "max", "argmax", "pick"]
    padding: int | None  # An id to skip.
    bits: int = 0  # The codes of a quantized table have this many.
    widens: bool = False  # The pooled rows of a "sum" are widened.

    def attributes(self) -> dict[str, int | str]:
        padding = -1 if self.padding is None else self.padding
        own: dict[str, int | str] = {"mode": self.mode, "padding": padding}
        return super().attributes() | own | ({"bits": self.bits} if self.bits else {})


B = TypeVar("B", bound=Bags)


def membership(x: Bags, p: BagParams) -> Membership:
    return Membership(x.ids, x.offsets, x.table.shape[p.axis], p.padding)


def _pooled(x: Bags, p: BagParams) -> Result:
    bags, row = () if x.offsets is None else (x.offsets.shape[-1] - 1,), x.table.shape[p.axis + 1 :]
    names = (*labels("list", x.ids.ndim - 1), *[None] * len(bags), *["column"] * len(row))
    return Result("pooled", (*x.ids.shape[:-1], *bags, *row), x.table.dtype, names)


def _labels(x: Bags, p: BagParams) -> dict[str, Labels]:
    lists = (*labels("list", x.ids.ndim - 1), None)
    return {
        "table": (*lists[: p.axis], INDEXED, "column")[: x.table.ndim],
        **dict.fromkeys(["ids", "offsets", "weights"], lists),
        **dict.fromkeys(["positions", "pooled"], _pooled(x, p).labels),
    }


def _rows(x: Bags, bags: Membership, p: BagParams) -> Array:
    """A widened row for each id."""
    rows = embedding_p(Read(x.table, bags.ids), for_rows(p))
    return decoded(rows, p.bits) if p.bits else rows.astype(widened(rows.dtype))


def _dtype(x: Bags, p: BagParams) -> np.dtype:
    """That of the pooled rows."""
    return np.dtype("float32") if p.bits else widened(x.table.dtype) if p.widens else x.table.dtype


def _for_row_shards(plan: Plan, x: B, p: BagParams) -> tuple[B, BagParams]:
    """Settles padding and the count of a mean, which are matters of the whole table."""
    if not (axes := plan.axes_of(INDEXED)):
        return x, p
    bags = Membership(x.ids, x.offsets, x.table.shape[p.axis] * lax.axis_size(axes), p.padding)
    x = x.but(ids=bags.ids, weights=bags.scales(p.mode, x.weights, widened(_dtype(x, p))))
    return x, p.but(padding=None, mode="sum" if p.mode == "mean" else p.mode)


class OnBags(Indexed[B, BagParams]):
    def checked(self, x: B, p: BagParams) -> B:
        if x.offsets is None:
            return super().checked(x, p)
        offsets = checked("offsets", x.offsets, x.ids.shape[-1], p.axis, p)
        positions = lax.broadcasted_iota(offsets.dtype, x.ids.shape, x.ids.ndim - 1)
        ends = resharded(offsets[..., -1:], (*spec_of(x.ids)[:-1], None), x.ids)
        return super().checked(x.but(ids=jnp.where(positions < ends, x.ids, 0), offsets=offsets), p)

    def can_raise(self, x: B, p: BagParams) -> bool:
        return bool(p.raises) or x.offsets is not None

    def batch(self, batch: Batch[B], x: B, p: BagParams) -> tuple[Array, int | None]:
        if batch.maps("table") or self is bag_backward_p:
            return super().batch(batch, x, p)
        return self(batch.all_stacked(p.axis, but="table"), p), p.axis  # More lists for one table.

    def on_shard(self, plan: Plan, run: Dispatch, x: B, p: BagParams) -> Array:
        return super().on_shard(plan, run, *_for_row_shards(plan, x, p))

    def work(self, x: B, p: BagParams) -> Work:
        row, size = math.prod(x.table.shape[p.axis + 1 :]), x.table.dtype.itemsize
        filled = x.table.size * size if p.from_zeros or not p.in_place else 0
        is_exact = p.is_gradient and x.table.dtype not in HALVES  # Both add its terms in order.
        table = 0 if self is bag_backward_p else x.table.size * size
        return Work("pool", x.ids.size * row * size, row, filled, is_exact, table)

    def lower(self, site: Site, x: B, p: BagParams) -> Array:
        if x.table.ndim > p.axis + 1:
            return super().lower(site, x, p)
        # XLA would copy a table that is reshaped around a call that adds to it.
        keeps_table = self is bag_backward_p and site.is_whole
        names = ("positions", "pooled") if keeps_table else ("positions", "pooled", "table")
        own = {k: v[..., None] for k, v in x.by_name().items() if k in names and v is not None}
        result = super().lower(site, x.but(**own), p)
        return result.reshape(self.signature(x, p).results[0].shape)


class EmbeddingBag(OnBags[Bags]):
    name = "embedding_bag"
    operands = Bags

    def signature(self, x: Bags, p: BagParams) -> Signature:
        dtype = np.dtype("int32") if p.mode == "argmax" else _dtype(x, p)
        return Signature(_labels(x, p), [_pooled(x, p)._replace(dtype=dtype)])

    def portable(self, x: Bags, p: BagParams) -> Array:
        bags = membership(x, p)
        rows = _rows(x, bags, p)
        positions = bags.argmax(rows) if p.mode in ("max", "argmax") else x.positions
        if p.mode == "argmax" and positions is not None:
            return positions
        sums = bags.sum(rows, x.weights, positions)
        if p.mode == "mean":
            sums /= bags.counts(sums.dtype)[..., None]
        return sums.astype(_dtype(x, p))

    def jvp(self, x: Bags, dx: Tangents, p: BagParams) -> tuple[Array, Array | None]:
        if p.mode == "argmax":
            return self(x, p), None
        if p.mode == "max":
            positions = self(x.but(table=lax.stop_gradient(x.table)), p.but(mode="argmax"))
            x, p = x.but(positions=positions), p.but(mode="pick")
        if "table" in dx:
            dx = {**dx, "table": shard_like(dx["table"], x.table, p)}
        return self(x, p), self.multilinear_tangent(x, dx, p)

    def transpose(self, cotangent: Array, x: Bags, linear: Tangents, p: BagParams) -> Tangents:
        if "table" in linear:
            return {"table": _table_gradient(PooledBags.of(x, cotangent), p, linear["table"])}
        return {"weights": _weights_gradient(PooledBags.of(x, cotangent), p)}

    def marked(self, result: Array, x: Bags, p: BagParams) -> Array:
        if p.mode == "argmax":
            return result

        def fill(bad: Array) -> Array:
            return fill_where(resharded(bad, spec_of(result)[: bad.ndim], result), result)

        if x.offsets is not None:
            result = fill(bad_offsets(x.offsets, x.ids.shape[-1]).any(-1))
        if p.raises:
            bags = membership(x, p)
            bad = bags.in_a_bag & is_error(x.ids, x.table.shape[p.axis], p.raises)
            result = fill(bags.reduce("sum", bad.astype("int32"), 0) > 0)
        return result

    def on_shard(self, plan: Plan, run: Dispatch, x: Bags, p: BagParams) -> Array:
        if not plan.axes_of(INDEXED) or p.mode == "pick":
            return super().on_shard(plan, run, x, p)
        if p.mode in ("sum", "mean"):  # Only the total of the devices is rounded.
            return super().on_shard(plan, run, x, p.but(widens=True)).astype(_dtype(x, p))
        x, p = _for_row_shards(plan, x, p)
        return self._maximum_over_devices(plan, run, indexed.on_own_rows(plan, x, p), p)

    def _maximum_over_devices(self, plan: Plan, run: Dispatch, x: Bags, p: BagParams) -> Array:
        axes = plan.axes_of(INDEXED)
        positions = run(self, x, p.but(mode="argmax"))
        values = run(self, x.but(positions=positions), p.but(mode="pick"))
        values = values.astype(widened(values.dtype))
        found, is_nan = positions >= 0, jnp.isnan(values)
        best = lax.pmax(jnp.where(found & ~is_nan, values, -np.inf), axes)
        any_nan = lax.pmax(is_nan.astype("int32"), axes) > 0
        is_best = found & jnp.where(any_nan, is_nan, values == best)
        wins = found & (positions == lax.pmin(jnp.where(is_best, positions, NO_POSITION), axes))
        if p.mode == "argmax":
            return plan.total(jnp.where(wins, positions + 1, 0)) - 1
        return plan.total(jnp.where(wins, values, 0)).astype(_dtype(x, p))


class QuantizedBag(EmbeddingBag):
    """The table is the bytes of a `QuantizedTable`. Only the weights have derivatives."""

    name = "quantized_bag"

    def signature(self, x: Bags, p: BagParams) -> Signature:
        names, pooled = _labels(x, p), _pooled(x, p)
        names["table"] = (*names["table"][:-1], None)
        shape = (*pooled.shape[:-1], width_of(x.table.shape[-1], p.bits))
        return Signature(names, [pooled._replace(shape=shape, dtype=_dtype(x, p))])

    def jvp(self, x: Bags, dx: Tangents, p: BagParams) -> tuple[Array, Array | None]:
        return self(x, p), self(x.but(weights=dx["weights"]), p)

    def transpose(self, cotangent: Array, x: Bags, linear: Tangents, p: BagParams) -> Tangents:
        operands = self.checked(PooledBags.of(x.but(weights=None), cotangent), p)
        return {"weights": bag_dots_p.portable(operands, p)}  # type: ignore[arg-type]

    def on_shard(self, plan: Plan, run: Dispatch, x: Bags, p: BagParams) -> Array:
        if not (plan.axes_of(INDEXED) and p.mode == "max"):
            return super().on_shard(plan, run, x, p)
        # The portable form also has the modes that devices need to agree on a maximum.
        return super().on_shard(plan, lambda _, x, p: self.portable(x, p), x, p)


def _table_gradient(x: PooledBags, p: BagParams, total: Array | None = None) -> Array:
    start, p = indexed.for_gradient(x.table, total, p)
    return bag_backward_p(x.but(table=start), p)


def _weights_gradient(x: PooledBags, p: BagParams) -> Array:
    x = x.but(weights=None, pooled=x.pooled.astype(x.table.dtype))
    return bag_dots_p(x, p.but(widens=False))


class EmbeddingBagBackward(OnBags[PooledBags]):
    """Adds the gradient of the table to its operand of that name."""

    name = "embedding_bag_backward"
    operands = PooledBags
    addend = "pooled"

    def signature(self, x: PooledBags, p: BagParams) -> Signature:
        names = _labels(x, p)
        return Signature(names, [Result.replacing("table", x.table, names["table"])])

    def portable(self, x: PooledBags, p: BagParams) -> Array:
        bags = membership(x, p)
        rows = bags.gradient_rows(p.mode, x.pooled, x.weights, x.positions)
        rows = rows.reshape(x.ids.shape + x.table.shape[p.axis + 1 :])
        own = for_rows(p).but(from_zeros=p.from_zeros)
        return index_add_p(Write(x.table, bags.ids, rows), own)

    def jvp(self, x: PooledBags, dx: Tangents, p: BagParams) -> tuple[Array, Array | None]:
        total = None if p.from_zeros else dx.get("table")
        for name in (name for name in ("pooled", "weights") if name in dx):
            start = zeros_like(x.table) if total is None else total
            total = self(x.but(table=start, **{name: dx[name]}), p.but(from_zeros=total is None))
        return self(x, p), total

    def transpose(
        self, cotangent: Array, x: PooledBags, linear: Tangents, p: BagParams
    ) -> Tangents:
        found = {} if p.from_zeros else {"table": cotangent}
        x, p = x.but(table=cotangent), p.but(from_zeros=False, is_gradient=False)
        if "pooled" in linear:
            found["pooled"] = bag_p(x.bags(), p)
        elif "weights" in linear:
            found["weights"] = _weights_gradient(x, p)
        return found


class EmbeddingBagDots(OnBags[PooledBags]):
    """The gradient of the weights."""

    name = "embedding_bag_dots"
    operands = PooledBags

    def signature(self, x: PooledBags, p: BagParams) -> Signature:
        names = _labels(x, p)
        return Signature(names, [Result("dots", x.ids.shape, widened(x.table.dtype), names["ids"])])

    def portable(self, x: PooledBags, p: BagParams) -> Array:
        bags = membership(x, p)
        rows = _rows(x, bags, p)
        return jnp.where(bags.counted, (rows * bags.spread(x.pooled.astype(rows.dtype))).sum(-1), 0)

    def jvp(self, x: PooledBags, dx: Tangents, p: BagParams) -> tuple[Array, Array | None]:
        return self(x, p), self.multilinear_tangent(x, dx, p)

    def transpose(
        self, cotangent: Array, x: PooledBags, linear: Tangents, p: BagParams
    ) -> Tangents:
        if "pooled" in linear:
            return {"pooled": bag_p(x.bags().but(weights=cotangent), p)}
        return {"table": _table_gradient(x.but(weights=cotangent), p)}


bag_p, bag_backward_p, bag_dots_p = EmbeddingBag(), EmbeddingBagBackward(), EmbeddingBagDots()
quantized_bag_p = QuantizedBag()
accumulate(bag_p, "table")
