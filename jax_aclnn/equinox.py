"""Equinox layers whose tables get sparse gradients from `ja.sparse.grad`.

This module needs Equinox, so `import jax_aclnn` leaves it out. Write `import jax_aclnn.equinox`.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._ops.embedding import embedding
from jax_aclnn._ops.embedding_bag import Mode, pooled_by_layer
from jax_aclnn._tables.table_set import FeatureIds, TableSet

__all__ = ["EmbedTables", "Embedding", "EmbeddingBag"]


class Embedding(eqx.nn.Embedding):
    """`equinox.nn.Embedding` on `ja.embedding`, with the same leaf and the same initial values.

    It takes ids of any shape, where Equinox takes one id.

    Args:
        num_embeddings: As in Equinox. So are `embedding_size`, `weight`, `dtype` and `key`.
        padding_idx: A row that gets no gradient. It is initialized and read like any other.
        out_of_range: As in `ja.embedding`. `"pad"` skips -1; `"wrap"` reads it as Equinox does.

    >>> layer = Embedding(1000, 8, key=jax.random.key(0))
    >>> layer(3).shape, layer([[3, 1, 3]]).shape
    ((8,), (1, 3, 8))
    >>> ja.sparse.grad(lambda layer: layer([3, 1, 3]).sum())(layer).weight
    RowGrad(shape=(1000, 8), dtype=float32, 2 rows: ...)
    """

    # Options are static, because Equinox would store an integer leaf in its checkpoints.
    padding_idx: int | None = eqx.field(static=True)
    out_of_range: OutOfRange = eqx.field(static=True)

    def __init__(
        self,
        num_embeddings: int | None = None,
        embedding_size: int | None = None,
        weight: Array | None = None,
        dtype: Any = None,
        *,
        key: Array | None = None,
        padding_idx: int | None = None,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(num_embeddings, embedding_size, weight, dtype, key=key)
        self.padding_idx = padding_idx
        self.out_of_range = out_of_range

    def __call__(self, x: ArrayInput, *, key: Array | None = None) -> Array:
        """The rows at the ids `x`, of shape `x.shape + (embedding_size,)`. `key` is ignored."""
        return embedding(
            self.weight, x, padding_idx=self.padding_idx, out_of_range=self.out_of_range
        )


class EmbeddingBag(eqx.Module):
    """A table that is read through `ja.embedding_bag`. It has the same leaf as `Embedding`.

    Args:
        num_embeddings: As in `equinox.nn.Embedding`. So are `embedding_size`, `weight`, `dtype`
            and `key`.
        mode: `"sum"`, `"mean"` or `"max"`.
        include_last_offset: The last offset only ends the last bag.
        padding_idx: An id to skip.
        out_of_range: As in `ja.embedding_bag`.

    >>> layer = EmbeddingBag(1000, 8, mode="sum", key=jax.random.key(0))
    >>> layer([3, 1, 3]).shape, layer([3, 1, 3, 7], offsets=[0, 3]).shape
    ((8,), (2, 8))
    """

    num_embeddings: int = eqx.field(static=True)
    embedding_size: int = eqx.field(static=True)
    weight: Array
    mode: Mode = eqx.field(static=True)
    include_last_offset: bool = eqx.field(static=True)
    padding_idx: int | None = eqx.field(static=True)
    out_of_range: OutOfRange = eqx.field(static=True)

    def __init__(
        self,
        num_embeddings: int | None = None,
        embedding_size: int | None = None,
        weight: Array | None = None,
        dtype: Any = None,
        *,
        key: Array | None = None,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        plain = eqx.nn.Embedding(num_embeddings, embedding_size, weight, dtype, key=key)
        self.num_embeddings = plain.num_embeddings
        self.embedding_size = plain.embedding_size
        self.weight = plain.weight
        self.mode = mode
        self.include_last_offset = include_last_offset
        self.padding_idx = padding_idx
        self.out_of_range = out_of_range

    def __call__(
        self,
        x: ArrayInput,
        offsets: ArrayInput | None = None,
        *,
        per_sample_weights: ArrayInput | None = None,
        key: Array | None = None,
    ) -> Array:
        """A row for each bag.

        Args:
            x: Ids: a bag along the last axis, or 1-D with `offsets`. So without offsets, 1-D ids
                are one example's bag, and the layer can be mapped with `jax.vmap` as others are.
            offsets: Where each bag starts in `x`.
            per_sample_weights: For `"sum"` only, a factor for each id. Cast to the table's dtype,
                or to float32 for a half table.
            key: Ignored.
        """
        if offsets is not None or not _is_flat(x):
            return pooled_by_layer(self, self.weight, x, offsets, per_sample_weights)
        bag, weights = map(_in_a_batch, (x, per_sample_weights))
        return pooled_by_layer(self, self.weight, bag, None, weights)[0]


class EmbedTables(eqx.Module):
    """The tables of a `ja.TableSet`. `embeddings` is the dict of its arrays.

    It takes a whole batch, so it needs no `jax.vmap`.

    Args:
        tables: The `TableSet`.
        out_of_range: As in `TableSet.lookup`.
        key: The source of the initial values.

    >>> tables = ja.TableSet({"item": ja.Table(1000, 8)}, {"clicked": ja.Feature("item", "sum")})
    >>> EmbedTables(tables, key=jax.random.key(0))({"clicked": [[3, 1]]})["clicked"].shape
    (1, 8)
    """

    embeddings: dict[str, Array]
    tables: TableSet = eqx.field(static=True)
    out_of_range: OutOfRange = eqx.field(static=True)

    def __init__(self, tables: TableSet, *, out_of_range: OutOfRange = "raise", key: Array) -> None:
        self.embeddings = tables.init(key)
        self.tables = tables
        self.out_of_range = out_of_range

    def __call__(self, features: FeatureIds, *, key: Array | None = None) -> dict[str, Array]:
        """As `TableSet.lookup`."""
        return self.tables.lookup(self.embeddings, features, out_of_range=self.out_of_range)

    def concat(self, batch: FeatureIds, features: Sequence[str]) -> Array:
        """As `TableSet.concat`."""
        return self.tables.concat(self.embeddings, batch, features, out_of_range=self.out_of_range)


def _in_a_batch(x: Any) -> Any:
    return None if x is None else x[None] if isinstance(x, Array | np.ndarray) else [x]


def _is_flat(ids: Any) -> bool:
    """Whether `ids` is 1-D, found without converting it to an array.

    NumPy cannot convert a list of tracers. JAX would cut 64-bit ids before the op can check them.
    """
    if isinstance(ids, list | tuple):
        return not any(isinstance(each, list | tuple) or np.ndim(each) for each in ids)
    return np.ndim(ids) == 1
