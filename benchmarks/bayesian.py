"""Bayesian networks with missing cells.

Rows are drawn from each network, and a fifth of the cells are removed. A time is that of a new
process that reads them, learns the tables by EM and writes a BIF file. Scores are the mean
log-likelihood of 5,000 new rows. pyAgrum gets our default prior, and stops at a change of 1e-4.
Queries are compared on 50 rows of evidence, with from 2% to 90% of the cells known, and pyAgrum
reads the network from a file that we wrote.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import NOT_RUN, Context, run_peer, table, timed
from latentsp.estimators import BayesianNetwork

NETWORKS = "asia", "child", "alarm", "hailfinder", "win95pts", "andes"
MOST_ROWS_FOR_PEER = 5000


def load(context: Context, name: str) -> BayesianNetwork:
    return BayesianNetwork.from_bif(context.data / f"bif/{name}.bif.gz")


def written(network: BayesianNetwork, frame: object, folder: Path) -> dict[str, str]:
    """The files that the peers' scripts read."""
    network.to_bif(folder / "network.bif")
    frame.to_csv(folder / "rows.csv", index=False)
    return {"network": str(folder / "network.bif"), "rows": str(folder / "rows.csv")}


def learned(context: Context, name: str, rows: int, folder: Path) -> list[str]:
    frame = (network := load(context, name)).sample(rows, 2)
    holes = np.random.default_rng(2).random(frame.shape) < 0.2
    given = written(network, frame.mask(holes), folder) | {"prior": network.prior}
    unseen, fitted, cells = network.sample(5000, 3), str(folder / "fitted.bif"), []
    peer = context.pyagrum if rows <= MOST_ROWS_FOR_PEER else None
    for python, script in (sys.executable, "run_network.py"), (peer, "run_pyagrum.py"):
        if python:
            seconds = timed(run_peer, python, script, fitted=fitted, **given)[1]
            cells += [f"{seconds:.1f}", f"{BayesianNetwork.from_bif(fitted).score(unseen):.3f}"]
        else:
            cells += [NOT_RUN] * 2
    return [name, f"{rows:,}", *cells, f"{network.score(unseen):.3f}"]


def queried(context: Context, name: str, folder: Path) -> list[str]:
    network, rng = load(context, name), np.random.default_rng(0)
    # pyAgrum refuses names such as ">=7.5", so both get numbers for states.
    network.states_ = {x: [f"s{k}" for k in range(len(own))] for x, own in network.states_.items()}
    frame = network.sample(50)
    is_known = rng.random(frame.shape) < np.geomspace(0.02, 0.9, len(frame))[:, None]
    places = rng.integers(frame.shape[1], size=len(frame))
    is_known[np.arange(len(frame)), places] = False
    frame, asked = frame.where(is_known), frame.columns[places].tolist()
    pairs = list(zip(asked, frame.iloc, strict=False))
    ours, seconds = timed(lambda: [p for pair in pairs for p in network.query(*pair).values()])
    cells = [name, str(frame.shape[1]), f"{1000 * seconds / len(frame):.0f}"]
    if not context.pyagrum:
        return [*cells, NOT_RUN]
    given = written(network, frame, folder)
    theirs = run_peer(context.pyagrum, "run_pyagrum.py", asked=asked, **given)["answers"]
    return [*cells, f"{abs(theirs - ours).max():.0e}"]


def run(context: Context) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield table(
            ["network", "variables", "ms a query", "largest difference from pyAgrum"],
            (queried(context, name, Path(folder)) for name in NETWORKS),
        )
        yield table(
            ["network", "rows", "seconds", "score", "pyAgrum, seconds", "score", "true network"],
            (
                learned(context, name, rows, Path(folder))
                for name in ("alarm", "hailfinder")
                for rows in (500, 5000, 50_000)
            ),
        )
