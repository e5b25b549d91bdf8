"""Tables of 8-bit or 4-bit rows, in the bytes of PyTorch's prepack. They are a stored format.

A row is its codes, then a scale and a bias, little-endian, and a value is `code * scale + bias`.
"""

import dataclasses
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import positions_along, whole_along
from jax_aclnn._core.bounds import checked, fill_where
from jax_aclnn._core.faults import bad_row
from jax_aclnn._ops.quantize_primitive import (
    FACTORS,
    Fault,
    QuantizeParams,
    Rows,
    quantize_p,
    row_bytes,
)


def width_of(packed_width: int, bits: int) -> int:
    return (packed_width - row_bytes(0, bits)) * (8 // bits)


def decoded(rows: Array, bits: int) -> Array:
    """The float32 values of packed rows, which lie along the last axis."""
    kind, leading = FACTORS[bits], rows.shape[:-1]
    codes, factors = jnp.split(whole_along(rows, -1), [rows.shape[-1] - 2 * kind.itemsize], -1)
    factors = lax.bitcast_convert_type(factors.reshape(*leading, 2, kind.itemsize), kind)
    if bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(*leading, 2 * codes.shape[-1])
    scale, bias = jnp.split(factors.astype("float32"), 2, -1)
    return codes.astype("float32") * scale + bias


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTable:
    """A table for serving, from `quantize` or `from_packed`. It is a pytree of one array, `data`.

    `embedding`, `embedding_bag` and `TableSet.lookup` take it in place of an array, and return
    float32. It has no gradient.

    >>> ja.QuantizedTable.from_packed(ja.quantize([[0.0, 15.0]], 4).data, 4).dequantize().tolist()
    [[0.0, 15.0]]
    """

    data: Array  # Each row of the table is one row of uint8 here.
    bits: int = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        register_with_flax()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_with_flax()  # Unpickling skips `__post_init__`.

    def __repr__(self) -> str:
        # A tree map may have put anything in place of the bytes, such as a sharding.
        has_rows = len(getattr(self.data, "shape", ())) >= 2
        contents = f"shape={self.shape}" if has_rows else f"data={self.data!r}"
        return f"QuantizedTable({contents}, bits={self.bits})"

    @classmethod
    def from_packed(cls, data: ArrayInput, bits: int) -> "QuantizedTable":
        """Takes the bytes of PyTorch's `embedding_bag_{byte,4bit}_prepack`.

        >>> table = ja.QuantizedTable.from_packed(np.uint8([[0x21, 0, 0x3C, 0, 0]]), 4)
        >>> table.dequantize().tolist()
        [[1.0, 2.0]]
        """
        op = "QuantizedTable.from_packed"
        table = cls(arguments.as_array(op, "data", data), _as_bits(op, bits))
        check_packed(op, table)
        return table

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that the bytes stand for."""
        return (*self.data.shape[:-1], width_of(self.data.shape[-1], self.bits))

    def dequantize(self) -> Array:
        """The values, in float32."""
        _check_bytes("QuantizedTable.dequantize", self.data)
        return jax.jit(decoded, static_argnums=1)(self.data, self.bits)


def register_with_flax() -> None:
    """If Flax is loaded, tells `flax.serialization` of the class, since it ignores pytrees."""
    if "flax.serialization" in sys.modules:
        _register_with_loaded_flax()


@functools.cache
def _register_with_loaded_flax() -> None:
    from flax import serialization

    serialization.register_serialization_state(
        QuantizedTable,
        lambda table: {"data": table.data, "bits": table.bits},
        lambda _, state: QuantizedTable(state["data"], int(state["bits"])),
        override=True,
    )


def _check_bytes(op: str, data: Array) -> None:
    if data.dtype != np.uint8:
        raise TypeError(
            f"{op}: packed data must have the dtype uint8, got {data.dtype}. If a tree map cast "
            "it, make the map skip leaves that are not floats."
        )


def check_packed(op: str, table: QuantizedTable) -> None:
    data, least = table.data, row_bytes(0, _as_bits(op, table.bits))
    _check_bytes(op, data)
    if data.ndim != 2 or data.shape[1] <= least:
        raise ValueError(
            f"{op}: packed data must be 2-D, with codes and then {least} bytes of scale and bias "
            f"in each row, got shape {data.shape}"
        )


def _as_bits(op: str, bits: Any) -> int:
    if (bits := arguments.as_int(op, "bits", bits)) not in FACTORS:
        raise ValueError(f"{op}: bits must be 8 or 4, got {bits}")
    return bits


def quantize(table: ArrayInput, bits: int = 8) -> QuantizedTable:
    """Packs each row into 8-bit or 4-bit codes between its least and its greatest value.

    The bytes are those that PyTorch makes. At 4 bits the width must be even.

    A row that is not finite, or at 4 bits is past the range of float16, is an error that names the
    row. Under `jit` on a back end that cannot raise, such a row reads as NaN.

    >>> packed = ja.quantize([[0, 1, 2, 3, 4, 5, 6, 15]], bits=4)
    >>> bytes(np.asarray(packed.data)).hex(" ")
    '10 32 54 f6 00 3c 00 00'
    """
    op, bits = "quantize", _as_bits("quantize", bits)
    table = arguments.as_floats(op, "table", table)
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(f"{op}: table must be 2-D, with some columns, got shape {table.shape}")
    if bits == 4 and table.shape[1] % 2:
        raise ValueError(f"{op}: at 4 bits the width must be even, got {table.shape[1]}")
    if isinstance(table, jax.core.Tracer):
        return QuantizedTable(_packed(table, bits), bits)
    # A concrete table is packed now, even if it is a constant of a function that is being traced.
    with jax.core.eval_context():
        data, row, fault = _packed_with_first_fault(table, bits)
        if int(fault) != Fault.NONE:
            is_finite = int(fault) == Fault.PAST_THE_RANGE
            raise ValueError(f"{op}: {bad_row(str(int(row)), is_finite, bits)}")
    return QuantizedTable(data, bits)


def _params(bits: int) -> QuantizeParams:
    return QuantizeParams(op="quantize", backend=current_backend(), bits=bits)


@arguments.staged(1)
def _packed(table: Array, bits: int) -> Array:
    """Where nothing can raise, every byte of a bad row is 255. Its scale and bias are then NaN."""
    data, faults = quantize_p(Rows(table), p := _params(bits))
    return fill_where(checked("rows", faults, bits, 0, p.but(raises=True)) != 0, data)


@arguments.staged(1)
def _packed_with_first_fault(table: Array, bits: int) -> tuple[Array, Array, Array]:
    """The bytes, the first bad row and its fault, so that Python can raise on any back end."""
    data, faults = quantize_p(Rows(table), _params(bits))
    rows = positions_along(faults, 0, jax.dtypes.canonicalize_dtype(int))
    first = jnp.min(jnp.where(faults != 0, rows, len(table)), initial=len(table))
    return data, first, jnp.sum(jnp.where(rows == first, faults, 0))
