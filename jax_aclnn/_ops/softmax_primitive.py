"""The primitive of `segment_softmax`. Its logits [*groups, count, heads] are widened."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.arrays import positions_along, shard_as
from jax_aclnn._core.bounds import checked_ids, fill_where, in_range, is_error
from jax_aclnn._core.partition import Result, Signature, labels
from jax_aclnn._core.primitive import Operands, Primitive, Tangents
from jax_aclnn._core.site import Site
from jax_aclnn._ops.edge_primitives import EdgeParams, Edges, edge_reduce_p
from jax_aclnn._ops.embedding_primitives import embedding_p, for_rows, segment_sums
from jax_aclnn._ops.indexed import Read
from jax_aclnn._ops.portable import zero_unless

# The fused kernel takes its maxima and sums on one thread, which only narrow rows can afford.
_MOST_FUSED_HEADS = 16


@dataclasses.dataclass(frozen=True)
class Logits(Operands):
    logits: Array
    ids: Array


def _totals(values: Array, ids: Array, p: EdgeParams) -> Array:
    """For each id, the sum of its segment."""
    rows = for_rows(p)
    return shard_as(embedding_p(Read(segment_sums(values, ids, p.bound, rows), ids), rows), values)


class SegmentSoftmax(Primitive[Logits, EdgeParams]):
    name = "segment_softmax"
    operands = Logits

    def signature(self, x: Logits, p: EdgeParams) -> Signature:
        names = labels("axis", x.logits.ndim)
        result = Result("shares", x.logits.shape, x.logits.dtype, names, "logits")
        return Signature({"logits": names, "ids": names[:-1]}, [result])

    def portable(self, x: Logits, p: EdgeParams) -> Array:
        edges = Edges(x.logits[..., None, :], positions_along(x.ids, p.axis), x.ids)
        largest = edge_reduce_p(edges, p.but(reduce="max", raises=False))[0][..., 0, :]
        shifts = embedding_p(Read(zero_unless(largest != -np.inf, largest), x.ids), for_rows(p))
        valid = in_range(x.ids, p.bound)
        powers = zero_unless(valid, jnp.exp(x.logits - shard_as(shifts, x.logits)))
        totals = _totals(powers, x.ids, p)
        return shard_as(powers / jnp.where(totals == 0, 1, totals), x.logits)

    def jvp(self, x: Logits, dx: Tangents, p: EdgeParams) -> tuple[Array, Array]:
        shares = self(x, p)
        moved = zero_unless(shares != 0, shares * dx["logits"])
        return shares, moved - shares * _totals(moved, x.ids, p)

    def lower(self, site: Site, x: Logits, p: EdgeParams) -> Array:
        """Where it is not fused, the primitives that it is composed of divide their own work."""
        is_narrow = isinstance(heads := x.logits.shape[-1], int) and heads <= _MOST_FUSED_HEADS
        fits = site.is_whole and is_narrow and x.logits.dtype == np.float32
        if fits and site.supports(self.call(x, p)):
            return super().lower(site, x, p.but(in_place=False))
        shares = self.portable(self.checked(x, p), p)
        if p.raises and site.backend.marks:
            return fill_where(is_error(x.ids, p.bound, p.raises), shares)
        return shares

    def checked(self, x: Logits, p: EdgeParams) -> Logits:
        return x.but(ids=checked_ids(x.ids, p.bound, p.axis, p))


softmax_p = SegmentSoftmax()
