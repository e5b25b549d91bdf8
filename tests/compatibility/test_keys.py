"""The formulas of `ja.keys` and the state of a `KeyMap` are stored formats."""

import pickle
from pathlib import Path

import numpy as np

import jax_aclnn as ja
from helpers import assert_equal

STORED = Path(__file__).with_name("4243786")
KEYMAP = ja.KeyMap(6, evict="lru", admit=0.9)
BATCHES = [["a", 7, None, 2**32 + 7], [-2, "b", "a", 1], [2, 3, 4, "a"], list(range(10, 29))]


def each_encoded(values):
    """One column may not mix integers and strings."""
    return np.stack([ja.keys.encode([value])[0] for value in values])


def run(state, batches):
    for batch in batches:
        _, _, state = KEYMAP.insert(state, each_encoded(batch))
    return state


def test_the_formulas():
    keys = each_encoded([7, 2**32 + 7, "a"])
    assert keys[2].tolist() == [0x1E964E1F, 0xE6C632B6]
    assert ja.keys.hash(keys, 1000).tolist() == [855, 581, 831]
    assert ja.keys.hash(keys[0], 1000, seed=1) == 271
    assert ja.keys.combine(*ja.keys.encode([1, 2])).tolist() == [0x6A9753E7, 0x7266A2EC]


def test_a_stored_map_finds_its_keys_and_goes_on():
    with np.load(STORED / "key_map.npz") as arrays:
        state = dict(arrays)
    assert pickle.loads((STORED / "key_map.pickle").read_bytes()) == KEYMAP
    assert KEYMAP.find(state, state["keys"]).tolist() == list(range(6))
    assert KEYMAP.find(state, ja.keys.encode("a")) == 2
    assert_equal(run(KEYMAP.init(), BATCHES[:3]), state)
    assert KEYMAP.find(run(state, BATCHES[3:]), ja.keys.encode("a")) == -1
