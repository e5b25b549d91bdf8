"""A changed `TableSet` takes over a checkpoint, or refuses it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import BFLOAT16, W, assert_equal, f32, refused
from sparse.training import OPTIMIZERS, optimizer, stepped

from .model import by_kind
from .resuming import check_resuming

OP = "TableSet.migrate"


def table_set(row_multiple=1, **tables):
    specs = {name: ja.Table(x, 2) if isinstance(x, int) else x for name, x in tables.items()}
    return ja.TableSet(specs, {}, row_multiple=row_multiple)


def numbered(tables, first=1):
    """Each row of each array holds its own number, from `first`."""
    shapes = jax.eval_shape(tables.init, jax.random.key(0))
    return {
        k: jnp.zeros_like(x) + jnp.arange(first, first + len(x), dtype=x.dtype)[:, None]
        for k, x in shapes.items()
    }


def test_the_kept_rows_go_on_as_in_an_unbroken_run(tmp_path):
    check_resuming(tmp_path, 1, 1)


EVERY_OPTIMIZER = {name: optimizer(name) for name in OPTIMIZERS} | {
    "lazy": ja.optim.apply_if_finite(ja.optim.lazy(optax.adamw(0.1)), 1),
    "injected": optax.inject_hyperparams(ja.optim.adagrad, hyperparam_dtype="float32")(0.1),
}


@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_the_state_of_any_optimizer_follows_its_rows(name):
    half, opt = ja.Table(1, 2, "bfloat16"), EVERY_OPTIMIZER[name]
    old = table_set(8, a=ja.Table(2, 2, "bfloat16"), b=half)
    new = table_set(8, a=ja.Table(3, 2, "bfloat16"), A=half)

    def model(tables, first):
        return {"tables": numbered(tables, first), "head": jnp.full(8, first, "float32")}

    with jax.numpy_dtype_promotion("standard"):  # As optax needs.
        tree = stepped(opt, model(old, 1), model(old, 1))
    like = model(new, 20), opt.init(model(new, 20))
    migrated = new.migrate(tree, old, like=like, renamed={"b": "A"})
    pairs = zip(
        jax.tree.leaves_with_path(migrated), *map(jax.tree.leaves, (tree, like)), strict=True
    )
    for (path, got), saved, fresh in pairs:
        is_table = "bfloat16x2" in jax.tree_util.keystr(path)
        assert_equal(got, np.concatenate([saved[2:3], saved[:2], fresh[3:]]) if is_table else saved)


def test_tables_swap_their_names_change_their_dtype_and_start_afresh():
    old, new = table_set(a=1, b=1, c=1, d=1), table_set(a=1, b=1, c=1, d=ja.Table(2, 2, "bfloat16"))
    renamed = {"a": "b", "b": "a", "c": None}
    params = new.migrate(numbered(old), old, like=numbered(new, 20), renamed=renamed)
    expected = {"float32x2": f32([2, 1, 22]), "bfloat16x2": f32([4, 21]).astype(BFLOAT16)}
    assert_equal({key: x[:, 0] for key, x in by_kind(params).items()}, expected)


@pytest.mark.parametrize(
    ("other", "squares"), [("adagrad", 4), ("rowwise_adagrad", 0), ("ftrl", 0.1)]
)
def test_a_table_that_changes_its_group_keeps_all_of_its_state_or_none(other, squares):
    old, new = table_set(a=1, b=1), table_set(a=1, b=ja.Table(1, 2, group="g"))
    before = optax.partition({"default": optimizer("adagrad")}, old.labels)
    after = optax.partition(
        {"default": optimizer("adagrad"), "g": getattr(ja.optim, other)(0.1)}, new.labels
    )
    tree = stepped(before, numbered(old), numbered(old))
    params, state = new.migrate(tree, old, like=(numbered(new, 20), after.init(numbered(new))))
    assert_equal(params[new.key_of("b")], tree[0][old.key_of("b")][1:])
    moved = state.inner_states["g"].inner_state.sum_of_squares[new.key_of("b")]
    assert (moved == squares).all()


@pytest.mark.parametrize(("before", "after"), [(None, "g"), ("g", "h"), ("g", None)])
def test_groups_are_adopted_renamed_and_given_up_with_their_counts(before, after):
    old, new = (table_set(a=ja.Table(2, 2, group=group)) for group in (before, after))
    adam = optimizer("lazy_adam")
    first, second = (
        optax.partition({group: adam}, tables.labels) if group else adam
        for tables, group in [(old, before), (new, after)]
    )
    tree = stepped(first, numbered(old), numbered(old))
    migrated = new.migrate(tree, old, like=(numbered(new, 20), second.init(numbered(new))))
    assert_equal(jax.tree.leaves(migrated), jax.tree.leaves(tree))


def regrouped(first, second):
    """Trains a table under one optimizer and moves it to another: its rows, and their next step."""
    parts = {"first": first, "second": second}
    old, new = (table_set(a=ja.Table(2, 2, group=group)) for group in parts)
    before, after = (optax.partition(parts, tables.labels) for tables in (old, new))
    params = numbered(old)
    state = before.init(params)
    for _ in range(3):
        updates, state = before.update(numbered(old), state, params)
        params = ja.optim.apply_updates(params, updates)
    like = numbered(new, 20), after.init(numbered(new, 20))
    params, state = new.migrate((params, state), old, like=like)
    updates, _ = after.update(jax.tree.map(lambda x: x * 0 + 1e-3, params), state, params)
    return updates[new.key_of("a")]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ja.optim.lazy_adam(0.01), ja.optim.rowwise_adam(0.01)),
        (ja.optim.rowwise_adam(0.01), ja.optim.lazy_adam(0.01)),
        (ja.optim.ftrl(0.01), ja.optim.adagrad(0.01)),
        (ja.optim.adagrad(0.1), ja.optim.ftrl(0.1)),
        (ja.optim.adagrad(0.1), optax.contrib.schedule_free_sgd(0.1)),
    ],
    ids=["to rowwise", "from rowwise", "from ftrl", "to ftrl", "to a copy of the weights"],
)
def test_the_first_step_under_another_optimizer_is_small(first, second):
    with jax.numpy_dtype_promotion("standard"):
        assert 0 < abs(regrouped(first, second)).max() < 0.011


def test_a_group_that_splits_keeps_its_count_and_can_be_donated():
    adam = optimizer("lazy_adam")
    old = table_set(a=ja.Table(1, 2, group="sgd"), b=1, c=1)
    new = table_set(a=ja.Table(1, 2, group="g"), b=ja.Table(1, 2, group="g"), c=1)
    before = optax.partition({"default": adam, "sgd": optimizer("sgd")}, old.labels)
    after = optax.partition({"default": adam, "g": adam}, new.labels)
    tree = stepped(before, numbered(old), numbered(old))
    migrated = new.migrate(tree, old, like=(numbered(new), after.init(numbered(new))))
    _, state = jax.jit(lambda tree: tree, donate_argnums=0)(migrated)
    assert [each.inner_state.count for each in state.inner_states.values()] == [1, 1]
    assert (state.inner_states["g"].inner_state.mu[new.key_of("a")][:, 0] != 0).tolist() == [0, 1]


def test_a_leaf_that_is_named_like_a_vanishing_group_is_not_dropped():
    old, new = table_set(a=ja.Table(1, 2, group="user")), table_set(a=1)
    with refused(OP, "user/w.*no place"):
        new.migrate({"t": numbered(old), "user": {"w": W}}, old, like={"t": numbered(new)})


def test_many_tables_of_one_array():
    names = [f"t{i:04}" for i in range(2000)]
    old, new = (table_set(**dict.fromkeys(names, rows)) for rows in (1, 2))
    like = jax.tree.map(jnp.zeros_like, numbered(new))
    rows = new.migrate(numbered(old), old, like=like)[new.key_of("t0000")]
    assert rows[:, 0].reshape(-1, 2).tolist() == [[i + 1, 0] for i in range(2000)]


def test_a_table_that_changes_its_group_needs_its_parameters():
    old, new = table_set(a=2), table_set(a=ja.Table(2, 2, group="g"))
    for tree in ({}, {"params": numbered(old)}, numbered(new)):
        with refused(OP, "'a' needs a leaf"):
            new.migrate(tree, old, like=numbered(new))


def test_quantized_tables_and_numpy_arrays_migrate():
    old, new = table_set(b=2), table_set(a=1, b=2)
    tree, like = (jax.tree.map(ja.quantize, x) for x in (numbered(old), numbered(new, 20)))
    migrated = new.migrate(jax.device_get(tree), old, like=like)[new.key_of("b")]
    assert_equal(migrated.dequantize()[:, 0], f32([20, 1, 2]))
    migrated = new.migrate(numbered(old), old, like=jax.device_get(numbered(new, 20)))
    assert_equal(migrated[new.key_of("b")][:, 0], f32([20, 1, 2]))


def test_a_table_of_several_chunks(rng):
    old, new = table_set(b=1_200_000), table_set(a=3, b=1_200_001)
    rows = rng.random((1_200_000, 2), "float32")
    like = {new.key_of("b"): jnp.zeros((1_200_004, 2))}
    migrated = new.migrate({old.key_of("b"): jnp.asarray(rows)}, old, like=like)
    assert_equal(migrated[new.key_of("b")], np.pad(rows, [(3, 1), (0, 0)]))
    assert not like[new.key_of("b")].any()


@pytest.mark.parametrize(
    ("new", "renamed", "pattern"),
    [
        ({"a": 2, "c": 3}, {}, "'b' is not in the new set.*renamed"),
        ({"a": 2, "b": 2}, {}, "'b' cannot go from 3 x 2 to 2 x 2"),
        ({"a": 2, "b": ja.Table(3, 4)}, {}, "'b' cannot go from 3 x 2 to 3 x 4"),
        ({"a": 2, "b": 3}, {"c": "b"}, "renamed has 'c'"),
        ({"a": 2, "b": 3}, {"b": "c"}, "'b' is not in the new set.*'c'"),
        ({"b": 3}, {"a": "b"}, "'a' and 'b' would both become 'b'"),
    ],
    ids=str,
)
def test_a_change_that_would_lose_rows_is_refused(new, renamed, pattern):
    old, new = table_set(a=2, b=3), table_set(**new)
    with refused(OP, pattern):
        new.migrate(numbered(old), old, like=numbered(new), renamed=renamed)


def test_trees_that_do_not_fit_their_sets_or_each_other_are_refused():
    old, new = table_set(a=2), table_set(a=3)
    saved, fresh, adam = numbered(old), numbered(new), optimizer("lazy_adam")
    for tree, like, pattern in [
        (fresh, fresh, r"'a' needs a leaf of shape \(2, 2\)"),
        (saved, saved, "like was not made for the new set"),
        (optimizer("adagrad").init(saved), adam.init(fresh), "mu/float32x2.*no such leaf"),
        (adam.init(saved), optimizer("sgd").init(fresh), "mu/float32x2.*no place"),
        ({"tables": saved, "head": W}, {"tables": fresh}, "head.*no place"),
        (
            {"t": saved, "bias": W[0]},
            {"t": fresh, "bias": W[:, 0]},
            r"bias has shape \(2,\).*\(3,\)",
        ),
        ((saved, ja.KeyMap(2).init()), (fresh, ja.KeyMap(3).init()), "1/keys has.*KeyMap.migrate"),
        (numbered(table_set(z=2)), fresh, "'a' needs a leaf"),
        (list(saved.values()), list(fresh.values()), "under their keys"),
        (*((x, optax.scale_by_lbfgs(5).init(x)) for x in (saved, fresh)), "on its first axis"),
        (saved, jax.eval_shape(lambda: fresh), "real arrays"),
    ]:
        with refused(OP, pattern):
            new.migrate(tree, old, like=like)
