"""Evaluates a backward pass, keeping the gradients of tables sparse.

In its jaxpr, a table's gradient comes from equations that add rows to zeros, or to the sum so far.
Those are put off. A few primitives have a handler here, which says how a sparse sum passes through
them. Any other gets the dense value, and its result remembers why it is dense.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, float0
from jax.extend.core import JaxprEqn, Literal

from jax_aclnn._core.dtypes import FLOATS
from jax_aclnn._core.workarounds import shard_like_p
from jax_aclnn._ops.bag_primitives import bag_backward_p
from jax_aclnn._ops.edge_primitives import edge_reduce_p
from jax_aclnn._ops.embedding_primitives import index_add_p
from jax_aclnn._ops.feature_primitives import features_backward_p
from jax_aclnn._ops.terms import Terms, for_dtype, summed_over_devices
from jax_aclnn._sparse.autodiff.control_flow import Values, ValueWalk
from jax_aclnn._sparse.autodiff.lookups import (
    added_to,
    can_stay_sparse,
    running_sum,
    terms_of_lookup,
    transposes_a_lookup,
)
from jax_aclnn._sparse.autodiff.values import Part, Value
from jax_aclnn._walk import jaxprs
from jax_aclnn._walk.jaxprs import type_of_operand, type_of_result


def _bound(eqn: JaxprEqn, operands: Values) -> list[Any]:
    return jaxprs.bind(eqn, [x.dense() for x in operands])


def _holds_a_lookup(eqn: JaxprEqn) -> bool:
    return any(map(transposes_a_lookup, jaxprs.equations_in(eqn)))


# An error names what the user wrote. These are only a part of that: the transpose of `t @ t.T`, for
# example, ends in a "transpose". So the error names the equation before them.
_MINOR = ("add_any", "transpose", "convert_element_type", "reshape", "pvary", "psum_invariant")
# In `embedding(x @ kernel, ids)`, the lookup reads an activation and not the parameter `kernel`, so
# its dense gradient is no error. These are the transposes of such operations.
_MIXING = (
    "dot_general",
    "conv_general_dilated",
    "gather",
    "jax_aclnn_embedding",
    "jax_aclnn_edge_dots",
    "jax_aclnn_pool_features",
)


def _mixes(eqn: JaxprEqn, operands: Values) -> bool:
    if eqn.primitive.name != "reduce_sum":
        return eqn.primitive.name.startswith(_MIXING)
    # A parameter that was broadcast is added to an activation if it is a 1-D bias, or if the batch
    # was flattened afterwards. Otherwise it is a table that `vmap` has stacked.
    use = operands[0].use
    return type_of_result(eqn).ndim < 2 or bool(use and use.primitive.name == "reshape")


def _densely(eqn: JaxprEqn, operands: Values) -> Values:
    name, results = eqn.primitive.name, _bound(eqn, operands)
    mixes = _mixes(eqn, operands)
    looked_up = _holds_a_lookup(eqn) or (not mixes and any(x.looked_up for x in operands))
    # The backward pass runs in reverse, so its first dense use is the one nearest to the lookup.
    earlier = [x.use for x in operands if x.use and (x.looked_up or name in _MINOR)]
    use = earlier[0] if earlier and (name in _MINOR or looked_up) else eqn
    return [Value.of(result, use, looked_up) for result in results]


def _lookup(eqn: JaxprEqn, operands: Values) -> Values | None:
    if not (transposes_a_lookup(eqn) and can_stay_sparse(eqn)):
        return None
    total = running_sum(eqn, operands)
    if total and total.parts is None:
        return [Value.of(_bound(eqn, operands)[0], total.use, looked_up=True)]
    part = Part.lazily(
        functools.partial(added_to, eqn, operands), lambda: terms_of_lookup(eqn, operands)
    )
    return [Value.sum_of(*((total and total.parts) or ()), part)]


def _broadcast(eqn: JaxprEqn, operands: Values) -> Values | None:
    """Puts off what may be the zeros that a gradient starts from, which are as large as a table."""
    source: Any = eqn.invars[0]
    if len(operands) != 1 or operands[0].looked_up:
        return None
    kind = type_of_operand(eqn)
    is_number = isinstance(source, Literal) and not kind.shape and kind.dtype != float0
    is_zero = operands[0].parts == () or (is_number and source.val == 0)
    dense = functools.cache(jaxprs.later(lambda: _bound(eqn, operands)[0]))
    return [Value(dense, () if is_zero else None, False, eqn)]


def _vary(eqn: JaxprEqn, operands: Values) -> Values | None:
    return _broadcast(eqn, operands) if operands[0].parts == () else None


def _add(eqn: JaxprEqn, operands: Values) -> Values | None:
    a, b = operands
    if a.parts is None or b.parts is None:
        return None
    if not (a.parts and b.parts):
        return [a if a.parts else b]
    return [Value.sum_of(*a.parts, *b.parts, looked_up=a.looked_up or b.looked_up)]


def _passing(eqn: JaxprEqn, operands: Values, change: Callable[[Terms], Terms]) -> Values | None:
    """Handles an equation that does to a dense first operand what `change` does to its terms."""
    x = operands[0]
    if not x.is_sparse or len(eqn.outvars) != 1:
        return None

    def added_to(total: Array | None) -> Array:
        (own,) = _bound(eqn, operands)
        return own if total is None else total + own

    part = Part.lazily(added_to, lambda: change(x.terms()))
    return [Value.sum_of(part, looked_up=x.looked_up)]


def _same_value(eqn: JaxprEqn, operands: Values) -> Values | None:
    return _passing(eqn, operands, lambda terms: terms)


def _cast(eqn: JaxprEqn, operands: Values) -> Values | None:
    before, after = type_of_operand(eqn).dtype, type_of_result(eqn).dtype
    if before == after:
        return _same_value(eqn, operands)
    if before not in FLOATS or after not in FLOATS:
        return None
    return _passing(eqn, operands, lambda terms: for_dtype(terms, after))


def _psum(eqn: JaxprEqn, operands: Values) -> Values | None:
    return _passing(eqn, operands, lambda terms: summed_over_devices(terms, eqn.params["axes"]))


# Each gives None to leave the equation to `_densely`.
_HANDLERS: dict[str, Callable[[JaxprEqn, Values], Values | None]] = {
    index_add_p.primitive.name: _lookup,
    bag_backward_p.primitive.name: _lookup,
    features_backward_p.primitive.name: _lookup,
    edge_reduce_p.primitive.name: _lookup,
    shard_like_p.primitive.name: _same_value,
    **dict.fromkeys(["copy", "reshard", "sharding_constraint"], _same_value),
    "broadcast_in_dim": _broadcast,
    "pvary": _vary,
    "add_any": _add,
    "convert_element_type": _cast,
    "psum_invariant": _psum,
}


def _enters(eqn: JaxprEqn, operands: Values) -> bool:
    return _holds_a_lookup(eqn) or any(x.looked_up or x.is_sparse for x in operands)


def _apply(eqn: JaxprEqn, operands: Values) -> Values:
    handler = _HANDLERS.get(eqn.primitive.name)
    return (handler and handler(eqn, operands)) or _densely(eqn, operands)


walk_backward = ValueWalk(_enters, _apply)
