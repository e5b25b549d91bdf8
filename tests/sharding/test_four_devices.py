"""Runs each file of `four_devices/` in a process of its own, which has four host devices.

To run them directly: JAX_NUM_CPU_DEVICES=4 python -m pytest tests/sharding/four_devices
"""

from pathlib import Path

import pytest

from sharding.children import finish, start

FILES = sorted(Path(__file__).with_name("four_devices").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_four_devices(file):
    finish(start("-m", "pytest", "-q", "-p", "no:cacheprovider", file, JAX_NUM_CPU_DEVICES="4"))
