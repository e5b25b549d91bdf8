"""Lookups whose tables, bags or weights have an unusual shape or dtype, with both gradients."""

import functools

import jax
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    HALVES,
    assert_close,
    assert_equal,
    each_dtype,
    f32,
    i32,
    random_ids,
    random_values,
)

each_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


def check_with_gradients(lookup, table, expected, cotangent, gradient):
    @jax.jit
    def run(table):
        def loss(table):
            return (lookup(table) * cotangent).sum()

        return lookup(table), jax.grad(loss)(table), ja.sparse.grad(loss)(table)

    result, dense, sparse = run(table)
    assert isinstance(sparse, ja.sparse.RowGrad)
    assert_close([result, dense, sparse.to_dense()], [expected, gradient, gradient])


def test_embedding_of_biases(backend):
    lookup = functools.partial(ja.embedding, indices=i32([[2, 0], [2, 1]]), padding_idx=1)
    rows, cotangent = f32([[30, 10], [30, 20]]), f32([[1, 2], [4, 8]])
    check_with_gradients(lookup, f32([10, 20, 30, 40]), rows, cotangent, f32([2, 0, 5, 0]))


@each_mode
def test_bags_of_biases(backend, rng, mode):
    table, cotangent = random_values(rng, 5), random_values(rng, 3)
    bags = {"indices": random_ids(rng, 7, 5), "offsets": i32([0, 3, 3]), "mode": mode}
    if mode == "sum":
        bags["per_sample_weights"] = random_values(rng, 7)
    pooled = reference.embedding_bag(table[:, None], **bags)[:, 0]
    gradient = reference.embedding_bag_grad(cotangent[:, None], table[:, None], **bags)[:, 0]
    lookup = functools.partial(ja.embedding_bag, **bags)
    check_with_gradients(lookup, table, pooled, cotangent, gradient)


@each_mode
def test_bags_of_three_axes(backend, rng, mode):
    table, cotangent = random_values(rng, (5, 2)), random_values(rng, (6, 2))
    arrays = {"indices": random_ids(rng, (6, 4), 5)}
    if mode == "sum":
        arrays["per_sample_weights"] = random_values(rng, (6, 4))
    options = {"mode": mode, "padding_idx": 1}
    pooled = reference.embedding_bag(table, **arrays, **options)
    gradient = reference.embedding_bag_grad(cotangent, table, **arrays, **options)
    arrays, pooled, cotangent = jax.tree.map(
        lambda x: x.reshape(2, 3, -1), (arrays, pooled, cotangent)
    )
    lookup = functools.partial(ja.embedding_bag, **arrays, **options)
    check_with_gradients(lookup, table, pooled, cotangent, gradient)


@each_dtype(HALVES)
def test_float32_weights_on_a_half_table_are_not_rounded(backend, dtype):
    table, ids = np.array([[1 << 12], [3]], dtype), i32([[0, 0]])
    weights = f32([[1 + 2**-12, -1]])  # Either half type would round the first to 1.

    def lookup(table, weights=weights):
        return ja.embedding_bag(table, ids, mode="sum", per_sample_weights=weights)

    one = np.ones((1, 1), dtype)
    check_with_gradients(lookup, table, one, one, np.array([[2**-12], [0]], dtype))
    assert_equal(jax.grad(lambda w: lookup(table, w).sum())(weights), f32([[1 << 12] * 2]))
