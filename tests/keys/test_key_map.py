"""`KeyMap`, against a dict."""

import collections
import contextlib
import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, assert_equal, f32, i32, refused

encode = ja.keys.encode
insert = jax.jit(ja.KeyMap.insert, static_argnums=0, donate_argnums=1)


class Model:
    """Follows a map, and checks each call. Which old key makes way is the map's own choice."""

    def __init__(self, keymap):
        self.keymap, self.state = keymap, keymap.init()
        self.ids, self.owners, self.used, self.calls = {}, {}, {}, 0
        self.totals = {"evicted": 0, "refused": 0}

    def insert(self, keys):
        self.calls += 1
        ids, fresh, self.state = insert(self.keymap, self.state, encode(np.int64(keys)))
        self.used |= {key: self.calls for key in keys if key in self.ids}
        seen, spare = {-1}, sum(used < self.calls for used in self.used.values())
        for key, got, is_fresh in zip(keys, ids.tolist(), fresh.tolist(), strict=True):
            is_new = key not in self.ids and key not in seen
            seen.add(key)
            if is_new and len(self.ids) < self.keymap.capacity:
                self.give(key, len(self.ids))
            elif is_new and self.keymap.evict and spare:
                old, spare = self.owners[got], spare - 1
                assert self.used.pop(old) < self.calls
                del self.ids[old]
                self.give(key, got)
                self.totals["evicted"] += 1
            elif is_new:
                self.totals["refused"] += 1
            assert got == self.ids.get(key, -1)
            assert is_fresh == (got if is_new else -1)

    def give(self, key, number):
        self.ids[key], self.owners[number], self.used[key] = number, key, self.calls

    def check(self, absent=()):
        keys, keymap = [*self.ids, *absent], self.keymap
        found = keymap.find(self.state, encode(np.int64(keys)))
        assert found.tolist() == [self.ids.get(key, -1) for key in keys]
        owners = [self.owners.get(number, -1) for number in range(keymap.capacity)]
        assert_equal(keymap.keys(self.state), encode(owners))
        assert keymap.stats(self.state) == {"size": len(self.ids), **self.totals}

    def grow(self, capacity):
        bigger = ja.KeyMap(capacity, evict=self.keymap.evict)
        self.keymap, self.state = bigger, bigger.migrate(self.state, self.keymap)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    capacity=st.sampled_from([1, 3, 12]),
    evict=st.sampled_from([None, "lru"]),
    batches=st.lists(st.lists(st.integers(-1, 30), min_size=8, max_size=8), max_size=12),
    grows_at=st.integers(0, 12),
)
def test_it_follows_the_model(capacity, evict, batches, grows_at):
    model = Model(ja.KeyMap(capacity, evict=evict))
    for number, batch in enumerate(batches):
        if number == grows_at:
            model.grow(16)
        model.insert(batch)
    model.check(absent=range(-1, 20 - len(model.ids) - 1))


@pytest.mark.parametrize("evict", [None, "lru"])
@pytest.mark.parametrize("step", [1, 2**12, 2**32, 2**50])
def test_a_long_run_at_full_capacity_on_regular_keys(rng, evict, step):
    model = Model(ja.KeyMap(2000, evict=evict))
    model.insert((np.arange(5000) * step).tolist())  # More than the capacity.
    for _ in range(300):
        model.insert((rng.integers(0, 4000, 60) * step).tolist())
    model.insert([4001 * step] * 5000)
    model.check(absent=(np.arange(5000) * step).tolist())


def test_ids_are_those_of_factorize_on_several_threads(rng):
    keys, keymap = rng.integers(0, 2**63, 50_000)[rng.zipf(1.1, 200_000) % 50_000], ja.KeyMap(10**5)
    first, _, state = keymap.insert(keymap.init(), encode(keys[:80_000]))
    second, _, state = keymap.insert(state, encode(keys[80_000:]))
    assert_equal(np.concatenate([first, second]), i32(pd.factorize(keys)[0]))


def test_a_small_map_evicts_exactly_the_least_recent():
    keymap = ja.KeyMap(3, evict="lru")
    state = keymap.init()
    for key in "abca":
        _, _, state = keymap.insert(state, encode([key]))
    assert keymap.insert(state, encode(["d"]))[0].tolist() == [1]
    assert keymap.insert(state, encode(["d", "b"]))[0].tolist() == [2, 1]
    grown = ja.KeyMap(4, evict="lru")
    assert grown.insert(grown.migrate(state, keymap), encode(["d", "e"]))[0].tolist() == [3, 1]


def test_it_misses_about_as_often_as_an_exact_lru(rng):
    keymap, exact = ja.KeyMap(8000, evict="lru"), collections.OrderedDict()
    state, ours, theirs = keymap.init(), 0, 0
    for step in range(600):
        keys = rng.zipf(1.1, 200) % 100_000 + step // 50 * 300
        _, fresh, state = insert(keymap, state, encode(keys))
        ours += int((np.asarray(fresh) >= 0).sum())
        for key in keys.tolist():
            theirs += key not in exact
            exact[key] = exact.pop(key, None)
            if len(exact) > keymap.capacity:
                exact.popitem(last=False)
    assert keymap.stats(state)["evicted"] > 2 * keymap.capacity and ours <= 1.02 * theirs


def test_admission_is_a_repeatable_chance_at_each_sight():
    keymap, keys = ja.KeyMap(20_000, admit=0.25), encode(np.arange(10_000))
    once, _, state = keymap.insert(keymap.init(), keys)
    twice, _, state = keymap.insert(state, keys)
    together, fresh, _ = keymap.insert(keymap.init(), np.stack([keys, keys]))
    shares = [(ids >= 0).mean() for ids in (once, twice, together)]
    np.testing.assert_allclose(shares, [0.25, 0.4375, 0.4375], atol=0.02)
    assert_equal(keymap.insert(keymap.init(), keys)[0], once)
    assert_equal([together[1], fresh[0], fresh[1]], [together[0], together[0], i32([-1] * 10_000)])
    assert keymap.stats(state)["refused"] == 0


@pytest.mark.also_auto
def test_under_scan_and_vmap_on_any_back_end(backend):
    keymap, keys = ja.KeyMap(4), encode([[50, 9], [9, 3], [7, 8]])

    def step(state, keys):
        ids, _, state = keymap.insert(state, keys)
        return state, (ids, keymap.stats(state))

    state, (ids, stats) = jax.lax.scan(step, keymap.init(), keys)
    assert ids.tolist() == [[0, 1], [1, 2], [3, -1]] and stats["refused"].tolist() == [0, 0, 1]
    assert_equal(jax.vmap(keymap.find, (None, 1), 1)(state, keys), ids)
    ids, _, states = jax.vmap(keymap.insert, (None, 0))(keymap.init(), keys)
    assert ids.tolist() == [[0, 1]] * 3
    assert jax.vmap(keymap.find, (0, None))(states, encode(9)).tolist() == [1, 0, -1]
    assert keymap.insert(state, encode([]))[0].shape == (0,)


def test_a_donated_state_is_updated_in_place_and_another_is_kept():
    keymap = ja.KeyMap(1000, evict="lru")
    state = keymap.init()
    keymap.insert(state, encode([1]))
    assert_equal(state, keymap.init())
    assert sum(x.nbytes for x in state.values()) <= 32 * keymap.capacity
    compiled = insert.lower(keymap, state, encode([1])).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000
    address = state["slots"].unsafe_buffer_pointer()
    assert compiled(state, encode([1]))[2]["slots"].unsafe_buffer_pointer() == address


def test_totals_pass_32_bits():
    keymap = ja.KeyMap(1)
    state = keymap.init() | {"counters": np.uint32([0, 2**32 - 1, 0, 0, 0, 2**32 - 1, 0])}
    _, _, state = keymap.insert(state, encode([1, 2, 3]))
    assert keymap.stats(state)["refused"] == 2**32 + 1
    assert jax.jit(keymap.stats)(state)["refused"] == 2**31 - 1


@pytest.mark.parametrize("optimizer", [ja.optim.lazy_adam(0.1), ja.optim.lazy(optax.adagrad(0.1))])
def test_a_new_key_inherits_nothing_from_the_evicted_one(optimizer):
    keymap = ja.KeyMap(1, evict="lru")

    @functools.partial(jax.jit, donate_argnums=0)
    def step(run, keys):
        table, state, held = run
        ids, fresh, held = keymap.insert(held, keys)
        table, state = ja.optim.reset_rows(optimizer, table, state, (fresh, f32([[5, 6]])))
        before = jax.tree.leaves((table, state))
        grads = ja.sparse.grad(lambda table: (ja.embedding(table, ids) ** 2).sum())(table)
        updates, state = optimizer.update(grads, state, table)
        return (ja.optim.apply_updates(table, updates), state, held), [x for x in before if x.ndim]

    table = jnp.zeros((1, 2))
    run, first = step((table, optimizer.init(table), keymap.init()), encode(["a"]))
    run, again = step(run, encode(["a"]))
    _, evicting = step(run, encode(["b"]))
    assert_equal(evicting, first)
    assert not any((x == y).any() for x, y in zip(again, first, strict=True))


@pytest.mark.parametrize("name", ["slots", "keys", "stamps", "counters"])
def test_a_damaged_state_is_an_error_or_a_miss(rng, name):
    keymap, keys = ja.KeyMap(5000, evict="lru"), encode(np.arange(6000))
    ids, _, whole = jax.device_get(keymap.insert(keymap.init(), keys))
    for share, most in [(0.01, 2**32), (0.3, 5000), (1, 2**32), (1, 1)]:
        noise = rng.integers(0, most, whole[name].shape, "uint32")
        state = whole | {name: np.where(rng.random(noise.shape) < share, noise, whole[name])}
        with contextlib.suppress(*RUN_TIME_ERRORS):
            found = np.asarray(keymap.find(state, keys[1:]))
            assert ((found == ids[1:]) | (found == -1)).all()
        with contextlib.suppress(*RUN_TIME_ERRORS):
            given = np.asarray(keymap.insert(state, keys[4000:])[0])
            assert given.min() >= -1 and given.max() < keymap.capacity


def test_errors():
    keymap, keys = ja.KeyMap(4), encode([1])
    state, zeros = keymap.init(), jax.tree.map(jnp.zeros_like, keymap.init())
    for op, pattern, call in [
        ("KeyMap", "capacity", lambda: ja.KeyMap(0)),
        ("KeyMap", "capacity must be from 1 to", lambda: ja.KeyMap(2**31 - 1)),
        ("KeyMap", "evict", lambda: ja.KeyMap(1, evict="lfu")),
        ("KeyMap", "admit", lambda: ja.KeyMap(1, admit=0)),
        ("KeyMap.find", "encode", lambda: keymap.find(state, [1, 2])),
        ("KeyMap.insert", "dict", lambda: keymap.insert(keys, state)),
        ("KeyMap.insert", "capacity of 5.*migrate", lambda: ja.KeyMap(5).insert(state, keys)),
        ("KeyMap.migrate", "shrink", lambda: ja.KeyMap(3).migrate(state, keymap)),
        ("KeyMap.migrate", "damaged", lambda: keymap.migrate(zeros, keymap)),
    ]:
        with refused(op, pattern):
            call()
    with refused("KeyMap.find", "damaged", error=RUN_TIME_ERRORS):
        keymap.find(zeros, keys).block_until_ready()
    forgetful = keymap.insert(state, keys)[2] | {"counters": state["counters"]}
    with refused("KeyMap.insert", "damaged", error=RUN_TIME_ERRORS):
        jax.block_until_ready(keymap.insert(forgetful, encode([2])))
    with refused("KeyMap.find", "CPU device", "HostTables"):
        jax.jit(keymap.find).trace(state, keys).lower(lowering_platforms=("tpu",))


def unmixed(bits):
    """The key whose fmix64 is `bits`."""
    for factor in (0xC4CEB9FE1A85EC53, 0xFF51AFD7ED558CCD):
        bits = (bits ^ bits >> 33) * pow(factor, -1, 2**64) % 2**64
    return bits ^ bits >> 33


@pytest.mark.parametrize("capacity", [3000, 100_000])
def test_keys_that_all_start_at_one_slot_get_their_own_ids(capacity):
    colliding = np.uint64([unmixed(2**64 - 1 - i) for i in range(3000)]).view("int64").tolist()
    model = Model(ja.KeyMap(capacity, evict="lru"))
    model.insert(colliding)
    taken = np.asarray(model.state["slots"])[:, 2] != 2**32 - 1
    assert taken[-1] and taken[:2999].all()
    model.insert(list(range(100, 600)))
    model.check(absent=range(100))
