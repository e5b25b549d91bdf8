"""The surroundings of a primitive while it is lowered."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_aclnn._core.arrays import MeshAxes, mesh_of
from jax_aclnn._core.backend import Backend, Call


@dataclasses.dataclass(frozen=True)
class Site:
    backend: Backend  # The one that runs on this platform.
    mesh: AbstractMesh
    manual_axes: MeshAxes  # Those of an enclosing shard_map with more than one device.
    automatic: bool  # XLA will partition the operation, which it cannot do for a custom call.
    scope: str  # JAX's name stack, if the program has named any part of itself.
    values: Mapping[str, Any]  # The operands as MLIR has them, by name.

    @classmethod
    def of(
        cls, ctx: mlir.LoweringRuleContext, backend: Backend, values: Mapping[str, Any]
    ) -> "Site":
        types: Any = ctx.avals_in
        mesh, context, scope = mesh_of(types), ctx.module_context.axis_context, _scope(ctx)
        if isinstance(context, mlir.SPMDAxisContext):
            sizes = {name: size for name, size in context.mesh.shape.items() if size > 1}
            manual = tuple(name for name in sizes if name in context.manual_axes)
            return cls(backend, mesh, manual, len(manual) < len(sizes), scope, values)
        devices = getattr(context, "num_devices", 1)
        if devices > 1 and mesh.empty:
            mesh = jax.sharding.get_abstract_mesh()
        if devices > 1 and mesh.empty:  # Only jit's `in_shardings` name the mesh.
            mesh = AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
        return cls(backend, mesh, (), devices > 1, scope, values)

    @property
    def explicit_axes(self) -> MeshAxes:
        return tuple(self.mesh.explicit_axes)

    @property
    def one_device(self) -> bool:
        return not (self.automatic or self.manual_axes)

    @property
    def is_whole(self) -> bool:
        """Whether one call does all of the work, with no mesh to divide it."""
        return self.one_device and not self.explicit_axes

    def on_shard(self) -> "Site":
        """This site, inside a shard_map over its explicit axes."""
        shared = [name for name, size in self.mesh.shape.items() if size > 1]
        return dataclasses.replace(
            self,
            mesh=jax.sharding.get_abstract_mesh(),
            manual_axes=tuple(name for name in shared if name not in self.mesh.auto_axes),
            automatic=any(name in self.mesh.auto_axes for name in shared),
        )

    def supports(self, call: Call) -> bool:
        return not self.automatic and self.backend.supports(call)

    def run(self, call: Call) -> list[Array]:
        """Calls a handler. If it can raise for an id or an offset, its error names the scope."""
        names_scope = self.scope and call.can_raise
        return self.backend.run(call.with_attributes(scope=self.scope) if names_scope else call)

    def on_each_device(self, function: Callable[[Any], Any], operands: Any) -> Any:
        """Runs all of `function` on every device. XLA would not partition a custom call, and would
        run a callback on the first device only."""
        axes = {*self.mesh.explicit_axes, *self.mesh.auto_axes}
        if not axes:
            return function(operands)
        whole: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}
        return jax.shard_map(function, mesh=self.mesh, axis_names=axes, **whole)(operands)

    def run_together(self, call: Call) -> Array:
        """Runs a call on scalars on every device, and then sums its result in a collective."""
        axes = (*self.mesh.explicit_axes, *self.mesh.auto_axes)

        def on_device(operands: Mapping[str, Any]) -> Array:
            (result,) = self.run(call.with_operands(**operands))
            return result if self.manual_axes else lax.psum(result, axes)

        result = self.on_each_device(on_device, call.operands)
        return lax.psum(result, self.manual_axes) if self.manual_axes else result

    def whole_along(self, x: Array, axis: int) -> Array:
        """Makes XLA gather `x` over the automatic mesh axes. Its other axes may stay sharded."""
        if self.explicit_axes or not (self.automatic and self.mesh.auto_axes):
            return x
        spec = [None if i == axis else PartitionSpec.UNCONSTRAINED for i in range(x.ndim)]
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*spec)))


def _scope(ctx: mlir.LoweringRuleContext) -> str:
    """Without the outermost `jit(f)`, and empty if only transforms such as `jvp()` follow."""
    parts = str(ctx.name_stack).split("/")
    parts = parts[parts[0].startswith("jit(") :]
    return "/".join(parts) if any(not part.rstrip(")").endswith("(") for part in parts) else ""
