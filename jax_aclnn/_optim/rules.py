"""The arithmetic of each optimizer, on a whole parameter or on the merged rows of a gradient.

`cpp/core/rules.h` has a struct for each, of the same name and with the same settings and state.
"""

from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core.arrays import with_trailing_axes

# A rule's settings and state, by name. If the rule reads the parameter, "weights" holds it in a
# widened dtype. A setting is a scalar, or has the axes that vmap has added to the gradient.
Named = Mapping[str, Array]


class State(NamedTuple):
    """One array of a rule's state."""

    name: str  # Its name in `Named` and in the C++ struct.
    field: str  # Its name in the optimizer's named tuple.
    per_row: bool = False  # It has one number for each row, and not for each cell.
    initial: str | None = None  # The optimizer's argument that gives its first value. None means 0.


class Rule:
    name: ClassVar[str]
    state: ClassVar[tuple[State, ...]] = ()
    reads_weights: ClassVar[bool] = False

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        """The step, and the state after it."""
        raise NotImplementedError

    def needs_weights(self, settings: Collection[str]) -> bool:
        return self.reads_weights or "decay" in settings

    def step(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        """`apply`, with weight decay if the settings have it."""
        step, state = self.apply(gradient, named, row_axis)
        if "decay" in named:
            step -= _like(step, named["decay"]) * named["weights"]
        return step, state

    def __repr__(self) -> str:
        return self.name


def _like(x: Array, setting: Array) -> Array:
    return with_trailing_axes(setting, x.ndim)


def _adaptive_rate(named: Named, squares: Array) -> Array:
    return -_like(squares, named["rate"]) / (jnp.sqrt(squares) + _like(squares, named["eps"]))


def _squared(gradient: Array, state: State, row_axis: int) -> Array:
    columns = tuple(range(row_axis + 1, gradient.ndim))
    return jnp.mean(gradient * gradient, columns) if state.per_row else gradient * gradient


class Sgd(Rule):
    name = "sgd"

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        return -_like(gradient, named["rate"]) * gradient, {}


class Adagrad(Rule):
    name = "adagrad"
    state = (State("squares", "sum_of_squares", initial="initial_accumulator_value"),)

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        squares = named["squares"] + _squared(gradient, self.state[0], row_axis)
        return gradient * _like(gradient, _adaptive_rate(named, squares)), {"squares": squares}


class RowwiseAdagrad(Adagrad):
    name = "rowwise_adagrad"
    state = (Adagrad.state[0]._replace(per_row=True),)


class Adam(Rule):
    """`mean_gain` is 1 - b1 and `square_gain` is 1 - b2. The rate holds the bias correction."""

    name = "adam"
    state = (State("squares", "nu"), State("means", "mu"))

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        squares, means = named["squares"], named["means"]
        latest = _squared(gradient, self.state[0], row_axis)
        squares += _like(squares, named["square_gain"]) * (latest - squares)
        means += _like(gradient, named["mean_gain"]) * (gradient - means)
        step = means * _like(means, _adaptive_rate(named, squares))
        return step, {"squares": squares, "means": means}


class RowwiseAdam(Adam):
    name = "rowwise_adam"
    state = (State("squares", "nu", per_row=True), State("means", "mu"))


class Ftrl(Rule):
    """`power` is the exponent of the sum of squares. A rate of 0 changes nothing."""

    name = "ftrl"
    state = (*Adagrad.state, State("linear", "linear"))
    reads_weights = True

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        rate, power, l1, l2, beta = (
            _like(gradient, named[name]) for name in ("rate", "power", "l1", "l2", "beta")
        )
        moves, rate = rate != 0, jnp.where(rate == 0, 1, rate)
        squares = named["squares"] + gradient * gradient
        before, after = (
            jnp.where(power == 0.5, jnp.sqrt(x), x**power) for x in (named["squares"], squares)
        )
        linear = named["linear"] + (gradient - (after - before) / rate * named["weights"])
        excess = jnp.clip(linear, -l1, l1) - linear
        weights = excess / jnp.where(excess == 0, 1, after / rate + (2 * l2 + beta / rate))
        state = {"squares": squares, "linear": linear}
        return jnp.where(moves, weights - named["weights"], 0), {
            name: jnp.where(moves, new, named[name]) for name, new in state.items()
        }


SGD, ADAGRAD, ROWWISE_ADAGRAD, FTRL = Sgd(), Adagrad(), RowwiseAdagrad(), Ftrl()
ADAM, ROWWISE_ADAM = Adam(), RowwiseAdam()
