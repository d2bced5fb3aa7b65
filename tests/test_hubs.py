"""Loopy graphs in which a few variables have hundreds of neighbours."""

import jax
import numpy as np
import pytest
from oracles import approx
from scipy import special

import latentsp as lsp

STATES = 7


def two_hubs(leaves):
    """Variables 0 and 1, joined to every other: 0 as the first end of its edges, 1 as the last."""
    others = np.arange(2, leaves + 2)
    edges = np.r_[np.c_[0 * others, others], np.c_[others, 0 * others + 1]]
    return lsp.factor_graph([STATES] * (leaves + 2), {"edges": edges})


def random_scores(leaves, coupling, seed):
    rng = np.random.default_rng(seed)
    tables = coupling * rng.normal(size=(2 * leaves, STATES, STATES))
    return {"unary": rng.normal(size=(leaves + 2, STATES)), "edges": tables}


def log_partition(scores):
    """Given the two hubs, the leaves are independent."""
    unary, (first, second) = scores["unary"], np.split(scores["edges"], 2)
    leaves = special.logsumexp(first[:, :, None] + second.mT[:, None] + unary[2:, None, None], -1)
    return special.logsumexp(unary[0][:, None] + unary[1] + leaves.sum(0))


@pytest.mark.parametrize("counting", ["bethe", "trw"])
@pytest.mark.parametrize("coupling", [0, 1e-6, 1e-3, 0.01])
def test_the_constant_in_a_hubs_messages_changes_neither_value_nor_bound(coupling, counting):
    graph = two_hubs(400)
    for seed in range(3):
        scores = random_scores(400, coupling, seed)
        found, truth = lsp.infer(graph, scores, counting=counting), log_partition(scores)
        assert found.log_partition == approx(truth, abs=0.05)
        assert truth <= found.bound <= (truth + 0.1 if counting == "trw" else np.inf)


@pytest.mark.parametrize("coupling", [0.3, 0.5, 1])
def test_the_default_converges_to_its_bound_on_hubs(coupling):
    scores = random_scores(400, coupling, 0)
    found = lsp.infer(two_hubs(400), scores)
    assert found.converged
    assert found.log_partition == approx(float(found.bound), rel=1e-4)
    assert found.log_partition >= log_partition(scores)


@pytest.mark.slow
def test_short_warm_starts_reach_the_same_fixed_point():
    """As in training, which takes a few sweeps in each step."""
    graph, scores = two_hubs(400), random_scores(400, 0.3, 0)
    sweep = jax.jit(lambda m: lsp.infer(graph, scores, messages=m, solver=lsp.Solver(20, 1e-4)))
    messages = jax.tree.map(np.zeros_like, (best := lsp.infer(graph, scores)).messages)
    for _ in range(60):
        messages = (found := sweep(messages)).messages
    assert found.log_partition == approx(float(best.log_partition), abs=0.05)


@pytest.mark.slow
def test_a_factor_on_hundreds_of_variables_is_not_taken_for_infeasible():
    """Its messages share a constant that grows with its width, as a hub's do with the degree."""
    unary = 0.8 * np.random.default_rng(0).normal(size=(603, 2))
    loop = 600 + np.array([[0, 1], [1, 2], [0, 2]])
    graph = lsp.factor_graph([2] * 603, {"all": [np.arange(600)], "loop": loop})
    scores = {"unary": unary, "all": lsp.Cardinality([0, 0, -np.inf])}
    none_on = unary[:600, 0].sum() + special.logsumexp(unary[600:], 1).sum()
    truth = none_on + np.log1p(np.exp(np.diff(unary[:600])).sum())
    assert lsp.infer(graph, scores).log_partition == approx(truth, abs=0.01)
    assert truth <= lsp.infer(graph, scores, counting="uniform").log_partition < np.inf
