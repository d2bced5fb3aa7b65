"""What several test files share."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import latentsp as lsp

TIGHT = lsp.Solver(max_sweeps=5000, tolerance=1e-10)
# For tests of what holds after any number of sweeps. Every other status still fails them.
may_not_converge = pytest.mark.filterwarnings("ignore:.*did not converge:latentsp.StatusWarning")


def graph_of(model):
    return lsp.factor_graph(model.num_states, model.groups)


def as_if_wide(graph):
    """A small loopy graph without its junction tree, for calls that cannot name a `counting`."""
    return replace(graph, elimination_order=None, skeleton=replace(graph.skeleton, cliques=None))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def padded_potentials(graph, potentials, fill=np.nan):
    result = {name: np.full(shape, fill) for name, shape in graph.shapes.items()}
    for name, value in potentials.items():
        result[name][tuple(map(slice, value.shape))] = value
    return result


def tagger(params, x):
    return {"unary": x @ params["emit"], "edges": params["pair"]}


def segmenter(params, x):
    return {"unary": x @ params["emit"], "horizontal": params["pair"], "vertical": params["pair"]}


def zeros(features=3, states=3):
    return {"emit": np.zeros((features, states)), "pair": np.zeros((states, states))}


def noisy_examples(sizes, hidden=0.3, seed=0):
    """Runs of three labels seen through noise: inputs, and labels with a share hidden."""
    rng = np.random.default_rng(seed)
    truth = [(rng.integers(3) + np.cumsum(rng.random(size) < 0.3)) % 3 for size in sizes]
    inputs = [np.eye(3)[y] + 0.7 * rng.normal(size=(len(y), 3)) for y in truth]
    return inputs, [np.where(rng.random(len(y)) < hidden, -1, y) for y in truth]


def chain_data(sizes=(4, 6, 4, 6, 6, 4, 6), hidden=0.3, seed=0, **options):
    return lsp.dataset(
        [lsp.chain(n, 3) for n in sizes], *noisy_examples(sizes, hidden, seed), **options
    )


def grid_data(count=6, hidden=0.3, seed=0):
    return lsp.dataset(lsp.grid((3, 3), 3), *noisy_examples([9] * count, hidden, seed))


def cpu_mesh(devices):
    """conftest.py splits the CPU into four devices, so this works beside a single GPU too."""
    return jax.make_mesh((devices,), ("data",), devices=jax.devices("cpu")[:devices])


def run_script(body, devices=4):
    """Start Python on `body` and CPU devices, with latentsp, NumPy, JAX and these helpers."""
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", f"device_count={devices}")
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    return subprocess.Popen(
        [sys.executable, "-c", f"from helpers import *\n{body}"], env=environment
    )
