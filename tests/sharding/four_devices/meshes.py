"""Meshes of the four host devices, and what a compiled program does on them."""

import math
import re

import jax
import pytest
from jax import P
from jax.sharding import AxisType

each_kind = pytest.mark.parametrize("kind", ["explicit", "auto"])


def line(kind="explicit"):
    return jax.make_mesh((4,), ("x",), (AxisType[kind.title()],))


def square(first, second=None):
    types = tuple(AxisType[kind.title()] for kind in (first, second or first))
    return jax.make_mesh((2, 2), ("x", "y"), types)


def put(mesh, array, spec=P()):  # noqa: B008
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def put_all(mesh, arrays, specs):
    return [put(mesh, array, spec) for array, spec in zip(arrays, specs, strict=True)]


def exchanges(compiled):
    """The kind and the size of each array that a collective gives. Checks exchange only scalars."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return [
        (kind, size)
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
        for shape in re.findall(r"\[([\d,]+)\]", results)
        if (size := math.prod(map(int, shape.split(",")))) > 1
    ]


def kernels(compiled):
    """The handlers of ours that compute something."""
    called = re.findall(r'custom_call_target="jax_aclnn_(\w+)"', compiled.as_text())
    return set(called) - {"check_index", "report", "after"}
