"""`sampled_softmax_loss`, from lookups and plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import mesh_in_context, mesh_of, replicated, resharded, spec_of
from jax_aclnn._core.dtypes import index_dtype, widened
from jax_aclnn._ops.embedding import embedding
from jax_aclnn._ops.indexed import rows_or_none
from jax_aclnn._retrieval.inputs import as_queries, as_row_values, as_view

_OP = "sampled_softmax_loss"


def sampled_softmax_loss(
    table: Any,
    queries: ArrayInput,
    labels: ArrayInput,
    sampled: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    log_q: ArrayInput | Callable[[Array], Array] | None = None,
) -> Array:
    """For each query, the softmax cross-entropy of its label against the sampled rows.

    A logit is `query @ table[id] + bias[id] - log_q[id]`. The gradients of the table and the bias
    are sparse under `ja.sparse.grad`.

    Args:
        table: Floats of shape `(rows, width)`, a `QuantizedTable`, or a `TableSet.view`.
        queries: Floats of shape `(..., width)`.
        labels: The right id for each query, of shape `(...)`. A label of -1 is padding: its loss
            is 0, and it names no row.
        sampled: The negatives, padded with -1. All the queries share ids of shape `(n,)`, and each
            has its own with shape `(..., n)`. An id that equals a query's label is left out for
            that query, so `sampled=labels.ravel()` gives in-batch negatives.
        bias: A float for each row.
        log_q: The logarithm of the chance that each id is sampled: an array with a value for each
            row, or a function of ids. Without it, the model learns to shun what is often sampled.

    >>> print(ja.sampled_softmax_loss([[1, 2], [3, 4], [5, 6]], [[1, 0]], [0], [1, 0, 2]).round(3))
    [4.143]
    """
    view = as_view(_OP, table)
    queries, bias = as_queries(_OP, queries, view), as_row_values(_OP, "bias", bias, view)
    labels = arguments.as_integers(_OP, "labels", labels)
    sampled = arguments.as_integers(_OP, "sampled", sampled)
    if labels.shape != queries.shape[:-1]:
        raise ValueError(
            f"{_OP}: labels must have shape {queries.shape[:-1]}, one for each query, "
            f"got {labels.shape}"
        )
    is_shared = sampled.ndim == 1
    if not is_shared and (sampled.ndim == 0 or sampled.shape[:-1] != labels.shape):
        raise ValueError(
            f"{_OP}: sampled must have shape (n,), or {(*labels.shape, 'n')} with a row for each "
            f"query, got {sampled.shape}. Flatten it to share it among the queries."
        )
    # A wrapper of an array, such as nnx.Param, looks callable.
    if not callable(log_q) or hasattr(log_q, "shape"):
        log_q = as_row_values(_OP, "log_q", log_q, view)
    index = index_dtype(view.array.shape[0])
    real = np.result_type(
        widened(queries.dtype), widened(getattr(view.array, "dtype", queries.dtype))
    )

    def rows_and_offsets(ids: Array) -> tuple[Array, Array]:
        """Each id's row, and what its logit adds to the product. Both are zeros for -1."""
        places = jnp.where(ids < 0, -1, ids + view.first_row)
        rows = embedding(view.array, places, out_of_range="ignore").astype(real)
        offsets = jnp.zeros_like(ids, real)
        if bias is not None:
            offsets += embedding(bias, ids, out_of_range="ignore").astype(real)
        if callable(log_q):
            offsets -= jnp.where(ids < 0, 0, _elementwise(log_q, jnp.maximum(ids, 0)).astype(real))
        elif log_q is not None:
            offsets -= embedding(log_q, ids, out_of_range="ignore").astype(real)
        return resharded(rows, (*spec_of(ids), None)), offsets

    with mesh_in_context(mesh_of(jax.tree.leaves((view, queries, labels, sampled)))):
        queries = resharded(queries.astype(real), (*spec_of(queries)[:-1], None))
        labels = resharded(labels, spec_of(queries)[:-1], queries)
        labels, bad_labels = rows_or_none(f"{_OP}, labels", labels, view.rows)
        sampled = (
            replicated(sampled) if is_shared else resharded(sampled, spec_of(queries), queries)
        )
        sampled, bad_sampled = rows_or_none(f"{_OP}, sampled", sampled, view.rows)
        labels, sampled = labels.astype(index), sampled.astype(index)
        is_padding = ((labels < 0) & ~bad_labels)[..., None]
        queries = jnp.where(is_padding, 0, queries)  # Even a NaN there must reach no gradient.
        if not is_shared:
            sampled = jnp.where(is_padding, -1, sampled)

        rows, offsets = rows_and_offsets(labels)
        right = ((queries * rows).sum(-1) + offsets)[..., None]
        rows, offsets = rows_and_offsets(sampled)
        sampled, offsets = (jax.lax.broadcast_to_rank(x, queries.ndim) for x in (sampled, offsets))
        products = queries @ rows.T if is_shared else (queries[..., None, :] * rows).sum(-1)
        left_out = is_padding | (sampled < 0) | (sampled == labels[..., None])
        logits = jnp.concatenate([right, jnp.where(left_out, -np.inf, products + offsets)], -1)
        losses = -jax.nn.log_softmax(logits)[..., 0]
        # A back end that can raise has done so by now. A factor marks the gradients too.
        return losses * jnp.where(bad_labels | bad_sampled.any(-1), np.nan, 1)


def _elementwise(log_q: Callable[[Array], Array], ids: Array) -> Array:
    values = jnp.asarray(log_q(ids))
    if values.shape not in (ids.shape, ()):
        raise ValueError(
            f"{_OP}: log_q must return the shape of its ids, {ids.shape}, got {values.shape}"
        )
    return values
