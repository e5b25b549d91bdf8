"""`split`, and the concatenation that is its transpose."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_aclnn import _arguments as arguments
from jax_aclnn._arguments import ArrayInput
from jax_aclnn._backend import current_backend
from jax_aclnn._primitive import Batch, Operand, Operator, call_handler, type_of, zeros_like
from jax_aclnn._sharding import Labels, Result, Signature

# Each piece is a result of the compiled program, and compiling more would take minutes.
_MOST_PIECES = 4096
# A smaller array stays in the cache, and XLA's slices, which can fuse, are as fast as the kernel.
_FEWEST_KERNEL_BYTES = 4 << 20


def split(x: ArrayInput, split_size: int | Sequence[int], dim: int = 0) -> tuple[Array, ...]:
    """Cuts an array into pieces along an axis, at most 4,096 of them.

    Args:
        x: An array with at least one axis.
        split_size: The size of a piece, not a count as in `jnp.split`; the last piece may be
            shorter. Or the sizes of all the pieces, which must sum to the size of the axis.
        dim: The axis to cut.

    >>> [piece.tolist() for piece in ja.split(jnp.arange(5), 2)]
    [[0, 1], [2, 3], [4]]
    """
    sizes: Any = split_size
    if isinstance(split_size, Array | np.ndarray) and not isinstance(split_size, jax.core.Tracer):
        sizes = split_size.tolist()
    if isinstance(sizes, list | tuple | range):
        _check_count(len(sizes))
        sizes = tuple(arguments.as_int("split", "split_size", size) for size in sizes)
    else:
        sizes = arguments.as_int("split", "split_size", sizes)
    return _split(arguments.as_array("split", "x", x), sizes, arguments.as_int("split", "dim", dim))


def _check_count(count: int) -> None:
    if count > _MOST_PIECES:
        raise ValueError(f"split: split_size must give at most {_MOST_PIECES} pieces, got {count}")


def _piece_sizes(split_size: int | tuple[int, ...], length: int) -> tuple[int, ...]:
    if isinstance(split_size, tuple):
        if min(split_size, default=0) < 0 or sum(split_size) != length:
            raise ValueError(
                f"split: split_size must list sizes that are not negative and sum to the size of "
                f"the axis, {length}, got {list(split_size)}, which sum to {sum(split_size)}"
            )
        return split_size
    if split_size < 0 or (split_size == 0 and length > 0):
        raise ValueError(
            f"split: split_size must be positive, for an axis of size {length}, got {split_size}"
        )
    if length == 0:
        return (0,)
    whole, rest = divmod(length, split_size)
    _check_count(whole + (rest > 0))
    return (split_size,) * whole + ((rest,) if rest else ())


@arguments.staged(1, 2)
def _split(x: Array, split_size: int | tuple[int, ...], dim: int) -> tuple[Array, ...]:
    arguments.check_dtype("split", "x", x)
    if x.ndim == 0:
        raise ValueError("split: x must have at least one axis, got shape ()")
    axis = arguments.as_axis("split", dim, x.ndim)
    sizes = _piece_sizes(split_size, x.shape[axis])
    if not sizes:
        return ()
    return tuple(split_p(x, sizes=sizes, axis=axis, op="split", backend=current_backend()))


def _labels(x: Operand, axis: int) -> Labels:
    return tuple(None if i == axis else i for i in range(x.ndim))


def _resized(x: Operand, axis: int, size: int) -> Result:
    return Result((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype, _labels(x, axis))


class _Copying(Operator):
    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        tangents = [
            zeros_like(x) if d is None else d for x, d in zip(primals, tangents, strict=True)
        ]
        return self(*primals, **params), self(*tangents, **params)

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        dim, axis = next(dim for dim in batch.dims if dim is not None), params["axis"]
        mapped = [batch.stacked(i, dim) for i in range(len(operands))]
        return self(*mapped, **params | {"axis": axis + (dim <= axis)}), dim

    def fuses_better(self, *operands: Operand, **params: Any) -> bool:
        return sum(x.size * x.dtype.itemsize for x in operands) < _FEWEST_KERNEL_BYTES


class Split(_Copying):
    name = "split"
    multiple_results = True

    def signature(self, x: Operand, *, sizes: Sequence[int], axis: int, **_: Any) -> Signature:
        return Signature([_labels(x, axis)], [_resized(x, axis, size) for size in sizes])

    def transpose(self, cotangent: Any, x: Operand, *, sizes: Any, **params: Any) -> Any:
        return {0: concatenate_p(*cotangent, **params)}

    def portable(self, x: Operand, *, sizes: Sequence[int], axis: int, **_: Any) -> Any:
        return lax.split(x, sizes, axis)

    def native(self, x: Operand, *, sizes: Sequence[int], **params: Any) -> Any:
        pieces = list(self.signature(x, sizes=sizes, **params).results)
        return call_handler(self.name, pieces, [x], **params)


class Concatenate(_Copying):
    name = "concatenate"

    def signature(self, *pieces: Operand, axis: int, **_: Any) -> Signature:
        whole = _resized(pieces[0], axis, sum(piece.shape[axis] for piece in pieces))
        return Signature([whole.labels] * len(pieces), [whole])

    def transpose(self, cotangent: Array, *pieces: Operand, **params: Any) -> Any:
        sizes = tuple(type_of(piece).shape[params["axis"]] for piece in pieces)
        return dict(enumerate(split_p(cotangent, sizes=sizes, **params)))

    def portable(self, *pieces: Operand, axis: int, **_: Any) -> Array:
        return lax.concatenate(pieces, axis)


split_p, concatenate_p = Split(), Concatenate()
