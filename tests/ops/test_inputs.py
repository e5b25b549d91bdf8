"""The forms that operands may take, and the rules for their dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    BFLOAT16,
    FLOATS,
    Call,
    W,
    X,
    assert_close,
    assert_equal,
    assert_same_bits,
    each_dtype,
    f32,
    i32,
)

from .examples import each_example


def strided(array):
    return np.stack([array, np.zeros_like(array)], axis=-1)[..., 0]


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def fortran_ordered(array):
    return np.array(array, order="F")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def with_int64_ids(array):
    return array.astype(np.int64) if array.dtype == np.int32 else array


FORMS = [
    jnp.array,
    strided,
    reversed_in_memory,
    fortran_ordered,
    read_only,
    with_int64_ids,
    np.ndarray.tolist,
]


@each_example
def test_every_form_of_operand_works_eagerly(backend, rng, draw):
    call = draw(rng)
    expected = call.expected()
    for form in FORMS:
        result = call.library(*map(form, call.arrays))
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)), form
        assert_close(result, expected)


@each_example
def test_operands_are_left_unchanged(backend, rng, draw):
    call = draw(rng)
    operands = [jnp.array(array) for array in call.arrays]
    jax.block_until_ready(call.library(*operands))
    kept = slice(1 if call.op == "lerp_inplace" else 0, None)
    assert_equal(operands[kept], call.arrays[kept])


@each_example
def test_numpy_float64_is_float32_with_x64_off(backend, rng, draw):
    call = draw(rng)
    wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in call.arrays]
    assert_close(call.library(*wide), call.expected())


def test_lists_and_scalars_adapt_to_the_array_beside_them(backend):
    x = np.array([1, 2], BFLOAT16)
    expected = np.array([1, 5], BFLOAT16)
    assert_equal(ja.scatter_add(x, 0, [1], [3.0]), expected)
    assert_equal(ja.scatter_add([1, 3], 0, [1], x[1:]), expected)
    assert_equal(ja.index_add(x, 0, [1], [3]), expected)
    assert_equal(ja.lerp(x, [1, 8], [0.25, 0.5]), expected)
    assert_equal(ja.lerp(1, x * 4 + 1, [0, 0.5]), expected)
    pooled = ja.embedding_bag(x[:, None], [[0], [1]], mode="sum", per_sample_weights=[[1], [2.5]])
    assert_equal(pooled, expected[:, None])
    assert_equal(ja.index_add(np.array([1, 2], np.uint8), 0, [1], [3]), np.array([1, 5], np.uint8))


def test_a_list_of_integers_stays_integer(backend):
    assert_equal(ja.embedding([[1, 2], [3, 4]], [1]), i32([[3, 4]]))


def test_a_list_may_hold_tracers(backend):
    assert_equal(jax.jit(lambda i: ja.embedding(W, [i, 0]))(2), f32([[5, 6], [1, 2]]))


@pytest.mark.parametrize("other", ["float16", "int32", "complex64"])
@pytest.mark.parametrize(
    ("op", "middle", "name"),
    [
        ("scatter_add", (0, i32([[0]])), "src"),
        ("index_add", (0, i32([0, 1])), "source"),
        ("lerp", (), "end"),
        ("lerp_inplace", (), "end"),
    ],
    ids=["scatter_add", "index_add", "lerp", "lerp_inplace"],
)
def test_array_operands_must_share_a_dtype(op, middle, name, other):
    weight = () if middle else (0.5,)
    call = Call(op, X, *middle, X.astype(other), *weight)
    call.check_refused(name, "float32", other, error=TypeError)


@each_dtype(FLOATS)
def test_moved_values_keep_their_bits(backend, dtype):
    x = np.array([[-0.0, np.nan], [np.inf, -np.inf]], dtype)
    calls = [
        Call("embedding", x, i32([1, 0])),
        Call("gather", x, 1, i32([[1, 0], [0, 1]])),
        Call("split", x, 1),
    ]
    for call in calls:
        assert_same_bits(call.library(*call.arrays), call.expected())
