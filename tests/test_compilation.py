"""How often the engine is traced and compiled, and how large its program is."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.extend
import numpy as np
import oracles
import pytest
from helpers import as_if_wide, graph_of, grid_data, segmenter, zeros
from scipy import spatial

import latentsp as lsp
from latentsp.algorithms.message_passing import updates
from latentsp.algorithms.settings import check_settings
from latentsp.graphs.padded_sizes import with_padded_sizes
from latentsp.model.potentials import check_potentials
from latentsp.queries import infer


def neighbourhoods(size, seed, states=3, nearest=4):
    points = np.random.default_rng(seed).random((size, 2))
    others = spatial.KDTree(points).query(points, nearest + 1)[1][:, 1:]
    edges = np.column_stack([np.repeat(np.arange(size), nearest), others.ravel()])
    return lsp.factor_graph([states] * size, {"edges": np.unique(np.sort(edges), axis=0)})


def random_potentials(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {name: 0.3 * rng.normal(size=shape) for name, shape in graph.shapes.items()}


@pytest.mark.parametrize(("least", "states", "counting"), [(200, 5, "trw"), (30, 2, None)])
def test_twenty_graphs_of_similar_size_compile_at_most_three_times(
    least, states, counting, compilations
):
    for seed, size in enumerate(np.linspace(least, 1.2 * least, 20).astype(int)):
        graph = neighbourhoods(size, seed, states)
        result = lsp.infer(graph, random_potentials(graph, seed), counting=counting)
        assert result.is_exact == (counting is None)
        rows, nodes = (
            np.asarray(result.marginals["edges"]).sum(2),
            np.asarray(result.marginals["unary"]),
        )
        np.testing.assert_allclose(rows, nodes[graph.scopes["edges"][:, 0]], atol=2e-4)
    assert 1 <= len(compilations) <= 3


@pytest.mark.parametrize("nearest", [3, 5, 8])
def test_that_holds_at_other_sizes_and_densities(nearest):
    for least in 30, 90, 250, 600, 1500:
        sizes = np.linspace(least, 1.2 * least, 20).astype(int)
        skeletons = (
            with_padded_sizes(as_if_wide(neighbourhoods(n, i, 2, nearest))).skeleton
            for i, n in enumerate(sizes)
        )
        assert len({tuple(map(np.shape, jax.tree.leaves(s))) for s in skeletons}) <= 3


def test_warm_starts_evidence_and_names_share_the_first_program(compilations):
    model = oracles.lattice(states=3)
    graph, labels = as_if_wide(graph_of(model)), np.where(np.arange(9) == 4, 1, -1)
    first = lsp.infer(graph, model.potentials)
    before = len(compilations)
    lsp.infer(graph, model.potentials, messages=first.messages)
    by_labels, by_mask = (
        lsp.infer(graph, model.potentials, x) for x in (labels, model.mask(labels))
    )
    other = lsp.grid((2, 4), 3)
    lsp.infer(other, random_potentials(other), counting="uniform")
    assert len(compilations) == before
    assert (
        float(by_labels.log_partition) == float(by_mask.log_partition) < float(first.log_partition)
    )


def operations(jaxpr):
    """How often each primitive occurs, in called programs too."""
    counts = collections.Counter(equation.primitive.name for equation in jaxpr.eqns)
    return sum(map(operations, jax.extend.core.subjaxprs(jaxpr)), counts)


def test_the_program_is_small_and_the_same_whatever_the_groups_and_colours():
    graphs = lsp.grid((9, 9), 3), lsp.grid((9, 9), 3, neighbours=8), neighbourhoods(81, 0)
    compiled, traced = [], []
    for graph in map(as_if_wide, graphs):
        potentials, settings = (
            random_potentials(graph),
            check_settings(graph, 1.0, None, lsp.Solver()),
        )
        algorithm, problem = settings.pose(
            with_padded_sizes(graph), check_potentials(graph, potentials), None
        )
        program = jax.make_jaxpr(infer._solve, static_argnums=0)(
            algorithm, algorithm.prepare(problem)
        )
        compiled.append(operations(program.jaxpr))
        traced.append(operations(jax.make_jaxpr(lsp.infer)(graph, potentials).jaxpr))
    assert compiled[0] == compiled[1] == compiled[2] and compiled[0].total() < 3000
    # Under jit the program also checks, joins and splits the groups, and can shrink penalties.
    sizes = [counts.total() for counts in traced]
    assert max(sizes) < 1.1 * min(sizes) < 4400
    assert len({(c["while"], c["scan"], c["cond"]) for c in traced}) == 1


def test_tables_of_many_shapes_share_one_kernel():
    groups = {f"arity{n}": [np.arange(n) + shift for shift in range(3)] for n in range(2, 6)}
    graph = lsp.factor_graph([2, 3, 2, 3, 3, 2, 2], groups)
    assert len(graph.skeleton.schedule.ports) == 1


LOOPY = as_if_wide(lsp.grid((3, 3), 3))
HALF_HIDDEN = np.where(np.arange(9) % 2, -1, 0)


def loss_gradient(unary):
    return jax.grad(lambda u: lsp.loss(LOOPY, {"unary": u}, HALF_HIDDEN))(unary)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda u: lsp.infer(LOOPY, {"unary": u[0]}), 1),
        (lambda u: lsp.decode(LOOPY, {"unary": u[0]}), 1),
        (lambda u: loss_gradient(u[0]), 1),
        (lambda u: jax.vmap(loss_gradient)(u), 2),  # once without lanes, and once with
        (
            lambda u: lsp.train(
                segmenter, {"emit": u[0, :3], "pair": u[1, :3]}, grid_data(), counting="trw"
            ),
            2,
        ),
    ],
    ids=["infer", "decode", "gradient", "batch", "train"],
)
def test_the_kernel_is_traced_at_most_twice_and_emitted_once(call, most, monkeypatch):
    jax.clear_caches()
    chex.clear_trace_counter()
    monkeypatch.setattr(updates, "mu", chex.assert_max_traces(updates.mu, n=most))
    program = jax.make_jaxpr(call)(np.zeros((5, 9, 3), np.float32))
    assert operations(program.jaxpr)["shift_right_arithmetic"] == 1  # only its logarithm has one
    jax.clear_caches()


def test_answers_hold_with_the_compilers_default_flags():
    """The rest of the suite turns XLA's optimisations off, and they change its rounding."""
    tests = "temperature_zero or ties_on_loops or chain_is_exact"
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("infer", "decode", "numbers")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", tests, *files]
    subprocess.run(
        command, env=os.environ | {"XLA_FLAGS": "", "LATENTSP_DEFAULT_FLAGS": "1"}, check=True
    )


def test_predictions_with_and_without_evidence_or_labels_share_a_program(compilations):
    graph = lsp.grid((3, 3), 3)
    inputs = np.random.default_rng(0).normal(size=(2, 9, 3))
    labels, params = np.array([[0] + [-1] * 8] * 2), {k: v + 0.1 for k, v in zeros().items()}
    lsp.predict_marginals(segmenter, params, lsp.dataset(graph, inputs))
    data, before = lsp.dataset(graph, inputs, labels), len(compilations)
    clamped = lsp.predict_marginals(segmenter, params, data, evidence=labels)
    assert len(compilations) == before and clamped[0][0, 0] == pytest.approx(1)


def test_a_large_irregular_graph_has_proper_colours_of_equal_load():
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort(rng.integers(0, 3000, (6000, 2))), axis=0)
    edges = edges[edges[:, 0] != edges[:, 1]]
    skeleton = lsp.factor_graph([7] * 3000, {"edges": edges}).skeleton
    assert np.diff(skeleton.colours[edges]).all()
    assert skeleton.schedule.owners.size < 1.05 * edges.size
