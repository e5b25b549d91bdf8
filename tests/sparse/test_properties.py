"""Random losses over random lookups: the sparse gradient is `jax.grad`'s."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jax_aclnn as ja
from helpers import assert_close
from ops.strategies import embedding_bags, embeddings

from .training import densified, is_row_grad

FLOAT32 = np.dtype("float32")
WRAPPERS = {"jit": jax.jit, "checkpoint": jax.checkpoint}


@st.composite
def terms(draw):
    """A table, and a loss that reads it through some calls of one kind."""
    make = draw(embeddings(FLOAT32) | embedding_bags(FLOAT32))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    calls = [make(rng) for _ in range(draw(st.sampled_from([2, 1, 3])))]
    mapped = draw(st.booleans())

    def read(table, *operands):
        return jnp.sin(calls[0].library(table, *operands)).sum()

    for wrapper in draw(st.lists(st.sampled_from(list(WRAPPERS)), max_size=2)):
        read = WRAPPERS[wrapper](read)

    def loss(table):
        examples = [call.arrays[1:] for call in calls]
        if not mapped:
            return sum(read(table, *operands) for operands in examples)
        columns = [np.stack(column) for column in zip(*examples, strict=True)]
        return jax.vmap(lambda *operands: read(table, *operands))(*columns).sum()

    return calls[0].arrays[0], loss


@given(drawn=st.lists(terms(), min_size=1, max_size=2))
def test_to_dense_equals_jax_grad(drawn):
    tables, losses = zip(*drawn, strict=True)

    def loss(tables):
        return sum(term(table) for term, table in zip(losses, tables, strict=True))

    @jax.jit
    def gradients(tables):
        sparse = ja.sparse.grad(loss)(tables)
        merged = tuple(grad.coalesce() if is_row_grad(grad) else grad for grad in sparse)
        return sparse, densified(sparse), densified(merged), jax.grad(loss)(tables)

    with jax.enable_x64(True):
        sparse, plain, merged, expected = gradients(tables)
    assert_close(plain, expected)
    assert_close(merged, expected)
    for grad, wanted in zip(sparse, expected, strict=True):
        assert is_row_grad(grad) or not np.any(wanted)
