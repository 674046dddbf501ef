"""The Python blocks of each page run, top to bottom."""

import re
import sys
import types

import jax
import pytest

from tests.helpers import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
TUTORIALS = [page for page in PAGES if page.name.startswith("tutorial-")]


@pytest.mark.parametrize("page", [page for page in PAGES if page not in TUTORIALS], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, restoring_x64):
    run_blocks(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_tutorial(page, tmp_path, monkeypatch, restoring_x64):
    run_blocks(page, tmp_path, monkeypatch)
    assert (tmp_path / f"{page.stem}.png").stat().st_size > 10_000


def test_the_gallery_has_the_figure_and_the_command_of_each_example():
    gallery = (ROOT / "docs/gallery.md").read_text()
    for example in ROOT.glob("examples/*.py"):
        assert f"python examples/{example.name}" in gallery
        assert f"(figures/{example.stem}.png)" in gallery
        assert f'--8<-- "examples/{example.name}"' in (ROOT / "docs/example-scripts.md").read_text()
        assert (ROOT / f"docs/figures/{example.stem}.png").exists()


def run_blocks(page, tmp_path, monkeypatch):
    text, module = page.read_text(), types.ModuleType("page")
    if "import nnx" in text:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)  # for pickle and dataclasses
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if "import torch" in block[1]:  # it is too large for the test tools; .ci/run installs it
            pytest.importorskip("torch")
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]  # so that tracebacks have the page's lines
        exec(compile(source, str(page), "exec"), vars(module))


@pytest.fixture
def restoring_x64():
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)
