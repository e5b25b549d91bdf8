"""Models built from other libraries' layers, with and without `ja.accelerate`.

Each builder gives a function of the parameters and a batch, and those two.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import sparse

import jax_aclnn as ja

from . import inputs, measure, training
from .contenders import Workload
from .measure import Method, Row

os.environ["KERAS_BACKEND"] = "jax"

Model = tuple[Callable[[Any, Any], Array], Any, Any]


def passes(build: Callable[[], Model], gradient: bool) -> Workload:
    apply, params, batch = build()

    def program(model: Callable[[Any, Any], Array]) -> Callable[..., Any]:
        return jax.grad(lambda *args: jnp.square(model(*args)).mean()) if gradient else model

    return Workload((params, batch), program(ja.accelerate(apply)), {"plain": program(apply)})


def _linen(call: Callable[[Any, Any], Array], batch: Any) -> Model:
    """`call` takes the module `flax.linen`, and builds its layers inline."""
    from flax import linen

    class Inline(linen.Module):
        @linen.compact
        def __call__(self, batch: Any) -> Array:
            return call(linen, batch)

    return Inline().apply, jax.jit(Inline().init)(jax.random.key(0), batch), batch


def _keras(model: Any, batch: Any) -> Model:
    fixed = [x.value for x in model.non_trainable_variables]
    params = [x.value for x in model.trainable_variables]
    return lambda params, batch: model.stateless_call(params, fixed, batch)[0], params, batch


def _tokens(rows: int, batch: int, length: int) -> Array:
    """Lists of random lengths, padded with 0."""
    kept = jnp.arange(length) <= inputs.ids((batch, 1), length)
    return jnp.where(kept, inputs.ids((batch, length), rows), 0)


def flax_masked_mean(rows: int, width: int, batch: int, length: int) -> Model:
    def call(nn: Any, tokens: Array) -> Array:
        mask = (tokens > 0)[..., None]
        total = (nn.Embed(rows, width)(tokens) * mask).sum(1)
        return nn.Dense(4)(total / jnp.maximum(mask.sum(1), 1))

    return _linen(call, _tokens(rows, batch, length))


def flax_factorisation(rows: int, width: int, batch: int) -> Model:
    def call(nn: Any, pairs: Array) -> Array:
        return (nn.Embed(rows, width)(pairs[0]) * nn.Embed(rows, width)(pairs[1])).sum(-1)

    return _linen(call, inputs.ids((2, batch), rows))


def flax_lstm(rows: int, width: int, batch: int, length: int) -> Model:
    def call(nn: Any, tokens: Array) -> Array:
        return nn.RNN(nn.OptimizedLSTMCell(width))(nn.Embed(rows, width)(tokens))[:, -1]

    return _linen(call, inputs.ids((batch, length), rows))


def flax_many_tables(count: int) -> Model:
    def call(nn: Any, bags: list[Array]) -> Array:
        return nn.Dense(1)(jnp.concatenate([nn.Embed(1000, 16)(ids).mean(1) for ids in bags], 1))

    return _linen(call, [inputs.ids((256, 2 + i % 7), 1000) for i in range(count)])


def keras_pooling(rows: int, width: int, batch: int, length: int) -> Model:
    import keras

    layers = [keras.layers.Embedding(rows, width), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential(
        [keras.Input((length,), dtype="int32"), *layers, keras.layers.Dense(4)]
    )
    return _keras(model, inputs.ids((batch, length), rows))


def keras_rs_tables(count: int, rows: int, width: int, batch: int, length: int) -> Model:
    import keras
    import keras_rs

    features = [keras.Input((length,), dtype="int32") for _ in range(count)]
    pooled = [keras_rs.layers.EmbedReduce(rows, width)(ids) for ids in features]
    model = keras.Model(features, keras.layers.Dense(1)(keras.layers.Concatenate()(pooled)))
    return _keras(model, list(inputs.ids((count, batch, length), rows)))


def bcoo_product(size: int, entries: int, *columns: int) -> Model:
    matrix = sparse.BCOO(
        (inputs.values((entries,)), inputs.ids((entries, 2), size)), shape=(size, size)
    )
    return lambda dense, matrix: matrix @ dense, inputs.values((size, *columns), seed=1), matrix


def _graph(nodes: int, edges: int, width: int) -> Any:
    import jraph

    senders, receivers = inputs.ids((2, edges), nodes)
    counts = jnp.array([nodes]), jnp.array([edges])
    return jraph.GraphsTuple(inputs.values((nodes, width)), None, receivers, senders, None, *counts)


def jraph_convolution(nodes: int, edges: int, width: int) -> Model:
    import jraph

    def apply(kernel: Array, graph: Any) -> Array:
        return jraph.GraphConvolution(lambda x: x @ kernel, add_self_edges=True)(graph).nodes

    return apply, inputs.values((width, width), seed=1) / width**0.5, _graph(nodes, edges, width)


def jraph_attention(nodes: int, edges: int, heads: int, width: int) -> Model:
    import jraph

    def apply(params: list[Array], graph: Any) -> Array:
        def logits(sent: Array, received: Array, _: Any) -> Array:
            return jax.nn.leaky_relu(
                (sent * params[1] + received * params[2]).sum(-1, keepdims=True)
            )

        return jraph.GAT(lambda x: (x @ params[0]).reshape(nodes, heads, width), logits)(
            graph
        ).nodes

    size = heads * width
    shapes = [(size, size), (heads, width), (heads, width)]
    params = [inputs.values(shape, seed=i + 1) / size**0.5 for i, shape in enumerate(shapes)]
    return apply, params, _graph(nodes, edges, size)


def numpyro_hierarchy(groups: int, count: int) -> Model:
    import numpyro
    from numpyro.distributions import Normal
    from numpyro.infer.util import log_density

    def model(group: Array, x: Array, y: Array) -> None:
        level, slope = (numpyro.sample(k, Normal().expand([groups])) for k in ("level", "slope"))
        numpyro.sample("y", Normal(level[group] + slope[group] * x), obs=y)

    params = {"level": inputs.values((groups,)), "slope": inputs.values((groups,), seed=1)}
    batch = inputs.ids((count,), groups), *(inputs.values((count,), seed=i) for i in (2, 3))
    return lambda params, batch: log_density(model, batch, {}, params)[0] / count, params, batch


def springs(particles: int, pairs: int) -> Model:
    def lengths(positions: Array, pairs: Array) -> Array:
        return jnp.sqrt(1 + jnp.square(positions[pairs[0]] - positions[pairs[1]]).sum(-1))

    return lengths, inputs.values((particles, 3)), inputs.ids((2, pairs), particles)


def mapped_mean(rows: int, width: int, batch: int, length: int, method: Method) -> Row:
    """Against `embedding_bag`."""
    one = ja.accelerate(lambda table, ids: ja.embedding(table, ids).mean(0))
    args = inputs.values((rows, width)), inputs.ids((batch, length), rows)
    calls = [
        lambda jitted=jax.jit(each): jitted(*args).block_until_ready()  # noqa: B008
        for each in (ja.embedding_bag, jax.vmap(one, (None, 0)))
    ]
    return measure.added_cost(*calls, method)


def sparse_step(rows: int, width: int, batch: int, method: Method) -> Row:
    """An Adagrad step on Flax's `Embed`, against one on `ja.embedding`. Both train one table."""
    from flax import linen

    optimizer, batches = ja.optim.adagrad(training.RATE), list(inputs.ids((8, batch), rows))
    targets, table = inputs.values((batch, width), seed=1), inputs.values((rows, width))
    model = table, optimizer.init(table)

    def loop(lookup: Callable[[Array, Array], Array]) -> Callable[[], Any]:
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(table: Array, state: Any, ids: Array, targets: Array) -> Any:
            grads = ja.sparse.grad(lambda t: training.squared_error(lookup(t, ids), targets))(table)
            updates, state = optimizer.update(grads, state, table)
            return ja.optim.apply_updates(table, updates), state

        def run() -> None:
            nonlocal model
            for ids in batches:
                model = jax.block_until_ready(step(*model, ids, targets))

        return run

    def stock(table: Array, ids: Array) -> Array:
        return linen.Embed(rows, width).apply({"params": {"embedding": table}}, ids)

    return measure.added_cost(loop(ja.embedding), loop(ja.accelerate(stock)), method, len(batches))


def compiling(build: Callable[[], Model], _: Method) -> Row:
    """From tracing to an executable, for the gradient."""
    work, seconds = passes(build, gradient=True), []
    for function in (work.jax["plain"], work.ours):
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(function).lower(*work.args).compile()
        seconds.append(time.perf_counter() - start)
    return {
        "kind": "cost",
        "ms": [1e3 * each for each in seconds],
        "ratio": seconds[1] / seconds[0],
    }


def _each(builders: dict[str, tuple[Any, ...]]) -> dict[str, Callable[[], Model]]:
    return {name: functools.partial(*args) for name, args in builders.items()}


GAINING = _each(
    {
        "Flax Embed, masked mean of 128 tokens": (flax_masked_mean, 50_000, 128, 1024, 128),
        "Keras Embedding and average pooling": (keras_pooling, 50_000, 64, 2048, 100),
        "Keras RS EmbedReduce, 8 tables": (keras_rs_tables, 8, 20_000, 32, 2048, 20),
        "BCOO times 64 columns": (bcoo_product, 20_000, 400_000, 64),
        "jraph GraphConvolution, 500,000 edges": (jraph_convolution, 20_000, 500_000, 64),
        "Flax matrix factorisation": (flax_factorisation, 100_000, 64, 65_536),
    }
)
OTHERS = _each(
    {
        "jraph GAT, 4 heads of 16": (jraph_attention, 10_000, 200_000, 4, 16),
        "NumPyro hierarchy": (numpyro_hierarchy, 5000, 200_000),
        "Flax LSTM": (flax_lstm, 10_000, 128, 64, 50),
        "springs, rows of 3 floats": (springs, 10_000, 200_000),
        "BCOO times a vector": (bcoo_product, 20_000, 400_000),
        "jraph GraphConvolution, 30 nodes": (jraph_convolution, 30, 80, 16),
        "jraph GAT, 30 nodes": (jraph_attention, 30, 80, 2, 8),
    }
)
COSTS = {
    "mapped lookup and mean, against a bag": functools.partial(mapped_mean, 100_000, 64, 8192, 16),
    "sparse step on Embed, against ja.embedding": functools.partial(sparse_step, 10**6, 64, 16_384),
    **{
        f"compiling {name}": functools.partial(compiling, build)
        for name, build in _each(
            {
                "a masked mean": (flax_masked_mean, 1000, 64, 256, 32),
                "graph attention": (jraph_attention, 1000, 20_000, 4, 16),
                "100 tables": (flax_many_tables, 100),
            }
        ).items()
    },
}
