"""A call of every op at any size: `count` ids or rows of `width` columns, on a table of `rows`."""

import functools

import numpy as np

from helpers import Call, random_ids, random_offsets, random_values


@functools.cache
def _noise(dtype):
    # A prime number of values, so that their period matches no row.
    return random_values(np.random.default_rng(0), 100_003, dtype)


class Workload:
    def __init__(self, count, width, rows, dtype=np.float32):
        self.count, self.width, self.rows, self.dtype = count, width, rows, np.dtype(dtype)
        self._rng = np.random.default_rng([count, width, rows])

    def _values(self, *shape):
        noise = _noise(self.dtype)
        return np.resize(np.roll(noise, self._rng.integers(len(noise))), shape)

    def _table(self):
        return self._values(self.rows, self.width)

    def _source(self):
        return self._values(self.count, self.width)

    def _ids(self, *shape):
        """A third of them name one row, as a frequent word would."""
        ids = random_ids(self._rng, shape, self.rows)
        ids.reshape(-1)[::3] = self.rows // 2
        return ids

    def embedding(self):
        return Call("embedding", self._table(), self._ids(self.count))

    def index_add(self):
        return Call("index_add", self._table(), 0, self._ids(self.count), self._source())

    def gather_down(self):
        return Call("gather", self._table(), 0, self._ids(self.count, self.width))

    def gather_across(self):
        return Call("gather", self._table().T, 1, self._ids(self.width, self.count))

    def scatter_down(self):
        ids = self._ids(self.count, self.width)
        return Call("scatter_add", self._table(), 0, ids, self._source())

    def scatter_across(self):
        ids = self._ids(self.width, self.count)
        return Call("scatter_add", self._table().T, 1, ids, self._source().T)

    def bags(self):
        offsets = random_offsets(self._rng, self.count // 5 + 1, self.count)
        return Call("embedding_bag", self._table(), self._ids(self.count), offsets, mode="sum")

    def lerp(self):
        return Call("lerp", self._source(), self._source(), self._values(self.width))

    def split(self):
        return Call("split", self._source(), self.width // 3 + 1, 1)


OPS = [name for name in vars(Workload) if not name.startswith("_")]
