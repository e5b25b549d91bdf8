"""Runs code in a new interpreter, where a hang or a crash fails one test and no more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jax_aclnn as ja

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or CPU affinity")

# The package that this process tests, whether installed or built in place, and the tests' modules.
SEARCH_PATH = [Path(ja.__file__).parents[1], Path(__file__).parents[1]]


def run_python(code, *, cwd="/", path=SEARCH_PATH, **variables):
    """Of the package's environment variables, the new process has only those given here."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("JAX_ACLNN_")}
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        env=inherited | variables | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
        timeout=180,
    )


def output_of(code, **options):
    process = run_python(code, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def error_of(code, **options):
    """The last line of the traceback."""
    process = run_python(code, **options)
    assert process.returncode == 1, process.stderr
    return process.stderr.splitlines()[-1]


def call_in_new_process(function, *, one_core=False):
    """Calls a test module's function on the C++ kernels, and returns what it printed."""
    # XLA sizes its thread pool by the cores that it may use.
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);" if one_core else ""
    call = f"from {function.__module__} import {function.__name__} as function; function()"
    return output_of(pin + call, JAX_ACLNN_BACKEND="cpu")
