"""Turns columns of integers and strings into keys, on the host. This is a stored format."""

import decimal
import itertools
import numbers
import reprlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from xxhash import xxh3_64_intdigest

from jax_aclnn._core import columns

_MISSING = 2**64 - 1
_MOST_AXES = 32
_TEXTS = (str, bytes, bytearray, memoryview, uuid.UUID, np.void)
_INTEGERS = (numbers.Integral, np.bool_, decimal.Decimal)


def encode(column: Any) -> np.ndarray:
    """The key of each integer, string or bytes object, as `uint32[..., 2]`. It runs on the host.

    An integer is its own key, in two's complement. A string's key is the XXH3-64 of its UTF-8
    bytes, and a UUID's is that of its 16 bytes. A null gives the missing key, which is that of -1.

    Args:
        column: Of any shape, from Python, NumPy, pandas, Arrow or polars. Floats and times are
            refused, and so is a column that holds both integers and strings.

    >>> ja.keys.encode([7, 2**32 + 7, None]).tolist()
    [[7, 0], [7, 1], [4294967295, 4294967295]]
    """
    return keys_of("keys.encode", column)


def keys_of(op: str, column: Any) -> np.ndarray:
    bits = _bits(op, column)
    return np.ascontiguousarray(bits, "<u8").view("<u4").reshape(*bits.shape, 2)


def _bits(op: str, column: Any) -> np.ndarray:
    """Returns the keys as a new array of uint64."""
    column = columns.converted(column)
    if parts := columns.columns_of(column):
        return np.stack([_bits(op, part) for part in parts], 1)
    if coded := columns.coded(column):
        values, places = coded
        return np.append(_bits(op, values), np.uint64(_MISSING))[places]
    if split := columns.without_nulls(column):
        values, nulls = split
        if (known := _of_array(op, values)).ndim > 1:
            raise _refusal(op, "lists")
        if not nulls.any():
            return known.reshape(nulls.shape)
        bits = np.full(nulls.shape, _MISSING, "uint64")
        bits[~nulls] = known
        return bits
    if hasattr(column, "__array__") and not isinstance(column, (*_TEXTS, jax.core.Tracer)):
        return _of_array(op, np.asarray(column))
    return _of_lists(op, column)


def _of_lists(op: str, column: Any) -> np.ndarray:
    """NumPy would misread nested lists: it makes integers of times, and of a buffer's bytes."""
    items: list[Any] = [column]
    shape: list[int] = []
    while items and _is_row(columns.unwrapped(items[0])) and len(shape) < _MOST_AXES:
        are_lists = set(map(type, items)) == {list}
        rows = items if are_lists else list(map(columns.unwrapped, items))
        if not (are_lists or all(map(_is_row, rows))) or len(set(map(len, rows))) > 1:
            raise _refusal(op, "lists")
        if all(type(row) is np.ndarray and row.dtype == rows[0].dtype for row in rows):
            return _of_array(op, _stacked(op, rows, shape))
        if not are_lists and any(map(columns.is_frame, rows)):
            return _stacked(op, [_bits(op, row) for row in rows], shape)
        shape.append(len(rows[0]))
        parts = rows if are_lists else list(map(columns.items_of, rows))
        items = list(parts[0] if len(parts) == 1 else itertools.chain.from_iterable(parts))
    return _of_items(op, items, shape)


def _stacked(op: str, arrays: list[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    if len({array.shape for array in arrays}) > 1:
        raise _refusal(op, "lists")
    return np.stack(arrays).reshape(*shape, *arrays[0].shape)


def _is_row(item: Any) -> bool:
    is_sequence = hasattr(item, "__len__") and hasattr(item, "__getitem__")
    is_single = isinstance(item, (*_TEXTS, Mapping, jax.core.Tracer))
    return is_sequence and not is_single and getattr(item, "ndim", 1) > 0


def _of_array(op: str, values: np.ndarray) -> np.ndarray:
    if values.size == 0:
        return np.zeros(values.shape, "uint64")
    if values.dtype.kind in "biu":
        return values.astype("uint64")
    is_raw = values.dtype.type is np.void and values.dtype.names is None
    if values.dtype.kind not in "OSUT" and not is_raw:
        raise _refusal(op, f"values of {values.dtype}")
    return _of_items(op, values.ravel().tolist(), values.shape)


def _of_items(op: str, items: list[Any], shape: Sequence[int]) -> np.ndarray:
    try:
        return np.fromiter(_of_strings(items), "uint64", len(items)).reshape(shape)
    except (TypeError, ValueError):  # They are not all strings.
        kinds = set(map(type, items))
    if not all(issubclass(kind, (*_TEXTS, *_INTEGERS, float, type(None))) for kind in kinds):
        items = list(map(_unwrapped, items))
        kinds = set(map(type, items))
    if _is_mix(kinds):
        _check_each_column(op, items, shape[-1] if len(shape) > 1 else 1)
    encoders = {kind: _encoder(kind) for kind in kinds}
    bits = (encoders[type(item)](op, item) for item in items)
    return np.fromiter(bits, "uint64", len(items)).reshape(shape)


def _unwrapped(item: Any) -> Any:
    """Returns the value inside an Arrow scalar, or inside an array that has no axes."""
    if isinstance(item, np.ndarray | jax.Array) and not isinstance(item, jax.core.Tracer):
        return None if item is np.ma.masked else np.asarray(item)[()]
    return columns.unwrapped(item)


def _is_mix(kinds: set[type]) -> bool:
    return all(any(issubclass(kind, each) for kind in kinds) for each in (_TEXTS, _INTEGERS))


def _check_each_column(op: str, items: list[Any], count: int) -> None:
    """The rows of a table may hold both integers and strings, but no one column may."""
    for column in (items[i::count] for i in range(count)):
        if _is_mix(set(map(type, column))):
            text, number = (
                reprlib.repr(next(item for item in column if isinstance(item, kinds)))
                for kinds in (_TEXTS, _INTEGERS)
            )
            raise TypeError(
                f"{op}: a column holds a mix of integers and strings, such as {number} and {text}. "
                "7 and '7' have different keys, so convert them all to one type. If the column "
                "comes from a CSV file, read it again with a dtype."
            )


def _of_strings(items: list[Any]) -> Iterator[int]:
    """Remembering a string is faster than hashing it again, if a sample shows that many repeat."""
    sample = items[:: len(items) // 1000 + 1]
    if len(set(sample)) > len(sample) / 4:
        return map(xxh3_64_intdigest, map(str.encode, items))
    return map(_KnownStrings().__getitem__, items)


class _KnownStrings(dict[str, int]):
    def __missing__(self, text: str) -> int:
        bits = self[text] = xxh3_64_intdigest(str.encode(text))
        return bits


def _encoder(kind: type) -> Callable[[str, Any], int]:
    """Returns the function that gives the key of an item of this type."""
    if issubclass(kind, str):
        return lambda _, item: xxh3_64_intdigest(str.encode(item))
    if issubclass(kind, uuid.UUID):
        return lambda _, item: xxh3_64_intdigest(item.bytes)
    if issubclass(kind, _TEXTS):
        return _of_buffer
    if issubclass(kind, decimal.Decimal):
        return _of_decimal
    # NumPy counts a duration as an integer.
    is_integer = issubclass(kind, _INTEGERS) and not issubclass(kind, np.timedelta64)
    return _of_integer if is_integer else _of_null


def _of_buffer(op: str, item: Any) -> int:
    if isinstance(item, np.void) and item.dtype.names is not None:
        raise _refusal(op, f"values of {item.dtype}")
    return xxh3_64_intdigest(item if isinstance(item, bytes) else bytes(memoryview(item)))


def _of_decimal(op: str, item: decimal.Decimal) -> int:
    if not item.is_finite() or int(item.as_tuple().exponent) < 0:
        raise _refusal(op, repr(item))
    if item.adjusted() > 20 and item:  # `int` would write out every digit of a huge exponent.
        raise ValueError(f"{op}: the integer {item} does not fit in 64 bits")
    return _of_integer(op, item)


def _of_integer(op: str, item: Any) -> int:
    if not -(2**63) <= (value := int(item)) < 2**64:
        raise ValueError(
            f"{op}: the integer {item} does not fit in 64 bits. Convert the column to strings."
        )
    return value % 2**64


def _of_null(op: str, item: Any) -> int:
    if columns.is_null(item):
        return _MISSING
    if isinstance(item, jax.core.Tracer):
        raise TypeError(f"{op}: it runs on the host. Under jit, use ja.keys.from_ids.")
    raise _refusal(op, "lists" if _is_row(item) else repr(item)[:100])


def _refusal(op: str, got: str) -> TypeError:
    remedy = (
        "For a column of lists, use ja.Ragged.from_lists(column, keys=True)."
        if got == "lists"
        else "Convert it first. If nulls have made floats of integers, read the column again "
        "with a nullable integer dtype, because a float cannot hold every id."
    )
    return TypeError(f"{op}: keys are made of integers, strings or bytes, got {got}. {remedy}")
