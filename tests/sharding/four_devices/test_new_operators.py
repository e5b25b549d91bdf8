"""An operator with only a signature and a portable form is right on a mesh, or it is refused."""

import jax
import numpy as np
import pytest

from helpers import assert_equal, f32, i32
from jax_aclnn._backends import current_backend
from jax_aclnn._core.partition import INDEXED, Result, Signature
from jax_aclnn._core.primitive import Primitive
from jax_aclnn._ops.indexed import Indexed, IndexParams, Read, Write
from sharding.cases import FIRST, WHOLE
from sharding.four_devices.meshes import line, put_all

TABLE, IDS, VALUES = f32(range(1, 9)), i32([7, 0, 3, 3]), f32([10, 20, 30, 40])
LABELS = {"table": (INDEXED,), "ids": ("id",), "values": ("id",)}
each_layout = pytest.mark.parametrize(
    "specs", [(FIRST, WHOLE), (WHOLE, FIRST), (FIRST, FIRST)], ids=["rows", "batch", "both"]
)


class Doubled(Primitive):
    name = "test_doubled"
    operands = Read

    def signature(self, x, p):
        return Signature(LABELS, [Result("values", x.ids.shape, x.table.dtype, ("id",))])

    def portable(self, x, p):
        return 2 * x.table.at[x.ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


class IndexedDoubled(Doubled, Indexed):
    pass


class Subtract(Indexed):
    name = "test_subtract"
    operands = Write

    def signature(self, x, p):
        return Signature(LABELS, [Result.replacing("table", x.table, (INDEXED,))])

    def portable(self, x, p):
        return x.table.at[x.ids].add(-x.values, mode="drop", wrap_negative_indices=False)


def run(op, arrays, specs):
    p = IndexParams(op="new", backend=current_backend(), axis=0, raises=True)
    return jax.jit(lambda *x: op(op.operands(*x), p))(*put_all(line(), arrays, specs))


@each_layout
def test_a_read(specs):
    assert_equal(run(IndexedDoubled(), [TABLE, IDS], specs), 2 * TABLE[IDS])


@each_layout
def test_a_sum(specs):
    expected = TABLE.copy()
    np.subtract.at(expected, IDS, VALUES)
    assert_equal(run(Subtract(), [TABLE, IDS, VALUES], (*specs, specs[1])), expected)


def test_an_operator_that_cannot_shift_its_ids_refuses_sharded_rows():
    with pytest.raises(NotImplementedError, match="must derive from Indexed"):
        run(Doubled(), [TABLE, IDS], (FIRST, WHOLE))
