"""Runs the examples in the README, in the manual and in the docstrings."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from processes import finish, start

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = sorted(ROOT.glob("jax_aclnn/**/*.py"))
LAYERS = {"nnx": "flax.nnx", "linen": "flax.linen", "equinox": "equinox"}


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def loads(library):
    # These import private names from JAX, so they may not load with a JAX that is newer.
    try:
        importlib.import_module(library)
    except ImportError:
        return False
    return True


def can_run(block):
    return all(loads(library) for name, library in LAYERS.items() if f"jax_aclnn.{name}" in block)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_the_blocks_of_a_page_run_as_one_script(page, tmp_path):
    script = tmp_path / "page.py"
    blocks = blocks_of(page)
    runnable = [block for block in blocks if can_run(block)]
    script.write_text("\n".join(runnable), "utf-8")
    # A page may set up devices, which only a new process can.
    devices = "4" if "jax.device_count()" in script.read_text("utf-8") else "1"
    finish(start(script, cwd=tmp_path, JAX_NUM_CPU_DEVICES=devices))
    if missed := len(blocks) - len(runnable):
        pytest.skip(f"{missed} blocks need a library that does not load; the others passed")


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
    if source.stem in LAYERS and not loads(LAYERS[source.stem]):
        pytest.skip(f"{LAYERS[source.stem]} does not load with this JAX")
    module = importlib.import_module(name_of(source).removesuffix(".py").replace("/", "."))
    names = {"ja": ja, "jax": jax, "jnp": jnp}
    results = doctest.testmod(module, extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.torch
def test_the_recipes_for_the_options_of_pytorch_match_it(rng):
    torch = pytest.importorskip("torch")
    page = {}
    exec("\n".join(blocks_of(ROOT / "docs/migration.md")), page)
    table, cotangent = (rng.normal(size=shape).astype("float32") for shape in [(6, 3), (2, 4, 3)])
    table *= np.float32([[0.1], [9], [9], [0.1], [9], [9]])
    ids = np.int32([[1, 3, 1, 0], [4, 1, 3, 5]])

    def check(table_before, table, lookup, **options):
        layer = torch.nn.Embedding(6, 3, _weight=torch.tensor(table_before), **options)
        rows = layer(torch.tensor(ids))
        rows.backward(torch.tensor(cotangent))
        grad = ja.sparse.grad(lambda table: (lookup(table, ids) * cotangent).sum(), strict=True)
        ours = table, lookup(table, ids), jax.jit(grad)(table).to_dense()
        for actual, expected in zip(ours, (layer.weight, rows, layer.weight.grad), strict=True):
            np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=1e-5, atol=1e-6)

    check(table, page["renorm"](jnp.asarray(table), ids, 2.0), ja.embedding, max_norm=2.0)
    check(table, table, page["embedding_scaled_by_freq"], scale_grad_by_freq=True)
    check(table, table, lambda *arguments: ja.embedding(*arguments, padding_idx=1), padding_idx=1)
    assert not torch.nn.Embedding(6, 3, padding_idx=1).weight[1].any()
