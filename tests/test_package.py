"""The package's shape: its imports, and the names that it promises to keep."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import latentsp as lsp
from latentsp import estimators

FIXTURES = Path(__file__).parent / "fixtures"
RESULTS = [
    lsp.Inference,
    lsp.Decoding,
    lsp.Exact,
    lsp.Labelling,
    lsp.LossInfo,
    lsp.Fit,
    lsp.StepInfo,
    lsp.Estimate,
]


def test_no_class_name_is_used_twice():
    trees = (ast.parse(path.read_text()) for path in Path(lsp.__file__).parent.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in nodes)
    assert [name for name, count in names.items() if count > 1] == []


def test_importing_changes_no_setting_and_needs_no_extra():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import latentsp
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"sklearn", "matplotlib", "tqdm", "flax", "equinox"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def describe(name, function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def public_interface():
    for module in lsp, estimators:
        for name in module.__all__:
            value = getattr(module, name)
            if value is lsp.Status:
                yield "Status: " + ", ".join(f"{s.name}={s.value}" for s in value)
            elif value in RESULTS:
                continue
            elif value in (lsp.Graph, lsp.StatusWarning, lsp.Dataset, lsp.Messages, lsp.TrainState):
                yield name
            else:
                yield describe(name, value)
            for attribute, method in inspect.getmembers(value, inspect.isroutine):
                is_ours = (getattr(method, "__module__", None) or "").startswith("latentsp")
                if is_ours and not attribute.startswith("_") and not attribute.endswith("_request"):
                    yield describe(f"{name}.{attribute}", method)
    for result in RESULTS:
        yield f"{result.__name__}: " + ", ".join(field.name for field in dataclasses.fields(result))


def test_public_names_and_signatures_are_pinned():
    """A released line may gain optional keywords or fields, and may never lose anything."""
    pinned = (FIXTURES / "public_interface.txt").read_text()
    assert list(public_interface()) == pinned.splitlines()


def test_every_released_call_still_binds():
    """Each parameter keeps its place, an optional one stays so, and a new one is optional."""

    def parameters(line):
        names = {"Solver": lsp.Solver}
        exec(f"def call{line[line.index('(') :]}: ...", names)
        return inspect.signature(names["call"]).parameters

    today = {re.match(r"[\w.]+", line)[0]: line for line in public_interface()}
    for line in (FIXTURES / "released_interface.txt").read_text().splitlines():
        now = today[re.match(r"[\w.]+", line)[0]]
        if "(" not in line:
            assert now.startswith(line)
            continue
        old, new = parameters(line), parameters(now)
        positional = [name for name, own in old.items() if own.kind != own.KEYWORD_ONLY]
        assert list(new)[: len(positional)] == positional and old.keys() <= new.keys(), line
        for name, own in new.items():
            was_required = name in old and old[name].default is own.empty
            assert was_required or own.default is not own.empty, line
            assert name not in old or old[name].kind == own.kind, line
