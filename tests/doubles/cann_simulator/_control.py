"""Reads and steers the copy of the simulator that this process has loaded from a root."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ._build import CORE, FUNCTIONS


class Simulator:
    """The controls of one built root. It may be made before or after the libraries are loaded."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).resolve()
        self._core = ctypes.CDLL(str(self.root / CORE))
        self._core.cannsim_report.restype = ctypes.c_char_p

    def _report(self, topic: str) -> str:
        return self._core.cannsim_report(topic.encode()).decode()

    def _numbers(self, topic: str = "numbers") -> Counter[str]:
        rows = map(str.split, self._report(topic).splitlines())
        return Counter({name: int(value) for name, value in rows if int(value)})

    def _configure(self, **settings: str | int) -> None:
        for name, value in settings.items():
            self._core.cannsim_configure(name.upper().encode(), str(value).encode())

    @contextlib.contextmanager
    def settings(self, **settings: str | int) -> Iterator[None]:
        """Sets `chip`, `device_count` or `memory_limit` for the length of a `with` block."""
        numbers = self._numbers()
        current = {name: numbers[name] for name in ("device_count", "memory_limit")}
        previous = {name: {"chip": self.chip, **current}[name] for name in settings}
        self._configure(**settings)
        try:
            yield
        finally:
            self._configure(**previous)

    def fail(
        self, function: str = "", *, nth: int = 1, status: int = 0, repeat: bool = False
    ) -> None:
        """Fails the `nth` call from now of `function`, or of any function if none is named.

        `status` defaults to one that is typical of the function. With `repeat`, the later
        matching calls fail too, until `clear`. Several failures can be pending at once.
        """
        if function and function not in FUNCTIONS:
            raise ValueError(f"the simulator has no function {function!r}")
        self._configure(fail=f"{function}:{nth}:{status}:{int(repeat)}")

    def clear(self) -> None:
        """Forgets the records and pending failures. Handles, flags and faults stay."""
        self._core.cannsim_clear()

    @property
    def chip(self) -> str:
        return self._report("chip")

    @property
    def calls(self) -> list[str]:
        """The name of every call, failed ones too, in order."""
        return self._report("log").split()

    @property
    def counts(self) -> Counter[str]:
        return self._numbers("counts")

    @property
    def violations(self) -> list[str]:
        """One "function: what was wrong" for each misuse."""
        return self._report("violations").splitlines()

    @property
    def live_handles(self) -> Counter[str]:
        """The kinds that have live handles. Default contexts and streams are not counted."""
        return self._numbers("handles")

    @property
    def devices_in_use(self) -> set[int]:
        """The devices that have a context."""
        return set(map(int, self._report("devices").split()))

    @property
    def device_bytes(self) -> int:
        """The sizes that live `aclrtMalloc` calls asked for, summed."""
        return self._numbers()["device_bytes"]

    @property
    def peak_device_bytes(self) -> int:
        return self._numbers()["peak_device_bytes"]

    @property
    def queued(self) -> int:
        """The ops, copies and fills that wait for a synchronise."""
        return self._numbers()["queued"]

    @property
    def pending_failures(self) -> int:
        return self._numbers()["pending_failures"]

    @property
    def init_count(self) -> int:
        return self._numbers()["init_count"]

    @property
    def unordered_sums(self) -> int:
        """The launches that took a kernel which adds in no fixed order."""
        return self._numbers()["unordered_sums"]

    @property
    def scatter_scans(self) -> int:
        """The ids that A2's scatter kernel read: each once per 1024 elements of its line."""
        return self._numbers()["scatter_scans"]

    @property
    def bytes_to_device(self) -> int:
        return self._numbers()["bytes_to_device"]

    @property
    def bytes_to_host(self) -> int:
        return self._numbers()["bytes_to_host"]

    @property
    def flag_writes(self) -> list[tuple[str, int]]:
        """Each level of determinism that was written, after "process" or "context"."""
        rows = map(str.split, self._report("flag_writes").splitlines())
        return [(scope, int(value)) for scope, value in rows]

    @property
    def threads_with_context(self) -> set[int]:
        """The native ids of the threads on which a context was made current."""
        return set(map(int, self._report("threads").split()))

    @property
    def current_context(self) -> int | None:
        """The calling thread's, if it is live."""
        return self._numbers()["context"] or None

    @property
    def current_device(self) -> int | None:
        numbers = self._numbers()
        return numbers["device"] if numbers["context"] else None

    @property
    def process_flag(self) -> int:
        return self._numbers()["level"]

    def context_flag(self, context: int | None) -> int | None:
        """The level of determinism of `context`, if it is live."""
        levels = dict(map(str.split, self._report("levels").splitlines()))
        return int(levels[str(context)]) if str(context) in levels else None


def current_context(root: str | Path) -> int | None:
    """The calling thread's context, or None. Asking is not a call, and leaves no record."""
    return Simulator(root).current_context
