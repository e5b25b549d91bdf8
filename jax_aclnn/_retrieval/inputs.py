"""Converts and checks the table, the queries and the bias of the retrieval functions."""

from typing import Any

from jax import Array

from jax_aclnn._core.arguments import ArrayInput, as_floats
from jax_aclnn._ops.quantized_table import QuantizedTable, check_packed
from jax_aclnn._tables.specs import TableView


def as_view(op: str, table: Any) -> TableView:
    if isinstance(table, TableView):
        return table
    if isinstance(table, QuantizedTable):
        check_packed(op, table)
    else:
        table = as_floats(op, "table", table)
    if len(table.shape) != 2 or table.shape[1] == 0:
        raise ValueError(f"{op}: table must have shape (rows, width), got {table.shape}")
    return TableView(table, 0, table.shape[0])


def as_queries(op: str, queries: ArrayInput, view: TableView) -> Array:
    queries, width = as_floats(op, "queries", queries), view.array.shape[1]
    if queries.shape[-1:] != (width,):
        raise ValueError(
            f"{op}: queries must have shape (..., {width}), with the width of the table, "
            f"got {queries.shape}"
        )
    return queries


def as_row_values(op: str, name: str, x: ArrayInput | None, view: TableView) -> Array | None:
    array = None if x is None else as_floats(op, name, x)
    if array is not None and array.shape != (view.rows,):
        raise ValueError(
            f"{op}: {name} must have shape ({view.rows},), a value for each row, got {array.shape}"
        )
    return array
