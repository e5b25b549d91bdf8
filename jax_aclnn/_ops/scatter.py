"""`scatter` and `scatter_reduce`: writing single elements, and reducing them."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.dtypes import INEXACT, as_widened
from jax_aclnn._ops.gather import scatter_arguments, scatter_operands
from jax_aclnn._ops.indexed import Write
from jax_aclnn._ops.scatter_primitives import ScatterParams, scatter_p

Reduce = Literal["sum", "mean", "max", "min", "amax", "amin"]


def scatter(
    x: ArrayInput,
    dim: int,
    index: ArrayInput,
    src: ArrayInput,
    *,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Writes elements along an axis. For `dim=1`: `result[i, index[i, k]] = src[i, k]`.

    Where an index repeats, the last write wins, and only it gets a gradient. With `x` donated it
    updates in place. The arguments are those of `scatter_add`.

    >>> ja.scatter(jnp.zeros(3), 0, [2, 0, 2], [1, 10, 100]).tolist()
    [10.0, 0.0, 100.0]
    """
    operands = scatter_arguments("scatter", x, dim, index, src, out_of_range)
    return _scatter("scatter", *operands, "last", True, out_of_range)


def scatter_reduce(
    x: ArrayInput,
    dim: int,
    index: ArrayInput,
    src: ArrayInput,
    reduce: Reduce | Literal["prod"],
    *,
    include_self: bool = True,
    out_of_range: OutOfRange = "raise",
) -> Array:
    """Reduces elements along an axis, as `scatter_add` adds them.

    Args:
        x, dim, index, src, out_of_range: As in `scatter_add`.
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"` or `"prod"`; `"amax"` and `"amin"` are accepted.
            A NaN wins, and ties share the gradient equally. A mean of integers rounds down,
            and never overflows.
        include_self: If false, the value in `x` takes no part, unless no index names its cell.

    >>> ja.scatter_reduce(jnp.full(3, 5), 0, [2, 0, 2], [1, 10, 3], "max").tolist()
    [10, 5, 5]
    """
    op = "scatter_reduce"
    kind = as_reduction(op, reduce, "prod")
    operands = scatter_arguments(op, x, dim, index, src, out_of_range)
    return _scatter(op, *operands, kind, bool(include_self), out_of_range)


def as_reduction(op: str, reduce: str, *others: str) -> str:
    arguments.check_choice(op, "reduce", reduce, (*get_args(Reduce), *others))
    return reduce.removeprefix("a")


def check_reducible(op: str, reduce: str, dtype: np.dtype) -> None:
    if (dtype.kind, reduce) in [("c", "max"), ("c", "min"), ("b", "mean")]:
        raise TypeError(f"{op}: reduce={reduce!r} is not defined for the dtype {dtype}")


@arguments.staged(0, 2, 5, 6, 7)
def _scatter(
    op: str, x: Array, axis: int, index: Array, src: Array, kind: str, keeps: bool, mode: str
) -> Array:
    arguments.check_dtype(op, "x", x)
    check_reducible(op, kind, x.dtype)
    if index.size == 0:
        return x
    write, elements = scatter_operands(op, x, axis, index, src, mode)
    p = ScatterParams(**vars(elements), reduce="last")
    if kind in ("last", "max", "min"):
        return scatter_p(write, p.but(reduce=kind, include_self=keeps)).reshape(x.shape)
    return _accumulate(write, p, kind, keeps).astype(x.dtype).reshape(x.shape)


def _accumulate(x: Write, p: ScatterParams, kind: str, include_self: bool) -> Array:
    if kind != "sum":
        x = x.but(table=as_widened(x.table), values=as_widened(x.values))
    if not include_self:
        x = x.but(table=scatter_p(x.but(values=jnp.full_like(x.values, kind == "prod")), p))
    if kind == "prod":
        return scatter_p(x, p.but(reduce="prod"))
    if kind == "sum":
        return p.add(x.table, x.ids, x.values)
    named = p.add(jnp.zeros_like(x.table, "int32"), x.ids, jnp.ones_like(x.values, "int32"))
    counts = named + 1 if include_self else jnp.maximum(named, 1)
    if x.table.dtype in INEXACT:
        return p.add(x.table, x.ids, x.values) / counts.astype(x.table.dtype)
    return _mean_of_integers(x, p.but(raises=False), counts)  # Counting has checked the ids.


def _mean_of_integers(x: Write, p: ScatterParams, counts: Array) -> Array:
    """Takes the plain sum if no cell can overflow, which is several times as quick."""
    dtype = x.table.dtype
    wide = dtype if dtype.itemsize >= 4 else np.dtype("int32")
    room = np.array(np.iinfo(wide).max, wide) // counts.max(initial=1).astype(wide)

    def fits(each: Array) -> Array:
        is_small = each.max(initial=0).astype(wide) <= room
        return is_small & (each.min(initial=0).astype(wide) >= (0 if wide.kind == "u" else -room))

    def plain() -> Array:
        total = p.add(x.table.astype(wide), x.ids, x.values.astype(wide))
        return (total // counts.astype(wide)).astype(dtype)

    return lax.cond(
        fits(x.table) & fits(x.values), plain, lambda: _mean_by_digits(x, p, counts).astype(dtype)
    )


def _mean_by_digits(x: Write, p: ScatterParams, counts: Array) -> Array:
    """The exact mean, rounded down, even where the sum fits no dtype that JAX has.

    The values are cut into digits so short that a sum of digits cannot overflow. Long division
    then divides those sums by the counts, from the highest digit to the lowest.
    """
    word, length = jax.dtypes.canonicalize_dtype(int), x.values.shape[p.axis]
    length_bits = 29 if jax.export.is_symbolic_dim(length) else length.bit_length()
    digit_bits = 8 * word.itemsize - 2 - length_bits
    if digit_bits < 1:
        raise ValueError(f"{p.op}: a mean of {length} integers needs jax_enable_x64")
    counts = counts.astype(word)
    mean = remainder = jnp.zeros_like(counts)
    shifts = range(0, 8 * x.table.dtype.itemsize, digit_bits)
    for shift in reversed(shifts):
        mask = -1 if shift == shifts[-1] else (1 << digit_bits) - 1  # The highest keeps its sign.
        table, values = ((each >> shift).astype(word) & mask for each in (x.table, x.values))
        total = p.add(table + (remainder << digit_bits), x.ids, values)
        quotient = total // counts
        mean, remainder = (mean << digit_bits) + quotient, total - quotient * counts
    return mean
