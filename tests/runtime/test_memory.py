"""Memory that leaks, that runs out, or that a forked child shares."""

import gc
import mmap
import os
import platform
import re
import resource
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, RUN_TIME_ERRORS, W, assert_equal, f32, refused
from jax_aclnn._backends.extension import native
from processes import call_in_new_process, linux_only
from runtime.workloads import Workload

pytestmark = linux_only


def process_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@jax.jit
@jax.grad
def gradient_of_bags(table, ids):
    """With offsets, it takes scratch space for each id."""
    return ja.embedding_bag(table, ids.ravel(), [0], mode="sum").sum()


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


def pass_the_limits():
    """Linux ends this process if the refusals take 10 s of CPU time, or fails them past 512 MiB."""
    text = ja.TableSet({"t": ja.Table(7, 2)}, {}).to_json()
    ja.top_k_rows(W, W, 1)[0].block_until_ready(), ja.Ragged.from_lists([[1]])
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + (512 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
    for op, limit, call in [
        ("top_k_rows", r"2\*\*20", lambda: ja.top_k_rows(W, W, 10**9)),
        ("top_k_rows", r"2\*\*20", lambda: ja.top_k_rows(W, W, sys.maxsize)),
        ("Ragged.from_lists", r"2\*\*20", lambda: ja.Ragged.from_lists([], shards=10**7)),
        ("Ragged.from_lists", r"2\*\*28", lambda: ja.Ragged.from_lists([[1]], size=10**9)),
        ("TableSet", r"2\*\*48", lambda: ja.TableSet.from_json(text.replace(": 7", f": {2**62}"))),
        ("TableSet", "too deeply", lambda: ja.TableSet.from_json("[" * 10**6)),
        ("KeyMap", "2147483646", lambda: ja.KeyMap(2**40)),
        ("split", "4,?096", lambda: ja.split(np.zeros(10**6, "float32"), 1)),
    ]:
        with pytest.raises(ValueError, match=f"{op}.*{limit}"):
            call()


def test_what_is_past_a_limit_is_refused_in_little_time_and_memory():
    call_in_new_process(pass_the_limits)


def mapped_bytes(field):
    summary = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", summary)[1])


def print_memory_of_training_beside_a_child():
    """Prints the bytes that stop being shared, and those on huge pages once the child has ended."""
    optimizer = ja.optim.sgd(0.1)

    @jax.jit(donate_argnums=0)
    def step(table):
        grads = ja.sparse.grad(lambda table: ja.embedding(table, np.arange(8)).sum())(table)
        updates, _ = optimizer.update(grads, optimizer.init(table), table)
        return ja.optim.apply_updates(table, updates)

    table = jnp.ones((1 << 19, 32)).block_until_ready()
    step = step.lower(table).compile()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    shared = mapped_bytes("Shared_Dirty")
    table = step(table).block_until_ready()
    print(shared - mapped_bytes("Shared_Dirty"))
    os.close(writer)
    os.waitpid(child, 0)
    deadline = time.monotonic() + 20 * can_collapse_pages()
    while mapped_bytes("AnonHugePages") < 32 << 20 and time.monotonic() < deadline:
        table = step(table).block_until_ready()
        time.sleep(0.1)
    print(mapped_bytes("AnonHugePages"))


def can_collapse_pages():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return release >= (6, 1) and setting.exists() and "[never]" not in setting.read_text()


def test_a_table_stays_shared_with_a_child_and_gets_huge_pages_after_it():
    unshared, huge = map(int, call_in_new_process(print_memory_of_training_beside_a_child).split())
    assert unshared < 32 << 20  # The table has 64 MiB.
    assert huge >= 32 << 20 or not can_collapse_pages()


def advised_bytes():
    """How much memory has been advised to take huge pages."""
    mappings = re.findall(
        r"\nSize:\s*(\d+).*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text(), re.DOTALL
    )
    return 1024 * sum(int(size) for size, flags in mappings if " hg" in flags)


def print_advised_temporaries():
    """For each case, the bytes that are advised during a call over those of its temporaries."""
    names = [str(number) for number in range(16)]
    tables = ja.TableSet({"t": ja.Table(4, 256)}, dict.fromkeys(names, ja.Feature("t")))
    params, seen = tables.init(jax.random.key(0)), []

    def look(_):
        seen.append(advised_bytes())
        return np.float32(1)

    def program(read, ids):
        rows = jax.tree.leaves(read(ids))
        squares = [each @ jnp.ones((256, 256)) for each in rows]
        one = jax.pure_callback(look, jnp.float32(0), sum(each[0, 0] for each in squares))
        return sum((one * a * b).sum() for a, b in zip(rows, squares, strict=True))

    def one_large(ids):
        return ja.embedding(*params.values(), ids.ravel())

    def many_small(ids):
        return tables.lookup(params, dict(zip(names, ids, strict=True)))

    ids, neighbours = jnp.zeros((16, 2048), "int32"), []
    for read, enabled in (one_large, True), (many_small, True), (one_large, False):
        native.set_huge_pages(enabled)
        compiled = jax.jit(program, static_argnums=0).lower(read, ids).compile()
        # The next block is mapped beside this, and Linux then makes one mapping of the two.
        neighbours.append(mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE))
        before = advised_bytes()
        compiled(ids).block_until_ready()
        print(round((seen[-1] - before) / compiled.memory_analysis().temp_size_in_bytes, 1))


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not can_collapse_pages(),
    reason="needs glibc and huge pages",
)
def test_all_the_temporaries_of_a_program_get_huge_pages_and_nothing_else_does():
    assert list(map(float, call_in_new_process(print_advised_temporaries).split())) == [1, 1, 0]
