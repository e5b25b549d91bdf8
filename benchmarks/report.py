"""Progress lines and Markdown tables. `runs` maps each setting's name to its worker's results."""

import statistics
from collections.abc import Callable
from typing import Any

from . import peers, targets
from .measure import Row

Runs = dict[str, dict[str, Any]]
Cells = dict[str, str]

LIBRARIES = (peers.DENSE, *peers.RIVALS, peers.UNQUANTIZED, peers.OURS, peers.RAISING)
SMALL_PAGES = "default, no huge pages"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _speed(row: Row) -> Cells:
    times = row["libraries"]
    cells = {}
    for library in LIBRARIES:
        text = ""
        if timing := times.get(library):
            text = _number(timing["ms"]) + ("†" if timing["inexact"] else "")
            if library != peers.OURS and len(times) > 2:
                text += f" ({timing['ms'] / times[peers.OURS]['ms']:.1f}x)"
        cells[library] = text
    return cells | {
        "Ratio": f"{row['ratio']:.2f}",
        "Spread": f"{max(timing['spread'] for timing in times.values()):.0%}",
        "Bandwidth": f"{row['bandwidth_share']:.0%}" if row["bandwidth_share"] else "",
        "JAX spelling": f"`{times[peers.JAX]['spelling']}`" if peers.JAX in times else "",
        "XLA's temporaries": _temporaries(row),
        "Left out": "; ".join(row.get("left_out", ())),
    }


def _temporaries(row: Row) -> str:
    if "temporary_bytes" not in row:
        return ""
    theirs, ours = (row["temporary_bytes"][name] / 2**20 for name in (peers.JAX, peers.OURS))
    return f"{ours:.1f} MiB, JAX {theirs:.1f}" + (f" ({theirs / ours:.1f}x)" if ours else "")


def _growth(row: Row) -> Cells:
    return {
        "Time": _number(row["small"]["ms"]),
        "Time when grown": _number(row["large"]["ms"]),
        "Growth": f"{row['ratio']:.2f}",
        "Spread": f"{max(row[size]['spread'] for size in ('small', 'large')):.0%}",
    }


def _memory(row: Row) -> Cells:
    sizes = {"Result": row["result_bytes"]} | {k: row["peak_bytes"].get(k) for k in LIBRARIES}
    return {name: "" if size is None else f"{size / 2**20:.1f}" for name, size in sizes.items()}


def _threads(row: Row) -> Cells:
    projected = {f"Projected, {n}": f"{gain:.1f}x" for n, gain in row["projected"].items()}
    return {"Measured": _number(row["ms"]), **projected}


# For each kind of row: its cells, and the note under its table.
KINDS: dict[str, tuple[Callable[[Row], Cells], str]] = {
    "speed": (
        _speed,
        "Times are medians in ms. Ratio is the fastest peer's time over jax_aclnn's, dense optax "
        "aside. Spread is the widest interquartile range of a contender's rounds. Bandwidth is "
        "jax_aclnn's share of a {copy} copy's; data in the cache can pass 100%. † marks a peer "
        "whose result is off by more than one rounding.",
    ),
    "growth": (
        _growth,
        "Times are jax_aclnn's medians in ms. Growth includes the cost of outgrowing the cache "
        "and, under the default allocator, of a result too large for its pages to be reused.",
    ),
    "cost": (
        lambda row: {
            "Without": _number(row["ms"][0]),
            "With": _number(row["ms"][1]),
            "Times as long": f"{row['ratio']:.3f}",
            "Temporaries, MiB": " to ".join(f"{n / 2**20:.1f}" for n in row.get("temporaries", ())),
        },
        "Times are medians in ms. Times as long is the median of the rounds' own ratios.",
    ),
    "interrupts": (
        lambda row: {name: f"{n} of {row['count']}" for name, n in row["whole"].items()},
        "How many interrupts left the model whole.",
    ),
    "memory": (_memory, "Peak resident memory that one call adds, result included, in MiB."),
    "threads": (
        _threads,
        "Measured is a median in ms, with the warm allocator. The other columns are projections, "
        "not timings: the speed-up over one thread on that many imaginary ones, with free wake-ups "
        "and unlimited bandwidth. Whatever XLA itself runs counts as serial.",
    ),
    "compile": (
        lambda row: {"Seconds": _number(row["seconds"])},
        "One tracing, lowering and compilation.",
    ),
    "misses": (
        lambda row: {
            "Misses over an exact LRU's": f"{row['ours'] / row['exact']:.4f}",
            "Bytes for each id": f"{row['bytes']:.1f}",
        },
        "Misses are counted once the map is full.",
    ),
    "failure": (
        lambda row: {"FAILED": row["error"].splitlines()[0]},
        "These cases gave no figure.",
    ),
}


def progress(row: Row) -> str:
    cells = KINDS[row["kind"]][0](row)
    figures = "  ".join(f"{name} {text}" for name, text in cells.items() if text)
    return f"{row['case']:<54} {figures}" + "  (machine busy)" * row["disturbed"]


def summary(rows: list[Row]) -> dict[str, Any] | None:
    ratios = {row["case"]: row["ratio"] for row in rows if row["kind"] == "speed"}
    if not ratios:
        return None
    worst = min(ratios, key=ratios.__getitem__)
    return {
        "geometric_mean": statistics.geometric_mean(ratios.values()),
        "worst_ratio": ratios[worst],
        "worst_case": worst,
        "cases": len(ratios),
    }


def headline(run: dict[str, Any]) -> str:
    if not run["summary"]:
        return ""
    return (
        "Geometric mean {geometric_mean:.2f} over {cases} cases; worst {worst_ratio:.2f} "
        "({worst_case}). {kind} copy: {copy:.1f} GB/s. Rounds: {rounds}."
    ).format(
        **run["summary"],
        kind=_copy_kind(run).capitalize(),
        copy=run["copy_gb_per_s"],
        rounds=run["rounds"],
    )


def goals(run: dict[str, Any]) -> str:
    """The table of the targets that the run's cases bear on, if there are any."""
    lines = targets.lines(run["rows"])
    return _table(lines) if lines else ""


def hardware(machine: dict[str, Any]) -> str:
    return machine.get("gpu") or f"{machine['cpu']}, {machine['cores']} cores"


def markdown(suite: str, runs: Runs) -> str:
    machine = next(iter(runs.values()))["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"## {suite}", f"{hardware(machine)}; {versions}."]
    if machine["absent_peers"]:
        parts.append(f"Not installed, so not compared: {', '.join(machine['absent_peers'])}.")
    if len(runs) > 1 and all(run["summary"] for run in runs.values()):
        parts += ["### Ratios to the fastest peer", _table(_side_by_side(runs))]
    for setting, run in runs.items():
        parts += [f"### Setting: {setting}", *run.get("notes", ()), headline(run), goals(run)]
        if disturbed := sum(row["disturbed"] for row in run["rows"]):
            parts.append(f"**Other processes were busy during {disturbed} of these cases.**")
        for kind, (cells, note) in KINDS.items():
            if rows := [row for row in run["rows"] if row["kind"] == kind]:
                table = _table([{"Case": row["case"], **cells(row)} for row in rows])
                parts += [table, note.format(copy=_copy_kind(run))]
    return "\n\n".join(filter(None, parts)) + "\n"


def by_case(runs: Runs, kind: str) -> dict[str, dict[str, Row]]:
    """The rows of one kind, by case and then by setting."""
    cases: dict[str, dict[str, Row]] = {}
    for setting, run in runs.items():
        for row in run["rows"]:
            if row["kind"] == kind:
                cases.setdefault(row["case"], {})[setting] = row
    return cases


def _copy_kind(run: dict[str, Any]) -> str:
    return "device" if "gpu" in run["machine"] else "threaded"


def _side_by_side(runs: Runs) -> list[Cells]:
    lines = []
    for case, rows in by_case(runs, "speed").items():
        lines.append({"Case": case} | {name: f"{row['ratio']:.2f}" for name, row in rows.items()})
        if rows.keys() >= {"default", SMALL_PAGES}:
            small, huge = (rows[k]["libraries"][peers.OURS]["ms"] for k in (SMALL_PAGES, "default"))
            lines[-1]["Our gain from huge pages"] = f"{small / huge:.2f}"
    for label, key in (("**Geometric mean**", "geometric_mean"), ("**Worst**", "worst_ratio")):
        lines.append({"Case": label} | {k: f"{run['summary'][key]:.2f}" for k, run in runs.items()})
    return lines


def _table(lines: list[Cells]) -> str:
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if any(line.get(name) for line in lines)]
    body = [[line.get(name) or "-" for name in columns] for line in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *body))
