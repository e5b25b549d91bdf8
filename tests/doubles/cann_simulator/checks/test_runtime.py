"""The simulated runtime keeps CANN's state, and its traps go off."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from doubles.cann_simulator import (
    CHIPS,
    FUNCTIONS,
    GARBAGE,
    LAYOUTS,
    OtherUser,
    Simulator,
    build,
    current_context,
)
from doubles.cann_simulator.checks.common import (
    FAULT,
    INVALID,
    NULLPTR,
    REPEATED,
    UNINITIALIZED,
    W,
    assert_violation,
    lookup,
    reopen,
)
from doubles.cann_simulator.client import TO_HOST

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CANN exists only for Linux")


def exports(root):
    libraries = {path.name: ctypes.CDLL(str(path)) for path in (root / "lib64").iterdir()}
    return {name: {f for f in FUNCTIONS if hasattr(lib, f)} for name, lib in libraries.items()}


def test_each_library_exports_only_its_own_functions(roots):
    for layout, root in roots.items():
        assert exports(root) == {name: set(f) for name, f in LAYOUTS[layout].items()}
    assert FUNCTIONS.difference(*exports(roots["8.1"]).values()) == {
        "aclFinalizeReference",
        "aclrtSetSysParamOpt",
        "aclrtGetSysParamOpt",
        "aclnnEmbeddingBag",
        "aclnnEmbeddingBagGetWorkspaceSize",
    }


def test_a_function_can_be_missing_and_roots_share_nothing(tmp_path, sim):
    other = build(tmp_path, missing="aclnnGather")
    assert FUNCTIONS.difference(*exports(other).values()) == {"aclnnGather"}
    ctypes.CDLL(str(other / "lib64/libnnopbase.so")).aclDestroyTensor(None)
    assert (Simulator(other).calls, sim.calls) == (["aclDestroyTensor"], [])


def test_settings_come_from_the_environment_and_the_host_cannot_read_device_memory(root):
    script = f"""
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
acl, p = ctypes.CDLL({str(root / "lib64/libacl_rt.so")!r}), ctypes.c_void_p()
malloc = lambda size: acl.aclrtMalloc(ctypes.byref(p), ctypes.c_size_t(size), 0)
print(acl.aclInit(None), acl.aclInit(None), acl.aclInit(None), acl.aclrtSetDevice(2),
      acl.aclrtSetDevice(1), malloc(65), malloc(0), malloc(64), flush=True)
ctypes.string_at(p, 1)
"""
    settings = {"FAIL": "aclInit:1:7", "DEVICE_COUNT": "2", "MEMORY_LIMIT": "64"}
    env = os.environ | {f"CANN_SIMULATOR_{name}": value for name, value in settings.items()}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "7 0 100002 107001 0 207001 100000 0\n"
    assert done.returncode == -signal.SIGSEGV


def test_no_device(acl, sim):
    with sim.settings(device_count=0):
        assert acl.make("aclrtGetDeviceCount") == 0
        assert (acl.aclrtSetDevice(0), acl.aclrtGetSocName()) == (207004, None)
    assert acl.aclrtGetSocName() == b"Ascend910B2"


def test_memory_starts_as_garbage_and_has_bounds(acl, sim):
    before = sim.device_bytes
    address, host = acl.make("aclrtMalloc", 8, 0), np.zeros(9, np.uint8)
    assert acl.aclrtMemcpy(host, 9, address, 8, TO_HOST) == 0
    assert (host.tolist(), sim.device_bytes) == ([GARBAGE] * 8 + [0], before + 8)
    assert acl.aclrtMemcpy(host, 9, address, 9, TO_HOST) != 0
    assert_violation(sim, "not inside one live allocation")
    assert acl.run("InplaceZero", acl.view(address, np.int8, [9])) == FAULT
    assert_violation(sim, "not allocated")
    reopen(acl)
    assert acl.run("InplaceZero", acl.view(address + 4, np.int8, [4])) == FAULT
    assert_violation(sim, "32-byte aligned")
    assert (acl.aclrtFree(address), sim.device_bytes) == (0, before)
    assert acl.aclrtFree(address) != 0
    assert_violation(sim, "aclrtFree")


def test_work_waits_for_the_synchronise(acl, sim):
    weight, ids, out = lookup(acl)
    assert (acl.launch("Embedding", weight, ids, out), sim.queued) == (0, 1)
    assert not acl.read(out).any()
    assert_violation(sim, "races with queued work")
    assert acl.aclrtSynchronizeStream(None) == 0
    assert_array_equal(acl.read(out), W[[2, 0]])


def test_an_asynchronous_copy_waits_only_for_ordinary_host_memory(acl):
    source, pinned = acl.address(acl.tensor([7], np.uint8)), acl.make("aclrtMallocHost", 1)
    assert acl.aclrtMemcpyAsync(pinned, 1, source, 1, TO_HOST, None) == 0
    assert acl.aclrtMemsetAsync(source, 1, 9, 1, None) == 0
    assert ctypes.string_at(pinned, 1)[0] == GARBAGE
    host = np.zeros(1, np.uint8)
    assert acl.aclrtMemcpyAsync(host, 1, source, 1, TO_HOST, None) == 0
    assert (ctypes.string_at(pinned, 1)[0], host[0]) == (7, 9)


def test_contexts_and_error_text_belong_to_a_thread(acl):
    context, stream = acl.make("aclrtGetCurrentContext"), acl.make("aclrtCreateStream")
    acl.aclGetRecentErrMsg()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(acl.aclrtSynchronizeStream, stream).result() == 107002
        assert acl.aclGetRecentErrMsg() is None
        assert b"no context" in other.submit(acl.aclGetRecentErrMsg).result()
        assert other.submit(acl.aclGetRecentErrMsg).result() is None
        other.submit(acl.make, "aclrtCreateContext", 0).result()
        assert other.submit(acl.aclrtSynchronizeStream, stream).result() == 107003
        other.submit(acl.aclrtSetCurrentContext, context).result()
        assert other.submit(acl.aclrtSynchronizeStream, stream).result() == 0


def test_a_failed_phase_2_frees_the_executor(acl, sim):
    _, size, executor = acl.plan("Embedding", *lookup(acl))
    assert sim.live_handles["executor"] == 1
    assert acl.aclnnEmbedding(None, size, executor, None) == NULLPTR
    assert sim.live_handles["executor"] == 0
    assert acl.aclnnEmbedding(acl.make("aclrtMalloc", size, 0), size, executor, None) != 0
    assert_violation(sim, "already run or destroyed")


def test_the_workspace_must_be_big_enough_and_stay_alive(acl, sim):
    _, size, executor = acl.plan("Embedding", *lookup(acl))
    workspace = acl.make("aclrtMalloc", size, 0)
    assert acl.aclnnEmbedding(workspace, size - 1, executor, None) == INVALID
    assert_violation(sim, "too small")
    assert acl.aclnnEmbedding(workspace, size, acl.plan("Embedding", *lookup(acl))[2], None) == 0
    acl.aclrtFree(workspace)
    assert_violation(sim, "still uses this memory")
    assert [acl.aclrtSynchronizeStream(None) for _ in range(2)] == [FAULT, FAULT]
    assert_violation(sim, "not allocated")


def test_a_list_destroys_its_members(acl, sim):
    member = acl.tensor(W)
    acl.aclDestroyTensorList(acl.tensor_list(member))
    assert sim.violations == []
    acl.aclDestroyTensor(member)
    assert_violation(sim, "destroyed twice")


def test_injected_failures(acl, sim):
    arguments, before = lookup(acl), sim.live_handles
    sim.clear()
    sim.fail(nth=2)
    scalar = acl.scalar(1)
    assert (sim.pending_failures, acl.scalar(1), sim.pending_failures) == (1, None, 0)
    assert b"aclCreateScalar: injected failure" in acl.aclGetRecentErrMsg()
    sim.fail("aclDestroyScalar", status=5)
    assert (acl.aclDestroyScalar(scalar), sim.live_handles) == (5, before)
    assert sim.calls == [*["aclCreateScalar"] * 2, "aclGetRecentErrMsg", "aclDestroyScalar"]
    sim.fail("aclrtSynchronizeStream")
    assert (acl.run("Embedding", *arguments), sim.queued) == (FAULT, 0)
    reopen(acl)
    sim.fail("aclnnEmbedding", repeat=True)
    assert [acl.run("Embedding", *arguments) for _ in range(2)] == [361001] * 2
    assert (sim.counts["aclnnEmbedding"], sim.live_handles["executor"]) == (3, 0)
    assert not acl.read(arguments[2]).any()


def test_eight_threads_at_once(acl, sim):
    def work(row):
        acl.make("aclrtCreateContext", 0)
        weight, ids, out = lookup(acl, [row])
        assert not any(acl.run("Embedding", weight, ids, out) for _ in range(50))
        return acl.read(out)[0]

    rows = [0, 1, 2, 2, 1, 0, 1, 2]
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(work, rows)), W[rows])
    assert sim.counts["aclnnEmbedding"] == 400


@pytest.mark.parametrize("layout", LAYOUTS)
def test_initialisation_is_counted_from_8_5_on(acl, sim, layout):
    assert (acl.aclInit(None), sim.init_count) == (REPEATED, 1 if layout == "8.1" else 2)
    if layout == "8.1":
        assert acl.aclFinalize() == 0
    else:
        assert (acl.make("aclFinalizeReference"), acl.make("aclrtGetDevice")) == (1, 0)
        assert acl.make("aclFinalizeReference") == 0
    assert (sim.init_count, acl.aclrtSetDevice(0)) == (0, UNINITIALIZED)
    assert b"not initialised" in acl.aclGetRecentErrMsg()
    assert (acl.make("aclrtGetDeviceCount"), acl.aclrtGetSocName()) == (1, b"Ascend910B2")


EXITING_CLIENT = """
#include <dlfcn.h>
void* acl;
int call(const char* name, long argument) { return ((int (*)(long))dlsym(acl, name))(argument); }
bool late;
struct Owner {
  ~Owner() { if (late) call("aclFinalizeReference", 0); }
} owner;
int main(int count, char** arguments) {
  acl = dlopen(arguments[1], RTLD_NOW);
  late = count > 2;
  void* stream;
  call("aclInit", 0), call("aclrtSetDevice", 0), call("aclrtCreateStream", (long)&stream);
}
"""


def test_the_exit_report_shows_a_finalize_from_a_static_destructor(root, tmp_path):
    program, file = tmp_path / "client", tmp_path / "report.json"
    command = [*os.environ.get("CXX", "c++").split(), "-x", "c++", "-", "-ldl", "-o", program]
    subprocess.run(command, input=EXITING_CLIENT, text=True, check=True)

    def report(*arguments):
        env = os.environ | {"CANN_SIMULATOR_EXIT_REPORT": str(file)}
        subprocess.run([program, root / "lib64/libacl_rt.so", *arguments], env=env, check=True)
        return json.loads(file.read_text())

    assert report() == {"init_count": 1, "violations": [], "live_handles": {"stream": 1}}
    (violation,) = report("late")["violations"]
    assert "after static destruction" in violation


def test_levels_are_kept_for_the_process_and_for_each_context(acl, sim):
    def level(getter):
        value = np.zeros(1, np.int64)
        assert getter(0, value) == 0
        return value.item()

    sim.clear()
    assert [acl.aclrtSetSysParamOpt(0, value) for value in (3, 4)] == [0, 100000]
    assert acl.aclrtCtxSetSysParamOpt(0, 2) == 0
    assert (level(acl.aclrtGetSysParamOpt), level(acl.aclrtCtxGetSysParamOpt)) == (3, 2)
    context = acl.make("aclrtCreateContext", 0)
    assert (level(acl.aclrtGetSysParamOpt), level(acl.aclrtCtxGetSysParamOpt)) == (3, 0)
    assert acl.aclrtDestroyContext(context) == 0
    assert sim.flag_writes == [("process", 3), ("context", 2)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_phase_1_reads_the_flag_of_its_version(acl, sim, layout):
    x, one = acl.tensor(W), acl.scalar(1)
    arguments = x, 0, acl.tensor([0]), acl.tensor(W[:1]), one, x
    acl.aclrtCtxSetSysParamOpt(0, 1)
    _, size, executor = acl.plan("IndexAdd", *arguments)
    acl.aclrtCtxSetSysParamOpt(0, 0)
    assert acl.aclnnIndexAdd(acl.make("aclrtMalloc", size, 0), size, executor, None) == 0
    assert sim.unordered_sums == (layout == "9.0")
    sim.clear()
    if layout != "8.1":
        acl.aclrtSetSysParamOpt(0, 1)
    assert (acl.run("IndexAdd", *arguments), sim.unordered_sums) == (0, layout != "9.0")
    sim.clear()
    if layout != "8.1":
        acl.aclrtSetSysParamOpt(0, 2)
    assert (acl.run("IndexAdd", *arguments), sim.unordered_sums) == (0, 1)


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(
    ("op", "chip", "always_ordered"),
    [
        ("EmbeddingDenseBackward", "A2", False),
        ("EmbeddingDenseBackward", "950", True),
        ("IndexAdd", "A3", False),
        ("ScatterAdd", "A2", True),
        ("ScatterAdd", "950", False),
    ],
)
def test_the_order_of_sums(acl, sim, op, chip, always_ordered, level):
    terms = np.random.default_rng(0).normal(size=(200, 16)).astype(np.float32)
    src, out = acl.tensor(terms), acl.tensor(0 * terms[:1])
    ids = acl.tensor(np.zeros(terms.shape if op == "ScatterAdd" else 200, np.int32))
    arguments = {
        "EmbeddingDenseBackward": (src, ids, 1, -1, 0),
        "IndexAdd": (out, 0, ids, src, acl.scalar(1)),
        "ScatterAdd": (out, 0, ids, src),
    }
    acl.aclrtSetSysParamOpt(0, level)
    with sim.settings(chip=CHIPS[chip]):
        assert acl.run(op, *arguments[op], out) == 0
    ordered, backwards = bool(level or always_ordered), op == "EmbeddingDenseBackward"
    matches = [(acl.read(out) == t.cumsum(0)[-1]).all() for t in (terms, terms[::-1])]
    assert matches == [ordered and not backwards, ordered and backwards]
    assert sim.unordered_sums == (not ordered)


@pytest.mark.parametrize("injected", [False, True])
def test_a_fault_sticks_until_the_last_reference_to_the_device_goes(acl, sim, injected):
    good, host = lookup(acl), np.zeros(1, np.uint8)
    address, workspace = acl.address(good[0]), acl.make("aclrtMalloc", 4096, 0)
    if injected:
        sim.fail("aclrtSynchronizeStream")
    assert acl.run("Embedding", *lookup(acl, [0 if injected else -1])) == FAULT
    sim.clear()
    context, (_, size, executor) = acl.make("aclrtCreateContext", 0), acl.plan("Embedding", *good)
    assert {
        acl.aclnnEmbedding(workspace, size, executor, None),
        acl.aclrtSynchronizeStream(acl.make("aclrtCreateStream")),
        acl.aclrtMemcpy(host, 1, address, 1, TO_HOST),
        acl.aclrtMemcpyAsync(host, 1, address, 1, TO_HOST, None),
        acl.aclrtMemset(address, 1, 0, 1),
        acl.aclrtMalloc(np.zeros(1, np.int64), 1, 0),
    } == {FAULT}
    assert (acl.aclrtFree(address), sim.live_handles["executor"]) == (0, 0)
    with sim.settings(device_count=2):
        assert (acl.aclrtSetDevice(1), acl.run("Embedding", *lookup(acl))) == (0, 0)
    reopen(acl)
    assert (acl.aclrtSynchronizeStream(None), acl.aclrtDestroyContext(context)) == (FAULT, 0)
    assert acl.aclrtSynchronizeStream(None) == FAULT
    reopen(acl)
    assert acl.run("Embedding", *lookup(acl)) == 0


def test_the_gradient_spoils_all_of_a_large_workspace_and_no_more(acl):
    _, size, executor = acl.plan(
        "EmbeddingDenseBackward", acl.tensor(W), acl.tensor([2, 0, 2]), 3, -1, 0, acl.tensor(W)
    )
    assert size == 2**24 + W.nbytes
    arena = acl.tensor(np.zeros(size + 128, np.uint8))
    assert acl.aclnnEmbeddingDenseBackward(acl.address(arena) + 64, size, executor, None) == 0
    assert acl.aclrtSynchronizeStream(None) == 0
    assert acl.read(arena).tobytes() == bytes(64) + bytes([GARBAGE]) * size + bytes(64)


def test_counters(acl, sim):
    x, ids = acl.tensor(np.zeros((2, 2049), np.int8)), acl.tensor(np.zeros((2, 5), np.int32))
    src = acl.tensor(np.ones((2, 5), np.int8))
    assert acl.run("ScatterAdd", x, 1, ids, src, x) == acl.run("Scatter", x, 0, ids, src, 0, x) == 0
    with sim.settings(chip=CHIPS["950"]):
        assert acl.run("ScatterAdd", x, 1, ids, src, x) == 0
    acl.read(src)
    assert (sim.bytes_to_device, sim.bytes_to_host, sim.scatter_scans) == (4148, 10, 30 + 10)
    assert sim.threads_with_context == {threading.get_native_id()}
    sim.clear()
    assert not (sim.bytes_to_device or sim.bytes_to_host or sim.scatter_scans)
    assert not sim.threads_with_context


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_other_user_cleans_up_when_it_was_first(root, sim, layout):
    before, other = sim.live_handles, OtherUser(root, level=2)
    assert current_context(root) is None
    other.start()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(current_context, root).result() is None
        assert (other.run(), thread.submit(other.run).result()) == (0, 0)
    assert other.state() == (current_context(root), 0, 0 if layout == "8.1" else 2, 2)
    assert (sim.counts["aclrtSetDevice"], len(sim.threads_with_context)) == (2, 2)
    other.stop()
    assert (sim.init_count, sim.live_handles, sim.violations) == (0, before, [])
    assert sim.calls[-1] == ("aclFinalize" if layout == "8.1" else "aclFinalizeReference")


def test_the_other_user_trusts_its_cache_and_does_not_finalize_when_second(acl, root, sim):
    with sim.settings(device_count=2):
        other = OtherUser(root, device=1).start()
        before = other.state()
        assert other.run() == 1
        acl.aclrtSetDevice(0)
        assert other.state() != before
        assert other.run() == 0
        other.stop()
    assert (sim.init_count, sim.devices_in_use) == (2, {0})
