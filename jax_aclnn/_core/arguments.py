"""Converts and checks what users pass. Every error starts with the name of the op."""

import contextlib
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.dtypes import FLOATS, INEXACT, INTEGERS, VALUES, exceeds, widened

# An array of JAX or NumPy, a Python scalar, or nested lists of those.
ArrayInput = Any
OutOfRange = Literal["raise", "pad", "ignore", "wrap"]
# Whether an id that is out of range is an error. With "pad", all are but -1.
Raises = bool | Literal["pad"]

_MODES = get_args(OutOfRange)
# Where JAX has the choice, True inlines only while lowering, which loses the caller's name stack.
_INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def staged(*static_argnums: int, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A `jit` that makes an eager call one cached dispatch, and is inlined while tracing."""
    return lambda body: jax.jit(body, static_argnums=static_argnums, inline=_INLINE, **options)


def staged_read(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """`staged`, unless its first argument is traced: a `jit` would hide that table's running sum
    of gradients from `workarounds.accumulate`."""

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        jitted = staged(*static_argnums)(body)

        def read(*args: Any) -> Any:
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args[0]))
            return (body if is_traced else jitted)(*args)

        return read

    return decorate


def as_int(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{op}: {name} must be an integer that is known while tracing, got {value!r}"
        ) from None


def as_axis(op: str, dim: Any, rank: int) -> int:
    """A 0-d array counts as 1-d."""
    dim, rank = as_int(op, "dim", dim), max(rank, 1)
    if not -rank <= dim < rank:
        raise ValueError(f"{op}: dim must be in [{-rank}, {rank - 1}], got {dim}")
    return dim % rank


def check_choice(op: str, name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {choices}, got {value!r}")


def check_dtype(op: str, name: str, x: Array, allowed: tuple[np.dtype, ...] = VALUES) -> None:
    if x.dtype not in allowed:
        raise TypeError(
            f"{op}: {name} must have one of the dtypes {', '.join(map(str, allowed))}, "
            f"got {x.dtype}"
        )


def _plain(op: str, name: str, x: ArrayInput) -> ArrayInput:
    """`x` without the wrappers that a conversion would misread: references, boxes and masks."""

    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return leaf[...]
        if _is_boxed(leaf):
            return unwrap(leaf.__jax_array__())
        if np.ma.is_masked(leaf):
            raise ValueError(
                f"{op}: {name} has masked entries, which JAX would read like any other. "
                'Use .filled(); for ids, .filled(-1) with out_of_range="pad".'
            )
        return leaf.data if isinstance(leaf, np.ma.MaskedArray) else leaf

    return jax.tree.map(unwrap, x, is_leaf=_is_boxed) if isinstance(x, list | tuple) else unwrap(x)


def _is_boxed(x: ArrayInput) -> bool:
    """Whether `x` stands for an array, as an `nnx.Param` does."""
    return hasattr(type(x), "__jax_array__") and not isinstance(x, Array)


def _is_foreign(x: ArrayInput) -> bool:
    return not isinstance(x, Array | np.ndarray | jax.Ref) and hasattr(x, "__dlpack__")


@contextlib.contextmanager
def _converting(op: str, name: str, x: ArrayInput, if_uneven: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        foreign = _is_foreign(x)
        if isinstance(error, RuntimeError) and not foreign:
            raise
        remedy = " Convert it with jnp.from_dlpack, on a detached tensor." if foreign else ""
        if isinstance(error, OverflowError) and not _has_x64():
            remedy = " Integers of 64 bits need jax_enable_x64."
        if "inhomogeneous" in str(error):
            remedy = if_uneven
        kind = ValueError if isinstance(error, ValueError | OverflowError) else TypeError
        raise kind(f"{op}: {name} cannot be made an array: {error}.{remedy}") from None


def _has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(int).itemsize == 8


def as_array(op: str, name: str, x: ArrayInput, dtype: Any = None) -> Array:
    """Converts values. An integer that JAX would truncate to 32 bits is an error."""
    if dtype is None and isinstance(x, Array):
        return x
    x = _plain(op, name, x)
    array = _converted(op, name, x, dtype)
    if array.dtype.kind in "iu" and not _has_x64():
        for leaf in jax.tree.leaves(x):
            # JAX itself refuses a Python int that is too large.
            if not isinstance(leaf, Array | int):
                host = np.asarray(leaf)
                if not _fits(host):
                    raise _truncation(op, name, host, "Convert the values in NumPy first")
    return array


def _converted(op: str, name: str, x: ArrayInput, dtype: Any = None) -> Array:
    with _converting(op, name, x):
        if isinstance(x, np.ndarray) and not x.dtype.isnative:
            x = x.astype(x.dtype.newbyteorder("="))
        return jnp.asarray(x, dtype)


def _limits(host: np.ndarray) -> np.iinfo:
    """The limits of the dtype that JAX will give these integers."""
    return np.iinfo(jax.dtypes.canonicalize_dtype(host.dtype.newbyteorder("=")))


def _fits(host: np.ndarray) -> bool:
    """Whether JAX will keep every integer of `host` as it is."""
    if host.dtype.kind not in "iu" or host.size == 0:
        return True
    limits = _limits(host)
    if limits.bits == 8 * host.itemsize:
        return True
    return bool(limits.min <= host.min() and host.max() <= limits.max)


def _truncation(op: str, name: str, host: np.ndarray, remedy: str) -> ValueError:
    limits = _limits(host)
    position = tuple(np.argwhere((host < limits.min) | (host > limits.max))[0].tolist())
    return ValueError(
        f"{op}: {name} holds {host[position]} at position {position}, which JAX would truncate to "
        f"{limits.dtype}. {remedy}, or turn on jax_enable_x64."
    )


def adapts(x: ArrayInput) -> bool:
    """Whether `x` takes its dtype from the operands beside it."""
    if isinstance(x, list | tuple | range):
        return True
    return type(x) in (bool, int, float, complex) or (isinstance(x, Array) and x.weak_type)


def _natural_dtype(op: str, name: str, x: ArrayInput) -> np.dtype:
    leaves = jax.tree.leaves(list(x) if isinstance(x, range) else x)
    kinds = {getattr(leaf, "dtype", type(leaf)) for leaf in leaves}
    if not kinds <= {bool, int, float, complex, *VALUES}:
        raise TypeError(f"{op}: {name} must hold numbers, got {kinds}")
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(bool, *(_canonical(kind) for kind in kinds))


def _canonical(kind: Any) -> Any:
    return kind if isinstance(kind, type) else jax.dtypes.canonicalize_dtype(kind)


def _breadth(dtype: np.dtype) -> int:
    return (dtype != np.dtype(bool)) + (dtype in INEXACT) + (dtype.kind == "c")


def as_dtype(op: str, name: str, x: ArrayInput, dtype: np.dtype) -> Array:
    """Converts `x`, unless that would drop a fraction or an imaginary part."""
    x = as_array(op, name, x) if _is_foreign(x) else x
    natural = _natural_dtype(op, name, x)
    if _breadth(natural) > _breadth(dtype):
        raise TypeError(f"{op}: {name} must fit the dtype {dtype}, got {natural}")
    return as_array(op, name, x, dtype)


def as_values(op: str, operands: dict[str, ArrayInput], least: Any = bool) -> list[Array]:
    """Arrays of one dtype. If all the operands adapt, it is at least as broad as `least`."""
    firm = {name: as_array(op, name, x) for name, x in operands.items() if not adapts(x)}
    if firm:
        first, dtype = next((name, x.dtype) for name, x in firm.items())
    else:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(least, *(_natural_dtype(op, *x) for x in operands.items()))
    for name, x in firm.items():
        if x.dtype != dtype:
            raise TypeError(f"{op}: {name} must have the dtype of {first}, {dtype}, got {x.dtype}")
    return [firm[n] if n in firm else as_dtype(op, n, x, dtype) for n, x in operands.items()]


def as_floats(op: str, name: str, x: ArrayInput, allowed: tuple[np.dtype, ...] = FLOATS) -> Array:
    (array,) = as_values(op, {name: x}, least=float)
    check_dtype(op, name, array, allowed)
    return array


def as_weighted(
    op: str, name: str, x: ArrayInput, weights_name: str, weights: ArrayInput | None
) -> tuple[Array, Array | None]:
    """Floats, and their optional weights, which may also be float32 beside a half type."""
    if weights is None:
        return as_values(op, {name: x}, least=float)[0], None
    if not (adapts(x) or adapts(weights)):
        x, weights = as_array(op, name, x), as_array(op, weights_name, weights)
        if weights.dtype == widened(x.dtype):
            return x, weights
    x, weights = as_values(op, {name: x, weights_name: weights}, least=float)
    return x, weights


def as_index_along(op: str, x: Array, dim: int, index: ArrayInput, mode: str) -> tuple[int, Array]:
    """The axis and the index of a function that takes `x, dim, index`."""
    check_out_of_range(op, mode)
    axis = as_axis(op, dim, x.ndim)
    return axis, as_indices(op, "index", index, mode, (x.shape or (1,))[axis])


def as_indices(op: str, name: str, ids: ArrayInput, mode: str = "raise", bound: int = 0) -> Array:
    """Brings ids to JAX without changing any. Their dtype is checked later, by `prepare_ids`."""
    if isinstance(ids, Array):
        return ids
    ids = _plain(op, name, ids)
    if isinstance(ids, Array) or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids)):
        return as_array(op, name, ids)
    return _converted(op, name, _fitted(op, name, ids, mode, bound))


def as_host_indices(op: str, name: str, ids: ArrayInput, mode: str, bound: int) -> Any:
    """The same as a new NumPy array, which waits for no work that a device has queued."""
    host = _fitted(op, name, _plain(op, name, ids), mode, bound)
    return host.astype(jax.dtypes.canonicalize_dtype(host.dtype.newbyteorder("=")))


def _fitted(op: str, name: str, ids: ArrayInput, mode: str, bound: int) -> np.ndarray:
    host = ids_on_host(op, name, ids)
    if not _fits(host):
        is_checked = mode in ("raise", "pad")
        if host.dtype.kind != "u" or is_checked or not 0 < bound <= _limits(host).max:
            raise _truncation(op, name, host, "Reduce the ids in NumPy first")
        host = host % bound if mode == "wrap" else np.minimum(host, bound)
    return host


def ids_on_host(op: str, name: str, ids: Any) -> np.ndarray:
    """As NumPy reads them, but no integer becomes a float. Strings, lists and nulls are errors."""
    with _converting(op, name, ids, " Make a batch of uneven lists with ja.Ragged.from_lists."):
        host = np.asarray(ids, np.int32 if adapts(ids) and np.size(ids) == 0 else None)
    was_promoted = host.dtype.kind == "f" and (
        not isinstance(ids, np.ndarray) or np.isnan(host).any()
    )
    if host.dtype.kind in "OSUT" or was_promoted:
        return _read_as_integers(op, name, np.asarray(ids, object), host)
    return host


def _read_as_integers(op: str, name: str, items: np.ndarray, host: np.ndarray) -> np.ndarray:
    """For items that NumPy has read as `host`, which is not of integers."""
    for i, item in enumerate(items.flat):
        if isinstance(item, str | bytes):
            fault = f"the string {item!r} at position {i}. Make keys with ja.keys.encode"
            fault += ", and then ids with ja.keys.hash or a ja.KeyMap"
        elif np.ndim(item):
            fault = f"a list at position {i}. Make a batch of lists with ja.Ragged.from_lists"
        elif not isinstance(item, numbers.Number | np.generic) or item != item:
            fault = f'a null at position {i}. Fill nulls with -1, and pass out_of_range="pad"'
        else:
            continue
        raise TypeError(f"{op}: {name} must be integers, but hold {fault}.")
    if not all(isinstance(item, numbers.Integral) for item in items.flat):
        return host.astype(float)  # The caller refuses it by its dtype.
    with _converting(op, name, host):
        integers = [int(item) for item in items.flat]
        return np.array(
            integers, "int64" if max(integers, default=0) < 2**63 else "uint64"
        ).reshape(items.shape)


def narrowed(op: str, name: str, ids: np.ndarray) -> np.ndarray:
    """A copy in the dtype that JAX will give them."""
    if not _fits(ids):
        raise _truncation(op, name, ids, "Reduce the ids in NumPy first")
    return ids.astype(_limits(ids).dtype)


def check_out_of_range(op: str, mode: Any) -> None:
    check_choice(op, "out_of_range", mode, _MODES)


def as_kernel_integers(op: str, name: str, ids: Array) -> Array:
    if ids.dtype not in INTEGERS:
        raise TypeError(f"{op}: {name} must have an integer dtype, got {ids.dtype}")
    return ids.astype("int32") if ids.dtype.itemsize < 4 else ids


def as_integers(op: str, name: str, x: ArrayInput) -> Array:
    return as_kernel_integers(op, name, as_indices(op, name, x))


def prepare_ids(op: str, name: str, ids: Array, mode: str, bound: int) -> tuple[Array, Raises]:
    """Ids of 32 or 64 bits, and whether a bad one is an error. Wrapped ids need no check."""
    ids = as_kernel_integers(op, name, ids)
    if exceeds(bound, ids.dtype) and _has_x64():
        ids = ids.astype("int64")
    if mode != "wrap" or bound == 0:
        return ids, "pad" if mode == "pad" else mode != "ignore"
    if not exceeds(bound, ids.dtype):
        return ids % bound, False
    if exceeds(bound, "uint32"):
        raise ValueError(f"{op}: wrapping {name} to an axis of {bound} needs jax_enable_x64")
    return ids.astype("uint32") + jnp.where(ids < 0, np.uint32(bound), np.uint32(0)), False
