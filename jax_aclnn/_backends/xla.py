"""Portable StableHLO, with no custom call of ours."""

import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import faults
from jax_aclnn._core.backend import Backend, Call, Target

_PAST_THE_RANGE = 2  # The `RowFault` of a finite row, in `cpp/core/enums.h`.


class Xla(Backend):
    name = "xla"


class XlaChecked(Backend):
    """Raises from a callback. JAX does not promise that this works, so results are marked too."""

    name = "xla_checked"
    raises = True
    waits_to_raise = True

    def on(self, target: Target) -> Backend:
        return self if target.runs_here else XLA

    def supports(self, call: Call) -> bool:
        return call.handler == "report"

    def run(self, call: Call) -> list[Array]:
        # A gradient repeats its lookup's check. Without the transforms' names, the two are equal.
        scope = re.sub(
            r"\b(jvp|transpose)\(([^/]*)\)", _innermost, str(call.attributes.get("scope", ""))
        )
        fail = _failing(call.op, tuple({**call.attributes, "scope": scope.strip("/")}.items()))
        finding, value = call.array("finding"), call.array("value")
        return [lax.cond(finding[0] != 0, fail, _passing, finding, value)]


XLA, XLA_CHECKED = Xla(), XlaChecked()


def _passing(finding: Array, value: Array) -> Array:
    """Zero. It reads its operands, because XLA never merges branches that have none."""
    return jnp.zeros_like(value) + finding[0].astype(value.dtype)


def _innermost(transformed: re.Match[str]) -> str:
    return transformed[2].rpartition("(")[2].rstrip(")")


@functools.lru_cache(256)
def _failing(op: str, attributes: tuple[tuple[str, Any], ...]) -> Callable[..., Array]:
    """Equal checks share one function, so JAX lowers one callback and XLA can merge them."""

    def complain(finding: np.ndarray, value: np.ndarray) -> NoReturn:
        given = dict(attributes)
        scope = f" (in {given['scope']})" if given["scope"] else ""
        raise ValueError(f"{op}: {_describe(given, finding.tolist()[1:], value.item())}{scope}")

    @jax.jit
    def fail(finding: Array, value: Array) -> Array:
        zero = jax.pure_callback(complain, jax.ShapeDtypeStruct((), value.dtype), finding, value)
        return jnp.zeros_like(value) + zero

    return fail


def _describe(attributes: dict[str, Any], found: list[int], value: int) -> str:
    """`cpp/host/report.h` describes the arguments."""
    subject, bound, feature = attributes["subject"], attributes["bound"], ""
    if subject.startswith("feature"):
        number, bound, *found = found
        feature = attributes["features"].split("\n")[number]
    where = faults.place([each for each in found if each >= 0], feature)
    if subject == "rows":
        return faults.bad_row(where.removeprefix("position "), value == _PAST_THE_RANGE, bound)
    if subject.endswith("offsets"):
        return faults.bad_offset(value, where, bound)
    return faults.bad_index(value, where, bound, attributes.get("advice", ""))
