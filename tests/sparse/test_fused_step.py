"""The kernel that steps and adds in one pass, beside the other ways to the same values."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn as ja
from helpers import assert_close, assert_equal, assert_same_bits, f32

from .training import (
    densified,
    each_optimizer,
    optimizer,
    reading_weights,
    regression,
    row_grad,
    squared_error,
    stepped,
)

Z = np.zeros((3, 1), "float32")


@each_optimizer
def test_the_fused_step_has_the_bits_of_the_unfused_one(backend, rng, name):
    table, [(ids, rows)] = regression(rng, 1, width=17)
    opt = optimizer(name)

    @jax.jit
    def both(table, rows):
        grad = ja.sparse.grad(squared_error)(table, ids, rows)
        updates, state = opt.update(
            grad, opt.init(table), jnp.copy(table) if name == "ftrl" else None
        )
        return stepped(opt, table, grad), (ja.optim.apply_updates(table, updates), state)

    for dtype in "float32", "bfloat16":
        assert_same_bits(*both(table.astype(dtype), rows.astype(dtype)))


def test_a_fused_update_can_be_applied_to_another_table():
    opt = ja.optim.adagrad(0.5)

    @jax.jit
    def step(table, other):
        updates, _ = opt.update(row_grad((3, 1), [1], f32([[2]])), opt.init(table), table)
        return other + updates, table + 2 * updates, densified(updates)

    assert_equal(
        step(Z, Z + 1), (f32([[1], [0.5], [1]]), -f32([[0], [1], [0]]), -f32([[0], [0.5], [0]]))
    )


@each_optimizer
def test_the_kernels_and_the_python_rules_agree(rng, name):
    table, [(ids, _)] = regression(rng, 1, width=17)
    opt = reading_weights(name)

    def loss(table):
        pooled = ja.embedding_bag(table, ids.reshape(4, 3), mode="mean", padding_idx=int(ids[0]))
        return (pooled**2).sum()

    def step(table):
        return stepped(opt, table, ja.sparse.grad(loss)(table) * 3)

    def on(backend):
        with ja.backend(backend):
            return jax.jit(lambda: [step(table), step(table.astype("float16"))[0]])()

    assert_close(on("cpu"), on("xla"))
