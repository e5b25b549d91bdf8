"""A `TableSet` and a quantized table, on meshes."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jax_aclnn as ja
import reference
from helpers import (
    PROMISES,
    RUN_TIME_ERRORS,
    Promise,
    assert_close,
    assert_equal,
    i32,
    random_values,
    refused,
)
from sharding.four_devices.meshes import each_kind, exchanges, kernels, line, put, square
from tables.model import Model, by_kind, every_kind, packed, weighed, with_weights
from tables.resuming import check_resuming

# The table "b" lies across two shards.
TABLES = {"a": ja.Table(1022, 4), "b": ja.Table(4, 4), "c": ja.Table(3067, 4)}


@each_kind
@pytest.mark.parametrize("other", ["rows", "weighted mean"])
def test_a_step_of_a_table_set_exchanges_no_table(kind, other):
    mesh, kinds = line(kind), every_kind()
    model = Model.of({name: kinds[name] for name in ("mean", other)}, TABLES, row_multiple=4)
    whole, cotangents = model.stacked(row_multiple=4), model.cotangents()

    def loss(params, weights, inputs):
        pooled = model.tables.lookup(params, with_weights(inputs, weights))
        return weighed(pooled, cotangents), pooled

    def step(params, weights, inputs):
        grad = ja.sparse.grad(loss, (0, 1), has_aux=True, strict=True)
        (of_tables, of_weights), pooled = grad(params, weights, inputs)
        return ja.optim.apply_updates(params, of_tables), of_weights, pooled

    inputs = {
        name: put(mesh, x, P() if isinstance(x, ja.Ragged) else P("x"))
        for name, x in model.inputs.items()
    }
    args = put(mesh, whole, P("x")), put(mesh, model.weights), inputs
    compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
    moved = jax.tree.map(np.add, whole, model.table_gradients(cotangents, row_multiple=4))
    result = compiled(*args)
    assert_close(result, (moved, model.weight_gradients(cotangents), model.expected()))
    assert by_kind(result[0])["float32x4"].sharding.is_equivalent_to(
        jax.NamedSharding(mesh, P("x")), 2
    )
    assert max(size for _, size in exchanges(compiled)) < 1024
    if kind == "explicit":  # On an automatic mesh, an `aux` that reads a table makes XLA copy it.
        assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 4 * 4


def one_device():
    return jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])


LAYOUTS = {
    "one device": (one_device, P("x"), P("x")),
    "replicated": (line, P(), P("x")),
    "rows": (line, P("x"), P("x")),
    "columns": (line, P(None, "x"), P("x")),
    "both": (lambda: square("explicit"), P("x", "y"), P(("x", "y"))),
}
LISTS = [[n % 4, 3, -1][: n % 4] for n in range(8)]


def mixed_features(rng):
    """By rows, the tables "b" and "c" lie across several shards."""
    tables = {"a": ja.Table(3, 4), "b": ja.Table(4, 4), "c": ja.Table(9, 4)}
    weights = [[1.0 + i for i in range(len(bag))] for bag in LISTS]
    features = {
        "weighted": ("b", "sqrtn", ja.Ragged.from_lists(LISTS, weights=weights, shards=4)),
        "mean": ("c", "mean", i32(rng.integers(-1, 9, (8, 3)))),
        "half": ("half", "mean", i32(rng.integers(0, 8, (8, 5)))),
        "rows": ("a", None, i32(rng.integers(0, 3, (8, 3)))),
    }
    return Model.of(features, tables | {"half": ja.Table(8, 4, "bfloat16")})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_shard_runs_the_kernels_of_one_device(backend, rng, layout):
    make_mesh, of_tables, of_batch = LAYOUTS[layout]
    mesh, model, opt = make_mesh(), mixed_features(rng), ja.optim.adagrad(0.5)

    def loss(params, batch):
        read = functools.partial(model.tables.concat, params, batch, out_of_range="pad")
        pooled = model.tables.lookup(params, batch, out_of_range="pad")
        results = pooled, read(["mean", "weighted"]), read(["half", "mean"])
        return sum(x.astype("float32").sum() for x in jax.tree.leaves(results)), results

    def step(params, batch):
        grads, results = ja.sparse.grad(loss, has_aux=True)(params, batch)
        dense, _ = jax.grad(loss, has_aux=True)(params, batch)
        updates, state = opt.update(grads, opt.init(params))
        return ja.optim.apply_updates(params, updates), state, dense, results

    args = put(mesh, model.stacked(), of_tables), put(mesh, model.inputs, of_batch)
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*args).compile()
    assert_close(result := compiled(*args), jax.jit(step)(model.stacked(), model.inputs))
    for x in jax.tree.leaves(result[-1]):
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, of_batch), x.ndim)
    if Promise.KERNELS in PROMISES[backend]:
        assert {"pool_features", "feature_terms", "sparse_step"} <= kernels(compiled)
    if Promise.RAISES in PROMISES[backend]:
        model.inputs["mean"][7, 2] = 9
        with refused("TableSet", r"9 at position \(7, 2\) of .*'mean'", error=RUN_TIME_ERRORS):
            jax.block_until_ready(compiled(args[0], put(mesh, model.inputs, of_batch)))


@pytest.mark.parametrize("layout", ["rows", "columns", "both"])
def test_a_step_on_one_lookup_divides_its_tables_among_the_shards(rng, layout):
    make_mesh, of_tables, of_batch = LAYOUTS[layout]
    mesh, model, opt = make_mesh(), mixed_features(rng), ja.optim.rowwise_adagrad(0.5)

    @jax.jit
    def step(params, batch):
        def loss(params):
            pooled = model.tables.select("mean", "weighted").lookup(
                params, batch, out_of_range="pad"
            )
            return (pooled["mean"] * pooled["weighted"]).sum()

        updates, _ = opt.update(ja.sparse.grad(loss)(params), opt.init(params), params)
        return ja.optim.apply_updates(params, updates)

    batch = {name: model.inputs[name] for name in ("mean", "weighted")}
    args = put(mesh, model.stacked(), of_tables), put(mesh, batch, of_batch)
    assert_close(step(*args), step(model.stacked(), batch))


def test_transforms_of_a_sharded_lookup(rng):
    mesh, model = line(), mixed_features(rng)

    @jax.jit
    def run(params, batch):
        def loss(params, weights):
            pooled = model.tables.lookup(params, with_weights(batch, weights), out_of_range="pad")
            return sum((x.astype("float32") ** 2).sum() for x in pooled.values())

        weights = {"weighted": batch["weighted"].weights}
        mapped = jax.vmap(loss, (None, 0))(params, jax.tree.map(lambda x: x[None], weights))
        return mapped, jax.grad(loss, 1)(params, weights)

    args = model.stacked(), model.inputs
    assert_close(run(*put(mesh, args, P("x"))), run(*args))


def test_the_kernel_runs_under_shard_map(rng):
    mesh, model = line(), mixed_features(rng)

    def loss(params, batch):
        return model.tables.concat(params, batch, ["mean", "weighted"], out_of_range="pad").sum()

    def step(loss, params, batch):
        value, grads = ja.sparse.value_and_grad(loss)(params, batch)
        return value, ja.optim.apply_updates(params, grads)

    total = jax.shard_map(
        lambda *args: jax.lax.psum(loss(*args), "x"),
        mesh=mesh,
        in_specs=(P(), P("x")),
        out_specs=P(),
    )
    args = put(mesh, model.stacked()), put(mesh, model.inputs, P("x"))
    compiled = jax.jit(step, static_argnums=0).lower(total, *args).compile()
    assert_close(compiled(*args), step(loss, model.stacked(), model.inputs))
    assert "pool_features" in kernels(compiled)


def test_sharded_parameters_unpack_and_pack():
    model = Model.of({}, TABLES, row_multiple=4)
    params = put(line(), whole := model.stacked(row_multiple=4), P("x"))
    assert_equal(arrays := jax.jit(model.tables.unpack)(params), model.arrays)
    assert_equal(jax.jit(model.tables.pack)(arrays), whole)


@pytest.mark.parametrize(("kind", "bits"), [("explicit", 4), ("auto", 8)])
def test_lookups_in_a_quantized_table(rng, kind, bits):
    mesh, (q, values) = line(kind), packed(rng, 1024, 6, bits)
    ids, weights = i32([[0, 1023], [255, 256], [-1, 700], [1024, -1]]), random_values(rng, (4, 2))

    def lookups(ops, table, ids, weights):
        def bags(**options):
            return ops.embedding_bag(table, ids, out_of_range="ignore", **options)

        rows = ops.embedding(table, ids, out_of_range="ignore")
        return (
            rows,
            bags(mode="mean"),
            bags(mode="max"),
            bags(mode="sum", per_sample_weights=weights),
        )

    def run(q, ids, weights):
        results, pull_back = jax.vjp(lambda weights: lookups(ja, q, ids, weights), weights)
        return results, *pull_back(results)

    args = put(mesh, (q, ids, weights), P("x"))
    compiled = jax.jit(run).lower(*args).compile()
    rows, *_, sums = expected = lookups(reference, values, ids, weights)
    assert_close(compiled(*args), (expected, np.einsum("bkw,bw->bk", rows, sums)))
    assert max(size for _, size in exchanges(compiled)) < 256


def test_each_device_packs_its_own_rows(rng):
    mesh, table = line(), random_values(rng, (8, 4))
    expected = ja.quantize(table, 4)
    assert_equal(by_rows := ja.quantize(put(mesh, table, P("x")), 4), expected)
    assert by_rows.data.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("x")), 2)
    assert_equal(ja.quantize(put(mesh, table, P(None, "x")), 4), expected)
    assert_equal(jax.jit(ja.quantize, static_argnums=1)(put(mesh, table, P("x")), 4), expected)
    with jax.set_mesh(mesh):
        assert_equal(ja.quantize(put(mesh, table, P("x")), 4), expected)
    table[5, 0] = np.inf
    with refused("quantize", "row 5 "):
        ja.quantize(put(mesh, table, P("x")))


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map"])
@pytest.mark.parametrize("bits", [8, 4])
def test_packing_under_jit_moves_no_rows_and_names_a_bad_one(backend, rng, kind, bits):
    mesh, table = line("auto" if kind == "auto" else "explicit"), random_values(rng, (64, 4))

    def pack(table):
        return ja.quantize(table, bits)

    if kind == "shard_map":
        pack = jax.shard_map(pack, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    compiled = jax.jit(pack).lower(put(mesh, table, P("x"))).compile()
    assert_equal(compiled(put(mesh, table, P("x"))), ja.quantize(table, bits))
    assert not exchanges(compiled)
    table[37, 0] = np.nan
    if Promise.FILLS in PROMISES[backend]:
        values = np.asarray(compiled(put(mesh, table, P("x"))).dequantize())
        assert np.flatnonzero(np.isnan(values).any(1)).tolist() == [37]
        return
    with refused("quantize", "row 5 " if kind == "shard_map" else "row 37 ", error=RUN_TIME_ERRORS):
        jax.block_until_ready(compiled(put(mesh, table, P("x"))))


def test_a_constant_table_is_packed_under_shard_map():
    mesh, table = line(), jax.numpy.array([[0.0, 15.0]])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def lookup(ids):
        return ja.embedding(ja.quantize(table, 4), ids)

    assert np.asarray(lookup(put(mesh, i32([0] * 4), P("x")))).tolist() == [[0, 15]] * 4


@pytest.mark.parametrize(("before", "after"), [(4, 4), (4, 2), (1, 4)])
def test_a_changed_set_resumes_on_any_number_of_devices(tmp_path, before, after):
    check_resuming(tmp_path, before, after)


@each_kind
def test_a_ragged_in_shards_stays_sharded(kind, rng):
    mesh, lists = line(kind), [rng.integers(0, 4, n % 5).tolist() for n in range(16)]
    weights, ids = [[1.0 + i for i in bag] for bag in lists], i32(rng.integers(0, 4, (16, 2)))
    features = {"bags": ja.Feature("b"), "rows": ja.Feature("b", None), "dense": ja.Feature("a")}
    tables = ja.TableSet(TABLES, features)
    params = tables.init(jax.random.key(0))

    def batch_of(shards):
        ragged = ja.Ragged.from_lists(lists, weights=weights, shards=shards)
        return {"bags": ragged, "rows": ja.Ragged.from_lists(lists, shards=4), "dense": ids}

    def loss(params, batch):
        return (tables.concat(params, batch, ["dense", "bags"]) ** 2).sum()

    args = put(mesh, params), put(mesh, batch_of(4), P("x"))
    compiled = jax.jit(tables.lookup).lower(*args).compile()
    assert not exchanges(compiled)
    assert_close(pooled := compiled(*args), tables.lookup(params, batch_of(4)))
    for x in pooled.values():
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("x")), x.ndim)
    gradient = jax.jit(lambda *args: by_kind(ja.sparse.grad(loss)(*args))["float32x4"].to_dense())
    assert_close(gradient(*args), by_kind(jax.grad(loss)(params, batch_of(None)))["float32x4"])


@each_kind
def test_rows_of_a_sharded_table_are_reset_where_they_lie(kind):
    opt, table = (
        ja.optim.rowwise_adagrad(0.1, initial_accumulator_value=3),
        np.ones((4096, 4), "f4"),
    )
    params = put(line(kind), table, P("x"))
    args = params, jax.tree.map(lambda x: x + 1, opt.init(params)), (i32([4000, -1]), 0.0)
    compiled = jax.jit(functools.partial(ja.optim.reset_rows, opt)).lower(*args).compile()
    params, state = jax.device_get(compiled(*args))
    assert np.flatnonzero(params[:, 0] == 0) == np.flatnonzero(state.sum_of_squares == 3) == [4000]
    assert max((size for _, size in exchanges(compiled)), default=0) < 1024


@each_kind
def test_migrate_works_with_a_mesh_in_the_context(kind):
    old, new = (ja.TableSet({"a": ja.Table(rows, 1)}, {}) for rows in (4, 8))
    with jax.set_mesh(mesh := line(kind)):
        like = put(mesh, {new.key_of("a"): np.zeros((8, 1), "f4")}, P("x"))
        migrated = new.migrate(old.pack({"a": [[1], [2], [3], [4]]}), old, like=like)
    assert np.asarray(migrated[new.key_of("a")]).ravel().tolist() == [1, 2, 3, 4, 0, 0, 0, 0]
