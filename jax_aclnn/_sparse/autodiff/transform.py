"""`grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_aclnn._backends import current_backend
from jax_aclnn._core.arrays import mesh_in_context, resharded, spec_of
from jax_aclnn._core.dtypes import FLOATS, INEXACT, VALUES
from jax_aclnn._core.workarounds import order_after
from jax_aclnn._ops.terms import Terms, unreshaped
from jax_aclnn._sparse.autodiff.backward import walk_backward
from jax_aclnn._sparse.autodiff.casts import casting_rows
from jax_aclnn._sparse.autodiff.values import Value
from jax_aclnn._sparse.row_grad import from_terms
from jax_aclnn._sparse.structure import Layout
from jax_aclnn._tables.reading import is_array_of_a_set
from jax_aclnn._walk.jaxprs import place_of


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    strict: Any = True,
) -> Callable[..., Any]:
    """`jax.grad`, with a `RowGrad` for each table that only `embedding` and `embedding_bag` read.

    An array of a `TableSet` that `fun` does not read gets a `RowGrad` with no ids.

    Args:
        fun: As for `jax.grad`. So are `argnums` and `has_aux`.
        strict: If true, a table that is looked up gets a `RowGrad`, or else the call raises. If
            false, it gets a `RowGrad` where it can, and an array if it is also used in another way.
            To choose for each parameter, pass a tree of booleans like the parameters.

    >>> def loss(params, ids):
    ...     return ja.embedding(params["table"], ids).sum() * params["scale"]
    >>> grads = ja.sparse.grad(loss)({"table": jnp.ones((1000, 2)), "scale": 2.0}, [7, 9])
    >>> float(grads["scale"]), grads["table"]
    (4.0, RowGrad(shape=(1000, 2), dtype=float32, 2 rows: {7: [2. 2.], 9: [2. 2.]}))
    """

    @functools.wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, grads = _differentiate(_Request(fun, argnums, has_aux, strict, False), args, kwargs)
        return (grads, aux) if has_aux else grads

    return gradient


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    strict: Any = True,
) -> Callable[..., Any]:
    """`jax.value_and_grad`, with the gradients of `ja.sparse.grad`.

    >>> loss = lambda table: ja.embedding(table, [7, 9]).sum()
    >>> value, gradient = ja.sparse.value_and_grad(loss)(jnp.ones((1000, 4)))
    >>> float(value), gradient.indices.tolist()
    (8.0, [7, 9])
    """

    @functools.wraps(fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        request = _Request(fun, argnums, has_aux, strict, True)
        value, aux, grads = _differentiate(request, args, kwargs)
        return (value, aux) if has_aux else value, grads

    return value_and_gradient


class _Request(NamedTuple):
    fun: Callable[..., Any]
    argnums: int | Sequence[int]
    has_aux: bool
    strict: Any
    wants_value: bool


def _differentiate(request: _Request, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    argnums = request.argnums
    chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= i < len(args) for i in chosen):
        raise TypeError(
            f"grad: argnums is {argnums}, but there are {len(args)} positional arguments"
        )
    chosen = [i % len(args) for i in chosen]
    moving = {i: args[i] for i in chosen}
    leaves, paths = jax.tree.leaves(moving), [path for path, _ in jax.tree.leaves_with_path(moving)]
    names = [jax.tree_util.keystr(path[1:]) or f"in argument {path[0].key}" for path in paths]
    for leaf, name in zip(leaves, names, strict=True):
        _check_parameter(leaf, name)
    strict = _strictness(request, chosen, moving)

    def with_aux(moving: dict[int, Any]) -> Any:
        result = request.fun(*(moving.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        return result if request.has_aux else (result, None)

    # Moving a cast from a table to its rows means tracing the loss. That is done only for traced
    # parameters, because an eager loss may branch on their values.
    traced = [isinstance(x, jax.core.Tracer) for x in leaves]
    function = casting_rows(with_aux, traced) if any(traced) else with_aux
    value, pull_back, aux = jax.vjp(function, moving, has_aux=True)
    got = jax.tree.map(jax.typeof, value)
    if getattr(got, "shape", None) != () or got.dtype not in FLOATS:
        raise TypeError(f"grad: the function must return a real scalar, got {got}")
    one = jnp.ones_like(value)
    program = jax.make_jaxpr(lambda one: pull_back(one)[0])(one)
    cotangents = walk_backward(program, [Value.of(one)])
    found = [
        _no_terms(table)
        if x.parts == () and is_array_of_a_set(path, table.shape)
        else _finished(x, own, name)
        for x, table, path, own, name in zip(
            cotangents, program.out_avals, paths, strict, names, strict=True
        )
    ]
    found = _in_order(found, (value if request.wants_value else None, aux))
    grads = jax.tree.unflatten(
        jax.tree.structure(moving),
        [
            from_terms(Layout.of(table), table.dtype, x, leaf) if isinstance(x, Terms) else x
            for x, table, leaf in zip(found, program.out_avals, leaves, strict=True)
        ],
    )
    several = isinstance(argnums, Sequence)
    return value, aux, tuple(grads[i] for i in chosen) if several else grads[chosen[0]]


def _check_parameter(leaf: Any, name: str) -> None:
    try:
        kind = jax.typeof(leaf).dtype
    except TypeError:
        kind = f"a {type(leaf).__name__}"
    if isinstance(kind, str) or kind not in INEXACT:
        raise TypeError(
            f"grad: the parameters must be floats or complex, but the leaf {name} is {kind}. "
            "Differentiate only the float leaves: split the model first, with "
            "nnx.split(model, nnx.Param, ...) or eqx.partition(model, eqx.is_inexact_array)."
        )


def _strictness(request: _Request, chosen: list[int], moving: dict[int, Any]) -> list[bool]:
    """The value of `strict` for each leaf of `moving`, the arguments being differentiated."""
    several = isinstance(request.argnums, Sequence)
    params = tuple(moving[i] for i in chosen) if several else moving[chosen[0]]
    try:
        flags = jax.tree.broadcast(request.strict, params)
    except ValueError as error:
        raise ValueError(
            f"grad: strict must be a boolean, or a tree of them like the parameters: {error}"
        ) from None
    leaves = jax.tree.leaves(dict(zip(chosen, flags if several else [flags], strict=True)))
    if wrong := [flag for flag in leaves if not isinstance(flag, bool | np.bool_)]:
        raise TypeError(f"grad: strict must hold booleans that are not traced, got {wrong[0]!r}")
    return list(map(bool, leaves))


def _no_terms(table: Any) -> Terms:
    with mesh_in_context(table.sharding.mesh):
        rows = jnp.zeros((0, *table.shape[1:]), table.dtype)
        ids = jnp.zeros(0, Layout.of(table).id_dtype)
        return Terms(ids, resharded(rows, (None, *spec_of(table)[1:]), table))


def _finished(cotangent: Value, strict: bool, name: str) -> Array | Terms:
    if cotangent.is_sparse:
        return cotangent.terms()
    if strict and cotangent.looked_up:
        raise ValueError(
            f"grad: the table {name} is looked up, but its gradient would be dense, because of "
            f"{_describe(cotangent.use)}. Look up the rows first and apply that to them. Or, to "
            "accept a dense gradient, pass strict=False, or a tree of booleans for strict."
        )
    return cotangent.dense()


_OUR_FOLDER = f"{Path(__file__).parents[2]}/"
_STACKED = "a lookup in a stack of tables, which vmap also makes of a cond on mapped values"
# For errors: maps a primitive of the backward pass to what the user wrote in the forward pass.
_USES = {
    "broadcast_in_dim": "a sum",
    "reduce_sum": "a broadcast",
    "pad": "a slice",
    "dynamic_update_slice": "a slice",
    "scatter-add": "indexing or jnp.take",
    "select_n": "jnp.where, or a cond under vmap",
    "jax_aclnn_scatter_add": "ja.gather",
    "jax_aclnn_index_add": _STACKED,
    "jax_aclnn_embedding_bag_backward": _STACKED,
    "jax_aclnn_edge_reduce": "ja.aggregate with heads, or with a maximum",
    "scan": "a scan that carries it or runs over it",
}


def _describe(use: JaxprEqn | None) -> str:
    if use is None:
        return "something other than a lookup"
    name, place = _USES.get(use.primitive.name, use.primitive.name), place_of(use)
    return name if not place or place.startswith(_OUR_FOLDER) else f"{name} at {place}"


def _in_order(grads: list[Array | Terms], outputs: Any) -> list[Array | Terms]:
    """Makes the gradients' ids depend on everything that reads the tables.

    XLA must then finish those reads before an update, so it need not copy a donated table.
    """
    reads = [
        unreshaped(x)
        for x in jax.tree.leaves((outputs, grads))
        if isinstance(x, jax.core.Tracer) and x.dtype in VALUES
    ]
    if not reads or not any(isinstance(x, Terms) for x in grads):
        return grads
    zero = order_after(reads, current_backend())
    return [
        x.but(ids=x.ids + zero.astype(x.ids.dtype)) if isinstance(x, Terms) else x for x in grads
    ]
