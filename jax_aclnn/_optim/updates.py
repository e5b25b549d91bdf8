"""Updates: their dtype, and adding them to parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.dtypes import FLOATS, HALVES, widened
from jax_aclnn._core.workarounds import widen
from jax_aclnn._ops.terms import merge_p, term_params
from jax_aclnn._sparse.donation import replacing
from jax_aclnn._sparse.row_grad import (
    RowGrad,
    added_to,
    has_no_ids,
    is_row_grad,
    is_stacked,
    terms_of,
)


def as_array(x: Any) -> Array:
    """`jnp.asarray`, but an array stays the same object, and so keeps its `shortcuts` note."""
    return x if isinstance(x, Array) else jnp.asarray(x)


def dtype_of_update(gradient: Array | RowGrad, param: Array | None) -> np.dtype:
    """The gradient's dtype, which `cond` and optax expect an update to have.

    If that dtype cannot hold the parameter's values, the update has the parameter's widened dtype.
    """
    if param is None or param.dtype == gradient.dtype or param.dtype not in FLOATS:
        return gradient.dtype
    holds_it = param.dtype.itemsize < gradient.dtype.itemsize
    return gradient.dtype if holds_it else widened(param.dtype)


def apply_updates(params: Any, updates: Any, *, key: Array | None = None) -> Any:
    """Adds updates to parameters, which keep their dtypes. A donated table is updated in place.

    Args:
        params: A tree of arrays.
        updates: A tree like it, of arrays, `RowGrad`s or None.
        key: A random key. With it, half types are rounded up or down at random, so that updates too
            small to change a value still add up. Pass a new key for each step.

    >>> update = ja.sparse.RowGrad.from_rows([1], [0.5], (2,))
    >>> ja.optim.apply_updates(jnp.ones(2), update).tolist()
    [1.0, 1.5]
    """
    leaves, structure = jax.tree.flatten(params, lambda x: x is None)
    pairs = enumerate(zip(leaves, structure.flatten_up_to(updates), strict=True))  # type: ignore[attr-defined]
    return jax.tree.unflatten(structure, [_applied(*pair, key, i) for i, pair in pairs])


def _applied(param: Any, update: Any, key: Array | None, number: int) -> Any:
    if param is None or update is None:
        return param
    param = as_array(param)
    key = jax.random.fold_in(key, number) if key is not None and param.dtype in HALVES else None
    if not is_row_grad(update):
        step = widen(jnp.asarray(update)).astype(widened(param.dtype))
        return _stored(widen(param) + step, param.dtype, key)
    if update.shape != param.shape:
        raise ValueError(f"apply_updates: got {update} for a table of shape {param.shape}")
    if is_stacked(update):
        axes = (0, 0, None if key is None else 0)
        keys = None if key is None else jax.random.split(key, param.shape[0])
        return jax.vmap(functools.partial(_applied, number=number), axes)(param, update, keys)
    if key is None or has_no_ids(update):
        return added_to(param, update)
    merged, ids = merge_p(terms_of(update), p := term_params(update, "apply_updates"))
    sums = widen(p.take(param, ids)) + widen(merged).astype("float32")
    return replacing(param, p.put(param, ids, _stored(sums, param.dtype, key)))


def _stored(x: Array, dtype: np.dtype, key: Array | None) -> Array:
    """`x` in `dtype`. With a key, it is rounded up or down at random, and is right on average."""
    if key is None:
        return x.astype(dtype)
    # XLA may skip a cast to a half type and back, so the neighbours are worked out in float32.
    exact, kind = lax.stop_gradient(x), jnp.finfo(dtype)
    exponent_only = lax.bitcast_convert_type(exact, "uint32") & np.uint32(0x7F800000)
    finest = max(float(kind.smallest_subnormal), float(np.finfo("float32").tiny))
    unit = jnp.maximum(lax.bitcast_convert_type(exponent_only, "float32") * float(kind.eps), finest)
    below = jnp.floor(exact / unit)
    goes_up = jax.random.uniform(key, x.shape, "float32") < exact / unit - below
    change = jnp.where(goes_up, below + 1, below) * unit - exact
    return (x + jnp.where(jnp.isfinite(exact), change, 0)).astype(dtype)
