"""`ftrl` starts from the weights that it finds, and is otherwise Keras's rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja
from helpers import assert_same_bits, f32, random_values

from .training import stepped

each_form = pytest.mark.parametrize("form", ["dense", "sparse"])


def stepper(opt, form):
    @jax.jit
    def step(table, state, dense):
        rows = ja.sparse.RowGrad.from_rows(np.arange(len(table)), dense, table.shape)
        return stepped(opt, table, dense if form == "dense" else rows, state)

    return step


def keras_step(weights, squares, linear, grad, rate, l1):
    """With the power 0.5, and no l2 or beta."""
    linear = linear + grad - (np.sqrt(squares + grad**2) - np.sqrt(squares)) / rate * weights
    squares = squares + grad**2
    return (np.clip(linear, -l1, l1) - linear) * rate / np.sqrt(squares), squares, linear


@each_form
@pytest.mark.parametrize("rate", [0.1, optax.linear_schedule(0, 0.1, 1)], ids=["fixed", "warm-up"])
def test_a_pretrained_row_moves_on_whatever_the_state_was_made_for(backend, form, rate):
    opt, table, grad = ja.optim.ftrl(rate), jnp.ones((1, 3)), f32([[0.01, 0.001, 0]])
    step = stepper(opt, form)
    for other in table, 0 * table, -7 * table:
        same, state = step(table, opt.init(other), 0 * grad)
        assert_same_bits(same, table)
        moved, _ = step(table, state, grad)
        np.testing.assert_allclose(moved, [[0.99684, 0.999684, 1]], atol=2e-6)


@each_form
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [{"l1": 0.1, "l2": 3.0, "beta": 1.0}, {"initial_accumulator_value": 0.0}],
    ids=["penalties", "no accumulator"],
)
def test_a_cell_that_has_had_no_gradient_keeps_its_bits(rng, form, dtype, options):
    opt, table = ja.optim.ftrl(0.1, **options), random_values(rng, (3, 17), dtype)
    step, grad = stepper(opt, form), np.eye(3, 17, dtype=table.dtype)
    after, _ = step(*step(table, opt.init(table), grad), grad)
    assert ((after == table) == (grad == 0)).all()


def test_init_gives_the_linear_term_that_keeps_the_weights():
    opt = ja.optim.ftrl(0.5, initial_accumulator_value=4.0, l2=0.5, beta=1.0)
    assert_same_bits(opt.init(f32([0, 1, -2])).linear, f32([0, -7, 14]))


@each_form
@pytest.mark.parametrize("size", [1e-5, 1.0], ids=["too small for the sum", "large"])
def test_from_zeros_it_is_the_rule_of_keras(backend, rng, form, size):
    schedule, l1 = optax.linear_schedule(0.3, 0.05, 5), size / 2
    opt, table = ja.optim.ftrl(schedule, l1=l1), jnp.zeros((2, 17))
    step, state, expected = stepper(opt, form), opt.init(table), (0.0, 0.1, 0.0)
    for count in range(6):
        grad = size * random_values(rng, table.shape)
        table, state = step(table, state, grad)
        expected = keras_step(*expected, grad.astype(float), float(schedule(count)), l1)
    np.testing.assert_allclose(table, expected[0], atol=1e-5 * size)


@each_form
@pytest.mark.parametrize("size", [1e-5, 1.0], ids=["too small for the sum", "large"])
def test_cells_that_the_rule_of_keras_has_trained_go_on_as_they_did(backend, rng, form, size):
    first, second = size * random_values(rng, (2, 2, 17)).astype(float)
    saved = keras_step(f32(size * random_values(rng, (2, 17))), 0.1, 0.0, first, 0.1, size / 2)
    state = ja.optim.FtrlState(jnp.int32(1), f32(saved[1]), f32(saved[2]))
    table, _ = stepper(ja.optim.ftrl(0.1, l1=size / 2), form)(f32(saved[0]), state, f32(second))
    np.testing.assert_allclose(
        table, keras_step(*saved, second, 0.1, size / 2)[0], atol=1e-5 * size
    )


def test_steps_too_small_for_a_half_table_add_up_in_the_state(backend):
    opt, table = ja.optim.ftrl(1.0), jnp.ones((1, 1), "bfloat16")
    step, state = stepper(opt, "sparse"), opt.init(2 * table)
    for _ in range(200):
        table, state = step(table, state, jnp.full_like(table, 5e-5))
    assert table.item() == pytest.approx(1 - 200 * 5e-5 / 0.1**0.5, abs=0.004)
