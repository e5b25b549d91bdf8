"""The rows of any optimizer's state: which leaves have them, and starting some afresh."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arrays import replicated
from jax_aclnn._ops.embedding import index_copy
from jax_aclnn._ops.indexed import checked_rows_or_none

NOT_BY_ROWS = (
    "{}: the transformation's state has a leaf of shape {}, which depends on the size of a table "
    "but does not have a row for each of its rows. Give that table an elementwise transformation, "
    "with optax.partition."
)


def owners_of(
    op: str, inner: Any, structure: Any, params: list[Any], sparse: dict[int, int], count: int
) -> list[int | None]:
    """For each leaf of the state, the number of the table whose rows it follows, or None.

    Shapes alone cannot tell, because a table and a dense parameter may have the same shape. So this
    makes table i longer by i + 1 rows, and sees which leaves of the state grow by that much.

    `sparse` maps each table's number to the size of its small table. The state for that size must
    differ only in its number of rows.
    """

    def state_shapes(growth: dict[int, int]) -> list[tuple[int, ...]]:
        types = [
            jax.ShapeDtypeStruct((x.shape[0] + growth[i], *x.shape[1:]), x.dtype)
            if i in growth
            else jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))
            for i, x in enumerate(params)
        ]
        return [
            x.shape for x in jax.tree.leaves(jax.eval_shape(inner.init, structure.unflatten(types)))
        ]

    usual, grown = state_shapes(dict.fromkeys(sparse, 0)), state_shapes({i: i + 1 for i in sparse})
    small = state_shapes({i: size - params[i].shape[0] for i, size in sparse.items()})
    if len(usual) != count:
        raise ValueError(f"{op}: expected a state of {len(usual)} arrays, got one of {count}")

    def owner(before: tuple[int, ...], after: tuple[int, ...]) -> int | None:
        if before == after:
            return None
        i = after[0] - before[0] - 1 if before and before[1:] == after[1:] else None
        if i not in sparse or before[0] != params[i].shape[0]:
            raise ValueError(NOT_BY_ROWS.format(op, before))
        return i

    owners = [owner(*pair) for pair in zip(usual, grown, strict=True)]
    for before, after, i in zip(usual, small, owners, strict=True):
        if after != (before if i is None else (sparse[i], *before[1:])):
            raise ValueError(NOT_BY_ROWS.format(op, before))
    return owners


def reset_rows(optimizer: Any, params: Any, state: Any, rows: Any) -> tuple[Any, Any]:
    """Gives some rows of tables new values, and the state that `optimizer.init` would give them.

    Counts of steps stay as they are. Under `jit`, with `params` and `state` donated, the cost
    follows the ids.

    Args:
        optimizer: One of `ja.optim` or of optax, or any chain, partition or wrapper of them.
        params: The parameters.
        state: The optimizer's state for them.
        rows: A tree like `params`, of None or `(ids, values)`. A dict may leave out a None.
            An id of -1 names no row.

    >>> table, optimizer = jnp.ones((3, 1)), ja.optim.adagrad(1.0)
    >>> _, state = optimizer.update(table, optimizer.init(table))
    >>> table, state = ja.optim.reset_rows(optimizer, table, state, ([2, -1], [[5], [6]]))
    >>> table.ravel().tolist(), state.sum_of_squares.ravel().tolist()
    ([1.0, 1.0, 5.0], [1.0, 1.0, 0.0])
    """
    op = "reset_rows"
    structure: Any
    leaves, structure = jax.tree.flatten(params)
    names = [
        jax.tree_util.keystr(path) or "params" for path, _ in jax.tree.leaves_with_path(params)
    ]
    given = zip(names, leaves, _for_each_leaf(op, params, rows), strict=True)
    named = {i: _checked(op, *own) for i, own in enumerate(given) if own[2] is not None}
    if not named:
        return params, state
    old, state_structure = jax.tree.flatten(state)
    owners = owners_of(
        op, optimizer, structure, leaves, {i: len(ids) for i, (ids, _) in named.items()}, len(old)
    )

    for x, i in zip(old, owners, strict=True):
        if i is not None and jnp.shape(x)[:1] != leaves[i].shape[:1]:
            raise ValueError(
                f"{op}: {names[i]} has {len(leaves[i])} rows, but its state is {jnp.shape(x)}"
            )

    @jax.jit  # So that the state of the other parameters is never computed.
    def initial_rows(small: list[Array]) -> dict[int, Array]:
        fresh = jax.tree.leaves(optimizer.init(structure.unflatten(small)))
        return {k: fresh[k] for k, i in enumerate(owners) if i is not None}

    def put(array: Any, i: int, values: Array) -> Array:
        return index_copy(array, 0, named[i][0], values.astype(array.dtype), out_of_range="ignore")

    fresh = initial_rows([named[i][1] if i in named else x for i, x in enumerate(leaves)])
    new = [
        x if i is None else put(x, i, fresh[k])
        for k, (x, i) in enumerate(zip(old, owners, strict=True))
    ]
    leaves = [put(x, i, named[i][1]) if i in named else x for i, x in enumerate(leaves)]
    return structure.unflatten(leaves), jax.tree.unflatten(state_structure, new)


def _for_each_leaf(op: str, params: Any, rows: Any) -> list[Any]:
    """The entry of `rows` for each leaf of `params`. None may stand for a whole subtree."""
    if rows is None:
        return [None] * len(jax.tree.leaves(params))
    # Flax has dicts of its own, and puts each array in a box.
    if isinstance(params, Mapping) and isinstance(rows, Mapping) and params.keys() >= rows.keys():
        keyed = jax.tree.leaves_with_path(params, lambda x: x is not params)
        return [each for (at,), x in keyed for each in _for_each_leaf(op, x, rows.get(at.key))]
    if (
        isinstance(rows, tuple)
        and not isinstance(params, Mapping | Sequence)
        and len(jax.tree.leaves(params)) == 1
    ):
        return [rows]
    node: Any
    children, node = jax.tree.flatten(params, lambda x: x is not params)
    if children and children[0] is params:
        return [rows]
    try:
        pairs = zip(children, node.flatten_up_to(rows), strict=True)
    except ValueError as error:
        raise ValueError(f"{op}: rows must be a tree like params: {error}") from None
    return [entry for pair in pairs for entry in _for_each_leaf(op, *pair)]


def _checked(op: str, name: str, table: Any, entry: Any) -> tuple[Array, Array]:
    """Flat ids, and a row of the table's dtype for each."""
    if not isinstance(entry, tuple | list) or len(entry) != 2 or jnp.ndim(table) == 0:
        raise TypeError(f"{op}: the rows of {name} must be None, or (ids, values) for a table")
    ids = arguments.as_indices(op, f"the ids of {name}", entry[0])
    values = arguments.as_dtype(op, f"the values of {name}", entry[1], table.dtype)
    if values.ndim and values.shape != ids.shape + table.shape[1:]:
        raise ValueError(
            f"{op}: the values of {name} must have shape {ids.shape + table.shape[1:]}, a row for "
            f"each id, got {values.shape}"
        )
    values = jnp.broadcast_to(replicated(values), ids.shape + table.shape[1:])
    flat = checked_rows_or_none(f"{op}, {name}", ids, table.shape[0])
    return flat, values.reshape(ids.size, *table.shape[1:])
