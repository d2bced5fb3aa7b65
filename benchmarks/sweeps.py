"""Time for one sweep.

The public `infer` under `jit`, on a 64×64 grid given as an edge list with one random table for each
edge, and on Cora's citation graph. A batch varies the unaries under `vmap`. Each time is a whole
call, set-up included, divided by its sweeps, and is the best of eight calls, or of two in a batch.
*Fixed* is 200 sweeps with `tolerance=0`, and 30 for PGMax 0.6.1, which runs on jax 0.7.2 and has no
convergence check. *Default* is `Solver()` run to its end, with its checks and its annealing.
On two cores a cell can differ by half from one run to the next.
"""

from collections.abc import Callable, Iterator

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import NOT_RUN, Context, fastest, pgmax, table

SWEEPS, PEER_SWEEPS = 200, 30
HEADER = "model", "product", "fixed (ms)", "default (ms, and sweeps)", "PGMax (ms)", "speed-ups"


def problem(edges: np.ndarray, states: int, batch: tuple[int, ...], scale: float = 1.0) -> tuple:
    rng, size = np.random.default_rng(0), edges.max() + 1
    unary, tables = (
        rng.normal(size=(*batch, size, states)),
        scale * rng.normal(size=(len(edges), states, states)),
    )
    return lsp.factor_graph(np.full(size, states), {"edges": edges}), {
        "unary": np.float32(unary),
        "edges": np.float32(tables),
    }


def compiled(graph: lsp.Graph, potentials: dict, counting: str | None = None) -> Callable:
    """From a temperature and a solver to the variables' marginals and the number of sweeps."""

    def marginals(
        graph: lsp.Graph, potentials: dict, temperature: float, solver: lsp.Solver
    ) -> tuple[jax.Array, jax.Array]:
        result = lsp.infer(
            graph, potentials, temperature=temperature, counting=counting, solver=solver
        )
        return result.marginals["unary"], result.sweeps

    if potentials["unary"].ndim == 3:
        marginals = jax.vmap(marginals, (None, {"unary": 0, "edges": None}, None, None))
    return jax.tree_util.Partial(jax.jit(marginals), *jax.device_put((graph, potentials)))


def per_sweep(
    context: Context, name: str, graph: lsp.Graph, potentials: dict, temperatures: tuple
) -> Iterator[list]:
    function = compiled(graph, potentials)
    function(1.0, lsp.Solver(1, 0.0))
    repeats = 2 if potentials["unary"].ndim == 3 else 8
    for temperature in temperatures:
        ours = fastest(repeats, function, temperature, lsp.Solver(SWEEPS, 0.0)) / SWEEPS
        sweeps = int(function(temperature, lsp.Solver())[1].max())
        default = fastest(repeats, function, temperature, lsp.Solver()) / sweeps
        peer = [NOT_RUN] * 2
        if context.pgmax:
            options = {"temperature": temperature, "sweeps": [PEER_SWEEPS], "repeats": repeats}
            theirs = pgmax(context.pgmax, graph, potentials, **options)["seconds"][0] / PEER_SWEEPS
            peer = [f"{1e3 * theirs:.2f}", f"{theirs / ours:.1f}×, {theirs / default:.1f}×"]
        yield [
            name,
            "sum" if temperature else "max",
            f"{1e3 * ours:.3f}",
            f"{1e3 * default:.3f} ({sweeps})",
            *peer,
        ]


def equal_accuracy(context: Context, edges: np.ndarray) -> str:
    graph, potentials = problem(edges, 8, (), scale=0.7)
    function, budgets = compiled(graph, potentials, "bethe"), [2, 3, 4, 6, 8, 12, 20]
    target = function(1.0, lsp.Solver(500, 1e-6))[0]
    enough = next(
        n for n in budgets if abs(function(1.0, lsp.Solver(n, 0.0))[0] - target).max() < 1e-3
    )
    rows = [
        ["latentsp", enough, f"{1e3 * fastest(20, function, 1.0, lsp.Solver(enough, 0.0)):.1f}"]
    ]
    if context.pgmax:
        result = pgmax(context.pgmax, graph, potentials, sweeps=budgets)
        index = np.flatnonzero(abs(result["marginals"] - np.asarray(target)).max((1, 2)) < 1e-3)[0]
        rows.append(["PGMax", budgets[index], f"{1e3 * result['seconds'][index]:.1f}"])
    return table(["to within 0.001 of the Bethe marginals, 8 states", "sweeps", "ms"], rows)


def run(context: Context) -> Iterator[str]:
    edges, rows = np.concatenate(list(lsp.grid((64, 64), 2).scopes.values())), []
    for states in 8, 2:
        for batch in (), (16,):
            name = f"grid, {states} states" + ", batch 16" * len(batch)
            rows += per_sweep(context, name, *problem(edges, states, batch), (1.0, 0.0))
    rows += per_sweep(context, "grid, 26 states", *problem(edges, 26, ()), (1.0,))
    rows += per_sweep(
        context,
        "Cora, 7 states",
        *problem(context.load("citation/cora.npz")["edges"], 7, ()),
        (1.0,),
    )
    yield table(HEADER, rows)
    yield equal_accuracy(context, edges)
