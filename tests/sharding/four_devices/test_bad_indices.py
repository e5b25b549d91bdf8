"""A bad index on one device raises on all of them. If it did not, XLA would abort the process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, assert_close, assert_equal, bad_index, i32, refused
from sharding.cases import CASES, FIRST, ROWS, SECOND, WHOLE
from sharding.four_devices.meshes import each_kind, line, put, put_all

TABLE = CASES["embedding"].call.arrays[0]


@pytest.fixture(autouse=True, params=["auto", "xla_checked"])
def each_back_end_that_raises(request):
    with ja.backend(request.param):
        yield


def replaced(ids, changes):
    ids = ids.copy()
    for position, value in changes.items():
        ids[position] = value
    return ids


def check_raises_everywhere(compute, expecting):
    """Each device's part of the result must hold the error, unless the call itself raises it."""
    try:
        parts = [shard.data for shard in jax.tree.leaves(compute())[0].addressable_shards]
    except RUN_TIME_ERRORS:
        parts = None
    for wait in [compute] if parts is None else [part.block_until_ready for part in parts]:
        with expecting():
            jax.block_until_ready(wait())


@each_kind
@pytest.mark.parametrize(
    ("name", "layout", "first", "later"),
    [
        ("embedding", "batch", (7, 1), (10, 0)),
        ("embedding", "rows", (7, 1), (10, 0)),
        ("gather", "columns", (2, 7), (3, 0)),
        ("scatter_add", "rows and batch", (4, 0), (11, 7)),
        ("index_add", "batch", 8, 9),
        ("bag_max", "rows and batch", (11, 1), (11, 2)),
        ("index_copy", "rows and batch", 4, 10),
        ("aggregate_sum", "batch", 7, 11),
    ],
)
def test_first_bad_index_is_named(name, layout, first, later, kind):
    call, specs, mesh = CASES[name].call, CASES[name].specs(layout), line(kind)
    table, ids, *others = call.arrays
    bad = put_all(mesh, [table, replaced(ids, {first: ROWS, later: -5}), *others], specs)
    run = jax.jit(call.library)
    check_raises_everywhere(lambda: run(*bad), lambda: bad_index(call.op, ROWS, first, ROWS))
    assert_close(run(*put_all(mesh, call.arrays, specs)), call.expected())


@each_kind
def test_bad_offsets(kind):
    call, specs = CASES["bag_offsets"].call, CASES["bag_offsets"].batch
    bad = put_all(line(kind), [*call.arrays[:2], i32([0, 5, 4, 6])], specs)
    check_raises_everywhere(
        lambda: call.library(*bad),
        lambda: refused("embedding_bag", "got 4 at position 2", error=RUN_TIME_ERRORS),
    )


def test_shard_map_among_other_collectives_and_slower_devices():
    def on_shard(table, ids, x):
        for _ in range(3):
            x = lax.fori_loop(0, 50 * lax.axis_index("x"), lambda _, x: jnp.tanh(x @ x), x)
            x = lax.ppermute(x, "x", [(i, (i + 1) % 4) for i in range(4)])
        return lax.psum(ja.embedding(table, ids), "x"), x

    mesh, specs = line(), (WHOLE, FIRST, FIRST)
    run = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=specs[:2]))
    ids, x = np.arange(12, dtype=np.int32), np.ones((128, 32), np.float32)
    for position in range(12):  # The message counts positions within the shard.
        bad = put_all(mesh, [TABLE, replaced(ids, {position: -1}), x], specs)
        check_raises_everywhere(
            lambda bad=bad: run(*bad),
            lambda position=position: bad_index("embedding", -1, position % 3, ROWS),
        )
    sums, _ = run(*put_all(mesh, [TABLE, ids, x], specs))
    assert_close(sums, TABLE[:12].reshape(4, 3, -1).sum(0))


def test_no_device_enters_a_collective_that_another_skips():
    """Much here is independent, and XLA runs the products on other threads, so devices drift."""

    @jax.jit
    def run(tables, ids, weights, activations):
        for _ in range(3):
            activations = [jnp.tanh(x @ weights) for x in activations]
            activations = [x - x.mean(0) for x in activations]
        return list(map(ja.embedding, tables, ids)), activations

    mesh, ones = line(), np.ones((1024, 256), np.float32)
    tables = [put(mesh, ones[:, :64], spec) for spec in (FIRST, WHOLE, SECOND) * 2]
    dense = put(mesh, ones[:256]), [put(mesh, ones, FIRST)] * 4
    for attempt in range(24):
        ids = [np.zeros(64 << i, np.int32) for i in range(6)]
        ids[attempt % 6][5] = -1
        with bad_index("embedding", -1, 5, 1024):
            jax.block_until_ready(run(tables, put(mesh, ids, FIRST), *dense))


@each_kind
def test_sparse_gradient_without_its_forward_pass(kind):
    mesh, ids = line(kind), replaced(CASES["embedding"].call.arrays[1], {(9, 1): ROWS})
    gradient = jax.jit(ja.sparse.grad(lambda table, ids: ja.embedding(table, ids).sum()))
    with bad_index("embedding", ROWS, (9, 1), ROWS):
        jax.block_until_ready(gradient(put(mesh, TABLE, FIRST), put(mesh, ids, FIRST)))


@pytest.mark.parametrize("mode", ["ignore", "wrap"])
def test_modes_that_need_no_agreement_work_in_a_branch_of_one_device(mode):
    def on_shard(table, ids):
        def lookup():
            return ja.embedding(table, ids, out_of_range=mode)

        return lax.cond(lax.axis_index("x") == 2, lookup, lambda: jnp.zeros_like(lookup()))

    mesh, specs = line(), (WHOLE, FIRST)
    run = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=FIRST))
    expected = np.zeros_like(TABLE[:8])
    expected[4], expected[5] = TABLE[3], TABLE[-1] * (mode == "wrap")
    assert_equal(run(*put_all(mesh, [TABLE, i32([0, 0, 0, 0, 3, -1, 0, 0])], specs)), expected)


def in_a_branch(lookup, count):
    return lax.cond(count == 2, lookup, lambda: jnp.zeros_like(lookup()))


def in_a_while_loop(lookup, count):
    start = jnp.zeros_like(count), jnp.zeros_like(lookup())
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, lookup()), start)[1]


def in_a_loops_condition(lookup, count):
    steps = lax.while_loop(lambda i: (i < count) & (lookup().sum() < np.inf), lambda i: i + 1, 0)
    return jnp.zeros_like(lookup()) + steps


def in_a_scan(lookup, count):
    return lax.scan(lambda *_: (None, lookup()), None, length=2)[1][0]


def in_a_scan_in_a_branch(lookup, count):
    return in_a_branch(lambda: in_a_scan(jax.jit(lookup), count), count)


def in_a_branch_after_another(lookup, count):
    """JAX may lower an inner `jit` once for both."""
    shared = jax.jit(lookup)
    return shared() + in_a_branch(shared, count)


def under_control_flow(flow, count, ids, lookup=ja.embedding, **options):
    def on_shard(table, ids):
        return flow(lambda: lookup(table, ids), count())

    mesh, specs = line(), (WHOLE, FIRST)
    run = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=FIRST, **options))
    return run, put_all(mesh, [TABLE, ids], specs)


IDS = np.arange(8, dtype=np.int32)
each_typing = pytest.mark.parametrize("check_vma", [True, False])


@pytest.mark.parametrize(
    "flow",
    [
        in_a_branch,
        in_a_while_loop,
        in_a_loops_condition,
        in_a_scan_in_a_branch,
        in_a_branch_after_another,
    ],
)
@each_typing
def test_raise_is_refused_where_only_some_devices_may_get(flow, check_vma):
    run, arrays = under_control_flow(flow, lambda: lax.axis_index("x"), IDS, check_vma=check_vma)
    with refused("embedding", "only some of them", '"ignore"', error=ValueError):
        run.lower(*arrays)


def test_offsets_are_refused_where_only_some_devices_may_get():
    def bags(table, ids):
        return ja.embedding_bag(table, ids, ids * 0, out_of_range="ignore")

    run, arrays = under_control_flow(in_a_branch, lambda: lax.axis_index("x"), IDS, bags)
    # Under "ignore", only the kernels check offsets.
    with ja.backend("auto"), refused("embedding_bag", "offsets", '"xla"', error=ValueError):
        run.lower(*arrays)


@pytest.mark.parametrize("flow", [in_a_branch, in_a_while_loop, in_a_scan])
@each_typing
def test_control_flow_that_all_devices_share_raises_on_all(flow, check_vma):
    def count():
        return lax.pmax(lax.axis_index("x"), "x") - 1

    run, arrays = under_control_flow(flow, count, IDS, check_vma=check_vma)
    bad = put(line(), replaced(IDS, {5: -1}), FIRST)
    check_raises_everywhere(
        lambda: run(arrays[0], bad), lambda: bad_index("embedding", -1, 1, ROWS)
    )
    assert_equal(run(*arrays), TABLE[:8])


def test_a_bad_id_in_a_branch_before_a_collective_without_check_vma():
    def summed(lookup, count):
        return lax.psum(in_a_branch(lookup, count), "x")

    run, arrays = under_control_flow(summed, lambda: jnp.int32(2), IDS, check_vma=False)
    bad = put(line(), replaced(IDS, {5: -1}), FIRST)
    check_raises_everywhere(
        lambda: run(arrays[0], bad), lambda: bad_index("embedding", -1, 1, ROWS)
    )
    assert_close(np.asarray(run(*arrays))[:2], TABLE[:8].reshape(4, 2, -1).sum(0))


@each_kind
def test_an_error_names_its_scope(kind):
    mesh, lookup = line(kind), jax.jit(jax.named_scope("items")(lambda *x: ja.embedding(*x)))
    with refused("embedding", r"\(in items\b", error=RUN_TIME_ERRORS):
        lookup(put(mesh, TABLE, FIRST), put(mesh, IDS - 1, FIRST)).block_until_ready()


@each_kind
def test_portable_lowering_marks_only_the_bad_row(kind):
    mesh, ids = line(kind), i32([0, 300, ROWS, 511])
    with ja.backend("xla"):
        rows = ja.embedding(put(mesh, TABLE, FIRST), put(mesh, ids, FIRST))
    assert_equal(rows, np.asarray(jnp.take(TABLE, ids, 0)))
