"""Sums and norms of trees whose leaves are arrays or `RowGrad`s."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import sharded_as_rows_of, with_trailing_axes
from jax_aclnn._core.dtypes import HALVES, INEXACT, widened
from jax_aclnn._core.workarounds import widen
from jax_aclnn._ops.terms import summed_over_devices, unstacked
from jax_aclnn._sparse.row_grad import (
    RowGrad,
    from_terms,
    is_row_grad,
    is_stacked,
    layout_of,
    merged_terms_of,
)


def _map(sparse: Callable[[RowGrad], RowGrad], dense: Callable[[Array], Array], tree: Any) -> Any:
    def each(x: Any) -> Any:
        if is_row_grad(x):
            return sparse(x)
        x = jnp.asarray(x)
        return dense(widen(x)).astype(x.dtype) if x.dtype in HALVES else dense(x)

    return jax.tree.map(each, tree, is_leaf=is_row_grad)


def sum(tree: Any, weights: ArrayInput | None = None) -> Any:
    """Sums each leaf over its leading axis, along which `scan`, `lax.map` or `vmap` stacked it.

    `weights` has a factor for each position on that axis.

    >>> gradient = ja.sparse.grad(lambda table, ids: ja.embedding(table, ids).sum())
    >>> stacked = jax.lax.map(lambda ids: gradient(jnp.zeros((3, 1)), ids), jnp.array([[0], [2]]))
    >>> ja.sparse.sum(stacked, [1.0, 0.5]).to_dense().tolist()
    [[1.0], [0.0], [0.5]]
    """
    if weights is not None:
        weights = arguments.as_array("sparse.sum", "weights", weights)
        if weights.ndim != 1 or weights.dtype.kind == "c":
            raise ValueError(
                f"sparse.sum: weights must be 1-D and real, got {jax.typeof(weights).str_short()}"
            )

    def dense(x: Array) -> Array:
        if x.ndim == 0:
            raise ValueError("sparse.sum: each leaf must have a leading axis, got a scalar")
        return (x if weights is None else x * _for_each(weights, x, x.ndim)).sum(0)

    return _map(functools.partial(_sum_of_stack, weights), dense, tree)


def _for_each(weights: Array, stack: Array, rank: int) -> Array:
    """The weights, to multiply the first `rank` axes of a stack."""
    if weights.shape != stack.shape[:1]:
        raise ValueError(
            f"sparse.sum: weights must have one number for each of the {stack.shape[0]} examples, "
            f"got shape {weights.shape}"
        )
    own = weights.astype(widened(stack.real.dtype)) if stack.dtype in INEXACT else weights
    return with_trailing_axes(sharded_as_rows_of(own, stack), rank)


def _sum_of_stack(weights: Array | None, stack: RowGrad) -> RowGrad:
    if not is_stacked(stack):
        raise ValueError(f"sparse.sum: each leaf must be a stack of gradients, got {stack}")
    layout = layout_of(stack)
    if len(stack.shape) > len(layout.shape) + 1:
        return jax.vmap(functools.partial(_sum_of_stack, weights), 1)(stack)
    terms = merged_terms_of(stack)
    if weights is not None:
        terms = terms.but(scales=terms.scale_values() * _for_each(weights, terms.rows, 2))
    return from_terms(layout, stack.dtype, unstacked(terms))


def psum(tree: Any, axis_name: Hashable) -> Any:
    """`jax.lax.psum`. For a `RowGrad`, the devices exchange ids and rows.

    >>> own = lambda x: ja.sparse.psum(ja.sparse.RowGrad.from_rows(1, x, (2,)), "devices")
    >>> jax.vmap(own, axis_name="devices")(jnp.array([1.0, 3.0]))[0].to_dense().tolist()
    [0.0, 4.0]
    """
    return _map(functools.partial(_psum, axis_name), lambda x: lax.psum(x, axis_name), tree)


def pmean(tree: Any, axis_name: Hashable) -> Any:
    """`jax.lax.pmean`. For a `RowGrad`, the devices exchange ids and rows.

    >>> own = lambda x: ja.sparse.pmean(ja.sparse.RowGrad.from_rows(1, x, (2,)), "devices")
    >>> jax.vmap(own, axis_name="devices")(jnp.array([1.0, 3.0]))[0].to_dense().tolist()
    [0.0, 2.0]
    """
    size = lax.axis_size(axis_name)
    return _map(lambda x: _psum(axis_name, x) / size, lambda x: lax.pmean(x, axis_name), tree)


def _psum(axis_name: Hashable, gradient: RowGrad) -> RowGrad:
    if is_stacked(gradient):
        return jax.vmap(functools.partial(_psum, axis_name))(gradient)
    terms = summed_over_devices(merged_terms_of(gradient), axis_name)
    return from_terms(layout_of(gradient), gradient.dtype, terms)


def global_norm(tree: Any) -> Array:
    """The joint Euclidean norm of all the leaves. It overflows only if the norm itself does.

    >>> gradient = ja.sparse.RowGrad.from_rows([1, 1], [[1.0], [2.0]], (9, 1))
    >>> float(ja.sparse.global_norm([gradient, jnp.array([4.0])]))
    5.0
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    sizes = [
        abs(widen(x) if x.dtype in INEXACT else x.astype(dtype)).astype(dtype)
        for x in _arrays_in(tree)
    ]
    largest = functools.reduce(jnp.maximum, (x.max(initial=0) for x in sizes), jnp.zeros((), dtype))
    # A power of two scales exactly. Its reciprocal must not be subnormal, which XLA would flush.
    limit = jnp.finfo(dtype).maxexp * 3 // 4
    exponent = jnp.clip(jnp.frexp(lax.stop_gradient(largest))[1], -limit, limit)
    unit = jnp.ldexp(jnp.ones((), dtype), exponent)
    squares = (jnp.sum((x / unit) ** 2) for x in sizes)
    return unit * jnp.sqrt(functools.reduce(jnp.add, squares, jnp.zeros((), dtype)))


def all_finite(tree: Any) -> Array:
    """Whether every leaf is finite. For a `RowGrad`, that is after its repeated ids are merged.

    >>> bool(ja.sparse.all_finite(ja.sparse.RowGrad.from_rows([1, 1], [3e38, 3e38], (2,))))
    False
    """
    finite = (jnp.isfinite(x).all() for x in _arrays_in(tree))
    return functools.reduce(jnp.logical_and, finite, jnp.array(True))


def _arrays_in(tree: Any) -> list[Array]:
    return [
        x.values if is_row_grad(x) else jnp.asarray(x) for x in jax.tree.leaves(tree, is_row_grad)
    ]
