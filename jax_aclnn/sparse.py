"""Gradients whose size follows the batch, not the table."""

from jax_aclnn._sparse.autodiff.transform import grad, value_and_grad
from jax_aclnn._sparse.products import vdot
from jax_aclnn._sparse.reductions import all_finite, global_norm, pmean, psum, sum
from jax_aclnn._sparse.row_grad import RowGrad

__all__ = [
    "RowGrad",
    "all_finite",
    "global_norm",
    "grad",
    "pmean",
    "psum",
    "sum",
    "value_and_grad",
    "vdot",
]
