"""Moves a tree that was made for one `TableSet` to another, table by table."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_aclnn._backends.placement import computing_on
from jax_aclnn._tables.layout import DEFAULT_LABEL, Stack, kind_of, label_of
from jax_aclnn._tables.leaves import Leaf, Leaves, Path
from jax_aclnn._tables.row_copies import RowCopy, with_rows_copied
from jax_aclnn._tables.specs import Table

_OP = "TableSet.migrate"


class Arrangement(NamedTuple):
    tables: Mapping[str, Table]
    stacks: Mapping[str, Stack]

    def by_kind(self) -> dict[str, Stack]:
        return {kind_of(stack.spec): stack for stack in self.stacks.values()}

    def labels(self) -> set[str]:
        return set(map(label_of, self.tables.values()))


class Migration:
    def __init__(self, old: Arrangement, new: Arrangement, renamed: Mapping[str, str | None]):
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
        for name, each in {"tree": tree, "like": like}.items():
            leaves = jax.tree.leaves(each)
            if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
                raise TypeError(
                    f"{_OP}: {name} must hold real arrays, so call it outside jit and eval_shape"
                )
        # A key of format 1 says nothing of its layout, so the caller's word for it is taken.
        saved = Leaves(tree, {**self._old.by_kind(), **self._old.stacks})
        fresh = Leaves(like, self._new.stacks)
        # Everything is checked before any row is copied.
        self._check_rows_are_found(fresh)
        copies, donors = self._row_copies(saved, fresh)
        sources = {x.path: _source(x, saved, donors) for x in fresh.all if not x.has_rows}
        self._check_nothing_is_lost(saved, fresh)
        taken: set[Path] = set()

        def migrated(leaf: Leaf) -> Any:
            if leaf.has_rows:
                return with_rows_copied(_OP, leaf.value, copies.get(leaf.path, []))
            if (source := sources[leaf.path]) is None:
                return leaf.value
            value = _placed_like(leaf.value, source.value)
            # A step cannot donate one array twice, so groups do not share their count.
            is_shared = source.path in taken and isinstance(value, jax.Array)
            taken.add(source.path)
            with _beside(value):
                return value.copy() if is_shared else value

        # Each shard is built on its own device, which a mesh in the context would forbid.
        with jax.set_mesh(None):
            return jax.tree.unflatten(jax.tree.structure(like), list(map(migrated, fresh.all)))

    def _row_copies(
        self, saved: Leaves, fresh: Leaves
    ) -> tuple[dict[Path, list[RowCopy]], dict[str | None, str | None]]:
        """What each new leaf with rows takes, and the `donors` that `_source` describes."""
        copies: dict[Path, list[RowCopy]] = {}
        donors: dict[str | None, str | None] = dict.fromkeys(self._new.labels() - {DEFAULT_LABEL})
        old_stacks, new_stacks = self._old.by_kind(), self._new.by_kind()
        mirrors: dict[tuple[Path, Path], bool] = {}
        for name, old_name in self._old_names.items():
            before, after = self._old.tables[old_name], self._new.tables[name]
            old = saved.with_rows.get(kind_of(before), {})
            new = fresh.with_rows.get(kind_of(after), {})
            kept = self._kept_roles(name, old, new, saved, fresh)
            origins = {role: role for role in kept}
            # State that starts as a copy of the weights restarts as a copy of the kept ones.
            for role, weights in ((a, b) for a in new.keys() - kept for b in kept):
                if (pair := (new[role].path, new[weights].path)) not in mirrors:
                    mirrors[pair] = _is_copy(new[role].value, new[weights].value)
                if mirrors[pair]:
                    origins[role] = weights
            first_rows = (
                old_stacks[kind_of(before)].first_rows[old_name],
                new_stacks[kind_of(after)].first_rows[name],
            )
            for role, origin in origins.items():
                copy = RowCopy(old[origin].value, *first_rows, before.rows)
                copies.setdefault(new[role].path, []).append(copy)
            for label in (label_of(after), None):
                if donors.get(label) is None:
                    donors[label] = label_of(before) if len(kept) == len(old) == len(new) else None
        return copies, donors

    def _kept_roles(
        self,
        name: str,
        old: Mapping[Path, Leaf],
        new: Mapping[Path, Leaf],
        saved: Leaves,
        fresh: Leaves,
    ) -> list[Path]:
        """All of a table's leaves or, if its new group has another optimizer, none of its state."""
        fitting = [r for r in new if r in old and old[r].shape[1:] == new[r].shape[1:]]
        if len(fitting) == len(old) == len(new):
            return fitting
        before = self._old.tables[self._old_names[name]]
        moves = label_of(before) != label_of(self._new.tables[name])
        weights = [role for role in fitting if not (old[role].labels or new[role].labels)]

        def is_state(leaf: Leaf, own: Leaves, other: Leaves) -> bool:
            """In a tree with no partition, it is whatever is left once the weights are found."""
            return bool(leaf.labels or (weights and other.is_partitioned > own.is_partitioned))

        remedy = (
            "Was tree made for the old set, and in the same way as like? To change a table's "
            "optimizer, move it to another group, or migrate only the parameters."
        )
        for role, leaf in new.items():
            if role not in fitting and not (moves and is_state(leaf, fresh, saved)):
                shape = (self._old.by_kind()[kind_of(before)].spec.rows, *leaf.shape[1:])
                found = f"one of shape {old[role].shape}" if role in old else "no such leaf"
                raise ValueError(
                    f"{_OP}: the table {name!r} needs a leaf of shape {shape} for {leaf.name}, "
                    f"and tree has {found}. {remedy}"
                )
        for role, leaf in old.items():
            if role not in new and not (moves and is_state(leaf, saved, fresh)):
                raise ValueError(f"{_no_place_for(leaf)} {remedy}")
        return weights

    def _check_rows_are_found(self, fresh: Leaves) -> None:
        """Refuses a leaf that may hold rows, and would be kept with its rows unmoved."""
        shapes = {(stack.spec.rows, stack.spec.width) for stack in self._new.stacks.values()}
        foreign = {*self._old.stacks, *self._new.by_kind()} - set(self._new.stacks)
        for leaf in fresh.all:
            if foreign.intersection(leaf.path) or (leaf.stack and not fresh.with_rows):
                fault = f"like was not made for the new set, which has no such array as {leaf.name}"
            elif leaf.shape in shapes and not fresh.with_rows:
                fault = f"the arrays must be in a dict, under their keys {list(self._new.stacks)}"
            elif leaf.stack and not leaf.has_rows and len(leaf.shape) > 2:
                fault = f"the leaf at {leaf.name} does not have its rows on its first axis"
            else:
                continue
            raise ValueError(f"{_OP}: {fault}")

    def _check_nothing_is_lost(self, saved: Leaves, fresh: Leaves) -> None:
        gone = self._old.labels() - self._new.labels()
        for leaf in saved.all:
            if not (leaf.stack or leaf.role in fresh.others or leaf.label in gone):
                raise ValueError(f"{_no_place_for(leaf)} Make like in the same way as tree.")


def _no_place_for(leaf: Leaf) -> str:
    return f"{_OP}: tree has a leaf at {leaf.name}, and like has no place for it."


def _source(leaf: Leaf, saved: Leaves, donors: Mapping[str | None, str | None]) -> Leaf | None:
    """The old counterpart of a leaf with no rows, such as a dense layer or a count of steps.

    `donors` has, for the label of a new group, that of an old group from which a table brought its
    state, or None if none did. Its entry for None is that of a state with no partition.
    """
    candidates = saved.others.get(leaf.role, [])
    found = [x for x in candidates if x.labels == leaf.labels]
    if not found and (donor := donors.get(leaf.label, DEFAULT_LABEL)) is not None:
        follows = donor if leaf.label in donors else leaf.label
        found = [x for x in candidates if x.label in (follows, None)]
        found = found or ([] if leaf.labels else candidates)
    if found and found[0].shape != leaf.shape:
        raise ValueError(
            f"{_OP}: the leaf at {leaf.name} has shape {found[0].shape} in tree, and {leaf.shape} "
            "in like. Give it its new shape in tree first, as KeyMap.migrate does for a map's "
            "state, or take it out of tree to start it afresh."
        )
    return found[0] if found else None


def _is_copy(state: Any, weights: Any) -> bool:
    """Weights that are all alike prove nothing, as any state of zeros equals weights of zeros."""
    if np.shape(state) != np.shape(weights):
        return False
    with _beside(weights):
        return bool(weights.min() < weights.max() and (state == weights.astype(state.dtype)).all())


def _beside(x: Any) -> contextlib.AbstractContextManager[None]:
    is_loose = isinstance(x, jax.Array) and not x.committed
    return computing_on(x.device) if is_loose else contextlib.nullcontext()


def _placed_like(model: Any, leaf: Any) -> Any:
    """A leaf that is not a table's, on the devices of its counterpart."""
    if not isinstance(model, jax.Array):
        return leaf
    if model.committed:
        return jax.device_put(leaf, model.sharding)
    if isinstance(leaf, jax.Array) and not leaf.committed and leaf.device == model.device:
        return leaf
    # Passing through NumPy frees it from its device, so that it can join the others on any mesh.
    with jax.default_device(model.device):
        if jax.dtypes.issubdtype(model.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(
                jnp.array(np.asarray(jax.random.key_data(leaf))), impl=jax.random.key_impl(leaf)
            )
        return jnp.array(np.asarray(leaf))
