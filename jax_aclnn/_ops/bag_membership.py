"""Which ids are in which bag, in plain JAX: for the portable lowering and for sparse gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.arrays import positions_along, resharded, spec_of
from jax_aclnn._core.bounds import in_range, skipping
from jax_aclnn._core.dtypes import widened

NO_POSITION = np.iinfo("int32").max

_SEGMENT_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": jax.ops.segment_sum,
    "max": jax.ops.segment_max,
    "min": jax.ops.segment_min,
}


class Membership:
    """For ids [*lists, length], cut at offsets [*lists, bags + 1], or with one bag to a list.

    Arrays "for each id" are [*lists, length, ...]. Those "for each bag" are [*lists, bags, ...],
    or without offsets [*lists, ...].
    """

    def __init__(self, ids: Array, offsets: Array | None, bound: int, padding: int | None):
        self._axis = ids.ndim - 1
        self._bags = None if offsets is None else offsets.shape[-1] - 1
        self.positions = positions_along(ids, self._axis)
        if offsets is None:
            self.bag = jnp.zeros_like(self.positions)
            self.in_a_bag = jnp.ones_like(ids, bool)
        else:
            offsets = resharded(offsets, spec_of(ids), ids)
            self.bag = self._for_each_list(_count_passed)(offsets[..., 1:], self.positions)
            self.in_a_bag = self.bag < offsets.shape[-1] - 1
        self.bad = self.in_a_bag & ~in_range(ids, bound)
        self.counted = self.in_a_bag & ~self.bad
        if padding is not None:
            self.counted &= ids != padding
        self.ids = skipping(ids, ~self.counted)

    def _for_each_list(self, function: Callable[..., Array]) -> Callable[..., Array]:
        for _ in range(self._axis):
            function = jax.vmap(function)
        return function

    def reduce(self, kind: str, values: Array, neutral: Any) -> Array:
        """Reduces values for each id to each bag. An empty bag gives `neutral`, or an infinity."""
        if self._bags is None:
            return getattr(values, kind)(self._axis, initial=neutral)
        segments = _SEGMENT_REDUCTIONS[kind]
        return self._for_each_list(lambda x, bag: segments(x, bag, self._bags))(values, self.bag)

    def spread(self, values: Array) -> Array:
        """From values for each bag to values for each id, which may need broadcasting."""
        if self._bags is None:
            return jnp.expand_dims(values, self._axis)
        if self._bags == 0:
            return jnp.zeros_like(values.sum(self._axis, keepdims=True), values.dtype)
        return self._for_each_list(lambda x, bag: jnp.take(x, bag, 0, mode="clip"))(
            values, self.bag
        )

    def counts(self, dtype: Any) -> Array:
        """For each bag, the divisor of its mean."""
        return jnp.maximum(self.reduce("sum", self.counted.astype("int32"), 0), 1).astype(dtype)

    def scales(self, mode: str, weights: Array | None, dtype: Any) -> Array | None:
        """For each id, the factor of its row in a sum or a mean, or None for 1."""
        if mode == "mean":
            return jnp.zeros_like(self.ids, dtype) + self.spread(1 / self.counts(dtype))
        return weights

    def picked(self, positions: Array) -> Array:
        """For each id and column, whether `positions`, which are for each bag, name it."""
        return self.spread(positions) == self.positions[..., None]

    def argmax(self, rows: Array) -> Array:
        """For each bag and column, the position of its first NaN or first maximum, or -1."""
        counted, is_nan = self.counted[..., None], jnp.isnan(rows)
        best = self.reduce("max", jnp.where(counted & ~is_nan, rows, -np.inf), -np.inf)
        any_nan = self.reduce("sum", is_nan.astype("int32"), 0) > 0
        wins = counted & jnp.where(self.spread(any_nan), is_nan, rows == self.spread(best))
        candidates = jnp.where(wins, self.positions[..., None], NO_POSITION)
        first = self.reduce("min", candidates, NO_POSITION)
        return jnp.where(first == NO_POSITION, -1, first)

    def sum(self, rows: Array, weights: Array | None, positions: Array | None) -> Array:
        """From a row for each id to one for each bag, with weights or at positions."""
        if positions is not None:
            rows = jnp.where(self.picked(positions), rows, 0)
        elif weights is not None:
            rows = jnp.where(self.counted[..., None], rows * weights[..., None], 0)
        return self.reduce("sum", rows, 0)

    def gradient_rows(
        self, mode: str, pooled: Array, weights: Array | None, positions: Array | None
    ) -> Array:
        """For each id, what the cotangent `pooled` adds to its row."""
        rows = self.spread(pooled.astype(widened(pooled.dtype)))
        if positions is not None:
            return jnp.where(self.picked(positions), rows, 0)
        scales = self.scales(mode, weights, rows.dtype)
        return rows * (jnp.ones_like(self.ids, rows.dtype) if scales is None else scales)[..., None]


def _count_passed(ends: Array, positions: Array) -> Array:
    """For each position, how many bags end at or before it."""
    ending = jnp.zeros_like(positions).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(ending, dtype=positions.dtype)
