import itertools

import jax
import numpy as np
import oracles
import pytest
from helpers import graph_of, may_not_converge
from oracles import Model, approx
from scipy import special

import latentsp as lsp

SAME, DIFFERENT = (np.where(np.eye(3) == flag, 0, -np.inf) for flag in (1, 0))


@pytest.mark.parametrize("make", [oracles.forest, oracles.path])
def test_forests_are_decoded_exactly_even_with_ties(make):
    for seed in range(20):
        model = make(seed)
        model.potentials = {k: np.round(v) for k, v in model.potentials.items()}
        best, scores = lsp.decode(graph_of(model), model.potentials), model.scores()
        assert best.optimal and best.score == scores[tuple(best.labels)] == scores.max()


def test_loopy_scores_and_bounds_enclose_the_optimum():
    proved = 0
    for seed in range(30):
        model = oracles.loopy(seed)
        best, scores = jax.jit(lsp.decode)(graph_of(model), model.potentials), model.scores()
        assert best.score == approx(scores[tuple(best.labels)], abs=1e-4)
        assert best.bound >= scores.max() and best.gap >= 0
        assert not best.optimal or best.score == approx(scores.max(), abs=1e-4)
        for i, count in enumerate(model.num_states):  # no single change helps
            assert all(
                scores[tuple(best.labels.at[i].set(k))] <= best.score + 1e-4 for k in range(count)
            )
        proved += bool(best.optimal)
    assert 15 <= proved < 30


def test_ties_on_loops_stay_consistent_under_jit():
    graph = lsp.grid((4, 5), 2)
    best = jax.jit(lsp.decode)(graph, dict.fromkeys(graph.scopes, 1 - np.eye(2)))
    assert best.score == 31 and best.optimal


@pytest.mark.slow
def test_the_search_colours_a_hard_graph_and_proves_when_that_is_impossible():
    rng = np.random.default_rng(0)
    planted = rng.integers(3, size=60)
    pairs = np.array(
        [p for p in itertools.combinations(range(60), 2) if planted[p[0]] != planted[p[1]]]
    )
    graph = lsp.factor_graph([3] * 60, {"edges": rng.permutation(pairs)[:150]})
    assert jax.jit(lsp.decode)(graph, {"edges": DIFFERENT}).status == lsp.Status.NO_LABELLING
    best = lsp.decode(graph, {"edges": DIFFERENT})
    assert best.score == 0 and np.diff(np.asarray(best.labels)[graph.scopes["edges"]]).all()

    clique = lsp.factor_graph([3] * 4, {"edges": list(itertools.combinations(range(4), 2))})
    with pytest.warns(lsp.StatusWarning, match="infeasible"):
        assert lsp.decode(clique, {"edges": DIFFERENT}).status == lsp.Status.INFEASIBLE


def test_marginal_map_equals_enumeration_when_hidden_subtrees_hang_from_outputs():
    hidden, differs = np.arange(7) >= 3, 0
    for seed in range(12):
        model = Model(
            [3] * 7, {"edges": [(0, 1), (1, 2), (0, 3), (1, 4), (2, 5), (5, 6)]}, seed, 1.5
        )
        truth = special.logsumexp(model.scores(), axis=(3, 4, 5, 6))
        best = lsp.decode(graph_of(model), model.potentials, hidden=hidden)
        assert best.labels.tolist() == [
            *np.unravel_index(truth.argmax(), truth.shape),
            -1,
            -1,
            -1,
            -1,
        ]
        assert best.score == approx(truth.max(), abs=1e-4) and best.bound >= truth.max()
        differs += truth.argmax() != model.scores().max((3, 4, 5, 6)).argmax()
    assert differs


@may_not_converge
@pytest.mark.slow
def test_marginal_map_is_usually_right_on_a_loop():
    hidden, losses = np.arange(9) % 2 == 1, []
    for seed in range(10):
        model = oracles.lattice(seed)
        truth = special.logsumexp(model.scores(), axis=(1, 3, 5, 7))
        best = lsp.decode(graph_of(model), model.potentials, hidden=hidden)
        assert best.bound >= truth.max()
        losses.append(truth.max() - truth[tuple(best.labels[~hidden])])
    assert np.count_nonzero(losses) <= 1 and max(losses) < 0.1, losses


@pytest.mark.parametrize(("make", "sweeps"), [(oracles.forest, 1), (oracles.loopy, 30)])
@pytest.mark.slow_but("forest-1")
def test_samples_follow_the_enumerated_distribution(make, sweeps):
    model, count = make(), 20_000
    evidence = np.where(np.arange(len(model.num_states)) == 2, 1, -1)

    def draw(key):
        return lsp.sample(
            key, graph_of(model), model.potentials, evidence, temperature=1.5, sweeps=sweeps
        ).labels

    frequency = np.zeros(model.num_states)
    np.add.at(
        frequency,
        tuple(np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), count))).T),
        1 / count,
    )
    p = special.softmax(model.scores(allowed=evidence) / 1.5)
    assert (abs(frequency - p) <= 5 * np.sqrt(p / count) + 2 / count * (p > 0)).all()


def test_the_k_best_equal_enumeration():
    for seed in range(6):
        model = oracles.forest(seed)
        if seed % 2:
            model.potentials = {k: np.round(v) for k, v in model.potentials.items()}
        found, scores = lsp.k_best(graph_of(model), model.potentials, k=25), model.scores()
        np.testing.assert_allclose(found.score, np.sort(scores, None)[::-1][:25], atol=1e-4)
        np.testing.assert_allclose(found.score, scores[tuple(found.labels.T)], atol=1e-4)
        assert len(np.unique(found.labels, axis=0)) == 25


def test_the_k_best_run_out_and_need_a_forest():
    found = lsp.k_best(lsp.chain(3, 3), {"edges": SAME}, k=5)
    assert found.score.tolist() == [0, 0, 0, -np.inf, -np.inf] and (found.labels[3:] == -1).all()
    with pytest.raises(ValueError, match="without cycles"):
        lsp.k_best(lsp.grid((2, 2), 2), {}, k=2)
