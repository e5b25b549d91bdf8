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
}

each_example = pytest.mark.parametrize("draw", EXAMPLES.values(), ids=list(EXAMPLES))

READS = ["embedding", "gather", "embedding_bag"]
WRITES = ["scatter_add", "index_add"]
each_indexed_op = pytest.mark.parametrize("op", READS + WRITES)


def indexed(op, rng, ids, size=3, dtype=np.float32, **options):
    """A call whose first operand has `size` rows and whose second is the 1-D `ids`.

    A read gives one row per id, and a write takes one.
    """
    row = () if op in ("gather", "scatter_add") else (2,)
    table = random_values(rng, (size, *row), dtype)
    if op == "embedding":
        return Call(op, table, ids, **options)
    if op == "embedding_bag":
        return Call(op, table, ids, np.arange(len(ids), dtype=np.int32), mode="sum", **options)
    if op == "gather":
        return Call(op, table, 0, ids, **options)
    return Call(op, table, 0, ids, random_values(rng, (len(ids), *row), dtype), **options)


def linear_operands(call):
    """The positions of the operands in which the call is jointly linear."""
    if call.op in ("lerp", "lerp_inplace"):
        return (0, 1)
    return (0,) if call.op == "embedding_bag" else call.differentiable
