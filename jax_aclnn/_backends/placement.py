"""The CPU, for arrays that must stay off an accelerator."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


def cpu_device(op: str) -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise RuntimeError(
            f"{op}: it needs JAX's CPU platform. Add it to JAX_PLATFORMS, as in 'cuda,cpu'."
        ) from error


@contextlib.contextmanager
def computing_on(device: Any) -> Iterator[None]:
    """New arrays are made there. Those not committed to it would otherwise leave when read."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # JAX refuses while it traces, and makes no arrays.
            stack.enter_context(jax.set_mesh(None))
        stack.enter_context(jax.default_device(device))
        yield
