"""`accelerate` inside and outside of JAX's transforms, and under `ja.sparse.grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import BFLOAT16, assert_close, i32

from .same import assert_alike, became, check_same, with_derivatives

TABLE = np.random.default_rng(0).standard_normal((5, 4), "float32")
IDS = i32([[4, -1, 0], [2, 2, 1]])


def pooled(table, ids):
    return jnp.tanh(jnp.take(table, ids, 0).mean(-2))


def with_custom_jvp(table, ids):
    function = jax.custom_jvp(pooled)
    function.defjvp(lambda xs, dxs: (pooled(*xs), 2 * dxs[0][xs[1]].sum(-2)))
    return function(table, ids)


def with_custom_vjp(table, ids):
    def backward(ids, cotangent):
        return jnp.zeros(table.shape).at[ids].add(3 * cotangent[:, None]), None

    function = jax.custom_vjp(pooled)
    function.defvjp(lambda table, ids: (pooled(table, ids), ids), backward)
    return function(table, ids)


def with_constants(table, ids):
    return jax.jit(lambda table: pooled(table, ids) * TABLE[0])(table) + 1


def large(table, ids):
    return sum(pooled(table, ids) * k for k in range(20))


def with_gradient(function):
    return jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum())


NESTINGS = {
    "jit": lambda t, i: jax.jit(large)(t, i) + 1,
    "scan": lambda t, i: lax.scan(lambda h, own: (h + pooled(t, own), h), t[0], i)[0],
    "cond": lambda t, i: lax.cond(i[0, 0] > 0, pooled, lambda t, i: t[:2], t, i),
    "checkpoint": jax.checkpoint(pooled),
    "constants in a checkpoint": jax.checkpoint(with_constants),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "grad": lambda t, i: with_gradient(jax.checkpoint(pooled))(t, i)[1],
}


def kernels(function, *args):
    with ja.backend("cpu"):
        return jax.jit(function).lower(*args).as_text()


@pytest.mark.parametrize("name", NESTINGS)
def test_it_looks_inside(backend, name):
    assert "embedding_bag" in became(NESTINGS[name], jnp.asarray(TABLE), jnp.asarray(IDS))
    assert "stablehlo.gather" not in kernels(ja.accelerate(NESTINGS[name]), TABLE, IDS)
    check_same(NESTINGS[name], TABLE, IDS, around=with_gradient)


def test_it_looks_inside_a_loop_whose_length_is_mapped(backend):
    def loop(table, ids):
        return lax.fori_loop(0, ids[0], lambda _, total: total + pooled(table, ids), table[0])

    mapped = jax.vmap(loop, (None, 0))
    assert "stablehlo.gather" not in kernels(ja.accelerate(mapped), TABLE, IDS)
    check_same(mapped, TABLE, IDS, around=lambda f: f)


@pytest.mark.parametrize("function", [with_custom_jvp, with_custom_vjp])
def test_a_custom_rule_runs_on_kernels_too(function):
    assert "stablehlo.scatter" not in kernels(with_gradient(ja.accelerate(function)), TABLE, IDS)


@pytest.mark.parametrize("in_axes", [(None, 0), (0, None), (0, 0)])
@pytest.mark.parametrize("one", [pooled, lambda t, i: t[i[0]]], ids=["bag", "row"])
def test_vmap_in_either_order(backend, one, in_axes):
    table, ids = TABLE if in_axes[0] is None else np.stack([TABLE, -TABLE]), IDS
    ids = IDS[0] if in_axes[1] is None else IDS
    check_same(jax.vmap(one, in_axes), table, ids)
    check_same(one, table, ids, around=lambda f: with_derivatives(jax.vmap(f, in_axes)))


def test_a_mapped_lookup_and_mean_is_one_call():
    mapped = jax.vmap(ja.accelerate(lambda t, i: ja.embedding(t, i).mean(0)), (None, 0))
    assert kernels(mapped, TABLE, IDS).count("custom_call @jax_aclnn_") == 1


def test_arguments_and_results_may_be_anything():
    def function(table, how, *, ids):
        return {"rows": getattr(table[ids], how)(1), "how": how, "none": None, "count": len(ids)}

    result = ja.accelerate(function)(jnp.asarray(TABLE), "sum", ids=IDS)
    assert_close(result.pop("rows"), TABLE[IDS].sum(1))
    assert result == {"how": "sum", "none": None, "count": 2}


def test_dicts_keep_their_order():
    fast = ja.accelerate(lambda named, **more: [*named, *more])
    assert fast({"b": IDS, "a": IDS}, d=IDS, c=IDS) == ["b", "a", "d", "c"]


def test_an_eager_call_makes_no_nan_of_its_own():
    def function(table, ids):
        return (jnp.take(table, ids, 0) * 2).sum(1, where=ids[..., None] > 0)

    with jax.debug_nans():
        assert_alike(ja.accelerate(function)(TABLE, IDS), function(TABLE, IDS))


def test_it_never_serves_a_stale_closure():
    state = {"table": jnp.zeros((5, 1))}
    fast = ja.accelerate(lambda ids: state["table"][ids].sum())
    assert fast(IDS) == 0
    state["table"] += 1
    assert fast(IDS) == 6


def test_a_jitted_function_is_compiled_once_and_still_donates():
    fast = ja.accelerate(jax.jit(lambda t, i: t.at[i].add(1), donate_argnums=0))
    first, second = (jax.make_jaxpr(lambda t: fast(t, IDS))(TABLE).eqns[0] for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]
    fast(table := jnp.array(TABLE), IDS)
    assert table.is_deleted()


def test_effects_and_refs_stay():
    def function(table, ids):
        total[...] += pooled(table, ids).sum()
        jax.debug.callback(seen.append, table[ids[0, 0]])

    total, seen = jax.new_ref(jnp.zeros(())), []
    jax.jit(ja.accelerate(function))(TABLE, IDS)
    jax.effects_barrier()
    assert_close([total[...], seen], [pooled(TABLE, IDS).sum(), [TABLE[4]]])


@pytest.mark.parametrize("shape", ["2, 3", "batch, 3"])
@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda", "tpu"]])
def test_export(shape, platforms):
    table = np.tile(TABLE, 2048)  # Large enough for a kernel.
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "int32")
    exported = jax.export.export(jax.jit(ja.accelerate(pooled)), platforms=platforms)(table, ids)
    assert_alike(exported.call(table, IDS), pooled(table, IDS))


SPARSE = {
    "rows": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, 0),
    "one row": lambda t, i: t[i[0, 0]],
    "bag": pooled,
    "masked": lambda t, i: jnp.where((i > 0).reshape(2, 3, *[1] * (t.ndim - 1)), t[i], 0).sum(1),
    "cast": lambda t, i: jnp.take(t.astype(BFLOAT16), i, 0).astype("float32"),
    "cast bag": lambda t, i: t.astype(BFLOAT16)[i].sum(1).astype("float32"),
    "edges": lambda t, i: jax.ops.segment_sum(t[i[0]], i[1], 3),
    "scan": lambda t, i: lax.map(lambda own: t[own].sum(0), i),
}


@pytest.mark.parametrize("table", [TABLE, TABLE[:, 0]], ids=["2-D", "1-D"])
@pytest.mark.parametrize("name", SPARSE)
def test_a_table_that_is_only_looked_up_gets_a_row_grad(name, table):
    def loss(params):
        return jnp.sin(SPARSE[name](params["table"], jnp.asarray(IDS)) * params["scale"]).sum()

    params = {"table": table, "scale": np.float32(2)}
    got = jax.jit(ja.sparse.grad(ja.accelerate(loss)))(params)
    assert isinstance(got["table"], ja.sparse.RowGrad)
    wanted = jax.jit(jax.grad(loss))(params)
    np.testing.assert_allclose(
        got["table"].to_dense(), wanted["table"], atol=0.05 if "cast" in name else 1e-5
    )


@pytest.mark.parametrize("name", ["rows", "masked", "edges"])
def test_a_table_of_three_axes_stays_dense_whatever_the_fusion(name):
    def loss(table):
        return jnp.sin(SPARSE[name](table, IDS)).sum()

    table, sparse = TABLE.reshape(5, 2, 2), ja.sparse.grad(ja.accelerate(loss))
    assert_close(jax.jit(sparse)(table), jax.jit(jax.grad(loss))(table))


def test_a_custom_rule_may_have_an_integer_result():
    function = jax.custom_vjp(lambda table: (table[IDS], jnp.arange(2)))
    function.defvjp(
        lambda table: (function(table), None),
        lambda _, cotangents: (jnp.zeros(TABLE.shape).at[IDS].add(3 * cotangents[0]),),
    )
    got = jax.jit(ja.sparse.grad(ja.accelerate(lambda table: function(table)[0].sum())))(TABLE)
    assert_close(got + 0 * TABLE, np.float32([3, 3, 6, 0, 6])[:, None].repeat(4, 1))


def test_picking_from_activations_does_not_make_a_parameter_a_table():
    def loss(params, ids):
        hidden = params["table"][ids] + params["positions"]
        return jnp.take_along_axis(hidden, ids[:, :1, None] % 3, 1).sum()

    grads = ja.sparse.grad(ja.accelerate(loss))({"table": TABLE, "positions": TABLE[:3]}, IDS)
    assert isinstance(grads["table"], ja.sparse.RowGrad) and grads["positions"].shape == (3, 4)


def test_explain_names_the_line():
    lines = ja.accelerate(pooled).explain(jnp.asarray(TABLE), IDS).splitlines()
    assert "test_transforms.py" in lines[0] and "jnp.take(table, ids, 0).mean(-2)" in lines[0]
    assert lines[1:] == ["  gather of float32[5,4] -> embedding_bag"]


def test_explain_names_the_scope():
    scoped = ja.accelerate(jax.named_scope("tower")(pooled))
    assert scoped.explain(jnp.asarray(TABLE), IDS).splitlines()[0].endswith(", in tower")


def test_a_cotangent_of_none_stays_none():
    @jax.custom_vjp
    def read(table, scale):
        return table[IDS].sum() * scale

    read.defvjp(lambda *args: (read(*args), None), lambda _, g: (jnp.full(TABLE.shape, g), None))
    fast = ja.accelerate(lambda table, x: read(table, jnp.linalg.norm(x)) + x.sum())
    assert jax.grad(fast, (0, 1))(jnp.asarray(TABLE), jnp.zeros(2))[1].tolist() == [1, 1]


def test_a_rule_still_sees_what_is_not_perturbed():
    @jax.custom_jvp
    def read(table, scale):
        return table[IDS].sum() * scale

    @functools.partial(read.defjvp, symbolic_zeros=True)
    def _(primals, tangents):
        assert isinstance(tangents[0], jax.custom_derivatives.SymbolicZero)
        return read(*primals), 5 * tangents[1]

    assert jax.grad(ja.accelerate(read), 1)(jnp.asarray(TABLE), 2.0) == 5


def test_constant_results_are_arrays_of_their_own():
    buffer = np.ones(3, "float32")
    results = ja.accelerate(lambda: (jnp.asarray(0.0), jnp.array(buffer)))()
    buffer[0] = 5
    assert all(isinstance(x, jax.Array) for x in results)
    assert results[0].weak_type and results[1].tolist() == [1, 1, 1]


def test_a_batch_of_a_symbolic_size_still_gives_a_row_grad():
    def step(table, ids):
        gradient = ja.sparse.grad(ja.accelerate(lambda t: t[ids].mean(1).sum()))(table)
        assert isinstance(gradient, ja.sparse.RowGrad)
        return table + gradient

    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), "int32")
    with ja.backend("xla"):
        exported = jax.export.export(jax.jit(step))(jnp.zeros((4, 1)), ids)
    assert exported.call(jnp.zeros((4, 1)), jnp.array([[1, 2]])).ravel().tolist() == [
        0,
        0.5,
        0.5,
        0,
    ]
