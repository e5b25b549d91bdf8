"""New interpreters: for settings that are read only once, and for code that may hang or crash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jax_aclnn as ja

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or CPU affinity")

TESTS = Path(__file__).parent
# The package that this process tests, whether installed or built in place, and the tests' modules.
SEARCH_PATH = [Path(ja.__file__).parents[1], TESTS]
# For code that mostly compiles. The level is LLVM's, and leaves XLA's own passes as they are.
QUICK_COMPILES = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0",
}


def start(*arguments, cwd=TESTS, path=SEARCH_PATH, **variables):
    """Of the package's environment variables, the new process has only those given here."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("JAX_ACLNN_")}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=inherited | variables | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*children, status=0):
    """Each child's stdout and stderr. All must exit with `status`, and none outlives the call."""
    try:
        outputs = [child.communicate(timeout=600) for child in children]
    finally:
        for child in children:
            child.kill()
    assert all(child.returncode == status for child in children), "".join(map("".join, outputs))
    return outputs


def output_of(code, **options):
    [(stdout, _)] = finish(start("-c", code, **options))
    return stdout.strip()


def error_of(code, **options):
    """The last line of the traceback."""
    [(_, stderr)] = finish(start("-c", code, **options), status=1)
    return stderr.splitlines()[-1]


def call_in_new_process(function, *, one_core=False):
    """Calls a test module's function on the C++ kernels, and returns what it printed."""
    # XLA sizes its thread pool by the cores that it may use.
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);" if one_core else ""
    call = f"from {function.__module__} import {function.__name__} as function; function()"
    return output_of(pin + call, JAX_ACLNN_BACKEND="cpu")
