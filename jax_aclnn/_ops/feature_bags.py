"""A `TableSet`'s features as the bags of one call of `embedding_bag`'s primitive.

This is their portable form. The ids of all the features are joined first, and then checked, shifted
and weighed together. So the size of the program does not depend on the features' shapes.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.arrays import reshaped_from, resharded, spec_of
from jax_aclnn._core.bounds import Features, bad_offsets, checked_features
from jax_aclnn._core.dtypes import exceeds
from jax_aclnn._core.primitive import Params
from jax_aclnn._ops.bag_membership import Membership
from jax_aclnn._ops.bag_primitives import BAD_ID, BagParams, Bags, bag_p, quantized_bag_p
from jax_aclnn._ops.gather_primitives import ElementParams, gather_p
from jax_aclnn._ops.indexed import Read
from jax_aclnn._ops.portable import zero_unless
from jax_aclnn._ops.split import Pieces, SplitParams, Whole, concatenate_p, split_p

Pooling = Literal["sum", "mean", "sqrtn"]

_SKIPPED = -1
# A longer array is computed from short ones, because XLA is slow to compile large constants.
_MOST_CONSTANTS = 4096


class Slot(NamedTuple):
    """A feature, and where its table lies among the stacked arrays."""

    name: str
    array: int
    first_row: int
    rows: int
    mode: Pooling | None
    out_of_range: str
    form: Literal["dense", "ragged", "weighted"]


class Given(NamedTuple):
    """A feature's arrays. Ragged ids may have an axis of shards, and the weights are widened."""

    slot: Slot
    ids: Array
    offsets: Array | None
    weights: Array | None

    @property
    def out_of_range(self) -> str:
        """That of its slot, but no unsigned id is padding."""
        is_moot = self.slot.out_of_range == "pad" and self.ids.dtype.kind == "u"
        return "raise" if is_moot else self.slot.out_of_range

    @property
    def bag_shape(self) -> tuple[int, ...]:
        """The axes of its result, without the width."""
        if self.slot.mode is None:
            return self.ids.shape
        if self.offsets is None:
            return self.ids.shape[:1]
        return (math.prod(self.offsets.shape[:-1]) * (self.offsets.shape[-1] - 1),)


def index_dtype(bound: int) -> np.dtype:
    return np.dtype("int64" if exceeds(bound, "int32") else "int32")


def _per_item(numbers: Any, counts: Sequence[int], dtype: Any = "int32") -> Array:
    """`np.repeat`, with a leading axis that broadcasts over lists."""
    numbers, total = np.array(numbers, dtype), sum(counts)
    if total <= _MOST_CONSTANTS:
        return jnp.asarray(np.repeat(numbers, counts)[None])
    if (numbers == numbers[0]).all():
        return jnp.full((1, total), numbers[0])
    ends = np.cumsum(counts, dtype="int32")
    owners = jnp.searchsorted(ends, lax.iota("int32", total), "right", method="scan_unrolled")
    return jnp.asarray(numbers)[owners][None]


def _within(counts: Sequence[int]) -> Array:
    """For each item, its position among those of its feature."""
    return lax.iota("int32", sum(counts))[None] - _per_item(np.cumsum(counts) - counts, counts)


class FeatureBags:
    """The features of one array, as [lists, ids].

    If all are dense, each example is a list, which keeps a sharded batch sharded. Otherwise each
    shard of the ragged ones is a list.
    """

    def __init__(self, given: Sequence[Given], bound: int, real: np.dtype, p: Params):
        self._given, self._real = given, real
        self._p = BagParams(
            op=p.op, backend=p.backend, axis=0, raises=False, mode="sum", padding=None
        )
        ragged = [x.ids for x in given if x.offsets is not None]
        self._lists = math.prod(ragged[0].shape[:-1]) if ragged else given[0].ids.shape[0]
        self._lists = 1 if self._lists == 0 else self._lists
        candidates = [ids for ids in ragged if ids.ndim > 1] if ragged else [x.ids for x in given]
        self._sharded = next((x for x in candidates if spec_of(x)[0]), None)
        self._sizes = [x.ids.size // self._lists for x in given]
        self.bags = [math.prod(x.bag_shape) // self._lists for x in given]
        self._cuts = [x.offsets.size // self._lists if x.offsets is not None else 0 for x in given]

        offsets, are_bad = self._checked_offsets() if ragged else (None, None)
        self.ids = self._shifted_ids(offsets, index_dtype(bound))
        self.offsets = self._bag_offsets(offsets, are_bad)
        self.members = Membership(self.ids, self.offsets, bound, None, self._p.runs)
        self.weights, self.divisors = self._weights()

    def _each(self, field: str, counts: Sequence[int], dtype: Any) -> Array:
        return _per_item([getattr(x.slot, field) for x in self._given], counts, dtype)

    def _joined(self, arrays: Sequence[Array]) -> Array:
        """[lists, all their values]."""

        def as_lists(x: Array) -> Array:
            axis = None if self._sharded is None else spec_of(self._sharded)[0]
            x = resharded(x, (axis, *[None] * (x.ndim - 1)), self._sharded)
            return reshaped_from(x, 0, (self._lists, x.size // self._lists))

        pieces = tuple(map(as_lists, arrays))
        sizes = tuple(x.shape[1] for x in pieces)
        p = SplitParams(op=self._p.op, backend=self._p.backend, axis=1, sizes=sizes)
        # Without the barrier, XLA would compile the join into each of its readers.
        return lax.optimization_barrier(concatenate_p(Pieces(pieces), p))

    def _take(self, lists: Array, columns: Array) -> Array:
        """Those columns of each list, and zeros for a column that is out of range."""
        p = ElementParams(
            op=self._p.op, backend=self._p.backend, axis=1, raises=False, mapped_axes=1
        )
        return gather_p(Read(lists, columns), p)

    def _checked_offsets(self) -> tuple[Array, Array]:
        """The offsets of the ragged features, and whether any of a list's is bad."""
        own = [(x, x.offsets) for x in self._given if x.offsets is not None]
        dtype = index_dtype(2 ** (8 * max(offsets.dtype.itemsize for _, offsets in own) - 2))
        offsets = self._joined([offsets.astype(dtype) for _, offsets in own])
        lengths = tuple(x.ids.shape[-1] for x, _ in own)
        stacked = offsets.reshape(self._lists, len(own), -1)
        bad = bad_offsets(stacked, jnp.array(lengths, dtype)[None, :, None]).reshape(offsets.shape)
        features = Features(
            tuple(x.slot.name for x, _ in own), lengths, tuple(o.shape for _, o in own)
        )
        raises = any(x.slot.out_of_range in ("raise", "pad") for x, _ in own)
        offsets = checked_features("offsets", offsets, bad, features, self._p, raises=raises)
        return offsets.astype("int32"), bad.any(1, keepdims=True)

    def _shifted_ids(self, offsets: Array | None, index: np.dtype) -> Array:
        """Ids into the stacked array. Each is checked against its own table first."""
        dtype = np.dtype(
            f"int{8 * max(index.itemsize, *(x.ids.dtype.itemsize for x in self._given))}"
        )

        def signed(x: Given) -> Array:
            wraps = x.ids.dtype.kind == "u" and x.slot.out_of_range == "wrap"
            return (x.ids % x.slot.rows if wraps else x.ids).astype(dtype)

        ids, rows = (
            self._joined(list(map(signed, self._given))),
            self._each("rows", self._sizes, dtype),
        )
        in_a_bag = jnp.ones((1, 1), bool)
        if offsets is not None:
            last = np.where(self._cuts, np.cumsum(self._cuts) - 1, -1)
            dense = _per_item(np.where(self._cuts, 0, self._sizes), self._sizes)
            in_a_bag = (
                _within(self._sizes) < self._take(offsets, _per_item(last, self._sizes)) + dense
            )
        modes = [x.out_of_range for x in self._given]
        wraps, raises, pads = (
            _per_item(np.equal(modes, m), self._sizes, bool) for m in ("wrap", "raise", "pad")
        )
        if "wrap" in modes:
            ids = jnp.where(wraps, ids % rows, ids)
        valid = (ids >= 0) & (ids < rows)
        bad = ~valid & in_a_bag & (raises | (pads & (ids != -1)))
        if "raise" in modes or "pad" in modes:
            names, bounds = zip(*((x.slot.name, x.slot.rows) for x in self._given), strict=True)
            features = Features(names, bounds, tuple(x.ids.shape for x in self._given))
            ids = checked_features("index", ids, bad, features, self._p)
            self._p = self._p.but(marks_bad_id=True)
        ids = ids.astype(index) + self._each("first_row", self._sizes, index)
        return jnp.where(valid & in_a_bag, ids, jnp.where(bad, BAD_ID, _SKIPPED).astype(index))

    def _bag_offsets(self, offsets: Array | None, are_bad: Array | None) -> Array:
        """A ragged feature's padding is skipped as part of its last bag."""
        is_cut = [x.offsets is not None and x.slot.mode is not None for x in self._given]
        steps = [
            0 if cut else n // max(bags, 1)
            for cut, n, bags in zip(is_cut, self._sizes, self.bags, strict=True)
        ]
        within, end = _within(self.bags), sum(self._sizes) if sum(self.bags) else 0
        starts = _per_item(np.cumsum(self._sizes) - self._sizes, self.bags) + within * _per_item(
            steps, self.bags
        )
        starts += jnp.zeros_like(self.ids, "int32", shape=(self._lists, 1))
        if offsets is None or are_bad is None:
            if sum(self._sizes) <= _MOST_CONSTANTS:
                self._p = self._p.but(runs=tuple(zip(self.bags, steps, strict=True)))
            return jnp.pad(starts, ((0, 0), (0, 1)), constant_values=end)
        first_cuts = np.where(is_cut, np.cumsum(self._cuts) - self._cuts, offsets.shape[1])
        starts += self._take(offsets, _per_item(first_cuts, self.bags) + within)
        # Where nothing can raise, bad offsets must stay bad, so that the bag marks its result.
        return jnp.where(are_bad, -1, jnp.pad(starts, ((0, 0), (0, 1)), constant_values=end))

    def _weights(self) -> tuple[Array | None, Array | None]:
        """A weight for each id and a divisor for each bag. None stands for ones."""
        weights, bags, modes = None, self.members, [x.slot.mode for x in self._given]
        counts = [
            0 if x.weights is None else n for x, n in zip(self._given, self._sizes, strict=True)
        ]
        if given := [x.weights for x in self._given if x.weights is not None]:
            weights = self._joined(given)
            if counts != self._sizes:
                firsts = _per_item(np.cumsum(counts) - counts, self._sizes)
                taken = self._take(weights, firsts + _within(self._sizes))
                weights = jnp.where(_per_item(counts, self._sizes, bool), taken, 1)
            weights = zero_unless(bags.counted, weights)
        if not {"mean", "sqrtn"} & set(modes):
            return weights, None
        if sum(self.bags) == 0:
            return weights, jnp.ones((self._lists, 0), self._real)
        is_mean, is_root = (np.array([own == mode for own in modes]) for mode in ("mean", "sqrtn"))
        divides = _per_item(is_mean | is_root, self.bags, bool)
        if weights is None:
            totals = bags.reduce("sum", bags.counted.astype("int32"), 0).astype(self._real)
        else:
            weights *= bags.spread(
                jnp.where(divides, _unit(bags.reduce("max", abs(lax.stop_gradient(weights)), 0)), 1)
            )
            squared = weights * jnp.where(_per_item(is_root, self._sizes, bool), weights, 1)
            totals = bags.reduce("sum", squared, 0)
            weights = zero_unless(bags.spread(~divides | (totals != 0)), weights)
        totals = jnp.where(divides & (totals != 0), totals, 1)
        is_root_bag = _per_item(is_root, self.bags, bool)
        return weights, jnp.where(is_root_bag, jnp.sqrt(jnp.where(is_root_bag, totals, 1)), totals)

    def pooled(self, table: Array, bits: int, dtype: np.dtype) -> list[Array]:
        """The result of each feature."""
        p = self._p.but(bits=bits, widens=self.divisors is not None)
        x = Bags(table, self.ids, self.offsets, self.weights)
        if len(sizes := {size for _, size in p.runs}) == 1:  # Bags of one size need no offsets.
            shape = self._lists, sum(self.bags), sizes.pop()
            ids, weights = jax.tree.map(lambda each: each.reshape(shape), (x.ids, x.weights))
            x, p = Bags(table, ids, None, weights), p.but(runs=())
        rows = (quantized_bag_p if bits else bag_p)(x, p)
        rows = rows if self.divisors is None else (rows / self.divisors[..., None]).astype(dtype)
        # Our own split, because XLA would compile the slice of each feature into its own kernel.
        cuts = SplitParams(op=p.op, backend=p.backend, axis=1, sizes=tuple(self.bags))
        pieces = zip(self._given, split_p(Whole(rows), cuts), strict=True)
        return [
            _sharded_like(x, piece.reshape(*x.bag_shape, rows.shape[-1])) for x, piece in pieces
        ]

    def terms(self, sources: Sequence[tuple[int, int]]) -> tuple[Array, Array, Array | None]:
        """For each id of every feature in turn: its row, the source of its bag, and its scale.

        `sources` has, for each feature, the source of its first bag and the step to the next.
        """
        index, bags, scales = self.ids.dtype, self.members, self.weights
        firsts, steps = (_per_item(own, self.bags, index) for own in zip(*sources, strict=True))
        lists = lax.broadcasted_iota("int32", (self._lists, 1), 0)
        of_bags = firsts + steps * (
            lists * _per_item(self.bags, self.bags) + _within(self.bags)
        ).astype(index)
        if self.divisors is not None:
            scales = bags.spread(1 / self.divisors) * (1 if scales is None else scales)
        # The position that each id has in [lists, ids], in the order of the features.
        totals = [size * self._lists for size in self._sizes]
        own_list, column = jnp.divmod(_within(totals), _per_item(self._sizes, totals))
        places = (
            own_list * sum(self._sizes)
            + _per_item(np.cumsum(self._sizes) - self._sizes, totals)
            + column
        )

        def in_turn(x: Array) -> Array:
            flat = jnp.broadcast_to(x, self.ids.shape).reshape(1, -1)
            return (flat if self._lists == 1 else self._take(flat, places))[0]

        return jax.tree.map(in_turn, (self.ids, bags.spread(of_bags), scales))


def _unit(largest: Array) -> Array:
    """The power of two that brings `largest` near 1, where squares neither overflow nor vanish."""
    # This works on the bits, because jnp.ldexp would gather a sharded batch.
    kind = jnp.finfo(largest.dtype)
    twice_the_bias = 2 * (kind.maxexp - 1)
    exponent = lax.bitcast_convert_type(abs(largest), f"int{kind.bits}") >> kind.nmant
    inverse = twice_the_bias - jnp.clip(exponent, 1, twice_the_bias - 1)
    return lax.bitcast_convert_type(inverse << kind.nmant, largest.dtype)


def _sharded_like(x: Given, rows: Array) -> Array:
    """A result is sharded along the batch as its ids are."""
    axis = spec_of(x.ids)[0]
    if not axis or (x.offsets is not None and x.ids.ndim == 1):
        return rows
    return resharded(rows, (axis, *[None] * (rows.ndim - 1)), x.ids)
