"""`TableSet`: many tables, stored and read as a few arrays."""

import operator
import pkgutil
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.arrays import replicated
from jax_aclnn._core.dtypes import FLOATS
from jax_aclnn._ops.feature_inputs import Slot
from jax_aclnn._ops.quantized_table import QuantizedTable, check_packed
from jax_aclnn._tables import description, initial, migration, reading
from jax_aclnn._tables.inputs import Input, as_input, check_batch, check_values
from jax_aclnn._tables.layout import FORMATS, Stack, kind_of, label_of, stacks_of
from jax_aclnn._tables.reading import Stored
from jax_aclnn._tables.specs import Feature, Ragged, Table, TableView

FeatureIds = Mapping[str, ArrayInput | Ragged]

_Stack = Stack  # Older pickles look for it here.


class TableSet:
    """Many tables and the features that read them, with one kernel call for each width and dtype.

    It holds no arrays. Its parameters are a dict of 2-D arrays, in each of which the tables of one
    group, dtype and width lie in the order of their sorted names. An array's key has a digest of
    those names and sizes, so a set that has changed refuses it. `migrate` converts it.

    Args:
        tables: A `Table` for each name.
        features: A `Feature` for each name. Several may share a table.
        row_multiple: Each array ends with unused rows, up to a multiple of this. To shard by rows,
            pass a multiple of the number of devices.
        format: 1 gives the keys of version 0.2, which have no digest. It is for restoring a
            checkpoint of that time that has no JSON, on the way to `migrate`.

    >>> tables = ja.TableSet(
    ...     {"item": ja.Table(1000, 8), "city": ja.Table(30, 8)},
    ...     {"clicked": ja.Feature("item", "mean"), "city": ja.Feature("city", "sum")},
    ... )
    >>> params = tables.init(jax.random.key(0))
    >>> pooled = tables.lookup(params, {"clicked": ja.Ragged([5, 7, 9], [0, 1, 3]), "city": [4, 2]})
    >>> params[tables.key_of("item")].shape, pooled["clicked"].shape
    ((1030, 8), (2, 8))
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature],
        *,
        row_multiple: int = 1,
        format: int = 2,
    ):
        self._tables = _named("tables", tables, Table)
        self._features = _named("features", features, Feature)
        if (row_multiple := arguments.as_int("TableSet", "row_multiple", row_multiple)) < 1:
            raise ValueError(f"TableSet: row_multiple must be at least 1, got {row_multiple}")
        if (format := arguments.as_int("TableSet", "format", format)) not in FORMATS:
            raise ValueError(f"TableSet: format must be one of {FORMATS}, got {format}")
        self._row_multiple, self._format = row_multiple, format
        for name, feature in features.items():
            if feature.table not in tables:
                raise ValueError(
                    f"TableSet: feature {name!r} reads the table {feature.table!r}, which is not "
                    f"one of {sorted(tables)}"
                )
        self._stacks = stacks_of(tables, row_multiple, format)
        self._keys = {name: key for key, x in self._stacks.items() for name in x.first_rows}

    @property
    def tables(self) -> Mapping[str, Table]:
        return types.MappingProxyType(self._tables)

    @property
    def features(self) -> Mapping[str, Feature]:
        return types.MappingProxyType(self._features)

    @property
    def labels(self) -> dict[str, str]:
        """The group of each array, or `"default"`: the labels for `optax.partition`."""
        return {key: label_of(stack.spec) for key, stack in self._stacks.items()}

    def key_of(self, table: str) -> str:
        """The key of the array that holds this table.

        >>> ja.TableSet({"item": ja.Table(1000, 8)}, {}).key_of("item")
        'float32x8-2ad4b89b'
        """
        check_names("TableSet.key_of", "table", {table: None}, (), self._tables)
        return self._keys[table]

    def select(self, *features: str) -> "TableSet":
        """A set with the same parameters and only these features, such as one tower's."""
        if not all(isinstance(name, str) for name in features):
            raise TypeError(f"TableSet.select: pass each name as an argument, got {features}")
        check_names("TableSet.select", "feature", dict.fromkeys(features), (), self._features)
        chosen = {name: self._features[name] for name in features}
        return TableSet(self._tables, chosen, row_multiple=self._row_multiple, format=self._format)

    def init(self, key: Array) -> dict[str, Array]:
        """Normal values with a variance of one over the width, as Flax gives an embedding.

        Outside `jit` it fills the arrays in chunks, and so needs little more than their own memory.
        """
        return initial.arrays(key, self._stacks)

    def init_rows(
        self, key: Array, ids: Mapping[str, ArrayInput]
    ) -> dict[str, tuple[Array, Array] | None]:
        """New values for some rows, as the `rows` of `ja.optim.reset_rows`.

        Args:
            key: A random key. The values are drawn as those of `init` are.
            ids: Rows of any of the tables, by the table's name. An id of -1 names no row.
        """
        op = "TableSet.init_rows"
        check_names(op, "table", ids, (), self._tables)
        pairs = zip(self._stacks.items(), jax.random.split(key, len(self._stacks)), strict=True)
        return {
            name: initial.rows(op, own, stack, self._tables, ids) for (name, stack), own in pairs
        }

    def pack(self, tables: Mapping[str, ArrayInput | QuantizedTable]) -> dict[str, Any]:
        """The parameters, from an array or a `QuantizedTable` for each table."""
        op = "TableSet.pack"
        check_names(op, "table", tables, self._tables)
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
        """Each table by its name: the inverse of `pack`.

        Of sparse gradients, it gives a `RowGrad` for each table, in that table's own ids.
        """
        op, tables = "TableSet.unpack", {}
        self._check_layout(op, params)
        check_names(op, "parameter", params, self._stacks)
        for key, stack in self._stacks.items():
            whole, shape = params[key], (stack.spec.rows, stack.spec.width)
            if not (is_sparse := hasattr(whole, "_of_rows")):  # RowGrad is of a higher layer.
                whole = _as_stored(op, key, whole, stack.spec, any_float=True)
                whole = jax.tree.map(lambda x: replicated(x, 1), whole)
            elif whole.shape[-2:] != shape:
                raise ValueError(f"{op}: the table {key!r} must have shape {shape}, got {whole}")
            for name, first in stack.first_rows.items():
                rows = slice(first, first + self._tables[name].rows)
                part = operator.itemgetter(rows)
                tables[name] = whole._of_rows(rows) if is_sparse else jax.tree.map(part, whole)
        return {name: tables[name] for name in self._tables}

    def view(self, params: Mapping[str, Any], table: str) -> TableView:
        """One table, with no copy, for `top_k_rows` and `sampled_softmax_loss`.

        Their ids are then that table's own, and a gradient goes to its rows of the shared array.
        """
        check_names("TableSet.view", "table", {table: None}, (), self._tables)
        key, spec = self._keys[table], self._tables[table]
        array = self._stored("TableSet.view", params)[key]
        return TableView(array, self._stacks[key].first_rows[table], spec.rows)

    def lookup(
        self,
        params: Mapping[str, Any],
        features: FeatureIds,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> dict[str, Array]:
        """The rows of every feature, pooled by its mode.

        Args:
            params: From `init` or `pack`. Any of its arrays may be a `QuantizedTable`.
            features: The ids of each. A pooled one takes `(batch,)`, `(batch, k)` or a `Ragged`,
                and gives `(batch, width)`. Any other takes `(batch, ...)` or a `Ragged`, and gives
                a row for each id.
            out_of_range: For an id outside its own table: `"raise"`, `"ignore"` it, or `"wrap"` it.
                `"pad"` skips -1, and raises for any other. A `Feature` may override this.
        """
        op = "TableSet.lookup"
        pooled = reading.look_up(
            *self._operands(op, params, features, self._features, out_of_range)
        )
        return {name: pooled[name] for name in self._features}

    def concat(
        self,
        params: Mapping[str, Any],
        batch: FeatureIds,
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
        return reading.concat(*self._operands(op, params, batch, names, out_of_range))

    def check(self, batch: FeatureIds, *, out_of_range: OutOfRange = "raise") -> None:
        """Raises, on the host, whatever `lookup` would raise for this batch.

        It needs no parameters and no device, so a data loader can drop a bad batch with it.
        """
        self._checked("TableSet.check", batch, out_of_range)

    def to_json(self) -> str:
        """The tables and the features, to save beside a checkpoint. This is a stored format."""
        return description.to_json(self._tables, self._features, self._row_multiple, self._format)

    @classmethod
    def from_json(cls, text: str | bytes) -> "TableSet":
        """The set that `to_json` described, with the keys that its arrays had then."""
        return cls(**description.from_json(text))

    def migrate(
        self,
        tree: Any,
        old: "TableSet",
        *,
        like: Any,
        renamed: Mapping[str, str | None] | None = None,
    ) -> Any:
        """Moves parameters, an optimizer's state, or a tree of both, from `old` to this set.

        Each table keeps its rows and their state, by its name. A table may grow, or change its
        dtype or its group. One that vanishes unannounced, shrinks or changes its width is an error.
        In a group with another optimizer, all of a table's state starts afresh.

        Args:
            tree: Made for `old`. It gives the leaves that are not a table's too.
            old: The set that `tree` was made for.
            like: The same tree, freshly made for this set. It gives the new rows, the new tables
                and the sharding.
            renamed: `{old name: new name}`, or `{old name: None}` to drop a table.

        >>> old = ja.TableSet({"b": ja.Table(1, 1)}, {})
        >>> new = ja.TableSet({"a": ja.Table(1, 1), "c": ja.Table(2, 1)}, {})
        >>> like = new.pack({"a": [[0]], "c": [[0], [0]]})
        >>> params = new.migrate(old.pack({"b": [[7]]}), old, like=like, renamed={"b": "c"})
        >>> new.unpack(params)["c"].tolist()
        [[7.0], [0.0]]
        """
        if not isinstance(old, TableSet):
            raise TypeError(f"TableSet.migrate: old must be a TableSet, got a {type(old).__name__}")
        before, after = (migration.Arrangement(each._tables, each._stacks) for each in (old, self))
        return migration.Migration(before, after, renamed or {}).run(tree, like)

    def _checked(self, op: str, batch: FeatureIds, mode: str) -> FeatureIds:
        """The batch as NumPy arrays, once it has passed `check`."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(batch)):
            raise TypeError(f"{op}: it reads the batch on the host, so call it outside jit")
        dtypes = {
            key: jax.dtypes.canonicalize_dtype(stack.spec.dtype)
            for key, stack in self._stacks.items()
        }
        slots, inputs = self._inputs(op, batch, self._features, dtypes, mode, on_host=True)
        check_values(op, slots, inputs)
        return {
            name: x.ids if x.offsets is None else Ragged(x.ids, x.offsets, x.weights)
            for name, x in inputs.items()
        }

    def _operands(
        self, op: str, params: Any, batch: FeatureIds, names: Collection[str], mode: str
    ) -> tuple[list[Stored], str, tuple[Slot, ...], dict[str, Input]]:
        stored = self._stored(op, params)
        dtypes = {key: getattr(x, "dtype", np.dtype("float32")) for key, x in stored.items()}
        slots, inputs = self._inputs(op, batch, names, dtypes, mode)
        return list(stored.values()), op, slots, inputs

    def _inputs(
        self,
        op: str,
        batch: FeatureIds,
        names: Collection[str],
        dtypes: Mapping[str, np.dtype],
        mode: str,
        on_host: bool = False,
    ) -> tuple[tuple[Slot, ...], dict[str, Input]]:
        """`dtypes` has that of each array's values, which mixed precision may have changed."""
        arguments.check_out_of_range(op, mode)
        check_names(op, "feature", batch, names, self._features)
        slots, inputs = [], {}
        for name in names:
            spec = self._features[name]
            key, table = self._keys[spec.table], self._tables[spec.table]
            own = spec.out_of_range or mode
            inputs[name] = as_input(op, name, batch[name], spec, table, dtypes[key], own, on_host)
            place = list(self._stacks).index(key), self._stacks[key].first_rows[spec.table]
            slots.append(Slot(name, *place, table.rows, spec.mode, own, inputs[name].form))
        check_batch(op, inputs)
        return tuple(slots), inputs

    def _stored(self, op: str, params: Mapping[str, Any]) -> dict[str, Stored]:
        self._check_layout(op, params)
        check_names(op, "parameter", params, self._stacks)
        return {
            key: _as_stored(op, key, params[key], stack.spec, any_float=True)
            for key, stack in self._stacks.items()
        }

    def _check_layout(self, op: str, params: Any) -> None:
        """Refuses an array of one of this set's kinds that was made for other tables."""
        if not isinstance(params, Mapping) or params.keys() == self._stacks.keys():
            return
        keys = {kind_of(stack.spec): key for key, stack in self._stacks.items()}
        for given in map(str, params):
            own = keys.get(given) or keys.get(given.rpartition("-")[0])
            if own and given not in self._stacks:
                raise ValueError(
                    f"{op}: the parameter {given!r} was made for other tables than {own!r} is, or "
                    "by another version, so its rows may mean others. Convert it with "
                    "migrate(params, old, like=...), where old is the set that it was made for."
                )

    def _identity(self) -> tuple[Any, ...]:
        tables, features = frozenset(self._tables.items()), tuple(self._features.items())
        return tables, features, self._row_multiple, self._format

    def __reduce__(self) -> tuple[Any, ...]:
        return _FromJson(), (self.to_json(),)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Only pickles of format 1 hold attributes, and the arrays beside them have its keys."""
        tables, features = state["_tables"], state["_features"]
        TableSet.__init__(self, tables, features, row_multiple=state["_row_multiple"], format=1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableSet) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        options = f"row_multiple={self._row_multiple}, format={self._format}"
        return f"TableSet({self._tables}, {self._features}, {options})"


class _FromJson:
    """`TableSet.from_json`, which a pickle then finds by its public name and not by this module."""

    def __call__(self, text: str) -> TableSet:
        return TableSet.from_json(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("jax_aclnn:TableSet.from_json",)


def _named(what: str, items: Mapping[str, Any], kind: type) -> dict[str, Any]:
    rule = f"TableSet: {what} must map strings to ja.{kind.__name__}"
    if not isinstance(items, Mapping):
        raise TypeError(f"{rule}, got a {type(items).__name__}")
    for name, item in items.items():
        if not (isinstance(name, str) and isinstance(item, kind)):
            raise TypeError(f"{rule}, got {name!r}: {item!r}")
    return dict(items)


def check_names(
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
