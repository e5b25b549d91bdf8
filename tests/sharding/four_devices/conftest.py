import jax
import pytest

# The other files expect the CPU's kernels.
FOR_GPUS_TOO = ("test_cuda", "test_host_tables")


@pytest.fixture(autouse=True)
def four_devices(request):
    if jax.default_backend() != "cpu" and request.path.stem not in FOR_GPUS_TOO:
        pytest.skip("it runs with JAX_PLATFORMS=cpu")
    if jax.device_count() < 4:
        pytest.skip("it needs four devices")
