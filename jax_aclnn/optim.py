"""Optimizers that touch only the rows that a sparse gradient names.

They follow optax's `init`/`update` protocol, and take both `RowGrad` and dense leaves. Repeated ids
are merged before the update, and a row that no id names keeps its value and its state. A dense leaf
names every row. State for half parameters is float32. A learning rate may be an optax schedule.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._arguments import FLOATS, INEXACT, check_dtype, widened
from jax_aclnn._sparse.row_grad import is_row_grad, terms_of, with_terms
from jax_aclnn._sparse.row_shards import step_where_rows_are
from jax_aclnn._sparse.rules import RULES, Settings

__all__ = ["adagrad", "apply_updates", "clip_by_global_norm", "lazy_adam", "rowwise_adagrad", "sgd"]

_Rate = float | Array | Callable[[Array], Any]


class _Transformation(NamedTuple):
    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


# Users' checkpoints hold these three, so their names and fields must never change.
class SgdState(NamedTuple):
    count: Array  # type: ignore[assignment]


class AdagradState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: Any


class LazyAdamState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Any
    nu: Any


def sgd(learning_rate: _Rate) -> _Transformation:
    """Plain gradient descent, as `torch.optim.SGD`.

    >>> table, optimizer = jnp.zeros((3, 1)), ja.optim.sgd(0.5)
    >>> grads = ja.sparse.grad(lambda table: ja.embedding(table, [1, 1, 2]).sum())(table)
    >>> updates, state = optimizer.update(grads, optimizer.init(table))
    >>> ja.optim.apply_updates(table, updates).tolist()
    [[0.0], [-1.0], [-0.5]]
    """

    def update(updates: Any, state: SgdState, params: Any = None) -> tuple[Any, SgdState]:
        rate = _rate_at("sgd", learning_rate, state.count)
        return _scaled("sgd", updates, -rate), SgdState(_next(state.count))

    return _Transformation(lambda params: SgdState(_start()), update)


def adagrad(
    learning_rate: _Rate, *, initial_accumulator_value: float = 0.0, eps: float = 1e-10
) -> _Transformation:
    """Adagrad, as `torch.optim.Adagrad`: the step is `-rate * g / (sqrt(sum of g**2) + eps)`.

    `optax.adagrad` starts its sums at 0.1, so on small gradients its first steps are far smaller.
    """
    return _adagrad("adagrad", learning_rate, initial_accumulator_value, eps)


def rowwise_adagrad(learning_rate: _Rate, *, eps: float = 1e-8) -> _Transformation:
    """Adagrad with one sum for each row, of the mean of `g**2`: FBGEMM's exact row-wise Adagrad.

    Below two dimensions it is Adagrad.
    """
    return _adagrad("rowwise_adagrad", learning_rate, 0.0, eps)


def _adagrad(rule: str, learning_rate: _Rate, initial: float, eps: float) -> _Transformation:
    _check_settings(rule, initial_accumulator_value=initial, eps=eps)

    def init(params: Any) -> AdagradState:
        return AdagradState(_start(), _state_like(rule, params, initial))

    def update(updates: Any, state: AdagradState, params: Any = None) -> tuple[Any, AdagradState]:
        settings = Settings(_rate_at(rule, learning_rate, state.count), eps)
        steps, squares = _step(rule, settings, settings, updates, state.sum_of_squares)
        return steps, AdagradState(_next(state.count), squares)

    return _Transformation(init, update)


def lazy_adam(
    learning_rate: _Rate, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> _Transformation:
    """Adam on the rows that are named, as `torch.optim.SparseAdam`.

    The moments of other rows do not decay, and all rows share one count for the bias correction.
    On a dense gradient it is `torch.optim.Adam` and `optax.adam`.
    """
    _check_settings("lazy_adam", b1=b1, b2=b2, below=1)
    _check_settings("lazy_adam", eps=eps)

    def init(params: Any) -> LazyAdamState:
        return LazyAdamState(_start(), *(_state_like("lazy_adam", params, 0.0) for _ in range(2)))

    def update(updates: Any, state: LazyAdamState, params: Any = None) -> tuple[Any, LazyAdamState]:
        count = _next(state.count)
        # 1 - b**count, without the cancellation.
        first, second = (-jnp.expm1(count.astype(float) * jnp.log1p(b - 1.0)) for b in (b1, b2))
        rate = jnp.asarray(_rate_at("lazy_adam", learning_rate, state.count), first.dtype)
        sparse = Settings(rate * jnp.sqrt(second) / first, eps, 1 - b1, 1 - b2)
        # SparseAdam adds eps before the bias correction, and Adam adds it after.
        dense = sparse._replace(eps=jnp.asarray(eps, second.dtype) * jnp.sqrt(second))
        steps, nu, mu = _step("adam", sparse, dense, updates, state.nu, state.mu)
        return steps, LazyAdamState(count, mu, nu)

    return _Transformation(init, update)


def clip_by_global_norm(max_norm: float) -> _Transformation:
    """Scales all the gradients so that their joint norm is at most `max_norm`.

    It is `optax.clip_by_global_norm`, with the repeated ids of a `RowGrad` merged for the norm.
    """
    op = "clip_by_global_norm"
    _check_settings(op, max_norm=max_norm)

    def squared_norm(gradient: Any) -> Array:
        x = terms_of(gradient.coalesce()).rows if is_row_grad(gradient) else jnp.asarray(gradient)
        return jnp.sum(abs(x.astype(widened(x.dtype))) ** 2).astype(float)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        norm = jnp.sqrt(sum(map(squared_norm, jax.tree.leaves(updates, is_row_grad))))
        clipped = _scaled(op, updates, jnp.where(norm <= max_norm, 1, max_norm / norm))
        return jax.tree.map(_in_dtype_of, updates, clipped, is_leaf=is_row_grad), state

    return _Transformation(lambda params: (), update)


def apply_updates(params: Any, updates: Any) -> Any:
    """Adds updates to parameters, which keep their dtypes. A donated table is updated in place."""

    def apply(param: Any, update: Any) -> Any:
        if param is None or update is None:
            return param
        param = jnp.asarray(param)
        if is_row_grad(update):
            if update.shape != param.shape:
                raise ValueError(f"apply_updates: got {update} for a table of shape {param.shape}")
            return (update + param).astype(param.dtype)
        dtype = widened(param.dtype)
        return (param.astype(dtype) + jnp.asarray(update, dtype)).astype(param.dtype)

    return jax.tree.map(apply, params, updates, is_leaf=lambda x: x is None)


def _start() -> Array:
    return jnp.zeros((), "int32")


def _next(count: Array) -> Array:
    return jnp.minimum(count, jnp.iinfo("int32").max - 1) + 1


def _check_settings(op: str, below: float | None = None, **settings: Any) -> None:
    """Checks those that are numbers. `optax.inject_hyperparams` passes tracers."""
    for name, value in settings.items():
        if isinstance(value, int | float) and (not value >= 0 or (below and value >= below)):
            wanted = f"in [0, {below})" if below else "at least 0"
            raise ValueError(f"{op}: {name} must be {wanted}, got {value}")


def _rate_at(op: str, learning_rate: _Rate, count: Array) -> Any:
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    if shape := jnp.shape(rate):
        raise ValueError(f"{op}: the learning rate must be a scalar, got shape {shape}")
    return rate


def _in_dtype_of(old: Any, new: Any) -> Any:
    return new if is_row_grad(old) else new.astype(jnp.result_type(old))


def _scaled(op: str, updates: Any, factor: Any) -> Any:
    def scale(x: Any) -> Any:
        if is_row_grad(x):
            return x * factor
        x = jnp.asarray(x)
        check_dtype(op, "each gradient", x, INEXACT)
        return x.astype(widened(x.dtype)) * jnp.asarray(factor, widened(x.dtype))

    return jax.tree.map(scale, updates, is_leaf=is_row_grad)


def _state_like(rule: str, params: Any, initial: float) -> Any:
    def state(param: Any) -> Array:
        param = jnp.asarray(param)
        check_dtype(rule, "each parameter", param, FLOATS)
        if rule == "rowwise_adagrad" and param.ndim > 1:
            # Only the shape and the sharding of this sum are used.
            param = param.sum(tuple(range(1, param.ndim)))
        return jnp.full_like(param, initial, widened(param.dtype))

    return jax.tree.map(state, params)


def _step(rule: str, sparse: Settings, dense: Settings, grads: Any, *states: Any) -> list[Any]:
    """The tree of steps, followed by the new value of each tree of `states`."""
    structure: Any
    leaves, structure = jax.tree.flatten(grads, is_row_grad)
    groups = zip(leaves, *map(structure.flatten_up_to, states), strict=True)
    results = [
        _step_leaf(rule, sparse if is_row_grad(leaf) else dense, leaf, state)
        for leaf, *state in groups
    ]
    return [structure.unflatten([r[i] for r in results]) for i in range(1 + len(states))]


def _step_leaf(rule: str, settings: Settings, gradient: Any, state: Sequence[Any]) -> list[Any]:
    if not is_row_grad(gradient):
        gradient = jnp.asarray(gradient)
    dtype, state = widened(gradient.dtype), [jnp.asarray(x) for x in state]
    expected = gradient.shape[:1] if rule == "rowwise_adagrad" else gradient.shape
    if any(x.shape != expected for x in state):
        raise ValueError(
            f"{rule}: a gradient of shape {gradient.shape} needs state of shape {expected}, "
            f"got {state[0].shape}"
        )
    if is_row_grad(gradient):
        if any(x.dtype != dtype for x in state):
            raise TypeError(
                f"{rule}: {gradient} needs state of dtype {dtype}, got {state[0].dtype}"
            )
        terms, state = step_where_rows_are(rule, settings, terms_of(gradient), state)
        return [with_terms(gradient, terms), *state]
    dtype = state[0].dtype
    settings = Settings(*(jnp.asarray(setting, dtype) for setting in settings))
    step, changes = RULES[rule](settings, gradient.astype(dtype), *state)
    return [step, *(x + change for x, change in zip(state, changes, strict=True))]
