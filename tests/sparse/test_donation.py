"""A step that copies a large table because it was not donated warns once, and no other does."""

import contextlib
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax

import jax_aclnn as ja
from helpers import i32
from ops.test_buffers import shaped

from .training import stepped

ROWS, WIDTH, IDS = 1 << 20, 16, i32([3, 1])  # In float32, that is just 64 MiB.
ADAM = ja.optim.lazy_adam(0.1)


@contextlib.contextmanager
def warns_of_copies(count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert ["donate_argnums" in str(each.message) for each in caught] == [True] * count


def gradient(table, ids=IDS):
    return ja.sparse.grad(lambda table: (ja.embedding(table, ids) ** 2).sum())(table)


def stepping(opt):
    return lambda table, state: stepped(opt, table, gradient(table), state)


step = stepping(ADAM)


def in_shard_map(*args):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P())(*args)


LAZY = ja.optim.lazy(optax.adamw(0.1))
STEPS = {
    "plain": step,
    "twice": lambda *args: step(*step(*args)),
    "lazy": stepping(LAZY),
    "by hand": lambda table, state: (table - 0.1 * gradient(table), state),
    "inner jit": lambda *args: jax.jit(step)(*args),
    "inner jit that donates": lambda *args: jax.jit(step, donate_argnums=(0, 1))(*args),
    "scan": lambda *args: lax.scan(lambda args, _: (step(*args), None), args, length=2)[0],
    "while": lambda *args: lax.while_loop(lambda x: x[1].count < 2, lambda x: step(*x), args),
    "cond": lambda *args: lax.cond(args[1].count < 2, step, lambda *args: args, *args),
    "shard_map": in_shard_map,
}


def lower(function, donated, opt=ADAM, table=None):
    table = table or shaped(ROWS, WIDTH)
    args = table, jax.eval_shape(opt.init, table)
    jax.jit(lambda *args: function(*args), donate_argnums=donated).lower(*args)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("donated", [(), (0, 1)], ids=["kept", "donated"])
def test_under_jit(name, donated):
    with warns_of_copies(0 if donated else 1):
        lower(STEPS[name], donated, LAZY if name == "lazy" else ADAM)


@pytest.mark.parametrize("donated", [0, 1])
@pytest.mark.parametrize("opt", [ADAM, LAZY], ids=["lazy_adam", "lazy"])
def test_both_the_table_and_the_state_must_be_donated(backend, opt, donated):
    with warns_of_copies(1):
        lower(stepping(opt), donated, opt)


def test_with_random_rounding():
    def rounded(table, state):
        return stepped(ja.optim.sgd(0.1), table, gradient(table), key=jax.random.key(0))[0], state

    with warns_of_copies(1):
        lower(rounded, (), table=shaped(2 * ROWS, WIDTH, dtype="bfloat16"))


def test_no_warning_for_a_smaller_table_or_one_that_is_only_read():
    decaying = ja.optim.lazy_adam(0.1, weight_decay=0.1)
    with warns_of_copies(0):
        lower(step, (), table=shaped(ROWS - 1, WIDTH))
        lower(lambda table, state: decaying.update(gradient(table), state, table), 1)
        lower(lambda table, state: gradient(table).to_dense(), ())


def test_a_large_step_can_be_mapped_and_differentiated():
    def moved(table, rate):
        return ja.embedding(table - rate * gradient(table), IDS).sum()

    with warns_of_copies(1):
        _, slopes = jax.jit(jax.vmap(jax.value_and_grad(moved, 1), (None, 0)))(
            jnp.ones((ROWS, WIDTH)), jnp.ones(1)
        )
    assert slopes.tolist() == [-2 * IDS.size * WIDTH]


def test_outside_jit_it_warns_once():
    table, opt = jnp.ones((ROWS + 1, WIDTH)), ja.optim.adagrad(0.5)
    with warns_of_copies(0):
        gradient(table).to_dense()
    with warns_of_copies(1):
        table, _ = stepping(opt)(*stepping(opt)(table, opt.init(table)))
    assert table[3, 0] < 0.5


def test_the_checks_of_a_guard_give_no_warning():
    guarded = ja.guard(jax.jit(lambda table, ids: table - gradient(table, ids), donate_argnums=0))
    with warns_of_copies(0):
        assert guarded(jnp.ones((ROWS, WIDTH)), IDS)[:4, 0].tolist() == [1, -1, 1, -1]


@pytest.mark.parametrize("donate", ["none", "all"])
def test_under_filter_jit(donate):
    table = jnp.ones((ROWS, WIDTH))
    with warns_of_copies(donate == "none"):
        table = eqx.filter_jit(lambda table: table - gradient(table), donate=donate)(table)
    assert table[:4, 0].tolist() == [1, -1, 1, -1]


@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
def test_under_the_jit_of_nnx(donated):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit(donate_argnums=donated)
    def nnx_step(table):
        table[...] = table[...] - gradient(table[...])

    table = nnx.Param(jnp.ones((ROWS, WIDTH)))
    with warns_of_copies(donated == ()):
        nnx_step(table)
    assert table[:4, 0].tolist() == [1, -1, 1, -1]
