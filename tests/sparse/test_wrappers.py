"""Weight decay, `lazy`, `apply_if_finite` and stochastic rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import (
    BFLOAT16,
    HALVES,
    W,
    assert_close,
    assert_equal,
    assert_same_bits,
    f32,
    i32,
    random_values,
    refused,
)
from ops.test_buffers import shaped

from .reference_optimizers import REFERENCES
from .test_buffers import IDS, ROWS, WIDTH, assert_cost_follows_the_batch, squares
from .training import (
    assert_tracks,
    each_that_decays,
    optimizer,
    regression,
    squared_error,
    step_function,
    stepped,
    train,
)

Z = np.zeros((3, 1), "float32")
from_rows = ja.sparse.RowGrad.from_rows


def ones_at(ids, table):
    return from_rows(ids, jnp.ones((len(ids), table.shape[1]), table.dtype), table.shape)


def test_worked_values():
    @jax.jit
    def run():
        decayed, _ = stepped(ja.optim.sgd(1.0, weight_decay=0.1), W, ones_at([1], W))
        momentum = ja.optim.lazy(optax.sgd(1.0, momentum=0.9))
        table, state = stepped(momentum, Z, ones_at([1], Z))
        table, _ = stepped(momentum, table, ones_at([1], Z), state)
        clipping = ja.optim.lazy(optax.chain(optax.clip(1.5), optax.sgd(1.0)))
        return decayed, table.ravel(), stepped(clipping, Z, ones_at([1, 1, 2], Z))[0].ravel()

    assert_close(run(), (f32([[1, 2], [1.7, 2.6], [5, 6]]), f32([0, -2.9, 0]), f32([0, -1.5, -1])))


@each_that_decays
def test_weight_decay_moves_each_named_row_once(backend, rng, name):
    table, batches = regression(rng, 3)
    tables = {"sparse": table, "dense": table}
    references = {key: REFERENCES[name](table, 0.1) for key in tables}
    for ids, targets in batches:
        sparse, dense = references["sparse"], references["dense"]
        before, named = sparse.param.copy(), np.unique(ids)
        sparse.step_on_rows(ids, before[ids] - targets)
        sparse.param[named] -= 0.1 * 0.3 * before[named]
        before = dense.param.copy()
        dense.step(before)
        dense.param -= 0.1 * 0.3 * before

    def loss(params, *batch):
        return squared_error(params["sparse"], *batch) + (params["dense"] ** 2).sum() / 2

    params, state = train(optimizer(name, weight_decay=0.3), loss, tables, batches)
    assert_tracks(params, {key: each.param for key, each in references.items()})
    assert jax.tree.structure(state) == jax.tree.structure(optimizer(name).init(tables))


@each_that_decays
def test_weight_decay_needs_params(name):
    opt = optimizer(name, weight_decay=0.1)
    with refused(name, "params"):
        opt.update(ones_at([1], Z), opt.init(Z))


STOCK = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.2),
    "lion": optax.lion(0.1),
    "rmsprop": optax.rmsprop(0.1, momentum=0.5),
    "momentum": optax.sgd(0.1, momentum=0.9),
}


@pytest.mark.parametrize("name", STOCK)
def test_lazy_is_dense_optax_when_every_row_is_named(backend, rng, name):
    params = {key: random_values(rng, (4, 3)) for key in ("a", "dense", "z")}
    batches = [(rng.permutation(i32([0, 1, 1, 2, 3, 3])),) for _ in range(3)]

    def loss(params, ids, read=ja.embedding):
        return (
            jnp.sin(read(params["a"], ids) @ params["dense"].T) * read(params["z"], ids)[:, :1]
        ).sum()

    @jax.jit
    def dense_step(params, state, ids):
        updates, state = STOCK[name].update(
            jax.grad(loss)(params, ids, lambda t, i: t[i]), state, params
        )
        return optax.apply_updates(params, updates), state

    expected = params, STOCK[name].init(params)
    for batch in batches:
        expected = dense_step(*expected, *batch)
    assert_tracks(train(ja.optim.lazy(STOCK[name]), loss, params, batches), expected)


def test_lazy_leaves_other_rows_and_their_state_alone():
    batches = [(i32([0, 0]), 0.0), (i32([1, 1]), 0.0)]
    opt = ja.optim.lazy(STOCK["adamw"])
    first, both = (train(opt, squared_error, W, batches[:n]) for n in (1, 2))
    others = lambda table, state: [np.asarray(x)[::2] for x in (table, *state[0][1:])]  # noqa: E731
    assert_same_bits(others(*both), others(*first))
    assert both[0][1, 0] < first[0][1, 0] == 3


def test_lazy_refuses_state_that_is_not_by_rows():
    opt, table = (
        ja.optim.lazy(optax.adafactor(0.1, min_dim_size_to_factor=2)),
        np.ones((9, 4), "float32"),
    )
    try_it = lambda: stepped(opt, table, ones_at([1], table))  # noqa: E731
    with refused("lazy", "optax.partition"):
        jax.eval_shape(try_it)


GUARDED = {
    "sgd": ja.optim.sgd(0.1),
    "rowwise_adagrad": ja.optim.rowwise_adagrad(0.1, weight_decay=0.1),
    "clipped lazy_adam": optax.chain(
        ja.optim.clip_by_global_norm(1.0), ja.optim.lazy_adam(0.1, weight_decay=0.1)
    ),
    "lazy": ja.optim.lazy(STOCK["adamw"]),
    "injected": optax.inject_hyperparams(ja.optim.adagrad)(0.1),
}
IN_PLACE = {key: ja.optim.lazy(each) for key, each in STOCK.items()} | {
    f"guarded {key}": ja.optim.apply_if_finite(each, 3) for key, each in GUARDED.items()
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_no_table_is_copied(name, dtype):
    opt, table = IN_PLACE[name], shaped(ROWS, WIDTH, dtype=dtype)
    assert_cost_follows_the_batch(step_function(opt, squares), opt, table, IDS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GUARDED)
def test_a_skipped_step_changes_nothing(backend, name, dtype):
    opt = ja.optim.apply_if_finite(GUARDED[name], 9)
    params = {"table": W.astype(dtype), "dense": W[0].astype(dtype)}

    @jax.jit
    def step(params, state, scales):
        grads = {
            "table": ones_at([1, 1], params["table"]) * scales[0],
            "dense": scales.astype(dtype)[1:],
        }
        return stepped(opt, params, grads, state)

    after, state = step(params, opt.init(params), f32([1, 1, 1]))
    assert after["table"][1, 0] < 3
    for scales in f32([[np.nan, 1, 1], [1, 1, np.inf]]):
        skipped, new = step(after, state, scales)
        assert_same_bits((skipped, new.inner_state), (after, state.inner_state))
        assert (new.notfinite_count, new.last_finite) == (1, False)


def test_apply_if_finite_is_that_of_optax():
    def run(library, sparse):
        inner = optax.sgd(optax.linear_schedule(1.0, 0.1, 9), momentum=0.5)
        opt = library.apply_if_finite(ja.optim.lazy(inner) if sparse else inner, 2)

        def step(carry, scale):
            grad = ones_at([0, 1, 2], Z) * scale if sparse else jnp.ones_like(Z) * scale
            return (stepped(opt, carry[0], grad, carry[1]),) * 2

        scales = f32([1, np.nan, 2, np.inf, np.nan, 3, np.inf, np.inf, np.inf])
        return lax.scan(step, (Z, opt.init(Z)), scales)[1]

    expected = run(optax, False)
    assert np.isfinite(expected[0][-2]).all() and np.isinf(expected[0][-1]).all()
    assert_close([run(ja.optim, False), run(ja.optim, True)], [expected] * 2)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sparse", [True, False])
def test_stochastic_rounding_keeps_small_updates(backend, sparse, dtype):
    rate = 1e-3 if dtype == BFLOAT16 else 1e-4
    opt, start = ja.optim.sgd(rate), np.ones((9, 128), dtype)

    @jax.jit
    def run(key):
        def step(i, table):
            grad = ones_at(list(range(8)), table)
            own = None if key is None else jax.random.fold_in(key, i)
            return stepped(opt, table, grad if sparse else grad.to_dense(), key=own)[0]

        return lax.fori_loop(0, 500, step, start)

    table = run(jax.random.key(0))
    assert abs((1 - f32(table[:8]).mean()) / (500 * rate) - 1) < 0.02
    assert_equal((table[8], run(None)), (start[8], start))
    assert_same_bits(run(jax.random.key(0)), table)
    assert (run(jax.random.key(1)) != table).any()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_stochastic_rounding_keeps_what_is_exact(dtype):
    kind = jnp.finfo(dtype)
    special = np.array([0, 1, -3, kind.max, kind.min, kind.tiny, np.inf, -np.inf, np.nan], dtype)
    params = [special, f32([1])]
    updates = [np.zeros(9, dtype), f32([1e-3])]
    actual = jax.jit(ja.optim.apply_updates)(params, updates, key=jax.random.key(0))
    assert_equal(actual, [special, f32([1]) + f32([1e-3])])


@pytest.mark.parametrize(
    "deferring",
    [optax.MultiSteps(optax.sgd(1.0), 2), optax.chain(optax.sgd(1.0), optax.apply_every(2))],
    ids=["MultiSteps", "apply_every"],
)
def test_lazy_refuses_a_transformation_that_defers_its_updates(deferring):
    opt, table = ja.optim.lazy(deferring), jnp.zeros((3, 1))
    gradient = ja.sparse.RowGrad.from_rows([1], [[1.0]], table.shape)
    with pytest.raises(ValueError, match=r"lazy: .*ja\.sparse\.sum"):
        opt.update(gradient, opt.init(table), table)


def is_large(tree):
    return jax.tree.map(lambda x: len(x) > 100, tree)


def by_size(large, small):
    return lambda labels: optax.partition({True: large, False: small}, labels)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda mask: optax.chain(optax.add_decayed_weights(1, mask), optax.sgd(0.25)), 0.5),
        (by_size(optax.set_to_zero(), optax.sgd(0.25)), 1),
        (by_size(optax.sgd(0.5), optax.sgd(0.25)), 0.5),
    ],
    ids=["mask", "frozen", "two rates"],
)
def test_lazy_refuses_labels_that_its_small_table_would_change(make, expected):
    params, grads = {"t": jnp.ones((500, 2))}, {"t": from_rows([7], [[1, 1]], (500, 2))}
    opt = ja.optim.lazy(make(is_large))
    with refused("lazy", "by the size of a table", "pass that tree"):
        opt.update(grads, opt.init(params), params)
    opt = ja.optim.lazy(make(is_large(params)))
    updates, _ = opt.update(grads, opt.init(params), params)
    assert optax.apply_updates(params, updates)["t"][7].tolist() == [expected] * 2
