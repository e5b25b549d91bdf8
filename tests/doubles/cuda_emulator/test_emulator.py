"""Each kind of strictness of the CUDA emulator fires. The handlers here are Python functions."""

import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from doubles import cuda_emulator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")

OPTIONS = ["--std=c++20", "--device-as-default-execution-space", "--fmad=false"]
HEADER = b"struct alignas(16) Four { float x[4]; };"
DOUBLE, COUNT, ORDER, LOAD, STORE, OVERFLOW, LOCAL = range(7)
KERNEL = b"""
#include "a/four.h"
extern "C" __global__ void __launch_bounds__(256)
Kernel(const float* __restrict__ in, float* out, long long job) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x
               + threadIdx.x;
  float local[2] = {};
  if (job == 0) out[i] = 2 * in[i];
  if (job == 1) out[i] += sqrtf(__uint_as_float(__float_as_uint(1)));
  if (job == 2 && i) out[i] = ++out[0];
  if (job == 3) { Four four = *(const Four*)in; out[0] = four.x[1]; }
  if (job == 4) *(Four*)out = Four{{1, 2, 3, 4}};
  if (job == 5) out[0] = job * 0x7000000000000000 + i;
  if (job == 6) out[0] = local[i];
}
"""
HANDLERS = """
#include "xla/ffi/api/c_api.h"
extern "C" { int (*body)(void*, void*, void*); }
static XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame, unsigned traits) {
  if (auto* extension = frame->extension_start) {
    auto* metadata = ((XLA_FFI_Metadata_Extension*)extension)->metadata;
    metadata->api_version = frame->api->api_version;
    metadata->traits = traits;
    return nullptr;
  }
  XLA_FFI_Stream_Get_Args get = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
  frame->api->XLA_FFI_Stream_Get(&get);
  auto data = [](void** buffers) { return ((XLA_FFI_Buffer*)buffers[0])->data; };
  if (body(get.stream, data(frame->args.args), data(frame->rets.rets))) return nullptr;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, "refused",
                                     XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&error);
}
extern "C" XLA_FFI_Error* plain(XLA_FFI_CallFrame* frame) { return Handle(frame, 0); }
extern "C" XLA_FFI_Error* captured(XLA_FFI_CallFrame* frame) { return Handle(frame, 1); }
"""
XLA_ERRORS = (jax.errors.JaxRuntimeError, ValueError)  # The second on jit's fast path.
X = np.arange(24, dtype=np.float32)
HAS_ASAN = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "__asan_init")


class Client:
    """Uses the emulator as a back end would. Inside `run`, `self.call` has the handler's view."""

    def __init__(self, folder):
        self.emulator = cuda_emulator.Emulator(cuda_emulator.build(folder), folder / "kernels")
        self.cu = ctypes.CDLL(str(self.emulator.library))
        self.cu.cuInit(0)
        self.call = threading.local()
        flags = ["-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), "-x", "c++", "-"]
        subprocess.run(
            ["c++", *flags, "-o", folder / "handlers.so"],
            input=HANDLERS.encode(),
            env={**os.environ, "LD_PRELOAD": ""},
            check=True,
        )
        handlers = ctypes.CDLL(str(folder / "handlers.so"))
        self.callback = ctypes.CFUNCTYPE(c_int, c_size_t, c_size_t, c_size_t)(self.handle)
        c_void_p.in_dll(handlers, "body").value = ctypes.cast(self.callback, c_void_p).value
        self.prefix = folder.name
        for name in ("plain", "captured"):
            bridged = self.emulator.bridge(jax.ffi.pycapsule(handlers[name]))
            jax.ffi.register_ffi_target(self.prefix + name, bridged, platform="cpu")

    def handle(self, stream, operand, result):
        vars(self.call).update(stream=c_void_p(stream), operand=operand, result=result)
        self.returned = self.body(self)
        return self.returned != "refuse"

    def run(self, body, x=X, handler="plain", **options):
        self.body = body
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return np.asarray(jax.ffi.ffi_call(self.prefix + handler, like, **options)(x))

    def compile(self, architecture="sm_80", source=KERNEL, options=OPTIONS):
        cu, program, size, out = self.cu, c_void_p(), c_size_t(), {}
        names = byref(c_char_p(b"a/four.h"))
        cu.nvrtcCreateProgram(byref(program), source, None, 1, byref(c_char_p(HEADER)), names)
        words = [word.encode() for word in (*options, f"--gpu-architecture={architecture}")]
        status = cu.nvrtcCompileProgram(program, len(words), (c_char_p * len(words))(*words))
        for name in ("ProgramLog", "PTX", "CUBIN"):
            cu[f"nvrtcGet{name}Size"](program, byref(size))
            cu[f"nvrtcGet{name}"](program, text := ctypes.create_string_buffer(size.value))
            out[name.lower()] = text.raw
        cu.nvrtcDestroyProgram(byref(program))
        return SimpleNamespace(status=status, **out)

    def load(self, architecture="sm_80"):
        built, module, self.function = self.compile(architecture), c_void_p(), c_void_p()
        status = self.cu.cuModuleLoadData(byref(module), built.cubin or built.ptx)
        return status or self.cu.cuModuleGetFunction(byref(self.function), module, b"Kernel")

    def launch(self, job=DOUBLE, grid=(3, 1, 1), block=(8, 1, 1), out=None):
        values = (c_size_t * 3)(self.call.operand, out or self.call.result, job)
        pointers = (c_void_p * 3)(*(ctypes.addressof(values) + 8 * i for i in range(3)))
        stream = self.call.stream
        status = self.cu.cuLaunchKernel(self.function, *grid, *block, 0, stream, pointers, None)
        values[:] = 0, 0, 0
        return status

    def zero(self, size=X.nbytes):
        start = c_size_t(self.call.result)
        return self.cu.cuMemsetD8Async(start, 0, c_size_t(size), self.call.stream)

    def copy(self, size=X.nbytes):
        self.host = (ctypes.c_float * X.size)()
        start = c_size_t(self.call.result)
        return self.cu.cuMemcpyDtoHAsync_v2(self.host, start, c_size_t(size), self.call.stream)

    def wait(self):
        return self.cu.cuStreamSynchronize(self.call.stream)

    def context(self):
        return self.cu.cuStreamGetCtx(self.call.stream, byref(c_void_p()))

    def mode(self, mode):
        return self.cu.cuThreadExchangeStreamCaptureMode(byref(c_int(mode)))


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    return Client(tmp_path_factory.mktemp("cuda_emulator"))


@pytest.fixture
def client(shared_client):
    shared_client.emulator.clear()
    shared_client.emulator.rule_out_collectives()
    shared_client.run(Client.load)
    yield shared_client
    assert shared_client.emulator.violations == []


def expect(client, text):
    (violation,) = client.emulator.violations
    client.emulator.clear()
    assert text in violation


def test_a_kernel_keeps_its_parameters_and_denormals(client):
    tiny = np.arange(24, dtype=np.int32)
    assert (client.run(Client.launch, tiny.view(np.float32)).view(np.int32) == 2 * tiny).all()
    assert client.emulator.calls["cuLaunchKernel"] == 1


def test_each_thread_runs_once_and_in_a_new_order(client):
    x = np.zeros(720, np.float32)
    counts = client.run(lambda c: c.zero(x.nbytes) or c.launch(COUNT, (2, 3, 5), (4, 3, 2)), x)
    assert (counts == 1).all()
    orders = [tuple(client.run(lambda c: c.zero() or c.launch(ORDER))[1:]) for _ in range(3)]
    assert len({*orders, tuple(X[1:])}) == 4


def test_results_are_poison_unless_aliased(client):
    assert (client.run(lambda c: 0).view(np.uint8) == cuda_emulator.POISON).all()
    assert (client.run(lambda c: c.launch(COUNT), input_output_aliases={0: 0}) == X + 1).all()


def test_a_copy_is_complete_only_after_a_synchronisation(client):
    client.run(lambda c: (c.launch(), c.copy(), c.host[1], c.wait(), c.host[1]))
    assert client.returned == (0, 0, 0.0, 0, 2.0)


@pytest.mark.parametrize(("positions", "alignments"), [([], [16, 16]), ([1], [16, 4])])
def test_buffers_are_no_better_aligned_than_promised(client, positions, alignments):
    client.emulator.misalign(positions)
    client.run(lambda c: [start & -start for start in (c.call.operand, c.call.result)])
    assert client.returned == alignments


def test_handlers_run_on_several_threads_at_once(client):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: client.run(Client.launch, X + i), range(16)))
    assert all((result == 2 * (X + i)).all() for i, result in enumerate(results))


MISTAKES = {
    "a grid size of 0": (1, lambda c: c.launch(grid=(0, 1, 1))),
    "a grid size of 65536": (1, lambda c: c.launch(grid=(1, 65536, 1))),
    "a block size of 65": (1, lambda c: c.launch(block=(1, 1, 65))),
    "launch bounds": (1, lambda c: c.launch(block=(32, 9, 1))),
    "parameter 1 is not in device memory": (700, lambda c: c.launch(out=X.ctypes.data)),
    "cuMemsetD8Async: not in device memory": (1, lambda c: c.zero(X.nbytes + 1)),
    "source is not in device memory": (1, lambda c: c.copy(X.nbytes + 1)),
    "not the handler's stream": (400, lambda c: c.cu.cuStreamSynchronize(None)),
    "context was left changed": (0, lambda c: c.cu.cuCtxPopCurrent_v2(None)),
    "capture mode was left changed": (0, lambda c: c.mode(2)),
    "not synchronised": (0, Client.copy),
    "a write to operand 0": (0, lambda c: c.launch(COUNT, out=c.call.operand)),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_gets_its_status_and_is_recorded(client, text):
    status, body = MISTAKES[text]
    client.run(body)
    assert client.returned == status
    expect(client, text)


@pytest.mark.skipif(HAS_ASAN, reason="the sanitizer would end the process")
def test_an_overrun_is_found(client):
    client.run(lambda c: c.launch(block=(25, 1, 1), grid=(1, 1, 1)))
    expect(client, "a write beyond result 0")


@pytest.mark.parametrize(
    ("job", "text"),
    [
        (LOAD, "misaligned"),
        (STORE, "misaligned"),
        (OVERFLOW, "overflow"),
        (LOCAL, "outside an array"),
    ],
)
def test_a_fault_fails_the_call_and_names_the_line(client, job, text):
    client.emulator.misalign()
    with pytest.raises(XLA_ERRORS, match="faulted"):
        client.run(lambda c: c.launch(job))
    assert "program.cu:" in client.emulator.violations[0]
    expect(client, text)


@pytest.mark.parametrize("body", [Client.wait, Client.copy, Client.load, Client.context])
def test_capture_forbids(client, body):
    client.run(body, handler="captured")
    assert client.returned == 900
    expect(client, "during capture")


def test_a_load_in_the_execute_stage_is_a_mistake(client):
    client.emulator.clear()
    client.run(Client.load)
    expect(client, "can deadlock")


def test_aliases_can_be_ignored(client):
    client.emulator.ignore_aliases()
    result = client.run(lambda c: 0, input_output_aliases={0: 0})
    assert (result.view(np.uint8) == cuda_emulator.POISON).all()


def test_relaxed_capture_allows_a_load(client):
    result = client.run(lambda c: (c.mode(2), c.load(), c.mode(0), c.launch()), handler="captured")
    assert (result == 2 * X).all()


def test_contexts_are_kept_apart(client):
    first = c_void_p()
    client.run(lambda c: c.cu.cuStreamGetCtx(c.call.stream, byref(first)))
    client.emulator.device = 1
    client.run(Client.launch)
    expect(client, "another context's function")
    client.emulator.device = 1
    client.run(lambda c: (c.cu.cuCtxPushCurrent_v2(first), c.zero(), c.cu.cuCtxPopCurrent_v2(None)))
    expect(client, "wrong context")
    client.run(lambda c: c.cu.cuCtxPushCurrent_v2(first))
    expect(client, "context was left changed")


@pytest.mark.parametrize(
    ("image", "status"),
    [("sm_80", 0), ("sm_89", 209), ("sm_75", 209), ("compute_75", 0), ("compute_90", 218)],
)
def test_an_image_must_suit_the_device(client, image, status):
    client.emulator.set_architecture(0, 86)
    client.run(lambda c: c.load(image))
    assert client.returned == status
    if status:
        expect(client, "cannot run")


def test_the_compiler_refuses(client):
    assert client.compile(options=[*OPTIONS, "--use_fast_math"]).status == 5
    expect(client, "--use_fast_math")
    client.emulator.set_compiler_architectures([75])
    assert client.compile("sm_80").status == 5
    expect(client, "sm_80")
    client.emulator.build_at_once()
    built = client.compile(source=KERNEL.replace(b"float local", b"int spare; float local"))
    assert built.status == 6 and b"spare" in built.programlog
    expect(client, "spare")


def test_an_injected_failure_happens_once_and_errors_reach_xla(client):
    client.emulator.fail("cuLaunchKernel", 701)
    with pytest.raises(XLA_ERRORS, match="refused"):
        client.run(lambda c: c.launch() == 701 and "refuse")
    assert (client.run(Client.launch) == 2 * X).all()


def test_nothing_works_before_cuinit(tmp_path):
    emulator = cuda_emulator.Emulator(cuda_emulator.build(tmp_path), tmp_path)
    cu = ctypes.CDLL(str(emulator.library))
    emulator.set_device_count(0)
    assert (cu.cuInit(0), cu.cuDeviceGetCount(byref(c_int()))) == (100, 3)
    assert emulator.violations == ["cuDeviceGetCount: called before cuInit"]
