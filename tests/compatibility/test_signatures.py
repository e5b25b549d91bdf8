"""The released public names. A later release may add names, and arguments that have defaults.

The optimizers' settings that default to None were released with a 0, which means the same.
"""

import importlib
import inspect
import tomllib
from inspect import Parameter
from pathlib import Path

import jax.numpy as jnp
import pytest

import jax_aclnn as ja

# As commit 05de0ce had them.
FIRST = {
    "backend": "name",
    "embedding": "weight, indices, *, padding_idx=None, out_of_range='raise'",
    "embedding_bag": (
        "weight, indices, offsets=None, *, mode='mean', per_sample_weights=None, "
        "include_last_offset=False, padding_idx=None, out_of_range='raise'"
    ),
    "gather": "x, dim, index, *, out_of_range='raise'",
    "index_add": "x, dim, index, source, *, alpha=1, out_of_range='raise'",
    "info": "",
    "lerp": "start, end, weight",
    "lerp_inplace": "start, end, weight",
    "scatter_add": "x, dim, index, src, *, out_of_range='raise'",
    "split": "x, split_size, dim=0",
    "sparse.grad": "fun, argnums=0, has_aux=False",
    "sparse.value_and_grad": "fun, argnums=0, has_aux=False",
    "sparse.RowGrad.coalesce": "self",
    "sparse.RowGrad.to_dense": "self",
    "optim.adagrad": "learning_rate, *, initial_accumulator_value=0.0, eps=1e-10",
    "optim.apply_updates": "params, updates",
    "optim.clip_by_global_norm": "max_norm",
    "optim.lazy_adam": "learning_rate, *, b1=0.9, b2=0.999, eps=1e-8",
    "optim.rowwise_adagrad": "learning_rate, *, eps=1e-8",
    "optim.sgd": "learning_rate",
    "nnx.Embed.__init__": (
        "self, num_embeddings, features, *, padding_idx=None, out_of_range='raise', **options"
    ),
    "nnx.Embed.__call__": "self, inputs, out_sharding=None",
    "nnx.Embed.attend": "self, query",
    "nnx.EmbedBag.__init__": (
        "self, num_embeddings, features, *, mode='mean', include_last_offset=False, "
        "padding_idx=None, out_of_range='raise', **options"
    ),
    "nnx.EmbedBag.__call__": "self, inputs, offsets=None, *, per_sample_weights=None",
}
# The names that commit 27fc843 had added, and those that had gained arguments.
SECOND = {
    "aggregate": (
        "x, senders, receivers, num_nodes, *, weights=None, reduce='sum', out_of_range='raise'"
    ),
    "index_copy": "x, dim, index, source, *, out_of_range='raise'",
    "index_select": "x, dim, index, *, out_of_range='raise'",
    "scatter": "x, dim, index, src, *, out_of_range='raise'",
    "scatter_reduce": "x, dim, index, src, reduce, *, include_self=True, out_of_range='raise'",
    "segment_reduce": "data, segment_ids, num_segments, reduce='sum', *, out_of_range='raise'",
    "segment_softmax": "logits, segment_ids, num_segments, *, out_of_range='raise'",
    "Feature": "table, mode='mean'",
    "Ragged": "ids, offsets, weights=None",
    "Table": "rows, width, dtype='float32'",
    "TableSet": "tables, features, *, row_multiple=1",
    "TableSet.init": "self, key",
    "TableSet.lookup": "self, params, features, *, out_of_range='raise'",
    "TableSet.pack": "self, tables",
    "TableSet.unpack": "self, params",
    "quantize": "table, bits=8",
    "QuantizedTable.dequantize": "self",
    "QuantizedTable.from_packed": "data, bits",
    "nnx.EmbedTables.__init__": "self, tables, *, out_of_range='raise', rngs",
    "nnx.EmbedTables.__call__": "self, features",
    "QuantizedTable": "data, bits",
    "sparse.grad": "fun, argnums=0, has_aux=False, *, strict=True",
    "sparse.value_and_grad": "fun, argnums=0, has_aux=False, *, strict=True",
    "sparse.all_finite": "tree",
    "sparse.global_norm": "tree",
    "sparse.pmean": "tree, axis_name",
    "sparse.psum": "tree, axis_name",
    "sparse.sum": "tree",
    "sparse.RowGrad.astype": "self, dtype",
    "sparse.RowGrad.from_rows": "indices, values, shape",
    "optim.adagrad": (
        "learning_rate, *, initial_accumulator_value=0.0, eps=1e-10, weight_decay=None"
    ),
    "optim.apply_if_finite": "optimizer, max_consecutive_errors",
    "optim.apply_updates": "params, updates, *, key=None",
    "optim.lazy": "transformation",
    "optim.lazy_adam": "learning_rate, *, b1=0.9, b2=0.999, eps=1e-8, weight_decay=None",
    "optim.rowwise_adagrad": (
        "learning_rate, *, eps=1e-8, initial_accumulator_value=None, weight_decay=None"
    ),
    "optim.sgd": "learning_rate, *, weight_decay=None",
    "equinox.Embedding.__init__": (
        "self, num_embeddings=None, embedding_size=None, weight=None, dtype=None, *, key=None, "
        "padding_idx=None, out_of_range='raise'"
    ),
    "equinox.Embedding.__call__": "self, x, *, key=None",
    "equinox.EmbeddingBag.__init__": (
        "self, num_embeddings=None, embedding_size=None, weight=None, dtype=None, *, key=None, "
        "mode='mean', include_last_offset=False, padding_idx=None, out_of_range='raise'"
    ),
    "equinox.EmbeddingBag.__call__": "self, x, offsets=None, *, per_sample_weights=None, key=None",
    "linen.Embed.__call__": "self, inputs",
    "linen.Embed.attend": "self, query",
    "linen.EmbedBag.__call__": "self, inputs, offsets=None, *, per_sample_weights=None",
}
# Those that version 0.2.0 added or extended.
THIRD = {
    "Feature": "table, mode='mean', *, out_of_range=None",
    "Table": "rows, width, dtype='float32', *, group=None",
    "Ragged.from_lists": "column, *, size=None, weights=None, shards=None, keys=False",
    "Ragged.with_ids": "self, ids",
    "TableSet.check": "self, batch, *, out_of_range='raise'",
    "TableSet.concat": "self, params, batch, features, *, out_of_range='raise'",
    "TableSet.from_json": "text",
    "TableSet.init_rows": "self, key, ids",
    "TableSet.migrate": "self, tree, old, *, like, renamed=None",
    "TableSet.select": "self, *features",
    "TableSet.to_json": "self",
    "TableSet.view": "self, params, table",
    "HostTables": "tables, optimizer, params, state=None, *, to=None, out_of_range='raise'",
    "HostTables.lookup": "self, batch",
    "HostTables.reset_rows": "self, key, ids",
    "HostTables.update": "self, batch, row_gradients",
    "KeyMap": "capacity, *, evict=None, admit=1.0",
    "KeyMap.find": "self, state, keys",
    "KeyMap.init": "self",
    "KeyMap.insert": "self, state, keys",
    "KeyMap.keys": "self, state",
    "KeyMap.migrate": "self, state, old",
    "KeyMap.stats": "self, state",
    "keys.combine": "*keys",
    "keys.encode": "column",
    "keys.from_ids": "ids",
    "keys.hash": "keys, rows, *, seed=0",
    "top_k_rows": "table, queries, k, *, bias=None, exclude=None",
    "sampled_softmax_loss": "table, queries, labels, sampled, *, bias=None, log_q=None",
    "optim.ftrl": (
        "learning_rate, *, learning_rate_power=-0.5, initial_accumulator_value=0.1, l1=0, l2=0, "
        "beta=0"
    ),
    "optim.reset_rows": "optimizer, params, state, rows",
    "optim.rowwise_adam": "learning_rate, *, b1=0.9, b2=0.999, eps=1e-8, weight_decay=None",
    "equinox.EmbedTables.__init__": "self, tables, *, out_of_range='raise', key",
    "equinox.EmbedTables.__call__": "self, features, *, key=None",
    "equinox.EmbedTables.concat": "self, batch, features",
    "linen.EmbedTables.__call__": "self, features",
    "linen.EmbedTables.concat": "self, batch, features",
    "nnx.EmbedTables.concat": "self, batch, features",
}
RELEASED = [*FIRST.items(), *SECOND.items(), *THIRD.items()]
# The fields that each Linen layer has after those of Flax's own Embed.
LINEN_FIELDS = {
    "Embed": {"padding_idx": None, "out_of_range": "raise"},
    "EmbedBag": {
        "mode": "mean",
        "include_last_offset": False,
        "padding_idx": None,
        "out_of_range": "raise",
    },
}
LIBRARIES = {"nnx": "flax.nnx", "linen": "flax.linen", "equinox": "equinox"}


def with_parameters(text):
    return eval(f"lambda {text}: None")


def still_takes(function, released):
    """Whether `function` has the parameters `released`, and beside them only optional ones."""
    old, new = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (with_parameters(released), function)
    )
    positional = [p for p in old if p[1] <= Parameter.POSITIONAL_OR_KEYWORD]
    return (
        new[: len(positional)] == positional
        and [p for p in new if p in old] == old
        and all(
            p in old or p[2] is not Parameter.empty or p[1] is Parameter.VAR_KEYWORD for p in new
        )
    )


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        ("a, b=1, *, c=2", True),
        ("a, b=1, d=0, *, e=0, c=2", True),
        ("a, b=1", False),
        ("x, b=1, *, c=2", False),
        ("a, d=0, b=1, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, /, b=1, *, c=2", False),
        ("a, b=1, *, c=3", False),
        ("a, b=1, *, c=2, d", False),
    ],
)
def test_which_changes_are_allowed(later, allowed):
    assert still_takes(with_parameters(later), "a, b=1, *, c=2") == allowed


def public(path):
    """The object of that name, which its module must export."""
    found, names = ja, path.split(".")
    if names[0] in LIBRARIES:
        pytest.importorskip(LIBRARIES[names[0]], exc_type=ImportError)
        found = importlib.import_module(f"jax_aclnn.{names.pop(0)}")
    for name in names:
        assert not inspect.ismodule(found) or name in found.__all__
        found = getattr(found, name)
    return found


@pytest.mark.parametrize(("path", "released"), RELEASED, ids=[path for path, _ in RELEASED])
def test_signature(path, released):
    assert still_takes(public(path), released), inspect.signature(public(path))


@pytest.mark.parametrize("name", LINEN_FIELDS)
def test_the_fields_of_a_linen_layer(name):
    def fields(layer):
        parameters = inspect.signature(layer).parameters.values()
        return [(p.name, p.default) for p in parameters if p.name not in ("parent", "name")]

    now = fields(public(f"linen.{name}"))
    released = [*fields(importlib.import_module("flax.linen").Embed), *LINEN_FIELDS[name].items()]
    assert now[: len(released)] == released
    assert all(default is not Parameter.empty for _, default in now[len(released) :])


@pytest.mark.parametrize(
    "name", ["sgd", "adagrad", "rowwise_adagrad", "lazy_adam", "clip_by_global_norm"]
)
def test_an_optimizer_is_a_pair_of_init_and_update(name):
    init, update = optimizer = getattr(ja.optim, name)(0.1)
    assert (optimizer.init, optimizer.update) == (init, update)
    assert still_takes(init, "params")
    assert still_takes(update, "updates, state, params=None")


def test_the_attributes_of_a_row_grad():
    gradient = ja.sparse.grad(lambda table: ja.embedding(table, [2]).sum())(jnp.zeros((3, 1)))
    assert isinstance(gradient, ja.sparse.RowGrad)
    assert (gradient.shape, gradient.dtype) == ((3, 1), "float32")
    assert (gradient.indices.tolist(), gradient.values.tolist()) == ([2], [[1]])
    operators = ["add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg"]
    assert {f"__{name}__" for name in operators} <= set(dir(gradient))


def test_the_keys_of_info():
    info = ja.info()
    assert set(info) >= {"jax", "jaxlib", "backend", "simd", "simd_available", "huge_pages"}
    assert set(info["ascend"]) >= {"status", "why"}
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert info["jax_aclnn"] == ja.__version__ == project["project"]["version"]
