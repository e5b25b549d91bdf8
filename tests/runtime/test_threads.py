"""Handlers share XLA's thread pool with each other and with their own callers."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, assert_equal, bad_index, fix_others
from processes import call_in_new_process, linux_only
from runtime.workloads import OPS, Workload

pytestmark = linux_only
on_one_core_and_all = pytest.mark.parametrize("one_core", [True, False], ids=["one", "all"])


def print_digest(name, arrays):
    data = b"".join(np.asarray(array).tobytes() for array in jax.tree.leaves(arrays))
    print(name, hashlib.sha256(data).hexdigest())


def value_and_first_gradient(call):
    @jax.jit
    def run(arrays):
        function, primals = fix_others(call.library, arrays, (0,))
        value, pull_back = jax.vjp(function, *primals)
        return value, pull_back(value)

    return run(call.arrays)


def sparse_step(optimizer, call):
    @jax.jit
    def run(table, ids, offsets):
        grads = ja.sparse.grad(lambda t: (ja.embedding_bag(t, ids, offsets) ** 2).sum())(table)
        updates, state = optimizer.update(grads, optimizer.init(table), table)
        return ja.optim.apply_updates(table, updates), state

    return run(*call.arrays)


def print_digests_of_sums():
    workloads = [Workload(20_000, 48, 3000), Workload(700, 1500, 9, BFLOAT16)]
    for op in ("embedding", "index_add", "scatter_down", "scatter_across", "bags"):
        print_digest(op, [value_and_first_gradient(getattr(w, op)()) for w in workloads])
    for optimizer in (ja.optim.sgd, ja.optim.rowwise_adagrad, ja.optim.lazy_adam):
        print_digest(optimizer.__name__, sparse_step(optimizer(0.1), workloads[0].bags()))


def test_sums_have_the_same_bits_on_one_core_and_on_all():
    on_one = call_in_new_process(print_digests_of_sums, one_core=True).splitlines()
    assert len(on_one) == 8
    assert on_one == call_in_new_process(print_digests_of_sums).splitlines()


def calls_for_several_threads(copies):
    """They differ in size, so that XLA cannot merge them."""
    return [getattr(Workload(4100 + i, 64, 500), op)() for i in range(copies) for op in OPS]


def run_independent_calls_in_one_program():
    calls = calls_for_several_threads(copies=4)
    program = jax.jit(lambda all: [c.library(*a) for c, a in zip(calls, all, strict=True)])
    operands = jax.device_put([call.arrays for call in calls])
    for _ in range(10):
        results = jax.block_until_ready(program(operands))
    assert_equal(results, [call.expected() for call in calls])


def run_calls_from_many_threads():
    def repeat(call):
        function, expected = jax.jit(call.library), call.expected()
        for _ in range(5):
            assert_equal(function(*call.arrays), expected)

    def fail_repeatedly(position):
        table, ids = Workload(4100, 64, 500).embedding().arrays
        ids[position] = -position
        for _ in range(20):
            with bad_index("embedding", -position, position, 500):
                ja.embedding(table, ids).block_until_ready()

    with ThreadPoolExecutor(32) as pool:
        jobs = [pool.submit(repeat, call) for call in calls_for_several_threads(copies=1) * 2]
        jobs += [pool.submit(fail_repeatedly, position) for position in (1, 1000, 2000, 4099)]
    for job in jobs:
        job.result()


@on_one_core_and_all
def test_independent_calls_in_one_program_do_not_hang(one_core):
    call_in_new_process(run_independent_calls_in_one_program, one_core=one_core)


@on_one_core_and_all
def test_calls_from_many_threads_do_not_hang_or_mix_up_errors(one_core):
    call_in_new_process(run_calls_from_many_threads, one_core=one_core)
