"""The parameters of a `TableSet`, the programs that it makes, and training through it."""

import collections
import copy
import functools
import importlib
import pickle

import jax
import jax.extend
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import Promise, assert_close, assert_equal, f32, i32
from ops.test_buffers import compiled, kernel_calls, shaped, temporary_bytes
from sparse.training import OPTIMIZERS, optimizer

from .model import ABC, TABLES, Model, by_kind, every_kind, few_kinds, stored_key, weighed

BAG, FEATURES = "jax_aclnn_embedding_bag", "jax_aclnn_pool_features"


def test_pack_stacks_by_sorted_names_and_unpack_undoes_it():
    model = Model.of({}, row_multiple=5)
    params = jax.jit(model.tables.pack)(model.arrays)
    assert_equal(params, model.stacked(row_multiple=5))
    assert_equal(jax.jit(model.tables.unpack)(params), model.arrays)


def test_init():
    tables = ja.TableSet({"a": ja.Table(999, 16), "b": ja.Table(250, 4, "float16")}, {})
    params = jax.jit(tables.init)(jax.random.key(0))
    kinds = {key: (x.shape, x.dtype.name) for key, x in by_kind(params).items()}
    assert kinds == {"float32x16": ((999, 16), "float32"), "float16x4": ((250, 4), "float16")}
    for x in params.values():
        assert np.asarray(x, float).var() * x.shape[1] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float16", pytest.param("float64", marks=pytest.mark.x64)]
)
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_an_array_of_several_chunks_has_the_values_of_one_draw(monkeypatch, dtype, make_key):
    monkeypatch.setattr("jax_aclnn._tables.initial._FEWEST_CHUNK_VALUES", 100)
    tables, (key,) = (
        ja.TableSet({"a": ja.Table(77, 3, dtype)}, {}),
        jax.random.split(make_key(5), 1),
    )
    (got,) = tables.init(make_key(5)).values()
    assert_equal(got, jax.random.normal(key, (77, 3), dtype) * 3**-0.5)
    host = ja.HostTables(tables, ja.optim.sgd(0.1), make_key(5))
    assert_equal(host.params, jax.jit(tables.init)(make_key(5)))


def test_a_table_set_is_a_value_that_pickles():
    features = {"x": ja.Feature("a", "sum")}
    tables = ja.TableSet(given := dict(TABLES), features, row_multiple=2)
    given.clear()
    loaded = pickle.loads(pickle.dumps(tables))
    assert (loaded, hash(loaded)) == (tables, hash(tables))
    assert b"jax_aclnn._" not in pickle.dumps(tables) and copy.deepcopy(tables) == tables
    assert tables != ja.TableSet(TABLES, features, row_multiple=2, format=1)
    assert (loaded.tables, loaded.features) == (TABLES, features)
    assert jax.eval_shape(loaded.init, jax.random.key(0))[tables.key_of("unread")].shape == (2, 1)
    assert tables != ja.TableSet(TABLES, features)
    assert tables != ja.TableSet(TABLES, {"x": ja.Feature("a", "mean")}, row_multiple=2)
    assert tables != ja.TableSet(TABLES | {"b": ja.Table(5, 3)}, features, row_multiple=2)


def reads(function, *args):
    return kernel_calls(jax.jit(function).lower(*args).as_text())


@pytest.mark.needs(Promise.KERNELS)
def test_one_kernel_call_for_each_array_that_is_read(backend):
    model = Model.of(every_kind())
    assert reads(model.tables.lookup, model.stacked(), model.inputs) == [FEATURES] * 2
    concat = functools.partial(model.tables.concat, features=["half sum", "mean", "sqrtn"])
    assert reads(concat, model.stacked(), model.inputs) == [FEATURES]
    model = Model.of(few_kinds())
    inputs = jax.tree.map(lambda x: x[None].repeat(2, 0), model.inputs)
    # The portable form has a call for each size and mode of bag.
    assert reads(jax.vmap(model.tables.lookup, (None, 0)), model.stacked(), inputs).count(BAG) == 4


def step_of(tables, opt, loss):
    def step(params, state, inputs):
        grads = ja.sparse.grad(lambda p: loss(tables.lookup(p, inputs)), strict=True)(params)
        updates, state = opt.update(grads, state, params)
        return ja.optim.apply_updates(params, updates), state

    return step


def primitives(jaxpr):
    counts = collections.Counter(equation.primitive.name for equation in jaxpr.eqns)
    return sum(map(primitives, jax.extend.core.subjaxprs(jaxpr)), counts)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("portable", [False, True])
def test_more_features_of_the_same_kinds_add_only_reshapes(ragged, portable):
    def program(count):
        names = [f"t{i}" for i in range(count)]
        tables = ja.TableSet(
            {name: ja.Table(10 + i, 8) for i, name in enumerate(names)},
            {name: ja.Feature(name, "mean") for name in names},
        )

        def ids(n):
            if not ragged:
                return shaped(1, 4, 1 + n % 7, dtype=np.int32)
            return ja.Ragged(
                shaped(1, n, dtype=np.int32), shaped(1, 5, dtype=np.int32), shaped(1, n)
            )

        params = {tables.key_of("t0"): shaped(sum(t.rows for t in tables.tables.values()), 8)}
        batch = {name: ids(1 + i) for i, name in enumerate(names)}
        if not portable:
            batch = jax.eval_shape(lambda b: jax.tree.map(lambda x: x[0], b), batch)
        lookup = jax.vmap(tables.lookup, (None, 0)) if portable else tables.lookup
        return primitives(jax.jit(lookup).trace(params, batch).jaxpr.jaxpr)

    assert set(program(80) - program(14)) <= {"reshape"}


EVERY_OPTIMIZER = {name: optimizer(name) for name in OPTIMIZERS[:4]} | {
    "lazy": ja.optim.lazy(optax.sgd(0.1, momentum=0.5)),
    "apply_if_finite": ja.optim.apply_if_finite(ja.optim.sgd(0.1), 3),
}


@pytest.mark.needs(Promise.KERNELS)
def test_a_step_of_any_optimizer_holds_nothing_the_size_of_a_table(backend):
    rows, count = 1_000_000, len(EVERY_OPTIMIZER)
    tables = ja.TableSet(
        {"a": ja.Table(rows - 3, 4), "b": ja.Table(3, 4)},
        {"x": ja.Feature("a", "sqrtn"), "y": ja.Feature("b", None)},
    )
    inputs = {"x": ja.Ragged(i32([1, 2, 3]), i32([0, 1, 2]), shaped(3)), "y": i32([0, 1])}

    def steps(params, states, inputs):
        def loss(pooled):
            return (pooled["x"] * pooled["y"]).sum()

        own = zip(EVERY_OPTIMIZER.values(), params, states, strict=True)
        return [step_of(tables, opt, loss)(p, state, inputs) for opt, p, state in own]

    params = [{tables.key_of("a"): shaped(rows, 4)}] * count
    states = [jax.eval_shape(opt.init, params[0]) for opt in EVERY_OPTIMIZER.values()]
    program = compiled(
        lambda *args: tuple(zip(*steps(*args), strict=True)),
        *(params, states, inputs),
        donate_argnums=(0, 1),
    )
    memory = program.memory_analysis()
    assert temporary_bytes(program) < rows
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < rows


def test_a_step_of_each_optimizer(backend):
    kinds = every_kind()
    tables = {name: TABLES[name] for name in "abc"}
    model = Model.of({name: kinds[name] for name in ("mean", "weighted sum")}, tables)
    cotangents = model.cotangents()

    @jax.jit
    def steps(params, inputs):
        def loss(params):
            return weighed(model.tables.lookup(params, inputs), cotangents)

        grads = ja.sparse.grad(loss, strict=True)(params)
        return {
            name: ja.optim.apply_updates(params, opt.update(grads, opt.init(params), params)[0])
            for name, opt in EVERY_OPTIMIZER.items()
        }

    table, g = model.stacked()[ABC], model.table_gradients(cotangents)[ABC]
    moves = dict.fromkeys(["sgd", "lazy", "apply_if_finite"], g) | {
        "adagrad": g / (abs(g) + 1e-10),
        "rowwise_adagrad": g / (np.sqrt((g * g).mean(1, keepdims=True)) + 1e-8),
        "lazy_adam": g / (abs(g) + 1e-8),
    }
    expected = {name: {ABC: table - 0.1 * move} for name, move in moves.items()}
    assert_close(steps(model.stacked(), model.inputs), expected)


def test_the_nnx_layer_serves_a_quantized_array():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jax_aclnn.nnx import EmbedTables

    layer = EmbedTables(
        ja.TableSet({"a": ja.Table(1, 2)}, {"x": ja.Feature("a")}), rngs=nnx.Rngs(0)
    )
    layer.embeddings[layer.tables.key_of("a")] = nnx.Param(ja.quantize([[0.0, 15.0]], 4))
    assert layer({"x": [0]})["x"].tolist() == [[0, 15]]


def test_the_nnx_layer_trains_sparsely():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jax_aclnn.nnx import EmbedTables

    tables = {name: TABLES[name] for name in "abc"}
    model = Model.of({"mean": every_kind(stray=True)["mean"]}, tables)
    cotangents = model.cotangents()

    @nnx.jit
    def train(inputs):
        def loss(layer):
            return weighed(pooled := layer(inputs), cotangents), pooled

        layer = EmbedTables(model.tables, out_of_range="wrap", rngs=nnx.Rngs(0))
        before = nnx.to_pure_dict(nnx.state(layer))
        grads, pooled = ja.sparse.grad(loss, has_aux=True, strict=True)(layer)
        nnx.Optimizer(layer, ja.optim.sgd(1.0), wrt=nnx.Param).update(layer, grads)
        return before, pooled, nnx.to_pure_dict(nnx.state(layer))

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        before, pooled, after = jax.device_get(train(model.inputs))
    table = before["embeddings"][ABC]
    model.arrays = dict(zip("abc", np.split(table, [5, 9]), strict=True))
    assert_close(pooled, model.expected("wrap"))
    moved = table - model.table_gradients(cotangents, "wrap")[ABC]
    assert_close(after, {"embeddings": {ABC: moved}})


def test_groups_have_arrays_and_labels_of_their_own():
    groups = {"a": None, "b": "wide", "c": "wide"}
    tables = ja.TableSet({name: ja.Table(1, 1, group=group) for name, group in groups.items()}, {})
    params = tables.pack({"a": [[1]], "b": [[2]], "c": [[3]]})
    plain, wide = stored_key("float32x1", {"a": 1}), stored_key("wide.float32x1", {"b": 1, "c": 1})
    assert_equal(params, {plain: f32([[1]]), wide: f32([[2], [3]])})
    assert tables.labels == {plain: "default", wide: "wide"}


def test_a_selection_takes_the_same_parameters():
    model = Model.of(few_kinds(), row_multiple=5)
    tower = model.tables.select("rows", "mean")
    pooled = tower.lookup(
        model.stacked(row_multiple=5), {n: model.inputs[n] for n in tower.features}
    )
    assert list(pooled) == ["rows", "mean"]
    assert_close(pooled, {name: model.expected()[name] for name in pooled})


@pytest.mark.parametrize("library", ["linen", "equinox"])
def test_the_other_layers_train_sparsely(library):
    pytest.importorskip("flax.linen" if library == "linen" else library, exc_type=ImportError)
    layers = importlib.import_module(f"jax_aclnn.{library}")
    model, key = Model.of({"mean": every_kind(stray=True)["mean"]}), jax.random.key(0)
    if library == "linen":
        layer = layers.EmbedTables(model.tables, out_of_range="wrap")
        params = layer.init(key, model.inputs)
        arrays, call = params["params"]["embeddings"], layer.apply
        joined = layer.apply(params, model.inputs, ["mean"], method="concat")
    else:
        params = layers.EmbedTables(model.tables, out_of_range="wrap", key=key)
        arrays, call = params.embeddings, layers.EmbedTables.__call__
        joined = params.concat(model.inputs, ["mean"])
    model.arrays, cotangents = jax.device_get(model.tables.unpack(arrays)), model.cotangents()
    assert_close(joined, model.expected("wrap")["mean"])
    grads = ja.sparse.grad(lambda p: weighed(call(p, model.inputs), cotangents), strict=True)(
        params
    )
    gradient = (grads["params"]["embeddings"] if library == "linen" else grads.embeddings)[ABC]
    assert_close(gradient.to_dense(), model.table_gradients(cotangents, "wrap")[ABC])
