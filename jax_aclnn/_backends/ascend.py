"""Huawei's aclnn operators. What aclnn cannot do runs elsewhere, and says so once."""

import atexit
import functools
import math
import warnings

import numpy as np
from jax import Array

from jax_aclnn._backends.choice import CPU_WHERE_FASTER
from jax_aclnn._backends.cpu import has_kernel
from jax_aclnn._backends.extension import native
from jax_aclnn._backends.xla import XlaChecked
from jax_aclnn._core.backend import Backend, Call, Target
from jax_aclnn._core.dtypes import INEXACT, widened

_SUFFIX = "_ascend"
# These only check, order or pack, so the host runs them without a warning.
_ON_HOST = ("check_index", "check_features", "report", "after", "quantize")
# These take their portable forms, whose sums are aclnn's.
_COMPOSED = ("take", "embedding_bag_backward", "pool_features", "feature_terms")
_ONLY_FLOAT32 = ("lerp", "lerp_inplace", "embedding_bag")
_OPERATORS = {
    "embedding": "aclnnEmbedding",
    "index_copy": "aclnnInplaceIndexCopy",
    "gather": "aclnnGather",
    "scatter_add": "aclnnScatterAdd",
    "concatenate": "aclnnCat",
}
# Some of aclnn's kernels narrow ids to int32, and one id is kept for a spare row.
_MOST_IDS = np.iinfo("int32").max - 1
_warned: set[str] = set()


class _OffPlatform(Backend):
    name = "ascend"

    def note_portable(self, call: Call) -> None:
        reason = "aclnn needs the CPU platform, known sizes, and no automatic mesh"
        if call.handler not in _COMPOSED:
            _warn_once(call.op, _dtype_of(call), "plain XLA", reason)


class _CheckedOffPlatform(_OffPlatform, XlaChecked):
    """On a GPU or a TPU, it raises as "auto" does there."""


class Ascend(_OffPlatform):
    raises = True
    marks = False
    orders_reads = True

    def on(self, target: Target) -> Backend:
        if target.platform == "cpu" and not target.symbolic:
            return self
        return _CHECKED_OFF_PLATFORM if target.runs_here else _OFF_PLATFORM

    def supports(self, call: Call) -> bool:
        return has_kernel(call) and call.handler not in _COMPOSED

    def run(self, call: Call) -> list[Array]:
        if call.handler in _ON_HOST:
            return call.emit(call.handler)
        if obstacle := _obstacle(call):
            _warn_once(call.op, _dtype_of(call), "the CPU kernel", obstacle)
            return CPU_WHERE_FASTER.run(call)
        return call.emit(call.handler + _SUFFIX)

    def describe(self) -> dict[str, object]:
        try:
            return {"ascend": {"status": "available", "why": native.describe_ascend()}}
        except RuntimeError as error:
            return {"ascend": {"status": "unavailable", "why": str(error)}}


_OFF_PLATFORM, _CHECKED_OFF_PLATFORM = _OffPlatform(), _CheckedOffPlatform()


def _dtype_of(call: Call) -> str:
    """That of the table or the rows, which ids or an optimizer's settings may precede."""
    arrays = [x for _, x in call.present()]
    return next((x for x in arrays if x.ndim > 1 and x.dtype in INEXACT), arrays[0]).dtype.name


def _obstacle(call: Call) -> str | None:
    if (operator := _operator(call)) is None:
        return "it has no aclnn form here"
    if call.handler in _ONLY_FLOAT32 and widened(call.results[0].dtype) != np.float32:
        return "aclnn does not take that dtype"
    if "ids" in call.operands and _count_of_ids(call) > _MOST_IDS:
        return "it has more ids than aclnn can count"
    return None if operator in _open(call.op) else f"this chip or this CANN has no {operator}"


def _operator(call: Call) -> str | None:
    """The one that the handler in `cpp/ascend/` will launch."""
    match call.handler:
        case "embedding" | "gather" if call.op == "index_select":
            return "aclnnIndexSelect"
        case "index_add":
            in_singles = widened(call.results[0].dtype) in (np.float32, np.complex64)
            is_gradient = in_singles and call.operands["table"] is None
            return "aclnnEmbeddingDenseBackward" if is_gradient else "aclnnIndexAdd"
        case "embedding_bag" if call.attributes["mode"] in ("sum", "mean", "max"):
            return "aclnnEmbeddingBag"
        case "scatter" if call.attributes["reduce"] == "last":
            return "aclnnScatter"
        case "lerp" | "lerp_inplace":
            stem = "aclnnLerp" if call.handler == "lerp" else "aclnnInplaceLerp"
            return stem + "s" * (call.array("weight").size == 1)
        case "split":
            sizes = [size for result in call.results if (size := math.prod(result.shape))]
            is_regular = len(set(sizes[:-1])) <= 1 and sizes[-1:] <= sizes[:1]
            return "aclnnSplitTensor" if is_regular else "aclnnSplitWithSize"
    return _OPERATORS.get(call.handler)


def _count_of_ids(call: Call) -> int:
    """An id that broadcasts counts once for each of its uses."""
    ids = call.array("ids")
    if call.handler == "embedding_bag":
        return ids.size
    values = dict(call.present()).get("values", call.results[0])
    return math.prod(values.shape[: ids.ndim])


def _open(op: str) -> list[str]:
    """The operators that can run. Failing now, while lowering, leaves donated arguments intact."""
    try:
        operators = native.open_ascend()
    except RuntimeError as error:
        raise RuntimeError(f'{op}: the back end "ascend" is unavailable: {error}') from None
    _close_at_exit()
    return operators


@functools.cache
def _close_at_exit() -> None:
    # Hooks run in reverse, so this precedes that of a library which started CANN and will end it.
    atexit.register(native.close_ascend)


def _warn_once(op: str, dtype: str, place: str, reason: str) -> None:
    if (headline := f"{op} of {dtype} runs on {place}, not on Ascend") not in _warned:
        warnings.warn(f"{headline}: {reason}", stacklevel=1)
        _warned.add(headline)
