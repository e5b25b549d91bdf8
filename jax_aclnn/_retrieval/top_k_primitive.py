"""The primitive of `top_k_rows`. `cpp/args/top_k.h` describes its operands."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_aclnn._backends import backend
from jax_aclnn._core.arrays import MeshAxes, reshaped_from, vary_alike
from jax_aclnn._core.partition import INDEXED, Plan, Result, Signature
from jax_aclnn._core.primitive import Batch, Dispatch, Operands, Params, Primitive, Tangents, jvp_of
from jax_aclnn._core.site import Site
from jax_aclnn._ops.embedding import embedding
from jax_aclnn._ops.quantized_table import QuantizedTable, decoded

# The portable form holds about this many scores, or values of the table, at a time.
_CHUNK_VALUES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Search(Operands):
    table: Array
    queries: Array
    window: Array
    bias: Array | None = None
    excluded: Array | None = None
    offsets: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchParams(Params):
    k: int
    bits: int
    bias_by_id: bool

    def attributes(self) -> dict[str, int | str]:
        return {"bits": self.bits, "bias_by_id": self.bias_by_id}


class TopK(Primitive[Search, SearchParams]):
    name = "top_k"
    operands = Search
    multiple_results = True

    def signature(self, x: Search, p: SearchParams) -> Signature:
        own = ("query" if x.offsets is None else None, None)
        operands = {
            "table": (INDEXED, None),
            "queries": own,
            "window": (None,),
            "bias": (None if p.bias_by_id else INDEXED,),
            "excluded": own if x.offsets is None else (None,),
            "offsets": (None,),
        }
        kinds = {"scores": np.dtype("float32"), "ids": np.dtype("int32")}
        shape = x.queries.shape[0], p.k
        return Signature(operands, [Result(name, shape, kinds[name], own) for name in kinds])

    def portable(self, x: Search, p: SearchParams) -> list[Array]:
        (count, width), rows = x.queries.shape, x.table.shape[0]
        size = jax.core.min_dim(rows, max(_CHUNK_VALUES // _at_least(width, count), p.k))
        exclusions = _exclusions(x)

        def with_chunk(number: Array, best: Sequence[Array]) -> list[Array]:
            # The last chunk starts early, and leaves out the rows that it repeats.
            start = jnp.minimum(number * size, rows - size)
            places = start + lax.iota("int32", size)
            ids, chunk = places - x.window[0], lax.dynamic_slice_in_dim(x.table, start, size)
            values = decoded(chunk, p.bits) if p.bits else chunk.astype("float32")
            scores = jnp.matmul(x.queries, values.T, precision="highest")
            if x.bias is not None:
                scores += x.bias.at[ids if p.bias_by_id else places].get(mode="clip")[None]
            counts = (places >= number * size) & (ids >= 0) & (ids < x.window[1])
            scores = jnp.where(scores == 0, 0, scores)  # top_k would rank -0 below 0.
            ranks = jnp.where(counts[None] & ~jnp.isnan(scores), scores, -np.inf)
            if exclusions:
                owners, excluded = exclusions
                columns = jnp.where(excluded < ids[0], size, excluded - ids[0])
                ranks = ranks.at[owners, columns].set(-np.inf, mode="drop")
            # Of equal ranks, top_k takes the first, and the earlier rows come first.
            ranks, order = lax.top_k(jnp.concatenate([best[0], ranks], 1), p.k)
            earlier = jnp.take_along_axis(best[1], order, 1, mode="clip")
            return [ranks, jnp.where(order < p.k, earlier, order - p.k + ids[0])]

        best = [jnp.full((count, p.k), -np.inf, "float32"), jnp.full((count, p.k), -1, "int32")]
        best = vary_alike([*best, x.table])[:2]
        if rows != 0:
            begin, end = (jnp.clip(row, 0, rows) for row in (x.window[0], x.window.sum(dtype="i4")))
            last = jnp.where(begin < end, (end - 1) // size + 1, 0)
            best = lax.fori_loop(begin // size, last, with_chunk, best)
        return [best[0], jnp.where(best[0] > -np.inf, best[1], -1)]

    def jvp(self, x: Search, dx: Tangents, p: SearchParams) -> tuple[list[Array], list]:
        scores, ids = self(x, p)
        places = jnp.where(ids < 0, -1, ids + x.window[0])

        def chosen_scores(own: Search) -> Array:
            table = QuantizedTable(own.table, p.bits) if p.bits else own.table
            rows = embedding(table, places, out_of_range="ignore").astype("float32")
            total = (rows * own.queries[:, None]).sum(-1)
            if own.bias is not None:
                total += embedding(own.bias, ids if p.bias_by_id else places, out_of_range="ignore")
            return total

        with backend(p.backend.name):
            return [scores, ids], [jvp_of(chosen_scores, x, dx)[1], None]

    def batch(self, batch: Batch[Search], x: Search, p: SearchParams) -> tuple[list[Array], int]:
        if x.offsets is not None or any(map(batch.maps, ("table", "window", "bias"))):
            return self.one_by_one(batch, x, p)
        shape = batch.stacked("queries").shape[:2]
        stacked = {name: batch.stacked(name) for name in ("queries", "excluded")}
        flat = jax.tree.map(lambda a: reshaped_from(a, 0, (math.prod(shape), a.shape[2])), stacked)
        return [reshaped_from(a, 0, (*shape, p.k)) for a in self(x.but(**flat), p)], 0

    def on_shard(self, plan: Plan, run: Dispatch, x: Search, p: SearchParams) -> list[Array]:
        axes = plan.axes_of(INDEXED)
        return [*map(plan.own_part, _over_shards(axes, run, x, p))] if axes else run(self, x, p)

    def lower(self, site: Site, x: Search, p: SearchParams) -> list[Array]:
        axes = site.mesh.auto_axes
        is_automatic = site.automatic and not (site.explicit_axes or site.manual_axes)
        if not is_automatic or x.table.shape[0] % site.mesh.size or 0 in x.queries.shape:
            return super().lower(site, x, p)
        # XLA would gather a table that it had sharded. If the table is whole on each device, this
        # only divides the work.
        names, arrays = x.flatten()
        operands = self.signature(x, p).operands
        specs = [PartitionSpec(axes if INDEXED in operands[name] else None) for name in names]

        def on_shard(shards: Sequence[Array]) -> list[Array]:
            own = dataclasses.replace(site.on_shard(), manual_axes=axes, automatic=False)
            return _over_shards(
                axes, lambda op, *args: op.lower(own, *args), x.unflatten(names, shards), p
            )

        return jax.shard_map(
            on_shard, mesh=site.mesh, in_specs=(specs,), out_specs=PartitionSpec(), check_vma=False
        )(arrays)


top_k_p = TopK()


def _over_shards(axes: MeshAxes, run: Dispatch, x: Search, p: SearchParams) -> list[Array]:
    """Searches this device's rows, and merges the candidates of all the devices."""
    window = x.window.at[0].add(-lax.axis_index(axes) * x.table.shape[0])
    found = run(top_k_p, x.but(window=window), p)
    scores, ids = (lax.all_gather(each, axes, axis=1, tiled=True) for each in found)
    # As an unsigned number, the id -1 comes last.
    _, _, scores, ids = lax.sort((-scores, ids.astype("uint32"), scores, ids), 1, num_keys=2)
    return [scores[:, : p.k], ids[:, : p.k]]


def _at_least(*sizes: int) -> int:
    """The largest of the sizes that are not symbolic, and at least 1."""
    return max([1, *(size for size in sizes if isinstance(size, int))])


def _exclusions(x: Search) -> tuple[Array, Array] | None:
    """The query of each excluded id, and the id."""
    if x.excluded is None or x.excluded.size == 0:
        return None
    places = lax.broadcasted_iota("int32", x.excluded.shape, 0)
    owners = places if x.offsets is None else jnp.searchsorted(x.offsets[1:], places, "right")
    return owners, x.excluded
