"""`HostTables`, with the model on other devices."""

import jax
import pytest
from jax import P

import jax_aclnn as ja
from tables.hosting import OPTIMIZER, TABLES, batch_of, check_training, loss_of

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
        assert array.devices() == {jax.devices()[0]}


@pytest.mark.parametrize("on_a_mesh", [False, True])
def test_an_update_does_not_wait_for_the_model(on_a_mesh):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[2:])
    to = jax.NamedSharding(mesh, P("x")) if on_a_mesh else jax.devices()[1]
    host, batch = ja.HostTables(TABLES, OPTIMIZER, jax.random.key(0), to=to), batch_of(0)

    @jax.jit
    def slow_model(rows, turns):
        one = jax.lax.fori_loop(0, turns, lambda _, x: x @ x / 256, jax.numpy.ones((256, 256)))[
            0, 0
        ]
        return jax.grad(lambda rows: one * loss_of(rows))(rows)

    def step(turns):
        gradients = slow_model(host.lookup(batch), turns)
        ahead = host.lookup(batch)
        host.update(batch, gradients)
        is_running = not gradients["user"].is_ready()
        jax.block_until_ready(ahead)
        return is_running

    step(0)
    # If either call waited, the model would have finished, however long it took.
    assert any(step(turns) for turns in (300, 3000, 30_000))
