"""`embedding_bag`: a lookup that reduces its rows as it reads them."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.arrays import replicated, whole_along
from jax_aclnn._core.dtypes import FLOATS, widened
from jax_aclnn._ops.bag_primitives import BagParams, Bags, bag_p, quantized_bag_p
from jax_aclnn._ops.embedding import check_lookup, check_order, lookup_arguments
from jax_aclnn._ops.quantized_table import QuantizedTable, check_packed

Mode = Literal["sum", "mean", "max"]

_OP = "embedding_bag"
_MODES = get_args(Mode)


def embedding_bag(
    weight: ArrayInput | QuantizedTable,
    indices: ArrayInput,
    offsets: ArrayInput | None = None,
    *,
    mode: Mode = "mean",
    per_sample_weights: ArrayInput | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Sums, averages or takes the maximum of bags of rows, without storing the rows.

    An empty bag gives zeros. Padded and ignored ids leave the reduction, and the count of a mean.
    Half types add in float32 and round once. A tie in `max` gives the gradient to the first id,
    and a NaN is the maximum.

    Args:
        weight: The table of floats, of shape `(n, width)` or `(n,)`, or a `QuantizedTable`. It
            comes first, unlike in PyTorch.
        indices: A bag along the last of two or more axes, or 1-D with `offsets`.
        offsets: Where each bag starts in `indices`. They start at 0 and never decrease.
        mode: `"sum"`, `"mean"` or `"max"`.
        per_sample_weights: For `"sum"` only, a differentiable factor for each id. They have the
            table's dtype, or float32 for a half table.
        include_last_offset: The last offset only ends the last bag. Ids after it are never read.
        padding_idx: An id to skip. May be negative.
        out_of_range: As in `embedding`.

    Returns:
        A row for each bag.

    >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    >>> ja.embedding_bag(table, [0, 2, 1, 1], [0, 2, 2], mode="sum").tolist()
    [[6.0, 8.0], [0.0, 0.0], [6.0, 8.0]]
    """
    arguments.check_choice(_OP, "mode", mode, _MODES)
    table: Array | QuantizedTable
    if isinstance(weight, QuantizedTable):
        check_packed(_OP, table := weight)
        _, indices, padding = lookup_arguments(_OP, table.data, indices, padding_idx, out_of_range)
        factors = per_sample_weights
        if factors is not None:
            factors = as_weights(_OP, "per_sample_weights", factors, np.dtype("float32"))
    else:
        table, indices, padding = lookup_arguments(_OP, weight, indices, padding_idx, out_of_range)
        factors, adapts = None, arguments.adapts(weight)
        if per_sample_weights is not None or adapts:
            check_order(_OP, table, indices)  # Before ids in the table's place can become floats.
            table, factors = arguments.as_weighted(
                _OP, "weight", weight if adapts else table, "per_sample_weights", per_sample_weights
            )
    if offsets is not None:
        offsets = arguments.as_indices(_OP, "offsets", offsets)
    return _embedding_bag(
        table, indices, offsets, factors, mode, bool(include_last_offset), padding, out_of_range
    )


def pooled_by_layer(layer: Any, table: Array, ids: ArrayInput, offsets: Any, weights: Any) -> Array:
    """`embedding_bag`, with the options that a layer holds, and with weights of any float dtype."""
    names = ("mode", "include_last_offset", "padding_idx", "out_of_range")
    options = {name: getattr(layer, name) for name in names}
    weights = None if weights is None else jnp.asarray(weights, widened(table.dtype))
    return embedding_bag(table, ids, offsets, per_sample_weights=weights, **options)


def as_weights(op: str, name: str, weights: ArrayInput, dtype: np.dtype) -> Array:
    """For values of `dtype`. An array must have that dtype, or float32 beside a half type."""
    if arguments.adapts(weights):
        return arguments.as_dtype(op, name, weights, widened(dtype))
    weights = arguments.as_array(op, name, weights)
    arguments.check_dtype(op, name, weights, tuple(dict.fromkeys([dtype, widened(dtype)])))
    return weights.astype(widened(dtype))


@arguments.staged_read(4, 5, 6, 7)
def _embedding_bag(
    weight: Array | QuantizedTable,
    indices: Array,
    offsets: Array | None,
    factors: Array | None,
    mode: Mode,
    include_last_offset: bool,
    padding: int | None,
    out_of_range: str,
) -> Array:
    if isinstance(weight, QuantizedTable):
        padding, dtype = check_lookup(_OP, weight.data, indices, padding), np.dtype("float32")
    else:
        padding, dtype = check_lookup(_OP, weight, indices, padding), weight.dtype
        arguments.check_dtype(_OP, "weight", weight, FLOATS)
    ids, raises = arguments.prepare_ids(_OP, "indices", indices, out_of_range, weight.shape[0])
    if ids.ndim < 2 if offsets is None else ids.ndim != 1:
        raise ValueError(
            f"{_OP}: indices must be 2-D or more without offsets, or 1-D with them, got shape "
            f"{ids.shape} {'without' if offsets is None else 'with'} offsets"
        )
    if factors is not None:
        if mode != "sum":
            raise ValueError(f'{_OP}: per_sample_weights need mode "sum", got {mode!r}')
        if factors.shape != ids.shape:
            raise ValueError(
                f"{_OP}: per_sample_weights must have the shape of indices, {ids.shape}, "
                f"got {factors.shape}"
            )
        factors = factors.astype(widened(factors.dtype))
    if offsets is not None:
        offsets = _with_end(offsets, ids.shape[0], include_last_offset)
        if offsets.shape[0] == 1 and not include_last_offset:
            return jnp.zeros((0, *weight.shape[1:]), dtype)
    # A bag may take any part of its list, so each device needs whole lists.
    ids, offsets, factors = jax.tree.map(lambda x: whole_along(x, -1), (ids, offsets, factors))
    p = BagParams(
        op=_OP, backend=current_backend(), axis=0, raises=raises, mode=mode, padding=padding
    )
    if isinstance(weight, QuantizedTable):
        bags = Bags(whole_along(weight.data, 1), ids, offsets, factors)
        return quantized_bag_p(bags, p.but(bits=weight.bits))
    return bag_p(Bags(weight, ids, offsets, factors), p)


def _with_end(offsets: Array, length: int, include_last_offset: bool) -> Array:
    offsets = arguments.as_kernel_integers(_OP, "offsets", offsets)
    if offsets.ndim != 1:
        raise ValueError(f"{_OP}: offsets must be 1-D, got shape {offsets.shape}")
    if not include_last_offset:
        return lax.pad(replicated(offsets), jnp.asarray(length, offsets.dtype), [(0, 1, 0)])
    if offsets.size == 0:
        raise ValueError(f"{_OP}: with include_last_offset, offsets must not be empty")
    return offsets
