import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph

import latentsp as lsp
from latentsp.graphs.padding import pad_tightly
from latentsp.graphs.schedule import schedule_of


def random_graph(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(5, 40)
    groups = {
        f"arity{arity}": np.array(
            [rng.choice(size, arity, replace=False) for _ in range(rng.integers(1, 30))]
        )
        for arity in (2, 3, 4)
    }
    return lsp.factor_graph(rng.integers(1, 4, size), groups)


def test_chain_and_grid_list_their_edges_in_the_documented_order():
    assert lsp.chain(3, 2).scopes["edges"].tolist() == [[0, 1], [1, 2]]
    assert {k: v.tolist() for k, v in lsp.grid((2, 3), 2, neighbours=8).scopes.items()} == {
        "horizontal": [[0, 1], [1, 2], [3, 4], [4, 5]],
        "vertical": [[0, 3], [1, 4], [2, 5]],
        "diagonal": [[0, 4], [1, 5]],
        "antidiagonal": [[1, 3], [2, 4]],
    }


@pytest.mark.parametrize("seed", range(20))
def test_a_sweep_visits_each_node_once_and_never_two_of_one_factor_together(seed):
    graph = lsp.pad_graphs([random_graph(seed), random_graph(seed + 100)])[0]
    steps = [row[row >= 0] for row in schedule_of(graph.skeleton).members]
    assert sorted(np.concatenate(steps)) == list(range(graph.num_variables))
    for group in graph.groups.values():
        for step in steps:
            assert np.isin(group.scopes[group.outer], step).sum(1).max() <= 1


@pytest.mark.parametrize("seed", range(20))
def test_tree_weights_are_positive_and_lie_in_the_forest_polytope(seed):
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    rho = {name: g.rooted.sum(1) / graph.num_forests for name, g in graph.groups.items()}
    for name, group in graph.groups.items():
        assert ((rho[name] > 0) == group.outer).all() and rho[name].max() <= 1
    for share in np.linspace(0.2, 1, 30):
        inside = rng.random(graph.num_variables) < share
        links = sum(
            rho[k] @ np.maximum(inside[g.scopes].sum(1) - 1, 0) for k, g in graph.groups.items()
        )
        assert links <= max(inside.sum() - 1, 0) + 1e-9


def test_pairwise_tree_weights_come_from_spanning_trees():
    graph = lsp.grid((5, 7), 2, neighbours=8)
    edges = np.concatenate(list(graph.scopes.values()))
    components = csgraph.connected_components(
        sparse.coo_array((np.ones(len(edges)), edges.T), (35, 35))
    )[0]
    assert sum(g.rooted.sum() for g in graph.groups.values()) == graph.num_forests * (
        35 - components
    )


def test_two_triples_that_share_two_variables_are_a_cycle():
    assert not lsp.factor_graph([2] * 4, {"t": [(0, 1, 2), (1, 2, 3)]}).is_forest
    assert lsp.factor_graph([2] * 5, {"t": [(0, 1, 2), (2, 3, 4)]}).is_forest


def steps_of(graph):
    schedule = graph.skeleton.schedule
    return schedule.places // schedule.members.shape[1]


@pytest.mark.parametrize("seed", range(10))
def test_even_steps_keep_the_order_within_every_factor_with_less_padding(seed):
    rng = np.random.default_rng(seed)
    build = lsp.region_graph if seed % 3 == 0 else lsp.factor_graph

    def draw(size):
        def scopes(count, arity):
            return np.array([rng.choice(size, arity, replace=False) for _ in range(count)])

        return build(np.full(size, 3), {"pairs": scopes(2 * size, 2), "triples": scopes(20, 3)})

    graphs = list(map(draw, rng.integers(40, 120, 6)))
    for before, after in zip(lsp.pad_graphs(graphs), pad_tightly(graphs), strict=True):
        assert after.skeleton.schedule.owners.size < before.skeleton.schedule.owners.size
        for family in before.skeleton.families:
            for nodes in family.children[family.is_real]:
                old, new = (steps_of(graph)[nodes[nodes >= 0]] for graph in (before, after))
                assert np.array_equal(np.sign(old[:, None] - old), np.sign(new[:, None] - new))


def test_a_hub_with_a_long_tail_costs_what_its_edges_cost():
    spokes = [(0, i) for i in range(1, 5000)] + [(i, i + 1) for i in range(4999, 9999)]
    for edges in spokes, [*spokes, (1, 2)]:
        graph = lsp.factor_graph([2] * 10_000, {"edges": edges})
        assert sum(leaf.size for leaf in jax.tree.leaves(graph)) < 50 * len(edges)


def test_a_large_grid_has_two_colours_and_no_padding():
    graph = lsp.grid((512, 512), 2)
    assert graph.skeleton.schedule.owners.shape == (2, 2 * 512 * 511)


@pytest.mark.parametrize(
    ("num_states", "groups", "message"),
    [
        ([2, 2], {"edges": [(0, 1), (1, 1)]}, "'edges', row 1: variable 1 appears twice"),
        ([2, 2], {"edges": [(0, 1), (0, 2)]}, "'edges', row 1: variable 2 is out of range"),
        ([2, 2], {"edges": [(0, -1)]}, "'edges', row 0: variable -1 is out of range"),
        ([2] * 3, {"edges": [(0, 0, 1), (1, 2, 2)]}, r"\(F, arity\): is it transposed"),
        ([2, 2], {"edges": [(0.0, 1.0)]}, "must be integers"),
        ([2] * 3, {"edges": [(0, 1), (0, 1, 2)]}, "rows differ in length"),
        ([2, 2], {"unary": [(0, 1)]}, 'other than "unary"'),
        ([2, 0], {}, "variable 1 has 0 states"),
        (2, {}, r"shape \(N,\)"),
    ],
)
def test_bad_structure_is_named(num_states, groups, message):
    with pytest.raises(ValueError, match=message):
        lsp.factor_graph(num_states, groups)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="length must be an integer"):
        lsp.chain(-1, 2)
    with pytest.raises(ValueError, match="neighbours must be 4 or 8"):
        lsp.grid((2, 2), 2, neighbours=6)
    with pytest.raises(ValueError, match="different arities"):
        lsp.pad_graphs([lsp.factor_graph([2] * 3, {"f": [s]}) for s in ((0, 1), (0, 1, 2))])
