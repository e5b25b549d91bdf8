"""The path of every call into the compiled program: check, shard, dispatch."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from jax_aclnn._core.arrays import mesh_in_context, shard_as
from jax_aclnn._core.backend import Backend, Target
from jax_aclnn._core.partition import Plan
from jax_aclnn._core.site import Site

if TYPE_CHECKING:
    from jax_aclnn._core.primitive import Names, P, Primitive, Results, X


def lower(op: "Primitive[X, P]", site: Site, x: "X", p: "P") -> "Results":
    """Checks ids in the one way that the site allows, and goes on to `shard`."""
    unchecked = p.but(raises=False)
    if site.backend.checks(asked_to_raise=bool(p.raises)):
        if site.is_whole and not site.backend.waits_to_raise and site.supports(op.call(x, p)):
            return dispatch(site, op, x, p)  # The kernel checks each id as it reads it.
        result = shard(op, site, x, unchecked, lambda x: op.checked(x, p))
        if not site.backend.marks:
            return result
    else:
        result = shard(op, site, x, unchecked)
    return jax.tree.map(shard_as, op.marked(result, x, p.but(backend=site.backend)), result)


def shard(
    op: "Primitive[X, P]", site: Site, x: "X", p: "P", check: "Callable[[X], X]" = lambda x: x
) -> "Results":
    """Divides the work over the explicit mesh axes, and goes on to `dispatch` on each device.

    The operands move before `check`, so that XLA can merge that with a gradient's move of them.
    """
    if not site.explicit_axes:
        return dispatch(site, op, check(x), p)
    names, arrays = x.flatten()
    plan = Plan(op.signature(x, p), names, arrays)

    def on_shard(shards: Sequence[Array]) -> list[Array]:
        run = functools.partial(dispatch, site.on_shard())
        return jax.tree.leaves(op.on_shard(plan, run, x.unflatten(names, shards), p))

    return _as_results(
        op, plan.run(on_shard, lambda moved: check(x.unflatten(names, moved)).flatten()[1])
    )


def dispatch(site: Site, op: "Primitive[X, P]", x: "X", p: "P") -> "Results":
    """Calls the back end's handler if it has one that gains, and else takes the portable form."""
    call = op.call(x, p)
    if not site.supports(call):
        site.backend.note_portable(call)
        return op.portable(x, p.but(backend=site.backend))
    if (work := op.work(x, p)) and (faster := site.backend.faster_for(call, work)):
        checked = op.checked(x, p) if call.can_raise else x
        return op.portable(checked, p.but(raises=False, backend=faster))
    return _as_results(op, site.run(call))


def _as_results(op: "Primitive[X, P]", results: list[Array]) -> "Results":
    return results if op.multiple_results else results[0]


def rule(
    op: "Primitive[X, P]", ctx: mlir.LoweringRuleContext, *values: Any, names: "Names", params: "P"
) -> Any:
    """JAX's lowering rule for `op`, on one platform or on several at once."""
    symbolic = any(not isinstance(getattr(kind, "size", 0), int) for kind in ctx.avals_in)
    platforms = ctx.platforms or ctx.module_context.platforms
    exported = ctx.module_context.lowering_parameters.for_export
    runs_here = not exported and _has_client(ctx)
    targets = {name: Target(name, exported, symbolic, runs_here, params.op) for name in platforms}
    backends = {name: params.backend.on(target) for name, target in targets.items()}

    def on(backend: Backend, *arrays: Array) -> list[Array]:
        site = Site.of(ctx, backend, dict(zip(names, values, strict=True)))
        with mesh_in_context(site.mesh):
            return jax.tree.leaves(op.lower(site, op.operands.unflatten(names, arrays), params))

    def compute(*arrays: Array) -> list[Array]:
        if len(set(backends.values())) == 1:
            return on(backends[platforms[0]], *arrays)
        branches: Any = {name: functools.partial(on, chosen) for name, chosen in backends.items()}
        return lax.platform_dependent(*arrays, **branches)

    return mlir.lower_fun(compute)(ctx, *values)


def _has_client(ctx: mlir.LoweringRuleContext) -> bool:
    try:
        return ctx.module_context.get_backend(optional=True) is not None
    except RuntimeError:  # It is compiled ahead of time, for a platform that this process lacks.
        return False
