"""A `TableSet`'s features as ordinary bags, for where their kernel cannot run.

XLA would compile a kernel for each feature. So their ids are joined first, as [lists, ids], and
then checked and shifted together. If all are dense, each example is a list, which keeps a sharded
batch sharded. Otherwise each shard of the ragged ones is a list.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import bounds
from jax_aclnn._core.arrays import mesh_of, reshaped_from, resharded, spec_of
from jax_aclnn._core.dtypes import index_dtype
from jax_aclnn._core.partition import Result, Signature
from jax_aclnn._core.primitive import Batch, Operands, Params, Primitive
from jax_aclnn._core.site import Site
from jax_aclnn._ops.bag_membership import Membership
from jax_aclnn._ops.bag_primitives import BagParams, Bags, bag_p, quantized_bag_p
from jax_aclnn._ops.feature_inputs import Given, batch_axes
from jax_aclnn._ops.gather_primitives import ElementParams, gather_p
from jax_aclnn._ops.indexed import Read
from jax_aclnn._ops.portable import zero_unless
from jax_aclnn._ops.split import concatenated, pieces_of

_SKIPPED, _BAD = -1, -2  # These stand in for ids, and `out_of_range="pad"` tells them apart.
_RAGGED = -1  # This stands in for the size of a feature's bags.
# A longer array is computed from short ones, because XLA is slow to compile large constants.
_MOST_CONSTANTS = 4096


def _repeat(numbers: Any, counts: Sequence[int], dtype: Any = "int32") -> Array:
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
    return lax.iota("int32", sum(counts))[None] - _repeat(np.cumsum(counts) - counts, counts)


@dataclasses.dataclass(frozen=True)
class _Faults(Operands):
    values: Array  # Joined ids or offsets.
    bad: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FaultParams(bounds.CheckParams):
    features: tuple[tuple[str, int, tuple[int, ...]], ...]  # The name, bound and shape of each.

    def describe(self, shape: tuple[int, ...], at: dict[int, Array]) -> tuple[list[Array], Any]:
        names, limits, shapes = zip(*self.features, strict=True)
        own_list, column = at.pop(len(shape) - 2), at.pop(len(shape) - 1)
        sizes = np.array([math.prod(own) // shape[-2] for own in shapes])
        feature = jnp.sum(column >= np.cumsum(sizes[:-1]).astype(column.dtype), dtype=column.dtype)

        def its(numbers: Any) -> Array:
            return jnp.array(numbers, column.dtype)[feature]

        flat = own_list * its(sizes) + column - its(np.cumsum(sizes) - sizes)
        found = [feature, its(limits), *at.values()]
        for axis in range(max(map(len, shapes))):
            size = its([(*own[axis:], 0)[0] for own in shapes])
            stride = its([math.prod(own[axis + 1 :]) for own in shapes])
            found.append(jnp.where(size > 0, flat // stride % size, -1))
        return found, {"subject": f"feature {self.subject}", "features": lines_of(names)}


def lines_of(names: Sequence[str]) -> str:
    """The attribute "features" of a handler."""
    return "\n".join(map(repr, names))


class _Report(Primitive[_Faults, _FaultParams]):
    """Gives zero. If the back end can raise, a bad value is an error that names its feature."""

    name = "report_features"
    operands = _Faults

    def signature(self, x: _Faults, p: _FaultParams) -> Signature:
        return Signature({"values": ()}, [Result("zero", (), x.values.dtype, ())])

    def batch(self, batch: Batch[_Faults], x: _Faults, p: _FaultParams) -> tuple[Array, None]:
        return self(batch.all_stacked(), p.under_vmap()), None

    def lower(self, site: Site, x: _Faults, p: _FaultParams) -> Array:
        if not bounds.is_checked(site, x.values, p):
            return jnp.zeros((), x.values.dtype)
        return bounds.report_first(site, x.bad, x.values, p)

    def checks(self, x: _Faults, p: _FaultParams) -> list[Array]:
        return [self(x, p)]


_report_p = _Report()


class Group(NamedTuple):
    """Features that are pooled alike. The rows of `bags` are [lists, sum of counts, width]."""

    members: Sequence[int]
    counts: Sequence[int]  # The bags that each has in a list.
    bags: Bags  # Its table is None.
    membership: Membership
    divisors: Array | None


def _kind(x: Given) -> tuple[int, str, bool]:
    size = math.prod(x.ids.shape[1:]) if x.offsets is None else _RAGGED
    return size if x.slot.mode else 1, x.slot.mode or "sum", x.weights is not None


class Joined:
    """The features of one array of `bound` rows. `zero` cannot be had without their checks."""

    def __init__(self, given: Sequence[Given], bound: int, p: Params, *, gathers: bool = False):
        self._order = sorted(range(len(given)), key=lambda i: _kind(given[i]))
        self._given = given = [given[i] for i in self._order]
        self._p, self._bound, self._gathers, self._axes = p, bound, gathers, batch_axes(given)
        ragged = [x for x in given if x.offsets is not None]
        self.lists = (math.prod(ragged[0].ids.shape[:-1]) if ragged else given[0].ids.shape[0]) or 1
        self._sizes = [x.ids.size // self.lists for x in given]
        self.zero, self._offsets = jnp.zeros((), "int32"), jnp.zeros((), "int32")
        self._ids = self._shifted_ids(self._check_offsets(ragged) if ragged else True)

    def _join(self, arrays: Sequence[Array]) -> Array:
        def as_lists(x: Array) -> Array:
            like = next((own.ids for own in self._given if own.batch_axes), x)
            x = resharded(
                x, (spec_of(like)[0] if self._axes else None, *[None] * (x.ndim - 1)), like
            )
            return reshaped_from(x, 0, (self.lists, x.size // self.lists))

        # Without the barrier, XLA would compile the join into each of its readers.
        whole = lax.optimization_barrier(concatenated(list(map(as_lists, arrays)), 1, self._p))
        return resharded(whole, (None, None)) if self._gathers else whole

    def _report(
        self, subject: Any, values: Array, bad: Array, features: Any, raises: bool
    ) -> Array:
        op, backend = self._p.op, self._p.backend
        p = _FaultParams(op=op, backend=backend, subject=subject, bound=0, features=tuple(features))
        zero = _report_p(_Faults(values, bad), p.but(raises=raises))
        self.zero += zero.astype("int32")
        return values + zero

    def _check_offsets(self, ragged: Sequence[Any]) -> Array:
        """Keeps the offsets, as [lists, ragged features, bags + 1]. Says which ids are in use."""
        dtype = index_dtype(2 ** (8 * max(x.offsets.dtype.itemsize for x in ragged) - 2))
        flat = self._join([x.offsets.astype(dtype) for x in ragged])
        shape, lengths = (self.lists, len(ragged), -1), [x.ids.shape[-1] for x in ragged]
        bad = bounds.bad_offsets(flat.reshape(shape), jnp.array(lengths, dtype)[None, :, None])
        features = ((x.slot.name, x.ids.shape[-1], x.offsets.shape) for x in ragged)
        raises = any(x.slot.raises for x in ragged)
        flat = self._report("offsets", flat, bad.reshape(flat.shape), features, raises)
        offsets = flat.astype("int32").reshape(shape)
        # Where nothing can raise, bad offsets must stay bad, so that the bag marks its result.
        self._offsets = jnp.where(bad.any((1, 2), keepdims=True), -1, offsets)
        is_ragged = np.array([x.offsets is not None for x in self._given])
        numbers = _repeat(np.where(is_ragged, np.cumsum(is_ragged) - 1, -1), self._sizes)
        p = ElementParams(op=self._p.op, backend=self._p.backend, axis=1, mapped_axes=1)
        return (numbers < 0) | (_within(self._sizes) < gather_p(Read(offsets[..., -1], numbers), p))

    def _shifted_ids(self, in_use: Array | bool) -> Array:
        """Ids into the stacked array. Each is checked against its own table first."""
        given, index = self._given, index_dtype(self._bound)
        dtype = np.dtype(f"int{8 * max(index.itemsize, *(x.ids.dtype.itemsize for x in given))}")

        def signed(x: Given) -> Array:
            wraps = x.ids.dtype.kind == "u" and x.slot.out_of_range == "wrap"
            return (x.ids % x.slot.rows if wraps else x.ids).astype(dtype)

        def each(values: Any, dtype: Any = bool) -> Array:
            return _repeat(list(values), self._sizes, dtype)

        ids, rows = self._join(list(map(signed, given))), each((x.slot.rows for x in given), dtype)
        if any(wraps := [x.slot.out_of_range == "wrap" for x in given]):
            ids = jnp.where(each(wraps), ids % rows, ids)
        valid, instead = (ids >= 0) & (ids < rows), jnp.array(_SKIPPED, index)
        if any(raises := [x.slot.raises for x in given]):
            pads = each(x.slot.out_of_range == "pad" and x.ids.dtype.kind == "i" for x in given)
            bad = ~valid & in_use & each(raises) & ~(pads & (ids == -1))
            features = ((x.slot.name, x.slot.rows, x.ids.shape) for x in given)
            ids = self._report("index", ids, bad, features, raises=True)
            instead = jnp.where(bad, _BAD, instead)
        ids = ids.astype(index) + each((x.slot.first_row for x in given), index)
        return jnp.where(valid & in_use, ids, instead)

    def groups(self, real: np.dtype) -> list[Group]:
        groups, first, start = [], 0, 0
        for (size, mode, is_weighted), alike in itertools.groupby(self._given, _kind):
            own: list[Any] = list(alike)
            members = slice(first, first + len(own))
            counts = [math.prod(x.bag_shape) // self.lists for x in own]
            ends = np.cumsum([0, *self._sizes[members]], dtype="int32")
            ids, offsets = self._ids[:, start : start + ends[-1]], None
            weights = self._join([x.weights for x in own]) if is_weighted else None
            if size == _RAGGED:  # The padding of each feature is skipped as part of its last bag.
                cuts = self._offsets[:, members, :-1]
                starts = jnp.where(cuts < 0, -1, cuts + ends[None, :-1, None])
                starts = reshaped_from(starts, 1, [sum(counts)])
                offsets = jnp.pad(starts, ((0, 0), (0, 1)), constant_values=ends[-1] * any(counts))
            else:
                shape = sum(counts), size
                ids, weights = jax.tree.map(
                    lambda x, s=shape: reshaped_from(x, 1, s), (ids, weights)
                )
            bags = Membership(ids, offsets, self._bound, None)
            weights, divisors = _weighed(bags, mode if any(counts) else "sum", weights, real)
            x = Bags(None, ids, offsets, weights)  # type: ignore[arg-type]
            groups.append(Group(self._order[members], counts, x, bags, divisors))
            first, start = members.stop, start + ends[-1]
        return groups


def _weighed(
    bags: Membership, mode: str, weights: Array | None, real: np.dtype
) -> tuple[Array | None, Array | None]:
    """A weight for each id and a divisor for each bag. None stands for ones."""
    weights = None if weights is None else zero_unless(bags.counted, weights)
    if mode == "sum":
        return weights, None
    if weights is None:
        totals = bags.counts(real)
    else:
        weights *= bags.spread(_unit(bags.reduce("max", abs(lax.stop_gradient(weights)), 0)))
        totals = bags.reduce("sum", weights if mode == "mean" else weights * weights, 0)
        weights = zero_unless(bags.spread(totals != 0), weights)
        totals = jnp.where(totals != 0, totals, 1)
    return weights, totals if mode == "mean" else jnp.sqrt(totals)


def _unit(largest: Array) -> Array:
    """The power of two that brings `largest` near 1, where squares neither overflow nor vanish."""
    # This works on the bits, because jnp.ldexp would gather a sharded batch.
    kind = jnp.finfo(largest.dtype)
    twice_the_bias = 2 * (kind.maxexp - 1)
    exponent = lax.bitcast_convert_type(abs(largest), f"int{kind.bits}") >> kind.nmant
    inverse = twice_the_bias - jnp.clip(exponent, 1, twice_the_bias - 1)
    return lax.bitcast_convert_type(inverse << kind.nmant, largest.dtype)


def results_of(
    group: Group, given: Sequence[Given], table: Array, bits: int, dtype: np.dtype, p: Params
) -> dict[int, Array]:
    """The result of each member."""
    op, x = quantized_bag_p if bits else bag_p, group.bags.but(table=table)
    own = BagParams(op=p.op, backend=p.backend, axis=0, mode="sum", padding=None)
    rows = op(x, own.but(bits=bits, widens=group.divisors is not None))
    if p.backend.marks and any(given[i].slot.raises for i in group.members):
        rows = op.marked(rows, x, own.but(raises="pad"))
    rows = rows if group.divisors is None else (rows / group.divisors[..., None]).astype(dtype)
    (batch, _, columns), mesh = spec_of(rows), mesh_of([rows])

    def shaped(piece: Array, shape: tuple[int, ...]) -> Array:
        spec = jax.P(batch, *[None] * (len(shape) - 1), columns)
        sharding = jax.NamedSharding(mesh, spec) if mesh.explicit_axes else None
        return lax.reshape(piece, (*shape, rows.shape[-1]), out_sharding=sharding)

    pieces = zip(group.members, pieces_of(rows, 1, group.counts, p), strict=True)
    return {i: shaped(piece, given[i].bag_shape) for i, piece in pieces}


def terms_of(group: Group, sources: Sequence[tuple[int, int]]) -> tuple[Array, Array, Array]:
    """For each id: its row, the source of its bag, and its scale.

    `sources` has, for each feature, the source of its first bag and the step to the next.
    """
    x, bags, counts = group.bags, group.membership, group.counts
    owners = _repeat(group.members, counts)
    firsts, steps = (jnp.array(own, x.ids.dtype)[owners] for own in zip(*sources, strict=True))
    lists = lax.broadcasted_iota("int32", (x.ids.shape[0], 1), 0)
    numbers = (lists * _repeat(counts, counts) + _within(counts)).astype(x.ids.dtype)
    scales = 1.0 if x.weights is None else x.weights
    if group.divisors is not None:
        scales = bags.spread(1 / group.divisors) * scales
    each = x.ids, bags.spread(firsts + steps * numbers), scales
    return jax.tree.map(lambda own: jnp.broadcast_to(own, x.ids.shape).ravel(), each)
