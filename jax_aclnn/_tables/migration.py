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

from jax_aclnn._tables.layout import Stack, key_of, label_of
from jax_aclnn._tables.row_copies import RowCopy, with_rows_copied
from jax_aclnn._tables.specs import Table

_OP = "TableSet.migrate"

# As text, so that a dict that was restored without its type matches a named tuple.
Path = tuple[str, ...]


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
        saved, fresh = _by_path("tree", tree), _by_path("like", like)
        # Everything is checked before any row is copied.
        copies = {
            path: self._copies(path, leaf, saved)
            for path, leaf in fresh.items()
            if self._new.has_rows(path, leaf)
        }
        if self._new.stacks and not copies and any(map(self._new.key_in, fresh)):
            raise ValueError(
                f"{_OP}: like was not made for the new set: its arrays have other sizes"
            )
        self._check_nothing_is_lost(saved, fresh, copies)

        def migrated(path: Path, leaf: Any) -> Any:
            if path in copies:
                return with_rows_copied(_OP, leaf, list(copies[path].values()))
            is_kept = path in saved and not self._old.has_rows(path, saved[path])
            return _placed_like(leaf, saved[path]) if is_kept else leaf

        return jax.tree.unflatten(jax.tree.structure(like), map(migrated, fresh, fresh.values()))

    def _copies(
        self, path: Path, leaf: Any, saved: Mapping[Path, Any]
    ) -> dict[tuple[Path, str], RowCopy]:
        """What a leaf of the new tree takes from each leaf of the old, and for which table."""
        key, copies = self._new.key_in(path) or "", {}
        for name, first_row in self._new.stacks[key].first_rows.items():
            if name not in self._old_names:
                continue
            before, after = self._old.tables[self._old_names[name]], self._new.tables[name]
            exact = _swapped(path, key, key_of(before))
            source = exact if exact in saved else _swapped(exact, label_of(after), label_of(before))
            stack, rows = self._old.stacks[key_of(before)], saved.get(source)
            shape = (stack.spec.rows, *np.shape(leaf)[1:])
            if rows is not None and np.shape(rows) == shape:
                copies[source, name] = RowCopy(
                    rows, stack.first_rows[self._old_names[name]], first_row, before.rows
                )
            elif label_of(after) == label_of(before) or (
                rows is not None and len(rows) != shape[0]
            ):
                found = "no such leaf" if rows is None else f"one of shape {np.shape(rows)}"
                raise ValueError(
                    f"{_OP}: the table {name!r} needs a leaf of shape {shape} at "
                    f"{'/'.join(exact)}, and tree has {found}. Was tree made for the old set, and "
                    "in the same way as like?"
                )
            # Otherwise it has moved to a group with another optimizer, whose state starts afresh.
        return copies

    def _check_nothing_is_lost(
        self,
        saved: Mapping[Path, Any],
        fresh: Mapping[Path, Any],
        copies: Mapping[Path, Mapping[tuple[Path, str], RowCopy]],
    ) -> None:
        used = {pair for own in copies.values() for pair in own}
        gone = self._old.labels() - self._new.labels()
        for path in saved:
            if (key := self._old.key_in(path)) is None:
                is_lost = path not in fresh and not gone & set(path)
            else:
                names = [
                    new
                    for new, old in self._old_names.items()
                    if old in self._old.stacks[key].first_rows
                ]
                is_lost = self._old.has_rows(path, saved[path]) and any(
                    (path, name) not in used and self._stays(name) for name in names
                )
            if is_lost:
                raise ValueError(
                    f"{_OP}: tree has a leaf at {'/'.join(path)}, and like has no place for it. "
                    "Make like in the same way as tree."
                )

    def _stays(self, name: str) -> bool:
        """Whether a table that is kept stays in its group."""
        return label_of(self._new.tables[name]) == label_of(self._old.tables[self._old_names[name]])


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
