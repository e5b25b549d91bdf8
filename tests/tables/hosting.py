"""Trains one model with `HostTables` and in a fused step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_aclnn as ja
from helpers import assert_close, assert_equal, random_ids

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


class HeldModel:
    """A model whose step cannot finish before `release` is called.

    The step polls an array that shares NumPy's memory. A callback would block its caller instead.
    """

    def __init__(self):
        memory = np.zeros(64, "int32")
        self._flags = memory[-memory.ctypes.data % 64 // 4 :][:2]  # Only aligned memory is shared.

    def release(self):
        self._flags[:] = 1

    def __call__(self, rows):
        """The gradients, and a key that is made after them."""
        gradients, one = jax.jit(lambda rows: (jax.grad(loss_of)(rows), jnp.ones(())))(rows)
        jax.block_until_ready(gradients)
        return _after(jax.device_put(self._one_beside(one), one.sharding), gradients)

    def after_release(self, x):
        return _after(self._one_beside(x), x)[0]

    def _one_beside(self, x):
        flags = jax.device_put(self._flags, x.addressable_shards[0].device, may_alias=True)
        assert flags.unsafe_buffer_pointer() == self._flags.ctypes.data
        return _one_once_set(flags)


@jax.jit
def _one_once_set(flags):
    def waits(state):  # It gives up in the end, so that a call that waits fails and does not hang.
        return (flags[state[0] % 2] == 0) & (state[0] < 50_000)

    return jax.lax.while_loop(waits, lambda s: (s[0] + 1, s[1] @ s[1]), (0, jnp.eye(256)))[1][0, 0]


@jax.jit
def _after(one, gradients):
    return jax.tree.map(lambda x: x * one.astype(x.dtype), gradients), jax.random.key(
        one.astype(int)
    )


def check_an_update_does_not_wait(to, is_typed):
    host, twin = (ja.HostTables(TABLES, OPTIMIZER, jax.random.key(0), to=to) for _ in range(2))
    model, batch = HeldModel(), batch_of(0)
    gradients, key = model(host.lookup(batch))
    key = key if is_typed else jax.random.key_data(key)
    try:
        jax.block_until_ready(host.lookup(batch))
        host.update(batch, gradients, key=key)
        assert not gradients["user"].is_ready()
    finally:
        model.release()
    twin.update(batch, jax.block_until_ready(gradients), key=key)
    assert_equal((host.params, host.state), (twin.params, twin.state))
