"""The static side of a `RowGrad`: its table, and what its pytree node holds besides leaves."""

import dataclasses
import weakref
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.arrays import Typed, spec_of
from jax_aclnn._core.bounds import in_range
from jax_aclnn._core.dtypes import exceeds

_MOST_MET = 16


class Layout(NamedTuple):
    """Of the table."""

    shape: tuple[int, ...]
    spec: tuple[Any, ...]

    @classmethod
    def of(cls, table: Typed) -> "Layout":
        return cls(table.shape, spec_of(table))

    @property
    def id_dtype(self) -> np.dtype:
        return np.dtype("int64" if exceeds(self.shape[0], "int32") else "int32")

    def padded(self, ids: Array) -> Array:
        """In one dtype, with the number of rows in place of every id outside the table."""
        return jnp.where(in_range(ids, self.shape[0]), ids.astype(self.id_dtype), self.shape[0])


@dataclasses.dataclass(eq=False)
class Structure:
    """What is left of a RowGrad when it is flattened.

    All RowGrads of one size have equal structures, as `cond` and `scan` need. So JAX lets a map
    pair the float leaves of two of them, which would add the rows of different ids. JAX does
    compare the structures when such a map starts. `__eq__` writes down which leaves met there, and
    the RowGrad that the map then builds is refused.
    """

    layout: Layout
    count: int
    # The leaves that these rows came with, and then those of each structure that this one has met.
    origins: list[tuple["weakref.ref[Any]", "weakref.ref[Any]"]]
    # A filter such as `eqx.partition` has put the ids aside. Two such halves are known to name the
    # same rows only if they hold the very same float leaf.
    lacks_ids: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return False
        leaf = 1 if self.lacks_ids and other.lacks_ids else 0
        for one, another in (self, other), (other, self):
            if not one.origins:  # A mask, which takes its leaves from the tree that it meets.
                one.origins[:] = another.origins[:1]
            elif another.origins and another.origins[0][leaf]() is not one.origins[0][leaf]():
                # The structures in jit's cache meet new ones for ever, so only the latest are kept.
                one.origins[1:] = [*one.origins[1:][-_MOST_MET:], another.origins[0]]
        return (self.layout, self.count) == (other.layout, other.count)

    def __hash__(self) -> int:
        return hash((self.layout, self.count))

    def __repr__(self) -> str:
        return f"{self.count} ids in a table of {self.layout.shape}"

    def __reduce__(self) -> Any:
        return Structure, (self.layout, self.count, [])

    def mixes_ids(self, sealed: Any, rows: Any) -> bool:
        """Whether these leaves are one RowGrad's ids, and rows that came from it and another."""
        if len(self.origins) < 2 or not isinstance(rows, Array):
            return False
        kept = [
            own_rows for own_ids, own_rows in self.origins if sealed is None or own_ids() is sealed
        ]
        return bool(kept) and not any(own_rows() is rows for own_rows in kept)
