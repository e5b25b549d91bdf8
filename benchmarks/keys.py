"""Raw keys against pandas: finding, inserting and encoding."""

import collections
import itertools
from typing import Any

import jax
import numpy as np

import jax_aclnn as ja

from . import inputs, measure, peers
from .contenders import Contender, Contest
from .measure import Method, Row

BATCH = 200_000
_insert = jax.jit(ja.KeyMap.insert, static_argnums=0, donate_argnums=1)


def _full_map(capacity: int, spread: str) -> tuple[ja.KeyMap, Any, np.ndarray, np.ndarray]:
    """A map, its state, the keys that it holds, and the ids of a batch."""
    held = np.random.default_rng(1).integers(0, 2**63, capacity)
    keymap = ja.KeyMap(capacity, evict="lru")
    state = keymap.init()
    for part in np.array_split(held, 100):
        _, _, state = _insert(keymap, state, ja.keys.encode(part))
    return keymap, state, held, np.asarray(inputs.ids((BATCH,), capacity, spread))


def _get_indexer(held: np.ndarray, ids: np.ndarray) -> Contender:
    import pandas as pd

    index, batch = pd.Index(held), pd.Index(held[ids])
    return Contender(peers.PANDAS, "get_indexer", (call := lambda: index.get_indexer(batch)), call)


def find(capacity: int, spread: str) -> Contest:
    keymap, state, held, ids = _full_map(capacity, spread)
    keys, compiled = inputs.on_device(ja.keys.encode(held[ids])), jax.jit(keymap.find)

    def call() -> jax.Array:
        return compiled(state, keys).block_until_ready()

    return Contest(
        [Contender(peers.OURS, "find", call, call), _get_indexer(held, ids)], lambda: ids
    )


def insert(capacity: int, spread: str, peer: bool = True) -> Contest:
    """In each call, a tenth of the keys have never been seen, and each evicts an old one.

    The others are hits in the first call. So that they are not the ones that were used last, the
    calls go round many batches.
    """
    keymap, state, held, ids = _full_map(capacity, spread)
    is_new = np.random.default_rng(2).random(BATCH) < 0.1
    batches = np.asarray(inputs.ids((8, BATCH), capacity, spread))
    calls = zip(itertools.count(np.uint32(1)), itertools.cycle(range(len(batches))))
    keys = [inputs.on_device(ja.keys.encode(held[batch])) for batch in batches]
    salt = inputs.on_device(is_new * np.arange(1, BATCH + 1, dtype="uint32"))

    @jax.jit(donate_argnums=0)
    def step(state: Any, keys: jax.Array, salt: jax.Array, number: jax.Array) -> Any:
        return keymap.insert(state, keys ^ jax.numpy.stack([salt, (salt > 0) * number], -1))

    def call() -> jax.Array:
        nonlocal state
        number, batch = next(calls)
        found, _, state = step(state, keys[batch], salt, np.uint32(number))
        return found.block_until_ready()

    def first_result() -> np.ndarray:
        return np.where(is_new, ids, call())

    ours = Contender(peers.OURS, "insert", call, first_result)
    return Contest([ours, _get_indexer(held, ids)] if peer else [ours], lambda: ids)


def tenfold_capacity(capacity: int, spread: str, method: Method) -> Row:
    small, large = (insert(size, spread, peer=False) for size in (capacity, 10 * capacity))
    return measure.growth(small, large, method)


def encode(spread: str, method: Method) -> Row:
    """The two hashes differ, so neither is checked here."""
    import pandas as pd

    numbers = np.asarray(inputs.ids((BATCH,), 2_000_000, spread))
    names = np.array([f"user_{number}" for number in numbers], object)
    calls = {
        (peers.OURS, "encode"): lambda: ja.keys.encode(names),
        (peers.PANDAS, "hash_array"): lambda: pd.util.hash_array(names),
        (peers.PANDAS, "not categorized"): lambda: pd.util.hash_array(names, categorize=False),
    }
    contenders = [Contender(*name, call, call) for name, call in calls.items()]
    return measure.speed(Contest(contenders, lambda: None), method, [0.0] * len(calls))


def misses(capacity: int, _: Method) -> Row:
    """On a Zipf stream in which a twentieth of the ranks pass to new keys at every tenth batch."""
    keymap, exact = ja.KeyMap(capacity, evict="lru"), collections.OrderedDict()
    state, counts = keymap.init(), collections.Counter()
    for number, ranks in enumerate(np.asarray(inputs.ids((100, BATCH), 10 * capacity, "zipf"))):
        batch = ranks + ((number // 10 + ranks.astype("int64")) // 20 << 32)
        _, fresh, state = _insert(keymap, state, ja.keys.encode(batch))
        is_full, missed = len(exact) == capacity, 0
        for key in batch.tolist():
            missed += key not in exact
            exact[key] = exact.pop(key, None)
            if len(exact) > capacity:
                exact.popitem(last=False)
        if is_full:
            counts.update(ours=int((fresh >= 0).sum()), exact=missed)
    return {"kind": "misses", **counts, "bytes": sum(x.nbytes for x in state.values()) / capacity}
