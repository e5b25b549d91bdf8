"""Every op and its gradients: values against one device, and what the devices exchange."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jax_aclnn as ja
from helpers import assert_close
from ops.test_accumulation import by_bags, by_edges
from sharding.cases import CASES, FIRST, ROWS, SECOND, WIDTH, each_case, with_gradients
from sharding.four_devices.meshes import each_kind, exchanges, kernels, line, put_all

SHARD = ROWS * WIDTH // 4
ON_TABLES = [name for name, case in CASES.items() if len(case.call.arrays[0]) == ROWS]
# Each part of the batch has its own part of the result.
DIVISIBLE = [
    *("embedding", "gather", "index_select", "bag_sum", "bag_mean", "bag_max"),
    *("lerp", "lerp_inplace", "split"),
]


@pytest.fixture(autouse=True)
def kernels_for_small_arrays_too():
    with ja.backend("cpu"):
        yield


@functools.cache
def on_one_device(name):
    call = CASES[name].call
    run = jax.jit(with_gradients(call.library, call.differentiable))
    compiled = run.lower(*call.arrays).compile()
    return compiled(*call.arrays), kernels(compiled)


def check(name, kind, layout, out_specs=None):
    """Compares with one device, and gives the exchanges. With `out_specs`, under shard_map."""
    call, specs, mesh = CASES[name].call, CASES[name].specs(layout), line(kind)
    function = call.library
    if out_specs:
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs)
    arrays = put_all(mesh, call.arrays, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(function, call.differentiable)).lower(*arrays).compile()
    expected, expected_kernels = on_one_device(name)
    assert_close(compiled(*arrays), expected)
    if name == "segment_softmax":  # It is fused on one device only.
        expected_kernels = {"edge_reduce", "embedding", "index_add"}
    if kind == "explicit" or out_specs:
        assert kernels(compiled) == expected_kernels
    return exchanges(compiled)


@each_case
@pytest.mark.parametrize(("kind", "layout"), [("explicit", "rows and batch"), ("auto", "batch")])
def test_on_the_default_of_accelerators(name, kind, layout):
    call, mesh = CASES[name].call, line(kind)
    with ja.backend("xla_checked"), jax.set_mesh(mesh):
        run = jax.jit(with_gradients(call.library, call.differentiable))
        results = run(*put_all(mesh, call.arrays, CASES[name].specs(layout)))
    assert_close(results, on_one_device(name)[0])


def only_sums(exchanged):
    return all(kind == "all-reduce" for kind, _ in exchanged)


@each_kind
@each_case
def test_sharded_batch(name, kind):
    exchanged = check(name, kind, "batch")
    if name in [*DIVISIBLE, "scatter_add", "index_add"]:
        assert only_sums(exchanged)
    else:  # Bags, segments and the order of writes cross shards, so the batch may be gathered.
        assert all(size < SHARD for kind, size in exchanged if kind != "all-reduce")


@each_kind
@each_case
def test_sharded_columns(name, kind):
    exchanged = check(name, kind, "columns")
    # Only the gradient of a weight that all columns share is a sum over devices.
    has_weights = name in ("bag_sum", "lerp", "aggregate_sum", "aggregate_max")
    assert only_sums(exchanged) if has_weights else not exchanged


@each_kind
@pytest.mark.parametrize("name", ON_TABLES)
def test_sharded_rows(name, kind):
    exchanged = check(name, kind, "rows")
    if name.startswith("aggregate"):  # An edge may name any node, so the nodes may be gathered.
        assert all(size <= ROWS * WIDTH for _, size in exchanged)
        return
    assert only_sums(exchanged)
    assert all(size < SHARD for _, size in exchanged)


@each_kind
@pytest.mark.parametrize("name", ON_TABLES)
def test_sharded_rows_and_batch(name, kind):
    exchanged = check(name, kind, "rows and batch")
    # As for take_along_axis, XLA replicates the gradient of gather.
    if (name, kind) != ("gather", "auto") and not name.startswith("aggregate"):
        assert all(size < SHARD for _, size in exchanged)


@pytest.mark.parametrize("name", DIVISIBLE)
def test_shard_map_over_the_batch(name):
    assert only_sums(check(name, "auto", "batch", FIRST))


@each_case
def test_shard_map_over_columns(name):
    out_specs = jax.P(None, None, "x") if name == "embedding" else SECOND
    assert only_sums(check(name, "explicit", "columns", out_specs))


@pytest.mark.parametrize("add", [by_bags, by_edges])
@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")], ids=["whole", "rows", "columns"])
def test_a_gradient_is_added_to_a_table_once(add, spec):
    table, rows = np.arange(64, dtype="float32").reshape(2, 8, 4)
    ids, weights = np.int32([7, 0, 3, 3, 1, 7, 7, 2]), np.arange(8, dtype="float32")
    with jax.set_mesh(mesh := line()):
        specs = [spec, P("x"), P(), P("x")]
        result = jax.jit(add)(*put_all(mesh, [table, ids, rows, weights], specs))
    expected = table.copy()
    np.add.at(expected, ids, rows * weights[:, None])
    np.testing.assert_array_equal(result, expected)
