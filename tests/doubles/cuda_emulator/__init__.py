"""An emulated CUDA driver and NVRTC that are hostile to their caller's mistakes. Linux only.

It follows CUDA's documentation, and has never been compared with a device.

    emulator = cuda_emulator.Emulator(cuda_emulator.build(folder), cache_folder)
    ...                                     # dlopen emulator.library as the driver and as NVRTC
    jax.ffi.register_ffi_target(name, emulator.bridge(cuda_handler), platform="cpu")
    ...
    assert emulator.violations == []

A mistake gets CUDA's status where there is one, and is always recorded as a violation.

Kernels
-------
A program has one `extern "C" __global__ void __launch_bounds__(256) Kernel(...)`, of pointers and
`long long`s. The system's `c++` compiles it for the host behind `prelude.h`, at its first launch. A
launch runs the threads one by one in a shuffled order, so there are no barriers, atomics or shared
memory. A misaligned access, a signed overflow or an index outside a local array faults the call.

Handlers
--------
Streams and device memory exist only during a call of a bridged handler, and on its thread. Work
runs at a synchronisation, or when the handler returns. The stream is being captured if the handler
says that it suits command buffers, and `cuStreamGetCtx` is then refused. The device's context is
current, as XLA leaves it. A handler's initialize stage runs before each of its executions, and only
that stage may load a module. It sees other addresses than the execution does, as a fused slice has.

Each buffer is a copy between guard bytes, an empty one is null, and results start full of `POISON`.
It takes a preloaded address sanitizer to see a stray read, or a write beyond the guards. A buffer
of 1 GiB or more is used in place, with no poison and no checks of writes.
"""

from ._build import build
from ._control import Emulator

POISON = 0x7B

__all__ = ["POISON", "Emulator", "build"]
