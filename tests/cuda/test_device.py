"""The back end's behaviour that a real device can show. Without one, these run in emulation."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from cuda import slices, workload
from helpers import W, assert_equal, bad_index, i32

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


def check_slices(name):
    function, arguments, expected = slices.CASES[name]
    assert_equal(jax.jit(function)(*arguments), expected)


@pytest.mark.parametrize("name", slices.CASES)
def test_slices_that_xla_fuses_into_a_call(name):
    check_slices(name)


def test_a_first_use_on_every_device_follows_a_collective():
    """Run alone, this makes each device load a kernel in a program whose check is a collective."""
    count = jax.device_count()
    by_rows = jax.NamedSharding(jax.make_mesh((count,), ("x",)), jax.P("x"))
    table, ids = np.arange(6 * count, dtype="uint16").reshape(-1, 3), i32(range(count))[::-1] * 2
    assert_equal(jax.jit(ja.embedding)(*jax.device_put((table, ids), by_rows)), table[ids])
