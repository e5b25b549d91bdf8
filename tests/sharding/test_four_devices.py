"""Runs `four_devices/` in another process, which has four host devices.

To run them directly: JAX_NUM_CPU_DEVICES=4 python -m pytest tests/sharding/four_devices
"""

from pathlib import Path

from processes import QUICK_COMPILES, SEARCH_PATH, TESTS, finish, start


def test_on_four_devices():
    settings = QUICK_COMPILES | {"JAX_NUM_CPU_DEVICES": "4"}
    path = [*SEARCH_PATH, TESTS.parent]  # For benchmarks.exchange.
    options = ["-v", "-p", "no:cacheprovider"]
    folder = Path(__file__).with_name("four_devices")
    finish(start("-m", "pytest", *options, folder, path=path, **settings))
