"""Tells the extension where NVIDIA's libraries are. It loads them on first use."""

import importlib.util
import sys
from pathlib import Path

from jax_aclnn._backends.extension import native

# By CUDA's major version, where NVIDIA's wheel puts NVRTC.
_NVRTC_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


def plugin_versions() -> list[int]:
    """The major versions of CUDA that JAX has a plugin for."""
    return [v for v in _NVRTC_FOLDERS if importlib.util.find_spec(f"jax_cuda{v}_plugin")]


def nvrtc_path() -> str:
    """Of the plugin's version, which the driver supports. With no wheel, the loader searches."""
    versions = plugin_versions() or list(_NVRTC_FOLDERS)
    wheels = (Path(p, _NVRTC_FOLDERS[v], f"libnvrtc.so.{v}") for v in versions for p in sys.path)
    return next(
        (str(path.absolute()) for path in wheels if path.exists()), f"libnvrtc.so.{versions[0]}"
    )


def use_installed() -> None:
    native.set_cuda_driver("libcuda.so.1")
    use_compiler(nvrtc_path())


def use_compiler(path: str) -> None:
    """A wheel has the builtins beside NVRTC. The pattern leaves out their `.alt` copy."""
    siblings = Path(path).parent.glob("libnvrtc-builtins.so.*") if Path(path).is_absolute() else ()
    native.set_cuda_compiler(path, str(min(siblings, default="")))
