"""Everything behind a seam passes the shared suite, including two that are not in the package."""

import numpy as np
import oracles
import pytest
import suite
from helpers import TIGHT
from newcomers import MeanField, Parity

import latentsp as lsp
from latentsp.algorithms.exact.chain import Chain
from latentsp.algorithms.exact.forest import Forest
from latentsp.algorithms.exact.junction import JunctionTree
from latentsp.algorithms.message_passing.block_descent import BlockDescent, FixedSweeps
from latentsp.algorithms.settings import check_settings
from latentsp.learning.criteria.marginal import Marginal
from latentsp.learning.criteria.program1 import check_program

FACTORS = {
    "potts": (lsp.Potts, lambda w, s: w * (s[0] == s[1]), 2, ()),
    "truncated": (
        lambda w: lsp.TruncatedLinear(w, 2),
        lambda w, s: -w * min(abs(s[0] - s[1]), 2),
        2,
        (),
    ),
    "cardinality": (lsp.Cardinality, lambda w, s: w[min(np.count_nonzero(s), 2)], 3, (3,)),
    "parity": (Parity, lambda w, s: w[sum(s) % 2], 3, (2,)),
}
ALGORITHMS = {
    "chain": (Chain(), oracles.path, TIGHT, 0),
    "forest": (Forest(), oracles.forest, TIGHT, 0),
    "junction tree": (JunctionTree(), oracles.loopy, TIGHT, 0),
    "block descent": (BlockDescent(), oracles.loopy, TIGHT, 0.05),
    "fixed sweeps": (FixedSweeps(), oracles.loopy, lsp.Solver(unroll=6), 0.05),
    "mean field": (MeanField(), oracles.loopy, TIGHT, 0.05),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_kind(name):
    suite.check_factor(*FACTORS[name])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm(name):
    algorithm, make, solver, error = ALGORITHMS[name]
    suite.check_algorithm(algorithm, make, lsp.Solver(unroll=solver.unroll), error)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithms_adjoint(name, float64):
    suite.check_adjoint(*ALGORITHMS[name][:3])


def softmax_margin(model, potentials, labels):
    augmented = potentials | {"unary": potentials["unary"] + ~model.mask(labels)}
    return model.enumerate(augmented, None, 0.7)[0] - model.enumerate(potentials, labels, 0.7)[0]


def log_loss(model, potentials, labels):
    return -np.log(model.enumerate(potentials, None, 0.7)[1]["unary"][labels == 0, 0]).sum()


@pytest.mark.parametrize("make", [oracles.path, oracles.forest, oracles.loopy])
def test_each_criterion(make, float64):
    suite.check_criterion(
        lambda g: check_program(g, 0.7, None, "hamming", TIGHT), softmax_margin, make
    )
    suite.check_criterion(lambda g: Marginal(check_settings(g, 0.7, None, TIGHT)), log_loss, make)


def test_a_new_factor_kind_is_trained_like_any_other():
    bits = np.random.default_rng(0).integers(2, size=(30, 2))
    labels = np.column_stack([bits, bits.sum(1) % 2, bits[:, 0]])
    data = lsp.dataset(
        lsp.factor_graph([2] * 4, {"f": [(0, 1, 2), (1, 2, 3)]}), np.zeros(30), labels
    )
    even, odd = lsp.train(lambda w, _: {"f": Parity(w)}, np.zeros(2), data).params
    assert even > odd + 2


def test_groups_of_different_kinds_can_share_a_family():
    model, distance = oracles.lattice(states=3), abs(np.arange(3)[:, None] - np.arange(3))
    mixed = {"horizontal": lsp.Potts(0.7), "vertical": lsp.TruncatedLinear(0.4, 2)}
    dense = {"horizontal": 0.7 * (distance == 0), "vertical": -0.4 * distance}
    ours, expected = (
        lsp.infer(lsp.grid((3, 3), 3), model.potentials | p, counting="trw") for p in (mixed, dense)
    )
    assert ours.log_partition == oracles.approx(expected.log_partition)
    costs = -(np.asarray(expected.marginals["vertical"]) * distance).sum((1, 2))
    np.testing.assert_allclose(ours.marginals["vertical"].weight, costs, atol=1e-5)
