"""Rules for `jax.experimental.jet`, for the ops that are linear but for a factor of weights."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import jet
from jax.extend.core import Primitive

from jax_aclnn._core.dtypes import INEXACT
from jax_aclnn._ops.bag_primitives import bag_p
from jax_aclnn._ops.embedding_primitives import embedding_p, index_add_p, index_copy_p, take_p
from jax_aclnn._ops.gather_primitives import gather_p, scatter_add_p
from jax_aclnn._ops.lerp import lerp_inplace_p, lerp_p
from jax_aclnn._ops.split import concatenate_p, split_p


def _rule(primitive: Primitive, operands: Sequence[Array], series: Any, **params: Any) -> Any:
    """Each term of a series is a Taylor coefficient, so those of a product are a convolution."""
    floats = [i for i, x in enumerate(operands) if jax.typeof(x).dtype in INEXACT]
    weights = [i for i in floats if params["names"][i] in ("weight", "weights")]
    others = [i for i in floats if i not in weights]

    def terms(positions: Sequence[int], order: int) -> dict[int, Array]:
        return {i: series[i][order - 1] if order else operands[i] for i in positions}

    def tangent(fixed: dict[int, Array], moving: Sequence[int], order: int) -> Any:
        def result(moved: dict[int, Array]) -> Any:
            return primitive.bind(*(dict(enumerate(operands)) | fixed | moved).values(), **params)

        return jax.jvp(result, [terms(moving, 0)], [terms(moving, order)])[1]

    def coefficient(order: int) -> Any:
        total = tangent({}, floats, order)
        for own in range(1, order if weights else 0):
            total += tangent(terms(others, order - own), weights, own)
        return total

    result = primitive.bind(*operands, **params)
    several = primitive.multiple_results
    if not floats:
        return result, [jet.zero_series] * len(result) if several else jet.zero_series
    found = [coefficient(order + 1) for order in range(len(series[0]))]
    return result, [list(own) for own in zip(*found, strict=True)] if several else found


for _op in (
    *(embedding_p, take_p, index_add_p, index_copy_p, gather_p, scatter_add_p, bag_p),
    *(lerp_p, lerp_inplace_p, split_p, concatenate_p),
):
    jet.jet_rules[_op.primitive] = functools.partial(_rule, _op.primitive)
