"""`HostTables` against the fused step, on two CPU devices.

This shows the overhead of the split, and nothing of a GPU's speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn as ja

from . import inputs, peers
from .contenders import Contender, Contest

ROWS, BATCH, HIDDEN = 100_000, 4096, 64


def step(count: int, width: int, bag: int) -> Contest:
    names = [f"table {number:02}" for number in range(count)]
    tables = ja.TableSet(
        dict.fromkeys(names, ja.Table(ROWS, width)), {name: ja.Feature(name) for name in names}
    )
    optimizer, key = ja.optim.rowwise_adagrad(0.1), jax.random.key(0)
    batch = dict(zip(names, np.asarray(inputs.ids((count, BATCH, bag), ROWS)), strict=True))
    layer, device = inputs.values((count * width, HIDDEN)) / width, jax.devices()[1]

    def loss(layer: jax.Array, rows: dict[str, jax.Array]) -> jax.Array:
        return jnp.mean((jnp.tanh(jnp.hstack([rows[name] for name in names]) @ layer) - 1) ** 2)

    @jax.jit(donate_argnums=0)
    def fused(arrays: Any, batch: Any) -> Any:
        layer, params, state = arrays
        of_layer, grads = ja.sparse.grad(
            lambda layer, params: loss(layer, tables.lookup(params, batch)), (0, 1)
        )(layer, params)
        updates, state = optimizer.update(grads, state, params)
        return layer - 0.1 * of_layer, ja.optim.apply_updates(params, updates), state

    @jax.jit(donate_argnums=0)
    def model(layer: jax.Array, rows: Any) -> Any:
        of_layer, of_rows = jax.grad(loss, (0, 1))(layer, rows)
        return layer - 0.1 * of_layer, of_rows

    host = ja.HostTables(tables, optimizer, key, to=device)
    (table,) = host.params.values()
    address, remote = table.unsafe_buffer_pointer(), jnp.copy(jax.device_put(layer, device))
    arrays = jax.tree.map(jnp.copy, (layer, host.params, host.state))
    expected = fused(jax.tree.map(jnp.copy, arrays), batch)[1]

    def run_fused() -> Any:
        nonlocal arrays
        arrays = fused(arrays, batch)
        return jax.block_until_ready(arrays[1])

    def run_split() -> Any:
        nonlocal remote
        remote, gradients = model(remote, host.lookup(batch))
        host.update(batch, gradients)
        (table,) = jax.block_until_ready(host.params).values()
        if table.unsafe_buffer_pointer() != address:
            raise RuntimeError("the table was copied")
        return host.params

    def copied(run: Any) -> Any:
        """NumPy's view of a table would keep XLA from updating it in place."""
        return lambda: jax.tree.map(jnp.copy, run())

    contenders = [
        Contender(peers.OURS, "HostTables", run_split, copied(run_split)),
        Contender(peers.FUSED, "one jit", run_fused, copied(run_fused)),
    ]
    return Contest(contenders, lambda: expected)
