"""`quantize`, and the lookups that take its result."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    FLOATS,
    RUN_TIME_ERRORS,
    Promise,
    assert_close,
    assert_equal,
    bad_index,
    check,
    each_dtype,
    f32,
    i32,
    random_ids,
    random_values,
    refused,
)
from ops.test_buffers import compiled, kernel_calls, shaped, temporary_bytes
from processes import finish, start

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
def test_the_bytes_of_the_contract(backend, bits):
    for table in ([ROW], f32([ROW]), np.array([ROW], BFLOAT16), np.asfortranarray(f32([ROW]))):
        q = ja.quantize(table, bits)
        assert (q.shape, q.bits, q.data.dtype) == ((1, 8), bits, np.uint8)
        assert bytes(np.asarray(q.data)).hex(" ") == BYTES[bits]
    assert_close(q.dequantize(), f32([ROW]))
    assert ja.quantize(np.zeros((0, 8), np.float32), bits).shape == (0, 8)


@each_bits
def test_values_come_back_within_half_a_step(rng, bits):
    table = random_values(rng, (70, 4096))  # Enough for several threads.
    step = np.ptp(table, axis=1, keepdims=True) / (2**bits - 1)
    assert (abs(np.asarray(ja.quantize(table, bits).dequantize()) - table) < 0.52 * step).all()


@each_bits
def test_packing_under_jit_and_vmap_gives_the_same_bytes(backend, bits):
    table = np.concatenate([awkward_rows(), np.tile(TINY_ROWS, 4)])
    constant, expected = jnp.asarray(table), ja.quantize(table, bits)

    @jax.jit
    def pack(table):
        mapped = jax.vmap(lambda x: ja.quantize(x, bits))(table.reshape(2, -1, 8))
        joined = jax.tree.map(lambda x: x.reshape(len(table), -1), mapped)
        return ja.quantize(table, bits), ja.quantize(constant, bits), joined

    assert_equal(pack(table), (expected,) * 3)


def bytes_by_the_formulas(table, bits):
    """The stored layout as docs/tables.md gives it, in NumPy."""
    rows = table.astype(np.float32)
    least, most = (np.take_along_axis(rows, f(rows, 1)[:, None], 1) for f in (np.argmin, np.argmax))
    if bits == 8:
        codes = np.rint((rows - least) * (255 / (most - least + 1e-8))).astype(np.uint8)
        return np.hstack([codes, np.hstack([(most - least) / 255, least]).view(np.uint8)])
    bias = least.astype(np.float16)
    scale = ((most - f32(bias)) / 15).astype(np.float16)
    scale[scale == 0] = 1
    codes = np.rint((rows - f32(bias)) * (1 / f32(scale))).clip(0, 15).astype(np.uint8)
    return np.hstack([codes[:, ::2] | codes[:, 1::2] << 4, np.hstack([scale, bias]).view(np.uint8)])


@each_bits
@each_dtype(FLOATS)
def test_rows_of_every_magnitude_follow_the_formulas(backend, rng, bits, dtype):
    largest = 37 if bits == 8 and dtype != np.float16 else 3.5
    sizes, centres = 10 ** rng.uniform(-46, largest, (20_000, 1)), rng.choice([0, 5], (20_000, 1))
    table = ((rng.standard_normal((20_000, 6)) + centres) * sizes).astype(dtype)
    assert_equal(ja.quantize(table, bits).data, bytes_by_the_formulas(table, bits))


def test_packing_calls_no_python_and_has_no_gradient(backend):
    def total(table):
        return ja.quantize(table).dequantize().sum() + table.sum()

    run = jax.jit(jax.value_and_grad(total))
    assert "callback" not in run.lower(f32([[0, 255]])).as_text()
    assert_equal(run(f32([[0, 255]])), (f32(510), f32([[1, 1]])))


@each_bits
def test_packing_can_be_exported_for_any_number_of_rows(bits):
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), "float32")
    with ja.backend("xla"):
        exported = jax.export.export(jax.jit(lambda x: ja.quantize(x, bits).data))(kind)
    assert bytes(np.asarray(exported.call(f32([ROW])))).hex(" ") == BYTES[bits]


def test_two_threads_pack_the_results_of_other_programs():
    make, pack = jax.jit(lambda x: jnp.tile(x, (100_000, 8))), jax.jit(ja.quantize)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: np.asarray(pack(make(f32([ROW]))).data), range(4)))
    row = bytes_by_the_formulas(f32([ROW * 8]), 8)
    assert all((data == row).all() for data in results)


@pytest.mark.torch
@each_bits
def test_pytorch_makes_and_reads_the_same_bytes(backend, rng, bits):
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
        assert_equal(jax.jit(ja.quantize, static_argnums=1)(table, bits).data, theirs.numpy())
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
def test_a_table_that_cannot_be_packed(backend, table, bits, pattern):
    with refused("quantize", pattern):
        ja.quantize(table, bits)


each_bad_row = pytest.mark.parametrize(
    ("bits", "row", "reason"),
    [
        (8, [0, np.nan], "not finite"),
        (4, [np.inf, 0], "not finite"),
        (8, [-3e38, 3e38], "past the range of float32"),
        (4, [0, 1e6], "past the range of float16"),
    ],
)


@pytest.mark.needs(Promise.RAISES)
@each_bad_row
def test_under_jit_the_first_bad_row_is_named(backend, bits, row, reason):
    table, pack = np.zeros((70, 4096), np.float32), jax.jit(lambda x: ja.quantize(x, bits))
    table[66, 5:7], table[68] = row, np.nan
    with refused("quantize", f"row 66 of the table is {reason}", error=RUN_TIME_ERRORS):
        jax.block_until_ready(pack(table))
    with refused("quantize", r"row \(1, 31\) ", error=RUN_TIME_ERRORS):
        jax.block_until_ready(jax.vmap(pack)(table.reshape(2, 35, -1)))
    assert_equal(pack(np.zeros_like(table)).dequantize(), np.zeros_like(table))


@pytest.mark.needs(Promise.FILLS)
@each_bad_row
def test_where_nothing_can_raise_a_bad_row_reads_nan(backend, bits, row, reason):
    q = jax.jit(lambda x: ja.quantize(x, bits))(f32([[2, 2], row]))
    assert_equal(q.dequantize(), f32([[2, 2], [np.nan, np.nan]]))


def test_data_that_a_tree_map_has_cast():
    cast = jax.tree.map(lambda x: x.astype(BFLOAT16), ja.quantize([ROW]))
    with refused("QuantizedTable.dequantize", "uint8, got bfloat16", "tree map", error=TypeError):
        cast.dequantize()


def test_flax_saves_and_loads_a_table():
    serialization = pytest.importorskip("flax.serialization")
    saved = serialization.to_bytes({"items": ja.quantize([ROW], 4)})
    for bits in (4, 8):  # The saved bits win over those of the template.
        loaded = serialization.from_bytes({"items": ja.quantize([[0, 0]], bits)}, saved)["items"]
        assert_equal(ja.embedding(loaded, [0]), f32([ROW]))


@pytest.mark.parametrize("then", ["ja.quantize([[0, 1]])", "import jax_aclnn.linen"])
def test_a_table_neither_imports_flax_nor_waits_for_it(then):
    pytest.importorskip("flax.linen", exc_type=ImportError)
    program = f"""
import sys, jax_aclnn as ja
finders = list(sys.meta_path)
table = ja.quantize([[0, 15]], 4)
assert "flax" not in sys.modules and sys.meta_path == finders
from flax.serialization import from_bytes, to_bytes
{then}
assert from_bytes(table, to_bytes(table)).dequantize().tolist() == [[0, 15]]
"""
    finish(start("-c", program))


def test_the_repr_has_the_shape_and_the_bits():
    table = ja.quantize([ROW] * 3, 4)
    assert repr(table) == "QuantizedTable(shape=(3, 8), bits=4)"
    assert repr(jax.tree.map(lambda _: "leaf", table)) == "QuantizedTable(data='leaf', bits=4)"


def test_the_repr_of_a_view_has_the_shape_of_its_own_table():
    tables = ja.TableSet({"a": ja.Table(2, 8), "b": ja.Table(3, 8)}, {})
    params = tables.pack({"a": [ROW] * 2, "b": [ROW] * 3})
    views = [tables.view(x, "b") for x in (params, jax.tree.map(ja.quantize, params))]
    assert repr(views[0]) == "TableView(shape=(3, 8), dtype=float32)"
    assert repr(views[1]) == "TableView(shape=(3, 8), bits=8)"
    assert all("'leaf'" in repr(jax.tree.map(lambda _: "leaf", view)) for view in views)


@each_bits
@pytest.mark.parametrize(("mode", "width"), [("sum", 16), ("mean", 302)])
def test_long_bags_among_short_ones_are_accurate(rng, bits, mode, width):
    table = ja.quantize(f32(rng.normal(size=(5000, width))), bits)
    offsets = i32(np.cumsum([0, 3, 60_000, 0, 256, 257, 300, 5]))
    ids = i32(rng.integers(0, 5000, offsets[-1]))
    weights = f32(rng.random(len(ids))) if mode == "sum" else None
    values = np.float64(table.dequantize())
    with ja.backend("cpu"):
        pooled = ja.embedding_bag(table, ids, offsets[:-1], mode=mode, per_sample_weights=weights)
    for got, begin, end in zip(np.asarray(pooled), offsets, offsets[1:], strict=False):
        own = weights[begin:end] if mode == "sum" else np.ones(end - begin) / max(end - begin, 1)
        expected = np.bincount(ids[begin:end], own, 5000) @ values
        tolerance = 1e-6 if end - begin > 256 else 1e-4
        assert abs(got - expected).max() <= tolerance * abs(expected).max()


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
