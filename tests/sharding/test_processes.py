"""Two processes, joined by `jax.distributed` and Gloo on the loopback interface."""

import socket

import jax
import numpy as np
import pytest

from helpers import assert_close
from processes import QUICK_COMPILES, finish, start
from sharding import training
from sharding.worker import LOOPBACK


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("name", ["auto", "xla_checked"])
def test_each_process_trains_only_its_own_rows(tmp_path, name):
    port = free_port()
    settings = QUICK_COMPILES | {"JAX_NUM_CPU_DEVICES": "1", "no_grpc_proxy": LOOPBACK}
    settings["JAX_ACLNN_BACKEND"] = name
    finish(*(start("-m", "sharding.worker", port, i, tmp_path, **settings) for i in range(2)))
    expected = jax.tree.leaves(training.train_on_one_device(training.OPTIMIZERS["adagrad"]))
    for process in range(2):
        with np.load(tmp_path / f"{process}.npz") as held:
            own = [np.split(x, 2)[process] if x.ndim else x for x in expected]
            assert_close(list(held.values()), own)
