"""The steps of real training loops, on tables whose rows are sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jax_aclnn as ja
from helpers import assert_close, f32, i32
from sharding.four_devices.meshes import each_kind, exchanges, line, put
from sparse import mixed_precision
from sparse.training import on_floats, stepped

ROWS, WIDTH = 48_000, mixed_precision.WIDTH


def sharded_and_not(mesh, step, params, state, *others):
    """The results of two steps. On the mesh, they must neither exchange nor copy a table."""

    def run(program, params, state, *others):
        for _ in range(2):
            params, state, *_ = program(params, state, *others)
        return params, state

    placed = jax.tree.map(
        lambda x: put(mesh, np.array(x), P("x") if x.shape[:1] == (ROWS,) else P()), (params, state)
    )
    placed = *placed, *put(mesh, others)
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*placed).compile()
    assert max(size for _, size in exchanges(program)) < 1000
    assert program.memory_analysis().temp_size_in_bytes < ROWS
    actual = run(program, *placed)
    assert actual[0]["table"].sharding.is_equivalent_to(jax.NamedSharding(mesh, P("x")), 2)
    assert (np.asarray(actual[0]["table"]) != params["table"]).any()
    return actual, run(jax.jit(step), params, state, *others)


@each_kind
def test_a_bfloat16_model_with_micro_batches_and_stochastic_rounding(kind):
    params = mixed_precision.initial_params(ROWS)
    state, batch = mixed_precision.OPTIMIZER.init(params), mixed_precision.batch(ROWS)
    args = params, state, jax.random.key(0), *batch
    actual, expected = sharded_and_not(line(kind), mixed_precision.step, *args)
    # Shards round their parts of a bag apart.
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(f32(a), f32(b), atol=0.02), actual, expected
    )


def recurrent(params, ids):
    table = params["table"].astype("bfloat16")

    def step(total, ids):
        rows = lax.cond(
            ids[0, 0] < ROWS // 2,
            lambda: ja.embedding(table, ids[:, 0]),
            lambda: ja.embedding_bag(table, ids, mode="max"),
        )
        return jnp.sin(total + rows.astype("float32").sum()), None

    return lax.scan(step, 0.0, ids)[0]


@each_kind
@pytest.mark.parametrize(
    "opt",
    [ja.optim.lazy(optax.adamw(0.1)), ja.optim.rowwise_adagrad(0.1, weight_decay=0.1)],
    ids=["lazy", "decay"],
)
def test_a_cast_table_that_is_read_inside_scan_and_cond(kind, opt):
    def step(params, state, ids):
        return stepped(opt, params, ja.sparse.grad(recurrent)(params, ids), state)

    params = {"table": f32(mixed_precision.initial_params(ROWS)["table"])}
    ids = mixed_precision.batch(ROWS)[0]
    ids[:, 0, 0] = 0, ROWS - 1
    assert_close(*sharded_and_not(line(kind), step, params, opt.init(params), ids))


IDS = i32([1, 1, 1, 2, 0, -1, 2, 1])
TOTAL = f32([[1], [4], [2]])


def local_gradient(ids):
    return ja.sparse.RowGrad.from_rows(ids, jnp.ones_like(ids, "float32")[:, None], (3, 1))


@each_kind
def test_devices_exchange_ids_and_rows(kind):
    def both(ids):
        grad = local_gradient(ids)
        return ja.sparse.psum(grad, "x"), ja.sparse.pmean(grad, "x")

    mesh = line(kind)
    run = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=P("x"), out_specs=P()))
    assert_close([x.to_dense() for x in run(put(mesh, IDS, P("x")))], [TOTAL, TOTAL / 4])


@each_kind
def test_lists_that_shard_map_concatenates_count_as_merged(kind):
    mesh = line(kind)

    @jax.jit
    def run(ids):
        grad = jax.shard_map(local_gradient, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(ids)
        return on_floats(jnp.square, grad).to_dense(), ja.sparse.global_norm(grad)

    assert_close(run(put(mesh, IDS, P("x"))), (TOTAL**2, np.linalg.norm(TOTAL)))
