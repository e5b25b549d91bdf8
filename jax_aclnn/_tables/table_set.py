"""`TableSet`: many tables, stored and read as a few arrays."""

import dataclasses
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.arrays import replicated
from jax_aclnn._core.dtypes import FLOATS, widened
from jax_aclnn._ops.feature_bags import Given, Slot, index_dtype
from jax_aclnn._ops.feature_primitives import FeatureArrays, PoolParams, pool_features_p, values_of
from jax_aclnn._ops.quantized_table import QuantizedTable, check_packed
from jax_aclnn._tables.inputs import OP, Input, as_input, check_batch
from jax_aclnn._tables.specs import Feature, Ragged, Table

Stored = Array | QuantizedTable


@dataclasses.dataclass(frozen=True)
class _Stack:
    """The tables of one width and dtype, as one array."""

    spec: Table
    first_rows: Mapping[str, int]


class TableSet:
    """Many tables and the features that read them, with one kernel call for each width and dtype.

    It holds no arrays. Its parameters are a dict of 2-D arrays, named like `"float32x64"`, in which
    the tables of that dtype and width lie in the order of their sorted names.

    Args:
        tables: A `Table` for each name.
        features: A `Feature` for each name. Several may share a table.
        row_multiple: Each array ends with unused rows, up to a multiple of this. To shard by rows,
            pass a multiple of the number of devices.

    >>> tables = ja.TableSet(
    ...     {"item": ja.Table(1000, 8), "city": ja.Table(30, 8)},
    ...     {"clicked": ja.Feature("item", "mean"), "city": ja.Feature("city", "sum")},
    ... )
    >>> params = tables.init(jax.random.key(0))
    >>> pooled = tables.lookup(params, {"clicked": ja.Ragged([5, 7, 9], [0, 1, 3]), "city": [4, 2]})
    >>> params["float32x8"].shape, pooled["clicked"].shape
    ((1030, 8), (2, 8))
    """

    def __init__(
        self, tables: Mapping[str, Table], features: Mapping[str, Feature], *, row_multiple: int = 1
    ):
        self._tables = _named("tables", tables, Table)
        self._features = _named("features", features, Feature)
        if (row_multiple := arguments.as_int("TableSet", "row_multiple", row_multiple)) < 1:
            raise ValueError(f"TableSet: row_multiple must be at least 1, got {row_multiple}")
        self._row_multiple = row_multiple
        for name, feature in features.items():
            if feature.table not in tables:
                raise ValueError(
                    f"TableSet: feature {name!r} reads the table {feature.table!r}, which is not "
                    f"one of {sorted(tables)}"
                )
        self._stacks = _stacks_of(tables, row_multiple)

    @property
    def tables(self) -> Mapping[str, Table]:
        return types.MappingProxyType(self._tables)

    @property
    def features(self) -> Mapping[str, Feature]:
        return types.MappingProxyType(self._features)

    def init(self, key: Array) -> dict[str, Array]:
        """Normal values with a variance of one over the width, as Flax gives an embedding."""
        specs = {name: stack.spec for name, stack in self._stacks.items()}
        return {
            name: jax.random.normal(own, (spec.rows, spec.width), spec.dtype) * spec.width**-0.5
            for (name, spec), own in zip(
                specs.items(), jax.random.split(key, len(specs)), strict=True
            )
        }

    def pack(self, tables: Mapping[str, ArrayInput | QuantizedTable]) -> dict[str, Any]:
        """The parameters, from an array or a `QuantizedTable` for each table."""
        op = "TableSet.pack"
        _check_names(op, "table", tables, self._tables)
        params: dict[str, Stored] = {}
        for key, stack in self._stacks.items():
            parts = [_as_stored(op, n, tables[n], self._tables[n]) for n in stack.first_rows]
            if len({getattr(part, "bits", None) for part in parts}) > 1:
                raise ValueError(
                    f"{op}: the tables {list(stack.first_rows)} share an array, so they must "
                    "all be quantized to the same bits, or none of them"
                )
            params[key] = jax.tree.map(lambda *xs, s=stack: _stacked(xs, s.spec.rows), *parts)
        return params

    def unpack(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Each table by its name: the inverse of `pack`."""
        stored, tables = self._stored("TableSet.unpack", params), {}
        for key, stack in self._stacks.items():
            whole = jax.tree.map(lambda x: replicated(x, 1), stored[key])
            for name, first in stack.first_rows.items():
                rows = slice(first, first + self._tables[name].rows)
                tables[name] = jax.tree.map(lambda x, rows=rows: x[rows], whole)
        return {name: tables[name] for name in self._tables}

    def lookup(
        self,
        params: Mapping[str, Any],
        features: Mapping[str, ArrayInput | Ragged],
        *,
        out_of_range: OutOfRange = "raise",
    ) -> dict[str, Array]:
        """The rows of every feature, pooled by its mode.

        Args:
            params: From `init` or `pack`. Any of its arrays may be a `QuantizedTable`.
            features: The ids of each. A pooled one takes `(batch,)`, `(batch, k)` or a `Ragged`,
                and gives `(batch, width)`. Any other takes `(batch, ...)`, and gives its rows.
            out_of_range: For an id outside its own table: `"raise"`, `"ignore"` it, or `"wrap"` it.
        """
        stored, inputs = self._operands(OP, params, features, self._features, out_of_range)
        pooled = _look_up_all(self, stored, inputs, out_of_range)
        return {name: pooled[name] for name in self._features}

    def concat(
        self,
        params: Mapping[str, Any],
        batch: Mapping[str, ArrayInput | Ragged],
        features: Sequence[str],
        *,
        out_of_range: OutOfRange = "raise",
    ) -> Array:
        """The pooled `features` side by side, as `(batch, sum of widths)` in their common dtype.

        Each is written straight to its columns. `batch` needs to hold only these features.

        >>> tables = ja.TableSet({"t": ja.Table(3, 1)}, dict.fromkeys("ab", ja.Feature("t")))
        >>> params = tables.pack({"t": [[1], [2], [4]]})
        >>> tables.concat(params, {"a": [0], "b": [[1, 2]]}, ["b", "a"]).tolist()
        [[3.0, 1.0]]
        """
        op = "TableSet.concat"
        if isinstance(features, str | set | frozenset) or not (names := tuple(features)):
            raise ValueError(f"{op}: features must list some names in order, got {features!r}")
        for name in names:
            if name not in self._features or self._features[name].mode is None:
                fault = "is not pooled" if name in self._features else "is unknown"
                raise ValueError(f"{op}: feature {name!r} {fault}")
        return _concat(
            self, *self._operands(op, params, batch, names, out_of_range), names, out_of_range
        )

    def _operands(
        self, op: str, params: Any, batch: Any, names: Collection[str], mode: str
    ) -> tuple[dict[str, Stored], dict[str, Input]]:
        arguments.check_out_of_range(op, mode)
        _check_names(op, "feature", batch, names, self._features)
        stored, inputs = self._stored(op, params), {}
        for name in names:
            spec = self._features[name]
            x = stored[_key_of(table := self._tables[spec.table])]
            dtype = np.dtype("float32") if isinstance(x, QuantizedTable) else x.dtype
            inputs[name] = as_input(op, name, batch[name], spec, table, dtype, mode)
        check_batch(op, inputs)
        return stored, inputs

    def _stored(self, op: str, params: Mapping[str, Any]) -> dict[str, Stored]:
        _check_names(op, "parameter", params, self._stacks)
        return {
            key: _as_stored(op, key, params[key], stack.spec, any_float=True)
            for key, stack in self._stacks.items()
        }

    def _identity(self) -> tuple[Any, ...]:
        return frozenset(self._tables.items()), tuple(self._features.items()), self._row_multiple

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableSet) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"TableSet({self._tables}, {self._features}, row_multiple={self._row_multiple})"


@arguments.staged(0, 3)
def _look_up_all(
    tables: TableSet, params: dict[str, Stored], inputs: dict[str, Input], mode: str
) -> dict[str, Array]:
    pooled: dict[str, Array] = {}
    for stack in tables._stacks.values():
        if names := [n for n, spec in tables.features.items() if spec.table in stack.first_rows]:
            pooled |= zip(
                names, pool_features_p(*_call(OP, tables, params, inputs, names, mode)), strict=True
            )
    return pooled


@arguments.staged(0, 3, 4)
def _concat(
    tables: TableSet,
    params: dict[str, Stored],
    inputs: dict[str, Input],
    names: tuple[str, ...],
    mode: str,
) -> Array:
    x, p = _call("TableSet.concat", tables, params, inputs, names, mode)
    dtypes = {dtype for _, dtype in map(values_of, x.tables, p.bits)}
    common = dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(widened, dtypes))
    if any(widened(dtype) != common for dtype in dtypes):  # The kernel widens only half types.
        return jnp.concatenate([rows.astype(common) for rows in pool_features_p(x, p)], 1)
    return pool_features_p(x, p.but(joined=common))[0]


def _call(
    op: str,
    tables: TableSet,
    params: Mapping[str, Stored],
    inputs: Mapping[str, Input],
    names: Sequence[str],
    mode: str,
) -> tuple[FeatureArrays, PoolParams]:
    keys: dict[str, int] = {}
    given = []
    for name in names:
        spec, x = tables.features[name], inputs[name]
        key = _key_of(table := tables.tables[spec.table])
        stack = tables._stacks[key]
        if (index := index_dtype(stack.spec.rows)) != jax.dtypes.canonicalize_dtype(index):
            raise ValueError(f"{op}: an array of {stack.spec.rows} rows needs jax_enable_x64")
        place = keys.setdefault(key, len(keys)), stack.first_rows[spec.table], table.rows
        slot = Slot(name, *place, spec.mode, mode, x.form)
        ids = x.ids.astype(index) if index_dtype(table.rows) == np.int64 else x.ids
        given.append(Given(slot, ids, x.offsets, x.weights))
    arrays, bits = (
        [params[key] for key in keys],
        tuple(getattr(params[key], "bits", 0) for key in keys),
    )
    p = PoolParams(op=op, backend=current_backend(), slots=tuple(x.slot for x in given), bits=bits)
    return FeatureArrays.of(given, *jax.tree.leaves(arrays)), p


def _named(what: str, items: Mapping[str, Any], kind: type) -> dict[str, Any]:
    rule = f"TableSet: {what} must map strings to ja.{kind.__name__}"
    if not isinstance(items, Mapping):
        raise TypeError(f"{rule}, got a {type(items).__name__}")
    for name, item in items.items():
        if not (isinstance(name, str) and isinstance(item, kind)):
            raise TypeError(f"{rule}, got {name!r}: {item!r}")
    return dict(items)


def _key_of(table: Table) -> str:
    return f"{np.dtype(table.dtype).name}x{table.width}"


def _stacks_of(tables: Mapping[str, Table], row_multiple: int) -> dict[str, _Stack]:
    names: dict[str, list[str]] = {}
    for name, table in sorted(tables.items()):
        names.setdefault(_key_of(table), []).append(name)
    stacks = {}
    for key, own in sorted(names.items()):
        *firsts, total = np.cumsum([0, *(tables[name].rows for name in own)]).tolist()
        spec = dataclasses.replace(tables[own[0]], rows=total + -total % row_multiple)
        stacks[key] = _Stack(spec, dict(zip(own, firsts, strict=True)))
    return stacks


def _check_names(
    op: str, what: str, given: Any, expected: Collection[str], allowed: Collection[str] = ()
) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{op}: expected a dict with each {what}, got {type(given).__name__}")
    faults = [f"{what} {name!r} is missing" for name in expected if name not in given]
    faults += [
        f"{what} {name!r} is unknown"
        for name in given
        if name not in expected and name not in allowed
    ]
    if faults:
        raise ValueError(f"{op}: {', and '.join(faults)}")


def _as_stored(op: str, name: str, x: Any, spec: Table, *, any_float: bool = False) -> Stored:
    """With `any_float`, mixed precision may have cast it."""
    label, dtype = f"the table {name!r}", jax.dtypes.canonicalize_dtype(spec.dtype)
    if isinstance(x, QuantizedTable):
        check_packed(op, x)
    elif arguments.adapts(x):
        x = arguments.as_dtype(op, label, x, dtype)
    else:
        x = arguments.as_array(op, label, x)
        arguments.check_dtype(op, label, x, FLOATS if any_float else (dtype,))
    if x.shape != (spec.rows, spec.width):
        raise ValueError(f"{op}: {label} must have shape {(spec.rows, spec.width)}, got {x.shape}")
    return x


def _stacked(parts: tuple[Array, ...], rows: int) -> Array:
    spare = jnp.zeros((rows - sum(map(len, parts)), parts[0].shape[1]), parts[0].dtype)
    return jnp.concatenate([*(replicated(part) for part in parts), spare])
