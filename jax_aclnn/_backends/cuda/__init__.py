"""Kernels for NVIDIA GPUs. Each handler here composes XLA's sort with launches of our jobs."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jax_aclnn._backends.choice import CPU_WHERE_FASTER
from jax_aclnn._backends.cuda import bags, edges, libraries, rows, sparse
from jax_aclnn._backends.cuda.launch import Launcher
from jax_aclnn._backends.cuda.runs import key_dtype
from jax_aclnn._backends.extension import native, register
from jax_aclnn._core.backend import Backend, Call, Target
from jax_aclnn._core.dtypes import HALVES, exceeds

Handlers = dict[str, Callable[[Call], list[Array]]]


def _after(call: Call) -> list[Array]:
    return Launcher(call.op)("WriteZero", 1, {"after": call.operands["reads"]}, call.results)


_FOR_ANY_OPERANDS: Handlers = {"report": lambda call: call.emit("report_cuda"), "after": _after}
_READS: Handlers = {"embedding": rows.embedding, "quantized_bag": bags.quantized_bag}
_WRITES: Handlers = {"index_copy": rows.index_copy}
_SUMS: Handlers = {
    "index_add": rows.index_add,
    "embedding_bag": bags.embedding_bag,
    "embedding_bag_backward": bags.embedding_bag_backward,
    "embedding_bag_dots": bags.embedding_bag_dots,
    "edge_reduce": edges.edge_reduce,
    "edge_dots": edges.edge_dots,
    **dict.fromkeys(["sparse_merge", "sparse_add", "sparse_step"], sparse.step_rows),
}
_FLOATS = (*HALVES, np.dtype("float32"))


class Cuda(Backend):
    name = "cuda"
    raises = True
    marks = False
    waits_to_raise = True
    orders_reads = True
    platform = "cuda"

    def on(self, target: Target) -> Backend:
        if target.platform == self.platform and not target.symbolic:
            return self
        return CPU_WHERE_FASTER.on(target)

    def supports(self, call: Call) -> bool:
        if call.handler in _FOR_ANY_OPERANDS:
            return True
        # XLA has no work to do on an empty array.
        shapes = [x.shape for _, x in call.present()] + [result.shape for result in call.results]
        if any(0 in shape for shape in shapes):
            return False
        if call.handler == "edge_reduce" and call.operands["start"] is not None:
            return False
        if call.handler in _SUMS:
            return _has_floats(call) and _can_sort(call)
        return call.handler in _READS or (call.handler in _WRITES and _can_sort(call))

    def run(self, call: Call) -> list[Array]:
        # Failing now, while lowering, leaves donated arguments intact.
        if _has_devices(self.platform) and (obstacle := self.obstacle()):
            raise RuntimeError(f'{call.op}: the back end "cuda" is unavailable: {obstacle}')
        return (_FOR_ANY_OPERANDS | _READS | _WRITES | _SUMS)[call.handler](call)

    def obstacle(self) -> str | None:
        try:
            native.describe_cuda()
        except RuntimeError as error:
            return str(error)
        if not _has_devices(self.platform):
            return "JAX has no CUDA device. Install jax[cuda13] or jax[cuda12]"
        return None

    def describe(self) -> dict[str, object]:
        if obstacle := self.obstacle():
            return {"cuda": {"status": "unavailable", "why": obstacle}}
        return {"cuda": {"status": "available", "why": native.describe_cuda()}}


def _has_floats(call: Call) -> bool:
    named = dict(call.present())
    values = next(named[name] for name in ("table", "rows", "values", "pooled") if name in named)
    return values.dtype in _FLOATS


def _can_sort(call: Call) -> bool:
    """Whether JAX has a dtype for the keys, and their positions fit int32."""
    ids = call.array("ids" if "ids" in call.operands else "receivers")
    bound = call.number("bound") if "bound" in call.attributes else rows.TableShape(call).bound
    keys = key_dtype(bound)
    return keys == jax.dtypes.canonicalize_dtype(keys) and not exceeds(ids.size, "int32")


@functools.cache
def _has_devices(platform: str) -> bool:
    """If not, the program is being lowered for another machine."""
    try:
        return bool(jax.devices(platform))
    except RuntimeError:
        return False


CUDA = Cuda()
libraries.use_installed()
register(native.cuda_handlers(), "CUDA")
