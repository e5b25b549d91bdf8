"""Memory that leaks, and memory that runs out."""

import gc
import re
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, RUN_TIME_ERRORS, W, assert_equal, f32, refused
from processes import call_in_new_process, linux_only
from runtime.workloads import Workload

pytestmark = linux_only


def process_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@jax.jit
@jax.grad
def gradient_of_bags(table, ids):
    """Takes scratch space for each id."""
    return ja.embedding_bag(table, ids, mode="sum").sum()


def print_growth_in_ten_thousand_calls():
    table, ids = Workload(512, 8, 3000, BFLOAT16).embedding().arrays
    good = ids.reshape(-1, 4)
    table, good, bad = jax.device_put((table, good, good + 1500))

    def resident_after(calls):
        for _ in range(calls // 2):
            gradient_of_bags(table, good).block_until_ready()
            with pytest.raises(RUN_TIME_ERRORS):
                gradient_of_bags(table, bad).block_until_ready()
        gc.collect()
        return process_bytes("VmRSS")

    warm = resident_after(1000)
    print(resident_after(10_000) - warm)


def test_ten_thousand_calls_of_which_half_fail_do_not_grow_memory():
    # Losing one error message for each failure would take more.
    assert int(call_in_new_process(print_growth_in_ten_thousand_calls)) < 1 << 20


def run_out_of_scratch_space():
    ids = jnp.ones((16, 1 << 20), np.int32)
    expected = f32([[0, 0], [ids.size, ids.size], [0, 0]])
    assert_equal(gradient_of_bags(W, ids), expected)

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + (16 << 20), limits[1]))
    with refused("embedding_bag", "out of memory for scratch space", error=RUN_TIME_ERRORS):
        gradient_of_bags(W, ids).block_until_ready()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_equal(gradient_of_bags(W, ids), expected)


def test_a_failed_scratch_allocation_raises_and_the_next_call_works():
    call_in_new_process(run_out_of_scratch_space)
