"""Values near the limits of their dtypes, where a step on the way could overflow or underflow."""

import math

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    INTEGERS,
    Call,
    Promise,
    assert_equal,
    bad_index,
    each_dtype,
    f32,
    i32,
    random_values,
    refused,
)

INF, NAN = np.inf, np.nan


def test_the_mean_of_two_large_bytes(backend):
    mean = ja.scatter_reduce(
        np.uint8([1, 7]), 0, [0, 0], np.uint8([200, 200]), "mean", include_self=False
    )
    assert_equal(mean, np.uint8([200, 7]))


@each_dtype(INTEGERS)
def test_a_mean_of_integers_is_exact(backend, rng, dtype):
    """Cell 0 gets only the greatest value, cell 1 only the least, and cell 4 gets nothing."""
    limits, ids = np.iinfo(dtype), i32([0, 1, 2] * 70_000 + [3, 3])
    src, x = random_values(rng, len(ids), dtype), random_values(rng, 5, dtype)
    src[ids == 0], src[ids == 1] = limits.max, limits.min

    @jax.jit
    def means(x, ids, src):
        return [ja.scatter_reduce(x, 0, ids, src, "mean", include_self=own) for own in (0, 1)]

    cells = [(int(x[i]), src[ids == i].tolist()) for i in range(5)]
    expected = [
        [sum(terms) // len(terms) if terms else old for old, terms in cells],
        [(old + sum(terms)) // (1 + len(terms)) for old, terms in cells],
    ]
    assert_equal(means(x, ids, src), [np.array(each, dtype) for each in expected])


@pytest.mark.parametrize("value", [2**30 - 1, 2**30, -(2**30) + 1, -(2**30) - 1])
def test_a_mean_on_either_side_of_an_overflow(backend, value):
    assert_equal(ja.scatter_reduce(i32([value]), 0, [0], i32([value]), "mean"), i32([value]))


@pytest.mark.needs(Promise.RAISES)
def test_a_bad_id_raises_in_a_mean_of_integers_and_in_the_gradient_of_a_product(backend):
    def reduced(src, reduce):
        return ja.scatter_reduce(src, 0, i32([0, 2]), src, reduce).sum()

    with bad_index("scatter_reduce", 2, 1, 2):
        reduced(i32([1, 2]), "mean").block_until_ready()
    with bad_index("scatter_reduce", 2, 1, 2):
        jax.jit(jax.grad(reduced), static_argnums=1)(f32([1, 2]), "prod").block_until_ready()


# The first of each is the old value of its cell.
FACTORS = [
    [1, 1e-25, 1e-25],
    [1e-25, -1e-25, 3],
    [1, 1e25, -1e25],
    [1e30, 1e-30, 1e-30],
    [1e-30, 1e30, 1e30],
    [0, 1e-25, 1e-25],
    [1e-25, 0, 1e-25],
    [1e30, 1e30, 0],
    [2, -INF, 3],
    [INF, -2, INF],
    [2, NAN, 3],
    [0, INF, 3],
    [2, 3, 5],
]


def slopes_of_products(factors):
    def products(x, src):
        ids = np.append(np.repeat(np.arange(len(x)), 2), -1)
        return ja.scatter_reduce(x, 0, ids, src, "prod", out_of_range="ignore")

    result, pull_back = jax.vjp(products, factors[:, 0], jax.numpy.append(factors[:, 1:], 7))
    by_x, by_src = pull_back(jax.numpy.ones_like(result))
    return jax.numpy.column_stack([by_x, by_src[:-1].reshape(-1, 2)]), by_src[-1]


def products_of_the_others(rows, dtype):
    with np.errstate(over="ignore"):
        return np.array([[math.prod(r[:i] + r[i + 1 :]) for i in range(3)] for r in rows], dtype)


def test_the_gradient_of_a_product_that_leaves_the_range(backend):
    slopes, ignored = jax.jit(slopes_of_products)(f32(FACTORS))
    np.testing.assert_allclose(slopes, products_of_the_others(FACTORS, np.float32), rtol=1e-6)
    assert slopes[-1].tolist() == [15, 10, 6] and ignored == 0


@pytest.mark.parametrize(
    ("dtype", "small"),
    [
        ("bfloat16", 2.0**-80),
        ("complex64", (3 + 4j) * 1e-25),
        pytest.param("float64", 1e-200, marks=pytest.mark.x64),
    ],
)
def test_the_gradient_of_a_tiny_product_in_other_dtypes(backend, dtype, small):
    rows = [[2, small, -small], [2, 3, 5]]
    slopes, _ = jax.jit(jax.vmap(slopes_of_products))(np.array(rows, dtype)[:, None])
    expected = products_of_the_others(rows, dtype)
    np.testing.assert_allclose(np.complex128(slopes[:, 0]), np.complex128(expected), rtol=1e-6)


TIMES, SMALL, IDS = np.int64([1700000000000, 1700000000500]), np.int64([1, 2]), i32([0, 0])
TOO_LARGE = [
    Call("embedding", TIMES, IDS),
    Call("gather", TIMES, 0, IDS),
    Call("index_select", TIMES, 0, IDS),
    Call("split", TIMES, 1),
    Call("segment_reduce", TIMES, IDS, 1, "max"),
    Call("index_add", SMALL, 0, IDS, SMALL, alpha=TIMES[0]),
    Call("scatter_reduce", SMALL, 0, IDS, TIMES, "max"),
    *(
        Call(op, x, 0, IDS, src)
        for op in ("scatter", "scatter_add", "index_add", "index_copy")
        for x, src in [(TIMES, SMALL), (SMALL, TIMES)]
    ),
]


@pytest.mark.parametrize("call", TOO_LARGE, ids=lambda call: call.op)
def test_values_that_jax_would_truncate_are_refused(call):
    with refused(call.op, "holds 1700000000000", "jax_enable_x64", error=ValueError):
        call.library(*call.arrays)


@pytest.mark.parametrize(
    "data",
    [
        TIMES.tolist(),
        list(TIMES),
        [TIMES[:1], TIMES[1:]],
        range(2**40, 2**40 + 2),
        -TIMES,
        TIMES.astype(">i8"),
        np.uint64([1, 2**32]),
        np.ma.array(TIMES),
    ],
    ids=["ints", "scalars", "arrays", "range", "negative", "swapped", "unsigned", "masked"],
)
def test_large_values_are_refused_in_any_container(data):
    with refused("segment_reduce", "data", "jax_enable_x64", error=ValueError):
        ja.segment_reduce(data, IDS, 1, "max")
    with refused("gather", "jax_enable_x64", error=ValueError):
        jax.jit(lambda: ja.gather(data, 0, IDS))()


def test_values_that_fit_or_become_floats_are_taken():
    limits = [-(2**31), 2**31 - 1]
    assert_equal(ja.embedding(np.int64(limits), [0, 1]), i32(limits))
    assert_equal(ja.embedding(np.uint64([2**32 - 1]), [0]), np.uint32([2**32 - 1]))
    assert_equal(ja.scatter(f32([0, 0]), 0, [0, 1], list(TIMES)), f32(TIMES))


@pytest.mark.x64
def test_large_values_are_kept_with_x64():
    assert_equal(ja.segment_reduce(TIMES, IDS, 1, "max"), TIMES[1:])
