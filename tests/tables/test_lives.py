"""Random lives of a model, which must agree with a plain one in NumPy after every event."""

import copy
import dataclasses
import functools
import os

import jax
import numpy as np
import optax
import pytest

import jax_aclnn as ja

from . import recipe
from .plain_model import RATE, STATES, PlainModel, PlainTable, rule_of

# For a longer search: LIVES=100 pytest tests/tables/test_lives.py
LIVES = int(os.environ.get("LIVES", 3))
GROUPS = [*STATES, "lazy_adam2", "ftrl2"]
BATCH, TARGET = 3, 3.0


def optimizer_for(tables):
    parts = {g: getattr(ja.optim, rule_of(g))(RATE) for g in tables.labels.values()}
    return optax.partition(parts, tables.labels)


@jax.jit(static_argnums=0)
def start(tables):
    params = tables.init(jax.random.key(len(tables.tables)))
    return params, optimizer_for(tables).init(params)


def by_table(tables, params):
    return jax.device_get(jax.jit(ja.TableSet.unpack, static_argnums=0)(tables, params))


def fresh_tables(tables):
    weights = by_table(tables, start(tables)[0])
    return {name: PlainTable.of(x.group, weights[name]) for name, x in tables.tables.items()}


@functools.cache
def guarded_step():
    def step(tables, params, state, batch):
        def loss(params):
            return sum(((x - TARGET) ** 2).sum() for x in tables.lookup(params, batch).values()) / 2

        updates, state = optimizer_for(tables).update(ja.sparse.grad(loss)(params), state, params)
        return ja.optim.apply_updates(params, updates), state

    return ja.guard(jax.jit(step, static_argnums=0, donate_argnums=(1, 2)))


@jax.jit(static_argnums=(0, 1), donate_argnums=2)
def reset(tables, name, arrays, key, ids):
    rows = tables.init_rows(key, {name: ids})
    return ja.optim.reset_rows(optimizer_for(tables), *arrays, rows), rows[tables.key_of(name)][1]


class Life:
    def __init__(self, rng, manager):
        self.rng, self.manager, self.saves = rng, manager, 0
        sizes = {"user": (4, 2), "item": (6, 2), "tag": (3, 3), "unread": (2, 2)}
        groups = [self.one_of(GROUPS) for _ in range(2)]
        self.tables = ja.TableSet(
            {name: ja.Table(*size, group=self.one_of(groups)) for name, size in sizes.items()},
            {name: ja.Feature(name, out_of_range="pad") for name in ("user", "item", "tag")},
        )
        self.arrays = start(self.tables)
        self.plain = PlainModel(
            fresh_tables(self.tables), dict.fromkeys(self.tables.labels.values(), 0)
        )
        self.keymap = ja.KeyMap(4, evict="lru")
        self.known, self.owners = self.keymap.init(), {}  # `owners` has the key of each id.
        self.save()

    def one_of(self, choices):
        return list(choices)[self.rng.integers(len(choices))]

    def table_of(self, feature):
        return self.tables.features[feature].table

    def batch(self, features):
        rows = {name: self.tables.tables[self.table_of(name)].rows for name in features}
        return {name: self.rng.integers(-1, n, (BATCH, 2), "int32") for name, n in rows.items()}

    def train(self, features=("user", "item", "tag")):
        batch = self.batch(features)
        self.arrays = guarded_step()(self.tables.select(*features), *self.arrays, batch)
        self.plain.train([(self.table_of(name), x) for name, x in batch.items()], TARGET)

    def train_a_tower(self):
        self.train([self.one_of(self.tables.features)])

    def meet_a_bad_batch(self):
        batch, name = self.batch(self.tables.features), self.one_of(self.tables.features)
        batch[name][1, 1] = self.one_of([-2, self.tables.tables[self.table_of(name)].rows])
        with pytest.raises(ValueError, match=f"index {batch[name][1, 1]} .*'{name}'"):
            guarded_step()(self.tables, *self.arrays, batch)

    def reset(self, feature=None, ids=None):
        name = self.table_of(feature or self.one_of(self.tables.features))
        table, key = self.plain.tables[name], jax.random.key(self.rng.integers(99))
        if ids is None:
            ids = self.rng.choice(np.arange(-1, len(table.weights), dtype="int32"), BATCH, False)
        self.arrays, values = reset(self.tables, name, self.arrays, key, ids)
        table.put(ids[ids >= 0], PlainTable.of(table.group, np.asarray(values)[ids >= 0]))

    def meet_users(self):
        """There are more than the map holds, so some take the row of another."""
        keys = self.rng.choice(12, BATCH, replace=False).tolist()
        ids, fresh, self.known = self.keymap.insert(self.known, ja.keys.encode(keys))
        for key, own, new in zip(keys, ids.tolist(), fresh.tolist(), strict=True):
            assert own >= 0 and new == (-1 if self.owners.get(own) == key else own)
            self.owners[own] = key
        found = self.keymap.find(self.known, ja.keys.encode(list(range(12)))).tolist()
        assert {own: key for key, own in enumerate(found) if own >= 0} == self.owners
        self.reset("user", np.asarray(fresh))

    def save(self):
        self.saves += 1
        recipe.save(self.manager, self.saves, self.tables, (self.arrays, self.known))
        self.saved = copy.deepcopy((self.tables, self.plain, self.owners))

    def resume(self, change=lambda tables: (tables, {})):
        old, plain, self.owners = copy.deepcopy(self.saved)
        self.tables, renamed = change(old)
        self.arrays, self.known = recipe.resume(
            self.manager, self.tables, lambda tables: (start(tables), self.keymap.init()), renamed
        )
        self.plain = plain.moved_to(fresh_tables(self.tables), renamed)

    def change_the_set(self):
        self.save()
        self.resume(self.changed)

    def changed(self, old):
        tables, renamed = {}, {}
        read = {feature.table for feature in old.features.values()}
        for name, table in old.tables.items():
            renames, grows, moves, drops = self.rng.random(4) < [0.3, 0.3, 0.5, 0.3]
            renamed[name] = self.one_of("az") + name if renames else name
            if drops and name not in read:
                renamed[name] = None
                continue
            group = self.one_of(GROUPS) if moves else table.group
            tables[renamed[name]] = dataclasses.replace(
                table, rows=table.rows + int(grows), group=group
            )
        if self.rng.random() < 0.5:
            tables[f"new{self.saves}"] = ja.Table(2, 2, group=self.one_of(GROUPS))
        features = {
            k: dataclasses.replace(x, table=renamed[x.table]) for k, x in old.features.items()
        }
        return ja.TableSet(tables, features, row_multiple=self.one_of([1, 4])), renamed

    def serve(self):
        batch, queries = self.batch(self.tables.features), self.rng.normal(size=(2, 2))

        @jax.jit
        def served(params):
            pooled = self.tables.lookup(jax.tree.map(ja.quantize, params), batch)
            items = self.tables.view(params, self.table_of("item"))
            return pooled, ja.top_k_rows(items, np.float32(queries), 3)[0]

        pooled, best = served(self.arrays[0])
        for name, bags in batch.items():
            np.testing.assert_allclose(
                pooled[name], self.plain.means(self.table_of(name), bags), atol=0.02
            )
        scores = queries @ self.plain.tables[self.table_of("item")].weights.T
        np.testing.assert_allclose(best, -np.sort(-scores)[:, :3], atol=1e-3)


EVENTS = [
    *["train_a_tower", "meet_a_bad_batch", "reset", "save", "resume", "serve"],
    *["train", "meet_users", "change_the_set"] * 2,
]


@pytest.mark.parametrize("seed", range(LIVES))
def test_a_life(seed, tmp_path):
    rng, history = np.random.default_rng(seed), []
    with recipe.open_manager(tmp_path) as manager:
        life = Life(rng, manager)
        for event in rng.permutation(EVENTS):
            # A step after each event shows in the weights what the event did to the state.
            for each in (str(event), "train"):
                history.append(each)
                getattr(life, each)()
                for name, got in by_table(life.tables, life.arrays[0]).items():
                    expected, story = life.plain.tables[name].weights, f"{name} after {history}"
                    np.testing.assert_allclose(got, expected, atol=2e-4, err_msg=story)
