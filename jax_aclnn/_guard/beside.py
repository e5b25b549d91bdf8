"""Runs a step's checks beside the step before it.

On a CPU, the programs that one thread starts run in turn. If that thread waited for the checks, it
would wait for the last step too, and the cores would then be idle until it had started the next.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax import Array

from jax_aclnn._core.dtypes import FLOATS


@jax.tree_util.register_static
class _Compiled:
    executable: Any = None


class Beside:
    """The checks are a jitted function of a static argument and a list of leaves."""

    def __init__(self, checks: Any) -> None:
        self._checks, self._thread = checks, ThreadPoolExecutor(1, "jax_aclnn guard")
        # JAX's cache gives the same object again if the types and the thread's settings are equal.
        self._compiled_for = jax.jit(lambda static, leaves: _Compiled(), static_argnums=0)

    def succeeds(self, static: Any, leaves: Sequence[Any]) -> bool:
        """If not, for whatever reason, the caller must run the checks itself."""
        if not any(map(_is_being_computed, leaves)):
            return False
        compiled = self._compiled_for(static, leaves)
        # This thread traces, because the back end and JAX's other settings are its own.
        run = compiled.executable or self._checks.lower(static, leaves).compile()
        compiled.executable = run
        if not _is_one_cpu(run.output_shardings):
            return False
        try:
            return not self._thread.submit(_call, run, leaves, jax.enable_x64.value).exception()
        except RuntimeError:  # Once the main thread has ended, an executor takes no more work.
            return False


def _call(executable: Any, leaves: Sequence[Any], has_x64: bool) -> None:
    with jax.enable_x64(has_x64):  # It decides the dtypes that NumPy's arrays are given.
        executable(leaves).block_until_ready()


def _is_being_computed(x: Any) -> bool:
    is_of_floats = isinstance(x, Array) and x.dtype in FLOATS
    return is_of_floats and not (x.is_deleted() or x.is_ready()) and _is_one_cpu(x.sharding)


def _is_one_cpu(sharding: Any) -> bool:
    """On several devices, collectives that two threads start could wait for each other."""
    return [device.platform for device in sharding.device_set] == ["cpu"]
