"""Second derivatives, dot products and stacks of sparse gradients, on meshes."""

import jax
import numpy as np
import pytest
from jax import P

import jax_aclnn as ja
from helpers import f32, i32
from sharding.four_devices.meshes import line, put_all
from sparse.test_research import assert_near, dense_grad, forward, hypergradient, sparse_grad, take

TABLE, VECTOR = np.random.default_rng(0).standard_normal((2, 8, 4), "float32")
IDS, WEIGHTS = i32([[4, 1, 4], [2, 1, 6], [0, 0, 7], [6, 4, 2]]), f32([1, 0.5, 0, -2])
LAYOUTS = [
    ("explicit", P("x"), P(), "float32"),
    ("explicit", P(), P("x"), "float32"),
    ("explicit", P(None, "x"), P(), "bfloat16"),
    ("auto", P("x"), P("x"), "float32"),
]


def experiments(grad, table, vector, ids, weights):
    stack = jax.vmap(grad, (None, 0))(table, ids)
    return (
        forward(lambda table: grad(table, ids), table, vector),
        ja.sparse.sum(stack, weights),
        stack[2],
        jax.vmap(ja.sparse.vdot, (0, None))(stack, stack[1]).astype(table.dtype),
        jax.vmap(ja.sparse.vdot, (0, None))(stack, vector).astype(table.dtype),
    )


@pytest.mark.parametrize(("kind", "rows", "batch", "dtype"), LAYOUTS)
def test_per_example_work(kind, rows, batch, dtype):
    mesh, args = line(kind), [TABLE.astype(dtype), VECTOR.astype(dtype), IDS, WEIGHTS]
    run = jax.jit(experiments, static_argnums=0)
    wanted = run(dense_grad, *args)
    with jax.set_mesh(mesh):
        assert_near(run(sparse_grad, *put_all(mesh, args, [rows, rows, batch, batch])), wanted)


@pytest.mark.parametrize(("kind", "rows"), [layout[:2] for layout in LAYOUTS])
def test_a_hypergradient(kind, rows):
    mesh, args = line(kind), [f32(0.1), WEIGHTS, TABLE, IDS]
    wanted = jax.jit(hypergradient(ja.optim.adagrad, jax.grad, take))(*args)
    with jax.set_mesh(mesh):
        run = jax.jit(hypergradient(ja.optim.adagrad, ja.sparse.grad, ja.embedding))
        assert_near(run(*put_all(mesh, args, [P(), P(), rows, P()])), wanted)


def test_unpack_of_a_sharded_gradient():
    tables = ja.TableSet(dict.fromkeys("ab", ja.Table(4, 4)), {"b": ja.Feature("b", "sum")})
    mesh, key = line(), tables.key_of("b")
    with jax.set_mesh(mesh):
        table, ids = put_all(mesh, [TABLE, IDS % 4], [P("x"), P("x")])
        grad = ja.sparse.grad(lambda params: tables.lookup(params, {"b": ids})["b"].sum())
        parts = jax.jit(lambda params: tables.unpack(grad(params)))({key: table})
        counts = np.bincount(IDS.ravel() % 4)[:, None].repeat(4, 1)
        assert_near(parts["b"], f32(counts))
        assert not parts["a"].values.any()
