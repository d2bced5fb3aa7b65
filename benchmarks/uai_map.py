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
    """The score, by our tables, of toulbar2's best labelling."""
    if evidence is not None:
        allowed = (evidence[:, None] < 0) | (evidence[:, None] == np.arange(graph.max_states))
        potentials = potentials | {"unary": np.where(allowed, potentials["unary"], -np.inf)}
    with tempfile.TemporaryDirectory() as folder:
        lsp.write_uai(path := Path(folder) / "model.LG", graph, potentials)
        command = [
            sys.executable,
            PEERS / "run_toulbar2.py",
            path,
            str(math.ceil(seconds)),
            Path(folder) / "labels",
        ]
        subprocess.run(command, capture_output=True, check=True)
        labels = np.array((Path(folder) / "labels").read_text().split(), int)
    if not labels.size:
        return -np.inf
    scopes = {"unary": np.arange(len(labels))[:, None], **graph.scopes}
    return sum(
        potentials[name][(np.arange(len(rows)), *labels[rows].T)].sum()
        for name, rows in scopes.items()
    )


def run(context: Context) -> Iterator[str]:
    rows, missing, infeasible, proved = [], [], [], 0
    everything = instances(context.data)
    for instance in everything:
        model = instance.read()
        best, seconds = timed(lsp.decode, *model)
        proved += bool(best.optimal)
        if best.score == -np.inf:
            (infeasible if best.status == lsp.Status.INFEASIBLE else missing).append(instance.name)
        if instance.path.parent.name in ("map", "toulbar2") or instance.family in (
            "Pedigree",
            "linkage",
        ):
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
        f"Of all {len(everything)} models, `decode` proves the optimum on {proved}. Proved infeasible: "
        f"{', '.join(infeasible) or 'none'}. No labelling found: {', '.join(missing) or 'none'}."
    )
