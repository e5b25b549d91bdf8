"""The patterns that fuse a lookup with the sum of its rows, into a bag or into `aggregate`.

A chain starts at a lookup. Each of its `LINKS` alone reads the rows before it, and one of `SUMS`
ends it. So a lookup whose rows are needed anyway is not fused.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, P, lax
from jax.extend.core import Literal

from jax_aclnn._accelerate.graph import Atom, Equation, Graph, Left, Step
from jax_aclnn._accelerate.layout import Indexing, check_types
from jax_aclnn._accelerate.rows import Rows
from jax_aclnn._accelerate.single import fill_of
from jax_aclnn._core.arrays import spec_of
from jax_aclnn._core.dtypes import FLOATS, widened
from jax_aclnn._ops.embedding_primitives import embedding_p

# A bag is summed in order by one thread. XLA sums a longer one in a tree, with less rounding.
_LONGEST_BAG = 4096


@dataclasses.dataclass
class Chain:
    graph: Graph
    rows: Any  # The variable that holds them so far.
    row: tuple[int, ...]  # The shape of one row.
    is_on_an_explicit_mesh: bool
    has_heads: bool = False  # Its weights differ along the first axis of a row.

    @property
    def id_shape(self) -> tuple[int, ...]:
        return self.rows.aval.shape[: self.rows.aval.ndim - len(self.row)]

    def other_operand(self, eqn: Equation) -> Atom:
        return eqn.invars[eqn.invars[0] is self.rows]

    def per_id(self, atom: Atom, may_have_heads: bool = False) -> tuple[Atom, tuple[int, ...]]:
        """The source and the shape of an operand that is the same along each row."""
        source, shape = self.graph.unbroadcast(atom)
        along = shape[len(self.id_shape) :]
        if math.prod(along[1:] if may_have_heads and len(along) > 1 else along) != 1:
            raise Left("its rows meet values that differ along a row")
        self.has_heads |= math.prod(along) != 1
        return source, shape


def fused(lookup: Equation, graph: Graph) -> dict[int, Step]:
    """The step of each equation in the chain from `lookup`, by the equation's identity."""
    table = lookup.invars[0].aval
    first = _SOURCES[lookup.primitive.name](lookup)
    if table.dtype not in FLOATS:
        raise Left("only floats are fused")
    sharding = graph.explicit_sharding(lookup.invars[0]) or table.sharding
    chain = Chain(graph, lookup.outvars[0], table.shape[1:], bool(sharding.mesh.explicit_axes))
    steps = {id(lookup): first}
    while eqn := graph.only_reader(chain.rows):
        name = eqn.primitive.name
        is_automatic = not chain.rows.aval.sharding.mesh.explicit_axes
        was_moved = name == "scatter-add" and graph.explicit_sharding(chain.rows)
        if chain.is_on_an_explicit_mesh and is_automatic and not (name == "reshard" or was_moved):
            raise Left("its rows are used on an automatic mesh")
        is_a_bag = name in ("reduce_sum", "dot_general")
        if is_a_bag and not chain.row and lookup.primitive.name == "gather":
            raise Left("XLA sums single numbers as fast")
        if name in SUMS:
            last = SUMS[name](eqn, chain)
            if division := _division_by_count(eqn, chain):
                steps[id(eqn)] = Step("", lambda rows: rows, [chain.rows])
                mean = functools.partial(last.compute, mode="mean")
                eqn, last = division, Step(last.becomes, mean, eqn.outvars)
            return steps | {id(lookup): first._replace(becomes=last.becomes), id(eqn): last}
        if name not in LINKS:
            raise Left(f"its rows go to {name}")
        steps[id(eqn)] = Step("", *LINKS[name](eqn, chain))
        chain.rows = eqn.outvars[0]
    raise Left("its rows are needed anyway")


def _gather(eqn: Equation) -> Step:
    check_types(*(atom.aval for atom in eqn.invars))
    indexing = Indexing.of_gather(eqn)
    if not indexing.is_a_plain_lookup:
        raise Left("it does not read rows of the first axis")
    fill = fill_of(eqn, indexing)

    def start(table: Array, indices: Array) -> Rows:
        ids = lax.expand_dims(indexing.ids(indices), indexing.unit_axes)
        return Rows.of(table, ids, indexing.for_rows(), None if fill is None else float(fill.real))

    return Step("", start, eqn.invars)


def _embedding(eqn: Equation) -> Step:
    p = eqn.params["params"]
    check_types(*(atom.aval for atom in eqn.invars))
    if p.axis or p.padding is not None:
        raise Left("it has a padding_idx, or reads a stack of tables")
    fill = None if p.raises is True else 0.0
    return Step("", lambda table, ids: Rows.of(table, ids, p, fill), eqn.invars)


_SOURCES = {"gather": _gather, embedding_p.primitive.name: _embedding}
LOOKUPS = tuple(_SOURCES)

# A link gives a function from `Rows` to `Rows`, and its operands.
Link = tuple[Callable[..., Rows], list[Atom]]


def _product(eqn: Equation, chain: Chain) -> Link:
    factor, shape = chain.per_id(chain.other_operand(eqn), may_have_heads=True)
    _check_same_shape(eqn, chain)
    return lambda rows, x: rows.scaled(lax.reshape(x, shape)), [chain.rows, factor]


def _quotient(eqn: Equation, chain: Chain) -> Link:
    """Dropout divides by a constant. XLA too multiplies by its reciprocal."""
    divisor = _constant_divisor(eqn)
    if divisor is None or not 1e-9 < abs(divisor) < 1e9:  # The reciprocal must be a normal float.
        raise Left("its rows are divided by something other than a constant")
    return lambda rows: rows.scaled(1 / divisor), [chain.rows]


def _constant_divisor(eqn: Equation) -> float | None:
    """What an equation divides by, if it is a division by one known number."""
    divisor = eqn.invars[-1]
    is_known = isinstance(divisor, Literal) and np.ndim(divisor.val) == 0
    return float(divisor.val) if eqn.primitive.name == "div" and is_known else None


def _where(eqn: Equation, chain: Chain) -> Link:
    condition, *cases = eqn.invars
    others = [case for case in cases if case is not chain.rows]
    if condition.aval.dtype != bool or len(others) != 1 or not chain.graph.is_zero(others[0]):
        raise Left("its rows are masked with something other than zeros")
    (mask, shape), keeps = chain.per_id(condition), cases[1] is chain.rows
    return lambda rows, x: rows.masked(lax.reshape(x, shape) == keeps), [chain.rows, mask]


def _widening(eqn: Equation, chain: Chain) -> Link:
    before, after = chain.rows.aval.dtype, eqn.params["new_dtype"]
    if after not in (before, widened(before)):
        raise Left(f"its rows are cast to {after}")
    return lambda rows: rows.but(dtype=after), [chain.rows]


def _reshape(eqn: Equation, chain: Chain) -> Link:
    """Also a squeeze, and a broadcast that only adds axes of size 1."""
    after = eqn.outvars[0].aval
    rank = after.ndim - len(chain.row)
    count, row = after.shape[:rank], after.shape[rank:]
    if rank < 0 or row != chain.row or math.prod(count) != math.prod(chain.id_shape):
        raise Left("its rows are reshaped")
    if eqn.params.get("dimensions") and eqn.primitive.name == "reshape":
        raise Left("its rows are reshaped")
    spec = spec_of(after)[:rank]

    def move(x: Array, rest: tuple[int, ...]) -> Array:
        return lax.reshape(x, count + rest, out_sharding=P(*spec) if any(spec_of(x)) else None)

    return lambda rows: rows.moved(move), [chain.rows]


def _transpose(eqn: Equation, chain: Chain) -> Link:
    order, rank = eqn.params["permutation"], len(chain.id_shape)
    if list(order[rank:]) != list(range(rank, len(order))):
        raise Left("its rows are transposed")
    return lambda rows: rows.transposed(order[:rank]), [chain.rows]


def _reshard(eqn: Equation, chain: Chain) -> Link:
    """Only the sum needs its sharding. Until then the rows follow the ids and the table."""
    if not chain.is_on_an_explicit_mesh:
        raise Left("its rows move to an explicit mesh")
    return lambda rows: rows, [chain.rows]


def _check_same_shape(eqn: Equation, chain: Chain) -> None:
    if eqn.outvars[0].aval.shape != chain.rows.aval.shape:
        raise Left("its rows are broadcast")
    if eqn.outvars[0].aval.dtype != chain.rows.aval.dtype:
        raise Left("its rows are cast")


LINKS: dict[str, Callable[[Equation, Chain], Link]] = {
    "mul": _product,
    "div": _quotient,
    "select_n": _where,
    "convert_element_type": _widening,
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshape),
    "transpose": _transpose,
    "reshard": _reshard,
}


def _check_bag(chain: Chain, axes: tuple[int, ...]) -> None:
    shape = chain.id_shape
    if chain.has_heads or not axes or max(axes) >= len(shape):
        raise Left("its sum is not one over ids, with a weight for each")
    if math.prod(shape[axis] for axis in axes) > _LONGEST_BAG:
        raise Left(f"its sums have more than {_LONGEST_BAG} rows")


def _sum(eqn: Equation, chain: Chain) -> Step:
    axes = tuple(eqn.params["axes"])
    _check_bag(chain, axes)
    return Step("embedding_bag", functools.partial(Rows.summed, axes=axes), [chain.rows])


def _division_by_count(eqn: Equation, chain: Chain) -> Equation | None:
    """The equation that makes a mean of this sum, if nothing else needs the sum."""
    (total,), reader = eqn.outvars, chain.graph.only_reader(eqn.outvars[0])
    if eqn.primitive.name != "reduce_sum" or not reader:
        return None
    return reader if _constant_divisor(reader) == chain.rows.aval.size // total.aval.size else None


def _weighted_sum(eqn: Equation, chain: Chain) -> Step:
    """A product such as `einsum("bl,bld->bd", weights, rows)`."""
    weights, side = chain.other_operand(eqn), eqn.invars[1] is chain.rows
    summed, batch = (tuple(pair[side]) for pair in eqn.params["dimension_numbers"])
    own = [axis for pair in eqn.params["dimension_numbers"] for axis in pair[not side]]
    dtype, rank = eqn.outvars[0].aval.dtype, len(chain.id_shape)
    _check_bag(chain, summed)
    if len(own) != weights.aval.ndim or max(summed + batch) >= rank:
        raise Left("its rows go to a product of matrices")
    if not {dtype, weights.aval.dtype} <= {chain.rows.aval.dtype, widened(chain.rows.aval.dtype)}:
        raise Left("its rows are cast")
    free = [axis for axis in range(rank) if axis not in summed + batch]

    def pool(rows: Rows, factor: Array) -> Array:
        factor = lax.transpose(factor, [own[i] for i in np.argsort(summed + batch)])
        factor = lax.expand_dims(factor, [*free, *range(rank, rows.ids.ndim)])
        rows = rows.scaled(factor).but(dtype=dtype).transposed([*batch, *free, *summed])
        return rows.summed(range(rank - len(summed), rank))

    return Step("embedding_bag", pool, [chain.rows, weights])


def _segment_sum(eqn: Equation, chain: Chain) -> Step:
    indexing, (start, indices, values) = Indexing.of_scatter(eqn), eqn.invars
    if values is not chain.rows or not indexing.is_a_plain_lookup or indexing.row != chain.row:
        raise Left("its rows are not added as rows")
    from_zeros = chain.graph.is_zero(start)

    def add(rows: Rows, indices: Array, start: Array | None = None) -> Array:
        return rows.aggregated(indexing.ids(indices), indexing.table[0], start)

    return Step("aggregate", add, [values, indices] if from_zeros else [values, indices, start])


SUMS: dict[str, Callable[[Equation, Chain], Step]] = {
    "reduce_sum": _sum,
    "dot_general": _weighted_sum,
    "scatter-add": _segment_sum,
}
