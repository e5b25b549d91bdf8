"""The method. Each measurement returns a row for the report, whose "kind" picks its table.

Results are checked before anything is measured. A timed call includes waiting for its result and
freeing it, for every contender: JAX may free on another thread, so that cannot be left out alike.
"""

import contextlib
import dataclasses
import gc
import re
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import cores, peers
from .contenders import TOLERANCE, Contender, Contest, Workload, check

Row = dict[str, Any]

SPIN_SECONDS = 0.02  # PyTorch's threads spin after a call, and would slow the next contender.
LEAD_IN_BELOW_SECONDS = 0.05  # Shorter calls feel sleeping threads and another's cache contents.
CLEARLY_SLOWER = 1.3  # Than the same library's best spelling in the warm-up.
FINALISTS = 2  # Spellings of one library that are timed in every round, at most.
COPY_BYTES = 256 << 20  # Well beyond any last-level cache that a few cores can use.


@dataclasses.dataclass
class Method:
    rounds: int
    turn_seconds: float  # How long a contender repeats its call in each round.
    bandwidth: float  # Bytes read and written a second.


@dataclasses.dataclass
class _Entry:
    contender: Contender
    error: float
    warm_up: float
    rounds: list[float] = dataclasses.field(default_factory=list)
    # Under the default allocator, whether glibc reuses a result's pages varies from call to call.
    faults: list[float] = dataclasses.field(default_factory=list)

    def summary(self) -> Row:
        seconds = statistics.median(self.rounds)
        low, high = np.percentile(self.rounds, [25, 75])
        return {
            "spelling": self.contender.spelling,
            "ms": 1e3 * seconds,
            "spread": (high - low) / seconds,
            "rounds_ms": [1e3 * value for value in self.rounds],
            "page_faults_per_call": statistics.median(self.faults),
            "error": self.error,
            "inexact": self.error > TOLERANCE,
        }


def speed(contest: Contest, method: Method, errors: list[float] | None = None) -> Row:
    """Each library's time in its best spelling, and the fastest rival's over ours.

    A caller that has checked the contenders itself passes their `errors`.
    """
    entries = _warm_up(contest, contest.contenders, errors)
    finalists: dict[str, list[_Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.warm_up):
        kept = finalists.setdefault(entry.contender.library, [])
        if not kept or (len(kept) < FINALISTS and entry.warm_up < CLEARLY_SLOWER * kept[0].warm_up):
            kept.append(entry)
    _interleave([entry for kept in finalists.values() for entry in kept], method)

    best = {
        library: min((entry.summary() for entry in kept), key=lambda summary: summary["ms"])
        for library, kept in finalists.items()
    }
    ours, moved = best[peers.OURS]["ms"], contest.moved_bytes
    return {
        "kind": "speed",
        "libraries": best,
        "ratio": min(best[library]["ms"] for library in peers.RIVALS if library in best) / ours,
        "moved_bytes": moved,
        "bandwidth_share": moved and moved / method.bandwidth / (ours / 1e3),
        "warm_up_ms": {
            f"{e.contender.library}: {e.contender.spelling}": 1e3 * e.warm_up for e in entries
        },
    }


def growth(small: Contest, large: Contest, method: Method) -> Row:
    """Our time on the large contest over our time on the small one."""
    entries = [
        entry
        for contest in (small, large)
        for entry in _warm_up(contest, [c for c in contest.contenders if c.library == peers.OURS])
    ]
    _interleave(entries, method)
    before, after = (entry.summary() for entry in entries)
    return {"kind": "growth", "small": before, "large": after, "ratio": after["ms"] / before["ms"]}


def added_cost(
    plain: Callable[[], Any], changed: Callable[[], Any], method: Method, repeats: int = 1
) -> Row:
    """The median, over the rounds, of the time of `changed` over that of `plain`."""
    entries = [_Entry(Contender(peers.OURS, "", x, x, repeats), 0, 0) for x in (plain, changed)]
    plain(), changed()
    _interleave(entries, method)
    ratio = statistics.median(np.divide(entries[1].rounds, entries[0].rounds))
    return {"kind": "cost", "ms": [entry.summary()["ms"] for entry in entries], "ratio": ratio}


def peak_memory(contest: Contest) -> Row:
    """How far one call raises resident memory, result included, in each library's leanest spelling.

    Needs Linux, and an allocator that returns freed blocks at once. Memory that a library keeps
    from one call to the next is not counted.
    """
    peaks: dict[str, int] = {}
    for entry in _warm_up(contest, contest.contenders):
        time.sleep(SPIN_SECONDS)  # Lets other threads finish freeing.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _high_water_mark()
        result = entry.contender.call()
        peak = _high_water_mark() - before
        library = entry.contender.library
        peaks[library] = min(peak, peaks.get(library, peak))
        result_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(result))
        del result
    return {"kind": "memory", "peak_bytes": peaks, "result_bytes": result_bytes}


def temporary_bytes(work: Workload) -> dict[str, int]:
    """What XLA sets aside besides arguments and results, for us and for JAX's leanest spelling."""

    def size(function: Callable[..., Any]) -> int:
        return jax.jit(function).lower(*work.args).compile().memory_analysis().temp_size_in_bytes

    return {peers.OURS: size(work.ours), peers.JAX: min(map(size, work.jax.values()))}


def copy_bandwidth() -> float:
    """Bytes read and written a second by a copy on every core, between pages that exist."""
    threads = len(cores.AVAILABLE)
    sources, targets = (np.array_split(np.ones(COPY_BYTES, np.uint8), threads) for _ in range(2))
    with ThreadPoolExecutor(threads) as pool:
        times = _repeat(lambda: list(pool.map(np.copyto, targets, sources)), 0.2, at_least=5)
    return 2 * COPY_BYTES / statistics.median(times)


def _warm_up(
    contest: Contest, contenders: list[Contender], errors: list[float] | None = None
) -> list[_Entry]:
    if errors is None:
        expected = contest.expected()
        errors = [check(contender, expected) for contender in contenders]
        del expected
    time.sleep(SPIN_SECONDS)
    entries = []
    for contender, error in zip(contenders, errors, strict=True):
        with _turn(contender):
            times = _repeat(contender.call, 0.01, at_least=2)
        entries.append(_Entry(contender, error, min(times) / contender.repeats))
    return entries


def _interleave(entries: list[_Entry], method: Method) -> None:
    for round_number in range(method.rounds):
        first = round_number % len(entries)
        for entry in entries[first:] + entries[:first]:
            with _turn(entry.contender):
                if entry.warm_up < LEAD_IN_BELOW_SECONDS:
                    entry.contender.call()
                faults = _page_faults()
                times = _repeat(entry.contender.call, method.turn_seconds)
            entry.faults.append((_page_faults() - faults) / len(times))
            entry.rounds.append(statistics.median(times) / entry.contender.repeats)


def _repeat(call: Callable[[], Any], seconds: float, at_least: int = 1) -> list[float]:
    times: list[float] = []
    gc.disable()
    try:
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline or len(times) < at_least:
            call()
            times.append(time.perf_counter() - start)
    finally:
        gc.enable()
    return times


@contextlib.contextmanager
def _turn(contender: Contender) -> Iterator[None]:
    uses_openmp = contender.library in (peers.TORCH, peers.FBGEMM, peers.FAISS)
    if uses_openmp:
        cores.move_off_torch_workers()
    yield
    if uses_openmp:
        time.sleep(SPIN_SECONDS)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _high_water_mark() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
