"""On the CPU, a compiled step holds nothing table-sized, and updates donated arrays in place."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, each_dtype
from ops.test_buffers import compiled, kernel_calls, shaped, temporary_bytes

from .training import each_optimizer, optimizer, reading_weights, step_function

ROWS, WIDTH = 1_000_000, 16
IDS = shaped(8, 4, dtype=np.int32)

each_table_dtype = each_dtype([np.float32, BFLOAT16])


def assert_cost_follows_the_batch(step, opt, params, *batch):
    program = compiled(
        step, params, jax.eval_shape(opt.init, params), *batch, donate_argnums=(0, 1)
    )
    memory = program.memory_analysis()
    # Less than a byte per row, so that a copy of row-wise state shows too.
    assert temporary_bytes(program) < ROWS
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < ROWS
    copies = [line for line in program.as_text().splitlines() if " copy(" in line]
    assert not [line for line in copies if f"[{ROWS}" in line]


def squares(table, ids):
    return (ja.embedding(table, ids) ** 2).sum()


@each_table_dtype
@each_optimizer
def test_each_optimizer(name, dtype):
    opt, table = optimizer(name), shaped(ROWS, WIDTH, dtype=dtype)
    assert_cost_follows_the_batch(step_function(opt, squares), opt, table, IDS)


LOSSES = {
    "linear in the rows": lambda t, ids: ja.embedding(t, ids).sum(),
    "linear in a sum": lambda t, ids: ja.embedding_bag(t, ids, mode="sum").sum(),
    "linear in a maximum": lambda t, ids: ja.embedding_bag(t, ids, mode="max").sum(),
    "several lookups": lambda t, ids: squares(t, ids) + ja.embedding_bag(t, ids + 1).sum(),
    "transformed": jax.checkpoint(
        jax.jit(lambda t, ids: jax.vmap(squares, (None, 0))(t, ids).sum())
    ),
}


@each_table_dtype
@pytest.mark.parametrize("loss", LOSSES)
def test_a_returned_loss(loss, dtype):
    opt, table = optimizer("adagrad"), shaped(ROWS, WIDTH, dtype=dtype)
    assert_cost_follows_the_batch(step_function(opt, LOSSES[loss]), opt, table, IDS)


METRICS = {
    "another lookup": lambda t, ids: ja.embedding(t, ids + 1),
    "a slice": lambda t, ids: t[:3],
    "a tree": lambda t, ids: {"best": ja.embedding(t, ids).argmax(), "positive": t[0] > 0},
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("transform", "dtype"), [("grad", np.float32), ("value_and_grad", BFLOAT16)]
)
def test_an_aux_value_that_reads_the_table(transform, metric, dtype):
    opt = optimizer("adagrad")

    def loss(table, ids):
        return squares(table, ids), METRICS[metric](table, ids)

    def step(table, state, ids):
        results = getattr(ja.sparse, transform)(loss, has_aux=True)(table, ids)
        grad, aux = results if transform == "grad" else results[::-1]
        updates, state = opt.update(grad, state, table)
        return ja.optim.apply_updates(table, updates), state, aux

    assert_cost_follows_the_batch(step, opt, shaped(ROWS, WIDTH, dtype=dtype), IDS)


@pytest.mark.parametrize(("library", "dtype"), [(ja.optim, np.float32), (optax, BFLOAT16)])
def test_a_clipped_model_with_two_tables_and_a_dense_layer(library, dtype):
    def loss(params, ids):
        weights = params["kernel"][:8, :4]
        items = ja.embedding_bag(params["items"], ids, mode="sum", per_sample_weights=weights)
        return (ja.embedding(params["users"], ids[:, 0]) @ params["kernel"] * items).sum()

    table = shaped(ROWS, WIDTH, dtype=dtype)
    params = {"users": table, "items": table, "kernel": shaped(WIDTH, WIDTH, dtype=dtype)}
    parts = {
        "users": optimizer("lazy_adam"),
        "items": optimizer("rowwise_adagrad"),
        "kernel": optax.adam(0.1),
    }
    labels = {key: key for key in params}
    opt = optax.chain(ja.optim.clip_by_global_norm(1.0), optax.partition(parts, labels))
    assert_cost_follows_the_batch(step_function(opt, loss, library.apply_updates), opt, params, IDS)


@each_optimizer
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_step_on_bags_holds_no_row_per_id(mode, name):
    def loss(table, ids):
        return (ja.embedding_bag(table, ids, mode=mode) ** 2).sum()

    ids, width = shaped(8, 1024, dtype=np.int32), 256
    opt, table = reading_weights(name), shaped(ROWS, width)
    args = table, jax.eval_shape(opt.init, table), ids
    program = compiled(step_function(opt, loss), *args, donate_argnums=(0, 1))
    assert temporary_bytes(program) < ids.size * width / 4


def test_donated_arrays_keep_their_buffers():
    opt, table = optimizer("lazy_adam"), jnp.ones((1000, WIDTH))
    state = opt.init(table)

    def addresses(table, state):
        return [x.unsafe_buffer_pointer() for x in (table, state.mu, state.nu)]

    before = addresses(table, state)
    step = jax.jit(step_function(opt, squares), donate_argnums=(0, 1))
    assert addresses(*step(table, state, np.arange(4))[:2]) == before


@each_optimizer
def test_only_the_xla_back_end_makes_a_step_without_kernels(name):
    opt, table = optimizer(name), shaped(ROWS, WIDTH)
    step = jax.jit(step_function(opt, squares))
    args = table, jax.eval_shape(opt.init, table), IDS
    assert kernel_calls(step.lower(*args).as_text())
    with ja.backend("xla"):
        assert "custom_call" not in step.lower(*args).as_text()


@pytest.mark.parametrize("joined", [False, True])
def test_a_cotangent_takes_the_place_of_the_rows_that_were_read(joined):
    tables = ja.TableSet({"t": ja.Table(100, 64)}, dict.fromkeys("ab", ja.Feature("t", "sum")))
    opt, key, goal = ja.optim.adagrad(0.1), tables.key_of("t"), shaped(4096, 2, 64)

    def loss(table, ids, goal):
        if joined:
            rows = tables.concat({key: table}, {"a": ids[:, 0], "b": ids[:, 1]}, ["a", "b"])
            return ((rows - goal.reshape(rows.shape)) ** 2).sum()
        return ((ja.embedding(table, ids) - goal) ** 2).sum()

    def step(table, state, *batch):
        updates, state = opt.update(ja.sparse.grad(loss)(table, *batch), state, table)
        return ja.optim.apply_updates(table, updates), state

    table, ids = shaped(100, 64), shaped(4096, 2, dtype=np.int32)
    program = compiled(step, table, jax.eval_shape(opt.init, table), ids, goal)
    assert temporary_bytes(program) < 1.5 * goal.size * 4
