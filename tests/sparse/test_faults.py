"""Inputs on which sparse training can go silently wrong, each with its right value."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import HALVES, W, assert_close, assert_equal, assert_same_bits, f32, i32, refused

from .training import (
    densified,
    each_optimizer,
    each_that_decays,
    is_row_grad,
    on_floats,
    optimizer,
    reading_weights,
    regression,
    row_grad,
    squared_error,
    step_function,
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


@each_optimizer
@pytest.mark.parametrize("kind", ["sparse", "dense bfloat16"])
def test_the_apply_if_finite_of_optax_takes_a_step(name, kind):
    def step(opt, table):
        if kind != "sparse":
            return stepped(opt, table.astype("bfloat16"), jnp.ones_like(table, "bfloat16"))[0]
        grad = row_grad(W.shape, [1, -1], f32([[1, 2], [np.nan, 0]]), out_of_range="ignore")
        return stepped(opt, table, grad)[0]

    opt = optimizer(name, 0.5)
    both = jax.jit(lambda t: (step(optax.apply_if_finite(opt, 9), t), step(opt, t)))
    actual, expected = both(W)
    assert_close(actual, expected)
    assert actual[1, 0] < 3


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, ids: lax.map(lambda i: ja.embedding(t, i), ids).sum(),
        lambda t, ids: lax.cond(ids[0] >= 0, lambda: ja.embedding(t, ids).sum(), lambda: 0.0),
    ],
    ids=["scan", "cond"],
)
def test_adam_stays_lazy_in_control_flow(loss):
    opt = ja.optim.lazy_adam(0.1)
    step = jax.jit(lambda t, s, i: stepped(opt, t, ja.sparse.grad(loss, strict=True)(t, i), s))
    table, _ = step(*step(Z, opt.init(Z), i32([0])), i32([1]))
    np.testing.assert_allclose(table.ravel(), [-0.1, -0.0744, 0], atol=1e-4)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@each_that_decays
def test_settings_injected_in_a_half_type(name, dtype):
    opt = optax.inject_hyperparams(getattr(ja.optim, name))(learning_rate=0.5)
    grad = row_grad(W.shape, [1, 2], f32([[1, 1], [0, 0]]).astype(dtype))
    table, _ = jax.jit(lambda t, g: stepped(opt, t, g))(W.astype(dtype), grad)
    assert_close(table, f32([[1, 2], [2.5, 3.5], [5, 6]]).astype(dtype))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sgd", []),
        ("adagrad", ["eps", "initial_accumulator_value"]),
        ("rowwise_adagrad", ["eps"]),
        ("lazy_adam", ["b1", "b2", "eps"]),
    ],
)
def test_injected_settings_keep_the_released_layout_and_need_no_params(name, keys):
    make = optax.inject_hyperparams(getattr(ja.optim, name))
    opt = make(learning_rate=0.5)
    updates, state = jax.jit(opt.update)(row_grad((3, 1), [1], f32([[1]])), opt.init(Z))
    assert set(state.hyperparams) == {"learning_rate", *keys}
    np.testing.assert_allclose(updates.to_dense().ravel(), [0, -0.5, 0], rtol=1e-4)
    assert "weight_decay" in make(learning_rate=0.5, weight_decay=0.1).init(Z).hyperparams


def test_clipping_a_gradient_whose_squares_overflow():
    grad = row_grad((3, 1), [0, 1], f32([[3e19], [4e19]]))
    clipped, _ = jax.jit(ja.optim.clip_by_global_norm(1.0).update)(grad, ())
    assert_close(clipped.to_dense(), f32([[0.6], [0.8], [0]]))


@pytest.mark.parametrize("kind", [float, np.float32, np.array, jnp.float32])
def test_a_negative_setting_is_refused_whatever_its_type(kind):
    with refused("clip_by_global_norm", "max_norm"):
        ja.optim.clip_by_global_norm(kind(-1))
    with refused("sgd", "weight_decay"):
        ja.optim.sgd(1.0, weight_decay=kind(-1))


@each_optimizer
def test_extra_keywords_are_ignored(name):
    opt, grad = optimizer(name), row_grad((3, 1), [1], f32([[1]]))
    wrapped = ja.optim.apply_if_finite(opt, 1), ja.optim.lazy(optax.sgd(1.0))
    for each in opt, ja.optim.clip_by_global_norm(1.0), *wrapped:
        update = lambda g, o=each: o.update(g, o.init(Z), Z, value=1.0)[0]  # noqa: E731
        assert is_row_grad(jax.eval_shape(update, grad))


@pytest.mark.parametrize(("count", "dense"), [(250, True), (1000, False)])
def test_many_lookups_of_one_table(count, dense):
    def loss(table):
        return sum((ja.embedding(table, 1)[0] for _ in range(count)), table.sum() if dense else 0)

    assert is_row_grad(jax.eval_shape(ja.sparse.grad(loss), Z)) != dense


def test_a_lookup_called_through_a_traced_function():
    traced = jax.jit(lambda t: ja.embedding(t, [1]).sum()).trace(Z)
    if not callable(traced):
        pytest.skip("this JAX cannot call what it has traced")
    assert_equal(ja.sparse.grad(traced)(Z).values, f32([[1]]))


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
        stack = lax.map(lambda i: ja.sparse.grad(loss, strict=True)(table, i), ids)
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
