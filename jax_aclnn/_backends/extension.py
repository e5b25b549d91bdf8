"""Loads the extension and registers its handlers."""

import re
from pathlib import Path

import jax
import jaxlib

from jax_aclnn._core.backend import TARGET_PREFIX

try:
    import jax_aclnn._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_aclnn's compiled extension is missing. Run `pip install .` in the checkout."
    ) from error


def _check_ffi_version() -> None:
    # A handler that jaxlib does not accept would stop JAX's whole CPU back end from starting.
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    offered = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if offered < native.FFI_VERSION:
        raise ImportError(
            f"jax_aclnn was built for XLA FFI {native.FFI_VERSION}, but jaxlib "
            f"{jaxlib.__version__} offers {offered}. Upgrade jaxlib, or reinstall jax_aclnn."
        )


def register(handlers: dict[str, object], platform: str) -> None:
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(TARGET_PREFIX + name, handler, platform=platform)


_check_ffi_version()
HANDLERS = native.handlers()
register(HANDLERS, "cpu")
