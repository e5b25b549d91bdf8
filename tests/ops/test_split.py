import re

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    DTYPES,
    INEXACT,
    WIDTHS,
    Call,
    X,
    assert_equal,
    check_calls,
    each_dtype,
    f32,
    grad_of_sum,
    random_values,
)

pytestmark = pytest.mark.also_auto

MOST_PIECES = 4096


@pytest.mark.parametrize(
    ("split_size", "pieces"),
    [
        (1, [[0], [1], [2], [3], [4]]),
        (2, [[0, 1], [2, 3], [4]]),
        (np.int64(3), [[0, 1, 2], [3, 4]]),
        (5, [[0, 1, 2, 3, 4]]),
        (9, [[0, 1, 2, 3, 4]]),
        ([5], [[0, 1, 2, 3, 4]]),
        ((0, 2, 0, 3, 0), [[], [0, 1], [], [2, 3, 4], []]),
        (np.array([1, 4]), [[0], [1, 2, 3, 4]]),
    ],
    ids=lambda value: re.sub(r"\s", "", repr(value)),
)
def test_sizes(backend, split_size, pieces):
    result = ja.split(np.arange(5, dtype=np.float32), split_size)
    assert_equal(result, tuple(f32(piece) for piece in pieces))


@pytest.mark.parametrize(("split_size", "count"), [(0, 1), (2, 1), ([0, 0], 2)], ids=str)
def test_an_empty_axis(backend, split_size, count):
    empty = np.zeros((2, 0), np.float32)
    assert_equal(ja.split(empty, split_size, 1), (empty,) * count)


def test_another_axis_may_be_empty(backend):
    Call("split", np.zeros((0, 5), np.float32), 2, 1).check(backend)


@each_dtype(DTYPES)
def test_dtypes(backend, rng, dtype):
    Call("split", random_values(rng, (3, 41), dtype), [1, 37, 3], 1).check(backend)


def test_widths(backend, rng):
    Call("split", random_values(rng, (3, sum(WIDTHS))), WIDTHS, 1).check(backend)


def test_every_axis(backend, rng):
    x = random_values(rng, (3, 4, 5))
    check_calls(backend, [Call("split", x, 2, dim=dim) for dim in (0, 1, -1, np.int64(-2))])


@each_dtype(INEXACT)
def test_the_gradient_joins_the_cotangents(backend, rng, dtype):
    cotangents = tuple(random_values(rng, (2, size, 3), dtype) for size in (4, 0, 1))
    call = Call("split", random_values(rng, (2, 5, 3), dtype), [4, 0, 1], 1)
    call.check_vjp(backend, cotangents, [np.concatenate(cotangents, axis=1)])


def test_unused_pieces_have_zero_gradient(backend):
    assert_equal(grad_of_sum(lambda x: ja.split(x, 1, 1)[1])(X), f32([[0, 1, 0], [0, 1, 0]]))


def test_the_gradient_is_one_concatenation(backend):
    def pull_back(cotangents):
        return jax.vjp(lambda x: ja.split(x, 1, 1), X)[1](cotangents)

    program = jax.jit(pull_back).lower((X[:, :1],) * 3).as_text()
    operations = re.findall(r"stablehlo\.(concatenate|custom_call|pad|add)\b", program)
    assert operations in (["concatenate"], ["custom_call"])


def test_the_most_pieces_allowed():
    x = np.zeros(MOST_PIECES, np.float32)
    assert len(jax.eval_shape(lambda x: ja.split(x, 1), x)) == MOST_PIECES


@pytest.mark.parametrize("split_size", [1, [1] * (MOST_PIECES + 1)], ids=["size", "sequence"])
def test_one_piece_more_is_refused(split_size):
    call = Call("split", np.zeros(MOST_PIECES + 1, np.float32), split_size)
    call.check_refused(str(MOST_PIECES), error=ValueError)


def test_a_huge_count_is_refused_without_listing_the_pieces():
    with pytest.raises(ValueError, match=str(MOST_PIECES)):
        jax.eval_shape(lambda x: ja.split(x, 1), jax.ShapeDtypeStruct((2**40,), np.float32))


@pytest.mark.parametrize(
    ("split_size", "dim", "patterns"),
    [
        pytest.param(0, 1, ["split_size", r"\b0\b"], id="zero"),
        pytest.param(-1, 1, ["split_size", "-1"], id="negative"),
        pytest.param([4, -1], 1, ["split_size", "-1"], id="negative in a sequence"),
        pytest.param([1, 1], 1, ["split_size", r"\b3\b"], id="sum too small"),
        pytest.param([2, 2], 1, ["split_size", r"\b3\b"], id="sum too large"),
        pytest.param([], 1, ["split_size", r"\b3\b"], id="no sizes"),
        pytest.param(1.5, 1, ["split_size"], id="float"),
        pytest.param([1.5, 1.5], 1, ["split_size"], id="floats"),
        pytest.param(1, 2, ["dim", r"\b2\b"], id="dim too high"),
        pytest.param(1, -3, ["dim", "-3"], id="dim too low"),
    ],
)
def test_wrong_sizes_and_axes(split_size, dim, patterns):
    Call("split", X, split_size, dim).check_refused(*patterns)


def test_a_0d_input_is_refused():
    Call("split", f32(1), 1).check_refused(r"0-[dD]|\(\)|scalar")
