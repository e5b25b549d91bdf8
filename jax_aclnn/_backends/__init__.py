"""The back ends, and the choice among them."""

import os
from contextlib import AbstractContextManager

import jax

from jax_aclnn._backends.ascend import Ascend
from jax_aclnn._backends.choice import CPU_WHERE_FASTER
from jax_aclnn._backends.cpu import Cpu
from jax_aclnn._backends.cuda import CUDA
from jax_aclnn._backends.xla import XLA, XLA_CHECKED
from jax_aclnn._core.backend import Backend, Target

# To be turned on once docs/cuda.md's two commands have passed on a real GPU.
_AUTO_PICKS_CUDA = False


class _Auto(Backend):
    name = "auto"

    def on(self, target: Target) -> Backend:
        # An export for a GPU stays portable.
        wants_cuda = _AUTO_PICKS_CUDA and target.platform == CUDA.platform and not target.exported
        return CUDA if wants_cuda and not CUDA.obstacle() else CPU_WHERE_FASTER.on(target)


BACKENDS = {each.name: each for each in (_Auto(), Cpu(), XLA, XLA_CHECKED, CUDA, Ascend())}


def _checked(name: str, source: str) -> str:
    if name not in tuple(BACKENDS):
        raise ValueError(f"{source}: expected one of {tuple(BACKENDS)}, got {name!r}")
    return name


# Unlike a global, a user context is part of the key of jit's cache.
_choice = jax.make_user_context(
    _checked(os.environ.get("JAX_ACLNN_BACKEND", "").strip().lower() or "auto", "JAX_ACLNN_BACKEND")
)


def backend(name: str) -> AbstractContextManager[None]:
    """Selects, within a `with` block and on this thread, what the operators are traced to.

    - `"auto"`: the C++ kernels on the CPU platform, and `"xla_checked"` on any other. On the CPU,
      it also leaves to XLA the calls that gain more from fusing than from a kernel.
    - `"cpu"`: the C++ kernels for every op.
    - `"xla"`: portable StableHLO, for `jax.export`. It cannot raise for a bad index.
    - `"xla_checked"`: the same, with a callback that raises for a bad index.
    - `"cuda"`: kernels for NVIDIA GPUs, and elsewhere what `"auto"` gives.
    - `"ascend"`: Huawei's aclnn operators.

    The default comes from the environment variable `JAX_ACLNN_BACKEND`, or else is `"auto"`. A
    gradient uses the back end of its forward pass.

    >>> with ja.backend("xla"):
    ...     ja.embedding([[1.0], [2.0]], [1, 2]).tolist()
    [[2.0], [nan]]
    """
    return _choice(_checked(name, "backend"))


def current_backend() -> Backend:
    return BACKENDS[_choice.value]
