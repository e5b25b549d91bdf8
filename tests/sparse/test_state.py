"""Optimizer state is a stored format: a change here breaks users' checkpoints."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import FLOATS, HALVES, assert_close, assert_same_bits, each_dtype

from .training import (
    OPTIMIZERS,
    each_optimizer,
    optimizer,
    regression,
    squared_error,
    step_function,
    train,
)

FIELDS = {
    "sgd": (),
    "adagrad": ("sum_of_squares",),
    "rowwise_adagrad": ("sum_of_squares",),
    "lazy_adam": ("mu", "nu"),
    "rowwise_adam": ("mu", "nu"),
    "ftrl": ("sum_of_squares", "linear"),
}
TYPES = {
    "sgd": "SgdState",
    "adagrad": "AdagradState",
    "rowwise_adagrad": "AdagradState",
    "lazy_adam": "LazyAdamState",
    "rowwise_adam": "LazyAdamState",
    "ftrl": "FtrlState",
}
SHAPES = {"scalar": (), "bias": (4,), "table": (5, 3), "filter": (6, 3, 2)}
ROWWISE_SHAPES = {"scalar": (), "bias": (4,), "table": (5,), "filter": (6,)}


@each_dtype(FLOATS)
@each_optimizer
def test_the_layout(name, dtype):
    params = {key: jnp.ones(shape, dtype) for key, shape in SHAPES.items()}
    state = optimizer(name).init(params)
    assert type(state) is getattr(ja.optim, TYPES[name])  # Pickles hold this name.
    assert state._fields == ("count", *FIELDS[name])
    wide = np.float32 if dtype in HALVES else dtype
    for field in FIELDS[name]:
        shapes = ROWWISE_SHAPES if name.startswith("rowwise") and field != "mu" else SHAPES
        start = 0.1 if (name, field) == ("ftrl", "sum_of_squares") else 0
        start = -(0.1**0.5) / 0.1 if field == "linear" else start
        compare = assert_close if field == "linear" else assert_same_bits
        compare(getattr(state, field), {k: np.full(s, start, wide) for k, s in shapes.items()})
    assert_same_bits(state.count, np.int32(0))


@each_dtype(FLOATS)
@each_optimizer
def test_a_step_keeps_the_types_so_it_compiles_once(name, dtype):
    def loss(params):
        return squared_error(params["table"], [0, 0], 1.0) + params["bias"].sum()

    def types(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)

    params = {key: jnp.ones(shape, dtype) for key, shape in SHAPES.items()}
    opt = optimizer(name, lambda count: 1 / (1 + count))
    state = opt.init(params)
    after = jax.eval_shape(step_function(opt, loss), params, state)[:2]
    assert types(after) == types((params, state))


def through_flax(saved, target, folder):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))


def through_orbax(saved, target, folder):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
def test_training_resumes_from_a_checkpoint(rng, tmp_path, round_trip):
    table, (*batches, last) = regression(rng, 3)
    opts = {name: optimizer(name) for name in OPTIMIZERS}
    saved = {name: train(opt, squared_error, table, batches) for name, opt in opts.items()}
    fresh = {name: (jnp.zeros_like(table), opt.init(table)) for name, opt in opts.items()}
    restored = round_trip(saved, fresh, tmp_path)
    assert_same_bits(restored, saved)
    for name, opt in opts.items():
        step = jax.jit(step_function(opt, squared_error))
        assert_same_bits(step(*restored[name], *last), step(*saved[name], *last))
