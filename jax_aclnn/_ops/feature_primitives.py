"""The primitives of a `TableSet`, whose kernels read each feature from the user's own arrays."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import lowering
from jax_aclnn._core.arrays import (
    mesh_in_context,
    mesh_of,
    resharded,
    spec_of,
    whole_along,
    zeros_like,
)
from jax_aclnn._core.backend import Call, Work
from jax_aclnn._core.dtypes import HALVES, index_dtype, widened
from jax_aclnn._core.partition import INDEXED, Labels, Plan, Result, Signature
from jax_aclnn._core.primitive import Batch, Dispatch, Params, Primitive, Tangents
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import accumulate, shard_like
from jax_aclnn._ops import feature_portable as portable
from jax_aclnn._ops.embedding_primitives import for_rows, index_add_p
from jax_aclnn._ops.feature_inputs import FeatureArrays, Slot, batch_axes
from jax_aclnn._ops.indexed import Write
from jax_aclnn._ops.quantized_table import width_of
from jax_aclnn._ops.split import concatenated, pieces_of
from jax_aclnn._ops.terms import OnTable, TermParams, Terms, as_rows, sparse_add_p


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureParams(Params):
    slots: tuple[Slot, ...]

    def attributes(self) -> dict[str, Any]:
        return {
            "slots": tuple(number for slot in self.slots for number in slot.numbers()),
            "features": portable.lines_of([slot.name for slot in self.slots]),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolParams(FeatureParams):
    bits: tuple[int, ...]  # Each quantized table has codes of this many bits. Others have 0.
    joined: np.dtype | None = None  # If given, the features are the columns of one such result.
    stacked: bool = False  # That result is [batch, features, width], so columns can be sharded.
    from_zeros: bool = False  # Only a gradient uses it. `IndexParams` explains it.

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"bits": self.bits, "joined": int(self.joined is not None)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TermsParams(FeatureParams):
    bound: int
    real: np.dtype
    sources: tuple[tuple[int, int], ...]  # As `portable.terms_of` takes them.

    def attributes(self) -> dict[str, Any]:
        sources = tuple(itertools.chain(*self.sources))
        return super().attributes() | {"bound": self.bound, "sources": sources}


def values_of(table: Array, bits: int) -> tuple[int, np.dtype]:
    """The width and the dtype of the rows that it gives."""
    if bits:
        return width_of(table.shape[1], bits), np.dtype("float32")
    return table.shape[1], table.dtype


def _led_by(label: str | None, rank: int) -> Labels:
    return (label, *[None] * rank)[:rank]


def _labels(x: FeatureArrays, batch: str | None = None) -> dict[str, Any]:
    """For all but the tables. Without a label for the batch, each device gets all of it."""
    lists = {name: getattr(x, name) for name in ("ids", "offsets", "weights", "windows")}
    named = {name: [_led_by(batch, each.ndim) for each in own] for name, own in lists.items()}
    return {**named, "checked": ()}


def _has_kernel(site: Site, call: Call) -> bool:
    return (site.on_shard() if site.explicit_axes else site).supports(call)


class OnFeatures(Primitive[FeatureArrays, Any]):
    operands = FeatureArrays
    multiple_results = True

    def can_raise(self, x: FeatureArrays, p: Any) -> bool:
        return True

    def batch(
        self, batch: Batch[FeatureArrays], x: FeatureArrays, p: Any
    ) -> tuple[list[Array], int]:
        dims = {name: batch.dims.get(name) for name in x.by_name()}
        mapped = jax.vmap(lambda named: self.portable(x.from_names(named), p), (dims,))
        return mapped(x.by_name()), 0

    def checks(self, x: FeatureArrays, p: Any) -> list[Array]:
        own = FeatureParams(op=p.op, backend=p.backend, slots=p.slots)
        return check_features_p(FeatureArrays((), x.ids, x.offsets, x.weights), own)

    def has_kernel(self, site: Site, x: FeatureArrays, p: Any) -> bool:
        return _has_kernel(site, self.call(x, p))

    def lower(self, site: Site, x: FeatureArrays, p: Any) -> list[Array]:
        if not self.has_kernel(site, x, p):
            return self.portable(x, p.but(backend=site.backend))
        if not site.one_device:  # No device may raise alone.
            x = x.but(checked=self.checks(x, p)[0])
            slots = (s._replace(out_of_range="ignore") if s.raises else s for s in p.slots)
            p = p.but(slots=tuple(slots))
        return lowering.shard(self, site, x, p)


class PoolFeatures(OnFeatures):
    """Several tables must be sharded alike. If they are joined, so must their dtypes be."""

    name = "pool_features"

    def signature(self, x: FeatureArrays, p: PoolParams) -> Signature:
        given = x.given(p.slots)
        batch = "batch" if batch_axes(given) else None
        column = None if any(p.bits) or not (p.joined is None or p.stacked) else "column"
        kinds = [
            (own.bag_shape, *values_of(x.tables[own.slot.array], p.bits[own.slot.array]))
            for own in given
        ]
        if p.stacked:
            kinds = [((*kinds[0][0], len(kinds)), *kinds[0][1:])]
        elif p.joined is not None:
            kinds = [(kinds[0][0], sum(width for _, width, _ in kinds), p.joined)]
        results = [
            Result(
                "pooled",
                (*shape, width),
                dtype if x.shard is None else widened(dtype),
                (*_led_by(batch, len(shape)), column),
            )
            for shape, width, dtype in kinds
        ]
        return Signature({"tables": (INDEXED, column), **_labels(x, batch)}, results)

    def on_shard(self, plan: Plan, run: Dispatch, x: FeatureArrays, p: PoolParams) -> list[Array]:
        results, axes = self.signature(x, p).results, plan.axes_of(INDEXED)
        x = x.but(shard=lax.axis_index(axes) if lax.axis_size(axes) > 1 else None)
        pairs = zip(run(self, x, p.but(stacked=False)), results, strict=True)
        return [plan.total(sums.reshape(own.shape)).astype(own.dtype) for sums, own in pairs]

    def portable(self, x: FeatureArrays, p: PoolParams) -> list[Array]:
        given, pooled = x.given(p.slots), dict[int, Array]()
        with mesh_in_context(mesh_of(x.flatten()[1])):
            for array, (table, bits) in enumerate(zip(x.tables, p.bits, strict=True)):
                numbers = [i for i, slot in enumerate(p.slots) if slot.array == array]
                own, (_, dtype) = [given[i] for i in numbers], values_of(table, bits)
                whole = whole_along(table, 1) if bits else table
                for group in portable.Joined(own, len(table), p).groups(widened(dtype)):
                    results = portable.results_of(group, own, whole, bits, dtype, p)
                    pooled |= {numbers[i]: rows for i, rows in results.items()}
            pieces, spec = [pooled[i] for i in range(len(given))], (batch_axes(given) or None, None)
            if p.joined is None:
                return pieces
            if p.stacked:
                return [concatenated([own[:, None] for own in pieces], 1, p)]
            return [concatenated([resharded(own, spec).astype(p.joined) for own in pieces], 1, p)]

    def jvp(self, x: FeatureArrays, dx: Tangents, p: PoolParams) -> tuple[list[Array], list[Any]]:
        if any(p.bits) or all(d is None for d in dx["tables"]):
            return self(x, p), super().jvp(x, dx, p)[1]
        pairs = zip(x.tables, dx["tables"], strict=True)
        tables = tuple(zeros_like(t) if d is None else shard_like(d, t, p) for t, d in pairs)
        tangents = self(x.but(tables=tables), p)
        if any(d is not None for d in dx["weights"]):
            tangents = list(
                map(jnp.add, tangents, super().jvp(x, {"weights": dx["weights"]}, p)[1])
            )
        return self(x, p), tangents

    def transpose(
        self, cotangent: list[Array], x: FeatureArrays, linear: Tangents, p: PoolParams
    ) -> Tangents:
        given = x.given(p.slots)
        widths = [x.tables[slot.array].shape[1] for slot in p.slots]

        def gradient(array: int, table: Any) -> Any:
            if not isinstance(table, jax.core.ShapedArray):
                return table  # It is not linear, and only holds its place.
            own = [i for i, slot in enumerate(p.slots) if slot.array == array]
            start = zeros_like(table) if (total := linear["tables"][array]) is None else total
            operands = FeatureArrays.of([given[i] for i in own], start)
            pooled, q = cotangent, p.but(from_zeros=total is None)
            if len(x.tables) > 1 or p.joined not in (None, table.dtype):
                pieces = cotangent if p.joined is None else pieces_of(cotangent[0], 1, widths, p)
                pooled = [pieces[i].astype(table.dtype) for i in own]
                slots = tuple(p.slots[i]._replace(array=0) for i in own)
                q = q.but(slots=slots, bits=(0,), joined=None)
            return features_backward_p(operands.but(pooled=tuple(pooled)), q)[0]

        return {"tables": list(itertools.starmap(gradient, enumerate(x.tables)))}


def _term_params(table: Array, p: PoolParams) -> TermParams:
    return TermParams(op=p.op, backend=p.backend, bound=len(table), dtype=widened(table.dtype))


def _added_one_by_one(table: Array, terms: Terms, p: PoolParams) -> Array:
    own = _term_params(table, p)
    rows = own.take(terms.rows, terms.source_numbers()).astype(own.dtype)
    rows = rows if terms.scales is None else rows * terms.scales[:, None]
    sums = for_rows(own).but(from_zeros=p.from_zeros, is_gradient=True)
    return index_add_p(Write(table, terms.ids, rows), sums)


class FeaturesBackward(OnFeatures):
    """Adds the gradient of one table to its operand `tables`."""

    name = "features_backward"

    def signature(self, x: FeatureArrays, p: PoolParams) -> Signature:
        return Signature({"tables": ()}, [Result.replacing("tables", x.tables[0], ())])

    def portable(self, x: FeatureArrays, p: PoolParams) -> list[Array]:
        return [_added_one_by_one(x.tables[0], self.terms(x, p), p)]

    def lower(self, site: Site, x: FeatureArrays, p: PoolParams) -> list[Array]:
        p, (table,) = p.but(backend=site.backend), x.tables
        terms, own = self.terms(x, p), _term_params(table, p)
        call = sparse_add_p.call(OnTable(**terms.by_name(), table=table), own)
        if not _has_kernel(site, call):
            return [_added_one_by_one(table, terms, p)]
        if p.from_zeros:
            width, size = table.shape[1], table.dtype.itemsize
            work = Work("pool", terms.ids.size * width * size, width, table.size * size)
            if table.dtype not in HALVES and (faster := site.backend.faster_for(call, work)):
                return [_added_one_by_one(table, terms, p.but(backend=faster))]
            nothing = Write(table, terms.ids[:0], terms.rows[:0])  # XLA writes zeros on one thread.
            table = index_add_p(nothing, for_rows(own).but(from_zeros=True))
        return [sparse_add_p(OnTable(**terms.by_name(), table=table), own)]

    def transpose(
        self, cotangent: list[Array], x: FeatureArrays, linear: Tangents, p: PoolParams
    ) -> Tangents:
        found = {} if p.from_zeros else {"tables": cotangent}
        x = x.but(tables=tuple(cotangent), pooled=())
        return found | {"pooled": pool_features_p(x, p.but(from_zeros=False))}

    def terms(self, x: FeatureArrays, p: PoolParams) -> Terms:
        """The gradient, whole on every device but for the table's columns."""
        given, (table,) = x.given(p.slots), x.tables
        counts = [math.prod(each.bag_shape) for each in given]
        columns = spec_of(table)[1] if p.joined is None or p.stacked else None
        pieces = [resharded(own, (*[None] * (own.ndim - 1), columns), table) for own in x.pooled]
        if p.joined is None:
            pieces = [own.reshape(n, table.shape[1]) for own, n in zip(pieces, counts, strict=True)]
            sources = [(first, 1) for first in itertools.accumulate(counts, initial=0)]
        else:
            sources = [(i, len(given)) for i in range(len(given))]
        order = sorted(range(len(given)), key=lambda i: p.slots[i].first_row)
        by_table = itertools.groupby(order, lambda i: p.slots[i][2:4])
        windows = [(sum(given[i].ids.size for i in members), *place) for place, members in by_table]
        operands = FeatureArrays.of([given[i] for i in order]).but(
            windows=(jnp.array(windows, index_dtype(table.shape[0])),)
        )
        own = TermsParams(
            op=p.op,
            backend=p.backend,
            slots=tuple(p.slots[i] for i in order),
            bound=table.shape[0],
            real=widened(table.dtype),
            sources=tuple(sources[i] for i in order),
        )
        hint, ids, *others = feature_terms_p(operands, own)
        rows = as_rows(concatenated(pieces, 0, p), table.shape[1:])
        rows = resharded(rows, (None, spec_of(table)[1]), table)
        return Terms(ids, rows, *others).but(tables=hint)


class FeatureTerms(OnFeatures):
    """For each id: its row in the array, its source, and its scale if any is not 1.

    An id that is skipped becomes the bound. The kernel takes the features in turn, so it leaves the
    windows as they are. The portable form has its own order, and makes them one.
    """

    name = "feature_terms"

    def signature(self, x: FeatureArrays, p: TermsParams) -> Signature:
        shape, index = (sum(ids.size for ids in x.ids),), index_dtype(p.bound)
        dtypes = {"ids": index, "sources": index}
        if x.weights or any(slot.mode in ("mean", "sqrtn") for slot in p.slots):
            dtypes["scales"] = p.real
        lists = [Result(name, shape, dtype, (None,)) for name, dtype in dtypes.items()]
        return Signature(
            _labels(x), [Result.replacing("windows", x.windows[0], (None, None)), *lists]
        )

    def portable(self, x: FeatureArrays, p: TermsParams) -> list[Array]:
        groups = portable.Joined(x.given(p.slots), p.bound, p, gathers=True).groups(p.real)
        parts = zip(*(portable.terms_of(group, p.sources) for group in groups), strict=True)
        ids, sources, scales = map(jnp.concatenate, parts)
        (windows, *_) = results = self.signature(x, p).results
        one = [(ids.size, 0, p.bound), *[(0, p.bound, 0)] * (windows.shape[0] - 1)]
        lists = jnp.where(ids < 0, p.bound, ids), sources, scales.astype(p.real)
        return [jnp.array(one, windows.dtype), *lists][: len(results)]


class CheckFeatures(OnFeatures):
    """Raises what reading the features would raise, and reads no table."""

    name = "check_features"

    def signature(self, x: FeatureArrays, p: FeatureParams) -> Signature:
        return Signature(_labels(x), [Result("zero", (), np.dtype("int32"), ())])

    def portable(self, x: FeatureArrays, p: FeatureParams) -> list[Array]:
        bound = max(slot.first_row + slot.rows for slot in p.slots)
        return [portable.Joined(x.given(p.slots), bound, p).zero]

    def has_kernel(self, site: Site, x: FeatureArrays, p: Any) -> bool:
        return site.one_device and super().has_kernel(site, x, p)


pool_features_p, features_backward_p = PoolFeatures(), FeaturesBackward()
feature_terms_p, check_features_p = FeatureTerms(), CheckFeatures()
accumulate(pool_features_p, "tables")
