"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re

import matplotlib
import pytest

import gdjax
from tests.common import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODULES = [module.name for module in pkgutil.walk_packages(gdjax.__path__, "gdjax.")]


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, lenient):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gdjax, "use_cache", lambda: None)  # it would stay on for later tests; test_caches.py tests it
    text, names = page.read_text(), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        try:
            exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], str(page), "exec"), names)
        except ImportError as error:
            if "flax" not in example[1]:
                raise
            pytest.skip(f"Flax does not import with this JAX: {error}")


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, lenient):
    assert not doctest.testmod(importlib.import_module(name)).failed
