"""Converts and checks the ids of each feature. Every error names the feature."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax
import numpy as np
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._ops.embedding_bag import as_weights
from jax_aclnn._tables.specs import Feature, Ragged, Table

OP = "TableSet.lookup"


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
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - 1


def as_input(
    op: str,
    name: str,
    given: ArrayInput | Ragged,
    spec: Feature,
    table: Table,
    dtype: np.dtype,
    mode: str,
) -> Input:
    """`dtype` is that of the values that the table has now."""
    feature = f"feature {name!r}"

    def integers(what: str, x: ArrayInput, mode: str) -> Array:
        label = f"the {what} of {feature}"
        return arguments.as_kernel_integers(
            op, label, arguments.as_indices(op, label, x, mode, table.rows)
        )

    if not isinstance(given, Ragged):
        ids = integers("ids", given, mode)
        if ids.ndim == 0 or (spec.mode and ids.ndim > 2):
            shapes = "(batch,) or (batch, k), or be a Ragged" if spec.mode else "(batch, ...)"
            raise ValueError(
                f"{op}: the ids of {feature} must have shape {shapes}, got {ids.shape}"
            )
        return Input(ids)
    if spec.mode is None:
        raise ValueError(f"{op}: {feature} is not pooled, so it takes an array and not a Ragged")
    ids, offsets = integers("ids", given.ids, mode), integers("offsets", given.offsets, "raise")
    if ids.ndim != 1 or offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(
            f"{op}: {feature} must have 1-D ids and batch + 1 offsets, got shapes {ids.shape} and "
            f"{offsets.shape}"
        )
    if given.weights is None:
        return Input(ids, offsets)
    label = f"the weights of {feature}"
    weights = as_weights(op, label, given.weights, dtype)
    if weights.shape != ids.shape:
        raise ValueError(f"{op}: {label} must have shape {ids.shape}, got {weights.shape}")
    return Input(ids, offsets, weights)


def check_batch(op: str, inputs: Mapping[str, Input]) -> None:
    """Blames a feature that differs from most."""
    for usual, _ in collections.Counter(x.batch for x in inputs.values()).most_common(1):
        model = next(name for name, x in inputs.items() if x.batch == usual)
        for name, x in inputs.items():
            if x.batch != usual:
                raise ValueError(
                    f"{op}: feature {name!r} has a batch of {x.batch}, but {model!r} has {usual}"
                    + ". A Ragged has batch + 1 offsets" * (x.offsets is not None)
                )
