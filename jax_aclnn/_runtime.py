"""Loads the extension, applies the environment's settings and registers the handlers."""

import os
import re
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jax_aclnn._backend import current_backend

try:
    import jax_aclnn._native as _native
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_aclnn's compiled extension is missing. Run `pip install .` in the checkout."
    ) from error

__version__ = "0.1.0"

TARGET_PREFIX = "jax_aclnn_"


def info() -> dict[str, Any]:
    """The versions, the back end, the SIMD level, and whether Ascend is usable and why.

    >>> ja.info()["simd"] in ja.info()["simd_available"]
    True
    """
    return {
        "jax_aclnn": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "backend": current_backend(),
        "simd": _native.simd_level(),
        "simd_available": _native.simd_levels(),
        "huge_pages": _native.huge_pages(),
        "ascend": _ascend_status(),
    }


def _ascend_status() -> dict[str, str]:
    try:
        return {"status": "available", "why": _native.describe_ascend()}
    except RuntimeError as error:
        return {"status": "unavailable", "why": str(error)}


def _check_ffi_version() -> None:
    # A handler that is newer than jaxlib would stop JAX's whole CPU back end from starting.
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    offered = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if offered < _native.FFI_VERSION:
        raise ImportError(
            f"jax_aclnn was built for XLA FFI {_native.FFI_VERSION}, but jaxlib "
            f"{jaxlib.__version__} offers {offered}. Upgrade jaxlib, or reinstall jax_aclnn."
        )


def _setting(variable: str, choices: list[str], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise ValueError(f"{variable}: expected one of {choices} on this machine, got {value!r}")
    return value


_check_ffi_version()
_native.set_simd_level(_setting("JAX_ACLNN_SIMD", _native.simd_levels(), _native.simd_level()))
_native.set_huge_pages(_setting("JAX_ACLNN_HUGE_PAGES", ["0", "1"], "1") == "1")
for _name, _handler in _native.handlers().items():
    jax.ffi.register_ffi_target(TARGET_PREFIX + _name, _handler, platform="cpu")
