"""The code in the README, the manual, the examples and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import latentsp as lsp
from latentsp import estimators

pytestmark = pytest.mark.usefixtures("standard_promotion")
ROOT = Path(__file__).parent.parent
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if CODE.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(CODE.findall(page.read_text()))
    exec(compile(code, page.name, "exec"), {})
    printed = capsys.readouterr().out.splitlines()
    assert all(line in printed for line in re.findall(r"# prints (.*)", code))


@pytest.mark.parametrize("name", ["flax_grid", "equinox_loop", "bio_tagger"])
def test_an_example_learns(name):
    assert runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]() > 0.85


def test_a_photograph_is_cut_from_scribbles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples/scribbles.py"))
    assert names["best"].optimal and 0.05 < names["face"].mean() < 0.3


def test_docstring_examples_hold():
    names = [module.name for module in pkgutil.walk_packages(lsp.__path__, "latentsp.")]
    results = [
        doctest.testmod(importlib.import_module(n)) for n in names if not n.endswith("__main__")
    ]
    assert sum(r.attempted for r in results) > 8 and not any(r.failed for r in results)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [
        name for name in [*lsp.__all__, *estimators.__all__] if f"`{name}" not in reference
    ] == []
