"""Tables and layers that commit 27fc843 stored apart from a training run."""

import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from helpers import assert_close, assert_equal

from . import checkpoints
from .checkpoints import LAST, TABLE

STORED = Path(__file__).with_name("27fc843")
IDS = checkpoints.EARLIER[0]
BAGS = reference.embedding_bag(TABLE, IDS, mode="sum", padding_idx=1)


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_a_table_set_with_its_parameters_and_a_batch():
    stored = load("tables")
    tables = stored["tables"]
    assert tables == checkpoints.table_set()
    assert hash(tables) == hash(checkpoints.table_set())
    assert_equal(tables.unpack(stored["params"]), {"item": TABLE, "tag": -TABLE[:5]})
    expected = {
        "clicked": np.stack([TABLE[5], (TABLE[0] + TABLE[2]) / 2**0.5]),
        "tags": -TABLE[LAST],
    }
    assert_close(jax.jit(tables.lookup)(stored["params"], stored["batch"]), expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_table(bits):
    table, values = load("quantized")[bits], TABLE.reshape(3, 6)
    assert (table.shape, table.bits) == (values.shape, bits)
    assert_equal(table.data, ja.quantize(values, bits).data)
    step = np.ptp(values[0]) / (2**bits - 1)
    np.testing.assert_allclose(jax.jit(ja.embedding)(table, IDS), values[IDS], atol=step)


def test_equinox_layers():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    blank = checkpoints.equinox_layers(np.zeros_like(TABLE))
    for layers in (load("equinox"), eqx.tree_deserialise_leaves(STORED / "equinox.eqx", blank)):
        assert jax.tree.structure(layers) == jax.tree.structure(blank)
        assert_close(layers["Embedding"](IDS), TABLE[IDS])
        assert_close(layers["EmbeddingBag"](IDS), BAGS)


def test_linen_variables():
    pytest.importorskip("flax.linen", exc_type=ImportError)
    variables = flax.serialization.msgpack_restore((STORED / "linen.msgpack").read_bytes())
    layers = checkpoints.linen_layers()
    assert_close(layers["Embed"].apply(variables["Embed"], IDS), TABLE[IDS])
    assert_close(layers["EmbedBag"].apply(variables["EmbedBag"], IDS), BAGS)


def test_a_flax_layer_of_tables_that_was_pickled_whole():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    params = load("layers")["EmbedTables"]["layer"]["embeddings"]
    batch = {"clicked": IDS, "tags": LAST}
    expected = checkpoints.table_set().lookup(params, batch)
    assert_close(load("layer_objects")["EmbedTables"](batch), expected)
