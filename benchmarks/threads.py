"""How our calls scale: timings on the cores that there are, and a projection onto more.

The projection is made in a process with one core, so that nothing in it runs at once. It is the
call's processor time, less what imaginary threads would save on each parallel loop: see
`cpp/host/projection.h`. It needs a build with `-C cmake.define.JAX_ACLNN_PROJECTION=ON`.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_aclnn as ja
from jax_aclnn import _native

from . import cores, inputs
from .contenders import Workload
from .measure import Method, Row
from .training import BATCHES, RATE

PROJECTED_THREADS = (2, 4, 8, 16, 32, 64)
Call = Callable[[], Any]


def of(
    build: Callable[..., Workload | Call], *args: Any, **options: Any
) -> Callable[[Method], Row]:
    def case(method: Method) -> Row:
        work = build(*args, **options)
        if isinstance(work, Workload):
            return _scaling(functools.partial(jax.jit(work.ours), *work.args), method)
        return _scaling(work, method)

    return case


def _scaling(call: Call, method: Method) -> Row:
    if not hasattr(_native, "project_onto_threads"):
        raise RuntimeError("Install with -C cmake.define.JAX_ACLNN_PROJECTION=ON for this suite.")
    counts = (0, *PROJECTED_THREADS) if len(cores.AVAILABLE) == 1 else (0,)
    times: dict[int, list[float]] = {threads: [] for threads in counts}
    for threads in counts * (method.rounds + 1):
        _native.project_onto_threads(threads)
        _seconds(call)  # Each number of threads starts from its own contents of the cache.
        times[threads].append(_seconds(call))
    _native.project_onto_threads(0)
    medians = {threads: statistics.median(own[1:]) for threads, own in times.items()}
    projected = {str(threads): medians[0] / medians[threads] for threads in counts[1:]}
    return {"kind": "threads", "ms": 1e3 * medians[0], "projected": projected}


def _seconds(call: Call) -> float:
    clock = time.process_time if len(cores.AVAILABLE) == 1 else time.perf_counter
    start = clock()
    jax.block_until_ready(call())
    return clock() - start - _native.take_projected_savings()


def update(
    rows: int,
    width: int,
    batch: inputs.Shape,
    spread: str = "uniform",
    tables: int = 1,
    vmap: bool = False,
) -> Call:
    """From the cotangent of a lookup to the updated table: Adagrad, or row-wise Adagrad on bags."""
    pooled = len(batch) == 2
    optimizer = (ja.optim.rowwise_adagrad if pooled else ja.optim.adagrad)(RATE)
    lookup = functools.partial(ja.embedding_bag, mode="sum") if pooled else ja.embedding

    def step(table: Array, state: Any, ids: Array, cotangent: Array) -> Any:
        grads = ja.sparse.grad(lambda table: jnp.vdot(lookup(table, ids), cotangent))(table)
        updates, state = optimizer.update(grads, state, table)
        return ja.optim.apply_updates(table, updates), state

    def step_each(tables: list[Array], states: list[Any], ids: Any, cotangents: Any) -> Any:
        results = [step(*own) for own in zip(tables, states, ids, cotangents, strict=True)]
        return tuple(map(list, zip(*results, strict=True)))

    all_ids = inputs.ids((BATCHES, tables, *batch), rows, spread)
    cotangents: Any = inputs.values((tables, batch[0], width))
    params: Any
    if vmap:
        params = inputs.values((tables, rows, width))
        state, batches = jax.vmap(optimizer.init)(params), itertools.cycle(list(all_ids))
    else:
        cotangents = list(cotangents)
        params = [inputs.values((rows, width), seed=i) for i in range(tables)]
        state, batches = (
            list(map(optimizer.init, params)),
            itertools.cycle(list(map(list, all_ids))),
        )
    function = jax.vmap(step) if vmap else step_each
    compiled = jax.jit(function, donate_argnums=(0, 1))

    def call() -> Any:
        nonlocal params, state
        params, state = compiled(params, state, next(batches), cotangents)
        return params

    return call
