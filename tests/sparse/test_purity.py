"""A value depends on the arguments alone: not on where a `jit` ends, a copy, or another thread."""

import concurrent.futures
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, Promise, assert_equal, f32, random_ids, random_values, refused
from jax_aclnn._core import shortcuts

from .training import OPTIMIZERS, on_floats, optimizer, row_grad


def gradient_of_bags(table, ids, cotangent):
    def loss(table):
        return (ja.embedding_bag(table, ids, mode="mean") * cotangent).astype("float32").sum()

    return ja.sparse.grad(loss)(table)


CHAINS = {
    **{name: lambda name=name: optimizer(name, 0.37) for name in OPTIMIZERS},
    "decay": lambda: optimizer("sgd", 0.37, weight_decay=0.3),
    "clipped": lambda: optax.chain(ja.optim.clip_by_global_norm(0.3), optimizer("sgd", 0.37)),
    "guarded": lambda: ja.optim.apply_if_finite(optimizer("adagrad", 0.37), 1),
    "lazy": lambda: ja.optim.lazy(optax.sgd(0.5, momentum=0.5)),
}


@pytest.mark.needs(Promise.KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_step_is_the_same_in_one_jit_in_many_and_with_no_shortcut(
    backend, rng, monkeypatch, chain, dtype
):
    opt, table = CHAINS[chain](), random_values(rng, (9, 17), dtype)
    ids, cotangent = random_ids(rng, (2, 12, 3), 9), random_values(rng, (12, 17), dtype)

    def step(stage, table, start):
        a, b = (stage(gradient_of_bags)(table, own, cotangent) for own in ids)
        results = []
        for grad in (
            a,
            stage(lambda g: g * 0.3)(stage(lambda g: g / 7)(a)),
            stage(operator.add)(a, b),
        ):
            updates, state = stage(opt.update)(grad, start, table)
            results += [stage(ja.optim.apply_updates)(table, updates), state]
        return results

    def in_one_jit():
        return jax.jit(lambda *arrays: step(lambda f: f, *arrays))(table, opt.init(table))

    expected = in_one_jit()
    assert_equal(step(jax.jit, table, opt.init(table)), expected)
    monkeypatch.setattr(shortcuts, "recall", lambda *_: None)
    assert_equal(in_one_jit(), expected)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_a_half_update_is_rounded_wherever_the_jit_ends(backend, kind):
    table, opt = jnp.ones((1, 1), BFLOAT16), ja.optim.sgd(0.999)
    grad = table if kind == "dense" else row_grad((1, 1), [0], np.asarray(table))

    def step(stage, between):
        def both(table, grad):
            updates, _ = stage(opt.update)(grad, opt.init(table), table)
            return stage(ja.optim.apply_updates)(table, between(updates))

        return both

    def same(x):
        return x

    steps = jax.jit(step(same, same)), step(jax.jit, same), step(same, same)
    for each in *steps, jax.jit(step(same, lambda updates: on_floats(jnp.copy, updates))):
        assert each(table, grad).item() == 0


def test_a_float16_gradient_overflows_wherever_the_jit_ends(backend):
    def gradient(table):
        return ja.sparse.grad(lambda t: (ja.embedding(t, [0, 0]) * 40_000).sum())(table)

    def unscaled(grad):
        return (grad / 1024).to_dense()

    table = jnp.zeros((1, 1), "float16")
    assert jax.jit(lambda t: unscaled(gradient(t)))(table).item() == np.inf
    assert jax.jit(unscaled)(jax.jit(gradient)(table)).item() == np.inf


def pair(first):
    return ja.sparse.RowGrad.from_rows([first, first + 1], f32([[1], [2]]) * (1 + first), (8, 1))


@pytest.mark.parametrize("order", ["aab", "aba", "baa", "abc"])
def test_a_map_over_the_float_leaves_of_three_gradients_is_refused(order):
    grads = {"a": pair(0), "b": pair(2), "c": pair(4)}
    with refused("RowGrads", "is_leaf"):
        on_floats(lambda x, y, z: x + y + z, *(grads[name] for name in order))


def test_threads_and_the_cache_of_jit_cause_no_false_refusal():
    doubled = jax.jit(lambda grad: on_floats(lambda x: 2 * x, grad))
    chosen = jax.jit(lambda which, a, b: jax.lax.cond(which, lambda: a, lambda: b))
    grads = [pair(first) for first in range(6)]

    def use(i):
        own, other = grads[i % 6], grads[(i + 1) % 6]
        results = doubled(own), chosen(True, own, other), on_floats(jnp.add, own, own)
        return [result.to_dense()[i % 6, 0].item() / (1 + i % 6) for result in results]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(120))) == [[2, 1, 2]] * 120
