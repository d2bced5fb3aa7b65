import numpy as np
import oracles
import pytest
from helpers import graph_of
from oracles import approx
from scipy import special

import latentsp as lsp


@pytest.mark.parametrize("make", [oracles.forest, oracles.loopy, oracles.lattice])
@pytest.mark.parametrize("seed", range(4))
def test_elimination_equals_enumeration(make, seed):
    model = make(seed, scale=10.0**seed)
    model.potentials["unary"][1, 0] = -np.inf
    evidence = np.where(np.arange(len(model.num_states)) == 2, 1, -1)
    result = lsp.exact(graph_of(model), model.potentials, evidence)
    (value, marginals), scores = model.enumerate(allowed=evidence), model.scores(allowed=evidence)
    assert result.log_partition == approx(value, rel=1e-12)
    oracles.assert_trees_close(result.marginals, marginals, 1e-9)
    assert result.score == approx(scores.max()) == scores[tuple(result.labels)]

    hidden = np.arange(len(model.num_states)) % 2 == 0
    summed = special.logsumexp(scores, axis=tuple(np.flatnonzero(hidden)))
    mixed = lsp.exact(graph_of(model), model.potentials, evidence, hidden=hidden)
    assert mixed.score == approx(summed.max()) == summed[tuple(mixed.labels[~hidden])]


def test_a_wide_model_is_refused_with_its_width_and_memory():
    with pytest.raises(ValueError, match=r"width \d+ or more and needs at least .* GiB"):
        lsp.exact(lsp.grid((40, 40), 2), {})


def test_an_infeasible_model_is_reported():
    with pytest.warns(lsp.StatusWarning, match="infeasible"):
        result = lsp.exact(lsp.chain(2, 2), {"edges": np.where(np.eye(2), 0, -np.inf)}, [0, 1])
    assert result.log_partition == -np.inf and not result.marginals["unary"].any()
