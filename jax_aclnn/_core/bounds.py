"""Checks of ids and offsets that run on their own, outside the op's kernel.

An op needs one if it has no kernel, or if it runs on several devices.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import workarounds
from jax_aclnn._core.arguments import Raises
from jax_aclnn._core.arrays import with_trailing_axes
from jax_aclnn._core.backend import Call
from jax_aclnn._core.divergence import Flow, enclosing_control_flow
from jax_aclnn._core.dtypes import INEXACT, exceeds
from jax_aclnn._core.partition import Result, Signature, labels
from jax_aclnn._core.primitive import Operands, Params, Primitive, Tangents
from jax_aclnn._core.site import Site

Subject = Literal["index", "offsets", "rows"]


def in_range(ids: Array, bound: int) -> Array:
    return ids >= 0 if exceeds(bound, ids.dtype) else (ids >= 0) & (ids < bound)


def is_error(ids: Array, bound: int, raises: Raises) -> Array:
    """For an op that raises, whether it does so for each id."""
    outside = ~in_range(ids, bound)
    return outside & (ids != -1) if raises == "pad" and ids.dtype.kind == "i" else outside


def mode_of(raises: Raises) -> str:
    """The attribute "out_of_range" of a handler."""
    return "pad" if raises == "pad" else "raise" if raises else "ignore"


def bad_offsets(offsets: Array, length: int | Array) -> Array:
    """Whether each is out of place, for an array of JAX or of NumPy."""
    first, rest, numpy = offsets[..., :1], offsets[..., 1:], offsets.__array_namespace__()
    return numpy.concatenate([first != 0, (rest < offsets[..., :-1]) | (rest > length)], -1)


def skipping(ids: Array, skipped: Array) -> Array:
    """`ids`, with one that is out of range wherever `skipped` holds."""
    return jnp.where(skipped, ~np.zeros((), ids.dtype), ids)


def mark_of(dtype: np.dtype) -> np.ndarray:
    """What `jnp.take` reads for an id that is out of range."""
    if dtype in INEXACT:
        return np.array(np.nan, dtype)
    return np.array(dtype.kind == "b" or np.iinfo(dtype).min or np.iinfo(dtype).max, dtype)


def fill_where(bad: Array, result: Array) -> Array:
    """`bad` has the result's leading axes."""
    return jnp.where(with_trailing_axes(bad, result.ndim), mark_of(result.dtype), result)


@dataclasses.dataclass(frozen=True)
class CheckOperands(Operands):
    ids: Array  # They may also be offsets, or the fault that `quantize` found in each row.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckParams(Params):
    """For offsets, `raises` is what the op that has them does about its ids."""

    subject: Subject
    bound: int  # For "rows", this holds the bits of a code.
    hidden_axes: int = 0  # Leading axes from `vmap`. A position leaves out those of size 1.
    advice: str = ""  # For the error of an op that has no `out_of_range`.

    def attributes(self) -> dict[str, Any]:
        return {"bound": self.bound} | ({"advice": self.advice} if self.advice else {})

    def under_vmap(self) -> Self:
        return self.but(hidden_axes=self.hidden_axes + 1)

    def describe(self, shape: tuple[int, ...], at: dict[int, Array]) -> tuple[list[Array], Any]:
        """The numbers and the attributes that tell the handler "report" of a value's place."""
        return list(at.values()), {"subject": self.subject}


class Check(Primitive[CheckOperands, CheckParams]):
    """Returns its operand unchanged. If the back end can raise, a bad value is an error."""

    name = "check_index"
    operands = CheckOperands

    def signature(self, x: CheckOperands, p: CheckParams) -> Signature:
        names = labels("id", x.ids.ndim)
        return Signature({"ids": names}, [Result.replacing("ids", x.ids, names)])

    def jvp(self, x: CheckOperands, dx: Tangents, p: CheckParams) -> tuple[Array, None]:
        return self(x, p), None

    def lower(self, site: Site, x: CheckOperands, p: CheckParams) -> Array:
        if not is_checked(site, x.ids, p):
            return x.ids
        if p.subject == "rows":
            return x.ids + report_first(site, x.ids != 0, x.ids, p)
        if p.subject == "offsets":
            return x.ids + report_first(site, bad_offsets(x.ids, p.bound), x.ids, p)
        if not site.one_device or site.backend.waits_to_raise:
            return x.ids + report_first(site, is_error(x.ids, p.bound, p.raises), x.ids, p)
        own = p.attributes() | {"hidden_axes": p.hidden_axes, "out_of_range": mode_of(p.raises)}
        zero = Result("zero", (), x.ids.dtype, ())
        return x.ids + site.run(Call(self.name, p.op, x.by_name(), [zero], own, can_raise=True))[0]

    def checks(self, x: CheckOperands, p: CheckParams) -> list[Array]:
        return [self(x, p)]


check_p = Check()


def _require_uniform_flow(p: CheckParams) -> None:
    """Devices agree on an error in a collective, so all of them must reach the check.

    A device cannot safely raise alone either. The others would wait for it in their next
    collective, even in a later program, until XLA aborts the process.
    """
    flow = enclosing_control_flow()
    if flow is Flow.UNIFORM:
        return
    remedy = 'Pass out_of_range="ignore" or "wrap"'
    if p.subject != "index" or p.advice:
        remedy = f'Call it under ja.backend("xla"), which marks bad {p.subject} with NaN'
    reason = f"this version of JAX hides whether all of them reach this call. {remedy}."
    if flow is Flow.DIVERGENT:
        reason = (
            f"this call is in a branch or a loop that only some of them may run. {remedy}, or "
            "move the call out of it, or make the condition the same on all devices."
        )
    raise ValueError(
        f"{p.op}: under shard_map, all the devices check their {p.subject} together, but {reason}"
    )


def is_checked(site: Site, values: Array, p: CheckParams) -> bool:
    return site.backend.checks(asked_to_raise=bool(p.raises)) and values.size != 0


def report_first(site: Site, bad: Array, values: Array, p: CheckParams) -> Array:
    """Returns zero. But if one is `bad` on any device, all devices raise for the first such.

    A device that raised alone would leave the others waiting in their next collective, until XLA
    aborts the process. Only scalars are exchanged here, so sharded values stay where they are.
    """
    if site.manual_axes:
        _require_uniform_flow(p)
    shape, counter = values.shape, jax.dtypes.canonicalize_dtype(int)
    positions = jnp.zeros_like(values, counter) + sum(
        lax.broadcasted_iota(counter, shape, axis) * math.prod(shape[axis + 1 :])
        for axis in range(len(shape))
    )
    first = jnp.min(jnp.where(bad, positions, values.size))
    value = jnp.sum(jnp.where(positions == first, values, 0), dtype=values.dtype)
    if site.manual_axes:
        device = lax.axis_index(site.manual_axes)
        devices = lax.axis_size(site.manual_axes)
        speaker = lax.pmin(jnp.where(first < values.size, device, devices), site.manual_axes)
        spoken = [jnp.where(device == speaker, x, 0) for x in (first - values.size, value)]
        from_end, value = lax.psum(spoken, site.manual_axes)
        first = from_end + values.size
    coordinates = {
        axis: first // math.prod(shape[axis + 1 :]) % size
        for axis, size in enumerate(shape)
        if axis >= p.hidden_axes or size > 1
    }
    found = first < values.size
    place, attributes = p.describe(shape, coordinates)
    call = Call(
        "report",
        p.op,
        {"finding": jnp.stack([found.astype(counter), *place]), "value": value},
        [Result("zero", (), values.dtype, ())],
        p.attributes() | attributes,
        can_raise=True,
    )
    if site.one_device:
        return site.run(call)[0]
    return workarounds.in_turn_with_collectives(
        found, lambda: site.run_together(call), jnp.zeros((), values.dtype)
    )


def checked(
    subject: Subject, values: Array, bound: int, hidden_axes: int, p: Params, advice: str = ""
) -> Array:
    """Returns `values`, after a check for the op of `p`. Offsets need one even if ids do not."""
    if not p.raises and subject != "offsets":
        return values
    own = CheckParams(op=p.op, backend=p.backend, raises=p.raises, subject=subject, bound=bound)
    return check_p(CheckOperands(values), own.but(hidden_axes=hidden_axes, advice=advice))


checked_ids = functools.partial(checked, "index")
