"""The dot product of gradients, at a cost that follows their ids."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core.arrays import mesh_in_context, mesh_of, positions_along, shard_as, spec_of
from jax_aclnn._core.dtypes import FLOATS, widened
from jax_aclnn._core.workarounds import widen
from jax_aclnn._ops.edge_primitives import EdgeParams, Edges, edge_dots_p
from jax_aclnn._ops.terms import term_params
from jax_aclnn._sparse.row_grad import RowGrad, has_no_ids, is_row_grad, is_stacked


def vdot(a: Any, b: Any) -> Array:
    """The dot product of two trees, each leaf a `RowGrad` or an array, as if all were dense.

    It conjugates `a`, and half types give float32. Map it over both sides for a Gram matrix.

    >>> a = ja.sparse.RowGrad.from_rows([0, 1], [[1.0], [2.0]], (9, 1))
    >>> b = ja.sparse.RowGrad.from_rows([1, 2], [[10.0], [20.0]], (9, 1))
    >>> float(ja.sparse.vdot(a, b))
    20.0
    """
    structure: Any
    (firsts, structure), (seconds, other) = (
        jax.tree.flatten_with_path(tree, is_row_grad) for tree in (a, b)
    )
    if structure != other:
        raise ValueError(f"sparse.vdot: a and b must be trees alike, got {structure} and {other}")
    products = []
    for (path, first), (_, second) in zip(firsts, seconds, strict=True):
        if any(getattr(x, "dtype", None) == jax.float0 for x in (first, second)):
            continue  # This is the gradient of an integer.
        first, second = (x if is_row_grad(x) else jnp.asarray(x) for x in (first, second))
        if first.shape != second.shape:
            raise ValueError(
                f"sparse.vdot: a{jax.tree_util.keystr(path)} has shape {first.shape}, "
                f"but that of b has {second.shape}"
            )
        products.append(_of_leaves(first, second))
    return functools.reduce(jnp.add, products) if products else jnp.zeros(())


@jax.jit
def _of_leaves(a: Any, b: Any) -> Array:
    with mesh_in_context(mesh_of(jax.tree.leaves((a, b)))):
        if any(is_row_grad(x) and is_stacked(x) for x in (a, b)):
            return jax.vmap(_of_leaves)(a, b).sum()
        if is_row_grad(a) and is_row_grad(b):
            return _of_row_grads(a, b)
        if is_row_grad(a):
            return _of_arrays(a.values, term_params(a).take(b, a.indices))
        if is_row_grad(b):
            return _of_arrays(term_params(b).take(a, b.indices), b.values)
        return _of_arrays(a, b)


def _of_arrays(a: Array, b: Array) -> Array:
    """It is a product of matrices, so that under two `vmap`s it holds no array for each pair."""
    axes, dtype = range(a.ndim), widened(jnp.result_type(a, b, float))
    a, b = (widen(x).astype(dtype) for x in (a.conj(), shard_as(b, a)))
    sharding = jax.P() if any(spec_of(a)) else None
    return lax.dot_general(a, b, ((axes, axes), ((), ())), "highest", out_sharding=sharding)


def _of_row_grads(a: RowGrad, b: RowGrad) -> Array:
    dtype = widened(jnp.result_type(a.dtype, b.dtype))
    if has_no_ids(a) or has_no_ids(b):
        return jnp.zeros((), dtype)
    matches = _positions(a.indices, b)
    first, second = (widen(x.values).astype(dtype) for x in (a, b))
    if dtype not in FLOATS:
        return _of_arrays(first, term_params(b).take(second, matches))
    edges = Edges(second, matches, positions_along(matches, 0), pooled=shard_as(first, second))
    p = EdgeParams(op="sparse.vdot", backend=current_backend(), bound=len(first))
    return edge_dots_p(edges, p).sum()


def _positions(ids: Array, gradient: RowGrad) -> Array:
    """For each id, its first position in `gradient`, which has its whole sum, or else -1.

    It bisects by itself, because `jnp.searchsorted` fails under a `vmap` over a sharded axis.
    """
    among, take = gradient.indices, term_params(gradient).take
    ordered, order = lax.sort((among, positions_along(among, 0)), is_stable=True)
    at, length = jnp.zeros_like(ids, "int32"), len(among)
    while length > 1:
        half = length // 2
        at, length = jnp.where(take(ordered, at + (half - 1)) < ids, at + half, at), length - half
    return jnp.where((take(ordered, at) == ids) & (ids < gradient.shape[0]), take(order, at), -1)
