"""UAI models: marginals and bounds.

Every model with a valid published partition function, with the default solver. Cells give the mean
over a family of the marginals' mean total-variation error, the seconds of a compiled call, and how
many converged. A dash in place of an error means no published marginals, or NaN from PGMax.
PGMax runs 200 sweeps with damping 0.5, on the pairwise models with one state count and no evidence.
On two models of the family DBN, "bethe" (loopy belief propagation) has several fixed points. Noise
in the scores with a standard deviation of 0.02 can decide which it reaches, and so its error.
The second table compares `mini_buckets`, with its defaults, on the families with marginals.
"""

from collections import defaultdict
from collections.abc import Iterator

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, pgmax, table, timed
from benchmarks.uai_models import instances


def error(marginals: np.ndarray, truth: np.ndarray | None) -> float:
    return np.nan if truth is None else abs(np.asarray(marginals) - truth).sum(1).mean() / 2


def cell(runs: list[tuple]) -> str:
    if not runs:
        return "–"
    errors, seconds, converged = zip(*runs, strict=True)
    parts = [
        "–" if np.isnan(errors).any() else f"{np.mean(errors):.3f}",
        f"{np.mean(seconds):.2f} s",
    ]
    return ", ".join(parts + ([] if None in converged else [f"{sum(converged)}/{len(runs)}"]))


def run(context: Context) -> Iterator[str]:
    results: dict = defaultdict(lambda: defaultdict(list))
    holds, unconverged, compared = [], [], defaultdict(list)
    for instance in instances(context.data):
        if instance.log_partition is None:
            continue
        graph, potentials, evidence = model = instance.read()
        truth, runs = instance.marginals(graph), results[instance.family]
        first = lsp.infer(*model, counting="trw", solver=lsp.Solver(1))
        last, seconds = timed(lsp.infer, *model, counting="trw")
        runs["trw"].append((error(last.marginals["unary"], truth), seconds, bool(last.converged)))
        # Published values have six digits.
        holds.append(
            all(
                instance.log_partition - 1e-5 * abs(instance.log_partition) <= r.bound < np.inf
                for r in (first, last)
            )
        )
        unconverged += [] if last.converged else [instance.name]
        if truth is not None:
            estimate, seconds = timed(lsp.mini_buckets, *model)
            compared[instance.family].append(
                [
                    *(error(r.marginals["unary"], truth) for r in (last, estimate)),
                    *(r.bound - instance.log_partition for r in (last, estimate)),
                    seconds,
                ]
            )
            for name in "uniform", "bethe":
                result, seconds = timed(lsp.infer, *model, counting=name)
                runs[name].append(
                    (error(result.marginals["unary"], truth), seconds, bool(result.converged))
                )
        is_plain = (
            all(len(shape) <= 3 for shape in graph.shapes.values())
            and len(set(graph.num_states)) == 1
        )
        if context.pgmax and truth is not None and is_plain and (evidence < 0).all():
            peer = pgmax(
                context.pgmax,
                graph,
                jax.tree.map(np.float32, potentials),
                sweeps=[200],
                damping=0.5,
                repeats=1,
            )
            runs["PGMax"].append((error(peer["marginals"][0], truth), peer["seconds"][0], None))
        jax.clear_caches()
    columns = ["trw", "uniform", "bethe", "PGMax"]
    yield table(
        ["family", *columns],
        [[family, *(cell(runs[c]) for c in columns)] for family, runs in results.items()],
    )
    rows = ([name, *(f"{x:z.3f}" for x in np.mean(own, 0))] for name, own in compared.items())
    yield table(
        [
            "family",
            "error, trw",
            "mini-buckets",
            "bound above ln Z, trw",
            "mini-buckets",
            "seconds",
        ],
        rows,
    )
    yield (
        "The bound is finite and not below the truth, after one sweep and at the end, on "
        f"{sum(holds)} of {len(holds)} models. "
        f"The default converges on {len(holds) - len(unconverged)}."
    ) + "".join(f" It says that it did not on {name}." for name in unconverged)
