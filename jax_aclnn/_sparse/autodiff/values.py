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
from jax_aclnn._sparse.autodiff.jaxprs import later
from jax_aclnn._sparse.terms import Terms, add_terms, joined


class Part(NamedTuple):
    """One summand of a gradient. Only the form that is asked for gets computed."""

    dense: Callable[[], Array]
    terms: Callable[[], Terms]

    @classmethod
    def lazily(cls, dense: Callable[[], Array], terms: Callable[[], Terms]) -> "Part":
        return cls(functools.cache(later(dense)), functools.cache(later(terms)))

    @classmethod
    def of(cls, terms: Terms, table: Any) -> "Part":
        return cls.lazily(lambda: add_terms(zeros_like(table), terms, table.dtype), lambda: terms)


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
        def dense() -> Array:
            return sum((part.dense() for part in parts[1:]), parts[0].dense())

        return cls(functools.cache(dense), parts, looked_up)

    @property
    def is_sparse(self) -> bool:
        return bool(self.parts)

    def terms(self) -> Terms:
        return joined([part.terms() for part in self.parts or ()])

    def holding(self, array: Any, cast: Cast | None = None) -> "Value":
        """A dense value for `array`, with this one's `looked_up` and `use`."""
        return Value(lambda: array, None, self.looked_up, self.use, cast)
