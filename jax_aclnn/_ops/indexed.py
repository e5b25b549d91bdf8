"""What the primitives that take ids share: bad ids, and tables that are sharded by rows."""

import dataclasses
import math
from typing import ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._backends import current_backend
from jax_aclnn._core.arguments import as_kernel_integers
from jax_aclnn._core.arrays import Typed, replicated, zeros_like
from jax_aclnn._core.backend import Call, Work
from jax_aclnn._core.bounds import checked_ids, fill_where, in_range, is_error, mode_of
from jax_aclnn._core.dtypes import HALVES, index_dtype, widened
from jax_aclnn._core.partition import Plan, Result
from jax_aclnn._core.primitive import (
    Batch,
    Dispatch,
    Operands,
    Params,
    Primitive,
    Results,
    Tangents,
)
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import is_zeros, must_survive


@dataclasses.dataclass(frozen=True)
class Read(Operands):
    table: Array
    ids: Array


@dataclasses.dataclass(frozen=True)
class Write(Read):
    values: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexParams(Params):
    axis: int  # The axis of the table that the ids point into.
    # The table that a sum adds to is known to be zero, so only its type is used. The kernel then
    # fills the result itself, and XLA never computes the zeros.
    from_zeros: bool = False
    is_gradient: bool = False  # The sum is the transpose of a read.

    @property
    def hidden_axes(self) -> int:
        """How many leading axes of the ids may be there only to broadcast."""
        return self.axis

    def attributes(self) -> dict[str, int | str]:
        return {"axis": self.axis, "out_of_range": mode_of(self.raises)}

    def under_vmap(self) -> Self:
        return self.but(axis=self.axis + 1)


X = TypeVar("X", bound=Read)
P = TypeVar("P", bound=IndexParams)


class Indexed(Primitive[X, P]):
    """A primitive that reads a table by id, or gives a new value of the table.

    On a mesh, each device skips the ids of rows that it does not hold, and the devices' results
    are summed. If that sum would be wrong, as for a maximum, give the axis that is reduced the
    label None in `signature`, or override `on_shard`.
    """

    addend: ClassVar[str] = "values"  # The operand that a sum adds to the table.

    def call(self, x: X, p: P) -> Call:
        call = super().call(x, p)
        return call.with_operands(table=None) if p.from_zeros else call

    def checked(self, x: X, p: P) -> X:
        return x.but(ids=checked_ids(x.ids, x.table.shape[p.axis], p.hidden_axes, p))

    def on_shard(self, plan: Plan, run: Dispatch, x: X, p: P) -> Results:
        x, table = on_own_rows(plan, x, p), x.table
        if not plan.summed_axes or not self.signature(x, p).results[0].replaces:
            return jax.tree.map(plan.total, run(self, x, p))
        # Each device adds its values into zeros, so that the table itself is added only once.
        dtype = widened(table.dtype)
        addend = getattr(x, self.addend).astype(dtype)
        x = x.but(table=jnp.zeros(table.shape, dtype), **{self.addend: addend})
        total = plan.total(run(self, x, p.but(from_zeros=True)))
        return (total if p.from_zeros else table.astype(dtype) + total).astype(table.dtype)

    def lower(self, site: Site, x: X, p: P) -> Results:
        """A kernel that knows where its table comes from can write its result in a single pass."""
        if self.signature(x, p).results[0].replaces and site.one_device and not p.from_zeros:
            table = site.values["table"]
            p = p.but(from_zeros=is_zeros(table), in_place=not must_survive(table))
        return super().lower(site, x, p)


class Writes(Indexed[Write, P]):
    operands = Write

    def batch(self, batch: Batch[Write], x: Write, p: P) -> tuple[Array, int]:
        x = Write(batch.stacked("table"), batch.broadcastable("ids"), batch.stacked("values"))
        return self(x, p.under_vmap()), 0


class Adds(Writes[P]):
    """A sum into a table. The values for a half table may be float32."""

    read_p: Primitive[Read, P]  # The read that it is the transpose of.

    def width(self, x: Write, p: P) -> int:
        """How many values belong to one id."""
        return 1

    def work(self, x: Write, p: P) -> Work | None:
        """XLA adds in order too, but it may move the terms of a sum from zeros into a later sum."""
        if x.table.dtype in HALVES:  # The portable form sorts the ids, or widens the table.
            return None
        filled = bytes_of(x.table) if p.from_zeros or not p.in_place else 0
        is_exact = p.is_gradient or not p.from_zeros
        return Work("add", bytes_of(x.values), self.width(x, p), filled, is_exact)

    def jvp(self, x: Write, dx: Tangents, p: P) -> tuple[Array, Array]:
        if "values" not in dx:
            return self(x, p), dx["table"]
        return self(x, p), self(with_tangents(x, dx), p.but(from_zeros="table" not in dx))

    def transpose(self, cotangent: Array, x: Write, linear: Tangents, p: P) -> Tangents:
        if "values" not in linear:
            return {"table": cotangent}
        values = self.read_p(Read(cotangent, x.ids), p.but(from_zeros=False, is_gradient=False))
        return {"table": cotangent, "values": values.astype(x.values.dtype)}


def for_gradient(table: Typed, total: Array | None, p: P) -> tuple[Array, P]:
    """What the transpose of a read adds to, and its parameters."""
    p = p.but(is_gradient=True, from_zeros=total is None)
    return zeros_like(table) if total is None else total, p


def bytes_of(x: Array | Result) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def on_own_rows(plan: Plan, x: X, p: IndexParams) -> X:
    return x.but(ids=plan.local_ids(x.ids, x.table.shape[p.axis]))


def mark_bad_reads(result: Array, x: Read, p: IndexParams) -> Array:
    if not p.raises:
        return result
    return fill_where(is_error(x.ids, x.table.shape[p.axis], p.raises), result)


def with_tangents(x: Write, dx: Tangents) -> Write:
    """The operands of a write, with tangents in place of the table and the values."""
    moved = {k: dx[k] if k in dx else zeros_like(getattr(x, k)) for k in ("table", "values")}
    return x.but(**moved)


def rows_or_none(
    op: str, ids: Array, bound: int, counts: Array | bool = True
) -> tuple[Array, Array]:
    """Signed ids, of which -1 names no row, as does any id that `counts` leaves out.

    Any other id outside the table is an error. Where nothing can raise it becomes -1, and the
    second result marks it.
    """
    ids = as_kernel_integers(op, "ids", ids)
    counts = jnp.logical_and(counts, ids != -1 if ids.dtype.kind == "i" else True)
    p = Params(op=op, backend=current_backend(), raises=True)
    ids = checked_ids(jnp.where(counts, ids, 0), bound or 1, 0, p, "Only -1 names no row.")
    signed, inside = ids.astype(index_dtype(bound)), in_range(ids, bound)
    return jnp.where(inside & counts, signed, -1), counts & ~inside


def checked_rows_or_none(op: str, ids: Array, bound: int) -> Array:
    """The ids of `rows_or_none`, flat, and whole on every device."""
    return rows_or_none(op, replicated(ids), bound)[0].ravel()


def check_room(op: str, bound: int, ids: Array, p: IndexParams) -> None:
    """XLA drops a call whose result is empty, so no kernel would see that these ids are bad."""
    if p.raises is True and bound == 0 and ids.size != 0:
        raise ValueError(
            f"{op}: every index is out of range for an axis of size 0. "
            'Pass out_of_range="ignore" to skip them.'
        )
