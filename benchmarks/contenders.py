"""Turns the spellings of a workload into calls that can be timed, and checks their results."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import inputs, peers

Spellings = dict[str, Callable[..., Any]]

# Errors are fractions of the largest expected value, beyond one rounding to the result's dtype.
TOLERANCE = 1e-4  # Room for float32 sums in another order.
HALF_PEER_TOLERANCE = 0.25  # The peers round every partial sum of a half type.
_COMPARED_AT_ONCE = 1 << 16


@dataclasses.dataclass
class Contender:
    """One library's way to run a workload."""

    library: str
    spelling: str
    call: Callable[[], Any]  # Returns once the work is done, unless it was built with wait=False.
    first_result: Callable[[], Any]  # Must run before any `call`, which may change state.
    repeats: int = 1  # How many times one `call` does the work.


@dataclasses.dataclass
class Contest:
    contenders: list[Contender]
    expected: Callable[[], Any]
    moved_bytes: int | None = None  # The least that any implementation reads and writes.


@dataclasses.dataclass
class Workload:
    """A function of `args` in several spellings. The first JAX one is the reference."""

    args: tuple[Any, ...]
    ours: Callable[..., Any]
    jax: Spellings
    torch: Spellings = dataclasses.field(default_factory=dict)
    moved_bytes: int | None = None
    torch_takes_int32: bool = False  # If so, PyTorch is tried with both widths of id.
    in_place: bool = False  # The result replaces the first argument, which is donated.


class WrongResultError(Exception):
    pass


def with_backward(work: Workload) -> Workload:
    """Both passes: the result, and the gradient of each float argument for a given cotangent."""
    floats = [n for n, arg in enumerate(work.args) if jnp.issubdtype(arg.dtype, jnp.floating)]
    shape = jax.eval_shape(work.ours, *work.args)

    def of_floats(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            replaced = dict(zip(floats, values, strict=True))
            return function(*(replaced.get(n, arg) for n, arg in enumerate(args[:-1])))

        return call

    def in_jax(function: Callable[..., Any]) -> Callable[..., Any]:
        def passes(*args: Any) -> Any:
            result, backward = jax.vjp(of_floats(function, args), *(args[n] for n in floats))
            return result, *backward(args[-1])

        return passes

    def in_torch(function: Callable[..., Any]) -> Callable[..., Any]:
        def passes(*args: Any) -> Any:
            leaves = [args[n].detach().requires_grad_() for n in floats]
            result = of_floats(function, args)(*leaves)
            return result.detach(), *peers.load(peers.TORCH).autograd.grad(result, leaves, args[-1])

        return passes

    return Workload(
        (*work.args, inputs.values(shape.shape, shape.dtype.name, seed=9)),
        in_jax(work.ours),
        {name: in_jax(function) for name, function in work.jax.items()},
        {name: in_torch(function) for name, function in work.torch.items()},
        torch_takes_int32=work.torch_takes_int32,
    )


def contest(
    work: Workload, *, jit: bool = True, wait: bool = True, options: dict[str, Any] | None = None
) -> Contest:
    """`options` go to XLA's compiler. Work that is done in place always waits."""
    bind = _feeding_back if work.in_place else _waiting if wait else functools.partial

    def in_jax(library: str, spelling: str, function: Callable[..., Any]) -> Contender:
        if jit:
            donated = (0,) if work.in_place else ()
            function = jax.jit(function, donate_argnums=donated, compiler_options=options)
        call = bind(function, *work.args)
        return Contender(library, spelling, call, call)

    def expected() -> Any:
        reference = next(iter(work.jax.values()))
        return jax.jit(lambda *args: reference(*jax.tree.map(widen, args)))(*work.args)

    contenders = [in_jax(peers.OURS, "default", work.ours)]
    contenders += [in_jax(peers.JAX, *spelling) for spelling in work.jax.items()]
    if work.torch and peers.installed(peers.TORCH):
        for long_ids in (True, False) if work.torch_takes_int32 else (True,):
            tensors = [inputs.as_tensor(arg, long_ids=long_ids) for arg in work.args]
            for name, function in work.torch.items():
                call = functools.partial(function, *tensors)
                spelling = name if long_ids else f"{name}, int32 ids"
                contenders.append(Contender(peers.TORCH, spelling, call, call))
    return Contest(contenders, expected, work.moved_bytes)


def check(
    contender: Contender,
    expected: Any,
    *,
    on_device: bool = False,
    half_peer_tolerance: float = HALF_PEER_TOLERANCE,
) -> float:
    """Returns the error of the contender's first result, or raises if that is too large."""
    convert, compare = (_as_jax, _error_on_device) if on_device else (_as_numpy, _error)
    name = f"{contender.library} ({contender.spelling})"
    actual = [convert(leaf) for leaf in jax.tree.leaves(contender.first_result())]
    wanted = [convert(leaf) for leaf in jax.tree.leaves(expected)]
    shapes = [[leaf.shape for leaf in leaves] for leaves in (actual, wanted)]
    if shapes[0] != shapes[1]:
        raise WrongResultError(f"{name} gave shapes {shapes[0]}, expected {shapes[1]}")
    error = float(np.max([compare(*pair) for pair in zip(actual, wanted, strict=True)]))
    half_peer = contender.library not in (peers.OURS, peers.RAISING) and actual[0].itemsize == 2
    tolerance = half_peer_tolerance if half_peer else TOLERANCE
    if not error <= tolerance:
        raise WrongResultError(f"{name} is off by {error:.2g}, more than {tolerance}")
    return error


def _waiting(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    return lambda: _wait(function(*args))


def _feeding_back(function: Callable[..., Any], first: Any, *rest: Any) -> Callable[[], Any]:
    state = jax.tree.map(jnp.copy, first)

    def call() -> Any:
        nonlocal state
        state = _wait(function(state, *rest))
        return state

    return call


def _wait(result: Any) -> Any:
    # Walking a tree costs a good part of a small call, and would pull its ratio towards 1.
    if hasattr(result, "block_until_ready"):
        return result.block_until_ready()
    return jax.block_until_ready(result)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _as_jax(array: Any) -> Any:
    return array if isinstance(array, jax.Array) else jnp.from_dlpack(array)


def _as_numpy(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else np.asarray(_as_jax(array))


@jax.jit
def _error_on_device(actual: Any, wanted: Any) -> Any:
    """As `_error`, without moving gigabytes to the host."""
    size = jnp.abs(wanted)
    excess = jnp.abs(widen(actual) - wanted) - float(jnp.finfo(actual.dtype).eps) * size
    return jnp.where(jnp.isnan(excess).any(), jnp.nan, excess.max(initial=0) / size.max())


def _error(actual: np.ndarray, wanted: np.ndarray) -> float:
    if actual.dtype.kind in "iu":
        return float((actual != wanted).any())
    rounding = float(jnp.finfo(actual.dtype).eps)
    actual, wanted = actual.ravel(), wanted.ravel()
    excess = [0.0]
    for start in range(0, actual.size, _COMPARED_AT_ONCE):
        part = slice(start, start + _COMPARED_AT_ONCE)
        got, want = actual[part].astype(np.float32, copy=False), wanted[part]
        if not np.array_equal(got, want):
            excess.append((np.abs(got - want) - rounding * np.abs(want)).max())
    worst = np.max(excess)  # Unlike `max`, this keeps a NaN.
    return float(worst and worst / max(wanted.max(), -wanted.min()))
