"""The transposes of lookups, which add rows into zeros, and the terms that they would add."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import mesh_in_context, replicated, resharded, spec_of
from jax_aclnn._core.dtypes import exceeds, widened
from jax_aclnn._ops.bag_primitives import bag_backward_p, membership
from jax_aclnn._ops.edge_primitives import edge_reduce_p
from jax_aclnn._ops.embedding_primitives import index_add_p
from jax_aclnn._ops.feature_primitives import features_backward_p
from jax_aclnn._sparse.autodiff.jaxprs import type_of_result
from jax_aclnn._sparse.autodiff.values import Value
from jax_aclnn._sparse.structure import Layout
from jax_aclnn._sparse.terms import Terms, as_rows


def transposes_a_lookup(eqn: JaxprEqn) -> bool:
    if eqn.primitive is edge_reduce_p.primitive:
        return eqn.params["params"].reversed and eqn.params["params"].op == "aggregate"
    adds = eqn.primitive in (index_add_p.primitive, bag_backward_p.primitive)
    return eqn.primitive is features_backward_p.primitive or (
        adds and eqn.params["params"].from_zeros
    )


def can_stay_sparse(eqn: JaxprEqn) -> bool:
    """For the transpose of a lookup."""
    shape = type_of_result(eqn).shape
    counts_rows = not exceeds(shape[0], jax.dtypes.canonicalize_dtype(int))
    return getattr(eqn.params["params"], "axis", 0) == 0 and len(shape) <= 2 and counts_rows


def terms_of_lookup(eqn: JaxprEqn, operands: list[Value]) -> Terms:
    """What the transpose of a lookup would add into zeros, with its ids checked."""
    table = type_of_result(eqn)
    values = [table, *(jnp.asarray(x.dense()) for x in operands[1:])]
    if eqn.primitive is features_backward_p.primitive:
        named = features_backward_p.terms(*features_backward_p.read(eqn, values))
        return Terms(**named | {"rows": as_rows(named["rows"], table.shape[1:])})
    extract = _from_rows if eqn.primitive is index_add_p.primitive else _from_bags
    with mesh_in_context(table.sharding.mesh):
        terms, layout = extract(eqn, values), Layout.of(table)
        return Terms(
            layout.padded(terms.ids).ravel(),
            as_rows(terms.rows, table.shape[1:]),
            None if terms.sources is None else terms.sources.astype(layout.id_dtype).ravel(),
            None if terms.scales is None else terms.scales.ravel(),
        )


def _with_columns_of(table: Any, rows: Array) -> Array:
    """`rows`, with their columns sharded as the table's are, and whole along the other axes."""
    columns = spec_of(table)[1:]
    return resharded(rows, (None,) * (rows.ndim - len(columns)) + columns, table)


def _from_rows(eqn: JaxprEqn, values: list[Any]) -> Terms:
    x, p = index_add_p.read(eqn, values)
    ids = index_add_p.checked(x.but(ids=replicated(x.ids)), p).ids
    return Terms(ids, _with_columns_of(x.table, x.values))


def _from_bags(eqn: JaxprEqn, values: list[Any]) -> Terms:
    x, p = bag_backward_p.read(eqn, values)
    lists = {name: getattr(x, name) for name in ("ids", "offsets", "weights", "positions")}
    x = bag_backward_p.checked(x.but(**jax.tree.map(replicated, lists)), p)
    bags, pooled = membership(x, p), _with_columns_of(x.table, x.pooled)
    per_list = 1 if x.offsets is None else x.offsets.shape[-1] - 1
    if p.mode == "pick" or per_list == 0:
        return Terms(bags.ids, bags.gradient_rows(p.mode, pooled, x.weights, x.positions))
    scales = bags.scales(p.mode, x.weights, widened(x.table.dtype))
    if x.offsets is None and isinstance(x.ids.size, int) and x.ids.size:
        return Terms(bags.ids, pooled, None, scales)
    shape = x.ids.shape[:-1]
    first_bags = jnp.arange(math.prod(shape), dtype="int32").reshape(*shape, 1) * per_list
    sources = first_bags + jnp.minimum(bags.bag, per_list - 1)
    return Terms(bags.ids, pooled, sources, scales)
