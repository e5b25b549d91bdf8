"""Gradients whose size follows the batch, not the table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_aclnn._arguments import FLOATS, INEXACT, VALUES
from jax_aclnn._backend import current_backend
from jax_aclnn._sparse import backward
from jax_aclnn._sparse.primitives import after_p
from jax_aclnn._sparse.row_grad import RowGrad, is_row_grad, terms_of, with_terms

__all__ = ["RowGrad", "grad", "value_and_grad"]


def grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad`, with a `RowGrad` for each table that only `embedding` and `embedding_bag` read.

    Any other parameter gets the usual array, as does a table that is read inside `scan`, `while`
    or `cond`, or after a cast or any other operation.

    >>> def loss(params, ids):
    ...     return ja.embedding(params["table"], ids).sum() * params["scale"]
    >>> ja.sparse.grad(loss)({"table": jnp.ones((1000, 4)), "scale": 2.0}, [7, 9])
    {'scale': Array(8., dtype=float32...), 'table': RowGrad(shape=(1000, 4), dtype=float32)}
    """

    @functools.wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, grads = _differentiate(fun, argnums, has_aux, args, kwargs)
        grads = _after(aux, grads)
        return (grads, aux) if has_aux else grads

    return gradient


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.value_and_grad`, with the gradients of `ja.sparse.grad`.

    >>> loss = lambda table: ja.embedding(table, [7, 9]).sum()
    >>> value, gradient = ja.sparse.value_and_grad(loss)(jnp.ones((1000, 4)))
    >>> float(value), gradient.indices.tolist()
    (8.0, [7, 9])
    """

    @functools.wraps(fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        value, aux, grads = _differentiate(fun, argnums, has_aux, args, kwargs)
        return (value, aux) if has_aux else value, _after((value, aux), grads)

    return value_and_gradient


def _differentiate(
    fun: Callable[..., Any], argnums: Any, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Any, Any]:
    several = isinstance(argnums, Sequence)
    chosen = list(argnums) if several else [argnums]
    if not all(-len(args) <= i < len(args) for i in chosen):
        raise TypeError(
            f"grad: argnums is {argnums}, but there are {len(args)} positional arguments"
        )
    chosen = [i % len(args) for i in chosen]
    moving = {i: args[i] for i in chosen}
    for leaf in jax.tree.leaves(moving):
        if (dtype := jax.typeof(leaf).dtype) not in INEXACT:
            raise TypeError(f"grad: the parameters must be floats or complex, got {dtype}")

    def with_aux(moving: dict[int, Any]) -> Any:
        result = fun(*(moving.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        return result if has_aux else (result, None)

    value, pull_back, aux = jax.vjp(with_aux, moving, has_aux=True)
    got = jax.tree.map(jax.typeof, value)
    if getattr(got, "shape", None) != () or got.dtype not in FLOATS:
        raise TypeError(f"grad: the function must return a real scalar, got {got}")
    one = jnp.ones_like(value)
    jaxpr, shapes = jax.make_jaxpr(lambda one: pull_back(one)[0], return_shape=True)(one)
    grads = jax.tree.unflatten(jax.tree.structure(shapes), backward.evaluate(jaxpr, one))
    return value, aux, tuple(grads[i] for i in chosen) if several else grads[chosen[0]]


def _after(outputs: Any, grads: Any) -> Any:
    """The same gradients, which XLA now cannot apply until all reads of the tables are over."""
    readers = [
        x
        for x in jax.tree.leaves((outputs, grads))
        if isinstance(x, jax.core.Tracer) and x.dtype in VALUES
    ]
    if not readers or not any(map(is_row_grad, jax.tree.leaves(grads, is_row_grad))):
        return grads
    zero = after_p(*readers, backend=current_backend())

    def delayed(gradient: RowGrad) -> RowGrad:
        terms = terms_of(gradient)
        return with_terms(gradient, terms._replace(ids=terms.ids + zero.astype(terms.ids.dtype)))

    return jax.tree.map(lambda x: delayed(x) if is_row_grad(x) else x, grads, is_leaf=is_row_grad)
