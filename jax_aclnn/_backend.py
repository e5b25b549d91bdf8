"""The choice of back end."""

import os
from contextlib import AbstractContextManager
from typing import Literal, get_args

import jax

Backend = Literal["auto", "cpu", "xla", "ascend"]


def _checked(name: str, source: str) -> str:
    if name not in get_args(Backend):
        raise ValueError(f"{source}: expected one of {get_args(Backend)}, got {name!r}")
    return name


# Unlike a global, a user context is part of the key of jit's cache.
_choice = jax.make_user_context(
    _checked(os.environ.get("JAX_ACLNN_BACKEND", "").strip().lower() or "auto", "JAX_ACLNN_BACKEND")
)


def backend(name: Backend) -> AbstractContextManager[None]:
    """Selects, within a `with` block and on this thread, what the operators are traced to.

    - `"auto"`: the C++ kernels on the CPU platform and plain XLA on any other. `lerp` and `split`
      go to XLA on the CPU too, unless they are large, because XLA can fuse them.
    - `"cpu"`: the C++ kernels for every op.
    - `"xla"`: portable StableHLO, for `jax.export`. It cannot raise for a bad index.
    - `"ascend"`: Huawei's aclnn operators.

    The default comes from the environment variable `JAX_ACLNN_BACKEND`, or else is `"auto"`. A
    gradient uses the back end of its forward pass.

    >>> with ja.backend("xla"):
    ...     ja.embedding([[1.0], [2.0]], [1, 2]).tolist()
    [[2.0], [nan]]
    """
    return _choice(_checked(name, "backend"))


def current_backend() -> str:
    return _choice.value
