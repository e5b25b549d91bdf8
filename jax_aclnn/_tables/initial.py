"""The initial values of a `TableSet`'s rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import random as prng

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.dtypes import index_dtype
from jax_aclnn._ops.indexed import checked_rows_or_none
from jax_aclnn._tables.layout import Stack
from jax_aclnn._tables.specs import Table

_CHUNKS, _FEWEST_CHUNK_VALUES = 256, 1 << 16


def values(key: Array, count: int, spec: Table) -> Array:
    return jax.random.normal(key, (count, spec.width), spec.dtype) * spec.width**-0.5


_fused_values = jax.jit(values, static_argnums=(1, 2))


def arrays(key: Array, stacks: Mapping[str, Stack], *, fused: bool = False) -> dict[str, Array]:
    """The `values` of whole arrays. If `fused`, they have the last bits that `jit` gives them."""
    pairs = zip(stacks.items(), jax.random.split(key, len(stacks)), strict=True)
    draw = _fused_values if fused else values
    return {name: _in_chunks(draw, own, stack.spec) for (name, stack), own in pairs}


def _in_chunks(draw: Callable[..., Array], key: Array, spec: Table) -> Array:
    """Drawn at once, values need up to nine times their own size."""
    count = max(spec.rows // _CHUNKS, _FEWEST_CHUNK_VALUES // spec.width, 1)
    # A traced array may be sharded later, and XLA cannot divide a loop over chunks among devices.
    if (
        spec.rows <= count
        or isinstance(key, jax.core.Tracer)
        or not jax.config.values["jax_threefry_partitionable"]
        or jax.random.key_impl(key) != "threefry2x32"
    ):
        return draw(key, spec.rows, spec)
    result = jnp.zeros(
        (spec.rows, spec.width), spec.dtype, device=key.sharding if key.committed else None
    )
    for row in range(0, spec.rows, count):
        first = min(row, spec.rows - count)  # The last chunk overlaps, so that all have one size.
        position = np.array(divmod(first * spec.width, 2**32), "uint32")
        skipping = jnp.concatenate([jax.random.key_data(key), position])
        chunk = draw(jax.random.wrap_key_data(skipping, impl=_SKIPPING), count, spec)
        # Without the wait, the chunks would queue up in memory.
        result = _with_chunk(result, chunk, first).block_until_ready()
    return result


@jax.jit(donate_argnums=0)
def _with_chunk(result: Array, chunk: Array, first: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(result, chunk, first, 0)


def _bits_from(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    """Threefry's bits for the key `key[:2]`, from the 64-bit position `key[2:]` on."""
    low = key[3] + lax.iota("uint32", math.prod(shape)).reshape(shape)
    high = key[2] + (low < key[3]).astype("uint32")
    a, b = (x.astype(f"uint{width}") for x in prng.threefry2x32_p.bind(key[0], key[1], high, low))
    return a << 32 | b if width == 64 else a ^ b


def _only_draws(*_: Any) -> Array:
    raise TypeError("a key that skips ahead can only draw bits")


_SKIPPING = prng.define_prng_impl(
    key_shape=(4,), seed=_only_draws, split=_only_draws, fold_in=_only_draws, random_bits=_bits_from
)


def rows(
    op: str, key: Array, stack: Stack, tables: Mapping[str, Table], ids: Mapping[str, ArrayInput]
) -> tuple[Array, Array] | None:
    """The rows of the stacked array that `ids` name, and new values for them."""
    parts = []
    for name, first_row in stack.first_rows.items():
        if name in ids:
            own = arguments.as_indices(op, f"the ids of table {name!r}", ids[name])
            own = checked_rows_or_none(f"{op}, table {name!r}", own, tables[name].rows)
            parts.append(
                jnp.where(own < 0, -1, own.astype(index_dtype(stack.spec.rows)) + first_row)
            )
    if not parts:
        return None
    joined = jnp.concatenate(parts)
    return joined, values(key, joined.shape[0], stack.spec)
