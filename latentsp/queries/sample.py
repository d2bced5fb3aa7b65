"""`sample` and `k_best`: random labellings, and those with the highest scores.

A graph is *narrow* if it is solved exactly, by a `Recursion`, and otherwise *wide*. The algorithms
run on a *prepared* problem, whose model is *centred* for precision: each variable's and factor's
best score is 0. A *penalty* is a huge finite negative score. The evidence may be `Shares`, which
bound the fraction of the variables that are in each state.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.base import Algorithm, Problem
from latentsp.algorithms.bound import pays_little
from latentsp.algorithms.exact.k_best import best_labellings
from latentsp.algorithms.exact.recursion import Recursion
from latentsp.algorithms.sampling import gibbs
from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.shares.moves import misses_bounds
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_concrete, namespace, resize, to_host
from latentsp.core.axes import HostOrDevice, PerNode, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.meshes import in_any_mesh
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, StatusWarning, flag, nan_on_bad_input, report, warn, worst
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import CheckedLabel, GivenLabel, check_evidence, only_plain
from latentsp.model.potentials import Checked, Potentials, check_potentials
from latentsp.queries.dispatch import run_query

NOT_MIXED = (
    "did not converge: the Gibbs sampler may still depend on its start. Raise sweeps, or if the "
    "graph is narrow enough, draw exactly from its junction_tree"
)


@pytree
class Labelling:
    """The result of `sample`; from `k_best`, `labels` and `score` have a leading axis of k.

    Attributes:
        labels: (N,) states; -1 for padding, and throughout if the score is -inf.
        score: the labelling's score.
        status: a `Status` value.
        is_exact: whether an exact algorithm gave it, and not a Gibbs sampler.

    >>> import latentsp as lsp
    >>> ranked = lsp.k_best(lsp.chain(3, 2), {}, [0, 1, 1], k=2)  # the evidence leaves only one
    >>> ranked.labels.tolist(), ranked.score.tolist()
    ([[0, 1, 1], [-1, -1, -1]], [0.0, -inf])
    """

    labels: Array
    score: Array
    status: Array
    is_exact: HostOrDevice = np.False_

    __repr__ = brief_repr


def _labelling(
    graph: Graph, labels: HostOrDevice, score: HostOrDevice, status: HostOrDevice
) -> Labelling:
    """The result for one labelling or for k, with -1 for padding and for forbidden labellings."""
    # Only an exact algorithm's failure proves that no labelling is feasible.
    failure = Status.INFEASIBLE if graph.is_narrow else Status.NO_LABELLING
    status = worst(status, flag(score.max() == -np.inf, failure))  # `flag` gives OK if it is false
    is_variable = (graph.num_states > 0)[(None,) * score.ndim]  # with any leading axis of k
    is_real = is_variable & (score[..., None] > -np.inf)
    labels = namespace(is_real).where(is_real, labels[..., : graph.num_variables], -1)
    return Labelling(labels, nan_on_bad_input(status, score), status, np.bool_(graph.is_narrow))


@in_any_mesh  # lets it run under a device mesh that the caller has set
def sample(
    key: Array,
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    *,
    temperature: HostOrDevice = 1.0,
    sweeps: HostOrDevice = 100,
    initial: HostOrDevice = None,
) -> Labelling:
    """Draw one labelling with probability ∝ exp(score / temperature); `vmap` over keys for more.

    The draw is exact on a narrow graph. On a wide one it is the state of a Gibbs sampler, and the
    status is OK only with a proof that within `sweeps` the sampler forgets where it started. Strong
    couplings and hard constraints can prevent that: the status is then NOT_CONVERGED.

    Args:
        key: a JAX random key.
        graph, potentials, evidence, temperature: as for `infer`.
        sweeps: how many times the Gibbs sampler updates every variable.
        initial: (N,) states from which the Gibbs sampler starts if there is no such proof. A state
            of -1 is drawn at random, as all are by default.

    Returns:
        A `Labelling`. If the sampler ends on a forbidden one, the status is NO_LABELLING.

    Raises:
        ValueError: as for `infer`; if `sweeps` is not a positive integer, or `initial` is a mask.

    >>> import jax
    >>> import latentsp as lsp
    >>> differ = {"edges": lsp.Potts(-float("inf"))}
    >>> drawn = lsp.sample(jax.random.key(0), lsp.chain(3, 2), differ)
    >>> drawn.labels.tolist() in ([0, 1, 0], [1, 0, 1])
    True
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    # `initial` is checked as evidence is, except that objects such as `Shares` are refused.
    initial = check_evidence(graph, only_plain(initial, "initial"), "initial")
    if initial is not None and initial.ndim != 1:
        raise ValueError("initial must be (N,) integers, not a mask")
    if is_concrete(sweeps) and not (np.asarray(sweeps).dtype.kind in "iu" and 1 <= sweeps < 2**31):
        raise ValueError(f"sweeps must be a positive integer; got {sweeps}")
    settings = check_settings(graph, temperature, counting=None, solver=Solver(sweeps))
    # `run_query` calls the function in NumPy if the arguments are concrete, or else under `jit`.
    result = run_query(_sample, graph, potentials, evidence, settings, key, initial)
    if is_concrete(result) and result.status == Status.NOT_CONVERGED and not graph.is_narrow:
        warn(f"sample: {NOT_MIXED}", StatusWarning)
    else:
        report(result.status, "sample")
    return result


@quick_jit("algorithm")  # `jax.jit`, tuned to compile quickly; the algorithm is static
def _draw(
    algorithm: Algorithm, key: Array, problem: Problem, prepared: Problem, initial: PerNode
) -> tuple[PerNode, Scalar, Scalar]:
    """Draw labels from the centred, `prepared` problem, and score them on the original one."""
    # Any bounds from `Shares` are replaced by shifts of the unaries that meet them on average.
    algorithm, fixed, status = algorithm.unbounded(lax.stop_gradient(prepared))
    if isinstance(algorithm, Recursion):
        labels = gibbs.exact_sample(algorithm, key, fixed.model)
    else:
        labels, has_mixed = gibbs.gibbs_sample(key, fixed.model, problem.solver.max_sweeps, initial)
        status = worst(status, flag(~has_mixed, Status.NOT_CONVERGED))
    # If the labelling pays a huge penalty, rounding may have hidden the other scores.
    status = worst(status, flag(~pays_little(fixed.model, labels), Status.NOT_CONVERGED))
    return labels, problem.model.score(labels), status


def _sample(
    graph: Graph,
    potentials: Checked,
    evidence: CheckedLabel,
    settings: Settings,
    key: Array,
    initial: HostOrDevice,
) -> Labelling:
    """`sample` for checked arguments."""
    algorithm, problem = settings.pose(graph, potentials, evidence)  # builds the padded model
    initial = np.zeros(0, np.int32) if initial is None else initial
    initial = resize(initial, [len(problem.model.nodes)], -1)  # -1 asks for a random start
    prepared = algorithm.prepare(problem)
    labels, score, status = to_host(_draw(algorithm, key, problem, prepared, initial))
    # Bad values that were traced could not raise an error, so `settings.status` flags them.
    status = worst(status, settings.status(graph, potentials, evidence))
    return _labelling(graph, labels, score, status)


@in_any_mesh
def k_best(
    graph: Graph, potentials: Potentials, evidence: GivenLabel = None, *, k: int
) -> Labelling:
    """The k labellings with the highest scores, on a narrow graph or a `junction_tree`.

    Args:
        graph, potentials, evidence: as for `infer`.
        k: how many; a fixed integer.

    Returns:
        A `Labelling` with (k, N) labels and (k,) scores, best first. If the labellings run out,
        the rest have score -inf and labels -1. With `Shares` they are the best once the unaries
        are shifted to meet the bounds in expectation, and if one of them misses the bounds the
        status is NO_LABELLING.

    Raises:
        ValueError: as for `infer`; for any other graph; or if `k` is not a positive integer.

    >>> import latentsp as lsp
    >>> ranked = lsp.k_best(lsp.chain(3, 2), {"unary": [[0, 1], [2, 0], [0, 3]]}, k=2)
    >>> ranked.labels.tolist()
    [[1, 0, 1], [0, 0, 1]]
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    if not graph.is_narrow:
        raise ValueError("k_best needs a narrow graph; for one this wide, try its junction_tree")
    if not isinstance(k, int | np.integer) or k < 1:
        raise ValueError(f"k must be a positive integer; got {k!r}")
    settings = check_settings(graph, temperature=1.0, counting=None, solver=DEFAULT_SOLVER)
    # Arguments may be traced, and shapes are not, so k is passed as the length of an array.
    ranks = np.arange(k, dtype=np.int32)
    result = run_query(_k_best, graph, potentials, evidence, settings, ranks)
    report(result.status, "k_best")
    return result


@quick_jit("algorithm", "k")
def _ranked(
    algorithm: Algorithm, problem: Problem, prepared: Problem, k: int
) -> tuple[Array, Array, Scalar]:
    """Rank labellings on the centred, `prepared` problem, and score them on the original one."""
    # Any bounds from `Shares` are replaced by shifts of the unaries that meet them on average.
    exact, fixed, status = algorithm.unbounded(lax.stop_gradient(prepared))
    assert isinstance(exact, Recursion)
    labels, exists = best_labellings(exact, fixed.model, k)
    # If even the best pays a huge penalty, rounding may have hidden the other scores.
    status = worst(status, flag(~pays_little(fixed.model, labels[0]), Status.NOT_CONVERGED))
    if problem.bounds is not None:
        misses = jax.vmap(misses_bounds, (None, 0))(lax.stop_gradient(problem.bounds), labels)
        status = worst(status, flag((misses & exists).any(), Status.NO_LABELLING))
    return labels, jnp.where(exists, jax.vmap(problem.model.score)(labels), -jnp.inf), status


def _k_best(
    graph: Graph,
    potentials: Checked,
    evidence: CheckedLabel,
    settings: Settings,
    ranks: HostOrDevice,
) -> Labelling:
    """`k_best` for checked arguments. The length of `ranks` is k."""
    algorithm, problem = settings.pose(graph, potentials, evidence)
    prepared = algorithm.prepare(problem)
    labels, scores, status = to_host(_ranked(algorithm, problem, prepared, len(ranks)))
    status = worst(status, settings.status(graph, potentials, evidence))  # flags traced bad input
    return _labelling(graph, labels, scores, status)
