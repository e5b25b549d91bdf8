"""A small `TableSet` with every kind of feature, and what it should give, from NumPy loops."""

import dataclasses
import hashlib

import jax
import numpy as np

import jax_aclnn as ja
from helpers import f32, i32, random_ids, random_values

BATCH = 4

# Not in sorted order. "b" has a neighbour on each side, and no feature reads "unread".
TABLES = {
    "c": ja.Table(7, 3),
    "a": ja.Table(5, 3),
    "b": ja.Table(4, 3),
    "half": ja.Table(6, 3, "bfloat16"),
    "unread": ja.Table(2, 1),
}


def stored_key(kind, sizes):
    text = "{" + ", ".join(f'"{name}": {rows}' for name, rows in sorted(sizes.items())) + "}"
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def by_kind(params):
    return {key.rpartition("-")[0]: x for key, x in params.items()}


ABC = stored_key("float32x3", {"a": 5, "b": 4, "c": 7})  # The array of the first three of TABLES.


@dataclasses.dataclass
class Model:
    tables: ja.TableSet
    arrays: dict  # By table.
    inputs: dict  # By feature.

    @classmethod
    def of(cls, features, tables=TABLES, row_multiple=1):
        """`features` has a table, a mode and an input for each name."""
        rng = np.random.default_rng(0)
        specs = {name: ja.Feature(table, mode) for name, (table, mode, _) in features.items()}
        return cls(
            ja.TableSet(tables, specs, row_multiple=row_multiple),
            {name: random_values(rng, (t.rows, t.width), t.dtype) for name, t in tables.items()},
            {name: given for name, (_, _, given) in features.items()},
        )

    def stacked(self, arrays=None, row_multiple=1):
        """The stored layout."""
        stacks = {}
        for name, x in sorted((arrays or self.arrays).items()):
            stacks.setdefault(f"{x.dtype.name}x{x.shape[1]}", {})[name] = x
        joined = {
            stored_key(kind, {name: len(x) for name, x in own.items()}): np.concatenate(
                [*own.values()]
            )
            for kind, own in stacks.items()
        }
        return {key: np.pad(x, [(0, -len(x) % row_multiple), (0, 0)]) for key, x in joined.items()}

    @property
    def weights(self):
        weights = {name: getattr(x, "weights", None) for name, x in self.inputs.items()}
        return {name: x for name, x in weights.items() if x is not None}

    def _factors(self, name, out_of_range, weights=None):
        spec = self.tables.features[name]
        given = with_weights(self.inputs, {} if weights is None else {name: weights})[name]
        return factors(given, spec.mode, len(self.arrays[spec.table]), out_of_range)

    def _table(self, name):
        return self.arrays[self.tables.features[name].table]

    def expected(self, out_of_range="raise"):
        return {
            name: (self._factors(name, out_of_range) @ table.astype(float)).astype(table.dtype)
            for name in self.inputs
            for table in [self._table(name)]
        }

    def cotangents(self):
        """Small integers, which every dtype holds."""
        rng = np.random.default_rng(1)
        return {n: rng.integers(-3, 4, x.shape).astype(x.dtype) for n, x in self.expected().items()}

    def table_gradients(self, cotangents, out_of_range="raise", row_multiple=1):
        sums = {name: np.zeros(x.shape) for name, x in self.arrays.items()}
        for name, spec in self.tables.features.items():
            own = self._factors(name, out_of_range)
            bags = list(range(own.ndim - 1))
            sums[spec.table] += np.tensordot(own, cotangents[name].astype(float), (bags, bags))
        rounded = {name: x.astype(self.arrays[name].dtype) for name, x in sums.items()}
        return self.stacked(rounded, row_multiple)

    def weight_gradients(self, cotangents, out_of_range="raise"):
        """By a small imaginary step in each weight."""

        def slope(name, weights):
            pooled = self._factors(name, out_of_range, weights) @ self._table(name).astype(float)
            return (pooled.imag * cotangents[name].astype(float)).sum() * 1e20

        return {
            name: f32([slope(name, x + step) for step in np.eye(len(x)) * 1e-20j])
            for name, x in self.weights.items()
        }


def with_weights(inputs, weights):
    return inputs | {n: dataclasses.replace(inputs[n], weights=x) for n, x in weights.items()}


def factors(given, mode, rows, out_of_range):
    """For each bag, the factor of each row of its table. "fill" gives NaN for a bad id."""
    if isinstance(given, ja.Ragged):
        ids, offsets, weights = given.ids, given.offsets, given.weights
        shape = (len(offsets) - 1,)
    else:
        ids, weights, shape = given.ravel(), None, given.shape[:1] if mode else given.shape
        offsets = np.arange(np.prod(shape) + 1) * (ids.size // max(np.prod(shape), 1))
    weights = np.ones(len(ids)) if weights is None else weights + np.zeros(len(ids))
    ids = [int(i) % rows if out_of_range == "wrap" else int(i) for i in ids]
    result = np.zeros((len(offsets) - 1, rows), weights.dtype)
    for bag, row in enumerate(result):
        span = range(offsets[bag], offsets[bag + 1])
        kept = [k for k in span if 0 <= ids[k] < rows]

        def divisor(w):
            return {"mean": w.sum(), "sqrtn": np.sqrt((w * w).sum())}.get(mode, 1)

        for k in kept if divisor(weights[kept].real) != 0 else []:
            row[ids[k]] += weights[k] / divisor(weights[kept])
        if out_of_range == "fill" and len(kept) < len(span):
            row[:] = np.nan
    return result.reshape(*shape, rows)


def every_kind(stray=False):
    """One array has all the forms of ids, and the other dense ones of several sizes."""
    rng = np.random.default_rng(2)

    def dense(table, mode, *shape, dtype=np.int32):
        return table, mode, random_ids(rng, (BATCH, *shape), TABLES[table].rows, dtype, stray=stray)

    def ragged(table, mode, offsets, weights=None):
        ids = random_ids(rng, 9, TABLES[table].rows, stray=stray)
        ids[offsets[-1] :] = 99  # Padding is never read.
        return table, mode, ja.Ragged(ids, i32(offsets), None if weights is None else f32(weights))

    nan, padded = np.nan, [0, 3, 3, 5, 7]
    return {
        "one": dense("b", "mean"),
        "mean": dense("b", "mean", 3),
        "mean again": dense("c", "mean", 3),
        "sqrtn": dense("a", "sqrtn", 2, dtype=np.uint32),
        "rows": dense("b", None, 2, 2, dtype=np.int8),
        "ragged mean": ragged("b", "mean", [0, 0, 4, 9, 9]),
        "weighted sum": ragged("a", "sum", padded, [2, -1, 0.5, 0, 3, 1, 1, nan, nan]),
        # The third bag of each has a divisor of zero.
        "weighted mean": ragged("b", "mean", padded, [2, 1, 0.5, 1, -1, -3, 1, nan, nan]),
        "weighted mean again": ragged("c", "mean", [0, 1, 6, 8, 9], [3, 1, 2, 3, 4, 5, 0, 0, 2]),
        "weighted sqrtn": ragged("c", "sqrtn", padded, [2, -1, 0.5, 0, 0, -3, 1, nan, nan]),
        "half sum": dense("half", "sum", 5),
        "half mean": dense("half", "mean", 3),
        "half rows": dense("half", None),
    }


def few_kinds():
    kinds = every_kind()
    return {name: kinds[name] for name in ("mean", "rows", "weighted sqrtn", "half sum")}


def weighed(pooled, cotangents):
    """A loss with these cotangents."""
    products = jax.tree.map(lambda x, y: (x * y).sum(dtype="float32"), pooled, cotangents)
    return sum(products.values())


def packed(rng, rows, width, bits):
    """Random bytes in the stored format, and the values that they stand for."""
    codes = rng.integers(0, 2**bits, (rows, width)).astype(np.uint8)
    # Few enough digits that `code * scale + bias` is exact.
    pairs = (rng.integers(-64, 64, (rows, 2)) / [2**bits * 16, 16]).astype(f"<f{bits // 2}")
    head = codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]
    values = codes * pairs[:, :1].astype(float) + pairs[:, 1:]
    return ja.QuantizedTable(np.hstack([head, pairs.view(np.uint8)]), bits), f32(values)
