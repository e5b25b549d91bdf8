"""Trains one model with `HostTables` and in a fused step."""

import jax
import numpy as np
import optax

import jax_aclnn as ja
from helpers import assert_close, random_ids

TABLES = ja.TableSet(
    {
        "user": ja.Table(50, 4, group="large"),
        "tag": ja.Table(9, 4),
        "word": ja.Table(20, 2, "bfloat16"),
        "unread": ja.Table(3, 5),
    },
    {
        "user": ja.Feature("user"),
        "tags": ja.Feature("tag", "sqrtn"),
        "words": ja.Feature("word", None),
    },
)


def optimizer_for(tables):
    parts = {"large": ja.optim.rowwise_adagrad(0.1), "default": ja.optim.lazy_adam(0.1)}
    return optax.partition(parts, tables.labels)


OPTIMIZER = optimizer_for(TABLES)


def batch_of(seed):
    rng = np.random.default_rng(seed)
    tags = [rng.integers(0, 9, n).tolist() for n in rng.integers(0, 4, 8)]
    weights = [[1.0 + tag for tag in bag] for bag in tags]
    return {
        "user": rng.integers(0, 50, 8).tolist(),
        "tags": ja.Ragged.from_lists(tags, weights=weights, size=24),
        "words": random_ids(rng, (8, 3), 20),
    }


def loss_of(rows):
    return ((rows["user"] * rows["tags"] - 1) ** 2).sum() + (rows["words"] * 2).astype("f4").sum()


@jax.jit
def fused_step(params, state, batch, key):
    grads = ja.sparse.grad(lambda params: loss_of(TABLES.lookup(params, batch)))(params)
    updates, state = OPTIMIZER.update(grads, state, params)
    return ja.optim.apply_updates(params, updates, key=key), state


def check_training(to):
    """Returns the last rows."""
    params = TABLES.init(jax.random.key(0))
    host, fused = ja.HostTables(TABLES, OPTIMIZER, params, to=to), (params, OPTIMIZER.init(params))
    for seed in range(4):
        rows, key = host.lookup(batch := batch_of(seed)), jax.random.key(seed)
        host.update(batch, jax.jit(jax.grad(loss_of))(rows), key=key)
        fused = fused_step(*fused, batch, key)
    assert_close((host.params, host.state), fused)
    assert all(x.devices() == {jax.devices("cpu")[0]} for x in jax.tree.leaves(host.state))
    return rows
