"""Transformations that wrap another. They return optax's types, and so need optax."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core import shortcuts
from jax_aclnn._core.dtypes import widened
from jax_aclnn._core.workarounds import order_after, widen
from jax_aclnn._ops.portable import zero_unless
from jax_aclnn._ops.terms import merge_p, term_params
from jax_aclnn._optim.rows import NOT_BY_ROWS, owners_of
from jax_aclnn._optim.sizes import check_ignores_sizes
from jax_aclnn._optim.stepping import SparseChange
from jax_aclnn._optim.updates import as_array
from jax_aclnn._sparse.donation import replacing
from jax_aclnn._sparse.reductions import all_finite
from jax_aclnn._sparse.row_grad import (
    RowGrad,
    from_terms,
    has_no_ids,
    ids_leaf,
    is_row_grad,
    layout_of,
    terms_of,
    with_values,
)


def lazy(transformation: Any) -> Any:
    """Runs any optax transformation on the rows that a `RowGrad` names, and on no others.

    The state is the transformation's own. State with a row for each row of a table, such as Adam's
    moments, is read and written only at the named rows. Dense gradients pass through unchanged.

    An elementwise transformation gives the named rows what it would on the dense gradient. Others
    may not, because they see a small table in place of each real one. The small table has a row for
    each id: the named rows, and zeros for repeats and padding.

    >>> import optax
    >>> table, optimizer = jnp.zeros((3, 1)), ja.optim.lazy(optax.sgd(1.0, momentum=0.5))
    >>> grads = ja.sparse.grad(lambda table: ja.embedding(table, [1]).sum())(table)
    >>> state = optimizer.init(table)
    >>> for _ in range(2):
    ...     updates, state = optimizer.update(grads, state, table)
    ...     table = ja.optim.apply_updates(table, updates)
    >>> table.tolist()
    [[0.0], [-2.5], [0.0]]
    """
    import optax

    inner, seen = optax.with_extra_args_support(transformation), set()

    def accumulates(state: Any) -> bool:
        return isinstance(state, optax.MultiStepsState | optax.ApplyEvery)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        structure: Any
        grads, structure = jax.tree.flatten(updates, is_row_grad)
        named = {i: _NamedRows(g) for i, g in enumerate(grads) if is_row_grad(g)}
        if not named:
            return inner.update(updates, state, params, **extra)
        if any(map(accumulates, jax.tree.leaves(state, accumulates))):
            raise ValueError(
                "lazy: a transformation that accumulates gradients over steps would update only "
                "the rows of the last one. Add the gradients first, with ja.sparse.sum or +."
            )
        tables = grads if params is None else structure.flatten_up_to(params)
        old, state_structure = jax.tree.flatten(state)
        counts = {i: rows.ids.shape[0] for i, rows in named.items()}
        owners = owners_of("lazy", inner, structure, tables, counts, len(old))

        def first_step(dense: list[Array]) -> Any:
            tree = structure.unflatten(dense)
            return inner.update(tree, inner.init(tree), tree, **extra)

        if (sizes := (structure, *((grads[i].shape, n) for i, n in counts.items()))) not in seen:
            check_ignores_sizes(first_step, grads, counts)
            seen.add(sizes)

        small_grads = [named[i].gradient if i in named else g for i, g in enumerate(grads)]
        small_state = [
            x if i is None else named[i].take(x) for x, i in zip(old, owners, strict=True)
        ]
        if params is not None:
            params = structure.unflatten(
                named[i].take(x) if i in named else x for i, x in enumerate(tables)
            )
        steps, small = inner.update(
            structure.unflatten(small_grads),
            jax.tree.unflatten(state_structure, small_state),
            params,
            **extra,
        )

        steps, (new, state_structure) = structure.flatten_up_to(steps), jax.tree.flatten(small)
        reads = [x for rows in named.values() for x in rows.taken]
        if any(isinstance(x, jax.core.Tracer) for x in reads):
            zero = order_after(reads, current_backend())
            for rows in named.values():
                rows.ids += zero.astype(rows.ids.dtype)
        new = [
            after if i is None else named[i].put(before, after)
            for before, after, i in zip(old, new, owners, strict=True)
        ]
        steps = [named[i].as_update(x, tables[i]) if i in named else x for i, x in enumerate(steps)]
        return structure.unflatten(steps), jax.tree.unflatten(state_structure, new)

    return optax.GradientTransformationExtraArgs(inner.init, update)


class _NamedRows:
    """Copies the rows that a RowGrad names to a small table, laid out as its values, and back."""

    def __init__(self, gradient: RowGrad):
        self._like = gradient
        self._params = term_params(gradient, "lazy")
        self.gradient, self._read_ids = merge_p(terms_of(gradient), self._params)
        self.ids = self._read_ids
        self.taken: list[Array] = []

    def take(self, table: Any) -> Array:
        if jnp.shape(table)[:1] != self._like.shape[:1]:
            raise ValueError(
                f"lazy: got {self._like} for a parameter or a state of shape {jnp.shape(table)}"
            )
        self.taken.append(self._params.take(as_array(table), self._read_ids))
        return self.taken[-1]

    def put(self, table: Any, rows: Array) -> Array:
        table = as_array(table)
        if rows.shape != (*self.ids.shape, *table.shape[1:]):
            raise ValueError(NOT_BY_ROWS.format("lazy", table.shape))
        if has_no_ids(self._like):
            return table
        new = replacing(table, self._params.put(table, self.ids, rows))
        SparseChange.note(table, new, self._like)
        return new

    def as_update(self, rows: Array, table: Any) -> RowGrad:
        steps, applied = widen(rows), None
        # The rows are merged and already read, so adding them need not sort or read again.
        if isinstance(table, jax.core.Tracer) and widened(table.dtype) == steps.dtype:
            applied = table, self._params.put(table, self.ids, widen(self.take(table)) + steps)
        return with_values(self._like, zero_unless(self.ids < self._params.bound, rows), applied)


def apply_if_finite(optimizer: Any, max_consecutive_errors: int) -> Any:
    """`optax.apply_if_finite`, with the same state, for `RowGrad`s and half types too.

    A step whose gradients are not all finite changes nothing, and copies no table. After
    `max_consecutive_errors` such steps in a row, the next ones are taken anyway.

    >>> optimizer, grads = ja.optim.apply_if_finite(ja.optim.sgd(1.0), 3), jnp.array([1, jnp.nan])
    >>> optimizer.update(grads, optimizer.init(grads))[0].tolist()
    [0.0, 0.0]
    """
    import optax

    inner = optax.with_extra_args_support(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        finite = all_finite(updates)
        errors = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        taken = finite | (errors > max_consecutive_errors)
        # A `cond` would copy the tables. So a skipped step turns all its ids into padding instead.
        grads = jax.tree.map(
            lambda g: _naming_rows_if(taken, g) if is_row_grad(g) else g,
            updates,
            is_leaf=is_row_grad,
        )
        guarded = {id(ids_leaf(g)) for g in jax.tree.leaves(grads, is_row_grad) if is_row_grad(g)}
        steps, new = inner.update(grads, state.inner_state, params, **extra)

        def step_if_taken(step: Any) -> Any:
            if not is_row_grad(step):
                return jnp.where(taken, step, jnp.zeros_like(step))
            return step if id(ids_leaf(step)) in guarded else _naming_rows_if(taken, step)

        def state_if_taken(before: Any, after: Any) -> Any:
            change = shortcuts.recall(after, SparseChange)
            if after is before or (
                change and change.old() is before and id(change.ids()) in guarded
            ):
                return after
            return jnp.where(taken, after, before)

        total = state.total_notfinite
        return jax.tree.map(step_if_taken, steps, is_leaf=is_row_grad), optax.ApplyIfFiniteState(
            notfinite_count=errors,
            last_finite=finite,
            total_notfinite=jnp.where(finite, total, optax.safe_increment(total)),
            inner_state=jax.tree.map(state_if_taken, state.inner_state, new),
        )

    init = optax.apply_if_finite(inner, max_consecutive_errors).init
    return optax.GradientTransformationExtraArgs(init, update)


def _naming_rows_if(condition: Array, gradient: RowGrad) -> RowGrad:
    terms = terms_of(gradient)
    ids = jnp.where(condition, terms.ids, gradient.shape[0])
    return from_terms(layout_of(gradient), gradient.dtype, terms.but(ids=ids))
