"""Columns as they arrive from pandas, Arrow, polars and SciPy."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jax_aclnn as ja
from helpers import W, assert_equal, f32, i32, refused
from processes import output_of

OP = "Ragged.from_lists"
LISTS = [[0, 2], None, [], [1]]

LIST_COLUMNS = {
    "lists": lambda lists: lists,
    "tuples": lambda lists: tuple(bag and tuple(bag) for bag in lists),
    "arrays": lambda lists: [None if bag is None else np.array(bag) for bag in lists],
    "pandas": lambda lists: pd.Series(lists, index=range(9, 9 + len(lists))),
    "pandas with NaN": lambda lists: pd.Series([np.nan if b is None else b for b in lists]),
    "pandas from Arrow": lambda lists: pa.array(lists).to_pandas(),
    "pandas on Arrow": lambda lists: pa.array(lists).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow": pa.array,
    "Arrow, sliced": lambda lists: pa.array([lists[0], *lists, lists[0]])[1:-1],
    "Arrow, sliced, no nulls": lambda lists: pa.array([lists[0], *(b or [] for b in lists)])[1:],
    "Arrow, chunked": lambda lists: pa.chunked_array([(x := pa.array(lists))[:1], x[1:]]),
    "Arrow, large": lambda lists: pl.Series(lists).to_arrow(),
    "Arrow scalars": lambda lists: list(pa.array(lists)),
    "Arrow, run-end encoded": lambda lists: pa.RunEndEncodedArray.from_arrays(
        np.arange(len(lists)) + 1, pa.array(lists)
    ),
    "polars": pl.Series,
    "polars, sliced": lambda lists: pl.Series([lists[0], *lists])[1:],
}
each_list_column = pytest.mark.parametrize("kind", LIST_COLUMNS)


def arrays_of(ragged):
    return ragged.ids, ragged.offsets, ragged.weights


@each_list_column
def test_any_column_of_lists_gives_the_same_batch(kind):
    make = LIST_COLUMNS[kind]
    ragged = ja.Ragged.from_lists(make(LISTS), weights=make([[0.5, 2.0], None, [], [3.0]]), size=4)
    assert_equal(arrays_of(ragged), (i32([0, 2, 1, 0]), i32([0, 2, 2, 2, 3]), f32([0.5, 2, 3, 0])))
    sharded = ja.Ragged.from_lists(make(LISTS), shards=2)
    assert_equal(arrays_of(sharded), (i32([[0, 2], [1, 0]]), i32([[0, 2, 2], [0, 0, 1]]), None))
    empty = ja.Ragged.from_lists(make([[], None]))
    assert_equal(arrays_of(empty), (i32([]), i32([0, 0, 0]), None))


@pytest.mark.parametrize(
    "column",
    [
        np.int64([[0, 2], [1, 1]]),
        pa.array([[0, 2], [1, 1]], pa.list_(pa.int64(), 2)),
        pa.array([[0, 2], [1, 1]], pa.list_view(pa.int64())),
        pl.Series([[0, 2], [1, 1]], dtype=pl.Array(pl.Int64, 2)),
    ],
    ids=["NumPy", "Arrow", "Arrow views", "polars"],
)
def test_lists_of_one_size(column):
    assert_equal(arrays_of(ja.Ragged.from_lists(column)), (i32([0, 2, 1, 1]), i32([0, 2, 4]), None))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array])
def test_the_values_of_a_sparse_matrix_are_its_weights(kind):
    ragged = ja.Ragged.from_lists(kind(np.array([[3, 0, 4], [0, 0, 0], [0, 5, 0]])))
    assert_equal(arrays_of(ragged), (i32([0, 2, 1]), i32([0, 2, 2, 3]), f32([3, 4, 5])))


@pytest.mark.parametrize("kind", ["lists", "pandas from Arrow", "Arrow", "polars"])
@pytest.mark.parametrize(
    ("lists", "options", "pattern"),
    [
        (LISTS, {"size": 2}, "3 ids.*size=2"),
        (LISTS, {"size": 1, "shards": 2}, "a shard has 2 ids"),
        ([], {"shards": 10**7}, r"shards must be from 1 to 2\*\*20"),
        (LISTS, {"size": 10**9}, r"at most 2\*\*28 places of padding"),
        (LISTS, {"size": 2**27, "shards": 4}, r"at most 2\*\*28 places of padding"),
        (LISTS, {"shards": 3}, "4 does not divide into 3"),
        (LISTS, {"weights": [[1.0], [], [], [1.0]]}, "list 0 has 2 ids, and 1 weights"),
        (LISTS, {"weights": [[1.0, None], [], [], [1.0]]}, "weights.*null"),
        ([[1, None]], {}, "a null at position 1"),
        ([["a"]], {}, "the string 'a'"),
        ([[0.5]], {}, "must hold integers"),
        ([[2**40]], {}, "truncate"),
        ([1, 2], {}, "a list for each example"),
    ],
    ids=str,
)
def test_a_bad_column_is_refused(kind, lists, options, pattern):
    with refused(OP, pattern):
        ja.Ragged.from_lists(LIST_COLUMNS[kind](lists), **options)


@pytest.mark.parametrize(
    "make", [pd.Series, pa.array, pl.Series], ids=["pandas", "Arrow", "polars"]
)
def test_a_column_as_ids_works_or_names_the_way_out(make):
    assert_equal(ja.embedding(W, make([2, 0])), W[[2, 0]])
    for values, pattern in [
        ([[0, 1], [2]], "ja.Ragged.from_lists"),
        ([[0, 1], [2, 2]], "ja.Ragged.from_lists"),
        (["a", "b"], "the string 'a'"),
        ([2, None], "a null at position 1.*-1"),
    ]:
        with refused("embedding", pattern):
            ja.embedding(W, make(values))


@pytest.mark.parametrize("dtype", [object, "Int64", "category", "int64[pyarrow]"], ids=str)
def test_integers_in_the_other_dtypes_of_pandas(dtype):
    assert_equal(ja.embedding(W, pd.Series([2, 0], dtype=dtype)), W[[2, 0]])
    with refused("embedding", "a null at position 1"):
        ja.embedding(W, pd.Series([2, None], dtype=dtype))


def test_a_list_of_integers_never_passes_through_floats():
    assert_equal(ja.embedding(W, [2**64 - 2, 4], out_of_range="wrap"), W[[2, 1]])


def test_a_column_of_only_nulls_has_empty_lists_whatever_its_type():
    for column in (pd.Series([None], dtype="string"), pa.array([None], pa.float64())):
        assert_equal(arrays_of(ja.Ragged.from_lists(column)), (i32([]), i32([0, 0]), None))


def test_plain_lists_import_no_library():
    code = "import sys, jax_aclnn as ja; ja.Ragged.from_lists([[1], None]); "
    assert output_of(code + "print({'pandas', 'polars', 'pyarrow'} & set(sys.modules))") == "set()"
