"""Predictions for the examples of one bucket, repaired where they break a hard constraint.

A bucket holds batches of examples whose graphs are padded to one shape. A *penalty* is a huge
finite negative score, `LEAST_PENALTY` or more below the best, which stands for a hard constraint as
-inf does. Evidence may also bound the states' *shares*: the fraction of the variables in each.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from latentsp.algorithms.base import Problem
from latentsp.algorithms.rounding import best_state
from latentsp.algorithms.settings import Settings
from latentsp.algorithms.shares.moves import misses_bounds
from latentsp.core.arrays import is_concrete, is_outermost, namespace, resize, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.compiling import quick_jit
from latentsp.core.semirings import finite
from latentsp.core.status import Status, worst
from latentsp.data import sharding
from latentsp.data.batches import Batch, Bucket, Dataset
from latentsp.data.mapping import ModelFunction, map_bucket
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.criteria.base import Labels
from latentsp.learning.evaluation.examples import Params
from latentsp.model.model import LEAST_PENALTY
from latentsp.model.potentials import Checked
from latentsp.queries.dispatch import run_query
from latentsp.queries.relaxation import decoding

T = TypeVar("T")
Hidden = HostOrDevice | None  # an (N,) mask of the variables to sum out
# What to compute for one example, from its graph, potentials, evidence and hidden variables.
Query = Callable[[Graph, Checked, Labels, Hidden, Settings], T]


class Prediction(NamedTuple):
    """The prediction for one example, or with a first axis for a batch of them."""

    values: HostOrDevice  # labels or marginals
    status: HostOrDevice
    is_broken: HostOrDevice  # the labels break a hard constraint, and should be repaired


Predictions = list[Prediction]  # one for each batch of a bucket


class PredictionBucket(NamedTuple):
    """One bucket, with all that predicting for its examples needs."""

    model: ModelFunction
    params: Params
    bucket: Bucket
    sharded: Bucket  # the same bucket, spread over the devices
    masks: tuple[tuple[Labels, Hidden], ...]  # each batch's evidence and hidden variables, sharded
    settings: Settings  # the temperature, counting numbers, solver and algorithm of inference
    mesh: Mesh | None

    def map(self, query: Query[T]) -> list[T]:
        """For each batch, the query's results for all its examples, in their order, on the host."""
        # Dropping the labels, and `is_complete` which describes them, lets data sets with and
        # without them share a compiled program.
        batches = tuple(replace(batch, labels=None) for batch in self.sharded.batches)
        data = Dataset((replace(self.sharded, batches=batches, is_complete=False),))
        results = _mapped(
            data, self.masks, self.params, self.settings, self.model, query, self.mesh
        )
        pairs = zip(results, self.bucket.batches, strict=True)
        return to_host(
            [sharding.collect_round_robin(result, len(batch), self.mesh) for result, batch in pairs]
        )

    def predict(self, query: Query[Prediction]) -> Predictions:
        """`map`, which outside `jit` first tries a program that is quicker to compile.

        A penalty that has to be paid rounds the other scores away, unless inference shrinks it.
        That takes long to compile, so it is turned on only if an example with a penalty fails.
        """
        if is_outermost(self.params, self.sharded, self.settings):  # not under `jit`
            quick = self._replace(settings=replace(self.settings, shrinks_penalties=False))
            predictions = quick.map(query)
            failed = np.concatenate([x.status == Status.NOT_CONVERGED for x in predictions])
            if not (failed.any() and (failed & np.concatenate(quick.map(_has_penalty))).any()):
                return predictions
        return self.map(query)


@quick_jit("model", "query", "mesh")  # a `jax.jit` that compiles sooner; these are static
def _mapped(
    data: Dataset,
    masks: tuple[tuple[Labels, Hidden], ...],
    params: Params,
    settings: Settings,
    model: ModelFunction,
    query: Query[T],
    mesh: Mesh | None,
) -> list[T]:
    """Run the model and then the query on each example of a data set that has one bucket."""

    def on_device(data: Dataset, masks: tuple, replicated: tuple) -> tuple:
        params, settings = replicated

        def of_example(graph: Graph, potentials: Checked, masks: tuple[Labels, Hidden]) -> T:
            evidence, hidden = masks
            return query(graph, potentials, evidence, hidden, settings)

        def unchanged(example: Batch, masks: tuple, statistics: object) -> tuple:
            return masks  # they are padded to the bucket's shapes already

        (bucket,) = data.buckets
        results = map_bucket(
            bucket, model, params, key=None, carried=masks, prepare=unchanged, finish=of_example
        )  # with no random key, the model runs without dropout
        return results, ()  # no result is replicated on all the devices

    # Each device gets its own examples and masks, and all of the last argument.
    results, _ = sharding.spread(on_device, mesh, data)(data, masks, (params, settings))
    return results


def _breaks_a_constraint(problem: Problem, labels: Array) -> Array:
    """Whether the labels take a -inf score, pay a penalty, or miss bounds on the states' shares.

    In a model whose ordinary scores are as large as penalties this is a false alarm. That does no
    harm: the example gets its best labelling, which is then as good an answer.
    """
    labels = resize(jnp.maximum(labels, 0), [len(problem.model.nodes)])  # padding is in state 0
    # In a centred model, each score is measured from the best of its variable or factor.
    node_scores, factor_scores = problem.model.centred().terms(labels)
    is_forbidden = (jnp.concatenate([node_scores, *factor_scores]) <= -LEAST_PENALTY).any()
    return is_forbidden | (problem.bounds is not None and misses_bounds(problem.bounds, labels))


def _has_penalty(
    graph: Graph, potentials: Checked, evidence: Labels, _: Hidden, settings: Settings
) -> Array:
    """Whether some finite score is far below the best of its variable or factor."""
    _, problem = settings.pose(graph, potentials, evidence)
    arrays = problem.model.centred().arrays  # all the scores, each less the best in its row
    return jnp.stack([(finite(x) <= -LEAST_PENALTY).any() for x in arrays]).any()


def _marginals(
    graph: Graph, potentials: Checked, evidence: Labels, _: Hidden, settings: Settings
) -> Prediction:
    """One example's (N, K) marginals, with 0 for padding."""
    algorithm, problem = settings.pose(graph, potentials, evidence)
    problem = algorithm.prepare(problem)  # shifts the scores, for precision
    solution = algorithm.solve(problem)
    beliefs = resize(algorithm.beliefs(problem.model, solution).nodes, graph.shapes[UNARY])
    # Bad scores or settings, or else whether the solver converged.
    status = worst(settings.status(graph, potentials, None), settings.outcome(solution))
    return Prediction(jnp.where(graph.num_states[:, None] > 0, beliefs, 0), status, is_broken=False)


def _likeliest(
    graph: Graph, potentials: Checked, evidence: Labels, _: Hidden, settings: Settings
) -> Prediction:
    """Each variable's likeliest state in one example, with -1 for padding."""
    beliefs, status, _ = _marginals(graph, potentials, evidence, None, settings)
    labels = jnp.where(graph.num_states > 0, best_state(beliefs), -1)
    _, problem = settings.pose(graph, potentials, evidence)
    return Prediction(labels, status, _breaks_a_constraint(problem, labels))


def _best(
    graph: Graph, potentials: Checked, evidence: Labels, hidden: Hidden, settings: Settings
) -> Prediction:
    """One example's best labelling, as far as compiled decoding finds it."""
    best = decoding(graph, potentials, evidence, settings, hidden)
    is_broken = best.status == Status.NO_LABELLING.value
    if hidden is None:  # a labelling with variables summed out cannot be scored factor by factor
        _, problem = settings.pose(graph, potentials, evidence)
        is_broken |= _breaks_a_constraint(problem, best.labels)
    # No search can improve on a labelling that is proved optimal, even if it pays a penalty.
    return Prediction(best.labels, best.status, is_broken & ~best.optimal)


def _arguments(
    graph: Graph, potentials: Checked, evidence: Labels, hidden: Hidden, _: Settings
) -> tuple[Checked, Labels, Hidden]:
    """A query that computes nothing, to fetch each example's arguments to the host."""
    return potentials, evidence, hidden


def _repaired_by_search(part: PredictionBucket, predictions: Predictions) -> Predictions:
    """Decode the broken examples again, one by one on the host, where decoding can backtrack."""
    predictions = jax.tree.map(np.array, predictions)  # copies that can be written to
    by_batch = zip(part.bucket.batches, predictions, part.map(_arguments), strict=True)
    for batch, prediction, arguments in by_batch:
        for row in np.flatnonzero(prediction.is_broken).tolist():
            graph = part.bucket.graph(int(batch.graph_ids[row]))
            potentials, evidence, hidden = jax.tree.map(lambda x, row=row: x[row], arguments)
            # With concrete arguments `run_query` works in NumPy, and `decoding` then searches.
            best = run_query(decoding, graph, potentials, evidence, part.settings, hidden)
            prediction.values[row], prediction.status[row] = best.labels, best.status
    return predictions


def _found_no_labelling(prediction: Prediction) -> HostOrDevice:
    """For each example, whether decoding found no labelling within the hard constraints."""
    status = prediction.status
    return (status == Status.NO_LABELLING.value) | (status == Status.INFEASIBLE.value)


def marginals(part: PredictionBucket) -> Predictions:
    """Each example's (variables, states) marginals."""
    return part.predict(_marginals)


def best_labellings(
    part: PredictionBucket, wanted: list[HostOrDevice] | None = None
) -> Predictions:
    """Each example's best labelling. Outside `jit`, a search repairs any that break a constraint.

    `wanted` marks, for each batch, the examples that are worth that search; by default all are.
    """
    predictions = part.predict(_best)
    if not is_concrete(predictions):  # traced code cannot warn, so labels of -1 show a failure
        return [
            x._replace(values=jnp.where(_found_no_labelling(x)[:, None], -1, x.values))
            for x in predictions
        ]
    if wanted is not None:
        pairs = zip(predictions, wanted, strict=True)
        predictions = [x._replace(is_broken=x.is_broken & is_wanted) for x, is_wanted in pairs]
    needs_search = not part.settings.is_exact and any(x.is_broken.any() for x in predictions)
    return _repaired_by_search(part, predictions) if needs_search else predictions


def likeliest_states(part: PredictionBucket) -> Predictions:
    """Each variable's likeliest state; but the best labelling where those break a constraint."""
    predictions = part.predict(_likeliest)
    are_broken = [prediction.is_broken for prediction in predictions]
    xp = namespace(predictions)  # NumPy, unless given JAX arrays

    def merged(likeliest: Prediction, best: Prediction) -> Prediction:
        # Decoding's status matters only where its labelling is needed and it found none.
        has_failed = likeliest.is_broken & _found_no_labelling(best)
        status = xp.where(has_failed, best.status, likeliest.status)
        labels = xp.where(likeliest.is_broken[:, None], best.values, likeliest.values)
        return likeliest._replace(values=labels, status=worst(status, likeliest.status))

    def repaired() -> Predictions:
        return list(map(merged, predictions, best_labellings(part, are_broken)))

    any_is_broken = xp.concatenate(are_broken).any()
    if not is_concrete(predictions):
        return lax.cond(any_is_broken, repaired, lambda: predictions)
    return repaired() if any_is_broken else predictions
