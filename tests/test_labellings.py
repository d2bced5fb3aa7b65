"""Each way to a best labelling, against enumeration, at every scale."""

import dataclasses
import itertools

import jax
import numpy as np
import oracles
import pytest
import suite
from helpers import graph_of
from oracles import Model, approx, assert_trees_close

import latentsp as lsp
from latentsp.algorithms.message_passing.wavefront import Wavefront
from latentsp.algorithms.search import by_buckets, cuts
from latentsp.algorithms.search.annealing import SimulatedAnnealing
from latentsp.algorithms.search.backtracking import Backtracking

CASES = list(itertools.product([1e-6, 1.0, 1e6], [None, -1e4, -1e30, -np.inf]))


def with_penalties(model, never, seed):
    rng = np.random.default_rng(seed)
    for tables in model.potentials.values():
        tables[rng.random(tables.shape) < 0.1 * (never is not None)] = never or 0
    return model


def attractive(seed, scale, never, states=2):
    """Potts weights ten orders of magnitude apart, with evidence and one-way constraints."""
    model, rng = oracles.lattice(seed, states=states), np.random.default_rng(seed)
    for name in model.groups:
        model.potentials[name] = scale * 10 ** rng.uniform(-9, 1, (6, 1, 1)) * np.eye(states)
        model.potentials[name][::2] = scale * np.eye(states)
    model.potentials["unary"] *= scale
    if never is not None:
        model.potentials["unary"][[0, 8], [0, 1]] = never
        model.potentials["vertical"][:3, 0, 1] = never if states == 2 else 0
    return model


def test_a_cut_is_exact_on_submodular_models_and_declines_others():
    for seed, (scale, never) in enumerate(CASES * 3):
        model = attractive(seed, scale, never)
        suite.check_method(cuts.MinimumCut, graph_of(model), model, is_exact=True)
        model = with_penalties(oracles.lattice(seed, scale), never, seed)
        suite.check_method(cuts.MinimumCut, graph_of(model), model)
    model = attractive(0, 1.0, None)
    assert lsp.decode(graph_of(model), model.potentials).method == "minimum cut"


def test_expansion_moves_solve_metric_models():
    models = [attractive(seed, *case, states=3) for seed, case in enumerate(CASES)]
    assert sum(suite.check_method(cuts.Expansion, graph_of(m), m) for m in models) >= len(CASES) - 1


@pytest.mark.parametrize(
    "method, solves",
    [
        (by_buckets.Eliminating, 12),
        (by_buckets.MiniBuckets, 8),
        (by_buckets.NeighbourhoodSearch, 12),
        (SimulatedAnnealing, 9),
    ],
)
def test_a_method_on_frustrated_models(method, solves, monkeypatch):
    monkeypatch.setattr(by_buckets, "CLUSTER_ENTRIES", 12)
    monkeypatch.setattr(by_buckets, "NEIGHBOURHOOD_ENTRIES", 18)
    models = [
        with_penalties(oracles.loopy(i, scale), never, i) for i, (scale, never) in enumerate(CASES)
    ]
    is_exact = method is by_buckets.Eliminating
    assert sum(suite.check_method(method, graph_of(m), m, is_exact) for m in models) >= solves


def test_backtracking_leaves_a_start_that_breaks_a_constraint_whenever_that_can_be_done():
    repaired = 0
    for seed, never in enumerate([-1e9, -np.inf] * 20):
        model = with_penalties(with_penalties(oracles.loopy(seed), never, seed), never, seed + 99)
        start, best = (
            suite.labelling_by(method, graph_of(model), model) for method in (None, Backtracking)
        )
        assert (best.score > -1e8) == (model.scores().max() > -1e8)
        repaired += start.score < -1e8 < best.score
    assert repaired >= 10


def test_the_wavefront():
    def small(seed=0, scale=1.0):
        return oracles.lattice(seed, scale, states=3)

    suite.check_algorithm(
        Wavefront.on(dataclasses.replace(lsp.grid((3, 3), 3), lattice=(3, 3))),
        small,
        lsp.Solver(),
        0.05,
    )


def test_under_jit_the_wavefront_finds_the_cuts_optimum_on_a_wide_grid():
    graph, rng = lsp.grid((32, 40), 2), np.random.default_rng(0)
    weights = {name: lsp.Potts(rng.random(len(rows))) for name, rows in graph.scopes.items()}
    unaries = rng.normal(size=(2, 32 * 40, 2))
    unaries[1, ::7, 0] = -1e9
    batch = jax.vmap(
        lambda u: lsp.decode(graph, weights | {"unary": u}, solver=lsp.Solver(500, 1e-6))
    )(unaries)
    assert batch.method == "wavefront"
    for unary, score, bound in zip(unaries, batch.score, batch.bound, strict=True):
        best = lsp.decode(graph, weights | {"unary": unary})
        assert best.optimal and best.score <= bound < best.score + 0.1
        assert score == approx(best.score, abs=0.05)


def spin_glass():
    rng = np.random.default_rng(0)
    pairs = list(itertools.combinations(range(40), 2))
    return lsp.factor_graph([2] * 40, {"e": pairs}), {"e": lsp.Potts(rng.normal(size=len(pairs)))}


def test_the_search_repeats_and_ctrl_c_gives_the_best_so_far(monkeypatch):
    monkeypatch.setattr(by_buckets, "SEARCH_WORK", 1e7)
    first, again = (lsp.decode(*spin_glass(), solver=lsp.Solver(tolerance=0.1)) for _ in range(2))
    np.testing.assert_array_equal(first.labels, again.labels)
    assert not first.optimal and first.method != "message passing"

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(by_buckets.MiniBuckets, "run", interrupt)
    with pytest.warns(lsp.StatusWarning, match="interrupted"):
        early = lsp.decode(*spin_glass(), seconds=60)
    assert early.status == lsp.Status.INTERRUPTED and early.score < first.score <= early.bound
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda *model: lsp.decode(*model, seconds=1))(*spin_glass())


def test_mini_buckets_bound_ln_z_and_are_exact_when_nothing_is_split():
    for seed, (scale, never) in enumerate(CASES):
        model = with_penalties(oracles.loopy(seed, scale), never, seed)
        if model.scores().max() == -np.inf:
            continue
        value, marginals = model.enumerate()
        split, whole = (
            lsp.mini_buckets(graph_of(model), model.potentials, max_entries=n) for n in (12, 100)
        )
        assert (never or not split.is_exact) and value <= split.bound and whole.is_exact
        assert value <= whole.bound <= value + 1e-5 * (1 + model.scale() + abs(value))
        assert_trees_close(whole.marginals, {"unary": marginals["unary"]})
        np.testing.assert_allclose(split.marginals["unary"].sum(1), 1)
    with pytest.warns(lsp.StatusWarning, match="infeasible"):
        model = Model([2] * 3, {"e": [(0, 1), (1, 2), (2, 0)]})
        lsp.mini_buckets(graph_of(model), {"e": np.where(np.eye(2), -np.inf, 0)})
