"""The gradients of bags and of edges, when they are added to a table that exists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import HALVES, Promise, assert_close, assert_equal, each_dtype, f32, i32
from jax_aclnn._backends import current_backend
from jax_aclnn._ops.bag_primitives import BagParams, PooledBags, bag_backward_p
from jax_aclnn._ops.edge_primitives import EdgeParams, Edges, edge_reduce_p


def by_bags(table, ids, rows, weights):
    """Adds `weights[k] * rows[k]` to `table[ids[k]]`."""
    p = BagParams(
        op="add", backend=current_backend(), axis=0, raises=True, mode="sum", padding=None
    )
    x = PooledBags(table, ids[:, None], weights=weights[:, None], pooled=rows)
    return bag_backward_p(x, p)


def by_edges(table, ids, rows, weights, heads=1):
    p = EdgeParams(op="add", backend=current_backend(), bound=len(table), raises=True)
    rows, weights = rows.reshape(len(rows), heads, -1), jnp.repeat(weights[:, None], heads, 1)
    x = Edges(rows, jnp.arange(len(ids), dtype="int32"), ids, weights, start=table)
    return edge_reduce_p(x, p)[0]


def by_heads(*operands):
    return by_edges(*operands, heads=2)


each_way = pytest.mark.parametrize("add", [by_bags, by_edges, by_heads])


def check_sum(add, terms, total, length):
    table = np.full((length, 40), terms[0])
    rows, count = np.repeat(terms[1:, None], 40, 1), len(terms) - 1
    result = jax.jit(add)(table, np.ones(count, "int32"), rows, np.ones(count, "float32"))
    table[1] = total
    assert_equal(result, table)


@each_way
@pytest.mark.parametrize("length", [2, 100])
@pytest.mark.needs(Promise.ORDERED_SUMS)
def test_a_sum_starts_from_the_table_and_goes_in_order(backend, add, length):
    check_sum(add, f32([2**24, *[1] * 40, -(2**24), 1, 1, 1]), 3, length)


@each_way
@each_dtype(HALVES)
@pytest.mark.parametrize("length", [2, 100])
def test_halves_round_once(backend, add, dtype, length):
    check_sum(add, np.array([-4096, 4096, 1], dtype), 1, length)


@each_way
def test_transforms(backend, rng, add):
    def plain(table, ids, rows, weights):
        return table.at[ids].add(rows * weights[:, None])

    def derivatives(add, *operands):
        def loss(operands):
            return (add(operands[0], i32([2, 0, 2, 2]), *operands[1:]) ** 3).sum()

        stacked = [jnp.stack([x, 2 * x]) for x in operands]
        of_table = jax.grad(lambda table: loss((table, *operands[1:])))(operands[0])
        return jax.vmap(loss)(stacked), of_table, jax.jvp(jax.grad(loss), [operands], [operands])

    operands = [f32(rng.integers(-2, 3, shape)) for shape in [(3, 2), (4, 2), (4,)]]
    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run(add, *operands), run(plain, *operands))


@each_way
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_temporaries_follow_the_ids(add, dtype):
    table, rows = (jax.ShapeDtypeStruct((length, 4), dtype) for length in (100_000, 8))
    program = jax.jit(add, donate_argnums=0).lower(table, i32([0] * 8), rows, f32([1] * 8))
    assert program.compile().memory_analysis().temp_size_in_bytes < 10_000
