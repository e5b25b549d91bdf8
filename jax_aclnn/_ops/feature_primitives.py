"""The primitives of a `TableSet`, whose kernels read each feature from the user's own arrays.

They serve one device. Under `vmap`, on a mesh and on other back ends, they turn into their portable
form, which is made of `embedding_bag`'s primitives.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.arrays import mesh_in_context, mesh_of, whole_along, zeros_like
from jax_aclnn._core.bounds import lines_of
from jax_aclnn._core.dtypes import widened
from jax_aclnn._core.partition import Result, Signature
from jax_aclnn._core.primitive import Batch, Operands, Params, Primitive, Tangents
from jax_aclnn._core.site import Site
from jax_aclnn._ops.feature_bags import FeatureBags, Given, Slot, index_dtype
from jax_aclnn._ops.quantized_table import width_of
from jax_aclnn._ops.split import Pieces, SplitParams, Whole, concatenate_p, split_p


@dataclasses.dataclass(frozen=True)
class FeatureArrays(Operands):
    tables: tuple[Array, ...] = ()
    ids: tuple[Array, ...] = ()  # For each slot.
    offsets: tuple[Array, ...] = ()  # For each ragged one.
    weights: tuple[Array, ...] = ()  # For each weighted one.
    pooled: tuple[Array, ...] = ()  # The cotangents of the results.

    @classmethod
    def of(cls, given: Sequence[Given], *tables: Array) -> "FeatureArrays":
        columns = zip(*(x[1:] for x in given), strict=True)
        return cls(tables, *(tuple(x for x in column if x is not None) for column in columns))

    def given(self, slots: Sequence[Slot]) -> list[Given]:
        offsets, weights = iter(self.offsets), iter(self.weights)
        return [
            Given(
                slot,
                ids,
                None if slot.form == "dense" else next(offsets),
                next(weights) if slot.form == "weighted" else None,
            )
            for slot, ids in zip(slots, self.ids, strict=True)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureParams(Params):
    slots: tuple[Slot, ...]

    def attributes(self) -> dict[str, int | str]:
        words = ("none" if word is None else word for s in self.slots for word in s[1:])
        return {
            "slots": " ".join(map(str, words)),
            "features": lines_of([s.name for s in self.slots]),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolParams(FeatureParams):
    bits: tuple[int, ...]  # For each table, those of its codes, or 0.
    joined: np.dtype | None = None  # If given, the features are the columns of one such result.

    def attributes(self) -> dict[str, int | str]:
        return super().attributes() | {
            "bits": " ".join(map(str, self.bits)),
            "joined": int(self.joined is not None),
        }

    def split(self, axis: int, sizes: Sequence[int]) -> SplitParams:
        return SplitParams(op=self.op, backend=self.backend, axis=axis, sizes=tuple(sizes))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TermsParams(FeatureParams):
    bound: int
    real: np.dtype
    sources: tuple[tuple[int, int], ...]  # As `FeatureBags.terms` takes them.

    def attributes(self) -> dict[str, int | str]:
        sources = " ".join(str(number) for pair in self.sources for number in pair)
        return super().attributes() | {"bound": self.bound, "sources": sources}


def values_of(table: Array, bits: int) -> tuple[int, np.dtype]:
    """The width and the dtype of the rows that it gives."""
    return (
        (width_of(table.shape[1], bits), np.dtype("float32"))
        if bits
        else (table.shape[1], table.dtype)
    )


class OnFeatures(Primitive[FeatureArrays, Any]):
    operands = FeatureArrays
    multiple_results = True

    def __call__(self, x: FeatureArrays, p: Any) -> list[Array]:
        if (mesh := mesh_of(x.flatten()[1])).empty:
            return super().__call__(x, p)
        with mesh_in_context(mesh):
            return self.portable(x, p)

    def signature(self, x: FeatureArrays, p: Any) -> Signature:
        return Signature({"ids": ()}, self.results(x, p))

    def results(self, x: FeatureArrays, p: Any) -> list[Result]:
        raise NotImplementedError

    def tangents(self, x: FeatureArrays, dx: Tangents, p: Any) -> list[Any]:
        """Those of the portable form."""
        moving = {(k, i): d for k, own in dx.items() for i, d in enumerate(own) if d is not None}

        def of_moving(moved: dict[tuple[str, int], Array]) -> list[Array]:
            named = {
                k: tuple(moved.get((k, i), v) for i, v in enumerate(own))
                for k, own in x.by_name().items()
            }
            return self.portable(x.from_names(named), p)

        _, tangents = jax.jvp(
            of_moving, ({key: x.by_name()[key[0]][key[1]] for key in moving},), (moving,)
        )
        return [None if d.dtype == jax.float0 else d for d in tangents]

    def jvp(self, x: FeatureArrays, dx: Tangents, p: Any) -> tuple[list[Array], list[Any]]:
        return self(x, p), self.tangents(x, dx, p)

    def batch(
        self, batch: Batch[FeatureArrays], x: FeatureArrays, p: Any
    ) -> tuple[list[Array], int]:
        mapped = jax.vmap(lambda named: self.portable(x.from_names(named), p), (dict(batch.dims),))
        return mapped(x.by_name()), 0

    def checks(self, x: FeatureArrays, p: Any) -> list[Array]:
        own = FeatureParams(op=p.op, backend=p.backend, slots=p.slots)
        return check_features_p(x.but(tables=(), pooled=()), own)

    def lower(self, site: Site, x: FeatureArrays, p: Any) -> list[Array]:
        if site.one_device and site.supports(call := self.call(x, p)):
            return site.run(call)
        return self.portable(x, p.but(backend=site.backend))


def _result(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Result:
    return Result(name, shape, dtype, (None,) * len(shape))


class PoolFeatures(OnFeatures):
    name = "pool_features"

    def results(self, x: FeatureArrays, p: PoolParams) -> list[Result]:
        kinds = [
            (own.bag_shape, *values_of(x.tables[own.slot.array], p.bits[own.slot.array]))
            for own in x.given(p.slots)
        ]
        if p.joined is None:
            return [_result("pooled", (*shape, width), dtype) for shape, width, dtype in kinds]
        return [_result("pooled", (*kinds[0][0], sum(width for _, width, _ in kinds)), p.joined)]

    def portable(self, x: FeatureArrays, p: PoolParams) -> list[Array]:
        given = x.given(p.slots)
        pooled: dict[int, Array] = {}
        for array, (table, bits) in enumerate(zip(x.tables, p.bits, strict=True)):
            own = {i: each for i, each in enumerate(given) if each.slot.array == array}
            _, dtype = values_of(table, bits)
            bags = FeatureBags(list(own.values()), table.shape[0], widened(dtype), p)
            pooled.update(
                zip(
                    own,
                    bags.pooled(whole_along(table, 1) if bits else table, bits, dtype),
                    strict=True,
                )
            )
        pieces = [pooled[i] for i in range(len(given))]
        if p.joined is None:
            return pieces
        joined = Pieces(tuple(whole_along(piece, 1).astype(p.joined) for piece in pieces))
        return [concatenate_p(joined, p.split(1, [piece.shape[1] for piece in pieces]))]

    def jvp(self, x: FeatureArrays, dx: Tangents, p: PoolParams) -> tuple[list[Array], list[Any]]:
        moving = [d is not None for d in dx["tables"]]
        if any(p.bits) or not any(moving):
            return super().jvp(x, dx, p)
        tables = tuple(
            zeros_like(t) if d is None else d for t, d in zip(x.tables, dx["tables"], strict=True)
        )
        tangents = self(x.but(tables=tables), p)
        if any(d is not None for d in dx["weights"]):
            tangents = list(map(jnp.add, tangents, self.tangents(x, {"weights": dx["weights"]}, p)))
        return self(x, p), tangents

    def transpose(
        self, cotangent: list[Array], x: FeatureArrays, linear: Collection[str], p: PoolParams
    ) -> Tangents:
        given = x.given(p.slots)
        widths = [x.tables[slot.array].shape[1] for slot in p.slots]

        def gradient(array: int, table: Any) -> Any:
            if not isinstance(table, jax.core.ShapedArray):
                return table  # It is not linear, and only holds its place.
            own = [i for i, slot in enumerate(p.slots) if slot.array == array]
            slots = tuple(p.slots[i]._replace(array=0) for i in own)
            operands = FeatureArrays.of([given[i] for i in own], zeros_like(table))
            if len(x.tables) == 1 and p.joined in (None, table.dtype):
                return features_backward_p(operands.but(pooled=tuple(cotangent)), p)[0]
            pieces = (
                cotangent if p.joined is None else split_p(Whole(cotangent[0]), p.split(1, widths))
            )
            pooled = tuple(pieces[i].astype(table.dtype) for i in own)
            return features_backward_p(
                operands.but(pooled=pooled), p.but(slots=slots, bits=(0,), joined=None)
            )[0]

        return {"tables": list(itertools.starmap(gradient, enumerate(x.tables)))}


class FeaturesBackward(OnFeatures):
    """The gradient of one table, whose operand `tables` is always zeros. It has no kernel."""

    name = "features_backward"

    def results(self, x: FeatureArrays, p: PoolParams) -> list[Result]:
        return [_result("table", x.tables[0].shape, x.tables[0].dtype)]

    def portable(self, x: FeatureArrays, p: PoolParams) -> list[Array]:
        def pooled(table: Array) -> list[Array]:
            return pool_features_p.portable(x.but(tables=(table,), pooled=()), p)

        return list(jax.vjp(pooled, x.tables[0])[1](list(x.pooled)))

    def transpose(
        self, cotangent: list[Array], x: FeatureArrays, linear: Collection[str], p: PoolParams
    ) -> Tangents:
        return {"pooled": pool_features_p(x.but(tables=tuple(cotangent), pooled=()), p)}

    def terms(self, x: FeatureArrays, p: PoolParams) -> dict[str, Array]:
        """The gradient as the fields of a `Terms`, with the ids in the order of their tables."""
        given, (table,) = x.given(p.slots), x.tables
        counts = [math.prod(each.bag_shape) for each in given]
        if p.joined is None:
            pieces = tuple(rows.reshape(-1, table.shape[1]) for rows in x.pooled)
            rows = (
                concatenate_p(Pieces(pieces), p.split(0, counts)) if len(pieces) > 1 else pieces[0]
            )
            sources = [(first, 1) for first in itertools.accumulate(counts, initial=0)]
        else:
            rows, sources = (
                x.pooled[0],
                [(i, len(given)) for i in range(len(given))],
            )
        order = sorted(range(len(given)), key=lambda i: p.slots[i].first_row)
        own = TermsParams(
            op=p.op,
            backend=p.backend,
            slots=tuple(p.slots[i] for i in order),
            bound=table.shape[0],
            real=widened(table.dtype),
            sources=tuple(sources[i] for i in order),
        )
        lists = feature_terms_p(FeatureArrays.of([given[i] for i in order]), own)
        by_table = itertools.groupby(order, lambda i: p.slots[i][2:4])
        tables = [(sum(given[i].ids.size for i in members), *place) for place, members in by_table]
        named = dict(zip(("ids", "sources", "scales"), lists, strict=False))
        return named | {"rows": rows, "tables": jnp.array(tables, lists[0].dtype)}


class FeatureTerms(OnFeatures):
    """For each id of every feature in turn: its row in the array, its source, and its scale if any
    is not 1. An id that is skipped becomes the bound."""

    name = "feature_terms"

    def results(self, x: FeatureArrays, p: TermsParams) -> list[Result]:
        shape, index = (sum(ids.size for ids in x.ids),), index_dtype(p.bound)
        scales = x.weights or any(slot.mode in ("mean", "sqrtn") for slot in p.slots)
        results = [
            _result("ids", shape, index),
            _result("sources", shape, index),
            _result("scales", shape, p.real),
        ]
        return results if scales else results[:2]

    def portable(self, x: FeatureArrays, p: TermsParams) -> list[Array]:
        bags = FeatureBags(x.given(p.slots), p.bound, p.real, p)
        ids, *others = bags.terms(p.sources)
        return [jnp.where(ids < 0, p.bound, ids), *(each for each in others if each is not None)]


class CheckFeatures(OnFeatures):
    """Raises what reading the features would raise, and reads no table."""

    name = "check_features"

    def results(self, x: FeatureArrays, p: FeatureParams) -> list[Result]:
        return [_result("zero", (), np.dtype("int32"))]

    def portable(self, x: FeatureArrays, p: FeatureParams) -> list[Array]:
        bound = max(slot.first_row + slot.rows for slot in p.slots)
        given = [each._replace(weights=None) for each in x.given(p.slots)]
        bags = FeatureBags(given, bound, np.dtype("float32"), p)
        return [(bags.ids.min(initial=0) + bags.offsets.min(initial=0)).astype("int32")]


pool_features_p, features_backward_p = PoolFeatures(), FeaturesBackward()
feature_terms_p, check_features_p = FeatureTerms(), CheckFeatures()
