"""The primitives of `embedding_bag`.

A weighted sum of bags, dotted with a cotangent, is linear in each of the table, the weights and the
cotangent. The three primitives here are its three partial derivatives, so each transposes into the
other two. All take a table [*groups, n, width], ids [*groups, *lists, length], offsets
[*groups, *lists, bags + 1] or None, and factors or None. Ids equal to `padding` are skipped.

    mode      factors                 result
    "sum"     a weight for each id    the weighted sum
    "mean"                            the mean
    "max"                             the maximum
    "argmax"                          the position in its list of the first maximum, or -1
    "pick"    such positions          the values there, which is the linear part of "max"
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._arguments import HALVES, widened
from jax_aclnn._ops.alike import sharded_alike
from jax_aclnn._ops.bag_membership import Membership
from jax_aclnn._ops.checks import bad_offsets, checked_ids, checked_offsets
from jax_aclnn._ops.indexed import Adding, Indexed, fill_where, local_ids
from jax_aclnn._ops.rows import embedding_p, index_add_p
from jax_aclnn._primitive import Batch, Operand, call_handler, is_linear, zeros_like
from jax_aclnn._sharding import INDEXED, Labels, Plan, Result, Signature, labels

_NO_POSITION = np.iinfo("int32").max


def membership(table: Operand, ids: Array, offsets: Operand, *_: Operand, **params: Any) -> Any:
    return Membership(ids, offsets, table.shape[params["axis"]], params["padding"])


def checked_bags(table: Operand, ids: Array, offsets: Operand, **params: Any) -> Sequence[Operand]:
    """The ids and the offsets, after the checks that a kernel would make."""
    axis = params["axis"]
    if offsets is not None:
        offsets = checked_offsets(offsets, ids.shape[-1], axis, **params)
        positions = lax.broadcasted_iota(offsets.dtype, ids.shape, ids.ndim - 1)
        ids = jnp.where(positions < offsets[..., -1:], ids, 0)
    return checked_ids(ids, table.shape[axis], axis, **params), offsets


def _pooled(table: Operand, ids: Operand, offsets: Operand) -> Result:
    bags = () if offsets is None else (offsets.shape[-1] - 1,)
    names = (*labels("list", ids.ndim - 1), *[None] * len(bags), "column")
    return Result((*ids.shape[:-1], *bags, table.shape[-1]), table.dtype, names)


def _labels(table: Operand, ids: Operand, offsets: Operand, *_: Operand, **params: Any) -> Any:
    """Those of the four operands that all three primitives have, and of pooled rows."""
    lists: Labels = (*labels("list", ids.ndim - 1), None)
    pooled = _pooled(table, ids, offsets).labels
    factors = pooled if params["mode"] == "pick" else lists
    return [(*lists[: params["axis"]], INDEXED, "column"), lists, lists, factors], pooled


def _attributes(*, padding: int | None, **params: Any) -> dict[str, Any]:
    return params | {"padding": -1 if padding is None else padding}


def _rows(table: Array, bags: Membership, axis: int) -> Array:
    return embedding_p.portable(table, bags.ids, axis=axis).astype(widened(table.dtype))


def _reduced(rows: Array, bags: Membership, factors: Operand, mode: str) -> Array:
    """From a widened row for each id to one for each bag."""
    counted = bags.counted[..., None]
    if mode in ("max", "argmax"):
        is_nan = jnp.isnan(rows)
        best = bags.reduce("max", jnp.where(counted & ~is_nan, rows, -np.inf), -np.inf)
        any_nan = bags.reduce("sum", is_nan.astype("int32"), 0) > 0
        wins = counted & jnp.where(bags.spread(any_nan), is_nan, rows == bags.spread(best))
        candidates = jnp.where(wins, bags.positions[..., None], _NO_POSITION)
        first = bags.reduce("min", candidates, _NO_POSITION)
        factors = jnp.where(first == _NO_POSITION, -1, first)
        if mode == "argmax":
            return factors
    if mode in ("max", "pick"):
        rows = jnp.where(bags.picked(factors), rows, 0)
    elif factors is not None:
        rows = jnp.where(counted, rows * factors[..., None], 0)
    sums = bags.reduce("sum", rows, 0)
    if mode == "mean":
        sums /= bags.counts(sums.dtype)[..., None]
    return sums


class _OnBags(Indexed):
    def checked(self, table: Operand, *others: Operand, **params: Any) -> Sequence[Operand]:
        return [table, *checked_bags(table, *others[:2], **params), *others[2:]]

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        axis = params["axis"]
        if batch.dims[0] is None and not isinstance(self, Adding):  # More lists for one table.
            others = [batch.stacked(i, axis) for i in range(1, len(operands))]
            return self(operands[0], *others, **params), axis
        return self(*map(batch.stacked, range(len(operands))), **params | {"axis": axis + 1}), 0

    def on_shard(self, plan: Plan, *operands: Operand, **params: Any) -> Any:
        if not plan.axes_of(INDEXED):
            return super().on_shard(plan, *operands, **params)
        # Padding, and the count of a mean, are matters of the whole table.
        table, ids, offsets, factors, *others = operands
        rows = table.shape[params["axis"]] * lax.axis_size(plan.axes_of(INDEXED))
        bags = Membership(ids, offsets, rows, params["padding"])
        params["padding"] = None
        if params["mode"] == "mean":
            factors, params["mode"] = bags.scales("mean", None, widened(table.dtype)), "sum"
        return self.on_row_shard(plan, table, bags.ids, offsets, factors, *others, **params)

    def on_row_shard(self, plan: Plan, *operands: Operand, **params: Any) -> Array:
        return super().on_shard(plan, *operands, **params)


class Pool(_OnBags):
    """(table, ids, offsets, factors) -> pooled rows"""

    name = "embedding_bag"

    def signature(self, *operands: Operand, **params: Any) -> Signature:
        result = _pooled(*operands[:3])
        if params["mode"] == "argmax":
            result = result._replace(dtype=np.dtype("int32"))
        return Signature(_labels(*operands, **params)[0], [result])

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        (table, ids, offsets, factors), (d_table, _, _, d_factors) = primals, tangents
        if params["mode"] == "argmax":
            return self(*primals, **params), None
        if params["mode"] == "max":
            factors = self(lax.stop_gradient(table), *primals[1:], **params | {"mode": "argmax"})
            params["mode"] = "pick"
        pairs = [] if d_table is None else [(sharded_alike(d_table, table, **params), factors)]
        pairs += [(table, d_factors)] * (d_factors is not None)
        terms = [self(rows, ids, offsets, scales, **params) for rows, scales in pairs]
        return self(table, ids, offsets, factors, **params), sum(terms[1:], terms[0])

    def transpose(self, cotangent: Array, table: Operand, *others: Operand, **params: Any) -> Any:
        if is_linear(table):
            return {0: spread_p(zeros_like(table), *others, cotangent, from_zeros=True, **params)}
        return {3: dots_p(table, *others[:2], None, cotangent, **params)}

    def marked(self, result: Array, *operands: Operand, **params: Any) -> Array:
        _, ids, offsets, _ = operands
        if params["mode"] == "argmax":
            return result
        if offsets is not None:
            result = fill_where(bad_offsets(offsets, ids.shape[-1]).any(-1), result)
        if params["out_of_range"] == "raise":
            bags = membership(*operands, **params)
            result = fill_where(bags.reduce("sum", bags.bad.astype("int32"), 0) > 0, result)
        return result

    def on_row_shard(self, plan: Plan, *operands: Operand, **params: Any) -> Array:
        (table, ids, offsets, factors), mode = operands, params["mode"]
        if mode == "pick" or (mode == "sum" and table.dtype not in HALVES):
            return super().on_row_shard(plan, *operands, **params)
        axes = plan.axes_of(INDEXED)
        local = table, local_ids(plan, ids, table.shape[params["axis"]]), offsets
        if mode == "sum":  # The kernel would round each device's part.
            bags = membership(*local, **params)
            rows = embedding_p(table, bags.ids, **{k: v for k, v in params.items() if k != "mode"})
            sums = _reduced(rows.astype(widened(table.dtype)), bags, factors, mode)
            return plan.total(sums).astype(table.dtype)
        positions = self(*local, None, **params | {"mode": "argmax"})
        values = self(*local, positions, **params | {"mode": "pick"}).astype(widened(table.dtype))
        found, is_nan = positions >= 0, jnp.isnan(values)
        best = lax.pmax(jnp.where(found & ~is_nan, values, -np.inf), axes)
        any_nan = lax.pmax(is_nan.astype("int32"), axes) > 0
        candidates = jnp.where(
            found & jnp.where(any_nan, is_nan, values == best), positions, _NO_POSITION
        )
        wins = found & (positions == lax.pmin(candidates, axes))
        if mode == "argmax":
            return plan.total(jnp.where(wins, positions + 1, 0)) - 1
        return plan.total(jnp.where(wins, values, 0)).astype(table.dtype)

    def portable(self, *operands: Operand, **params: Any) -> Array:
        (table, _, _, factors), mode = operands, params["mode"]
        bags = membership(*operands, **params)
        result = _reduced(_rows(table, bags, params["axis"]), bags, factors, mode)
        return result if mode == "argmax" else result.astype(table.dtype)

    def native(self, *operands: Operand, **params: Any) -> Array:
        return super().native(*operands, **_attributes(**params))


class Spread(_OnBags, Adding):
    """(zeros like the table, ids, offsets, factors, pooled rows) -> the table's gradient"""

    name = "embedding_bag_backward"

    def signature(self, table: Operand, *others: Operand, **params: Any) -> Signature:
        names, pooled = _labels(table, *others, **params)
        return Signature([*names, pooled], [Result(table.shape, table.dtype, names[0])], True)

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        (*fixed, factors, pooled), (*_, d_factors, d_pooled) = primals, tangents
        pairs = [(factors, d_pooled)] * (d_pooled is not None)
        pairs += [(d_factors, pooled)] * (d_factors is not None)
        terms = [self(*fixed, *pair, **params) for pair in pairs]
        return self(*primals, **params), sum(terms[1:], terms[0]) if terms else None

    def transpose(
        self, cotangent: Array, *operands: Operand, from_zeros: bool, **params: Any
    ) -> Any:
        _, ids, offsets, factors, pooled = operands
        if is_linear(pooled):
            return {4: pool_p(cotangent, ids, offsets, factors, **params)}
        return {3: dots_p(cotangent, ids, offsets, None, pooled, **params)}

    def portable(self, *operands: Operand, **params: Any) -> Array:
        zeros, _, _, factors, pooled = operands
        bags = membership(*operands, **params)
        rows = gradient_rows(bags, params["mode"], factors, pooled)
        return index_add_p.portable(zeros, bags.ids, rows, axis=params["axis"])

    def native(self, *operands: Operand, from_zeros: bool, **params: Any) -> Array:
        zeros, *middle, pooled = operands
        return call_handler(self.name, zeros, [pooled, *middle], **_attributes(**params))


def gradient_rows(bags: Membership, mode: str, factors: Operand, pooled: Array) -> Array:
    """For each id, what the cotangent `pooled` adds to its row."""
    rows = bags.spread(pooled.astype(widened(pooled.dtype)))
    if mode == "pick":
        return jnp.where(bags.picked(factors), rows, 0)
    scales = bags.scales(mode, factors, rows.dtype)
    return rows * (jnp.ones_like(bags.ids, rows.dtype) if scales is None else scales)[..., None]


class Dots(_OnBags):
    """(table, ids, offsets, None, pooled rows) -> the weights' gradient"""

    name = "embedding_bag_dots"

    def signature(self, table: Operand, ids: Operand, *others: Operand, **params: Any) -> Signature:
        names, pooled = _labels(table, ids, *others, **params)
        return Signature([*names, pooled], [Result(ids.shape, widened(table.dtype), names[1])])

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        (table, *fixed, pooled), (d_table, *_, d_pooled) = primals, tangents
        pairs = [(d_table, pooled)] * (d_table is not None)
        pairs += [(table, d_pooled)] * (d_pooled is not None)
        terms = [self(left, *fixed, right, **params) for left, right in pairs]
        return self(*primals, **params), sum(terms[1:], terms[0])

    def transpose(self, cotangent: Array, *operands: Operand, **params: Any) -> Any:
        table, ids, offsets, _, pooled = operands
        if is_linear(pooled):
            return {4: pool_p(table, ids, offsets, cotangent, **params)}
        zeros = zeros_like(table)
        return {0: spread_p(zeros, ids, offsets, cotangent, pooled, from_zeros=True, **params)}

    def portable(self, *operands: Operand, **params: Any) -> Array:
        bags = membership(*operands, **params)
        rows = _rows(operands[0], bags, params["axis"])
        dots = (rows * bags.spread(operands[4].astype(rows.dtype))).sum(-1)
        return jnp.where(bags.counted, dots, 0)

    def native(self, *operands: Operand, **params: Any) -> Array:
        (result,) = self.signature(*operands, **params).results
        table, ids, offsets, _, pooled = operands
        return call_handler(
            self.name, result, [table, ids, offsets, pooled], **_attributes(**params)
        )


pool_p, spread_p, dots_p = Pool(), Spread(), Dots()
