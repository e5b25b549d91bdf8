"""Keys on a mesh."""

import jax
import numpy as np
from jax import P

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, assert_equal, refused

from .meshes import each_kind, line, put


@each_kind
def test_a_sharded_batch_gets_the_ids_of_a_whole_one(kind):
    keymap, keys = ja.KeyMap(5, evict="lru"), ja.keys.encode([9, 8, 9, None, 7, 6, 5, 4])

    def run(state, keys):
        ids, fresh, state = keymap.insert(state, keys)
        crossed = ja.keys.hash(ja.keys.combine(keys, ja.keys.from_ids(ids)), 100)
        return ids, fresh, keymap.find(state, keys), crossed, state

    results = jax.jit(run)(put(line(kind), keymap.init()), put(line(kind), keys, P("x")))
    assert np.asarray(results[2]).tolist() == [0, 1, 0, -1, 2, 3, 4, -1]
    assert_equal(results, run(keymap.init(), keys))


@each_kind
def test_the_devices_of_an_untyped_shard_map_must_insert_the_same_keys(kind):
    keymap, mesh = ja.KeyMap(8), line(kind)
    args = put(mesh, keymap.init()), put(mesh, ja.keys.encode([9, 8, 9, 7]), P("x"))

    def ids_of(insert):
        specs = {"in_specs": (P(), P("x")), "out_specs": P(), "check_vma": False}
        return np.asarray(jax.jit(jax.shard_map(insert, mesh=mesh, **specs))(*args)[0]).tolist()

    def gathering(state, keys):
        return keymap.insert(state, jax.lax.all_gather(keys, "x", tiled=True))

    with refused("KeyMap.insert", "differ between devices.*all_gather", error=RUN_TIME_ERRORS):
        ids_of(keymap.insert)
    assert ids_of(gathering) == [0, 1, 0, 2]
