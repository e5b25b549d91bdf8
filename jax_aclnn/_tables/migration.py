"""Moves a tree that was made for one `TableSet` to another, table by table.

A leaf belongs to an array if that array's key is in its path, as it is in parameters and in the
state of any optimizer. Such a leaf is rebuilt from the leaves that have the same path but for the
key, and for the label of the array's group, which `optax.partition` puts in the path too.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_aclnn._tables.layout import DEFAULT_LABEL, Stack, key_of, label_of
from jax_aclnn._tables.row_copies import RowCopy, with_rows_copied
from jax_aclnn._tables.specs import Table

_OP = "TableSet.migrate"

# As text, so that a dict that was restored without its type matches a named tuple.
Path = tuple[str, ...]
_Copies = dict[tuple[Path, str], RowCopy]  # By the path of the source, and the table.


class Layout(NamedTuple):
    tables: Mapping[str, Table]
    stacks: Mapping[str, Stack]

    def key_in(self, path: Path) -> str | None:
        return next((part for part in reversed(path) if part in self.stacks), None)

    def has_rows(self, path: Path, leaf: Any) -> bool:
        """Whether the leaf has a row for each row of the array that it belongs to."""
        key = self.key_in(path)
        return key is not None and np.shape(leaf)[:1] == (self.stacks[key].spec.rows,)

    def labels(self) -> set[str]:
        return set(map(label_of, self.tables.values()))


class Migration:
    def __init__(self, old: Layout, new: Layout, renamed: Mapping[str, str | None]):
        self._old, self._new = old, new
        self._old_names: dict[str, str] = {}  # By new name, of each table that is kept.
        for name in renamed:
            if name not in old.tables:
                raise ValueError(
                    f"{_OP}: renamed has {name!r}, which is not a table of the old set"
                )
        for name in old.tables:
            if (target := renamed.get(name, name)) is not None:
                self._keep(name, target, is_renamed=name in renamed)

    def _keep(self, name: str, target: str, *, is_renamed: bool) -> None:
        if target not in self._new.tables:
            remedy = (
                f"It is renamed to {target!r}, which that lacks"
                if is_renamed
                else f"Pass renamed={{{name!r}: its new name}}, or None there to drop it"
            )
            raise ValueError(f"{_OP}: the table {name!r} is not in the new set. {remedy}.")
        if (other := self._old_names.setdefault(target, name)) != name:
            raise ValueError(
                f"{_OP}: the tables {other!r} and {name!r} would both become {target!r}"
            )
        before, after = self._old.tables[name], self._new.tables[target]
        if after.width != before.width or after.rows < before.rows:
            raise ValueError(
                f"{_OP}: the table {name!r} cannot go from {before.rows} x {before.width} to "
                f"{after.rows} x {after.width}. "
                f"To start it afresh, pass renamed={{{name!r}: None}}."
            )

    def run(self, tree: Any, like: Any) -> Any:
        saved, fresh = _Leaves(_by_path("tree", tree)), _by_path("like", like)
        # Everything is checked before any row is copied.
        copies = {
            path: self._copies(path, leaf, saved)
            for path, leaf in fresh.items()
            if self._new.has_rows(path, leaf)
        }
        sources = {path: self._source(path, saved, copies) for path in fresh if path not in copies}
        self._check_rows_are_found(saved.leaves, fresh, sources, bool(copies))
        self._check_nothing_is_lost(saved.leaves, fresh, copies)

        def migrated(path: Path, leaf: Any) -> Any:
            if path in copies:
                return with_rows_copied(_OP, leaf, list(copies[path].values()))
            source = sources[path]
            return leaf if source is None else _placed_like(leaf, saved.leaves[source])

        # Each shard is built on its own device, which a mesh in the context would forbid.
        with jax.set_mesh(None):
            leaves = list(map(migrated, fresh, fresh.values()))
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def _kept_in(self, path: Path) -> list[str]:
        """The new names of the kept tables in the array that a new leaf belongs to."""
        names = self._new.stacks[self._new.key_in(path) or ""].first_rows
        return [name for name in names if name in self._old_names]

    def _copies(self, path: Path, leaf: Any, saved: "_Leaves") -> _Copies:
        """What a leaf of the new tree takes from each leaf of the old, and for which table."""
        key, copies = self._new.key_in(path) or "", {}
        for name in self._kept_in(path):
            before, after = self._old.tables[self._old_names[name]], self._new.tables[name]
            exact = _swapped(path, key, key_of(before))
            source = saved.find(exact, label_of(after), label_of(before)) or exact
            stack, rows = self._old.stacks[key_of(before)], saved.leaves.get(source)
            shape = (stack.spec.rows, *np.shape(leaf)[1:])
            # The state of a table that has moved to a group with another optimizer starts afresh.
            may_restart = not self._stays(name) and label_of(after) in path
            if rows is not None and np.shape(rows) == shape:
                first_rows = (
                    stack.first_rows[self._old_names[name]],
                    self._new.stacks[key].first_rows[name],
                )
                copies[source, name] = RowCopy(rows, *first_rows, before.rows)
            elif not may_restart or (rows is not None and np.shape(rows)[:1] != shape[:1]):
                found = "no such leaf" if rows is None else f"one of shape {np.shape(rows)}"
                raise ValueError(
                    f"{_OP}: the table {name!r} needs a leaf of shape {shape} at "
                    f"{'/'.join(exact)}, and tree has {found}. Was tree made for the old set, and "
                    "in the same way as like?"
                )
        return copies

    def _source(self, path: Path, saved: "_Leaves", copies: Mapping[Path, _Copies]) -> Path | None:
        """Where the old tree has a leaf with no rows, such as a count of steps."""
        if path in saved.leaves:
            return None if self._old.has_rows(path, saved.leaves[path]) else path
        label, bare = _in_partition(path)
        group = label or DEFAULT_LABEL
        kept = [
            self._old.tables[old]
            for new, old in self._old_names.items()
            if label_of(self._new.tables[new]) == group
        ]
        # A new group goes on counting only if all of its tables' state came along.
        own = [each for each in copies if _in_partition(each)[0] == label]
        if any(len(copies[each]) < len(self._kept_in(each)) for each in own) or (own and not kept):
            return None
        found = saved.find(path, group, label_of(kept[0]) if kept else group)
        if found is None and label is None:
            return next((each for each in saved.leaves if _in_partition(each)[1] == bare), None)
        return found

    def _check_rows_are_found(
        self,
        saved: Mapping[Path, Any],
        fresh: Mapping[Path, Any],
        sources: Mapping[Path, Path | None],
        any_found: bool,
    ) -> None:
        """Refuses a leaf that may hold rows, and would be kept with its rows unmoved."""
        shapes = {(stack.spec.rows, stack.spec.width) for stack in self._new.stacks.values()}
        for path, source in sources.items():
            shape, is_keyed = np.shape(fresh[path]), self._new.key_in(path) is not None
            if is_keyed and not any_found:
                fault = "like was not made for the new set: its arrays have other sizes"
            elif shape in shapes and not any_found:
                fault = f"the arrays must be in a dict, under their keys {list(self._new.stacks)}"
            elif is_keyed and (len(shape) > 2 or (source and np.shape(saved[source]) != shape)):
                fault = f"the leaf at {'/'.join(path)} does not have its rows on its first axis"
            else:
                continue
            raise ValueError(f"{_OP}: {fault}")

    def _check_nothing_is_lost(
        self, saved: Mapping[Path, Any], fresh: Mapping[Path, Any], copies: Mapping[Path, _Copies]
    ) -> None:
        used = {pair for own in copies.values() for pair in own}
        gone, places = self._old.labels() - self._new.labels(), _Leaves(fresh)
        bare_places = {_in_partition(path)[1] for path in fresh}
        for path in saved:
            if (key := self._old.key_in(path)) is None:
                label = _in_partition(path)[0] or ""
                has_place = path in bare_places or places.find(path, label, label)
                is_lost = not has_place and not gone & set(path)
            else:
                names = self._old.stacks[key].first_rows
                is_lost = self._old.has_rows(path, saved[path]) and any(
                    (path, new) not in used and self._stays(new)
                    for new, old in self._old_names.items()
                    if old in names
                )
            if is_lost:
                raise ValueError(
                    f"{_OP}: tree has a leaf at {'/'.join(path)}, and like has no place for it. "
                    "Make like in the same way as tree."
                )

    def _stays(self, name: str) -> bool:
        """Whether a table that is kept stays in its group."""
        return label_of(self._new.tables[name]) == label_of(self._old.tables[self._old_names[name]])


class _Leaves:
    """The leaves of a tree, which may or may not have been made under `optax.partition`."""

    def __init__(self, leaves: Mapping[Path, Any]):
        self.leaves = leaves
        self._paths = {_in_partition(path): path for path in leaves}

    def find(self, path: Path, label: str, own_label: str) -> Path | None:
        """Its counterpart of a path of the group `label`, where that group was `own_label`."""
        for each in (path, _swapped(path, label, own_label)):
            if each in self.leaves:
                return each
        _, bare = _in_partition(path)
        return self._paths.get((own_label, bare), self._paths.get((None, bare)))


def _in_partition(path: Path) -> tuple[str | None, Path]:
    """The label that `optax.partition` has put in a path, and the path without its wrappers."""
    for i in range(len(path) - 2):
        if (path[i], path[i + 2]) == ("inner_states", "inner_state"):
            return path[i + 1], path[:i] + path[i + 3 :]
    return None, path


def _by_path(name: str, tree: Any) -> dict[Path, Any]:
    leaves = {
        tuple(jax.tree_util.keystr((part,), simple=True) for part in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves.values()):
        raise TypeError(
            f"{_OP}: {name} must hold real arrays, so call it outside jit and eval_shape"
        )
    return leaves


def _swapped(path: Path, part: str, other: str) -> Path:
    """With its last `part` replaced."""
    at = max((i for i, own in enumerate(path) if own == part), default=None)
    return path if at is None else (*path[:at], other, *path[at + 1 :])


def _placed_like(model: Any, leaf: Any) -> Any:
    """A leaf that is not a table's, on the devices of its counterpart."""
    if not isinstance(model, jax.Array) or np.shape(leaf) != model.shape:
        return leaf
    if model.committed:
        return jax.device_put(leaf, model.sharding)
    if isinstance(leaf, jax.Array) and not leaf.committed:
        return leaf
    # An array that is not committed to a device can join the others wherever they are.
    if jax.dtypes.issubdtype(model.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            jnp.array(np.asarray(jax.random.key_data(leaf))), impl=jax.random.key_impl(leaf)
        )
    return jnp.array(np.asarray(leaf))
