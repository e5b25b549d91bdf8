"""Turns columns of integers and strings into keys, on the host. This is a stored format."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from xxhash import xxh3_64_intdigest

from jax_aclnn._core.columns import is_from, is_null

_MISSING = 2**64 - 1


def encode(column: Any) -> np.ndarray:
    """The key of each integer, string or bytes object, as `uint32[..., 2]`. It runs on the host.

    An integer is its own key, in two's complement. A string's key is the XXH3-64 of its UTF-8
    bytes. A null gives the missing key, which is that of -1.

    Args:
        column: Of any shape, from Python, NumPy, pandas, Arrow or polars. Floats are refused.

    >>> ja.keys.encode([7, 2**32 + 7, None]).tolist()
    [[7, 0], [7, 1], [4294967295, 4294967295]]
    """
    return keys_of("keys.encode", column)


def keys_of(op: str, column: Any) -> np.ndarray:
    bits = _bits(op, column)
    return np.ascontiguousarray(bits, "<u8").view("<u4").reshape(*bits.shape, 2)


def _bits(op: str, column: Any) -> np.ndarray:
    """A new array of uint64. Nulls are taken out first, because they would make integers floats."""
    if parts := _columns_of(column):
        return np.stack([_bits(op, part) for part in parts], 1)
    if is_from("pandas", column, "Series", "Index"):
        column = column.array
    if is_from("pandas.api.extensions", column, "ExtensionArray"):
        if hasattr(column, "categories"):
            return np.append(_bits(op, column.categories), np.uint64(_MISSING))[column.codes]
        nulls = np.asarray(column.isna())
        return _around(op, nulls, column[~nulls] if nulls.any() else column)
    if is_from("pyarrow", column, "Array", "ChunkedArray"):
        return _of_arrow(op, column)
    if is_from("polars", column, "Series"):
        return _around(op, column.is_null().to_numpy(), column.drop_nulls().to_numpy())
    if isinstance(column, np.ma.MaskedArray):
        return _around(op, np.ma.getmaskarray(column), column.compressed())
    if any(isinstance(x, jax.core.Tracer) for x in _first_items(column)):
        raise TypeError(f"{op}: it runs on the host. Under jit, use ja.keys.from_ids.")
    first = next(iter(_first_items(column)), None)
    if isinstance(column, bytearray):  # NumPy would read it as integers.
        column = bytes(column)
    elif first is not column and isinstance(first, bytearray | np.ndarray):
        parts = [_bits(op, part) for part in column]
        if len({part.shape for part in parts}) > 1:
            raise _refusal(op, "lists")
        return np.stack(parts)
    # NumPy would give a list one dtype, and so turn its numbers into floats or strings.
    return _of_array(op, np.asarray(column, None if hasattr(column, "dtype") else object))


def _of_arrow(op: str, column: Any) -> np.ndarray:
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        if isinstance(column, pa.ChunkedArray):
            return np.concatenate([np.zeros(0, "uint64"), *(_bits(op, x) for x in column.chunks)])
        codes = column.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return np.append(_bits(op, column.dictionary), np.uint64(_MISSING))[codes]
    if column.type in (pa.string_view(), pa.binary_view()):  # Arrow cannot filter these.
        column = column.cast(pa.large_binary())
    nulls = np.asarray(column.is_null(), bool)
    return _around(op, nulls, column.drop_null() if nulls.any() else column)


def _columns_of(frame: Any) -> list[Any]:
    """Of a data frame, or of a column whose type is a list of fixed size. Otherwise none."""
    if is_from("polars", frame, "Series") and is_from("polars", frame.dtype, "Array"):
        return [frame.arr.get(i) for i in range(frame.dtype.size)]
    if is_from("pyarrow", getattr(frame, "type", None), "FixedSizeListType"):
        from pyarrow.compute import list_element

        return [list_element(frame, i) for i in range(frame.type.list_size)]
    if is_from("pandas", frame, "DataFrame"):
        return [column for _, column in frame.items()]
    if is_from("polars", frame, "DataFrame"):
        return frame.get_columns()
    return frame.columns if is_from("pyarrow", frame, "Table", "RecordBatch") else []


def _first_items(column: Any) -> Any:
    return column[:1] if isinstance(column, list | tuple) else [column]


def _around(op: str, nulls: np.ndarray, others: Any) -> np.ndarray:
    bits, values = np.full(nulls.shape, _MISSING, "uint64"), _of_array(op, np.asarray(others))
    if values.ndim > 1:
        raise _refusal(op, "lists")
    bits[~nulls] = values
    return bits


def _of_array(op: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biu" or values.size == 0:
        return values.astype("uint64")
    if values.dtype.kind not in "OSUT":
        raise _refusal(op, f"values of {values.dtype}")
    items = values.ravel().tolist()
    try:
        bits = np.fromiter(_of_strings(items), "uint64", len(items))
    except TypeError:  # They are not all strings.
        bits = np.fromiter((_of_item(op, item) for item in items), "uint64", len(items))
    return bits.reshape(values.shape)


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


def _of_item(op: str, item: Any) -> int:
    if isinstance(item, str | bytes | bytearray):
        return xxh3_64_intdigest(item.encode() if isinstance(item, str) else item)
    if isinstance(item, int | numbers.Integral | np.bool_):
        if not -(2**63) <= int(item) < 2**64:
            raise ValueError(f"{op}: the integer {item} does not fit in 64 bits")
        return int(item) % 2**64
    if is_null(item):
        return _MISSING
    if isinstance(item, np.ndarray | jax.Array) and item.ndim == 0:
        return _of_item(op, item.item())
    raise _refusal(op, "lists" if isinstance(item, list | tuple | np.ndarray) else repr(item))


def _refusal(op: str, got: str) -> TypeError:
    remedy = (
        "For a column of lists, use ja.Ragged.from_lists(column, keys=True)."
        if got == "lists"
        else "Convert it first. If nulls have made floats of integers, read the column again "
        "with a nullable integer dtype, because a float cannot hold every id."
    )
    return TypeError(f"{op}: keys are made of integers, strings or bytes, got {got}. {remedy}")
