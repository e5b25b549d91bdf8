"""The optimizers' rules on arrays: whole parameters, or the distinct rows of a sparse gradient.

A rule takes the gradient and the old state, and gives the step and the changes of the state.
`cpp/cpu/kernels/row_steps.h` has the same rules, fused with the merging of ids.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_aclnn._ops.indexed import with_trailing_axes

Outcome = tuple[Array, list[Array]]


class Settings(NamedTuple):
    rate: Any = 0.0
    eps: Any = 0.0
    mean_gain: Any = 0.0  # 1 - b1
    square_gain: Any = 0.0  # 1 - b2


def adaptive_rate(settings: Settings, squares: Array) -> Array:
    return -settings.rate / (jnp.sqrt(squares) + settings.eps)


def _adagrad(settings: Settings, gradient: Array, squares: Array) -> Outcome:
    change = gradient * gradient
    return gradient * adaptive_rate(settings, squares + change), [change]


def _rowwise_adagrad(settings: Settings, gradient: Array, squares: Array) -> Outcome:
    change = jnp.mean(gradient * gradient, tuple(range(1, gradient.ndim)))
    rates = with_trailing_axes(adaptive_rate(settings, squares + change), gradient.ndim)
    return gradient * rates, [change]


def _adam(settings: Settings, gradient: Array, squares: Array, means: Array) -> Outcome:
    square_change = settings.square_gain * (gradient * gradient - squares)
    mean_change = settings.mean_gain * (gradient - means)
    step = (means + mean_change) * adaptive_rate(settings, squares + square_change)
    return step, [square_change, mean_change]


RULES: dict[str, Callable[..., Outcome]] = {
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
}
