"""Optimizers that touch only the rows that a sparse gradient names.

They follow optax's `init`/`update` protocol, and take both `RowGrad` and dense leaves. Repeated ids
are merged before the update, and a row that no id names keeps its value and its state. A dense leaf
names every row. State for half parameters is float32. A learning rate may be an optax schedule.

`weight_decay` is decoupled, as in `optax.adamw`: a named row also moves by
`-learning_rate * weight_decay * row`, once a step. It needs `params` in `update`. `ftrl` has `l2`
in its place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core.arguments import check_dtype
from jax_aclnn._core.dtypes import INEXACT, widened
from jax_aclnn._core.workarounds import widen
from jax_aclnn._optim import rules, settings
from jax_aclnn._optim.rows import reset_rows
from jax_aclnn._optim.settings import Rate, Scalar
from jax_aclnn._optim.stepping import Settings, Transformation, optimizer
from jax_aclnn._optim.updates import apply_updates
from jax_aclnn._optim.wrappers import apply_if_finite, lazy
from jax_aclnn._sparse.reductions import global_norm
from jax_aclnn._sparse.row_grad import is_row_grad

__all__ = [
    "adagrad",
    "apply_if_finite",
    "apply_updates",
    "clip_by_global_norm",
    "ftrl",
    "lazy",
    "lazy_adam",
    "reset_rows",
    "rowwise_adagrad",
    "rowwise_adam",
    "sgd",
]


# Users' checkpoints hold these, so their names and fields must never change. Under
# `optax.inject_hyperparams` they also hold each setting whose default is a number. So a setting
# that is added to a released optimizer defaults to None.
class SgdState(NamedTuple):
    count: Array  # type: ignore[assignment]


class AdagradState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: Any


class LazyAdamState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Any
    nu: Any


class FtrlState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: Any
    linear: Any


def sgd(learning_rate: Rate, *, weight_decay: Scalar | None = None) -> Transformation:
    """Plain gradient descent, as `torch.optim.SGD`.

    >>> table, optimizer = jnp.zeros((3, 1)), ja.optim.sgd(0.5)
    >>> grads = ja.sparse.grad(lambda table: ja.embedding(table, [1, 1, 2]).sum())(table)
    >>> updates, state = optimizer.update(grads, optimizer.init(table))
    >>> ja.optim.apply_updates(table, updates).tolist()
    [[0.0], [-1.0], [-0.5]]
    """
    return optimizer(
        "sgd", rules.SGD, SgdState, learning_rate, lambda rate, *_: {"rate": rate}, weight_decay
    )


def adagrad(
    learning_rate: Rate,
    *,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    weight_decay: Scalar | None = None,
) -> Transformation:
    """Adagrad, as `torch.optim.Adagrad`: the step is `-rate * g / (sqrt(sum of g**2) + eps)`.

    `optax.adagrad` starts its sums at 0.1, so on small gradients its first steps are far smaller.

    >>> optimizer, grads = ja.optim.adagrad(0.5), jnp.array([[1.0, -7.0]])
    >>> [round(x, 3) for x in optimizer.update(grads, optimizer.init(grads))[0][0].tolist()]
    [-0.5, 0.5]
    """
    return _adagrad(rules.ADAGRAD, learning_rate, initial_accumulator_value, eps, weight_decay)


def rowwise_adagrad(
    learning_rate: Rate,
    *,
    eps: Scalar = 1e-8,
    initial_accumulator_value: Scalar | None = None,
    weight_decay: Scalar | None = None,
) -> Transformation:
    """Adagrad with one sum for each row, of the mean of `g**2`: FBGEMM's exact row-wise Adagrad.

    For a scalar or a 1-D parameter, it is the same as `adagrad`.

    >>> optimizer, grads = ja.optim.rowwise_adagrad(0.5), jnp.array([[1.0, -7.0]])
    >>> [round(x, 3) for x in optimizer.update(grads, optimizer.init(grads))[0][0].tolist()]
    [-0.1, 0.7]
    """
    initial = 0.0 if initial_accumulator_value is None else initial_accumulator_value
    return _adagrad(rules.ROWWISE_ADAGRAD, learning_rate, initial, eps, weight_decay)


def _adagrad(
    rule: rules.Rule, learning_rate: Rate, initial: Scalar, eps: Scalar, weight_decay: Scalar | None
) -> Transformation:
    eps = settings.checked_eps(rule.name, eps)
    return optimizer(
        rule.name,
        rule,
        AdagradState,
        learning_rate,
        lambda rate, *_: {"rate": rate, "eps": eps},
        weight_decay,
        initial_accumulator_value=initial,
    )


def lazy_adam(
    learning_rate: Rate,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar | None = None,
) -> Transformation:
    """Adam on the rows that are named, as `torch.optim.SparseAdam`.

    The moments of other rows do not decay, and all rows share one count for the bias correction.
    On a dense gradient it is `torch.optim.AdamW` and `optax.adamw`.

    >>> optimizer, grads = ja.optim.lazy_adam(0.5), jnp.array([[1.0, -7.0]])
    >>> [round(x, 3) for x in optimizer.update(grads, optimizer.init(grads))[0][0].tolist()]
    [-0.5, 0.5]
    """
    return _adam("lazy_adam", rules.ADAM, learning_rate, b1, b2, eps, weight_decay)


def rowwise_adam(
    learning_rate: Rate,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar | None = None,
) -> Transformation:
    """`lazy_adam` with one second moment for each row, of the mean of `g**2`.

    Its state is about half as large. For a scalar or a 1-D parameter, it is `lazy_adam`.

    >>> optimizer, grads = ja.optim.rowwise_adam(0.5), jnp.array([[1.0, -7.0]])
    >>> [round(x, 3) for x in optimizer.update(grads, optimizer.init(grads))[0][0].tolist()]
    [-0.1, 0.7]
    """
    return _adam("rowwise_adam", rules.ROWWISE_ADAM, learning_rate, b1, b2, eps, weight_decay)


def _adam(
    op: str,
    rule: rules.Rule,
    learning_rate: Rate,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    weight_decay: Scalar | None,
) -> Transformation:
    b1 = settings.checked(op, "b1", b1, below_one=True)
    b2 = settings.checked(op, "b2", b2, below_one=True)
    eps = settings.checked_eps(op, eps)

    def settings_at(rate: Array, count: Array, is_dense: bool) -> Settings:
        gains = {"mean_gain": jnp.asarray(1 - b1, float), "square_gain": jnp.asarray(1 - b2, float)}
        # 1 - b**count, without the cancellation.
        first, second = (-jnp.expm1(count.astype(float) * jnp.log1p(-x)) for x in gains.values())
        # SparseAdam adds eps before the bias correction, and Adam adds it after.
        added = jnp.asarray(eps, float) * jnp.sqrt(second) if is_dense else eps
        return {"rate": rate * jnp.sqrt(second) / first, "eps": added, **gains}

    return optimizer(op, rule, LazyAdamState, learning_rate, settings_at, weight_decay)


def ftrl(
    learning_rate: Rate,
    *,
    learning_rate_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    beta: Scalar = 0.0,
) -> Transformation:
    """Follow the regularised leader, as `keras.optimizers.Ftrl`. It needs `params` in `update`.

    It starts from the weights that it finds: a cell keeps its value until its first gradient, and
    moves on from there. From weights of 0 it is Keras's rule, which discards any others.

    A weight that `l1` removes is exactly 0. As in Keras's code, `l2` counts twice in the divisor of
    a weight. A step whose learning rate is 0 changes nothing.

    >>> table, optimizer = jnp.ones((2, 2)), ja.optim.ftrl(1.0, initial_accumulator_value=0, l1=1)
    >>> grads = ja.sparse.RowGrad.from_rows([1], [[3.0, -1.0]], table.shape)
    >>> updates, state = optimizer.update(grads, optimizer.init(table), table)
    >>> ja.optim.apply_updates(table, updates).tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """
    op, given = "ftrl", {"l1": l1, "l2": l2, "beta": beta}
    fixed = {name: settings.checked(op, name, value) for name, value in given.items()}
    fixed["start"] = initial_accumulator_value
    fixed["power"] = -settings.checked(op, "learning_rate_power", learning_rate_power, sign=-1)
    return optimizer(
        op,
        rules.FTRL,
        FtrlState,
        learning_rate,
        lambda rate, *_: {"rate": rate, **fixed},
        initial_accumulator_value=initial_accumulator_value,
    )


def clip_by_global_norm(max_norm: Scalar) -> Transformation:
    """Scales all the gradients so that their joint norm is at most `max_norm`.

    It is `optax.clip_by_global_norm`, with the norm of `ja.sparse.global_norm`.

    >>> ja.optim.clip_by_global_norm(1.0).update(jnp.array([0.0, 4.0]), ())[0].tolist()
    [0.0, 1.0]
    """
    op = "clip_by_global_norm"
    max_norm = settings.checked(op, "max_norm", max_norm)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        norm, limit = global_norm(updates), jnp.asarray(max_norm, float)
        # A traced limit cannot be checked. A negative one gives NaN, not a reversed gradient.
        factor = jnp.where(norm <= limit, 1, jnp.where(limit < 0, jnp.nan, limit / norm))

        def scaled(x: Any) -> Any:
            if is_row_grad(x):
                return x * factor
            check_dtype(op, "each gradient", x := jnp.asarray(x), INEXACT)
            return (widen(x) * factor.astype(widened(x.dtype))).astype(x.dtype)

        return jax.tree.map(scaled, updates, is_leaf=is_row_grad), state

    return Transformation(lambda params: (), update)
