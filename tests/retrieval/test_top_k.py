"""`top_k_rows`, against a stable sort."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import (
    PROMISES,
    RUN_TIME_ERRORS,
    Promise,
    W,
    assert_close,
    assert_equal,
    check,
    f32,
    i32,
    refused,
)

from .reference import small_integers, top_k

OP = "top_k_rows"


@pytest.mark.parametrize(
    ("rows", "width", "count", "k", "dtype"),
    [
        (20_011, 16, 1, 100, "float32"),
        (20_011, 5, 300, 3, "float32"),
        (30_000, 64, 3, 2000, "bfloat16"),
        (5000, 33, 70, 10, "float16"),
        (7, 130, 9, 12, "float32"),
        (0, 2, 3, 2, "float32"),
        (5, 2, 0, 2, "float32"),
    ],
)
def test_it_matches_a_stable_sort(backend, rng, rows, width, count, k, dtype):
    table, queries, bias = (
        small_integers(rng, *s) for s in [(rows, width), (count, width), [rows]]
    )
    best = top_k(table, queries, 4, bias)[1]
    lists = [own[own >= 0][: i % 5].tolist() for i, own in enumerate(best)]
    exclude = ja.Ragged.from_lists(lists, size=4 * count)
    stored = jnp.asarray(table, dtype)
    check(
        backend,
        lambda: ja.top_k_rows(stored, queries, k, bias=bias, exclude=exclude),
        top_k(table, queries, k, bias, lists),
    )


@pytest.mark.parametrize(("bits", "count"), [(8, 1), (8, 40), (4, 2)])
def test_a_quantized_table(backend, rng, bits, count):
    table = f32(rng.integers(0, 2**bits, (3001, 64)))
    table[:, :2] = 0, 2**bits - 1  # So the scale is 1.
    queries, packed = small_integers(rng, count, 64), ja.quantize(table - 5, bits)
    check(backend, lambda: ja.top_k_rows(packed, queries, 20), top_k(table - 5, queries, 20))


@pytest.mark.parametrize("count", [1, 20])
def test_equal_rows_come_in_order_whatever_their_values(backend, rng, count):
    table = np.tile(f32(rng.normal(size=(7, 24))), (3000, 1))
    queries = f32(rng.normal(size=(count, 24)))
    scores, ids = ja.top_k_rows(table, queries, 2999)
    assert_equal(ids, i32((queries @ table[:7].T).argmax(1)[:, None] + 7 * np.arange(2999)))
    assert_close(scores, top_k(table, queries, 2999)[0])


@pytest.mark.parametrize("level", [0, -np.inf, np.inf, -3e38, "rising"])
def test_level_and_rising_scores(backend, level):
    bias = np.arange(20_000, dtype="f4") if level == "rising" else np.full(20_000, level, "f4")
    table, queries = np.zeros((20_000, 1), "f4"), f32([[1], [-1]])
    check(
        backend, lambda: ja.top_k_rows(table, queries, 3, bias=bias), top_k(table, queries, 3, bias)
    )


def test_a_score_of_nan_or_minus_infinity_is_never_returned(backend):
    least = np.finfo("float32").min
    table = f32([[np.nan], [-np.inf], [least], [-0.0], [0], [np.inf]])
    scores, ids = ja.top_k_rows(table, [[1], [np.nan]], 6)
    assert ids.tolist() == [[5, 3, 4, 2, -1, -1], [-1] * 6]
    assert ja.top_k_rows(W, [[1, 0]], 3, bias=[-np.inf, 0, 0])[1].tolist() == [[2, 1, -1]]
    assert scores.tolist() == [[np.inf, 0, 0, least, -np.inf, -np.inf], [-np.inf] * 6]


@pytest.mark.parametrize(
    "exclude",
    [
        [[2, -1], [0, 1]],
        np.uint8([[2, 2], [1, 0]]),
        ja.Ragged([2, 1, 0, 99], [0, 1, 3]),
        ja.Ragged.from_lists([[2], [0, 1]], shards=2, size=3),
    ],
)
def test_every_form_of_exclusion(backend, exclude):
    assert ja.top_k_rows(W, [[1, 0], [0, 1]], 2, exclude=exclude)[1].tolist() == [[1, 0], [2, -1]]


@pytest.mark.x64
def test_wide_types(backend):
    scores, ids = ja.top_k_rows(np.float64(W), np.float64([1, 0]), 2, exclude=np.int64([1]))
    assert_equal((scores, ids), (f32([5, 1]), i32([2, 0])))


@pytest.mark.parametrize(
    ("exclude", "pattern"),
    [([[3]], "index 3"), ([[-2]], "index -2"), (ja.Ragged([0], [0, 2]), "offsets")],
)
def test_a_bad_exclusion(backend, exclude, pattern):
    if Promise.RAISES in PROMISES[backend]:
        with refused(OP, pattern, error=RUN_TIME_ERRORS):
            jax.block_until_ready(ja.top_k_rows(W, [[1, 0]], 1, exclude=exclude))
    else:
        assert np.isnan(ja.top_k_rows(W, [[1, 0]], 1, exclude=exclude)[0])


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"k": 0}, "k must be at least 1"),
        ({"k": 10**9}, r"at most 2\*\*20"),
        ({"k": sys.maxsize}, r"at most 2\*\*20"),
        ({"num_rows": 4}, "num_rows must be from 0 to the table's 3"),
        ({"num_rows": -1}, "num_rows must be from 0"),
        ({"num_rows": 1.0}, "num_rows.*integer"),
        ({"num_rows": [1]}, "num_rows must be one integer"),
        ({"k": 1.0}, "k must be an integer"),
        ({"queries": [[1, 2, 3]]}, r"\(\.\.\., 2\)"),
        ({"table": W[0]}, r"\(rows, width\)"),
        ({"table": i32(W)}, "int32"),
        ({"bias": [1, 2]}, r"bias.*\(3,\)"),
        ({"exclude": [0]}, "a row for each query"),
        ({"exclude": [[0.5]]}, "integer"),
        ({"exclude": [[0], [1, 2]]}, "from_lists"),
        ({"exclude": ja.Ragged([0], [0, 1, 1])}, "each of the 1 queries"),
    ],
)
def test_bad_arguments(changes, pattern):
    with refused(OP, pattern):
        ja.top_k_rows(**{"table": W, "queries": [[1, 0]], "k": 1} | changes)


@pytest.mark.parametrize("in_axes", [(None, 0, None), (None, 1, 0), (0, None, 0)])
def test_vmap(backend, rng, in_axes):
    shapes = [(3, 9, 4), (3, 2, 4), (3, 2, 1)]
    args = [abs(small_integers(rng, *shape)) for shape in shapes]
    args = [x[[0, 0, 0]] if axis is None else x for x, axis in zip(args, in_axes, strict=True)]
    args[2] = i32(args[2])
    mapped = jax.vmap(lambda t, q, e: ja.top_k_rows(t, q, 4, exclude=e), in_axes)
    given = [
        x[0] if a is None else np.moveaxis(x, 0, a) for x, a in zip(args, in_axes, strict=True)
    ]
    expected = [top_k(t, q, 4, 0, e.tolist()) for t, q, e in zip(*args, strict=True)]
    assert_equal(list(mapped(*given)), [np.stack(x) for x in zip(*expected, strict=True)])


def test_gradients_are_sparse_and_go_through_the_chosen_rows(backend, rng):
    tables = ja.TableSet({"a": ja.Table(4, 3), "b": ja.Table(5, 3), "c": ja.Table(2, 3)}, {})
    params = tables.init(jax.random.key(0))
    queries, bias, weights = (f32(rng.normal(size=s)) for s in [(2, 3), 5, (2, 4)])

    def ours(params, bias, queries):
        view = tables.view(params, "b")
        scores, ids = ja.top_k_rows(view, queries, 5, bias=bias, exclude=[[0], [3]])
        return (scores[:, :4] * weights).sum() + jnp.where(ids < 0, 0, scores)[:, 4].sum()

    def plain(params, bias, queries):
        scores = queries @ jax.tree.leaves(params)[0][4:9].T + bias[None]
        return (jax.lax.top_k(scores.at[[0, 1], [0, 3]].set(-np.inf), 4)[0] * weights).sum()

    args = params, bias, queries
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*args) for f in (ours, plain)))
    sparse = jax.jit(ja.sparse.grad(ours, (0, 1), strict=True))(*args)
    dense = {key: grad.to_dense() for key, grad in sparse[0].items()}, sparse[1].to_dense()
    assert_close(dense, jax.grad(plain, (0, 1))(*args))


@pytest.mark.parametrize("bits", [0, 8])
def test_no_temporary_grows_with_the_table(backend, bits):
    tables = ja.TableSet({"a": ja.Table(10, 64), "b": ja.Table(10**7, 64)}, {})
    params = jax.eval_shape(tables.init, jax.random.key(0))
    if bits:
        params = {key: jax.eval_shape(ja.quantize, array) for key, array in params.items()}
    search = jax.jit(lambda params, queries: ja.top_k_rows(tables.view(params, "b"), queries, 100))
    compiled = search.lower(params, np.zeros((256, 64), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 << 20


def test_an_export_with_a_symbolic_batch():
    search = jax.jit(functools.partial(ja.top_k_rows, W, k=2))
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), "float32")
    with ja.backend("xla"):
        exported = jax.export.export(search)(kind)
    assert exported.call(f32([[1, 0], [-1, 0]]))[1].tolist() == [[2, 1], [0, 1]]


def test_an_infinite_query_ranks_quantized_rows_as_it_does_floats(backend):
    table = np.tile(f32([-100, 155, 0, 0]), (3, 4))
    table[:, 2] = -1, 2, 3
    assert ja.top_k_rows(ja.quantize(table), f32([0, 0, np.inf] + [0] * 13), 3)[1].tolist() == [
        1,
        2,
        -1,
    ]


@pytest.mark.parametrize("rows_before", [0, 5000])
def test_num_rows_limits_the_search(backend, rng, rows_before):
    """With 300 queries, a chunk of the portable form has 3,495 rows."""
    shapes = [(rows_before + 8000, 3), (300, 3), [8000]]
    values, queries, bias = (small_integers(rng, *shape) for shape in shapes)
    own, exclude = values[rows_before:], i32(rng.integers(-1, 8000, (300, 2)))
    tables = ja.TableSet({"a": ja.Table(5000, 3), "b": ja.Table(8000, 3)}, {})
    table = tables.view(tables.pack({"a": values[:5000], "b": own}), "b") if rows_before else own

    @jax.jit
    def search(table, count):
        return ja.top_k_rows(table, queries, 4, bias=bias, exclude=exclude, num_rows=count)

    for count in (0, 3, 1990, 3495, 3496, 8000):
        expected = top_k(own[:count], queries, 4, bias[:count], exclude.tolist())
        assert_equal(search(table, count), expected)


def test_num_rows_under_vmap_and_grad(backend):
    def best(table, count):
        return ja.top_k_rows(table, [1, 0], 1, num_rows=count)

    assert jax.vmap(best, (None, 0))(W, jnp.arange(4))[1].tolist() == [[-1], [0], [1], [2]]
    assert_equal(jax.grad(lambda table: best(table, 2)[0][0])(W), f32([[0, 0], [1, 0], [0, 0]]))


def test_the_size_of_a_key_map_keeps_unused_rows_out(rng):
    keymap, table = ja.KeyMap(400), small_integers(rng, 400, 4)
    _, _, state = keymap.insert(keymap.init(), ja.keys.encode(range(200)))
    search = jax.jit(lambda s: ja.top_k_rows(table, table, 10, num_rows=keymap.stats(s)["size"]))
    assert_equal(search(state), top_k(table[:200], table, 10))


@pytest.mark.parametrize("count", [-1, 4])
def test_a_bad_traced_num_rows(backend, count):
    search = jax.jit(lambda count: ja.top_k_rows(W, [1, 0], 1, num_rows=count)[0])
    if Promise.RAISES in PROMISES[backend]:
        with refused(OP, "num_rows must be from 0 to the table's 3", error=RUN_TIME_ERRORS):
            search(count).block_until_ready()
    else:
        assert np.isnan(search(count))


@pytest.mark.parametrize(("rows", "k"), [(3, 2**20), (2**21, 2**21)])
def test_the_largest_k_is_accepted(rows, k):
    table = jax.ShapeDtypeStruct((rows, 2), "float32")
    assert jax.eval_shape(lambda table: ja.top_k_rows(table, [1, 0], k), table)[1].shape == (k,)
