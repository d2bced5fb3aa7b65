import jax
import numpy as np
import oracles
import pytest
from helpers import graph_of, may_not_converge
from oracles import Model, approx
from scipy import special

import latentsp as lsp

WEIGHTS = np.array([1.0, -0.7, 0.3, -30.0, 0.0, 2.0])
DISTANCE = abs(np.arange(5)[:, None] - np.arange(5))
COUNT = np.indices((2,) * 4).sum(0)
PAIRS = {
    "potts": (lsp.Potts(WEIGHTS), DISTANCE == 0),
    "truncated": (lsp.TruncatedLinear(WEIGHTS, cutoff=3), -np.minimum(DISTANCE, 3)),
}
CARDINALITIES = [
    (lsp.Cardinality.at_most_one(), np.where(COUNT <= 1, 0, -np.inf)),
    (lsp.Cardinality.exactly_one(), np.where(COUNT == 1, 0, -np.inf)),
    (lsp.Cardinality(np.array([-np.inf, 0.0, 0.0])), np.where(COUNT >= 1, 0, -np.inf)),
    (lsp.Cardinality(np.array([0.3, -1.0, 2.0])), np.array([0.3, -1.0, 2.0, 2.0, 2.0])[COUNT]),
]


@may_not_converge
@pytest.mark.parametrize("kind", PAIRS)
def test_pair_factors_equal_their_dense_tables_under_tree_reweighting(kind):
    edges = [(0, 1), (1, 2), (2, 3), (3, 0), (5, 4), (0, 6)]
    (potential, pattern), model = PAIRS[kind], Model([5] * 7, {"edges": edges})
    for temperature in 4.0, 1.0, 0.0:
        structured, dense = (
            lsp.infer(
                graph_of(model),
                model.potentials | {"edges": table},
                temperature=temperature,
                counting="trw",
            )
            for table in (potential, WEIGHTS[:, None, None] * pattern)
        )
        assert structured.log_partition == approx(dense.log_partition, abs=1e-3)
        np.testing.assert_allclose(
            structured.marginals["unary"], dense.marginals["unary"], atol=2e-3
        )
        expected = (np.asarray(dense.marginals["edges"]) * pattern).sum((1, 2))
        np.testing.assert_allclose(structured.marginals["edges"].weight, expected, atol=5e-3)


def test_cardinality_factors_equal_their_dense_tables_on_a_loop():
    model = Model([2] * 6, {"sets": [(0, 1, 2, 3), (2, 3, 4, 5)]})
    for potential, table in CARDINALITIES:
        both = [model.potentials | {"sets": x} for x in (potential, table)]
        structured, dense = (lsp.infer(graph_of(model), p, counting="trw") for p in both)
        assert structured.log_partition == approx(dense.log_partition, abs=1e-3)
        expected = [
            [row[np.minimum(COUNT, 2) == m].sum() for m in range(3)]
            for row in np.asarray(dense.marginals["sets"])
        ]
        np.testing.assert_allclose(structured.marginals["sets"].scores, expected, atol=1e-3)
        assert lsp.exact(graph_of(model), both[0]).score == approx(
            lsp.exact(graph_of(model), both[1]).score
        )


def test_a_factor_on_two_hundred_variables_needs_no_table():
    graph, unary = (
        lsp.factor_graph([2] * 200, {"all": [range(200)]}),
        np.random.default_rng(0).normal(size=(200, 2)),
    )
    odds = unary[:, 1] - unary[:, 0]
    potentials = {"unary": unary, "all": lsp.Cardinality.exactly_one()}
    np.testing.assert_allclose(
        lsp.infer(graph, potentials).marginals["unary"][:, 1], special.softmax(odds), atol=1e-5
    )
    assert np.flatnonzero(lsp.decode(graph, potentials).labels).tolist() == [odds.argmax()]
    either = lsp.infer(
        graph, {"unary": np.tile([0, -8.0], (200, 1)), "all": lsp.Cardinality.at_least_one()}
    )
    assert either.log_partition == approx(np.log((1 + np.exp(-8.0)) ** 200 - 1), abs=1e-4)


def test_wide_factors_on_loops_solve_an_assignment_problem():
    from scipy.optimize import linear_sum_assignment

    cells, gains = (
        np.arange(14 * 14).reshape(14, 14),
        np.random.default_rng(0).normal(size=(14, 14)),
    )
    graph = lsp.factor_graph([2] * cells.size, {"lines": np.concatenate([cells, cells.T])})
    potentials = {
        "unary": np.stack([0 * gains.ravel(), gains.ravel()], 1),
        "lines": lsp.Cardinality.exactly_one(),
    }
    soft = lsp.infer(graph, potentials).marginals["unary"][:, 1].reshape(14, 14)
    np.testing.assert_allclose([soft.sum(0), soft.sum(1)], 1, atol=2e-3)
    assert lsp.decode(graph, potentials).score == approx(
        gains[linear_sum_assignment(-gains)].sum(), abs=1e-3
    )


def test_a_structured_weight_can_be_learned_and_merged():
    graph = lsp.factor_graph([3] * 3, {"edges": [(0, 1), (1, 2), (1, 0)]})
    labels = np.array([1, 1, -1])
    structured = jax.grad(lambda w: lsp.loss(graph, {"edges": lsp.Potts(w)}, labels))(0.4)
    model = Model([3] * 3, graph.scopes)

    def reference(point):
        potentials = {
            "unary": np.zeros((3, 3)),
            "edges": np.tile(point["w"] * np.eye(3), (3, 1, 1)),
        }
        return model.enumerate(potentials)[0] - model.enumerate(potentials, labels)[0]

    assert structured == approx(oracles.slope(reference, {"w": 0.4}, {"w": 1.0}), abs=1e-4)


def test_misfitting_structured_potentials_are_named():
    with pytest.raises(ValueError, match=r"Potts has shape \(3,\); expected \(2,\)"):
        lsp.infer(lsp.chain(3, 2), {"edges": lsp.Potts(np.ones(3))})
    with pytest.raises(ValueError, match="cutoff must be a positive integer"):
        lsp.infer(lsp.chain(3, 2), {"edges": lsp.TruncatedLinear(1.0, 1.5)})
    with pytest.raises(ValueError, match="does not fit factors of arity 3"):
        lsp.infer(lsp.factor_graph([2] * 3, {"t": [(0, 1, 2)]}), {"t": lsp.Potts(1.0)})


@pytest.mark.parametrize("states", [1, 2, 5, 40])
def test_what_training_reads_off_a_potts_factor_is_what_enumeration_gives(states):
    rng, count = np.random.default_rng(states), 400
    temperature = rng.choice([0.01, 0.3, 1, 5], (1, count))
    scale = rng.choice([0.1, 3, 100], count)
    incoming = (rng.normal(size=(2, states, 2, count)) * scale).round()  # rounding makes ties
    incoming[rng.random(incoming.shape) < 0.2] = -np.inf
    weight = np.where(rng.random(count) < 0.1, -np.inf, (rng.normal(size=count) * scale).round())
    entries = np.stack([weight, np.zeros(count)])[:, None]
    read = jax.jit(lsp.Potts(weight)._read)
    totals, beliefs, marginals = jax.device_get(read(temperature, entries, incoming))

    same = np.eye(states, dtype=bool)[:, :, None, None]
    joint = incoming[0][:, None] + incoming[1][None] + np.where(same, *entries)
    expected = temperature * special.logsumexp(joint / temperature, (0, 1))
    p = np.exp((joint - np.where(expected > -np.inf, expected, 0)) / temperature)
    np.testing.assert_allclose(totals, expected, rtol=1e-6, atol=1e-5)
    # Rounding in a score of 300 is 3e-5, and the temperature divides it.
    tolerance = 1e-5 + 1e-6 * scale / temperature
    assert (abs(beliefs - np.stack([p * same, p * ~same]).sum((1, 2))) < tolerance).all()
    assert (abs(np.stack(marginals) - np.stack([p.sum(1), p.sum(0)])) < tolerance).all()

    # At temperature 0 ties may be split in any way, if it is one distribution over the best pairs.
    totals, beliefs, marginals = jax.device_get(read(0 * temperature, entries, incoming))
    best = joint.max((0, 1))
    np.testing.assert_allclose(totals, best, atol=1e-5)
    parts = (beliefs, entries), *zip(marginals, incoming, strict=True)
    mean_score = sum((part * np.where(part > 1e-6, x, 0)).sum(0) for part, x in parts)
    np.testing.assert_allclose(mean_score, np.where(best > -np.inf, best, 0), atol=1e-3)
    for part, _ in parts:
        np.testing.assert_allclose(part.sum(0), best > -np.inf, atol=1e-5)
