"""Compiles the simulator and lays it out as a CANN installation."""

import functools
import hashlib
import os
import shlex
import subprocess
import uuid
from pathlib import Path

CORE = "simulator/core.so"
SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[2] / "build/cann_simulator"


def _both_phases(*ops: str) -> list[str]:
    return [f"aclnn{op}{phase}" for op in ops for phase in ("GetWorkspaceSize", "")]


_RUNTIME = """
    aclInit aclFinalize aclGetRecentErrMsg aclrtGetSocName aclrtGetDeviceCount aclrtSetDevice
    aclrtGetDevice aclrtResetDevice aclrtCreateContext aclrtDestroyContext aclrtSetCurrentContext
    aclrtGetCurrentContext aclrtCreateStream aclrtDestroyStream aclrtSynchronizeStream aclrtMalloc
    aclrtFree aclrtMallocHost aclrtFreeHost aclrtMemcpy aclrtMemcpyAsync aclrtMemset
    aclrtMemsetAsync aclrtSetSysParamOpt aclrtCtxSetSysParamOpt aclrtGetSysParamOpt
    aclrtCtxGetSysParamOpt aclFinalizeReference
""".split()  # noqa: SIM905
_BASE = [
    *(
        f"acl{verb}{kind}"
        for verb in ("Create", "Destroy")
        for kind in ("Tensor", "Scalar", "IntArray", "TensorList")
    ),
    "aclSetAclOpExecutorRepeatable",
    "aclDestroyAclOpExecutor",
    "aclnnInit",
]
_NN = [
    *_both_phases("Embedding", "Gather", "IndexSelect", "EmbeddingBag", "EmbeddingDenseBackward"),
    *_both_phases("Scatter", "ScatterAdd", "IndexAdd", "InplaceIndexCopy"),
]
_MATH = [
    *_both_phases("Lerps", "InplaceLerps", "Lerp", "InplaceLerp"),
    *_both_phases("SplitTensor", "SplitWithSize", "Cat", "InplaceZero"),
]

_NOT_IN_8_1 = {
    "aclFinalizeReference",
    "aclrtSetSysParamOpt",
    "aclrtGetSysParamOpt",
    *_both_phases("EmbeddingBag"),
}
_SINCE_8_5 = {
    "libacl_rt.so": _RUNTIME,
    "libnnopbase.so": _BASE,
    "libopapi_math.so": _MATH,
    "libopapi_nn.so": _NN,
}

FUNCTIONS = frozenset(_RUNTIME + _BASE + _NN + _MATH)
LAYOUTS = {
    "8.1": {
        "libascendcl.so": [name for name in _RUNTIME if name not in _NOT_IN_8_1],
        "libnnopbase.so": _BASE,
        "libopapi.so": [name for name in _NN + _MATH if name not in _NOT_IN_8_1],
    },
    "8.5": _SINCE_8_5,
    "9.0": _SINCE_8_5,
}

# An indirect function makes dlsym return the core's function, whatever its signature.
_FORWARDER = """
extern "C" void cannsim_{0}();
extern "C" [[gnu::visibility("hidden")]] void (*find_{0}())() {{ return cannsim_{0}; }}
extern "C" void {0}() __attribute__((ifunc("find_{0}")));
"""
_FORWARDER_FLAGS = ("-shared", "-nostdlib", "-fno-sanitize=all", "-Wl,-z,defs")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def _compile(source: str, output: Path, *arguments: str | Path) -> None:
    flags = ["-std=c++20", "-fPIC", "-Wall", "-Wextra"]
    command = [*_compiler(), *flags, "-x", "c++", "-", "-x", "none", *arguments, "-o", output]
    subprocess.run(command, input=source, text=True, check=True)


@functools.cache
def _core_object() -> Path:
    """Compiled once for all workers and runs, until a source or the compiler changes."""
    import fcntl  # Not on every system that collects the tests.

    digest = hashlib.sha256(subprocess.check_output([*_compiler(), "--version"]))
    digest.update(shlex.join(_compiler()).encode())
    for source in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h"), Path(__file__)]):
        digest.update(source.read_bytes())
    core = CACHE / f"{digest.hexdigest()[:16]}.o"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not core.exists():
            # One translation unit, because most of the time goes on the standard headers.
            unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cc")))
            partial = CACHE / "partial.o"
            _compile(unit, partial, "-c", "-O1", "-ffp-contract=off", "-fno-strict-aliasing")
            partial.rename(core)
    return core


def build(root: str | Path, layout: str = "9.0", *, missing: str | None = None) -> Path:
    """Writes the libraries of `layout`, less the function `missing`, and returns the root."""
    if missing is not None and missing not in FUNCTIONS:
        raise ValueError(f"the simulator has no function {missing!r}")
    libraries = LAYOUTS[layout]
    root = Path(root).resolve()
    core = root / CORE
    core.parent.mkdir(parents=True)
    (root / "lib64").mkdir(exist_ok=True)

    # With no soname and a symbol version of its own, a core is never taken for another root's,
    # even one that was loaded with RTLD_GLOBAL.
    exports = core.with_suffix(".map")
    exports.write_text(f"V{uuid.uuid4().hex} {{ global: cannsim_*; local: *; }};")
    version = f"namespace cannsim {{ extern const int kVersion = {layout.replace('.', '')}; }}"
    _compile(
        version, core, _core_object(), "-shared", "-pthread", f"-Wl,--version-script={exports}"
    )
    for library, functions in libraries.items():
        source = "".join(_FORWARDER.format(name) for name in functions if name != missing)
        _compile(source, root / "lib64" / library, core, *_FORWARDER_FLAGS)
    return root
