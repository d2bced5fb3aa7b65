"""With no counting numbers named, a narrow graph is solved exactly and a wide one by messages."""

import itertools

import jax
import numpy as np
import oracles
import pytest
import suite
from helpers import graph_of, padded_potentials, stack
from oracles import Model, approx, assert_trees_close
from scipy import optimize, special

import latentsp as lsp
from latentsp.core import slicing
from latentsp.data import regrouping
from latentsp.graphs import width


def all_pairs(size, states=2, seed=0, scale=1.0):
    return Model(
        [states] * size, {"edges": list(itertools.combinations(range(size), 2))}, seed, scale
    )


def random_structure(seed):
    """Variables with 1 to 5 states, factors of arity 1 to 4 that may repeat, and a cycle."""
    rng = np.random.default_rng(seed)
    counts = [5, *rng.integers(1, 5, 6)]
    groups = {
        f"arity{arity}": [rng.choice(7, arity, replace=False) for _ in range(rng.integers(1, 4))]
        for arity in (1, 2, 3, 4)
    }
    return Model(
        counts, groups | {"cycle": [(0, 1), (1, 2), (2, 0)]}, seed, 10 ** rng.uniform(-2, 2)
    )


@pytest.mark.parametrize("is_region_graph", [False, True])
def test_every_answer_on_a_narrow_graph_is_exact_by_default(is_region_graph):
    groups = {"quads": [(0, 1, 2, 3), (5, 3, 2, 4)], "pairs": [(1, 0), (2, 3), (4, 0), (5, 1)]}
    counts, solve = [2, 3, 2, 3, 2, 4, 2], jax.jit(suite.every_answer)
    graph = (lsp.region_graph if is_region_graph else lsp.factor_graph)(counts, groups)
    for seed, (scale, never) in enumerate([(1, 0), (1, -np.inf), (3, -1e9), (1e4, 0)]):
        model = Model(counts, groups, seed, scale)
        model.potentials["pairs"][:2, 0, 1] = model.potentials["unary"][4, 0] = never
        evidence = np.where(np.arange(7) == 5 - 3 * (seed % 2), 1, -1)
        suite.check_exact(solve, graph, model, model.potentials, evidence)
    answers = solve(graph, model.potentials, evidence)
    assert all(answers[name].is_exact.all() for name in ("infer", "decode", "k best", "samples"))


def test_graphs_of_any_structure_are_exact_when_padded_together():
    models = [*map(random_structure, range(40)), Model([5, 2], {"arity2": [(0, 1)]})]
    graphs = lsp.pad_graphs(map(graph_of, models))
    given = [padded_potentials(graphs[0], model.potentials) for model in models]
    result, best = (
        jax.vmap(query)(stack(graphs), stack(given)) for query in (lsp.infer, lsp.decode)
    )
    result, best = jax.device_get((result, best))
    for index, model in enumerate(models):
        (value, marginals), scores = model.enumerate(), model.scores()
        assert result.log_partition[index] == approx(value, abs=1e-4, rel=1e-6)
        assert value <= result.bound[index] and scores.max() <= best.bound[index]
        for name, expected in marginals.items():
            own = result.marginals[name][index][tuple(map(slice, expected.shape))]
            np.testing.assert_allclose(own, expected, atol=1e-4)
        assert scores[tuple(best.labels[index, : scores.ndim])] == approx(scores.max(), abs=1e-4)


@pytest.mark.parametrize("infer", [lsp.infer, jax.jit(lsp.infer)], ids=["eager", "jit"])
def test_fully_connected_models_and_long_strips_get_their_true_marginals(infer):
    model, strip = all_pairs(12, scale=2.0), lsp.grid((3, 400), 3)
    assert_trees_close(infer(graph_of(model), model.potentials).marginals, model.enumerate()[1])
    rng = np.random.default_rng(0)
    potentials = {name: 10 * rng.normal(size=shape) for name, shape in strip.shapes.items()}
    assert_trees_close(infer(strip, potentials).marginals, lsp.exact(strip, potentials).marginals)


def test_named_counting_numbers_pass_messages_in_both_problems():
    model, labels = oracles.loopy(), [1, -1, 0, -1, 2]
    graph, truth = graph_of(model), model.enumerate()[0]
    named = lsp.infer(graph, model.potentials, counting="trw")
    assert not named.is_exact and named.log_partition > truth + 0.1
    value, info = lsp.loss_with_messages(graph, model.potentials, labels)
    assert info.is_exact and value == approx(truth - model.enumerate(allowed=labels)[0], abs=1e-5)
    value, info = lsp.loss_with_messages(graph, model.potentials, labels, clamped_counting="trw")
    assert not info.is_exact and value == lsp.loss(graph, model.potentials, labels, counting="trw")


def test_the_budget_counts_the_entries_of_the_cliques():
    """The cliques of n fully connected binary variables hold about 2ⁿ⁺¹ entries."""
    most = width.BUDGET.bit_length() - 3
    assert graph_of(all_pairs(most)).is_narrow and not graph_of(all_pairs(most + 2)).is_narrow
    assert lsp.grid((6, 200), 2).is_narrow and lsp.grid((200, 6), 2).is_narrow
    assert not any(lsp.grid(shape, 2).is_narrow for shape in [(20, 20), (64, 64), (8, 8, 8)])
    shuffled = np.random.default_rng(0).permutation(1200)
    strip = {name: shuffled[rows] for name, rows in lsp.grid((6, 200), 2).scopes.items()}
    assert lsp.factor_graph([2] * 1200, strip).is_narrow


def test_a_graph_that_is_far_too_wide_is_refused_without_a_search_of_all_of_it(monkeypatch):
    dense = lsp.factor_graph([2] * 500, {"edges": np.argwhere(np.triu(np.ones((500, 500)), 1))})
    broad = lsp.factor_graph([2] * 3000, {"all": [range(3000)], "edges": [(0, 1)]})
    image, searched, greedy = lsp.grid((300, 300), 3), [], width.OrderSearch.greedy

    def spy(search, graph, *arguments):
        searched.append(len(graph))
        return greedy(search, graph, *arguments)

    monkeypatch.setattr(width.OrderSearch, "greedy", spy)
    for graph in dense, broad, image:
        with pytest.raises(ValueError, match=r"width \d+ or more"):
            lsp.junction_tree(graph)
    assert set(searched) == {width.FIRST_SUBGRAPH}


def test_an_examples_route_does_not_depend_on_the_rest_of_its_data_set():
    models = all_pairs(5), all_pairs(25, scale=0.05), all_pairs(4)
    data = lsp.dataset(list(map(graph_of, models)), [model.potentials for model in models])
    small, _, smallest = lsp.predict_marginals(lambda _, x: x, {}, data)
    np.testing.assert_allclose(small, models[0].enumerate()[1]["unary"], atol=1e-5)
    np.testing.assert_allclose(smallest, models[2].enumerate()[1]["unary"], atol=1e-5)


def test_a_graph_padded_like_others_shares_their_program_if_its_junction_tree_fits():
    def ring(size, reach):
        edges = [(i, (i + step) % size) for i in range(size) for step in reach]
        return Model([2] * size, {"edges": edges})

    like = lsp.pad_graphs([graph_of(ring(16, [1, 2])), graph_of(ring(6, [1]))])
    fitting, wider = ring(8, [1]), ring(12, [1, 4])
    for model in fitting, wider:
        (graph,) = lsp.pad_graphs([graph_of(model)], like=like)
        shapes = (list(map(np.shape, jax.tree.leaves(g))) for g in (graph, like[0]))
        assert graph.shapes == like[0].shapes and (next(shapes) == next(shapes)) == (
            model is fitting
        )
        result = lsp.infer(graph, padded_potentials(graph, model.potentials))
        assert result.log_partition == approx(model.enumerate()[0], abs=1e-4)


def test_a_large_batch_is_solved_in_parts(monkeypatch):
    model = all_pairs(6)
    graph, unaries = graph_of(model), np.random.default_rng(0).normal(size=(7, 2, 6, 2))
    monkeypatch.setattr(slicing, "MAX_BATCH_ENTRIES", 5 * graph.skeleton.cliques.num_entries)

    def solve(unary):
        potentials = model.potentials | {"unary": unary}
        return lsp.infer(graph, potentials).marginals["unary"], lsp.decode(graph, potentials).score

    marginals, scores = jax.jit(jax.vmap(jax.vmap(solve)))(unaries)
    for index in np.ndindex(7, 2):
        potentials = model.potentials | {"unary": unaries[index]}
        np.testing.assert_allclose(
            marginals[index], model.enumerate(potentials)[1]["unary"], atol=1e-5
        )
        assert scores[index] == approx(model.scores(potentials).max(), abs=1e-4)


def test_training_finds_the_maximum_likelihood_couplings_with_a_fifth_of_the_cells_hidden():
    rng, size = np.random.default_rng(0), 5
    graph, states = graph_of(all_pairs(size, 3)), np.indices((3,) * size).reshape(size, -1).T
    edges, truth = graph.scopes["edges"], rng.choice([-0.5, 0, 0.5, 1], 10)
    agree = states[:, edges[:, 0]] == states[:, edges[:, 1]]
    labels = states[rng.choice(len(states), 3000, p=special.softmax(agree @ truth))]
    labels[rng.random(labels.shape) < 0.2] = -1
    fits = ((labels[:, None] == states[None]) | (labels[:, None] < 0)).all(2).astype(float)

    def objective(weights):
        p = special.softmax(agree @ weights)
        expected = len(labels) * p - p * ((1 / (fits @ p)) @ fits)
        return weights @ weights / 2 - np.log(fits @ p).sum(), weights + expected @ agree

    best = optimize.minimize(objective, np.zeros(10), jac=True).x
    data = lsp.dataset(graph, None, labels)
    fit = lsp.train(lambda weights, _: {"edges": lsp.Potts(weights)}, np.zeros(10), data)
    assert fit.status == lsp.Status.OK and fit.is_exact
    np.testing.assert_allclose(fit.params, best, atol=5e-3)
    np.testing.assert_allclose(fit.params, truth, atol=0.25)


def test_constraints_that_beliefs_can_meet_and_labellings_cannot_are_infeasible():
    """Neighbours must differ, and one more edge closes a cycle of odd length."""
    edges, differ = np.concatenate(list(lsp.grid((20, 20), 2).scopes.values())), lsp.Potts(-np.inf)
    even, odd = (lsp.factor_graph([2] * 400, {"e": [*edges, (0, end)]}) for end in (398, 399))
    assert lsp.infer(even, {"e": differ}).status == lsp.Status.OK
    with pytest.warns(lsp.StatusWarning, match="infeasible"):
        result = lsp.infer(odd, {"e": differ})
    assert result.log_partition == -np.inf and not result.marginals["unary"].any()
    triangle = jax.jit(lsp.infer)(graph_of(all_pairs(3)), {"edges": differ})
    assert triangle.status == lsp.Status.INFEASIBLE


def test_a_huge_penalty_that_must_be_paid_changes_no_labelling_and_no_prediction():
    """No labelling of an odd cycle makes all neighbours differ."""
    model = Model([2] * 5, {"edges": [(i, (i + 1) % 5) for i in range(5)]})
    graph, unary = graph_of(model), model.potentials["unary"]
    mild = {"unary": unary, "edges": np.tile(-100 * np.eye(2), (5, 1, 1))}
    best = np.unravel_index(model.scores(mild).argmax(), [2] * 5)
    for penalty in 1e9, 1e25:
        potentials = {"unary": unary, "edges": -penalty * np.eye(2)}
        assert tuple(lsp.decode(graph, potentials).labels) == best
        (marginals,) = lsp.predict_marginals(lsp.linear, potentials, lsp.dataset(graph))
        np.testing.assert_allclose(marginals, model.enumerate(mild)[1]["unary"], atol=1e-3)
        assert tuple(lsp.predict(lsp.linear, potentials, lsp.dataset(graph), joint=True)[0]) == best


def test_examples_that_share_a_graph_are_trained_apart_with_the_same_objective(monkeypatch):
    rng, sizes = np.random.default_rng(0), [4, 5, 4, 3, 4, 6, 5, 4]
    models = [all_pairs(size, seed=seed) for seed, size in enumerate(sizes)]
    labels, unaries = (
        [rng.integers(-1, 2, n) for n in sizes],
        [m.potentials["unary"] for m in models],
    )
    data = lsp.dataset(list(map(graph_of, models)), unaries, labels, pad_inputs=True)
    entries = data.buckets[0].graphs.skeleton.cliques.num_entries
    monkeypatch.setattr(regrouping, "LEAST_ENTRIES", 3 * entries)
    assert [len(bucket.batches[0]) for bucket in regrouping.by_shared_graph(data).buckets] == [4, 4]
    table, expected = rng.normal(size=(2, 2)), 0
    fit = lsp.train(lambda w, x: {"unary": x, "edges": w}, table, data)
    for model, known in zip(models, labels, strict=True):
        model.potentials["edges"][:] = table
        expected += model.enumerate()[0] - model.enumerate(allowed=known)[0]
    assert fit.objective[0] == approx(expected + (table**2).sum() / 2, rel=1e-5)
