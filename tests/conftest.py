"""Chooses the back ends that a test runs on, and turns on 64-bit types where it asks for them."""

import gc
import os
import signal
import sys
import warnings
from pathlib import Path

import hypothesis
import jax
import jaxlib
import numpy as np
import pytest

import jax_aclnn as ja
from doubles import cann_simulator, cuda_emulator
from jax_aclnn import _native
from jax_aclnn._backends import cuda, extension

pytest.register_assert_rewrite("helpers")

from helpers import PROMISES  # noqa: E402

# Most of the time goes on compiling tiny programs. `XLA_FLAGS= pytest` keeps XLA's defaults.
QUICK_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jaxlib.__version__.startswith("0.10."):  # XLA aborts on a flag that it no longer has.
    QUICK_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_FLAGS))
# For `sharding/four_devices/`. The other tests use the first device, and new processes get one.
jax.config.update("jax_num_cpu_devices", 4)
# Each line of a lowered program would otherwise carry frames of pytest's deep stack.
jax.config.update("jax_traceback_in_locations_limit", 0)
# In each new interpreter, OpenBLAS's threads would spin while they wait for work.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests start processes, which could not use a GPU whose memory this one had reserved.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# JAX's caches hold millions of objects, which the collector would keep walking through.
gc.set_threshold(100_000, 20, 100)

# For `benchmarks`. It comes last, so that the checkout does not hide the installed package.
sys.path.append(str(Path(__file__).parents[1]))

# An installation that is broken must fail the tests, and not be replaced by the simulator.
HAS_CANN = bool(os.environ.get("ASCEND_HOME_PATH")) or os.path.exists("/usr/local/Ascend")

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
    parser.addoption(
        "--chip",
        choices=list(cann_simulator.CHIPS),
        default="A2",
        help="the simulated Ascend chip (default: A2)",
    )
    parser.addoption(
        "--backend-only", action="store_true", help="leave out the tests that take no back end"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend_only"):
        config.hook.pytest_deselected(items=[i for i in items if "backend" not in i.fixturenames])
        items[:] = [item for item in items if "backend" in item.fixturenames]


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


def has_gpu():
    return jax.default_backend() == "gpu"


def pytest_report_header(config):
    def header(name, is_real, otherwise):
        chosen = name in (config.getoption("backend") or [])
        return [f"{name}: {ja.info()[name]['why'] if is_real() else otherwise}"] if chosen else []

    return [
        *header("cuda", has_gpu, "emulated on the host"),
        *header(
            "ascend", lambda: HAS_CANN, f"a simulated CANN runtime, as chip {config.option.chip}"
        ),
    ]


@pytest.fixture(scope="session")
def emulated_cuda(pytestconfig, tmp_path_factory):
    """Registers the real CUDA handlers for the CPU platform, behind the emulator."""
    if has_gpu() or sys.platform != "linux":
        pytest.skip("the emulator needs Linux, and JAX on the CPU")
    kernels = pytestconfig.rootpath / "build" / "cuda_emulator" / "kernels"
    emulator = cuda_emulator.Emulator(cuda_emulator.build(tmp_path_factory.mktemp("cuda")), kernels)
    handlers = _native.cuda_handlers()
    extension.register({name: emulator.bridge(each) for name, each in handlers.items()}, "cpu")
    _native.set_cuda_driver(str(emulator.library))
    _native.set_cuda_compiler(str(emulator.library))
    return emulator


@pytest.fixture
def emulator(emulated_cuda, monkeypatch):
    """The emulator, as the GPU of the back end "cuda". The test must not misuse it."""
    monkeypatch.setattr(cuda.CUDA, "platform", "cpu")
    emulated_cuda.clear()
    yield emulated_cuda
    assert emulated_cuda.violations == []


@pytest.fixture
def gpu(request):
    """Selects the CUDA back end: on a real GPU, or else on the emulator."""
    if not has_gpu():
        request.getfixturevalue("emulator")
    with ja.backend("cuda"):
        yield


@pytest.fixture(scope="session")
def simulated_cann(tmp_path_factory):
    if HAS_CANN or sys.platform != "linux":
        pytest.skip("the simulator needs Linux, and a process can load only one CANN")
    return cann_simulator.Simulator(cann_simulator.build(tmp_path_factory.mktemp("cann")))


@pytest.fixture
def simulator(simulated_cann, monkeypatch, request):
    """The simulator that this process uses as CANN. The test must not misuse it, or leak."""
    simulator = simulated_cann
    monkeypatch.setenv("ASCEND_HOME_PATH", str(simulator.root))
    simulator.clear()
    with simulator.settings(chip=cann_simulator.CHIPS[request.config.option.chip]):
        yield simulator
    _native.close_ascend()
    assert simulator.violations == []
    assert simulator.live_handles == {} and simulator.devices_in_use == set()


@pytest.fixture
def cann(request):
    """Lets the Ascend back end run: on the installed CANN, or else on the simulator."""
    if not HAS_CANN:
        request.getfixturevalue("simulator")


@pytest.fixture
def backend(request):
    """The name of the back end, which stays selected throughout the test."""
    if request.param == "ascend":
        # An A2 has every operator.
        lacks = "" if HAS_CANN or request.config.option.chip != "A2" else "(?!this chip)"
        warnings.filterwarnings("ignore", f".*, not on Ascend: {lacks}")
        request.getfixturevalue("cann")
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    with ja.backend(request.param):
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def exact_products():
    """A GPU would compute the references' float32 products in TF32."""
    if has_gpu():
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Spares later collections the objects that this file's tests leave in JAX's caches."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def x64_where_marked(request):
    if request.node.get_closest_marker("x64"):
        with jax.enable_x64(True):
            yield
    else:
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise, which it does not in a job that a shell started in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
