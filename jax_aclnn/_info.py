"""The version, and the report on the installation."""

from typing import Any

import jax
import jaxlib

from jax_aclnn._backends import BACKENDS, current_backend

__version__ = "0.3.0"


def info() -> dict[str, Any]:
    """The versions, the back end, the SIMD level, and whether CUDA and Ascend are usable, and why.

    >>> ja.info()["simd"] in ja.info()["simd_available"]
    True
    """
    return {
        "jax_aclnn": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "backend": current_backend().name,
        **{key: value for each in BACKENDS.values() for key, value in each.describe().items()},
    }
