"""scatter_reduce, segment_reduce and segment_softmax."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    DTYPES,
    FLOATS,
    HALVES,
    Call,
    X,
    assert_close,
    assert_equal,
    check_together,
    each_dtype,
    f32,
    i32,
    random_ids,
    random_values,
    with_gradients_of_sum,
)

INF, NAN = np.inf, np.nan
each_extreme = pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])


def test_segments_on_known_values(backend):
    def each(data):
        return {
            reduce: with_gradients_of_sum(
                lambda data, reduce=reduce: ja.segment_reduce(data, [0, 0, 0, 2], 3, reduce), data
            )
            for reduce in ("sum", "mean", "max", "amin")
        }

    expected = {
        "sum": (f32([11, 0, 2]), f32([1, 1, 1, 1])),
        "mean": (f32([11 / 3, 0, 2]), f32([1 / 3, 1 / 3, 1 / 3, 1])),
        "max": (f32([5, 0, 2]), f32([0, 0.5, 0.5, 1])),
        "amin": (f32([1, 0, 2]), f32([1, 0, 0, 1])),
    }
    assert_close(jax.jit(each)(f32([1, 5, 5, 2])), expected)


@each_extreme
def test_an_infinite_extreme_is_not_an_empty_segment(backend, reduce, sign):
    def run(data):
        return with_gradients_of_sum(lambda d: ja.segment_reduce(d, [1, 2, 1, 2], 3, reduce), data)

    expected = sign * f32([0, -INF, -3]), f32([0.5, 1, 0.5, 0])
    assert_equal(jax.jit(run)(sign * f32([-INF, -3, -INF, -4])), expected)


@each_extreme
def test_the_old_value_ties_only_if_it_is_included(backend, reduce, sign):
    def run(x, src, include_self):
        def scatter(x, src):
            index = [0, 0, 0, 1, 2]
            return ja.scatter_reduce(x, 0, index, src, reduce, include_self=include_self)

        return with_gradients_of_sum(scatter, x, src)

    both = jax.jit(lambda x, src: [run(x, src, True), run(x, src, False)])
    included, excluded = both(sign * f32([5, -INF, 9, -7]), sign * f32([5, 1, 5, -INF, 2]))
    shares = f32([1 / 3, 0.5, 1, 1]), f32([1 / 3, 0, 1 / 3, 0.5, 0])
    assert_close(included, (sign * f32([5, -INF, 9, -7]), *shares))
    shares = f32([0, 0, 0, 1]), f32([0.5, 0, 0.5, 1, 1])
    assert_equal(excluded, (sign * f32([5, -INF, 2, -7]), *shares))


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_a_nan_wins_wherever_it_comes(backend, reduce):
    ids = i32([0, 1, 2] * 3 + [3])
    column = f32([NAN, INF, 1, INF, NAN, -INF, -INF, 1, NAN, 4])
    rows = np.repeat(column[:, None], 19, 1)

    @jax.jit
    def run(column, rows):
        return [
            ja.segment_reduce(rows, ids, 4, reduce),
            ja.aggregate(rows, np.arange(10), ids, 4, reduce=reduce),
            ja.scatter_reduce(f32([0, 0, 0, NAN]), 0, ids, column, reduce),
        ]

    segments = np.repeat(f32([NAN, NAN, NAN, 4])[:, None], 19, 1)
    assert_equal(run(column, rows), [segments, segments, f32([NAN] * 4)])


@each_extreme
def test_the_extremes_of_a_long_column(backend, rng, reduce, sign):
    """Threads take a slice each. Some segments lie in one slice, some in all, and some in none."""
    count, cells = 200_000, 1000
    ids, values = random_ids(rng, count, cells - 10), random_values(rng, count)
    ids[[0, -1, -2]] = cells - 1, cells - 2, cells - 3
    values[[-2, 7, -7]] = -sign * INF, NAN, NAN
    old = 4 * random_values(rng, cells)
    expected = np.full(cells, -sign * INF, np.float32)
    extreme = np.maximum if reduce == "max" else np.minimum
    with np.errstate(invalid="ignore"):
        extreme.at(expected, ids, values)
    is_named = np.isin(range(cells), ids)

    @jax.jit
    def run(old, ids, values):
        return [
            ja.segment_reduce(values, ids, cells, reduce),
            ja.scatter_reduce(old, 0, ids, values, reduce, include_self=False),
            ja.scatter_reduce(old, 0, ids, values, reduce),
        ]

    without_old = [np.where(is_named, expected, rest) for rest in (f32(0), old)]
    assert_equal(run(old, ids, values), [*without_old, extreme(expected, old)])


def test_an_excluded_old_value_leaves_no_trace(backend):
    def run(x, src):
        def scatter(reduce):
            return lambda x, src: ja.scatter_reduce(x, 0, [0, 0], src, reduce, include_self=False)

        reductions = ("sum", "mean", "prod", "amax")
        return [with_gradients_of_sum(scatter(reduce), x, src) for reduce in reductions]

    outcomes = [(6, [1, 1]), (3, [0.5, 0.5]), (8, [4, 2]), (4, [0, 1])]
    expected = [(f32([value, 7]), f32([0, 1]), f32(grad)) for value, grad in outcomes]
    assert_equal(jax.jit(run)(f32([NAN, 7]), f32([2, 4])), expected)


def test_a_product_with_zeros_to_second_order(backend):
    def product(factors):
        return ja.scatter_reduce(factors[:1], 0, [0, 0, 0], factors[1:], "prod")[0]

    def without(factors, *positions):
        return np.prod(np.delete(factors, positions))

    derive = jax.jit(lambda f: (product(f), jax.grad(product)(f), jax.hessian(product)(f)))
    for factors in f32([[2, 3, 5, 7], [2, 0, 5, 7], [0, 3, 5, 7], [2, 0, 5, 0], [0, 0, 5, 0]]):
        slopes = [without(factors, i) for i in range(4)]
        curvatures = [[(i != j) * without(factors, i, j) for i in range(4)] for j in range(4)]
        assert_close(derive(factors), (factors.prod(), f32(slopes), f32(curvatures)))


def test_a_mean_of_integers_is_floored(backend):
    mean = jax.jit(lambda x, src: ja.scatter_reduce(x, 0, [0, 1, 1], src, "mean"))
    assert_equal(mean(i32([-3, 1, -7]), i32([0, 2, 2])), i32([-2, 1, -7]))


def test_a_mean_counts_past_the_range_of_its_dtype(backend):
    def mean(x, src):
        return ja.scatter_reduce(x, 0, np.zeros(len(src), np.int32), src, "mean")

    means = jax.jit(lambda *pairs: [mean(*pair) for pair in pairs])
    small, half = np.zeros(256, np.uint8), np.ones(70_000, np.float16)
    assert_equal(means((small[:1] + 200, small), (half[:1], half)), [small[:1], half[:1]])


@each_dtype(DTYPES)
def test_dtypes(backend, rng, dtype):
    x, src = random_values(rng, (5, 19), dtype), random_values(rng, (11, 19), dtype)
    index = random_ids(rng, src.shape, 4)
    extreme = "mean" if dtype.kind == "c" else rng.choice(["max", "min"]).item()
    calls = [
        Call("scatter_reduce", x, 0, index, src, reduce=extreme, include_self=False),
        Call("segment_reduce", src, index[:, 0], 5, reduce=extreme),
        Call("segment_reduce", src, index[:, 0], 5),
    ]
    if dtype.name in ("bool", "int8", "bfloat16", "complex64"):  # One of each kind.
        calls.append(Call("scatter_reduce", x, 0, index, src, reduce="prod"))
    if dtype in FLOATS:
        calls.append(Call("segment_softmax", src, index[:, 0], 5))
    check_together(calls)


@each_dtype(HALVES)
def test_half_types_accumulate_in_float32_and_round_once(backend, dtype):
    @jax.jit
    def run(terms, ids):
        results = [ja.segment_softmax(0 * terms, ids, 1)[:1]]
        for reduce in ("sum", "mean"):
            results += [
                ja.segment_reduce(terms, ids, 1, reduce),
                ja.aggregate(terms, np.arange(len(terms)), ids, 1, reduce=reduce),
                ja.scatter_reduce(terms[:1], 0, ids[1:], terms[1:], reduce),
            ]
        return jax.numpy.concatenate(results)

    # Each 1 is below half a unit of 4096, and neither type can count to 4096 in ones.
    terms = np.array([4096, 2, *[1] * 4094], dtype)
    assert_equal(
        run(terms, np.zeros(4096, np.int32)), np.array([2**-12, *[8192] * 3, *[2] * 3], dtype)
    )


def test_nothing_to_reduce(backend, rng):
    data, ids = random_values(rng, (3, 2)), i32([1, 0, 1])
    calls = [
        Call("segment_softmax", data[:0], ids[:0], 2),
        Call("segment_softmax", data[:, :0], ids, 2),
    ]
    for reduce in ("mean", "max"):
        calls += [
            Call("segment_reduce", data[:0], ids[:0], 2, reduce=reduce),
            Call("segment_reduce", data[:0], ids[:0], 0, reduce=reduce),
            Call("segment_reduce", data[:, :0], ids, 2, reduce=reduce),
        ]
    for reduce in ("mean", "max", "prod"):
        index = np.zeros((0, 2), np.int32)
        calls.append(Call("scatter_reduce", data, 0, index, data, reduce=reduce))
    check_together(calls)


def test_trailing_axes_and_a_scalar_src(backend, rng):
    data, ids = random_values(rng, (9, 2, 3)), random_ids(rng, 9, 3)
    calls = [
        Call("segment_reduce", data, ids, 4, reduce="amax"),
        Call("segment_softmax", data, ids, 4),
        Call("scatter_reduce", data, -1, ids[None, None], 2.0, reduce="prod"),
    ]
    check_together(calls)


def test_softmax_of_masked_ignored_and_huge_logits(backend):
    ids = i32([0, 0, 1, 1, -1, 2, 2, 9])
    heads = [
        [-INF, -INF, 3, -INF, NAN, 1e30, 1e30, INF],
        [1, 1, -INF, -INF, 0, -1e30, -1e30, -INF],
    ]

    @jax.jit
    def run(logits):
        value, pull_back = jax.vjp(
            lambda logits: ja.segment_softmax(logits, ids, 4, out_of_range="ignore"), logits.T
        )
        return value.T, pull_back(np.repeat(4 * f32(range(8))[:, None], 2, 1))[0].T

    value, grad = run(f32(heads))
    assert_equal(value, f32([[0, 0, 1, 0, 0, 0.5, 0.5, 0], [0.5, 0.5, 0, 0, 0, 0.5, 0.5, 0]]))
    assert_equal(grad, f32([[0, 0, 0, 0, 0, -1, 1, 0], [-1, 1, 0, 0, 0, -1, 1, 0]]))


IDS, INDEX = i32([0, 1]), i32([[0, 1]])


def scatter_of(dtype, reduce):
    return Call("scatter_reduce", X.astype(dtype), 0, INDEX, X.astype(dtype), reduce)


WRONG_VALUES = {
    "scatter rank": (Call("scatter_reduce", X, 0, IDS, X, "amax"), "index"),
    "scatter small src": (Call("scatter_reduce", X, 0, INDEX, X[:, :1], "prod"), "src"),
    "scatter dim": (Call("scatter_reduce", X, 2, INDEX, X, "sum"), "dim"),
    "scatter reduce": (scatter_of("float32", "median"), "median"),
    "segment prod": (Call("segment_reduce", X, IDS, 2, "prod"), "prod"),
} | {
    f"{op} {name}": (Call(op, *args), argument)
    for op in ("segment_reduce", "segment_softmax")
    for name, args, argument in [
        ("count", (X, IDS[:1], 2), "(data|logits)"),
        ("2-D ids", (X, IDS[:, None], 2), "segment_ids"),
        ("0-D data", (f32(1), IDS[:1], 2), "(data|logits)"),
        ("negative size", (X, IDS, -1), "num_segments"),
    ]
}
WRONG_TYPES = {
    "scatter mixed": (Call("scatter_reduce", X, 0, INDEX, X.astype("float16"), "amax"), "float16"),
    "scatter bool mean": (scatter_of(bool, "mean"), "bool"),
    "scatter complex max": (scatter_of("complex64", "amax"), "complex64"),
    "segment int mean": (Call("segment_reduce", IDS, IDS, 2, "mean"), "int32"),
    "segment bool mean": (Call("segment_reduce", X > 0, IDS, 2, "mean"), "bool"),
    "segment complex min": (Call("segment_reduce", X * 1j, IDS, 2, "min"), "complex64"),
    "segment float size": (Call("segment_reduce", X, IDS, 2.0), "num_segments"),
    "segment traced size": (Call("segment_reduce", X, IDS, i32(2)), "num_segments"),
    "softmax int": (Call("segment_softmax", IDS, IDS, 2), "int32"),
    "softmax complex": (Call("segment_softmax", X * 1j, IDS, 2), "complex64"),
}


@pytest.mark.parametrize(("call", "word"), WRONG_VALUES.values(), ids=list(WRONG_VALUES))
def test_wrong_shapes_and_options(call, word):
    call.check_refused(rf"\b{word}\b", error=ValueError)


@pytest.mark.parametrize(("call", "word"), WRONG_TYPES.values(), ids=list(WRONG_TYPES))
def test_wrong_types(call, word):
    call.check_refused(rf"\b{word}\b", error=TypeError)
