"""The CUDA back end on four GPUs, or else in emulation."""

import jax
import pytest

from cuda.test_device import test_a_first_use_on_every_device_follows_a_collective  # noqa: F401
from helpers import assert_close, bad_index
from sharding.cases import CASES, FIRST, ROWS
from sharding.four_devices import test_training
from sharding.four_devices.meshes import each_kind, kernels, line, put_all
from sharding.four_devices.test_bad_indices import check_raises_everywhere, replaced

pytestmark = pytest.mark.usefixtures("gpu")


@each_kind
@pytest.mark.parametrize("name", ["embedding", "bag_max"])
def test_a_bad_id_raises_on_every_device_and_good_ones_work(name, kind):
    call, specs, mesh = CASES[name].call, CASES[name].specs("rows and batch"), line(kind)
    table, ids, *others = call.arrays
    good = put_all(mesh, call.arrays, specs)
    bad = put_all(mesh, [table, replaced(ids, {(7, 1): ROWS}), *others], specs)
    run = jax.jit(call.library).lower(*good).compile()
    assert ("launch_cuda" in kernels(run)) == (kind == "explicit")
    check_raises_everywhere(lambda: run(*bad), lambda: bad_index(call.op, ROWS, (7, 1), ROWS))
    assert_close(run(*good), call.expected())


@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad"])
def test_training_on_sharded_rows(name):
    assert "launch_cuda" in kernels(test_training.check(name, line(), FIRST))
