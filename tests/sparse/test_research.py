"""Second derivatives, dot products, stacks and hypergradients, each against dense JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import (
    BFLOAT16,
    RUN_TIME_ERRORS,
    assert_close,
    assert_equal,
    each_dtype,
    f32,
    i32,
    refused,
)
from ops.test_buffers import compiled, shaped, temporary_bytes

from .training import densified, is_row_grad

RNG = np.random.default_rng(0)
TABLE, VECTOR = RNG.standard_normal((2, 7, 2), "float32")
IDS = i32([[4, 1, 4], [2, 1, 6], [0, 0, 0], [6, 4, 2]])
each_float = each_dtype(["float32", BFLOAT16])


def take(table, ids):
    return table[ids]


def loss(table, ids=IDS, read=ja.embedding):
    return jnp.sin(read(table, ids).astype("float32").mean(-2)).sum()


sparse_grad, dense_grad = ja.sparse.grad(loss), jax.grad(lambda t, i=IDS: loss(t, i, take))


def assert_near(got, wanted):
    """The references are in float32, and a half type rounds at each step."""
    got, wanted = jax.tree.leaves(densified(got)), jax.tree.leaves(wanted)
    for a, b in zip(got, wanted, strict=True):
        tolerance = 0.05 if BFLOAT16 in (a.dtype, b.dtype) else 1e-5
        a, b = np.asarray(a, "float32"), np.asarray(b, "float32")
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), strict=True)


def forward(gradient, table, vector):
    return jax.jvp(gradient, [table], [vector])[1]


HESSIAN_PRODUCTS = {
    "eager": forward,
    "in jit": lambda g, t, v: jax.jit(forward, static_argnums=0)(g, t, v),
    "of jit": lambda g, t, v: forward(jax.jit(g), t, v),
    "linearized": lambda g, t, v: jax.linearize(g, t)[1](v),
    "in vmap": lambda g, t, v: jax.vmap(lambda v: forward(g, t, v))(jnp.stack([v, -v])),
    "of vmap": lambda g, t, v: forward(lambda t: jax.vmap(g, (None, 0))(t, IDS), t, v),
    "twice": lambda g, t, v: forward(lambda t: forward(g, t, v), t, v),
    "scaled": lambda g, t, v: forward(lambda t: g(t) * t[0, 0] + g(t, IDS[0]), t, v),
}


@each_float
@pytest.mark.parametrize("name", HESSIAN_PRODUCTS)
def test_forward_mode_gives_a_row_grad(name, dtype):
    args = jnp.asarray(TABLE, dtype), jnp.asarray(VECTOR, dtype)
    product = HESSIAN_PRODUCTS[name](sparse_grad, *args)
    assert is_row_grad(product)
    assert_near(product, HESSIAN_PRODUCTS[name](dense_grad, *args))


def test_the_tangent_of_a_constant_gradient_is_zero():
    product = forward(ja.sparse.grad(lambda t: ja.embedding(t, IDS).sum()), TABLE, VECTOR)
    assert_equal(product.to_dense(), np.zeros_like(TABLE))


@pytest.mark.parametrize("outer", [jax.grad, ja.sparse.grad])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_reverse_mode_over_either_mode(outer, wrap):
    def over_reverse(table):
        return ja.sparse.vdot(sparse_grad(table), VECTOR)

    def over_forward(table):
        return jax.jvp(loss, [table], [VECTOR])[1]

    for function in (over_reverse, over_forward):
        product = wrap(outer(function))(TABLE)
        assert is_row_grad(product) == (outer is ja.sparse.grad)
        assert_near(product, forward(dense_grad, TABLE, VECTOR))


def test_vdot_pairs_rows_by_id():
    a = ja.sparse.RowGrad.from_rows([0, 1], [[1.0], [2.0]], (3, 1))
    b = ja.sparse.RowGrad.from_rows([1, 2], [[10.0], [20.0]], (3, 1))
    assert ja.sparse.vdot(a, b) == ja.sparse.vdot(a.to_dense(), b) == 20
    assert ja.sparse.vdot({"t": a, "w": [2, 3]}, {"t": b.to_dense(), "w": [1, 1]}) == 25
    assert ja.sparse.vdot(a, ja.sparse.RowGrad.from_rows(i32([]), np.zeros((0, 1)), (3, 1))) == 0


@each_dtype(["float32", BFLOAT16, "complex64"])
@pytest.mark.parametrize("row", [(), (3,)])
def test_all_dot_products_and_their_gradients(backend, dtype, row):
    ids = i32(RNG.integers(-1, 6, (2, 3, 5)))
    values = f32(RNG.integers(-3, 4, (2, 3, 5, *row))) * (1 + 2j if dtype == "complex64" else 1)

    def gram(vdot, densify, values):
        one = jax.vmap(lambda i, v: densify(ja.sparse.RowGrad.from_rows(i, v, (6, *row))))
        a, b = (one(i, v.astype(dtype)) for i, v in zip(ids, values, strict=True))
        return jax.vmap(jax.vmap(vdot, (None, 0)), (0, None))(a, b), vdot(a, b)

    @jax.jit(static_argnums=(0, 1))
    def run(vdot, densify):
        result, pull_back = jax.vjp(lambda values: gram(vdot, densify, values), values)
        return result, pull_back(jax.tree.map(jnp.ones_like, result))

    wide = "float32" if dtype == BFLOAT16 else dtype
    assert_close(
        run(ja.sparse.vdot, lambda g: g), run(jnp.vdot, lambda g: g.to_dense().astype(wide))
    )


def test_vdot_names_the_leaf_that_differs():
    with refused("vdot", r"a\['w'\] has shape \(2,\)"):
        ja.sparse.vdot({"w": jnp.ones(2)}, {"w": jnp.ones(3)})
    with refused("vdot", "trees alike"):
        ja.sparse.vdot({"w": 1.0}, {"v": 1.0})


def stacks(dtype="float32"):
    return [jax.vmap(g, (None, 0))(TABLE.astype(dtype), IDS) for g in (sparse_grad, dense_grad)]


@each_float
def test_a_weighted_sum_and_its_gradient(backend, dtype):
    @jax.jit(static_argnums=0)
    def run(total, stack):
        weights = f32([1, 0.5, 0, -2])
        dot = jax.grad(lambda w: ja.sparse.vdot(total(stack, w), VECTOR).astype(dtype))
        return total(stack, weights), dot(weights).astype(dtype)

    stack, dense = stacks(dtype)
    expected = run(lambda x, w: jnp.tensordot(w, x.astype("float32"), 1), dense)
    for each in (stack, dense):
        assert_near(run(ja.sparse.sum, each), expected)
    with refused("sum", "each of the 4 examples"):
        ja.sparse.sum(stack, [1, 2])


@each_float
def test_indexing_a_stack(dtype):
    stack = stacks(dtype)[0]
    dense = stack.to_dense()
    arrays = np.array([[3], [-4]]), jnp.array([2, -1]), jnp.arange(4) > 1
    for at in [1, -1, np.int64(2), slice(1, None, 2), *arrays]:
        assert_equal(stack[at].to_dense(), dense[at])
    traced = jax.jit(lambda stack, i: stack[i])
    assert_equal(traced(stack[np.arange(200) % 4], np.int8(-1)).to_dense(), dense[3])
    assert len(list(stack)) == 4
    with pytest.raises(RUN_TIME_ERRORS, match="index -5"):
        traced(stack, -5).values.block_until_ready()
    with pytest.raises(TypeError, match="stack of gradients"):
        stack[0][0]


@each_float
def test_unpack_gives_each_table_its_own_ids(dtype):
    specs = {"a": ja.Table(5, 2, dtype), "b": ja.Table(7, 2, dtype)}
    tables = ja.TableSet(specs, {name: ja.Feature(name, "sum") for name in specs})
    params = tables.init(jax.random.key(0))

    def total(params, ids):
        return tables.concat(params, {"a": ids[None] % 5, "b": ids[None]}, ["a", "b"]).sum()

    grads = jax.vmap(ja.sparse.grad(total), (None, 0))(params, IDS)
    for name, stack in tables.unpack(grads).items():
        counts = np.eye(specs[name].rows)[IDS % specs[name].rows].sum(1)
        assert_equal(stack.to_dense(), counts[..., None].repeat(2, -1).astype(dtype))
    first = tables.unpack(jax.tree.map(lambda g: g[0], grads, is_leaf=is_row_grad))
    assert first["b"].coalesce().indices.tolist() == [1, 4, 7, 7, 7, 7]


OPTIMIZERS = {
    "sgd": (ja.optim.sgd, optax.sgd),
    "adagrad": (
        lambda rate: ja.optim.adagrad(rate, initial_accumulator_value=0.1, eps=1e-9),
        lambda rate: optax.adagrad(rate, 0.1, eps=0.0),
    ),
    "lazy": (lambda rate: ja.optim.lazy(optax.adagrad(rate)), optax.adagrad),
}


def hypergradient(make, grad, read, unroll=False):
    """That of a held-out loss after training, by the learning rate and the examples' weights."""

    def after_training(rate, weights, table, batches):
        def step(model, batch):
            def weighted(table):
                return batch[1] * loss(table, batch[0], read)

            updates, state = make(rate).update(grad(weighted)(model[0]), model[1], model[0])
            return (ja.optim.apply_updates(model[0], updates), state), None

        model = table, make(rate).init(table)
        if unroll:
            for batch in zip(batches, weights, strict=True):
                model, _ = step(model, batch)
        else:
            model, _ = lax.scan(step, model, (batches, weights))
        return loss(model[0], batches[0], read)

    return jax.grad(after_training, (0, 1))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_hypergradient(backend, name):
    ours, plain = OPTIMIZERS[name]
    args = 0.1, f32([1, 2, 0.5, 1]), TABLE, IDS
    got = jax.jit(hypergradient(ours, ja.sparse.grad, ja.embedding))(*args)
    assert_near(got, jax.jit(hypergradient(plain, jax.grad, take))(*args))


@pytest.mark.parametrize("make", [ja.optim.adagrad, ja.optim.lazy_adam])
def test_cells_with_no_gradient_leave_a_hypergradient_finite(make):
    def first_column(table, ids):
        return ja.embedding(table, ids) * f32([1, 0])

    run = jax.jit(hypergradient(make, ja.sparse.grad, first_column))
    found = run(0.1, f32([1] * 4), TABLE, IDS)
    assert ja.sparse.all_finite(found) and found[0] != 0


def test_a_hypergradient_through_a_half_table():
    args = 0.1, f32([1, 2, 0.5, 1]), TABLE.astype(BFLOAT16), IDS
    got = jax.jit(hypergradient(ja.optim.sgd, ja.sparse.grad, ja.embedding))(*args)
    wanted = jax.jit(hypergradient(optax.sgd, jax.grad, take))(*args)
    assert_near(jnp.append(*got).astype(BFLOAT16), jnp.append(*wanted))


@pytest.mark.parametrize("unroll", [False, True], ids=["scan", "unrolled"])
@pytest.mark.parametrize("make", [*(pair[0] for pair in OPTIMIZERS.values()), ja.optim.lazy_adam])
def test_no_step_of_a_hypergradient_passes_over_the_table(make, unroll):
    def program(steps):
        args = 0.1, shaped(steps), shaped(99_999, 4), shaped(steps, 8, dtype="int32")
        return compiled(hypergradient(make, ja.sparse.grad, ja.embedding, unroll), *args)

    if unroll:
        assert temporary_bytes(program(5)) < 1.1 * temporary_bytes(program(3))
    else:
        loops = program(3).as_text().partition("ENTRY")[0]
        assert "f32[99999,4]" in loops
        assert not re.search(r"\n  %\S*(copy|add|broadcast)\S* = f32\[99999,4\]", loops)


def test_vdot_skips_the_gradients_of_integers():
    grads = jax.grad(lambda p: (p[0] ** 2).sum(), allow_int=True)([jnp.ones(2), jnp.arange(3)])
    assert ja.sparse.vdot(grads, grads) == 8
