"""Flax Linen layers whose tables get sparse gradients from `ja.sparse.grad`.

This module needs Flax, so `import jax_aclnn` leaves it out. Write `import jax_aclnn.linen`.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from flax.linen.linear import PromoteDtypeFn, default_embed_init
from flax.typing import Dtype, Initializer
from jax import Array

from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._ops.embedding import embedding
from jax_aclnn._ops.embedding_bag import Mode, pooled_by_layer
from jax_aclnn._ops.quantized_table import register_with_flax
from jax_aclnn._tables.table_set import FeatureIds, TableSet

__all__ = ["Embed", "EmbedBag", "EmbedTables"]

register_with_flax()  # For a `QuantizedTable` that was made before Flax was imported.


class Embed(nn.Embed):
    """`flax.linen.Embed` on `ja.embedding`, with the same parameter and the same initial values.

    The rows are cast to `dtype` after the lookup, so the table's gradient stays sparse. `attend`
    reads the whole table, so a loss that also calls it needs `strict=False`.

    Attributes:
        num_embeddings: As in Flax. So are `features`, `dtype`, `param_dtype`, `embedding_init` and
            `promote_dtype`.
        padding_idx: A row that gets no gradient. It is initialized and read like any other.
        out_of_range: As in `ja.embedding`. `"pad"` skips -1, and `"wrap"` reads it as Flax does.

    >>> layer = Embed(1000, 8)
    >>> variables = layer.init(jax.random.key(0), [0])
    >>> layer.apply(variables, [[3, 1, 3]]).shape
    (1, 3, 8)
    >>> ja.sparse.grad(lambda v: layer.apply(v, [3, 1, 3]).sum())(variables)
    {'params': {'embedding': RowGrad(shape=(1000, 8), dtype=float32, 2 rows: ...)}}
    """

    padding_idx: int | None = None
    out_of_range: OutOfRange = "raise"

    def __call__(self, inputs: ArrayInput) -> Array:
        """The rows at the ids `inputs`, of shape `inputs.shape + (features,)`."""
        rows = embedding(
            self.embedding, inputs, padding_idx=self.padding_idx, out_of_range=self.out_of_range
        )
        return _promoted(self, rows)


class EmbedBag(nn.Module):
    """A table that is read through `ja.embedding_bag`. It has the same parameter as `Embed`.

    Bags are reduced from the stored table, and the result is cast to `dtype`.

    Attributes:
        num_embeddings: As in `flax.linen.Embed`. So are `features`, `dtype`, `param_dtype`,
            `embedding_init` and `promote_dtype`.
        mode: `"sum"`, `"mean"` or `"max"`.
        include_last_offset: The last offset only ends the last bag.
        padding_idx: An id to skip.
        out_of_range: As in `ja.embedding_bag`.

    >>> layer = EmbedBag(1000, 8, mode="sum")
    >>> variables = layer.init(jax.random.key(0), [[0]])
    >>> layer.apply(variables, [3, 1, 3, 7], offsets=[0, 3]).shape
    (2, 8)
    """

    num_embeddings: int
    features: int
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    embedding_init: Initializer = default_embed_init
    promote_dtype: PromoteDtypeFn = promote_dtype
    mode: Mode = "mean"
    include_last_offset: bool = False
    padding_idx: int | None = None
    out_of_range: OutOfRange = "raise"

    def setup(self) -> None:
        shape = (self.num_embeddings, self.features)
        self.embedding = self.param("embedding", self.embedding_init, shape, self.param_dtype)

    def __call__(
        self,
        inputs: ArrayInput,
        offsets: ArrayInput | None = None,
        *,
        per_sample_weights: ArrayInput | None = None,
    ) -> Array:
        """A row for each bag.

        Args:
            inputs: Ids: a bag along the last of two or more axes, or 1-D with `offsets`.
            offsets: Where each bag starts in `inputs`.
            per_sample_weights: For `"sum"` only, a factor for each id. Cast to the table's dtype,
                or to float32 for a half table.
        """
        pooled = pooled_by_layer(self, self.embedding, inputs, offsets, per_sample_weights)
        return _promoted(self, pooled)


class EmbedTables(nn.Module):
    """The tables of a `ja.TableSet`. The parameter `embeddings` is the dict of its arrays.

    Attributes:
        tables: The `TableSet`.
        out_of_range: As in `TableSet.lookup`.

    >>> tables = ja.TableSet({"item": ja.Table(1000, 8)}, {"clicked": ja.Feature("item", "sum")})
    >>> rows, _ = EmbedTables(tables).init_with_output(jax.random.key(0), {"clicked": [[3, 1]]})
    >>> rows["clicked"].shape
    (1, 8)
    """

    tables: TableSet
    out_of_range: OutOfRange = "raise"

    def setup(self) -> None:
        self.embeddings = self.param("embeddings", self.tables.init)

    def __call__(self, features: FeatureIds) -> dict[str, Array]:
        """As `TableSet.lookup`."""
        return self.tables.lookup(self.embeddings, features, out_of_range=self.out_of_range)

    def concat(self, batch: FeatureIds, features: Sequence[str]) -> Array:
        """As `TableSet.concat`."""
        return self.tables.concat(self.embeddings, batch, features, out_of_range=self.out_of_range)


def _promoted(layer: Embed | EmbedBag, rows: Array) -> Array:
    (result,) = layer.promote_dtype(rows, dtype=layer.dtype, inexact=False)
    assert result is not None
    return result
