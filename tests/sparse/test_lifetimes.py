"""A step keeps no tracer, old table or old state alive."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import W, i32

from .training import (
    squared_error,
    step_function,
    stepped,
)

WRAPPED = {
    "lazy_adam": lambda: ja.optim.lazy_adam(0.1, weight_decay=0.1),
    "lazy": lambda: ja.optim.lazy(optax.adamw(0.1)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_no_tracer_leaks(name):
    def loss(table, ids):
        table = table.astype("float32")
        return lax.map(lambda i: lax.cond(i > 0, ja.embedding, ja.embedding, table, i), ids).sum()

    opt = optax.chain(ja.optim.clip_by_global_norm(1.0), WRAPPED[name]())
    opt = ja.optim.apply_if_finite(opt, 3)

    def step(table, ids):
        stack = lax.map(lambda i: ja.sparse.grad(loss)(table, i), ids)
        return stepped(opt, table, ja.sparse.sum(stack))

    with jax.checking_leaks():
        jax.jit(step).trace(W.astype("bfloat16"), i32([[0, 1]]))


@pytest.mark.parametrize("name", WRAPPED)
def test_eager_steps_let_go_of_old_tables_and_states(name):
    opt = ja.optim.apply_if_finite(WRAPPED[name](), 3)
    step = step_function(opt, squared_error)
    table, state, _ = step(jnp.asarray(W), opt.init(W), i32([1]), 0.0)
    old = [weakref.ref(x) for x in jax.tree.leaves((table, state)) if x.shape == W.shape]
    table, state, _ = step(table, state, i32([1]), 0.0)
    gc.collect(1)
    assert len(old) == 3 and all(x() is None for x in old)
