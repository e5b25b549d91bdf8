"""Moves a cast of a table behind its lookups, so that mixed precision casts only the rows read.

The values stay the same, bit for bit. The cast of the whole table is still traced, for any other
use that it has, and is dropped if it has none.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jax_aclnn._core.arrays import replicated
from jax_aclnn._core.bounds import is_error, skipping
from jax_aclnn._core.dtypes import FLOATS
from jax_aclnn._ops.bag_primitives import bag_p, membership
from jax_aclnn._ops.embedding_primitives import embedding_p, for_rows, take_p
from jax_aclnn._ops.feature_primitives import pool_features_p
from jax_aclnn._ops.indexed import Read
from jax_aclnn._sparse.autodiff.control_flow import Values, ValueWalk
from jax_aclnn._sparse.autodiff.values import Cast, Value
from jax_aclnn._walk import jaxprs
from jax_aclnn._walk.jaxprs import Program, type_of_operand, type_of_result


def casting_rows(function: Callable[[Any], Any], wanted: Sequence[bool]) -> Callable[[Any], Any]:
    """`function` of a pytree, which casts rows in place of the `wanted` leaves."""

    def rewritten(params: Any) -> Any:
        leaves = jax.tree.leaves(params)
        program, result_of = jaxprs.traced(function, params)
        shapes = _shapes_of_cast_tables(program)
        pairs = zip(leaves, wanted, strict=True)
        args = [
            Value.of(x).holding(x, Cast(x) if own and jnp.shape(x) in shapes else None)
            for x, own in pairs
        ]
        return result_of([x.dense() for x in _walk(program, args)])

    return rewritten


def _is_lookup(eqn: JaxprEqn) -> bool:
    reads = eqn.primitive in (embedding_p.primitive, take_p.primitive, bag_p.primitive)
    return reads and eqn.params["params"].axis == 0


def _is_cast(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    return type_of_operand(eqn).dtype != type_of_result(eqn).dtype in FLOATS


def _shapes_of_cast_tables(program: Program) -> set[tuple[int, ...]]:
    eqns: list[Any] = [eqn for outer in program.eqns for eqn in jaxprs.equations_in(outer)]
    looked_up = {eqn.invars[0].aval.shape for eqn in eqns if _is_lookup(eqn)}
    pools = [eqn for eqn in eqns if eqn.primitive is pool_features_p.primitive]
    sets = [pool_features_p.read(eqn, eqn.invars)[0] for eqn in pools]
    looked_up |= {table.aval.shape for x in sets for table in x.tables}
    return looked_up & {type_of_result(eqn).shape for eqn in eqns if _is_cast(eqn)}


# A cast may as well come after these.
_MOVES = ("reshape", "copy", "pvary", "reshard", "sharding_constraint")


def _apply(eqn: JaxprEqn, operands: Values) -> Values:
    arrays, cast = [x.dense() for x in operands], operands[0].cast if operands else None
    if cast and cast.dtypes and _is_lookup(eqn):
        with eqn.ctx.manager:
            return [Value.of(_look_up(eqn, cast, arrays))]
    is_pool = eqn.primitive is pool_features_p.primitive
    if is_pool and any(x.cast and x.cast.dtypes for x in operands):
        as_bags = jax.make_jaxpr(
            lambda *xs: pool_features_p.portable(*pool_features_p.read(eqn, xs))
        )
        return _walk(as_bags(*arrays), operands)
    results = list(map(Value.of, jaxprs.bind(eqn, arrays)))
    if cast and _is_cast(eqn):
        cast = Cast(cast.parameter, (*cast.dtypes, type_of_result(eqn).dtype))
    elif cast and eqn.primitive.name in _MOVES and len(operands) == 1:
        cast = Cast(jaxprs.bind(eqn, [cast.parameter])[0], cast.dtypes)
    elif not (cast and eqn.params.get("new_dtype") == type_of_operand(eqn).dtype):
        return results  # Only a cast that just changes a weak type keeps the note.
    return [dataclasses.replace(results[0], cast=cast)]


_walk = ValueWalk(lambda _, operands: any(x.cast for x in operands), _apply)


def _look_up(eqn: JaxprEqn, table: Cast, arrays: list[Array]) -> Array:
    def cast(rows: Array) -> Array:
        return functools.reduce(lambda x, dtype: x.astype(dtype), table.dtypes, rows)

    if eqn.primitive is not bag_p.primitive:
        return cast(jaxprs.bind(eqn, [table.parameter, *arrays[1:]])[0])
    # The rows that the bags name become a small table, in which each id is its own position.
    x, p = bag_p.read(eqn, arrays)
    x = bag_p.checked(x, p)
    bags, count = membership(x, p), x.ids.size
    rows = cast(embedding_p(Read(table.parameter, bags.ids), for_rows(p)))
    small = replicated(rows, x.ids.ndim).reshape(count, *x.table.shape[1:])
    # Padding names a spare row. A bad id stays out of range, for a back end that marks it.
    positions = jnp.where(bags.counted, jnp.arange(count).reshape(x.ids.shape), count)
    is_bad = bags.bad & is_error(x.ids, x.table.shape[0], "pad")
    ids = jnp.where(is_bad, -2, skipping(positions, bags.bad))
    x = x.but(table=jnp.pad(small, [(0, 1), (0, 0)][: small.ndim]), ids=ids)
    return bag_p(x, p.but(padding=count))
