"""Hypothesis strategies for calls.

Each gives a function from a random generator to a `Call`. The strategy fixes shapes, dtypes and
options and the generator fills in values, so one draw can make all the examples of a batch.
"""

import numpy as np
from hypothesis import strategies as st

from helpers import INTEGERS, Call, random_ids, random_offsets, random_values

# Hypothesis favours early entries, so the sizes that leave nothing to compare come last.
sizes = st.sampled_from([3, 2, 5, 1, 4, 3, 2, 5, 7, 4, 1, 0])
widths = st.sampled_from([17, 3, 8, 33, 1, 16, 70, 2, 0])


@st.composite
def shapes_and_dims(draw):
    """A shape and an axis of it that is not empty, counted from either end."""
    shape = [*draw(st.lists(sizes, max_size=3)), draw(widths)]
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] = max(shape[dim], 1)
    return shape, dim


@st.composite
def index_patterns(draw, size):
    """An out_of_range mode, and a function that makes ids to suit it."""
    mode = draw(st.sampled_from(["raise", "ignore", "wrap"]))
    dtype = draw(st.sampled_from([np.int32, np.int64, *INTEGERS]))
    pattern = draw(st.sampled_from(["random", "sorted", "runs", "equal"]))

    def make(rng, shape):
        count = int(np.prod(shape))
        ids = random_ids(rng, count, size, dtype, stray=mode != "raise")
        if pattern == "sorted":
            ids.sort()
        elif pattern != "random":
            ids = ids[np.arange(count) // (3 if pattern == "runs" else count)]
        return ids.reshape(shape)

    return mode, make


@st.composite
def embeddings(draw, dtype):
    rows, width, shape = draw(st.integers(1, 9)), draw(widths), draw(st.lists(sizes, max_size=3))
    mode, ids = draw(index_patterns(rows))
    return lambda rng: Call(
        "embedding", random_values(rng, (rows, width), dtype), ids(rng, shape), out_of_range=mode
    )


@st.composite
def element_indices(draw):
    """A shape, an axis, and an index for it that may be cropped on the other axes."""
    shape, dim = draw(shapes_and_dims())
    index_shape = [max(size - draw(st.integers(0, 2)), min(size, 1)) for size in shape]
    index_shape[dim] = draw(widths)
    return shape, dim, index_shape, *draw(index_patterns(shape[dim]))


@st.composite
def gathers(draw, dtype):
    shape, dim, index_shape, mode, ids = draw(element_indices())
    return lambda rng: Call(
        "gather", random_values(rng, shape, dtype), dim, ids(rng, index_shape), out_of_range=mode
    )


@st.composite
def scatter_adds(draw, dtype):
    shape, dim, index_shape, mode, ids = draw(element_indices())
    src_shape = [size + draw(st.integers(0, 2)) for size in index_shape]

    def make(rng):
        x, src = random_values(rng, shape, dtype), random_values(rng, src_shape, dtype)
        return Call("scatter_add", x, dim, ids(rng, index_shape), src, out_of_range=mode)

    return make


@st.composite
def index_adds(draw, dtype):
    shape, dim = draw(shapes_and_dims())
    source_shape = list(shape)
    source_shape[dim] = count = draw(widths)
    mode, ids = draw(index_patterns(shape[dim]))
    alpha = 1 if dtype.kind == "b" else draw(st.sampled_from([1, 2]))

    def make(rng):
        x, source = random_values(rng, shape, dtype), random_values(rng, source_shape, dtype)
        return Call("index_add", x, dim, ids(rng, count), source, alpha=alpha, out_of_range=mode)

    return make


@st.composite
def broadcastable(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return [1 if draw(st.booleans()) else size for size in kept]


@st.composite
def lerps(draw, dtype, op="lerp"):
    shape, _ = draw(shapes_and_dims())
    shapes = [draw(broadcastable(shape)) for _ in range(3)]
    if op == "lerp_inplace":
        shapes[0] = shape
    return lambda rng: Call(op, *(random_values(rng, s, dtype) for s in shapes))


@st.composite
def splits(draw, dtype):
    shape, dim = draw(shapes_and_dims())
    length = shape[dim]
    cuts = st.lists(st.integers(0, length), max_size=4)
    listed = cuts.map(lambda cuts: np.diff([0, *sorted(cuts), length]).tolist())
    split_size = draw(listed | st.integers(1 + length // 6, length + 1))
    return lambda rng: Call("split", random_values(rng, shape, dtype), split_size, dim)


@st.composite
def embedding_bags(draw, dtype, modes=("sum", "mean", "max")):
    rows, width, bags = draw(st.integers(1, 9)), draw(widths), draw(sizes)
    out_of_range, ids = draw(index_patterns(rows))
    options = {
        "mode": draw(st.sampled_from(modes)),
        "padding_idx": draw(st.none() | st.integers(-rows, rows - 1)),
        "out_of_range": out_of_range,
    }
    weighted = options["mode"] == "sum" and draw(st.booleans())
    has_offsets = draw(st.booleans())
    shape = (draw(widths),) if has_offsets else (bags, draw(sizes))
    if has_offsets:
        options["include_last_offset"] = draw(st.booleans())

    def make(rng):
        offsets = random_offsets(rng, bags + 1, shape[0]) if has_offsets else None
        weights = random_values(rng, shape, dtype) if weighted else None
        table = random_values(rng, (rows, width), dtype)
        operands = table, ids(rng, shape), offsets
        return Call("embedding_bag", *operands, per_sample_weights=weights, **options)

    return make
