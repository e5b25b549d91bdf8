"""`top_k_rows`: the best rows of a table for each query."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import mesh_in_context, mesh_of, replicated, reshaped_from
from jax_aclnn._core.bounds import bad_offsets, checked, checked_ids, in_range
from jax_aclnn._core.dtypes import exceeds
from jax_aclnn._core.primitive import Params
from jax_aclnn._ops.indexed import rows_or_none
from jax_aclnn._retrieval.inputs import as_queries, as_row_values, as_view
from jax_aclnn._retrieval.top_k_primitive import Search, SearchParams, top_k_p
from jax_aclnn._tables.specs import Ragged, TableView

_OP = "top_k_rows"
# A `k` may pass the rows of its table only up to this. The rest of such a result is padding.
_MOST_PADDED_K = 2**20


def top_k_rows(
    table: Any,
    queries: ArrayInput,
    k: int,
    *,
    bias: ArrayInput | None = None,
    exclude: ArrayInput | Ragged | None = None,
    num_rows: ArrayInput | None = None,
) -> tuple[Array, Array]:
    """The `k` largest of `queries @ table.T + bias`, exactly, without building that matrix.

    Of equal scores the lower id comes first, and a row whose score is NaN or -inf is left out. The
    scores are differentiable through the chosen rows.

    Args:
        table: Floats of shape `(rows, width)`, a `QuantizedTable`, or a `TableSet.view`.
        queries: Floats of shape `(..., width)`.
        k: How many rows to return for each query. It is at most 2**20, or the table's rows.
        bias: A float for each row.
        exclude: The ids that each query must not get: `(..., n)` padded with -1, or a `Ragged`.
        num_rows: Only this many of the first rows are searched. It may be traced. For the table of
            a `KeyMap`, pass `keymap.stats(state)["size"]`, because later rows belong to no key.

    Returns:
        The float32 scores and the int32 ids, best first, each of shape `(..., k)`. Where fewer
        than `k` rows are left, the rest are -inf and -1.

    >>> scores, ids = ja.top_k_rows([[1, 2], [3, 4], [5, 6]], [[1, 0]], 3, exclude=[[2]])
    >>> scores.tolist(), ids.tolist()
    ([[3.0, 1.0, -inf]], [[1, 0, -1]])
    """
    view = as_view(_OP, table)
    if (k := arguments.as_int(_OP, "k", k)) < 1:
        raise ValueError(f"{_OP}: k must be at least 1, got {k}")
    if k > _MOST_PADDED_K and k > view.rows:
        raise ValueError(
            f"{_OP}: k must be at most 2**20, or the rows of the table if it has more. "
            f"Got k={k} for {view.rows} rows."
        )
    if exceeds(view.array.shape[0], "int32"):
        raise ValueError(f"{_OP}: ids are int32, so a table must have fewer than 2**31 rows")
    if isinstance(exclude, Ragged):
        exclude = Ragged(_integers("ids", exclude.ids), _integers("offsets", exclude.offsets))
    elif exclude is not None:
        exclude = _integers("ids", exclude)
    bias = as_row_values(_OP, "bias", bias, view)
    num_rows = None if num_rows is None else _as_num_rows(num_rows, view.rows)
    return _top_k_rows(view, as_queries(_OP, queries, view), k, bias, exclude, num_rows)


def _as_num_rows(num_rows: ArrayInput, rows: int) -> Array:
    """A Python or NumPy integer is checked now, and an array when the program runs."""
    count = arguments.as_integers(_OP, "num_rows", num_rows)
    if count.ndim:
        raise ValueError(f"{_OP}: num_rows must be one integer, got shape {count.shape}")
    if isinstance(num_rows, numbers.Integral) and not 0 <= int(num_rows) <= rows:
        raise ValueError(f"{_OP}: num_rows must be from 0 to the table's {rows}, got {num_rows}")
    return count


def _integers(what: str, x: ArrayInput) -> Array:
    return arguments.as_integers(_OP, f"the {what} of exclude", x)


@arguments.staged(2)
def _top_k_rows(
    view: TableView,
    queries: Array,
    k: int,
    bias: Array | None,
    exclude: Array | Ragged | None,
    num_rows: Array | None,
) -> tuple[Array, Array]:
    (table,), (*batch, width) = jax.tree.leaves(view.array), queries.shape
    p = SearchParams(
        op=_OP,
        backend=current_backend(),
        k=k,
        bits=getattr(view.array, "bits", 0),
        bias_by_id=view.rows != table.shape[0],
    )
    with mesh_in_context(mesh_of(jax.tree.leaves((table, queries, bias, exclude, num_rows)))):
        window, faults = jnp.array([view.first_row, view.rows], "int32"), []
        if num_rows is not None:
            advice = f"num_rows must be from 0 to the table's {view.rows}."
            checking = p.but(op=f"{_OP}, num_rows", raises=True)
            num_rows = checked_ids(num_rows, view.rows + 1, 0, checking, advice)
            fits = in_range(num_rows, view.rows + 1)
            window = jnp.stack([window[0], jnp.where(fits, num_rows, 0).astype("int32")])
            faults.append(~fits)
        x = Search(
            table,
            reshaped_from(queries.astype("float32"), 0, (math.prod(batch), width)),
            window,
            None if bias is None else bias.astype("float32"),
        )
        if exclude is not None:
            lists = _from_ragged if isinstance(exclude, Ragged) else _from_rows
            excluded, offsets, is_bad = lists(exclude, tuple(batch), view.rows, p)
            x = x.but(excluded=excluded, offsets=offsets)
            faults.append(is_bad)
        scores, ids = (reshaped_from(each, 0, (*batch, k)) for each in top_k_p(x, p))
        for fault in faults:  # A back end that can raise has done so by now.
            scores = jnp.where(fault, np.nan, scores)
        return scores, ids


def _from_rows(ids: Any, batch: tuple[int, ...], rows: int, p: Params) -> tuple[Array, Any, Array]:
    if ids.shape[:-1] != batch or ids.ndim == 0:
        raise ValueError(
            f"{_OP}: exclude must have shape {(*batch, 'n')}, a row for each query, or be a "
            f"Ragged, got {ids.shape}"
        )
    ids, bad = rows_or_none(_OP, ids, rows)
    return reshaped_from(ids, 0, (math.prod(batch), ids.shape[-1])), None, bad.any()


def _from_ragged(
    bags: Any, batch: tuple[int, ...], rows: int, p: Params
) -> tuple[Array, Any, Array]:
    """Joins the shards into one list. A shard's padding joins its last bag, as ids of -1."""
    ids, offsets = replicated(bags.ids), replicated(bags.offsets)
    shards = math.prod(ids.shape[:-1])
    is_ragged = 1 <= ids.ndim == offsets.ndim <= 2 and ids.shape[:-1] == offsets.shape[:-1]
    if not is_ragged or offsets.size != math.prod(batch) + shards:
        raise ValueError(
            f"{_OP}: exclude must have a bag for each of the {math.prod(batch)} queries, got ids "
            f"of shape {ids.shape} and offsets of shape {offsets.shape}"
        )
    size = ids.shape[-1]
    offsets = checked("offsets", offsets, size, 0, p.but(raises=True))
    are_bad, offsets = bad_offsets(offsets, size).any(), offsets.astype("int32")
    in_a_bag = jax.lax.broadcasted_iota("int32", ids.shape, ids.ndim - 1) < offsets[..., -1:]
    ids, bad = rows_or_none(_OP, ids, rows, in_a_bag)
    starts = offsets.reshape(shards, -1)[:, :-1] + size * jnp.arange(shards, dtype="int32")[:, None]
    offsets = jnp.where(are_bad, 0, jnp.pad(starts.ravel(), (0, 1), constant_values=ids.size))
    return ids.ravel(), offsets, are_bad | bad.any()
