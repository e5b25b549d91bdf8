"""What commit fd9dfd2 stored of a run on groups of tables opens whole."""

import pickle
import shutil
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_aclnn as ja
from helpers import assert_close, assert_equal, refused

from .table_runs import BATCH, KEYMAP, TABLES, USERS, resume, start, step

STORED = Path(__file__).with_name("fd9dfd2")
# The upgrade step for a checkpoint that has no JSON.
OLD = ja.TableSet(TABLES.tables, TABLES.features, row_multiple=4, format=1)


def by_table(name):
    with np.load(STORED / name) as arrays:
        return dict(arrays)


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")  # Orbax may write beside what it reads.


def assert_goes_on(tables, run):
    assert_equal(tables.unpack(run[0]), by_table("tables.npz"))
    assert_close(tables.unpack(step(tables, *run)[0]), by_table("next_step.npz"))


def test_its_own_recipe_resumes(folder):
    assert_goes_on(TABLES, resume(folder, TABLES))


def test_its_own_recipe_resumes_in_a_changed_set(folder):
    tables = {"z" if name == "tag" else name: x for name, x in TABLES.tables.items()}
    changed = ja.TableSet(tables, {**TABLES.features, "tag": ja.Feature("z", "sum")})
    following = changed.unpack(step(changed, *resume(folder, changed, {"tag": "z"}))[0])
    following["tag"] = following.pop("z")
    assert_close(following, by_table("next_step.npz"))


def test_a_checkpoint_with_no_json(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        from_orbax = checkpointer.restore(folder / "arrays", start(OLD))
    from_flax = flax.serialization.from_bytes(start(OLD), (STORED / "run.msgpack").read_bytes())
    for saved in (from_orbax, from_flax):
        assert_goes_on(TABLES, TABLES.migrate(saved, OLD, like=start(TABLES)))


def test_pickled_arrays_need_only_the_set_built_again():
    run = unpickled("objects.pickle")["run"]
    with refused("TableSet.lookup", "another version.*migrate"):
        TABLES.lookup(run[0], BATCH)
    assert_goes_on(TABLES, TABLES.migrate(run, TABLES, like=start(TABLES)))


def test_a_pickled_set_goes_on_with_its_own_keys():
    stored = unpickled("objects.pickle")
    assert stored["tables"] == OLD == pickle.loads(pickle.dumps(stored["tables"]))
    assert_goes_on(stored["tables"], stored["run"])
    rows = stored["tables"].select("city").lookup(stored["run"][0], {"city": [3]})
    assert_equal(rows["city"], by_table("tables.npz")["city"][3:])
    assert stored["keymap"] == KEYMAP
    assert KEYMAP.find(stored["known"], ja.keys.encode([*USERS, "di"])).tolist() == [0, 1, 2, -1]


def test_equinox_layers():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    from jax_aclnn.equinox import EmbedTables

    blank = jax.device_get(EmbedTables(TABLES, key=jax.random.key(1)))
    loaded = eqx.tree_deserialise_leaves(STORED / "equinox.eqx", blank)
    for layer in (unpickled("equinox.pickle"), loaded):
        assert_equal(layer.tables.unpack(layer.embeddings), by_table("tables.npz"))
        assert_equal(layer(BATCH)["city"], by_table("tables.npz")["city"][[3, 2]])
