"""Where each table lies in the arrays of a `TableSet`. This is a stored format."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Mapping

import numpy as np

from jax_aclnn._tables.specs import Table

DEFAULT_LABEL = "default"
# The keys of format 1 have no digest.
FORMATS = (1, 2)


@dataclasses.dataclass(frozen=True)
class Stack:
    """The tables of one group, width and dtype, as one array. Older pickles name this class."""

    spec: Table
    first_rows: Mapping[str, int]


def kind_of(table: Table) -> str:
    """What the tables of one array have in common, which is the start of its key."""
    kind = f"{np.dtype(table.dtype).name}x{table.width}"
    return kind if table.group is None else f"{table.group}.{kind}"


def label_of(table: Table) -> str:
    return table.group or DEFAULT_LABEL


def stacks_of(tables: Mapping[str, Table], row_multiple: int, format: int) -> dict[str, Stack]:
    """The stack for each key. A key's digest changes whenever a row could come to mean another."""
    sizes: dict[str, dict[str, int]] = {}
    for name, table in sorted(tables.items()):
        sizes.setdefault(kind_of(table), {})[name] = table.rows
    stacks = {}
    for kind, own in sorted(sizes.items()):
        *firsts, total = itertools.accumulate(own.values(), initial=0)
        spec = dataclasses.replace(tables[next(iter(own))], rows=total + -total % row_multiple)
        digest = hashlib.sha256(json.dumps(own).encode()).hexdigest()[:8]
        key = kind if format == 1 else f"{kind}-{digest}"
        stacks[key] = Stack(spec, dict(zip(own, firsts, strict=True)))
    return stacks
