"""The type of a sparse gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_aclnn._arguments import widened
from jax_aclnn._backend import current_backend
from jax_aclnn._sharding import mesh_in_context
from jax_aclnn._sparse.primitives import Terms, take_step
from jax_aclnn._sparse.row_shards import LocalTerms, add_where_rows_are
from jax_aclnn._sparse.rules import Settings


def _not_a_key(*_: Any) -> NoReturn:
    raise TypeError("The leaves of a RowGrad are private, and are not random keys.")


# Key arrays are JAX's one public type that refuses arithmetic. As ordinary leaves, ids would be
# scaled and summed by every tree map that means to reach the gradient's values.
_SEAL = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_not_a_key,
    split=_not_a_key,
    random_bits=_not_a_key,
    fold_in=_not_a_key,
    name="RowGrad ids",
    tag="RowGrad ids",
)


def _seal(x: Array) -> Array:
    return jax.random.wrap_key_data(lax.bitcast_convert_type(x, "uint32")[..., None], impl=_SEAL)


def _unseal(sealed: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)


class _Static(NamedTuple):
    shape: tuple[int, int]
    dtype: np.dtype
    spec: PartitionSpec
    id_dtype: np.dtype
    source_rows: int | None  # How many rows the sources point into, if there are sources.
    local_to: Any  # For LocalTerms, the sharding under which they are local.


def _for_each_example(method: Callable[["RowGrad"], Any]) -> Callable[["RowGrad"], Any]:
    """Extends a method to a RowGrad that has come out of `vmap`."""

    @functools.wraps(method)
    def mapped(self: "RowGrad") -> Any:
        return jax.vmap(mapped)(self) if self._rows.ndim > 2 else method(self)

    return mapped


class RowGrad:
    """The gradient of a table, or an update of one, as the rows that are not zero.

    It stands for `zeros(shape).at[indices].add(values)`. Ids may repeat, and the id `shape[0]`
    is padding. It can be scaled, added to another `RowGrad`, which joins their lists, and added to
    an array. Its pytree leaves are private: arithmetic on them is an error.

    >>> lookup = lambda table: ja.embedding(table, [2, 0, 2]).sum()
    >>> gradient = ja.sparse.grad(lookup)(jnp.zeros((4, 1)))
    >>> gradient.indices.tolist(), gradient.coalesce().indices.tolist()
    ([2, 0, 2], [0, 2, 4])
    >>> (0.5 * gradient).to_dense().tolist()
    [[0.5], [0.0], [1.0], [0.0]]
    """

    __slots__ = ("_ids", "_rows", "_scales", "_sources", "_static")
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    _ids: Array
    _rows: Array
    _sources: Array | None
    _scales: Array | None
    _static: _Static

    def __init__(self) -> None:
        raise TypeError("A RowGrad comes from ja.sparse.grad or ja.sparse.value_and_grad.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return (*getattr(self._rows, "shape", ())[:-2], *self._static.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the table."""
        return self._static.dtype

    @property
    def indices(self) -> Array:
        """The row that each of `values` belongs to."""
        return _unseal(self._ids, self._static.id_dtype)

    @property
    @_for_each_example
    def values(self) -> Array:
        """A row for each of `indices`, of zeros for padding."""
        terms = terms_of(self)
        used = terms.ids[:, None] < self.shape[0]
        return jnp.where(used, terms.expanded(current_backend()), 0).astype(self.dtype)

    @_for_each_example
    def coalesce(self) -> "RowGrad":
        """The same gradient with sorted, distinct ids, padded to the same length."""
        return with_terms(
            self, take_step("merge", Settings(), terms_of(self), self.shape[0], [])[0]
        )

    @_for_each_example
    def to_dense(self) -> Array:
        """The array that `jax.grad` would give."""
        mesh = jax.typeof(self._rows).sharding.mesh
        sharding = jax.NamedSharding(mesh, self._static.spec) if mesh.explicit_axes else None
        with mesh_in_context(mesh):
            zeros = jnp.zeros(self.shape, self.dtype, out_sharding=sharding)
        return add_where_rows_are(zeros, terms_of(self))

    def __mul__(self, factor: Any) -> "RowGrad":
        if isinstance(factor, RowGrad) or jnp.ndim(factor) != 0 or jnp.iscomplexobj(factor):
            raise TypeError("A RowGrad can be scaled only by a real scalar. Use .to_dense().")
        terms = terms_of(self)
        scales = _scales(terms)
        return with_terms(self, terms._replace(scales=scales * jnp.asarray(factor, scales.dtype)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "RowGrad":
        return self * (1 / jnp.asarray(divisor, jnp.finfo(widened(self.dtype)).dtype))

    def __neg__(self) -> "RowGrad":
        return self * -1

    def __add__(self, other: Any) -> Any:
        if isinstance(other, RowGrad):
            if (other.shape, other.dtype) != (self.shape, self.dtype):
                raise ValueError(f"Cannot add {self} and {other}, which are for different tables.")
            return with_terms(self, _joined(terms_of(self).gathered(), terms_of(other).gathered()))
        if type(other) is int and other == 0:  # Where Python's sum() starts.
            return self
        other = jnp.asarray(other)
        if (other.shape, other.dtype) == (self._static.shape, self.dtype) and self._rows.ndim == 2:
            return add_where_rows_are(other, terms_of(self))
        return other + self.to_dense()

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __repr__(self) -> str:
        return f"RowGrad(shape={self.shape}, dtype={self.dtype})"


def is_row_grad(x: Any) -> bool:
    return isinstance(x, RowGrad)


def _flatten(gradient: RowGrad) -> tuple[tuple[Any, ...], _Static]:
    return (gradient._ids, gradient._rows, gradient._sources, gradient._scales), gradient._static


def _unflatten(static: _Static, leaves: Any) -> RowGrad:
    gradient = object.__new__(RowGrad)
    gradient._static = static
    gradient._ids, gradient._rows, gradient._sources, gradient._scales = leaves
    return gradient


jax.tree_util.register_pytree_node(RowGrad, _flatten, _unflatten)


def _from_terms(shape: Any, dtype: np.dtype, spec: PartitionSpec, terms: Terms) -> RowGrad:
    ids, rows, sources, scales = terms
    source_rows = None if sources is None else rows.shape[0]
    local_to = jax.typeof(ids).sharding if isinstance(terms, LocalTerms) else None
    static = _Static(shape, dtype, spec, ids.dtype, source_rows, local_to)
    return _unflatten(
        static, (_seal(ids), rows, None if sources is None else _seal(sources), scales)
    )


def row_grad(table: Any, terms: Terms) -> RowGrad:
    """For a table of the type `table`. Ids must be signed and in [0, n]; sources of their dtype."""
    return _from_terms(table.shape, table.dtype, table.sharding.spec, terms)


def with_terms(like: RowGrad, terms: Terms) -> RowGrad:
    return _from_terms(like._static.shape, like.dtype, like._static.spec, terms)


def terms_of(gradient: RowGrad) -> Terms:
    static, rows, sources = gradient._static, gradient._rows, gradient._sources
    if rows.ndim != 2 or static.source_rows not in (None, rows.shape[0]):
        raise ValueError(
            f"The leaves of {gradient} have been stacked or joined. Work on it inside vmap or "
            "shard_map, join with +, or use .to_dense()."
        )
    sources = None if sources is None else _unseal(sources, static.id_dtype)
    ids = gradient.indices
    kind = LocalTerms if jax.typeof(ids).sharding == static.local_to else Terms
    return kind(ids, rows, sources, gradient._scales)


def _scales(terms: Terms) -> Array:
    if terms.scales is None:
        return jnp.ones_like(terms.ids, widened(terms.rows.dtype))
    return terms.scales


def _joined(first: Terms, second: Terms) -> Terms:
    dtype = first.rows.dtype if first.rows.dtype == second.rows.dtype else widened(first.rows.dtype)
    joined = Terms(
        jnp.concatenate([first.ids, second.ids]),
        jnp.concatenate([first.rows.astype(dtype), second.rows.astype(dtype)]),
    )
    if first.sources is not None or second.sources is not None:
        sources = [first.source_numbers(), second.source_numbers() + first.rows.shape[0]]
        joined = joined._replace(sources=jnp.concatenate(sources))
    if first.scales is not None or second.scales is not None:
        joined = joined._replace(scales=jnp.concatenate([_scales(first), _scales(second)]))
    return joined
