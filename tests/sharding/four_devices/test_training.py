"""Sparse training matches one device, and neither exchanges nor copies a table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jax_aclnn as ja
from benchmarks.exchange import bytes_sent
from helpers import assert_close
from sharding import training
from sharding.cases import FIRST, SECOND, WHOLE
from sharding.four_devices.meshes import each_kind, exchanges, kernels, line, put, square
from sharding.training import (
    BAG,
    BATCH,
    OPTIMIZERS,
    ROWS,
    WIDTH,
    batches,
    initial_params,
    make_step,
)

SHARD_BYTES = ROWS * WIDTH * 4 // 4


@functools.cache
def on_one_device(name):
    return training.train_on_one_device(OPTIMIZERS[name])


def check(name, mesh, tables, step=None):
    """Trains on a sharded batch, compares with one device, and gives the compiled step."""
    params = put(mesh, initial_params(), tables)
    state, sharded = OPTIMIZERS[name].init(params), [put(mesh, ids, FIRST) for ids in batches()]
    donating = jax.jit(step or make_step(OPTIMIZERS[name]), donate_argnums=(0, 1))
    compiled = donating.lower(params, state, sharded[0]).compile()
    trained = training.train(compiled, params, state, sharded)
    assert_close(trained, on_one_device(name))
    assert trained[0]["users"].sharding.is_equivalent_to(jax.NamedSharding(mesh, tables), 2)
    assert max(size for _, size in exchanges(compiled)) <= BATCH * BAG * WIDTH
    assert compiled.memory_analysis().temp_size_in_bytes < SHARD_BYTES
    return compiled


def total_loss(params, ids):
    return lax.psum(training.loss(params, ids), "x")


@each_kind
@pytest.mark.parametrize(
    ("tables", "name"),
    [
        *((FIRST, name) for name in OPTIMIZERS),
        *((WHOLE, name) for name in ("sgd", "lazy_adam")),
        *((SECOND, name) for name in ("adagrad", "rowwise_adagrad")),
    ],
    ids=str,
)
def test_training(tables, name, kind):
    compiled = check(name, line(kind), tables)
    if kind == "explicit":
        assert "embedding_bag" in kernels(compiled)
        if (tables, name) != (SECOND, "rowwise_adagrad"):  # Its mean needs all of a row.
            update = "sparse_add" if name == "sgd" else "sparse_step"
            assert kernels(compiled) - {"embedding"} == {"embedding_bag", update}
    if (
        kind == "explicit" and tables == FIRST
    ):  # The optimizer adds nothing to the lookups' traffic.
        assert "all-reduce" not in dict(exchanges(compiled))


@pytest.mark.parametrize(
    ("name", "second", "tables"),
    [
        ("lazy_adam", "explicit", P("x", "y")),
        ("rowwise_adagrad", "explicit", P("y", "x")),
        ("adagrad", "explicit", P(("y", "x"))),
        ("adagrad", "auto", P("x")),
    ],
)
def test_two_mesh_axes(name, second, tables):
    check(name, square("explicit", second), tables)


@each_kind
def test_step_inside_shard_map(kind):
    mesh, step = line(kind), make_step(OPTIMIZERS["rowwise_adagrad"], total_loss)
    step = jax.shard_map(step, mesh=mesh, in_specs=(WHOLE, WHOLE, FIRST), out_specs=WHOLE)
    assert "sparse_step" in kernels(check("rowwise_adagrad", mesh, WHOLE, step))


@each_kind
def test_shard_map_inside_the_loss(kind):
    mesh = line(kind)
    loss = jax.shard_map(total_loss, mesh=mesh, in_specs=(WHOLE, FIRST), out_specs=WHOLE)
    check("adagrad", mesh, WHOLE, make_step(OPTIMIZERS["adagrad"], loss))


def test_rows_sharded_by_hand_under_shard_map():
    def loss(shards, ids):
        ids = lax.all_gather(ids, "x", tiled=True)
        local = ids - lax.axis_index("x") * len(shards["users"])
        users = ja.embedding(shards["users"], local[:, 0], out_of_range="ignore")
        counted = ids[:, 1:] != 7
        members = jnp.where(counted, local[:, 1:], -1)
        sums = ja.embedding_bag(shards["items"], members, mode="sum", out_of_range="ignore")
        items = sums / jnp.maximum(counted.sum(1, keepdims=True), 1)
        return jnp.sum(lax.psum(users - 2 * items, "x") ** 2) / BATCH

    mesh, optimizer = line(), OPTIMIZERS["adagrad"]
    state = optimizer.init(0.0)._replace(count=WHOLE, sum_of_squares=FIRST)
    step = jax.shard_map(
        make_step(optimizer, loss),
        mesh=mesh,
        in_specs=(FIRST, state, FIRST),
        out_specs=(FIRST, state, WHOLE),
    )
    check("adagrad", mesh, FIRST, step)


def test_training_when_only_jit_knows_the_mesh():
    mesh, optimizer, params = line("auto"), OPTIMIZERS["sgd"], initial_params()
    shardings = [jax.NamedSharding(mesh, spec) for spec in (WHOLE, WHOLE, FIRST)]
    step = jax.jit(make_step(optimizer), in_shardings=shardings)
    compiled = step.lower(params, optimizer.init(params), batches()[0]).compile()
    assert max(size for _, size in exchanges(compiled)) <= BATCH * BAG * WIDTH


def test_a_metric_that_reads_the_table_does_not_copy_it():
    def step(table, ids):
        def loss(table):
            return ja.embedding(table, ids).sum(), ja.embedding(table, ids // 2)

        gradient, metric = ja.sparse.grad(loss, has_aux=True)(table)
        return table - gradient, metric

    arguments = put(line(), initial_params()["users"]), put(line(), batches()[0], FIRST)
    compiled = jax.jit(step, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < SHARD_BYTES


def test_eager_step():
    def loss(table, ids):
        return ja.embedding(table, ids).sum()

    mesh, optimizer = line(), ja.optim.adagrad(0.5)
    with jax.set_mesh(mesh):
        table = jnp.zeros((8, 1), out_sharding=FIRST)
        table, *_ = make_step(optimizer, loss)(table, optimizer.init(table), [7, 1, 1])
    assert np.ravel(table).tolist() == [0, -0.5, 0, 0, 0, 0, 0, -0.5]


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad"])
def test_updates_of_sharded_rows_are_ordinary_row_grads(name):
    optimizer = ja.optim.clip_by_global_norm(0.5), OPTIMIZERS[name]

    @jax.jit
    def uses(params, other, ids):
        grads = ja.sparse.grad(training.loss)(params, ids)
        grads, _ = optimizer[0].update(grads, ())
        update = optimizer[1].update(grads, optimizer[1].init(params))[0]["items"]
        by_hand = ja.index_add(other, 0, update.indices, update.values, out_of_range="ignore")
        derived = update * 2, update + grads["items"], update.coalesce()
        return by_hand, other + update, [x.to_dense() for x in derived]

    mesh, params, ids = line(), initial_params(), batches()[0]
    sharded = put(mesh, params, FIRST), put(mesh, params["users"], SECOND), put(mesh, ids, FIRST)
    assert_close(uses(*sharded), uses(params, params["users"], ids))


@pytest.mark.parametrize(
    ("collective", "shards_sent"),
    [
        (lambda x: lax.psum(x, "x"), 1.5),
        (lambda x: lax.all_gather(x, "x"), 3),
        (lambda x: lax.psum_scatter(x, "x", tiled=True), 0.75),
        (lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True), 0.75),
    ],
)
def test_the_benchmark_counts_the_bytes_of_a_ring(collective, shards_sent):
    run = jax.jit(jax.shard_map(collective, mesh=line(), in_specs=FIRST, out_specs=FIRST))
    program = run.lower(put(line(), initial_params()["users"], FIRST)).compile().as_text()
    assert bytes_sent(program) == shards_sent * SHARD_BYTES


@each_kind
@pytest.mark.parametrize("spec", [FIRST, SECOND], ids=str)
def test_an_unread_array_of_a_set_stays_as_it_is(kind, spec):
    specs = {"read": ja.Table(8, 4), "unread": ja.Table(8, 8)}
    tables = ja.TableSet(specs, {name: ja.Feature(name, "sum") for name in specs})
    opts = ja.optim.lazy(optax.adamw(0.1)), ja.optim.ftrl(0.1), ja.optim.sgd(0.1)
    before = tables.init(jax.random.key(0))
    params, ids = put(mesh := line(kind), before, spec), put(mesh, np.arange(4), FIRST)

    @jax.jit
    def steps(params, ids):
        loss = lambda p: tables.select("read").lookup(p, {"read": ids})["read"].sum()  # noqa: E731
        grads = ja.sparse.grad(loss)(params)
        updates = [opt.update(grads, opt.init(params), params)[0] for opt in opts]
        return grads, [ja.optim.apply_updates(params, each) for each in updates]

    grads, results = steps(params, ids)
    assert sorted(grad.indices.size for grad in grads.values()) == [0, 4]
    for after in results:
        for key, array in after.items():
            assert np.array_equal(array, before[key]) == (array.shape[1] == 8)
            assert array.sharding.is_equivalent_to(params[key].sharding, 2)


@each_kind
def test_only_a_sharded_table_that_is_not_donated_gives_a_warning(kind):
    sharding, opt = jax.NamedSharding(line(kind), FIRST), ja.optim.sgd(0.1, weight_decay=0.1)
    table = jax.ShapeDtypeStruct((1 << 20, 16), "float32", sharding=sharding)

    def step(table):
        grad = ja.sparse.grad(lambda table: ja.embedding(table, [1]).sum())(table)
        return ja.optim.apply_updates(table, opt.update(grad, opt.init(table), table)[0])

    jax.jit(step, donate_argnums=0).lower(table)
    with pytest.warns(UserWarning, match="not donated"):
        jax.jit(step).lower(table)
