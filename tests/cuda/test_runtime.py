"""The back end's use of the driver and the compiler, on the emulator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_aclnn as ja
from cuda.test_device import check_slices, look_up
from helpers import RUN_TIME_ERRORS, W, assert_equal, i32, refused
from jax_aclnn import _backends, _native
from jax_aclnn._backends.cuda import launch
from processes import TESTS
from sharding.four_devices.conftest import FOR_GPUS_TOO

pytestmark = pytest.mark.usefixtures("emulator", "gpu")

CUDA_ERROR_OUT_OF_MEMORY = 2
NVRTC_ERROR_BUILTIN_OPERATION_FAILURE = 7
VARIANTS = 2  # Of a kernel: for buffers that are aligned, and for any.


@pytest.fixture
def unloaded(emulator):
    """No kernel has been compiled or loaded, during the test or after it."""

    def forget():
        _native.set_cuda_driver(str(emulator.library))
        _native.set_cuda_compiler(str(emulator.library))

    forget()
    _native.describe_cuda()  # Which compiles a kernel of its own.
    emulator.clear()
    yield
    forget()


def test_a_launch_is_captured_and_never_waits(emulator, unloaded):
    """The emulator captures a handler that declares that it can be, first use included."""
    assert_equal(look_up([2, 9], out_of_range="ignore"), np.stack([W[2], 0 * W[0]]))
    assert emulator.calls["cuLaunchKernel"] == 1 and emulator.calls["cuModuleLoadData"] == VARIANTS
    assert emulator.calls["cuStreamSynchronize"] == 0
    assert emulator.calls["cuThreadExchangeStreamCaptureMode"] == 2 * VARIANTS


def test_a_result_with_an_address_of_its_own_starts_as_its_operand(emulator):
    emulator.ignore_aliases()
    check_slices("an overwritten operand")
    check_slices("a stacked result")
    assert emulator.calls["cuMemcpyDtoDAsync_v2"] > 0


def test_the_documented_check_of_a_device_covers_several_gpus():
    manual = (TESTS.parent / "docs/cuda.md").read_text()
    (command,) = re.findall(r"pytest --backend=cuda .*", manual)
    assert {"tests/cuda", "tests/sharding"} <= set(command.split())
    # A test that asks for the emulator is skipped on a GPU.
    for file in ("cuda/test_device.py", "sharding/four_devices/test_cuda.py"):
        assert "emulator" not in (TESTS / file).read_text()
    assert "test_cuda" in FOR_GPUS_TOO


def test_a_kernel_is_compiled_once_and_loaded_once_for_each_device(emulator, unloaded):
    for emulator.device, ids in [(0, [1]), (1, [1, 2]), (0, [0, 1, 2])]:
        assert_equal(look_up(ids), W[ids])
    assert emulator.calls["nvrtcCompileProgram"] == VARIANTS
    assert emulator.calls["cuModuleLoadData"] == 2 * VARIANTS


def test_an_address_that_changes_loads_nothing(emulator, unloaded):
    """As that of a window does, which slides in a loop."""
    assert_equal(look_up([2]), W[2:])
    emulator.misalign()
    assert_equal(look_up([2]), W[2:])
    assert len(emulator.kernels_launched) == emulator.calls["cuModuleLoadData"] == VARIANTS


@pytest.mark.parametrize(("position", "kernels"), [(0, 2), (1, 1), (2, 1), (3, 2)])
def test_only_buffers_that_are_read_in_packs_need_alignment(emulator, position, kernels):
    """The buffers are the table, the ids, the weights and the result."""

    @jax.jit
    def pool(table, ids, weights):
        options = {"mode": "sum", "per_sample_weights": weights, "out_of_range": "ignore"}
        return ja.embedding_bag(table, ids, **options)

    for positions in ([], [position]):
        emulator.misalign(positions)
        assert_equal(pool(W, i32([[2, 0]]), W[:1]), W[2:] + 2 * W[:1])
    assert len(emulator.kernels_launched) == kernels


def test_a_loaded_kernel_is_found_without_writing_its_source(emulator, unloaded, monkeypatch):
    monkeypatch.setattr(launch, "_key", lambda *_: 1)
    zero = [launch.scratch("zero", dtype="int32")]
    for job in ("WriteZero", "A job whose source would not compile"):
        assert jax.jit(lambda job=job: launch.Launcher("op")(job, 1, {}, zero))() == [0]


def test_a_compiled_program_finds_its_kernels_again(emulator, unloaded):
    """As one from JAX's persistent cache must, in a process that has not compiled them."""
    compiled = jax.jit(ja.embedding).lower(W, i32([2])).compile()
    assert emulator.calls["nvrtcCompileProgram"] == 0
    assert_equal(compiled(W, i32([2])), W[2:])


def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx(emulator, unloaded):
    emulator.set_compiler_architectures([75])
    assert "sm_80 through PTX" in ja.info()["cuda"]["why"]
    assert_equal(look_up([1]), W[1:2])
    assert emulator.calls["nvrtcGetPTX"] == VARIANTS and emulator.calls["nvrtcGetCUBIN"] == 0


@pytest.mark.parametrize(
    "name",
    [
        *("cuCtxGetCurrent", "cuCtxGetDevice", "nvrtcCreateProgram"),
        *("nvrtcCompileProgram", "nvrtcGetCUBIN", "cuModuleLoadData", "cuModuleGetFunction"),
        *("cuLaunchKernel", "cuMemsetD8Async", "cuMemcpyDtoHAsync_v2"),
    ],
)
def test_a_call_that_fails_is_named_and_tried_again(emulator, unloaded, name):
    compiled = jax.jit(ja.embedding).lower(W, i32([2])).compile()
    emulator.fail(name, CUDA_ERROR_OUT_OF_MEMORY)
    with refused("embedding", f"{name} failed", error=RUN_TIME_ERRORS):
        compiled(W, i32([2])).block_until_ready()
    assert_equal(compiled(W, i32([2])), W[2:])


def break_the_compiler(emulator):
    _native.set_cuda_compiler(str(emulator.library))
    emulator.fail("nvrtcCompileProgram", NVRTC_ERROR_BUILTIN_OPERATION_FAILURE)


OBSTACLES = {
    "driver cannot be loaded": lambda _: _native.set_cuda_driver("libnothing.so"),
    "NVRTC cannot be loaded": lambda _: _native.set_cuda_compiler("libnothing.so"),
    "too old for nvrtcVersion": lambda _: _native.set_cuda_compiler("libm.so.6"),
    "nvrtcCompileProgram failed": break_the_compiler,
    "sm_70, is too old": lambda emulator: emulator.set_architecture(1, 70),
    "no GPU|NO_DEVICE": lambda emulator: emulator.set_device_count(0),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_is_reported_and_costs_no_donated_table(emulator, unloaded, reason):
    assert ja.info()["cuda"]["status"] == "available"
    OBSTACLES[reason](emulator)
    assert ja.info()["cuda"]["status"] == "unavailable"
    OBSTACLES[reason](emulator)
    table = jnp.array(W)
    with refused("index_add", "unavailable", reason, error=RuntimeError):
        jax.jit(lambda x: ja.index_add(x, 0, [0], W[:1]), donate_argnums=0)(table)
    assert_equal(table, W)


@pytest.mark.parametrize("turned_on", [False, True])
def test_auto_picks_cuda_only_once_that_is_turned_on(emulator, monkeypatch, turned_on):
    def picks_cuda():
        with ja.backend("auto"):
            return "_cuda" in jax.jit(lambda w: ja.embedding(w, [1])).lower(W).as_text()

    assert not picks_cuda()
    monkeypatch.setattr(_backends, "_AUTO_PICKS_CUDA", turned_on)
    assert picks_cuda() == turned_on
    emulator.set_device_count(0)
    assert not picks_cuda()


def test_an_export_for_a_gpu_stays_portable_once_auto_picks_cuda(monkeypatch):
    monkeypatch.setattr(_backends, "_AUTO_PICKS_CUDA", True)
    monkeypatch.setattr(_backends.CUDA, "platform", "cuda")
    monkeypatch.setattr(_backends.CUDA, "obstacle", lambda: None)
    with ja.backend("auto"):
        function = jax.jit(lambda w: ja.embedding(w, [1]))
        assert "_cuda" in function.trace(W).lower(lowering_platforms=("cuda",)).as_text()
        assert "_cuda" not in export.export(function, platforms=["cuda"])(W).mlir_module()
