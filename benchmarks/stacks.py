"""Different graphs in one batch.

64 triangulations of 80 to 120 random points have random unaries and share one random table. Their
marginals come from `predict_marginals` on a `dataset` of the graphs; from `infer` under `vmap`, on
the stacked results of `pad_graphs`; and from `infer` on their disjoint union, built as one graph,
which gives one status for all. Cells give the milliseconds for a sweep: the difference between
calls of 75 sweeps and of 25, each the best of five, taken in turn.
"""

from collections.abc import Callable, Iterator

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, table, timed
from benchmarks.peers.run_hidden import meshes

FEW, MANY = 25, 75


def model(pair: jax.Array, unary: jax.Array) -> dict:
    return {"unary": unary, "edges": pair}


def marginals(graph: lsp.Graph, unary: jax.Array, pair: jax.Array, solver: lsp.Solver) -> jax.Array:
    return lsp.infer(graph, model(pair, unary), solver=solver).marginals["unary"]


def three_ways(states: int) -> list[Callable[[lsp.Solver], object]]:
    rng = np.random.default_rng(0)
    graphs, unaries, _ = meshes(64, states, rng)
    pair = np.float32(rng.normal(0, 0.3, (states, states)))
    data = lsp.dataset(graphs, unaries, pad_inputs=True)

    stack = jax.tree.map(lambda *x: np.stack(x), *lsp.pad_graphs(graphs))
    size = max(map(len, unaries))
    padded = np.float32([np.pad(x, ((0, size - len(x)), (0, 0))) for x in unaries])
    on_stack = jax.jit(jax.vmap(marginals, (0, 0, None, None)))

    starts = np.cumsum([0, *map(len, unaries)])
    edges = [graph.scopes["edges"] + start for graph, start in zip(graphs, starts, strict=False)]
    union = lsp.factor_graph(np.full(starts[-1], states), {"edges": np.concatenate(edges)})
    return [
        lambda solver: lsp.predict_marginals(model, pair, data, solver=solver),
        jax.tree_util.Partial(on_stack, stack, padded, pair),
        jax.tree_util.Partial(jax.jit(marginals), union, np.float32(np.concatenate(unaries)), pair),
    ]


def run(context: Context) -> Iterator[str]:
    rows = []
    for states in 21, 4:
        ways, solvers = three_ways(states), [lsp.Solver(FEW, 0.0), lsp.Solver(MANY, 0.0)]
        rounds = [[[timed(way, x)[1] for way in ways] for x in solvers] for _ in range(5)]
        few, many = np.min(rounds, 0)
        rows.append([states, *(f"{x:.2f}" for x in 1e3 * (many - few) / (MANY - FEW))])
    yield table(["states", "`dataset`", "`vmap`", "union"], rows)
