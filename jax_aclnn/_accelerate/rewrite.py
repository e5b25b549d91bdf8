"""Evaluates a traced function with its plan, and likewise each body inside it."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_aclnn._accelerate.graph import Graph, Step
from jax_aclnn._accelerate.plan import Plan, is_candidate
from jax_aclnn._accelerate.rows import Rows
from jax_aclnn._core.arrays import mesh_in_context, shard_as, vary_over, varying_axes
from jax_aclnn._walk import jaxprs, walk
from jax_aclnn._walk.jaxprs import Program


def accelerated(function: Callable[[], Any]) -> Any:
    """The result of `function()`. It closes over its arguments, so they may be of any type."""
    program, result_of = jaxprs.traced(function)
    # A result may be a constant of the program, which is no array, or shares NumPy's memory.
    return result_of([x if isinstance(x, Array) else jnp.array(x) for x in _rewrite(program, [])])


def _accelerated_cotangents(function: Callable[[], Any]) -> Any:
    """The same, with None for zeros. An infinite slope would turn real zeros into NaN."""
    program, result_of = jaxprs.traced(function)
    graph = Graph(program, is_candidate)
    pairs = zip(graph.outvars, _rewrite(program, []), strict=True)
    return result_of([None if graph.is_zero(var) else x for var, x in pairs])


class _Rewrite(walk.Walk[Any]):
    def __init__(self) -> None:
        # JAX caches its work on a body by identity, so a body must keep its rewritten form.
        self._bodies = weakref.WeakKeyDictionary[Program, Program]()

    def __call__(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return super().__call__(Plan(program).rewritten(), args)

    def enters(self, eqn: JaxprEqn, operands: list[Any]) -> bool:
        return any(map(is_candidate, jaxprs.equations_in(eqn)))

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not isinstance(step := eqn.params.get("step"), Step):
            return jaxprs.bind(eqn, operands)
        shardings = eqn.params["shardings"]
        mesh = next((each.mesh for each in shardings if each), None)

        def prepared(x: Any, sharding: Any) -> Any:
            if isinstance(x, Rows):
                return x
            return jax.reshard(x, sharding or jax.P()) if mesh else jnp.asarray(x)

        with eqn.ctx.manager:
            with mesh_in_context(mesh) if mesh else contextlib.nullcontext():
                result = step.compute(*map(prepared, operands, shardings))
            if isinstance(result, Rows):
                return [result]
            return [_typed(jax.reshard(result, jax.P()) if mesh else result, eqn.outvars[0].aval)]

    def call(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The bodies keep their types, so the equation keeps all its other parameters."""
        named = {key: eqn.params[key] for key in _BODIES if key in eqn.params}
        bodies = jax.tree.map(self._body, named)
        return jaxprs.bind(eqn.replace(params=eqn.params | bodies), operands)

    scan = while_loop = cond = call

    def _body(self, body: Program) -> Program:
        if body not in self._bodies:
            kinds = [var.aval for var in jaxprs.jaxpr_of(body).invars]
            new = jax.make_jaxpr(lambda *args: self(body, args))(*kinds)
            self._bodies[body] = new if hasattr(body, "consts") else new.jaxpr
        return self._bodies[body]

    def checkpoint(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if "jaxpr" in eqn.params:
            return self.call(eqn, operands)
        return walk.checkpoint_like(eqn, lambda: self(jaxprs.body_of(eqn), operands))

    def shard_map(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        body = jaxprs.body_of(eqn)
        return list(walk.shard_map_like(eqn, lambda *xs: ((*self(body, xs),), ()), operands)[0])

    def custom_derivative(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Accelerates the function, and its own rule once that is traced."""
        params = jaxprs.params_of(eqn)
        if params["symbolic_zeros"]:  # A wrapper would hide from its rule what is not perturbed.
            return self.call(eqn, operands)
        fixed = params["num_consts"]

        def with_rule(xs: Sequence[Any]) -> Callable[..., list[Any]]:
            return lambda *moving: jaxprs.bind(eqn, [*xs[:fixed], *moving])

        def body(*xs: Any) -> list[Any]:
            return self(jaxprs.body_of(eqn), xs)

        def jvp(xs: Any, dxs: Any) -> Any:
            return accelerated(lambda: jax.jvp(with_rule(xs), xs[fixed:], dxs[fixed:]))

        def forward(*xs: Any) -> Any:
            return accelerated(lambda: jax.vjp(with_rule(xs), *xs[fixed:]))

        def backward(pull_back: Any, cotangents: Any) -> Any:
            return (None,) * fixed + _accelerated_cotangents(lambda: pull_back(cotangents))

        with_jvp, with_vjp = jax.custom_jvp(body), jax.custom_vjp(body)
        with_jvp.defjvp(jvp)
        with_vjp.defvjp(forward, backward)
        return (with_jvp if params["is_jvp"] else with_vjp)(*operands)


_BODIES = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr", "branches")
_rewrite = _Rewrite()


def _typed(result: Array, kind: Any) -> Array:
    """`result`, with the sharding and the weak type of the one that it replaces."""
    assert isinstance(kind, ShapedArray)
    result = vary_over(shard_as(result, kind), varying_axes(kind))
    if kind.weak_type == jax.typeof(result).weak_type:
        return result
    own = {"new_dtype": kind.dtype, "weak_type": kind.weak_type, "sharding": None}
    return lax.convert_element_type_p.bind(result, **own)
