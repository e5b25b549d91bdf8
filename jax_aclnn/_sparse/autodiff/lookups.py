"""The transposes of lookups, which add rows to zeros or to a running sum, and their terms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import mesh_in_context, replicated, resharded, spec_of, zeros_like
from jax_aclnn._core.bounds import in_range, skipping
from jax_aclnn._core.dtypes import exceeds, widened
from jax_aclnn._core.primitive import STAND_IN, primitive_of
from jax_aclnn._ops.bag_primitives import BagParams, PooledBags, bag_backward_p, membership
from jax_aclnn._ops.edge_primitives import EdgeParams, Edges, edge_reduce_p
from jax_aclnn._ops.embedding_primitives import RowParams, index_add_p
from jax_aclnn._ops.feature_primitives import features_backward_p
from jax_aclnn._ops.indexed import Write, for_gradient
from jax_aclnn._ops.terms import Terms, as_rows
from jax_aclnn._sparse.autodiff.values import Value
from jax_aclnn._sparse.structure import Layout
from jax_aclnn._walk.jaxprs import type_of_result


def transposes_a_lookup(eqn: JaxprEqn) -> bool:
    op, p = primitive_of(eqn), eqn.params.get("params")
    if op is None or p is None or op not in (*_TERMS, features_backward_p):
        return False
    # The user of `accelerate` has not asked for a RowGrad where none is possible.
    if p.op == STAND_IN and not can_stay_sparse(eqn):
        return False
    if op is edge_reduce_p:
        return p.reversed and p.op not in ("segment_reduce", "segment_softmax")
    return op is features_backward_p or p.is_gradient


def can_stay_sparse(eqn: JaxprEqn) -> bool:
    """Whether `Terms` can stand for this transpose of a lookup."""
    shape = type_of_result(eqn).shape
    counts_rows = not exceeds(shape[0], jax.dtypes.canonicalize_dtype(int))
    is_plain = "sender_keys" not in eqn.params["names"]  # That of a maximum differs by column.
    is_table = getattr(eqn.params["params"], "axis", 0) == 0 and len(shape) <= 2
    return is_plain and is_table and counts_rows


def _total_at(eqn: JaxprEqn) -> int | None:
    """The position of the operand that it adds to, which may be zeros."""
    return next((i for i, k in enumerate(eqn.params["names"]) if k in _TOTALS), None)


_TOTALS = ("table", "tables", "start")


def running_sum(eqn: JaxprEqn, operands: list[Value]) -> Value | None:
    """What the transpose of a lookup adds to, unless that is known to be zeros."""
    at, from_zeros = _total_at(eqn), getattr(eqn.params["params"], "from_zeros", False)
    return None if at is None or from_zeros else operands[at]


def _read(eqn: JaxprEqn, operands: list[Value]) -> tuple[Any, Any, Any]:
    """Its primitive, operands and parameters, with only a type for what it adds to."""
    op: Any = primitive_of(eqn)
    at, table = _total_at(eqn), type_of_result(eqn)
    values = [table if i == at else jnp.asarray(x.dense()) for i, x in enumerate(operands)]
    return op, *op.read(eqn, values)


def added_to(eqn: JaxprEqn, operands: list[Value], total: Array | None) -> Array:
    """The transpose of a lookup, with `total` or else zeros in place of its running sum."""
    (op, x, p), table = _read(eqn, operands), type_of_result(eqn)
    with eqn.ctx.manager:
        if op is edge_reduce_p:
            return op(x.but(start=total), p)[0].astype(table.dtype)
        if op is features_backward_p:
            start = zeros_like(table) if total is None else total
            return op(x.but(tables=(start,)), p.but(from_zeros=total is None))[0]
        start, p = for_gradient(table, total, p)
        return op(x.but(table=start), p)


def terms_of_lookup(eqn: JaxprEqn, operands: list[Value]) -> Terms:
    """What the transpose of a lookup would add into zeros, with its ids checked."""
    (op, x, p), table = _read(eqn, operands), type_of_result(eqn)
    with mesh_in_context(table.sharding.mesh):
        if op is features_backward_p:
            return features_backward_p.terms(x, p)
        terms, layout = _TERMS[op](table, x, p), Layout.of(table)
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


def _from_rows(table: Any, x: Write, p: RowParams) -> Terms:
    ids = index_add_p.checked(x.but(ids=replicated(x.ids)), p).ids
    return Terms(ids, _with_columns_of(table, x.values))


def _from_bags(table: Any, x: PooledBags, p: BagParams) -> Terms:
    lists = {name: getattr(x, name) for name in ("ids", "offsets", "weights", "positions")}
    x = bag_backward_p.checked(x.but(**jax.tree.map(replicated, lists)), p)
    bags, pooled = membership(x, p), _with_columns_of(table, x.pooled)
    per_list = 1 if x.offsets is None else x.offsets.shape[-1] - 1
    if p.mode == "pick" or per_list == 0:
        columns = (...,) if table.ndim == 2 else (..., None)
        positions = None if x.positions is None else x.positions[columns]
        rows = bags.gradient_rows(p.mode, pooled[columns], x.weights, positions)
        return Terms(bags.ids, rows if table.ndim == 2 else rows[..., 0])
    scales = bags.scales(p.mode, x.weights, widened(table.dtype))
    if x.offsets is None and isinstance(x.ids.size, int) and x.ids.size:
        return Terms(bags.ids, pooled, None, scales)
    shape = x.ids.shape[:-1]
    first_bags = jnp.arange(math.prod(shape), dtype="int32").reshape(*shape, 1) * per_list
    sources = first_bags + jnp.minimum(bags.bag, per_list - 1)
    return Terms(bags.ids, pooled, sources, scales)


def _from_edges(table: Any, x: Edges, p: EdgeParams) -> Terms:
    """The edges are reversed, so their receivers name the table's rows."""
    lists = {name: getattr(x, name) for name in ("senders", "receivers", "weights")}
    x = edge_reduce_p.checked(x.but(**jax.tree.map(replicated, lists)), p)
    counted = in_range(x.senders, len(x.rows))
    ids, sources = skipping(x.receivers, ~counted), jnp.where(counted, x.senders, 0)
    return Terms(ids, _with_columns_of(table, x.rows), sources, x.weights)


_TERMS: dict[Any, Any] = {
    index_add_p: _from_rows,
    bag_backward_p: _from_bags,
    edge_reduce_p: _from_edges,
}
