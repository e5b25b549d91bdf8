"""What `TableSet.lookup` gives, and its derivatives."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import Promise, W, assert_close, assert_equal, f32, i32, stack
from sparse.training import densified, is_row_grad

from .model import BATCH, Model, every_kind, few_kinds, packed, weighed, with_weights


def check_with_gradients(model, mode="raise", grad=jax.grad):
    cotangents = model.cotangents()

    def loss(params, weights, inputs):
        pooled = model.tables.lookup(params, with_weights(inputs, weights), out_of_range=mode)
        return weighed(pooled, cotangents), pooled

    run = jax.jit(lambda *args: densified(grad(loss, (0, 1), has_aux=True)(*args)))
    (of_tables, of_weights), pooled = run(model.stacked(), model.weights, model.inputs)
    assert_close(pooled, model.expected(mode))
    assert_close(of_tables, model.table_gradients(cotangents, mode))
    assert_close(of_weights, model.weight_gradients(cotangents, mode))


@pytest.mark.parametrize("mode", ["ignore", "raise", "wrap"])
def test_every_kind_of_feature(backend, mode):
    check_with_gradients(Model.of(every_kind(stray=mode != "raise")), mode)


def test_sparse_gradients_are_the_dense_ones(backend):
    model = Model.of(every_kind(stray=True))
    check_with_gradients(model, "ignore", functools.partial(ja.sparse.grad, strict=True))


def test_the_divisors_by_hand(backend):
    ids = ja.Ragged([0, 1, 0, 1, 0, -1, 7], [0, 2, 4, 6], [3, 4, 2, -2, 0, 5, 9])
    modes = ("sum", "mean", "sqrtn")
    tables = ja.TableSet({"t": ja.Table(2, 1)}, {mode: ja.Feature("t", mode) for mode in modes})
    pooled = tables.lookup(
        {tables.key_of("t"): [[7], [14]]}, dict.fromkeys(modes, ids), out_of_range="ignore"
    )
    assert list(pooled) == list(modes)
    expected = [[77, -14, 0], [11, 0, 0], [77 / 5, -14 / 8**0.5, 0]]
    assert_close([x[:, 0] for x in pooled.values()], list(f32(expected)))


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_weights_whose_squares_leave_the_range(backend, unit):
    tables = ja.TableSet({"t": ja.Table(3, 2)}, {"x": ja.Feature("t", "sqrtn")})

    def pooled(logarithms):
        batch = {"x": ja.Ragged(i32([0, 2]), i32([0, 2]), jax.numpy.exp(logarithms))}
        return tables.lookup({tables.key_of("t"): W}, batch)["x"][0]

    logarithms = f32(np.log([3 * unit, 4 * unit]))
    np.testing.assert_allclose(pooled(logarithms), [4.6, 6], rtol=1e-5)
    slopes = [[-1.056, 1.056], [-0.96, 0.96]]
    np.testing.assert_allclose(jax.jit(jax.jacrev(pooled))(logarithms), slopes, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_long_mean_is_summed_before_it_is_divided(backend, dtype):
    tables = ja.TableSet({"t": ja.Table(1, 2, dtype)}, {"x": ja.Feature("t")})
    params = tables.pack({"t": [[3, 3]]})
    ids = np.zeros(70_000, np.int32)
    for given in ids[None], ja.Ragged(ids, [0, len(ids)], np.ones(len(ids), "float32")):
        assert tables.lookup(params, {"x": given})["x"].tolist() == [[3, 3]]


@pytest.mark.parametrize("shards", [None, 2])
def test_ragged_features_in_shards_and_unpooled(backend, shards):
    lists, weights = [[2], [0, 1], [], [2, 2]], [[1], [1, 3], [], [2, 2]]
    features = {"rows": ja.Feature("t", None), "mean": ja.Feature("t"), "one": ja.Feature("t")}
    tables, size = ja.TableSet({"t": ja.Table(3, 2)}, features), 4 if shards else 8
    batch = {
        "rows": ja.Ragged.from_lists(lists, size=size, shards=shards),
        "mean": ja.Ragged.from_lists(lists, size=size, shards=shards, weights=weights),
        "one": i32([0, 0, 1, 1]),
    }

    def loss(params):
        pooled = tables.lookup(params, batch)
        return sum(x.sum() for x in pooled.values()), pooled

    grads, pooled = jax.jit(ja.sparse.grad(loss, has_aux=True, strict=True))(
        {tables.key_of("t"): W}
    )
    named = [[2, 0, 1, 3], [2, 2, 3, 3]] if shards else [2, 0, 1, 2, 2, 3, 3, 3]
    rows = np.vstack([W, f32([0, 0])])[i32(named)]
    assert_close(
        pooled,
        {"rows": rows, "mean": f32([[5, 6], [2.5, 3.5], [0, 0], [5, 6]]), "one": W[[0, 0, 1, 1]]},
    )
    assert_close(grads[tables.key_of("t")].to_dense(), f32([[3.25] * 2, [3.75] * 2, [5] * 2]))


JOINED = {
    "one array": ["weighted sqrtn", "one", "ragged mean", "mean again", "one"],
    "two dtypes": ["half mean", "weighted sum", "half sum", "sqrtn"],
}


@pytest.mark.parametrize("grad", [jax.grad, ja.sparse.grad], ids=["dense", "sparse"])
@pytest.mark.parametrize("which", JOINED)
def test_concat_is_the_features_side_by_side(backend, which, grad):
    names, kinds = JOINED[which], every_kind(stray=True)
    model = Model.of({name: kinds[name] for name in names})
    cotangents, expected = model.cotangents(), model.expected("ignore")
    shares = np.hstack([f32(cotangents[name]) / names.count(name) for name in names])

    def loss(params, weights):
        inputs = with_weights(model.inputs, weights)
        joined = model.tables.concat(params, inputs, names, out_of_range="ignore")
        return (joined * shares).sum(), joined

    run = jax.jit(lambda *args: densified(grad(loss, (0, 1), has_aux=True)(*args)))
    (of_tables, of_weights), joined = run(model.stacked(), model.weights)
    assert_close(joined, np.hstack([f32(expected[name]) for name in names]))
    assert_close(of_tables, model.table_gradients(cotangents, "ignore"))
    assert_close(of_weights, model.weight_gradients(cotangents, "ignore"))


def test_forward_mode_second_derivatives_and_mapped_sparse_gradients(backend):
    kinds = every_kind()
    model = Model.of({name: kinds[name] for name in ("mean", "sqrtn")})
    params, names = model.stacked(), ["sqrtn", "mean"]
    expected = np.hstack([model.expected()[name] for name in names])

    def loss(params, inputs=model.inputs):
        return (model.tables.concat(params, inputs, names) ** 2).sum() / 2

    @jax.jit
    def run(params):
        _, tangent = jax.jvp(
            lambda p: model.tables.concat(p, model.inputs, names), [params], [params]
        )
        _, forward = jax.jvp(jax.grad(loss), [params], [params])
        (backward,) = jax.vjp(jax.grad(loss), params)[1](params)
        mapped = jax.vmap(ja.sparse.grad(loss), (None, 0))(params, stack([model.inputs] * 2))
        return tangent, forward, backward, jax.tree.map(lambda x: x[1], densified(mapped))

    gradient = model.table_gradients(model.expected())  # The loss is quadratic.
    assert_close(run(params), (expected, gradient, gradient, gradient))


def test_long_features_divide_among_threads(backend, rng):
    tables = {"a": ja.Table(3, 5), "b": ja.Table(400, 5)}
    ends = np.cumsum(rng.integers(0, 9, 1201), dtype="int32")
    ragged = ja.Ragged(i32(rng.integers(-1, 400, 6000)), ends - ends[0])
    model = Model.of(
        {"x": ("b", "mean", ragged), "y": ("a", "sum", i32(rng.integers(0, 3, (1200, 4))))}, tables
    )
    check_with_gradients(model, "ignore", ja.sparse.grad)


def test_an_id_just_outside_its_table_reaches_no_neighbour(backend):
    limits = np.iinfo(np.int32)
    ids = i32([[-1, 4], [3, 4], [limits.min, limits.max], [limits.max - 4, -5]])
    model = Model.of({"b": ("b", "sum", ids), "c": ("c", "sum", ids + i32([0, 3]))})
    model.arrays["a"][:] = np.nan
    modes = ["ignore", "wrap"]

    @jax.jit
    def run(params, inputs):
        return [model.tables.lookup(params, inputs, out_of_range=mode) for mode in modes]

    assert_close(run(model.stacked(), model.inputs), [model.expected(mode) for mode in modes])


@pytest.mark.needs(Promise.FILLS)
def test_where_nothing_can_raise_a_bad_id_marks_its_own_bag(backend):
    kinds = every_kind(stray=True)
    names = ("mean", "rows", "weighted mean", "half mean", "half rows")
    model = Model.of({name: kinds[name] for name in names})
    run, expected = jax.jit(model.tables.lookup), model.expected("fill")
    assert 0 < np.isnan(expected["rows"]).mean() < 1
    assert_close(run(model.stacked(), model.inputs), expected)
    bad = dataclasses.replace(model.inputs["weighted mean"], offsets=i32([0, 3, 2, 5, 7]))
    assert np.isnan(run(model.stacked(), model.inputs | {"weighted mean": bad})[names[2]]).all()


def no_ids(*shape):
    return np.zeros(shape, np.int32)


EMPTY = {
    "batch": {
        "padding": ("a", "mean", ja.Ragged(i32([9, 9]), i32([0]), f32([1, 2]))),
        "bags": ("b", "sum", no_ids(0, 2)),
        "half bags": ("half", "mean", no_ids(0, 2)),
        "half rows": ("half", None, no_ids(0)),
    },
    "bags": {
        "ragged": ("a", "sqrtn", ja.Ragged(no_ids(0), no_ids(3), f32([]))),
        "rows": ("b", None, no_ids(2, 0)),
        "full": ("c", "sum", i32([1, 6])),
        "half bags": ("half", "mean", no_ids(2, 0)),
    },
}


@pytest.mark.parametrize("grad", [jax.grad, ja.sparse.grad], ids=["dense", "sparse"])
@pytest.mark.parametrize("what", EMPTY)
def test_empty(backend, what, grad):
    check_with_gradients(Model.of(EMPTY[what]), grad=grad)


@pytest.mark.parametrize("in_axes", [(None, 0), (0, None), (0, 0)], ids=str)
def test_vmap(backend, in_axes):
    first = Model.of(few_kinds())
    second = Model.of(few_kinds())
    if in_axes[0] == 0:
        second.arrays = {name: x[::-1] for name, x in first.arrays.items()}
    if in_axes[1] == 0:
        ragged = ja.Ragged(np.arange(9, dtype="int32") % 7, i32([0, 0, 2, 8, 9]), f32(range(9)))
        dense = {n: x[::-1] for n, x in first.inputs.items() if n != "weighted sqrtn"}
        second.inputs = dense | {"weighted sqrtn": ragged}
    pairs = zip(*((model.stacked(), model.inputs) for model in (first, second)), strict=True)
    args = [pair[0] if axis is None else stack(pair) for pair, axis in zip(pairs, in_axes)]  # noqa: B905
    pooled = jax.jit(jax.vmap(first.tables.lookup, in_axes))(*args)
    assert_close(pooled, stack([first.expected(), second.expected()]))


@pytest.mark.x64
def test_64_bits(backend):
    ids = np.int64([[2**32 + 1, 2], [-(2**40), 1]])
    ragged = ja.Ragged(
        ids.ravel().astype(np.uint64), np.int64([0, 3, 4]), 1 + 2.0 ** -np.arange(30, 34)
    )
    tables = {"a": ja.Table(3, 2, "float64"), "b": ja.Table(5, 2, "float64")}
    model = Model.of({"x": ("a", "mean", ids), "y": ("b", "sqrtn", ragged)}, tables)
    modes = ["ignore", "wrap"]

    @jax.jit
    def run(params, inputs):
        return [model.tables.lookup(params, inputs, out_of_range=mode) for mode in modes]

    assert_close(run(model.stacked(), model.inputs), [model.expected(mode) for mode in modes])


def test_a_half_table_adds_in_float32_and_rounds_once(backend):
    model = Model.of({"x": ("half", "mean", i32([[0, *[1] * 511]]))})
    model.arrays["half"][:2] = [[512], [1]]
    pooled = jax.jit(model.tables.lookup)(model.stacked(), model.inputs)
    assert_equal(pooled, {"x": np.full((1, 3), 2, model.arrays["half"].dtype)})


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_tables(backend, rng, bits):
    kinds = every_kind(stray=True)
    names = ("mean", "rows", "weighted mean", "half sum", "half rows")
    tables = {"a": ja.Table(5, 6), "b": ja.Table(4, 6), "half": ja.Table(6, 2, "bfloat16")}
    model = Model.of({name: kinds[name] for name in names}, tables, row_multiple=4)
    quantized = {}
    for name, table in tables.items():
        quantized[name], model.arrays[name] = packed(rng, table.rows, table.width, bits)
    cotangents = model.cotangents()

    def loss(weights, quantized, inputs):
        params = model.tables.pack(quantized)
        pooled = model.tables.lookup(params, with_weights(inputs, weights), out_of_range="ignore")
        return weighed(pooled, cotangents), (pooled, model.tables.unpack(params))

    run = jax.jit(jax.grad(loss, has_aux=True))
    of_weights, (pooled, unpacked) = run(model.weights, quantized, model.inputs)
    assert_close(pooled, model.expected("ignore"))
    assert_close(of_weights, model.weight_gradients(cotangents, "ignore"))
    assert_equal(unpacked, quantized)


def test_only_the_arrays_that_are_read_get_a_row_grad():
    model = Model.of(few_kinds())

    def loss(params):
        cast = jax.tree.map(lambda x: x.astype("bfloat16"), params)  # As mixed precision does.
        pooled = model.tables.lookup(cast, model.inputs)
        assert (pooled["mean"].shape, pooled["mean"].dtype) == ((BATCH, 3), "bfloat16")
        return sum(x.sum() for x in pooled.values())

    grads = jax.eval_shape(ja.sparse.grad(loss, strict=True), model.stacked())
    assert all(is_row_grad(grads[model.tables.key_of(name)]) for name in ("a", "half"))
