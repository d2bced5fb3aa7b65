"""The code in the README, the manual, the examples and the docstrings runs."""

import doctest
import importlib
import inspect
import io
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot

import latentsp as lsp
from latentsp import estimators

pytestmark = pytest.mark.usefixtures("standard_promotion")
ROOT = Path(__file__).parent.parent
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if CODE.search(p.read_text())
]


def claims_and_output(code, name):
    """By line number: what each `# prints` comment says, and what that line printed."""
    claims = {
        number: found[1]
        for number, line in enumerate(code.splitlines(), 1)
        if (found := re.search(r"# prints (.*)", line))
    }
    printed = {number: io.StringIO() for number in claims}

    def record(*values, **options):
        call = inspect.getframeinfo(inspect.currentframe().f_back).positions
        print(*values, **options | {"file": printed.get(call.end_lineno)})

    exec(compile(code, name, "exec"), {"print": record})
    return claims, {number: text.getvalue().removesuffix("\n") for number, text in printed.items()}


def test_a_claim_is_not_met_by_another_lines_output():
    code = "print(True)  # prints True\nprint(\n    False\n)  # prints True\n1  # prints True"
    claims, printed = claims_and_output(code, "page")
    assert claims == dict.fromkeys([1, 4, 5], "True") and printed == {1: "True", 4: "False", 5: ""}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    claims, printed = claims_and_output("\n".join(CODE.findall(page.read_text())), page.name)
    assert claims and printed == claims


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            assert (path := page.parent / target if target else page).exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, target, anchor)


@pytest.mark.parametrize("name", ["flax_grid", "equinox_loop", "bio_tagger"])
def test_an_example_learns(name):
    assert runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]() > 0.85


def test_a_photograph_is_cut_from_scribbles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples/scribbles.py"))
    assert names["best"].optimal and 0.05 < names["face"].mean() < 0.3


def public_objects(module):
    """Its public names and their public methods, by qualified name."""
    for name in module.__all__:
        yield name, (value := getattr(module, name))
        for attribute, method in inspect.getmembers(value, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("latentsp")
            if is_ours and not attribute.startswith("_"):
                yield f"{name}.{attribute}", method


def test_docstring_examples_hold(tmp_path, monkeypatch):
    """Those of public names get no globals, so that they also run when pasted from `help`."""
    monkeypatch.chdir(tmp_path)
    unseen = {f"{value.__module__}.{name}" for name, value in public_objects(lsp)}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    names = [module.name for module in pkgutil.walk_packages(lsp.__path__, "latentsp.")]
    for module in (importlib.import_module(n) for n in names if not n.endswith("__main__")):
        for test in doctest.DocTestFinder().find(module):
            if test.name in unseen and test.examples:
                unseen.remove(test.name)
                test.globs = {"__name__": "__main__"}
            runner.run(test)
    pyplot.close("all")
    assert not runner.failures and not unseen


def omissions(value):
    """What its docstring lacks. An entry under Args may name several parameters."""
    text = inspect.cleandoc(value.__doc__ or "")
    if ">>> " not in text:
        yield "an example"
    if "docs/" in text:
        yield "its own words in place of a page that is not installed"
    if not inspect.isroutine(value):
        return
    arguments = "".join(re.findall(r"^Args:\n((?: .*\n)+)", text, re.MULTILINE))
    entries = re.findall(r"^    (\w+(?:,\s+\w+)*):", arguments, re.MULTILINE)
    signature = inspect.signature(value)
    yield from sorted({*signature.parameters} - {"self", *re.findall(r"\w+", " ".join(entries))})
    if signature.return_annotation not in (None, "None") and "\nReturns:\n" not in text:
        yield "Returns"


def test_help_describes_every_public_name():
    assert [(name, part) for name, value in public_objects(lsp) for part in omissions(value)] == []


def test_help_describes_the_estimators():
    for name, value in public_objects(estimators):
        if not name.endswith("_request"):
            named = {*inspect.signature(value).parameters} - {"self"}
            assert named <= {*re.findall(r"\w+", value.__doc__)}, name
            assert "." in name or "\n>>> " in inspect.cleandoc(value.__doc__), name


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [
        name for name in [*lsp.__all__, *estimators.__all__] if f"`{name}" not in reference
    ] == []
