"""Each op reaches its aclnn operator, and keeps its meaning where aclnn's differs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from doubles.cann_simulator import CHIP_WITHOUT_BFLOAT16, CHIPS
from helpers import (
    BFLOAT16,
    DTYPES,
    HALVES,
    Call,
    W,
    X,
    assert_close,
    assert_equal,
    assert_same_bits,
    bad_index,
    check_vmap,
    each_dtype,
    f32,
    grad_of_sum,
    i32,
    random_ids,
    random_values,
)
from ops.examples import EXAMPLES, indexed

from .programs import PROGRAMS, each_program, launched

INDEXED = [
    "embedding",
    "gather",
    "scatter_add",
    "index_add",
    "index_select",
    "index_copy",
    "scatter",
]


@each_program
def test_each_operator_is_called(simulator, name):
    PROGRAMS[name].check()
    assert launched(simulator) == [name]


@pytest.mark.parametrize(
    ("op", "operator"),
    [
        ("embedding", "aclnnEmbedding"),
        ("gather", "aclnnGather"),
        ("scatter_add", "aclnnScatterAdd"),
        ("index_add", "aclnnIndexAdd"),
        ("index_select", "aclnnIndexSelect"),
        ("index_copy", "aclnnInplaceIndexCopy"),
        ("scatter", "aclnnScatter"),
        ("lerp", "aclnnLerp"),
        ("split", "aclnnSplitTensor"),
    ],
)
def test_vmap_is_one_launch(simulator, rng, op, operator):
    calls = [EXAMPLES[op](rng) for _ in range(3)]
    check_vmap("ascend", calls, [0] * len(calls[0].arrays))
    assert launched(simulator) == [operator]


@pytest.mark.parametrize(
    ("function", "gradient", "operator"),
    [
        (lambda x: ja.gather(x, 1, [[2, 2]]), [[0, 0, 2], [0, 0, 0]], "aclnnScatterAdd"),
        (lambda x: ja.scatter_add(X, 1, [[1, 1]], x), [[1, 1, 0], [0, 0, 0]], "aclnnGather"),
        (lambda x: ja.index_add(X, 0, [1, 1], x), np.ones((2, 3)), "aclnnEmbedding"),
        (lambda x: ja.lerp(x, X, 0.25), np.full((2, 3), 0.75), "aclnnLerps"),
        (
            lambda x: ja.embedding_bag(x, [[0, 0, 0, 1]]),
            [[0.75] * 3, [0.25] * 3],
            "aclnnEmbeddingDenseBackward",
        ),
    ],
    ids=["gather", "scatter_add", "index_add", "lerp", "embedding_bag"],
)
def test_a_gradient_runs_on_aclnn(simulator, function, gradient, operator):
    assert_equal(grad_of_sum(function)(X), f32(gradient))
    assert launched(simulator) == [operator]


@pytest.mark.parametrize("name", ["auto", "cpu", "xla"])
def test_no_other_back_end_touches_cann(simulator, name):
    with ja.backend(name):
        PROGRAMS["aclnnEmbedding"].check()
    assert simulator.calls == []


@each_dtype(DTYPES)
def test_every_dtype_goes_through_aclnn(simulator, rng, dtype):
    x, ids = random_values(rng, (5, 3), dtype), random_ids(rng, 9, 3)
    calls = [indexed(op, rng, ids, dtype=dtype) for op in INDEXED]
    calls += [Call("split", x, 2), Call("split", x, [1, 4])]
    if dtype in (*HALVES, np.float32):
        end = random_values(rng, 3, dtype)
        calls += [Call("lerp", x, end, 0.3), Call("lerp_inplace", x, end, x)]
    run = jax.jit(lambda arrays: [c.library(*a) for c, a in zip(calls, arrays, strict=True)])
    assert_close(run([call.arrays for call in calls]), [call.expected() for call in calls])
    assert len(launched(simulator)) == len(calls)


def test_a_chip_without_bfloat16_moves_every_bit_pattern_both_ways(simulator):
    x = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).reshape(256, 256)
    with simulator.settings(chip=CHIP_WITHOUT_BFLOAT16):
        pieces, join = jax.vjp(lambda x: ja.split(x, 128), x)
        assert_same_bits(pieces, (x[:128], x[128:]))
        assert_same_bits(join(pieces), (x,))
    assert launched(simulator) == ["aclnnSplitTensor", "aclnnCat"]


@pytest.mark.parametrize("op", [ja.lerp, ja.lerp_inplace])
def test_the_weight_is_not_rounded_to_a_half_type(op):
    assert float(op(np.array(1024, BFLOAT16), 0, 0.999)) == 1.0234375


def test_half_types_are_summed_in_float32():
    zeros, ones, ids = np.zeros((1, 1), BFLOAT16), np.ones((1000, 1), BFLOAT16), i32([0] * 1000)
    assert ja.index_add(zeros, 0, ids, ones).item() == 1000
    assert ja.scatter_add(zeros, 0, ids[:, None], ones).item() == 1000
    assert grad_of_sum(ja.embedding)(zeros, ids).item() == 1000


def test_index_select_along_the_last_axis_keeps_its_operator(simulator):
    assert_equal(ja.index_select(X, 1, [2, 0]), f32([[3, 1], [6, 4]]))
    assert launched(simulator) == ["aclnnIndexSelect"]


@pytest.mark.parametrize("family", ["A2", "950"])
def test_a_bag_means_what_it_does_on_the_cpu(simulator, family):
    table, ids, starts = (
        f32([[1, np.nan], [3, -4], [5, 6]]),
        i32([1, 0, 2, 9, 1, 2]),
        i32([0, 2, 4]),
    )
    bag = partial(ja.embedding_bag, padding_idx=2, out_of_range="ignore")
    run = jax.jit(lambda table: [bag(table, ids, starts, mode=mode) for mode in ("mean", "max")])
    with simulator.settings(chip=CHIPS[family]):
        means, maxima = run(table)
        assert_equal(means, f32([[2, np.nan], [0, 0], [3, -4]]))
        assert_equal(maxima, f32([[3, np.nan], [0, 0], [3, -4]]))
    assert launched(simulator) == ["aclnnEmbeddingBag"] * 2


def test_a_sum_leaves_its_first_operand_alone():
    x = jnp.copy(X)
    jax.block_until_ready([ja.scatter_add(x, 1, [[1, 1]], x), ja.index_add(x, 0, [1, 1], x)])
    assert_equal(x, X)


@pytest.mark.parametrize("op", INDEXED)
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bad_index_never_reaches_the_device(simulator, rng, op, bad):
    call = indexed(op, rng, i32([0, bad]))
    with bad_index(op, bad, 1, 3):
        jax.block_until_ready(call.library(*call.arrays))
    assert launched(simulator) == []


def test_empty_arrays_launch_nothing(simulator):
    none = np.zeros(0, np.int32)
    assert ja.embedding(W, none).block_until_ready().shape == (0, 2)
    assert_equal(ja.index_add(X, 0, none, X[:0]), X)
    assert_equal(ja.scatter_add(X[0], 0, none, X[0]), X[0])
    assert_equal(ja.split(X[:0], 2), (X[:0],))
    assert_equal(ja.lerp(X[:1], X[:0], 0.5), X[:0])
    assert launched(simulator) == []


def test_a_table_without_rows_reads_as_zeros():
    assert_equal(ja.embedding(W[:0], [0, 1], out_of_range="ignore"), np.zeros((2, 2), np.float32))
    assert_equal(ja.gather(X[0, :0], 0, [0, 1], out_of_range="ignore"), f32([0, 0]))


# No two neighbouring axes of these can be merged.
_ODD, _EVEN, _CROPPED = (2, 1) * 5, (1, 2) * 5, (2, 3) * 5
ABOVE_RANK_8 = {
    "embedding": lambda rng: Call("embedding", W, random_ids(rng, _ODD, 3)),
    "gather": lambda rng: Call("gather", random_values(rng, _CROPPED), 4, random_ids(rng, _ODD, 2)),
    "scatter_add": lambda rng: Call(
        "scatter_add",
        random_values(rng, _CROPPED),
        5,
        random_ids(rng, (2,) * 10, 3, stray=True),
        random_values(rng, _CROPPED),
        out_of_range="ignore",
    ),
    "index_add": lambda rng: Call(
        "index_add", random_values(rng, _ODD), 4, i32([1, 1]), random_values(rng, _ODD)
    ),
    "lerp": lambda rng: Call("lerp", random_values(rng, _ODD), random_values(rng, _EVEN), 0.25),
    "lerp_inplace": lambda rng: Call(
        "lerp_inplace", *(random_values(rng, shape) for shape in [(2,) * 10, _ODD, _EVEN])
    ),
    "split": lambda rng: Call("split", random_values(rng, _CROPPED), 2, 7),
}


@pytest.mark.parametrize("op", ABOVE_RANK_8)
def test_more_axes_than_aclnn_takes(rng, op):
    ABOVE_RANK_8[op](rng).check("ascend")


def test_more_bags_than_the_chip_has_room_for(rng):
    ids, weights = random_ids(rng, (1_000_001,), 3), f32(rng.integers(0, 4, 1_000_001))
    offsets = i32([0, *range(2, len(ids) + 1)])
    expected = W[ids] * weights[:, None]
    expected[1] += expected[0]
    tables = ja.TableSet({"t": ja.Table(3, 2)}, {"f": ja.Feature("t", "sum")})
    pooled = tables.lookup(tables.pack({"t": W}), {"f": ja.Ragged(ids, offsets, weights)})
    assert_equal(pooled["f"], expected[1:])
