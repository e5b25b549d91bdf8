"""These tests always run on the Ascend back end. With CANN, those that need `simulator` skip."""

import ctypes

import pytest

import jax_aclnn as ja
from doubles.cann_simulator import OtherUser
from jax_aclnn import _native
from jax_aclnn._backends import ascend


@pytest.fixture(autouse=True)
def on_ascend(cann):
    ascend._warned.clear()
    with ja.backend("ascend"):
        yield


@pytest.fixture
def runtime(simulator):
    return ctypes.CDLL(str(simulator.root / "lib64/libacl_rt.so"))


@pytest.fixture
def lower_flag(runtime):
    """Turns the determinism of the process off again."""
    return lambda: runtime.aclrtSetSysParamOpt(0, ctypes.c_int64(0))


@pytest.fixture
def other_user(simulator, runtime, lower_flag):
    """Starts a second user of CANN, as torch_npu would be."""
    _native.open_ascend()  # So that it is never the first, and finalizes nothing.
    _native.close_ascend()
    yield lambda **options: OtherUser(simulator.root, **options).start()
    lower_flag()
    runtime.aclGetRecentErrMsg()  # That of its repeated aclInit.
