"""Trains one model with `HostTables` and in a fused step."""

import threading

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
    """A model whose step cannot finish before `release` is set."""

    def __init__(self):
        self.release, self._caller = threading.Event(), threading.get_ident()
        self._delay, self._gate = jax.jit(self._delayed), jax.jit(self._gated)

    @staticmethod
    def _delayed(rows, turns):
        one = jax.lax.fori_loop(0, turns, lambda _, x: x @ x, jnp.eye(256))[0, 0]
        return jax.grad(lambda rows: one * loss_of(rows))(rows), one

    def _gated(self, one):
        def wait(one):
            if threading.get_ident() != self._caller:
                self.release.wait(20)
            return one

        return jax.pure_callback(wait, one, one)

    def __call__(self, rows):
        """The gradients, and a key that is made after them."""
        # JAX runs a callback in the calling thread, unless it has to wait for its arguments.
        for turns in (0, 30, 300, 3000, 30_000):
            gradients, one = self._delay(rows, turns)
            everywhere = one.sharding
            if not (one := self._gate(one.addressable_data(0))).is_ready():
                break
        return _after(jax.device_put(one, everywhere), gradients)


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
        model.release.set()
    twin.update(batch, jax.block_until_ready(gradients), key=key)
    assert_equal((host.params, host.state), (twin.params, twin.state))
