"""The ops in plain NumPy, with the library's signatures. Valid shapes and dtypes are assumed.

Sums use `ufunc.at`, which applies its updates one by one in index order. Half types are widened
to float32 first and rounded once at the end.
"""

import ml_dtypes
import numpy as np


def _widen(x):
    """A C-ordered copy in the type that arithmetic on `x` uses."""
    is_half = x.dtype in (np.float16, ml_dtypes.bfloat16)
    return np.array(x, np.float32 if is_half else x.dtype, order="C")


def _multiply(a, b):
    """`a * b` with every real product rounded: NumPy's complex product may fuse multiply-adds."""
    if not np.iscomplexobj(a):
        return a * b
    product = np.empty(np.broadcast_shapes(a.shape, b.shape), a.dtype)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product


def _resolve(index, size, out_of_range):
    """The ids as int64, and a mask of those that are in range."""
    index = np.asarray(index)
    if index.dtype != np.uint64:
        index = index.astype(np.int64)
    if out_of_range == "wrap":
        index = index % size
    valid = (index >= 0) & (index < size)
    allowed = valid | (np.asarray(index) == -1) if out_of_range == "pad" else valid
    if out_of_range in ("raise", "pad") and not allowed.all():
        raise IndexError(f"an index is out of range for an axis of size {size}")
    return index.astype(np.int64), valid


def _update_rows(ufunc, table, ids, rows):
    """`table[ids[k]] = ufunc(table[ids[k]], rows[k])` for each k in turn, in place."""
    width = int(np.prod(table.shape[1:]))
    # `ufunc.at` is far faster with one flat index.
    cells = ids[:, None] * width + np.arange(width)
    ufunc.at(table.reshape(-1), cells.reshape(-1), rows.reshape(-1))


def _addressed_cells(shape, dim, index, out_of_range):
    """For each valid entry of `index`, its flat cell in an array of `shape` and its position."""
    shape = shape or (1,)
    ids, valid = _resolve(np.atleast_1d(index), shape[dim], out_of_range)
    positions = np.nonzero(valid)
    cells = list(positions)
    cells[dim] = ids[positions]
    return np.ravel_multi_index(cells, shape), positions


def _cells_and_sources(x, dim, index, src, out_of_range):
    """The flat cells of `x` that a scatter writes, and the value for each, in index order."""
    if not np.size(index):
        return np.zeros(0, np.int64), np.zeros(0, x.dtype)
    cells, positions = _addressed_cells(x.shape, dim, index, out_of_range)
    src = src if np.ndim(src) else np.full(np.shape(index), src, x.dtype)
    return cells, np.atleast_1d(src)[positions]


def _reduce_rows(table, ids, rows, reduce, include_self):
    """Reduces `rows` into the rows `ids` of `table`, in place, and returns it."""
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if not include_self:  # An extreme may start from any of its terms.
        table[ids] = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, rows)
    ufunc = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}.get(reduce, np.add)
    counts = np.maximum(np.bincount(ids, minlength=len(table)) + include_self, 1)
    if reduce == "mean" and table.dtype.kind in "iu":
        totals = table.astype(object)  # Python's integers do not overflow.
        np.add.at(totals, ids, rows.astype(object))
        table.T[...] = totals.T // counts.astype(object)
        return table
    with np.errstate(invalid="ignore"):
        _update_rows(ufunc, table, ids, rows)
    if reduce == "mean":
        table.T[...] = table.T / counts.astype(table.dtype)
    return table


def embedding(weight, indices, *, padding_idx=None, out_of_range="raise"):
    ids, valid = _resolve(indices, len(weight), out_of_range)
    result = np.zeros(ids.shape + weight.shape[1:], weight.dtype)
    result[valid] = weight[ids[valid]]
    return result


def embedding_grad(cotangent, weight, indices, *, padding_idx=None, out_of_range="raise"):
    ids = np.reshape(indices, -1)
    rows = cotangent.reshape(len(ids), *weight.shape[1:])
    grad = index_add(np.zeros_like(weight), 0, ids, rows, out_of_range=out_of_range)
    if padding_idx is not None:
        grad[padding_idx] = 0
    return grad


def gather(x, dim, index, *, out_of_range="raise"):
    result = np.zeros(np.shape(index), x.dtype)
    if result.size:
        cells, positions = _addressed_cells(x.shape, dim, index, out_of_range)
        np.atleast_1d(result)[positions] = x.reshape(-1)[cells]
    return result


def gather_grad(cotangent, x, dim, index, *, out_of_range="raise"):
    return scatter_add(np.zeros_like(x), dim, index, cotangent, out_of_range=out_of_range)


def scatter_add(x, dim, index, src, *, out_of_range="raise"):
    return scatter_reduce(x, dim, index, src, "sum", out_of_range=out_of_range)


def scatter_reduce(x, dim, index, src, reduce, *, include_self=True, out_of_range="raise"):
    cells, values = _cells_and_sources(x, dim, index, src, out_of_range)
    total = _reduce_rows(_widen(x).reshape(-1), cells, _widen(values), reduce, include_self)
    return total.reshape(x.shape).astype(x.dtype)


def scatter(x, dim, index, src, *, out_of_range="raise"):
    result = np.array(x, order="C")
    cells, values = _cells_and_sources(x, dim, index, src, out_of_range)
    cells, lasts = np.unique(cells[::-1], return_index=True)
    result.flat[cells] = values[::-1][lasts]
    return result


def index_select(x, dim, index, *, out_of_range="raise"):
    rows = embedding(np.moveaxis(x, dim, 0), np.atleast_1d(index), out_of_range=out_of_range)
    return np.moveaxis(rows, 0, dim)


def index_copy(x, dim, index, source, *, out_of_range="raise"):
    result = np.moveaxis(x, dim, 0).copy()
    ids, valid = _resolve(np.atleast_1d(index), len(result), out_of_range)
    for row, value in zip(ids[valid], np.moveaxis(source, dim, 0)[valid], strict=True):
        result[row] = value
    return np.moveaxis(result, 0, dim)


def index_add(x, dim, index, source, *, alpha=1, out_of_range="raise"):
    total = _widen(np.moveaxis(x, dim, 0))
    ids, valid = _resolve(np.atleast_1d(index), len(total), out_of_range)
    rows = _widen(np.moveaxis(source, dim, 0)[valid])
    if alpha != 1:
        rows = _multiply(rows, np.asarray(alpha, rows.dtype))
    _update_rows(np.add, total, ids[valid], rows)
    return np.moveaxis(total, 0, dim).astype(x.dtype)


def segment_reduce(data, segment_ids, num_segments, reduce="sum", *, out_of_range="raise"):
    ids, valid = _resolve(segment_ids, num_segments, out_of_range)
    rows = _widen(data[valid])
    result = np.zeros((num_segments, *data.shape[1:]), rows.dtype)
    return _reduce_rows(result, ids[valid], rows, reduce, include_self=False).astype(data.dtype)


def segment_softmax(logits, segment_ids, num_segments, *, out_of_range="raise"):
    ids, valid = _resolve(segment_ids, num_segments, out_of_range)
    ids, rows = ids[valid], _widen(logits[valid])
    peaks = segment_reduce(rows, ids, num_segments, "max")[ids]
    powers = np.exp(rows - np.where(peaks == -np.inf, 0, peaks))
    sums = segment_reduce(powers, ids, num_segments)[ids]
    result = np.zeros(logits.shape, logits.dtype)
    result[valid] = powers / np.where(sums == 0, 1, sums)
    return result


def aggregate(
    x, senders, receivers, num_nodes, *, weights=None, reduce="sum", out_of_range="raise"
):
    senders, is_sent = _resolve(senders, len(x), out_of_range)
    receivers, is_received = _resolve(receivers, num_nodes, out_of_range)
    kept = is_sent & is_received
    messages = _widen(x[senders[kept]])
    if weights is not None:
        messages = (messages.T * _widen(weights[kept]).T).T
    return segment_reduce(messages, receivers[kept], num_nodes, reduce).astype(x.dtype)


def lerp(start, end, weight):
    first, last = _widen(start), _widen(end)
    weight = np.asarray(weight).astype(first.dtype)
    step = last - first
    from_start = first + _multiply(weight, step)
    from_end = last - _multiply(1 - weight, step)
    return np.where(np.abs(weight) < 0.5, from_start, from_end).astype(start.dtype)


lerp_inplace = lerp


def split(x, split_size, dim=0):
    if np.ndim(split_size):
        cuts = np.cumsum(split_size)[:-1]
    else:
        cuts = range(split_size, x.shape[dim], max(split_size, 1))
    return tuple(np.split(x, list(cuts), axis=dim))


class _Bags:
    """The ids that take part in some bag: their rows, bags and flat positions, in order."""

    def __init__(
        self,
        weight,
        indices,
        offsets,
        *,
        include_last_offset=False,
        padding_idx=None,
        out_of_range="raise",
    ):
        indices = np.asarray(indices)
        if offsets is None:
            bounds = np.arange(len(indices) + 1) * indices.shape[1]
        else:
            bounds = np.asarray(offsets, np.int64)
            bounds = bounds if include_last_offset else np.append(bounds, len(indices))
        self.count = len(bounds) - 1
        bag_of = np.repeat(np.arange(self.count), np.diff(bounds))
        ids, kept = _resolve(indices.reshape(-1)[: len(bag_of)], len(weight), out_of_range)
        if padding_idx is not None:
            kept &= ids != padding_idx % len(weight)
        self.positions = np.flatnonzero(kept)
        self.ids, self.bag_of = ids[kept], bag_of[kept]
        self.rows = _widen(weight[self.ids])
        self.sizes = np.bincount(self.bag_of, minlength=self.count)

    def reduce(self, ufunc, rows, initial):
        result = np.full((self.count, rows.shape[1]), initial, rows.dtype)
        _update_rows(ufunc, result, self.bag_of, rows)
        return result

    def divide_by_size(self, pooled):
        return pooled / np.maximum(self.sizes, 1).astype(pooled.dtype)[:, None]

    def scale(self, rows, per_sample_weights):
        if per_sample_weights is None:
            return rows
        return rows * _widen(per_sample_weights.reshape(-1)[self.positions])[:, None]

    def first_maxima(self):
        """A mask over `rows` of the first maximum of each bag and column."""
        is_maximum = self.rows == self.reduce(np.maximum, self.rows, -np.inf)[self.bag_of]
        order, never = np.arange(len(self.rows))[:, None], len(self.rows)
        first = self.reduce(np.minimum, np.where(is_maximum, order, never), never)
        return order == first[self.bag_of]


def embedding_bag(
    weight, indices, offsets=None, *, mode="mean", per_sample_weights=None, **options
):
    bags = _Bags(weight, indices, offsets, **options)
    if mode == "max":
        pooled = bags.reduce(np.maximum, bags.rows, -np.inf)
        pooled[bags.sizes == 0] = 0
    else:
        pooled = bags.reduce(np.add, bags.scale(bags.rows, per_sample_weights), 0)
    if mode == "mean":
        pooled = bags.divide_by_size(pooled)
    return pooled.astype(weight.dtype)


def embedding_bag_grad(
    cotangent, weight, indices, offsets=None, *, mode="mean", per_sample_weights=None, **options
):
    """The gradient for `weight`."""
    bags = _Bags(weight, indices, offsets, **options)
    cotangent = _widen(cotangent)
    if mode == "mean":
        cotangent = bags.divide_by_size(cotangent)
    rows = bags.scale(cotangent[bags.bag_of], per_sample_weights)
    if mode == "max":
        rows = np.where(bags.first_maxima(), rows, 0)
    grad = np.zeros(weight.shape, rows.dtype)
    _update_rows(np.add, grad, bags.ids, rows)
    return grad.astype(weight.dtype)


def per_sample_weights_grad(cotangent, weight, indices, offsets=None, **options):
    bags = _Bags(weight, indices, offsets, **options)
    grad = np.zeros(np.size(indices), weight.dtype)
    grad[bags.positions] = (bags.rows * _widen(cotangent)[bags.bag_of]).sum(axis=1)
    return grad.reshape(np.shape(indices))
