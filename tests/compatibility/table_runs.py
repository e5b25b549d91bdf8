"""A run on groups of tables, with the recipe for saving that the manual of commit fd9dfd2 gave.

    cd tests && python -m compatibility.table_runs NEW_FOLDER

That commit wrote `fd9dfd2/` with this script. `start`, `save` and `resume` stand for users'
programs, so they must not change.
"""

import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import jax_aclnn as ja

TABLES = ja.TableSet(
    {
        "user": ja.Table(6, 2, group="wide"),
        "tag": ja.Table(3, 2, group="wide"),
        "item": ja.Table(5, 2, group="large"),
        "city": ja.Table(4, 3),
    },
    {name: ja.Feature(name, "sum") for name in ("user", "tag", "item", "city")},
    row_multiple=4,
)
KEYMAP = ja.KeyMap(6, evict="lru")
USERS = ["ana", "bo", "cy"]
BATCH = {"user": [0, 2], "tag": [1, 1], "item": [[4, 0], [0, 3]], "city": [3, 2]}


def optimizer_for(tables):
    parts = {
        "wide": ja.optim.ftrl(0.5, l1=0.01),
        "large": ja.optim.rowwise_adam(0.1),
        "default": ja.optim.lazy_adam(0.1),
    }
    return optax.partition(parts, tables.labels)


def start(tables):
    params = tables.init(jax.random.key(0))
    return params, optimizer_for(tables).init(params)


def save(folder, tables, params, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "arrays", (params, state))
    (folder / "tables.json").write_text(tables.to_json())


def resume(folder, tables, renamed=None):
    old = ja.TableSet.from_json((folder / "tables.json").read_text())
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(folder / "arrays", start(old))
    return tables.migrate(saved, old, like=start(tables), renamed=renamed)


@jax.jit(static_argnums=0)
def step(tables, params, state):
    def loss(params):
        return sum(((rows - 1) ** 2).sum() for rows in tables.lookup(params, BATCH).values())

    updates, state = optimizer_for(tables).update(ja.sparse.grad(loss)(params), state, params)
    return ja.optim.apply_updates(params, updates), state


def write(folder):
    import equinox as eqx

    from jax_aclnn.equinox import EmbedTables

    folder.mkdir()
    run = jax.device_get(step(TABLES, *step(TABLES, *start(TABLES))))
    save(folder, TABLES, *run)
    (folder / "arrays/commit_success.txt").write_text("")  # It would name the folder.
    (folder / "run.msgpack").write_bytes(flax.serialization.to_bytes(run))
    _, _, known = KEYMAP.insert(KEYMAP.init(), ja.keys.encode(USERS))
    layer = eqx.tree_at(lambda x: x.embeddings, EmbedTables(TABLES, key=jax.random.key(0)), run[0])
    objects = {"tables": TABLES, "run": run, "keymap": KEYMAP, "known": jax.device_get(known)}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    (folder / "equinox.pickle").write_bytes(pickle.dumps(layer))
    eqx.tree_serialise_leaves(folder / "equinox.eqx", layer)
    np.savez(folder / "tables.npz", **TABLES.unpack(run[0]))
    np.savez(folder / "next_step.npz", **TABLES.unpack(step(TABLES, *run)[0]))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
