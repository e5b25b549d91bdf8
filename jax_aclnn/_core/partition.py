"""How a primitive's work divides over a mesh with explicit axes."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_aclnn._core.arrays import MeshAxes, Typed, axes_along, mesh_of, moved, shard_as, type_of

# As in einsum, axes with one label correspond, and a label that no result has is summed over. An
# axis labelled None is needed whole on every device.
Labels = tuple[Hashable, ...]
_OnArrays = Callable[[Sequence[Array]], list[Array]]
INDEXED = "indexed"  # The axis of a table that ids point into.


class Result(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    labels: Labels
    replaces: str | None = None  # The operand that it is a new value of, and is sharded like.

    @classmethod
    def replacing(cls, name: str, operand: Typed, labels: Labels) -> "Result":
        return cls(name, operand.shape, operand.dtype, labels, name)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The labels of each operand's axes, and the results.

    List the table first. The first operand never moves, so its sharding divides the work.
    """

    operands: Mapping[str, Labels | list[Labels]]  # A list has labels for each array of that name.
    results: Sequence[Result]

    def labels_of(self, names: Sequence[str]) -> list[Labels]:
        queues = {
            k: iter(v) if isinstance(v, list) else itertools.repeat(v)
            for k, v in self.operands.items()
        }
        return [next(queues[name]) if name in queues else () for name in names]


def labels(prefix: str, count: int) -> Labels:
    return tuple((prefix, i) for i in range(count))


def unless_broadcast(names: Labels, shape: Sequence[int], full: Sequence[int]) -> Labels:
    """`names`, with None for each axis on which `shape` is not as large as `full`."""
    return tuple(name if a == b else None for name, a, b in zip(names, shape, full, strict=True))


def _labelled(
    signature: Signature, names: Sequence[str], operands: Sequence[Typed]
) -> list[tuple[Labels, Typed]]:
    """Each operand with its labels, in the order of the signature."""
    each = list(zip(names, signature.labels_of(names), operands, strict=True))
    return [(own, x) for key in signature.operands for name, own, x in each if name == key]


def _assign(
    labelled: Sequence[tuple[Labels, Typed]], only: Labels | None = None
) -> dict[Hashable, MeshAxes]:
    """Gives each mesh axis to the first label that is sharded over it."""
    assigned: dict[Hashable, MeshAxes] = {}
    for own, operand in labelled:
        for i, label in enumerate(own):
            axes = axes_along(operand, i)
            free = not any(axis in taken for axis in axes for taken in assigned.values())
            if axes and free and label is not None and (only is None or label in only):
                assigned.setdefault(label, axes)
    return assigned


def _spec(names: Labels, assigned: Mapping[Hashable, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(assigned.get(label) for label in names))


def result_types(
    signature: Signature, names: Sequence[str], operands: Sequence[Typed]
) -> list[ShapedArray]:
    """A result that is read from a table is sharded as the ids are, and then as the table is."""
    first, *others = _labelled(signature, names, operands)
    mesh, model = mesh_of(operands), type_of(first[1])

    def sharding(result: Result) -> NamedSharding:
        if result.replaces:
            spec = type_of(operands[names.index(result.replaces)]).sharding.spec
        else:
            spec = _spec(result.labels, _assign([*others, first], only=result.labels))
        return NamedSharding(mesh, spec)

    return [
        model.update(shape=r.shape, dtype=r.dtype, weak_type=False, sharding=sharding(r))
        for r in signature.results
    ]


class Plan:
    """Runs a primitive on each shard, and moves all but its first operand to where it is needed."""

    def __init__(self, signature: Signature, names: Sequence[str], operands: Sequence[Array]):
        self._signature, self._names, self._operands = signature, names, operands
        self._results = result_types(signature, names, operands)
        self._assigned = _assign(_labelled(signature, names, operands))
        kept = {label for result in signature.results for label in result.labels}
        self.summed_axes = tuple(
            axis for label, axes in self._assigned.items() if label not in kept for axis in axes
        )
        # If the result is sharded over the summed axes, each device needs only its part of the sum.
        wanted = _assign([(signature.results[0].labels, self._results[0])])
        self._scattered = next(
            (
                label
                for label, axes in wanted.items()
                if self.summed_axes
                and set(self.summed_axes) <= set(axes)
                and label not in self._assigned
            ),
            None,
        )
        self._result_axes = dict(self._assigned)
        if self._scattered is not None:
            self._result_axes[self._scattered] = self.summed_axes

    def axes_of(self, label: Hashable) -> MeshAxes:
        return self._assigned.get(label, ())

    def local_ids(self, ids: Array, shard_size: int) -> Array:
        """Ids into this device's part of the table. Those of other devices are out of range."""
        axes = self.axes_of(INDEXED)
        return ids - lax.axis_index(axes).astype(ids.dtype) * shard_size if axes else ids

    def total(self, partial: Array) -> Array:
        """This device's part of the sum of all the partial results."""
        if lax.axis_size(self.summed_axes) == 1:  # XLA would copy it in a collective all the same.
            return partial
        if partial.dtype == bool:  # The sum of bools is their OR.
            counter = np.min_scalar_type(lax.axis_size(self.summed_axes))
            return self.total(partial.astype(counter)) != 0
        if self._scattered is None:
            return lax.psum(partial, self.summed_axes)
        axis = self._signature.results[0].labels.index(self._scattered)
        return lax.psum_scatter(partial, self.summed_axes, scatter_dimension=axis, tiled=True)

    def own_part(self, whole: Array) -> Array:
        """What `total` would give, of a result that the devices have merged in some other way."""
        if self._scattered is None:
            return whole
        axis = self._signature.results[0].labels.index(self._scattered)
        size = whole.shape[axis] // lax.axis_size(self.summed_axes)
        return lax.dynamic_slice_in_dim(whole, lax.axis_index(self.summed_axes) * size, size, axis)

    def run(self, on_shard: _OnArrays, after_moving: _OnArrays) -> list[Array]:
        if (trivial := self._without_work()) is not None:
            return trivial
        if (mesh := mesh_of(self._operands)).empty:  # Constants have no mesh of their own.
            mesh = jax.sharding.get_abstract_mesh()
        specs = [_spec(own, self._assigned) for own in self._signature.labels_of(self._names)]
        operands = [
            moved(x, NamedSharding(mesh, spec))
            for x, spec in zip(self._operands, specs, strict=True)
        ]
        out_specs: Any = [_spec(r.labels, self._result_axes) for r in self._signature.results]
        results = jax.shard_map(
            on_shard,
            mesh=mesh,
            axis_names=set(mesh.explicit_axes),
            in_specs=(specs,),
            out_specs=out_specs,
            check_vma=False,
        )(after_moving(operands))
        return list(map(shard_as, results, self._results))

    def _without_work(self) -> list[Array] | None:
        """The results if there is no work. XLA fails on a shard_map of only empty arrays."""
        operands = dict(zip(self._names, self._operands, strict=True))
        no_ids = self._names.count("ids") == 1 and 0 in operands["ids"].shape
        if not all(0 in r.shape or (no_ids and r.replaces) for r in self._signature.results):
            return None
        return [
            operands[r.replaces]
            if r.replaces
            else jnp.zeros(r.shape, r.dtype, out_sharding=kind.sharding)
            for r, kind in zip(self._signature.results, self._results, strict=True)
        ]
