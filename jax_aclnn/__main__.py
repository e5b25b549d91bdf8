"""`python -m jax_aclnn`: checks the five operators and `accelerate` against plain JAX."""

import argparse
import functools
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_aclnn as ja

Function = Callable[..., Any]
_TRANSFORMS: dict[str, Callable[[Function], Function]] = {
    "jit": lambda f: f,
    "vmap": lambda f: lambda x, ids: jax.vmap(f, (0, None))(x[None], ids),
    "grad": lambda f: jax.grad(lambda *args: sum(jnp.sum(y**2) for y in jax.tree.leaves(f(*args)))),
}


def _model(table: Array, tokens: Array) -> Array:
    """An ordinary model, which knows nothing of this package."""
    mask = (tokens > 0)[..., None]
    return jnp.tanh((table[tokens] * mask).sum(1) / tokens.shape[1])


def _cases() -> dict[str, tuple[Function, Function, Array, Array]]:
    """Our form and the plain one of a function, and its floats and ids."""
    rng = np.random.default_rng(0)
    table = jnp.array(rng.random((100_000, 64), "float32"))
    tokens = jnp.array(rng.integers(len(table), size=(1024, 64), dtype="int32"))
    square = table[:16_384].reshape(1024, 1024), jnp.tile(tokens, 16) % 1024
    return {
        "embedding": (ja.embedding, lambda x, i: x[i], table, tokens),
        "gather": (lambda x, i: ja.gather(x, 0, i), lambda x, i: x[i, jnp.arange(1024)], *square),
        "scatter_add": (
            lambda x, i: ja.scatter_add(x, 0, i, x),
            lambda x, i: x.at[i, jnp.arange(1024)].add(x),
            *square,
        ),
        "lerp": (lambda x, _: ja.lerp(x, 2.0, 0.25), lambda x, _: x + (2 - x) / 4, table, tokens),
        "split": (lambda x, _: ja.split(x, 32, 1), lambda x, _: jnp.split(x, 2, 1), table, tokens),
        "accelerate(model)": (ja.accelerate(_model), _model, table, tokens),
    }


def _speedup(ours: Function, plain: Function, *args: Array) -> float | None:
    """Plain JAX's time over ours, or None if the results differ by more than the order of sums."""
    calls = [functools.partial(jax.jit(function), *args) for function in (ours, plain)]
    got, wanted = ([np.asarray(x) for x in jax.tree.leaves(call())] for call in calls)
    if [x.shape for x in got] != [x.shape for x in wanted] or not all(
        np.abs(a - b).max() <= 1e-4 * np.abs(b).max() for a, b in zip(got, wanted, strict=True)
    ):
        return None

    def seconds(call: Function) -> float:
        return timeit.timeit(lambda: jax.block_until_ready(call()), number=1)

    return statistics.median(seconds(calls[1]) / seconds(calls[0]) for _ in range(7))


def _main() -> int:
    argparse.ArgumentParser(prog="python -m jax_aclnn", description=__doc__).parse_args()
    for name, value in ja.info().items():
        print(f"{name}: {value}")
    print("\nTimes as fast as plain JAX, from a few calls each:\n")
    print(" " * 18 + "".join(f"{name:>9}" for name in _TRANSFORMS))
    mismatches = []
    for case, (ours, plain, *args) in _cases().items():
        found = {name: _speedup(t(ours), t(plain), *args) for name, t in _TRANSFORMS.items()}
        cells = ("MISMATCH" if ratio is None else f"{ratio:.1f}x" for ratio in found.values())
        print(f"{case:<18}" + "".join(f"{cell:>9}" for cell in cells), flush=True)
        mismatches += [f"{case} under {name}" for name, ratio in found.items() if ratio is None]
    if mismatches:
        print(f"\nThese differ from plain JAX: {', '.join(mismatches)}.", file=sys.stderr)
        return 1
    print("\nEvery result matches plain JAX.")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
