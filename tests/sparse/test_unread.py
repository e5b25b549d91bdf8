"""An array of a `TableSet` that a step does not read stays as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jax_aclnn as ja
from helpers import assert_same_bits, i32
from ops.test_buffers import compiled, temporary_bytes

from .training import OPTIMIZERS, is_row_grad, reading_weights, stepped

FEATURES = {"user": ja.Feature("user", "sum"), "item": ja.Feature("item", "sum")}


def towers(items=5):
    return ja.TableSet({"user": ja.Table(4, 2), "item": ja.Table(items, 3, group="a.b")}, FEATURES)


TABLES, BATCH = towers(), {"user": i32([1, 2]), "item": i32([0, 4])}
USERS = {"user": BATCH["user"]}


def key_of_items(tables):
    return next(key for key, label in tables.labels.items() if label == "a.b")


ITEMS = key_of_items(TABLES)


def users(params):
    return TABLES.lookup(params, BATCH)["user"].astype("float32").sum()


def on_a_mesh(params):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(users, mesh=mesh, in_specs=P(), out_specs=P())(params)


LOSSES = {
    "select": lambda p: TABLES.select("user").lookup(p, USERS)["user"].sum(),
    "concat": lambda p: TABLES.concat(p, USERS, ["user"]).sum(),
    "an unused result": users,
    "view": lambda p: ja.sampled_softmax_loss(
        TABLES.view(p, "user"), jnp.ones((1, 2)), [0], [1]
    ).sum(),
    "stop_gradient": lambda p: users(p) * lax.stop_gradient(TABLES.lookup(p, BATCH)["item"]).sum(),
    "no lookup at all": lambda p: 1.0,
    "jit": jax.jit(users),
    "cast": lambda p: users(jax.tree.map(lambda x: x.astype("bfloat16"), p)),
    "checkpoint": jax.checkpoint(users),
    "scan": lambda p: lax.map(lambda x: x * users(p), jnp.ones(2)).sum(),
    "carried": lambda p: lax.scan(lambda p, _: (p, users(p)), p, length=2)[1].sum(),
    "cond": lambda p: lax.cond(BATCH["user"][0] > 0, users, lambda p: 2 * users(p), p),
    "jit of cond of scan": jax.jit(
        lambda p: lax.cond(BATCH["user"][0] > 0, LOSSES["scan"], users, p)
    ),
    "shard_map": on_a_mesh,
}


@pytest.fixture(scope="module")
def params():
    return TABLES.init(jax.random.key(0))


def has_no_ids(grad):
    return is_row_grad(grad) and jax.eval_shape(lambda g: g.indices, grad).shape == (0,)


@pytest.mark.parametrize("loss", LOSSES)
def test_it_gets_a_row_grad_with_no_ids(params, loss):
    grads = jax.eval_shape(ja.sparse.grad(LOSSES[loss]), params)
    assert all(map(is_row_grad, grads.values())) and has_no_ids(grads[ITEMS])


def test_so_it_does_eagerly_and_if_no_feature_reads_it(params):
    tables = ja.TableSet(TABLES.tables, {"user": FEATURES["user"]})
    grad = ja.sparse.grad(lambda p: tables.lookup(p, USERS)["user"].sum())(params)[ITEMS]
    assert has_no_ids(grad)
    assert_same_bits(grad.to_dense(), np.zeros((5, 3), "float32"))


@pytest.mark.parametrize("library", ["flax.nnx", "flax.linen", "equinox"])
def test_so_it_does_in_a_layer(params, library):
    pytest.importorskip(library, exc_type=ImportError)
    if library == "flax.nnx":
        from flax import nnx

        from jax_aclnn.nnx import EmbedTables

        graph, tree = nnx.split(EmbedTables(TABLES, rngs=nnx.Rngs(0)))
        call = lambda tree: nnx.merge(graph, tree)(BATCH)  # noqa: E731
    elif library == "flax.linen":
        from flax import linen as nn

        from jax_aclnn.linen import EmbedTables

        boxed = {key: nn.Partitioned(x, (None, None)) for key, x in params.items()}
        tree = {"params": {"embeddings": boxed}}
        call = lambda tree: EmbedTables(TABLES).apply(tree, BATCH)  # noqa: E731
    else:
        from jax_aclnn.equinox import EmbedTables

        tree, call = EmbedTables(TABLES, key=jax.random.key(0)), lambda layer: layer(BATCH)
    grads = jax.eval_shape(ja.sparse.grad(lambda tree: call(tree)["user"].sum()), tree)
    kinds = {grad.shape: has_no_ids(grad) for grad in jax.tree.leaves(grads, is_row_grad)}
    assert kinds == {(4, 2): False, (5, 3): True}


def test_any_other_unread_parameter_gets_zeros_for_optax(params):
    tree = {"tables": params, "head": params[ITEMS], ITEMS: jnp.ones((5, 4))}
    grads = jax.jit(ja.sparse.grad(lambda tree: users(tree["tables"])))(tree)
    assert_same_bits((grads["head"], grads[ITEMS]), (jnp.zeros((5, 3)), jnp.zeros((5, 4))))


EVERY_OPTIMIZER = {name: reading_weights(name) for name in OPTIMIZERS} | {
    "lazy": ja.optim.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))),
    "lamb": ja.optim.lazy(optax.lamb(0.1, weight_decay=0.1)),
    "wrapped": ja.optim.apply_if_finite(
        optax.chain(ja.optim.clip_by_global_norm(1.0), reading_weights("lazy_adam")), 3
    ),
}


@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_no_optimizer_changes_it_or_its_state(params, name):
    opt = EVERY_OPTIMIZER[name]

    @jax.jit
    def two_steps(params):
        trained, state = stepped(opt, params, params)
        return (trained, state), stepped(opt, trained, ja.sparse.grad(users)(trained), state)

    before, after = two_steps(params)
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
    ):
        if ITEMS in jax.tree_util.keystr(path):
            assert_same_bits(new, old)
        elif old.ndim:
            assert np.isfinite(new).all() and not np.array_equal(new, old)


@pytest.mark.parametrize("name", ["ftrl", "lazy", "wrapped"])
def test_it_costs_nothing(name):
    tables, opt = towers(1_000_000), EVERY_OPTIMIZER[name]

    def step(params, state):
        grads = ja.sparse.grad(lambda p: tables.lookup(p, BATCH)["user"].sum())(params)
        return stepped(opt, params, grads, state)

    params = jax.eval_shape(tables.init, jax.random.key(0))
    program = compiled(step, params, jax.eval_shape(opt.init, params), donate_argnums=(0, 1))
    assert temporary_bytes(program) < 100_000
    assert program.cost_analysis()["bytes accessed"] < 100_000
