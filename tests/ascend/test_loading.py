"""Finding CANN and a device, and the errors when either is missing."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jax_aclnn as ja
from doubles import cann_simulator
from helpers import W, i32, refused
from jax_aclnn import _native

from .programs import PROGRAMS

SCRIPT = Path(__file__).with_name("try_roots.py").read_text()


def reports_of_a_new_process(roots):
    command = [sys.executable, "-c", SCRIPT, json.dumps(roots, default=str)]
    return json.loads(subprocess.check_output(command, timeout=120))


@pytest.fixture(scope="module")
def reports(simulated_cann, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roots")
    roots = {
        "unset": "",
        "empty": folder,
        "no kernels": cann_simulator.build(folder / "bare"),
        "no symbol": cann_simulator.build(folder / "partial", missing="aclnnGather"),
        "8.1": cann_simulator.build(folder / "old", "8.1"),
    }
    (roots["no kernels"] / "lib64/libopapi_nn.so").unlink()
    return reports_of_a_new_process(roots)


@pytest.mark.parametrize(
    ("case", "missing"),
    [
        ("unset", "ASCEND_HOME_PATH is not set"),
        ("empty", r"neither \S+/libacl_rt.so nor \S+/libascendcl.so exists"),
        ("no kernels", r"libopapi_nn.so could not be loaded \(.*No such file"),
        ("no symbol", r"libopapi_nn.so has no aclnnGather\b"),
    ],
)
def test_without_cann_the_error_says_what_is_missing_and_the_cpu_works(reports, case, missing):
    report = reports[case]
    assert report["status"] == "unavailable"
    assert re.search(f"^CANN.*{missing}.*Install CANN.*set_env.sh", report["why"])
    assert report["error"].startswith("lerp_inplace: ") and report["why"] in report["error"]
    assert report["on_cpu"] == [2, 1]  # Read from the array that the failed call was to consume.


def test_the_layout_of_cann_8_1_loads_even_after_others_failed(reports):
    assert reports["8.1"]["status"] == "available" and reports["8.1"]["result"] == [2.75, 2]


def test_a_failed_start_is_tried_again(simulator, monkeypatch):
    monkeypatch.setenv("CANN_SIMULATOR_FAIL", "aclInit")
    first, second = reports_of_a_new_process(dict.fromkeys("ab", simulator.root)).values()
    assert "aclInit failed with ACL_ERROR_RT_DRV_INTERNAL_ERROR" in first["error"]
    assert second["result"] == [2.75, 2]


def test_info_names_the_device_without_starting_cann(simulator):
    why = f"device 0 of 1 (Ascend910B2), with CANN at {simulator.root}"
    assert ja.info()["ascend"] == {"status": "available", "why": why}
    assert set(simulator.calls) == {"aclrtGetDeviceCount", "aclrtGetSocName"}


def assert_unavailable(*patterns):
    report = ja.info()["ascend"]
    assert report["status"] == "unavailable"
    with refused("embedding", re.escape(report["why"]), *patterns, error=RuntimeError):
        jax.jit(lambda table: ja.embedding(table, i32([0])))(W)
    with ja.backend("cpu"):
        PROGRAMS["aclnnEmbedding"].check()


def test_no_device(simulator):
    with simulator.settings(device_count=0):
        assert_unavailable("CANN .* finds no Ascend device", "npu-smi info")
    PROGRAMS["aclnnEmbedding"].check()


def test_no_driver(simulator):
    simulator.fail("aclrtGetDeviceCount", repeat=True)
    assert_unavailable("CANN's aclrtGetDeviceCount failed", "npu-smi info")


def test_the_environment_picks_the_device(simulator, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_ASCEND_DEVICE", "2")
    with simulator.settings(device_count=3):
        PROGRAMS["aclnnEmbedding"].check()
        assert simulator.devices_in_use == {2}
        assert ja.info()["ascend"]["why"].startswith("device 2 of 3")
        _native.close_ascend()


@pytest.mark.parametrize("setting", ["1", "-1", "0,1", "npu", "99999999999"])
def test_a_device_that_does_not_exist(simulator, monkeypatch, setting):
    monkeypatch.setenv("JAX_ACLNN_ASCEND_DEVICE", setting)
    assert_unavailable(f"JAX_ACLNN_ASCEND_DEVICE: .* from 0 to 0, got '{setting}'")
