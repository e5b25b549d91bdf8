"""The tricks on JAX and XLA, which rest on behaviour that neither promises.

Each has a test in `tests/test_workarounds.py` that fails when it stops working, or is not needed.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.mlir import ir
from jax.interpreters import ad

from jax_aclnn._core.arrays import mesh_of
from jax_aclnn._core.backend import Backend, Call
from jax_aclnn._core.partition import Result, Signature, labels
from jax_aclnn._core.primitive import Batch, Operands, Params, Primitive, Tangents
from jax_aclnn._core.site import Site


def accumulate(op: Primitive[Any, Any], operand: str) -> None:
    """Lets `op` add the gradient of a table into JAX's running sum, and so build no table for it.

    JAX hands that sum only to a private kind of rule. Without it, the ordinary rule still holds.
    """
    with contextlib.suppress(ImportError):
        from jax._src.interpreters.ad import (  # noqa: TID251
            GradAccum,
            RefAccum,
            ValAccum,
            fancy_transposes,
        )

        def total_of(x: Any) -> Array | None:
            if isinstance(x, RefAccum) and x.ref is not None:
                total = x.ref[...]
            elif isinstance(x, ValAccum) and type(x.val) is not ad.Zero:
                total = jnp.asarray(x.val)
            else:
                return None
            # A custom derivative may have left a sum of another dtype.
            return total if total.dtype == x.aval.dtype else None

        def rule(cotangent: Any, *inputs: Any, names: Any, params: Any) -> None:
            # A table may be among the operands twice, and only one of them can take its sum.
            totals = [
                total_of(x) if name == operand and sum(x is y for y in inputs) == 1 else None
                for name, x in zip(names, inputs, strict=True)
            ]
            typed = [ad.UndefinedPrimal(x.aval) if isinstance(x, GradAccum) else x for x in inputs]
            found = op._transpose(cotangent, *typed, names=names, params=params, totals=totals)
            for x, total, new in zip(inputs, totals, found, strict=True):
                if new is None:
                    continue
                if total is None:
                    x.accum(new)
                elif isinstance(x, RefAccum) and x.ref is not None:
                    x.ref[...] = new
                else:
                    x.val = new

        fancy_transposes[op.primitive] = rule


@dataclasses.dataclass(frozen=True)
class _Pair(Operands):
    value: Array
    model: Array


class _ShardLike(Primitive[_Pair, Params]):
    name = "shard_like"
    operands = _Pair

    def signature(self, x: _Pair, p: Params) -> Signature:
        names = labels("axis", x.value.ndim)
        return Signature(
            {"value": names, "model": names}, [Result.replacing("value", x.value, names)]
        )

    def jvp(self, x: _Pair, dx: Tangents, p: Params) -> tuple[Array, Array | None]:
        return self(x, p), self(x.but(value=dx["value"]), p) if "value" in dx else None

    def transpose(self, cotangent: Array, x: _Pair, linear: Tangents, p: Params) -> Tangents:
        return {"value": self(x.but(value=cotangent), p)}

    def batch(self, batch: Batch[_Pair], x: _Pair, p: Params) -> tuple[Array, int | None]:
        return (self(batch.all_stacked(), p), 0) if batch.maps("value") else (x.value, None)

    def lower(self, site: Site, x: _Pair, p: Params) -> Array:
        # XLA gives both operands one sharding, and only then finds that the condition is true.
        # A literal True would be folded too early.
        return lax.select(lax.iota("int32", 2).sum() > 0, x.value, x.model)


shard_like_p = _ShardLike()


def shard_like(tangent: Array, table: Array, p: Params) -> Array:
    """Keeps the gradient of a table sharded as the table is, on a mesh with automatic axes.

    A gradient starts from zeros, whose sharding XLA cannot infer. Left to itself, it would build
    the whole gradient of a sharded table on every device.
    """
    mesh = mesh_of([table])
    if all(mesh.shape[name] == 1 for name in mesh.auto_axes):
        return tangent
    return shard_like_p(_Pair(tangent, table), Params(op=p.op, backend=p.backend))


@dataclasses.dataclass(frozen=True)
class _Reads(Operands):
    zero: Array  # Under shard_map the result varies as this does, which is not at all.
    reads: tuple[Array, ...] = ()


class _OrderAfter(Primitive[_Reads, Params]):
    name = "after"
    operands = _Reads

    def __call__(self, x: _Reads, p: Params) -> Array:
        names, arrays = x.flatten()
        return self.primitive.bind(*arrays, names=names, params=p)

    def signature(self, x: _Reads, p: Params) -> Signature:
        return Signature({"zero": ()}, [Result("zero", (), x.zero.dtype, ())])

    def jvp(self, x: _Reads, dx: Tangents, p: Params) -> tuple[Array, None]:
        return self(x, p), None

    def batch(self, batch: Batch[_Reads], x: _Reads, p: Params) -> tuple[Array, None]:
        return self(x, p), None

    def lower(self, site: Site, x: _Reads, p: Params) -> Array:
        if not site.backend.orders_reads:
            return x.zero
        # A custom call would gather a sharded operand.
        if site.explicit_axes:
            return jax.shard_map(
                lambda *shards: order_after(shards, p.backend),
                axis_names=set(site.explicit_axes),
                out_specs=jax.P(),
                check_vma=False,
            )(x.zero, *x.reads)
        whole = [x.zero, *(read for read in x.reads if read.ndim == 0 or not site.automatic)]
        return site.run(Call(self.name, p.op, {"reads": whole}, self.signature(x, p).results))[0]


_order_after_p = _OrderAfter()


def order_after(reads: Collection[Array], backend: Backend) -> Array:
    """An int32 zero that XLA cannot have before all of `reads`.

    XLA copies a donated table if a read of it might come after the update. Adding this zero to the
    update's ids puts those reads first.
    """
    operands = _Reads(jnp.zeros((), "int32"), tuple(reads))
    return _order_after_p(operands, Params(op="grad", backend=backend))


def in_turn_with_collectives(needed: Array, fail: Callable[[], Array], zero: Array) -> Array:
    """Runs `fail`, which raises and then holds a collective, at one point on every device.

    XLA runs independent operations in any order, and skips those that remain after an error, so
    one device could skip a collective that another has entered. But all devices start their
    collectives in one order, and a branch that contains one takes its turn in that order.
    """
    return lax.cond(needed, fail, lambda: zero)


def equations_being_lowered() -> list[tuple[Jaxpr, JaxprEqn]]:
    """The equation that JAX is lowering and those that enclose it, each with its jaxpr.

    JAX does not tell a lowering rule which equations enclose it, but they are local variables on
    Python's stack. If a later JAX renames those variables, the list is empty.
    """
    found: list[tuple[Jaxpr, JaxprEqn]] = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if {"jaxpr", "eqn"} <= set(frame.f_code.co_varnames + frame.f_code.co_cellvars):
            jaxpr, eqn = frame.f_locals.get("jaxpr"), frame.f_locals.get("eqn")
            if isinstance(jaxpr, Jaxpr) and isinstance(eqn, JaxprEqn):
                found.append((jaxpr, eqn))
    return found


def must_survive(value: ir.Value) -> bool:
    """Whether an operand is an argument of the whole program that has not been donated.

    Asked to overwrite one, XLA would first copy it, on one thread.
    """
    if not isinstance(value.owner, ir.Block):
        return False
    function: Any = value.owner.owner
    number = ir.BlockArgument(value).arg_number
    if function.operation.name != "func.func" or function.attributes["sym_name"].value != "main":
        return False
    own = function.attributes["arg_attrs"][number] if "arg_attrs" in function.attributes else ()
    return not any(mark in own for mark in ("tf.aliasing_output", "jax.buffer_donor"))


def may_live_on(value: ir.Value) -> bool:
    """Whether an operand may keep its memory from step to step: if it is donated, or is carried.

    A wrong answer costs only time.
    """
    source: Any = value.owner
    is_passed = isinstance(source, ir.Block) or source.operation.name == "sdy.sharding_constraint"
    return is_passed and not must_survive(value)


def is_zeros(value: ir.Value) -> bool:
    """Whether an operand is a broadcast of the constant +0, which XLA would write on one thread."""
    source: Any = value.owner
    while (
        not isinstance(source, ir.Block) and source.operation.name == "stablehlo.broadcast_in_dim"
    ):
        source = source.operands[0].owner
    if isinstance(source, ir.Block) or source.operation.name != "stablehlo.constant":
        return False
    # This reads the text, because MLIR's bindings fail on a complex attribute.
    text = source.operation.get_asm(large_elements_limit=1, use_local_scope=True)
    return any(zero in text for zero in ("dense<0.000000e+00>", "dense<0>"))


def is_differentiated(x: Array) -> bool:
    """Whether `x` is traced by `jax.jvp`, or by `jax.linearize`, whose tracer is private."""
    return isinstance(x, jax.core.Tracer) and "tangent" in dir(type(x))


def on_bits(move: Callable[..., Array], *arrays: Array) -> Array:
    """Calls `move`, which only copies values. With JAX 0.10, XLA would widen a whole bfloat16
    table to scatter into it on the CPU, so those go as integers, which costs at most a plain copy.
    With 0.12 it scatters in place."""
    dtype = arrays[0].dtype
    if dtype != jnp.bfloat16 or jax.__version_info__ >= (0, 11):
        return move(*arrays)
    moved = move(*(lax.bitcast_convert_type(x, "uint16") for x in arrays))
    return lax.bitcast_convert_type(moved, dtype)


def widen(x: Array) -> Array:
    """`x` in the dtype that arithmetic is done in, with the very value that it has in memory.

    Within one `jit`, XLA may skip the rounding of a half that is widened again. A value would then
    depend on where the `jit` ends.
    """
    if x.dtype == jnp.bfloat16:
        return lax.reduce_precision(x.astype("float32"), exponent_bits=8, mantissa_bits=7)
    # `reduce_precision` would flush the subnormal numbers of float16.
    return lax.optimization_barrier(x).astype("float32") if x.dtype == jnp.float16 else x


def checkpoint_of(eqn: JaxprEqn) -> dict[str, Any] | None:
    """The parameters of an equation that is a `jax.checkpoint`, which `jax_remat3` wraps.

    If they are not found, a table that is cast inside it is cast whole, which is only slower.
    """
    if eqn.primitive.name in ("checkpoint", "remat2"):
        return eqn.params
    wrapped = getattr(eqn.params.get("_prim"), "params", {})
    return wrapped if {"jaxpr", "policy"} <= set(wrapped) else None


def custom_derivative_of(eqn: JaxprEqn) -> dict[str, Any] | None:
    """The same for a `custom_jvp` or a `custom_vjp`, which `jax_custom_jvp3` and its twin wrap."""
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.params | {"is_jvp": "jvp" in eqn.primitive.name}
    wrapped: Any = eqn.params.get("_prim")
    traced, kind = getattr(wrapped, "params", {}).get("traced"), type(wrapped).__name__
    if not (traced and kind.startswith(("CustomJVP", "CustomVJP"))):
        return None
    fixed = len(eqn.invars) - traced.in_tree.num_leaves
    return wrapped.params | {"jaxpr": traced.jaxpr, "num_consts": fixed, "is_jvp": "JVP" in kind}


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


# JAX's errors for arithmetic on a key give its dtype, so the dtype's name holds the remedy.
_SEAL_NAME = (
    "the ids of a RowGrad: treat it as a leaf (is_leaf), or use ja.sparse.global_norm, "
    "ja.sparse.psum, ja.optim.lazy, .astype() or .to_dense()"
)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(f"Cannot compute with {_SEAL_NAME}")


_SEAL = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name=_SEAL_NAME,
    tag=_SEAL_NAME,
)


def seal(integers: Array) -> Array:
    """The same bits in a key array, which is JAX's one public type that refuses arithmetic."""
    bits = lax.bitcast_convert_type(integers, "uint32")[..., None]
    return jax.random.wrap_key_data(bits, impl=_SEAL)


def unseal(sealed: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)
