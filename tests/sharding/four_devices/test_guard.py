"""`ja.guard` on meshes: all devices raise, and the sharded model stays whole."""

import jax
import numpy as np
import pytest
from jax import P

import jax_aclnn as ja
from helpers import assert_close, assert_equal, refused
from sharding.four_devices.meshes import line, put

TABLE = np.arange(16, dtype="float32").reshape(8, 2)
GOOD = np.int32([[0, 1], [1, -1], [7, 7], [3, 0]])


def step(table, ids):
    def loss(table):
        return ja.embedding_bag(table, ids, mode="sum", out_of_range="pad").sum()

    return table - ja.sparse.grad(loss)(table)


@pytest.mark.parametrize("name", ["auto", "xla_checked"])
@pytest.mark.parametrize("kind", ["explicit", "auto", "manual"])
def test_a_bad_id_on_one_device(name, kind):
    mesh, function, spec = line("auto" if kind == "auto" else "explicit"), step, P("x")
    if kind == "manual":
        function, spec = jax.shard_map(step, in_specs=(P(), P("x")), out_specs=P()), P()
    guarded, table = ja.guard(jax.jit(function, donate_argnums=0)), put(mesh, TABLE, spec)
    with ja.backend(name), jax.set_mesh(mesh):
        with refused("embedding_bag", "^embedding_bag: index 8 at", error=ValueError):
            guarded(table, put(mesh, np.where(GOOD == 3, 8, GOOD), P("x")))
        assert_equal(table, TABLE)
        stepped = guarded(table, put(mesh, GOOD, P("x")))
    assert_close(stepped, TABLE - np.float32([2, 2, 0, 1, 0, 0, 0, 2])[:, None])
