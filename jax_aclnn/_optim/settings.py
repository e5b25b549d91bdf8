"""Checks and converts the settings of optimizers, which `optax.inject_hyperparams` may trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.dtypes import HALVES

Scalar = float | np.floating[Any] | Array
Rate = Scalar | Callable[[Array], Any]


def checked(op: str, name: str, value: Any, *, below_one: bool = False, sign: int = 1) -> Any:
    """Returns `value` if it is a scalar that is 0 or has `sign`. A tracer may have any value."""
    if np.shape(value) or not jnp.isrealobj(value) or value is None or isinstance(value, str):
        raise TypeError(f"{op}: {name} must be a real scalar, got {value!r}")
    if below_one and getattr(value, "dtype", None) in HALVES:
        # inject_hyperparams gives settings the dtype of the parameters, which rounds 0.999 to 1.
        nearest_inside = 1 - float(jnp.finfo(value.dtype).epsneg)
        value = jnp.where(value == 1, nearest_inside, jnp.asarray(value, "float32"))
    if isinstance(value, jax.core.Tracer) or (
        sign * float(value) >= 0 and not (below_one and float(value) >= 1)
    ):
        return value
    wanted = "in [0, 1)" if below_one else "at least 0" if sign > 0 else "at most 0"
    raise ValueError(f"{op}: {name} must be {wanted}, got {value}")


def checked_eps(op: str, eps: Any) -> Any:
    eps = checked(op, "eps", eps)
    if getattr(eps, "dtype", None) != np.float16:
        return eps
    # inject_hyperparams may have cast eps to float16, which rounds the usual values to 0.
    return jnp.maximum(jnp.asarray(eps, "float32"), float(np.finfo("float16").smallest_subnormal))


def is_zero(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and float(value) == 0


def rate_at(op: str, learning_rate: Rate, count: Array) -> Any:
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    if shape := jnp.shape(rate):
        raise ValueError(f"{op}: the learning rate must be a scalar, got shape {shape}")
    return rate
