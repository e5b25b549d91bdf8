"""A simulator of each layout, and a client of it."""

import pytest

from doubles.cann_simulator import (
    LAYOUTS,
    Simulator,
    build,
)
from doubles.cann_simulator.client import Client


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {layout: build(tmp_path_factory.mktemp("cann"), layout) for layout in LAYOUTS}


@pytest.fixture
def layout():
    return "9.0"


@pytest.fixture
def root(roots, layout):
    return roots[layout]


@pytest.fixture
def sim(root):
    simulator = Simulator(root)
    simulator.clear()
    with simulator.settings(chip="Ascend910B2", device_count=1, memory_limit=2**30):
        yield simulator


@pytest.fixture
def acl(root, layout, sim):
    client = Client(root, layout)
    if layout != "8.1":
        client.aclrtSetSysParamOpt(0, 0)
    yield client
    client.aclFinalize()
    assert sim.violations == []
