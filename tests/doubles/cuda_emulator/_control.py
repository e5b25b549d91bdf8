"""Reads and steers the copy of the emulator that this process has loaded."""

import ctypes
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import jax

from ._build import kernel_recipe

_MOST_DEVICES = 8


class _Switches(ctypes.Structure):
    _fields_ = (
        ("misaligned", ctypes.c_uint),
        ("device", ctypes.c_int),
        ("device_count", ctypes.c_int),
        ("ignores_aliases", ctypes.c_int),
        ("has_collectives", ctypes.c_int),
        ("builds_at_once", ctypes.c_int),
        ("architectures", ctypes.c_int * _MOST_DEVICES),
        ("compiler_architectures", ctypes.c_int * 32),
    )


def _pointer_in(capsule) -> ctypes.c_void_p:
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return ctypes.c_void_p(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


class Emulator:
    """The controls of one built library. Change them only while no handler is running."""

    def __init__(self, library: str | Path, cache_folder: str | Path) -> None:
        self.library = Path(library).resolve()
        self._core = core = ctypes.CDLL(str(self.library))
        core.emulator_open.restype = ctypes.POINTER(_Switches)
        core.emulator_report.restype = ctypes.c_char_p
        core.emulator_bridge.restype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        command, name = kernel_recipe()
        cache = Path(cache_folder).resolve() / name
        cache.mkdir(parents=True, exist_ok=True)
        self._switches = core.emulator_open(bytes(cache), command.encode()).contents

    def bridge(self, stages):
        """A handler for the CPU platform that calls this one, which is for CUDA.

        It is a capsule, or a dict of them for the stages "execute" and "initialize".
        """
        stages = stages if isinstance(stages, dict) else {"execute": stages}
        initialize = _pointer_in(stages["initialize"]) if "initialize" in stages else None
        handler = self._core.emulator_bridge(_pointer_in(stages["execute"]), initialize)
        if not handler:
            raise RuntimeError("the emulator has no slot left for another handler")
        return jax.ffi.pycapsule(handler)

    def clear(self) -> None:
        """Resets the records, failures, switches and seed. cuInit and the modules stay."""
        self._core.emulator_clear()

    def fail(self, entry_point: str, code: int) -> None:
        """The next call of `entry_point` returns `code`, and has no effect unless it is a pop."""
        if not hasattr(self._core, entry_point):
            raise ValueError(f"the emulator has no entry point {entry_point!r}")
        self._core.emulator_fail(entry_point.encode(), code)

    def _report(self) -> list[str]:
        return self._core.emulator_report().decode(errors="replace").split("\f")

    @property
    def violations(self) -> list[str]:
        return self._report()[:-1]

    @property
    def calls(self) -> Counter[str]:
        rows = map(str.split, self._report()[-1].splitlines())
        return Counter({name: int(count) for name, count in rows})

    @property
    def kernels_launched(self) -> set[str]:
        """A name for each different source."""
        return {name for name in self.calls if name.endswith(".so")}

    def misalign(self, positions: Iterable[int] = range(32)) -> None:
        """Aligns these buffers of each call only to their elements. Results follow operands."""
        self._switches.misaligned = sum(1 << position for position in positions)

    def build_at_once(self) -> None:
        """Lets NVRTC report a program's errors, which otherwise wait for its first launch."""
        self._switches.builds_at_once = True

    @property
    def device(self) -> int:
        """The device whose stream the handlers get."""
        return self._switches.device

    @device.setter
    def device(self, device: int) -> None:
        if not 0 <= device < self._switches.device_count:
            raise ValueError(f"the emulator has no device {device}")
        self._switches.device = device

    def ignore_aliases(self) -> None:
        """Gives each result memory of its own, as XLA's dynamic-slice fusion has done."""
        self._switches.ignores_aliases = True

    def rule_out_collectives(self) -> None:
        """Allows loading in the execute stage, which is safe if no other GPU is waiting."""
        self._switches.has_collectives = False

    def set_device_count(self, count: int) -> None:
        """2 by default. With 0, cuInit gives CUDA_ERROR_NO_DEVICE."""
        if not 0 <= count <= _MOST_DEVICES:
            raise ValueError(f"the emulator has at most {_MOST_DEVICES} devices")
        self._switches.device_count = count

    def set_architecture(self, device: int, architecture: int) -> None:
        """80 by default. Modules that are already loaded keep working."""
        self._switches.architectures[device] = architecture

    def set_compiler_architectures(self, architectures: list[int]) -> None:
        """75, 80, 86, 89, 90, 100 and 120 by default."""
        self._switches.compiler_architectures = (*sorted(architectures), 0)
