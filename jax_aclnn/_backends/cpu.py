"""The C++ kernels."""

import os

import numpy as np
from jax import Array

from jax_aclnn._backends.extension import HANDLERS, native
from jax_aclnn._backends.xla import XLA_CHECKED
from jax_aclnn._core.backend import Backend, Call, Target
from jax_aclnn._core.dtypes import HALVES, exceeds
from jax_aclnn._core.partition import Result

_ON_EDGES = ("edge_reduce", "edge_dots")
_MOST_UNSORTED_COLUMNS = 32


class Cpu(Backend):
    name = "cpu"
    raises = True
    marks = False
    orders_reads = True

    def on(self, target: Target) -> Backend:
        return self if target.platform == "cpu" else XLA_CHECKED.on(target)

    def supports(self, call: Call) -> bool:
        return has_kernel(call)

    def run(self, call: Call) -> list[Array]:
        if call.handler in _ON_EDGES:
            if _is_worth_sorting(call):
                call = call.with_operands(**_sorted_edges(call))
            elif call.number("senders_count_up"):
                call = call.with_operands(senders=None)
        return call.emit(call.handler)

    def describe(self) -> dict[str, object]:
        return {
            "simd": native.simd_level(),
            "simd_available": native.simd_levels(),
            "huge_pages": native.huge_pages(),
        }


def has_kernel(call: Call) -> bool:
    if call.handler in (*_ON_EDGES, "segment_softmax"):
        named = dict(call.present())
        senders = named["rows"].shape[call.number("axis")] if "rows" in named else 0
        adds_to_halves = "start" in named and named["start"].dtype in HALVES
        return not (adds_to_halves or exceeds(max(senders, call.number("bound")), "int32"))
    return call.handler in HANDLERS


def _is_worth_sorting(call: Call) -> bool:
    """A sort costs more than the sums of narrow rows, and takes time and memory for each node."""
    edges, (*_, heads, width) = call.array("receivers").shape[-1], call.array("rows").shape
    return heads * width > _MOST_UNSORTED_COLUMNS and call.number("bound") <= edges


def _sorted_edges(call: Call) -> dict[str, Array]:
    """A call of its own, which names no op or scope, so that XLA merges those on the same ids."""
    ids, bound, int32 = call.array("receivers"), call.number("bound"), np.dtype("int32")
    shapes = {
        "order": ids.shape,
        "starts": (*ids.shape[:-1], bound + 1),
        "in_order": ids.shape[:-1],
    }
    results = [Result(name, shape, int32, ()) for name, shape in shapes.items()]
    sort = Call("sort_segments", "sort_segments", {"ids": ids}, results)
    return dict(zip(shapes, sort.emit(sort.handler), strict=True))


def _setting(variable: str, choices: list[str], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise ValueError(f"{variable}: expected one of {choices} on this machine, got {value!r}")
    return value


native.set_simd_level(_setting("JAX_ACLNN_SIMD", native.simd_levels(), native.simd_level()))
native.set_huge_pages(_setting("JAX_ACLNN_HUGE_PAGES", ["0", "1"], "1") == "1")
