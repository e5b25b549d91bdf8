"""A simulated CANN runtime that is hostile to its caller's mistakes. Linux only.

It follows CANN's public sources and documentation, and has never been compared with a device.

    root = cann_simulator.build(tmp_path / "cann")   # "9.0", "8.5" or "8.1"; missing="aclnnGather"
    os.environ["ASCEND_HOME_PATH"] = str(root)       # the libraries are in root/lib64
    simulator = cann_simulator.Simulator(root)       # settings, records and counters
    simulator.clear()
    simulator.fail(nth=3)                            # or .fail("aclrtMalloc")
    ...
    assert simulator.violations == [] and simulator.live_handles["tensor"] == 0

`build` uses `$CXX`, else `c++`, and caches in the checkout's `build/`. A root cannot move, and has
its own state in each process. `LAYOUTS` lists the exports, and `chips.cc` the operators of each
chip; phase 1 of any other gives 561003. `OtherUser` shares the process as torch_npu would.

Settings
--------
`with simulator.settings(...)` changes the first three. Their variables are read at first use.

    CANN_SIMULATOR_CHIP          CHIPS["A2"]
    CANN_SIMULATOR_DEVICE_COUNT  1. With 0, aclrtSetDevice gives 207004 and the SoC name is NULL
    CANN_SIMULATOR_MEMORY_LIMIT  8 GiB, in bytes; beyond it aclrtMalloc gives 207001
    CANN_SIMULATOR_FAIL          function[:nth[:status[:repeat]]], as for `fail`; ":7" is any call
    CANN_SIMULATOR_EXIT_REPORT   a file for {"init_count", "violations", "live_handles"} as JSON,
                                 written by the static destructor and again at any later violation

Mistakes
--------
One for which CANN documents a status gets that status. Any other is a violation, and the call may
still succeed, so assert after every test that there are none. They cover dead handles, races with
queued work, bad bounds, alignment, strides, workspaces and indices, phases on different threads,
and a finalize once this library's statics have been destroyed.

An injected failure has no effect, except that a destroy, free, reset or finalize still releases,
phase 2 still frees its executor, and aclrtSynchronizeStream faults the device. To fail every call
in turn, raise `nth` until `pending_failures` stays 1.

The runtime
-----------
- From 8.5 on every aclInit counts, even one that gives 100002. The device count, the SoC name,
  error text and descriptors need none. Memory, streams and both phases need a current context.
- The host crashes if it reads a device address. New memory and used workspaces hold `GARBAGE`.
- Work runs in aclrtSynchronizeStream, or in an aclrtMemcpyAsync with ordinary host memory.
- A fault drops the device's queued work. Its launches, synchronises, copies, fills and allocations
  then give 507035 until its last context, default or created, is gone.
- Phase 1 reads the level of determinism: the process's in 9.0, the current context's before. At 0,
  IndexAdd, EmbeddingDenseBackward off 950, and scatters that add on 950 sum in a scrambled order.
  So does IndexAdd at 2 and 3. Otherwise EmbeddingDenseBackward sums backwards, the rest forwards.
- Off 950, an EmbeddingBag of more than 900,000 bags overflows the on-chip memory, and faults.

Where CANN is silent, mostly the worse reading
----------------------------------------------
- A bad index gives garbage in Gather, and in Embedding if it is too large. Otherwise it faults.
  Negatives wrap only in Gather, and in ScatterAdd for the six dtypes of A2's main kernel.
- Scatter, ScatterAdd and IndexAdd overwrite self. In Scatter and IndexCopy the first write wins.
- Half types are summed in float32 only on A2 and A3, by the scatters and by EmbeddingDenseBackward
  under 100 MB. Everywhere else each addition rounds to the half type.
- EmbeddingBag's max drops a NaN, and a bag that is empty or all padding gives garbage. An id equal
  to paddingIdx may have any value. Off 950, the last bag runs to the end of the ids.
- Without bfloat16, a bfloat16 split passes phase 1 and fails phase 2 with 561003.

Not simulated: float8, the padding between pieces of one allocation, races between streams, the loss
of memory at a reset, ASCEND_OPP_PATH and ASCEND_RT_VISIBLE_DEVICES.
"""

from ._build import FUNCTIONS, LAYOUTS, build
from ._control import Simulator, current_context
from ._other_user import OtherUser

CHIPS = {
    "A2": "Ascend910B2",
    "A3": "Ascend910_9391",
    "950": "Ascend950PR",
    "910": "Ascend910B",  # first generation, despite the name
    "310P": "Ascend310P3",
    "310B": "Ascend310B1",
}
CHIP_WITH_BFLOAT16 = CHIPS["A2"]
CHIP_WITHOUT_BFLOAT16 = CHIPS["910"]
GARBAGE = 0x7B

__all__ = [
    "CHIPS",
    "CHIP_WITHOUT_BFLOAT16",
    "CHIP_WITH_BFLOAT16",
    "FUNCTIONS",
    "GARBAGE",
    "LAYOUTS",
    "OtherUser",
    "Simulator",
    "build",
    "current_context",
]
