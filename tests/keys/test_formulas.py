"""`ja.keys`, against the xxhash package."""

import uuid
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xxhash

import jax_aclnn as ja
from helpers import assert_close, assert_equal, i32, refused
from ops.conftest import strict_promotion  # noqa: F401
from tables.test_columns import LIST_COLUMNS

MISSING = 2**64 - 1
UUID = uuid.UUID(int=0xABCD << 100)  # Its bytes end in zeros.
TIMES = np.array([1, 2], "datetime64[ns]")


def words(bits):
    return np.array([[x % 2**32, x // 2**32] for x in bits], "uint32").reshape(-1, 2)


def key_of(item):
    if isinstance(item, str | bytes):
        return xxhash.xxh3_64(item.encode() if isinstance(item, str) else item).intdigest()
    return MISSING if item is None else item % 2**64


def xxh32(seed, *keys):
    return xxhash.xxh32(b"".join(key.to_bytes(8, "little") for key in keys), seed).intdigest()


COLUMNS = {
    "list": list,
    "objects": lambda items: np.array(items, object),
    "pandas": lambda items: pd.Series(pd.array(items), index=range(7, 7 + len(items))),
    "pandas, objects": lambda items: pd.Series(items, dtype=object),
    "pandas, categorical": lambda items: pd.Series(pd.array(items)).astype("category"),
    "pandas, index": lambda items: pd.Index(pd.array(items)),
    "pandas on Arrow": lambda items: pa.array(items).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow": pa.array,
    "Arrow, sliced": lambda items: pa.array(items + items)[len(items) :],
    "Arrow, chunked": lambda items: pa.chunked_array([(x := pa.array(items))[:1], x[1:]]),
    "Arrow, dictionary": lambda items: pa.array(items).dictionary_encode("encode"),
    "Arrow, chunked dictionaries": lambda items: pa.chunked_array(
        [(x := pa.array(items))[:1].dictionary_encode(), x[1:].dictionary_encode()]
    ),
    "Arrow, run-end encoded": lambda items: pc.run_end_encode(pa.array(items[:1] + items))[1:],
    "Arrow scalars": lambda items: list(pa.array(items)),
    "polars": pl.Series,
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize(
    "items",
    [
        [2**62 + 1, None, -2, 0, 2**62 + 1],
        ["a", None, "", "naïve 日本", "a\0"],
        [b"a", None, b"\xff\0"],
        ["1", "x" * 300],
        [None, None],
    ],
    ids=["integers", "strings", "bytes", "no nulls", "only nulls"],
)
def test_any_column_gives_the_same_keys(kind, items):
    assert_equal(ja.keys.encode(COLUMNS[kind](items)), words(map(key_of, items)))


@pytest.mark.parametrize(
    ("column", "items"),
    [
        ([2**64 - 2, -(2**63), 4, np.int8(-3), float("nan")], [-2, 2**63, 4, -3, None]),
        ([jnp.array(3), np.array(4), True], [3, 4, 1]),
        ([memoryview(b"ab"), memoryview(bytearray(b"cxd"))[::2]], [b"ab", b"cd"]),
        (pl.Series([2**63 + 5, None, -2], dtype=pl.Int128), [2**63 + 5, None, -2]),
        (pd.Series(["a", None], dtype=pd.ArrowDtype(pa.string_view())), ["a", None]),
        (pd.Series(["a", None], dtype="string[python]"), ["a", None]),
        ([UUID, None, UUID.bytes], [UUID.bytes, None, UUID.bytes]),
        (pa.array([UUID.bytes, None], pa.uuid()), [UUID.bytes, None]),
        (pl.Series([UUID], dtype=pl.Object), [UUID.bytes]),
        (np.array([UUID.bytes], "V16"), [UUID.bytes]),
        (list(np.array([UUID.bytes], "V16")), [UUID.bytes]),
        ([Decimal(-7), Decimal("1e3"), None], [-7, 1000, None]),
        (pa.array([Decimal(-7), None], pa.decimal32(9)), [-7, None]),
        (pl.Series([2**63 + 5, None], dtype=pl.Decimal(38, 0)), [2**63 + 5, None]),
        (np.uint64([2**63 + 11]), [2**63 + 11]),
        (np.array([-3, 4], ">i2"), [-3, 4]),
        (np.array(["a", "bc"]), ["a", "bc"]),
        (np.ma.masked_equal([5, 6], 6), [5, None]),
        (jnp.array([-3, 4]), [-3, 4]),
        (pl.Series(["b", None, "a"], dtype=pl.Categorical), ["b", None, "a"]),
        (pd.Series(["b", np.nan]), ["b", None]),
        (["a", "b"] * 9, ["a", "b"] * 9),
        ([bytearray(b"ab"), bytearray(b"cd")], [b"ab", b"cd"]),
        (pa.array(["a", None], pa.string_view()), ["a", None]),
        (
            pl.Series(["a", None], dtype=pl.Categorical).to_arrow(
                compat_level=pl.CompatLevel.newest()
            ),
            ["a", None],
        ),
        (range(2), [0, 1]),
        ([], []),
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_forms(column, items):
    assert_equal(ja.keys.encode(column), words(map(key_of, items)))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, None])
def test_the_shape_is_kept(frame):
    rows = [[2**62 + 1, "a"], [3, None]]
    given = frame({"id": [2**62 + 1, 3], "name": ["a", None]}) if frame else rows
    assert_equal(ja.keys.encode(given), np.stack([words(map(key_of, row)) for row in rows]))
    assert_equal(ja.keys.encode([given, given])[1], ja.keys.encode(given))
    assert_equal(ja.keys.encode("abc"), words([key_of("abc")])[0])


def test_lists_of_a_fixed_size_are_an_axis():
    rows = [[2**62 + 1, None], None, [3, 4]]
    expected = words([2**62 + 1, MISSING, MISSING, MISSING, 3, 4]).reshape(3, 2, 2)
    arrow = pa.array([[0, 0], *rows], pa.list_(pa.int64(), 2))[1:]
    polars = pl.Series(rows, dtype=pl.Array(pl.Int64, 2))
    for column in (arrow, pa.chunked_array([arrow[:1], arrow[1:]]), polars):
        assert_equal(ja.keys.encode(column), expected)


@pytest.mark.parametrize(
    ("column", "pattern"),
    [
        ([1, 2.0], "2.0.*nullable"),
        (["a", np.float32(2)], "2.0"),
        (pd.Series([2, None]), "float64.*nullable"),
        (pa.array([1.5]), "float64"),
        (np.array(["2020"], "datetime64[D]"), "datetime"),
        ([2**64], "64 bits"),
        (pl.Series([2**64], dtype=pl.Int128), "64 bits"),
        ([Decimal("1e999999999")], "64 bits"),
        (pa.array([Decimal("1.50")]), "1.50"),
        ([7, None, "7"], "mix of integers and strings, such as 7 and '7'"),
        (pd.Series(["7", 7]), "mix"),
        (pd.Series(["7", 7], dtype="category"), "mix"),
        ([np.array([7]), np.array(["7"])], "mix"),
        ([[1, 7], [2, b"7"]], "mix"),
        (list(TIMES), "datetime64"),
        (list(TIMES - TIMES), "timedelta64"),
        ([np.array(TIMES[0])], "datetime64"),
        ([[1, 2], TIMES], "datetime64"),
        (list(pa.array(TIMES)), "1970"),
        (pd.Series(pd.period_range("2020", periods=2)), "Period"),
        (pa.array(pd.period_range("2020", periods=2).array), "Period"),
        (np.zeros(1, "i4,i4"), "f0"),
        (np.zeros(1, jnp.bfloat16), "bfloat16"),
        ([["a"], ["b", "c"]], "from_lists"),
        (pl.Series([[1], [2, 3]]), "from_lists"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_is_not_a_key_is_refused(column, pattern):
    with refused("keys.encode", pattern):
        ja.keys.encode(column)


def test_a_masked_entry_is_a_null_wherever_it_lies():
    masked, expected = np.ma.masked_equal([[1, 2]], 2), words([1, MISSING])
    for column in (masked, list(masked)):
        assert_equal(ja.keys.encode(column)[0], expected)
        assert_equal(ja.Ragged.from_lists(column, keys=True).ids, expected)
        with refused("Ragged.from_lists", "a null at position 1"):
            ja.Ragged.from_lists(column)
        with refused("Ragged.from_lists", "no nulls"):
            ja.Ragged.from_lists([[1, 2]], weights=column)


def test_bad_arguments():
    keys = ja.keys.encode([1, 2, 3])
    for op, pattern, call in [
        ("keys.encode", "from_ids", lambda: jax.jit(ja.keys.encode)(3)),
        ("keys.hash", "uint32.*encode", lambda: ja.keys.hash(np.int64([[1, 2]]), 5)),
        ("keys.hash", "uint32.*encode", lambda: ja.keys.hash(["a"], 5)),
        ("keys.hash", "rows", lambda: ja.keys.hash(keys, 0)),
        ("keys.hash", "rows", lambda: ja.keys.hash(keys, 2**31 + 1)),
        ("keys.hash", "seed", lambda: ja.keys.hash(keys, 5, seed=2**32)),
        ("keys.hash", "seed", lambda: ja.keys.hash(keys, 5, seed=0.5)),
        ("keys.combine", "broadcast", lambda: ja.keys.combine(keys, keys[:2])),
        ("keys.combine", "broadcast", ja.keys.combine),
        ("keys.from_ids", "integer", lambda: ja.keys.from_ids(jnp.ones(2))),
    ]:
        with refused(op, pattern):
            call()


@pytest.fixture
def bits(rng):
    return [0, 7, 2**32 - 1, 2**64 - 2**32, *rng.integers(0, MISSING, 50, "uint64").tolist()]


@pytest.mark.parametrize(("rows", "seed"), [(1, 0), (1000, 1), (2**31, 2**32 - 1)])
def test_hash(backend, bits, rows, seed):
    ids = jax.jit(lambda keys: ja.keys.hash(keys, rows, seed=seed))(words([*bits, MISSING]))
    assert_equal(ids, i32([*(xxh32(seed, key) % rows for key in bits), -1]))


def test_seeds_broadcast_and_map(bits):
    expected = i32([[xxh32(seed, key) % 97 for seed in range(3)] for key in bits])
    assert_equal(ja.keys.hash(words(bits)[:, None], 97, seed=[0, 1, 2]), expected)
    mapped = jax.vmap(lambda seed: ja.keys.hash(words(bits), 97, seed=seed), out_axes=1)
    assert_equal(mapped(jnp.arange(3)), expected)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_combine(backend, bits, count):
    columns = [[*bits[i:], *bits[:i], MISSING if i == count - 1 else 5] for i in range(count)]
    tuples = list(zip(*columns, strict=True))[:-1]
    expected = [*(xxh32(0, *keys) + 2**32 * xxh32(1, *keys) for keys in tuples), MISSING]
    assert_equal(jax.jit(ja.keys.combine)(*map(words, columns)), words(expected))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_from_ids_gives_the_keys_of_encode(dtype):
    ids = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max - 1, 0, 7], dtype)
    expected = words(map(key_of, ids.tolist()))
    assert_equal(ja.keys.from_ids(ids), expected)
    with jax.enable_x64("64" in dtype):
        assert_equal(jax.jit(ja.keys.from_ids)(ids), expected)


@pytest.mark.parametrize("kind", LIST_COLUMNS)
def test_lists_of_strings_reach_a_table_set(kind):
    column = LIST_COLUMNS[kind]([["a", None, "b"], None, [], ["a"]])
    tags = ja.Ragged.from_lists(column, keys=True, size=5)
    assert_equal(tags.ids, words(map(key_of, ["a", None, "b", "a", None])))
    assert ja.Ragged.from_lists(column, keys=True, shards=2).ids.shape == (2, 3, 2)
    tables = ja.TableSet({"t": ja.Table(9, 1)}, {"tags": ja.Feature("t", out_of_range="pad")})
    params = tables.pack({"t": np.arange(9.0, dtype="float32")[:, None]})
    a, b = (xxh32(0, key_of(tag)) % 9 for tag in "ab")
    pooled = tables.lookup(params, {"tags": tags.with_ids(ja.keys.hash(tags.ids, 9))})
    assert_close(pooled["tags"][:, 0], np.float32([(a + b) / 2, 0, 0, a]))
    with refused("TableSet.lookup", "feature 'tags'", "Hash or map its keys"):
        tables.lookup(params, {"tags": tags})


def test_nested_lists_of_any_kind_keep_their_shape():
    block = np.arange(12).reshape(2, 3, 2)
    forms = [block.tolist(), list(block), [list(x) for x in block], [block[0].tolist(), block[1]]]
    for column in [*forms, list(jnp.asarray(block)), list(pa.array(block.tolist()))]:
        assert_equal(ja.keys.encode(column), words(range(12)).reshape(2, 3, 2, 2))
    assert ja.keys.encode([[], []]).shape == (2, 0, 2)
    endless = []
    endless.append(endless)
    with refused("keys.encode", "lists"):
        ja.keys.encode(endless)


def test_lists_take_and_refuse_the_same_keys():
    wide = pl.Series([[2**63 + 5], None, [1]], dtype=pl.List(pl.Int128))
    assert_equal(ja.Ragged.from_lists(wide, keys=True).ids, words([2**63 + 5, 1]))
    for column, pattern in [([[7], ["7"]], "mix"), ([[1], TIMES], "datetime64")]:
        with refused("Ragged.from_lists", pattern):
            ja.Ragged.from_lists(column, keys=True)
