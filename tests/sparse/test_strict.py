"""`strict`: sparse through control flow and casts, or an error that says why not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jax_aclnn as ja
from helpers import BFLOAT16, assert_close, assert_equal, assert_same_bits, f32, i32, refused
from ops.test_buffers import compiled, shaped, temporary_bytes

from .training import densified, is_row_grad, sparsity, stepped

TABLE = np.random.default_rng(0).standard_normal((9, 2)).astype("float32")
IDS = i32([[4, 1], [4, 2], [0, 4]])
ROWS = 1_000_000
Z = np.zeros((3, 1), "float32")


def take(table, ids):
    return table[ids]


def squares(read, table, ids):
    return (read(table, ids).astype("float32") ** 2).sum()


def recurrent(read, table, ids, wrap=lambda step: step, **options):
    def step(hidden, ids):
        hidden = jnp.tanh(hidden / 2 + read(table, ids).sum())
        return hidden, hidden

    return lax.scan(wrap(step), jnp.zeros(()), ids, **options)[1].sum()


def mapped(inner):
    return lambda read, t, ids: lax.map(lambda each: inner(read, t, each), ids).sum()


def branching(inner):
    return lambda read, t, ids: lax.cond(ids.sum() > 4, lambda: inner(read, t, ids), lambda: 1.0)


def switching(read, table, ids):
    branches = [
        lambda: squares(read, table, ids[0]),
        lambda: 0.0,
        lambda: read(table, ids).sum() + read(table, ids[1]).sum(),
    ]
    return lax.switch(ids[0, 0] - 2, branches)


def in_shard_map(inner):
    def loss(read, table, ids):
        mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
        local = lambda table, ids: lax.psum(inner(read, table, ids), "x")  # noqa: E731
        return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())(table, ids)

    return loss


def carried(read, table, ids):
    def step(carry, ids):
        return (carry[0], carry[1] + squares(read, carry[0], ids)), None

    return lax.scan(step, (table, 0.0), ids)[0][1]


LOOPS = {
    "scan": recurrent,
    "reversed, unrolled": lambda *args: recurrent(*args, reverse=True, unroll=2),
    "map": mapped(squares),
    "batched map": lambda r, t, ids: lax.map(lambda i: squares(r, t, i), ids, batch_size=2).sum(),
    "fori_loop": lambda r, t, ids: lax.fori_loop(0, 3, lambda i, s: s + squares(r, t, ids[i]), 0.0),
    "carried": carried,
    "cond": branching(squares),
    "switch": switching,
    "scan in scan": mapped(recurrent),
    "cond in scan": mapped(branching(squares)),
    "scan in cond": branching(recurrent),
    "cond in cond": branching(switching),
    "inside and outside": lambda *args: squares(*args) * recurrent(*args) + switching(*args),
    "jit in scan": lambda *args: recurrent(*args, jax.jit),
    "scan in jit": lambda r, t, ids: jax.jit(recurrent, static_argnums=0)(r, t, ids),
    "checkpoint in scan": lambda *args: recurrent(*args, jax.checkpoint),
    "scan in checkpoint": lambda r, t, ids: jax.checkpoint(lambda t: recurrent(r, t, ids))(t),
    "scan in vmap": lambda r, t, ids: jax.vmap(lambda i: recurrent(r, t, i))(ids).sum(),
    "vmap in scan": mapped(lambda r, t, ids: jax.vmap(lambda i: squares(r, t, i))(ids).sum()),
    "scan in shard_map": in_shard_map(mapped(squares)),
    "shard_map in scan": mapped(in_shard_map(squares)),
    "cond in shard_map": in_shard_map(
        lambda r, t, i: lax.cond(i.sum() > 4, lambda: squares(r, t, i), lambda: 0.0 * i.sum())
    ),
}


def assert_no_table_is_made(loss, dtype=np.float32):
    def step(table, ids):
        value, grad = ja.sparse.value_and_grad(loss)(table, ids)
        return table - grad, value

    table = shaped(ROWS, 2, dtype=dtype)
    assert temporary_bytes(compiled(step, table, IDS, donate_argnums=0)) < ROWS


@pytest.mark.parametrize("loop", LOOPS)
def test_control_flow_gives_a_row_grad(loop):
    def loss(table, ids):
        return LOOPS[loop](ja.embedding, table, ids)

    value, grad = jax.jit(ja.sparse.value_and_grad(loss))(TABLE, IDS)
    expected = jax.jit(jax.value_and_grad(lambda t, ids: LOOPS[loop](take, t, ids)))(TABLE, IDS)
    assert is_row_grad(grad) and np.any(expected[1])
    assert_close((value, densified(grad)), expected)
    assert is_row_grad(jax.eval_shape(ja.sparse.grad(loss, strict=False), TABLE, IDS))


@pytest.mark.parametrize("loop", ["scan", "cond in scan", "switch", "checkpoint in scan"])
@pytest.mark.parametrize("cast", ["no cast", "inside", "outside"])
def test_control_flow_makes_no_table(loop, cast):
    def read(table, ids):
        return ja.embedding(table.astype(BFLOAT16) if cast == "inside" else table, ids)

    def loss(table, ids):
        table = table.astype(BFLOAT16) if cast == "outside" else table
        return LOOPS[loop](lambda *args: read(*args).astype("float32"), table, ids)

    assert_no_table_is_made(loss)


def test_control_flow_is_sparse_eagerly_and_under_vmap():
    def loss(table, ids, read=ja.embedding):
        return recurrent(read, table, ids) + squares(read, table.astype("float32"), ids)

    dense = jax.jit(jax.grad(lambda table, ids: loss(table, ids, take)))
    assert_close(ja.sparse.value_and_grad(loss)(TABLE, IDS)[1].to_dense(), dense(TABLE, IDS))
    stack = jax.jit(jax.vmap(ja.sparse.value_and_grad(loss), (None, 0)))(
        TABLE, np.stack([IDS, IDS + 1])
    )[1]
    assert_close(stack.to_dense(), np.stack([dense(TABLE, IDS), dense(TABLE, IDS + 1)]))


def test_a_branch_not_taken_names_no_row(backend):
    def loss(table, branch):
        reads = [lambda i=i: ja.embedding(table, i32(i)).sum() for i in ([0, 5], [3])]
        return lax.switch(branch, [*reads, lambda: 0.0])

    gradient = jax.jit(ja.sparse.grad(loss))
    named = [set(gradient(TABLE, branch).indices.tolist()) - {9} for branch in range(3)]
    assert named == [{0, 5}, {3}, set()]


WEIGHTS = f32([[1, 2], [0.5, -1], [4, 0.25]])
READS = {
    "embedding": lambda t, ids: ja.embedding(t, ids, padding_idx=1),
    "ignored ids": lambda t, ids: ja.embedding(t, ids - 1, out_of_range="ignore"),
    "sum": lambda t, ids: ja.embedding_bag(t, ids - 1, mode="sum", out_of_range="ignore"),
    "mean": lambda t, ids: ja.embedding_bag(t, ids, mode="mean", padding_idx=1),
    "max": lambda t, ids: ja.embedding_bag(t, ids, mode="max", padding_idx=2),
    "offsets": lambda t, ids: ja.embedding_bag(t, ids.ravel(), [0, 0, 4], mode="mean"),
    "weights": lambda t, ids: ja.embedding_bag(t, ids, mode="sum", per_sample_weights=WEIGHTS),
    "in a loop": lambda t, ids: lax.map(lambda i: ja.embedding_bag(t, i[None], mode="sum"), ids),
}


@pytest.mark.parametrize("read", READS)
def test_a_cast_before_the_lookup(backend, read):
    def loss(table, ids):
        rows = READS[read](table.astype(BFLOAT16), ids)
        return rows.astype("float32").sum(), rows

    gradient = ja.sparse.value_and_grad(loss, has_aux=True)
    (_, rows), grad = jax.jit(gradient)(TABLE, IDS)
    assert_same_bits(rows, jax.jit(READS[read])(TABLE.astype(BFLOAT16), IDS))
    assert is_row_grad(grad)
    assert_close(densified(grad), jax.jit(jax.grad(loss, has_aux=True))(TABLE, IDS)[0])


@pytest.mark.parametrize(
    ("mode", "marked"), [("raise", [0, 1, 1]), ("pad", [0, 0, 1]), ("ignore", [0, 0, 0])]
)
def test_a_cast_keeps_the_marks_of_bad_ids(mode, marked):
    def loss(table):
        ids = i32([[0, 1], [0, -1], [0, 9]])
        rows = ja.embedding_bag(table.astype(BFLOAT16), ids, out_of_range=mode).astype("float32")
        return rows.sum(), rows

    with ja.backend("xla"):
        rows = jax.jit(ja.sparse.grad(loss, has_aux=True))(TABLE)[1]
    assert np.isnan(rows).all(1).tolist() == marked


def test_a_cast_table_gets_a_row_grad_without_strict_too():
    def loss(params):
        return ja.embedding(params["items"].astype(BFLOAT16), IDS).astype("float32").sum()

    grad = jax.jit(ja.sparse.grad(loss, strict=False))({"items": TABLE})["items"]
    assert_equal(grad.to_dense()[:, 0], f32([1, 1, 1, 0, 3, 0, 0, 0, 0]))


@pytest.mark.parametrize(
    ("read", "stored", "used"),
    [("mean", "float32", BFLOAT16), ("max", "float32", "float16"), ("sum", BFLOAT16, "float32")],
)
def test_a_cast_before_a_bag_makes_no_table(read, stored, used):
    assert_no_table_is_made(lambda t, ids: squares(READS[read], t.astype(used), ids), stored)


def test_a_cast_outside_shard_map_makes_no_table():
    loss = in_shard_map(squares)
    assert_no_table_is_made(lambda t, ids: loss(ja.embedding, t.astype(BFLOAT16), ids))


@pytest.mark.parametrize("read", ["embedding", "mean"])
def test_a_table_of_biases_that_is_cast_and_read_in_a_loop(read):
    def loss(table, ids):
        table = table.astype(BFLOAT16)
        return lax.map(lambda i: READS[read](table, i[None]).astype("float32"), ids).sum()

    grad = jax.jit(ja.sparse.value_and_grad(loss))(TABLE[:, 0], IDS)[1]
    expected = [1, 0, 1, 0, 3] if read == "embedding" else [0.5, 0, 0.5, 0, 2]
    assert_equal(grad.to_dense(), f32(expected + [0] * 4))
    program = compiled(
        lambda t, ids: t - ja.sparse.value_and_grad(loss)(t, ids)[1], shaped(ROWS), IDS
    )
    assert temporary_bytes(program) < ROWS


def test_a_tree_of_booleans_exempts_a_tied_table():
    def loss(params, ids, other):
        hidden = ja.embedding(params["tied"], ids) @ params["tied"].T
        loops = [recurrent(ja.embedding, table, ids) for table in (params["own"], other)]
        return hidden.sum() + sum(loops)

    args = {"tied": TABLE, "own": TABLE}, IDS, TABLE
    flags = {"tied": False, "own": True}
    assert sparsity(jax.eval_shape(ja.sparse.grad(loss, strict=flags), *args)) == flags
    for strict in (True, flags), (False, flags):
        grads = jax.jit(ja.sparse.grad(loss, (2, 0), strict=strict))(*args)
        assert sparsity(grads) == (True, flags)
        assert_close(densified(grads), jax.jit(jax.grad(loss, (2, 0)))(*args))
    with refused("strict", "tree"):
        ja.sparse.grad(loss, strict={"own": True})(*args)
    with refused("strict", "booleans"):
        ja.sparse.grad(loss, strict="own")(*args)


def rows(table):
    return ja.embedding(table, IDS).sum()


def in_a_loop(use):
    return lambda t: lax.map(lambda x: use(t) * x, jnp.arange(3.0)).sum()


def tied(table):
    return (ja.embedding(table, IDS) @ table.T).sum()


MISUSES = {
    "tied weights": (tied, "dot_general.*@ table.T"),
    "a penalty": (lambda t: rows(t) + (t**2).sum(), r"t\*\*2"),
    "a sum": (lambda t: t.sum() + rows(t), "a sum"),
    "a slice beside": (lambda t: rows(t) + t[:2].sum(), "a slice"),
    "a slice before": (lambda t: rows(t[:7]), "a slice"),
    "permuted rows": (lambda t: rows(t[np.arange(9)[::-1]]), "indexing"),
    "permuted columns": (lambda t: rows(t[:, np.array([1, 0])]), "indexing"),
    "aggregate": (lambda t: ja.aggregate(t, *IDS.T, 5, reduce="max").sum(), "ja.aggregate"),
    "scaling": (lambda t: rows(t * 2), "mul"),
    "a transpose": (lambda t: ja.embedding(t.T, [1]).sum(), "transpose"),
    "a concatenation": (lambda t: rows(jnp.concatenate([t, TABLE])), "concatenat"),
    "jnp.take": (lambda t: rows(t) + jnp.take(t, IDS, 0).sum(), "jnp.take"),
    "tied in a scan": (in_a_loop(tied), "dot_general"),
    "scaled in a scan": (in_a_loop(lambda t: rows(t * 2)), "mul"),
    "scaled before a scan": (lambda t: in_a_loop(rows)(t * 2), "mul"),
    "a penalty after a scan": (lambda t: in_a_loop(rows)(t) + (t**2).sum(), r"t\*\*2"),
    "in another branch": (lambda t: lax.cond(IDS[0, 0] > 0, rows, jnp.sum, t), "a sum"),
    "a cond under vmap": (
        lambda t: jax.vmap(lambda i: lax.cond(i > 0, rows, rows, t))(IDS[:, 0]).sum(),
        "stack|vmap",
    ),
    "added up in a scan": (
        lambda t: rows(lax.scan(lambda c, _: (c + t, None), jnp.zeros_like(t), IDS)[0]),
        "scan",
    ),
    "swapped in a scan": (
        lambda t: lax.scan(lambda c, _: ((*c[1:], c[0]), rows(c[0])), (TABLE, TABLE, t), IDS)[
            1
        ].sum(),
        "",
    ),
    "tied after a cast": (lambda t: tied(t.astype(BFLOAT16)), "dot_general"),
    "tied in a jit": (jax.jit(tied), "dot_general"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_any_other_use_is_an_error_with_the_path_and_the_use(misuse):
    use, named = MISUSES[misuse]
    params = {"model": [TABLE, TABLE]}

    def loss(params):
        return rows(params["model"][0]) + use(params["model"][1])

    with refused("grad", r"\['model'\]\[1\]", f"because of .*{named}"):
        jax.eval_shape(ja.sparse.value_and_grad(loss), params)
    lenient = ja.sparse.grad(loss, strict=False)
    assert sparsity(jax.eval_shape(lenient, params)) == {"model": [True, False]}


@pytest.mark.parametrize("misuse", [name for name in MISUSES if "scan" in name or "branch" in name])
def test_a_table_that_is_exempt_gets_the_dense_gradient(misuse):
    def loss(tables):
        return rows(tables[0]) + MISUSES[misuse][0](tables[1])

    grads = jax.jit(ja.sparse.grad(loss, strict=[True, False]))([TABLE, TABLE])
    assert_close(grads[1], jax.jit(jax.grad(MISUSES[misuse][0]))(TABLE))


def layers(params):
    step = lambda h, kernel: (jnp.tanh(ja.embedding(h, IDS[:, 0] % 3) @ kernel), None)  # noqa: E731
    start = ja.embedding(params["table"], IDS[0, [0, 1, 1]])
    return lax.scan(step, start, jnp.stack([params["kernel"]] * 2))[0].sum()


def encoded(p):
    return ja.embedding(p["table"], np.arange(9))


DENSE_USES = {
    "a layer after": lambda p: (encoded(p) @ p["kernel"] + p["bias"]).sum(),
    "a layer before": lambda p: rows(jnp.tanh(encoded(p) @ p["kernel"] + p["bias"])),
    "a layer norm before": lambda p: rows(encoded(p) * p["bias"] + p["bias"][None]),
    "a gate before": lambda p: rows(encoded(p) * p["kernel"][0, 0] + p["kernel"][1]),
    "positions added before": lambda p: rows(
        (ja.embedding(p["table"], IDS) + p["kernel"]).reshape(6, 2)
    ),
    "graph layers": lambda p: ja.aggregate(
        ja.aggregate(encoded(p) @ p["kernel"], IDS[0], IDS[1], 9, weights=p["bias"]),
        IDS[0],
        IDS[2],
        9,
    ).sum(),
    "bag weights": lambda p: ja.embedding_bag(
        p["table"], IDS[:2], mode="sum", per_sample_weights=p["kernel"]
    ).sum(),
    "a recurrent kernel": lambda p: recurrent(
        lambda t, ids: ja.embedding(t, ids) @ p["kernel"] + p["bias"], p["table"], IDS
    ),
    "scanned layers that look up activations": layers,
    "in one branch": lambda p: lax.cond(
        IDS[0, 0] > 0, lambda: rows(p["table"]), lambda: p["kernel"].sum()
    ),
}


@pytest.mark.parametrize("use", DENSE_USES)
def test_dense_parameters_are_no_error(use):
    params = {"table": TABLE, "kernel": TABLE[:2], "bias": TABLE[2]}
    grads = jax.jit(ja.sparse.value_and_grad(DENSE_USES[use]))(params)[1]
    assert sparsity(grads) == {"table": True, "kernel": False, "bias": False}
    assert_close(densified(grads), jax.jit(jax.grad(DENSE_USES[use]))(params))


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, ids: lax.map(lambda i: ja.embedding(t, i), ids).sum(),
        lambda t, ids: lax.cond(ids[0] >= 0, lambda: ja.embedding(t, ids).sum(), lambda: 0.0),
    ],
    ids=["scan", "cond"],
)
def test_adam_stays_lazy_in_control_flow(loss):
    opt = ja.optim.lazy_adam(0.1)
    step = jax.jit(lambda t, s, i: stepped(opt, t, ja.sparse.grad(loss)(t, i), s))
    table, _ = step(*step(Z, opt.init(Z), i32([0])), i32([1]))
    np.testing.assert_allclose(table.ravel(), [-0.1, -0.0744, 0], atol=1e-4)


def test_a_lookup_called_through_a_traced_function():
    traced = jax.jit(lambda t: ja.embedding(t, [1]).sum()).trace(Z)
    if not callable(traced):
        pytest.skip("this JAX cannot call what it has traced")
    assert_equal(ja.sparse.grad(traced)(Z).values, f32([[1]]))


@pytest.mark.parametrize("table", [TABLE, TABLE[:, 0]], ids=["2-D", "1-D"])
def test_a_sum_over_edges_gives_a_row_grad(backend, table):
    senders, receivers, weights = i32([4, 1, -1, 4, 2]), i32([0, 2, 1, 2, -1]), f32([1, 2, 3, 4, 5])

    def loss(table):
        total = ja.aggregate(table, senders, receivers, 3, weights=weights, out_of_range="pad")
        return total.sum() + ja.aggregate(table, senders[:2], receivers[:2], 3).sum()

    gradient, expected = jax.jit(ja.sparse.grad(loss))(table), np.zeros_like(table)
    expected[4], expected[1] = 6, 3
    assert is_row_grad(gradient)
    assert_equal(gradient.to_dense(), expected)
