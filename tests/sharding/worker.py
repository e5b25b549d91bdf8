"""One of two processes that train a row-sharded table: its arguments are PORT PROCESS FOLDER."""

import functools
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jaxlib import _jax

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, assert_close, bad_index, refused
from sharding import training
from tables.model import Model, every_kind, weighed

LOOPBACK = "127.0.0.1"


def join(port, process):
    # JAX has no setting for Gloo's address, which is otherwise that of the machine's name.
    connect = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    address = f"{LOOPBACK}:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", wraps=connect) as connecting:
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
        assert jax.device_count() == 2
    connecting.assert_called_once()


def check_a_table_set(by_rows, own_half):
    """The table "b" has rows in both processes."""
    kinds = every_kind()
    tables = {"a": ja.Table(5, 2), "b": ja.Table(4, 2), "c": ja.Table(2, 2)}
    model = Model.of({name: kinds[name] for name in ("mean", "sqrtn")}, tables, row_multiple=2)
    whole, cotangents = model.stacked(row_multiple=2), model.cotangents()
    params, inputs = jax.tree.map(own_half, (whole, model.inputs))

    def check(actual, expected):
        for x, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert x.sharding.is_equivalent_to(by_rows, x.ndim)
            assert_close(x.addressable_data(0), wanted[x.addressable_shards[0].index])

    @jax.jit
    def step(params, inputs):
        def loss(params):
            return weighed(pooled := model.tables.lookup(params, inputs), cotangents), pooled

        grads, pooled = ja.sparse.grad(loss, has_aux=True, strict=True)(params)
        return pooled, ja.optim.apply_updates(params, grads)

    bad = model.inputs["mean"].copy()
    bad[3, 1] = 4  # Only process 1 holds that id.
    with refused("TableSet.lookup", "'mean'", r"\(3, 1\)", error=RUN_TIME_ERRORS):
        jax.block_until_ready(step(params, inputs | {"mean": own_half(bad)}))
    gradients = model.table_gradients(cotangents, row_multiple=2)
    check(step(params, inputs), (model.expected(), jax.tree.map(np.add, whole, gradients)))
    check(ja.quantize(*params.values()), np.asarray(ja.quantize(*whole.values()).data))


def main(port, process, folder):
    join(port, process)
    by_rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))

    def own_half(whole):
        return jax.make_array_from_process_local_data(by_rows, np.split(whole, 2)[process])

    optimizer = training.OPTIMIZERS["adagrad"]
    params, batches = jax.tree.map(own_half, (training.initial_params(), training.batches()))

    bad = own_half(np.int32([0, 1, 2, -1]))  # Only process 1 holds the bad id.
    with bad_index("embedding", -1, 3, training.ROWS):
        ja.embedding(params["users"], bad).block_until_ready()
    consuming = jax.jit(lambda t, ids: t + ja.embedding(t, ids).sum(), donate_argnums=0)
    with bad_index("embedding", -1, 3, training.ROWS):
        ja.guard(consuming)(params["users"], bad)

    check_a_table_set(by_rows, own_half)

    step = ja.guard(jax.jit(training.make_step(optimizer), donate_argnums=(0, 1)))
    trained = training.train(step, params, optimizer.init(params), batches)
    held = [[shard.data for shard in x.addressable_shards] for x in jax.tree.leaves(trained)]
    np.savez(Path(folder, str(process)), *(part for (part,) in held))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
