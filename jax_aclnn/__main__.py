"""`python -m jax_aclnn`: checks every op against plain JAX, and shows how their speeds compare."""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_aclnn as ja

_TRANSFORMS = ("jit", "vmap", "grad")
_MAPPED_EXAMPLES = 2
_TIMED_CALLS = 7
_NODES = 10_000
# Of the largest expected value: room for float32 sums in another order.
_TOLERANCE = 1e-4


@dataclasses.dataclass
class _Case:
    op: str
    size: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    args: tuple[Array, ...]
    shares_table: bool = False  # vmap leaves the first argument unmapped.
    in_place: bool = False  # The first argument is donated.


def _cases() -> Iterator[_Case]:
    rng = np.random.default_rng(0)

    def values(*shape: int) -> Array:
        return jnp.array(rng.random(shape, np.float32))

    def ids(bound: int, *shape: int) -> Array:
        return jnp.array(rng.integers(bound, size=shape, dtype=np.int32))

    table = values(200_000, 64)
    tables = ja.TableSet(
        dict.fromkeys("ab", ja.Table(100_000, 64)), {name: ja.Feature(name) for name in "ab"}
    )
    yield _Case(
        "embedding",
        "200,000 x 64, 65,536 ids",
        ja.embedding,
        lambda w, i: jnp.take(w, i, axis=0),
        (table, ids(len(table), 65_536)),
        shares_table=True,
    )
    yield _Case(
        "embedding_bag",
        "200,000 x 64, 2,048 bags of 40",
        ja.embedding_bag,
        lambda w, i: jnp.take(w, i, axis=0).mean(1),
        (table, ids(len(table), 2048, 40)),
        shares_table=True,
    )
    yield _Case(
        "TableSet",
        "2 tables, 1,024 bags of 40 each",
        lambda w, a, b: tables.lookup({tables.key_of("a"): w}, {"a": a, "b": b}),
        lambda w, a, b: {"a": w[a].mean(1), "b": w[b + 100_000].mean(1)},
        (table, ids(100_000, 1024, 40), ids(100_000, 1024, 40)),
        shares_table=True,
    )
    yield _Case(
        "index_select",
        "200,000 x 64, 65,536 ids",
        lambda x, i: ja.index_select(x, 0, i),
        lambda x, i: x[i],
        (table, ids(len(table), 65_536)),
        shares_table=True,
    )
    # Plain JAX lets any of several writes win, so no index repeats in the two ops that overwrite.
    yield _Case(
        "index_copy",
        "50,000 rows of 64 into 200,000",
        lambda x, i, source: ja.index_copy(x, 0, i, source),
        lambda x, i, source: x.at[i].set(source),
        (table, jnp.array(rng.permutation(len(table))[:50_000], "int32"), table[:50_000]),
    )
    yield _Case(
        "index_add",
        "100,000 rows of 64 into 20,000",
        lambda x, i, source: ja.index_add(x, 0, i, source),
        lambda x, i, source: x.at[i].add(source),
        (table[:20_000], ids(20_000, 100_000), table[100_000:]),
    )
    x, y, index = values(1024, 1024), values(1024, 1024), ids(1024, 1024, 1024)
    yield _Case(
        "gather",
        "1,024 x 1,024",
        lambda x, i: ja.gather(x, 0, i),
        lambda x, i: jnp.take_along_axis(x, i, axis=0),
        (x, index),
    )
    yield _Case(
        "scatter_add",
        "1,024 x 1,024",
        lambda x, i, src: ja.scatter_add(x, 0, i, src),
        lambda x, i, src: x.at[i, jnp.arange(1024)].add(src),
        (x, index, y),
    )
    yield _Case(
        "scatter",
        "1,024 x 1,024",
        lambda x, i, src: ja.scatter(x, 1, i, src),
        lambda x, i, src: x.at[jnp.arange(1024)[:, None], i].set(src),
        (x, jnp.argsort(y), y),
    )
    yield _Case(
        "scatter_reduce",
        "1,024 x 1,024, max",
        lambda x, i, src: ja.scatter_reduce(x, 0, i, src, "max"),
        lambda x, i, src: x.at[i, jnp.arange(1024)].max(src),
        (x, index, y),
    )
    senders, receivers = ids(_NODES, 200_000), ids(_NODES, 200_000)
    yield _Case(
        "segment_reduce",
        "200,000 x 32 into 10,000",
        lambda data, i: ja.segment_reduce(data, i, _NODES),
        lambda data, i: jax.ops.segment_sum(data, i, _NODES),
        (values(200_000, 32), receivers),
    )
    yield _Case(
        "segment_softmax",
        "200,000 x 4 in 10,000",
        lambda logits, i: ja.segment_softmax(logits, i, _NODES),
        _plain_softmax,
        (values(200_000, 4), receivers),
    )
    yield _Case(
        "aggregate",
        "10,000 x 32, 200,000 edges",
        lambda x, s, r: ja.aggregate(x, s, r, _NODES),
        lambda x, s, r: jax.ops.segment_sum(x[s], r, _NODES),
        (values(_NODES, 32), senders, receivers),
    )
    x, y = values(4096, 2304), values(4096, 2304)
    for lerp in (ja.lerp, ja.lerp_inplace):
        yield _Case(
            lerp.__name__,
            "4,096 x 2,304",
            functools.partial(lerp, weight=0.25),
            lambda start, end: start + 0.25 * (end - start),
            (x, y),
            in_place=lerp is ja.lerp_inplace,
        )
    yield _Case(
        "split",
        "4,096 x 2,304 into 3",
        lambda x: ja.split(x, 768, dim=1),
        lambda x: jnp.split(x, 3, axis=1),
        (x,),
    )
    yield _Case(
        "top_k_rows",
        "200,000 x 64, 16 queries",
        lambda w, q: ja.top_k_rows(w, q, 10)[0],
        lambda w, q: jax.lax.top_k(jnp.matmul(q, w.T, precision="highest"), 10)[0],
        (table, values(16, 64)),
        shares_table=True,
    )
    yield _Case(
        "sampled_softmax_loss",
        "200,000 x 64, 256 in a batch",
        lambda w, q, i: ja.sampled_softmax_loss(w, q, i, i),
        lambda w, q, i: -jnp.diagonal(jax.nn.log_softmax(q @ w[i].T)),
        (table, values(256, 64), 7 * jnp.arange(256)),
        shares_table=True,
    )


def _plain_softmax(logits: Array, ids: Array) -> Array:
    powers = jnp.exp(logits - jax.ops.segment_max(jax.lax.stop_gradient(logits), ids, _NODES)[ids])
    return powers / jax.ops.segment_sum(powers, ids, _NODES)[ids]


def _programs(case: _Case, transform: str) -> list[Callable[[], tuple[Any, float]]]:
    """Our program and plain JAX's. Each returns its result and the seconds that it took."""
    args, functions = case.args, [case.ours, case.plain]
    if transform == "vmap":
        axes = [None if case.shares_table else 0] + [0] * (len(args) - 1)
        args = tuple(
            x if axis is None else _examples(x) for x, axis in zip(args, axes, strict=True)
        )
        functions = [jax.vmap(f, axes) for f in functions]
    elif transform == "grad":
        floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
        functions = [jax.grad(functools.partial(_sum_of_squares, f), floats) for f in functions]

    def run(compiled: Callable[..., Any]) -> tuple[Any, float]:
        first = jnp.copy(args[0]).block_until_ready() if case.in_place else args[0]
        start = time.perf_counter()
        result = jax.block_until_ready(compiled(first, *args[1:]))
        return result, time.perf_counter() - start

    donated = [0] if case.in_place else []
    return [functools.partial(run, jax.jit(f, donate_argnums=donated)) for f in functions]


@jax.jit
def _examples(x: Array) -> Array:
    return jnp.stack([jnp.roll(x, shift, axis=0) for shift in range(_MAPPED_EXAMPLES)])


def _sum_of_squares(function: Callable[..., Any], *args: Array) -> Any:
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(function(*args)))


def _agree(actual: Any, expected: Any) -> bool:
    actual, expected = (list(map(np.asarray, jax.tree.leaves(x))) for x in (actual, expected))
    return [x.shape for x in actual] == [x.shape for x in expected] and all(
        np.abs(a - e).max() <= _TOLERANCE * np.abs(e).max()
        for a, e in zip(actual, expected, strict=True)
    )


def _speedup(case: _Case, transform: str) -> float | None:
    """Plain JAX's time over ours, or None if the results differ."""
    ours, plain = _programs(case, transform)
    if not _agree(ours()[0], plain()[0]):
        return None
    return statistics.median(plain()[1] / ours()[1] for _ in range(_TIMED_CALLS))


def _main() -> int:
    argparse.ArgumentParser(prog="python -m jax_aclnn", description=__doc__).parse_args()
    for name, value in ja.info().items():
        print(f"{name}: {value}")
    print("\nTimes as fast as plain JAX, from a few calls each (float32):\n")
    print(" " * 53 + "".join(f"{transform:>9}" for transform in _TRANSFORMS))
    mismatches = []
    for case in _cases():
        print(f"{case.op:<21}{case.size:<32}", end="", flush=True)
        for transform in _TRANSFORMS:
            speedup = _speedup(case, transform)
            print(
                f"{'MISMATCH':>9}" if speedup is None else f"{speedup:>8.1f}x", end="", flush=True
            )
            if speedup is None:
                mismatches.append(f"{case.op} under {transform}")
        print()
    if mismatches:
        print(f"\nThese differ from plain JAX: {', '.join(mismatches)}.", file=sys.stderr)
        return 1
    print("\nEvery result matches plain JAX.")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
