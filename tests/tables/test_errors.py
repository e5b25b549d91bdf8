"""Each fault in the use of a `TableSet` is an error that says where it lies."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, RUN_TIME_ERRORS, Promise, assert_close, f32, i32, refused

from .model import ABC, TABLES, Model, every_kind, few_kinds, packed

OP = "TableSet.lookup"
IDS, OFFSETS = i32([0, 1, 2]), i32([0, 1, 1, 2, 3])


@pytest.mark.needs(Promise.RAISES)
def test_a_bad_id_or_offset_names_its_feature(backend):
    kinds = every_kind()
    names = ("mean", "mean again", "weighted mean", "weighted mean again", "half rows")
    model = Model.of({name: kinds[name] for name in names})
    run = jax.jit(model.tables.lookup)

    def check(name, field, position, value, *patterns):
        given = model.inputs[name]
        changed = (getattr(given, field) if field else given).copy()
        changed[position] = value
        inputs = {name: dataclasses.replace(given, **{field: changed}) if field else changed}
        with refused(OP, f"'{name}'", *patterns, error=RUN_TIME_ERRORS):
            jax.block_until_ready(run(model.stacked(), model.inputs | inputs))
        with refused("TableSet.check", f"'{name}'", *patterns):
            model.tables.check(model.inputs | inputs)

    check("mean", None, (2, 1), 4, r"index 4\b", r"\(2, 1\)", r"size 4\b")
    check("mean again", None, (3, 0), -1, r"index -1\b", r"\(3, 0\)", r"size 7\b")
    check("half rows", None, 1, 6, r"index 6\b", r"position 1\b")
    check("weighted mean", "ids", 6, 4, r"index 4\b", r"position 6\b")
    check("weighted mean again", "ids", 0, 7, r"index 7\b", r"position 0\b")
    for position, value in [(0, 1), (2, 0), (4, 10), (1, -1)]:
        check("weighted mean", "offsets", position, value, "offsets")
        check("weighted mean again", "offsets", position, value, "offsets")
    assert_close(run(model.stacked(), model.inputs), model.expected())
    model.tables.check(model.inputs)


@pytest.mark.needs(Promise.KERNELS)
def test_bad_offsets_are_an_error_when_ids_are_ignored(backend):
    model = Model.of({"x": ("a", "sum", ja.Ragged(IDS, i32([0, 2, 1])))})
    with refused(OP, "'x'", "offsets", error=RUN_TIME_ERRORS):
        pooled = model.tables.lookup(model.stacked(), model.inputs, out_of_range="ignore")
        jax.block_until_ready(pooled)


@pytest.mark.parametrize(
    ("name", "given", "pattern"),
    [
        ("mean", None, "is missing"),
        ("typo", IDS, "is unknown"),
        ("mean", IDS, "batch of 3, but .* has 4"),
        ("half sum", ja.Ragged(IDS, OFFSETS[:-1]), r"batch of 3.*batch \+ 1 offsets"),
        ("mean", 3, r"shape.*got \(\)"),
        ("mean", np.zeros((4, 2, 2), np.int32), r"got \(4, 2, 2\)"),
        ("mean", f32([0, 1, 2, 3]), "integer dtype"),
        ("mean", [[0], [1, 2], [], [3]], "cannot be made an array"),
        ("mean", np.int64([0, 1, 2**32, 3]), "truncate"),
        ("mean", np.ma.masked_equal([0, 1, 2, 3], 2), "masked"),
        ("mean", ["a", "b", "c", "d"], "the string 'a' at position 0"),
        ("mean", [0, None, 1, 2], "a null at position 1"),
        ("mean", [0, 1, 2**64 - 1, 3], f"{2**64 - 1}.*truncate"),
        ("mean", ja.Ragged(i32([[0], [1]]), i32([[0, 1, 1], [0, 0, 1]])), "shards"),
        ("mean", ja.Ragged(IDS[None], OFFSETS), "1-D ids"),
        ("mean", ja.Ragged(IDS, []), r"batch \+ 1 offsets"),
        ("mean", ja.Ragged(IDS, f32(OFFSETS)), "offsets.*integer dtype"),
        ("mean", ja.Ragged(IDS, OFFSETS, f32([1, 2])), r"weights.*shape \(3,\)"),
        ("mean", ja.Ragged(IDS, OFFSETS, [1j, 2, 3]), "weights.*complex"),
        ("mean", ja.Ragged(IDS, OFFSETS, IDS), "weights.*float32, got int32"),
        ("half sum", ja.Ragged(IDS, OFFSETS, np.float16(IDS)), "weights.*got float16"),
    ],
)
def test_a_bad_input_names_its_feature(name, given, pattern):
    model = Model.of(few_kinds())
    inputs = {key: x for key, x in (model.inputs | {name: given}).items() if x is not None}
    with refused(OP, f"feature '{name}'", pattern):
        jax.eval_shape(lambda params: model.tables.lookup(params, inputs), model.stacked())
    with refused("TableSet.check", f"feature '{name}'", pattern):
        model.tables.check(inputs)


def test_a_ragged_with_the_starts_of_pytorch_is_blamed_before_a_dense_feature():
    model = Model.of(
        {"bags": ("a", "sum", ja.Ragged(IDS, i32([0, 1]))), "dense": ("a", "sum", IDS[:2])}
    )
    with refused(OP, "feature 'bags' has a batch of 1", r"batch \+ 1 offsets"):
        model.tables.lookup(model.stacked(), model.inputs)


@pytest.mark.needs(Promise.RAISES)
def test_a_feature_may_override_out_of_range(backend):
    modes = {"padded": "ignore", "wrapped": "wrap", "checked": None}
    features = {name: ja.Feature("t", "sum", out_of_range=mode) for name, mode in modes.items()}
    tables = ja.TableSet({"t": ja.Table(2, 1)}, features)
    params, batch = tables.pack({"t": [[1], [2]]}), dict.fromkeys(modes, i32([[0, -1]]))
    pooled = tables.lookup(params, batch | {"checked": i32([[0, 0]])})
    assert [x.item() for x in pooled.values()] == [1, 3, 2]
    with refused(OP, "feature 'checked'", error=RUN_TIME_ERRORS):
        jax.block_until_ready(tables.lookup(params, batch))
    with refused("TableSet.check", "feature 'checked'"):
        tables.check(batch)
    tables.check(batch, out_of_range="ignore")


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("mean", "must list"),
        ([], "must list"),
        (["typo"], "'typo' is unknown"),
        (["rows"], "'rows' is not pooled"),
    ],
)
def test_concat_takes_a_list_of_pooled_features(names, pattern):
    model = Model.of(few_kinds())
    with refused("TableSet.concat", pattern):
        model.tables.concat(model.stacked(), model.inputs, names)


def test_weights_may_have_the_dtype_of_a_half_table():
    model = Model.of({"x": ("half", "mean", ja.Ragged(IDS, OFFSETS, IDS.astype(BFLOAT16)))})
    assert jax.eval_shape(model.tables.lookup, model.stacked(), model.inputs)["x"].dtype == BFLOAT16


def test_bad_parameters_and_options():
    model = Model.of(few_kinds())
    params = model.stacked()
    for changed, pattern in [
        (model.arrays, f"'{ABC}' is missing.*'a' is unknown"),
        (params[ABC], "expected a dict"),
        (params | {ABC: params[ABC][1:]}, rf"'{ABC}'.*\(16, 3\), got \(15, 3\)"),
        (params | {ABC: i32(params[ABC])}, f"'{ABC}'.*got int32"),
    ]:
        with refused(OP, pattern):
            model.tables.lookup(changed, model.inputs)
        with refused("TableSet.unpack", pattern):
            model.tables.unpack(changed)
    with refused(OP, "out_of_range", "'clip'"):
        model.tables.lookup(params, model.inputs, out_of_range="clip")


def test_tables_that_cannot_be_packed(rng):
    model = Model.of({}, {"a": ja.Table(3, 2), "b": ja.Table(4, 2)})
    a, b = model.arrays.values()
    for tables, pattern in [
        ({"a": a}, "table 'b' is missing"),
        ({"a": b, "b": a}, r"'a' must have shape \(3, 2\)"),
        ({"a": a, "b": np.float16(b)}, "'b'.*got float16"),
        ({"a": a, "b": packed(rng, 4, 2, 8)[0]}, "same bits"),
        ({"a": packed(rng, 3, 2, 4)[0], "b": packed(rng, 4, 2, 8)[0]}, "same bits"),
        ({"a": packed(rng, 3, 4, 4)[0], "b": packed(rng, 4, 2, 4)[0]}, r"'a'.*got \(3, 4\)"),
    ]:
        with refused("TableSet.pack", pattern):
            model.tables.pack(tables)


JSON = ja.TableSet(TABLES, {}).to_json()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ja.Table(0, 4), "Table: rows must be at least 1"),
        (lambda: ja.Table(4, 2.0), "Table: width must be an integer"),
        (lambda: ja.Table(4, 2, "int32"), "Table: dtype must be"),
        (lambda: ja.Table(4, 2, None), "Table: dtype must be"),
        (lambda: ja.Table(4, 2, "bf16"), "Table: dtype must be"),
        (lambda: ja.Table(4, 2, group="a/b"), "Table: group must be"),
        (lambda: ja.Feature("a", out_of_range="clip"), "Feature: out_of_range must be"),
        (lambda: ja.TableSet(TABLES, {}).select("x"), "feature 'x' is unknown"),
        (lambda: ja.TableSet.from_json("{}"), "not the text of a TableSet"),
        (lambda: ja.TableSet.from_json('{"format": 3}'), "has format 3"),
        (lambda: ja.TableSet.from_json("[" * 10**5), "nested too deeply"),
        (lambda: ja.TableSet.from_json(" " * (2**26 + 1)), "longer than the limit"),
        (lambda: ja.TableSet.from_json(JSON.replace(": 7", f": {2**62}")), "limit of 2**48"),
        (lambda: ja.TableSet.from_json(JSON.replace('"c"', '"a"')), "'a' twice"),
        (lambda: ja.TableSet(dict.fromkeys("ab", ja.Table(2**48, 1)), {}), "limit of 2**48"),
        (lambda: ja.TableSet(TABLES, {}, row_multiple=2**62), "limit of 2**48"),
        (lambda: ja.TableSet(TABLES, {}, format=3), "format must be one of"),
        (lambda: ja.Feature(["a"]), "Feature: table must be a name"),
        (lambda: ja.Feature("a", "max"), "Feature: mode must be"),
        (lambda: ja.TableSet(TABLES, {"x": ja.Feature("z")}), "feature 'x' reads the table 'z'"),
        (lambda: ja.TableSet({"a": (4, 2)}, {}), "tables must map strings to ja.Table, got 'a'"),
        (lambda: ja.TableSet(TABLES, {1: ja.Feature("a")}), "features must map strings"),
        (lambda: ja.TableSet(TABLES, [ja.Feature("a")]), "features must map strings"),
        (lambda: ja.TableSet(TABLES, {}, row_multiple=0), "row_multiple must be at least 1"),
    ],
)
def test_bad_specifications(make, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make()
