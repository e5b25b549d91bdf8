"""Runs each file of `four_devices/` in another process, which has four host devices.

To run them directly: JAX_NUM_CPU_DEVICES=4 python -m pytest tests/sharding/four_devices
"""

from pathlib import Path

import pytest

from processes import QUICK_COMPILES, SEARCH_PATH, TESTS, finish, platforms_for, start

FILES = sorted(Path(__file__).with_name("four_devices").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_four_devices(file):
    settings = QUICK_COMPILES | {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_PLATFORMS": platforms_for(file.stem),
    }
    path = [*SEARCH_PATH, TESTS.parent]  # For benchmarks.exchange.
    finish(start("-m", "pytest", "-v", "-p", "no:cacheprovider", file, path=path, **settings))
