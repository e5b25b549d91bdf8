"""Sharing a process with another user of CANN, such as torch_npu."""

import json
import threading

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from doubles import cann_simulator
from processes import finish, start

from .programs import PROGRAMS


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("device", [0, 1], ids=["our device", "another"])
def test_it_finds_its_context_and_its_flags_as_it_left_them(simulator, other_user, device, level):
    with simulator.settings(device_count=2):
        other = other_user(device=device, level=level)
        for program in PROGRAMS.values():
            assert other.run() == device
            before = other.state()
            program.check()
            assert other.state() == before
        assert simulator.unordered_sums == 0
        other.stop()


def test_no_thread_of_the_program_is_given_a_context(simulator):
    for program in PROGRAMS.values():
        program.check()
    # On this thread XLA runs small programs, and on its pool large ones.
    jax.block_until_ready(jax.jit(lambda x: ja.embedding(x @ x, [0]))(np.ones((512, 512))))
    (ours,) = simulator.threads_with_context
    assert ours != threading.get_native_id()


WHOLE_LIFE = """
import atexit, os, warnings, jax_aclnn as ja
from doubles import cann_simulator
from ascend.programs import PROGRAMS

other = cann_simulator.OtherUser({root!r})
atexit.register(other.stop)
if {other_is_first}:
    other.start()
with ja.backend("ascend"), warnings.catch_warnings(record=True) as caught:
    PROGRAMS["aclnnEmbeddingBag"].check()
    if not {other_is_first}:
        other.start()
    other.run()
    before = other.state()
    PROGRAMS["aclnnIndexAdd"].check()
assert other.state() == before and other.first == {other_is_first}
assert cann_simulator.Simulator({root!r}).unordered_sums == 0
if not (child := os.fork()):
    os._exit("after a fork" not in ja.info()["ascend"]["why"])
assert os.waitpid(child, 0)[1] == 0
print(*(warning.message for warning in caught))
"""


@pytest.mark.parametrize("other_is_first", [False, True])
@pytest.mark.parametrize("version", ["8.1", "8.5"])
def test_the_process_ends_with_cann_finalized(simulated_cann, tmp_path, version, other_is_first):
    root, report = str(cann_simulator.build(tmp_path / "cann", version)), tmp_path / "report.json"
    code = WHOLE_LIFE.format(root=root, other_is_first=other_is_first)
    process = start("-c", code, ASCEND_HOME_PATH=root, CANN_SIMULATOR_EXIT_REPORT=str(report))
    [(warned, errors)] = finish(process)
    assert "Traceback" not in errors
    assert ("has no aclnnEmbeddingBag" in warned) == (version == "8.1")
    # A user that came second never finalizes, and 8.5 goes on counting it.
    left = int(version == "8.5" and not other_is_first)
    assert json.loads(report.read_text()) == {
        "init_count": left,
        "violations": [],
        "live_handles": {},
    }
