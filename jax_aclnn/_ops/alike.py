"""Keeps the gradient of a table sharded as the table is, on a mesh with automatic axes.

A gradient starts from zeros, whose sharding XLA cannot infer. Left to itself, it would build the
whole gradient of a sharded table on every device.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jax_aclnn._primitive import Batch, Operand, Operator
from jax_aclnn._sharding import Placement, Result, Signature, labels


class Alike(Operator):
    """(x, model) -> x"""

    name = "alike"

    def signature(self, x: Operand, model: Operand, **params: Any) -> Signature:
        names = labels("axis", x.ndim)
        return Signature([names, names], [Result(x.shape, x.dtype, names)], updates=True)

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        tangent = None if tangents[0] is None else self(tangents[0], primals[1], **params)
        return self(*primals, **params), tangent

    def transpose(self, cotangent: Array, x: Operand, model: Operand, **params: Any) -> Any:
        return {0: self(cotangent, model, **params)}

    def batch(self, batch: Batch, x: Operand, model: Operand, **params: Any) -> Any:
        if batch.dims[0] is None:
            return x, None
        return self(batch.stacked(0), batch.stacked(1), **params), 0

    def lower(self, place: Placement, x: Operand, model: Operand, **params: Any) -> Array:
        # XLA gives both operands one sharding, and only then finds that the condition is true.
        # A literal True would be folded too early.
        return lax.select(lax.iota("int32", 2).sum() > 0, x, model)


alike_p = Alike()


def sharded_alike(tangent: Array, table: Array, **params: Any) -> Array:
    mesh = jax.typeof(table).sharding.mesh
    if all(mesh.shape[name] == 1 for name in mesh.auto_axes):
        return tangent
    return alike_p(tangent, table, op=params["op"], backend=params["backend"])
