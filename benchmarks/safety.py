"""What the safe defaults cost: `ja.guard` around a step, and "pad" in place of "raise"."""

import dataclasses
import functools
import itertools
import signal
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_aclnn as ja

from . import inputs, measure, tables, training
from .measure import Method, Row

M = 1_000_000
BATCHES = 8


@dataclasses.dataclass
class Training:
    """`step(model, batch)` donates the model, and returns the new one and the loss."""

    step: Any
    model: Any
    batches: list[Any]

    def run(self, step: Any, reads_each_loss: bool) -> None:
        for batch in self.batches:
            self.model, loss = step(self.model, batch)
            if reads_each_loss:
                loss.block_until_ready()
        jax.block_until_ready(self.model)


def _stepped(optimizer: Any, params: Any, state: Any, loss: Callable[[Any], Array]) -> Any:
    value, grads = ja.sparse.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state, params)
    return (ja.optim.apply_updates(params, updates), state), value


def _on_one_array(
    optimizer: Any, lookup: Any, table: Array, batches: list[Any], targets: Array
) -> Training:
    @functools.partial(jax.jit, donate_argnums=0)
    def step(model: Any, batch: Any) -> Any:
        ids, wanted = batch
        return _stepped(optimizer, *model, lambda t: training.squared_error(lookup(t, ids), wanted))

    return Training(step, (table, optimizer.init(table)), [(ids, targets) for ids in batches])


def one_table(*batch: int) -> Training:
    """Adagrad on single ids, or row-wise Adagrad on bags."""
    bags = ja.optim.rowwise_adagrad(training.RATE), ja.embedding_bag
    optimizer, lookup = bags if len(batch) > 1 else (ja.optim.adagrad(training.RATE), ja.embedding)
    batches, targets = list(inputs.ids((BATCHES, *batch), M)), inputs.values((batch[0], 64))
    return _on_one_array(optimizer, lookup, inputs.values((M, 64)), batches, targets)


def many_tables(*sizes: int) -> Training:
    model, optimizer = tables.narrow(*sizes), ja.optim.rowwise_adagrad(training.RATE)
    batches = model.batches("zipf") * (BATCHES // tables.BATCHES)
    return _on_one_array(optimizer, model.lookup(), model.new_table(), batches, model.targets())


def with_a_key_map(batch: int) -> Training:
    """Users come from a map that evicts, and their items are plain ids in bags."""
    features = {"user": ja.Feature("user", out_of_range="pad"), "items": ja.Feature("item")}
    both = ja.TableSet(dict.fromkeys(["user", "item"], ja.Table(M // 4, 32)), features)
    keymap, optimizer = ja.KeyMap(M // 4, evict="lru"), ja.optim.rowwise_adagrad(training.RATE)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(model: Any, batch: Any) -> Any:
        (params, state, known), (users, items, key) = model, batch
        ids, fresh, known = keymap.insert(known, users)
        rows = both.init_rows(key, {"user": fresh})
        trained, loss = _stepped(
            optimizer,
            *ja.optim.reset_rows(optimizer, params, state, rows),
            lambda params: both.concat(params, {"user": ids, "items": items}, list(features)).var(),
        )
        return (*trained, known), loss

    users = ja.keys.from_ids(inputs.ids((BATCHES, batch), M))
    keys = jax.random.split(jax.random.key(1), BATCHES)
    batches = list(zip(users, inputs.ids((BATCHES, batch, 4), M // 4), keys, strict=True))
    params = both.init(jax.random.key(0))
    return Training(step, (params, optimizer.init(params), keymap.init()), batches)


def guarding(build: Callable[[], Training], reads_each_loss: bool, method: Method) -> Row:
    """Both loops train one model, so neither has better pages."""
    own = build()
    steps = own.step, ja.guard(own.step)
    loops = [functools.partial(own.run, step, reads_each_loss) for step in steps]
    return measure.added_cost(*loops, method, repeats=BATCHES)


def padding(op: Any, table: tuple[int, ...], ids: tuple[int, ...], method: Method) -> Row:
    """With "pad", a quarter of the ids are -1. With "raise", those are 0."""
    values, drawn = inputs.values(table), inputs.ids(ids, table[0])
    is_padding = inputs.values(ids) < -0.5

    def call(mode: str, filler: int) -> Callable[[], Any]:
        own = jnp.where(is_padding, filler, drawn)
        jitted = jax.jit(functools.partial(op, out_of_range=mode))
        return lambda: jitted(values, own).block_until_ready()

    return measure.added_cost(call("raise", 0), call("pad", -1), method)


def interrupts(count: int, _: Method) -> Row:
    """Presses Ctrl-C at random moments of a loop, and counts how often the model is still whole."""
    own, rng = one_table(16_384), np.random.default_rng(0)
    start, whole = own.model, {}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for name, step in {"unguarded": own.step, "guarded": ja.guard(own.step)}.items():
        model, whole[name] = step(jax.tree.map(jnp.copy, start), own.batches[0])[0], 0
        for delay in rng.uniform(0.005, 0.05, count):
            press = threading.get_ident(), signal.SIGINT
            try:
                threading.Timer(delay, signal.pthread_kill, press).start()
                for batch in itertools.cycle(own.batches):
                    model, _loss = step(model, batch)
            except KeyboardInterrupt:
                pass
            if any(x.is_deleted() for x in jax.tree.leaves(model)):
                model = jax.tree.map(jnp.copy, start)
            else:
                whole[name] += 1
            jax.block_until_ready(model)
    return {"kind": "interrupts", "count": count, "whole": whole}


def _gather(x: Array, ids: Array, out_of_range: Any) -> Array:
    return ja.gather(x, 1, ids, out_of_range=out_of_range)


_STEPS = {
    "Adagrad step, 16,384 ids": functools.partial(one_table, 16_384),
    "row-wise step, 4,096 bags of 40": functools.partial(one_table, 4096, 40),
    "step on 26 tables of width 16": functools.partial(many_tables, 26, 16, 4096, 1),
    "step on 40 tables of width 32": functools.partial(many_tables, 40, 32, 2048, 10),
    "step with a KeyMap, 4,096 users": functools.partial(with_a_key_map, 4096),
}
_LOOKUPS: dict[str, tuple[Any, ...]] = {
    "embedding 1M x 64": (ja.embedding, (M, 64), (65_536,)),
    "embedding 10,000 x 4": (ja.embedding, (10_000, 4), (M,)),
    "bags of 40, 1M x 64": (ja.embedding_bag, (M, 64), (4096, 40)),
    "bags of 40, 10,000 x 16": (ja.embedding_bag, (10_000, 16), (4096, 40)),
    "gather 1000 x 1000": (_gather, (1000, 1000), (1000, 1000)),
}
CASES = {
    **{
        f"guard, {name}{suffix}": functools.partial(guarding, build, reads)
        for name, build in _STEPS.items()
        for suffix, reads in {"": False, ", reading each loss": True}.items()
    },
    **{f"pad, {name}": functools.partial(padding, *args) for name, args in _LOOKUPS.items()},
    "100 interrupts of a donated loop": functools.partial(interrupts, 100),
}
