"""A small model with a table for each kind of lookup, and its sparse training step."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn as ja
from helpers import random_ids, random_values

ROWS, WIDTH, BATCH, BAG = 2048, 8, 16, 2

# A large `eps` keeps the steps well conditioned where a gradient is near zero.
OPTIMIZERS = {
    "sgd": ja.optim.sgd(0.1),
    "adagrad": ja.optim.adagrad(0.1, eps=0.1),
    "rowwise_adagrad": ja.optim.rowwise_adagrad(0.1, eps=0.1),
    "lazy_adam": ja.optim.lazy_adam(0.1, eps=0.1),
}


def initial_params():
    rng = np.random.default_rng(0)
    return {name: random_values(rng, (ROWS, WIDTH)) for name in ("users", "items")}


def batches():
    """Their ids name the first and the last row of shards, and repeat in and across batches."""
    rng = np.random.default_rng(1)
    rows = np.array([0, 7, 511, 512, 1023, 1024, 1500, 2047], np.int32)
    return [rows[random_ids(rng, (BATCH, 1 + BAG), len(rows))] for _ in range(3)]


def loss(params, ids):
    users = ja.embedding(params["users"], ids[:, 0])
    items = ja.embedding_bag(params["items"], ids[:, 1:], padding_idx=7)
    return jnp.sum((users - 2 * items) ** 2) / BATCH


def make_step(optimizer, loss=loss):
    def step(params, state, ids):
        value, grads = ja.sparse.value_and_grad(loss)(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return ja.optim.apply_updates(params, updates), state, value

    return step


def train(step, params, state, batches):
    losses = []
    for ids in batches:
        params, state, value = step(params, state, ids)
        losses.append(value)
    return params, state, losses


def train_on_one_device(optimizer):
    params = initial_params()
    return train(jax.jit(make_step(optimizer)), params, optimizer.init(params), batches())
