"""What all the primitives share: binding, registering rules, and choosing a lowering."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_aclnn import _ascend, _sharding
from jax_aclnn._runtime import TARGET_PREFIX
from jax_aclnn._sharding import Placement, Signature

# An operand as a rule sees it: an array or its type, or None for an optional one that is left out.
Operand = Any

is_linear = ad.is_undefined_primal


def type_of(operand: Operand) -> Any:
    return operand.aval if is_linear(operand) else jax.typeof(operand)


def zeros_like(operand: Operand) -> Array:
    """Zeros of the operand's whole type, its sharding included."""
    return ad.instantiate_zeros(ad.Zero(type_of(operand)))


class Batch:
    """One `vmap`, as a batching rule sees it. `dims` are the operands' mapped axes."""

    def __init__(self, axis_data: Any, operands: Sequence[Operand], dims: Sequence[int | None]):
        self._axis_data, self._operands, self.dims = axis_data, operands, dims

    def stacked(self, position: int, axis: int = 0) -> Operand:
        """The operand with the mapped axis at `axis`, repeated along it if it had none."""
        operand, data = self._operands[position], self._axis_data
        if operand is None:
            return None
        if (dim := self.dims[position]) is not None:
            return jnp.moveaxis(operand, dim, axis)
        repeated = batching.bdim_at_front(operand, None, data.size, data.explicit_mesh_axis)
        return jnp.moveaxis(repeated, 0, axis)

    def broadcastable(self, position: int) -> Operand:
        """The operand with the mapped axis first, of size 1 if it had none."""
        if self.dims[position] is None:
            return jnp.expand_dims(self._operands[position], 0)
        return self.stacked(position)


class Operator:
    """A JAX primitive, with one method for each rule. A subclass has one instance, which binds it.

    Its parameters include `backend`, and `op`, the public function to name in errors.
    Rules pass both on, so a derivative runs where its forward pass did.
    """

    name: ClassVar[str]
    multiple_results: ClassVar[bool] = False

    def __init__(self) -> None:
        self.primitive = primitive = Primitive(TARGET_PREFIX + self.name)
        primitive.multiple_results = self.multiple_results
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, False))
        mlir.register_lowering(primitive, functools.partial(self._lower, True), platform="cpu")

    def __call__(self, *operands: Operand, **params: Any) -> Any:
        absent = tuple(i for i, operand in enumerate(operands) if operand is None)
        present = _sharding.vary_alike([operand for operand in operands if operand is not None])
        return self.primitive.bind(*present, absent=absent, **params)

    def signature(self, *operands: Operand, **params: Any) -> Signature:
        """The results' shapes and dtypes, and which axes of operands and results correspond."""
        raise NotImplementedError

    def jvp(self, primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
        """The result and its tangent. None stands for a tangent of zero."""
        raise NotImplementedError

    def transpose(self, cotangent: Any, *operands: Any, **params: Any) -> dict[int, Array]:
        """The cotangents of the operands for which `is_linear` holds, by position."""
        raise NotImplementedError

    def batch(self, batch: Batch, *operands: Operand, **params: Any) -> tuple[Any, int]:
        """The result, and its mapped axis."""
        raise NotImplementedError

    def portable(self, *operands: Operand, **params: Any) -> Any:
        """The result, from plain JAX operations."""
        raise NotImplementedError

    def native(self, *operands: Operand, **params: Any) -> Any:
        """The result, from the handler of the same name, whose attributes are `params`."""
        results = self.signature(*operands, **params).results
        wanted = list(results) if self.multiple_results else results[0]
        return call_handler(self.name, wanted, operands, **params)

    def fuses_better(self, *operands: Operand, **params: Any) -> bool:
        """Whether the back end "auto" should leave this call to XLA."""
        return False

    def on_shard(self, plan: _sharding.Plan, *operands: Operand, **params: Any) -> Any:
        """One device's part of the result, from its parts of the operands."""
        return self(*operands, **params)

    def lower(self, place: Placement, *operands: Operand, **params: Any) -> Any:
        """The result, as the compiled program computes it."""
        if place.explicit_axes:
            plan = _sharding.Plan(self.signature(*operands, **params), operands)
            return plan.run(functools.partial(self.on_shard, plan, **params), operands)
        if place.runs_handlers and not place.automatic and not self._declines(operands, params):
            return self.native(*operands, **params)
        if params["backend"] == "ascend":
            _ascend.warn_of_portable(params["op"], operands)
        return self.portable(*operands, **params)

    def _declines(self, operands: Sequence[Operand], params: dict[str, Any]) -> bool:
        if params["backend"] != "auto":
            return False
        # Only jax.export has symbolic sizes, and it refuses our custom calls.
        symbolic = any(x is not None and not isinstance(x.size, int) for x in operands)
        return symbolic or self.fuses_better(*operands, **params)

    def _abstract_eval(self, *present: Any, absent: tuple[int, ...], **params: Any) -> Any:
        operands = with_absent(present, absent)
        types = _sharding.result_types(self.signature(*operands, **params), operands)
        return types if self.multiple_results else types[0]

    def _jvp(self, primals: Any, tangents: Any, *, absent: tuple[int, ...], **params: Any) -> Any:
        tangents = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
        result, tangent = self.jvp(
            with_absent(primals, absent), with_absent(tangents, absent), **params
        )

        def typed(result: Array, tangent: Array | None) -> Any:
            expected = jax.typeof(result).to_tangent_aval()
            return ad.Zero(expected) if tangent is None else _sharding.shard_as(tangent, expected)

        if self.multiple_results:
            return list(result), list(map(typed, result, tangent))
        return result, typed(result, tangent)

    def _transpose(self, cotangent: Any, *present: Any, absent: Any, **params: Any) -> Any:
        if type(cotangent) is ad.Zero:
            return [None] * len(present)
        if self.multiple_results:
            cotangent = [ad.instantiate_zeros(piece) for piece in cotangent]
        operands = with_absent(present, absent)
        cotangents = self.transpose(cotangent, *operands, **params)
        return [
            _sharding.shard_as(cotangents[i], operand.aval) if is_linear(operand) else None
            for i, operand in enumerate(operands)
            if operand is not None
        ]

    def _batch(self, axis_data: Any, present: Any, dims: Any, *, absent: Any, **params: Any) -> Any:
        operands, dim = with_absent(present, absent), None
        if all(dim is None for dim in dims):
            result = self.primitive.bind(*present, absent=absent, **params)
        else:
            batch = Batch(axis_data, operands, with_absent(dims, absent))
            with _sharding.mesh_in_context(_sharding.mesh_of(present)):
                result, dim = self.batch(batch, *operands, **params)
        return result, [dim] * len(result) if self.multiple_results else dim

    def _lower(self, on_cpu: bool, ctx: Any, *values: Any, absent: Any, **params: Any) -> Any:
        place = Placement.of(ctx, runs_handlers=on_cpu and params["backend"] != "xla")

        def compute(*present: Array) -> Any:
            with place.mesh_in_context():
                return jax.tree.leaves(self.lower(place, *with_absent(present, absent), **params))

        return mlir.lower_fun(compute)(ctx, *values)


def with_absent(present: Sequence[Any], absent: Sequence[int]) -> list[Any]:
    """Puts None back in the place of each operand that was left out."""
    operands = list(present)
    for position in absent:
        operands.insert(position, None)
    return operands


def call_handler(
    name: str,
    results: Any,
    operands: Sequence[Operand],
    *,
    backend: str,
    in_place: dict[int, int] | None = None,
    **attributes: int | str,
) -> Any:
    """Calls a handler of `cpp/module.cc`, for one result or a list of them.

    `results` have a shape and a dtype. `in_place` maps operands to the results that overwrite them.
    """
    if backend == "ascend":
        name = _ascend.choose_handler(name, results, operands, **attributes)
    positions = [i for i, operand in enumerate(operands) if operand is not None]
    if len(positions) < len(operands):
        attributes["absent"] = sum(1 << i for i, x in enumerate(operands) if x is None)
    present = _sharding.vary_alike([operands[i] for i in positions])

    def as_type(result: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(result.shape, result.dtype)

    return jax.ffi.ffi_call(
        TARGET_PREFIX + name,
        list(map(as_type, results)) if isinstance(results, list) else as_type(results),
        input_output_aliases={
            positions.index(i): result for i, result in (in_place or {}).items() if i in positions
        },
    )(*present, **{k: v if isinstance(v, str) else np.int64(v) for k, v in attributes.items()})
