"""The examples in the manual and in docstrings run."""

import doctest
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest
import torch

import headway

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    path.name: blocks
    for path in ROOT.glob("docs/*.md")
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))
}
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in ROOT.glob("src/**/*.py")
    if ">>>" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", EXAMPLES)
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in EXAMPLES[page]:
        exec(block, names)
    assert {"torch", "jax"} & set(names)


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstrings(module):
    failed, attempted = doctest.testmod(
        import_module(module), extraglobs={"headway": headway, "torch": torch}
    )
    assert attempted
    assert not failed


@pytest.mark.parametrize("package", ["headway", "headway.lab", "headway.optax", "headway.rules"])
def test_the_reference_has_every_exported_name(package):
    listed = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8").split()
    assert {f"{package}.{name}" for name in import_module(package).__all__} <= set(listed)


def test_the_papers_page_is_what_its_results_give():
    script = runpy.run_path(ROOT / "benchmarks" / "papers_page.py")
    text = (ROOT / "docs" / "papers.md").read_text(encoding="utf-8")
    assert script["page"](text, script["read"]()) == text
