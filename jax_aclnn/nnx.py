"""Flax layers whose tables get sparse gradients from `ja.sparse.grad`.

This module needs Flax, so `import jax_aclnn` leaves it out. Write `import jax_aclnn.nnx`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array

from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._ops.embedding import embedding
from jax_aclnn._ops.embedding_bag import Mode, pooled_by_layer
from jax_aclnn._ops.quantized_table import register_with_flax
from jax_aclnn._tables.table_set import FeatureIds, TableSet

__all__ = ["Embed", "EmbedBag", "EmbedTables"]

register_with_flax()  # For a `QuantizedTable` that was made before Flax was imported.


class Embed(nnx.Embed):
    """`flax.nnx.Embed` on `ja.embedding`, with the same parameter and the same initial values.

    The rows are cast to `dtype` after the lookup, so the table's gradient stays sparse. A loss that
    also calls `attend` reads the whole table, and so needs `strict=False`.

    Args:
        num_embeddings: The number of rows.
        features: The width of a row.
        padding_idx: A row that gets no gradient. It is initialized and read like any other.
        out_of_range: As in `ja.embedding`. `"pad"` skips -1, and `"wrap"` reads it as Flax does.
        **options: Those of `flax.nnx.Embed`: `rngs`, `dtype`, `param_dtype`, `embedding_init`,
            `promote_dtype` and `embedding_metadata`.

    >>> layer = Embed(1000, 8, rngs=nnx.Rngs(0))
    >>> layer([[3, 1, 3]]).shape
    (1, 3, 8)

    A step of sparse training:

    >>> optimizer = nnx.Optimizer(layer, ja.optim.adagrad(0.1), wrt=nnx.Param)
    >>> before = layer.embedding[...]
    >>> grads = ja.sparse.grad(lambda layer: layer([3, 1, 3]).sum())(layer)
    >>> _ = optimizer.update(layer, grads)
    >>> jnp.flatnonzero((layer.embedding[...] != before).any(axis=1)).tolist()
    [1, 3]
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        padding_idx: int | None = None,
        out_of_range: OutOfRange = "raise",
        **options: Any,
    ) -> None:
        super().__init__(num_embeddings, features, **options)
        self.padding_idx = padding_idx
        self.out_of_range = out_of_range

    def __call__(self, inputs: ArrayInput, out_sharding: Any = None) -> Array:
        """The rows at the ids `inputs`, of shape `inputs.shape + (features,)`."""
        table = self.embedding[...]
        rows = embedding(
            table, inputs, padding_idx=self.padding_idx, out_of_range=self.out_of_range
        )
        (rows,) = self.promote_dtype((rows,), dtype=self.dtype, inexact=False)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)


class EmbedBag(nnx.Module):
    """A table that is read through `ja.embedding_bag`. It has the same parameter as `Embed`.

    Bags are reduced from the stored table, and the result is cast to `dtype`.

    Args:
        num_embeddings: The number of rows.
        features: The width of a row.
        mode: `"sum"`, `"mean"` or `"max"`.
        include_last_offset: The last offset only ends the last bag.
        padding_idx: An id to skip.
        out_of_range: As in `ja.embedding_bag`.
        **options: Those of `flax.nnx.Embed`: `rngs`, `dtype`, `param_dtype`, `embedding_init`,
            `promote_dtype` and `embedding_metadata`.

    >>> layer = EmbedBag(1000, 8, mode="sum", rngs=nnx.Rngs(0))
    >>> layer([3, 1, 3, 7], offsets=[0, 3]).shape
    (2, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        out_of_range: OutOfRange = "raise",
        **options: Any,
    ) -> None:
        plain = nnx.Embed(num_embeddings, features, **options)
        self.embedding = plain.embedding
        self.num_embeddings = num_embeddings
        self.features = features
        self.dtype = plain.dtype
        self.param_dtype = plain.param_dtype
        self.promote_dtype = plain.promote_dtype
        self.mode = mode
        self.include_last_offset = include_last_offset
        self.padding_idx = padding_idx
        self.out_of_range = out_of_range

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
        pooled = pooled_by_layer(self, self.embedding[...], inputs, offsets, per_sample_weights)
        return self.promote_dtype((pooled,), dtype=self.dtype, inexact=False)[0]


class EmbedTables(nnx.Module):
    """The tables of a `ja.TableSet`. `embeddings` has a parameter for each of its arrays.

    Args:
        tables: The `TableSet`.
        out_of_range: As in `TableSet.lookup`.
        rngs: The source of the initial values.

    >>> tables = ja.TableSet({"item": ja.Table(1000, 8)}, {"clicked": ja.Feature("item", "sum")})
    >>> EmbedTables(tables, rngs=nnx.Rngs(0))({"clicked": [[3, 1], [3, 7]]})["clicked"].shape
    (2, 8)
    """

    def __init__(
        self, tables: TableSet, *, out_of_range: OutOfRange = "raise", rngs: nnx.Rngs
    ) -> None:
        self.tables = tables
        self.out_of_range = out_of_range
        arrays = tables.init(rngs.params())
        self.embeddings = nnx.Dict({name: nnx.Param(x) for name, x in arrays.items()})

    def __call__(self, features: FeatureIds) -> dict[str, Array]:
        """As `TableSet.lookup`."""
        return self.tables.lookup(self._arrays(), features, out_of_range=self.out_of_range)

    def concat(self, batch: FeatureIds, features: Sequence[str]) -> Array:
        """As `TableSet.concat`."""
        return self.tables.concat(self._arrays(), batch, features, out_of_range=self.out_of_range)

    def _arrays(self) -> dict[str, Any]:
        # `nnx.update` adds the arrays of another set as they are, and the lookup then refuses them.
        return {
            name: x.get_value() if isinstance(x, nnx.Variable) else x
            for name, x in self.embeddings.items()
        }
