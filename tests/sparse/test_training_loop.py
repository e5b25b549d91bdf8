"""Loss scaling, micro-batches, clipping, skipped steps, weight decay and a resume, together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_same_bits
from ops.test_buffers import compiled, temporary_bytes

from .mixed_precision import OPTIMIZER, batch, initial_params, step
from .test_state import through_orbax

ROWS = 50_000


def test_a_bfloat16_model_trains_in_place_and_resumes(tmp_path):
    start, (ids, targets) = initial_params(ROWS), batch(ROWS)
    keys = jax.random.split(jax.random.key(0), 40)

    def fresh():
        return jax.tree.map(jnp.array, start), OPTIMIZER.init(start)

    program = compiled(step, *fresh(), keys[0], ids, targets, donate_argnums=(0, 1))
    assert temporary_bytes(program) < ROWS

    def run(params, state, numbers):
        losses = []
        for i in numbers:
            spoiled = targets * np.float32(np.inf if i % 10 == 5 else 1)
            params, state, loss = program(params, state, keys[i], ids, spoiled)
            losses.append(float(loss))
        return (params, state), losses

    halfway, early = run(*fresh(), range(20))
    restored = through_orbax(halfway, fresh(), tmp_path)
    (params, state), late = run(*halfway, range(20, 40))
    assert_same_bits(run(*restored, range(20, 40))[0], (params, state))

    pooled = start["table"].astype("float32")[ids].mean(2)
    first = np.mean((pooled @ start["head"].astype("float32") - targets) ** 2)
    assert early[0] == pytest.approx(first, rel=0.01) and late[-1] < first / 10
    assert (state.total_notfinite, state.inner_state[1].count) == (4, 36)
    moved = (np.asarray(params["table"]) != start["table"]).any(1)
    assert np.flatnonzero(moved).tolist() == np.unique(ids).tolist()
