"""`lerp` and `lerp_inplace`.

The primitives take operands of one rank, which broadcast. The weight has the dtype of the others,
or the one that they are computed in.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._backends import current_backend
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import broadcastable_to
from jax_aclnn._core.backend import Work
from jax_aclnn._core.dtypes import INEXACT, widened
from jax_aclnn._core.partition import Result, Signature, unless_broadcast
from jax_aclnn._core.primitive import Batch, Operands, Params, Primitive, Tangents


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
        arguments.check_dtype(op, "start", start, INEXACT)
        weight = arguments.as_dtype(op, "weight", weight, widened(start.dtype))
    return start, end, weight


def _interpolate(primitive: "Lerp", start: Array, end: Array, weight: Any) -> Array:
    op = primitive.name
    arguments.check_dtype(op, "start", start, INEXACT)
    if jnp.ndim(weight) == 0 or weight.dtype != start.dtype:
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
    x = LerpOperands(*(lax.broadcast_to_rank(each, len(shape)) for each in (start, end, weight)))
    return primitive(x, Params(op=op, backend=current_backend()))


_lerp = arguments.staged(0)(_interpolate)
_consuming_lerp = arguments.staged(0, donate_argnums=1)(_interpolate)


@dataclasses.dataclass(frozen=True)
class LerpOperands(Operands):
    start: Array
    end: Array
    weight: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return lax.broadcast_shapes(self.start.shape, self.end.shape, self.weight.shape)


def _linear_part(ends: Tangents, weight: Array, p: Params) -> Array:
    """The lerp of the ends that are given, of one dtype. The other one is zero."""
    given = next(iter(ends.values()))
    zero = jnp.zeros((1,) * given.ndim, given.dtype)
    weight = weight.astype(widened(given.dtype))
    return lerp_p(LerpOperands(ends.get("start", zero), ends.get("end", zero), weight), p)


def _columns(x: LerpOperands) -> int:
    """How many elements lie together between the axes along which an operand broadcasts."""
    columns, innermost = 1, None
    for axis, size in reversed(list(enumerate(x.shape))):
        pattern = [each.shape[axis] == 1 for each in (x.start, x.end, x.weight)]
        if size > 1:
            innermost = innermost or pattern
            if pattern != innermost:
                break
            columns *= size
    return columns


class Lerp(Primitive[LerpOperands, Params]):
    name = "lerp"
    operands = LerpOperands
    replaces: str | None = None

    def signature(self, x: LerpOperands, p: Params) -> Signature:
        axes = tuple(range(len(x.shape)))
        names = {k: unless_broadcast(axes, each.shape, x.shape) for k, each in x.by_name().items()}
        return Signature(names, [Result("result", x.shape, x.start.dtype, axes, self.replaces)])

    def portable(self, x: LerpOperands, p: Params) -> Array:
        dtype = x.start.dtype
        start, end, weight = (each.astype(widened(dtype)) for each in (x.start, x.end, x.weight))
        near_start = abs(weight) < 0.5
        step = jnp.where(near_start, weight, weight - 1)
        return (jnp.where(near_start, start, end) + step * (end - start)).astype(dtype)

    def work(self, x: LerpOperands, p: Params) -> Work:
        return Work("stream", math.prod(x.shape) * x.start.dtype.itemsize, _columns(x))

    def jvp(self, x: LerpOperands, dx: Tangents, p: Params) -> tuple[Array, Array]:
        # d lerp(start, end, w) = lerp(d start, d end, w) + dw * (end - start)
        result = self(x, p)
        dtype = widened(result.dtype) if "weight" in dx else result.dtype
        terms = []
        if d_ends := {name: d.astype(dtype) for name, d in dx.items() if name != "weight"}:
            terms.append(broadcastable_to(_linear_part(d_ends, x.weight, p), result))
        if "weight" in dx:
            factors = dx["weight"], x.start, x.end
            dw, start, end = (broadcastable_to(each, result).astype(dtype) for each in factors)
            terms.append(dw * (end - start))
        tangent = sum(terms[1:], terms[0])
        if tangent.shape != result.shape:
            sharding = jax.typeof(result).sharding
            tangent = jnp.broadcast_to(
                tangent.astype(widened(dtype)), result.shape, out_sharding=sharding
            )
        return result, tangent.astype(result.dtype)

    def transpose(self, cotangent: Array, x: LerpOperands, linear: Tangents, p: Params) -> Tangents:
        cotangents = {}
        for name in sorted(linear, reverse=True):
            end = getattr(x, name)
            summed = tuple(a for a, size in enumerate(end.shape) if size != cotangent.shape[a])
            own = cotangent.astype(widened(end.dtype)) if summed else cotangent
            share = _linear_part({name: own}, x.weight, p)
            share = share.sum(summed, keepdims=True) if summed else share
            cotangents[name] = share.astype(end.dtype)
        return cotangents

    def batch(self, batch: Batch[LerpOperands], x: LerpOperands, p: Params) -> tuple[Array, int]:
        primitive = self if batch.maps("start") else lerp_p
        return primitive(LerpOperands(*map(batch.broadcastable, x.by_name())), p), 0


class LerpInplace(Lerp):
    name = "lerp_inplace"
    replaces = "start"


lerp_p, lerp_inplace_p = Lerp(), LerpInplace()
