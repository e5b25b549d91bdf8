"""Fast, bounds-checked embedding, gather, scatter_add, lerp and split for JAX."""

import pkgutil

# In a checkout, this folder hides the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_aclnn import keys, optim, sparse
from jax_aclnn._accelerate.transform import accelerate
from jax_aclnn._backends import backend
from jax_aclnn._guard.step import guard
from jax_aclnn._host_tables import HostTables
from jax_aclnn._info import __version__, info
from jax_aclnn._keys.key_map import KeyMap
from jax_aclnn._ops import taylor  # noqa: F401
from jax_aclnn._ops.embedding import embedding, index_add, index_copy, index_select
from jax_aclnn._ops.embedding_bag import embedding_bag
from jax_aclnn._ops.gather import gather, scatter_add
from jax_aclnn._ops.lerp import lerp, lerp_inplace
from jax_aclnn._ops.quantized_table import QuantizedTable, quantize
from jax_aclnn._ops.scatter import scatter, scatter_reduce
from jax_aclnn._ops.segment import aggregate, segment_reduce, segment_softmax
from jax_aclnn._ops.split import split
from jax_aclnn._retrieval.sampled_softmax import sampled_softmax_loss
from jax_aclnn._retrieval.top_k import top_k_rows
from jax_aclnn._tables.specs import Feature, Ragged, Table
from jax_aclnn._tables.table_set import TableSet

__all__ = [
    "Feature",
    "HostTables",
    "KeyMap",
    "QuantizedTable",
    "Ragged",
    "Table",
    "TableSet",
    "__version__",
    "accelerate",
    "aggregate",
    "backend",
    "embedding",
    "embedding_bag",
    "gather",
    "guard",
    "index_add",
    "index_copy",
    "index_select",
    "info",
    "keys",
    "lerp",
    "lerp_inplace",
    "optim",
    "quantize",
    "sampled_softmax_loss",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "segment_reduce",
    "segment_softmax",
    "sparse",
    "split",
    "top_k_rows",
]
