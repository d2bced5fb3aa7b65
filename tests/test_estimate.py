"""Estimates of the true marginals and ln Z, against enumeration and elimination."""

import itertools
import math

import jax
import numpy as np
import oracles
import pytest
from helpers import graph_of
from oracles import approx

import latentsp as lsp
from benchmarks.estimates import BITS, parity_code
from latentsp.algorithms.exact.buckets import Buckets
from latentsp.algorithms.sampling import estimating, particles
from latentsp.algorithms.sampling.population import Population
from latentsp.model.tables import Term


def with_zeros(seed):
    model, rng = oracles.loopy(seed, scale=seed % 3 + 0.5), np.random.default_rng(seed)
    for table in model.potentials.values():
        table[:, 1:][rng.random(table[:, 1:].shape) < 0.15 * (seed % 2)] = -np.inf
    return model


@pytest.mark.parametrize("seed", range(6))
def test_it_is_exact_if_that_fits(seed):
    model, evidence = with_zeros(seed), [-1, -1, 0, -1, -1]
    found = lsp.estimate(graph_of(model), model.potentials, evidence)
    value, marginals = model.enumerate(allowed=evidence)
    assert found.is_exact and found.method == "elimination" and found.status == lsp.Status.OK
    assert found.log_partition == approx(value) and value <= found.bound < value + 1e-3
    np.testing.assert_allclose(found.marginals["unary"], marginals["unary"], atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_both_samplers_equal_enumeration(seed):
    model, rng = with_zeros(seed), np.random.default_rng(seed)
    terms = [Term(tuple(scope), table) for *_, scope, table in model.regions()]
    order, (value, marginals) = rng.permutation(5).tolist(), model.enumerate()
    (buckets := Buckets(terms, order, 4)).upward(1)
    assert not buckets.is_exact
    for sampler in lambda *given: particles.run(buckets, *given), Population(terms, order).run:
        runs = [sampler(4000, rng, math.inf) for _ in range(8)]
        found, (low, high) = particles.pooled(runs), particles.plausible_range(runs)
        error = np.square(found.marginals - marginals["unary"][order]).sum()
        assert found.log_partition == approx(value, abs=0.05) and low - 0.01 < value < high + 0.01
        assert error < min(2e-3, 10 * particles.variance(runs))
        assert sampler(10, rng, 0) is None


def test_a_spin_glass_with_several_modes(monkeypatch):
    """Its mini-buckets and loopy belief propagation are both far off."""
    monkeypatch.setattr(estimating, "LARGEST_CLUSTER", 16)
    monkeypatch.setattr(estimating, "DEFAULT_SECONDS", 2.0)
    rng, pairs = np.random.default_rng(0), list(itertools.combinations(range(18), 2))
    graph = lsp.factor_graph([2] * 18, {"edges": pairs})
    potentials = {
        "unary": rng.normal(0, 0.3, (18, 2)),
        "edges": rng.normal(0, 3, (153, 1, 1)) * np.eye(2),
    }
    truth = lsp.exact(graph, potentials)
    found, again = (lsp.estimate(graph, potentials, max_bytes=0) for _ in range(2))
    assert not found.is_exact and found.bound > truth.log_partition
    assert found.log_partition == approx(truth.log_partition, abs=0.3)
    np.testing.assert_allclose(found.marginals["unary"], truth.marginals["unary"], atol=0.05)
    np.testing.assert_array_equal(found.marginals["unary"], again.marginals["unary"])
    hurried = lsp.estimate(graph, potentials, seconds=1e-6, max_bytes=0)
    assert hurried.bound > truth.log_partition and hurried.method == "mini-buckets"


def test_ctrl_c_gives_the_best_so_far_if_there_is_one(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = oracles.loopy(0)
    monkeypatch.setattr(estimating, "LARGEST_CLUSTER", 4)
    monkeypatch.setattr(estimating.GuidedSampling, "run", interrupt)
    with pytest.warns(lsp.StatusWarning, match="interrupted"):
        early = lsp.estimate(graph_of(model), model.potentials, max_bytes=0)
    assert early.method == "mini-buckets" and early.bound >= model.enumerate()[0]
    monkeypatch.setattr(estimating.WeightedMiniBuckets, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lsp.estimate(graph_of(model), model.potentials)


def test_it_decodes_a_parity_code():
    graph, checks = parity_code(np.random.default_rng(0))
    is_flipped = np.arange(BITS) % 20 == 0
    unary = np.log(np.where(is_flipped[:, None] == [False, True], 0.95, 0.05))
    found = lsp.estimate(graph, {"unary": unary, "checks": checks})
    assert not found.marginals["unary"].argmax(1).any()


def test_a_factor_too_wide_to_list_gets_message_passing():
    graph, ones = lsp.factor_graph([2] * 40, {"all": [range(40)]}), np.arange(41)
    found = lsp.estimate(graph, {"all": lsp.Cardinality(np.where(ones == 10, 0, -np.inf))})
    assert found.is_exact and found.log_partition == approx(math.log(math.comb(40, 10)))
    np.testing.assert_allclose(found.marginals["unary"][:, 1], 0.25, atol=1e-4)


def test_bad_input_and_impossible_evidence():
    graph, same = lsp.grid((2, 2), 2), {"horizontal": np.where(np.eye(2), 0, -np.inf)}
    with pytest.warns(lsp.StatusWarning):
        found = lsp.estimate(graph, same, [0, 1, -1, -1])
    assert found.status == lsp.Status.INFEASIBLE and found.log_partition == -np.inf
    with pytest.raises(ValueError, match="seconds"):
        lsp.estimate(graph, same, seconds=0)
    with pytest.raises(TypeError, match="jit"):
        jax.jit(lambda potentials: lsp.estimate(graph, potentials))(same)
