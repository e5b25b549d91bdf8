"""The values that a walk over a jaxpr computes with: arrays, and what is known of each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import zeros_like
from jax_aclnn._ops.terms import Terms, add_terms, joined
from jax_aclnn._walk.jaxprs import later


class Part(NamedTuple):
    """One summand of a gradient. Only the form that is asked for gets computed."""

    added_to: Callable[[Array | None], Array]  # The dense form plus a total, if there is one.
    terms: Callable[[], Terms]

    @classmethod
    def lazily(cls, added_to: Callable[[Any], Array], terms: Callable[[], Terms]) -> "Part":
        return cls(later(added_to), functools.cache(later(terms)))

    @classmethod
    def of(cls, terms: Terms, table: Any) -> "Part":
        def added_to(total: Array | None) -> Array:
            return add_terms(zeros_like(table) if total is None else total, terms, table.dtype)

        return cls.lazily(added_to, lambda: terms)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cast:
    """A parameter, and the dtypes that it has been cast to in turn."""

    parameter: Array
    dtypes: tuple[np.dtype, ...] = dataclasses.field(default=(), metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Value:
    """A variable of a jaxpr. `dense()` computes its array, which a sparse gradient avoids."""

    dense: Callable[[], Any]
    parts: tuple[Part, ...] | None = None  # Its summands if all are sparse, or () if it is zero.
    looked_up: bool = False  # The gradient of a lookup has gone into it.
    use: JaxprEqn | None = None  # The equation of the backward pass that made it dense.
    cast: Cast | None = None  # In the forward pass: the parameter that it is a cast of.

    @classmethod
    def of(cls, array: Any, use: JaxprEqn | None = None, looked_up: bool = False) -> "Value":
        return cls(lambda: array, None, looked_up, use)

    @classmethod
    def sum_of(cls, *parts: Part, looked_up: bool = True) -> "Value":
        def dense() -> Array | None:
            return functools.reduce(lambda total, part: part.added_to(total), parts, None)

        return cls(functools.cache(dense), parts, looked_up)

    @property
    def is_sparse(self) -> bool:
        return bool(self.parts)

    def terms(self) -> Terms:
        return joined([part.terms() for part in self.parts or ()])

    def holding(self, array: Any, cast: Cast | None = None) -> "Value":
        """A dense value for `array`, with this one's `looked_up` and `use`."""
        return Value(lambda: array, None, self.looked_up, self.use, cast)
