"""Turns a column of lists into ids and offsets. It imports only the column's own library."""

import itertools
import sys
from typing import Any

import jax
import numpy as np

from jax_aclnn._core import arguments
from jax_aclnn._core.columns import is_from, is_null
from jax_aclnn._keys.encoding import keys_of
from jax_aclnn._keys.hashing import ALL_ONES

_OP = "Ragged.from_lists"


def ragged_arrays(
    column: Any, size: int | None, weights: Any, shards: int | None, keys: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The ids, the offsets and the weights of a `Ragged`."""
    if is_from("scipy.sparse", column, "sparray", "spmatrix"):
        if weights is not None or column.ndim != 2:
            raise ValueError(f"{_OP}: a sparse matrix must be 2-D, and its values are the weights")
        matrix = column.tocsr()
        values, offsets, weights = (
            matrix.indices[: matrix.nnz],
            matrix.indptr,
            matrix.data[: matrix.nnz],
        )
    else:
        values, offsets = _flattened("column", column)
        if weights is not None:
            weights, cuts = _flattened("weights", weights)
            _check_alike(offsets, cuts)
    if offsets[-1] > np.iinfo("int32").max:
        raise ValueError(f"{_OP}: a batch must have fewer than 2**31 ids, got {offsets[-1]}")
    if weights is not None:
        weights = _padded(_as_weights(weights), offsets, size, shards)
    ids = _padded(_as_keys(values) if keys else _as_ids(values), offsets, size, shards)
    return ids, _in_shards(offsets.astype("int32"), shards), weights


def _flattened(name: str, column: Any) -> tuple[Any, np.ndarray]:
    """All the values in a form that NumPy reads, and the offsets of the lists."""
    if is_from("pandas", column, "Series") and hasattr(column.dtype, "pyarrow_dtype"):
        column = sys.modules["pyarrow"].array(column)
    if is_from("pyarrow", column, "Array", "ChunkedArray"):
        return _from_arrow(name, column)
    if is_from("polars", column, "Series"):
        return _from_polars(name, column)
    if isinstance(column, np.ndarray | jax.Array) and column.ndim == 2:
        values = column.ravel()  # As a list, a masked array has None for each masked entry.
        return values.tolist() if np.ma.is_masked(values) else values, np.arange(
            len(column) + 1
        ) * column.shape[1]
    if (
        isinstance(column, str | bytes | dict)
        or getattr(column, "ndim", 1) != 1
        or hasattr(column, "columns")
        or not np.iterable(column)
    ):
        raise _not_lists(name, f"a {type(column).__name__}")
    bags: list[Any] = [() if is_null(bag) else bag for bag in column]
    for i, bag in enumerate(bags):
        if (
            isinstance(bag, str | bytes | dict)
            or not hasattr(bag, "__len__")
            or getattr(bag, "ndim", 1) != 1
        ):
            raise _not_lists(name, f"{bag!r} at position {i}")
    offsets, filled = _offsets_of([len(bag) for bag in bags]), [bag for bag in bags if len(bag)]
    # Joining arrays of different dtypes could turn integers into floats.
    if filled and all(type(bag) is np.ndarray and bag.dtype == filled[0].dtype for bag in filled):
        return np.concatenate(filled), offsets
    return list(
        itertools.chain.from_iterable(
            bag.tolist() if hasattr(bag, "tolist") else bag for bag in filled
        )
    ), offsets


def _not_lists(name: str, got: str) -> TypeError:
    return TypeError(f"{_OP}: {name} must hold a list for each example, got {got}")


def _offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, "int64")
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _from_arrow(name: str, column: Any) -> tuple[Any, np.ndarray]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_null(column.type):
        return [], np.zeros(len(column) + 1, "int64")
    if not hasattr(column.type, "value_field"):
        raise _not_lists(name, f"a column of {column.type}")
    if isinstance(column, pa.ListArray | pa.LargeListArray) and column.null_count == 0:
        offsets = column.offsets.to_numpy()
        return column.flatten(), offsets - offsets[0] if offsets[0] else offsets
    return pc.list_flatten(column), _offsets_of(
        pc.list_value_length(column).fill_null(0).to_numpy()
    )


def _from_polars(name: str, column: Any) -> tuple[Any, np.ndarray]:
    import polars as pl

    if column.dtype in (pl.Null, pl.Object):
        return _flattened(name, column.to_list())
    if column.dtype not in (pl.List, pl.Array):
        raise _not_lists(name, f"a column of {column.dtype}")
    column = column.arr.to_list() if column.dtype == pl.Array else column
    lengths = column.list.len().fill_null(0)
    filled = column.filter(lengths > 0)
    return filled.explode() if len(filled) else [], _offsets_of(lengths.to_numpy())


def _check_alike(offsets: np.ndarray, of_weights: np.ndarray) -> None:
    if len(offsets) != len(of_weights):
        raise ValueError(
            f"{_OP}: there are {len(offsets) - 1} lists of ids, "
            f"and {len(of_weights) - 1} of weights"
        )
    for i in np.flatnonzero(offsets != of_weights)[:1]:
        raise ValueError(
            f"{_OP}: list {i - 1} has {offsets[i] - offsets[i - 1]} ids, "
            f"and {of_weights[i] - of_weights[i - 1]} weights"
        )


def _as_ids(values: Any) -> np.ndarray:
    """A copy in a dtype that `jit` will not cut."""
    ids = arguments.ids_on_host(_OP, "column", values if len(values) else _no_ids_like(values))
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise TypeError(
            f"{_OP}: the lists must hold integers, got {ids.dtype} of shape {ids.shape}"
        )
    return arguments.narrowed(_OP, "column", ids)


def _no_ids_like(values: Any) -> np.ndarray:
    """An empty batch has the dtype of the others, or `jit` would compile again."""
    empty = np.asarray(values)
    return empty if empty.dtype.kind in "iu" else np.zeros(0, "int32")


def _as_keys(values: Any) -> np.ndarray:
    keys = keys_of(_OP, values)
    if keys.ndim != 2:
        raise TypeError(f"{_OP}: the lists must hold integers, strings or bytes, got more lists")
    return keys


def _as_weights(values: Any) -> np.ndarray:
    weights = np.asarray(values if len(values) else [])
    if weights.dtype.kind not in "biufV" or weights.ndim != 1:
        raise TypeError(f"{_OP}: weights must be real numbers with no nulls, got {weights.dtype}")
    if np.isnan(weights).any():
        raise ValueError(f"{_OP}: weights must have no null or NaN. Fill them first.")
    return weights.astype(
        jax.dtypes.canonicalize_dtype("float64") if weights.dtype == np.float64 else "float32"
    )


def _bags_per_shard(offsets: np.ndarray, shards: int) -> int:
    if (shards := arguments.as_int(_OP, "shards", shards)) < 1 or (len(offsets) - 1) % shards:
        raise ValueError(
            f"{_OP}: a batch of {len(offsets) - 1} does not divide into {shards} shards"
        )
    return (len(offsets) - 1) // shards


def _in_shards(offsets: np.ndarray, shards: int | None) -> np.ndarray:
    if shards is None:
        return offsets
    bags = _bags_per_shard(offsets, shards)
    own = offsets[bags * np.arange(shards)[:, None] + np.arange(bags + 1)]
    return own - own[:, :1]


def _padded(
    values: np.ndarray, offsets: np.ndarray, size: int | None, shards: int | None
) -> np.ndarray:
    if size is None and shards is None:
        return values
    count = 1 if shards is None else shards
    parts = np.split(values, offsets[_bags_per_shard(offsets, count) * np.arange(1, count)])
    longest = max(map(len, parts))
    size = longest if size is None else arguments.as_int(_OP, "size", size)
    if longest > size:
        whose = "the batch has" if shards is None else "a shard has"
        raise ValueError(f"{_OP}: {whose} {longest} ids, which is more than size={size}")
    # Keys are padded with the missing key, so that a KeyMap gives the padding no id.
    padding = ALL_ONES if values.ndim == 2 else 0
    padded = np.full((count, size, *values.shape[1:]), padding, values.dtype)
    for row, part in zip(padded, parts, strict=True):
        row[: len(part)] = part
    return padded[0] if shards is None else padded
