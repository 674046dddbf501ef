"""The Python blocks of each page run, top to bottom."""

import re
import sys
import types

import jax
import pytest

from tests.helpers import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, restoring_x64):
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
