"""What only the back end "xla_checked" has. `--backend=xla_checked` runs the op tests on it."""

import jax
import numpy as np
import pytest
from jax import export

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, W, i32
from jax_aclnn._backends import BACKENDS
from jax_aclnn._backends.xla import XlaChecked
from jax_aclnn._core.backend import Target

IDS = i32([0, 7])
TABLES = ja.TableSet({"t": ja.Table(3, 2)}, {"a": ja.Feature("t"), "b": ja.Feature("t")})


def lookup(table, ids):
    with jax.named_scope("items"):
        return ja.embedding(table, ids)


FAULTS = {
    "index": lambda: jax.jit(lookup)(W, IDS[None]),
    "scalar": lambda: ja.embedding(W, 7),
    "advice": lambda: ja.top_k_rows(W, W[:1], 1, exclude=IDS[None]),
    "offsets": lambda: ja.embedding_bag(W, [0, 1], IDS),
    "feature": lambda: TABLES.lookup(TABLES.pack({"t": W}), {"a": [0], "b": IDS[None]}),
    "feature offsets": lambda: TABLES.lookup(
        TABLES.pack({"t": W}), {"a": [0], "b": ja.Ragged([1], IDS)}
    ),
    "not finite": lambda: jax.jit(ja.quantize)(W * np.float32([[1], [np.nan], [1]])),
    "too large": lambda: jax.jit(lambda x: ja.quantize(x, 4))(W * 1e6),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_its_errors_have_the_words_of_the_kernels(fault):
    def message(name):
        with ja.backend(name), pytest.raises(RUN_TIME_ERRORS) as caught:
            jax.block_until_ready(FAULTS[fault]())
        return str(caught.value)

    words = message("cpu").splitlines()[0].removeprefix("INVALID_ARGUMENT: ")
    assert f"ValueError: {words}" in message("xla_checked").splitlines()


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize("name", ["auto", "cpu", "ascend"])
def test_it_is_what_an_accelerator_gets(name, platform):
    """JAX lowers a callback only for a platform that is present, so this asks for the choice."""
    here, elsewhere = (
        Target(platform, False, False, runs_here, "op") for runs_here in (True, False)
    )
    assert isinstance(BACKENDS[name].on(here), XlaChecked)
    assert not BACKENDS[name].on(elsewhere).raises


def test_only_the_modes_that_raise_make_the_host_wait():
    def calls_back(mode):
        with ja.backend("xla_checked"):
            lowered = jax.jit(lambda *xs: ja.embedding(*xs, out_of_range=mode)).lower(W, IDS)
        return "callback" in lowered.as_text()

    assert list(map(calls_back, ["raise", "pad", "ignore", "wrap"])) == [True, True, False, False]


@pytest.mark.parametrize(("name", "platforms"), [("xla_checked", ("cpu",)), ("auto", ("cuda",))])
def test_an_export_stays_portable(name, platforms):
    with ja.backend(name):
        exported = export.export(jax.jit(lookup), platforms=platforms)(W, IDS)
    assert "custom_call" not in exported.mlir_module()


def test_a_result_is_marked_in_case_the_error_is_swallowed(monkeypatch):
    monkeypatch.setattr(jax, "pure_callback", lambda _, zero, *__: np.zeros((), zero.dtype))
    with ja.backend("xla_checked"):
        rows = ja.embedding(np.ones((11, 1), "float32"), i32([0, 11]))
    assert np.isnan(rows[:, 0]).tolist() == [False, True]


def test_a_lookup_and_its_gradient_wait_for_one_check():
    with ja.backend("xla_checked"):
        lowered = jax.jit(jax.grad(lambda *xs: (lookup(*xs) ** 2).sum())).lower(W, IDS)
    assert lowered.compile().as_text().count(" conditional(") == 1


def test_bad_offsets_are_marked_where_nothing_is_checked():
    with ja.backend("xla_checked"):
        pooled = ja.embedding_bag(W, i32([0, 1]), i32([0, 3]), out_of_range="ignore")
    assert np.isnan(pooled).all()
