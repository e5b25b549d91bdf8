"""Small steps on arrays and on their types, which keep explicit shardings in order."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# An array, or just its type: that is all that a shape rule has, or a transpose of its linear input.
Typed = Array | ShapedArray
MeshAxes = tuple[str, ...]


def type_of(x: Typed) -> ShapedArray:
    return x if isinstance(x, ShapedArray) else jax.typeof(x)


def spec_of(x: Typed) -> tuple[Any, ...]:
    """An entry for each axis."""
    return tuple(type_of(x).sharding.spec)


def zeros_like(x: Typed) -> Array:
    """Zeros of the whole type of `x`, its sharding included."""
    return ad.instantiate_zeros(ad.Zero(type_of(x)))


def zero_rows(like: Array, axis: int, count: int) -> Array:
    """Zeros with `count` rows along `axis`, and otherwise the type of `like`."""
    kind, spec = type_of(like), list(spec_of(like))
    spec[axis] = None
    shape = (*like.shape[:axis], count, *like.shape[axis + 1 :])
    sharding = kind.sharding.update(spec=PartitionSpec(*spec))
    return zeros_like(kind.update(shape=shape, sharding=sharding, weak_type=False))


def with_an_axis(x: Array) -> Array:
    """Like `jnp.atleast_1d`, whose inner `jit` would hide from a lowering where `x` comes from."""
    return x if x.ndim else x[None]


def with_trailing_axes(x: Array, rank: int) -> Array:
    return lax.expand_dims(x, range(x.ndim, rank))


def positions_along(x: Array, axis: int, dtype: Any = "int32") -> Array:
    """For each element, its coordinate on `axis`, sharded as `x` is."""
    return jax.numpy.zeros_like(x, dtype) + lax.broadcasted_iota(dtype, x.shape, axis)


def mesh_of(arrays: Iterable[Typed]) -> AbstractMesh:
    meshes: list[Any] = [type_of(x).sharding.mesh for x in arrays]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def mesh_in_context(mesh: AbstractMesh) -> contextlib.AbstractContextManager[Any]:
    """Sets the mesh for our own code, so that users need not call `jax.set_mesh`."""
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def axes_along(x: Typed, axis: int) -> MeshAxes:
    """The explicit mesh axes that `x` is sharded over along `axis`."""
    entry = spec_of(x)[axis]
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def varying_axes(x: Typed) -> frozenset[str]:
    """The axes of an enclosing shard_map along which `x` may differ."""
    return type_of(x).manual_axis_type.varying


def vary_over(x: Array, axes: frozenset[str]) -> Array:
    missing = axes - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under shard_map, makes each array vary over every mesh axis that one of them does."""
    union = frozenset().union(*map(varying_axes, arrays))
    return [vary_over(x, union) for x in arrays]


def resharded(x: Array, spec: Sequence[Any], like: Typed | None = None) -> Array:
    """`x` with this spec on its mesh, or on that of `like`, if the mesh has explicit axes."""
    mesh = mesh_of([x if like is None else like])
    if not mesh.explicit_axes or spec_of(x) == tuple(spec):
        return x
    return moved(x, NamedSharding(mesh, PartitionSpec(*spec)))


def moved(x: Array, sharding: NamedSharding) -> Array:
    """`reshard`. To gather a batch and divide its columns in one step, XLA would gather it all."""
    first, *others = sharding.spec or [None]
    batch = axes_along(x, 0) if x.ndim and not first else ()
    kept = tuple(axis for axis in batch if axis not in jax.tree.leaves(others))
    if kept and kept != batch:
        x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(kept, *others)))
    return jax.sharding.reshard(x, sharding)


def shard_as(x: Array, expected: Typed) -> Array:
    sharding = type_of(expected).sharding
    if not sharding.mesh.explicit_axes or type_of(x).sharding.spec == sharding.spec:
        return x
    return jax.sharding.reshard(x, sharding)


def replicated(x: Array, axes: int | None = None) -> Array:
    """`x`, whole on every device along its first `axes` axes, or along all of them."""
    axes = x.ndim if axes is None else axes
    return resharded(x, (None,) * axes + spec_of(x)[axes:])


def whole_along(x: Array, axis: int) -> Array:
    spec = list(spec_of(x))
    spec[axis] = None
    return resharded(x, spec)


def sharded_as_rows_of(x: Array, rows: Array) -> Array:
    """`x`, which has the leading axes of `rows`, sharded as those axes are."""
    return resharded(x, spec_of(rows)[: x.ndim], rows)


def reshaped_from(x: Array, axis: int, sizes: Sequence[int]) -> Array:
    """`x`, with `sizes` in place of its axes from `axis` on.

    On an explicit mesh, the first axis that is longer than 1 passes its sharding on to the first
    such new axis. The later axes are gathered.
    """
    shape = (*x.shape[:axis], *sizes)
    if not any(spec_of(x)) or shape == x.shape:
        return x.reshape(shape)
    spec = [*spec_of(x)[:axis], *[None] * len(sizes)]
    old, new = ([i for i in range(axis, len(s)) if s[i] != 1] for s in (x.shape, shape))
    if old and new:
        devices = math.prod(mesh_of([x]).shape[name] for name in axes_along(x, old[0]))
        spec[new[0]] = spec_of(x)[old[0]] if shape[new[0]] % devices == 0 else None
    return lax.reshape(x, shape, out_sharding=NamedSharding(mesh_of([x]), PartitionSpec(*spec)))


def broadcastable_to(x: Array, result: Array) -> Array:
    """`x`, sharded as `result` is on the axes along which it does not broadcast."""
    sizes = zip(spec_of(result), x.shape, result.shape, strict=True)
    return resharded(x, [entry if own == full else None for entry, own, full in sizes], result)
