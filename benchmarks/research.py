"""Per-example gradients, Hessians and hypergradients: against dense JAX, and as they grow."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_aclnn as ja

from . import inputs, measure
from .contenders import Workload
from .measure import Method, Row

WIDTH, EXAMPLES, LENGTH = 64, 256, 32


def _loss(rows: Array) -> Array:
    return jnp.square(jnp.tanh(rows.mean(-2)) - 0.5).sum()


def _sparse_grad(table: Array, ids: Array) -> Any:
    return ja.sparse.grad(lambda table: _loss(ja.embedding(table, ids)))(table)


def _dense_grad(table: Array, ids: Array) -> Array:
    return jax.grad(lambda table: _loss(table[ids]))(table)


def _task(rows: int) -> tuple[Array, Array]:
    return inputs.values((rows, WIDTH)), inputs.ids((EXAMPLES, LENGTH), rows, "zipf")


def dot_products(rows: int) -> Workload:
    def ours(table: Array, ids: Array) -> Array:
        stack = jax.vmap(_sparse_grad, (None, 0))(table, ids)
        return jax.vmap(jax.vmap(ja.sparse.vdot, (None, 0)), (0, None))(stack, stack)

    def dense(table: Array, ids: Array) -> Array:
        flat = jax.vmap(_dense_grad, (None, 0))(table, ids).reshape(len(ids), -1)
        return flat @ flat.T

    return Workload(_task(rows), ours, {"dense": dense})


def clipping(rows: int) -> Workload:
    """Both give the norm of the sum of the clipped gradients."""

    def program(grad: Any, norm: Any, total: Any) -> Callable[..., Array]:
        def clipped_sum(table: Array, ids: Array) -> Array:
            stack = jax.vmap(grad, (None, 0))(table, ids)
            return ja.sparse.global_norm(total(stack, jnp.minimum(1, 0.5 / jax.vmap(norm)(stack))))

        return clipped_sum

    ours = program(_sparse_grad, ja.sparse.global_norm, ja.sparse.sum)
    dense = program(_dense_grad, jnp.linalg.norm, lambda x, w: jnp.tensordot(w, x, 1))
    return Workload(_task(rows), ours, {"dense": dense})


def hessian_product(rows: int) -> Workload:
    """The table serves as the vector too, and both give the norm of the product."""

    def program(grad: Any) -> Callable[..., Array]:
        def product(table: Array, ids: Array) -> Array:
            return ja.sparse.global_norm(jax.jvp(lambda t: grad(t, ids), [table], [table])[1])

        return product

    return Workload(_task(rows), program(_sparse_grad), {"dense": program(_dense_grad)})


def hypergradient(rows: int, steps: int, make: Any = ja.optim.adagrad) -> Workload:
    """By the learning rate and the steps' weights. Each step has 32 examples."""

    def program(grad: Any, read: Any) -> Callable[..., Any]:
        def final_loss(rate: Array, weights: Array, table: Array, batches: Array) -> Array:
            def step(model: Any, batch: Any) -> Any:
                updates, state = make(rate).update(batch[1] * grad(model[0], batch[0]), model[1])
                return (ja.optim.apply_updates(model[0], updates), state), None

            (table, _), _ = lax.scan(step, (table, make(rate).init(table)), (batches, weights))
            return _loss(read(table, batches[0]))

        return jax.grad(final_loss, (0, 1))

    batches = inputs.ids((steps, 32, LENGTH), rows, "zipf")
    args = jnp.float32(0.1), jnp.ones(steps), inputs.values((rows, WIDTH)), batches
    dense = program(_dense_grad, lambda table, ids: table[ids])
    return Workload(args, program(_sparse_grad, ja.embedding), {"dense": dense})


def growth(build: Callable[[int], Workload], small: int, large: int, method: Method) -> Row:
    """Our time and XLA's temporaries at the larger size, over those at the smaller."""
    calls, sizes = [], []
    for work in map(build, (small, large)):
        compiled = jax.jit(work.ours).lower(*work.args).compile()
        calls.append(lambda run=compiled, args=work.args: jax.block_until_ready(run(*args)))
        sizes.append(compiled.memory_analysis().temp_size_in_bytes)
    return measure.added_cost(*calls, method) | {"temporaries": sizes}
