"""A second user of CANN in the process, with the habits of torch_npu."""

import contextlib
import ctypes
import threading
from ctypes import byref, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from ._control import Simulator

_REPEAT_INITIALIZE = 100002
_DETERMINISTIC, _FLOAT32, _ND = 0, 0, 2


class State(NamedTuple):
    context: int | None  # the calling thread's
    device: int | None  # of that context
    process_flag: int
    context_flag: int | None  # of the user's own context


class OtherUser:
    """A CANN call that fails raises RuntimeError."""

    def __init__(self, root: str | Path, device: int = 0, level: int = 0) -> None:
        self.device, self.level = device, level
        self.first = False
        self._simulator = Simulator(root)
        self._libraries = [ctypes.CDLL(str(path)) for path in Path(root).glob("lib64/*.so")]
        self._context, self._stream = c_void_p(), c_void_p()
        self._thread = threading.local()
        self._references: list[int] = []

    def _find(self, name: str):
        return next((lib[name] for lib in self._libraries if hasattr(lib, name)), None)

    def _call(self, name: str, *arguments: object, tolerated: int = 0) -> int:
        status = self._find(name)(*arguments)
        if status not in (0, tolerated):
            raise RuntimeError(f"the other user's {name} gave {status}")
        return status

    def _set_device(self) -> None:
        if getattr(self._thread, "device", None) != self.device:
            self._call("aclrtSetDevice", self.device)
            self._references.append(self.device)
            self._thread.device = self.device

    def start(self) -> "OtherUser":
        self.first = self._call("aclInit", None, tolerated=_REPEAT_INITIALIZE) == 0
        self._set_device()
        self._call("aclrtGetCurrentContext", byref(self._context))
        self._call("aclrtCreateStream", byref(self._stream))
        return self

    def run(self) -> int:
        """Runs one operator in whatever context the thread is left with, and returns its device."""
        self._set_device()
        if self._find("aclrtSetSysParamOpt"):
            self._call("aclrtSetSysParamOpt", _DETERMINISTIC, c_int64(self.level))
        self._call("aclrtCtxSetSysParamOpt", _DETERMINISTIC, c_int64(self.level))
        # Its own stream would be refused in a stranger's context, which hides where the work goes.
        at_home = self._simulator.current_context == self._context.value
        self._zero_a_buffer(self._stream if at_home else None)
        return self._simulator.current_device

    def _zero_a_buffer(self, stream: c_void_p | None) -> None:
        data, size, executor = c_void_p(), c_uint64(), c_void_p()
        dims, rank = byref(c_int64(8)), c_uint64(1)
        create = self._find("aclCreateTensor")
        create.restype = c_void_p
        with contextlib.ExitStack() as cleanup:
            self._call("aclrtMalloc", byref(data), c_uint64(32), 0)
            cleanup.callback(self._call, "aclrtFree", data)
            tensor = c_void_p(create(dims, rank, _FLOAT32, None, c_int64(0), _ND, dims, rank, data))
            cleanup.callback(self._call, "aclDestroyTensor", tensor)
            self._call("aclnnInplaceZeroGetWorkspaceSize", tensor, byref(size), byref(executor))
            self._call("aclnnInplaceZero", None, size, executor, stream)
            self._call("aclrtSynchronizeStream", stream)

    def state(self) -> State:
        """What another library must leave as it was. Asking makes no CANN call."""
        simulator = self._simulator
        return State(
            simulator.current_context,
            simulator.current_device,
            simulator.process_flag,
            simulator.context_flag(self._context.value),
        )

    def stop(self) -> None:
        """A user that was not first never finalizes, so from 8.5 on its count stays."""
        self._call("aclrtSetCurrentContext", self._context)
        self._call("aclrtDestroyStream", self._stream)
        while self._references:
            self._call("aclrtResetDevice", self._references.pop())
        self._thread = threading.local()
        if self.first and self._find("aclFinalizeReference"):
            self._call("aclFinalizeReference", byref(c_uint64()))
        elif self.first:
            self._call("aclFinalize")
