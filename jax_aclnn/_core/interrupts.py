"""Holds back Ctrl-C while the only copy of a model is on its way through a donating call."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


def interrupt_now() -> None:
    signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def uninterrupted(deliver: Callable[[], None] = interrupt_now) -> Iterator[None]:
    """Runs the block to its end, and then calls `deliver` if Ctrl-C was pressed meanwhile."""
    # Python runs handlers on the main thread only, and cannot restore one that it did not install.
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            deliver()
