"""What the compiled programs hold: kernel calls, temporaries and donated buffers.

XLA's memory analysis sees the program's buffers, not the scratch memory inside a kernel.
"""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    BFLOAT16,
    Call,
    Promise,
    assert_equal,
    batch,
    each_dtype,
    random_ids,
    random_values,
)

from .examples import READS, SEGMENTED, each_example, indexed

pytestmark = pytest.mark.needs(Promise.KERNELS)


def compiled(function, *args, **options):
    return jax.jit(function, **options).lower(*args).compile()


def kernel_calls(program_text):
    return re.findall(r'(?:custom_call_target="|custom_call @)(jax_aclnn_\w+)', program_text)


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@each_example
def test_vmap_never_loops_and_makes_as_many_kernel_calls_as_one_example(backend, rng, draw):
    calls = [draw(rng) for _ in range(3)]
    call = calls[0]
    alone = len(kernel_calls(jax.jit(call.library).lower(*call.arrays).as_text()))
    assert alone >= 1 if call.op in [*SEGMENTED, "scatter_reduce"] else alone == 1
    for in_axes in itertools.product((0, None), repeat=len(call.arrays)):
        if 0 in in_axes:
            mapped = jax.jit(jax.vmap(call.library, in_axes))
            text = mapped.lower(*batch(calls, in_axes)[0]).as_text()
            assert len(kernel_calls(text)) == alone, in_axes
            assert "stablehlo.while" not in text, in_axes


@pytest.mark.parametrize("op", READS)
@pytest.mark.parametrize("depth", [1, 2])
def test_vmap_over_ids_makes_one_call_and_no_copy_of_the_table(backend, rng, op, depth):
    call = indexed(op, rng, random_ids(rng, 8, 3), size=50_000)
    table, ids, *others = call.arrays

    def read(table, ids):
        return call.library(table, ids, *others)

    for _ in range(depth):
        read, ids = jax.vmap(read, (None, 0)), np.stack([ids] * 4)
    program = compiled(read, table, ids)
    assert len(kernel_calls(program.as_text())) == 1
    assert temporary_bytes(program) < table.nbytes / 10


@pytest.mark.parametrize("op", READS)
def test_the_gradient_of_a_shared_table_is_not_made_per_example(backend, rng, op):
    call = indexed(op, rng, random_ids(rng, 8, 3), size=50_000)
    table, ids, *others = call.arrays

    def loss(table, all_ids):
        return (jax.vmap(lambda ids: call.library(table, ids, *others))(all_ids) ** 2).sum()

    program = compiled(jax.grad(loss), table, np.stack([ids] * 4))
    assert temporary_bytes(program) < table.nbytes / 10


def updates(rng, dtype):
    x, rows = random_values(rng, (2000, 32), dtype), random_values(rng, (5, 32), dtype)
    return {
        "lerp_inplace": Call("lerp_inplace", x, x[::-1].copy(), np.array(0.25, np.float32)),
        "lerp_inplace broadcast": Call("lerp_inplace", x, rows[0], rows[1]),
        "scatter_add": Call("scatter_add", x, 0, random_ids(rng, (5, 32), 2000), rows),
        "scatter_add cropped": Call("scatter_add", x, 1, random_ids(rng, (4, 9), 32), rows),
        "index_add": Call("index_add", x, 0, random_ids(rng, 5, 2000), rows),
        "index_add columns": Call("index_add", x, 1, random_ids(rng, 1, 32), x[:, :1].copy()),
        "scatter": Call("scatter", x, 0, random_ids(rng, (5, 32), 9), rows),
        "scatter of a scalar": Call("scatter", x, 1, random_ids(rng, (4, 9), 32), 2.5),
        "index_copy": Call("index_copy", x, 0, random_ids(rng, 5, 3), rows),
    }


@each_dtype([np.float32, BFLOAT16])
@pytest.mark.parametrize("name", updates(np.random.default_rng(0), np.float32))
def test_a_donated_destination_is_updated_in_place(backend, rng, name, dtype):
    call = updates(rng, dtype)[name]
    x, *others = call.arrays
    program = compiled(call.library, *call.arrays, donate_argnums=0)
    assert temporary_bytes(program) < x.nbytes / 10
    donated = jnp.copy(x)
    address = donated.unsafe_buffer_pointer()
    result = program(donated, *others)
    assert result.unsafe_buffer_pointer() == address
    assert_equal(result, call.expected())


def test_eager_lerp_inplace_returns_the_buffer_of_start(backend):
    start = jnp.copy(np.ones(1000, np.float32))
    address = start.unsafe_buffer_pointer()
    assert ja.lerp_inplace(start, 5.0, 0.25).unsafe_buffer_pointer() == address


def test_lerp_does_not_expand_broadcast_operands(backend):
    program = compiled(ja.lerp, shaped(500, 1), shaped(1, 500), shaped(500))
    assert temporary_bytes(program) < 500 * 500 * 4 / 10


@each_dtype([np.float32, BFLOAT16])
@pytest.mark.parametrize("layout", ["offsets", "2-D", "vmap"])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_a_bag_never_holds_its_rows(backend, mode, layout, dtype):
    bags, bag_size, width = 8, 1024, 256
    shape = {"offsets": (bags * bag_size,), "2-D": (bags, bag_size), "vmap": (2, 4, bag_size)}
    ids = shaped(*shape[layout], dtype=np.int32)
    offsets = shaped(bags, dtype=np.int32) if layout == "offsets" else None
    weights = shaped(*ids.shape, dtype=dtype) if mode == "weighted" else None

    def pool(table, weights, ids, offsets):
        reduction = "sum" if mode == "weighted" else mode
        return ja.embedding_bag(table, ids, offsets, mode=reduction, per_sample_weights=weights)

    def loss(*args):
        mapped = jax.vmap(pool, (None, 0, 0, None)) if layout == "vmap" else pool
        return (mapped(*args) ** 2).sum()

    step = jax.value_and_grad(loss, (0, 1))
    program = compiled(step, shaped(50, width, dtype=dtype), weights, ids, offsets)
    # Less than even a mask of one byte per gathered element.
    assert temporary_bytes(program) < bags * bag_size * width / 4


@pytest.mark.parametrize(
    ("reduce", "heads", "dtype"),
    [("sum", (), "float32"), ("mean", (2,), BFLOAT16), ("max", (2,), "float32")],
    ids=["sum", "mean", "max"],
)
def test_aggregate_never_holds_its_messages(backend, reduce, heads, dtype):
    nodes, edges, width = 20, 16_384, 512

    def loss(x, weights, senders, receivers):
        result = ja.aggregate(x, senders, receivers, nodes, weights=weights, reduce=reduce)
        return (result**2).sum()

    values = shaped(nodes, *heads, width, dtype=dtype), shaped(edges, *heads, dtype=dtype)
    ids = shaped(edges, dtype=np.int32)
    program = compiled(jax.value_and_grad(loss, (0, 1)), *values, ids, ids)
    # Less than even a mask of one byte per element of the messages.
    assert temporary_bytes(program) < edges * width / 4


@pytest.mark.parametrize(
    ("transform", "sorts"), [(lambda f: f, 1), (jax.grad, 2)], ids=["forward", "gradient"]
)
def test_layers_on_the_same_edges_share_their_sorts(backend, transform, sorts):
    def model(x, senders, receivers):
        for layer in range(2):
            with jax.named_scope(f"layer_{layer}"):
                x = jnp.tanh(ja.aggregate(x, senders, receivers, len(x)))
        return x.sum()

    ids = shaped(5000, dtype=np.int32)
    program = compiled(transform(model), shaped(300, 64), ids, ids)
    assert kernel_calls(program.as_text()).count("jax_aclnn_sort_segments") == sorts
