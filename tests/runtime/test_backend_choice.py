"""Which back end a function runs on. A bad id tells: "cpu" raises, and "xla" reads NaN."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import W, bad_index, i32

BAD_IDS = i32([7])


def lookup(table, ids):
    return ja.embedding(table, ids)


@pytest.mark.parametrize("function", [lookup, jax.jit(lookup)], ids=["eager", "jit"])
def test_the_choice_is_in_the_key_of_the_cache(function):
    for _ in range(2):
        with ja.backend("xla"):
            assert np.isnan(function(W, BAD_IDS)).all()
        with ja.backend("cpu"), bad_index("embedding", 7, 0, 3):
            function(W, BAD_IDS).block_until_ready()


def test_returning_to_a_back_end_does_not_trace_again():
    traced = []
    function = jax.jit(lambda: traced.append(ja.info()["backend"]))
    for name in ["cpu", "xla", "cpu", "xla"]:
        with ja.backend(name):
            function()
    assert traced == ["cpu", "xla"]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"]
)
@pytest.mark.parametrize(("forward", "backward"), [("cpu", "xla"), ("xla", "cpu")])
def test_a_gradient_uses_the_back_end_of_its_forward_pass(wrap, forward, backward):
    with ja.backend(forward):
        rows, pull_back = jax.vjp(wrap(lambda table: lookup(table, i32([2, 0])) ** 2), W)
    with ja.backend(backward):
        program = jax.jit(pull_back).lower(rows).as_text()
    assert ("@jax_aclnn_index_add" in program) == (forward == "cpu")
    assert ("stablehlo.scatter" in program) == (forward == "xla")


def test_blocks_nest_and_an_exception_leaves_them():
    with ja.backend("cpu"):
        with pytest.raises(KeyError), ja.backend("xla"):
            raise KeyError
        assert ja.info()["backend"] == "cpu"


def test_the_choice_stays_on_its_thread():
    default = ja.info()["backend"]
    with ja.backend("cpu" if default == "xla" else "xla"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ja.info).result()["backend"] == default


@pytest.mark.parametrize("name", ["gpu", "CPU", "", None])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(
        ValueError,
        match=f"backend: .*'auto', 'cpu', 'xla', 'xla_checked', 'cuda', 'ascend'.*{name!r}",
    ):
        ja.backend(name)
