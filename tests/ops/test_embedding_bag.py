import functools

import jax
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    FLOATS,
    RUN_TIME_ERRORS,
    WIDTHS,
    Call,
    Promise,
    W,
    assert_equal,
    check,
    check_calls,
    each_dtype,
    f32,
    grad_of_sum,
    i32,
    random_ids,
    random_values,
    refused,
)

each_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])

# Empty bags come first, in the middle and last.
OFFSETS = i32([0, 0, 1, 4, 4, 17, 23])


def random_bags(rng, dtype=np.float32, width=37, **options):
    weight, ids = random_values(rng, (9, width), dtype), random_ids(rng, 23, 9)
    return Call("embedding_bag", weight, ids, OFFSETS, **options)


def check_value_and_gradient(backend, rng, call):
    call.check(backend)
    cotangent = random_values(rng, call.expected().shape, call.arrays[0].dtype)
    expected = [reference.embedding_bag_grad(cotangent, *call.args, **call.options)]
    if "per_sample_weights" in call.options:
        options = {k: v for k, v in call.options.items() if k not in ("mode", "per_sample_weights")}
        expected.append(reference.per_sample_weights_grad(cotangent, *call.args, **options))
    exact_if = Promise.ORDERED_SUMS if call.exact_if else None
    call.check_vjp(backend, cotangent, expected, exact_if)


@pytest.mark.also_auto
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"mode": "sum"}, [[6, 8], [0, 0], [6, 8]], id="sum"),
        pytest.param({"mode": "max"}, [[5, 6], [0, 0], [3, 4]], id="max"),
        pytest.param({}, [[3, 4], [0, 0], [3, 4]], id="mean by default"),
    ],
)
def test_three_bags_of_which_one_is_empty(backend, options, expected):
    assert_equal(ja.embedding_bag(W, [0, 2, 1, 1], [0, 2, 2], **options), f32(expected))


@each_mode
@each_dtype(FLOATS)
def test_dtypes(backend, rng, dtype, mode):
    check_value_and_gradient(backend, rng, random_bags(rng, dtype, mode=mode))


@each_dtype(FLOATS)
def test_per_sample_weights(backend, rng, dtype):
    call = random_bags(rng, dtype, mode="sum", per_sample_weights=random_values(rng, 23, dtype))
    check_value_and_gradient(backend, rng, call)


@each_mode
def test_widths(backend, rng, mode):
    check_calls(backend, [random_bags(rng, width=width, mode=mode) for width in WIDTHS])


@each_mode
def test_each_row_of_2d_indices_is_a_bag(backend, rng, mode):
    call = Call("embedding_bag", random_values(rng, (9, 5)), random_ids(rng, (4, 3), 9), mode=mode)
    check_value_and_gradient(backend, rng, call)


@each_mode
def test_empty_operands(backend, mode):
    operands = [
        (W, np.zeros((0, 4), np.int32)),
        (W, np.zeros((2, 0), np.int32)),
        (W, i32([]), i32([0, 0])),
        (W, i32([]), i32([])),
        (W[:, :0], i32([[0, 1]])),
        (W[:0], i32([]), i32([0])),
    ]
    calls = [Call("embedding_bag", *arrays, mode=mode) for arrays in operands]
    no_bags = Call("embedding_bag", W, i32([1]), i32([0]), mode=mode, include_last_offset=True)
    check_calls(backend, [*calls, no_bags])


@pytest.mark.parametrize(
    "call",
    [
        Call("embedding_bag", W, i32([[0, 2, 1], [2, 2, 2]]), padding_idx=-1),
        Call("embedding_bag", W, i32([[0, -1, 1], [3, -1, 9]]), out_of_range="ignore"),
        Call("embedding_bag", W, i32([[3, -1, 1], [5, 2, -4]]), padding_idx=2, out_of_range="wrap"),
        Call("embedding_bag", W, i32([0, 1, 2, 2]), i32([0, 2, 2]), include_last_offset=True),
    ],
    ids=["padded", "ignored", "wrapped onto the padding", "after the last offset"],
)
@pytest.mark.parametrize(
    ("mode", "pooled", "shares"),
    [("sum", [4, 6], [1, 1]), ("mean", [2, 3], [0.5, 0.5]), ("max", [3, 4], [0, 1])],
    ids=["sum", "mean", "max"],
)
def test_ids_that_leave_the_reduction(backend, call, mode, pooled, shares):
    """Each call keeps rows 0 and 1 in its first bag, and nothing in its second."""
    pool = functools.partial(ja.embedding_bag, mode=mode, **call.options)
    poisoned = f32([[1, 2], [3, 4], [np.nan, np.inf]])

    @jax.jit
    def value_and_gradient(weight, *ids):
        value, pull_back = jax.vjp(lambda weight: pool(weight, *ids), weight)
        return value, *pull_back(f32([[1, 1], [np.nan, np.inf]]))

    expected = f32([pooled, [0, 0]]), f32([[share, share] for share in [*shares, 0]])
    check(backend, lambda: value_and_gradient(poisoned, *call.arrays[1:]), expected)


def test_weights_of_ids_that_leave_the_reduction_have_no_effect(backend):
    # In turn: kept, padded, ignored, kept, and after the last offset.
    call = Call(
        "embedding_bag",
        W,
        i32([0, 1, -1, 2, 0]),
        i32([0, 4]),
        mode="sum",
        per_sample_weights=f32([2, np.nan, np.inf, 10, np.nan]),
        include_last_offset=True,
        padding_idx=1,
        out_of_range="ignore",
    )
    assert_equal(call.library(*call.arrays), f32([[52, 64]]))
    expected = [f32([[2, 2], [0, 0], [10, 10]]), f32([3, 0, 0, 11, 0])]
    call.check_vjp(backend, f32([[1, 1]]), expected)


def test_per_sample_weights_with_2d_indices(backend, rng):
    ids, weights = random_ids(rng, (4, 3), 3), random_values(rng, (4, 3))
    call = Call("embedding_bag", W, ids, mode="sum", per_sample_weights=weights)
    check_value_and_gradient(backend, rng, call)


def test_a_maximum_may_be_negative(backend):
    weight = f32([[-3, -np.inf], [-2, -np.inf]])
    call = Call("embedding_bag", weight, i32([[1, 0]]), mode="max")
    check(backend, lambda: call.library(*call.arrays), f32([[-2, -np.inf]]))
    call.check_vjp(backend, f32([[1, 1]]), [f32([[0, 0], [1, 1]])])


def test_a_tie_in_max_goes_to_the_first_id(backend):
    weight = np.tile(f32([[7, 1], [7, 9], [7, 9]]), 19)
    call = Call("embedding_bag", weight, i32([[2, 0, 1, 2], [0, 1, 2, 1]]), mode="max")
    expected = np.tile(f32([[10, 0], [0, 10], [1, 1]]), 19)
    call.check_vjp(backend, np.tile(f32([[1], [10]]), 38), [expected])


def test_a_tie_in_max_takes_the_tangent_of_the_first_id(backend):
    def pool(weight):
        return ja.embedding_bag(weight, [[1, 0, 2]], mode="max")

    assert_equal(jax.jvp(pool, (np.ones_like(W),), (W,))[1], f32([[3, 4]]))


def test_a_long_bfloat16_bag_counts_and_adds_in_float32(backend):
    weight, ids = W.astype(BFLOAT16), np.zeros((1, 1000), np.int32)
    assert_equal(ja.embedding_bag(weight, ids, mode="sum"), np.array([[1000, 2000]], BFLOAT16))
    assert_equal(ja.embedding_bag(weight, ids, mode="mean"), weight[:1])
    grad = grad_of_sum(ja.embedding_bag)(weight, ids)
    assert_equal(grad, np.array([[1, 1], [0, 0], [0, 0]], BFLOAT16))


@pytest.mark.x64
@pytest.mark.parametrize(
    ("ids_dtype", "offsets_dtype"), [("int32", "int64"), ("int64", "int32"), ("uint8", "uint64")]
)
def test_ids_and_offsets_may_differ_in_dtype(backend, ids_dtype, offsets_dtype):
    ids, offsets = np.array([0, 2, 1, 1], ids_dtype), np.array([0, 3], offsets_dtype)
    Call("embedding_bag", W, ids, offsets, mode="sum").check(backend)


def test_narrow_offsets_may_cover_more_ids_than_their_dtype_counts(backend, rng):
    offsets = np.array([0, 100], np.int8)
    Call("embedding_bag", W, random_ids(rng, 300, 3), offsets, mode="sum").check(backend)


@pytest.mark.needs(Promise.RAISES)
@pytest.mark.parametrize(
    "options",
    [{"mode": "sum"}, {"mode": "max", "include_last_offset": True}, {"out_of_range": "ignore"}],
    ids=["sum", "max with last offset", "mean ignoring ids"],
)
def test_bad_offsets_raise(backend, options):
    if backend in ("cuda", "xla_checked") and "out_of_range" in options:
        pytest.skip("these wait for no check under ignore, and mark bad offsets with NaN")
    pool = functools.partial(ja.embedding_bag, **options)
    ids = i32([0, 2, 1, 1])
    for function in (pool, jax.jit(pool), grad_of_sum(pool)):
        for offsets in ([1, 2, 3], [-1, 2, 3], [0, 3, 2], [0, -1, 2], [0, 2, 5], [0, 2**31 - 1, 4]):
            with refused("embedding_bag", "offset", error=RUN_TIME_ERRORS):
                function(W, ids, i32(offsets)).block_until_ready()
    Call("embedding_bag", W, ids, i32([0, 2, 4]), **options).check(backend)


@pytest.mark.needs(Promise.RAISES)
def test_mapped_offsets_cannot_reach_the_next_example(backend):
    pool = jax.vmap(ja.embedding_bag, (None, 0, 0))
    with refused("embedding_bag", "offset", error=RUN_TIME_ERRORS):
        pool(W, i32([[0, 1], [2, 2]]), i32([[0, 3], [0, 1]])).block_until_ready()


def test_an_int64_offset_is_not_truncated():
    with refused("embedding_bag", "offset", error=RUN_TIME_ERRORS):
        ja.embedding_bag(W, [0, 1], np.array([0, 2**32 + 1])).block_until_ready()


IDS, STARTS = i32([0, 2, 1, 1]), i32([0, 2])
WRONG_CALLS = {
    "3-D table": ((W[None], IDS, STARTS), {}, ["weight", "2"]),
    "integer table": ((W.astype(np.int32), IDS, STARTS), {}, ["weight", "int32"]),
    "complex table": ((W.astype(np.complex64), IDS, STARTS), {}, ["weight", "complex64"]),
    "no offsets": ((W, IDS), {}, ["offsets"]),
    "offsets with 2-D indices": ((W, IDS.reshape(2, 2), STARTS), {}, ["offsets"]),
    "0-d indices": ((W, i32(0)), {}, ["indices"]),
    "3-D indices with offsets": ((W, IDS.reshape(1, 2, 2), STARTS), {}, ["indices"]),
    "2-D offsets": ((W, IDS, STARTS[None]), {}, ["offsets"]),
    "float offsets": ((W, IDS, f32([0, 2])), {}, ["offsets", "float32"]),
    "no last offset": ((W, IDS, i32([])), {"include_last_offset": True}, ["offset"]),
    "unknown mode": ((W, IDS, STARTS), {"mode": "min"}, ["mode", "min", "sum"]),
    "padding_idx too high": ((W, IDS, STARTS), {"padding_idx": 3}, ["padding_idx", "3"]),
    "padding_idx too low": ((W, IDS, STARTS), {"padding_idx": -4}, ["padding_idx", "-4"]),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_wrong_arguments(name):
    args, options, patterns = WRONG_CALLS[name]
    Call("embedding_bag", *args, **options).check_refused(*patterns)


@pytest.mark.parametrize("ids", [IDS, IDS.tolist()], ids=["array", "list"])
@pytest.mark.parametrize("weights", [None, np.ones(4, np.float32)], ids=["plain", "weighted"])
def test_pytorchs_argument_order_is_explained(ids, weights):
    with pytest.raises(TypeError, match=r"embedding_bag: .* swapped"):
        ja.embedding_bag(ids, W, STARTS, mode="sum", per_sample_weights=weights)


@pytest.mark.parametrize(
    ("mode", "weights", "patterns"),
    [
        ("mean", np.ones(4, np.float32), ["sum", "mean"]),
        ("max", np.ones(4, np.float32), ["sum", "max"]),
        ("sum", np.ones(5, np.float32), [r"\(4,\)", r"\(5,\)"]),
        ("sum", np.ones(4, np.float16), ["float32", "float16"]),
    ],
    ids=["mean", "max", "shape", "dtype"],
)
def test_wrong_per_sample_weights(mode, weights, patterns):
    call = Call("embedding_bag", W, IDS, STARTS, mode=mode, per_sample_weights=weights)
    call.check_refused("per_sample_weights", *patterns)
