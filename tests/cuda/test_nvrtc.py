"""The real NVRTC compiles every job, for the oldest architecture and the newest, with no GPU."""

import re
from pathlib import Path

import jax
import pytest

from cuda import workload
from helpers import Promise
from jax_aclnn import _native
from jax_aclnn._backends.cuda import libraries
from processes import output_of

pytestmark = [
    pytest.mark.needs(Promise.GPU_KERNELS),
    pytest.mark.skipif(not Path(libraries.nvrtc_path()).exists(), reason="needs the extra nvrtc"),
]

OLDEST = 75


def job_of(source):
    return re.search(r"(\S+) job = ", source)[1]


def test_every_job_compiles(emulator, backend):
    _native.set_cuda_compiler(str(emulator.library))  # Forgets the sources of other tests.
    _native.set_cuda_driver(str(emulator.library))
    for dtype, width in workload.TABLES:
        jax.block_until_ready(jax.jit(workload.every_job)(*workload.arguments(dtype, width)))
    sources = _native.cuda_sources()
    headers = "".join(_native.cuda_headers().values())
    defined = re.findall(r"^struct (\w+) : [\w, ]+ \{\n(?:(?!^\};).)*? Run\(", headers, re.M | re.S)
    assert {job_of(source).partition("<")[0] for source in sources} == set(defined)

    libraries.use_compiler(libraries.nvrtc_path())
    try:
        architectures = [each for each in _native.cuda_architectures() if each >= OLDEST]
        assert architectures[0] == OLDEST and architectures[-1] >= 120
        aligned = [source for source in sources if "kAligned = true" in source]
        one_of_each = {job_of(source): source for source in sorted(sources - set(aligned))}
        for target, chosen in [
            (OLDEST, aligned),
            (architectures[-1], [*aligned, *one_of_each.values()]),
        ]:
            for source in chosen:
                assert _native.compile_cuda(source, target).startswith(b"\x7fELF")
    finally:
        _native.set_cuda_compiler(str(emulator.library))


def test_it_finds_its_builtins_in_a_process_without_torch(backend):
    code = """
import sys
from jax_aclnn import _native
image = _native.compile_cuda('extern "C" __global__ void Kernel() {}', 75)
print(image[1:4], "torch" in sys.modules)
"""
    assert output_of(code, LD_LIBRARY_PATH="") == "b'ELF' False"
