"""The simulated CANN runtime computes the right values, and its traps go off."""

import ctypes
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from cann_simulator import CHIP_WITHOUT_BFLOAT16, FUNCTIONS, GARBAGE, LAYOUTS, Simulator, build
from cann_simulator.client import TO_HOST, Client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CANN exists only for Linux")

W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
NULLPTR, INVALID, FAULT, INNER_NULLPTR = 161001, 161002, 507035, 561103


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return build(tmp_path_factory.mktemp("cann"))


@pytest.fixture
def sim(root):
    simulator = Simulator(root)
    simulator.clear()
    with simulator.settings(chip="Ascend910B2", device_count=1, memory_limit=2**30):
        yield simulator


@pytest.fixture
def acl(root, sim):
    yield Client(root)
    assert sim.violations == []


def assert_violation(sim, text):
    assert any(text in violation for violation in sim.violations), sim.violations
    sim.clear()


def lookup(acl, ids=(2, 0)):
    return acl.tensor(W), acl.tensor(ids), acl.tensor(np.zeros((len(ids), 2), np.float32))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_library_exports_only_its_own_functions_and_roots_share_nothing(tmp_path, sim, layout):
    other = build(tmp_path, layout, missing="aclnnGather")
    libraries = {path.name: ctypes.CDLL(str(path)) for path in (other / "lib64").iterdir()}
    exported = {name: {f for f in FUNCTIONS if hasattr(lib, f)} for name, lib in libraries.items()}
    assert exported == {name: set(f) - {"aclnnGather"} for name, f in LAYOUTS[layout].items()}
    libraries["libnnopbase.so"].aclDestroyTensor(None)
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
    assert [acl.aclrtSynchronizeStream(None) for _ in range(2)] == [FAULT, 0]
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


def test_bad_indices_pass_phase_1(acl, sim):
    weight, ids, out = lookup(acl, [3, 1])
    assert acl.run("Embedding", weight, ids, out) == 0
    assert acl.read(out).tobytes() == bytes([GARBAGE] * 8) + W[1].tobytes()
    assert_violation(sim, "out of range")
    assert acl.launch("Embedding", *lookup(acl, [-1])) == 0
    assert acl.aclrtSynchronizeStream(None) == FAULT
    assert_violation(sim, "out of range")


def test_phase_1_checks(acl, sim):
    def zeros(*shape, dtype=np.float32):
        return acl.tensor(np.zeros(shape, dtype))

    def gather(*shape, dtype=np.float32):
        x, out = zeros(*shape, dtype=dtype), zeros(*shape, dtype=dtype)
        return acl.run("Gather", x, 0, zeros(*shape, dtype=np.int32), out)

    def split(n, size, *lengths, dtype=np.float32):
        pieces = acl.tensor_list(*(zeros(length, dtype=dtype) for length in lengths))
        return acl.run("SplitTensor", zeros(n, dtype=dtype), size, 0, pieces)

    assert acl.run("Embedding", zeros(3, 2), None, zeros(1, 2)) == NULLPTR
    assert acl.run("Embedding", zeros(3, 2), acl.tensor([0]), zeros(1, 3)) == INNER_NULLPTR
    assert (gather(*[1] * 8), gather(*[1] * 9)) == (0, INVALID)
    assert (gather(1, dtype=np.uint32), gather(1, dtype=np.complex64)) == (0, INVALID)
    assert (split(0, 0, 0), split(0, 1, 0), split(3, 0, 3)) == (0, INVALID, INVALID)
    assert (split(3, 2, 2), split(3, 2, 2, 1, 5), split(3, 3, 2)) == (INVALID, 0, INNER_NULLPTR)
    assert split(1, 1, 1, dtype=np.uint32) == INVALID
    assert (gather(1, dtype=bfloat16), split(1, 1, 1, dtype=bfloat16)) == (0, 0)
    with sim.settings(chip=CHIP_WITHOUT_BFLOAT16):
        assert (gather(1, dtype=bfloat16), split(1, 1, 1, dtype=bfloat16)) == (INVALID, 561003)


def test_gather_reads_a_strided_view_and_wraps_negatives(acl):
    x = np.arange(24, dtype=np.int16).reshape(4, 6)
    view = acl.view(acl.address(acl.tensor(x)), x.dtype, [3, 3], [2, 6], offset=7, stored=[24])
    index, out = np.array([[2, -3], [-1, 1]]), acl.tensor(np.zeros((2, 2), x.dtype))
    assert acl.run("Gather", view, -1, acl.tensor(index), out) == 0
    assert_array_equal(acl.read(out), np.take_along_axis(x[1:, 1::2].T[:2], index, 1))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.int8, np.bool_, np.complex128])
def test_scatter_add_overwrites_self(acl, dtype):
    x, out, src = (acl.tensor(W, dtype) for _ in range(3))
    assert acl.run("ScatterAdd", x, 0, acl.tensor([[2], [2]]), src, out) == 0
    for tensor in (x, out):
        assert_array_equal(acl.read(tensor), np.array([[1, 2], [3, 4], [9, 6]], dtype))


def test_index_add_updates_self_and_skips_out_when_empty(acl):
    x, out, two = acl.tensor(W), acl.tensor(0 * W), acl.scalar(2)
    assert acl.run("IndexAdd", x, 0, acl.tensor([], np.int32), acl.tensor(W[:0]), two, out) == 0
    assert not acl.read(out).any()
    assert acl.run("IndexAdd", x, 1, acl.tensor([1, 1]), acl.tensor(W), two, out) == 0
    assert acl.read(x).tolist() == acl.read(out).tolist() == [[1, 8], [3, 18], [5, 28]]


def test_only_scatter_add_promises_to_sum_halves_in_float32(acl):
    ids, ones = acl.tensor(np.zeros(1000, np.int32)), acl.tensor(np.ones(1000), bfloat16)
    a, b = acl.tensor([0], bfloat16), acl.tensor([0], bfloat16)
    assert acl.run("ScatterAdd", a, 0, ids, ones, a) == 0
    assert acl.run("IndexAdd", b, 0, ids, ones, acl.scalar(1), b) == 0
    assert (acl.read(a).item(), acl.read(b).item()) == (1000, 256)


@pytest.mark.parametrize(
    ("padding", "by_frequency", "expected"),
    [
        (-1, 0, [[3, 4], [0, 0], [6, 8]]),
        (0, 0, [[0, 0], [0, 0], [6, 8]]),
        (-1, 1, [[3, 4], [0, 0], [3, 4]]),
    ],
)
def test_embedding_dense_backward(acl, padding, by_frequency, expected):
    grad, ids, out = acl.tensor(W), acl.tensor([2, 0, 2]), acl.tensor(W)
    assert acl.run("EmbeddingDenseBackward", grad, ids, 3, padding, by_frequency, out) == 0
    assert_array_equal(acl.read(out), expected)


@pytest.mark.parametrize(
    ("chip", "dtype", "start", "end", "weight", "expected"),
    [
        ("Ascend910B2", np.float32, 1e8, 1, 1, 1),
        ("Ascend910B2", np.float32, 1, 2**24 + 2, -1, 1 - 2**24),  # the first branch
        ("Ascend910B2", bfloat16, 1024, 0, 0.999, 0),
        ("Ascend950PR", bfloat16, 1024, 0, 0.999, 1.0234375),
    ],
)
def test_lerps_branches_and_rounds_its_weight(acl, sim, chip, dtype, start, end, weight, expected):
    x, y, out = acl.tensor([start] * 2, dtype), acl.tensor(end, dtype), acl.tensor([7, 7], dtype)
    with sim.settings(chip=chip):
        assert acl.run("Lerps", x, y, acl.scalar(weight), out) == 0
        assert acl.run("InplaceLerps", x, y, acl.scalar(weight)) == 0
    assert acl.read(out).tolist() == acl.read(x).tolist() == [expected] * 2


def test_lerp_broadcasts_a_tensor_weight(acl):
    end, weight = np.float32([[0], [8], [16]]), np.float32([0.25, 0.75])
    x, y, w, out = map(acl.tensor, (W, end, weight, W))
    assert (acl.run("Lerp", x, y, w, out), acl.run("InplaceLerp", x, y, w)) == (0, 0)
    assert_array_equal([acl.read(out), acl.read(x)], [W + weight * (end - W)] * 2)


def test_split_and_cat(acl):
    x = np.arange(10).reshape(2, 5)
    source, out = acl.tensor(x), acl.tensor(0 * x)
    pieces = [acl.tensor(np.zeros((2, n), x.dtype)) for n in (3, 2)]
    assert acl.run("SplitTensor", source, 3, -1, acl.tensor_list(*pieces)) == 0
    assert acl.run("Cat", acl.tensor_list(*pieces[::-1]), 1, out) == 0
    assert_array_equal(acl.read(out), np.roll(x, 2, axis=1))
    sizes = acl.aclCreateIntArray(np.array([2, 3]), 2)
    assert acl.run("SplitWithSize", source, sizes, 1, acl.tensor_list(*pieces[::-1])) == 0
    assert acl.run("InplaceZero", pieces[1]) == 0
    assert_array_equal(np.hstack([acl.read(piece) for piece in pieces[::-1]]), x * (x % 5 > 1))


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_casts_to_and_from_half_types_match_numpy(acl, half):
    every_half = np.arange(2**16, dtype=np.uint16).view(half)
    every_tie = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32)
    for values, dtype in [(every_half, np.float32), (every_tie, half)]:
        out = acl.tensor(np.zeros(values.shape, dtype))
        assert acl.run("SplitTensor", acl.tensor(values), values.size, 0, acl.tensor_list(out)) == 0
        with np.errstate(all="ignore"):
            expected = values.astype(dtype).astype(np.float32)
            assert_array_equal(acl.read(out).astype(np.float32), expected)
