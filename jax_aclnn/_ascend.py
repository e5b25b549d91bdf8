"""Which calls the Ascend back end hands to aclnn, and which stay on the CPU kernels."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_aclnn._arguments import INEXACT, widened
from jax_aclnn._runtime import _native

_SUFFIX = "_ascend"
_HANDLERS = frozenset(_native.handlers())
# Some of aclnn's kernels narrow ids to int32, and one id is kept for those that are ignored.
_MOST_IDS = np.iinfo("int32").max - 1


def choose_handler(name: str, results: Any, operands: Sequence[Any], **attributes: Any) -> str:
    """The aclnn twin of the CPU handler `name` or, with a warning, that handler itself."""
    op = attributes.get("op", name)
    arrays = [x for x in operands if x is not None]
    if name + _SUFFIX not in _HANDLERS:
        values = (x for x in arrays if x.ndim > 1 and x.dtype in INEXACT)
        _warn_once(op, next(values, arrays[0]).dtype.name, "this back end has no aclnn form of it")
        return name
    first = results if operands[0] is None else operands[0]
    if obstacle := _obstacle(name, first, attributes.get("axis", 0)):
        _warn_once(op, first.dtype.name, obstacle)
        return name
    # Failing now, while lowering, leaves donated arguments intact.
    try:
        _native.open_ascend()
    except RuntimeError as error:
        raise RuntimeError(f'{op}: the back end "ascend" is unavailable: {error}') from None
    return name + _SUFFIX


def _obstacle(name: str, first: Any, axis: int) -> str | None:
    if name in ("lerp", "lerp_inplace") and widened(first.dtype) != np.float32:
        return "aclnn does not take that dtype"
    if name in ("embedding", "index_add") and math.prod(first.shape[: axis + 1]) > _MOST_IDS:
        return "the table has more rows than aclnn's ids can name"
    if name in ("gather", "scatter_add") and math.prod(first.shape) > _MOST_IDS:
        return "the array has more elements than aclnn's ids can name"
    return None


@functools.cache
def _warn_once(op: str, dtype: str, reason: str) -> None:
    warnings.warn(f"{op} of {dtype} runs on the CPU kernel, not on Ascend: {reason}", stacklevel=1)
