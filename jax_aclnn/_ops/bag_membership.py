"""Which ids are in which bag, in plain JAX: for the portable lowering and for sparse gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._ops.checks import in_range, skipping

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
        self.positions = jnp.zeros_like(ids, "int32") + lax.broadcasted_iota(
            "int32", ids.shape, self._axis
        )
        if offsets is None:
            self.bag = jnp.zeros_like(self.positions)
            self.in_a_bag = jnp.ones_like(ids, bool)
        else:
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
        """From values for each id to values for each bag. An empty bag is at least as neutral."""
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

    def scales(self, mode: str, factors: Array | None, dtype: Any) -> Array | None:
        """For each id, the factor of its row in a sum or a mean, or None for 1."""
        if mode == "mean":
            return jnp.zeros_like(self.ids, dtype) + self.spread(1 / self.counts(dtype))
        return factors if mode == "sum" else None

    def picked(self, positions: Array) -> Array:
        """For each id and column, whether `positions`, which are for each bag, name it."""
        return self.spread(positions) == self.positions[..., None]


def _count_passed(ends: Array, positions: Array) -> Array:
    """For each position, how many bags end at or before it."""
    ending = jnp.zeros_like(positions).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(ending, dtype=positions.dtype)
