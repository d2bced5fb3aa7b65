"""UAI models: the best labelling.

Scores are natural logarithms; a bound in bold is met, which proves the optimum. Our time includes
compilation, and toulbar2 gets the same time, rounded up to a second. The table lists the MAP
benchmark, the pedigrees and the examples that come with toulbar2.
"""

import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import PEERS, Context, table, timed
from benchmarks.uai_models import instances


def toulbar2(
    graph: lsp.Graph, potentials: dict, evidence: np.ndarray | None, seconds: float
) -> float:
    """The score, by our tables, of toulbar2's best labelling; NaN if it crashed."""
    if evidence is not None:
        allowed = (evidence[:, None] < 0) | (evidence[:, None] == np.arange(graph.max_states))
        potentials = potentials | {"unary": np.where(allowed, potentials["unary"], -np.inf)}
    with tempfile.TemporaryDirectory() as folder:
        # toulbar2 crashes on -inf in a file of logarithms.
        is_finite = all(np.isfinite(table).all() for table in potentials.values())
        path = Path(folder) / ("model.LG" if is_finite else "model.uai")
        lsp.write_uai(path, graph, potentials)
        command = [
            sys.executable,
            PEERS / "run_toulbar2.py",
            path,
            str(math.ceil(seconds)),
            Path(folder) / "labels",
        ]
        if subprocess.run(command, capture_output=True).returncode:
            return np.nan
        labels = np.array((Path(folder) / "labels").read_text().split(), int)
    if not labels.size:
        return -np.inf
    scopes = {"unary": np.arange(len(labels))[:, None], **graph.scopes}
    return sum(
        potentials[name][(np.arange(len(rows)), *labels[rows].T)].sum()
        for name, rows in scopes.items()
    )


def run(context: Context) -> Iterator[str]:
    rows, missing, infeasible, tried = [], [], [], 0
    for instance in instances(context.data):
        model = instance.read()
        is_listed = instance.path.parent.name in ("map", "toulbar2")
        is_listed |= instance.family in ("Pedigree", "linkage")
        if not is_listed and all(np.isfinite(table).all() for table in model[1].values()):
            continue
        best, seconds = timed(lsp.decode, *model)
        tried += 1
        if best.score == -np.inf:
            (infeasible if best.status == lsp.Status.INFEASIBLE else missing).append(instance.name)
        if is_listed:
            bound = f"**{best.bound:.3f}**" if best.optimal else f"{best.bound:.3f}"
            rows.append(
                [
                    instance.name,
                    f"{best.score:.3f}",
                    bound,
                    f"{toulbar2(*model, seconds):.3f}",
                    f"{seconds:.0f}",
                ]
            )
        jax.clear_caches()
    yield table(["model", "our score", "our bound", "toulbar2's score", "seconds"], rows)
    yield (
        f"`decode` ran on these and on every other model with a hard constraint, {tried} in all. "
        f"Proved infeasible: {', '.join(infeasible) or 'none'}. "
        f"No labelling found: {', '.join(missing) or 'none'}."
    )
