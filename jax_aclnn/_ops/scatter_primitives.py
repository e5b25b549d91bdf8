"""The primitive that writes single elements, or reduces them by anything but a sum.

Its operands are those of `scatter_add`: see `gather_primitives.py`. For "max" and "min" the ids may
also name whole rows, by having size 1 on all the axes after `axis`, where the values have the
table's sizes.
"""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.arrays import positions_along, shard_as, whole_along, zeros_like
from jax_aclnn._core.bounds import in_range, skipping
from jax_aclnn._core.dtypes import widened
from jax_aclnn._core.partition import Result, Signature
from jax_aclnn._core.primitive import Tangents
from jax_aclnn._ops import indexed, portable
from jax_aclnn._ops.embedding_primitives import RowParams, embedding_p, index_add_p
from jax_aclnn._ops.gather_primitives import (
    ElementParams,
    element_labels,
    gather_p,
    scatter_add_p,
    scatter_axes,
)
from jax_aclnn._ops.indexed import Read, Write, Writes


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScatterParams(ElementParams):
    reduce: Literal["last", "max", "min", "prod"]
    # For "max" and "min". If false, a cell that receives a value forgets its old one.
    include_self: bool = True

    def attributes(self) -> dict[str, int | str]:
        own: dict[str, int | str] = {"reduce": self.reduce, "include_self": int(self.include_self)}
        return super().attributes() | own

    def for_elements(self) -> ElementParams:
        own = ElementParams(op=self.op, backend=self.backend, raises=self.raises, axis=self.axis)
        return own.but(mapped_axes=self.mapped_axes)

    def gather(self, table: Array, ids: Array, like: Array) -> Array:
        """The table's value for each id, sharded as `like` is, so that the two can be combined."""
        if _name_rows(ids, like, self):
            return shard_as(embedding_p(Read(table, self._of_rows(ids)), self._for_rows()), like)
        return shard_as(gather_p(Read(table, ids), self.for_elements()), like)

    def add(self, table: Array, ids: Array, values: Array) -> Array:
        if _name_rows(ids, values, self):
            return index_add_p(Write(table, self._of_rows(ids), values), self._for_rows())
        return scatter_add_p(Write(table, ids, values), self.for_elements())

    def _for_rows(self) -> RowParams:
        return RowParams(op=self.op, backend=self.backend, axis=self.axis, raises=self.raises)

    def _of_rows(self, ids: Array) -> Array:
        return lax.squeeze(ids, range(self.axis + 1, ids.ndim))


def _name_rows(ids: Array, values: Array, p: ScatterParams) -> bool:
    return ids.shape[p.axis + 1 :] != values.shape[p.axis + 1 :]


class Scatter(Writes[ScatterParams]):
    """The caller widens half types for "prod", because the kernel would round at every step."""

    name = "scatter"

    def signature(self, x: Write, p: ScatterParams) -> Signature:
        names = element_labels(x, x.values.shape, p)
        # Devices can only sum their results, so each device gets all the ids along the axis.
        for name in ("ids", "values"):
            names[name] = (*names[name][: p.axis], None, *names[name][p.axis + 1 :])
        return Signature(names, [Result.replacing("table", x.table, names["table"])])

    def portable(self, x: Write, p: ScatterParams) -> Array:
        ids, table = jnp.broadcast_to(x.ids, x.values.shape), x.table
        axes = scatter_axes(x.but(ids=ids), p)
        if p.reduce == "last" or not p.include_self:
            table = portable.write_or_drop(
                table, ids, x.values, portable.is_last(ids, p.axis), axes
            )
        if p.reduce == "last":
            return table
        return portable.reduce_or_drop(p.reduce, table, ids, x.values, axes)

    def jvp(self, x: Write, dx: Tangents, p: ScatterParams) -> tuple[Array, Array]:
        moved, result = indexed.with_tangents(x, dx), self(x, p)
        if p.reduce == "last":
            return result, self(moved, p)
        if p.reduce != "prod":
            return result, _tangent_of_extreme(x, moved, result, p)
        by_table, by_values = _partials_of_product(p, x.table, x.ids, x.values)
        return result, p.add(by_table * moved.table, x.ids, by_values * moved.values)

    def transpose(self, cotangent: Array, x: Write, linear: Tangents, p: ScatterParams) -> Tangents:
        if "values" not in linear:
            return {"table": self(Write(cotangent, x.ids, zeros_like(x.values)), p)}
        # Moving these positions takes most of the time, so they get the narrowest dtype.
        count = x.values.shape[p.axis]
        dtype = "int32" if jax.export.is_symbolic_dim(count) or count > 2**15 else "int16"
        positions = positions_along(zeros_like(x.values), p.axis, dtype)
        winners = self(Write(jnp.full_like(cotangent, -1, dtype), x.ids, positions), p)
        wins = p.gather(winners, x.ids, positions) == positions
        found = {"values": portable.zero_unless(wins, p.gather(cotangent, x.ids, positions))}
        if "table" in linear:
            found["table"] = portable.zero_unless(winners < 0, cotangent)
        return found


scatter_p = Scatter()


def _tangent_of_extreme(x: Write, moved: Write, result: Array, p: ScatterParams) -> Array:
    """The mean of the tangents of whatever ties for each cell."""
    dtype, result = widened(result.dtype), lax.stop_gradient(result)
    wins = portable.ties(x.values, p.gather(result, x.ids, x.values))
    counts = p.add(jnp.zeros_like(result, dtype), x.ids, wins.astype(dtype))
    stays = portable.ties(x.table, result) if p.include_self else counts == 0
    own = portable.zero_unless(stays, moved.table.astype(dtype))
    total = p.add(own, x.ids, portable.zero_unless(wins, moved.values.astype(dtype)))
    return (total / (counts + stays.astype(dtype))).astype(result.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _partials_of_product(
    p: ScatterParams, table: Array, ids: Array, values: Array
) -> tuple[Array, Array]:
    """For each factor in the table and in the values, the product of the other factors of its cell.

    That is the cell's product divided by the factor. Zeros are counted, and not divided by.
    """
    is_zero = values == 0
    nonzero = jnp.where(is_zero, np.ones((), values.dtype), values)
    zeros = p.add(jnp.zeros_like(table, "int32"), ids, is_zero.astype("int32"))
    product = scatter_p(Write(jnp.ones_like(table), ids, nonzero), p)
    is_only_zero = p.gather(zeros, ids, values) == is_zero.astype("int32")
    others = p.gather(table * product, ids, values) / nonzero
    plain = portable.zero_unless(zeros == 0, product), portable.zero_unless(is_only_zero, others)
    # Dividing cannot undo a product that has underflowed or overflowed, or that is NaN.
    divisible = _is_normal(product) & ((table == 0) | _is_normal(table * product))

    def mended() -> tuple[Array, Array]:
        checked = p.but(raises=False)
        by_table, by_values = _partials_past_the_range(Write(table, ids, values), checked)
        kept = checked.gather(divisible, ids, values)
        return jnp.where(divisible, plain[0], by_table), jnp.where(kept, plain[1], by_values)

    return lax.cond(divisible.all(), lambda: plain, mended)


def _is_normal(x: Array) -> Array:
    return jnp.isfinite(x) & (abs(x) >= jnp.finfo(x.dtype).tiny)


def _partials_past_the_range(x: Write, p: ScatterParams) -> tuple[Array, Array]:
    """The same partials, from the product of the factors' square roots, which has twice the range.

    Each root keeps the sign of its factor. Zeros, infinities and NaNs are counted apart.
    """

    def root(factor: Array) -> Array:
        sign = jnp.where(factor == -np.inf, -1, jnp.ones_like(factor))
        size = jnp.sqrt(abs(factor)).astype(factor.dtype)
        return jnp.where(_is_normal(factor), factor / size, sign)

    roots = root(x.values)
    product = scatter_p(Write(jnp.ones_like(x.table), x.ids, roots), p)
    halves = product, p.gather(root(x.table) * product, x.ids, roots) / roots
    # The product of those other factors that are zero, infinite or NaN.
    specials = [jnp.ones_like(half) for half in halves]
    for special, test in [(0, lambda x: x == 0), (np.inf, jnp.isinf), (np.nan, jnp.isnan)]:
        in_table, in_values = (test(each).astype("int32") for each in (x.table, x.values))
        total = p.add(in_table, x.ids, in_values)
        counts = total - in_table, p.gather(total, x.ids, in_values) - in_values
        specials = [jnp.where(n > 0, s * special, s) for n, s in zip(counts, specials, strict=True)]
    by_table, by_values = (
        jnp.where(s == 1, half * abs(half).astype(half.dtype), s * jnp.sign(half))
        for s, half in zip(specials, halves, strict=True)
    )
    return by_table, by_values


@_partials_of_product.defjvp
def _second_partials(
    p: ScatterParams, primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """A count of zeros has no derivative, so higher orders differentiate a slower scan."""
    table, ids, values = primals

    def partials(table: Array, values: Array) -> tuple[Array, Array]:
        _, pull_back = jax.vjp(
            lambda x, src: _product_by_scan(Write(x, ids, src), p), table, values
        )
        return pull_back(jnp.ones_like(table))

    return jax.jvp(partials, (table, values), (tangents[0], tangents[2]))


def _product_by_scan(x: Write, p: ScatterParams) -> Array:
    def multiply(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where(a[0] == b[0], a[1] * b[1], b[1])

    ids = whole_along(jnp.broadcast_to(x.ids, x.values.shape), p.axis)
    ids = skipping(ids, ~in_range(ids, x.table.shape[p.axis]))
    ids, order = lax.sort((ids, positions_along(ids, p.axis)), p.axis)
    factors = p.gather(x.values, order, order)
    _, running = lax.associative_scan(multiply, (ids, factors), axis=p.axis)
    last = p.but(reduce="last", raises=False)
    return x.table * scatter_p(Write(jnp.ones_like(x.table), ids, running), last)
