"""`sampled_softmax_loss`, against the full softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import PROMISES, RUN_TIME_ERRORS, Promise, W, assert_close, f32, i32, refused

OP = "sampled_softmax_loss"
LOG_Q = f32(np.log([0.5, 0.25, 0.25]))


@pytest.mark.parametrize(
    ("log_q", "expected"), [(None, 4.14293), (LOG_Q, 4.82811), (jnp.array(LOG_Q).take, 4.82811)]
)
def test_the_correction_is_subtracted(backend, log_q, expected):
    loss = ja.sampled_softmax_loss(W, [[1, 0]], [0], [1, 0, -1, 2], log_q=log_q)
    np.testing.assert_allclose(loss, [expected], rtol=2e-6)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_with_every_row_sampled_it_is_the_full_softmax(backend, rng, batch):
    tables = ja.TableSet({"a": ja.Table(2, 4), "b": ja.Table(7, 4)}, {})
    labels, sampled = i32(rng.integers(0, 7, batch)), i32(rng.permutation(8) - 1)
    args = (
        tables.init(jax.random.key(0)),
        f32(rng.normal(size=7)),
        f32(rng.normal(size=(*batch, 4))),
    )

    def ours(params, bias, queries):
        view = tables.view(params, "b")
        return (ja.sampled_softmax_loss(view, queries, labels, sampled, bias=bias) ** 2).sum()

    def full(params, bias, queries):
        logits = queries @ params["float32x4"][2:].T + bias.reshape(*[1] * len(batch), 7)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, labels) ** 2).sum()

    value, (table, bias, queries) = jax.jit(ja.sparse.value_and_grad(ours, (0, 1, 2)))(*args)
    dense = {"float32x4": table["float32x4"].to_dense()}, bias.to_dense(), queries
    assert_close((value, dense), jax.value_and_grad(full, (0, 1, 2))(*args))


def test_in_batch_negatives_leave_out_a_repeated_label(backend):
    labels, queries = i32([0, 2, 0]), jnp.array([[1, 0], [1, 0], [0, 0]], "bfloat16")
    losses = ja.sampled_softmax_loss(jnp.asarray(W, "bfloat16"), queries, labels, labels)
    assert_close(losses, f32(np.log([1 + np.exp(4), 1 + 2 * np.exp(-4), 2])))


def test_padding_has_no_gradient_whatever_its_correction():
    def loss(table):
        return ja.sampled_softmax_loss(
            table, [1, 0], 1, [-1, 1], log_q=lambda i: jnp.log(f32(1) * i.astype("f4"))
        )

    assert_close(jax.value_and_grad(loss)(W), (f32(0), np.zeros_like(W)))


@pytest.mark.parametrize(
    ("labels", "sampled", "name"), [([-1], [0], "labels"), ([0], [3], "sampled")]
)
def test_a_bad_id_never_reaches_a_neighbouring_table(backend, labels, sampled, name):
    tables = ja.TableSet({"a": ja.Table(3, 2), "b": ja.Table(3, 2), "c": ja.Table(3, 2)}, {})
    args = tables.view(tables.pack(dict.fromkeys("abc", W)), "b"), [[1, 0]], labels, sampled
    if Promise.RAISES in PROMISES[backend]:
        with refused(OP, name, "size 3. (Pad|Only)", error=RUN_TIME_ERRORS):
            ja.sampled_softmax_loss(*args).block_until_ready()
    else:
        assert np.isnan(ja.sampled_softmax_loss(*args))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"labels": [0, 1]}, r"labels.*\(1,\)"),
        ({"sampled": [0.5]}, "sampled.*integer"),
        ({"log_q": [0.0]}, r"log_q.*\(3,\)"),
        ({"log_q": lambda ids: LOG_Q}, "log_q must return"),
    ],
)
def test_bad_arguments(changes, pattern):
    with refused(OP, pattern):
        ja.sampled_softmax_loss(W, [[1, 0]], **{"labels": [0], "sampled": [1]} | changes)
