"""Whole programs, in which a custom call can cost more than it gains by blocking fusion."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_aclnn as ja

from . import inputs
from .contenders import Workload
from .operators import LOOKUPS


def lookup_and_mlp(rows: int, width: int, batch: int, fields: int, hidden: int) -> Workload:
    """The loss and all its gradients, for `fields` lookups an example and one hidden layer."""
    params = (
        inputs.values((rows, width)),
        inputs.values((fields * width, hidden), seed=1) / (fields * width) ** 0.5,
        inputs.values((hidden,), seed=2),
    )

    def program(lookup: Callable[[Array, Array], Array]) -> Callable[..., Any]:
        def loss(params: tuple[Array, ...], ids: Array, labels: Array) -> Array:
            table, first, second = params
            features = lookup(table, ids).reshape(batch, -1)
            return jnp.mean((jnp.tanh(features @ first) @ second - labels) ** 2)

        return jax.value_and_grad(loss)

    return Workload(
        (params, inputs.ids((batch, fields), rows), inputs.values((batch,), seed=3)),
        program(ja.embedding),
        {name: program(lookup) for name, lookup in LOOKUPS.items()},
    )


def moving_average(arrays: int, in_place: bool) -> Workload:
    shapes = [(64,), (256,), (32, 32), (64, 128)]
    average, params = (
        [inputs.values(shapes[k % len(shapes)], seed=first + k) for k in range(arrays)]
        for first in (0, arrays)
    )

    def program(lerp: Callable[..., Array]) -> Callable[..., Any]:
        return lambda old, new, w: jax.tree.map(lambda a, b: lerp(a, b, w), old, new)

    return Workload(
        (average, params, jnp.float32(0.01)),
        program(ja.lerp_inplace if in_place else ja.lerp),
        {
            "a + w * (b - a)": program(lambda a, b, w: a + w * (b - a)),
            "(1 - w) * a + w * b": program(lambda a, b, w: (1 - w) * a + w * b),
        },
        in_place=in_place,
    )


def gated_update(batch: int, width: int) -> Workload:
    """A recurrent cell, whose `lerp` has elementwise neighbours that XLA could fuse with it."""

    def program(lerp: Callable[..., Array]) -> Callable[..., Array]:
        return lambda h, u, v: lerp(h, jnp.tanh(h @ u), jax.nn.sigmoid(h @ v))

    u, v = (inputs.values((width, width), seed=seed) / width**0.5 for seed in (1, 2))
    return Workload(
        (inputs.values((batch, width)), u, v),
        program(ja.lerp),
        {"a + w * (b - a)": program(lambda a, b, w: a + w * (b - a))},
    )


def attention(batch: int, length: int, width: int, heads: int) -> Workload:
    """Self-attention whose query, key and value are split from one projection."""

    def program(split: Callable[[Array], Any]) -> Callable[..., Array]:
        def attend(x: Array, projection: Array) -> Array:
            q, k, v = (part.reshape(batch, length, heads, -1) for part in split(x @ projection))
            return jax.nn.dot_product_attention(q, k, v).reshape(x.shape)

        return attend

    projection = inputs.values((width, 3 * width), seed=1) / width**0.5
    return Workload(
        (inputs.values((batch, length, width)), projection),
        program(lambda qkv: ja.split(qkv, width, -1)),
        {"split": program(lambda qkv: jnp.split(qkv, 3, -1))},
    )


def _both(program: Callable[[Any], Any], ours: Any, plain: Any, *args: Array) -> Workload:
    return Workload(args, program(ours), {"plain": program(plain)})


def _plain_lerp(start: Array, end: Array, weight: Any) -> Array:
    return start + weight * (end - start)


def lerp_gate(*shape: int) -> Workload:
    def program(lerp: Callable[..., Array]) -> Callable[..., Array]:
        return lambda old, new: lerp(old, jnp.tanh(new), jax.nn.sigmoid(old))

    return _both(program, ja.lerp, _plain_lerp, inputs.values(shape), inputs.values(shape, seed=1))


def lerp_and_sum(*shape: int) -> Workload:
    def program(lerp: Callable[..., Array]) -> Callable[..., Array]:
        return lambda old, new: jnp.tanh(lerp(old, new, 0.3)).sum(-1)

    return _both(program, ja.lerp, _plain_lerp, inputs.values(shape), inputs.values(shape, seed=1))


def split_gate(batch: int, width: int) -> Workload:
    def program(halves: Callable[[Array], Any]) -> Callable[..., Array]:
        def gate(x: Array) -> Array:
            value, control = halves(x)
            return value * jax.nn.silu(control)

        return gate

    forms = (lambda x: ja.split(x, width // 2, 1)), (lambda x: jnp.split(x, 2, 1))
    return _both(program, *forms, inputs.values((batch, width)))


def mapped_mean(rows: int, width: int, batch: int, length: int) -> Workload:
    def program(lookup: Callable[..., Array]) -> Callable[..., Array]:
        return jax.vmap(lambda table, ids: lookup(table, ids).mean(0), (None, 0))

    args = inputs.values((rows, width)), inputs.ids((batch, length), rows)
    return _both(program, ja.embedding, lambda table, ids: table[ids], *args)


def segment_sum(segments: int, width: int, count: int) -> Workload:
    args = inputs.values((count, width)), inputs.ids((count,), segments)
    forms = ja.segment_reduce, jax.ops.segment_sum
    return _both(lambda total: lambda data, ids: total(data, ids, segments), *forms, *args)


def messages(nodes: int, width: int, edges: int) -> Workload:
    return Workload(
        (inputs.values((nodes, width)), *inputs.ids((2, edges), nodes)),
        lambda x, senders, receivers: ja.aggregate(x, senders, receivers, nodes),
        {"plain": lambda x, senders, receivers: jax.ops.segment_sum(x[senders], receivers, nodes)},
    )
