"""index_select, and the writes in which the last one wins: index_copy and scatter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    DTYPES,
    Call,
    Promise,
    W,
    X,
    assert_equal,
    check_calls,
    each_dtype,
    f32,
    i32,
    random_ids,
    random_values,
)


@pytest.mark.parametrize("op", [ja.index_copy, ja.scatter], ids=lambda op: op.__name__)
def test_the_last_write_wins_and_only_it_gets_a_gradient(backend, op):
    @jax.jit
    def run(x, ids, source):
        value, pull_back = jax.vjp(lambda x, s: op(x, 0, ids, s, out_of_range="wrap"), x, source)
        return value, pull_back(f32([1, np.nan, 100]))

    # The ids 1 and 4 repeat only once they are wrapped. What is overwritten leaves no NaN behind.
    value, grads = run(f32([7, np.nan, 9]), i32([1, 0, 0, 4, 0]), f32([np.inf, 2, 3, 4, 5]))
    assert_equal(value, f32([5, 4, 9]))
    assert_equal(grads, (f32([0, 0, 100]), f32([0, 0, 0, np.nan, 1])))


@each_dtype(DTYPES)
def test_dtypes(backend, rng, dtype):
    x, source = random_values(rng, (5, 37), dtype), random_values(rng, (11, 37), dtype)
    calls = [
        Call("index_select", x, -1, random_ids(rng, 11, 37)),
        Call("index_copy", x, 0, random_ids(rng, 11, 5), source),
        Call("scatter", x, 0, random_ids(rng, (11, 37), 5), source),
    ]
    check_calls(backend, calls)


def test_every_axis_and_empty_operands(backend, rng):
    x, none = random_values(rng, (3, 4, 5)), i32([])
    calls = [
        Call("index_select", x, 1, none),
        Call("index_copy", x, 1, none, x[:, :0]),
        Call("index_copy", x[:0], 1, i32([2]), x[:0, :1]),
        Call("scatter", x, 1, np.zeros((3, 0, 5), np.int32), x),
    ]
    for dim in (0, 1, -1):
        ids = random_ids(rng, 7, x.shape[dim])
        source = random_values(rng, x.take(ids, dim).shape)
        calls += [
            Call("index_select", x, dim, ids),
            Call("index_copy", x, dim, ids, source),
            Call("scatter", x, dim, random_ids(rng, (2, 3, 4), x.shape[dim]), source),
        ]
    check_calls(backend, calls)


def test_0d_operands_are_as_in_pytorch(backend):
    @jax.jit
    def run(x, zero):
        return [
            ja.index_select(W, 0, zero),
            ja.index_copy(W, 0, zero, W[2:]),
            ja.index_select(x, 0, zero),
            ja.index_copy(x, 0, zero, 2.0),
            ja.scatter(x, 0, zero, 2.0),
        ]

    assert_equal(run(f32(7), i32(0)), [W[:1], W[[2, 1, 2]], f32(7), f32(2), f32(2)])


def test_a_scalar_src_goes_to_every_index_and_sums_their_gradients(backend):
    index = [[2, 2, 0]]

    @jax.jit
    def run(scalar):
        return [
            (op(X, 1, index, 10), jax.grad(lambda s, op=op: (op(X, 1, index, s) * X).sum())(scalar))
            for op in (ja.scatter, ja.scatter_add)
        ]

    expected = [(f32([[10, 2, 10], X[1]]), f32(4)), (f32([[11, 2, 23], X[1]]), f32(7))]
    assert_equal(run(f32(0.5)), expected)


@pytest.mark.parametrize("op", ["scatter", "scatter_add"])
def test_a_scalar_src_may_not_lose_its_fraction(op):
    Call(op, i32([1, 2]), 0, i32([0, 1]), 0.5).check_refused("src", error=TypeError)


@pytest.mark.parametrize("op", [ja.index_copy, ja.scatter], ids=lambda op: op.__name__)
def test_a_donated_x_may_be_the_source_too(backend, op):
    write = jax.jit(lambda x: op(x, 0, [1, 2, 3, 0], x), donate_argnums=0)
    assert_equal(write(jnp.copy(f32([1, 2, 3, 4]))), f32([4, 1, 2, 3]))


@pytest.mark.parametrize("count", [2**15, 2**15 + 1])
def test_the_last_of_many_writes_gets_the_gradient(backend, count):
    index = np.zeros(count, np.int32)
    by_x, by_src = jax.jit(jax.grad(lambda *a: ja.scatter(a[0], 0, index, a[1]).sum(), (0, 1)))(
        f32([1, 1]), f32(index)
    )
    assert_equal((by_x, by_src), (f32([0, 1]), f32(np.arange(count) == count - 1)))


@pytest.mark.needs(Promise.KERNELS)
def test_the_last_write_wins_on_several_threads(backend, rng):
    x, source = random_values(rng, (300, 32)), random_values(rng, (8000, 32))
    ids = random_ids(rng, source.shape, 300)
    calls = [
        Call("index_copy", x, 0, ids[:, 0], source),
        Call("scatter", x, 0, ids, source),
        Call("scatter", x.ravel(), 0, ids.ravel(), source.ravel()),
    ]
    check_calls(backend, calls)


IDS = i32([0, 1])
WRONG_SHAPES = {
    "select 2-D index": (Call("index_select", X, 0, IDS[None]), "index"),
    "select dim": (Call("index_select", X, 2, IDS), "dim"),
    "copy 2-D index": (Call("index_copy", X, 0, IDS[None], X), "index"),
    "copy count": (Call("index_copy", X, 0, IDS[:1], X), "source"),
    "copy width": (Call("index_copy", X, 0, IDS, X[:, :2]), "source"),
    "copy dim": (Call("index_copy", X, -3, IDS, X), "dim"),
    "scatter rank": (Call("scatter", X, 0, IDS, X), "index"),
    "scatter small src": (Call("scatter", X, 1, IDS[None], X[:, :1]), "src"),
    "scatter large index": (Call("scatter", X[:1], 1, IDS[:, None], X), "index"),
}


@pytest.mark.parametrize(("call", "argument"), WRONG_SHAPES.values(), ids=list(WRONG_SHAPES))
def test_wrong_shapes(call, argument):
    call.check_refused(rf"\b{argument}\b", error=ValueError)


def test_the_source_has_the_dtype_of_x():
    half = X.astype(np.float16)
    Call("index_copy", X, 0, IDS, half).check_refused("source", "float16", error=TypeError)
    Call("scatter", X, 0, IDS[None], half).check_refused("src", "float16", error=TypeError)
