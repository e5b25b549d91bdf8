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
    from_weights: bool = False  # `Rule.first_state` gives its first value instead.


class Rule:
    name: ClassVar[str]
    state: ClassVar[tuple[State, ...]] = ()
    reads_weights: ClassVar[bool] = False

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        """The step, and the state after it."""
        raise NotImplementedError

    def first_state(self, named: Named) -> Array:
        """The first value of the state that is `from_weights`. `named` holds no state."""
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
    # A cell that has had no gradient takes no step, so the root's infinite slope must not count.
    root = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    return -_like(squares, named["rate"]) / (root + _like(squares, named["eps"]))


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
    """`power` is the exponent of the sum of squares. A rate of 0 changes nothing.

    The rule computes each weight from the state alone, so the state must start out giving the
    weight. But the weights or the rate may change between `init` and a cell's first gradient. So a
    cell is "new" while its sum of squares is still `start`, and a new cell keeps its weight until
    it has a gradient. Its `linear` is then centred again, unless it already gives the weight.
    """

    name = "ftrl"
    state = (*Adagrad.state, State("linear", "linear", from_weights=True))
    reads_weights = True

    def first_state(self, named: Named) -> Array:
        return 0 - self._divisor(named["start"], named) * named["weights"]

    def apply(self, gradient: Array, named: Named, row_axis: int) -> tuple[Array, Named]:
        named = {name: _like(gradient, x) for name, x in named.items()}
        weights, start, l1 = named["weights"], named["start"], named["l1"]
        is_new, square = named["squares"] == start, gradient * gradient
        moves = (named["rate"] != 0) & ~(is_new & (square == 0))
        squares = named["squares"] + square
        # A gradient that is too small to change the sum must still end the cell's being new.
        squares = jnp.where(squares == start, start * (1 + jnp.finfo(start.dtype).eps), squares)

        def excess_of(linear: Array) -> Array:
            return jnp.clip(linear, -l1, l1) - linear

        pull = self._divisor(named["squares"], named) * weights
        is_off = abs(excess_of(named["linear"]) - pull) > 1e-5 * abs(pull)
        growth = self._raised(squares, named) - self._raised(named["squares"], named)
        linear = jnp.where(is_new & is_off, -pull, named["linear"])
        linear += gradient - growth / self._rate(named) * weights
        excess = excess_of(linear)
        step = excess / jnp.where(excess == 0, 1, self._divisor(squares, named)) - weights
        state = {"squares": squares, "linear": linear}
        return jnp.where(moves, step, 0), {
            name: jnp.where(moves, new, named[name]) for name, new in state.items()
        }

    def _rate(self, named: Named) -> Array:
        return jnp.where(named["rate"] == 0, 1, named["rate"])

    def _raised(self, squares: Array, named: Named) -> Array:
        return jnp.where(named["power"] == 0.5, jnp.sqrt(squares), squares ** named["power"])

    def _divisor(self, squares: Array, named: Named) -> Array:
        """With no `l1`, a weight is `-linear` over this."""
        rate = self._rate(named)
        return self._raised(squares, named) / rate + (2 * named["l2"] + named["beta"] / rate)


SGD, ADAGRAD, ROWWISE_ADAGRAD, FTRL = Sgd(), Adagrad(), RowwiseAdagrad(), Ftrl()
ADAM, ROWWISE_ADAM = Adam(), RowwiseAdam()
