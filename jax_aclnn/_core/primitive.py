"""A JAX primitive with named operands and typed parameters, and one method for each rule."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from jax_aclnn._core import lowering
from jax_aclnn._core.arguments import Raises
from jax_aclnn._core.arrays import mesh_in_context, mesh_of, shard_as, vary_alike
from jax_aclnn._core.backend import TARGET_PREFIX, Backend, Call, Work
from jax_aclnn._core.partition import INDEXED, Plan, Signature, result_types
from jax_aclnn._core.site import Site

Names = tuple[str, ...]
# One result, or a list of them if the primitive has `multiple_results`.
Results = Any
# By operand. An operand whose tangent is zero has no entry.
Tangents = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Record:
    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Operands(Record):
    """Arrays by name. An optional one defaults to None, and a list of them to ().

    A shape rule gets types in place of arrays, and so does a transpose for its linear operands.
    """

    def by_name(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_names(cls, named: Mapping[str, Any]) -> Self:
        return cls(**named)

    def flatten(self) -> tuple[Names, list[Array]]:
        named = [(k, x) for k, value in self.by_name().items() for x in jax.tree.leaves(value)]
        return tuple(name for name, _ in named), [x for _, x in named]

    @classmethod
    def unflatten(cls, names: Names, arrays: Sequence[Any]) -> Self:
        return cls.from_names(cls.group(names, arrays))

    @classmethod
    def group(cls, names: Names, values: Sequence[Any]) -> dict[str, Any]:
        grouped = dict(zip(names, values, strict=True))
        for field in dataclasses.fields(cls):
            if field.default == ():
                pairs = zip(names, values, strict=True)
                grouped[field.name] = tuple(x for name, x in pairs if name == field.name)
        return grouped


# The `op` of a call that `ja.accelerate` has put in place of JAX's own. It promises no more than
# JAX does, so XLA may always compute it.
STAND_IN = "accelerate"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Params(Record):
    """Derivatives inherit these, so they name the same op and run on the same back end."""

    op: str  # The public function to name in errors.
    backend: Backend
    # Whether a bad id is an error, or is skipped. The public functions have already applied "wrap".
    raises: Raises = False
    in_place: bool = True  # If false, a handler copies the operand that a result replaces.

    def attributes(self) -> dict[str, Any]:
        """What a handler is told of them."""
        return {}

    def under_vmap(self) -> Self:
        """The parameters for operands that have gained a leading axis."""
        return self


X = TypeVar("X", bound=Operands)
P = TypeVar("P", bound=Params)
# Computes a primitive on this device's shards, by its handler or in its portable form.
Dispatch = Callable[["Primitive[Any, Any]", Any, Any], Results]


class Batch(Generic[X]):
    """One `vmap`, as a batching rule sees it."""

    def __init__(self, axis_data: Any, operands: X, dims: Mapping[str, Any]):
        self._axis_data, self._operands, self.dims = axis_data, operands, dims

    def maps(self, name: str) -> bool:
        return self.dims.get(name) is not None

    def stacked(self, name: str, axis: int = 0) -> Any:
        """The operand with the mapped axis at `axis`, repeated along it if it had none."""
        data = self._axis_data

        def stack(x: Array, dim: int | None) -> Array:
            if dim is None:
                x, dim = batching.bdim_at_front(x, None, data.size, data.explicit_mesh_axis), 0
            return jnp.moveaxis(x, dim, axis)

        return jax.tree.map(stack, self._operands.by_name()[name], self.dims.get(name))

    def all_stacked(self, axis: int = 0, *, but: str = "") -> X:
        """Every operand stacked, except the one named."""
        stacked = {name: self.stacked(name, axis) for name in self.dims if name != but}
        return self._operands.from_names(self._operands.by_name() | stacked)

    def broadcastable(self, name: str) -> Array:
        """The operand with the mapped axis first, of size 1 if it had none."""
        if self.maps(name):
            return self.stacked(name)
        return jnp.expand_dims(self._operands.by_name()[name], 0)


class Primitive(Generic[X, P]):
    """A subclass has one instance, and calling that binds it."""

    name: ClassVar[str]
    operands: ClassVar[type[Any]]
    multiple_results: ClassVar[bool] = False

    def __init__(self) -> None:
        self.primitive = primitive = core.Primitive(TARGET_PREFIX + self.name)
        _OURS[primitive] = self
        primitive.multiple_results = self.multiple_results
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        # Equal calls can lower differently, because a Site depends on the program around them.
        mlir.register_lowering(primitive, functools.partial(lowering.rule, self), cacheable=False)

    def __call__(self, x: X, p: P) -> Results:
        names, arrays = x.flatten()
        return self.primitive.bind(*vary_alike(arrays), names=names, params=p)

    def read(self, eqn: core.JaxprEqn, values: Sequence[Any]) -> tuple[X, P]:
        """The operands and the parameters of an equation of this primitive."""
        return self.operands.unflatten(eqn.params["names"], values), eqn.params["params"]

    # What it computes.

    def signature(self, x: X, p: P) -> Signature:
        """The results' shapes and dtypes, and which axes of operands and results correspond."""
        raise NotImplementedError

    def portable(self, x: X, p: P) -> Results:
        """The result, from plain JAX operations and other primitives. It skips bad ids."""
        raise NotImplementedError

    def call(self, x: X, p: P) -> Call:
        """The call of its handler."""
        results = self.signature(x, p).results
        results = results if p.in_place else [each._replace(replaces=None) for each in results]
        return Call(self.name, p.op, x.by_name(), results, p.attributes(), self.can_raise(x, p))

    def can_raise(self, x: X, p: P) -> bool:
        return bool(p.raises)

    def work(self, x: X, p: P) -> Work | None:
        """What the call costs, or None if its kernel always beats its portable form."""
        return None

    # How it transforms.

    def jvp(self, x: X, dx: Tangents, p: P) -> tuple[Results, Results]:
        """The result and its tangent. None stands for a tangent of zero."""
        return jvp_of(lambda moved: self.portable(moved, p), x, dx)

    def multilinear_tangent(self, x: X, dx: Tangents, p: P) -> Array | None:
        """The tangent of the first result, if that is linear in each operand of `dx` by itself."""
        terms = [jax.tree.leaves(self(x.but(**{name: d}), p))[0] for name, d in dx.items()]
        return sum(terms[1:], terms[0]) if terms else None

    def transpose(self, cotangent: Results, x: X, linear: Tangents, p: P) -> Tangents:
        """The cotangents of the operands that `linear` names.

        It maps each to None, or with `workarounds.accumulate` to a running sum to add it to.
        """
        raise NotImplementedError

    def batch(self, batch: Batch[X], x: X, p: P) -> tuple[Results, int | None]:
        """The result, and its mapped axis."""
        return self(batch.all_stacked(), p.under_vmap()), 0

    def one_by_one(self, batch: Batch[X], x: X, p: P) -> tuple[Results, int]:
        """A batching rule that loops over the mapped axis."""
        mapped = {name: batch.stacked(name) for name in batch.dims if batch.maps(name)}
        return jax.lax.map(lambda own: self(x.but(**own), p), mapped), 0

    # Its part in the stages of `lowering.py`.

    def checked(self, x: X, p: P) -> X:
        """The operands, after checks of their values that all the devices agree on."""
        return x

    def checks(self, x: X, p: P) -> list[Array]:
        """For `ja.guard`: arrays that cost little, and that cannot be had without those checks."""
        pairs = zip(x.flatten()[1], self.checked(x, p).flatten()[1], strict=True)
        return [checked for given, checked in pairs if checked is not given]

    def marked(self, result: Results, x: X, p: P) -> Results:
        """For a back end that cannot raise: the result, with NaN or the like for each bad id."""
        return result

    def on_shard(self, plan: Plan, run: Dispatch, x: X, p: P) -> Results:
        """One device's part of the result, from its parts of the operands.

        If a label that the result lacks is sharded, this sums the devices' partial results.
        """
        if plan.axes_of(INDEXED):
            raise NotImplementedError(
                f"{p.op}: the table is sharded by rows, so {type(self).__name__} must derive from "
                "Indexed, or shift its ids in its own on_shard"
            )
        return jax.tree.map(plan.total, run(self, x, p))

    def lower(self, site: Site, x: X, p: P) -> Results:
        """The result, as the compiled program computes it."""
        return lowering.lower(self, site, x, p)

    # JAX's forms of the rules.

    def _abstract_eval(self, *types: ShapedArray, names: Names, params: P) -> Any:
        signature = self.signature(self.operands.unflatten(names, types), params)
        results = result_types(signature, names, types)
        return results if self.multiple_results else results[0]

    def _jvp(self, primals: Any, tangents: Any, *, names: Names, params: P) -> Any:
        moving = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
        dx = {k: d for k, d in self.operands.group(names, moving).items() if d is not None}
        result, tangent = self.jvp(self.operands.unflatten(names, primals), dx, params)

        def typed(result: Array, tangent: Array | None) -> Any:
            expected = jax.typeof(result).to_tangent_aval()
            return ad.Zero(expected) if tangent is None else shard_as(tangent, expected)

        if self.multiple_results:
            return list(result), list(map(typed, result, tangent))
        return result, typed(result, tangent)

    def _transpose(
        self, cotangent: Any, *inputs: Any, names: Names, params: P, totals: Sequence[Any] = ()
    ) -> Any:
        cotangents = cotangent if self.multiple_results else [cotangent]
        if all(type(part) is ad.Zero for part in cotangents):
            return [None] * len(inputs)
        is_linear = list(map(ad.is_undefined_primal, inputs))
        typed = [x.aval if linear else x for x, linear in zip(inputs, is_linear, strict=True)]
        cotangents = list(map(ad.instantiate_zeros, cotangents))
        sums = self.operands.group(names, totals or [None] * len(names))
        found = self.transpose(
            cotangents if self.multiple_results else cotangents[0],
            self.operands.unflatten(names, typed),
            {name: sums[name] for name, linear in zip(names, is_linear, strict=True) if linear},
            params,
        )
        queues = {name: iter(jax.tree.leaves(value)) for name, value in found.items()}
        flat = [next(queues[name]) if name in queues else None for name in names]
        return [
            shard_as(value, x) if linear and value is not None else None
            for value, x, linear in zip(flat, typed, is_linear, strict=True)
        ]

    def _batch(self, axis_data: Any, arrays: Any, dims: Any, *, names: Names, params: P) -> Any:
        if all(dim is None for dim in dims):
            result, dim = self.primitive.bind(*arrays, names=names, params=params), None
        else:
            x = self.operands.unflatten(names, arrays)
            batch = Batch(axis_data, x, self.operands.group(names, dims))
            with mesh_in_context(mesh_of(arrays)):
                result, dim = self.batch(batch, x, params)
        return result, [dim] * len(result) if self.multiple_results else dim


def jvp_of(function: Callable[[X], Results], x: X, dx: Tangents) -> tuple[Results, Results]:
    """`jax.jvp` by the operands that have a tangent. The tangent of an integer result is None."""
    named = x.by_name()

    def paired(choose: Callable[[Any, Array], Any], moving: Tangents) -> dict[str, Any]:
        given = {name: named[name] for name in moving}
        return jax.tree.map(choose, dict(moving), given, is_leaf=lambda each: each is None)

    def of_moving(moved: Tangents) -> Results:
        return function(x.from_names(named | paired(lambda a, b: b if a is None else a, moved)))

    with mesh_in_context(mesh_of(x.flatten()[1])):
        primals = paired(lambda d, own: None if d is None else own, dx)
        results, tangents = jax.jvp(of_moving, [primals], [dict(dx)])
    return results, jax.tree.map(lambda d: None if d.dtype == jax.float0 else d, tangents)


_OURS: dict[core.Primitive, Primitive[Any, Any]] = {}


def primitive_of(eqn: core.JaxprEqn) -> Primitive[Any, Any] | None:
    """The primitive of an equation, if it is one of ours."""
    return _OURS.get(eqn.primitive)
