"""Copies ranges of rows between arrays, however each is sharded, a few MiB at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._backends.placement import computing_on
from jax_aclnn._ops.embedding import index_copy

_CHUNK_BYTES = 4 << 20


class RowCopy(NamedTuple):
    source: Any  # An array of JAX or of NumPy.
    first_source_row: int
    first_row: int
    rows: int


def with_rows_copied(op: str, start: Any, copies: Sequence[RowCopy]) -> Any:
    """A new array like `start`, with those rows replaced. Each device builds only its own shard."""
    if not isinstance(start, Array):
        result = np.array(start)
        for copy in copies:
            result[copy.first_row : copy.first_row + copy.rows] = _rows(
                op, copy.source, copy.first_source_row, copy.rows
            )
        return result
    shards = [
        _shard_with_rows(op, shard, start.shape, copies) for shard in start.addressable_shards
    ]
    if not start.committed:
        return shards[0]
    return jax.make_array_from_single_device_arrays(start.shape, start.sharding, shards)


@jax.jit(donate_argnums=0)
def _written(shard: Array, ids: Array, rows: Array) -> Array:
    return index_copy(shard, 0, ids, rows, out_of_range="ignore")


def _shard_with_rows(
    op: str, shard: Any, shape: tuple[int, ...], copies: Sequence[RowCopy]
) -> Array:
    first, end, _ = shard.index[0].indices(shape[0])
    with computing_on(shard.device):
        result = jnp.copy(shard.data)
        # Every chunk has this many rows, so that one program writes them all.
        size = min(end - first, max(_CHUNK_BYTES * len(result) // max(result.nbytes, 1), 1))
        for start, parts in _by_chunk(copies, first, end, size).items():
            chunk, ids = np.zeros((size, *result.shape[1:]), result.dtype), np.full(size, -1)
            for part in parts:
                places = np.arange(part.rows) + part.first_row
                rows = _rows(op, part.source, part.first_source_row, part.rows)
                chunk[places - start] = rows[(slice(None), *shard.index[1:])]
                ids[places - start] = places - first
            # Without the wait, the chunks would queue up in memory.
            result = _written(result, ids, chunk).block_until_ready()
    return result


def _by_chunk(
    copies: Sequence[RowCopy], first: int, end: int, size: int
) -> dict[int, list[RowCopy]]:
    """The first row of each chunk from `first` to `end`, and the parts of the copies inside it."""
    chunks: dict[int, list[RowCopy]] = {}
    for copy in copies:
        row, last = max(first, copy.first_row), min(end, copy.first_row + copy.rows)
        while row < last:
            start = row - (row - first) % size
            count = min(start + size, last) - row
            source_row = copy.first_source_row + row - copy.first_row
            chunks.setdefault(start, []).append(RowCopy(copy.source, source_row, row, count))
            row += count
    return chunks


def _rows(op: str, source: Any, first: int, count: int) -> np.ndarray:
    """Those rows of `source`, on the host."""
    if not isinstance(source, Array):
        return np.asarray(source)[first : first + count]
    rows, filled = np.empty((count, *source.shape[1:]), source.dtype), 0
    for shard in {str(each.index): each for each in source.addressable_shards}.values():
        begin, end, _ = shard.index[0].indices(len(source))
        low, high = max(begin, first), min(end, first + count)
        if low < high:
            part = _fetched(shard.data, slice(low - begin, high - begin))
            rows[(slice(low - first, high - first), *shard.index[1:])] = part
            filled += part.size
    if filled < rows.size:
        raise ValueError(
            f"{op}: some rows must move from another process. Restore the old tree as NumPy "
            "arrays in each process, and migrate that."
        )
    return rows


def _fetched(shard: Array, rows: slice) -> np.ndarray:
    if _is_host_memory(shard.device):
        return np.asarray(shard)[rows]
    # JAX would keep the host's copy of a whole shard for as long as the shard lives.
    with computing_on(shard.device):
        return np.asarray(shard[rows])


def _is_host_memory(device: Any) -> bool:
    return bool(device.platform == "cpu")
