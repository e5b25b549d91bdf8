"""The stock layers of other libraries, unchanged."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from flax import linen

import jax_aclnn as ja
from helpers import assert_close, assert_equal, i32

from .same import became

TOKENS = jnp.asarray(i32([[4, 1, 0], [2, 0, 0]]))
KEY = jax.random.key(0)


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def of_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            return (linen.Embed(5, 4)(tokens) * (tokens > 0)[..., None]).mean(1)

    return lambda params: Model().apply(params, TOKENS), Model().init(KEY, TOKENS)


def of_nnx():
    nnx = import_nnx()
    graph, state = nnx.split(nnx.Embed(5, 4, rngs=nnx.Rngs(0)))
    return lambda state: nnx.merge(graph, state)(TOKENS).sum(1), state


def of_equinox():
    layer = eqx.nn.Embedding(5, 4, key=KEY)
    return lambda layer: jax.vmap(lambda own: jax.vmap(layer)(own).mean(0))(TOKENS), layer


def of_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layers = keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    params = [x.value for x in model.trainable_variables]
    return lambda params: model.stateless_call(params, [], TOKENS)[0], params


def of_jraph(layer):
    counts = jnp.array([5]), jnp.array([3])
    nodes = jax.random.normal(KEY, (5, 4))
    return lambda x: layer(jraph.GraphsTuple(x, None, *TOKENS, None, *counts)).nodes, nodes


def attention(graph):
    def logits(sent, received, _):
        return (sent * received).sum(-1, keepdims=True)

    return jraph.GAT(lambda x: x.reshape(5, 2, 2), logits)(graph)


def loss_of(apply):
    return lambda params: jnp.sin(apply(params)).sum()


@pytest.mark.parametrize("build", [of_linen, of_nnx, of_equinox, of_keras])
def test_a_stock_embedding_becomes_a_bag_with_a_sparse_gradient(build):
    apply, params = build()
    assert became(apply, params) == ["embedding_bag"]
    value, grads = jax.jit(ja.sparse.value_and_grad(ja.accelerate(loss_of(apply))))(params)
    (gradient,) = jax.tree.leaves(grads, is_leaf=lambda x: isinstance(x, ja.sparse.RowGrad))
    expected = jax.jit(jax.value_and_grad(loss_of(apply)))(params)
    assert_close([value, gradient.to_dense()], jax.tree.leaves(expected))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (jraph.GraphConvolution(jnp.tanh, add_self_edges=True), "aggregate"),
        (attention, 'scatter_reduce with "max"'),
    ],
    ids=["convolution", "attention"],
)
def test_jraph(backend, layer, expected):
    apply, nodes = of_jraph(layer)
    notes = became(apply, nodes)
    assert expected in notes and not any(note.startswith("left") for note in notes)
    both = (jax.jit(jax.value_and_grad(loss_of(f)))(nodes) for f in (ja.accelerate(apply), apply))
    assert_close(*both)


def with_dropout(nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(5, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
    return nnx.Sequential(*layers)


def test_an_nnx_model_keeps_its_state():
    nnx = import_nnx()

    def train(transform):
        def loss(model):
            return jnp.sin(model(TOKENS)).sum()

        model = with_dropout(nnx)
        step = nnx.jit(nnx.value_and_grad(transform(loss)))
        results = step(model), step(model), transform(model)(TOKENS)
        results += (transform(model.__call__)(TOKENS),)
        return jax.tree.leaves((results, nnx.state(model, nnx.Not(nnx.RngKey))))

    got, wanted = train(ja.accelerate), train(lambda f: f)
    assert got[0] != got[4]  # Each step has its own mask.
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_a_closed_over_nnx_model_that_changes_is_told_the_way():
    nnx = import_nnx()
    model = with_dropout(nnx)
    with pytest.raises(Exception, match="pass the nnx module to the function as an argument"):
        ja.accelerate(lambda tokens: model(tokens))(TOKENS)
    model.eval()
    assert_equal(ja.accelerate(lambda tokens: model(tokens))(TOKENS), model(TOKENS))
