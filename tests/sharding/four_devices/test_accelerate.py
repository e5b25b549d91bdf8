"""`ja.accelerate` on meshes: the kernels run, and the results keep their shardings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_aclnn as ja
from accelerate.same import assert_alike, with_derivatives
from sharding.four_devices.meshes import kernels, line, put, put_all

RNG = np.random.default_rng(0)
TABLE, WEIGHTS = RNG.standard_normal((8, 4), "float32"), RNG.standard_normal((4, 3), "float32")
IDS = RNG.integers(-9, 10, (4, 3), "int32")


def rows(table, ids, spec=None):
    return table.at[ids].get(mode="fill", out_sharding=spec)


def bag(table, ids, weights, spec=None):
    found = rows(table, ids, spec) * weights[..., None]
    return jnp.where(ids[..., None] < 8, found, 0).mean(1)


def edges(table, ids, weights, spec=None):
    found = (rows(table, ids, spec) * weights[..., None]).reshape(-1, 4)
    total = jnp.zeros_like(table).at[ids.ravel() - 1]
    return total.add(found, out_sharding=spec and jax.typeof(table).sharding)


PROGRAMS = {
    "embedding": lambda table, ids, weights, spec=None: rows(table, ids, spec),
    "embedding_bag": bag,
    "edge_reduce": edges,
}
# For the table, the ids and the weights, and the rows.
LAYOUTS = {
    "batch": (P(), P("x"), P("x")),
    "rows": (P("x"), P("x"), P("x")),
    "columns": (P(None, "x"), P(), P(None, None, "x")),
}


def check(function, args, kernel=None):
    with ja.backend("cpu"):
        compiled = jax.jit(with_derivatives(ja.accelerate(function))).lower(*args).compile()
    assert_alike(compiled(*args), jax.jit(with_derivatives(function))(*args))
    assert kernel is None or kernel in kernels(compiled)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_explicit(name, layout):
    mesh, (table, ids, found) = line(), LAYOUTS[layout]
    args = put_all(mesh, [TABLE, IDS, WEIGHTS], [table, ids, ids])
    with jax.set_mesh(mesh):
        check(lambda *xs: PROGRAMS[name](*xs, found), args, name)


@pytest.mark.parametrize("name", PROGRAMS)
def test_automatic(name):
    check(PROGRAMS[name], put_all(line("auto"), [TABLE, IDS, WEIGHTS], [P("x")] * 3))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", ["embedding_bag", "edge_reduce"])
def test_shard_map_in_either_order(name, inside):
    def mapped(function):
        return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P("x"))

    mesh, specs = line(), (P(), P("x"), P("x"))
    args, plain = put_all(mesh, [TABLE, IDS, WEIGHTS], specs), mapped(PROGRAMS[name])
    fast = mapped(ja.accelerate(PROGRAMS[name])) if inside else ja.accelerate(plain)
    with jax.set_mesh(mesh), ja.backend("cpu"):
        compiled = jax.jit(with_derivatives(fast)).lower(*args).compile()
        assert_alike(compiled(*args), jax.jit(with_derivatives(plain))(*args))
    assert name in kernels(compiled)


def test_an_inner_jit_keeps_its_out_shardings():
    mesh = line("auto")
    wanted = jax.NamedSharding(mesh, P(None, None, "x"))
    inner = jax.jit(lambda table, ids: table[ids], out_shardings=wanted)
    fast = jax.jit(ja.accelerate(lambda table, ids: inner(table, ids + 1)))
    assert fast(put(mesh, TABLE), put(mesh, IDS)).sharding.is_equivalent_to(wanted, 3)


@pytest.mark.parametrize("function", [lambda t, i, w: t[i[0, 0]] + t[i].sum(1), bag, edges])
def test_an_eager_call_on_a_mesh_that_is_not_set(function):
    args = put_all(line(), [TABLE, IDS, WEIGHTS], [P()] * 3)
    assert_alike(ja.accelerate(function)(*args), function(*args))


def test_a_table_with_reduced_axes_is_left_to_jax():
    def loss(table, ids):
        return table.at[ids].get(out_sharding=P("x")).mean(1).sum()

    with jax.set_mesh(line()):
        table = jax.reshard(jnp.ones((8, 2)), P(reduced={"x"}))
        assert (
            jax.jit(ja.accelerate(loss))(table, put(line(), np.ones((4, 2), "int32"), P("x"))) == 8
        )
