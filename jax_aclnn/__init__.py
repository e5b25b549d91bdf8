"""Fast, bounds-checked embedding, gather, scatter_add, lerp and split for JAX."""

import pkgutil

# In a checkout, this folder hides the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_aclnn import optim, sparse
from jax_aclnn._backend import backend
from jax_aclnn._ops.bags import embedding_bag
from jax_aclnn._ops.elements import gather, scatter_add
from jax_aclnn._ops.lerp import lerp, lerp_inplace
from jax_aclnn._ops.pieces import split
from jax_aclnn._ops.rows import embedding, index_add
from jax_aclnn._runtime import __version__, info

__all__ = [
    "__version__",
    "backend",
    "embedding",
    "embedding_bag",
    "gather",
    "index_add",
    "info",
    "lerp",
    "lerp_inplace",
    "optim",
    "scatter_add",
    "sparse",
    "split",
]
