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
    if name + _SUFFIX not in _HANDLERS:
        _warn_once(op, _dtype_of(operands), "the CPU kernel", "it has no aclnn form here")
        return name
    first = results if operands[0] is None else operands[0]
    if obstacle := _obstacle(name, first, attributes.get("axis", 0)):
        _warn_once(op, first.dtype.name, "the CPU kernel", obstacle)
        return name
    # Failing now, while lowering, leaves donated arguments intact.
    try:
        _native.open_ascend()
    except RuntimeError as error:
        raise RuntimeError(f'{op}: the back end "ascend" is unavailable: {error}') from None
    return name + _SUFFIX


def warn_of_portable(op: str, operands: Sequence[Any]) -> None:
    reason = "aclnn needs the CPU platform, and one device, shard_map or an explicit mesh"
    _warn_once(op, _dtype_of(operands), "plain XLA", reason)


def _dtype_of(operands: Sequence[Any]) -> str:
    """That of the table or the rows, which ids or an optimizer's settings may precede."""
    arrays = [x for x in operands if x is not None]
    return next((x for x in arrays if x.ndim > 1 and x.dtype in INEXACT), arrays[0]).dtype.name


def _obstacle(name: str, first: Any, axis: int) -> str | None:
    if name in ("lerp", "lerp_inplace") and widened(first.dtype) != np.float32:
        return "aclnn does not take that dtype"
    if name in ("embedding", "index_add") and math.prod(first.shape[: axis + 1]) > _MOST_IDS:
        return "the table has more rows than aclnn's ids can name"
    if name in ("gather", "scatter_add") and math.prod(first.shape) > _MOST_IDS:
        return "the array has more elements than aclnn's ids can name"
    return None


@functools.cache
def _warn_once(op: str, dtype: str, place: str, reason: str) -> None:
    warnings.warn(f"{op} of {dtype} runs on {place}, not on Ascend: {reason}", stacklevel=1)
