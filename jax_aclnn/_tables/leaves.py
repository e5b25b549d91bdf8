"""Sorts the leaves of a tree by what they are to a `TableSet`: a table's rows, or anything else."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_aclnn._tables.layout import Stack, kind_of

# As text, so that a dict that was restored without its type matches a named tuple.
Path = tuple[str, ...]

# The fields around a label in the state of `optax.partition`. They are matched as text, because a
# checkpoint keeps their names and not their types.
_AROUND_A_LABEL = ("inner_states", "inner_state")


class Leaf(NamedTuple):
    path: Path
    value: Any
    # The path without the wrappers of `optax.partition`, and without what names an array's layout.
    # A leaf and its counterpart in the tree of another set have the same role.
    role: Path
    labels: Path  # Those of the partitions that it lies in, the outermost first.
    stack: Stack | None  # The array whose key is in its path.
    has_rows: bool  # Whether it has a row for each row of that array.

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.value)

    @property
    def label(self) -> str | None:
        return self.labels[-1] if self.labels else None


class Leaves:
    def __init__(self, tree: Any, stacks: Mapping[str, Stack]):
        self.all = [_leaf(path, value, stacks) for path, value in jax.tree.leaves_with_path(tree)]
        self.is_partitioned = any(leaf.labels for leaf in self.all)
        # Its keys are an array's kind, and then a role.
        self.with_rows: dict[str, dict[Path, Leaf]] = {}
        self.others: dict[Path, list[Leaf]] = {}  # Their keys are roles.
        for leaf in self.all:
            if leaf.stack and leaf.has_rows:
                self.with_rows.setdefault(kind_of(leaf.stack.spec), {})[leaf.role] = leaf
            else:
                self.others.setdefault(leaf.role, []).append(leaf)


def _leaf(entries: Any, value: Any, stacks: Mapping[str, Stack]) -> Leaf:
    path = tuple(jax.tree_util.keystr((entry,), simple=True) for entry in entries)
    role, labels = list(path), list[str]()
    for i in reversed(range(len(path) - 2)):
        if (path[i], path[i + 2]) == _AROUND_A_LABEL:
            labels.insert(0, path[i + 1])
            del role[i : i + 3]
    at = max((i for i, part in enumerate(role) if part in stacks), default=None)
    if at is None:
        return Leaf(path, value, tuple(role), tuple(labels), None, False)
    stack = stacks[role[at]]
    has_rows = np.shape(value)[:1] == (stack.spec.rows,)
    # Rows follow their table to any array. Other leaves stay with the array of their kind.
    role[at] = "" if has_rows else kind_of(stack.spec)
    return Leaf(path, value, tuple(role), tuple(labels), stack, has_rows)
