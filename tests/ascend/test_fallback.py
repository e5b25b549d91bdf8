"""What aclnn cannot do runs elsewhere, and says so once."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from doubles.cann_simulator import CHIPS
from helpers import (
    Call,
    W,
    assert_equal,
    each_dtype,
    f32,
    grad_of_sum,
    i32,
    random_values,
)
from jax_aclnn._backends import ascend

from .programs import PROGRAMS, launched, warns


def listed_in_the_manual():
    """For each family of chips, the operators that the table in docs/ascend.md gives it."""
    manual = (Path(__file__).parents[2] / "docs/ascend.md").read_text()
    table = manual[manual.index("| Op | aclnn operator |") :].split("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return {
        family: {
            name
            for _, operators, chips in rows
            if family in ("A2", "A3", *chips.split(", "))
            for name in re.findall(r"aclnn\w+", operators)
        }
        for family in CHIPS
    }


@pytest.mark.parametrize("family", [*CHIPS, "unknown"])
def test_a_chip_runs_what_the_manual_lists_and_the_cpu_the_rest(simulator, family):
    listed = listed_in_the_manual() | {"unknown": set()}
    assert listed["A2"] == set(PROGRAMS)
    with simulator.settings(chip=CHIPS.get(family, "Ascend990")):
        for name, program in PROGRAMS.items():
            simulator.clear()
            ascend._warned.clear()
            with warns(*[f"{program.op} of float32"] * (name not in listed[family])):
                program.check(anew=True)
            assert launched(simulator) == [name] * (name in listed[family])


def test_a_donated_table_survives_an_operator_that_the_chip_lacks(simulator):
    add = jax.jit(lambda x: ja.index_add(x, 0, [1], W[:1]), donate_argnums=0)
    with simulator.settings(chip=CHIPS["910"]), warns("index_add of float32"):
        assert_equal(add(jnp.copy(W)), f32([[1, 2], [4, 6], [5, 6]]))


@each_dtype([np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("op", ["lerp", "lerp_inplace"])
def test_lerp_of_a_dtype_that_aclnn_lacks(simulator, rng, op, dtype):
    with warns(f"{op} of {np.dtype(dtype)}"):
        for size in (2, 3):
            Call(op, *random_values(rng, (2, size), dtype), 0.25).check("cpu")
    assert simulator.calls == []


@pytest.mark.parametrize(
    ("op", "function", "expected"),
    [
        (
            "embedding_bag",
            lambda: grad_of_sum(partial(ja.embedding_bag, mode="max"))(W, i32([[0, 2]])),
            [[0, 0], [0, 0], [1, 1]],
        ),
        (
            "scatter_reduce",
            lambda: ja.scatter_reduce(W, 0, [[0, 0]], W[2:], "max"),
            [[5, 6], [3, 4], [5, 6]],
        ),
        ("aggregate", lambda: ja.aggregate(W, [0, 2, 1], [1, 1, 0], 3), [[3, 4], [6, 8], [0, 0]]),
    ],
)
def test_what_has_no_aclnn_form(op, function, expected):
    with warns(f"{op} of float32"):
        assert_equal(function(), f32(expected))


def test_a_sparse_step_looks_up_on_aclnn_and_updates_on_the_cpu(simulator):
    optimizer, table = ja.optim.adagrad(0.5), np.zeros((3, 1), np.float32)

    @jax.jit
    def step(table, state, ids):
        loss, grads = ja.sparse.value_and_grad(lambda t: ja.embedding(t, ids).sum())(table)
        return loss, ja.optim.apply_updates(table, optimizer.update(grads, state, table)[0])

    with warns("adagrad of float32"):
        _, table = step(table, optimizer.init(table), i32([1, 1, 2]))
    assert_equal(table, f32([[0], [-0.5], [-0.5]]))
    assert launched(simulator) == ["aclnnEmbedding"]


@pytest.mark.x64
@pytest.mark.parametrize(("count", "target"), [(2**31 - 2, "_ascend"), (2**31 - 1, "")])
@pytest.mark.parametrize("op", ["embedding", "gather"])
def test_more_ids_than_int32_can_count(op, count, target):
    read = {"embedding": ja.embedding, "gather": lambda x, ids: ja.gather(x, 0, ids)}[op]
    table, ids = jax.ShapeDtypeStruct((2**32, 1), "int8"), jax.ShapeDtypeStruct((count, 1), "int64")
    with warns(*([] if target else [f"{op} of int8"])):
        program = jax.jit(read).lower(table, ids)
    assert f"@jax_aclnn_{op}{target}(" in program.as_text()


def test_an_export_with_a_symbolic_size():
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "int32")
    with warns("embedding of float32", place="plain XLA"):
        exported = jax.export.export(jax.jit(ja.embedding))(W, ids)
    assert_equal(exported.call(W, i32([2, 0])), W[[2, 0]])


def test_a_program_for_another_platform():
    with warns("embedding of float32", place="plain XLA"):
        program = jax.jit(ja.embedding).trace(W, i32([0])).lower(lowering_platforms=("tpu",))
    assert "custom_call" not in program.as_text()
