"""The optimizers beside optax's, and clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import W, assert_close, assert_equal, f32, random_values

from .reference_optimizers import train_on_squared_error
from .training import (
    assert_tracks,
    densified,
    each_mechanism,
    each_optimizer,
    optimizer,
    regression,
    row_grad,
    sparsity,
    squared_error,
    stepped,
    train,
)

LABELS = {"table": "sparse", "kernel": "dense"}


def model_loss(params, ids, targets):
    return ((ja.embedding(params["table"], ids) @ params["kernel"] - targets) ** 2).mean()


@pytest.fixture
def model(rng):
    table, batches = regression(rng, 5)
    return {"table": table, "kernel": random_values(rng, (5, 5))}, batches


def train_densely(opt, params, batches):
    @jax.jit
    def step(params, state, batch):
        updates, state = opt.update(jax.grad(model_loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    state = opt.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params


def partitioned(sparse):
    return optax.partition({"sparse": sparse, "dense": optax.adamw(0.05)}, LABELS)


# Each pairs an optimizer for sparse gradients with its equal for dense ones.
EQUALS = {
    "chain": lambda: (
        optax.chain(ja.optim.clip_by_global_norm(0.5), ja.optim.sgd(0.1)),
        optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
    ),
    "partition": lambda: (partitioned(ja.optim.sgd(0.1)), partitioned(optax.sgd(0.1))),
    "clip, then partition": lambda: (
        optax.chain(ja.optim.clip_by_global_norm(0.5), partitioned(ja.optim.sgd(0.1))),
        optax.chain(optax.clip_by_global_norm(0.5), partitioned(optax.sgd(0.1))),
    ),
    "clip the updates": lambda: (
        optax.chain(ja.optim.sgd(0.1), ja.optim.clip_by_global_norm(0.05)),
        optax.chain(optax.sgd(0.1), optax.clip_by_global_norm(0.05)),
    ),
    "adagrad with optax's defaults": lambda: (
        ja.optim.adagrad(0.1, initial_accumulator_value=0.1),
        optax.adagrad(0.1),
    ),
    "inject_hyperparams": lambda: (
        optax.inject_hyperparams(ja.optim.adagrad)(0.1, initial_accumulator_value=0.1),
        optax.adagrad(0.1),
    ),
}


@pytest.mark.parametrize("case", EQUALS)
def test_sparse_training_equals_dense_training(model, case):
    params, batches = model
    sparse, dense = EQUALS[case]()
    actual, _ = train(sparse, model_loss, params, batches)
    assert_tracks(actual, train_densely(dense, params, batches))


@each_mechanism
def test_an_optimizer_in_a_partition_updates_its_own_leaves(rng, name):
    def loss(params, *batch):
        return squared_error(params["table"], *batch) + params["kernel"].sum()

    table, batches = regression(rng, 3)
    opt = optax.partition({"sparse": optimizer(name), "dense": optax.sgd(1.0)}, LABELS)
    params = {"table": table, "kernel": f32([0, 1])}
    actual, _ = train(opt, loss, params, batches, optax.apply_updates)
    expected = train_on_squared_error(name, table, batches).param
    assert_tracks(actual, {"table": expected, "kernel": f32([-3, -2])})


def test_lazy_adam_is_adam_on_dense_gradients(model):
    expected = train_densely(optax.adam(0.1, eps=0.01), *model)
    assert_tracks(train_densely(ja.optim.lazy_adam(0.1, eps=0.01), *model), expected)


def clipped(grads, max_norm):
    clip = ja.optim.clip_by_global_norm(max_norm)
    return jax.jit(clip.update)(grads, clip.init(None))[0]


@pytest.mark.parametrize(("max_norm", "factor"), [(6.5, 0.5), (13.5, 1), (np.inf, 1)])
def test_the_norm_merges_repeated_ids_and_leaves_out_padding(max_norm, factor):
    rows = f32([[1], [2], [4], [50], [np.nan]])
    table = row_grad((4, 1), [0, 0, 2, 3, -1], rows, padding_idx=3, out_of_range="ignore")
    grads = clipped([table, f32([12])], max_norm)
    assert sparsity(grads) == [True, False]
    assert_close(densified(grads), [f32([[3], [0], [4], [0]]) * factor, f32([12]) * factor])


def test_clipping_a_zero_gradient_gives_zero():
    grads = clipped([row_grad((2, 1), [0], f32([[0]])), f32([0])], 1.0)
    assert_equal(densified(grads), [f32([[0], [0]]), f32([0])])


def test_the_norm_of_float16_gradients_does_not_overflow():
    grads = [row_grad((1, 1), [0], np.float16([[3000]])), jnp.float16([4000])]
    assert_close(densified(clipped(grads, 5.0)), [np.float16([[3]]), np.float16([4])])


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


def test_clipping_a_gradient_whose_squares_overflow():
    grad = row_grad((3, 1), [0, 1], f32([[3e19], [4e19]]))
    clipped, _ = jax.jit(ja.optim.clip_by_global_norm(1.0).update)(grad, ())
    assert_close(clipped.to_dense(), f32([[0.6], [0.8], [0]]))
