"""`jax.experimental.jet` gives the series that it gives for the plain forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jax_aclnn as ja
from helpers import assert_close, i32, random_values

IDS = i32([[2, 0], [0, 0], [1, 2]])
FORMS = {
    "embedding": (lambda x, y: ja.embedding(x, IDS), lambda x, y: x[IDS]),
    "gather": (lambda x, y: ja.gather(x, 0, IDS), lambda x, y: jnp.take_along_axis(x, IDS, 0)),
    "scatter_add": (
        lambda x, y: ja.scatter_add(x, 0, IDS, y),
        lambda x, y: x + jnp.einsum("kcr,kc->rc", np.eye(3, dtype="float32")[IDS], y),
    ),
    "lerp": (lambda x, y: ja.lerp(x, y, x * y), lambda x, y: x + x * y * (y - x)),
    "lerp by a constant": (lambda x, y: ja.lerp(x, y, 0.25), lambda x, y: x + (y - x) / 4),
    "split": (lambda x, y: ja.split(x, 2)[1], lambda x, y: x[2:]),
    "embedding_bag": (
        lambda x, y: ja.embedding_bag(x, IDS, mode="sum", per_sample_weights=y),
        lambda x, y: (x[IDS] * y[..., None]).sum(1),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_three_orders(backend, rng, name):
    @jax.jit(static_argnums=0)
    def expand(form, x, y):
        return jet.jet(lambda x, y: jnp.sin(form(x, y)), (x[0], y[0]), (list(x[1:]), list(y[1:])))

    args = random_values(rng, (2, 4, 3, 2))
    assert_close(*(expand(form, *args) for form in FORMS[name]))
