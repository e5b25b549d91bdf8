"""Holds back Ctrl-C while the only copy of a model is on its way through a donating call."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# This is long enough for a caller to assign its results, and too short for a person to notice.
_POSTPONED_SECONDS = 0.05

_postponed: list[threading.Timer] = []


def interrupt_now() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def postpone() -> None:
    """Repeats Ctrl-C in a moment, or sooner if someone calls `deliver_postponed`."""
    timer = threading.Timer(_POSTPONED_SECONDS, deliver_postponed)
    _postponed.append(timer)
    timer.start()


def deliver_postponed() -> None:
    if _postponed:
        with contextlib.suppress(IndexError):  # The timer may have been quicker.
            _postponed.pop().cancel()
            interrupt_now()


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
