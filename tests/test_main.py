"""`python -m jax_aclnn`, which CI also runs whole from each kind of install."""

import jax
import jax.numpy as jnp
import pytest

import jax_aclnn as ja
from jax_aclnn import __main__ as main_job

ARGS = jnp.arange(12.0).reshape(4, 3), jnp.array([3, 0, 3])
GOOD = {"embedding": (ja.embedding, lambda table, ids: table[ids], *ARGS)}


@pytest.fixture
def run(monkeypatch, capsys):
    def run(cases):
        monkeypatch.setattr("sys.argv", ["jax_aclnn"])
        monkeypatch.setattr(main_job, "_cases", lambda: cases)
        return main_job._main(), capsys.readouterr()

    return run


def test_matching_results_exit_with_zero(run):
    status, output = run(GOOD)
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
    broken = (lambda *args: wrong(ja.embedding(*args)), *GOOD["embedding"][1:])
    status, output = run({"broken": broken, **GOOD})
    assert status == 1
    assert output.err.endswith(f": {', '.join(f'broken under {name}' for name in failures)}.\n")
