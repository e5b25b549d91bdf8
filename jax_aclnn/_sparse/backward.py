"""Evaluates a backward pass, keeping the gradients of tables sparse.

In its jaxpr, a table's gradient is a sum of equations that add rows into zeros. Those are put off.
If one reaches a result through nothing but sums, its ids and rows are returned in its place. Any
other use evaluates it as it stands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jax_aclnn._arguments import exceeds, widened
from jax_aclnn._ops.alike import alike_p
from jax_aclnn._ops.bag_primitives import checked_bags, gradient_rows, membership, spread_p
from jax_aclnn._ops.checks import checked_ids, in_range
from jax_aclnn._ops.rows import index_add_p
from jax_aclnn._primitive import with_absent
from jax_aclnn._sharding import mesh_in_context, replicated, with_columns_of
from jax_aclnn._sparse.primitives import Terms
from jax_aclnn._sparse.row_grad import RowGrad, row_grad, terms_of, with_terms

_CALLS = {"jit", "closed_call", "checkpoint", "remat2"}
_LAYOUT_ONLY = {"copy", "reshard", "sharding_constraint"}


@dataclasses.dataclass
class _Deferred:
    dense: Callable[[], Array]
    sparse: Callable[[], RowGrad] | None = None


def _dense(value: Any) -> Any:
    return value.dense() if isinstance(value, _Deferred) else value


def _is_sparse(value: Any) -> bool:
    return isinstance(value, _Deferred) and value.sparse is not None


def _finished(value: Any) -> Any:
    return value.sparse() if _is_sparse(value) else _dense(value)


def evaluate(closed: Any, *args: Any) -> list[Array | RowGrad]:
    return list(map(_finished, _run(closed, args)))


def _run(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = [*getattr(closed, "consts", ()), *args]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if _is_variable(v)}
    last_use.update((v, -1) for v in jaxpr.outvars if _is_variable(v))

    def read(atom: Any) -> Any:
        return values[atom] if _is_variable(atom) else atom.val

    for i, eqn in enumerate(jaxpr.eqns):
        values.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars))), strict=True))
        for variable in filter(_is_variable, eqn.invars):
            if last_use[variable] == i:  # An eager pass would otherwise keep every array alive.
                values.pop(variable, None)
    return list(map(read, jaxpr.outvars))


def _is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)


def _bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    dense = list(map(_dense, operands))
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*dense, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params

    def deferred(sparse: Callable[[], RowGrad] | None = None) -> list[_Deferred]:
        return [_Deferred(functools.cache(lambda: _bind(eqn, operands)[0]), sparse)]

    if _starts_a_gradient(eqn):
        return deferred(lambda: _extract(eqn, operands))
    if name == "broadcast_in_dim" or (name == "pvary" and isinstance(operands[0], _Deferred)):
        return deferred() if len(eqn.outvars) == 1 else _bind(eqn, operands)  # Perhaps the zeros.
    if eqn.primitive is alike_p.primitive and _is_sparse(operands[0]):
        return deferred(operands[0].sparse)
    if operands and len(eqn.outvars) == 1 and all(map(_is_sparse, operands)):
        first = operands[0].sparse
        if name == "add_any":
            return deferred(lambda: first() + operands[1].sparse())
        if name == "psum_invariant":
            return deferred(lambda: _gathered(first(), params["axes"]))
        same_dtype = eqn.outvars[0].aval.dtype == eqn.invars[0].aval.dtype  # type: ignore[attr-defined]
        if name in _LAYOUT_ONLY or (name == "convert_element_type" and same_dtype):
            return deferred(first)
    if name in (*_CALLS, "shard_map"):
        (body,) = jaxprs_in_params(params)
        if name == "shard_map" and _holds_a_gradient(body):
            return _run_sharded(eqn, body, operands)
        if name in _CALLS and (_holds_a_gradient(body) or any(map(_is_sparse, operands))):
            return _run(params.get("jaxpr") or params["call_jaxpr"], _recomputed(eqn, operands))
    return _bind(eqn, operands)


def _recomputed(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Keeps the promise of `jax.checkpoint` for a body that is run in line."""
    if not (eqn.params.get("differentiated") and eqn.params.get("prevent_cse")):
        return operands
    arrays = lax.optimization_barrier(
        {i: x for i, x in enumerate(operands) if isinstance(x, Array)}
    )
    return [arrays.get(i, x) for i, x in enumerate(operands)]


def _run_sharded(eqn: JaxprEqn, body: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Runs a `shard_map`, out of which the gradient of a replicated table can come sparse."""
    params = eqn.params
    manual = params.get("newly_manual_axes") or params["manual_axes"]

    def on_shard(*shards: Array) -> tuple[Any, ...]:
        results = zip(_run(body, shards), params["out_specs"], strict=True)
        whole = params["check_vma"]
        return tuple(_finished(x) if whole and not any(spec) else _dense(x) for x, spec in results)

    results = jax.shard_map(
        on_shard,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=manual,
        check_vma=params["check_vma"],
    )(*map(_dense, operands))
    return [
        _Deferred(x.to_dense, functools.partial(lambda x: x, x)) if isinstance(x, RowGrad) else x
        for x in results
    ]


def _starts_a_gradient(eqn: JaxprEqn) -> bool:
    if eqn.primitive not in (index_add_p.primitive, spread_p.primitive):
        return False
    table: Any = eqn.outvars[0].aval
    return (
        eqn.params["from_zeros"]
        and eqn.params["axis"] == 0
        and table.ndim == 2
        and not exceeds(table.shape[0], jax.dtypes.canonicalize_dtype(int))
    )


def _holds_a_gradient(jaxpr: Jaxpr) -> bool:
    return any(
        _starts_a_gradient(eqn) or any(map(_holds_a_gradient, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _extract(eqn: JaxprEqn, operands: Sequence[Any]) -> RowGrad:
    table: Any = eqn.outvars[0].aval
    present = [table, *(jnp.asarray(_dense(x)) for x in operands[1:])]
    params = {name: value for name, value in eqn.params.items() if name != "absent"}
    extract = _from_rows if eqn.primitive is index_add_p.primitive else _from_bags
    with mesh_in_context(table.sharding.mesh):
        terms = extract(*with_absent(present, eqn.params["absent"]), **params)
        bound = table.shape[0]
        dtype = "int64" if exceeds(bound, "int32") else "int32"
        ids = jnp.where(in_range(terms.ids, bound), terms.ids.astype(dtype), bound).ravel()
        sources = None if terms.sources is None else terms.sources.astype(dtype).ravel()
        rows = terms.rows.reshape(math.prod(terms.rows.shape[:-1]), table.shape[1])
        scales = None if terms.scales is None else terms.scales.ravel()
        return row_grad(table, Terms(ids, rows, sources, scales))


def _from_rows(table: Any, ids: Array, rows: Array, **params: Any) -> Terms:
    ids = checked_ids(replicated(ids), table.shape[0], 0, **params)
    return Terms(ids, with_columns_of(table, rows))


def _from_bags(table: Any, *operands: Any, **params: Any) -> Terms:
    ids, offsets, factors = jax.tree.map(replicated, operands[:3])
    pooled = with_columns_of(table, operands[3])
    ids, offsets = checked_bags(table, ids, offsets, **params)
    bags, mode = membership(table, ids, offsets, **params), params["mode"]
    per_list = 1 if offsets is None else offsets.shape[-1] - 1
    if mode == "pick" or per_list == 0:
        return Terms(bags.ids, gradient_rows(bags, mode, factors, pooled))
    lists = jnp.arange(math.prod(ids.shape[:-1]), dtype="int32").reshape(*ids.shape[:-1], 1)
    sources = lists * per_list + jnp.minimum(bags.bag, per_list - 1)
    return Terms(bags.ids, pooled, sources, bags.scales(mode, factors, widened(table.dtype)))


def _gathered(gradient: RowGrad, axes: Any) -> RowGrad:
    """The sum over devices, for which they exchange ids and rows."""
    terms = terms_of(gradient)
    if terms.sources is not None:
        first_row = lax.axis_index(axes).astype(terms.sources.dtype) * terms.rows.shape[0]
        terms = terms._replace(sources=terms.sources + first_row)
    gather = functools.partial(lax.all_gather, axis_name=axes, tiled=True, to="invarying")
    return with_terms(gradient, jax.tree.map(gather, terms))
