"""Where each table lies in the arrays of a `TableSet`. This is a stored format."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax_aclnn._tables.specs import Table

DEFAULT_LABEL = "default"


@dataclasses.dataclass(frozen=True)
class Stack:
    """The tables of one group, width and dtype, as one array."""

    spec: Table
    first_rows: Mapping[str, int]


def key_of(table: Table) -> str:
    kind = f"{np.dtype(table.dtype).name}x{table.width}"
    return kind if table.group is None else f"{table.group}.{kind}"


def label_of(table: Table) -> str:
    return table.group or DEFAULT_LABEL


def stacks_of(tables: Mapping[str, Table], row_multiple: int) -> dict[str, Stack]:
    names: dict[str, list[str]] = {}
    for name, table in sorted(tables.items()):
        names.setdefault(key_of(table), []).append(name)
    stacks = {}
    for key, own in sorted(names.items()):
        *firsts, total = np.cumsum([0, *(tables[name].rows for name in own)]).tolist()
        spec = dataclasses.replace(tables[own[0]], rows=total + -total % row_multiple)
        stacks[key] = Stack(spec, dict(zip(own, firsts, strict=True)))
    return stacks
