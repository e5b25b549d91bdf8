import jax
import pytest


@pytest.fixture(autouse=True)
def strict_promotion():
    """The ops must work for users who forbid implicit promotion."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
