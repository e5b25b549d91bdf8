"""The patterns of one equation: a gather, a slice of one row, a scatter, or a BCOO product."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from jax_aclnn._accelerate.graph import Equation, Graph, Left, Step
from jax_aclnn._accelerate.layout import Indexing, check_types, kernel_ids, row_params
from jax_aclnn._accelerate.rows import Rows
from jax_aclnn._core.arrays import spec_of, with_trailing_axes
from jax_aclnn._core.bounds import in_range, mark_of
from jax_aclnn._core.dtypes import FLOATS
from jax_aclnn._ops.embedding_primitives import embedding_p, index_add_p, take_p
from jax_aclnn._ops.gather_primitives import gather_p, scatter_add_p
from jax_aclnn._ops.indexed import Read, Write
from jax_aclnn._ops.scatter_primitives import ScatterParams, scatter_p


def fill_of(eqn: Equation, indexing: Indexing) -> np.ndarray | None:
    """What a gather reads for an id that is out of range, unless it clamps."""
    dtype = eqn.outvars[0].aval.dtype
    return None if indexing.clamps else np.array(eqn.params["fill_value"], dtype)


def gather(eqn: Equation, graph: Graph) -> Step:
    axes = eqn.params["dimension_numbers"]
    if eqn.invars[0].aval.shape[1:] == (1,) and axes.collapsed_slice_dims == (0, 1):
        return _only_column(eqn, graph)
    indexing = Indexing.of_gather(eqn)
    fill, bound = fill_of(eqn, indexing), indexing.table[indexing.axis]

    def filled(values: Array, ids: Array) -> Array:
        if fill is None or not fill.any():
            return values
        return jnp.where(with_trailing_axes(in_range(ids, bound), values.ndim), values, fill)

    def rows(table: Array, indices: Array) -> Array:
        x, p = Read(table, indexing.ids(indices)), indexing.for_rows()
        if fill is not None and fill.tobytes() == mark_of(fill.dtype).tobytes():
            return indexing.from_ours(take_p(x, p))
        return indexing.from_ours(filled(embedding_p(x, p), x.ids))

    def elements(table: Array, indices: Array) -> Array:
        ids = indexing.element_ids(indices, by_rows=False)
        values = filled(gather_p(Read(table, ids), indexing.for_elements()), ids)
        shape = eqn.outvars[0].aval.shape
        return indexing.from_ours(values.reshape([shape[i] for i in indexing.value_axes]))

    if indexing.takes_rows:
        return Step("embedding", rows, eqn.invars)
    return Step("gather", elements, eqn.invars)


def _only_column(eqn: Equation, graph: Graph) -> Step:
    """`biases[ids, 0]` is `biases[ids][..., 0]`."""
    kind, axes = eqn.outvars[0].aval, eqn.params["dimension_numbers"]
    axes = axes._replace(offset_dims=(kind.ndim,), collapsed_slice_dims=(0,))
    rows = Var(ShapedArray((*kind.shape, 1), kind.dtype))
    whole = gather(
        eqn.replace(outvars=[rows], params=eqn.params | {"dimension_numbers": axes}), graph
    )
    return whole._replace(compute=lambda *operands: whole.compute(*operands)[..., 0])


def is_one_row(eqn: Equation) -> bool:
    """Whether a `dynamic_slice` is `x[i]`, for a table and a traced `i`."""
    table, *starts = eqn.invars
    shape = table.aval.shape
    is_row = len(shape) in (1, 2) and tuple(eqn.params["slice_sizes"]) == (1, *shape[1:])
    return is_row and not isinstance(starts[0], Literal)


def one_row(eqn: Equation, graph: Graph) -> Step:
    """`vmap` may yet make a lookup of it, and `ja.sparse.grad` a `RowGrad` of its gradient."""
    check_types(eqn.invars[0].aval)

    def read(table: Array, start: Array) -> Array:
        return embedding_p(Read(table, kernel_ids(start, len(table))[None]), row_params())

    return Step("embedding", read, eqn.invars[:2])


def scatter_add(eqn: Equation, graph: Graph) -> Step:
    indexing, from_zeros = Indexing.of_scatter(eqn), graph.is_zero(eqn.invars[0])

    def rows(table: Array, indices: Array, values: Array) -> Array:
        x = Write(table, indexing.ids(indices), indexing.to_ours(values))
        return index_add_p(x, indexing.for_rows().but(from_zeros=from_zeros))

    def elements(*operands: Array) -> Array:
        p = indexing.for_elements().but(from_zeros=from_zeros)
        return scatter_add_p(_element_write(indexing, False, *operands), p)

    if indexing.takes_rows:
        return Step("index_add", rows, eqn.invars)
    return Step("scatter_add", elements, eqn.invars)


def scatter_extreme(eqn: Equation, graph: Graph) -> Step:
    indexing, reduce = Indexing.of_scatter(eqn), eqn.primitive.name.removeprefix("scatter-")
    if eqn.invars[0].aval.dtype not in FLOATS:
        raise Left("it gains only on floats")
    if any(any(spec_of(atom.aval)) for atom in eqn.invars):
        raise Left("its operands are sharded")

    def write(*operands: Array) -> Array:
        p = ScatterParams(**vars(indexing.for_elements()), reduce=reduce)
        return scatter_p(_element_write(indexing, indexing.takes_rows, *operands), p)

    return Step(f'scatter_reduce with "{reduce}"', write, eqn.invars)


def _element_write(
    indexing: Indexing, by_rows: bool, table: Array, indices: Array, values: Array
) -> Write:
    flat = indexing.with_one_id_axis(indexing.to_ours(values))
    return Write(table, indexing.element_ids(indices, by_rows), flat)


def bcoo_product(eqn: Equation, graph: Graph) -> Step:
    """Each stored entry is an edge, from a row of the dense operand to a row of the result."""
    data, indices, dense, result = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    (summed, dense_summed), batch = eqn.params["dimension_numbers"]
    check_types(dense, data, result)
    if data.ndim != 1 or indices.shape[1:] != (2,) or len(summed) != 1 or any(batch):
        raise Left("it is not the product of one sparse matrix")
    if dense.ndim == 1:
        raise Left("XLA multiplies by a vector as fast")
    if not data.dtype == dense.dtype == result.dtype in FLOATS:
        raise Left("its operands are not floats of one dtype")

    def wrapped(ids: Array, bound: int) -> Array:
        ids = kernel_ids(ids)
        return jnp.where(ids < 0, ids + bound, ids)

    def multiply(data: Array, indices: Array, dense: Array) -> Array:
        table = jnp.moveaxis(dense, dense_summed[0], 0)
        senders = wrapped(indices[:, summed[0]], len(table))
        receivers = wrapped(indices[:, 1 - summed[0]], result.shape[0])
        rows = Rows.of(table, senders, row_params(), 0.0)
        # BCOO pads with entries that are out of range at both ends, so those leave no trace.
        rows = rows.scaled(with_trailing_axes(data, table.ndim)).but(holes=None)
        return rows.aggregated(receivers, result.shape[0], None)

    return Step("aggregate", multiply, eqn.invars)
