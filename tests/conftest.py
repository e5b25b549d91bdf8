"""Chooses the back ends that a test runs on, and turns on 64-bit types where it asks for them."""

import hypothesis
import jax
import pytest

import jax_aclnn as ja

pytest.register_assert_rewrite("helpers")

from helpers import PROMISES  # noqa: E402

MARKERS = [
    "also_auto: by default, run on the auto back end as well as on cpu and xla",
    "needs(promise): run only on back ends that make this helpers.Promise",
    "x64: run with JAX's 64-bit types on",
]

hypothesis.settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    # The fixtures hold only settings, which examples can share, and compiling is slow.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
# For a longer search: pytest --hypothesis-profile=thorough
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=200
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(PROMISES),
        help="back end to run the tests on; may be repeated (default: cpu and xla)",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    test = metafunc.definition
    default = ["cpu", "xla", "auto"] if test.get_closest_marker("also_auto") else ["cpu", "xla"]
    needed = {promise for marker in test.iter_markers("needs") for promise in marker.args}
    names = metafunc.config.getoption("backend") or default
    metafunc.parametrize("backend", [n for n in names if needed <= PROMISES[n]], indirect=True)


@pytest.fixture
def backend(request):
    """The name of the back end, which stays selected throughout the test."""
    with ja.backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def x64_where_marked(request):
    if request.node.get_closest_marker("x64"):
        with jax.enable_x64(True):
            yield
    else:
        yield
