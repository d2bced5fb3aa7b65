"""The parts of the fixed-point solver and of the default optimizer, each alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import latentsp as lsp
from latentsp.algorithms.message_passing.anderson import Anderson
from latentsp.algorithms.message_passing.block_descent import BlockDescent
from latentsp.algorithms.message_passing.cooling import Cooling, Stage
from latentsp.algorithms.message_passing.damping import Damping
from latentsp.algorithms.message_passing.fixed_point import Heuristics
from latentsp.algorithms.settings import check_settings
from latentsp.learning.evaluation.survey import Survey
from latentsp.learning.optimizers.lbfgs import DiagonalScaling, lbfgs
from latentsp.learning.optimizers.line_search import LineSearch
from latentsp.learning.optimizers.preconditioner import (
    estimate_preconditioner,
    identity_preconditioner,
)
from latentsp.learning.optimizers.stopping import Stages
from latentsp.model.potentials import check_potentials


def test_anderson_solves_slow_linear_iterations_and_keeps_lanes_apart():
    anderson, curvatures = Anderson(ridge=1e-4), np.float32([0.01, 0.1, 0.9] * 4)[:, None]
    target = np.float32(np.random.default_rng(0).normal(size=(12, 3)))
    target[:, 2] = np.nan

    @jax.jit
    def turn(x, history):
        new = x + anderson.extrapolation(history)[0]
        new -= curvatures * (new - target)
        gaps = curvatures * (new - target)
        restarts = jnp.array([False, True, False])
        return new, anderson.update(history, new - x, gaps, jnp.ones(3, bool), restarts)

    x = np.zeros_like(target)
    history = anderson.init(x)
    for _ in range(15):
        x, history = turn(x, history)
    np.testing.assert_allclose(x[:, 0], target[:, 0], atol=1e-3)
    plain = target[:, 1] * (1 - (1 - curvatures[:, 0]) ** 15)
    np.testing.assert_allclose(x[:, 1], plain, atol=1e-5)


def test_anderson_keeps_within_its_memory():
    messages = np.zeros((100, 1), np.float32)
    assert len(Anderson(max_entries=500).init(messages).moves) == 2
    assert Anderson(max_entries=199).init(messages) is Anderson(depth=0).init(messages) is None


def test_anderson_waits_for_enough_moves():
    anderson, rng = Anderson(min_moves=3), np.random.default_rng(0)
    history, mismatches, helps = anderson.init(np.zeros((9, 1), np.float32)), 0, []
    for move in np.float32(rng.normal(size=(4, 9, 1))):
        mismatches = mismatches + move
        history = anderson.update(history, move, mismatches, jnp.array([True]), jnp.array([False]))
        helps.append(anderson.extrapolation(history)[1].item())
    assert helps == [False, False, False, True]  # the first move's change is unknown


@pytest.mark.parametrize("shape", [(3, 1), (16, 2, 1), (53, 3, 4)])
def test_anderson_keeps_the_products_of_its_moves_and_changes(shape):
    anderson, rng, lanes = Anderson(depth=3), np.random.default_rng(0), shape[-1]
    moves, mismatches = np.float32(rng.normal(size=(2, 6, *shape)))
    history, update = anderson.init(moves[0]), jax.jit(anderson.update)
    for move, after in zip(moves, mismatches, strict=True):
        history = update(history, move, after, np.ones(lanes, bool), np.zeros(lanes, bool))
    columns = np.concatenate([np.diff(mismatches, axis=0)[-3:], mismatches[-1:]])
    expected = np.einsum(
        "iel,jel->ijl", *(x.reshape(len(x), -1, lanes) for x in (moves[3:], columns))
    )
    np.testing.assert_allclose(history.products, expected, atol=1e-4)


def test_anderson_starts_only_if_plain_sweeps_are_slow():
    rates = np.float32([0.5, 0.9, 1.2, np.nan])

    def is_needed(anderson, sweeps):
        return anderson.is_needed(sweeps, 1e-2, rates, 1e-4).tolist()

    assert is_needed(Anderson(), 20) == [False, True, True, True]
    assert not any(is_needed(Anderson(), 15)) and all(is_needed(Anderson(lookahead=0), 20))


def test_damping_stops_an_oscillation_unless_it_is_turned_off():
    def distance_left(damping):
        x, step_size = 1.0, np.float32(1)
        for _ in range(40):
            new = x + float(step_size) * (-2 * x - x)  # a whole update lands twice as far away
            may_oscillate = not damping.is_weakly_coupled(abs(new / x))
            x, step_size = new, damping.step_size(step_size, may_oscillate, abs(new) > abs(x))
        return abs(x)

    assert distance_left(Damping()) < 0.1 and distance_left(Damping(factor=1)) == 2**40


def test_cooling_raises_the_temperature_once_and_then_halves_it():
    def temperatures(cooling):
        target, span, tolerance, residual = map(jnp.float32, (1 / 8, 10, 1e-4, 1e-3))
        stage, seen = Stage(target, may_begin=np.True_), []
        for _ in range(5):
            stage, _ = cooling.next_stage(stage, target, span, tolerance, residual, np.True_)
            seen.append(stage.temperature.item())
        return seen

    assert temperatures(Cooling()) == [1, 1 / 2, 1 / 4, 1 / 8, 1 / 8]
    assert temperatures(Cooling(first_stage=0)) == [1 / 8] * 5


def solve_with(heuristics, graph, potentials, counting, solver):
    settings = check_settings(graph, 1.0, counting, solver)
    _, problem = settings.pose(graph, check_potentials(graph, potentials), None)
    algorithm = BlockDescent(heuristics=heuristics)
    return jax.jit(algorithm.solve)(algorithm.prepare(problem))


def test_plain_sweeps_reach_the_same_value_later():
    graph, rng = lsp.grid((6, 6), 3), np.random.default_rng(0)
    potentials = {name: 4 * rng.normal(size=shape) for name, shape in graph.shapes.items()}
    no_damping = Damping(factor=1, max_overshoot=np.inf)
    plain = Heuristics(Anderson(depth=0), no_damping, Cooling(first_stage=0))
    quick, slow = (
        solve_with(heuristics, graph, potentials, "uniform", lsp.Solver(5000, 1e-5))
        for heuristics in (Heuristics(), plain)
    )
    assert quick.converged and slow.converged and quick.sweeps < slow.sweeps
    np.testing.assert_allclose(quick.value, slow.value, rtol=1e-5)


def test_hubs_oscillate_without_their_own_damping():
    rng, leaves = np.random.default_rng(0), range(2, 202)
    graph = lsp.factor_graph([3] * 202, {"edges": list(itertools.product((0, 1), leaves))})
    potentials = {name: rng.normal(size=shape) for name, shape in graph.shapes.items()}
    damped, undamped = (
        solve_with(Heuristics(damping=damping), graph, potentials, "trw", lsp.Solver(500))
        for damping in (Damping(), Damping(max_overshoot=np.inf))
    )
    assert damped.converged and not undamped.converged


@pytest.mark.parametrize(
    ("weight", "seed", "most"), [(3, 0, 250), (6, 0, 250), (None, 0, 1500), (None, 2, 1500)]
)
def test_strongly_coupled_models_converge(weight, seed, most):
    rng = np.random.default_rng(seed)
    graph = lsp.factor_graph([3] * 30, {"edges": list(itertools.combinations(range(30), 2))})
    graph = lsp.grid((32, 32), 5) if weight else graph
    potentials = {name: rng.normal(size=shape) for name, shape in graph.shapes.items()}
    if weight:
        potentials |= dict.fromkeys(graph.groups, weight * np.eye(5))
    result = lsp.infer(graph, potentials)
    assert result.converged and result.sweeps < most
    for name, scopes in graph.scopes.items():
        rows, nodes = (np.asarray(result.marginals[key]) for key in (name, "unary"))
        np.testing.assert_allclose(rows.sum(2), nodes[scopes[:, 0]], atol=2e-4)


def test_backtracking_finds_a_parabolas_slope_in_few_trials():
    search = LineSearch()
    for best in 0.9, 0.3, 0.02, 1e-4:  # the rate at the minimum
        rate, trials = 1.0, 1
        while not search.accepts(gain := rate - rate**2 / (2 * best), rate):
            rate, trials = rate * float(search.shortening(gain, rate)), trials + 1
        assert best / 8 < rate < 2 * best and trials <= 6
    gives_up = search.gives_up(np.int32(3), np.float32(1), np.float32(0), np.array([True, False]))
    assert gives_up.tolist() == [False, True]


def steps_to_minimum(hessian, scaling, most=400):
    """The steps of L-BFGS, with exact line searches, until a quadratic has fallen 10,000-fold."""
    optimizer, hessian = lbfgs(scaling), np.float32(hessian)
    weights = np.float32(np.diag(hessian) ** -0.5)
    state, first_value = optimizer.init(weights), weights @ hessian @ weights / 2
    extras = {"inverse_curvature_scale": np.float32(1), "max_growth": np.float32(np.inf)}
    update = jax.jit(functools.partial(optimizer.update, **extras))
    for step in range(most):
        gradient = hessian @ weights
        if (value := weights @ gradient / 2) < 1e-4 * first_value:
            return step
        move, state = update(
            gradient, state, weights, value=value, grad=gradient, is_comparable=step > 0
        )
        move = np.asarray(move)
        weights = weights - move * (move @ gradient) / (move @ hessian @ move)
    return most


def test_diagonal_scaling_learns_uneven_curvatures():
    hessian = np.diag(np.geomspace(1, 1e4, 300))
    scaled, plain = (steps_to_minimum(hessian, DiagonalScaling(power)) for power in (0.25, 0))
    assert scaled < plain / 2


def test_the_preconditioner_undoes_the_scales_and_offsets_of_features():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(500, 20)) + 30) * np.geomspace(1e-2, 1e2, 20)
    samples = rng.choice([-1, 1], (100, 500)) @ features
    survey = Survey(*map(np.float32, (samples, 500, 0, 0)))
    zeros = np.zeros(20, np.float32)
    preconditioner = estimate_preconditioner(survey, zeros, zeros, np.float32(1))

    def condition(preconditioner):
        jacobian = jax.vmap(preconditioner.transform_gradient)(np.float32(features))
        return np.linalg.cond(np.float64(jacobian)) ** 2

    assert condition(preconditioner) < 10 and condition(identity_preconditioner(zeros)) > 1e10


def test_cooling_ends_at_its_target_or_once_it_changes_nothing():
    def last_stage(stages, target, change):
        schedule = (max(0.5**k, target) for k in range(99))
        return next(t for t in schedule if stages.is_last(t, target, change, 1.0))

    assert last_stage(Stages(), 0.01, 0.0) == 0.01
    assert (last_stage(Stages(), 0, 0.0), last_stage(Stages(), 0, 99.0)) == (2**-6, 2**-16)
    assert last_stage(Stages(cold=1, coldest=1), 0, 99.0) == 1
