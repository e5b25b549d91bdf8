"""Small training runs, and the script that stores them with the installed release.

    cd tests && python -m compatibility.checkpoints NEW_FOLDER

Stored files stand for users' checkpoints, so they are never written again. A later release that
stores something new adds a folder. Each folder is named for the commit that wrote it.
"""

import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_aclnn as ja

PLAIN = ["sgd", "adagrad", "rowwise_adagrad", "lazy_adam"]
COMPOSED = {
    "weight_decay": lambda: ja.optim.lazy_adam(0.25, weight_decay=0.125),
    "lazy": lambda: ja.optim.lazy(optax.sgd(0.125, momentum=0.5)),
    "apply_if_finite": lambda: ja.optim.apply_if_finite(optimizer("rowwise_adagrad"), 3),
    "clipped": lambda: optax.chain(ja.optim.clip_by_global_norm(1.0), optimizer("adagrad")),
    # This stores the settings whose defaults are Python numbers, so those must stay the same ones.
    **{
        f"injected_{name}": lambda name=name: optax.inject_hyperparams(
            getattr(ja.optim, name), hyperparam_dtype="float32"
        )(0.125)
        for name in PLAIN
    },
}
# What each folder holds.
OPTIMIZERS = {"05de0ce": PLAIN, "27fc843": [*PLAIN, *COMPOSED]}
LAYERS = {"05de0ce": ["Embed", "EmbedBag"], "27fc843": ["Embed", "EmbedBag", "EmbedTables"]}
LATEST = "27fc843"

# The last batch names a row that is new, and rows whose state comes from each earlier step.
*EARLIER, LAST = np.array([[[0, 1], [1, 2]], [[2, 3], [3, 3]], [[0, 2], [4, 3]]], np.int32)
TABLE = np.linspace(-1, 2, 18, dtype=np.float32).reshape(6, 3)


def optimizer(name):
    if name in COMPOSED:
        return COMPOSED[name]()
    # The rate follows a schedule, so that even SGD needs its stored count.
    return getattr(ja.optim, name)(lambda count: 0.25 / (1 + count))


def new_run(name):
    params = {"float32": TABLE, "bfloat16": TABLE.astype(jnp.bfloat16), "bias": TABLE[0]}
    return {"params": params, "state": optimizer(name).init(params)}


@jax.jit(static_argnums=0)
def step(name, run, ids):
    def loss(params):
        half = ja.embedding(params["bfloat16"], ids).astype(np.float32)
        return jnp.sum((ja.embedding(params["float32"], ids) - params["bias"]) ** 2 + half**2)

    grads = ja.sparse.grad(loss)(run["params"])
    # The first release's programs did not pass the parameters.
    params = [run["params"]] if name in COMPOSED else []
    updates, state = optimizer(name).update(grads, run["state"], *params)
    return {"params": ja.optim.apply_updates(run["params"], updates), "state": state}


def table_set(format=1):
    """By default with the keys that the stored arrays have."""
    tables = {"item": ja.Table(*TABLE.shape), "tag": ja.Table(5, 3)}
    features = {"clicked": ja.Feature("item", "sqrtn"), "tags": ja.Feature("tag", None)}
    return ja.TableSet(tables, features, row_multiple=4, format=format)


def new_layer(name, format=1):
    """A layer and its optimizer. Flax is imported late, as it may not load with a newer JAX."""
    from flax import nnx

    import jax_aclnn.nnx

    if name == "EmbedTables":
        layer = jax_aclnn.nnx.EmbedTables(table_set(format), rngs=nnx.Rngs(0))
    else:
        options = {"padding_idx": 1, "embedding_init": lambda *_: jnp.array(TABLE)}
        layer = getattr(jax_aclnn.nnx, name)(*TABLE.shape, **options, rngs=nnx.Rngs(0))
    rule = optimizer("lazy_adam" if name == "Embed" else "rowwise_adagrad")
    return nnx.Dict(layer=layer, optimizer=nnx.Optimizer(layer, rule, wrt=nnx.Param))


def step_layer(run, ids):
    from flax import nnx

    def loss(layer):
        inputs = {"clicked": ids, "tags": ids} if hasattr(layer, "tables") else ids
        return sum(jnp.sum(rows**2) for rows in jax.tree.leaves(layer(inputs)))

    @nnx.jit
    def step(run, ids):
        run.optimizer.update(run.layer, ja.sparse.grad(loss)(run.layer))

    step(run, ids)


def equinox_layers(weight):
    import jax_aclnn.equinox

    return {
        "Embedding": jax_aclnn.equinox.Embedding(weight=weight, padding_idx=1),
        "EmbeddingBag": jax_aclnn.equinox.EmbeddingBag(weight=weight, mode="sum", padding_idx=1),
    }


def linen_layers():
    import jax_aclnn.linen

    options = {"padding_idx": 1, "embedding_init": lambda *_: jnp.array(TABLE)}
    return {
        "Embed": jax_aclnn.linen.Embed(*TABLE.shape, **options),
        "EmbedBag": jax_aclnn.linen.EmbedBag(*TABLE.shape, mode="sum", **options),
    }


def write_objects(folder):
    """All that is not part of a training run."""
    import equinox as eqx

    def store(name, tree):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(tree)))

    tables = table_set()
    params = tables.pack({"item": TABLE, "tag": -TABLE[:5]})
    batch = {"clicked": ja.Ragged(np.int32([5, 0, 2]), np.int32([0, 1, 3])), "tags": LAST}
    store("tables", {"tables": tables, "params": params, "batch": batch})
    store("quantized", {bits: ja.quantize(TABLE.reshape(3, 6), bits) for bits in (8, 4)})
    store("equinox", equinox_layers(TABLE))
    eqx.tree_serialise_leaves(folder / "equinox.eqx", equinox_layers(TABLE))
    variables = {name: each.init(jax.random.key(0), LAST) for name, each in linen_layers().items()}
    (folder / "linen.msgpack").write_bytes(flax.serialization.to_bytes(variables))


def by_path(tree):
    """The leaves as plain arrays that hold them exactly, so that reading them needs only NumPy."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(x).astype(float) for path, x in leaves}


def write(folder):
    import orbax.checkpoint as ocp
    from flax import nnx

    runs, states, layers, following = {}, {}, {}, {}
    for name in OPTIMIZERS[LATEST]:
        runs[name] = new_run(name)
        for ids in EARLIER:
            runs[name] = step(name, runs[name], ids)
        following[name] = by_path(step(name, runs[name], LAST))
    for name in LAYERS[LATEST]:
        run = new_layer(name)
        for ids in EARLIER:
            step_layer(run, ids)
        states[name], layers[name] = nnx.clone(nnx.state(run)), nnx.clone(run.layer)
        step_layer(run, LAST)
        following[name] = by_path(nnx.to_pure_dict(nnx.state(run)))

    folder.mkdir()
    write_objects(folder)
    # Pickles of JAX's own arrays would test JAX's private names, and not ours.
    runs, states, layers = jax.device_get((runs, states, layers))
    pure = {name: nnx.to_pure_dict(state) for name, state in states.items()}
    (folder / "layer_objects.pickle").write_bytes(pickle.dumps(layers))
    for kind, tree in {"optimizers": runs, "layers": pure}.items():
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(tree))
        (folder / f"{kind}.msgpack").write_bytes(flax.serialization.to_bytes(tree))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"{kind}.orbax", tree)
    for marker in folder.glob("*.orbax/commit_success.txt"):
        marker.write_text("")  # It names the folder, and Orbax asks only whether it exists.
    flat = {name + path: x for name, leaves in following.items() for path, x in leaves.items()}
    np.savez_compressed(folder / "next_step.npz", **flat)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
