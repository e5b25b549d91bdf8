"""The names of the contenders, and the optional ones among them."""

import functools
import importlib
import importlib.util
from typing import Any

OURS = "jax_aclnn"
JAX = "JAX"
TORCH = "PyTorch"
FBGEMM = "FBGEMM"
DENSE = "dense optax"
UNQUANTIZED = "jax_aclnn, float32"
# Only the GPU suite has these, and there OURS ignores bad ids.
RAISING = 'jax_aclnn, "raise"'
DETERMINISTIC = {JAX: "JAX, deterministic", TORCH: "PyTorch, deterministic"}

PANDAS = "pandas"
FAISS = "faiss"
FUSED = "fused step"
COPY = "NumPy, copying"

# A case's ratio is to the fastest of these. Dense optax does more work, so it is reported apart.
RIVALS = (JAX, TORCH, FBGEMM, PANDAS, FAISS, FUSED, COPY, *DETERMINISTIC.values())

MODULES = {TORCH: "torch", FBGEMM: "fbgemm_gpu", DENSE: "optax", FAISS: "faiss"}


def installed(peer: str) -> bool:
    return importlib.util.find_spec(MODULES[peer]) is not None


@functools.cache
def load(peer: str) -> Any:
    """The peer's module, or None where it is not installed."""
    return importlib.import_module(MODULES[peer]) if installed(peer) else None
