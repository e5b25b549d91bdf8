"""The work on the host around a `TableSet`: converting columns, and migrating a checkpoint."""

from typing import Any

import jax
import numpy as np

import jax_aclnn as ja

from . import measure, peers
from .contenders import Contender, Contest
from .measure import Method, Row


def from_lists(count: int, longest: int, dtype: str) -> Contest:
    """An Arrow column. The peer only copies its values, which no conversion can beat."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.integers(0, longest + 1, count)], dtype="int32")
    values = rng.integers(0, 1_000_000, offsets[-1], dtype)
    column = pa.ListArray.from_arrays(offsets, values)

    def convert() -> np.ndarray:
        return ja.Ragged.from_lists(column).ids

    contenders = [
        Contender(peers.OURS, "from_lists", convert, convert),
        Contender(peers.COPY, "copy", values.copy, values.copy),
    ]
    return Contest(contenders, lambda: values)


def migrate(_: Method) -> Row:
    """Parameters and Adam's state, when one table grows and another is renamed."""
    optimizer = ja.optim.lazy_adam(0.1)
    old = ja.TableSet({"a": ja.Table(1_000_000, 32), "b": ja.Table(1000, 32)}, {})
    new = ja.TableSet({"a": ja.Table(1_100_000, 32), "B": ja.Table(1000, 32)}, {})
    tree, like = (
        (params := each.init(jax.random.key(0)), optimizer.init(params)) for each in (old, new)
    )

    def run() -> object:
        return jax.block_until_ready(new.migrate(tree, old, like=like, renamed={"b": "B"}))

    def first_rows() -> np.ndarray:
        return new.unpack(run()[0])["a"][:1000]

    expected = old.unpack(tree[0])["a"][:1000]
    return measure.peak_memory(
        Contest([Contender(peers.OURS, "migrate", run, first_rows)], lambda: expected)
    )


def tenfold_tables(count: int, method: Method) -> Row:
    """`migrate` of tables that each grow by a row."""

    def contest(count: int) -> Contest:
        names = [f"{i:05}" for i in range(count)]
        old, new = (ja.TableSet(dict.fromkeys(names, ja.Table(n, 8)), {}) for n in (9, 10))
        tree, like = old.init(jax.random.key(0)), new.init(jax.random.key(1))

        def run() -> Any:
            return jax.block_until_ready(new.migrate(tree, old, like=like))

        def kept_rows() -> np.ndarray:
            return np.asarray(run()[new.key_of("00000")]).reshape(count, 10, 8)[:, :9]

        expected = np.asarray(tree[old.key_of("00000")]).reshape(count, 9, 8)
        return Contest([Contender(peers.OURS, "migrate", run, kept_rows)], lambda: expected)

    return measure.growth(contest(count), contest(10 * count), method)
