"""`RowGrad`: its attributes, its arithmetic, and tree maps that reach inside it."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import BFLOAT16, assert_close, assert_equal, f32, i32, refused

from .training import densified, is_row_grad, on_floats, row_grad

SHAPE = (9, 2)
ROWS = f32([[1, 2], [3, 4], [5, 6], [7, 8]])
MERGED = f32([[6, 8], [3, 4], [0, 0], [7, 8]])


def dense(rows_by_id):
    return f32([rows_by_id.get(i, [0, 0]) for i in range(SHAPE[0])])


FIRST = dense({1: [3, 4], 2: [7, 8], 4: [6, 8]})
SECOND = dense({0: [5, 6], 1: [1, 2], 3: [10, 12]})
POOLED = dense({1: [0.5, 1], 2: [3.5, 5]})


@pytest.fixture(scope="module")
def first():
    return row_grad(SHAPE, [4, 1, 4, 2], ROWS)


@pytest.fixture(scope="module")
def second():
    return row_grad(SHAPE, [1, 3, 0, 3], ROWS)


@pytest.fixture(scope="module")
def pooled():
    def loss(table):
        return (ja.embedding_bag(table, [1, 2, 2], [0, 2], mode="mean") * ROWS[:2]).sum()

    return jax.jit(ja.sparse.grad(loss))(jnp.zeros(SHAPE))


def test_the_attributes_list_a_row_for_each_id(first):
    assert first.shape == SHAPE
    assert_equal((first.indices, first.values), (i32([4, 1, 4, 2]), MERGED))
    assert_equal(first.to_dense(), FIRST)


def test_the_repr_counts_the_named_rows_and_shows_the_first(first):
    kind = "RowGrad(shape=(9, 2), dtype=float32"
    assert repr(first) == kind + ", 3 rows: {4: [6. 8.], 1: [3. 4.], 2: [7. 8.]})"
    assert repr(jax.tree.map(jnp.zeros_like, first)) == kind + ", 0 rows: {})"
    wide = ja.sparse.RowGrad.from_rows([-1, *range(50)], np.ones((51, 99), BFLOAT16), (70, 99))
    assert "50 rows: {0: [1. 1. ... 1. 1.], 1: " in repr(wide) and repr(wide).endswith("], ...})")
    traced = []
    jax.eval_shape(lambda grad: traced.extend(map(repr, [grad, first])), first)
    assert traced == [kind + ")", repr(first)]
    assert repr(jax.eval_shape(lambda: first)) == kind + ")"


def test_ids_of_any_shape_are_flattened():
    grad = row_grad(SHAPE, [[4, 1], [4, 2]], ROWS.reshape(2, 2, 2))
    assert_equal((grad.indices, grad.values), (i32([4, 1, 4, 2]), MERGED))


def test_coalesce_merges_ids_and_pads_with_the_number_of_rows(backend, first):
    merged = first.coalesce()
    expected = i32([1, 2, 4, 9]), f32([[3, 4], [7, 8], [6, 8], [0, 0]])
    assert_equal((merged.indices, merged.values), expected)
    assert_equal(merged.to_dense(), FIRST)
    again = merged.coalesce()
    assert_equal((again.indices, again.values), expected)


def test_coalesce_drops_padded_and_ignored_ids(backend):
    merged = row_grad(SHAPE, [-1, 3, 50, 2], ROWS, padding_idx=3, out_of_range="ignore").coalesce()
    assert_equal((merged.indices, merged.values), (i32([2, 9, 9, 9]), f32([[7, 8]] + [[0, 0]] * 3)))


def test_coalesce_spans_the_terms_of_a_sum(first, pooled):
    merged = jax.jit(lambda: (first + pooled).coalesce())()
    assert_equal(merged.indices, i32([1, 2, 4, 9, 9, 9, 9]))
    assert_equal(densified(merged), FIRST + POOLED)


def test_an_empty_batch_has_a_zero_gradient(backend):
    grad = row_grad(SHAPE, i32([]), np.zeros((0, 2), np.float32))
    assert_equal(densified(grad), dense({}))


SCALINGS = {
    "right": (lambda g: g * 2, 2),
    "left": (lambda g: 0.5 * g, 0.5),
    "JAX scalar on the left": (lambda g: jnp.float32(3) * g, 3),
    "NumPy scalar on the left": (lambda g: np.float32(3) * g, 3),
    "traced": (lambda g: jax.jit(operator.mul)(g, 4.0), 4),
    "divided": (lambda g: g / 4, 0.25),
    "negated": (operator.neg, -1),
}


@pytest.mark.parametrize("how", SCALINGS)
def test_scaling_keeps_it_sparse(first, pooled, how):
    scale, factor = SCALINGS[how]
    assert_equal(scale(first).indices, first.indices)
    assert_equal(scale(first).to_dense(), FIRST * factor)
    assert_equal(scale(pooled).to_dense(), POOLED * factor)


def test_scaling_by_a_python_number_keeps_a_half_dtype():
    grad = row_grad(SHAPE, [4, 1, 4, 2], ROWS.astype(BFLOAT16))
    assert_equal((grad * 0.5).to_dense(), (FIRST / 2).astype(BFLOAT16))


def test_the_sum_of_row_grads_is_a_row_grad(first, second, pooled):
    total = jax.jit(lambda a, b, c: a + b + c)(first, second, pooled)
    assert is_row_grad(total)
    assert_equal(densified(total), FIRST + SECOND + POOLED)


def test_trees_of_gradients_accumulate_leaf_by_leaf(first, second):
    total = jax.tree.map(operator.add, [first, ROWS], [second, ROWS], is_leaf=is_row_grad)
    assert is_row_grad(total[0])
    assert_equal(densified(total), [FIRST + SECOND, 2 * ROWS])


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_adding_an_array_gives_an_array(first, kind):
    array = kind(SECOND)
    assert_equal([array + first, first + array], [FIRST + SECOND] * 2)
    assert_equal(array, SECOND)


def test_gradients_of_other_shapes_do_not_add(first):
    for other in row_grad((10, 2), [4, 1, 4, 2], ROWS), jnp.zeros((10, 2)):
        with pytest.raises((TypeError, ValueError), match=r"\(10, 2\)"):
            first + other


def test_it_passes_through_jit_cond_and_device_put(first, second):
    choose = jax.jit(lambda which, a, b: lax.cond(which, lambda: a, lambda: b))
    assert_equal(choose(False, first, second).to_dense(), SECOND)
    assert_equal(jax.device_put(first).to_dense(), FIRST)


def transformed(transformation):
    def use(grads, _):
        params = {"table": jnp.ones(SHAPE)}
        updates, _ = transformation.update(grads, transformation.init(params), params)
        return optax.apply_updates(params, updates)

    return use


def across_two(collective):
    def use(*grads):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *grads)
        return jax.vmap(lambda g: densified(collective(g, "i")), axis_name="i")(stacked)

    return use


def each_leaf(function):
    return lambda grads, _: jax.tree.map(function, grads)


def each_float(function):
    return lambda grads, _: on_floats(function, grads)


def partitioned(function, prepare=lambda floats: floats):
    """Maps `function` over the float halves, and combines them with the first's other half."""

    def use(*grads):
        floats, others = zip(*(eqx.partition(g, eqx.is_inexact_array) for g in grads), strict=True)
        return eqx.combine(jax.tree.map(function, *map(prepare, floats)), others[0])

    return use


OF_OPTAX = {
    "sgd": transformed(optax.sgd(0.5)),
    "sgd with a schedule": transformed(optax.sgd(optax.linear_schedule(2.0, 1.0, 5))),
    "sgd with momentum": transformed(optax.sgd(0.5, momentum=0.9)),
    "scale(-1)": transformed(optax.scale(-1)),
    "scale(2)": transformed(optax.scale(2)),
    "adam": transformed(optax.adam(0.5)),
    "adamw": transformed(optax.adamw(0.5)),
    "adafactor": transformed(optax.adafactor(0.5)),
    "clip, then adamw": transformed(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.5))),
    "adaptive_grad_clip": transformed(optax.adaptive_grad_clip(1.0)),
    "adagrad": transformed(optax.adagrad(0.5)),
    "clip": transformed(optax.clip(2)),
    "clip_by_global_norm": transformed(optax.clip_by_global_norm(1.0)),
    "clip_by_block_rms": transformed(optax.clip_by_block_rms(1.0)),
    "add_decayed_weights": transformed(optax.add_decayed_weights(0.5)),
    "scale_by_sign": transformed(optax.scale_by_sign()),
    "centralize": transformed(optax.centralize()),
    "add_noise": transformed(optax.add_noise(1.0, 0.5, key=0)),
    "zero_nans": transformed(optax.zero_nans()),
    "set_to_zero": transformed(optax.set_to_zero()),
    "apply_if_finite": transformed(optax.apply_if_finite(optax.identity(), 1)),
    "MultiSteps": transformed(optax.MultiSteps(optax.sgd(0.5), 1)),
}
USES = OF_OPTAX | {
    "tree.norm": lambda grads, _: optax.tree.norm(grads),
    "tree.sum": lambda grads, _: optax.tree.sum(grads),
    "tree.max": lambda grads, _: optax.tree.max(grads),
    "tree.vdot": optax.tree.vdot,
    "tree.add": optax.tree.add,
    "tree.cast": lambda grads, _: optax.tree.cast(grads, np.float16),
    "map add": lambda *grads: jax.tree.map(operator.add, *grads),
    "map maximum": lambda *grads: jax.tree.map(jnp.maximum, *grads),
    "map mean": lambda *grads: jax.tree.map(lambda a, b: (a + b) / 2, *grads),
    "map double": each_leaf(lambda x: 2 * x),
    "map square": each_leaf(jnp.square),
    "map plus one": each_leaf(lambda x: x + 1),
    "map cast": each_leaf(lambda x: x.astype(np.float32)),
    "map zeros_like": each_leaf(jnp.zeros_like),
    "map nan_to_num": each_leaf(jnp.nan_to_num),
    "map largest": lambda grads, _: jnp.stack([x.max() for x in jax.tree.leaves(grads)]).max(),
    "floats square": each_float(jnp.square),
    "floats clip": each_float(lambda x: x.clip(-5, 5)),
    "floats cast": each_float(lambda x: x.astype(BFLOAT16)),
    "floats add": lambda *grads: on_floats(operator.add, *grads),
    "floats add, reversed": lambda *grads: on_floats(lambda a, b: b + a, *grads[::-1]),
    "floats of the other": lambda *grads: on_floats(lambda a, b: b, *grads),
    "floats of three": lambda a, b: on_floats(lambda x, y, z: x + y + z, a, b, a),
    "floats add to zeros": lambda a, b: on_floats(operator.add, on_floats(jnp.zeros_like, a), b),
    "floats add to itself": lambda a, _: on_floats(operator.add, a, on_floats(jnp.square, a)),
    "partition": lambda a, _: eqx.combine(*eqx.partition(a, eqx.is_inexact_array)),
    "partition square": lambda a, _: partitioned(jnp.square)(a),
    "partition add": partitioned(operator.add),
    "partition, jit, add": partitioned(operator.add, jax.jit(lambda floats: floats)),
    "partition add to itself": lambda a, _: partitioned(operator.add)(a, a),
    "filter_jit": lambda a, b: eqx.filter_jit(lambda x: x)(a),
    "eqx.apply_updates": lambda a, _: eqx.apply_updates({"table": jnp.ones(SHAPE)}, a),
    "psum": across_two(lax.psum),
    "pmean": across_two(lax.pmean),
    "times a table": lambda grads, _: grads["table"] * (FIRST + 1),
    "times a row": lambda grads, _: grads["table"] * f32([2, 3]),
    "plus a number": lambda grads, _: grads["table"] + 1,
    "times another": lambda a, b: a["table"] * b["table"],
    "minus another": lambda a, b: a["table"] - b["table"],
    "taken from an array": lambda grads, _: jnp.ones(SHAPE) - grads["table"],
}


RIGHT = [
    *("centralize", "zero_nans", "set_to_zero", "apply_if_finite", "filter_jit"),
    *("map zeros_like", "map nan_to_num", "plus a number", "minus another", "taken from an array"),
    *("floats square", "floats clip", "floats cast", "floats add to itself"),
    *("partition", "partition square", "partition add to itself"),
]
# These are for gradients, so the remedy must be one for them.
REMEDIES = dict.fromkeys(OF_OPTAX, "ja.optim.lazy") | {
    "MultiSteps": "ja.sparse.sum",
    "eqx.apply_updates": "ja.optim.apply_updates",
    "tree.norm": "ja.sparse.global_norm",
}
# These call a method of the ids' leaf. Outside jit, JAX's keys give an error that names only that
# method. docs/errors.md quotes it, with the remedy.
MISSING_METHODS = ["tree.cast", "map cast", "map largest"]


def running(use):
    return lambda *grads: densified(USES[use](*({"table": grad} for grad in grads)))


@pytest.mark.parametrize("use", RIGHT)
def test_code_for_arrays_that_gives_the_dense_answer(first, second, use):
    run = running(use)
    assert_close([run(first, second), jax.jit(run)(first, second)], [run(FIRST, SECOND)] * 2)


@pytest.mark.parametrize("use", [use for use in USES if use not in RIGHT])
def test_code_for_arrays_that_gives_an_error_with_a_remedy(first, second, use):
    run = running(use)
    jax.eval_shape(run, FIRST, SECOND)
    remedy = REMEDIES.get(use, "is_leaf|to_dense")
    error = AssertionError if use == "tree.vdot" else (TypeError, ValueError)  # JAX's dot asserts.
    if use in MISSING_METHODS:
        with pytest.raises(NotImplementedError, match="Cannot call abstract method"):
            run(first, second)
    for each in [jax.jit(run)] if use in MISSING_METHODS else [run, jax.jit(run)]:
        with refused("RowGrad", remedy, error=error):
            each(first, second)
