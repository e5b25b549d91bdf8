"""Runs the examples in the README, in the manual and in the docstrings."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_aclnn as ja

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted(ROOT.glob("jax_aclnn/**/*.py"))


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def flax_loads():
    # Flax imports private names from JAX, so it may not load with a JAX that is newer than it is.
    try:
        importlib.import_module("flax.nnx")
    except ImportError:
        return False
    return True


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_the_blocks_of_a_page_run_as_one_script(page, tmp_path):
    script = tmp_path / "page.py"
    blocks = [block for block in blocks_of(page) if "flax" not in block or flax_loads()]
    script.write_text("\n".join(blocks), "utf-8")
    # A page may set up devices, which only a new process can.
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("source", [s for s in SOURCES if ">>>" in s.read_text()], ids=name_of)
def test_docstring_examples(source):
    if source.name == "nnx.py" and not flax_loads():
        pytest.skip("flax.nnx does not load with this JAX")
    module = importlib.import_module(name_of(source).removesuffix(".py").replace("/", "."))
    names = {"ja": ja, "jax": jax, "jnp": jnp}
    results = doctest.testmod(module, extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0
