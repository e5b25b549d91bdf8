"""The back end's behaviour that a real device can show. Without one, these run in emulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from cuda import workload
from helpers import W, assert_equal, bad_index, f32, i32

pytestmark = pytest.mark.usefixtures("gpu")


def look_up(ids, **options):
    return jax.block_until_ready(jax.jit(lambda w, i: ja.embedding(w, i, **options))(W, i32(ids)))


@pytest.mark.parametrize("mode", ["ignore", "wrap"])
def test_only_raise_has_a_handler_that_waits(mode):
    def program(mode):
        return jax.jit(workload.every_job, static_argnums=2).lower(*workload.arguments(), mode)

    assert "jax_aclnn_launch_cuda" in program(mode).as_text()
    assert "jax_aclnn_report" not in program(mode).as_text()
    assert "jax_aclnn_report_cuda" in program("raise").as_text()


def test_a_bad_id_raises_and_the_next_call_works():
    with bad_index("embedding", 9, 1, 3):
        look_up([2, 9])
    assert_equal(look_up([2, 0]), W[[2, 0]])


def test_unchecked_offsets_mark_their_bags_and_stay_in_bounds():
    def total(table, offsets):
        pooled = ja.embedding_bag(table, i32([0, 1, 2]), offsets, out_of_range="ignore")
        return pooled.sum(), pooled

    for offsets in ([0, 99], [-5, 1], [0, 3, 1]):
        gradient, pooled = jax.jit(jax.grad(total, has_aux=True))(W, i32(offsets))
        assert np.isnan(pooled).all() and gradient.shape == W.shape


def check_sliced_and_stacked_operands():
    """XLA may fuse the slice, or the stacking, into our call."""
    added = jax.jit(lambda tables, i: ja.index_add(tables[i], 0, [2], W[:1]))(np.stack([W, -W]), 1)
    assert_equal(added, f32([[-1, -2], [-3, -4], [-4, -4]]))

    def gradient(_, ids):
        return None, jax.grad(lambda table: ja.embedding(table, ids).sum())(jnp.asarray(W))

    stacked = jax.lax.scan(gradient, None, i32([[0, 0], [2, 1]]))[1]
    assert_equal(stacked[..., 0], f32([[2, 0, 0], [0, 1, 1]]))


def test_sliced_and_stacked_operands():
    check_sliced_and_stacked_operands()


def test_a_first_use_on_every_device_follows_a_collective():
    """Run alone, this makes each device load a kernel in a program whose check is a collective."""
    count = jax.device_count()
    by_rows = jax.NamedSharding(jax.make_mesh((count,), ("x",)), jax.P("x"))
    table, ids = np.arange(6 * count, dtype="uint16").reshape(-1, 3), i32(range(count))[::-1] * 2
    assert_equal(jax.jit(ja.embedding)(*jax.device_put((table, ids), by_rows)), table[ids])
