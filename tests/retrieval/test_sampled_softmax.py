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
        logits = queries @ jax.tree.leaves(params)[0][2:].T + bias.reshape(*[1] * len(batch), 7)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, labels) ** 2).sum()

    value, (table, bias, queries) = jax.jit(ja.sparse.value_and_grad(ours, (0, 1, 2)))(*args)
    dense = {key: grad.to_dense() for key, grad in table.items()}, bias.to_dense(), queries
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
    ("labels", "sampled", "name"),
    [([-2], [0], "labels"), ([0], [3], "sampled"), ([0], [[3]], "sampled")],
)
def test_a_bad_id_never_reaches_a_neighbouring_table(backend, labels, sampled, name):
    tables = ja.TableSet({"a": ja.Table(3, 2), "b": ja.Table(3, 2), "c": ja.Table(3, 2)}, {})
    args = tables.view(tables.pack(dict.fromkeys("abc", W)), "b"), [[1, 0]], labels, sampled
    if Promise.RAISES in PROMISES[backend]:
        with refused(OP, name, "size 3. Only -1", error=RUN_TIME_ERRORS):
            ja.sampled_softmax_loss(*args).block_until_ready()
    else:
        assert np.isnan(ja.sampled_softmax_loss(*args))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"labels": [0, 1]}, r"labels.*\(1,\)"),
        ({"sampled": [0.5]}, "sampled.*integer"),
        ({"sampled": [[1], [2]]}, "a row for each query.*Flatten"),
        ({"sampled": 1}, "sampled must have shape"),
        ({"log_q": [0.0]}, r"log_q.*\(3,\)"),
        ({"log_q": lambda ids: LOG_Q}, "log_q must return"),
    ],
)
def test_bad_arguments(changes, pattern):
    with refused(OP, pattern):
        ja.sampled_softmax_loss(W, [[1, 0]], **{"labels": [0], "sampled": [1]} | changes)


def test_each_query_may_have_its_own_negatives(backend):
    losses = ja.sampled_softmax_loss(W, [[1, 0], [1, 0]], [0, 0], [[1], [2]])
    assert_close(losses, f32(np.log1p(np.exp([2, 4]))))


def test_own_negatives_with_a_bias_and_a_correction(backend, rng):
    table, queries, bias, log_q = (f32(rng.normal(size=s)) for s in [(6, 4), (2, 3, 4), 6, 6])
    labels, sampled = rng.integers(0, 6, (2, 3)), rng.integers(-1, 6, (2, 3, 5))
    logits, expected = queries @ table.T + bias - log_q, np.zeros((2, 3), "float32")
    for at in np.ndindex(2, 3):
        ids = [labels[at], *(i for i in sampled[at] if i not in (-1, labels[at]))]
        expected[at] = np.logaddexp.reduce(logits[at][ids]) - logits[at][labels[at]]
    losses = ja.sampled_softmax_loss(table, queries, labels, sampled, bias=bias, log_q=log_q)
    assert_close(losses, expected)


@pytest.mark.parametrize("sampled", [[2], [[2], [0]]])
def test_a_padded_label_has_no_loss_and_names_no_row(backend, sampled):
    def loss(table):
        queries, log_q = [[1, 0], [np.nan, 1]], lambda ids: jnp.where(ids == 0, -np.inf, 0.0)
        losses = ja.sampled_softmax_loss(table, queries, [1, -1], sampled, log_q=log_q)
        return losses.sum(), losses

    grad, losses = jax.jit(ja.sparse.grad(loss, has_aux=True))(W)
    assert_close(losses, f32([np.log1p(np.exp(2)), 0]))
    share = 1 / (1 + np.exp(-2))
    assert_close(grad.to_dense(), f32([[0, 0], [-share, 0], [share, 0]]))
    assert 0 not in np.asarray(grad.indices)


def test_log_q_may_be_a_parameter_of_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    loss = ja.sampled_softmax_loss(W, [[1, 0]], [0], [1, 2], log_q=nnx.Param(jnp.array(LOG_Q)))
    np.testing.assert_allclose(loss, [4.82811], rtol=2e-6)
