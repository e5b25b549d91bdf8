"""Training resumes from the files that earlier releases wrote, and takes the same next step."""

import pickle
import shutil
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import pytest

import reference
from helpers import assert_close

from . import checkpoints
from .checkpoints import LAST, LAYERS, OPTIMIZERS


def from_pickle(stored, kind, target, scratch):
    return pickle.loads((stored / f"{kind}.pickle").read_bytes())


def from_flax(stored, kind, target, scratch):
    return flax.serialization.from_bytes(target, (stored / f"{kind}.msgpack").read_bytes())


def from_orbax(stored, kind, target, scratch):
    import orbax.checkpoint as ocp

    # Orbax may write beside what it reads.
    copy = shutil.copytree(stored / f"{kind}.orbax", scratch / kind)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(copy, jax.device_get(target))


each_format = pytest.mark.parametrize("load", [from_pickle, from_flax, from_orbax])


@pytest.fixture(params=OPTIMIZERS)
def stored(request):
    """The folder of one release."""
    return Path(__file__).with_name(request.param)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


def assert_is_the_next_step(stored, name, tree):
    with np.load(stored / "next_step.npz") as arrays:
        expected = {k.removeprefix(name): x for k, x in arrays.items() if k.startswith(f"{name}[")}
    paths = list(checkpoints.by_path(tree))
    assert sorted(paths) == sorted(expected)
    for path, leaf in zip(paths, jax.tree.leaves(tree), strict=True):
        if "['bfloat16']" in path or name == "clipped":
            # Those releases did not round the gradient of a half table. Clipping shares its norm.
            np.testing.assert_allclose(np.float32(leaf), expected[path], rtol=2**-6, atol=2**-10)
        else:
            assert_close(leaf, expected[path].astype(leaf.dtype))


@each_format
def test_optimizers_resume(backend, stored, load, tmp_path):
    fresh = {name: checkpoints.new_run(name) for name in OPTIMIZERS[stored.name]}
    restored = load(stored, "optimizers", fresh, tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(fresh)
    assert types(restored) == types(fresh)
    for name, run in restored.items():
        assert_is_the_next_step(stored, name, checkpoints.step(name, run, LAST))


@each_format
def test_layers_and_their_optimizers_resume(nnx, stored, load, tmp_path):
    runs = {name: checkpoints.new_layer(name) for name in LAYERS[stored.name]}
    fresh = {name: nnx.to_pure_dict(nnx.state(run)) for name, run in runs.items()}
    restored = load(stored, "layers", fresh, tmp_path)
    assert types(restored) == types(fresh)
    for name, run in runs.items():
        nnx.update(run, restored[name])
        checkpoints.step_layer(run, LAST)
        assert_is_the_next_step(stored, name, nnx.to_pure_dict(nnx.state(run)))


@each_format
def test_a_layer_of_tables_with_no_json_moves_to_the_present_keys(nnx, load, tmp_path):
    stored = Path(__file__).with_name("27fc843")
    runs = {name: checkpoints.new_layer(name) for name in LAYERS[stored.name]}
    fresh = {name: nnx.to_pure_dict(nnx.state(run)) for name, run in runs.items()}
    saved = load(stored, "layers", fresh, tmp_path)["EmbedTables"]
    old, run = runs["EmbedTables"].layer.tables, checkpoints.new_layer("EmbedTables", format=2)
    nnx.update(run, run.layer.tables.migrate(saved, old, like=nnx.to_pure_dict(nnx.state(run))))
    checkpoints.step_layer(run, LAST)
    following = old.migrate(nnx.to_pure_dict(nnx.state(run)), run.layer.tables, like=saved)
    assert_is_the_next_step(stored, "EmbedTables", following)


def test_layers_that_were_pickled_whole_still_look_up(nnx, stored):
    """They lack any attribute that `__init__` has gained since."""
    layers, states = (from_pickle(stored, kind, None, None) for kind in ("layer_objects", "layers"))
    rows, bags = (states[name]["layer"]["embedding"] for name in ("Embed", "EmbedBag"))
    ids = checkpoints.EARLIER[0]
    assert_close(layers["Embed"](ids), rows[ids])
    assert_close(layers["EmbedBag"](ids), reference.embedding_bag(bags, ids, padding_idx=1))
