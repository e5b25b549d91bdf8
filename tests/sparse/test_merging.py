"""Repeated and padded ids are merged before anything else sees the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import W, assert_close, assert_equal, f32

from .training import (
    each_optimizer,
    is_row_grad,
    on_floats,
    optimizer,
    row_grad,
    stepped,
)

Z = np.zeros((3, 1), "float32")


def plain_and_mapped(function, *args):
    """The result, and then that of the first example under `vmap`."""
    stacked = jax.tree.map(lambda x: np.stack([x, x]), args)
    return jax.jit(lambda a, b: (function(*a), jax.vmap(function)(*b)[0]))(args, stacked)


@each_optimizer
def test_terms_that_cancel_move_nothing(backend, name):
    def step(table, terms):
        return stepped(optimizer(name), table, row_grad((3, 1), [0, 0, 0], terms))[0]

    assert_equal(plain_and_mapped(step, Z, f32([[1.1], [2.2], [-3.3000002]])), (Z, Z))


def test_small_terms_are_summed_before_they_meet_the_table(backend):
    def step(table, terms):
        return stepped(optimizer("sgd", 1.0), table, row_grad((3, 1), [0] * 1000, terms))[0]

    for table in plain_and_mapped(step, Z + 1, np.full((1000, 1), -1e-8, "float32")):
        np.testing.assert_allclose(table[0], 1.00001, rtol=2e-7)


@pytest.mark.parametrize("run", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_float_leaves_are_the_gradient(backend, run):
    def uses(table):
        scaled = ja.sparse.grad(lambda t: 1024 * ja.embedding_bag(t, [[1, 2]], mode="mean").sum())
        repeated = ja.sparse.grad(lambda t: ja.embedding(t, [1] * 100).sum())(table)
        floats = [x for x in jax.tree.leaves(repeated) if jnp.issubdtype(x.dtype, jnp.floating)]
        poisoned = row_grad((3, 1), [1, 1], f32([[np.nan], [1]]))
        return (
            on_floats(lambda x: x / 1024, scaled(table)).to_dense(),
            optax.tree.norm(floats),
            on_floats(jnp.nan_to_num, poisoned).to_dense(),
        )

    assert_equal(run(uses)(Z), (f32([[0], [0.5], [0.5]]), f32(100), Z))


def test_a_padded_slot_does_not_skip_the_step(backend):
    def loss(table):
        return jnp.linalg.norm(ja.embedding(table, [1, -1], out_of_range="ignore"), axis=1).sum()

    opt = ja.optim.apply_if_finite(ja.optim.adagrad(0.1), 9)
    table, _ = jax.jit(lambda t: stepped(opt, t, ja.sparse.grad(loss)(t)))(W)
    assert_close(table, f32([[1, 2], [2.9, 3.9], [5, 6]]))


@pytest.mark.parametrize(("count", "dense"), [(250, True), (1000, False)])
def test_many_lookups_of_one_table(count, dense):
    def loss(table):
        return sum((ja.embedding(table, 1)[0] for _ in range(count)), table.sum() if dense else 0)

    assert is_row_grad(jax.eval_shape(ja.sparse.grad(loss, strict=False), Z)) != dense
