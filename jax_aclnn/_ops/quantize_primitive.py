"""The primitive that packs rows of floats [..., width] into the bytes of a `QuantizedTable`.

Its second result has a `Fault` for each row. The bytes of a row with a fault mean nothing.
"""

import dataclasses
import enum

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.partition import Result, Signature, labels
from jax_aclnn._core.primitive import Operands, Params, Primitive, Tangents

# By the bits of a code: the dtype of the scale and of the bias.
FACTORS: dict[int, np.dtype] = {8: np.dtype("<f4"), 4: np.dtype("<f2")}

_SIGN, _HIDDEN_BIT = np.uint32(1 << 31), np.uint32(1 << 23)  # These are bits of a float32.


class Fault(enum.IntEnum):
    """The same numbers as `RowFault` in `cpp/core/enums.h`."""

    NONE = 0
    NOT_FINITE = 1
    PAST_THE_RANGE = 2  # The scale or the bias does not fit its dtype.


def row_bytes(width: int, bits: int) -> int:
    return width * bits // 8 + 2 * FACTORS[bits].itemsize


@dataclasses.dataclass(frozen=True)
class Rows(Operands):
    rows: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeParams(Params):
    bits: int

    def attributes(self) -> dict[str, int | str]:
        return {"bits": self.bits}


class Quantize(Primitive[Rows, QuantizeParams]):
    name = "quantize"
    operands = Rows
    multiple_results = True

    def signature(self, x: Rows, p: QuantizeParams) -> Signature:
        *shape, width = x.rows.shape
        names = labels("row", len(shape))
        data = Result("data", (*shape, row_bytes(width, p.bits)), np.dtype("uint8"), (*names, None))
        faults = Result("faults", tuple(shape), np.dtype("int32"), names)
        return Signature({"rows": data.labels}, [data, faults])

    def portable(self, x: Rows, p: QuantizeParams) -> list[Array]:
        rows = _as_float32(x.rows)
        codes, scale, bias = (_in_bytes if p.bits == 8 else _in_nibbles)(rows, *_extremes(rows))
        fits = (jnp.isfinite(_widened(scale)) & jnp.isfinite(_widened(bias)))[..., 0]
        faults = jnp.where(fits, np.int32(Fault.NONE), np.int32(Fault.PAST_THE_RANGE))
        faults = jnp.where(jnp.isfinite(x.rows).all(-1), faults, np.int32(Fault.NOT_FINITE))
        return [jnp.concatenate([codes, *_bytes_of(scale), *_bytes_of(bias)], -1), faults]

    def jvp(self, x: Rows, dx: Tangents, p: QuantizeParams) -> tuple[list[Array], list[None]]:
        return self(x, p), [None, None]


quantize_p = Quantize()

# The portable form must give PyTorch's bytes. But XLA flushes subnormal numbers to zero, may
# multiply by a reciprocal in place of a division, and may skip a rounding to float16. So the steps
# that any of these would change work on the bits of the floats.


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, "uint32")


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, "float32")


def _bytes_of(factor: Array) -> list[Array]:
    """Little-endian. A bitcast to bytes would fail in an export with a symbolic size."""
    size = 8 * factor.dtype.itemsize
    bits = lax.bitcast_convert_type(factor, f"uint{size}")
    return [(bits >> shift).astype("uint8") for shift in range(0, size, 8)]


def _as_float32(rows: Array) -> Array:
    narrow = rows.astype("float32")
    if rows.dtype != np.float64:
        return narrow
    subnormal = jnp.rint(abs(rows) * 2.0**149).astype("uint32") | (_bits(narrow) & _SIGN)
    return _float(jnp.where(abs(rows) < 2.0**-126, subnormal, _bits(narrow)))


def _extremes(rows: Array) -> list[Array]:
    """The first least and the first greatest value of each row. The two zeros count as equal."""
    size = (_bits(rows) & ~_SIGN).astype("int32")
    keys = jnp.where(_bits(rows) >= _SIGN, -size, size)
    places = (find(keys, -1, keepdims=True) for find in (jnp.argmin, jnp.argmax))
    return [_float(jnp.take_along_axis(_bits(rows), place, -1)) for place in places]


def _divided(a: Array | float, b: Array | float, shift: Array | int = 0) -> Array:
    """`a / b / 2**shift` in float32, rounded to the nearest, by long division of integers.

    `b` is positive. Neither operand is subnormal, but the result may be.
    """
    a_bits, b_bits = (_bits(jnp.asarray(each, "float32")) for each in (a, b))
    size = a_bits & ~_SIGN
    top, bottom = ((each % _HIDDEN_BIT) | _HIDDEN_BIT for each in (size, b_bits))
    exponent = (size >> 23).astype("int32") - (b_bits >> 23).astype("int32") + 127 - shift
    exponent = jnp.where(top < bottom, exponent - 1, exponent)
    quotient, rest = jnp.ones_like(top), jnp.where(top < bottom, 2 * top, top) - bottom
    for _ in range(3):
        quotient, rest = (quotient << 8) + (rest << 8) // bottom, (rest << 8) % bottom
    # It has the 24 bits that a normal result keeps, one to round by, and one for all that follow.
    digits = 2 * quotient + (rest != 0).astype("uint32")
    dropped = jnp.clip(3 - exponent, 2, 28).astype("uint32")
    rounded = (digits + (1 << (dropped - 1)) - 1 + ((digits >> dropped) & 1)) >> dropped
    result = (jnp.maximum(exponent - 1, 0).astype("uint32") << 23) + rounded
    is_kept = (size == 0) | ~jnp.isfinite(_float(a_bits))
    return _float(jnp.where(is_kept, a_bits, result | (a_bits & _SIGN)))


def _magnified(x: Array) -> Array:
    """`x * 2**64`, also for a subnormal `x`."""
    size = _bits(x) & ~_SIGN
    subnormal = _float(_bits(size.astype("float32") * 2.0**-85) | (_bits(x) & _SIGN))
    return jnp.where(size < _HIDDEN_BIT, subnormal, _float(_bits(x) + np.uint32(64 << 23)))


def _in_bytes(rows: Array, least: Array, greatest: Array) -> tuple[Array, Array, Array]:
    span = greatest - least
    is_tiny = jnp.maximum(abs(least), abs(greatest)) < 2.0**-64
    exact = jnp.where(is_tiny, _magnified(greatest) - _magnified(least), span)
    scale = _divided(exact, 255, 64 * is_tiny.astype("int32"))
    return jnp.rint((rows - least) * _divided(255, span + 1e-8)).astype("uint8"), scale, least


def _widened(factor: Array) -> Array:
    """The float32 value of a scale or a bias. XLA cannot cancel this against a rounding."""
    if factor.dtype == np.float32:
        return factor
    bits = lax.bitcast_convert_type(factor, "uint16").astype("uint32")
    size = bits & 0x7FFF
    normal = jnp.where(size < 0x7C00, _float((size << 13) + (112 << 23)), np.inf)
    magnitude = jnp.where(size < 0x400, size.astype("float32") * 2.0**-24, normal)
    return _float(_bits(magnitude) | (bits >> 15 << 31))


def _in_nibbles(rows: Array, least: Array, greatest: Array) -> tuple[Array, Array, Array]:
    bias = least.astype("float16")
    scale = _divided(greatest - _widened(bias), 15).astype("float16")
    scale = jnp.where(_widened(scale) == 0, 1, scale)
    inverse = jnp.copysign(_divided(1, abs(_widened(scale))), _widened(scale))
    codes = jnp.rint((rows - _widened(bias)) * inverse).clip(0, 15).astype("uint8")
    pairs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // 2, 2)
    return pairs[..., 0] | (pairs[..., 1] << 4), scale, bias
