"""What every factor kind, algorithm, adjoint and criterion must get right, by enumeration."""

import itertools
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from helpers import as_if_wide, graph_of
from oracles import Model, approx, assert_trees_close, dot, slope
from scipy import special

import latentsp as lsp
from latentsp.algorithms.search.base import Method
from latentsp.algorithms.settings import check_settings
from latentsp.learning.criteria.base import NO_MESSAGES, Example
from latentsp.model.messages import Messages
from latentsp.model.potentials import check_potentials
from latentsp.queries.dispatch import run_query
from latentsp.queries.infer import inference
from latentsp.queries.portfolio import DecodingProblem, by_portfolio, methods_for
from latentsp.queries.relaxation import decoding

TREES = {2: [(0, 1), (2, 1), (1, 3), (4, 3)], 3: [(0, 1, 2), (4, 2, 3)]}
LOOPS = {2: [(0, 1), (2, 1), (2, 3), (3, 0), (4, 3)], 3: [(0, 1, 2), (4, 2, 3), (3, 0, 1)]}


def check_factor(make, score, arity, row_shape):
    """`make(parameters)` gives the potential, and `score(one row, states)` says what it means."""
    rng, counts = np.random.default_rng(0), [3, 4, 4, 2, 4]
    for scopes, scale in itertools.product((TREES[arity], LOOPS[arity]), (1.0, 30.0)):
        model = Model(counts, {"f": scopes})
        graph, shape = graph_of(model), model.potentials["f"].shape

        def tables(rows, shape=shape):
            listed = [[score(row, states) for states in np.ndindex(shape[1:])] for row in rows]
            return np.reshape(listed, shape)

        rows, direction = scale * rng.normal(size=(2, len(scopes), *row_shape))
        given, dense = (model.potentials | {"f": x} for x in (make(rows), tables(rows)))
        scores = model.scores(dense)
        countings = [None] if graph.is_forest else [None, "uniform"]
        for temperature, counting in itertools.product((3.0 * scale, scale, 0.0), countings):
            options = {"temperature": temperature, "counting": counting}
            ours, expected = (lsp.infer(graph, p, **options) for p in (given, dense))
            assert ours.log_partition == approx(expected.log_partition, abs=2e-3 * scale)
            truth = model.enumerate(dense, None, temperature)[0] if temperature else scores.max()
            assert truth <= ours.bound < expected.bound + 0.01 * scale
            if counting is None:
                assert ours.log_partition == approx(truth, abs=1e-4 * scale)
            if temperature:
                assert_trees_close(ours.marginals, {"unary": expected.marginals["unary"]}, 1e-3)
                (gradient,) = jax.tree.leaves(ours.marginals["f"])
                along = np.vdot(expected.marginals["f"], tables(direction))
                assert np.vdot(gradient, direction) == approx(along, abs=3e-3 * scale)
        best = lsp.decode(graph, given)
        assert best.score == approx(scores[tuple(best.labels)], abs=1e-4 * scale)
        assert best.bound >= scores.max() and best.optimal
        assert lsp.exact(graph, given).score == approx(scores.max())


def _run(query, algorithm, graph, potentials, evidence, temperature, solver, last):
    settings = replace(check_settings(graph, temperature, None, solver), algorithm=algorithm)
    return run_query(query, graph, check_potentials(graph, potentials), evidence, settings, last)


def infer_by(algorithm, graph, potentials, solver, evidence=None, temperature=1.0):
    return _run(
        inference, algorithm, graph, potentials, evidence, temperature, solver, Messages({})
    )


def check_algorithm(algorithm, make, solver, error):
    """`error` is what it may lose on weak couplings; 0 says that it is exact on any."""
    for seed, (scale, temperature) in enumerate([(0.05, 1.0), (1.0, 0.5), (5.0, 2.0), (1e4, 1.0)]):
        model = make(seed, scale)
        model.potentials["unary"][1, 0] = -np.inf
        graph, evidence = graph_of(model), np.where(np.arange(len(model.num_states)) == 2, 1, -1)
        result = infer_by(algorithm, graph, model.potentials, solver, evidence, temperature)
        value, marginals = model.enumerate(allowed=evidence, temperature=temperature)
        assert value <= result.bound < np.inf and result.marginals["unary"][1, 0] == 0
        for table in result.marginals.values():
            np.testing.assert_allclose(table.reshape(len(table), -1).sum(1), 1, atol=1e-4)
        if scale < 1 or not error:
            assert result.log_partition == approx(value, abs=error + 1e-4, rel=1e-6)
            assert_trees_close(result.marginals, marginals, error + 1e-3)

        best = _run(decoding, algorithm, graph, model.potentials, evidence, 1.0, solver, None)
        scores, close = model.scores(allowed=evidence), {"abs": 1e-4, "rel": 1e-6}
        assert best.score == approx(scores[tuple(best.labels)], **close)
        assert best.bound >= scores.max() and (best.optimal or error)
        assert not best.optimal or best.score == approx(scores.max(), **close)


def labelling_by(method, graph, model):
    """A method on the host, after a poor start."""

    class Start(Method):
        def run(self, search):
            search.offer(search.tables.unary.argmax(1), "start")

    potentials = check_potentials(graph, model.potentials)
    graph = as_if_wide(graph)
    question = DecodingProblem(
        graph, potentials, None, check_settings(graph, 1.0, None, lsp.Solver())
    )
    methods = [Start(), *(m for m in methods_for(question) if type(m) is method)]
    only_these = mock.patch("latentsp.queries.portfolio.methods_for", return_value=methods)
    with np.errstate(all="ignore"), only_these:
        return by_portfolio(question, None, 0)


def check_method(method, graph, model, is_exact=False):
    """Its score is true, and so is any bound or proof."""
    best, scores = labelling_by(method, graph, model), model.scores()
    close = {"abs": 1e-6 * model.scale(), "rel": 1e-6}
    assert best.score == approx(scores[tuple(best.labels)], **close) and best.bound >= scores.max()
    assert best.optimal or not is_exact or scores.max() == -np.inf
    assert not best.optimal or best.score == approx(scores.max(), **close)
    return bool(best.score == approx(scores.max(), **close))


def check_adjoint(algorithm, make, solver):
    """The value's gradient is the marginals, and theirs matches finite differences. Use float64."""
    model, direction, weights = make(0, 0.5), make(1).potentials, make(2).potentials

    @jax.jit
    def run(potentials):
        result = infer_by(algorithm, graph_of(model), potentials, solver)
        summary = sum(jnp.vdot(jnp.sin(result.marginals[k]), weights[k]) for k in weights)
        return jnp.stack([result.log_partition, summary]), result.marginals

    _, slopes, marginals = jax.jvp(run, (model.potentials,), (direction,), has_aux=True)
    assert slopes[0] == approx(dot(marginals, direction), rel=1e-8)
    assert slopes[1] == approx(slope(lambda p: run(p)[0][1], model.potentials, direction), rel=1e-4)


def check_exact(solve, graph, model, potentials, evidence=None, gathered=None, kept=slice(None)):
    """Every answer on `graph` is that of `model`, whose variables are those `kept`.

    `solve` is `every_answer` or a compiled form. `gathered` turns a tree like the potentials into
    one like the model's.
    """
    gathered, ours = gathered or (lambda x: x), solve(graph, potentials, evidence)
    allowed, scale = None if evidence is None else evidence[kept], model.scale()
    scores, close = model.scores(allowed=allowed), {"abs": 1e-4 + 3e-6 * scale}
    value, marginals = model.enumerate(allowed=allowed)
    assert ours["infer"].log_partition == approx(value, **close)
    assert value <= ours["infer"].bound <= value + 1e-3 + 1e-4 * scale
    for beliefs in ours["infer"].marginals, ours["gradient"]:
        assert_trees_close(gathered(beliefs), marginals, 1e-4 + 1e-6 * scale)
        assert all(np.isfinite(x).all() for x in beliefs.values())
    assert (
        not np.asarray(ours["infer"].marginals["unary"])[kept][marginals["unary"] == 0].any()
        or scale > 50
    )

    p = np.exp(scores - value)
    entropy = special.entr(p).sum()
    assert ours["entropy"] == approx(entropy, **close)
    if scale < 50:  # its gradient is -Cov(score, indicator)
        weights, axes = special.entr(p) - p * entropy, list(range(scores.ndim))
        tables = [np.einsum(weights, axes, scope) for _, _, scope, _ in model.regions()]
        assert_trees_close(gathered(ours["entropy's gradient"]), model.shaped(tables), 2e-4)

    def score_of(labels):
        assert (np.delete(labels, np.arange(len(labels))[kept]) == -1).all()
        return scores[tuple(np.asarray(labels)[kept])]

    best, ranked = ours["decode"], np.append(np.sort(scores, None)[::-1], [-np.inf] * 4)[:4]
    assert best.optimal and best.bound >= ranked[0]
    assert score_of(best.labels) == approx(ranked[0], **close)
    np.testing.assert_allclose(ours["k best"].score, ranked, atol=close["abs"])
    found = np.asarray(ours["k best"].labels)[ranked > -np.inf]
    assert len(np.unique(found, axis=0)) == len(found)
    np.testing.assert_allclose(list(map(score_of, found)), ranked[: len(found)], atol=close["abs"])
    drawn, counts = np.asarray(ours["samples"].labels)[:, kept], np.zeros(scores.shape)
    np.add.at(counts, tuple(drawn.T), 1 / len(drawn) if scores.ndim else 1)
    assert not counts[scores == -np.inf].any()
    assert (abs(counts - p) <= 5 * np.sqrt(p * (1 - p).clip(0) / len(drawn)) + 2e-3).all()


def every_answer(graph, potentials, evidence):
    def log_partition(potentials):
        result = lsp.infer(graph, potentials, evidence)
        return result.log_partition, result

    gradient, result = jax.grad(log_partition, has_aux=True)(potentials)
    entropy = jax.value_and_grad(lambda p: lsp.entropy(graph, p, evidence))(potentials)
    keys = jax.random.split(jax.random.key(0), 2000)
    return {
        "infer": result,
        "gradient": gradient,
        "entropy": entropy[0],
        "entropy's gradient": entropy[1],
        "decode": lsp.decode(graph, potentials, evidence),
        "k best": lsp.k_best(graph, potentials, evidence, k=4),
        "samples": jax.vmap(lambda key: lsp.sample(key, graph, potentials, evidence))(keys),
    }


def check_criterion(make_criterion, reference, make):
    """`reference(model, potentials, labels)` gives the term by enumeration. Use float64."""
    model, direction = make(), make(1).potentials
    graph, labels = graph_of(model), np.where(np.arange(len(model.num_states)) % 2, -1, 0)
    criterion = make_criterion(graph)

    def term(potentials):
        extras = criterion.extra_potentials(graph.shapes, labels)
        example = Example(graph, check_potentials(graph, potentials), labels, extras, NO_MESSAGES)
        return criterion.term(example).value

    value, gradient = jax.jit(jax.value_and_grad(term))(model.potentials)
    assert value == approx(reference(model, model.potentials, labels), rel=1e-9)
    expected = slope(lambda p: reference(model, p, labels), model.potentials, direction)
    assert dot(gradient, direction) == approx(expected, rel=1e-5)
