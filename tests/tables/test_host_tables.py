"""`HostTables` on one device. `sharding/four_devices/` has the model on others."""

import concurrent.futures
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, assert_equal, refused
from processes import finish, start

from .hosting import OPTIMIZER, TABLES, batch_of, check_training, loss_of, optimizer_for


@pytest.fixture
def host():
    return ja.HostTables(TABLES, OPTIMIZER, jax.random.key(0))


def train(host, seed):
    host.update(batch_of(seed), jax.grad(loss_of)(host.lookup(batch_of(seed))))


def copy_of(host):
    return jax.tree.map(jnp.copy, (host.params, host.state))


def test_it_gives_the_values_of_the_fused_step():
    assert list(check_training(None)) == list(TABLES.features)


def test_it_updates_in_place(host):
    def addresses():
        return [x.unsafe_buffer_pointer() for x in host.params.values()]

    before = addresses()
    train(host, 0)
    host.reset_rows(jax.random.key(1), {"user": [3]})
    assert addresses() == before


def test_a_lookup_before_the_update_reads_the_older_rows(host):
    expected, rows = TABLES.lookup(copy_of(host)[0], batch_of(0)), host.lookup(batch_of(0))
    ahead = host.lookup(batch_of(0))
    host.update(batch_of(0), jax.grad(loss_of)(rows))
    assert_equal(ahead, expected)
    assert (host.lookup(batch_of(0))["user"] != np.asarray(expected["user"])).any()


def test_the_tables_survive_bad_input(host):
    batch, before = batch_of(0), copy_of(host)
    good = jax.grad(loss_of)(host.lookup(batch))
    deleted = jnp.ones((8, 4))
    deleted.delete()
    for op, pattern, call in [
        ("update", "'user' has been deleted", lambda: host.update(batch, good | {"user": deleted})),
        ("lookup", "outside jit, grad", lambda: jax.grad(lambda _: host.lookup(batch))(1.0)),
        ("lookup", "index 50 .*'user'", lambda: host.lookup(batch | {"user": [50] * 8})),
        ("update", "index -1 .*'user'", lambda: host.update(batch | {"user": [-1] * 8}, good)),
        (
            "update",
            "offsets.*'tags'",
            lambda: host.update(batch | {"tags": ja.Ragged([0], [1] * 9)}, good),
        ),
        ("update", "'user' is missing", lambda: host.update(batch, {})),
        (
            "update",
            r"'user'.*\(8, 4\)",
            lambda: host.update(batch, good | {"user": good["user"][1:]}),
        ),
        (
            "update",
            "'user'.*int32",
            lambda: host.update(batch, good | {"user": np.ones((8, 4), "i4")}),
        ),
        ("update", "outside jit", lambda: jax.jit(lambda g: host.update(batch, g))(good)),
        ("reset_rows", "index 9 .*'tag'", lambda: host.reset_rows(jax.random.key(0), {"tag": [9]})),
    ]:
        with refused(f"HostTables.{op}", pattern):
            call()
    assert_equal((host.params, host.state), before)
    train(host, 0)
    assert (host.params[TABLES.key_of("user")] != before[0][TABLES.key_of("user")]).any()


def test_a_numpy_gradient_may_be_reused_at_once():
    tables = ja.TableSet({"t": ja.Table(1, 64)}, {"f": ja.Feature("t")})
    host = ja.HostTables(tables, ja.optim.sgd(1.0), {tables.key_of("t"): np.zeros((1, 64), "f4")})
    batch, slow = {"f": np.zeros(512, "i4")}, jax.jit(lambda x: (x @ x @ x)[:, :64])
    for _ in range(12):
        host.update(batch, {"f": slow(jnp.zeros((512, 512)))})  # The next step must wait for this.
        host.update(batch, {"f": (buffer := np.zeros((512, 64), "f4"))})
        buffer[:] = 100
    assert not host.params[tables.key_of("t")].any()


def test_the_tables_survive_a_model_whose_step_has_failed(host):
    batch, before = batch_of(0), copy_of(host)
    good = jax.grad(loss_of)(host.lookup(batch))
    slowly_failing = jax.jit(lambda x, ids: ja.embedding((x @ x @ x)[:, :4], ids))
    failed = slowly_failing(np.ones((500, 500), "f4"), np.full(8, 999))
    with pytest.raises(RUN_TIME_ERRORS):
        failed.block_until_ready()
    with pytest.raises(RUN_TIME_ERRORS, match="999"):
        host.update(batch, good | {"user": failed})
    assert_equal((host.params, host.state), before)


def test_the_tables_survive_a_model_whose_step_fails_later(host):
    batch, before = batch_of(0), copy_of(host)
    good = jax.grad(loss_of)(host.lookup(batch))

    @jax.jit
    def slowly_failing(x, ids):
        return ja.embedding(jax.lax.fori_loop(0, 40, lambda _, x: x @ x, x)[:, :4], ids)

    with pytest.raises(RUN_TIME_ERRORS, match="999"):
        host.update(
            batch, good | {"user": slowly_failing(np.eye(500, dtype="f4"), np.full(8, 999))}
        )
        host.lookup(batch)
    assert_equal((host.params, host.state), before)


def counter(dtype="float32", optimizer=None, width=8):
    """Rows of ones, and a step that subtracts a given amount from all of them."""
    tables = ja.TableSet({"t": ja.Table(4, width, dtype)}, {"f": ja.Feature("t")})
    params = tables.pack({"t": np.ones((4, width), dtype)})
    host = ja.HostTables(tables, optimizer or ja.optim.sgd(1.0), params)

    def subtract(amount, **options):
        host.update({"f": np.arange(4)}, {"f": np.full((4, width), amount, "f4")}, **options)

    return host, subtract, lambda: np.float32(host.lookup({"f": np.arange(4)})["f"])


@pytest.mark.parametrize("call", ["_step", "_reset"])
def test_ctrl_c_waits_until_the_new_tables_are_stored(ctrl_c, call):
    host, subtract, read = counter()
    donating = getattr(host, call)

    def interrupted(*args):
        arrays = donating(*args)
        signal.raise_signal(signal.SIGINT)
        return arrays

    setattr(host, call, interrupted)
    with pytest.raises(KeyboardInterrupt):
        subtract(3) if call == "_step" else host.reset_rows(jax.random.key(0), {"t": [-1]})
    assert (read() == (-2 if call == "_step" else 1)).all()


def test_threads_see_whole_updates_and_lose_none():
    _, subtract, read = counter()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(lambda: [subtract(1) for _ in range(150)]) for _ in range(2)]
        while not all(writer.done() for writer in writers):
            assert np.ptp(read()) == 0
    for writer in writers:
        writer.result()
    assert (read() == -299).all()


@pytest.mark.parametrize("optimizer", [ja.optim.sgd(1.0), ja.optim.lazy(optax.sgd(1.0))])
def test_small_steps_on_a_half_table_add_up(optimizer):
    _, subtract, read = counter("bfloat16", optimizer, width=64)
    for _ in range(500):
        subtract(0.001)
    assert read().mean() == pytest.approx(0.5, abs=0.01) and read().std() < 0.06


def test_rounding_follows_from_the_arguments():
    def rounded(**options):
        _, subtract, read = counter("bfloat16", width=64)
        subtract(0.002, **options)
        return read()

    assert_equal(rounded(), rounded())
    assert (rounded() != rounded(key=jax.random.key(7))).any()


def test_donated_arrays_are_not_copied():
    with jax.default_device(jax.devices("cpu")[0]):
        params = jax.block_until_ready(TABLES.init(jax.random.key(0)))
    addresses = {key: x.unsafe_buffer_pointer() for key, x in params.items()}
    train(host := ja.HostTables(TABLES, OPTIMIZER, params, donate=True), 0)
    assert {key: x.unsafe_buffer_pointer() for key, x in host.params.items()} == addresses


def test_beside_a_second_client():
    """This file again, and the tests of what only then differs."""
    files = "tables/second_client.py", __file__, "sharding/four_devices/test_host_tables.py"
    options = "-p", "no:cacheprovider", "-p", "tables.second_client", "-k", "not beside_a_second"
    finish(start("-m", "pytest", *options, *files, JAX_PLATFORMS=""))


def test_it_resumes_from_a_checkpoint_in_a_grown_set(host, tmp_path):
    train(host, 0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "arrays", (host.params, host.state))
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(tmp_path / "arrays", (host.params, host.state))
    grown = ja.TableSet({**TABLES.tables, "a": ja.Table(7, 4)}, TABLES.features)
    fresh = ja.HostTables(grown, optimizer_for(grown), jax.random.key(1))
    arrays = grown.migrate(saved, TABLES, like=(fresh.params, fresh.state))
    resumed = ja.HostTables(grown, optimizer_for(grown), *arrays)
    for each in (host, resumed):
        train(each, 1)
    assert_equal(resumed.lookup(batch_of(2)), host.lookup(batch_of(2)))
    with refused("HostTables", "state must have the shapes"):
        ja.HostTables(grown, optimizer_for(grown), arrays[0], saved[1])


def test_reset_rows_starts_only_those_rows_afresh(host):
    train(host, 0)
    (params, _), row = copy_of(host), batch_of(0)["user"][0]
    host.reset_rows(jax.random.key(1), {"user": [row, -1]})
    key = TABLES.key_of("user")
    assert np.flatnonzero((host.params[key] != params[key]).any(1)).tolist() == [row]
    squares = host.state.inner_states["large"].inner_state.sum_of_squares[key]
    assert set(np.flatnonzero(squares)) <= set(batch_of(0)["user"]) - {row} and squares.any()


def test_bad_arguments(monkeypatch):
    key = jax.random.key(0)
    for pattern, arguments, options in [
        ("TableSet", ({}, OPTIMIZER, key), {}),
        ("random key", (TABLES, OPTIMIZER, 0), {}),
        ("is missing", (TABLES, OPTIMIZER, {}), {}),
        ("quantized", (TABLES, OPTIMIZER, jax.tree.map(ja.quantize, TABLES.init(key))), {}),
        ("device or a sharding", (TABLES, OPTIMIZER, key), {"to": "gpu"}),
    ]:
        with refused("HostTables", pattern):
            ja.HostTables(*arguments, **options)

    def no_such_platform(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", no_such_platform)
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS"):
        ja.HostTables(TABLES, OPTIMIZER, key)
    with pytest.raises(RuntimeError, match=r"KeyMap\.init.*JAX_PLATFORMS"):
        ja.KeyMap(3).init()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with refused("HostTables", "one process"):
        ja.HostTables(TABLES, OPTIMIZER, key)
