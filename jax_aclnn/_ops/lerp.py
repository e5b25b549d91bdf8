"""`lerp` and `lerp_inplace`.

The primitives take operands of one rank, which broadcast. The weight has the dtype of the others,
or the one that they are computed in.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn import _arguments as arguments
from jax_aclnn._arguments import ArrayInput, widened
from jax_aclnn._backend import current_backend
from jax_aclnn._primitive import Batch, Operand, Operator, call_handler, is_linear
from jax_aclnn._sharding import Result, Signature, broadcastable_to, unless_broadcast

# From here on XLA's own loop is slower than the kernel, and far slower for float16. A smaller call
# is cheap either way, and gains more from fusing with its neighbours.
_FEWEST_KERNEL_BYTES = 128 << 10
# Shorter rows between broadcast axes would leave the kernel mostly in its scalar tail.
_FEWEST_KERNEL_COLUMNS = 64


def lerp(start: ArrayInput, end: ArrayInput, weight: ArrayInput) -> Array:
    """Interpolates: `start + weight * (end - start)`, exact at both ends.

    From `|weight| = 0.5` on it computes `end - (1 - weight) * (end - start)`. Half types compute in
    float32, weight included, and round once. All three arguments broadcast and are differentiable.

    Args:
        start: Floats or complex numbers.
        end: Of the same dtype.
        weight: A scalar of any float dtype, or an array of the same dtype.

    >>> ja.lerp([1.0, 2.0], 5.0, 0.25).tolist()
    [2.0, 2.75]
    """
    return _lerp(lerp_p, *_lerp_arguments("lerp", start, end, weight))


def lerp_inplace(start: ArrayInput, end: ArrayInput, weight: ArrayInput) -> Array:
    """`lerp`, written into the buffer of `start`, to whose shape the others must broadcast.

    Called eagerly, this consumes (donates) a JAX array `start`: use the result in its place. Under
    `jit` with `start` donated, it allocates nothing.

    >>> params = jnp.array([4.0, 8.0])
    >>> average = jnp.copy(params)
    >>> average = ja.lerp_inplace(average, 2 * params, 0.5)
    >>> average.tolist()
    [6.0, 12.0]
    """
    operands = _lerp_arguments("lerp_inplace", start, end, weight)
    # An array made from NumPy's may share its memory, and so is never ours to overwrite.
    consumes = operands[0] is start and start is not end and start is not weight
    if consumes and not any(isinstance(x, jax.core.Tracer) for x in operands):
        return _consuming_lerp(lerp_inplace_p, *operands)
    return _lerp(lerp_inplace_p, *operands)


def _lerp_arguments(op: str, start: Any, end: Any, weight: Any) -> tuple[Array, Array, Any]:
    operands = {"start": start, "end": end}
    if not arguments.adapts(weight):
        weight = arguments.as_array(op, "weight", weight)
        if weight.ndim:
            start, end, weight = arguments.as_values(op, operands | {"weight": weight})
            return start, end, weight
    start, end = arguments.as_values(op, operands, least=float)
    if isinstance(weight, list | tuple | range):
        arguments.check_dtype(op, "start", start, arguments.INEXACT)
        weight = arguments.as_dtype(op, "weight", weight, widened(start.dtype))
    return start, end, weight


def _interpolate(primitive: "Lerp", start: Array, end: Array, weight: Array) -> Array:
    op = primitive.name
    arguments.check_dtype(op, "start", start, arguments.INEXACT)
    if weight.ndim == 0 or weight.dtype != start.dtype:
        weight = arguments.as_dtype(op, "weight", weight, widened(start.dtype))
    shape = start.shape
    for name, operand in [("end", end), ("weight", weight)]:
        try:
            shape = lax.broadcast_shapes(shape, operand.shape)
        except ValueError:
            raise ValueError(
                f"{op}: {name} must broadcast with shape {shape}, got {operand.shape}"
            ) from None
        if primitive is lerp_inplace_p and shape != start.shape:
            raise ValueError(
                f"{op}: {name} must broadcast to start's shape {start.shape}, got {operand.shape}"
            )
    operands = [lax.broadcast_to_rank(x, len(shape)) for x in (start, end, weight)]
    return primitive(*operands, op=op, backend=current_backend())


_lerp = arguments.staged(0)(_interpolate)
_consuming_lerp = arguments.staged(0, donate_argnums=1)(_interpolate)


def _zero_beside(x: Array) -> Array:
    return jnp.zeros((1,) * x.ndim, x.dtype)


class Lerp(Operator):
    name = "lerp"

    def signature(self, *operands: Operand, **params: Any) -> Signature:
        shape = lax.broadcast_shapes(*(x.shape for x in operands))
        axes = tuple(range(len(shape)))
        names = [unless_broadcast(axes, x.shape, shape) for x in operands]
        result = Result(shape, operands[0].dtype, axes)
        return Signature(names, [result], updates=self is lerp_inplace_p)

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        # d lerp(start, end, w) = lerp(d start, d end, w) + dw * (end - start)
        (start, end, weight), (*d_ends, d_weight) = primals, tangents
        result = self(*primals, **params)
        dtype = result.dtype if d_weight is None else widened(result.dtype)
        terms = []
        if any(d is not None for d in d_ends):
            d_ends = [(_zero_beside(start) if d is None else d).astype(dtype) for d in d_ends]
            blend = lerp_p(*d_ends, weight.astype(widened(dtype)), **params)
            terms.append(broadcastable_to(blend, result))
        if d_weight is not None:
            dw, a, b = (broadcastable_to(x, result).astype(dtype) for x in (d_weight, start, end))
            terms.append(dw * (b - a))
        tangent = sum(terms[1:], terms[0])
        if tangent.shape != result.shape:
            sharding = jax.typeof(result).sharding
            tangent = jnp.broadcast_to(
                tangent.astype(widened(dtype)), result.shape, out_sharding=sharding
            )
        return result, tangent.astype(result.dtype)

    def transpose(self, cotangent: Array, *operands: Operand, **params: Any) -> Any:
        weight, cotangents = operands[2], {}
        for i in (i for i in (0, 1) if is_linear(operands[i])):
            kind = operands[i].aval
            summed = tuple(a for a, size in enumerate(kind.shape) if size != cotangent.shape[a])
            own = cotangent.astype(widened(kind.dtype)) if summed else cotangent
            ends = (own, _zero_beside(own)) if i == 0 else (_zero_beside(own), own)
            share = lerp_p(*ends, weight.astype(widened(kind.dtype)), **params)
            cotangents[i] = (share.sum(summed, keepdims=True) if summed else share).astype(
                kind.dtype
            )
        return cotangents

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> Any:
        primitive = lerp_p if batch.dims[0] is None else self
        return primitive(*map(batch.broadcastable, range(3)), **params), 0

    def fuses_better(self, *operands: Operand, **params: Any) -> bool:
        (result,) = self.signature(*operands).results
        patterns = [[x.shape[i] == 1 for x in operands] for i in range(len(result.shape))]
        columns, innermost = 1, None
        for size, pattern in reversed(list(zip(result.shape, patterns, strict=True))):
            if size > 1:
                innermost = innermost or pattern
                if pattern != innermost:
                    break
                columns *= size
        size = math.prod(result.shape) * result.dtype.itemsize
        return size < _FEWEST_KERNEL_BYTES or columns < _FEWEST_KERNEL_COLUMNS

    def portable(self, *operands: Operand, **params: Any) -> Array:
        dtype = operands[0].dtype
        start, end, weight = (x.astype(widened(dtype)) for x in operands)
        near_start = abs(weight) < 0.5
        step = jnp.where(near_start, weight, weight - 1)
        return (jnp.where(near_start, start, end) + step * (end - start)).astype(dtype)

    def native(self, *operands: Operand, **params: Any) -> Array:
        (result,) = self.signature(*operands).results
        in_place = {0: 0} if self is lerp_inplace_p else None
        return call_handler(self.name, result, operands, in_place=in_place, **params)


class LerpInplace(Lerp):
    name = "lerp_inplace"


lerp_p, lerp_inplace_p = Lerp(), LerpInplace()
