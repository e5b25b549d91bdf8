"""Where a primitive runs, and how its work divides over a mesh with explicit axes."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

# As in einsum, axes with one label correspond, and a label that no result has is summed over. An
# axis labelled None is needed whole on every device.
Labels = tuple[Hashable, ...]
INDEXED = "indexed"  # The axis of a table that ids point into.

MeshAxes = tuple[str, ...]


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    labels: Labels


class Signature(NamedTuple):
    """Operand 0 is the one too large to move, so work divides as it is sharded."""

    operands: Sequence[Labels]
    results: Sequence[Result]
    updates: bool = False  # The result is a new value of operand 0, and is sharded like it.


def labels(prefix: str, count: int) -> Labels:
    return tuple((prefix, i) for i in range(count))


def unless_broadcast(names: Labels, shape: Sequence[int], full: Sequence[int]) -> Labels:
    """`names`, with None for each axis on which `shape` is not as large as `full`."""
    return tuple(name if a == b else None for name, a, b in zip(names, shape, full, strict=True))


@dataclasses.dataclass(frozen=True)
class Placement:
    """The surroundings of a primitive while it is lowered."""

    runs_handlers: bool
    mesh: AbstractMesh
    manual_axes: MeshAxes  # Those of an enclosing shard_map with more than one device.
    automatic: bool  # XLA will partition the operation, which it cannot do for a custom call.

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, runs_handlers: bool) -> "Placement":
        mesh, context = mesh_of(ctx.avals_in), ctx.module_context.axis_context
        if isinstance(context, mlir.SPMDAxisContext):
            sizes = {name: size for name, size in context.mesh.shape.items() if size > 1}
            manual = tuple(name for name in sizes if name in context.manual_axes)
            return cls(runs_handlers, mesh, manual, len(manual) < len(sizes))
        devices = getattr(context, "num_devices", 1)
        if devices > 1 and mesh.empty:
            mesh = jax.sharding.get_abstract_mesh()
        if devices > 1 and mesh.empty:  # Only jit's `in_shardings` name the mesh.
            mesh = AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
        return cls(runs_handlers, mesh, (), devices > 1)

    @property
    def explicit_axes(self) -> MeshAxes:
        return tuple(self.mesh.explicit_axes)

    @property
    def one_device(self) -> bool:
        return not (self.automatic or self.manual_axes)

    def mesh_in_context(self) -> contextlib.AbstractContextManager[Any]:
        return mesh_in_context(self.mesh)

    def sum_over_devices(self, scalar: Array) -> Array:
        """A collective, over the manual axes if there are any, and else over the others."""
        if self.manual_axes:
            return lax.psum(scalar, self.manual_axes)
        axes = (*self.mesh.explicit_axes, *self.mesh.auto_axes)
        return jax.shard_map(
            lambda x: lax.psum(x, axes),
            mesh=self.mesh,
            axis_names=set(axes),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(scalar)

    def whole_along_first_axis(self, x: Array) -> Array:
        """Makes XLA gather `x` over the automatic mesh axes. Its other axes may stay sharded."""
        if self.explicit_axes or not (self.automatic and self.mesh.auto_axes):
            return x
        spec = PartitionSpec(None, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))


def mesh_in_context(mesh: AbstractMesh) -> contextlib.AbstractContextManager[Any]:
    """Sharded operands need no `jax.set_mesh` of our users, but the code that handles them does."""
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def mesh_of(operands: Sequence[Any]) -> AbstractMesh:
    meshes = [_type_of(x).sharding.mesh for x in operands if x is not None]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _type_of(x: Any) -> Any:
    return x if x is None or isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Under shard_map, makes each operand vary over every mesh axis that one of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        x if own == union else lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(operands, varying, strict=True)
    ]


def resharded(x: Array, spec: PartitionSpec, like: Any = None) -> Array:
    """`x` with this spec on its mesh, or on that of `like`, if the mesh has explicit axes."""
    own, mesh = jax.typeof(x).sharding, _type_of(x if like is None else like).sharding.mesh
    if not mesh.explicit_axes or own.spec == spec:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def shard_as(x: Array, expected: Any) -> Array:
    return resharded(x, expected.sharding.spec, expected)


def replicated(x: Array, axes: int | None = None) -> Array:
    """`x`, whole on every device along its first `axes` axes, or along all of them."""
    axes = x.ndim if axes is None else axes
    return resharded(x, PartitionSpec(*[None] * axes, *tuple(jax.typeof(x).sharding.spec)[axes:]))


def with_whole_last_axis(x: Array) -> Array:
    return resharded(x, PartitionSpec(*tuple(jax.typeof(x).sharding.spec)[:-1], None))


def broadcastable_to(x: Array, result: Array) -> Array:
    """`x`, sharded as `result` is on the axes along which it does not broadcast."""
    spec = unless_broadcast(tuple(jax.typeof(result).sharding.spec), x.shape, result.shape)
    return resharded(x, PartitionSpec(*spec), result)


def with_columns_of(table: Any, rows: Array) -> Array:
    """`rows`, with the last axis sharded as the table's is, and whole along the others."""
    columns = _type_of(table).sharding.spec[-1]
    return resharded(rows, PartitionSpec(*[None] * (rows.ndim - 1), columns), table)


def axes_along(x: Any, axis: int) -> MeshAxes:
    """The explicit mesh axes that an array, or its type, is sharded over along `axis`."""
    entry = _type_of(x).sharding.spec[axis]
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _assign(
    names: Sequence[Labels], types: Sequence[Any], only: Labels | None = None
) -> dict[Hashable, MeshAxes]:
    """Gives each mesh axis to the first label that is sharded over it."""
    assigned: dict[Hashable, MeshAxes] = {}
    for operand_labels, kind in zip(names, types, strict=True):
        for i, label in enumerate(operand_labels if kind else ()):
            axes = axes_along(kind, i)
            free = not any(axis in taken for axis in axes for taken in assigned.values())
            if axes and free and label is not None and (only is None or label in only):
                assigned.setdefault(label, axes)
    return assigned


def _spec(names: Labels, assigned: dict[Hashable, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(assigned.get(label) for label in names))


def result_types(signature: Signature, operands: Sequence[Any]) -> list[Any]:
    """A result that is read from a table is sharded as the ids are, and then as the table is."""
    types = list(map(_type_of, operands))
    first, mesh = types[0], mesh_of(types)

    def sharding(result: Result) -> NamedSharding:
        if signature.updates:
            return NamedSharding(mesh, first.sharding.spec)
        names = [*signature.operands[1:], signature.operands[0]]
        assigned = _assign(names, [*types[1:], first], only=result.labels)
        return NamedSharding(mesh, _spec(result.labels, assigned))

    return [
        first.update(shape=r.shape, dtype=r.dtype, weak_type=False, sharding=sharding(r))
        for r in signature.results
    ]


class Plan:
    """Runs a primitive on each shard, and moves everything but operand 0 to where it is needed."""

    def __init__(self, signature: Signature, operands: Sequence[Any]):
        types = list(map(_type_of, operands))
        self._signature, self._mesh = signature, mesh_of(types)
        self._results = result_types(signature, types)
        self._assigned = _assign(signature.operands, types)
        kept = {label for result in signature.results for label in result.labels}
        self.summed_axes = tuple(
            axis for label, axes in self._assigned.items() if label not in kept for axis in axes
        )
        # A sum that the result is to be sharded over need not reach every device whole.
        wanted = _assign([signature.results[0].labels], self._results[:1])
        self._scattered = next(
            (
                k
                for k, axes in wanted.items()
                if axes == self.summed_axes and k not in self._assigned
            ),
            None,
        )
        self._result_axes = dict(self._assigned)
        if self._scattered is not None:
            self._result_axes[self._scattered] = self.summed_axes

    def axes_of(self, label: Hashable) -> MeshAxes:
        return self._assigned.get(label, ())

    def total(self, partial: Array) -> Array:
        """This device's part of the sum of all the partial results."""
        if not self.summed_axes:
            return partial
        if self._scattered is None:
            return lax.psum(partial, self.summed_axes)
        axis = self._signature.results[0].labels.index(self._scattered)
        return lax.psum_scatter(partial, self.summed_axes, scatter_dimension=axis, tiled=True)

    def run(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Array]:
        # XLA fails on a shard_map that gives, or reads, only empty arrays.
        if self._signature.updates and 0 in operands[1].shape:
            return [operands[0]]
        if all(0 in result.shape for result in self._results):
            return [jnp.zeros(r.shape, r.dtype, out_sharding=r.sharding) for r in self._results]
        specs: list[Any] = [
            None if x is None else _spec(names, self._assigned)
            for x, names in zip(operands, self._signature.operands, strict=True)
        ]
        moved = [
            None if x is None else jax.sharding.reshard(x, NamedSharding(self._mesh, spec))
            for x, spec in zip(operands, specs, strict=True)
        ]
        results = jax.shard_map(
            lambda *shards: jax.tree.leaves(function(*shards)),
            mesh=self._mesh,
            axis_names=set(self._mesh.explicit_axes),
            in_specs=tuple(specs),
            out_specs=[_spec(r.labels, self._result_axes) for r in self._signature.results],
            check_vma=False,
        )(*moved)
        return list(map(shard_as, results, self._results))
