"""Trains two groups of tables, saves them, changes the set, and resumes."""

import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import jax_aclnn as ja
from helpers import assert_close, assert_equal, random_ids

OLD = {
    "user": ja.Table(10, 4, group="adagrad"),
    "city": ja.Table(5, 4, group="adagrad"),
    "spam": ja.Table(3, 4, group="adagrad"),
    "item": ja.Table(9, 4, group="adam"),
    "brand": ja.Table(6, 4, group="adam"),
}
RENAMED = {"user": "account", "spam": None}
NEW = {
    "account": OLD["user"],
    "city": ja.Table(8, 4, group="adagrad"),
    "item": ja.Table(13, 4, group="adam"),
    "brand": OLD["brand"],
    "colour": ja.Table(7, 4, group="adam"),
    "size": ja.Table(2, 2, group="adagrad"),
}
KEPT = {name: RENAMED.get(name, name) for name in OLD if name != "spam"}
OPTIMIZERS = {"adagrad": ja.optim.rowwise_adagrad(0.1), "adam": ja.optim.lazy_adam(0.1)}


def table_set(tables):
    return ja.TableSet(tables, {name: ja.Feature(name) for name in tables}, row_multiple=32)


def optimizer_of(tables):
    return optax.partition(OPTIMIZERS, tables.labels)


def fresh(tables, devices, seed=0):
    params = tables.init(jax.random.key(seed))
    if devices > 1:
        mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices()[:devices])
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("x")))
    return {"params": params, "state": optimizer_of(tables).init(params)}


@functools.partial(jax.jit, static_argnums=0)
def step(tables, tree, batch):
    def loss(params):  # No table's gradient depends on another table.
        return sum(((rows - 1) ** 2).sum() for rows in tables.lookup(params, batch).values())

    grads = ja.sparse.grad(loss, strict=True)(tree["params"])
    updates, state = optimizer_of(tables).update(grads, tree["state"], tree["params"])
    return {"params": ja.optim.apply_updates(tree["params"], updates), "state": state}


def trained(tables, tree, steps):
    old_names = {new: old for old, new in KEPT.items()}
    for number in steps:
        rng = np.random.default_rng(number)
        ids = {name: random_ids(rng, (4, 2), table.rows) for name, table in OLD.items()}
        batch = {
            name: ids.get(old_names.get(name, name), ids["spam"] % 2) for name in tables.features
        }
        tree = step(tables, tree, batch)
    return tree


def check_resuming(folder, devices_before, devices_after):
    old, new = table_set(OLD), table_set(NEW)
    halfway = trained(old, fresh(old, devices_before), range(3))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "arrays", halfway)
    (folder / "tables.json").write_text(old.to_json())

    saved = ja.TableSet.from_json((folder / "tables.json").read_text())
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder / "arrays", fresh(saved, devices_after))
    like = fresh(new, devices_after, seed=1)
    tree = new.migrate(restored, saved, like=like, renamed=RENAMED)
    for got, wanted in zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True):
        assert got.sharding == wanted.sharding

    def by_table(tables, tree):
        return jax.device_get(tables.unpack(jax.device_get(tree["params"])))

    start, migrated = by_table(new, like), by_table(new, tree)
    assert_equal([migrated["colour"], migrated["item"][9:]], [start["colour"], start["item"][9:]])
    unbroken = by_table(old, trained(old, halfway, range(3, 6)))
    resumed = by_table(new, trained(new, tree, range(3, 6)))
    # A sum over another number of devices may round differently.
    compare = assert_equal if devices_before == devices_after == 1 else assert_close
    for name, new_name in KEPT.items():
        compare(resumed[new_name][: OLD[name].rows], unbroken[name])
