"""A plugin for pytest that makes a second CPU client the default, and the tests that need that.

JAX then places and moves arrays as it does beside an accelerator. `test_host_tables.py` runs this.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src import xla_bridge  # noqa: TID251

import jax_aclnn as ja
from jax_aclnn._tables import row_copies
from processes import TESTS

xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client, priority=999)

OLD = ja.TableSet({"a": ja.Table(300, 4), "b": ja.Table(7, 4)}, {})


@pytest.fixture
def cpu():
    device = jax.devices("cpu")[0]
    assert device.client is not jax.devices()[0].client
    return device


def devices_of(tree):
    return {device for x in jax.tree.leaves(tree) for device in x.devices()}


def accelerator_programs():
    return len(jax.devices()[0].client.live_executables())


def test_a_key_map_is_made_and_migrated_with_no_work_on_the_accelerator(cpu):
    small, large, before = ja.KeyMap(31), ja.KeyMap(47), accelerator_programs()
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        empty = small.init()
        assert jax.eval_shape(small.init)["keys"].shape == (31, 2)
    with jax.default_device(cpu):
        state = small.insert(empty, keys := ja.keys.encode([5, 9]))[2]
    on_host = jax.tree.map(np.asarray, state)
    grown = [large.migrate(x, small) for x in (state, on_host, jax.device_put(on_host))]
    assert accelerator_programs() == before and devices_of([empty, grown]) == {cpu}
    assert all(large.find(x, keys).tolist() == [0, 1] for x in grown)


def test_migrating_leaves_uncommitted_arrays_on_the_host(cpu):
    """One group keeps its state, one shares that count, and one restarts from its weights."""
    groups = {"a": "kept", "b": "restarted", "c": "shares"}
    old = ja.TableSet({name: ja.Table(5, 4) for name in groups}, {})
    new = ja.TableSet({name: ja.Table(6, 4, group=group) for name, group in groups.items()}, {})
    adam = ja.optim.lazy_adam(0.1)
    parts = {"kept": adam, "shares": adam, "restarted": ja.optim.ftrl(0.1)}
    with jax.default_device(cpu):
        before, after = old.init(jax.random.key(0)), new.init(jax.random.key(1))
        tree = before, optax.partition({"default": adam}, old.labels).init(before)
        like = after, optax.partition(parts, new.labels).init(after)
    with jax.transfer_guard_device_to_device("disallow"):
        migrated = new.migrate(tree, old, like=like)
    assert devices_of(migrated) == {cpu}
    assert np.array_equal(new.unpack(migrated[0])["b"][:5], old.unpack(before)["b"])


def test_migrating_from_the_accelerator_fetches_a_few_rows_at_a_time(cpu, monkeypatch):
    new = ja.TableSet({**OLD.tables, "b": ja.Table(9, 4)}, {})
    params, sizes, fetch = OLD.init(jax.random.key(0)), [], np.asarray
    with jax.default_device(cpu):
        like = new.init(jax.random.key(1))

    def noting(x, *args, **options):
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            sizes.append(x.nbytes)
        return fetch(x, *args, **options)

    with monkeypatch.context() as patch, jax.transfer_guard_device_to_device("disallow"):
        patch.setattr(row_copies, "_is_host_memory", lambda device: device == cpu)
        patch.setattr(row_copies, "_CHUNK_BYTES", 1600)
        patch.setattr(np, "asarray", noting)
        migrated = new.migrate(params, OLD, like=like)
    assert max(sizes) == 1600 and devices_of(migrated) == {cpu}
    assert np.array_equal(new.unpack(migrated)["a"], OLD.unpack(params)["a"])


def test_the_resume_of_the_manual_stays_on_the_host_and_copies_nothing(cpu, monkeypatch, tmp_path):
    recipe = (TESTS.parent / "docs/host-tables.md").read_text().split("```python")[-1]
    restore, migrate = recipe.partition("```")[0].split("# Only a set that has changed")
    users = ja.TableSet({"user": ja.Table(100, 16)}, {"user": ja.Feature("user")})
    by_user = ja.HostTables(users, ja.optim.lazy_adam(0.01), jax.random.key(0))
    page = {"ja": ja, "jax": jax, "users": users, "by_user": by_user, "device": None}
    monkeypatch.chdir(tmp_path)
    exec(restore, page)
    assert devices_of(page["saved"]) == {cpu}
    exec("#" + migrate, page)
    (table,) = page["saved"][0].values()
    address, resumed = table.unsafe_buffer_pointer(), page["by_user"]
    assert np.array_equal(
        resumed.lookup({"user": [3]})["user"], by_user.lookup({"user": [3]})["user"]
    )
    resumed.update({"user": [3]}, {"user": jnp.ones((1, 16))})
    assert [x.unsafe_buffer_pointer() for x in resumed.params.values()] == [address]
