"""The families of dtypes that the ops take."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

HALVES = (np.dtype(jnp.bfloat16), np.dtype("float16"))
FLOATS = (*HALVES, np.dtype("float32"), np.dtype("float64"))
INEXACT = (*FLOATS, np.dtype("complex64"), np.dtype("complex128"))
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
VALUES = (np.dtype(bool), *INTEGERS, *INEXACT)


def widened(dtype: DTypeLike) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype("float32" if dtype in HALVES else dtype)


def exceeds(size: int, dtype: DTypeLike) -> bool:
    """Whether an axis of `size` is too long to count in `dtype`. A symbolic size never is."""
    return isinstance(size, int) and size > jnp.iinfo(dtype).max


def as_widened(x: Array) -> Array:
    return x.astype(widened(x.dtype))


def index_dtype(bound: int) -> np.dtype:
    """The signed dtype that can count the rows of a table."""
    return np.dtype("int64" if exceeds(bound, "int32") else "int32")
