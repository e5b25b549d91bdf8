"""A few values that plain XLA adds to a large table, which it must neither copy nor widen."""

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    BFLOAT16,
    HALVES,
    Call,
    assert_equal,
    each_dtype,
    i32,
)

ADDS = {
    "index_add": lambda x, ids, rows: ja.index_add(x, 0, ids[:, 0], rows),
    "scatter_add": lambda x, ids, rows: ja.scatter_add(x, 0, ids, rows),
    "cropped scatter_add": lambda x, ids, rows: ja.scatter_add(x, 0, ids[:, :3], rows),
}


@each_dtype([*HALVES, np.dtype("float32")])
@pytest.mark.parametrize("add", ADDS.values(), ids=list(ADDS))
def test_a_portable_add_to_a_donated_table_holds_nothing_of_its_size(add, dtype):
    rows = 1 << 18
    types = [((rows, 8), dtype), ((16, 8), np.int32), ((16, 8), dtype)]
    with ja.backend("xla"):
        lowered = jax.jit(add, donate_argnums=0).lower(*(jax.ShapeDtypeStruct(*t) for t in types))
    # JAX 0.10 has no way to scatter bfloat16 in place on the CPU, but it must not widen it.
    copy = rows * 8 * 2 if dtype == BFLOAT16 and jax.__version_info__ < (0, 11) else 0
    assert lowered.compile().memory_analysis().temp_size_in_bytes < copy + rows


@each_dtype(HALVES)
@pytest.mark.parametrize(
    ("op", "dim", "ids_shape", "shape"),
    [
        ("index_add", 0, (12,), (12, 40)),
        ("index_add", 1, (12,), (40, 12)),
        ("scatter_add", 0, (12, 40), (12, 40)),
        ("scatter_add", 1, (7, 12), (7, 12)),
    ],
    ids=str,
)
def test_a_portable_add_of_few_halves_rounds_once(rng, dtype, op, dim, ids_shape, shape):
    # Small integers add exactly in float32, in any order, and not in a half type.
    table, values = (rng.integers(-2048, 2048, each).astype(dtype) for each in [(40, 40), shape])
    ids = rng.choice(i32([-1, 0, 5, 39, 40]), ids_shape)
    with ja.backend("xla"):
        call = Call(op, table, dim, ids, values, out_of_range="ignore")
        assert_equal(jax.jit(call.library)(*call.arrays), call.expected())
