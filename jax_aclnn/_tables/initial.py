"""The initial values of a `TableSet`'s rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._ops.feature_bags import index_dtype
from jax_aclnn._ops.indexed import checked_rows_or_none
from jax_aclnn._tables.layout import Stack
from jax_aclnn._tables.specs import Table


def values(key: Array, count: int, spec: Table) -> Array:
    return jax.random.normal(key, (count, spec.width), spec.dtype) * spec.width**-0.5


def rows(
    op: str, key: Array, stack: Stack, tables: Mapping[str, Table], ids: Mapping[str, ArrayInput]
) -> tuple[Array, Array] | None:
    """The rows of the stacked array that `ids` name, and new values for them."""
    parts = []
    for name, first_row in stack.first_rows.items():
        if name in ids:
            own = arguments.as_indices(op, f"the ids of table {name!r}", ids[name])
            own = checked_rows_or_none(f"{op}, table {name!r}", own, tables[name].rows)
            parts.append(
                jnp.where(own < 0, -1, own.astype(index_dtype(stack.spec.rows)) + first_row)
            )
    if not parts:
        return None
    joined = jnp.concatenate(parts)
    return joined, values(key, joined.shape[0], stack.spec)
