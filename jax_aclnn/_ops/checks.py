"""Index checks apart from a kernel: for ids that no kernel reads, and for several devices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._arguments import exceeds
from jax_aclnn._primitive import Batch, Operand, Operator, call_handler
from jax_aclnn._sharding import Placement, Result, Signature, labels


def in_range(ids: Array, bound: int) -> Array:
    return ids >= 0 if exceeds(bound, ids.dtype) else (ids >= 0) & (ids < bound)


def bad_offsets(offsets: Array, length: int) -> Array:
    first, rest = offsets[..., :1], offsets[..., 1:]
    return jnp.concatenate([first != 0, (rest < offsets[..., :-1]) | (rest > length)], -1)


def skipping(ids: Array, skipped: Array) -> Array:
    """`ids`, with one that is out of range wherever `skipped` holds."""
    return jnp.where(skipped, ~np.zeros((), ids.dtype), ids)


def _report_first(
    place: Placement, bad: Array, values: Array, hidden_axes: int, *, op: str, **attributes: Any
) -> Array:
    """Raises on every device for the first of `values` that is `bad` on any. Else gives `values`.

    A device that raised alone would leave the others waiting in their next collective, until XLA
    aborts the process. Only scalars are exchanged here, so sharded values stay where they are.
    """
    if values.size == 0:
        return values
    shape, counter = values.shape, jax.dtypes.canonicalize_dtype(int)
    positions = jnp.zeros_like(values, counter) + sum(
        lax.broadcasted_iota(counter, shape, axis) * math.prod(shape[axis + 1 :])
        for axis in range(len(shape))
    )
    first = jnp.min(jnp.where(bad, positions, values.size))
    value = jnp.sum(jnp.where(positions == first, values, 0), dtype=values.dtype)
    if place.manual_axes:
        device = lax.axis_index(place.manual_axes)
        devices = lax.axis_size(place.manual_axes)
        speaker = lax.pmin(jnp.where(first < values.size, device, devices), place.manual_axes)
        spoken = [jnp.where(device == speaker, x, 0) for x in (first - values.size, value)]
        from_end, value = lax.psum(spoken, place.manual_axes)
        first = from_end + values.size
    coordinates = [
        first // math.prod(shape[axis + 1 :]) % size
        for axis, size in enumerate(shape)
        if axis >= hidden_axes or size > 1
    ]
    found = first < values.size
    finding = jnp.stack([found.astype(counter), *coordinates])

    def report() -> Array:
        return call_handler("report", value, [finding, value], backend="cpu", op=op, **attributes)

    if place.one_device:
        return values + report()
    # XLA runs independent operations in any order, and skips those that remain after an error, so
    # one device could skip a collective that another has entered. But all devices start their
    # collectives in one order, and a branch that contains one takes its turn in that order.
    return values + lax.cond(
        found, lambda: place.sum_over_devices(report()), lambda: jnp.zeros((), values.dtype)
    )


class Check(Operator):
    """The identity. Where it can, it raises for a bad `subject`: "index" or "offsets"."""

    name = "check_index"

    def signature(self, ids: Operand, **params: Any) -> Signature:
        names = labels("id", ids.ndim)
        return Signature([names], [Result(ids.shape, ids.dtype, names)], updates=True)

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        return self(*primals, **params), None

    def batch(self, batch: Batch, ids: Operand, **params: Any) -> tuple[Array, int]:
        return self(batch.stacked(0), **params | {"hidden_axes": params["hidden_axes"] + 1}), 0

    def lower(self, place: Placement, ids: Operand, *, backend: str, **params: Any) -> Array:
        if not place.runs_handlers:
            return ids
        if params["subject"] == "offsets":
            return _report_first(place, bad_offsets(ids, params["bound"]), ids, **params)
        if place.one_device:
            return call_handler(
                self.name, ids, [ids], out_of_range="raise", backend="cpu", **params
            )
        return _report_first(place, ~in_range(ids, params["bound"]), ids, **params)


check_p = Check()


def checked_ids(ids: Array, bound: int, hidden_axes: int, **params: Any) -> Array:
    """`ids`, after the check that `params`, those of an indexed primitive, ask for."""
    if params["out_of_range"] != "raise":
        return ids
    shared = {"op": params["op"], "backend": params["backend"]}
    return check_p(ids, subject="index", bound=bound, hidden_axes=hidden_axes, **shared)


def checked_offsets(offsets: Array, length: int, hidden_axes: int, **params: Any) -> Array:
    shared = {"op": params["op"], "backend": params["backend"]}
    return check_p(offsets, subject="offsets", bound=length, hidden_axes=hidden_axes, **shared)
