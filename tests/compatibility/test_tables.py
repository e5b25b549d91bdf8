"""The stored layouts of format 1, in files that are never written again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import jax_aclnn as ja
from helpers import assert_close, assert_equal, f32, i32

STORED = Path(__file__).with_name("6afa7b9")

# Python sorts "Z" before "a10", and that before "a9".
TABLES = {
    "a9": f32([[1, 2]]),
    "narrow": f32([[3], [4]]),
    "a10": f32([[5, 6], [7, 8]]),
    "half": np.float16([[9, 10]]),
    "Z": f32([[11, 12]]),
}
TABLE_SET = ja.TableSet(
    {name: ja.Table(*x.shape, x.dtype) for name, x in TABLES.items()},
    {"x": ja.Feature("a10", "sum")},
    row_multiple=3,
    format=1,
)
VALUES = f32([[0, 1, 2, 15], [-3, 4.5, 0, -0.5], [2, 2, 2, 2]])


def load(name):
    with np.load(STORED / name) as arrays:
        return dict(arrays)


def test_stacked_parameters():
    params = load("stacked.npz")
    assert params["float32x2"].tolist() == [[11, 12], [5, 6], [7, 8], [1, 2], [0, 0], [0, 0]]
    assert_equal(TABLE_SET.unpack(params), TABLES)
    assert_equal(TABLE_SET.pack(TABLES), params)


def test_a_pickled_table_set():
    tables = pickle.loads((STORED / "table_set.pickle").read_bytes())
    assert tables == TABLE_SET
    assert tables.lookup(load("stacked.npz"), {"x": i32([[0, 1]])})["x"].tolist() == [[12, 14]]


def test_a_pickled_table_set_migrates_its_parameters():
    old = pickle.loads((STORED / "table_set.pickle").read_bytes())
    assert ja.TableSet.from_json(old.to_json()) == old and set(old.labels.values()) == {"default"}
    tables = {"a": ja.Table(2, 2, group="g")} | {n: x for n, x in old.tables.items() if n != "Z"}
    new = ja.TableSet(tables, old.features)
    like = new.pack({name: np.zeros((x.rows, x.width), x.dtype) for name, x in tables.items()})
    params = new.migrate(load("stacked.npz"), old, like=like, renamed={"Z": "a"})
    kept = {name: x for name, x in TABLES.items() if name != "Z"}
    assert_equal(new.unpack(params), kept | {"a": f32([[11, 12], [0, 0]])})


def test_the_json_of_a_table_set():
    text = (STORED.with_name("01adf17") / "table_set.json").read_text()
    tables = ja.TableSet(
        {"user": ja.Table(7, 4, "bfloat16", group="wide"), "city": ja.Table(3, 2)},
        {"seen": ja.Feature("user", None, out_of_range="ignore"), "city": ja.Feature("city")},
        row_multiple=8,
        format=1,
    )
    assert ja.TableSet.from_json(text) == tables
    assert json.loads(tables.to_json()) == json.loads(text)
    assert tables.labels == {"float32x2": "default", "wide.bfloat16x4": "wide"}


def test_the_keys_of_format_2():
    tables = ja.TableSet({"é": ja.Table(2, 3, group="g"), "Z": ja.Table(10, 3, group="g")}, {})
    assert tables.labels == {"g.float32x3-58fb122e": "g"}
    assert json.loads(tables.to_json())["format"] == 2


@pytest.mark.parametrize("bits", [8, 4])
def test_packed_bytes(bits):
    data = load("packed.npz")[f"bits{bits}"]
    pickled = pickle.loads((STORED / "quantized.pickle").read_bytes())[bits]
    for table in (ja.QuantizedTable.from_packed(data, bits), pickled):
        assert (table.shape, table.bits) == ((3, 4), bits)
        assert_close(table.dequantize(), VALUES)
    assert_equal(ja.quantize(VALUES, bits).data, data)
