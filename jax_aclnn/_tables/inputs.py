"""Converts and checks the ids of each feature. Every error names the feature."""

import dataclasses
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from jax_aclnn._core import arguments, faults
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.bounds import bad_offsets
from jax_aclnn._core.dtypes import widened
from jax_aclnn._ops.embedding_bag import as_weights
from jax_aclnn._ops.feature_inputs import Slot
from jax_aclnn._tables.specs import Feature, Ragged, Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Input:
    ids: Array
    offsets: Array | None = None
    weights: Array | None = None

    @property
    def form(self) -> Literal["dense", "ragged", "weighted"]:
        return "dense" if self.offsets is None else "ragged" if self.weights is None else "weighted"

    @property
    def batch(self) -> int:
        if self.offsets is None:
            return self.ids.shape[0]
        return self.shards * (self.offsets.shape[-1] - 1)

    @property
    def shards(self) -> int:
        """How many shards a Ragged has."""
        return math.prod(self.ids.shape[:-1])


def as_input(
    op: str,
    name: str,
    given: ArrayInput | Ragged,
    spec: Feature,
    table: Table,
    dtype: np.dtype,
    mode: str,
    on_host: bool,
) -> Input:
    """`dtype` is that of the values that the table has now. `on_host` asks for NumPy arrays."""
    as_indices: Any = arguments.as_host_indices if on_host else arguments.as_indices
    feature = f"feature {name!r}"

    def integers(what: str, x: ArrayInput, mode: str) -> Array:
        label = f"the {what} of {feature}"
        return arguments.as_kernel_integers(op, label, as_indices(op, label, x, mode, table.rows))

    if not isinstance(given, Ragged):
        ids = integers("ids", given, mode)
        if ids.ndim == 0 or (spec.mode and ids.ndim > 2):
            shapes = "(batch,) or (batch, k), or be a Ragged" if spec.mode else "(batch, ...)"
            raise ValueError(
                f"{op}: the ids of {feature} must have shape {shapes}, got {ids.shape}"
            )
        return Input(ids)
    ids, offsets = integers("ids", given.ids, mode), integers("offsets", given.offsets, "raise")
    if (
        not 1 <= ids.ndim == offsets.ndim <= 2
        or ids.shape[:-1] != offsets.shape[:-1]
        or offsets.size == 0
    ):
        hint = ". Hash or map its keys first" if ids.shape[offsets.ndim :] == (2,) else ""
        raise ValueError(
            f"{op}: {feature} must have 1-D ids and batch + 1 offsets, or a row of each for every "
            f"shard, got shapes {ids.shape} and {offsets.shape}{hint}"
        )
    if given.weights is None:
        return Input(ids, offsets)
    label = f"the weights of {feature}"

    def converted() -> Array:
        weights = given.weights
        if getattr(weights, "dtype", None) in (np.float32, np.float64):  # `from_lists` gives these.
            weights = arguments.as_array(op, label, weights).astype(widened(dtype))
        return as_weights(op, label, weights, dtype)

    weights: Any = (
        np.array(given.weights, jax.eval_shape(converted).dtype) if on_host else converted()
    )
    if weights.shape != ids.shape:
        raise ValueError(f"{op}: {label} must have shape {ids.shape}, got {weights.shape}")
    return Input(ids, offsets, weights)


def check_batch(op: str, inputs: Mapping[str, Input]) -> None:
    """Blames a feature that differs from most of the dense ones, whose batch is plain to see."""
    ragged = {name: x for name, x in inputs.items() if x.offsets is not None}
    dense = {name: x for name, x in inputs.items() if name not in ragged}
    if pair := _odd_one({n: x.batch for n, x in inputs.items()}, dense or ragged):
        name, model = pair
        hint = ". A Ragged has batch + 1 offsets" if name in ragged else ""
        raise ValueError(
            f"{op}: feature {name!r} has a batch of {inputs[name].batch}, but {model!r} has "
            f"{inputs[model].batch}{hint}"
        )
    if pair := _odd_one({n: x.shards for n, x in ragged.items()}, ragged):
        name, model = pair
        raise ValueError(
            f"{op}: feature {name!r} has {ragged[name].shards} shards, but feature {model!r} has "
            f"{ragged[model].shards}. Give every Ragged of a batch the same shards."
        )


def _odd_one(sizes: Mapping[str, int], voters: Collection[str]) -> tuple[str, str] | None:
    """A name whose size is not the most common among the voters, and a voter that has that size."""
    if len(set(sizes.values())) < 2:
        return None
    usual = statistics.mode(sizes[name] for name in voters)
    odd = next(name for name, size in sizes.items() if size != usual)
    return odd, next(name for name in voters if sizes[name] == usual)


def check_values(op: str, slots: Sequence[Slot], inputs: Mapping[str, Input]) -> None:
    """The checks of the kernel, in its order and its words, on the host."""

    def first(bad: Any, values: np.ndarray, slot: Slot) -> tuple[Any, str]:
        at = np.unravel_index(bad.argmax(), bad.shape)
        return values[at], faults.place(at, repr(slot.name))

    arrays: list[tuple[Slot, Any]] = [(slot, inputs[slot.name]) for slot in slots]
    for slot, x in arrays:
        if x.offsets is not None:
            length = x.ids.shape[-1]
            if (bad := bad_offsets(x.offsets, length)).any():
                raise ValueError(f"{op}: {faults.bad_offset(*first(bad, x.offsets, slot), length)}")
    for slot, x in arrays:
        least = {"raise": 0, "pad": -1}.get(slot.out_of_range)
        if least is None or least <= x.ids.min(initial=0) <= x.ids.max(initial=0) < slot.rows:
            continue
        bad = (x.ids < least) | (x.ids >= slot.rows)
        if x.offsets is not None:
            bad &= np.arange(x.ids.shape[-1]) < x.offsets[..., -1:]
        if bad.any():
            raise ValueError(f"{op}: {faults.bad_index(*first(bad, x.ids, slot), slot.rows)}")
