"""Keys on a mesh."""

import jax
import numpy as np
from jax import P

import jax_aclnn as ja
from helpers import assert_equal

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
