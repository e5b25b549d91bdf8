"""`python -m jax_aclnn`, which CI also runs whole from each kind of install."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from jax_aclnn import __main__ as main_job

GOOD = main_job._Case(
    "embedding",
    "small",
    ja.embedding,
    lambda table, ids: table[ids],
    (np.arange(12, dtype="float32").reshape(4, 3), np.array([3, 0, 3], "int32")),
    shares_table=True,
)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(cases):
        monkeypatch.setattr("sys.argv", ["jax_aclnn"])
        monkeypatch.setattr(main_job, "_cases", lambda: cases)
        return main_job._main(), capsys.readouterr()

    return run


def test_every_op_has_a_case():
    ops = set(ja.__all__) - {"__version__", "backend", "guard", "info", "optim", "sparse"}
    ops -= {"Feature", "QuantizedTable", "Ragged", "Table", "quantize"}  # Data, and packing it.
    ops -= {"HostTables", "KeyMap", "keys"}  # Plain JAX has nothing to compare these with.
    assert {case.op for case in main_job._cases()} == ops


def test_matching_results_exit_with_zero(run):
    status, output = run(itertools.islice(main_job._cases(), 1))
    assert status == 0
    assert f"simd: {ja.info()['simd']}" in output.out
    assert output.out.endswith("Every result matches plain JAX.\n")


@pytest.mark.parametrize(
    ("wrong", "failures"),
    [
        (lambda rows: rows + 0.01, ["jit", "vmap", "grad"]),
        (lambda rows: rows * jnp.nan, ["jit", "vmap", "grad"]),
        (lambda rows: rows[None], ["jit", "vmap"]),
        (jax.lax.stop_gradient, ["grad"]),
    ],
)
def test_a_mismatch_is_named_and_exits_with_one(run, wrong, failures):
    broken = dataclasses.replace(GOOD, op="broken", ours=lambda *args: wrong(ja.embedding(*args)))
    status, output = run([broken, GOOD])
    assert status == 1
    assert output.err.endswith(f": {', '.join(f'broken under {name}' for name in failures)}.\n")
