"""The type of a sparse gradient.

A `RowGrad` has two leaves. The float leaf holds the merged rows: each id's whole sum is at its
first position, and its other positions hold zeros. So a norm over the float leaves is right. The
other leaf holds the ids, which are "sealed" in a type that refuses arithmetic.

Inside a `jit`, a note on the float leaf leads back to the terms that it was merged from. The
optimizers work from those terms, and XLA then drops the unused merge.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_aclnn._core import arguments, shortcuts
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import (
    mesh_in_context,
    mesh_of,
    positions_along,
    replicated,
    spec_of,
    varying_axes,
)
from jax_aclnn._core.dtypes import HALVES, INEXACT, widened
from jax_aclnn._core.workarounds import is_differentiated, seal, unseal, widen
from jax_aclnn._ops.embedding_primitives import embedding_p, for_rows
from jax_aclnn._ops.indexed import Read
from jax_aclnn._ops.portable import zero_unless
from jax_aclnn._ops.terms import Terms, add_terms, for_dtype, joined, merge_p, term_params
from jax_aclnn._sparse.donation import replacing
from jax_aclnn._sparse.remedies import NamesCures, refuse_norms_of_optax
from jax_aclnn._sparse.structure import Layout, Structure


class _Origin(NamedTuple):
    """A note on a float leaf. It holds only while the leaf's RowGrad has the ids `sealed`."""

    sealed: Array
    terms: Terms | None = None  # The terms that the leaf was merged from.
    applied: tuple[Array, Array] | None = None  # A table, and its sum with the RowGrad.


class _Source(NamedTuple):
    """A note on a leaf of ids: the table that `ja.sparse.grad` differentiated."""

    table: Array


def _for_each_example(method: Callable[["RowGrad"], Any]) -> Callable[["RowGrad"], Any]:
    """Extends a method to a RowGrad that has come out of `vmap` or `scan`."""

    @functools.wraps(method)
    def mapped(self: "RowGrad") -> Any:
        return jax.vmap(mapped)(self) if is_stacked(self) else method(self)

    return mapped


class RowGrad(metaclass=NamesCures):
    """The gradient of a table, or an update of one, as the rows that are not zero.

    It stands for `zeros(shape).at[indices].add(values)`. Ids may repeat, and the id `shape[0]`
    is padding. You can scale it, add it to an array, or add it to another `RowGrad`. The sum of two
    holds the ids of both.

    A tree map sees its merged rows as one float leaf, and raises if it computes with the ids. Never
    pair the leaves of two RowGrads in a map: their rows belong to different ids.

    >>> lookup = lambda table: ja.embedding(table, [2, 0, 2]).sum()
    >>> gradient = ja.sparse.grad(lookup)(jnp.zeros((4, 1)))
    >>> gradient.indices.tolist(), gradient.coalesce().indices.tolist()
    ([2, 0, 2], [0, 2, 4])
    >>> (0.5 * gradient).to_dense().tolist()
    [[0.5], [0.0], [1.0], [0.0]]
    """

    __slots__ = ("_rows", "_sealed", "_structure")
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    _sealed: Array  # Each id plus one, so that a RowGrad of zeros is all padding.
    _rows: Array
    _structure: Structure

    def __init__(self) -> None:
        raise TypeError("A RowGrad comes from ja.sparse.grad, or from RowGrad.from_rows.")

    @classmethod
    def from_rows(cls, indices: ArrayInput, values: ArrayInput, shape: Sequence[int]) -> "RowGrad":
        """The gradient that adds `values` at `indices` in a table of `shape`.

        Ids may repeat, and those outside the table name no row.

        >>> gradient = ja.sparse.RowGrad.from_rows([1, -1, 1], [[1.0], [2.0], [4.0]], (2, 1))
        >>> gradient.to_dense().tolist()
        [[0.0], [5.0]]
        """
        op = "RowGrad.from_rows"
        sizes: Any = (n if jax.export.is_symbolic_dim(n) else operator.index(n) for n in shape)
        shape = tuple(sizes)
        if len(shape) not in (1, 2) or any(isinstance(n, int) and n < 0 for n in shape):
            raise ValueError(f"{op}: shape must be that of a 2-D or 1-D table, got {shape}")
        ids = arguments.as_indices(op, "indices", indices, "ignore", shape[0])
        ids, _ = arguments.prepare_ids(op, "indices", ids, "ignore", shape[0])
        rows = arguments.as_floats(op, "values", values, INEXACT)
        if rows.shape != ids.shape + shape[1:]:
            raise ValueError(
                f"{op}: values must have shape {ids.shape + shape[1:]}, a row for each of indices, "
                f"got {rows.shape}"
            )
        layout = Layout(shape, (None, *spec_of(rows)[ids.ndim :]))
        rows = replicated(rows, ids.ndim).reshape(ids.size, *shape[1:])
        return from_terms(layout, rows.dtype, Terms(layout.padded(replicated(ids)).ravel(), rows))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        shape = layout_of(self).shape
        return (*getattr(self._rows, "shape", ())[: -len(shape)], *shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `values`, and of the dense gradient."""
        return self._rows.dtype

    @property
    def indices(self) -> Array:
        """The row that each of `values` belongs to."""
        layout = layout_of(self)
        if has_no_ids(_whole(self)):  # JAX cannot index an empty array on a mesh that is not set.
            return jnp.zeros(
                self._rows.shape[: self._rows.ndim - len(layout.shape) + 1], layout.id_dtype
            )
        stored = unseal(self._sealed, layout.id_dtype)
        return jnp.where(stored == 0, layout.shape[0], stored - 1)

    @property
    def values(self) -> Array:
        """A row for each of `indices`. An id's first row has its sum, and the rest are zero."""
        return _remerged(_whole(self))._rows

    @_for_each_example
    def coalesce(self) -> "RowGrad":
        """The same gradient with sorted, distinct ids, padded to the same length."""
        merged, firsts = merge_p(terms_of(self), p := term_params(self))
        ids, order = lax.sort((firsts, positions_along(firsts, 0)))
        return _assembled(self._structure, _sealed(ids, layout_of(self)), p.take(merged, order))

    @_for_each_example
    def to_dense(self) -> Array:
        """The array that `jax.grad` would give."""
        layout, mesh = layout_of(self), mesh_of([_whole(self)._rows])
        if mesh.explicit_axes and not isinstance(self._rows, jax.core.Tracer):
            return _compiled_to_dense(self)  # Outside jit, zeros would get no devices.
        sharding = jax.NamedSharding(mesh, jax.P(*layout.spec)) if mesh.explicit_axes else None
        with mesh_in_context(mesh):
            zeros = jnp.zeros(layout.shape, self.dtype, out_sharding=sharding)
        return _sum_with(zeros, self)

    def astype(self, dtype: DTypeLike) -> "RowGrad":
        """The same gradient in another float or complex dtype."""
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if dtype not in INEXACT or (self.dtype.kind == "c" and dtype.kind != "c"):
            raise TypeError(f"Cannot cast {self} to {dtype}. Use .to_dense().")
        return self if dtype == self.dtype else with_values(self, widen(self.values).astype(dtype))

    def __getitem__(self, positions: Any) -> "RowGrad":
        """From a stack: the gradients at an integer, a slice, a mask or an array of positions."""
        if not is_stacked(self) or isinstance(positions, tuple):
            raise TypeError(
                f"Only the first axis of a stack of gradients can be indexed, and this is {self}. "
                "For rows, use .indices and .values, or .to_dense()."
            )
        op, count = "RowGrad", self.shape[0]
        if not isinstance(positions, jax.core.Tracer):  # NumPy's IndexError also ends a loop.
            positions = np.arange(count)[jax.device_get(positions)]
        at = arguments.as_kernel_integers(op, "positions", jnp.asarray(positions))
        at = jnp.where((at < 0) & (at + count >= 0), at + count, at)
        p = for_rows(term_params(self)).but(raises=True)
        ids, rows = (embedding_p(Read(x, at), p) for x in (self.indices, self.values))
        return _assembled(self._structure, _sealed(ids, layout_of(self)), rows)

    def _of_rows(self, rows: slice) -> "RowGrad":
        """The gradient of a part of the table, in that part's own ids."""
        if is_stacked(self):
            return jax.vmap(lambda each: each._of_rows(rows))(self)
        (shape, spec), count = layout_of(self), rows.stop - rows.start
        layout = Layout((count, *shape[1:]), (None, *spec[1:]))
        ids = layout.padded(self.indices - rows.start)
        structure = Structure(layout, len(ids), [])
        return _assembled(structure, _sealed(ids, layout), zero_unless(ids < count, self.values))

    def __mul__(self, factor: Any) -> "RowGrad":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "RowGrad":
        return self._scaled(operator.truediv, divisor)

    def _scaled(self, scale: Callable[[Array, Array], Array], by: Any) -> "RowGrad":
        if isinstance(by, RowGrad) or jnp.ndim(by) != 0 or jnp.iscomplexobj(by):
            raise TypeError("A RowGrad can be scaled only by a real scalar. Use .to_dense().")
        if is_stacked(self):
            return jax.vmap(lambda each: each._scaled(scale, by))(self)
        terms, dtype = terms_of(self), widened(self.dtype)
        if terms.factor is not None or self.dtype in HALVES:  # Each scaling rounds by itself.
            terms = merged_terms_of(self)
        factor = scale(jnp.ones((), dtype), jnp.asarray(by, dtype))
        return _merged(layout_of(self), self.dtype, self._sealed, terms.but(factor=factor))

    def __neg__(self) -> "RowGrad":
        return self * -1

    def __add__(self, other: Any) -> Any:
        if isinstance(other, RowGrad):
            if (other.shape, other.dtype) != (self.shape, self.dtype):
                raise ValueError(f"Cannot add {self} and {other}, which are for different tables.")
            if is_stacked(self):
                return jax.vmap(operator.add)(self, other)
            terms = joined([merged_terms_of(self), merged_terms_of(other)])
            return from_terms(layout_of(self), self.dtype, terms, table_of(self))
        if type(other) is int and other == 0:  # Where Python's sum() starts.
            return self
        other = other if isinstance(other, Array) else jnp.asarray(other)
        keeps_dtype = other.dtype in (self.dtype, widened(self.dtype))
        if other.shape == self.shape and keeps_dtype and not is_stacked(self):
            return added_to(other, self)
        return other + self.to_dense()

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(f"{self} is not an array. Use .to_dense(), or the functions of ja.sparse.")

    def __repr__(self) -> str:
        dtype = getattr(self._rows, "dtype", None)
        return f"RowGrad(shape={self.shape}, dtype={dtype}{_first_rows(self)})"


def _first_rows(gradient: RowGrad, most: int = 3) -> str:
    """For `repr`: how many rows it names, and the first few. Empty if the host cannot read them."""
    readable = all(
        isinstance(x, Array)
        and not isinstance(x, jax.core.Tracer)
        and not x.is_deleted()
        and x.is_fully_addressable
        for x in (gradient._sealed, gradient._rows)
    )
    if not (readable and _is_whole(gradient)) or is_stacked(gradient):
        return ""
    with jax.ensure_compile_time_eval():
        ids, values = np.asarray(gradient.indices), np.asarray(gradient.values)
    distinct, firsts = np.unique(ids, return_index=True)
    firsts = np.sort(firsts[distinct < gradient.shape[0]])
    with np.printoptions(precision=4, threshold=6, edgeitems=2, linewidth=200):
        shown = [f"{ids[k]}: {values[k].astype(widened(values.dtype))}" for k in firsts[:most]]
    if len(firsts) > most:
        shown.append("...")
    return f", {len(firsts)} {'row' if len(firsts) == 1 else 'rows'}: {{{', '.join(shown)}}}"


_compiled_to_dense = jax.jit(RowGrad.to_dense)


def _flatten(gradient: RowGrad) -> tuple[list[tuple[Any, Any]], Structure]:
    gradient = _remerged(gradient)
    sealed, rows, structure = gradient._sealed, gradient._rows, gradient._structure
    origins: list[Any] = []
    if isinstance(rows, Array) and isinstance(sealed, Array):
        refuse_norms_of_optax()
        # `jax.linearize` makes tangents of this structure later, when nothing else holds the ids.
        own_ids = (lambda: sealed) if is_differentiated(rows) else weakref.ref(sealed)
        origins = [(own_ids, weakref.ref(rows))]
    elif isinstance(rows, Array) and sealed is None:  # A filter has put the ids aside.
        own_rows = weakref.ref(rows)
        origins = [(structure.origins[0][0] if structure.origins else own_rows, own_rows)]
    key = jax.tree_util.GetAttrKey
    leaves = [(key("indices"), sealed), (key("values"), rows)]
    return leaves, dataclasses.replace(structure, origins=origins, lacks_ids=sealed is None)


def _unflatten(structure: Structure, leaves: Any) -> RowGrad:
    sealed, rows = leaves
    # JAX gives ids a tangent with no values. A tangent names the rows that its primal does.
    if getattr(sealed, "dtype", None) == jax.float0 and structure.origins:
        primal = structure.origins[0][0]()
        return _assembled(
            structure, primal if getattr(primal, "shape", 0) == sealed.shape else sealed, rows
        )
    if structure.mixes_ids(sealed, rows):
        raise ValueError(
            "A map over the float leaves of two RowGrads would pair the rows of different ids. "
            "Treat each RowGrad as a leaf (is_leaf) and add them with +, or use ja.sparse.sum."
        )
    return _assembled(structure, sealed, rows)


jax.tree_util.register_pytree_with_keys(RowGrad, _flatten, _unflatten)


def _assembled(structure: Structure, sealed: Array, rows: Array) -> RowGrad:
    gradient = object.__new__(RowGrad)
    gradient._structure, gradient._sealed, gradient._rows = structure, sealed, rows
    return gradient


def _remerged(gradient: RowGrad) -> RowGrad:
    """Merges the rows again if the leaves have changed length.

    `shard_map` concatenates the devices' leaves. One id can then have a row from each device.
    """
    sealed, rows, layout = gradient._sealed, gradient._rows, layout_of(gradient)
    if not (isinstance(sealed, Array) and isinstance(rows, Array) and rows.dtype in INEXACT):
        return gradient
    if rows.ndim != len(layout.shape) or rows.shape[:1] != sealed.shape[:1]:
        return gradient
    if rows.shape[0] == gradient._structure.count or sealed.dtype in arguments.VALUES:
        return gradient
    return from_terms(layout, rows.dtype, Terms(gradient.indices, rows).gathered())


def _whole(gradient: RowGrad) -> RowGrad:
    """Returns `gradient`, after checking that its leaves are still ids and their rows."""
    if not _is_whole(gradient):
        raise TypeError(
            "A tree map has replaced the leaves of this RowGrad with something else. Treat each "
            "RowGrad as a leaf (is_leaf), or use .to_dense(), ja.sparse.sum or ja.sparse.psum."
        )
    return gradient


def _is_whole(gradient: RowGrad) -> bool:
    has_ids = jax.dtypes.issubdtype(getattr(gradient._sealed, "dtype", float), jax.dtypes.prng_key)
    return has_ids and getattr(gradient._rows, "dtype", None) in INEXACT and _fits(gradient)


def _fits(gradient: RowGrad) -> bool:
    """Whether each id still has its row. Summing the rows over a stack or devices breaks that."""
    sealed, rows, layout = gradient._sealed, gradient._rows, layout_of(gradient)
    ids_shape = sealed.shape[:-1] if layout.id_dtype == np.int64 else sealed.shape
    if rows.shape != ids_shape + layout.shape[1:]:
        return False
    return not isinstance(sealed, jax.core.Tracer) or varying_axes(sealed) <= varying_axes(rows)


def _sealed(ids: Array, layout: Layout) -> Array:
    return seal(jnp.where(ids < layout.shape[0], ids + 1, 0))


def _merged(layout: Layout, dtype: np.dtype, sealed: Array, terms: Terms) -> RowGrad:
    terms = for_dtype(terms, dtype)
    rows, _ = merge_p(terms, term_params(jax.ShapeDtypeStruct(layout.shape, dtype)))
    # Outside a trace, the merge has already run, so a note would save nothing. The terms might
    # also be the caller's own arrays.
    if isinstance(rows, jax.core.Tracer):
        shortcuts.remember(rows, _Origin(sealed, terms))
    return _assembled(Structure(layout, rows.shape[0], []), sealed, rows)


def _origin_of(gradient: RowGrad) -> _Origin:
    if is_stacked(_whole(gradient)):
        raise ValueError(
            f"{gradient} is a stack of gradients. Work on it inside vmap, or use ja.sparse.sum."
        )
    origin = shortcuts.recall(gradient._rows, _Origin)
    return origin if origin and origin.sealed is gradient._sealed else _Origin(gradient._sealed)


# The rest is for the other modules of the package.


def is_row_grad(x: Any) -> bool:
    return isinstance(x, RowGrad)


def is_stacked(gradient: RowGrad) -> bool:
    return gradient._rows.ndim > len(layout_of(gradient).shape)


def has_no_ids(gradient: RowGrad) -> bool:
    """Whether its shape alone shows that it names no row."""
    return isinstance(count := gradient._sealed.size, int) and count == 0


def layout_of(gradient: RowGrad) -> Layout:
    return gradient._structure.layout


def ids_leaf(gradient: RowGrad) -> Array:
    """The leaf of ids. Two RowGrads that hold this same object name the same rows."""
    return gradient._sealed


def table_of(gradient: RowGrad) -> Array | None:
    """The table that it is likely to be applied to, if that is known."""
    source = shortcuts.recall(gradient._sealed, _Source)
    return source and source.table


def from_terms(layout: Layout, dtype: np.dtype, terms: Terms, table: Any = None) -> RowGrad:
    """Merges `terms`. Its ids must come from `layout.padded`, and its sources share their dtype."""
    sealed = _sealed(terms.ids, layout)
    if isinstance(table, jax.core.Tracer) and isinstance(sealed, jax.core.Tracer):
        shortcuts.remember(sealed, _Source(table))
    return _merged(layout, dtype, sealed, terms)


def with_values(like: RowGrad, rows: Array, applied: tuple[Array, Array] | None = None) -> RowGrad:
    """A RowGrad with the ids of `like`. `rows` must be merged, as `like.values` is."""
    if applied:
        shortcuts.remember(rows, _Origin(like._sealed, None, applied))
    count = rows.shape[-len(layout_of(like).shape)]
    return _assembled(Structure(layout_of(like), count, []), like._sealed, rows)


def terms_of(gradient: RowGrad) -> Terms:
    """The cheapest terms that merge into the gradient's values."""
    return _origin_of(gradient).terms or Terms(gradient.indices, gradient._rows)


def merged_terms_of(gradient: RowGrad) -> Terms:
    """The merged rows as terms, for a sum with other gradients.

    Unmerged terms would add up in another order, so the sum would depend on whether a note is lost.
    """
    return Terms(gradient.indices, gradient.values)


def added_to(table: Array, gradient: RowGrad) -> Array:
    """`table` plus `gradient`, in the dtype of the table."""
    applied = _origin_of(gradient).applied
    if has_no_ids(gradient):
        return table
    return replacing(
        table, applied[1] if applied and applied[0] is table else _sum_with(table, gradient)
    )


def _sum_with(table: Array, gradient: RowGrad) -> Array:
    if widened(table.dtype) != widened(gradient.dtype):
        gradient = gradient.astype(widened(table.dtype))
    return add_terms(table, terms_of(gradient), gradient.dtype)
