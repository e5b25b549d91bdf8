"""Values and ids that are sharded differently, on explicit meshes of 4 and of 2 x 2."""

import itertools

import jax
import numpy as np
import pytest
from jax import P

from helpers import Call, assert_close, random_ids, random_values
from sharding.cases import CASES, FIRST, SECOND, with_gradients
from sharding.four_devices.meshes import line, put_all, square


def _calls():
    rng = np.random.default_rng(0)
    table, index = random_values(rng, (8, 4)), random_ids(rng, (12, 4), 8)
    cube, ids = random_values(rng, (12, 4, 4)), index[:, 0]
    rows, column = cube[:, 0], cube[:, 0, 0]
    tiny = np.where(index < 2, np.float32(1e-25), rows)
    return {name: case.call for name, case in CASES.items()} | {
        "prod": Call("scatter_reduce", table, 0, index, tiny, reduce="prod"),
        "mean": Call("scatter_reduce", table, 0, index, rows, reduce="mean", include_self=False),
        "integer_mean": Call("scatter_reduce", index << 28, 0, index, index << 28, reduce="mean"),
        "bool_sum": Call("index_add", table > 1, 0, ids, rows > 1),
        "min_1d": Call("segment_reduce", column, ids, 8, reduce="min"),
        "max_3d": Call("segment_reduce", cube, ids, 8, reduce="max"),
        "softmax_1d": Call("segment_softmax", column, ids, 8),
        "softmax_3d": Call("segment_softmax", cube, ids, 8),
        "aggregate_3d": Call("aggregate", cube, ids, index[:, 1], 8, reduce="mean"),
        "aggregate_heads": Call("aggregate", cube, ids, index[:, 1], 8, weights=rows),
    }


CALLS = _calls()


def differentiated(call):
    if not call.differentiable:
        return call.library
    return with_gradients(call.library, call.differentiable)


def specs_for(array, mesh):
    """Every way to shard the array."""
    names = mesh.axis_names
    specs = []
    for places in itertools.product(range(-1, array.ndim), repeat=len(names)):
        pairs = list(zip(names, places, strict=True))
        if all(place < 0 or array.shape[place] % 4 == 0 for place in places):
            axes = [tuple(name for name, at in pairs if at == i) for i in range(array.ndim)]
            specs.append(P(*(each or None for each in axes)))
    return specs


def check(call, mesh, specs):
    run = jax.jit(differentiated(call))
    with jax.set_mesh(mesh):
        sharded = run(*put_all(mesh, call.arrays, specs))
    assert_close(sharded, run(*call.arrays))
    assert_close(sharded[0] if call.differentiable else sharded, call.expected())


@pytest.mark.parametrize("name", CALLS)
def test_any_shardings_go_together(rng, name):
    """A mismatch fails while tracing, so this traces 20 layouts and runs only the last."""
    call = CALLS[name]
    for mesh in (line(), square("explicit")):
        layouts = list(itertools.product(*(specs_for(array, mesh) for array in call.arrays)))
        chosen = [layouts[i] for i in rng.permutation(len(layouts))[:10]]
        with jax.set_mesh(mesh):
            for specs in chosen:
                jax.eval_shape(differentiated(call), *put_all(mesh, call.arrays, specs))
    check(call, mesh, chosen[-1])


@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("segment_softmax", (SECOND, FIRST)),
        ("scatter", (P(), SECOND, FIRST)),
        ("scatter_reduce", (P(), SECOND, FIRST)),
        ("prod", (P(), SECOND, FIRST)),
    ],
)
def test_values_and_ids_on_different_axes(name, specs):
    check(CALLS[name], line(), specs)


@pytest.mark.parametrize("name", ["segment_softmax", "softmax_1d", "min_1d"])
def test_values_and_ids_on_different_mesh_axes(name):
    check(CALLS[name], square("explicit"), (P("x"), P("y")))
