"""The static part of a `RowGrad`: its table's layout, and the data of its pytree node."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.arrays import Typed, spec_of
from jax_aclnn._core.bounds import in_range
from jax_aclnn._core.dtypes import index_dtype

_MOST_MET = 16


class Layout(NamedTuple):
    """The shape and the sharding of a table."""

    shape: tuple[int, ...]
    spec: tuple[Any, ...]

    @classmethod
    def of(cls, table: Typed) -> "Layout":
        return cls(table.shape, spec_of(table))

    @property
    def id_dtype(self) -> np.dtype:
        return index_dtype(self.shape[0])

    def padded(self, ids: Array) -> Array:
        """`ids` in `id_dtype`. Each id outside the table becomes the number of rows."""
        return jnp.where(in_range(ids, self.shape[0]), ids.astype(self.id_dtype), self.shape[0])


@dataclasses.dataclass(eq=False)
class Structure:
    """The pytree data of a RowGrad, which also catches maps over two RowGrads.

    `cond` and `scan` need all RowGrads of one size to have equal structures. So JAX allows
    `jax.tree.map(f, a, b)`, although row i of `a` and row i of `b` belong to different ids.

    JAX compares the two structures when such a map starts. `__eq__` uses that moment to record, in
    each structure, the leaves of the other. When the map then builds its result, `mixes_ids` sees
    the record, and the result is refused. This misses some maps, such as one whose `f` is jitted.
    """

    layout: Layout
    count: int
    # Weak references to pairs of leaves (ids, rows). The first pair is this RowGrad's own. The
    # others are from the structures that this one has been compared with.
    origins: list[tuple[Callable[[], Any], Callable[[], Any]]]
    # True if a filter such as `eqx.partition` has replaced the ids with None. Two such RowGrads are
    # known to name the same rows only if their float leaves are the same object.
    lacks_ids: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return False
        leaf = 1 if self.lacks_ids and other.lacks_ids else 0
        for one, another in (self, other), (other, self):
            if not one.origins:  # A mask has no arrays of its own, so it takes the other's.
                one.origins[:] = another.origins[:1]
            elif another.origins and another.origins[0][leaf]() is not one.origins[0][leaf]():
                # A structure in jit's cache is compared on every call, so keep only the latest.
                one.origins[1:] = [*one.origins[1:][-_MOST_MET:], another.origins[0]]
        return (self.layout, self.count) == (other.layout, other.count)

    def __hash__(self) -> int:
        return hash((self.layout, self.count))

    def __repr__(self) -> str:
        return f"{self.count} ids in a table of {self.layout.shape}"

    def __reduce__(self) -> Any:
        return Structure, (self.layout, self.count, [])

    def mixes_ids(self, sealed: Any, rows: Any) -> bool:
        """Whether a map over two RowGrads has kept the ids of one, but made new rows."""
        if len(self.origins) < 2 or not isinstance(rows, Array):
            return False
        kept = [
            own_rows for own_ids, own_rows in self.origins if sealed is None or own_ids() is sealed
        ]
        return bool(kept) and not any(own_rows() is rows for own_rows in kept)
