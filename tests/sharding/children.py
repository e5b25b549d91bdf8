"""Starts Python in a new process, for settings that JAX reads only once."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
# These tests mostly compile. The level is LLVM's, and leaves XLA's own passes as they are.
SETTINGS = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}


def start(*arguments, **variables):
    path = os.pathsep.join([str(TESTS), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=TESTS.parent,
        env=os.environ | SETTINGS | {"PYTHONPATH": path} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*children):
    """The outputs of the children, which must all succeed. None of them outlives the call."""
    try:
        outputs = [child.communicate(timeout=600)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert not any(child.returncode for child in children), "\n".join(outputs)
    return outputs
