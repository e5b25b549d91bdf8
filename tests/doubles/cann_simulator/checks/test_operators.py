"""The simulated operators compute the right values, and check their arguments."""

import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from doubles.cann_simulator import (
    CHIP_WITHOUT_BFLOAT16,
    CHIPS,
    FUNCTIONS,
    GARBAGE,
)
from doubles.cann_simulator.checks.common import (
    FAULT,
    INNER_NULLPTR,
    INVALID,
    MAX,
    MEAN,
    NO_KERNEL,
    NULLPTR,
    SUM,
    W,
    assert_violation,
    lookup,
    reopen,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CANN exists only for Linux")


def test_bad_indices_pass_phase_1(acl, sim):
    weight, ids, out = lookup(acl, [3, 1])
    assert acl.run("Embedding", weight, ids, out) == 0
    assert acl.read(out).tobytes() == bytes([GARBAGE] * 8) + W[1].tobytes()
    assert_violation(sim, "out of range")
    assert acl.launch("Embedding", *lookup(acl, [-1])) == 0
    assert acl.aclrtSynchronizeStream(None) == FAULT
    assert_violation(sim, "out of range")


def test_phase_1_checks(acl, sim):
    def zeros(*shape, dtype=np.float32):
        return acl.tensor(np.zeros(shape, dtype))

    def gather(*shape, dtype=np.float32):
        x, out = zeros(*shape, dtype=dtype), zeros(*shape, dtype=dtype)
        return acl.run("Gather", x, 0, zeros(*shape, dtype=np.int32), out)

    def split(n, size, *lengths, dtype=np.float32):
        pieces = acl.tensor_list(*(zeros(length, dtype=dtype) for length in lengths))
        return acl.run("SplitTensor", zeros(n, dtype=dtype), size, 0, pieces)

    assert acl.run("Embedding", zeros(3, 2), None, zeros(1, 2)) == NULLPTR
    assert acl.run("Embedding", zeros(3, 2), acl.tensor([0]), zeros(1, 3)) == INNER_NULLPTR
    assert (gather(*[1] * 8), gather(*[1] * 9)) == (0, INVALID)
    assert (gather(1, dtype=np.uint32), gather(1, dtype=np.complex64)) == (0, INVALID)
    assert (split(0, 0, 0), split(0, 1, 0), split(3, 0, 3)) == (0, INVALID, INVALID)
    assert (split(3, 2, 2), split(3, 2, 2, 1, 5), split(3, 3, 2)) == (INVALID, 0, INNER_NULLPTR)
    assert split(1, 1, 1, dtype=np.uint32) == INVALID
    assert (gather(1, dtype=bfloat16), split(1, 1, 1, dtype=bfloat16)) == (0, 0)
    with sim.settings(chip=CHIP_WITHOUT_BFLOAT16):
        assert (gather(1, dtype=bfloat16), split(1, 1, 1, dtype=bfloat16)) == (NO_KERNEL,) * 2
        assert acl.run("InplaceZero", zeros(1, dtype=bfloat16)) == INVALID


def test_gather_reads_a_strided_view_and_wraps_negatives(acl):
    x = np.arange(24, dtype=np.int16).reshape(4, 6)
    view = acl.view(acl.address(acl.tensor(x)), x.dtype, [3, 3], [2, 6], offset=7, stored=[24])
    index, out = np.array([[2, -3], [-1, 1]]), acl.tensor(np.zeros((2, 2), x.dtype))
    assert acl.run("Gather", view, -1, acl.tensor(index), out) == 0
    assert_array_equal(acl.read(out), np.take_along_axis(x[1:, 1::2].T[:2], index, 1))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.int8, np.bool_, np.complex128])
def test_scatter_add_overwrites_self(acl, dtype):
    x, out, src = (acl.tensor(W, dtype) for _ in range(3))
    assert acl.run("ScatterAdd", x, 0, acl.tensor([[2], [2]]), src, out) == 0
    for tensor in (x, out):
        assert_array_equal(acl.read(tensor), np.array([[1, 2], [3, 4], [9, 6]], dtype))


def test_index_add_updates_self_and_skips_out_when_empty(acl):
    x, out, two = acl.tensor(W), acl.tensor(0 * W), acl.scalar(2)
    assert acl.run("IndexAdd", x, 0, acl.tensor([], np.int32), acl.tensor(W[:0]), two, out) == 0
    assert not acl.read(out).any()
    assert acl.run("IndexAdd", x, 1, acl.tensor([1, 1]), acl.tensor(W), two, out) == 0
    assert acl.read(x).tolist() == acl.read(out).tolist() == [[1, 8], [3, 18], [5, 28]]


def test_only_scatter_add_promises_to_sum_halves_in_float32(acl):
    ids, ones = acl.tensor(np.zeros(1000, np.int32)), acl.tensor(np.ones(1000), bfloat16)
    a, b = acl.tensor([0], bfloat16), acl.tensor([0], bfloat16)
    assert acl.run("ScatterAdd", a, 0, ids, ones, a) == 0
    assert acl.run("IndexAdd", b, 0, ids, ones, acl.scalar(1), b) == 0
    assert (acl.read(a).item(), acl.read(b).item()) == (1000, 256)


@pytest.mark.parametrize(
    ("padding", "by_frequency", "expected"),
    [
        (-1, 0, [[3, 4], [0, 0], [6, 8]]),
        (0, 0, [[0, 0], [0, 0], [6, 8]]),
        (-1, 1, [[3, 4], [0, 0], [3, 4]]),
    ],
)
def test_embedding_dense_backward(acl, padding, by_frequency, expected):
    grad, ids, out = acl.tensor(W), acl.tensor([2, 0, 2]), acl.tensor(W)
    assert acl.run("EmbeddingDenseBackward", grad, ids, 3, padding, by_frequency, out) == 0
    assert_array_equal(acl.read(out), expected)


@pytest.mark.parametrize(
    ("chip", "dtype", "start", "end", "weight", "expected"),
    [
        ("Ascend910B2", np.float32, 1e8, 1, 1, 1),
        ("Ascend910B2", np.float32, 1, 2**24 + 2, -1, 1 - 2**24),  # the first branch
        ("Ascend910B2", bfloat16, 1024, 0, 0.999, 0),
        ("Ascend950PR", bfloat16, 1024, 0, 0.999, 1.0234375),
    ],
)
def test_lerps_branches_and_rounds_its_weight(acl, sim, chip, dtype, start, end, weight, expected):
    x, y, out = acl.tensor([start] * 2, dtype), acl.tensor(end, dtype), acl.tensor([7, 7], dtype)
    with sim.settings(chip=chip):
        assert acl.run("Lerps", x, y, acl.scalar(weight), out) == 0
        assert acl.run("InplaceLerps", x, y, acl.scalar(weight)) == 0
    assert acl.read(out).tolist() == acl.read(x).tolist() == [expected] * 2


def test_lerp_broadcasts_a_tensor_weight(acl):
    end, weight = np.float32([[0], [8], [16]]), np.float32([0.25, 0.75])
    x, y, w, out = map(acl.tensor, (W, end, weight, W))
    assert (acl.run("Lerp", x, y, w, out), acl.run("InplaceLerp", x, y, w)) == (0, 0)
    assert_array_equal([acl.read(out), acl.read(x)], [W + weight * (end - W)] * 2)


def test_split_and_cat(acl):
    x = np.arange(10).reshape(2, 5)
    source, out = acl.tensor(x), acl.tensor(0 * x)
    pieces = [acl.tensor(np.zeros((2, n), x.dtype)) for n in (3, 2)]
    assert acl.run("SplitTensor", source, 3, -1, acl.tensor_list(*pieces)) == 0
    assert acl.run("Cat", acl.tensor_list(*pieces[::-1]), 1, out) == 0
    assert_array_equal(acl.read(out), np.roll(x, 2, axis=1))
    sizes = acl.aclCreateIntArray(np.array([2, 3]), 2)
    assert acl.run("SplitWithSize", source, sizes, 1, acl.tensor_list(*pieces[::-1])) == 0
    assert acl.run("InplaceZero", pieces[1]) == 0
    assert_array_equal(np.hstack([acl.read(piece) for piece in pieces[::-1]]), x * (x % 5 > 1))


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_casts_to_and_from_half_types_match_numpy(acl, half):
    every_half = np.arange(2**16, dtype=np.uint16).view(half)
    every_tie = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32)
    for values, dtype in [(every_half, np.float32), (every_tie, half)]:
        out = acl.tensor(np.zeros(values.shape, dtype))
        assert acl.run("SplitTensor", acl.tensor(values), values.size, 0, acl.tensor_list(out)) == 0
        with np.errstate(all="ignore"):
            expected = values.astype(dtype).astype(np.float32)
            assert_array_equal(acl.read(out).astype(np.float32), expected)


LACKING = {"A2": set(), "A3": set(), "950": {"Gather", "IndexAdd"}}
LACKING["910"] = LACKING["950"] | {"Scatter", "ScatterAdd", "InplaceIndexCopy"}
LACKING["310P"] = LACKING["910"] | {
    "EmbeddingDenseBackward",
    "Lerps",
    "InplaceLerps",
    "SplitWithSize",
}
LACKING["310B"] = LACKING["310P"] | {
    "Lerp",
    "InplaceLerp",
    "Cat",
    "EmbeddingBag",
    "IndexSelect",
    "SplitTensor",
}


@pytest.mark.parametrize("chip", CHIPS)
def test_a_chip_lacks_some_operators(acl, sim, chip):
    ops = {f[5:-16] for f in FUNCTIONS if f.endswith("GetWorkspaceSize")}
    # Every argument is a pointer to zero, and no live handle: an op that exists rejects it.
    arguments = [np.zeros(1, np.int64)] * 13
    with sim.settings(chip=CHIPS[chip]):
        assert {op for op in ops if acl.plan(op, *arguments)[0] == NO_KERNEL} == LACKING[chip]
    sim.clear()


@pytest.mark.parametrize("dtype", [bfloat16, np.uint16, np.uint64, np.complex128])
def test_index_select_and_index_copy(acl, dtype):
    x, ids, out = acl.tensor(W, dtype), acl.tensor([1, 0, 1]), acl.tensor(np.zeros((3, 3)), dtype)
    assert acl.run("IndexSelect", x, -1, ids, out) == 0
    assert_array_equal(acl.read(out), W[:, [1, 0, 1]].astype(dtype))
    assert acl.run("IndexSelect", x, 0, acl.tensor(2), acl.tensor(W[:1], dtype)) == 0
    assert acl.run("IndexSelect", x, 0, ids, out) == INVALID
    assert acl.run("IndexSelect", x, 1, acl.tensor([[1, 0, 1]]), out) == INVALID
    status = acl.run("InplaceIndexCopy", x, 0, ids, acl.tensor(W + 10, dtype))
    assert status == (INVALID if dtype == np.uint64 else 0)
    assert status or acl.read(x).tolist() == [[13, 14], [11, 12], [5, 6]]


@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.complex64])
@pytest.mark.parametrize(("reduce", "expected"), [(0, 3), (1, 12), (2, 60)])
def test_scatter(acl, dtype, reduce, expected):
    x, ids, src = acl.tensor([1, 5], dtype), acl.tensor([1, 1]), acl.tensor([3, 4], dtype)
    assert [acl.run("Scatter", x, 0, ids, src, r, x) for r in (3, reduce)] == [INVALID, 0]
    assert acl.read(x).tolist() == [1, expected]


def bag(acl, ids, offsets, mode=SUM, *, table=W, scales=None, last=0, padding=-1, on_950=False):
    """The status, then output, offset2bag, bagSize and maxIndices."""
    n = len(offsets) - last
    argmax = (n, 2) if mode == MAX else 0 if on_950 else n
    shapes = len(ids), len(offsets) if on_950 else n, argmax
    outputs = [acl.tensor(np.zeros((n, 2), np.float32))]
    outputs += [acl.tensor(np.zeros(shape, np.int64)) for shape in shapes]
    inputs = acl.tensor(table), acl.tensor(ids, np.int32), acl.tensor(offsets)
    scales = scales and acl.tensor(scales, np.float32)
    status = acl.run("EmbeddingBag", *inputs, 0, mode, 0, scales, last, padding, *outputs)
    return [status] if status else [status, *(acl.read(output).tolist() for output in outputs)]


def test_embedding_bag(acl):
    garbage = np.full(8, GARBAGE, np.uint8).view(np.float32).tolist()
    ids, offsets = [2, 0, 1, 1], [0, 3, 3]
    assert bag(acl, ids, offsets)[:4] == [0, [[9, 12], garbage, [3, 4]], [0, 0, 0, 2], [3, 0, 1]]
    assert bag(acl, ids, offsets, MEAN, padding=1)[1] == [[3, 4], garbage, garbage]
    assert bag(acl, [2, -1, 0], [0], scales=[2, 5, -1])[1] == [[9, 10]]
    _, out, _, _, argmax = bag(acl, ids, [0], MAX, table=np.where(W == 5, np.nan, W))
    assert (out, argmax) == ([[3, 6]], [[1, 2]])
    assert bag(acl, [], [0])[:2] == [0, [[0, 0]]]
    assert bag(acl, [0], [0], MEAN, scales=[1]) == [INVALID]


def test_embedding_bag_differs_on_950(acl, sim):
    assert bag(acl, [0, 1], [0, 1], last=1)[1] == [[4, 6]]
    assert bag(acl, [0, 1], [0, 1], last=1, on_950=True) == [INVALID]
    with sim.settings(chip=CHIPS["950"]):
        assert bag(acl, [0, 1], [0, 1], last=1) == [INVALID]
        assert bag(acl, [0, 1], [0, 1], last=1, on_950=True)[1] == [[1, 2]]


@pytest.mark.parametrize("bad", [-1, 3])
def test_more_bad_indices_are_violations(acl, sim, bad):
    x, ids, row = acl.tensor(W), acl.tensor([bad]), acl.tensor(W[:1])
    for attempt in [
        lambda: acl.run("IndexSelect", x, 0, ids, row),
        lambda: acl.run("InplaceIndexCopy", x, 0, ids, row),
        lambda: acl.run("Scatter", x, 0, acl.tensor([[bad]]), row, 0, x),
        lambda: bag(acl, [bad], [0], padding=0)[0],
        lambda: bag(acl, [0], [0, bad])[0],
    ]:
        assert attempt() == FAULT
        assert_violation(sim, "out of range")
        reopen(acl)
