"""The optimizers against NumPy references, and under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_aclnn as ja
from helpers import (
    HALVES,
    Promise,
    assert_close,
    assert_equal,
    assert_same_bits,
    at_each_simd_level,
    bad_index,
    f32,
    i32,
    random_ids,
    random_values,
    refused,
    stack,
)

from .reference_optimizers import REFERENCES, train_on_squared_error
from .training import (
    assert_tracks,
    each_mechanism,
    each_optimizer,
    optimizer,
    regression,
    squared_error,
    step_function,
    train,
)


def sum_of_rows(table, ids):
    return ja.embedding(table, ids).sum()


def assert_matches(params, state, reference):
    assert_tracks(params, reference.param)
    assert_tracks(state._asdict(), {"count": reference.count, **reference.state})


@pytest.mark.parametrize(
    ("name", "rate", "batches", "expected"),
    [
        ("sgd", 0.5, [[1, 1, 2]], [0, -1, -0.5]),
        ("adagrad", 0.5, [[1, 1, 2]], [0, -0.5, -0.5]),
        ("lazy_adam", 0.1, [[0], [1]], [-0.1, -0.074414, 0]),
    ],
)
def test_worked_values(name, rate, batches, expected):
    batches = [(i32(ids),) for ids in batches]
    table, _ = train(optimizer(name, rate), sum_of_rows, jnp.zeros((3, 1)), batches)
    np.testing.assert_allclose(table[:, 0], expected, atol=1e-6)


@each_optimizer
def test_twenty_steps_match_the_reference(backend, rng, name):
    table, batches = regression(rng, 20, width=19)
    params, state = train(optimizer(name), squared_error, table, batches)
    assert_matches(params, state, train_on_squared_error(name, table, batches))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adagrad", {"initial_accumulator_value": 0.5, "eps": 0.25}),
        ("rowwise_adagrad", {"eps": 0.25}),
        ("lazy_adam", {"b1": 0.5, "b2": 0.75, "eps": 0.25}),
        ("rowwise_adam", {"b1": 0.5, "b2": 0.75, "eps": 0.25}),
        ("ftrl", {"l1": 0.5, "l2": 0.25, "beta": 2.0, "initial_accumulator_value": 0.0}),
        ("ftrl", {"learning_rate_power": -0.3, "l1": 0.1}),
        ("ftrl", {"learning_rate_power": 0.0}),
    ],
    ids=str,
)
def test_other_settings_match_the_reference(backend, rng, name, options):
    table, batches = regression(rng, 5)
    params, state = train(optimizer(name, **options), squared_error, table, batches)
    assert_matches(params, state, train_on_squared_error(name, table, batches, **options))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_weight_that_ftrl_removes_is_exactly_zero(backend, rng, dtype):
    table = random_values(rng, (3, 17), dtype)
    batches = [(i32([0, 2, 0]),)]
    params, _ = train(optimizer("ftrl", l1=1000.0), sum_of_rows, table, batches)
    assert_equal(params, table * np.array([[0], [1], [0]], dtype))


def test_ftrl_needs_params_and_stands_still_at_a_rate_of_zero(backend):
    opt, table = optimizer("ftrl", 0.0), jnp.ones((3, 2))
    with refused("ftrl", "params"):
        opt.update(table, opt.init(table))
    with refused("ftrl", "learning_rate_power", "at most 0"):
        optimizer("ftrl", learning_rate_power=0.5)
    params, state = train(opt, sum_of_rows, table, [(i32([1]),)])
    assert_equal((params, state[1:]), (table, opt.init(table)[1:]))


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad", "lazy_adam", "rowwise_adam"])
def test_the_default_eps_shows_on_tiny_gradients(name):
    batches = [(i32([1]), f32([[1e-10, 1e-8, 1e-6]]))]
    table = np.zeros((2, 3), np.float32)
    params, _ = train(optimizer(name), squared_error, table, batches)
    np.testing.assert_allclose(params, train_on_squared_error(name, table, batches).param, 1e-4)


@each_optimizer
def test_a_schedule_is_read_at_the_number_of_finished_steps(rng, name):
    schedule = optax.linear_schedule(0.3, 0.05, 3)
    table, batches = regression(rng, 5)
    params, state = train(optimizer(name, schedule), squared_error, table, batches)
    assert_matches(params, state, train_on_squared_error(name, table, batches, schedule))


@each_mechanism
def test_ids_are_merged_across_lookups_and_bags(backend, rng, name):
    def loss(table, ids, weights):
        pooled = ja.embedding_bag(table, ids, mode="sum", per_sample_weights=weights)
        return pooled.sum() + ja.embedding_bag(table, ids).sum() + sum_of_rows(table, ids[0])

    table = random_values(rng, (12, 3))
    batches = [(random_ids(rng, (2, 4), 12), np.abs(random_values(rng, (2, 4)))) for _ in range(4)]
    reference = REFERENCES[name](table, 0.1)
    for ids, weights in batches:
        reference.step_on_rows(ids, (weights + 1 / 4 + f32([[1], [0]]))[..., None])
    assert_matches(*train(optimizer(name), loss, table, batches), reference)


@each_optimizer
def test_a_dense_leaf_of_any_rank_names_every_row(rng, name):
    shapes = [(), (4,), (4, 3), (4, 3, 2)]
    params = [random_values(rng, shape) for shape in shapes]
    steps = [[random_values(rng, shape) for shape in shapes] for _ in range(3)]
    steps[-1] = [0 * grad for grad in steps[-1]]

    def loss(params, grads):
        return sum((param * grad).sum() for param, grad in zip(params, grads, strict=True))

    actual, state = train(optimizer(name), loss, params, [(grads,) for grads in steps])
    for i, param in enumerate(params):
        reference = REFERENCES[name](param, 0.1)
        for grads in steps:
            reference.step(grads[i])
        own_state = state._replace(**{field: getattr(state, field)[i] for field in reference.state})
        assert_matches(actual[i], own_state, reference)


def test_a_named_row_keeps_moving_under_lazy_adam_when_its_gradient_is_zero():
    def loss(table, ids, scale):
        return scale * sum_of_rows(table, ids)

    batches = [(i32([0, 1]), 1.0), (i32([0, 0]), 0.0)]
    table, _ = train(optimizer("lazy_adam"), loss, jnp.zeros((2, 1)), batches)
    np.testing.assert_allclose(table[:, 0], [-0.167006, -0.1], atol=1e-6)


def test_terms_that_cancel_leave_their_row_as_it_was(backend, rng):
    def ranking_loss(table, liked, sampled):
        return (0.7 * (ja.embedding(table, liked) - ja.embedding(table, sampled))).sum()

    table = random_values(rng, (3, 4))
    params, _ = train(optimizer("rowwise_adagrad"), ranking_loss, table, [(i32([1]), i32([1]))])
    assert_equal(params, table)


SKIPPING = {"padding_idx": 4, "out_of_range": "ignore"}
# Each names rows 1 and 2 alone. Rows 0 and 5 are where a clamped or wrapped id would land.
LOOKUPS = {
    "embedding": lambda t: ja.embedding(t, [1, -1, 4, 6, 2, -6], **SKIPPING),
    "sum": lambda t: ja.embedding_bag(t, [[1, -1, 4], [6, 2, -6]], mode="sum", **SKIPPING),
    "mean": lambda t: ja.embedding_bag(t, [[1, 2, 4], [6, 4, -1]], mode="mean", **SKIPPING),
    "max": lambda t: ja.embedding_bag(t, [[1, 4], [-1, 2], [4, 6]], mode="max", **SKIPPING),
    "last offset": lambda t: ja.embedding_bag(t, [1, 2, 0, 99], [0, 2], include_last_offset=True),
}


@each_mechanism
def test_padded_and_ignored_ids_touch_no_row_and_no_state(rng, name):
    def loss(tables):
        return sum(LOOKUPS[key](table).sum() for key, table in tables.items())

    opt = optimizer(name)
    tables = {key: random_values(rng, (6, 3)) for key in LOOKUPS}
    # With momentum in the state, even a zero gradient would move a row.
    state = jax.tree.map(jnp.ones_like, opt.init(tables))
    new_tables, new_state, _ = jax.jit(step_function(opt, loss))(tables, state)

    def changed_rows(old, new):
        return np.flatnonzero((old != new).reshape(6, -1).any(axis=1)).tolist()

    assert jax.tree.map(changed_rows, tables, new_tables) == {key: [1, 2] for key in LOOKUPS}
    for old, new in zip(jax.tree.leaves(state[1:]), jax.tree.leaves(new_state[1:]), strict=True):
        assert set(changed_rows(old, new)) <= {1, 2}


@each_mechanism
def test_a_batch_of_padding_changes_nothing_but_the_count(backend, name):
    def loss(table, ids):
        return (ja.embedding(table, ids, **SKIPPING) * np.nan).sum()

    opt = optimizer(name)
    table = f32([[-0.0], [np.inf], [1], [2], [3]])
    params, state = train(opt, loss, table, [(i32([4, -1, 5]),), (i32([]),)])
    assert_same_bits((params, state), (table, opt.init(table)._replace(count=i32(2))))


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(REFERENCES, HALVES[::-1] * 3, strict=True)), ids=str
)
def test_a_half_table_is_updated_from_float32_sums(rng, name, dtype):
    table = random_values(rng, (4, 17), dtype)
    ids = i32([0] * 3001 + [2])
    reference = REFERENCES[name](table, 2.0**-4)
    reference.step_on_rows(ids, 1.0)
    params, state = train(optimizer(name, 2.0**-4), sum_of_rows, table, [(ids,)])
    assert params.dtype == dtype
    unit = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(f32(params), reference.param, rtol=unit, atol=unit / 16)
    for field, expected in reference.state.items():
        np.testing.assert_allclose(getattr(state, field), expected, rtol=2 * unit)


@pytest.mark.x64
@each_mechanism
def test_a_float64_table_is_updated_in_float64(rng, name):
    table, batches = regression(rng, 3)
    table = table.astype(np.float64)
    batches = [(ids.astype(np.int64), targets.astype(np.float64)) for ids, targets in batches]
    params, _ = train(optimizer(name), squared_error, table, batches)
    np.testing.assert_allclose(params, train_on_squared_error(name, table, batches).param, 1e-11)


@pytest.mark.needs(Promise.KERNELS)
@each_optimizer
def test_a_large_batch_gives_the_same_bits_at_each_simd_level(backend, rng, name):
    table, [batch] = regression(rng, 1, rows=3000, width=67, count=6000)
    options = {} if name in ("sgd", "ftrl") else {"eps": 0.25}
    opt = optimizer(name, **options)
    step = jax.jit(step_function(opt, squared_error))
    result, *others = at_each_simd_level(lambda: step(table, opt.init(table), *batch)[:2])
    for other in others:
        assert_same_bits(other, result)
    assert_matches(*result, train_on_squared_error(name, table, [batch], **options))


@each_mechanism
def test_an_eager_step_leaves_its_arguments_alone(rng, name):
    table, [batch] = regression(rng, 1)
    opt = optimizer(name)
    params, state = jnp.array(table), opt.init(table)
    grads = ja.sparse.grad(squared_error)(params, *batch)
    updates, new_state = opt.update(grads, state)
    reference = train_on_squared_error(name, table, [batch])
    assert_matches(ja.optim.apply_updates(params, updates), new_state, reference)
    assert_equal((params, state), (table, opt.init(table)))


@each_optimizer
def test_a_step_works_where_implicit_promotion_is_forbidden(name):
    def loss(params):
        return ja.embedding_bag(params["table"], [[0, 1]]).sum() + params["dense"].sum()

    params = {key: jnp.ones((3, 2), jnp.bfloat16) for key in ("table", "dense")}
    opt = optax.chain(ja.optim.clip_by_global_norm(1.0), optimizer(name))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result, _, _ = jax.eval_shape(step_function(opt, loss), params, opt.init(params))
    assert {leaf.dtype for leaf in result.values()} == {np.dtype(jnp.bfloat16)}


def test_steps_run_inside_scan(rng):
    table, batches = regression(rng, 5)
    opt = optimizer("lazy_adam")
    step = step_function(opt, squared_error)
    (params, state), _ = lax.scan(
        lambda carry, batch: (step(*carry, *batch)[:2], None),
        (table, opt.init(table)),
        stack(batches),
    )
    assert_matches(params, state, train_on_squared_error("lazy_adam", table, batches))


@pytest.mark.parametrize(
    ("name", "mapped"),
    [("rowwise_adagrad", "everything"), ("lazy_adam", "batches"), ("adagrad", "rates")],
)
def test_vmap_of_a_step_trains_each_model_alone(rng, name, mapped):
    axes = [
        0 if mapped in ("everything", kind) else None for kind in ("tables", "batches", "rates")
    ]
    drawn = [(*regression(rng, 1), f32(rate)) for rate in (0.1, 0.2, 0.3)]
    models = [[m[i] if a == 0 else drawn[0][i] for i, a in enumerate(axes)] for m in drawn]

    def run(table, batches, rate):
        opt = optimizer(name, rate)
        return step_function(opt, squared_error)(table, opt.init(table), *batches[0])[:2]

    args = [stack(drawn)[i] if axis == 0 else drawn[0][i] for i, axis in enumerate(axes)]
    results = jax.jit(jax.vmap(run, axes))(*args)
    for i, model in enumerate(models):
        own = jax.tree.map(lambda x, i=i: np.asarray(x)[i], results)
        assert_matches(*own, train_on_squared_error(name, *model))


@pytest.mark.x64
@each_mechanism
def test_the_gradient_through_a_step_matches_finite_differences(rng, name):
    table, [(ids, targets)] = regression(rng, 1, rows=6)
    point = [table.astype(np.float64), targets.astype(np.float64), np.float64(0.1)]
    options = {"eps": 0.5}

    def after_step(table, targets, rate):
        opt = optimizer(name, rate, **options)
        step = step_function(opt, squared_error)
        return jnp.sin(step(table, opt.init(table), ids, targets)[0]).sum()

    def expected(table, targets, rate):
        trained = train_on_squared_error(name, table, [(ids, targets)], rate, **options)
        return np.sin(trained.param).sum()

    grads = jax.jit(jax.grad(after_step, (0, 1, 2)))(*point)
    for i, grad in enumerate(grads):
        nudge = 1e-6 * rng.standard_normal(grad.shape)
        above, below = ([*point[:i], point[i] + d, *point[i + 1 :]] for d in (nudge, -nudge))
        change = (expected(*above) - expected(*below)) / 2
        np.testing.assert_allclose(np.vdot(grad, nudge), change, rtol=1e-5)


@pytest.mark.needs(Promise.RAISES)
@each_optimizer
def test_a_bad_id_raises_from_a_step(backend, name):
    opt, table = optimizer(name), jnp.zeros((3, 2))
    step = step_function(opt, sum_of_rows)
    with bad_index("embedding", 3, 1, 3):
        jax.jit(lambda *args: step(*args)[0])(
            table, opt.init(table), i32([0, 3])
        ).block_until_ready()


def test_a_state_for_another_table_is_refused():
    opt = optimizer("adagrad")
    grad = ja.sparse.grad(sum_of_rows)(jnp.zeros((5, 2)), i32([4]))
    with pytest.raises((TypeError, ValueError), match=r"\(3, 2\)"):
        opt.update(grad, opt.init(jnp.zeros((3, 2))))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("adagrad", "initial_accumulator_value", -0.1),
        ("rowwise_adagrad", "eps", np.nan),
        ("lazy_adam", "b1", 1.0),
        ("lazy_adam", "b2", -0.5),
        ("lazy_adam", "eps", -1),
    ],
)
def test_a_setting_out_of_range_is_refused(name, setting, value):
    with refused(name, f"{setting} must be", f"got {value}"):
        optimizer(name, **{setting: value})


@each_optimizer
def test_a_learning_rate_that_is_no_scalar_is_refused(name):
    opt = optimizer(name, f32([1, 2]))
    with refused(name, "learning rate", r"\(2,\)"):
        opt.update(f32([1, 1]), opt.init(f32([1, 1])))


@each_optimizer
def test_integer_parameters_are_refused(name):
    opt = optimizer(name)
    with refused(name, "int32"):
        opt.update(i32([1]), opt.init(i32([1])))


def test_apply_updates_keeps_dtypes_and_skips_none():
    params = {"half": jnp.ones(2, jnp.bfloat16), "absent": None}
    updated = ja.optim.apply_updates(params, {"half": f32([1, 2]), "absent": None})
    assert_close(updated, {"half": np.array([2, 3], jnp.bfloat16), "absent": None})
