"""Optimizer steps for a table whose rows are sharded over an explicit mesh.

Each device works out the steps of its own rows and later adds them, so the steps never travel.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from jax_aclnn._arguments import staged
from jax_aclnn._ops.checks import in_range
from jax_aclnn._ops.indexed import first_row
from jax_aclnn._sharding import axes_along, mesh_in_context, resharded, with_columns_of
from jax_aclnn._sparse.primitives import Terms, add_terms, take_step
from jax_aclnn._sparse.rules import Settings


class LocalTerms(Terms):
    """A list that is sharded as the table's rows are. Each part names only its own device's."""

    __slots__ = ()


def step_where_rows_are(
    rule: str, settings: Settings, terms: Terms, state: Sequence[Array]
) -> tuple[Terms, list[Array]]:
    """`take_step`, which gives `LocalTerms` for a state that is sharded by rows."""
    if state[0].ndim == 2:
        terms = terms._replace(rows=with_columns_of(state[0], terms.rows))
    if axes_along(state[0], 0) and (state[0].ndim == 2 or not axes_along(terms.rows, 1)):
        return _step_on_shards(rule, settings, terms.gathered(), list(state))
    return take_step(rule, settings, terms, len(state[0]), state)


def add_where_rows_are(table: Array, terms: Terms) -> Array:
    """`add_terms`, with no exchange for `LocalTerms`."""
    if isinstance(terms, LocalTerms) and axes_along(table, 0) == axes_along(terms.ids, 0):
        return _add_on_shards(table, terms)
    return add_terms(table, terms)


def _specs(table: Array, factored: bool) -> tuple[Any, Any]:
    """Those of the table or of a state, and of its terms."""
    spec = jax.typeof(table).sharding.spec
    listed: Any = P(spec[0])
    rows: Any = P(None if factored else spec[0], *tuple(spec)[1:])
    return spec, LocalTerms(listed, rows, listed, listed)


def _on_shards(table: Array, function: Any, *operands: Any, **specs: Any) -> Any:
    mesh = jax.typeof(table).sharding.mesh
    axes = {name for axis in range(table.ndim) for name in axes_along(table, axis)}
    with mesh_in_context(mesh):
        return jax.shard_map(function, mesh=mesh, axis_names=axes, check_vma=False, **specs)(
            *operands
        )


@staged(0)
def _step_on_shards(rule: str, settings: Settings, terms: Terms, state: list[Array]) -> Any:
    axes, bound = axes_along(state[0], 0), len(state[0])

    def step(settings: Settings, terms: Terms, state: list[Array]) -> Any:
        size = len(state[0])
        first = first_row(axes, size, terms.ids.dtype)
        own, state = take_step(rule, settings, terms._replace(ids=terms.ids - first), size, state)
        ids = jnp.where(in_range(own.ids, size), own.ids + first, bound)
        return LocalTerms(ids, *own[1:]), state

    spec, lists = _specs(state[0], factored=rule == "rowwise_adagrad")
    whole = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, terms)
    specs = {"in_specs": (P(), whole, spec), "out_specs": (lists, spec)}
    return _on_shards(state[0], step, settings, terms, state, **specs)


@staged()
def _add_on_shards(table: Array, terms: LocalTerms) -> Array:
    axes = axes_along(table, 0)

    def add(shard: Array, terms: LocalTerms) -> Array:
        first = first_row(axes, len(shard), terms.ids.dtype)
        return add_terms(shard, Terms(terms.ids - first, *terms[1:]))

    spec, lists = _specs(table, factored=terms.sources is not None)
    terms = terms._replace(rows=resharded(terms.rows, lists.rows))
    return _on_shards(table, add, table, terms, in_specs=(spec, lists), out_specs=spec)
