"""The one rule that chooses between a C++ kernel and XLA.

A custom call costs a few microseconds. XLA can neither fuse it with its neighbours, nor compile a
loop around it whole, nor merge it with a later sum.
"""

from jax_aclnn._backends.cpu import Cpu
from jax_aclnn._backends.xla import XLA
from jax_aclnn._core.backend import Backend, Call, Target, Work
from jax_aclnn._core.neighbours import Neighbours
from jax_aclnn._core.primitive import STAND_IN

# The bytes from which a kernel that stands alone is faster than XLA.
_FEWEST_BYTES = {
    "stream": 128 << 10,
    "copy": 4 << 20,
    "read": 32 << 10,
    "add": 8 << 10,
    "pool": 8 << 10,
}
# Shorter runs between broadcast axes would leave a streaming kernel mostly in its scalar tail.
_FEWEST_STREAMED_COLUMNS = 64
_CACHED_BYTES = 1 << 20


def _prefers_xla(call: Call, work: Work) -> bool:
    # A check would be a custom call all the same, and so would the forward pass of our own bag.
    keeps_a_call = call.can_raise or (work.kind == "pool" and call.op != STAND_IN)
    if not keeps_a_call and work.moved + work.filled // 16 < _FEWEST_BYTES[work.kind]:
        return True
    near = Neighbours()
    if work.kind in ("stream", "copy"):
        fuses = near.fuse_with_operands() or near.fuse_with_results()
        return fuses or work.width < _FEWEST_STREAMED_COLUMNS
    # In `tanh(table)[ids]`, XLA computes only the rows that it reads.
    if 2 * work.moved < work.table and near.fuse_with_table():
        return True
    if work.kind == "read" and not keeps_a_call:
        # JAX's own indexing prepares its ids in a pass that costs as much as reading one number.
        is_one_number = work.width == 1 and call.op == STAND_IN
        # Storing a few numbers costs more than reading them from the cache where they are used.
        is_short = 1 < work.width < 4 and work.table <= _CACHED_BYTES
        return is_one_number or ((work.is_one_row or is_short) and near.fuse_with_results())
    # XLA turns a sum into zeros, which is then added to a table, into a sum into that table.
    return 4 * work.moved < work.filled and near.add_result_to_another()


class _CpuWhereFaster(Cpu):
    def on(self, target: Target) -> Backend:
        # A function that could be exported must not lose that to `ja.accelerate`.
        stays_plain = target.symbolic or (target.exported and target.op == STAND_IN)
        return XLA if stays_plain else super().on(target)

    def faster_for(self, call: Call, work: Work) -> Backend | None:
        may_choose = work.is_exact or call.op == STAND_IN
        return XLA if may_choose and _prefers_xla(call, work) else None


CPU_WHERE_FASTER = _CpuWhereFaster()
