"""Penalties, offsets and lengths at which float32 is not forgiving."""

import functools
import inspect
import warnings
from fractions import Fraction

import jax
import numpy as np
import oracles
import pytest
from helpers import graph_of, may_not_converge, stack
from oracles import Model, approx, assert_trees_close
from scipy import special
from test_penalties import marginals_of

import latentsp as lsp
from latentsp.algorithms.exact import chain
from latentsp.algorithms.message_passing import fixed_point
from latentsp.algorithms.settings import check_settings
from latentsp.model.potentials import check_potentials
from latentsp.queries.relaxation import decoding

LOWS = [-1e4, -1e9, np.finfo(np.float32).min]
SHAPES = pytest.mark.parametrize(
    "make", [oracles.path, oracles.forest, oracles.loopy, oracles.lattice]
)


by_messages = functools.partial(lsp.infer, counting="trw")


@jax.jit
def decode_by_messages(graph, potentials, evidence=None):
    """The compiled rounding and its proof, which `decode` uses only on a wide graph."""
    settings = check_settings(graph, 1.0, "trw", lsp.Solver())
    return decoding(graph, check_potentials(graph, potentials), evidence, settings, None)


def penalised_grid(low, side=6):
    graph, rng = lsp.grid((side, side), 3), np.random.default_rng(0)
    potentials = {name: rng.normal(size=shape) for name, shape in graph.shapes.items()}
    for name in graph.scopes:
        potentials[name][:, 0, 2] = potentials[name][::3, :, 1] = low
    return graph, potentials


@pytest.mark.parametrize("low", LOWS)
def test_a_large_penalty_gives_what_minus_infinity_gives_in_as_many_sweeps(low):
    for temperature in 1.0, 0.1, 0.01, 0.0:
        ours, expected = (
            by_messages(*penalised_grid(x), temperature=temperature) for x in (low, -np.inf)
        )
        assert ours.log_partition == approx(expected.log_partition, abs=1e-4)
        assert ours.bound == approx(expected.bound, abs=1e-3) and ours.sweeps == expected.sweeps
        assert_trees_close(ours.marginals, expected.marginals, 1e-3)
    ours, expected = (decode_by_messages(*penalised_grid(x)) for x in (low, -np.inf))
    assert ours.score == approx(expected.score) and ours.optimal == expected.optimal


@may_not_converge
def test_so_does_a_penalty_that_a_large_model_could_outweigh():
    solver = lsp.Solver(4000)  # temperature 0 takes about the default's 2,000 sweeps
    for temperature in 1.0, 0.1, 0.0:
        ours, expected = (
            by_messages(*penalised_grid(x, 40), temperature=temperature, solver=solver)
            for x in (-1e4, -np.inf)
        )
        assert (
            ours.converged and expected.converged and int(ours.sweeps) < 1.5 * int(expected.sweeps)
        )
        assert ours.log_partition == approx(expected.log_partition, rel=1e-4)
        assert ours.bound == approx(expected.bound, rel=1e-3)
    ours, expected = (jax.jit(lsp.decode)(*penalised_grid(x, 40)) for x in (-1e4, -np.inf))
    assert ours.score == approx(expected.score, rel=1e-4)


@pytest.fixture
def slow_paths(monkeypatch):
    """A list that says, for each block or chain that runs, whether it fell back on logarithms."""
    taken, block, with_logs = [], fixed_point._block, chain._with_logs

    def spy_on_block(task, state):
        jax.debug.callback(lambda needs_logs: taken.append(bool(needs_logs)), state.needs_logs)
        return block(task, state)

    def spy_on_chain(*arguments):
        jax.debug.callback(lambda: taken.append(True))
        return with_logs(*arguments)

    monkeypatch.setattr(fixed_point, "_block", spy_on_block)
    monkeypatch.setattr(chain, "_with_logs", spy_on_chain)
    jax.clear_caches()
    yield taken
    jax.clear_caches()


def test_penalties_and_hard_zeros_stay_on_the_fast_path_and_underflow_leaves_it(slow_paths):
    def falls_back(*arguments, **options):
        slow_paths.clear()
        by_messages(*arguments, **options)
        jax.effects_barrier()
        return any(slow_paths)

    unary, known = np.random.default_rng(0).normal(size=(30, 3)), np.where(np.arange(30) % 4, -1, 0)
    for low in *LOWS, -np.inf:
        assert not falls_back(*penalised_grid(low))
        tags = np.array([[0, 0, low], [0, 0, 0], [0, 0, 0]])
        assert not falls_back(lsp.chain(30, 3), {"unary": unary, "edges": tags}, known)
    assert falls_back(*penalised_grid(-np.inf), temperature=0.01)
    drifting = {
        "unary": np.tile([0, -5.0, -5.0], (30, 1)),
        "edges": np.where(np.eye(3), 0, -np.inf),
    }
    evidence = np.where(np.arange(30) == 29, 1, -1)
    assert falls_back(lsp.chain(30, 3), drifting, evidence)
    assert lsp.infer(lsp.chain(30, 3), drifting, evidence).log_partition == approx(-150)


@pytest.mark.parametrize("low", [-1e6, -1e9])
def test_huge_unaries_loosen_neither_the_bound_nor_the_proof(low):
    for seed in range(10):
        graph, rng = lsp.grid((5, 5), 3), np.random.default_rng(seed)
        potentials = {name: rng.normal(size=shape) for name, shape in graph.shapes.items()}
        potentials["unary"][::2, 1] = low
        truth = lsp.exact(graph, potentials)
        for best in lsp.decode(graph, potentials), decode_by_messages(graph, potentials):
            assert not best.optimal or best.score == approx(truth.score, abs=1e-4)
            assert truth.score <= best.bound < truth.score + 3
        assert truth.log_partition <= by_messages(graph, potentials).bound < truth.log_partition + 5


@may_not_converge
def test_optimal_and_the_gap_agree_on_a_large_image():
    rng, graph = np.random.default_rng(0), lsp.grid((321, 481), 2)
    signal = np.where(np.indices((321, 481))[1] < 200, 3.0, -3.0).ravel() + rng.normal(
        size=321 * 481
    )
    potentials = {
        "unary": 80 + np.outer(signal, [1, -1]),
        **dict.fromkeys(graph.scopes, lsp.Potts(1.5)),
    }
    best = lsp.decode(graph, potentials)
    assert best.score > 1.3e7 and best.optimal and best.gap == 0
    assert 0 <= float(best.bound) - float(best.score) <= 4 * np.spacing(best.score)
    early = jax.jit(lambda p: lsp.decode(graph, p, solver=lsp.Solver(1)))(
        potentials | dict.fromkeys(graph.scopes, lsp.Potts(40.0))
    )
    assert not early.optimal and early.gap > 0


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_of_a_long_chain_is_never_below_the_truth(seed):
    table = np.log(np.random.default_rng(seed).dirichlet(np.ones(3), 3))
    backwards = lsp.factor_graph([3] * 5000, {"edges": lsp.chain(5000, 3).scopes["edges"][::-1]})
    for graph in lsp.chain(5000, 3), backwards:
        assert np.log(3) <= lsp.infer(graph, {"edges": table}).bound < np.log(3) + 0.05


def test_the_bound_covers_a_state_that_lags_for_thousands_of_steps():
    unary, evidence = np.tile([0, -0.7], (4000, 1)), np.where(np.arange(4000) == 3999, 1, -1)
    potentials = {"unary": unary, "edges": np.where(np.eye(2), 0, -np.inf)}
    for query in lsp.infer, lsp.decode:
        assert -2800 <= query(lsp.chain(4000, 2), potentials, evidence).bound < -2795


def test_the_marginal_loss_of_a_confident_mistake_is_its_margin():
    potentials = {"unary": np.array([[100.0, 0], [0, 0]])}
    value, gradient = jax.value_and_grad(lsp.marginal_loss, 1)(lsp.chain(2, 2), potentials, [1, -1])
    assert value == approx(100) and gradient["unary"][0].tolist() == [1, -1]
    unary, labels = np.pad([[1e3, 0]], ((0, 3), (0, 0))), [1, -1, -1, -1]
    for graph in lsp.factor_graph([2] * 4, {"e": [(1, 0), (1, 2)]}), lsp.grid((2, 2), 2):
        for solver in lsp.Solver(unroll=10), lsp.Solver():
            assert lsp.marginal_loss(
                graph, {"unary": unary}, labels, counting="trw", solver=solver
            ) == approx(1e3, rel=1e-5)


@pytest.mark.parametrize("scale", [1.0, 1e-2, 1e-3])
def test_marginal_map_on_a_chain_is_exact_however_weak_the_scores(scale):
    for seed in range(30):
        model, hidden = (
            oracles.path(seed),
            ~np.isin(np.arange(5), [[1, 2, 3], [0, 1], [2, 3]][seed % 3]),
        )
        model.potentials = {name: scale * x for name, x in model.potentials.items()}
        truth = special.logsumexp(model.scores(), axis=tuple(np.flatnonzero(hidden)))
        best = lsp.decode(graph_of(model), model.potentials, hidden=hidden)
        assert best.status == lsp.Status.OK
        assert truth[tuple(np.asarray(best.labels)[~hidden])] == approx(
            truth.max(), abs=1e-6, rel=0
        )


def test_each_warning_names_its_callers_line():
    (graph, potentials), short = penalised_grid(0.0), lsp.Solver(1)
    data = lsp.dataset(graph, np.zeros(1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        first = inspect.currentframe().f_lineno + 1
        lsp.infer(graph, potentials, counting="trw", solver=short)
        lsp.infer(graph, potentials, counting="trw", solver=short)
        lsp.decode(graph, {"unary": np.full((36, 3), -np.inf)})
        lsp.loss(graph, potentials, np.zeros(36, int), counting="trw", solver=short)
        lsp.predict(lambda w, _: w, potentials, data, counting="trw", solver=short)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, first + i) for i in range(5)]


def hub(seed):
    spokes = [(0, i) for i in range(1, 8)]
    return Model([3] + [2] * 7, {"spokes": spokes, "rim": [(1, 2), (3, 4), (4, 5)]}, seed)


def with_duplicates(make, seed):
    """Also with factors that are merged: into a variable's scores, and into another factor's."""
    model = make(seed)
    first = next(iter(model.groups.values()))[0]
    twins = {"singles": [[0], [0], [2]], "twins": [first, first]}
    return Model(model.num_states, model.groups | twins, seed)


def spoiled(make, seed):
    """Penalties, offsets and scores that cancel, of any size up to 1e30, as float32 holds them.

    With many penalties, every labelling pays some.
    """
    model, rng = with_duplicates(make, seed), np.random.default_rng(seed)
    penalty, offset = 10 ** rng.uniform(0, [30, 30] if seed % 2 else [8, 6])
    scores, share = model.potentials, rng.choice([0, 0.1, 0.4, 0.7])
    for x in scores.values():
        x[rng.random(x.shape) < share * rng.integers(2)] -= penalty
        shifts = offset * rng.choice([-1, 0, 1], len(x)) * (rng.random() < 0.15)
        x += shifts.reshape(-1, *[1] * (x.ndim - 1))
    for name in ("singles", "twins") if seed % 5 < 2 else ():
        large = offset * rng.normal(size=scores[name].shape[1:])
        scores[name][:2] += [large, -large]
    model.potentials = {name: np.float32(x).astype(float) for name, x in scores.items()}
    return model


def exact_scores(model):
    """The best score as a fraction; and each labelling's less that, rounded only at the end."""
    states, total = np.indices(model.num_states), 0
    for _, _, scope, table in model.regions():
        whole = np.array([int(x * 2.0**80) for x in table.ravel()], object).reshape(table.shape)
        total = total + whole[tuple(states[scope])]
    return Fraction(total.max(), 2**80), (total - total.max()).astype(float) / 2.0**80


ROUTES = {
    "chain": (oracles.path, False),
    "forest": (oracles.forest, False),
    "junction": (oracles.loopy, False),
    "junction with a hub": (hub, False),
    "messages": (oracles.loopy, True),
    "messages with a hub": (hub, True),
}


def queries(route):
    """The graph, and its compiled `infer` and `decode`."""
    make, passes_messages = ROUTES[route]
    graph = graph_of(with_duplicates(make, 0))
    if passes_messages:
        return graph, by_messages, functools.partial(decode_by_messages, graph)
    graph = lsp.junction_tree(graph)
    return graph, lsp.infer, jax.jit(functools.partial(lsp.decode, graph))


@pytest.mark.parametrize("route", ROUTES)
@may_not_converge
def test_no_bound_no_proof_and_no_status_is_false_at_any_scale(route):
    (graph, infer, compiled), (make, passes_messages) = queries(route), ROUTES[route]
    proved, solved, paid = np.zeros(2), 0, 0
    for seed in range(150):
        model, temperature = spoiled(make, seed), [1.0, 0.1, 5.0][seed % 3]
        top, scores = exact_scores(model)
        result = infer(graph, model.potentials, temperature=temperature)
        value = temperature * special.logsumexp(scores / temperature)
        assert Fraction(float(result.bound)) - top >= value, seed
        assert result.status <= lsp.Status.NOT_CONVERGED.value, seed
        if result.status == lsp.Status.OK and not passes_messages:
            marginals = marginals_of(model, scores / temperature)
            assert_trees_close(result.marginals, marginals, 1e-3)
            paid += top < sum(table.max() for *_, table in model.regions()) - 1e4
        solved += int(result.status) == lsp.Status.OK
        for i, best in enumerate([lsp.decode(graph, model.potentials), compiled(model.potentials)]):
            assert Fraction(float(best.bound)) >= top, seed
            assert best.status <= lsp.Status.NOT_CONVERGED.value, seed
            if best.optimal:
                # The methods on the host prove it up to the rounding of the labelling's own terms.
                terms = (t[tuple(np.asarray(best.labels)[s])] for *_, s, t in model.regions())
                slack = 1e-6 * sum(map(abs, terms)) if passes_messages and i == 0 else 0
                assert scores[tuple(best.labels)] >= -1e-3 - slack, (seed, i)
            proved[i] += bool(best.optimal)
    assert (proved > 100).all() and solved > 100 and (passes_messages or paid > 40)


@pytest.mark.parametrize("route", ["chain", "forest", "junction", "messages", "wavefront"])
def test_a_broken_example_changes_no_other_answer_in_its_batch(route):
    if route == "wavefront":
        (graph, scores), infer = penalised_grid(-1e9), None
        decode = functools.partial(decode_by_messages, graph)
    else:
        (graph, infer, decode), scores = (
            queries(route),
            with_duplicates(ROUTES[route][0], 0).potentials,
        )
        scores["edges"][0, 0, 1] = scores["edges"][1, 1] = -1e9

    @jax.jit
    @jax.vmap
    def answers(unary):
        best = decode(scores | {"unary": unary})
        exact, close = [best.labels, best.status, best.optimal], [best.score, best.bound]
        if infer:
            found = infer(graph, scores | {"unary": unary})
            exact.append(found.status)
            close += [found.marginals["unary"], found.bound]
        return exact, close

    for seed in range(6):
        sound, other = np.random.default_rng(seed).normal(size=(2, *scores["unary"].shape))
        if seed % 2:  # it must pay a penalty
            sound[0, 1:] = sound[1, ::2] = -np.inf
        alone = answers(stack([sound, sound]))
        assert infer is None or alone[0][-1][0] == lsp.Status.OK
        is_first = np.arange(len(other))[:, None] == 0
        broken = [np.where(is_first, x, other) for x in (np.nan, np.inf, -np.inf)]
        for unary in *broken, 1e12 * other, 1e30 * other, np.where(other < 0, -1e5, 0):
            exact, close = answers(stack([unary, sound]))
            for ours, expected in zip(exact, alone[0], strict=True):
                np.testing.assert_array_equal(ours[1], expected[1])
            for ours, expected in zip(close, alone[1], strict=True):
                np.testing.assert_allclose(
                    ours[1], expected[1], atol=1e-3, rtol=1e-6, equal_nan=False
                )


@pytest.mark.parametrize("size", [1e4, 1e9, 1e30])
def test_the_bound_of_a_sequence_whose_start_and_end_cancel_its_unaries(size):
    graph, traced = lsp.sequence([True], 2), jax.jit(lsp.infer)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        parts = np.float32(rng.normal(size=(3, 2)) + size * rng.permutation([1, -1, 0])[:, None])
        scores = {"unary": parts[:1], "start": parts[1], "end": parts[2]}
        totals = [float(sum(map(Fraction, column.tolist()))) for column in parts.T]
        for found in lsp.infer(graph, scores), traced(graph, scores):
            assert 0 <= float(found.bound) - special.logsumexp(totals) < 1e-4
        assert 0 <= float(lsp.decode(graph, scores).bound) - max(totals) < 1e-4


@SHAPES
@may_not_converge
def test_penalties_of_any_large_size_that_can_be_avoided_change_nothing(make):
    for seed in range(40):
        model, rng = make(seed), np.random.default_rng(seed)
        allowed = np.array([rng.integers(count) for count in model.num_states])
        spared = model.enumerate(allowed=allowed)[1]
        forbidden = {
            k: (rng.random(x.shape) < 0.3) & (spared[k] == 0) for k, x in model.potentials.items()
        }
        soft, hard = (
            {k: np.where(forbidden[k], low, x) for k, x in model.potentials.items()}
            for low in (-(10 ** rng.uniform(4, 30)), -np.inf)
        )
        graph, temperature = graph_of(model), [1.0, 0.1, 0.0][seed % 3]
        ours, expected = (by_messages(graph, p, temperature=temperature) for p in (soft, hard))
        assert ours.log_partition == approx(expected.log_partition, abs=1e-3), seed
        assert ours.bound == approx(expected.bound, abs=1e-2), seed
        for decode in lsp.decode, decode_by_messages:
            assert decode(graph, soft).score == approx(decode(graph, hard).score, abs=1e-4), seed


def test_a_penalty_that_must_be_paid_is_paid():
    model = Model([2] * 4, {"edges": [(0, 1), (1, 2), (2, 3), (3, 0)]})
    model.potentials["edges"][0, 0, 1], evidence = -1e4, np.array([0, 1, -1, -1])
    result = by_messages(graph_of(model), model.potentials, evidence)
    assert result.log_partition == approx(model.enumerate(allowed=evidence)[0], abs=0.3)
    best = lsp.decode(graph_of(model), model.potentials, evidence)
    assert best.score == approx(model.scores(allowed=evidence).max())
