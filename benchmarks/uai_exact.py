"""UAI models: reading and exact answers.

Every model is read, and those whose published answers have been confirmed are solved by `exact`.
The command is timed from a cold start, for marginals, on every sixth model.
"""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, table, timed
from benchmarks.uai_models import instances


def run(context: Context) -> Iterator[str]:
    everything, matches, errors, times = instances(context.data), [], [], []
    for instance in everything:
        graph, potentials, evidence = instance.read()
        if instance.facts.get("status") == "confirmed":
            result, seconds = timed(lsp.exact, graph, potentials, evidence)
            matches.append(
                float(f"{result.log_partition / np.log(10):.6g}")
                == float(instance.facts["published_log10_z"])
            )
            errors.append(abs(result.marginals["unary"] - instance.marginals(graph)).max())
            times.append(seconds)
    cold = []
    for instance in everything[::6]:
        evidence = ["--evidence", instance.evidence_path] if instance.evidence_path else []
        done, seconds = timed(
            subprocess.run,
            [sys.executable, "-m", "latentsp", "solve", instance.path, *evidence],
            capture_output=True,
        )
        if done.returncode not in (0, 3, 4):
            raise RuntimeError(done.stderr.decode())
        cold.append(seconds)
    rows = {
        "models read": len(everything),
        "partition functions equal to the printed digits": f"{sum(matches)} of {len(matches)}",
        "largest error in a marginal": f"{max(errors):.1e}",
        "`exact`, median and longest (s)": f"{np.median(times):.1f}, {max(times):.1f}",
        "cold `latentsp solve`, median and longest (s)": f"{np.median(cold):.1f}, {max(cold):.1f}",
    }
    yield table(["", "result"], rows.items())
