"""`ja.guard`: a bad batch raises from its own call, and every argument stays usable."""

import functools
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import W, assert_close, assert_equal, i32, refused
from ops.examples import each_indexed_op, indexed
from processes import call_in_new_process
from tables.hosting import HeldModel

GOOD, BAD = i32([[0, 2], [1, 1]]), i32([[0, 2], [1, 7]])
OPTIMIZER = ja.optim.adagrad(0.5)


def out_of_range(op, value=7):
    return refused(op, rf"^{op}: index {value} at position .* out of range", error=ValueError)


def donating(step, donated=0, **options):
    return ja.guard(jax.jit(step, donate_argnums=donated, **options))


def descending(loss):
    return lambda table, *batch: table - jax.grad(loss)(table, *batch)


def read(table, ids):
    return (ja.embedding(table, ids) ** 2).sum()


def check_survives(step, op="embedding", bad=(BAD,), good=(GOOD,)):
    table = jnp.array(W)
    with out_of_range(op):
        donating(step)(table, *bad)
    assert_close(donating(step)(table, *good), jax.jit(step)(W, *good))
    assert table.is_deleted()


@each_indexed_op
@pytest.mark.parametrize("name", ["auto", "xla_checked"])
@pytest.mark.parametrize("mode", ["raise", "pad"])
def test_every_op_is_checked(rng, name, op, mode):
    call = indexed(op, rng, i32([0, 2, -1 if mode == "pad" else 1]), out_of_range=mode)
    table, ids, *others = map(jnp.array, call.arrays)
    step = donating(lambda table, *rest: (table + 1, call.library(table, *rest)))
    with ja.backend(name):
        with out_of_range(op):
            step(table, i32([0, 7, 1]), *others)
        assert_close(step(table, ids, *others)[1], call.expected())


def in_a_while_loop(table, ids):
    def turn(state):
        return state[0] + 1, state[1] - jax.grad(read)(state[1], ids[state[0]])

    return lax.while_loop(lambda state: state[0] < len(ids), turn, (0, table))[1]


def with_a_custom_derivative(table, ids):
    own = jax.custom_vjp(read)
    own.defvjp(lambda table, ids: (read(table, ids), table), lambda table, g: (g * table, None))
    return table * own(table, ids)


NESTINGS = {
    "grad": descending(read),
    "only the backward pass": descending(lambda t, ids: ja.embedding(t, ids).sum()),
    "sparse": lambda t, ids: t - ja.sparse.grad(read)(t, ids),
    "vmap": descending(lambda t, ids: jax.vmap(read, (None, 0))(t, ids).sum()),
    "checkpoint": descending(jax.checkpoint(jax.jit(read))),
    "scan in the loss": descending(lambda t, ids: lax.map(lambda i: read(t, i), ids).sum()),
    "scan of steps": lambda t, ids: lax.scan(lambda t, i: (descending(read)(t, i), 0), t, ids)[0],
    "while": in_a_while_loop,
    "cond": descending(lambda t, ids: lax.cond(ids[0, 0] == 0, read, lambda t, _: t.sum(), t, ids)),
    "ids out of a loop": lambda t, ids: descending(read)(
        t, lax.fori_loop(0, 2, lambda _, s: (s[0] * 2, s[1] - 1), (t, ids + 2))[1]
    ),
    "custom_vjp": with_a_custom_derivative,
}


@pytest.mark.parametrize("name", NESTINGS)
def test_checks_are_found_at_any_depth(name):
    check_survives(NESTINGS[name])


def test_it_raises_only_what_the_step_would():
    def step(table, ids):
        ja.embedding(table, ids)  # Its result is unused.
        table = lax.cond(ids.max() < 3, descending(read), lambda t, _: t, table, ids)
        table = lax.cond(table.sum() < 0, descending(read), lambda t, _: t, table, ids)
        return table + ja.embedding(table, ids, out_of_range="ignore").sum()

    assert_equal(donating(step)(jnp.array(W), BAD), W + 21)


def test_bad_offsets_and_the_scope_are_named():
    def step(table, offsets):
        with jax.named_scope("items"):
            return table + ja.embedding_bag(table, i32([0, 1, 2]), offsets).sum()

    table = jnp.array(W)
    with refused("embedding_bag", "got 5 at position 1", r"\(in .*items\)", error=ValueError):
        donating(step)(table, i32([0, 5]))
    assert_equal(table, W)


@pytest.mark.parametrize("name", ["auto", "xla_checked"])
def test_the_other_features_are_checked_beside_those_of_a_key_map(name):
    features = {"user": ja.Feature("t", out_of_range="pad"), "seen": ja.Feature("t")}
    tables, keymap = ja.TableSet({"t": ja.Table(3, 2)}, features), ja.KeyMap(3)

    @functools.partial(donating, donated=(0, 1, 2, 3))
    def step(params, state, known, seen, users):
        ids, _, known = keymap.insert(known, users)
        batch = {"user": ids, "seen": seen}
        grads = ja.sparse.grad(lambda p: tables.concat(p, batch, list(batch)).sum())(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return ja.optim.apply_updates(params, updates), state, known, seen

    params, users = tables.pack({"t": W}), ja.keys.encode(["a", None])
    run = params, OPTIMIZER.init(params), keymap.init()
    with ja.backend(name):
        with refused(
            "TableSet.concat", "index 7 at position 1 of feature 'seen'", error=ValueError
        ):
            step(*run, ja.Ragged(jnp.array([0, 7, 9]), jnp.array([0, 1, 2])), users)
        with refused("TableSet.concat", "offsets must", "'seen'", error=ValueError):
            step(*run, ja.Ragged(jnp.array([0, 1, 9]), jnp.array([0, 2, 1])), users)
        params, _, known, _ = step(
            *run, ja.Ragged(jnp.array([0, 0, 9]), jnp.array([0, 1, 2])), users
        )
    assert_close(tables.unpack(params)["t"], W - np.float32([[0.5], [0], [0]]))
    assert keymap.stats(known)["size"] == 1


def test_python_numbers_are_traced_or_static_as_the_step_has_them():
    traces = []

    def step(table, shift, repeats, *, rate, name):
        traces.append(name)
        return table - rate * repeats * jax.grad(read)(table, i32([0] * repeats) + shift)

    step = donating(step, static_argnums=2, static_argnames="name")
    compiled = []
    listener = lambda event, *_, **__: compiled.append("backend_compile" in event)  # noqa: E731
    table = step(jnp.array(W), 0, 1, rate=0.0, name="a")
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        table = step(table, 1, 1, rate=0.25, name="a")
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert traces == ["a"] and not any(compiled)
    with out_of_range("embedding"):
        step(table, 7, 2, rate=0.5, name="a")
    assert_equal(table, W * np.float32([[1], [0.5], [1]]))


def test_effects_happen_once_and_the_step_can_still_be_traced():
    seen = []

    def step(table, ids):
        jax.debug.callback(seen.append, ids)
        return descending(read)(table, ids)

    step = donating(step)
    expected = step(jnp.array(W), GOOD)
    jax.effects_barrier()
    assert len(seen) == 1
    assert_equal(jax.jit(step)(W, GOOD), expected)
    assert "jax_aclnn_embedding" in step.lower(W, GOOD).as_text()


def test_an_nnx_model_survives():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jax_aclnn.nnx import Embed

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(Embed(3, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)

    @ja.guard
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: model(ids).sum())(model))

    before = np.array(model.layers[0].embedding[...])
    with out_of_range("embedding"):
        step(model, optimizer, BAD)
    assert_equal(model.layers[0].embedding[...], before)
    step(model, optimizer, GOOD)
    assert optimizer.step[...] == 1 and (model.layers[0].embedding[...] != before).any()


def test_an_equinox_model_and_its_donated_batch_survive():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    from jax_aclnn.equinox import Embedding

    @ja.guard
    @eqx.filter_jit(donate="all")
    def step(model, ids, repeats):
        grads = eqx.filter_grad(lambda model: sum(model(ids).sum() for _ in range(repeats)))(model)
        return eqx.apply_updates(model, grads), "done"

    model, bad = (
        eqx.nn.Sequential([Embedding(weight=jnp.array(W)), eqx.nn.Lambda(jnp.abs)]),
        jnp.array(BAD),
    )
    with out_of_range("embedding"):
        step(model, bad, 2)
    assert_equal(bad, BAD)
    assert_equal(step(model, jnp.array(GOOD), 2)[0][0].weight, W + np.float32([[2], [4], [2]]))


@pytest.mark.parametrize("calls", [1, 3], ids=["in the last step", "in a loop"])
def test_ctrl_c_during_a_step_arrives_once_its_results_are_assigned(ctrl_c, calls):
    jitted = jax.jit(lambda x: x + 1, donate_argnums=0)

    def interrupted(x):
        result = jitted(x)
        if not isinstance(x, jax.core.Tracer):
            signal.raise_signal(signal.SIGINT)
        return result

    x, step, handler = jnp.zeros(2), ja.guard(interrupted), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(calls):
            x = step(x)
        time.sleep(60)
    assert x.tolist() == [1, 1] and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    "as_ids",
    [jnp.array, np.int64, pytest.param(np.int64, marks=pytest.mark.x64)],
    ids=["JAX", "NumPy", "x64"],
)
def test_the_checks_do_not_wait_for_the_last_step(as_ids):
    step = donating(lambda table, ids: ja.index_add(table, 0, ids, jnp.ones((2, 2), "float32")))
    good, bad, model = as_ids([0, 2]), as_ids([0, 7]), HeldModel()
    table = step(jnp.array(W), good).block_until_ready()
    try:
        table = step(step(model.after_release(table), good), good)
        with ja.backend("xla"):  # The checks follow the settings of the caller's thread.
            table = step(table, bad)
        assert not table.is_ready()
        threading.Timer(0.1, model.release).start()
        with out_of_range("index_add"):
            step(table, bad)
    finally:
        model.release()
    assert_equal(table, W + np.float32([[4], [0], [3]]))


def train_after_the_main_thread():
    def train():
        threading.main_thread().join()
        step, model = donating(descending(read)), HeldModel()
        threading.Timer(0.5, model.release).start()
        print(step(model.after_release(jnp.array(W)), GOOD)[0].tolist())

    threading.Thread(target=train).start()


def test_a_loop_may_outlive_the_main_thread():
    assert call_in_new_process(train_after_the_main_thread) == "[-1.0, -2.0]"
