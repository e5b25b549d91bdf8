"""Rows that start afresh, with the state that `init` would give them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, Promise, W, assert_equal, f32, i32, refused
from ops.test_buffers import compiled, shaped, temporary_bytes

from .training import OPTIMIZERS, optimizer, stepped

LABELS = {"table": "sparse", "other": "sparse", "dense": "dense"}
EVERY_OPTIMIZER = {name: optimizer(name) for name in OPTIMIZERS} | {
    "lazy": ja.optim.lazy(optax.adagrad(0.1, initial_accumulator_value=7)),
    "copies of the weights": ja.optim.lazy(optax.contrib.schedule_free_sgd(0.1)),
    "wrapped": ja.optim.apply_if_finite(
        optax.chain(
            ja.optim.clip_by_global_norm(1.0),
            optax.partition(
                {"sparse": optimizer("rowwise_adam"), "dense": optax.adam(0.1)}, LABELS
            ),
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_the_named_rows_start_afresh_and_nothing_else_changes(backend, name):
    opt, start = EVERY_OPTIMIZER[name], dict.fromkeys(LABELS, jnp.asarray(W))
    before = jax.jit(functools.partial(stepped, opt))(start, start)
    rows = {"table": (i32([2, -1]), f32([[7, 8], [9, 9]])), "other": None, "dense": None}
    after = ja.optim.reset_rows(opt, *before, rows)
    renewed = start | {"table": start["table"].at[2].set(f32([7, 8]))}
    trees = map(jax.tree.leaves, (before, (renewed, opt.init(renewed))))
    for (path, got), old, fresh in zip(jax.tree.leaves_with_path(after), *trees, strict=True):
        is_table = "'table'" in jax.tree_util.keystr(path)
        assert_equal(got, np.concatenate([old[:2], fresh[2:]]) if is_table else old)


@pytest.mark.parametrize("name", ["rowwise_adam", "wrapped"])
def test_the_cost_follows_the_ids(name):
    opt, count = EVERY_OPTIMIZER[name], 1_000_000
    params = dict.fromkeys(LABELS, shaped(count, 4, dtype="bfloat16"))
    rows = dict.fromkeys(LABELS) | {"table": (shaped(8, dtype="int32"), shaped(8, 4))}
    reset = functools.partial(ja.optim.reset_rows, opt)
    program = compiled(reset, params, jax.eval_shape(opt.init, params), rows, donate_argnums=(0, 1))
    memory = program.memory_analysis()
    assert temporary_bytes(program) < count
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < count


TABLES = ja.TableSet({"a": ja.Table(3, 64), "b": ja.Table(4, 64), "c": ja.Table(1, 2)}, {})
NARROW, WIDE = sorted(TABLES.labels)


def test_init_rows_gives_rows_of_the_stacked_arrays(backend):
    rows = jax.jit(TABLES.init_rows)(jax.random.key(0), {"b": i32([[3, -1]]), "a": np.uint8([1])})
    ids, values = rows[WIDE]
    assert rows[NARROW] is None and ids.tolist() == [1, 6, -1]
    assert values.shape == (3, 64) and float(values.var()) * 64 == pytest.approx(1, abs=0.3)


@pytest.mark.needs(Promise.RAISES)
def test_an_id_outside_its_table_is_an_error(backend):
    with refused("init_rows", "table 'a'", "index 3", error=RUN_TIME_ERRORS):
        jax.block_until_ready(TABLES.init_rows(jax.random.key(0), {"a": [3]}))
    opt, params = optimizer("adagrad"), {"t": jnp.asarray(W)}
    with refused("reset_rows", "'t'", "index -2", error=RUN_TIME_ERRORS):
        jax.block_until_ready(ja.optim.reset_rows(opt, params, opt.init(params), {"t": ([-2], 0)}))


@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        ({"u": None}, "a tree like params"),
        ({"t": i32([0])}, r"'t'.*\(ids, values\)"),
        ({"t": ([0], [1, 2, 3])}, r"'t'.*shape \(1, 2\)"),
        ({"t": ([0.5], 0)}, "integer"),
    ],
    ids=str,
)
def test_bad_rows_are_refused(rows, pattern):
    opt, params = optimizer("adagrad"), {"t": jnp.asarray(W)}
    with refused("reset_rows", pattern):
        ja.optim.reset_rows(opt, params, opt.init(params), rows)


def test_a_state_for_another_size_is_refused():
    with refused("reset_rows", "3 rows, but its state"):
        ja.optim.reset_rows(optimizer("adagrad"), W, optimizer("adagrad").init(W[:2]), ([2], 0))


def test_the_rows_of_an_nnx_layer_are_plain_dicts():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jax_aclnn.nnx import EmbedTables

    params, opt = nnx.state(EmbedTables(TABLES, rngs=nnx.Rngs(0)), nnx.Param), optimizer("adagrad")
    rows = TABLES.init_rows(jax.random.key(1), {"c": [0]})
    params, _ = ja.optim.reset_rows(opt, params, opt.init(params), {"embeddings": rows})
    assert_equal(params["embeddings"][NARROW][...], rows[NARROW][1])


def test_a_dict_may_leave_out_the_other_parameters():
    opt, params = optimizer("adagrad"), {"head": jnp.ones(2), "t": jnp.asarray(W)}
    new, _ = ja.optim.reset_rows(opt, params, opt.init(params), {"t": ([1], 0)})
    assert new["head"].tolist() == [1, 1] and new["t"].tolist() == [[1, 2], [0, 0], [5, 6]]
