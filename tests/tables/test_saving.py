"""A changed set refuses old arrays, and the manual's recipe keeps the last good checkpoint."""

import os
import pickle
import signal

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, assert_equal, refused
from processes import finish, start

from .recipe import open_manager, resume, save

BATCH = {"f": [0]}


def table_set(**rows):
    return ja.TableSet({name: ja.Table(n, 2) for name, n in rows.items()}, {"f": ja.Feature("b")})


OLD = table_set(a=2, b=3)
# The array has the same shape in all of these.
each_change = pytest.mark.parametrize(
    "new", [table_set(z=2, b=3), table_set(a=3, b=2)], ids=["renamed", "resized"]
)


def params_of(tables, seed=0):
    return tables.init(jax.random.key(seed))


@each_change
def test_orbax_and_flax_refuse_the_arrays_of_another_set(new, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "arrays", params_of(OLD))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match=new.key_of("b")):
            checkpointer.restore(tmp_path / "arrays", params_of(new))
    with pytest.raises(ValueError, match=new.key_of("b")):
        flax.serialization.from_bytes(params_of(new), flax.serialization.to_bytes(params_of(OLD)))


@each_change
def test_every_use_refuses_the_arrays_of_another_set(new):
    params = pickle.loads(pickle.dumps(params_of(OLD)))
    for op, use in {
        "TableSet.lookup": lambda: new.lookup(params, BATCH),
        "TableSet.concat": lambda: new.concat(params, BATCH, ["f"]),
        "TableSet.unpack": lambda: new.unpack(params),
        "TableSet.view": lambda: new.view(params, "b"),
        "HostTables": lambda: ja.HostTables(new, ja.optim.sgd(1.0), params),
    }.items():
        with refused(op, "made for other tables.*migrate"):
            use()


@each_change
@pytest.mark.parametrize("library", ["flax.nnx", "flax.linen", "equinox"])
def test_a_layer_refuses_the_arrays_of_another_set(new, library):
    lib, params = pytest.importorskip(library, exc_type=ImportError), params_of(OLD)
    layer = pytest.importorskip(f"jax_aclnn.{library.removeprefix('flax.')}").EmbedTables
    with pytest.raises(Exception, match=f"{OLD.key_of('b')}|{new.key_of('b')}"):
        if library == "flax.nnx":
            lib.update(model := layer(new, rngs=lib.Rngs(0)), {"embeddings": params})
            model(BATCH)
        elif library == "flax.linen":
            layer(new).apply({"params": {"embeddings": params}}, BATCH)
        else:
            lib.tree_at(lambda x: x.embeddings, layer(new, key=jax.random.key(0)), params)(BATCH)


def test_sets_with_the_same_tables_share_their_arrays():
    other = ja.TableSet(dict(reversed(OLD.tables.items())), {"g": ja.Feature("b", "sum")})
    assert_equal(
        other.lookup(params_of(OLD), {"g": [0]})["g"], params_of(OLD)[OLD.key_of("b")][2:3]
    )


def test_the_last_checkpoint_outlives_failed_steps(tmp_path):
    @jax.jit(donate_argnums=0)
    def failing(params, ids):
        ones = jax.lax.fori_loop(0, 20, lambda _, x: x @ x, jax.numpy.eye(300))
        rows = OLD.lookup(params, {"f": ids * ones[0, 0].astype("int32")})["f"]
        return jax.tree.map(lambda x: x + rows, params)

    with open_manager(tmp_path) as manager:
        save(manager, 1, OLD, params_of(OLD, 1))
        for number in (2, 3, 4):
            with pytest.raises(RUN_TIME_ERRORS, match="99"):
                save(manager, number, OLD, failing(params_of(OLD), np.int32([99])))
    with open_manager(tmp_path) as manager:
        assert_equal(resume(manager, OLD, params_of), params_of(OLD, 1))


def save_until_killed(folder):
    """Dies when the arrays of a changed set are on disk, and nothing else is yet final."""
    manager, new = open_manager(folder), table_set(z=2, b=3)
    save(manager, 1, OLD, params_of(OLD, 1))
    finalize = ocp.StandardCheckpointHandler.finalize

    def finalize_and_die(*args):
        finalize(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    ocp.StandardCheckpointHandler.finalize = finalize_and_die
    save(manager, 2, new, params_of(new, 2))


def test_the_last_checkpoint_outlives_a_kill(tmp_path):
    code = f"import {__name__} as test; test.save_until_killed({str(tmp_path)!r})"
    finish(start("-c", code), status=-signal.SIGKILL)
    assert any(name.startswith("2.") for name in os.listdir(tmp_path))
    with open_manager(tmp_path) as manager:
        assert_equal(resume(manager, OLD, params_of), params_of(OLD, 1))
        save(manager, 2, OLD, params_of(OLD, 3))
        assert_equal(resume(manager, OLD, params_of), params_of(OLD, 3))


def test_resuming_an_unchanged_set_makes_no_other_arrays(tmp_path):
    def only_traced(tables):
        params = params_of(tables)
        assert all(isinstance(x, jax.core.Tracer) for x in params.values())
        return params

    with open_manager(tmp_path) as manager:
        save(manager, 1, OLD, params_of(OLD, 1))
        assert_equal(resume(manager, OLD, only_traced), params_of(OLD, 1))


def test_the_recipe_starts_afresh_and_never_skips_a_save_in_silence(tmp_path):
    manager = open_manager(tmp_path)
    assert_equal(resume(manager, OLD, params_of), params_of(OLD))
    save(manager, 5, OLD, params_of(OLD))
    with pytest.raises(ValueError, match="Nothing was saved"):
        save(manager, 1, OLD, params_of(OLD))
