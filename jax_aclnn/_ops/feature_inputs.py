"""A `TableSet`'s features, as its primitives take them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jax import Array

from jax_aclnn._core.arrays import MeshAxes, axes_along, mesh_of
from jax_aclnn._core.primitive import Operands

Pooling = Literal["sum", "mean", "sqrtn"]


class Slot(NamedTuple):
    """A feature, and where its table lies among the stacked arrays."""

    name: str
    array: int
    first_row: int
    rows: int
    mode: Pooling | None
    out_of_range: str
    form: Literal["dense", "ragged", "weighted"]

    def numbers(self) -> tuple[int, ...]:
        """Its fields, in the order that `cpp/args/features.h` gives."""
        return (
            *self[1:4],
            ("sum", "mean", "sqrtn", None).index(self.mode),
            ("raise", "pad", "ignore", "wrap").index(self.out_of_range),
            ("dense", "ragged", "weighted").index(self.form),
        )

    @property
    def raises(self) -> bool:
        return self.out_of_range in ("raise", "pad")


class Given(NamedTuple):
    """A feature's arrays. Ragged ids may have an axis of shards, and the weights are widened."""

    slot: Slot
    ids: Array
    offsets: Array | None
    weights: Array | None

    @property
    def bag_shape(self) -> tuple[int, ...]:
        """The axes of its result, without the width."""
        if self.slot.mode is None:
            return self.ids.shape
        if self.offsets is None:
            return self.ids.shape[:1]
        return (math.prod(self.offsets.shape[:-1]) * (self.offsets.shape[-1] - 1),)

    @property
    def batch_axes(self) -> MeshAxes:
        return axes_along(self.ids, 0) if self.offsets is None or self.ids.ndim > 1 else ()


@dataclasses.dataclass(frozen=True)
class FeatureArrays(Operands):
    tables: tuple[Array, ...] = ()
    ids: tuple[Array, ...] = ()  # Each slot has one array here.
    offsets: tuple[Array, ...] = ()  # Only the ragged slots have one here.
    weights: tuple[Array, ...] = ()  # Only the weighted slots have one here.
    pooled: tuple[Array, ...] = ()  # The cotangents of the results.
    windows: tuple[Array, ...] = ()  # This holds the field `tables` of a `Terms`, or nothing.
    # Only a kernel gets these: the result of a check that must come first, and a shard's number.
    checked: Array | None = None
    shard: Array | None = None

    @classmethod
    def of(cls, given: Sequence[Given], *tables: Array) -> "FeatureArrays":
        columns = zip(*(x[1:] for x in given), strict=True)
        ids, offsets, weights = (tuple(x for x in column if x is not None) for column in columns)
        return cls(tables, ids, offsets, weights)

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


def batch_axes(given: Sequence[Given]) -> MeshAxes:
    """The mesh axes that divide the batch of all the features. No bag may cross two devices."""
    axes = next((x.batch_axes for x in given if x.batch_axes), ())
    devices = math.prod(mesh_of([x.ids for x in given]).shape[axis] for axis in axes)
    ragged = (x.ids for x in given if x.offsets is not None)
    return axes if all(ids.ndim > 1 and ids.shape[0] % devices == 0 for ids in ragged) else ()
