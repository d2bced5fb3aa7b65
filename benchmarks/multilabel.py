"""Multi-label data with a fully connected graph.

A network with one hidden layer of 128 and dropout gives each label's score; every two labels share
an edge. Adam, 1,000 minibatches of 64, C = 5 on the network and 1 on the edges, three sweeps a
step. Exact match uses the best labelling, and Hamming loss the likeliest labels.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, table
from benchmarks.networks import init_mlp, mlp, schedule


def model(params: dict, x: jax.Array, key: jax.Array | None) -> dict:
    unary = mlp(params["network"], x, key, dropout=0.5)
    return {
        "unary": jnp.stack([0 * unary, unary], 1),
        "edges": params["edges"][:, None, None] * jnp.array([[0.0, 0], [0, 1]]),
    }


def run(context: Context) -> Iterator[str]:
    rows = []
    for name in "yeast", "scene":
        data = context.load(f"{name}/{name}.npz")
        x, x_test = (
            (data[k] - data["x_train"].mean(0)) / data["x_train"].std(0)
            for k in ("x_train", "x_test")
        )
        size = data["y_train"].shape[1]
        for edges in [], list(itertools.combinations(range(size), 2)):
            graph = lsp.factor_graph([2] * size, {"edges": edges})
            start = {"network": init_mlp([x.shape[1], 128, size]), "edges": np.zeros(len(edges))}
            options = {
                "batch_size": 64,
                "sweeps_per_step": 3,
                "regularization": {"network": 5.0, "edges": 1.0},
            }
            fit = lsp.train(
                model,
                start,
                lsp.dataset(graph, x, data["y_train"]),
                **options,
                **schedule(1000, 1e-2),
            )
            best, likeliest = (
                np.array(
                    lsp.predict(
                        model,
                        fit.params,
                        lsp.dataset(graph, x_test),
                        joint=joint,
                        solver=lsp.Solver(100, 1e-3),
                    )
                )
                == data["y_test"]
                for joint in (True, False)
            )
            rows.append(
                [
                    name,
                    "all pairs" if edges else "none",
                    f"{best.all(1).mean():.1%}",
                    f"{1 - likeliest.mean():.4f}",
                ]
            )
    yield table(["data", "edges", "exact match", "Hamming loss"], rows)
