"""Many tables, and quantised ones.

A model is sum bags over tables of one width. One is MLPerf's DLRM, with each table capped at 1M
rows. The narrow ones are like most recommenders: dozens of tables, many small, with skewed ids.
With their larger batches, the temporaries pass 32 MiB, and so lie on new pages in every step.
As in `training.py`, calls go through several batches in turn.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_aclnn as ja

from . import inputs, peers, training
from .contenders import Contender, Contest
from .measure import Method, Row, peak_memory
from .operators import sum_by_position, take
from .training import CHECKED_STEPS, EPS, RATE

M = 1_000_000
BATCHES = 4

Features = list[Array]


class Model(NamedTuple):
    rows: tuple[int, ...]
    bag_sizes: tuple[int, ...]
    width: int
    batch: int

    @property
    def first_rows(self) -> list[int]:
        return np.cumsum([0, *self.rows]).tolist()

    def lookup(self) -> Callable[[Array, Any], Array]:
        """That of a `TableSet`, from the one stacked array and a list of ids."""
        names = [f"{number:03}" for number in range(len(self.rows))]
        tables = ja.TableSet(
            {
                name: ja.Table(count, self.width)
                for name, count in zip(names, self.rows, strict=True)
            },
            {name: ja.Feature(name, "sum") for name in names},
        )
        key = tables.key_of(names[0])
        return lambda table, ids: tables.concat(
            {key: table}, dict(zip(names, ids, strict=True)), names
        )

    def batches(self, spread: str) -> list[Features]:
        sizes = zip(self.rows, self.bag_sizes, strict=True)
        by_table = [inputs.ids((BATCHES, self.batch, size), rows, spread) for rows, size in sizes]
        return [list(batch) for batch in zip(*by_table, strict=True)]

    def new_table(self) -> Array:
        return inputs.values((sum(self.rows), self.width))

    def targets(self) -> Array:
        return inputs.values((self.batch, len(self.rows) * self.width), seed=1) + 3


_ROWS = (M, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, M, M, 405282, 10, 2209, 11938, 155, 4)
DLRM = Model(
    rows=(*_ROWS, 976, 14, M, M, M, 590152, 12973, 108, 36),
    bag_sizes=(3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1),
    width=128,
    batch=4096,
)


def narrow(count: int, width: int, batch: int, longest_bag: int) -> Model:
    rows = tuple(int(n) for n in np.geomspace(10, M, count))
    return Model(rows, tuple(1 + 3 * k % longest_bag for k in range(count)), width, batch)


def _step(model: Model) -> Any:
    optimizer, lookup = ja.optim.rowwise_adagrad(RATE, eps=EPS), model.lookup()

    def step(table: Array, state: Any, ids: Features, targets: Array) -> Any:
        value, grads = ja.sparse.value_and_grad(
            lambda table: training.squared_error(lookup(table, ids), targets)
        )(table)
        updates, state = optimizer.update(grads, state, table)
        return ja.optim.apply_updates(table, updates), state, value

    return optimizer.init, jax.jit(step, donate_argnums=(0, 1))


def _ours(model: Model, batches: list[Features], targets: Array) -> training.Trainer:
    init, step = _step(model)
    table, turns = model.new_table(), itertools.cycle(batches)
    state = init(table)

    def run() -> Array:
        nonlocal table, state
        table, state, loss = jax.block_until_ready(step(table, state, next(turns), targets))
        return loss

    return run, lambda: table


def _fbgemm(model: Model, batches: list[Features]) -> tuple[Callable[[], Any], Any]:
    """A lookup of the next batch, whose backward pass applies the update; and the stacked table."""
    torch = peers.load(peers.TORCH)
    module = training.table_batched(model.rows, model.width, rowwise=True)
    table = module.weights_host.detach().view(-1, model.width)
    table.copy_(inputs.as_tensor(model.new_table()))
    offsets = torch.tensor(np.cumsum([0, *np.repeat(model.bag_sizes, model.batch)]))
    turns = itertools.cycle(
        [torch.cat([inputs.as_tensor(ids).view(-1) for ids in batch]) for batch in batches]
    )
    return lambda: module(next(turns), offsets), table


def step(model: Model, spread: str) -> Contest:
    """Lookup, squared-error loss and row-wise Adagrad."""
    batches, targets = model.batches(spread), model.targets()
    checked = [np.stack(own[:CHECKED_STEPS]) for own in zip(*batches, strict=True)]
    named = [np.unique(ids, return_inverse=True) for ids in checked]
    touched = [first + rows for first, (rows, _) in zip(model.first_rows, named, strict=False)]

    def fbgemm() -> training.Trainer:
        forward, table = _fbgemm(model, batches)
        torch, wanted = peers.load(peers.TORCH), inputs.as_tensor(targets)

        def run() -> Any:
            loss = torch.nn.functional.mse_loss(forward(), wanted, reduction="sum")
            loss.backward()
            return loss.detach()

        return run, lambda: table

    def expected() -> Any:
        table, losses, rows = model.new_table(), [], []
        for own, (_, ids), wanted in zip(
            touched, named, jnp.split(targets, len(named), 1), strict=True
        ):
            task = training.Task(len(own), list(ids), wanted)
            loss, stepped = jax.jit(functools.partial(training.dense_steps, task))(table[own], ids)
            losses.append(jnp.stack(loss))
            rows.append(stepped)
        return list(sum(losses)), jnp.concatenate(rows)

    trainers = {(peers.OURS, "TableSet"): lambda: _ours(model, batches, targets)}
    if peers.installed(peers.FBGEMM):
        trainers[peers.FBGEMM, "TBE"] = fbgemm
    rows = np.concatenate(touched)
    return Contest([training.contender(*entry, rows) for entry in trainers.items()], expected)


def our_step(model: Model, spread: str) -> Callable[[], Any]:
    return _ours(model, model.batches(spread), model.targets())[0]


def lookup(model: Model, spread: str) -> Contest:
    batches, table = model.batches(spread), model.new_table()

    def by_hand(table: Array, ids: Features) -> Features:
        return [
            sum_by_position(table, own + n) for own, n in zip(ids, model.first_rows, strict=False)
        ]

    def in_jax(library: str, spelling: str, function: Callable[..., Any]) -> Contender:
        turns, jitted = itertools.cycle(batches), jax.jit(function)

        def call() -> Any:
            return jax.block_until_ready(jitted(table, next(turns)))

        return Contender(library, spelling, call, lambda: jnp.hstack(jax.tree.leaves(call())))

    # Plain JAX is spared the joining of its results.
    plain = functools.partial(in_jax, peers.JAX, "a gather for each position", by_hand)
    contenders = [in_jax(peers.OURS, "TableSet", model.lookup()), plain()]
    if peers.installed(peers.FBGEMM):
        forward = peers.load(peers.TORCH).no_grad()(_fbgemm(model, batches)[0])
        contenders.append(Contender(peers.FBGEMM, "TBE", forward, forward))
    return Contest(contenders, plain().first_result)


def making(rows: int, width: int, dtype: str) -> Callable[[Method], Row]:
    """The memory that `TableSet.init` takes, beside one draw of the same values under `jit`."""
    tables, key = ja.TableSet({"t": ja.Table(rows, width, dtype)}, {}), jax.random.key(0)

    @jax.jit
    def draw(key: Array) -> Array:
        return jax.random.normal(jax.random.split(key, 1)[0], (rows, width), dtype) * width**-0.5

    def contender(library: str, make: Callable[[Array], Any]) -> Contender:
        def call() -> Any:
            result = jax.block_until_ready(*jax.tree.leaves(make(key)))
            time.sleep(0.5)  # XLA frees its temporaries after that, and must not do so in our turn.
            return result

        return Contender(library, "default", call, lambda: call()[::1000])

    def case(_: Method) -> Row:
        contenders = [contender(peers.OURS, tables.init), contender(peers.JAX, draw)]
        return peak_memory(Contest(contenders, contenders[1].first_result))

    return case


def compile_time(
    count: int, ragged_length: Callable[[int], int] | None = None
) -> Callable[[Method], Row]:
    """From tracing to an executable, for a step on `count` tables.

    Their ids are dense, with DLRM's sizes of bag, or ragged, with a length for each table's number.
    """

    def case(_: Method) -> Row:
        sizes = tuple(itertools.islice(itertools.cycle(DLRM.bag_sizes), count))
        model = Model(tuple(1000 + number for number in range(count)), sizes, 64, DLRM.batch)
        integers = functools.partial(jax.ShapeDtypeStruct, dtype="int32")
        ids: list[Any] = [integers((model.batch, size)) for size in sizes]
        if ragged_length:
            ids = [
                ja.Ragged(integers((ragged_length(i),)), integers((model.batch + 1,)))
                for i in range(count)
            ]
        (init, step), table = _step(model), model.new_table()
        arguments = (
            table,
            init(table),
            ids,
            jax.ShapeDtypeStruct((model.batch, count * model.width), "float32"),
        )
        start = time.perf_counter()
        step.lower(*arguments).compile()
        return {"kind": "compile", "seconds": time.perf_counter() - start}

    return case


def quantized_bags(rows: int, width: int, bits: int, bags: int, size: int) -> Contest:
    """Sums. Our own float32 bags, on the values that the codes stand for, are reported apart."""
    packed = ja.quantize(inputs.values((rows, width)), bits)
    packed, values = jax.tree.map(inputs.on_device, packed), packed.dequantize()
    ids = inputs.ids((bags, size), rows)

    def in_jax(library: str, function: Callable[..., Array], table: Any) -> Contender:
        jitted = jax.jit(function)

        def call() -> Array:
            return jitted(table, ids).block_until_ready()

        return Contender(library, "default", call, call)

    def by_hand(table: ja.QuantizedTable, ids: Array) -> Array:
        rows = ja.QuantizedTable(take(table.data, ids), bits)
        return rows.dequantize().sum(1)

    ours = functools.partial(ja.embedding_bag, mode="sum")
    contenders = [
        in_jax(peers.OURS, ours, packed),
        in_jax(peers.UNQUANTIZED, ours, values),
        in_jax(peers.JAX, by_hand, packed),
    ]
    if torch := peers.load(peers.TORCH):
        name = f"embedding_bag_{'byte' if bits == 8 else '4bit'}_rowwise_offsets"
        for dtype in (torch.int64, torch.int32):
            call = functools.partial(
                getattr(torch.ops.quantized, name),
                torch.from_dlpack(packed.data),
                torch.from_dlpack(ids).view(-1).to(dtype),
                torch.arange(bags + 1, dtype=dtype) * size,
                include_last_offset=True,
            )
            contenders.append(Contender(peers.TORCH, f"{dtype} ids", call, call))
    return Contest(contenders, lambda: values[ids].sum(1))
