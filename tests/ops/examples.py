"""Small calls of every op, for the tests of rules that all ops share."""

import numpy as np
import pytest

from helpers import Call, random_ids, random_offsets, random_values


def spaced(rng, *shape):
    """Values in (-1, 1) that lie far enough apart for a finite difference not to change a `max`."""
    size = int(np.prod(shape))
    values = (rng.permutation(size) + rng.uniform(0.1, 0.9)) / size * 2 - 1
    return values.reshape(shape).astype(np.float32)


def _bags(rng, **options):
    ids, offsets = random_ids(rng, 6, 4), random_offsets(rng, 3, 6)
    return Call("embedding_bag", spaced(rng, 4, 3), ids, offsets, **options)


def _sum_of_heads(rng):
    edges = random_ids(rng, 5, 4), random_ids(rng, 5, 3)
    return Call("aggregate", spaced(rng, 4, 2, 2), *edges, 3, weights=spaced(rng, 5, 2))


def _weighted_max(rng):
    """No two products of a column are within a tenth of each other, whatever is drawn."""
    x = np.stack([1.1 ** rng.permutation(4), -(1.1 ** rng.permutation(4))], 1).astype(np.float32)
    weights = (1.1 ** (4 * rng.permutation(5)) / 3).astype(np.float32)
    edges = random_ids(rng, 5, 4), random_ids(rng, 5, 3)
    return Call("aggregate", x, *edges, 3, weights=weights, reduce="max")


# Each draws new operands of fixed shapes. Ids repeat, and operands crop or broadcast.
EXAMPLES = {
    "embedding": lambda rng: Call("embedding", spaced(rng, 4, 3), random_ids(rng, (2, 3), 4)),
    "gather": lambda rng: Call("gather", spaced(rng, 3, 4), 1, random_ids(rng, (2, 5), 4)),
    "scatter_add": lambda rng: Call(
        "scatter_add", spaced(rng, 3, 4), 0, random_ids(rng, (4, 2), 3), spaced(rng, 5, 3)
    ),
    "lerp": lambda rng: Call("lerp", spaced(rng, 3, 1), spaced(rng, 4), spaced(rng, 2, 1, 4)),
    "lerp_inplace": lambda rng: Call(
        "lerp_inplace", spaced(rng, 3, 4), spaced(rng, 4), spaced(rng)
    ),
    "split": lambda rng: Call("split", spaced(rng, 3, 5), 2, 1),
    "index_add": lambda rng: Call(
        "index_add", spaced(rng, 2, 3, 2), 1, random_ids(rng, 4, 3), spaced(rng, 2, 4, 2), alpha=2
    ),
    "bag_sum": lambda rng: _bags(rng, mode="sum", per_sample_weights=spaced(rng, 6)),
    "bag_mean": lambda rng: Call(
        "embedding_bag",
        spaced(rng, 4, 3),
        random_ids(rng, (3, 4), 4, stray=True),
        out_of_range="ignore",
    ),
    "bag_max": lambda rng: _bags(rng, mode="max", include_last_offset=True),
    "index_select": lambda rng: Call("index_select", spaced(rng, 2, 3), 1, random_ids(rng, 4, 3)),
    "index_copy": lambda rng: Call(
        "index_copy", spaced(rng, 2, 3, 2), 1, random_ids(rng, 4, 3), spaced(rng, 2, 4, 2)
    ),
    "scatter": lambda rng: Call(
        "scatter", spaced(rng, 3, 4), 0, random_ids(rng, (4, 2), 3), spaced(rng, 5, 3)
    ),
    "scatter_reduce": lambda rng: Call(
        "scatter_reduce",
        spaced(rng, 3, 2),
        0,
        random_ids(rng, (4, 2), 3),
        spaced(rng, 5, 3),
        reduce="amin",
        include_self=False,
    ),
    "segment_reduce": lambda rng: Call(
        "segment_reduce", spaced(rng, 5, 2), random_ids(rng, 5, 3), 3, reduce="mean"
    ),
    "segment_softmax": lambda rng: Call(
        "segment_softmax", spaced(rng, 5, 2), random_ids(rng, 5, 3), 3
    ),
    "aggregate_sum": _sum_of_heads,
    "aggregate_max": _weighted_max,
}

each_example = pytest.mark.parametrize("draw", EXAMPLES.values(), ids=EXAMPLES)

READS = ["embedding", "gather", "embedding_bag", "index_select"]
WRITES = ["scatter_add", "index_add", "scatter", "index_copy", "scatter_reduce"]
SEGMENTED = ["segment_reduce", "segment_softmax", "aggregate"]
each_indexed_op = pytest.mark.parametrize("op", READS + WRITES + SEGMENTED)


def indexed(op, rng, ids, size=3, dtype=np.float32, **options):
    """A call whose second operand is the 1-D `ids`, for an axis of `size`.

    A read gives one row of the first operand per id, and a write takes one. The ids of `aggregate`
    are its senders.
    """
    if op.startswith("segment"):
        return Call(op, random_values(rng, (len(ids), 2), dtype), ids, size, **options)
    row = () if op.startswith(("gather", "scatter")) else (2,)
    table = random_values(rng, (size, *row), dtype)
    if op == "embedding":
        return Call(op, table, ids, **options)
    if op == "embedding_bag":
        return Call(op, table, ids, np.arange(len(ids), dtype=np.int32), mode="sum", **options)
    if op == "aggregate":
        return Call(op, table, ids, np.arange(len(ids), dtype=np.int32) % 2, 2, **options)
    if op in READS:
        return Call(op, table, 0, ids, **options)
    if op == "scatter_reduce":
        options["reduce"] = "mean"
    return Call(op, table, 0, ids, random_values(rng, (len(ids), *row), dtype), **options)


def linear_operands(call):
    """The positions of the operands in which the call is jointly linear, if it is linear."""
    if call.op in ("lerp", "lerp_inplace"):
        return (0, 1)
    return (0,) if call.op in ("embedding_bag", "aggregate") else call.differentiable


def is_linear(call):
    reduction = call.options.get("mode") or call.options.get("reduce", "sum")
    return reduction in ("sum", "mean") and call.op != "segment_softmax"
