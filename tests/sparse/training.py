"""The training step of the manual, and what the tests of this folder share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import assert_close, random_ids, random_values

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "lazy_adam", "rowwise_adam", "ftrl"]

each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
each_that_decays = pytest.mark.parametrize("name", OPTIMIZERS[:-1])
# Row-wise Adagrad keeps a gradient's terms factored. Adagrad and Adam merge them into rows.
each_mechanism = pytest.mark.parametrize("name", ["rowwise_adagrad", "lazy_adam"])


def optimizer(name, learning_rate=0.1, **options):
    return getattr(ja.optim, name)(learning_rate, **options)


def reading_weights(name):
    return optimizer(name, **{"l1" if name == "ftrl" else "weight_decay": 0.2})


def is_row_grad(x):
    return isinstance(x, ja.sparse.RowGrad)


def sparsity(tree):
    """The tree with True for each `RowGrad` and False for each array."""
    return jax.tree.map(is_row_grad, tree, is_leaf=is_row_grad)


@jax.jit
def densified(tree):
    return jax.tree.map(lambda x: x.to_dense() if is_row_grad(x) else x, tree, is_leaf=is_row_grad)


def row_grad(shape, ids, rows, **options):
    """The gradient that adds `rows` at `ids` in a table of `shape`."""

    def loss(table):
        return (ja.embedding(table, ids, **options) * rows).sum()

    return jax.jit(ja.sparse.grad(loss))(np.zeros(shape, rows.dtype))


def step_function(opt, loss, apply_updates=None):
    def step(params, state, *batch):
        value, grads = ja.sparse.value_and_grad(loss)(params, *batch)
        updates, state = opt.update(grads, state, params)
        return (apply_updates or ja.optim.apply_updates)(params, updates), state, value

    return step


def train(opt, loss, params, batches, apply_updates=None):
    """The parameters and the state after a jitted, donating step on each batch."""
    step = jax.jit(step_function(opt, loss, apply_updates), donate_argnums=(0, 1))
    params = jax.tree.map(jnp.array, params)
    state = opt.init(params)
    for batch in batches:
        params, state, _ = step(params, state, *batch)
    return params, state


def squared_error(table, ids, targets):
    return ((ja.embedding(table, ids) - targets) ** 2).sum() / 2


def check_gradient(loss, params, *batch):
    """Compares the sparse gradient with `jax.grad`'s, and returns it."""

    @jax.jit
    def both(params, *batch):
        sparse = ja.sparse.grad(loss, strict=False)(params, *batch)
        return sparse, densified(sparse), jax.grad(loss)(params, *batch)

    sparse, actual, expected = both(params, *batch)
    assert_close(actual, expected)
    assert any(np.any(leaf) for leaf in jax.tree.leaves(expected))
    return sparse


def assert_tracks(actual, expected):
    """Equal but for the float32 rounding that builds up over some steps."""
    jax.tree.map(
        lambda got, wanted: np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5),
        actual,
        expected,
    )


def regression(rng, steps, rows=30, width=5, count=12):
    """A table, and batches for `squared_error` that repeat some rows and miss others."""
    batches = [
        (random_ids(rng, count, rows), random_values(rng, (count, width))) for _ in range(steps)
    ]
    return random_values(rng, (rows, width)), batches


def stepped(opt, params, grads, state=None, key=None):
    """The parameters and the state after one step."""
    updates, state = opt.update(grads, opt.init(params) if state is None else state, params)
    return ja.optim.apply_updates(params, updates, key=key), state


def on_floats(function, *trees):
    """The tree map of mixed-precision libraries, which leaves all but floats alone."""

    def each(x, *others):
        return function(x, *others) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(each, *trees)
