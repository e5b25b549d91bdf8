"""Turns a column of lists into ids and offsets."""

import itertools
from typing import Any

import jax
import numpy as np

from jax_aclnn._core import arguments, columns
from jax_aclnn._keys.encoding import keys_of
from jax_aclnn._keys.hashing import ALL_ONES

_OP = "Ragged.from_lists"
_MOST_SHARDS = 2**20
_MOST_PADDING = 2**28  # This counts the padded places of all the shards.


def ragged_arrays(
    column: Any, size: int | None, weights: Any, shards: int | None, keys: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The ids, the offsets and the weights of a `Ragged`."""
    shards = None if shards is None else _as_shards(shards)
    if columns.is_from("scipy.sparse", column, "sparray", "spmatrix"):
        if weights is not None or column.ndim != 2:
            raise ValueError(f"{_OP}: a sparse matrix must be 2-D, and its values are the weights")
        matrix = column.tocsr()
        values, weights = matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz]
        offsets = matrix.indptr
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
    column = columns.converted(column)
    if columns.is_arrow(column):
        if lists := columns.arrow_lists(column):
            return lists
        raise _not_lists(name, f"a column of {column.type}")
    if isinstance(column, np.ndarray | jax.Array) and column.ndim == 2:
        values, offsets = column.ravel(), np.arange(len(column) + 1) * column.shape[1]
        return columns.items_of(values) if np.ma.is_masked(values) else values, offsets
    if (
        isinstance(column, str | bytes | dict)
        or getattr(column, "ndim", 1) != 1
        or hasattr(column, "columns")
        or not np.iterable(column)
    ):
        raise _not_lists(name, f"a {type(column).__name__}")
    bags: list[Any] = [
        bag if type(bag) is list else _as_bag(name, i, bag) for i, bag in enumerate(column)
    ]
    offsets, filled = columns.offsets_of(list(map(len, bags))), [bag for bag in bags if len(bag)]
    # Joining arrays of different dtypes could turn integers into floats.
    if filled and all(type(bag) is np.ndarray and bag.dtype == filled[0].dtype for bag in filled):
        return np.concatenate(filled), offsets
    return list(itertools.chain.from_iterable(map(columns.items_of, filled))), offsets


def _as_bag(name: str, position: int, bag: Any) -> Any:
    if type(bag) is not np.ndarray:
        bag = columns.unwrapped(bag)
        if columns.is_null(bag):
            return ()
    is_single = isinstance(bag, str | bytes | bytearray | dict)
    if is_single or not hasattr(bag, "__len__") or getattr(bag, "ndim", 1) != 1:
        raise _not_lists(name, f"{bag!r} at position {position}")
    return bag


def _not_lists(name: str, got: str) -> TypeError:
    return TypeError(f"{_OP}: {name} must hold a list for each example, got {got}")


def _check_alike(offsets: np.ndarray, of_weights: np.ndarray) -> None:
    if len(offsets) != len(of_weights):
        raise ValueError(
            f"{_OP}: there are {len(offsets) - 1} lists of ids, "
            f"and {len(of_weights) - 1} of weights"
        )
    if (differ := offsets != of_weights).any():
        i = differ.argmax()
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


def _as_shards(shards: Any) -> int:
    if not 1 <= (shards := arguments.as_int(_OP, "shards", shards)) <= _MOST_SHARDS:
        raise ValueError(f"{_OP}: shards must be from 1 to 2**20, got {shards}")
    return shards


def _bags_per_shard(offsets: np.ndarray, shards: int) -> int:
    if (len(offsets) - 1) % shards:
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
    cuts = offsets[_bags_per_shard(offsets, count) * np.arange(count + 1)]
    lengths = np.diff(cuts)
    longest = int(lengths.max())
    size = longest if size is None else arguments.as_int(_OP, "size", size)
    if longest > size:
        whose = "the batch has" if shards is None else "a shard has"
        raise ValueError(f"{_OP}: {whose} {longest} ids, which is more than size={size}")
    if count * size - len(values) > _MOST_PADDING:
        raise ValueError(
            f"{_OP}: a batch may have at most 2**28 places of padding, but {count} x size={size} "
            f"places would hold only {len(values)} ids"
        )
    # Keys are padded with the missing key, so that a KeyMap gives the padding no id.
    padding = ALL_ONES if values.ndim == 2 else 0
    padded = np.full((count, size, *values.shape[1:]), padding, values.dtype)
    for shard in np.flatnonzero(lengths):
        padded[shard, : lengths[shard]] = values[cuts[shard] : cuts[shard + 1]]
    return padded[0] if shards is None else padded
