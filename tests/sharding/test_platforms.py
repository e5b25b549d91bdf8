"""Programs for other platforms and other processes: lowering, export and the compilation cache."""

import re

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import AbstractMesh, AxisType

import jax_aclnn as ja
from helpers import Call, assert_close, i32
from processes import QUICK_COMPILES, output_of
from sharding import training
from sharding.cases import BATCH, CASES, FIRST, ROWS, WHOLE, each_case, with_gradients
from sharding.training import OPTIMIZERS

ACCELERATORS = ("cuda", "tpu")


def custom_calls(function, arguments, platforms):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=platforms).as_text()
    return re.findall(r"custom_call @(jax_aclnn\w+)", text)


def check_lowers(function, *arguments):
    with ja.backend("cpu"):
        assert custom_calls(function, arguments, ("cpu",))
    assert not custom_calls(function, arguments, ACCELERATORS)


def with_batch(size, arrays):
    """The types of the arrays, with `size` in place of the batch size."""

    def of(x):
        shape = np.shape(x)
        return jax.ShapeDtypeStruct((size, *shape[1:]) if shape[:1] == (BATCH,) else shape, x.dtype)

    return [of(x) for x in arrays]


def round_trip(function, *types):
    with ja.backend("xla"):
        exported = export.export(jax.jit(function), platforms=("cpu", *ACCELERATORS))(*types)
    return export.deserialize(exported.serialize()).call


@each_case
def test_op_lowers_for_accelerators(name):
    call = CASES[name].call
    check_lowers(with_gradients(call.library, call.differentiable), *call.arrays)


def sharded_type(mesh, shape, dtype, spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))


@each_case
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("explicit", "plain"),
        ("explicit", "second mapped"),
        ("explicit", "others mapped"),
        ("auto", "plain"),
        ("manual", "plain"),
        ("manual", "second mapped"),
    ],
)
def test_op_lowers_for_cuda_on_a_mesh(name, kind, form):
    """Unmapped, the table's rows and the batch are sharded. Mapped, the mapped axis is."""
    call = CASES[name].call
    mesh = AbstractMesh((4,), ("x",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    function, shapes = call.library, [x.shape for x in call.arrays]
    if form == "plain":
        specs = CASES[name].specs("columns" if kind == "manual" else "rows and batch")
    else:
        second = min(1, len(shapes) - 1)
        in_axes = [
            0 if (i == second) == (form == "second mapped") else None for i in range(len(shapes))
        ]
        in_axes = in_axes if 0 in in_axes else [0]
        function = jax.vmap(function, tuple(in_axes))
        shapes = [s if a is None else (8, *s) for s, a in zip(shapes, in_axes, strict=True)]
        specs = tuple(WHOLE if axis is None else FIRST for axis in in_axes)
    if kind == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=FIRST)
    operands = zip(shapes, call.arrays, specs, strict=True)
    types = [sharded_type(mesh, shape, x.dtype, spec) for shape, x, spec in operands]
    with jax.sharding.use_abstract_mesh(mesh):
        assert not custom_calls(with_gradients(function, call.differentiable), types, ("cuda",))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, None) for name in OPTIMIZERS),
        ("rowwise_adagrad", AxisType.Explicit),
        ("lazy_adam", AxisType.Auto),
    ],
    ids=str,
)
def test_step_lowers_for_accelerators(name, kind):
    params = training.initial_params()
    arguments = params, OPTIMIZERS[name].init(params), training.batches()[0]
    if kind:
        mesh = AbstractMesh((4,), ("x",), (kind,))

        def by_rows(x):
            sharding = jax.NamedSharding(mesh, FIRST if x.ndim else WHOLE)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        arguments = jax.tree.map(by_rows, arguments)
    check_lowers(training.make_step(OPTIMIZERS[name]), *arguments)


@each_case
def test_op_exports_with_a_symbolic_batch(name):
    call, (batch,) = CASES[name].call, export.symbolic_shape("batch")
    function = with_gradients(call.library, call.differentiable)
    types = with_batch(batch, call.arrays)
    assert custom_calls(function, types, ACCELERATORS) == []
    loaded = round_trip(function, *types)
    arrays = [x[:7] if x.shape[:1] == (BATCH,) else x for x in call.arrays]
    assert_close(loaded(*arrays), jax.jit(function)(*arrays))


def test_a_table_set_exports_with_a_symbolic_batch():
    tables = ja.TableSet({"t": ja.Table(5, 2)}, {"a": ja.Feature("t"), "b": ja.Feature("t", None)})
    params, ids = tables.init(jax.random.key(0)), i32([[0, 1], [4, 1], [2, 2]])

    @jax.value_and_grad
    def function(params, ids):
        pooled = tables.lookup(params, {"a": ids, "b": ids})
        return (pooled["a"][:, None] * pooled["b"]).sum()

    kind = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 2"), "int32")
    assert_close(round_trip(function, params, kind)(params, ids), function(params, ids))


def with_rows(size, tree):
    def of(x):
        shape = (size, *x.shape[1:]) if x.shape[:1] == (ROWS,) else x.shape
        return jax.ShapeDtypeStruct(shape, x.dtype)

    return jax.tree.map(of, tree)


TABLE, STRAY_IDS = CASES["embedding"].call.arrays[0], i32([[-1, 3, 300], [299, 700, 3]])
ON_TABLES = {name: case.call for name, case in CASES.items() if case.call.arrays[0] is TABLE} | {
    f"{op}, {name}": Call(op, TABLE, STRAY_IDS, out_of_range="wrap", padding_idx=padding)
    for op in ("embedding", "embedding_bag")
    for name, padding in [("wrapped", None), ("last row padded", -1)]
}


@pytest.mark.parametrize("call", ON_TABLES.values(), ids=list(ON_TABLES))
def test_op_exports_with_symbolic_rows(call):
    function = with_gradients(call.library, call.differentiable)
    loaded = round_trip(function, *with_rows(*export.symbolic_shape("rows"), call.arrays))
    table, ids, *others = call.arrays
    arrays = table[:300], ids if "out_of_range" in call.options else ids % 300, *others
    results = loaded(*arrays)
    assert_close(results[0], call.reference(*arrays))
    assert_close(results, jax.jit(function)(*arrays))


@pytest.mark.parametrize("name", ["sgd", "lazy_adam"])
def test_step_exports_with_symbolic_rows(name):
    optimizer = getattr(ja.optim, name)(0.5)

    def loss(table):
        rows = ja.embedding(table, STRAY_IDS, out_of_range="wrap", padding_idx=-1)
        return (rows.sum(1) * ja.embedding_bag(table, STRAY_IDS, out_of_range="ignore")).sum()

    def step(table):
        updates, _ = optimizer.update(ja.sparse.grad(loss)(table), optimizer.init(table), table)
        return ja.optim.apply_updates(table, updates)

    loaded = round_trip(step, with_rows(*export.symbolic_shape("rows"), TABLE))
    assert_close(loaded(TABLE[:300]), jax.jit(step)(TABLE[:300]))


def test_export_with_symbolic_counts_of_bags_and_of_rows():
    def function(table, ids, offsets):
        pooled = ja.embedding_bag(table, ids, offsets, mode="max")
        return ja.gather(pooled, 1, offsets[:, None] % 2)

    table, ids, offsets = CASES["bag_offsets"].call.arrays
    lists = [jax.ShapeDtypeStruct((n,), "int32") for n in export.symbolic_shape("ids, bags")]
    function = with_gradients(function, (0,))
    loaded = round_trip(function, table, *lists)
    assert_close(loaded(table, ids, offsets), jax.jit(function)(table, ids, offsets))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step_exports_with_a_symbolic_batch(name):
    params, ids, (batch,) = (
        training.initial_params(),
        training.batches()[0],
        export.symbolic_shape("b"),
    )
    state, structure = jax.tree.flatten(OPTIMIZERS[name].init(params))

    def step(params, state, ids):
        results = training.make_step(OPTIMIZERS[name])(params, structure.unflatten(state), ids)
        return jax.tree.leaves(results)

    loaded = round_trip(step, params, state, jax.ShapeDtypeStruct((batch, ids.shape[1]), ids.dtype))
    assert_close(loaded(params, state, ids[:5]), jax.jit(step)(params, state, ids[:5]))


CACHED = """
import jax
from sharding import training

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
*_, losses = training.train_on_one_device(training.OPTIMIZERS["adagrad"])
print(events.count("cache_hits"), events.count("cache_misses"), float(losses[-1]))
"""


def test_second_process_hits_the_compilation_cache(tmp_path):
    def run():
        variables = {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        output = output_of(CACHED, **QUICK_COMPILES, **variables)
        return [float(word) for word in output.splitlines()[-1].split()]

    (hits, misses, loss), second = run(), run()
    assert list(tmp_path.glob("jit_step*"))
    assert second == [hits + misses, 0, loss]
