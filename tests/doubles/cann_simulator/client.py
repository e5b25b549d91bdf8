"""A bare ctypes caller of the simulated libraries, for the simulator's own tests."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

from ._build import LAYOUTS

# fmt: off
_DTYPES = {
    np.float32: 0, np.float16: 1, np.int8: 2, np.int32: 3, np.uint8: 4, np.int16: 6, np.uint16: 7,
    np.uint32: 8, np.int64: 9, np.uint64: 10, np.float64: 11, np.bool_: 12, np.complex64: 16,
    np.complex128: 17, ml_dtypes.bfloat16: 27,
}
# fmt: on
TO_DEVICE, TO_HOST = 1, 2


def _argument(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.ctypes
    return ctypes.c_int64(value) if isinstance(value, int) else value


class Client:
    """Every CANN function is a method that takes integers, None and NumPy arrays."""

    def __init__(self, root: Path, layout: str = "9.0") -> None:
        self._functions = {
            name: ctypes.CDLL(str(root / "lib64" / library))[name]
            for library, names in LAYOUTS[layout].items()
            for name in names
        }
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}
        self.aclInit(None)
        self.aclrtSetDevice(0)

    def __getattr__(self, name: str) -> Callable:
        function = self._functions[name]
        if name.startswith("aclCreate"):
            function.restype = ctypes.c_void_p
        elif name in ("aclGetRecentErrMsg", "aclrtGetSocName"):
            function.restype = ctypes.c_char_p
        return lambda *arguments: function(*map(_argument, arguments))

    def make(self, function: str, *arguments: int) -> int:
        """Returns what `function` writes through its first argument."""
        result = np.zeros(1, np.int64)
        assert getattr(self, function)(result, *arguments) == 0
        return result.item()

    def view(self, address: int, dtype, shape, strides=None, offset=0, stored=None) -> int:
        dims, storage = np.array(shape, np.int64), np.array(stored or shape, np.int64)
        strides = None if strides is None else np.array(strides, np.int64)
        code = _DTYPES[np.dtype(dtype).type]
        return self.aclCreateTensor(
            dims, dims.size, code, strides, offset, 2, storage, storage.size, address
        )

    def tensor(self, values, dtype=None) -> int:
        host = np.array(values, dtype, order="C")
        address = self.make("aclrtMalloc", host.nbytes or 1, 0)
        assert self.aclrtMemcpy(address, host.nbytes, host, host.nbytes, TO_DEVICE) == 0
        handle = self.view(address, host.dtype, host.shape)
        self._arrays[handle] = address, host
        return handle

    def tensor_list(self, *tensors: int) -> int:
        return self.aclCreateTensorList(np.array(tensors), len(tensors))

    def scalar(self, value: float) -> int:
        return self.aclCreateScalar(np.array(value, np.float64), _DTYPES[np.float64])

    def address(self, tensor: int) -> int:
        return self._arrays[tensor][0]

    def read(self, tensor: int) -> np.ndarray:
        address, like = self._arrays[tensor]
        host = np.empty_like(like)
        assert self.aclrtMemcpy(host, host.nbytes, address, host.nbytes, TO_HOST) == 0
        return host

    def plan(self, op: str, *arguments: int | None) -> tuple[int, int, int]:
        """Phase 1: the status, the workspace size and the executor."""
        size, executor = np.zeros(1, np.int64), np.zeros(1, np.int64)
        status = getattr(self, f"aclnn{op}GetWorkspaceSize")(*arguments, size, executor)
        return status, size.item(), executor.item()

    def launch(self, op: str, *arguments: int | None) -> int:
        """Both phases, on the default stream. Returns the first status that is not 0."""
        status, size, executor = self.plan(op, *arguments)
        workspace = self.make("aclrtMalloc", size, 0) if size else None
        return status or getattr(self, f"aclnn{op}")(workspace, size, executor, None)

    def run(self, op: str, *arguments: int | None) -> int:
        return self.launch(op, *arguments) or self.aclrtSynchronizeStream(None)
