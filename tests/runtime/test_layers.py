"""Imports and includes run only downward."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON_LAYERS = [
    "_core",
    "_walk",
    "_backends",
    "_ops",
    "_keys",
    "_tables",
    "_retrieval",
    "_sparse",
    "_optim",
    "_guard",
    "_accelerate",
]
CPP_LAYERS = {
    "core": [],
    "args": ["core"],
    "host": ["core", "args"],
    "cpu": ["core", "args", "host"],
    "ascend": ["core", "args", "host"],
    "cuda": ["core", "host"],
    "binding": ["core", "host", "cuda"],
}


def nodes_of(layer):
    sources = sorted((ROOT / "jax_aclnn" / layer).rglob("*.py"))
    assert sources
    return [(s.name, node) for s in sources for node in ast.walk(ast.parse(s.read_text("utf-8")))]


def imported_by(node):
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


@pytest.mark.parametrize("layer", PYTHON_LAYERS)
def test_a_package_imports_only_those_below_it(layer):
    allowed = PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1] + ["_native"] * (layer == "_backends")
    for source, node in nodes_of(layer):
        for name in imported_by(node):
            package, _, rest = name.partition(".")
            assert package != "jax_aclnn" or rest.split(".")[0] in allowed, (source, name)
            assert not name.startswith("jax._src") or source == "workarounds.py", (source, name)


def test_the_core_names_no_back_end():
    for source, node in nodes_of("_core"):
        if isinstance(node, ast.Constant):
            assert node.value not in ("auto", "cpu", "xla", "ascend", "cuda"), source


def test_every_folder_of_cpp_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("cpp/*/*.h")} == set(CPP_LAYERS)


@pytest.mark.parametrize("layer", CPP_LAYERS)
def test_a_folder_includes_only_those_below_it(layer):
    allowed = {layer, *CPP_LAYERS[layer], *["xla"] * (layer == "binding")}
    for source in (ROOT / "cpp" / layer).rglob("*.[ch]*"):
        assert set(re.findall(r'#include "([^/"]+)/', source.read_text("utf-8"))) <= allowed, source
