"""`exact`: marginals, ln Z and the best labelling, by variable elimination on the host.

It refuses `Shares`, the evidence that bounds the fraction of the variables in each state.
"""

import numpy as np

from latentsp.algorithms.exact.elimination import Elimination
from latentsp.core.arrays import to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, report
from latentsp.graphs.graph import Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.evidence import GivenLabel, check_hidden
from latentsp.model.potentials import Potentials
from latentsp.model.tables import checked_tables

MAX_VARIABLES = 50_000  # elimination takes the variables one at a time, in Python
DEFAULT_MAX_BYTES = 4 * 2**30  # for the elimination's tables


@pytree
class Exact:
    """The result of `exact`, as NumPy values.

    Attributes:
        marginals: (N, K) under "unary", and dense (F, K1, ...) for each group.
        log_partition: ln Z.
        labels: (N,) the best labelling; -1 for padding and for variables that were summed out.
        score: its score.
        status: a `Status` value.

    >>> import latentsp as lsp
    >>> result = lsp.exact(lsp.chain(3, 2), {}, [0, -1, 1])
    >>> result.marginals["unary"].round(3).tolist()
    [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]
    """

    marginals: dict[str, np.ndarray]
    log_partition: np.float64
    labels: np.ndarray
    score: np.float64
    status: np.int32

    __repr__ = brief_repr


def plan_elimination(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel,
    max_bytes: int,
    hidden: HostOrDevice = None,
) -> Elimination:
    """Check the arguments and choose an order, or raise `TooLargeError`."""
    if isinstance(graph, Graph) and graph.num_variables > MAX_VARIABLES:
        raise TooLargeError(
            f"elimination takes at most {MAX_VARIABLES:,} variables, whatever the width and "
            f"memory; this graph has {graph.num_variables:,}. On a forest, infer is exact"
        )
    if not max_bytes >= 0:
        raise ValueError(f"max_bytes must not be negative; got {max_bytes}")
    # The model's own tables are limited too, at 32 bytes an entry, which is room for four float64
    # copies. A small `max_bytes` does not lower that limit, and applies only to the elimination.
    max_entries = max(max_bytes, DEFAULT_MAX_BYTES) // 32
    tables = checked_tables(graph, potentials, evidence, max_entries)
    return Elimination(to_host(graph), tables, max_bytes, hidden)


def exact(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    *,
    hidden: HostOrDevice = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Exact:
    """Exact marginals, ln Z and best labelling at temperature 1, by elimination on the host.

    Args:
        graph, potentials, evidence: as for `infer`, but not `Shares`.
        hidden: an (N,) mask of variables to sum out of the best labelling (marginal MAP).
        max_bytes: the most memory for the elimination's tables.

    Returns:
        An `Exact`, computed in float64.

    Raises:
        ValueError: as for `infer`; and at once for a model that needs more than `max_bytes`, or
            has more than 50,000 variables.
        TypeError: for `Shares`, and under `jit`, `vmap` or `grad`, where `junction_tree` serves.

    >>> import latentsp as lsp
    >>> result = lsp.exact(lsp.grid((2, 2), 2), {"horizontal": [[0, 1], [0, 0]]})
    >>> result.labels.tolist(), round(float(result.log_partition), 3)  # 2 ln(3 + e)
    ([0, 1, 0, 1], 3.487)
    """
    summing = maximising = plan_elimination(graph, potentials, evidence, max_bytes)
    if hidden is not None:  # marginal MAP needs another order, with the hidden variables first
        hidden = check_hidden(graph, hidden)
        maximising = Elimination(summing.graph, summing.tables, max_bytes, hidden)
    log_partition, marginals = summing.marginals()
    score, labels = maximising.best()
    status = np.int32(Status.OK if log_partition > -np.inf else Status.INFEASIBLE)
    report(status, "exact")  # warns unless the status is OK
    return Exact(marginals, log_partition, labels, score, status)
