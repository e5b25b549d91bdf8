"""Hashes keys in plain 32-bit JAX operations. The formulas are stored formats."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._keys.encoding import keys_of

ALL_ONES = np.uint32(2**32 - 1)
# The primes of XXH32.
_P1, _P2, _P3, _P4, _P5 = np.array(
    [0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1], "uint32"
)


def as_keys(op: str, keys: Any) -> Any:
    dtype, shape = getattr(keys, "dtype", None), getattr(keys, "shape", ())
    if dtype != np.dtype("uint32") or shape[-1:] != (2,):
        got = type(keys).__name__ if dtype is None else f"{dtype} of shape {shape}"
        raise TypeError(
            f"{op}: keys must be uint32 of shape (..., 2), got {got}. "
            "Make them with ja.keys.encode, or under jit with ja.keys.from_ids."
        )
    return arguments.as_array(op, "keys", keys)


def hash(keys: ArrayInput, rows: int, *, seed: ArrayInput = 0) -> Array:
    """An int32 id below `rows` for each key, and -1 for the missing key.

    It is the XXH32 of the key's 8 little-endian bytes, modulo `rows`. `seed` may also be an array
    that broadcasts against the result.

    >>> ja.keys.hash(ja.keys.encode([7, 8, None]), 1000).tolist()
    [855, 442, -1]
    """
    op = "keys.hash"
    if not 1 <= (rows := arguments.as_int(op, "rows", rows)) <= 2**31:
        raise ValueError(f"{op}: rows must be from 1 to 2**31, got {rows}")
    if not isinstance(seed, Array):
        seed = np.asarray(seed)
    if seed.dtype.kind not in "iu" or (
        isinstance(seed, np.ndarray) and ((seed < 0) | (seed > ALL_ONES)).any()
    ):
        raise ValueError(f"{op}: seed must be an integer from 0 to 2**32 - 1, got {seed}")
    keys = as_keys(op, keys)
    try:
        jnp.broadcast_shapes(keys.shape[:-1], seed.shape)
    except ValueError:
        raise ValueError(
            f"{op}: seeds of shape {seed.shape} do not broadcast against keys of shape "
            f"{keys.shape}. For an id from each seed, pass keys[..., None, :]."
        ) from None
    return _hash(keys, rows, seed.astype("uint32"))


@arguments.staged(1)
def _hash(keys: Array, rows: int, seed: Array) -> Array:
    keys, seed = jnp.broadcast_arrays(keys, seed[..., None]) if seed.ndim else (keys, seed)
    ids = _xxh32(_words(keys), seed[..., 0] if seed.ndim else seed) % np.uint32(rows)
    return jnp.where(_is_missing(keys), -1, ids.astype("int32"))


def combine(*keys: ArrayInput) -> Array:
    """One key for each tuple of keys, for crosses and n-grams. It is missing if any of them is.

    The arrays broadcast, and their order matters. The low word is the XXH32 of all their bytes
    with seed 0, and the high word that with seed 1.

    >>> [hex(word) for word in ja.keys.combine(ja.keys.encode(1), ja.keys.encode(2))]
    ['0x6a9753e7', '0x7266a2ec']
    """
    op = "keys.combine"
    arrays = [as_keys(op, each) for each in keys]
    try:
        jnp.broadcast_shapes(arrays[0].shape, *(each.shape for each in arrays))
    except (IndexError, ValueError):
        shapes = [each.shape for each in arrays]
        raise ValueError(f"{op}: expected keys whose shapes broadcast, got {shapes}") from None
    return _combine(arrays)


@arguments.staged()
def _combine(keys: Sequence[Array]) -> Array:
    keys = jnp.broadcast_arrays(*keys)
    words = [word for each in keys for word in _words(each)]
    missing = functools.reduce(operator.or_, map(_is_missing, keys))
    halves = [jnp.where(missing, ALL_ONES, _xxh32(words, jnp.uint32(seed))) for seed in (0, 1)]
    return jnp.stack(halves, -1)


def from_ids(ids: ArrayInput) -> Array:
    """The keys that `encode` gives these integers, also under `jit`. So -1 is missing.

    `jit` has already cut an argument of 64 bits, unless x64 is on. Pass such ids through `encode`.

    >>> jax.jit(ja.keys.from_ids)(jnp.array([7, -2])).tolist()
    [[7, 0], [4294967294, 4294967295]]
    """
    op = "keys.from_ids"
    if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(ids)):
        return jnp.asarray(keys_of(op, ids))
    ids = arguments.as_kernel_integers(op, "ids", arguments.as_array(op, "ids", ids))
    if ids.dtype.itemsize == 8:
        return lax.bitcast_convert_type(ids, "uint32")
    high = ids >> 31 if ids.dtype.kind == "i" else jnp.zeros_like(ids)
    return lax.bitcast_convert_type(jnp.stack([ids, high], -1), "uint32")


def _words(keys: Array) -> list[Array]:
    return [keys[..., 0], keys[..., 1]]


def _is_missing(keys: Array) -> Array:
    return (keys[..., 0] & keys[..., 1]) == ALL_ONES


def _rotated(x: Array, bits: int) -> Array:
    return (x << bits) | (x >> (32 - bits))


def _xxh32(words: Sequence[Array], seed: Array) -> Array:
    """The hash of the bytes of these little-endian words."""
    in_stripes = len(words) // 4 * 4
    state = seed + _P5
    if in_stripes:
        lanes = [seed + _P1 + _P2, seed + _P2, seed, seed - _P1]
        for i, word in enumerate(words[:in_stripes]):
            lanes[i % 4] = _rotated(lanes[i % 4] + word * _P2, 13) * _P1
        state = functools.reduce(operator.add, map(_rotated, lanes, (1, 7, 12, 18)))
    state += np.uint32(4 * len(words))
    for word in words[in_stripes:]:
        state = _rotated(state + word * _P3, 17) * _P4
    state = (state ^ (state >> 15)) * _P2
    state = (state ^ (state >> 13)) * _P3
    return state ^ (state >> 16)
