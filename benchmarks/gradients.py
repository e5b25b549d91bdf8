"""Programs under plain `jax.grad` that read one table many times, or read narrow rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_aclnn as ja

from . import inputs
from .contenders import Workload

Read = Callable[[Array, Array], Array]

# Each of our reads, its plain form, and the shape of the ids of a batch for a table of some width.
READS: dict[str, tuple[Read, Read, Callable[[int, int], tuple[int, ...]]]] = {
    "lookups": (ja.embedding, lambda table, ids: table[ids], lambda batch, _: (batch,)),
    "bags": (ja.embedding_bag, lambda table, ids: table[ids].mean(-2), lambda batch, _: (batch, 4)),
    "gathers": (
        lambda table, ids: ja.gather(table, 0, ids),
        lambda table, ids: jnp.take_along_axis(table, ids, 0),
        lambda batch, width: (batch // 8, width),
    ),
}


def _gradient(loss: Callable[..., Array], *args: Any, read: str = "lookups") -> Workload:
    """`loss` takes the read and then `args`, of which the first is the table."""
    ours, plain = (jax.grad(lambda *args, own=own: loss(own, *args)) for own in READS[read][:2])
    return Workload(args, ours, {"plain": plain})


def _table_and_ids(read: str, rows: int, width: int, count: int, batch: int) -> tuple[Array, Array]:
    return inputs.values((rows, width)), inputs.ids((count, *READS[read][2](batch, width)), rows)


def many_reads(rows: int, width: int, reads: int, batch: int, wrap: Any = None) -> Workload:
    """`wrap`, such as `jax.checkpoint`, goes around each read."""

    def loss(read: Read, table: Array, ids: Array) -> Array:
        def layer(table: Array, own: Array) -> Array:
            return jnp.tanh(read(table, own)).sum()

        return sum((wrap(layer) if wrap else layer)(table, own) for own in ids)

    return _gradient(loss, *_table_and_ids("lookups", rows, width, reads, batch))


def _recurrent(read: Read, table: Array, ids: Array) -> Array:
    def step(hidden: Array, own: Array) -> tuple[Array, None]:
        return jnp.tanh(hidden + read(table, own)), None

    return lax.scan(step, jnp.zeros(jax.eval_shape(read, table, ids[0]).shape), ids)[0].sum()


def in_a_scan(read: str, rows: int, width: int, steps: int, batch: int) -> Workload:
    return _gradient(_recurrent, *_table_and_ids(read, rows, width, steps, batch), read=read)


def tiny_scan(rows: int, width: int, steps: int) -> Workload:
    """The forward pass alone, with one unchecked id in each step."""

    def unchecked(table: Array, ids: Array) -> Array:
        return ja.embedding(table, ids, out_of_range="ignore")

    return Workload(
        (inputs.values((rows, width)), inputs.ids((steps,), rows)),
        lambda *args: _recurrent(unchecked, *args),
        {"plain": lambda *args: _recurrent(READS["lookups"][1], *args)},
    )


def tied(rows: int, width: int, batch: int) -> Workload:
    def loss(read: Read, table: Array, ids: Array) -> Array:
        return jax.nn.logsumexp(read(table, ids) @ table.T, -1).sum()

    return _gradient(loss, inputs.values((rows, width)), inputs.ids((batch,), rows))


def per_example(rows: int, width: int, batch: int, length: int) -> Workload:
    args = inputs.values((rows, width)), inputs.ids((batch, length), rows)
    one = _gradient(lambda read, table, ids: jnp.square(read(table, ids)).sum(), *args)
    ours, plain = (jax.vmap(each, (None, 0)) for each in (one.ours, one.jax["plain"]))
    return Workload(args, ours, {"plain": plain})


def hierarchical(groups: int, count: int) -> Workload:
    def loss(read: Read, effects: Array, group: Array, observed: Array) -> Array:
        return jnp.square(observed - read(effects, group)).sum()

    observed = inputs.values((count,), seed=1)
    return _gradient(loss, inputs.values((groups,)), inputs.ids((count,), groups), observed)


def forces(particles: int, pairs: int) -> Workload:
    def energy(read: Read, positions: Array, first: Array, second: Array) -> Array:
        gaps = read(positions, first) - read(positions, second)
        return jnp.reciprocal(1 + jnp.square(gaps).sum(-1)).sum()

    return _gradient(energy, inputs.values((particles, 3)), *inputs.ids((2, pairs), particles))


def narrow_bags(rows: int, width: int, bags: int, length: int) -> Workload:
    def loss(read: Read, table: Array, ids: Array) -> Array:
        return jnp.square(read(table, ids)).sum()

    args = inputs.values((rows, width)), inputs.ids((bags, length), rows)
    return _gradient(loss, *args, read="bags")
