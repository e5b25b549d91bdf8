"""Takes apart the columns of pandas, Arrow and polars. No other module knows their types.

A column becomes an Arrow array wherever it can, so Arrow's cases are the only ones to handle.
pyarrow is imported only for such a column, and the other two libraries never are.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_from(library: str, x: Any, *kinds: str) -> bool:
    """A library that has not been imported cannot have made `x`."""
    module = sys.modules.get(library)
    return module is not None and isinstance(x, tuple(getattr(module, kind) for kind in kinds))


def is_null(item: Any) -> bool:
    """Whether `item` is None, NaN, or pandas's NA."""
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    return item is None or item is missing or (isinstance(item, float) and item != item)


def is_arrow(column: Any) -> bool:
    return is_from("pyarrow", column, "Array", "ChunkedArray")


def converted(column: Any) -> Any:
    """A column of any of the three libraries, in the form that the functions below take.

    That is an Arrow array, or else what pandas holds in NumPy, or Python's own objects.
    Anything that is not such a column is returned as it is.
    """
    if is_from("pandas", column, "Series", "Index"):
        column = column.array
    if _is_of_pandas(column) and _fits_arrow(column):
        column = column.__arrow_array__()
    elif is_from("polars", column, "Series"):
        if column.dtype.is_object() or "Int128" in str(column.dtype):  # Arrow has neither.
            items = column.to_list()
            return items if is_from("polars", column.dtype, "Array") else _objects(items)
        column = column.to_arrow()
    return _simplified(column) if is_arrow(column) else column


def _is_of_pandas(column: Any) -> bool:
    return is_from("pandas.api.extensions", column, "ExtensionArray")


def _fits_arrow(column: Any) -> bool:
    """Strings that Python holds are left there, because Arrow would copy each of them."""
    return hasattr(column, "__arrow_array__") and getattr(column.dtype, "storage", "") != "python"


def _objects(items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _simplified(column: Any) -> Any:
    """Replaces the Arrow types that Arrow cannot filter, or that NumPy cannot read."""
    import pyarrow as pa

    kind = column.type
    if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1:
        column = column.chunk(0)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "pandas.period":  # Its storage would pass for integers.
            return column.to_pandas().array
        return _simplified(column.cast(kind.storage_type))
    if kind in (pa.string_view(), pa.binary_view()):
        return column.cast(pa.large_string() if kind == pa.string_view() else pa.large_binary())
    if pa.types.is_decimal(kind) and kind.scale == 0:
        with contextlib.suppress(pa.ArrowInvalid):  # A value lies outside int64.
            return column.cast(pa.decimal256(76)).cast(pa.int64())
    if pa.types.is_decimal(kind) or pa.types.is_union(kind):
        return _objects(column.to_pylist())
    return column


def is_frame(x: Any) -> bool:
    is_table = is_from("pyarrow", x, "Table", "RecordBatch")
    return is_table or is_from("pandas", x, "DataFrame") or is_from("polars", x, "DataFrame")


def columns_of(frame: Any) -> list[Any]:
    """The columns of a data frame, or of Arrow's lists of a fixed size. Anything else has none."""
    if is_arrow(frame) and is_from("pyarrow", frame.type, "FixedSizeListType"):
        from pyarrow.compute import list_element

        return [list_element(frame, i) for i in range(frame.type.list_size)]
    if is_from("pandas", frame, "DataFrame"):
        return [column for _, column in frame.items()]
    if is_from("polars", frame, "DataFrame"):
        return frame.get_columns()
    return frame.columns if is_frame(frame) else []


def coded(column: Any) -> tuple[Any, np.ndarray] | None:
    """The values of a categorical or run-end encoded column, and each row's place among them.

    The place of a null may be -1. Any other column gives None.
    """
    if is_from("pandas", column, "Categorical"):
        return column.categories, column.codes
    if not (is_arrow(column) and hasattr(column.type, "value_type")) or _has_lists(column):
        return None
    import pyarrow as pa

    values, places, count = [], [np.zeros(0, "int64")], 0
    for chunk in getattr(column, "chunks", [column]):
        if pa.types.is_dictionary(column.type):
            values.append(chunk.dictionary)
            own = chunk.indices.cast(pa.int64()).fill_null(-1 - count).to_numpy()
        else:
            values.append(chunk.values)
            own = np.searchsorted(chunk.run_ends, chunk.offset + np.arange(len(chunk)), "right")
        places.append(own + count if count else own)
        count += len(values[-1])
    joined = places[1] if len(places) == 2 else np.concatenate(places)
    return pa.chunked_array(values, column.type.value_type), joined


def without_nulls(column: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The values that are not null, and a mask of the nulls, if the column keeps them apart.

    NumPy would turn the integers beside a null into floats.
    """
    if isinstance(column, np.ma.MaskedArray):
        return column.compressed(), np.ma.getmaskarray(column)
    if not (is_arrow(column) or _is_of_pandas(column)):
        return None
    nulls = np.asarray(column.is_null() if is_arrow(column) else column.isna(), bool)
    if nulls.any():
        column = column.drop_null() if is_arrow(column) else column[~nulls]
    return np.asarray(column), nulls


def _has_lists(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def arrow_lists(column: Any) -> tuple[Any, np.ndarray] | None:
    """The values of an Arrow column of lists, end to end, and the offsets of the lists.

    A null is an empty list. A column that holds something else gives None.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.null_count == len(column) and not _has_lists(column):
        return [], np.zeros(len(column) + 1, "int64")
    if parts := coded(column):
        return arrow_lists(parts[0].take(pa.array(parts[1], mask=parts[1] < 0)))
    if not _has_lists(column):
        return None
    if isinstance(column, pa.ListArray | pa.LargeListArray) and column.null_count == 0:
        offsets = column.offsets.to_numpy()
        return _simplified(column.flatten()), offsets - offsets[0] if offsets[0] else offsets
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return _simplified(pc.list_flatten(column)), offsets_of(lengths)


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, "int64")
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def items_of(row: Any) -> Sequence[Any]:
    """The items of a list or an array. A masked one is None, and a time stays a time."""
    if isinstance(row, np.ndarray) and row.dtype.kind in "mM":  # `tolist` can give integers.
        return list(row)
    return row.tolist() if hasattr(row, "tolist") else row


def unwrapped(item: Any) -> Any:
    """The Python value of an Arrow scalar. Any other item is returned as it is."""
    return item.as_py() if is_from("pyarrow", item, "Scalar") else item
