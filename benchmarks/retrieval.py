"""`top_k_rows` against `lax.top_k`, PyTorch and faiss."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn as ja

from . import inputs, measure, peers
from .contenders import Contender, Contest, Workload, contest
from .measure import Method, Row

WIDTH, K = 64, 100
HARDSHIPS = ("excluding their best 100", "scores that rise with the id")


def _operands(rows: int, queries: int) -> tuple[jax.Array, jax.Array]:
    return inputs.values((rows, WIDTH)), inputs.values((queries, WIDTH), seed=1)


def _plain(table: jax.Array, queries: jax.Array, k: int = K) -> jax.Array:
    return jax.lax.top_k(queries @ table.T, k)[0]


def _ours(*args: Any, expected: Any, **options: Any) -> Contest:
    """Scores are compared, because rounding may swap the ids of close ones."""
    search = jax.jit(lambda args, options: ja.top_k_rows(*args, K, **options))

    def call() -> Any:
        return jax.block_until_ready(search(args, options))

    ours = Contender(peers.OURS, "default", call, lambda: call()[0][:1])
    return Contest([ours], lambda: expected[:1])


def alone(rows: int, count: int) -> Contest:
    table, queries = _operands(rows, count)
    return _ours(table, queries, expected=_plain(table, queries[:1]))


def best(rows: int, count: int, bits: int) -> Contest:
    table, queries = _operands(rows, count)
    faiss = peers.load(peers.FAISS)
    if bits:
        # Each library quantises in its own way. Both store these values without loss.
        table = jnp.round(table * 127.5 + 127.5).at[:, 0].set(0).at[:, 1].set(255)
        found = _ours(ja.quantize(table, 8), queries, expected=_plain(table, queries[:1]))
    else:
        in_torch = {"topk": lambda table, queries: (queries @ table.T).topk(K)[0]}
        work = Workload(
            (table, queries), lambda *args: ja.top_k_rows(*args, K)[0], {"top_k": _plain}, in_torch
        )
        found = contest(work)
    if faiss is None:
        return found
    if bits:
        kind = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        index = faiss.IndexScalarQuantizer(WIDTH, *kind)
        # It reads code c as c + 0.5 steps above the least value that it was trained on.
        index.train(np.float32([[-0.5] * WIDTH, [254.5] * WIDTH]))
    else:
        index = faiss.IndexFlatIP(WIDTH)
    index.add(np.asarray(table))
    call = functools.partial(index.search, np.asarray(queries), K)
    peer = Contender(
        peers.FAISS, type(index).__name__, call, lambda: call()[0][: 1 if bits else None]
    )
    return dataclasses.replace(found, contenders=[*found.contenders, peer])


def slowdown(rows: int, count: int, hardship: str, method: Method) -> Row:
    table, queries = _operands(rows, count)
    usual = _ours(table, queries, expected=_plain(table, queries[:1]))
    if hardship == HARDSHIPS[0]:
        expected, (_, seen) = _plain(table, queries[:1], 2 * K), ja.top_k_rows(table, queries, K)
        return measure.growth(
            usual, _ours(table, queries, exclude=seen, expected=expected[:, K:]), method
        )
    table, queries = jnp.linspace(0, 1, rows)[:, None] * abs(table[:1]), abs(queries)
    return measure.growth(usual, _ours(table, queries, expected=_plain(table, queries[:1])), method)
