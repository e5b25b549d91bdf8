"""`HostTables` where the default device is another client's, as an accelerator is. A script."""

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import xla_bridge  # noqa: TID251

import jax_aclnn as ja
from tables.hosting import OPTIMIZER, TABLES, batch_of, check_training, loss_of, optimizer_for


@jax.jit
def slow_model(rows, turns):
    one = jax.lax.fori_loop(0, turns, lambda _, x: x @ x, jnp.eye(256))[0, 0]
    return jax.grad(lambda rows: one * loss_of(rows))(rows)


def update_returns_before_the_model_has_finished(host, turns):
    gradients = slow_model(host.lookup(batch_of(0)), turns)
    host.update(batch_of(0), gradients)
    return not gradients["user"].is_ready()


def main():
    xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client, priority=999)
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    assert device != cpu
    assert check_training(None)["user"].devices() == {device}

    host = ja.HostTables(TABLES, OPTIMIZER, jax.random.key(0))
    assert any(update_returns_before_the_model_has_finished(host, n) for n in (0, 300, 3000))

    grown = ja.TableSet({**TABLES.tables, "a": ja.Table(7, 4)}, TABLES.features)
    with jax.default_device(cpu):
        params = grown.init(jax.random.key(1))
        like = params, optimizer_for(grown).init(params)
    migrated = grown.migrate((host.params, host.state), TABLES, like=like)
    assert all(x.devices() == {cpu} for x in jax.tree.leaves(migrated))
    assert np.array_equal(grown.unpack(migrated[0])["tag"], TABLES.unpack(host.params)["tag"])


if __name__ == "__main__":
    main()
