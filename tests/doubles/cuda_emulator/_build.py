"""Compiles the emulator, and says how it is to compile kernels."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import jax

SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[2] / "build/cuda_emulator"

_FLAGS = "-std=c++20 -shared -fPIC -pipe -fvisibility=hidden -Wall -Wextra -Werror"
# Compiling costs far more than running, and -O0 takes a third of the time of -Og.
_KERNEL_FLAGS = """
    -O0 -nostdinc -nostdlib -I. -ffp-contract=off -fno-math-errno -fno-exceptions
    -fno-asynchronous-unwind-tables -Wno-unknown-pragmas
    -fsanitize=alignment,signed-integer-overflow,bounds -fno-sanitize-recover=all
"""


def _compiler() -> list[str]:
    # Not $CXX: Clang 14 misses a misaligned copy of a whole struct, and the process crashes.
    command = ["c++", *_FLAGS.split()]
    has_asan = hasattr(ctypes.CDLL(None), "__asan_init")
    return command + ["-fsanitize=address", "-g1"] * has_asan


def _run(command: list[str | Path], source: str = "") -> bytes:
    # A preloaded sanitizer would slow the compiler, and fail it for its leaks.
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.check_output(command, input=source.encode(), env=variables)


def _digest(*files: Path) -> str:
    """Changes with these files, the compiler and its flags."""
    digest = hashlib.sha256(_run([*_compiler(), "--version"]) + shlex.join(_compiler()).encode())
    for file in (*files, Path(__file__)):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def kernel_recipe() -> tuple[str, str]:
    """The shell command that compiles `./program.cu`, and a name for what it makes."""
    prelude = SOURCES / "prelude.h"
    command = [*_compiler(), *_KERNEL_FLAGS.split(), "-x", "c++", str(prelude), "-lgcc"]
    return shlex.join(command), _digest(prelude, SOURCES / "launch.h")


@functools.cache
def _library() -> Path:
    """Compiled once for all workers and runs."""
    import fcntl  # Not on every system that collects the tests.

    sources, include = sorted(SOURCES.glob("*.cc")), Path(jax.ffi.include_dir())
    headers = [*sorted(SOURCES.glob("*.h")), include / "xla/ffi/api/c_api.h"]
    library = CACHE / f"{_digest(*sources, *headers)}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # One translation unit, because most of the time goes on the standard headers.
            unit = "".join(f'#include "{source}"\n' for source in sources)
            partial = CACHE / "partial.so"
            flags = ["-O0", "-isystem", include, "-x", "c++", "-", "-pthread", "-ldl"]
            _run([*_compiler(), *flags, "-o", partial], unit)
            partial.rename(library)
    return library


def build(folder: str | Path) -> Path:
    """Writes the library in `folder`, and returns its path. Each copy has its own state."""
    library = Path(folder).resolve() / "libcuda_emulator.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    if not library.exists():  # Writing over one that is loaded would crash its process.
        shutil.copy(_library(), library)
    return library
