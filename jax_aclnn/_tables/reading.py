"""Binds the primitive that reads a `TableSet`'s features, for `lookup` and for `concat`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.dtypes import widened
from jax_aclnn._ops.feature_bags import Given, Slot, index_dtype
from jax_aclnn._ops.feature_primitives import FeatureArrays, PoolParams, pool_features_p, values_of
from jax_aclnn._ops.quantized_table import QuantizedTable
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


@arguments.staged(0, 1)
def look_up(
    op: str, slots: tuple[Slot, ...], arrays: list[Stored], inputs: dict[str, Input]
) -> dict[str, Array]:
    """One call for each array, so that XLA can drop those whose results are unused."""
    pooled: dict[str, Array] = {}
    for array in dict.fromkeys(slot.array for slot in slots):
        own = [slot for slot in slots if slot.array == array]
        results = pool_features_p(*_call(op, own, arrays, inputs))
        pooled |= zip((slot.name for slot in own), results, strict=True)
    return pooled


@arguments.staged(0, 1)
def concat(
    op: str, slots: tuple[Slot, ...], arrays: list[Stored], inputs: dict[str, Input]
) -> Array:
    x, p = _call(op, slots, arrays, inputs)
    dtypes = {dtype for _, dtype in map(values_of, x.tables, p.bits)}
    common = dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(widened, dtypes))
    if any(widened(dtype) != common for dtype in dtypes):  # The kernel widens only half types.
        return jnp.concatenate([rows.astype(common) for rows in pool_features_p(x, p)], 1)
    return pool_features_p(x, p.but(joined=common))[0]


def _call(
    op: str, slots: Sequence[Slot], arrays: Sequence[Stored], inputs: Mapping[str, Input]
) -> tuple[FeatureArrays, PoolParams]:
    """With only the arrays that these slots read."""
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
