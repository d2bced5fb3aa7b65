"""The pseudo-likelihood, against the conditionals of the joint table."""

import itertools

import jax
import numpy as np
import optax
import oracles
import pytest
from helpers import chain_data, graph_of, tagger, zeros
from oracles import approx
from scipy import special

import latentsp as lsp


def by_enumeration(model, potentials, labellings, t):
    scores = model.scores(potentials) / t
    conditionals = sum(special.log_softmax(scores, axis) for axis in range(scores.ndim))
    return -t * conditionals[*labellings.T].sum()


def test_the_value_and_gradient_equal_enumeration():
    graph, optimizer = graph_of(oracles.loopy()), optax.sgd(1.0)
    for seed in range(8):
        model, rng, t = oracles.loopy(seed, 1 + seed), np.random.default_rng(seed), 0.5 + seed % 3
        labellings, start = rng.integers(model.num_states, size=(4, 5)), model.potentials
        fit = lsp.train(
            lsp.linear,
            start,
            lsp.dataset(graph, labels=labellings),
            criterion="pseudolikelihood",
            regularization=0.0,
            temperature=t,
            optimizer=optimizer,
            max_steps=1,
        )
        direction = jax.tree.map(lambda x, rng=rng: rng.normal(size=x.shape), start)
        gradient = {name: start[name] - np.asarray(fit.params[name]) for name in start}
        expected = oracles.slope(
            lambda x, own=(model, labellings, t): by_enumeration(own[0], x, *own[1:]),
            start,
            direction,
        )
        assert fit.objective[0] == approx(by_enumeration(model, start, labellings, t), rel=1e-4)
        assert oracles.dot(gradient, direction) == approx(expected, abs=1e-3)


def test_with_l1_it_finds_which_edges_exist():
    pairs, truth = np.array(list(itertools.combinations(range(10), 2))), np.zeros(45)
    truth[[0, 1, 9, 30, 44]] = 1, 1, 1, -1, -1
    spins = np.indices([2] * 10).reshape(10, -1).T
    chances = special.softmax((spins[:, pairs[:, 0]] == spins[:, pairs[:, 1]]) @ truth)
    samples = np.random.default_rng(0).choice(spins, 2000, p=chances)
    data = lsp.dataset(lsp.factor_graph([2] * 10, {"edges": pairs}), labels=samples)

    def model(couplings, _):
        return {"edges": couplings[:, None, None] * np.eye(2)[None]}

    fit = lsp.train(model, np.zeros(45), data, criterion="pseudolikelihood", l1=120.0)
    np.testing.assert_array_equal(np.sign(fit.params), np.sign(truth))
    np.testing.assert_allclose(fit.params, truth, atol=0.3)


def test_hidden_labels_are_refused_by_name():
    with pytest.raises(ValueError, match="pseudolikelihood.*hidden"):
        lsp.train(tagger, zeros(), chain_data(), criterion="pseudolikelihood")
