"""Binds the primitive that reads a `TableSet`'s features, for `lookup` and for `concat`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arrays import MeshAxes, axes_along, mesh_of, resharded
from jax_aclnn._core.dtypes import index_dtype, widened
from jax_aclnn._ops.feature_inputs import FeatureArrays, Given, Slot
from jax_aclnn._ops.feature_primitives import PoolParams, pool_features_p, values_of
from jax_aclnn._ops.quantized_table import QuantizedTable
from jax_aclnn._ops.split import concatenated, pieces_of
from jax_aclnn._tables.inputs import Input

Stored = Array | QuantizedTable

_KEY = re.compile(r"(?:.+\.)?b?float\d+x(?P<width>\d+)(?:\W[0-9a-f]+)?", re.DOTALL)


def is_array_of_a_set(path: Sequence[Any], shape: tuple[int, ...]) -> bool:
    """Whether the leaf at `path` in a tree of parameters is one of a `TableSet`'s arrays.

    A step that never reads the array leaves no other trace of the set, so this goes by the key.
    Flax puts the array in a box, which lies between the key and the leaf.
    """
    keys = (getattr(entry, "key", None) for entry in path[-2:])
    found = (_KEY.fullmatch(key) for key in keys if isinstance(key, str))
    return any(match and shape[1:] == (int(match["width"]),) for match in found)


@arguments.staged_read(1, 2)
def look_up(
    arrays: list[Stored], op: str, slots: tuple[Slot, ...], inputs: dict[str, Input]
) -> dict[str, Array]:
    """One call for each array, so that XLA can drop those whose results are unused."""
    pooled: dict[str, Array] = {}
    for array in dict.fromkeys(slot.array for slot in slots):
        x, p = _call(op, [slot for slot in slots if slot.array == array], arrays, inputs)
        if any(_dividing(*x.tables)) and all(slot.mode for slot in p.slots):
            pieces = pieces_of(_stacked(x, p), 1, [1] * len(p.slots), p)
            results = [piece.squeeze(1) for piece in pieces]
        else:
            results = pool_features_p(x, p)
        for given, rows in zip(x.given(p.slots), results, strict=True):
            pooled[given.slot.name] = _along(given.batch_axes, rows)
    return pooled


@arguments.staged_read(1, 2)
def concat(
    arrays: list[Stored], op: str, slots: tuple[Slot, ...], inputs: dict[str, Input]
) -> Array:
    x, p = _call(op, slots, arrays, inputs)
    dtypes = {dtype for _, dtype in map(values_of, x.tables, p.bits)}
    common = next(iter(dtypes)) if len(dtypes) == 1 else np.result_type(*map(widened, dtypes))
    axes = next((own.batch_axes for own in x.given(p.slots) if own.batch_axes), ())
    (rows, columns), *others = set(map(_dividing, x.tables))
    # The kernel widens only half types, and only the whole sums of its own device.
    widens = not rows and all(widened(dtype) == common for dtype in dtypes)
    if not (columns or others) and (len(dtypes) == 1 or widens):
        return _along(axes, pool_features_p(x, p.but(joined=common))[0])
    if len(x.tables) == 1:
        return lax.collapse(resharded(_stacked(x, p), (axes or None, None, None)), 1)
    pooled = look_up(arrays, op, slots, inputs)
    pieces = [resharded(pooled[slot.name], (axes or None, None)) for slot in slots]
    return concatenated([piece.astype(common) for piece in pieces], 1, p)


def _stacked(x: FeatureArrays, p: PoolParams) -> Array:
    """The pooled features of one array as one result, which devices exchange in one collective."""
    return pool_features_p(x, p.but(joined=values_of(x.tables[0], p.bits[0])[1], stacked=True))[0]


def _dividing(table: Array) -> tuple[MeshAxes, ...]:
    """The mesh axes that cut its rows, and those that cut its columns."""
    sizes = mesh_of([table]).shape
    return tuple(tuple(a for a in axes_along(table, i) if sizes[a] > 1) for i in range(2))


def _along(axes: MeshAxes, rows: Array) -> Array:
    """A result is sharded along the batch as its ids are."""
    if not axes or axes_along(rows, 0) == axes:
        return rows
    return resharded(rows, (axes, *[None] * (rows.ndim - 1)))


def _call(
    op: str, slots: Sequence[Slot], arrays: Sequence[Stored], inputs: Mapping[str, Input]
) -> tuple[FeatureArrays, PoolParams]:
    """The operands and the parameters, with only the arrays that these slots read."""
    numbers = list(dict.fromkeys(slot.array for slot in slots))
    read, given = [arrays[number] for number in numbers], []
    for array in read:
        if (index := index_dtype(array.shape[0])) != jax.dtypes.canonicalize_dtype(index):
            raise ValueError(f"{op}: an array of {array.shape[0]} rows needs jax_enable_x64")
    for slot in slots:
        x = inputs[slot.name]
        ids = x.ids.astype("int64") if index_dtype(slot.rows) == np.int64 else x.ids
        given.append(
            Given(slot._replace(array=numbers.index(slot.array)), ids, x.offsets, x.weights)
        )
    bits = tuple(getattr(array, "bits", 0) for array in read)
    p = PoolParams(op=op, backend=current_backend(), slots=tuple(x.slot for x in given), bits=bits)
    return FeatureArrays.of(given, *jax.tree.leaves(read)), p
