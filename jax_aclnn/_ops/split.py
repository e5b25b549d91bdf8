"""`split`, and the concatenation that is its transpose."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import zeros_like
from jax_aclnn._core.backend import Work
from jax_aclnn._core.partition import Labels, Result, Signature
from jax_aclnn._core.primitive import Batch, Operands, Params, Primitive, Tangents

# Each piece is a result of the compiled program, and compiling more would take minutes.
_MOST_PIECES = 4096
# XLA compiles a loop for each slice, and this many take it about a second.
_MOST_FUSED = 64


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
    p = SplitParams(op="split", backend=current_backend(), axis=axis, sizes=sizes)
    return tuple(split_p(Whole(x), p))


@dataclasses.dataclass(frozen=True)
class Whole(Operands):
    whole: Array


@dataclasses.dataclass(frozen=True)
class Pieces(Operands):
    pieces: tuple[Array, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitParams(Params):
    axis: int
    sizes: tuple[int, ...]

    def attributes(self) -> dict[str, int | str]:
        return {"axis": self.axis}

    def mapped_at(self, dim: int) -> "SplitParams":
        return self.but(axis=self.axis + (dim <= self.axis))


def _labels(x: Array, axis: int) -> Labels:
    return tuple(None if i == axis else i for i in range(x.ndim))


def _resized(name: str, x: Array, axis: int, size: int) -> Result:
    return Result(name, (*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype, _labels(x, axis))


def _copying(whole: Array | Result, p: SplitParams) -> Work | None:
    size = math.prod(whole.shape)
    return Work("copy", size * whole.dtype.itemsize, size) if len(p.sizes) <= _MOST_FUSED else None


class Split(Primitive[Whole, SplitParams]):
    name = "split"
    operands = Whole
    multiple_results = True

    def signature(self, x: Whole, p: SplitParams) -> Signature:
        pieces = [_resized("pieces", x.whole, p.axis, size) for size in p.sizes]
        return Signature({"whole": _labels(x.whole, p.axis)}, pieces)

    def portable(self, x: Whole, p: SplitParams) -> Sequence[Array]:
        return lax.split(x.whole, p.sizes, p.axis)

    def work(self, x: Whole, p: SplitParams) -> Work | None:
        return _copying(x.whole, p)

    def jvp(self, x: Whole, dx: Tangents, p: SplitParams) -> tuple[list[Array], list[Array]]:
        return self(x, p), self(Whole(dx["whole"]), p)

    def transpose(
        self, cotangent: list[Array], x: Whole, linear: Tangents, p: SplitParams
    ) -> Tangents:
        return {"whole": concatenate_p(Pieces(tuple(cotangent)), p)}

    def batch(self, batch: Batch[Whole], x: Whole, p: SplitParams) -> tuple[list[Array], int]:
        return self(x, p.mapped_at(batch.dims["whole"])), batch.dims["whole"]


class Concatenate(Primitive[Pieces, SplitParams]):
    name = "concatenate"
    operands = Pieces

    def signature(self, x: Pieces, p: SplitParams) -> Signature:
        whole = _resized("whole", x.pieces[0], p.axis, sum(p.sizes))
        return Signature({"pieces": whole.labels}, [whole])

    def portable(self, x: Pieces, p: SplitParams) -> Array:
        return lax.concatenate(x.pieces, p.axis)

    def work(self, x: Pieces, p: SplitParams) -> Work | None:
        return _copying(self.signature(x, p).results[0], p)

    def jvp(self, x: Pieces, dx: Tangents, p: SplitParams) -> tuple[Array, Array]:
        pairs = zip(x.pieces, dx["pieces"], strict=True)
        tangents = tuple(zeros_like(piece) if d is None else d for piece, d in pairs)
        return self(x, p), self(Pieces(tangents), p)

    def transpose(self, cotangent: Array, x: Pieces, linear: Tangents, p: SplitParams) -> Tangents:
        return {"pieces": split_p(Whole(cotangent), p)}

    def batch(self, batch: Batch[Pieces], x: Pieces, p: SplitParams) -> tuple[Array, int]:
        dim = next(dim for dim in batch.dims["pieces"] if dim is not None)
        return self(batch.all_stacked(dim), p.mapped_at(dim)), dim


split_p, concatenate_p = Split(), Concatenate()


def pieces_of(whole: Array, axis: int, sizes: Sequence[int], p: Params) -> list[Array]:
    """Other ops split with this, because XLA would compile a kernel for each of many slices."""
    own = SplitParams(op=p.op, backend=p.backend, axis=axis, sizes=tuple(sizes))
    return split_p(Whole(whole), own) if len(sizes) > 1 else [whole]


def concatenated(pieces: Sequence[Array], axis: int, p: Params) -> Array:
    sizes = tuple(piece.shape[axis] for piece in pieces)
    own = SplitParams(op=p.op, backend=p.backend, axis=axis, sizes=sizes)
    return concatenate_p(Pieces(tuple(pieces)), own) if len(sizes) > 1 else pieces[0]
