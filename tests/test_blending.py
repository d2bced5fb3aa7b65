"""A blended evaluation reads the right value and gradient, and blended training the optimum."""

import jax
import numpy as np
import optax
import oracles
import pytest
from helpers import graph_of, grid_data, may_not_converge, noisy_examples, segmenter, tagger, zeros
from oracles import approx, assert_trees_close

import latentsp as lsp
from latentsp.graphs.union import disjoint_union

DOWNHILL = optax.sgd(1.0)
SWEPT = {"sweeps_per_step": 3000, "solver": lsp.Solver(3000, 2e-6)}


def evaluated(model, params, data, **options):
    """The objective, and its gradient as one step of plain descent shows it."""
    options = SWEPT | {"optimizer": DOWNHILL, "regularization": 0.0, "max_steps": 1} | options
    fit = lsp.train(model, params, data, **options)
    return fit.objective[0], jax.tree.map(np.subtract, params, jax.device_get(fit.params))


@pytest.mark.parametrize("make", [oracles.lattice, oracles.loopy])
def test_the_value_and_b_less_d_are_a_generic_solvers(make):
    for seed in range(4):
        rng, model = np.random.default_rng(seed), make(seed)
        temperature, counts = (1.0, 0.3, 2.0, 0.5)[seed], np.array(model.num_states)
        labels = np.where(np.arange(len(counts)) % 2, -1, rng.integers(counts))
        numbers = {name: rng.uniform(0.5, 2, len(x)) for name, x in model.potentials.items()}
        params = {name: x + 100 * seed for name, x in model.potentials.items()}
        data = lsp.dataset(graph_of(model), None, [labels])
        value, gradient = evaluated(
            lsp.linear, params, data, counting=numbers, temperature=temperature
        )
        free, clamped = (
            model.relax(numbers, allowed=own, temperature=temperature) for own in (None, labels)
        )
        assert value == approx(free[0] - clamped[0], abs=2e-3)
        assert_trees_close(gradient, jax.tree.map(np.subtract, free[1], clamped[1]), 2e-3)


def rings(sizes):
    """Different loopy graphs: rings with one chord."""
    edges = ([(i, (i + 1) % n) for i in range(n)] + [(0, n // 2)] for n in sizes)
    return [lsp.factor_graph([3] * n, {"edges": own}) for n, own in zip(sizes, edges, strict=True)]


def test_a_union_has_each_graphs_own_value_and_gradient_at_any_range_of_scores():
    sizes = [5, 8, 6, 5, 7]
    inputs, labels = noisy_examples(sizes, 0.5)
    labels = [np.where(y == 1, -1, y) for y in labels]  # so that none takes the low entry
    data = lsp.dataset(rings(sizes), inputs, labels, [1, 0.5, 2, 1, 0], pad_inputs=True)
    for seed, (temperature, low) in enumerate([(1, -1), (0.1, -9), (1, -300), (1, -1e9)]):
        params = jax.device_get(lsp.perturb(jax.random.key(seed), zeros(), scale=0.5))
        params["pair"] = params["pair"] + np.where(np.eye(3, k=-1) * [1, 0, 0], low, 0)
        options = {"counting": "trw", "temperature": temperature, "task_loss": "hamming"}
        ours = evaluated(tagger, params, data, **options)
        alone = evaluated(tagger, params, data, sweeps_per_step=None, **options)
        assert ours[0] == approx(alone[0], rel=1e-4)
        assert_trees_close(ours[1], alone[1], 2e-3)


@pytest.mark.parametrize("hidden", [0, 0.5])
def test_structured_factors_and_complete_labels_are_read_as_the_solver_finds_them(hidden):
    def model(params, x):
        across, down = lsp.Potts(params["pair"][0]), lsp.Potts(params["pair"][1])
        return {"unary": x @ params["emit"], "horizontal": across, "vertical": down}

    params = {"emit": np.eye(3), "pair": np.array([0.8, -0.5])}
    data, options = grid_data(3, hidden), {"counting": "trw", "task_loss": "hamming"}
    ours = evaluated(model, params, data, **options)
    solved = evaluated(model, params, data, sweeps_per_step=None, **options)
    assert ours[0] == approx(solved[0], rel=1e-4)
    assert_trees_close(ours[1], solved[1], 2e-3)


def test_a_union_passes_no_message_for_padding():
    stack = jax.tree.map(lambda *x: np.stack(x), *lsp.pad_graphs(rings([5, 40, 6, 9])))
    ids = np.array([0, 2, 2, 3, 1])
    union = disjoint_union(stack.skeleton, ids, 3)
    assert (union.schedule.nodes >= 0).sum() == 2 * (6 + 7 + 7 + 10 + 41)
    (family,) = union.families
    ends = family.children[family.is_real]
    assert not np.diff(ends // stack.skeleton.num_nodes).any()
    assert np.diff(union.schedule.places[ends] // union.schedule.members.shape[1]).all()


@may_not_converge
def test_the_default_reaches_the_optimum_of_converged_inference():
    options = {"counting": "trw", "regularization": 0.1}
    for seed, hidden in enumerate([0.9, 0.6, 0.95]):
        data = lsp.dataset(lsp.grid((8, 8), 3), *noisy_examples([64] * 4, hidden, seed))
        fit = lsp.train(segmenter, zeros(), data, **options)
        rest = lsp.train(segmenter, fit.params, data, sweeps_per_step=None, **options)
        assert fit.status == lsp.Status.OK and fit.objective[-1] < 0.9 * fit.objective[0]
        assert fit.objective[-1] == approx(rest.objective[0], rel=1e-4)
        assert fit.objective[-1] == approx(rest.objective[-1], rel=1e-3)


@pytest.mark.parametrize("sweeps", [0, "some"])
def test_sweeps_per_step_is_checked(sweeps):
    with pytest.raises(ValueError, match="sweeps_per_step must be"):
        lsp.train(tagger, zeros(), lsp.dataset(lsp.chain(2, 3)), sweeps_per_step=sweeps)
