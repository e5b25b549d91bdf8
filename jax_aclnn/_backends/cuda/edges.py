"""The handlers `edge_reduce` and `edge_dots`. See `cpp/args/edges.h`."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jax_aclnn._backends.cuda.launch import Fields, Launcher
from jax_aclnn._backends.cuda.runs import keys_of, sorted_terms
from jax_aclnn._core.backend import Call
from jax_aclnn._core.bounds import in_range

_SIGNS = {"sum": None, "max": 1, "min": -1}


def _by_head(call: Call) -> tuple[Launcher, int, Fields]:
    """A launcher for one head, the number of heads, and the fields that both handlers have."""
    rows = call.array("rows")
    *groups, nodes, heads, width = rows.shape
    launch = Launcher.for_rows(call.op, math.prod(groups), width, rows.dtype.itemsize)
    fields = {name: call.operands[name] for name in ("sender_keys", "receiver_keys", "key_weights")}
    numbers = {"source_rows": nodes, "head_chunks": launch.chunks}
    return launch, heads, {**fields, **numbers, "rows": rows, "reversed": call.number("reversed")}


def edge_reduce(call: Call) -> list[Array]:
    (launch, heads, fields), bound = _by_head(call), call.number("bound")
    launch = dataclasses.replace(launch, chunks=heads * launch.chunks)
    senders, weights, result = call.array("senders"), call.operands["weights"], call.results[0]
    keys = keys_of(call.array("receivers"), bound, in_range(senders, fields["source_rows"]))
    keys = keys.reshape(launch.groups, -1)

    def reduce(terms: Fields) -> Array:
        terms = sorted_terms(launch, keys, bound, {**fields, "sources": senders, **terms})
        zeros = {"table": jnp.zeros(result.shape, result.dtype), "is_zeros": 1}
        table = result._replace(name="table")
        return launch("AddRuns", keys.shape[1], {**terms, **zeros}, [table])[0]

    pooled = reduce({"scales": weights, "extreme": _SIGNS[str(call.attributes["reduce"])]})
    if len(call.results) == 1:
        return [pooled]
    tied = {"sender_keys": fields["rows"], "receiver_keys": pooled, "key_weights": weights}
    return [pooled, reduce({**tied, "rows": None})]


def edge_dots(call: Call) -> list[Array]:
    launch, heads, fields = _by_head(call)
    fields = {**call.operands, **fields, "bound": call.number("bound")}
    edges = call.array("senders").shape[-1]
    return dataclasses.replace(launch, chunks=heads)("DotEdges", edges, fields, call.results)
