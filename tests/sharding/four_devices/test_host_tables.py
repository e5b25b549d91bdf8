"""`HostTables`, with the model on other devices."""

import jax
import pytest
from jax import P

import jax_aclnn as ja
from tables.hosting import (
    OPTIMIZER,
    TABLES,
    batch_of,
    check_an_update_does_not_wait,
    check_training,
    loss_of,
)

from .meshes import each_kind, line


def test_a_model_on_another_device():
    assert check_training(jax.devices()[1])["user"].devices() == {jax.devices()[1]}


@each_kind
@pytest.mark.parametrize("spec", [P(), P("x")])
def test_a_model_on_a_mesh(kind, spec):
    sharding = jax.NamedSharding(line(kind), spec)
    assert check_training(sharding)["tags"].sharding == sharding


def test_the_tables_are_made_on_the_host_whatever_the_context():
    with jax.default_device(jax.devices()[2]), jax.set_mesh(line()):
        host = ja.HostTables(
            TABLES, OPTIMIZER, jax.random.key(0), to=jax.NamedSharding(line(), P("x"))
        )
        host.update(batch_of(0), jax.grad(loss_of)(host.lookup(batch_of(0))))
    for array in jax.tree.leaves((host.params, host.state)):
        assert array.devices() == {jax.devices("cpu")[0]}


@pytest.mark.parametrize(("on_a_mesh", "is_typed"), [(False, False), (True, True)])
def test_an_update_does_not_wait_for_the_model(on_a_mesh, is_typed):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[2:])
    to = jax.NamedSharding(mesh, P("x")) if on_a_mesh else jax.devices()[1]
    check_an_update_does_not_wait(to, is_typed)
