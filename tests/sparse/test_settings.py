"""The optimizers' settings: injected by optax, in half types, or invalid."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import HALVES, W, assert_close, f32, refused

from .training import (
    each_optimizer,
    each_that_decays,
    is_row_grad,
    optimizer,
    row_grad,
    stepped,
)

Z = np.zeros((3, 1), "float32")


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
