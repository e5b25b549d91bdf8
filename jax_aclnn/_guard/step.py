"""Wraps a jitted step in its own checks."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from jax_aclnn._core import interrupts
from jax_aclnn._guard.beside import Beside
from jax_aclnn._guard.checks import run_checks

Step = TypeVar("Step", bound=Callable[..., Any])

# The text of a check, as XLA passes it on from a kernel or from a callback.
_FAULT = re.compile(r"^(?:INVALID_ARGUMENT|ValueError): (.*)", re.MULTILINE)
_NO_RESULT = object()


def guard(step: Step) -> Step:
    """Makes a bad batch raise `ValueError` before `step` donates anything.

    Before each call, it runs the step's own checks of ids and offsets in a program that donates
    nothing, and waits for them. It leaves to the step only the checks of ids that depend on donated
    floats, or on a donated `KeyMap`. Ctrl-C is held back until the step has returned its results.

    Args:
        step: A function from `jax.jit`, `nnx.jit` or `eqx.filter_jit`.

    >>> step = ja.guard(jax.jit(lambda x, ids: ja.index_add(x, 0, ids, [1.0]), donate_argnums=0))
    >>> x = jnp.zeros(2)
    >>> step(x, jnp.array([7]))
    Traceback (most recent call last):
    ValueError: index_add: index 7 at position 0 is out of range for an axis of size 2...
    >>> step(x, jnp.array([1])).tolist()
    [0.0, 1.0]
    """
    if not callable(step):
        raise TypeError(f"guard: step must be a jitted function, got a {type(step).__name__}")
    check = _Check(step)

    # This is a plain function, because Python then handles no signal between its return and the
    # caller's assignment of the results.
    @functools.wraps(step, updated=())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        interrupts.deliver_postponed()
        check(args, kwargs)
        result = _NO_RESULT
        try:
            with interrupts.uninterrupted(interrupts.postpone):
                result = step(*args, **kwargs)
        except KeyboardInterrupt:
            if result is _NO_RESULT:
                raise
            interrupts.postpone()
        return result

    for name in ("lower", "trace", "eval_shape", "clear_cache"):
        if hasattr(step, name):
            setattr(guarded, name, getattr(step, name))
    return guarded  # type: ignore[return-value]


class _Check:
    """Runs the checks of a step, for the arguments of one call."""

    def __init__(self, step: Callable[..., Any]):
        self._step = step
        self._compiled = jax.jit(self._checks, static_argnums=0)
        self._static: dict[Any, list[int] | None] = {}
        self._beside = Beside(self._compiled)

    def __call__(self, args: Any, kwargs: Any) -> None:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if (key := (structure, *map(type, leaves))) not in self._static:
            self._static[key] = self._static_positions(structure, leaves)
        if (positions := self._static[key]) is None:
            return
        static = structure, tuple((i, type(leaves[i]), leaves[i]) for i in positions)
        for i in positions:
            leaves[i] = None
        if self._beside.succeeds(static, leaves):
            return
        try:
            self._compiled(static, leaves).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if fault := _FAULT.search(str(error)):
                raise ValueError(fault[1]) from None
            raise

    def _static_positions(self, structure: Any, leaves: Sequence[Any]) -> list[int] | None:
        """The leaves that the step does not trace, or None if it is being traced itself.

        Only the step knows whether it traces a Python number, so this tries it. Treating one as
        static would compile the checks again for each step count or learning rate.
        """
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            return None
        static = {i: x for i, x in enumerate(leaves) if not isinstance(x, Array | np.ndarray)}
        numbers = [
            i for i, x in static.items() if isinstance(x, int | float | complex | np.generic)
        ]

        def traced(static: dict[int, Any]) -> Any:
            return self._traced(
                structure, static, [None if i in static else x for i, x in enumerate(leaves)]
            )

        # A number that the step traces is an operand of its `jit`, and is no argument of ours.
        program = traced(static).jaxpr if numbers else None
        if program and any(x not in program.invars[:] for eqn in program.eqns for x in eqn.invars):
            for i in numbers:
                with contextlib.suppress(TypeError, ValueError):
                    traced(fewer := {j: x for j, x in static.items() if j != i})
                    static = fewer
        return list(static)

    def _traced(self, structure: Any, static: dict[int, Any], leaves: Sequence[Any]) -> Any:
        def call(leaves: Sequence[Any]) -> Any:
            args, kwargs = structure.unflatten(static.get(i, x) for i, x in enumerate(leaves))
            # nnx.jit gives its results by changing its arguments.
            results = jax.tree.leaves((self._step(*args, **kwargs), args, kwargs))
            return [x for x in results if isinstance(x, jax.core.Tracer)]

        return jax.make_jaxpr(call)(leaves)

    def _checks(self, static: Any, leaves: Sequence[Any]) -> Array:
        structure, values = static
        program = self._traced(structure, {i: x for i, _, x in values}, leaves)
        # The step drops the check of a result that it does not use.
        live, _ = partial_eval.dce_jaxpr(program.jaxpr, True, instantiate=True)
        return run_checks(program.replace(jaxpr=live), jax.tree.leaves(leaves))
