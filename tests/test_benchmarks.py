"""The GPU suite of `python -m benchmarks`, as far as it runs without a GPU."""

import dataclasses
import importlib
import sys

import pytest


@pytest.fixture
def command(monkeypatch, tmp_path):
    """The module behind the command, with an empty folder to run in."""
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("benchmarks.__main__")


@pytest.mark.parametrize(
    "case",
    [
        "embedding grad 4M x 32, 1M ids, Zipf, bfloat16",
        "embedding_bag with grad, max 4M x 128, 65,536 bags of 16, Zipf, bfloat16",
        "row-wise Adagrad step 4M x 64, 65,536 bags of 16, Zipf",
    ],
)
def test_dry_run_checks_a_case_and_writes_nothing(command, case, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "gpu", "--dry-run", "-k", case])
    assert command.main() == 0
    printed = capsys.readouterr().out
    assert f"{case}: ok" in printed and "left out JAX" not in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_dry_run_fails_on_a_wrong_result(command, factor, capsys):
    case = command.suites.GPU["embedding 4M x 32, 1M ids, bfloat16"]

    def wrong(*args):
        work = case.build(*args)
        return dataclasses.replace(work, ours=lambda *a, **k: work.ours(*a, **k) * factor)

    assert command.gpu.dry_run({"wrong": dataclasses.replace(case, build=wrong)}) == 1
    assert "jax_aclnn (default) is off by" in capsys.readouterr().err


def test_targets_compare_with_the_right_peers(command):
    peers = command.peers

    def row(atomic, deterministic):
        times = {peers.OURS: 1, peers.RAISING: 0.1, peers.JAX: 100, peers.TORCH: atomic}
        times[peers.DETERMINISTIC[peers.JAX]] = deterministic
        libraries = {name: {"ms": ms} for name, ms in times.items()}
        return {"case": str(atomic), "group": "sum", "libraries": libraries}

    lines = command.report.targets.lines([row(0.5, 2), row(16, 8), {"kind": "failure"}])
    figures = [(line["Geometric mean"], line["Met"]) for line in lines]
    assert figures == [("2.00x", "yes"), ("4.00x", "yes"), ("2.83x", "NO")]
