"""Time PGMax on one model. Runs in PGMax's own environment: see docs/benchmarks.md.

Usage: run_pgmax.py MODEL.npz RESULT.npz
"""

import sys
import time

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup


def build(model):
    """A factor graph with one group for each `scopes_*` array, and its variables."""
    counts = model["num_states"].astype(int)
    variables = vgroup.NDVarArray(num_states=counts, shape=counts.shape)
    graph = fgraph.FactorGraph(variable_groups=variables)
    for name in (key for key in model if key.startswith("scopes_")):
        scopes = [[variables[int(i)] for i in row] for row in model[name]]
        tables = model[name.replace("scopes_", "tables_")].astype(np.float64)
        if tables.ndim == 3:
            group = fgroup.PairwiseFactorGroup(scopes, log_potential_matrix=tables)
        else:
            states = np.indices(tables.shape[1:]).reshape(tables.ndim - 1, -1).T
            group = fgroup.EnumFactorGroup(scopes, states, tables.reshape(len(tables), -1))
        graph.add_factors(group)
    return graph, variables


def main(source, target):
    model = dict(np.load(source))
    graph, variables = build(model)
    jax.devices()
    start = time.perf_counter()
    solver = infer.build_inferer(graph.bp_state, backend="bp")
    setup = time.perf_counter() - start
    options = {"temperature": float(model["temperature"]), "damping": float(model["damping"])}
    unary = model["unary"]
    first, seconds, marginals = [], [], []
    for sweeps in model["sweeps"].tolist():

        def run(unary, sweeps=sweeps):
            arrays = solver.init(evidence_updates={variables: unary})
            arrays = solver.run(arrays, num_iters=sweeps, **options)
            return infer.get_marginals(solver.get_beliefs(arrays))[variables]

        compiled = jax.jit(jax.vmap(run) if unary.ndim == 3 else run)
        times = []
        for _ in range(1 + int(model["repeats"])):
            start = time.perf_counter()
            result = compiled(unary).block_until_ready()
            times.append(time.perf_counter() - start)
        first.append(times[0])
        seconds.append(min(times))
        marginals.append(result)
    np.savez(target, setup=setup, first=first, seconds=seconds, marginals=marginals)


if __name__ == "__main__":
    main(*sys.argv[1:])
