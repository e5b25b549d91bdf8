"""Which gradients `ja.sparse.grad` keeps sparse, and that all of them are right."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn as ja
import reference
from helpers import (
    BFLOAT16,
    INEXACT,
    RUN_TIME_ERRORS,
    Promise,
    W,
    assert_close,
    assert_equal,
    bad_index,
    each_dtype,
    f32,
    i32,
    random_values,
)

from .training import check_gradient, densified, is_row_grad, row_grad, sparsity

TABLE = random_values(np.random.default_rng(0), (7, 3))
IDS = i32([[5, 1, 1, 0], [2, 5, 6, 1]])


def look(table, ids):
    return jnp.sin(ja.embedding(table, ids)).sum()


def pool(table, ids, **options):
    return jnp.sin(ja.embedding_bag(table, ids, **options)).sum()


def over_ids(function):
    return lambda table, ids: jax.vmap(function, (None, 0))(table, ids).sum()


def passed_through_jit(table, ids):
    same, scale = jax.jit(lambda table: (table, 2.0))(table)
    return scale * look(same, ids)


SPARSE = {
    "plain": look,
    "one id": lambda t, ids: look(t, ids[0, 0]),
    "constant ids": lambda t, ids: look(t, [3, 3, 4]),
    "vmap": over_ids(look),
    "nested vmap": over_ids(over_ids(look)),
    "vmap of a bag": over_ids(lambda t, ids: pool(t, ids.reshape(2, 2))),
    "vmap of offsets": over_ids(lambda t, ids: pool(t, ids, offsets=jnp.stack([0, ids[0] % 4]))),
    "vmap of weights alone": lambda t, ids: jax.vmap(
        lambda weights: pool(t, ids, mode="sum", per_sample_weights=weights)
    )(np.stack([f32(IDS), f32(IDS) / 3])).sum(),
    "nested jit": jax.jit(lambda t, ids: jax.jit(look)(t, ids) ** 2),
    "one jitted function twice": lambda t, ids: jax.jit(look)(t, ids) * jax.jit(look)(t, 6 - ids),
    "jit that closes over the table": lambda t, ids: jax.jit(lambda ids: look(t, ids))(ids),
    "jit that returns the table": passed_through_jit,
    "checkpoint": jax.checkpoint(look),
    "checkpoint of jit of vmap": jax.checkpoint(jax.jit(over_ids(look))),
    "named call": jax.named_call(look, name="tower"),
    "repeated lookups": lambda t, ids: look(t, ids[0]) * look(t, ids[1]) + look(t, ids),
    "lookups and bags": lambda t, ids: look(t, ids) + pool(t, ids) * pool(t, ids, mode="max"),
    "ids from the table": lambda t, ids: look(t, ja.embedding(t, ids).argmax(-1)),
    "rows fed to a scan": lambda t, ids: lax.scan(
        lambda total, rows: (jnp.sin(total + rows.sum()), None), 0.0, ja.embedding(t, ids)
    )[0],
    "read under stop_gradient": lambda t, ids: look(t, ids) * lax.stop_gradient(t).sum(),
}


@pytest.mark.parametrize("loss", SPARSE)
def test_a_table_that_is_only_looked_up_gets_a_row_grad(loss):
    assert is_row_grad(check_gradient(SPARSE[loss], TABLE, IDS))


DENSE = {
    "tied": lambda t, ids: jnp.sin(ja.embedding(t, ids) @ t.T).sum(),
    "penalty": lambda t, ids: look(t, ids) + (t**2).sum(),
    "penalty inside jit": jax.jit(lambda t, ids: look(t, ids) + (t**2).sum()),
    "jnp.take": lambda t, ids: jnp.sin(jnp.take(t, ids, axis=0)).sum(),
    "gather": lambda t, ids: jnp.sin(ja.gather(t, 0, ids[:, :3])).sum(),
    "index_add into it": lambda t, ids: jnp.sin(ja.index_add(t, 0, ids[0], TABLE[:4])).sum(),
}


@pytest.mark.parametrize("loss", DENSE)
def test_any_other_read_makes_the_gradient_an_array(loss):
    assert isinstance(check_gradient(DENSE[loss], TABLE, IDS), jax.Array)


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

EITHER = {
    "scan": lambda t, ids: lax.scan(lambda sum, ids: (sum + look(t, ids), None), 0.0, ids)[0],
    "scan beside a lookup": lambda t, ids: look(t, ids) * lax.map(lambda i: look(t, i), ids).sum(),
    "fori_loop": lambda t, ids: lax.fori_loop(0, 2, lambda i, sum: sum + look(t, ids[i]), 0.0),
    "cond": lambda t, ids: lax.cond(ids[0, 0] > 2, look, pool, t, ids),
    "cast": lambda t, ids: ja.embedding(t.astype(BFLOAT16), ids).astype(np.float32).sum(),
    "scaled": lambda t, ids: look(3 * t, ids),
    "sliced": lambda t, ids: look(t[2:], ids % 5),
    "transposed": lambda t, ids: look(t.T, ids % 3),
    "reshaped": lambda t, ids: look(t.reshape(3, 7), ids % 3),
    "custom_vjp": lambda t, ids: look(reverse_gradient(t), ids),
    "gradient penalty": lambda t, ids: (jax.grad(look)(t, ids) ** 2).sum(),
}


@pytest.mark.parametrize("loss", EITHER)
def test_a_gradient_that_may_be_dense_is_right(loss):
    check_gradient(EITHER[loss], TABLE, IDS)


def test_a_stack_of_tables_under_vmap_gets_the_right_gradient():
    check_gradient(lambda ts, ids: jax.vmap(look)(ts, ids).sum(), np.stack([TABLE, -TABLE]), IDS)


def test_a_row_grad_that_also_feeds_another_gradient_is_right():
    def loss(params, ids):
        table, offset = params
        return look(table + offset, ids)

    check_gradient(loss, (TABLE, TABLE[::-1]), IDS)


def test_each_leaf_of_a_pytree_gets_its_own_kind():
    Head = collections.namedtuple("Head", "kernel bias")
    params = {
        "tables": [TABLE, TABLE[::-1], TABLE[:4, :2]],
        "head": Head(W, f32(0.5)),
        "unused": TABLE,
        "nothing": None,
    }

    def loss(params, ids):
        (users, items, tags), head = params["tables"], params["head"]
        hidden = ja.embedding(users, ids[:, 0]) * ja.embedding_bag(items, ids)
        return jnp.sin(hidden @ head.kernel + ja.embedding(tags, ids[:, 1] % 4) + head.bias).sum()

    kinds = sparsity(check_gradient(loss, params, IDS))
    assert (kinds["tables"], kinds["head"]) == ([True] * 3, Head(False, False))


def test_one_array_passed_as_two_parameters_gets_two_gradients():
    table = jnp.asarray(TABLE)

    def loss(params):
        return look(params[0], IDS[0]) + 2 * look(params[1], IDS[1])

    assert_close(densified(ja.sparse.grad(loss)([table, table])), jax.grad(loss)([table, table]))


OFFSETS = i32([0, 3, 3, 6])
BAGS = {
    "2-D": (IDS, {}),
    "offsets, with an empty bag": (IDS.ravel(), {"offsets": OFFSETS}),
    "last offset": (IDS.ravel(), {"offsets": OFFSETS, "include_last_offset": True}),
    "padded and ignored": (IDS - 1, {"padding_idx": -3, "out_of_range": "ignore"}),
    "wrapped": (IDS * 3 - 8, {"out_of_range": "wrap"}),
}


@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_bags_of_each_layout_match_the_reference(rng, mode):
    cases = []
    for ids, options in BAGS.values():
        options = {**options, "mode": mode}
        if mode == "weighted":
            options |= {"mode": "sum", "per_sample_weights": random_values(rng, ids.shape)}
        shape = reference.embedding_bag(TABLE, ids, **options).shape
        cases.append((random_values(rng, shape), ids, options))

    def loss(tables):
        return sum(
            (ja.embedding_bag(table, ids, **options) * cotangent).sum()
            for table, (cotangent, ids, options) in zip(tables, cases, strict=True)
        )

    grads = jax.jit(ja.sparse.grad(loss))([TABLE] * len(cases))
    expected = [reference.embedding_bag_grad(c, TABLE, ids, **options) for c, ids, options in cases]
    assert_close(jax.jit(densified)(grads), expected)
    for ids, values, wanted in zip(
        *jax.jit(lambda gs: ([g.indices for g in gs], [g.values for g in gs]))(grads),
        expected,
        strict=True,
    ):
        summed = reference.index_add(0 * TABLE, 0, ids, np.asarray(values), out_of_range="ignore")
        assert_close(summed, wanted)


def test_per_sample_weights_get_their_gradient_beside_the_row_grad(rng):
    def loss(params, ids):
        return pool(params[0], ids, mode="sum", per_sample_weights=params[1])

    grads = check_gradient(loss, (TABLE, random_values(rng, IDS.shape)), IDS)
    assert sparsity(grads) == (True, False)


def test_the_padding_row_is_zero_even_for_a_nan_cotangent(backend):
    rows = f32([[np.nan] * 2, [1, 1], [np.nan] * 2, [1, 1], [1, 1]])
    grad = row_grad((3, 2), [2, 0, 2, 1, 1], rows, padding_idx=-1)
    assert_equal(grad.to_dense(), f32([[1, 1], [2, 2], [0, 0]]))


def test_lookups_of_one_table_keep_their_own_options():
    def loss(table, ids):
        padded = ja.embedding(table, ids, padding_idx=1)
        ignored = ja.embedding(table, ids - 2, out_of_range="ignore")
        wrapped = ja.embedding(table, ids - 2, out_of_range="wrap", padding_idx=0)
        return jnp.sin(padded + 2 * ignored + 3 * wrapped).sum()

    assert is_row_grad(check_gradient(loss, TABLE, IDS))


@each_dtype([dtype for dtype in INEXACT if dtype not in (np.float32, np.complex128)])
def test_the_gradient_has_the_dtype_of_the_table(rng, dtype):
    def loss(table, ids):
        return (abs(ja.embedding(table, ids)) ** 2).sum()

    grad = check_gradient(loss, random_values(rng, TABLE.shape, dtype), IDS)
    assert grad.values.dtype == dtype
    assert_close(jax.jit(lambda g: ((g + g) / 2).coalesce().to_dense())(grad), grad.to_dense())


@pytest.mark.x64
def test_ids_of_several_dtypes_share_a_gradient():
    def loss(table, ids):
        kinds = [np.uint8, np.int32, np.uint32, np.int64, np.uint64]
        return sum(look(table, ids.astype(kind)) for kind in kinds)

    assert is_row_grad(check_gradient(loss, TABLE, IDS))


@pytest.mark.x64
def test_an_ignored_int64_id_is_not_narrowed_to_a_row(backend):
    grad = row_grad((3, 1), np.array([2**32 + 1, 2]), f32([[1], [2]]), out_of_range="ignore")
    assert_equal(grad.to_dense(), f32([[0], [0], [2]]))


def test_many_lookups_of_a_bfloat16_row_add_in_float32(backend):
    grad = row_grad((2, 1), np.zeros(1000, np.int32), np.ones((1000, 1), BFLOAT16))
    assert_equal(grad.to_dense(), np.array([[1000], [0]], BFLOAT16))


@pytest.mark.parametrize("argnums", [-1, (1,), (2, 0)])
def test_argnums_picks_the_arguments_as_in_jax_grad(argnums):
    def loss(scale, first, second):
        return scale * look(first, IDS[0]) + pool(second, IDS)

    args = f32(2), TABLE, -TABLE
    grads = jax.jit(ja.sparse.grad(loss, argnums))(*args)
    assert sparsity(grads) == jax.tree.map(lambda position: position != 0, argnums)
    assert_close(densified(grads), jax.jit(jax.grad(loss, argnums))(*args))


def test_the_value_and_aux_are_those_of_jax():
    def loss(table, ids):
        return look(table, ids), {"rows": ja.embedding(table, ids), "ids": ids, "none": None}

    value, grad = jax.jit(jax.value_and_grad(loss, has_aux=True))(TABLE, IDS)
    both = jax.jit(ja.sparse.value_and_grad(loss, has_aux=True))(TABLE, IDS)
    grad_first = jax.jit(ja.sparse.grad(loss, has_aux=True))(TABLE, IDS)
    assert is_row_grad(both[1]) and is_row_grad(grad_first[0])
    assert_close(densified(both), (value, grad))
    assert_close(densified(grad_first), (grad, value[1]))


def test_other_arguments_reach_the_loss_as_they_are():
    def loss(table, ids, mode, repeats, *, squared):
        total = sum(pool(table, ids, mode=mode) for _ in range(repeats))
        return total**2 if squared else total

    args = TABLE, IDS, "sum", 2
    grad = ja.sparse.grad(loss)(*args, squared=True)
    assert is_row_grad(grad)
    assert_close(grad.to_dense(), jax.grad(loss)(*args, squared=True))


def test_aux_may_hold_what_is_not_an_array():
    _, aux = ja.sparse.grad(lambda t: (look(t, IDS), ("train", 3)), has_aux=True)(TABLE)
    assert aux == ("train", 3)


def test_a_loss_with_random_keys_and_side_effects_runs_once():
    seen = []

    def loss(table, key):
        key, dropout = jax.random.split(key)
        rows = ja.embedding(table, IDS) * jax.random.bernoulli(dropout, shape=(2, 4, 3))
        jax.debug.callback(seen.append, rows.sum())
        return rows.sum(), key

    key = jax.random.key(0)
    grad, new_key = jax.jit(ja.sparse.grad(loss, has_aux=True))(TABLE, key)
    jax.effects_barrier()
    assert len(seen) == 1
    expected, expected_key = jax.jit(jax.grad(loss, has_aux=True))(TABLE, key)
    assert_close(grad.to_dense(), expected)
    assert new_key == expected_key


def test_vmap_gives_a_gradient_for_each_example():
    actual = jax.jit(jax.vmap(lambda ids: ja.sparse.grad(look)(TABLE, ids).to_dense()))(IDS)
    assert_close(actual, jax.jit(jax.vmap(jax.grad(look), (None, 0)))(TABLE, IDS))


def test_a_constant_loss_has_a_gradient_of_zeros():
    assert_equal(ja.sparse.grad(lambda table: 3.0)(TABLE), np.zeros_like(TABLE))


@pytest.mark.parametrize(
    ("loss", "table", "message"),
    [
        (lambda t: ja.embedding(t, IDS), TABLE, "scalar"),
        (lambda t: ja.embedding(t, IDS).sum() * 1.0, i32(TABLE), "int32"),
    ],
)
def test_what_jax_grad_refuses_is_refused(loss, table, message):
    with pytest.raises(TypeError, match=message):
        ja.sparse.grad(loss)(table)


@pytest.mark.parametrize(
    "leaf", [np.uint32(0), "relu", jnp.tanh], ids=["count", "text", "function"]
)
def test_a_leaf_that_is_not_a_float_is_named_with_the_cure(leaf):
    with pytest.raises(TypeError, match=r"\['dropout'\]\[0\].*nnx.split.*eqx.partition"):
        ja.sparse.grad(lambda p: look(p["table"], IDS))({"table": TABLE, "dropout": [leaf]})


@pytest.mark.needs(Promise.RAISES)
@pytest.mark.parametrize(("op", "bad"), [("embedding", 7), ("embedding_bag", -1)])
def test_a_bad_id_raises_although_the_gradient_needs_no_lookup(backend, op, bad):
    grad = ja.sparse.grad(lambda table, ids: getattr(ja, op)(table, ids).sum())
    for run in grad, jax.jit(grad), jax.jit(lambda *args: grad(*args).to_dense()):
        with bad_index(op, bad, "(0, 1)", 7):
            jax.block_until_ready(run(TABLE, i32([[0, bad]])))
        jax.block_until_ready(run(TABLE, i32([[0, 1]])))


@pytest.mark.needs(Promise.RAISES)
def test_bad_offsets_raise_although_the_gradient_needs_no_lookup(backend):
    bag = functools.partial(ja.embedding_bag, indices=IDS.ravel(), mode="sum")
    grad = ja.sparse.grad(lambda table, offsets: bag(table, offsets=offsets).sum())
    with pytest.raises(RUN_TIME_ERRORS, match="offsets"):
        jax.block_until_ready(jax.jit(lambda *args: grad(*args).to_dense())(TABLE, i32([0, 5, 2])))


@pytest.mark.needs(Promise.FILLS)
def test_where_nothing_can_raise_a_bad_id_is_dropped(backend):
    grad = row_grad((3, 1), [3, -1, 1], f32([[1], [2], [4]]))
    assert_equal(grad.to_dense(), f32([[0], [4], [0]]))
