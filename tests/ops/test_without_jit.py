"""The ops, the sparse functions and the optimizers, with `jit` disabled."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jax_aclnn as ja
from helpers import W, assert_close, f32, fix_others

from .examples import each_example


@each_example
def test_op_without_jit(rng, draw):
    call = draw(rng)
    with jax.disable_jit():
        assert_close(call.library(*call.arrays), call.expected())


@each_example
def test_gradient_without_jit(rng, draw):
    call = draw(rng)
    function, primals = fix_others(call.library, call.arrays, call.differentiable)

    def with_gradients(*primals):
        result, pull_back = jax.vjp(function, *primals)
        return result, pull_back(result)

    with jax.disable_jit():
        results = with_gradients(*primals)
    assert_close(results, jax.jit(with_gradients)(*primals))


def test_python_scalars_without_jit(backend):
    with jax.disable_jit():
        for lerp in (ja.lerp, ja.lerp_inplace):
            assert lerp(jnp.ones(3), jnp.zeros(3), 0.5).tolist() == [0.5] * 3
            assert lerp(1, 3, 1).tolist() == 3
        assert ja.embedding(W, 1).tolist() == [3, 4]
        assert ja.gather(5, 0, 0).tolist() == 5
        assert ja.scatter_add(5, 0, 0, 2).tolist() == 7
        assert ja.index_add(5, 0, 0, 2, alpha=3).tolist() == 11


def loss(table):
    return (ja.embedding(table, [2, 2]) * f32([[1.5, 2]])).sum()


def test_sparse_functions_without_jit():
    def over_devices(table):
        gradient = ja.sparse.grad(loss)(jax.lax.pcast(table, "x", to="varying"))
        return [reduce(gradient, "x").to_dense() for reduce in (ja.sparse.psum, ja.sparse.pmean)]

    dense, mesh = f32([[0, 0], [0, 0], [3, 4]]), jax.sharding.Mesh(jax.devices()[:1], "x")
    with jax.disable_jit():
        value, gradient = ja.sparse.value_and_grad(loss)(W)
        assert value == 39 and isinstance(gradient, ja.sparse.RowGrad)
        assert ja.sparse.global_norm(gradient) == 5
        assert ja.sparse.all_finite(gradient)
        assert_close(gradient.to_dense(), dense)
        stacked = jax.vmap(ja.sparse.grad(loss))(jnp.stack([W, W]))
        assert_close(ja.sparse.sum(stacked).to_dense(), 2 * dense)
        sums = jax.shard_map(over_devices, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(W)
        assert_close(sums, [dense] * 2)


OPTIMIZERS = {
    "sgd": (lambda: ja.optim.sgd(1), [2, 2]),
    "adagrad": (lambda: ja.optim.adagrad(1), [4, 5]),
    "rowwise_adagrad": (lambda: ja.optim.rowwise_adagrad(12.5**0.5), [2, 2]),
    "lazy_adam": (lambda: ja.optim.lazy_adam(1), [4, 5]),
    "rowwise_adam": (lambda: ja.optim.rowwise_adam(12.5**0.5), [2, 2]),
    "ftrl": (lambda: ja.optim.ftrl(1, l1=100), [0, 0]),
    "lazy": (lambda: ja.optim.lazy(optax.sgd(1.0)), [2, 2]),
    "apply_if_finite": (lambda: ja.optim.apply_if_finite(ja.optim.sgd(1), 1), [2, 2]),
    "clip_by_global_norm": (lambda: ja.optim.clip_by_global_norm(1), [5.6, 6.8]),
}


@pytest.mark.parametrize("name", sorted(set(ja.optim.__all__) - {"apply_updates", "reset_rows"}))
def test_optimizer_without_jit(name):
    make, last_row = OPTIMIZERS[name]
    with jax.disable_jit(), jax.numpy_dtype_promotion("standard"):
        optimizer, table = make(), jnp.array(W)
        updates, _ = optimizer.update(ja.sparse.grad(loss)(table), optimizer.init(table), table)
        assert_close(ja.optim.apply_updates(table, updates), f32([*W[:2], last_row]))


def test_reset_rows_without_jit():
    with jax.disable_jit():
        optimizer = ja.optim.adagrad(1)
        table, _ = ja.optim.reset_rows(optimizer, W, optimizer.init(W), ([2, -1], 0))
        assert_close(table, f32([*W[:2], [0, 0]]))
