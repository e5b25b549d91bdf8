"""What the shared suites do not reach: long runs, every width, alignment and very large tables."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from cuda import workload
from helpers import (
    Call,
    Promise,
    assert_close,
    assert_equal,
    assert_same_bits,
    i32,
    random_values,
)

pytestmark = [pytest.mark.needs(Promise.GPU_KERNELS), pytest.mark.usefixtures("backend")]

# Runs that start and end on both sides of the edges of pieces of 32 and of 1,024.
RUNS = [1, 31, 32, 33, 64, 5, 858, 1024, 2, 3070, 1, 1023, 2049]


def shuffled_runs(rng):
    return rng.permutation(np.repeat(np.arange(len(RUNS), dtype="int32"), RUNS))


@pytest.mark.parametrize("groups", [1, 2])
def test_each_term_of_a_long_run_is_added_once(rng, groups):
    ids = np.stack([shuffled_runs(rng) for _ in range(groups)])
    ids[-1, ::50] = -1
    rows = rng.integers(-99, 100, (*ids.shape, 8)).astype("float32")
    expected = np.ones((groups, len(RUNS) + 1, 8), "float32")
    np.add.at(expected, (np.arange(groups)[:, None], ids), rows)

    def add(ids, rows):
        return ja.index_add(jnp.ones((len(RUNS), 8)), 0, ids, rows, out_of_range="ignore")

    assert_equal(jax.jit(jax.vmap(add))(ids, rows), expected[:, :-1])


def test_sums_have_the_same_bits_on_every_run(rng):
    ids = shuffled_runs(rng)
    add = jax.jit(lambda rows: ja.index_add(jnp.zeros((len(RUNS), 12)), 0, ids, rows))
    rows = random_values(rng, (len(ids), 12))
    for _ in range(3):
        assert_same_bits(add(rows), add(rows))


@pytest.mark.parametrize("width", [1, 1030, 4100])
def test_rows_narrower_and_wider_than_a_block(rng, width):
    table, ids = random_values(rng, (5, width)), i32([[4, 0], [4, 4]])
    Call("embedding", table, ids).check("cuda")
    Call("embedding_bag", table, ids, mode="mean").check("cuda")
    Call("index_add", table, 0, ids.ravel(), table[:4]).check("cuda")


def test_more_groups_than_a_grid_has(rng):
    tables, ids = random_values(rng, (66_000, 2, 64)), rng.integers(2, size=66_000, dtype="int32")
    assert_equal(jax.jit(jax.vmap(ja.embedding))(tables, ids), tables[np.arange(66_000), ids])


def on_xla(*arguments):
    with ja.backend("xla"):
        return jax.jit(workload.every_job)(*arguments)


@pytest.mark.parametrize(("dtype", "width"), [*workload.TABLES, ("float16", 16)])
def test_every_job_agrees_with_xla(dtype, width):
    arguments = workload.arguments(dtype, width)
    assert_close(jax.jit(workload.every_job)(*arguments), on_xla(*arguments))


def test_buffers_that_are_not_aligned(emulator):
    """One at a time, which faults if a job reads in packs a field that is not listed as packed."""
    arguments = workload.arguments()
    lowered, expected = jax.jit(workload.every_job).lower(*arguments), on_xla(*arguments)
    names = re.findall(r'operands = "(.*?)".* results = "(.*?)"', lowered.as_text())
    program = lowered.compile()
    for position in range(max(len(" ".join(both).split()) for both in names)):
        emulator.misalign([position])
        assert_close(program(*arguments), expected)


def test_a_table_past_2_to_the_31_elements():
    rows, width = 2**21 + 2, 1024
    last, row = i32([rows - 1]), (np.arange(width) % 200).astype(jnp.bfloat16)[None]

    @jax.jit
    def write_and_read():
        table = ja.index_add(jnp.zeros((rows, width), row.dtype), 0, last, row)
        table = ja.optim.apply_updates(table, ja.sparse.RowGrad.from_rows(last, row, table.shape))
        return ja.embedding(table, i32([rows - 1, 1])), ja.embedding_bag(table, last[None])

    assert_equal(write_and_read(), (np.concatenate([row + row, row - row]), row + row))
