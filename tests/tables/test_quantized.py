"""`quantize`, and the lookups that take its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    RUN_TIME_ERRORS,
    Promise,
    assert_close,
    assert_equal,
    bad_index,
    check,
    f32,
    i32,
    random_ids,
    random_values,
    refused,
)
from ops.test_buffers import compiled, kernel_calls, shaped, temporary_bytes

from .model import packed

each_bits = pytest.mark.parametrize("bits", [8, 4])

ROW = [0, 1, 2, 3, 4, 5, 6, 15]
BYTES = {8: "00 11 22 33 44 55 66 ff f1 f0 70 3d 00 00 00 00", 4: "10 32 54 f6 00 3c 00 00"}


def awkward_rows():
    pairs = [
        (0, 0),
        (0.1, 0.1),  # In float16 the minimum is below the row,
        (0.3, 0.3),  # and here above it.
        (1000.3, 1000.4),
        (-1e-9, 1e-9),
        (1e-7, 1e-6),
        (-65504, 65504),
        (0, 9e5),
        (-3, -2),
    ]
    ties = [[0, 0.5, 1.5, 2.5, 3.5, 4.5, 14.5, top] for top in (15, 255)]
    return f32([*(np.linspace(low, high, 8) for low, high in pairs), *ties, [-0.0] * 8])


# The order decides which zero is the bias. The scales of the last two rows are subnormal.
TINY_ROWS = f32([[0, -0.0], [-0.0, 0], [-1e-40, 3e-39], [0, 1e-37]])


@each_bits
def test_the_bytes_of_the_contract(bits):
    for table in ([ROW], f32([ROW]), np.array([ROW], BFLOAT16), np.asfortranarray(f32([ROW]))):
        q = ja.quantize(table, bits)
        assert (q.shape, q.bits, q.data.dtype) == ((1, 8), bits, np.uint8)
        assert bytes(np.asarray(q.data)).hex(" ") == BYTES[bits]
    assert_close(q.dequantize(), f32([ROW]))
    assert ja.quantize(np.zeros((0, 8), np.float32), bits).shape == (0, 8)


@each_bits
def test_values_come_back_within_half_a_step(rng, bits):
    table = random_values(rng, (70, 4096))  # More than is packed at once.
    step = np.ptp(table, axis=1, keepdims=True) / (2**bits - 1)
    assert (abs(np.asarray(ja.quantize(table, bits).dequantize()) - table) < 0.52 * step).all()


@each_bits
def test_packing_under_jit_and_vmap_gives_the_same_bytes(bits):
    table = awkward_rows()
    constant, expected = jnp.asarray(table), ja.quantize(table, bits)

    @jax.jit
    def pack(table):
        mapped = jax.vmap(lambda x: ja.quantize(x, bits))(table.reshape(2, -1, 8))
        joined = jax.tree.map(lambda x: x.reshape(len(table), -1), mapped)
        return ja.quantize(table, bits), ja.quantize(constant, bits), joined

    assert_equal(pack(table), (expected,) * 3)


@pytest.mark.torch
@each_bits
def test_pytorch_makes_and_reads_the_same_bytes(rng, bits):
    torch = pytest.importorskip("torch")
    prepack, unpack = (
        getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else '4bit'}_{name}")
        for name in ("prepack", "unpack")
    )
    scales = f32(10 ** rng.uniform(-6, 3, (2000, 1)))
    tables = [random_values(rng, (2000, width)) * scales for width in (2, 64, 130 + bits // 8)]
    for table in [*tables, tables[1] + 7, TINY_ROWS, awkward_rows(), np.tile(awkward_rows(), 5)]:
        theirs, ours = prepack(torch.tensor(table)), ja.quantize(table, bits)
        assert_equal(ours.data, theirs.numpy())
    values = unpack(torch.tensor(np.asarray(ours.data))).numpy()
    read = ja.QuantizedTable.from_packed(theirs, bits).dequantize()
    for got, wanted in zip(np.asarray(read), values, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("table", "bits", "pattern"),
    [
        ([[0, 1], [np.nan, 1]], 8, "row 1 .* not finite"),
        ([[0, np.inf]], 4, "row 0 .* not finite"),
        ([[-np.inf, 0]], 8, "row 0 .* not finite"),
        ([[0, 1], [0, 1], [-7e4, 0]], 4, "row 2 .* float16"),
        ([[0, 1e6]], 4, "row 0 .* float16"),
        ([[-3e38, 3e38]], 8, "row 0 .* float32"),
        ([[0, 1, 2]], 4, "even, got 3"),
        ([[0, 1]], 2, "8 or 4, got 2"),
        ([0, 1], 8, "2-D"),
        ([[]], 8, "2-D"),
        (i32([[0, 1]]), 8, "got int32"),
    ],
)
def test_a_table_that_cannot_be_packed(table, bits, pattern):
    with refused("quantize", pattern):
        ja.quantize(table, bits)


def test_a_bad_row_is_refused_under_jit_and_counted_from_the_start():
    table = np.zeros((70, 4096), np.float32)
    table[66, 5] = np.nan
    with refused("quantize", "row 66 ", error=RUN_TIME_ERRORS):
        jax.block_until_ready(jax.jit(ja.quantize)(table))
    assert not jax.jit(ja.quantize)(table[:66]).data.any()


@pytest.mark.parametrize(
    ("data", "bits", "pattern"),
    [
        (np.zeros((2, 9), np.int8), 8, "uint8, got int8"),
        (np.zeros(9, np.uint8), 8, "2-D"),
        (np.zeros((2, 8), np.uint8), 8, "8 bytes of scale and bias"),
        (np.zeros((2, 4), np.uint8), 4, "4 bytes of scale and bias"),
        (np.zeros((2, 9), np.uint8), 16, "8 or 4"),
    ],
)
def test_bytes_that_are_no_table(data, bits, pattern):
    with refused("QuantizedTable.from_packed", pattern):
        ja.QuantizedTable.from_packed(data, bits)
    for op in ("embedding", "embedding_bag"):
        with refused(op, pattern):
            getattr(ja, op)(ja.QuantizedTable(data, bits), [[0]])


def test_bad_weights(rng):
    q, _ = packed(rng, 3, 2, 8)
    for weights, mode, pattern in [
        (f32([[1]]), "mean", 'need mode "sum"'),
        (f32([1]), "sum", "shape of indices"),
        (i32([[1]]), "sum", "float32, got int32"),
    ]:
        with refused("embedding_bag", "per_sample_weights", pattern):
            ja.embedding_bag(q, [[0]], mode=mode, per_sample_weights=weights)


def lookups(ops, table, ids, offsets, weights):
    ignoring = {"out_of_range": "ignore"}
    flat = {"offsets": offsets, "include_last_offset": True, "padding_idx": -2, **ignoring}
    return [
        ops.embedding(table, ids, **ignoring),
        ops.embedding_bag(table, ids, mode="mean", out_of_range="wrap"),
        ops.embedding_bag(table, ids.ravel(), mode="mean", **flat),
        ops.embedding_bag(table, ids.ravel(), mode="max", **flat),
        ops.embedding_bag(table, ids.ravel(), mode="sum", per_sample_weights=weights, **flat),
    ]


@pytest.mark.parametrize(("bits", "width"), [(8, 1), (4, 6), (4, 262), (8, 131), (8, 64), (4, 64)])
def test_lookups_read_the_values_that_the_bytes_stand_for(backend, rng, bits, width):
    q, values = packed(rng, 6, width, bits)
    args = random_ids(rng, (8, 5), 6, stray=True), i32([0, 0, 1, 9, 37]), random_values(rng, 40)
    run = jax.jit(lambda *args: lookups(ja, *args))
    check(backend, lambda: run(q, *args), lookups(reference, values, *args), exact_if=None)


@each_bits
def test_derivatives_in_the_weights_and_vmap(backend, rng, bits):
    q, values = packed(rng, 6, 10, bits)
    ids, weights = i32([[0, 5, 2], [2, 9, 1]]), random_values(rng, (2, 3))
    rows = values[np.minimum(ids, 5)] * f32((ids < 6) & (ids != 1))[..., None]

    def bags(q, ids, weights):
        options = {"per_sample_weights": weights, "padding_idx": 1, "out_of_range": "ignore"}
        return ja.embedding_bag(q, ids, mode="sum", **options)

    @jax.jit
    def run(q, ids, weights):
        gradient = jax.grad(lambda weights: (bags(q, ids, weights) ** 2).sum() / 2)
        both = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), q)
        return (
            jax.jvp(gradient, [weights], [jnp.ones_like(weights)]),
            jax.vmap(bags, (None, 0, 0))(q, ids[:, None], weights[:, None])[:, 0],
            jax.vmap(bags, (0, None, None))(both, ids[:1], weights[:1])[:, 0],
        )

    pooled = np.einsum("bk,bkw->bw", weights, rows)
    slopes = tuple(np.einsum("bw,bkw->bk", x, rows) for x in (pooled, rows.sum(1)))
    by_table = np.stack([weights[0] @ table[ids[0]] for table in (values, values[::-1])])
    assert_close(run(q, ids, weights), (slopes, pooled, by_table))


@pytest.mark.needs(Promise.RAISES)
def test_a_bad_id_raises(backend, rng):
    q, _ = packed(rng, 3, 2, 4)
    for op in ("embedding", "embedding_bag"):
        with bad_index(op, 3, "(0, 1)", 3):
            getattr(ja, op)(q, [[0, 3]]).block_until_ready()


@pytest.mark.needs(Promise.FILLS)
@each_bits
def test_where_nothing_can_raise_a_bad_id_reads_nan(backend, rng, bits):
    q, values = packed(rng, 3, 2, bits)
    run = jax.jit(lambda q, ids: [ja.embedding(q, ids), ja.embedding_bag(q, ids[:, None])])
    assert_equal(run(q, i32([3, 1])), [f32([[np.nan] * 2, values[1]])] * 2)


@pytest.mark.needs(Promise.KERNELS)
def test_a_bag_is_one_kernel_call_that_decodes_nothing_into_memory(backend):
    q = ja.QuantizedTable(shaped(100_000, 72, dtype=np.uint8), 8)
    program = compiled(ja.embedding_bag, q, shaped(100, 50, dtype=np.int32))
    assert kernel_calls(program.as_text()) == ["jax_aclnn_quantized_bag"]
    assert temporary_bytes(program) < 100 * 50
