"""Sizes on both sides of the thresholds for threads, tiles, sorting and streaming stores.

Each ladder is geometric, so it straddles a threshold wherever tuning puts it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    Call,
    Promise,
    assert_close,
    assert_equal,
    check_calls,
    i32,
    random_ids,
    random_values,
)
from runtime.workloads import OPS, Workload

# (count, width, rows)
LADDERS = {
    # From 5 KB to 20 MB of float32.
    "count": [(20 * 8**step + 1, 64, 300) for step in range(5)],
    # From one element to 260 KB a row, with enough rows for several threads.
    "width": [(2**18 // width + 3, width, 5) for width in (1, 5, 33, 256, 1025, 8192, 65_537)],
    # From ids that all collide, to more rows than two passes of a radix sort can order.
    "rows": [(2000, 40, 1), (2000, 40, 100), (2000, 40, 7000), (2000, 4, 2**17), (2000, 1, 2**22)],
}

CASES = [(op, "float32") for op in OPS] + [
    (op, BFLOAT16.name) for op in ("index_add", "scatter_down", "scatter_across")
]


@pytest.mark.needs(Promise.KERNELS)
@pytest.mark.parametrize("ladder", LADDERS)
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_every_op(backend, op, dtype, ladder):
    check_calls(backend, [getattr(Workload(*sizes, dtype), op)() for sizes in LADDERS[ladder]])


@pytest.mark.needs(Promise.KERNELS)
@pytest.mark.parametrize("ladder", LADDERS)
def test_the_gradient_of_bags(backend, ladder):
    for sizes in LADDERS[ladder]:
        call = Workload(*sizes).bags()
        pooled = call.expected()
        expected = reference.embedding_bag_grad(pooled, *call.args, **call.options)
        call.check_vjp(backend, pooled, [expected])


@pytest.mark.needs(Promise.KERNELS)
@pytest.mark.parametrize("width", [4, 25, 100, 260])
def test_a_20_mb_lookup_of_rows_that_share_cache_lines(backend, rng, width):
    table, ids = random_values(rng, (300, width)), random_ids(rng, 5_000_000 // width, 301)
    Call("embedding", table, ids, out_of_range="ignore").check(backend)


@pytest.mark.parametrize("op", ["lerp", "split"])
def test_auto_leaves_small_calls_to_xla_and_takes_large_ones(op):
    on_kernel = []
    for sizes in LADDERS["count"][::4]:
        call = getattr(Workload(*sizes), op)()
        with ja.backend("auto"):
            lowered = jax.jit(call.library).lower(*call.arrays)
        on_kernel.append(f"@jax_aclnn_{op}" in lowered.as_text())
        assert_close(lowered.compile()(*call.arrays), call.expected())
    assert on_kernel == [False, True]


@pytest.mark.needs(Promise.KERNELS)
def test_a_table_past_2_to_the_31_elements(backend):
    rows, width = 2**21 + 2, 1024
    last_row = i32([rows - 1])
    row = (np.arange(width) % 200).astype(np.uint8)[None]

    @jax.jit
    def write_and_read():
        table = ja.index_add(jnp.zeros((rows, width), np.uint8), 0, last_row, row)
        table = ja.scatter_add(table, 0, last_row[None], np.uint8([[7]]))
        return ja.embedding(table, i32([rows - 1, 1])), ja.gather(table, 0, last_row[None])

    expected = np.concatenate([row, 0 * row])
    expected[0, 0] += 7
    assert_equal(write_and_read(), (expected, expected[:1, :1]))


@pytest.mark.needs(Promise.KERNELS)
def test_an_axis_past_2_to_the_31_elements(backend):
    ids = np.uint32([2**31 + 5, 5])

    @jax.jit
    def write_and_read():
        cells = ja.scatter_add(jnp.zeros(2**31 + 6, np.uint8), 0, ids[:1], np.uint8([9]))
        return ja.gather(cells, 0, ids)

    assert_equal(write_and_read(), np.uint8([9, 0]))
