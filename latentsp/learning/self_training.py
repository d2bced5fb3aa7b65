"""Self-training, for labels that say which states are in an example but not where they are.

Given only tags or proportions, the edges can meet the labels without reading the input, for example
by giving a whole image now one tag and now another. That is the optimum of the usual objective, and
training reaches it even from good unaries. So a *teacher* is trained first, with the unaries alone.
The beliefs of its *clamped problem*, which is inference given the labels, give each variable a
pseudo-label, and the whole model is trained on those.

An example's tags or proportions can be `Shares`: bounds on the fraction of its variables in each
state. Examples are held in *buckets*, whose graphs are padded to one shape, and within those in
batches. A `Trainer` holds the options of `train`.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.core.arrays import full, is_concrete, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.compiling import quick_jit
from latentsp.core.status import Status
from latentsp.data.batches import Batch, Bucket, Dataset
from latentsp.data.statistics import Statistics
from latentsp.graphs.graph import UNARY
from latentsp.learning.criteria.base import Example, Labels
from latentsp.learning.criteria.unaries import Unaries
from latentsp.learning.evaluation.examples import (
    ModelArgument,
    Params,
    TrainingBucket,
    unwrap_model,
    wrap_model,
)
from latentsp.learning.evaluation.sensitivity import sensitivity
from latentsp.learning.fit import Fit
from latentsp.learning.optimizers.regulariser import check_regulariser
from latentsp.learning.options import TrainingData
from latentsp.learning.state import TrainState, tree_from_same_shapes
from latentsp.learning.trainer import Trainer
from latentsp.model.evidence import as_label, as_mask
from latentsp.model.likelihood import Likelihood
from latentsp.model.model import LEAST_PENALTY
from latentsp.model.shares import Shares

# With proportions alone the likeliest model is an unsure one, which gives every variable those
# proportions. The teacher therefore goes on with a clamped problem at this lower temperature, which
# favours sure beliefs, and which helps a little with tags too.
SHARP_TEMPERATURE = 0.5
# At that temperature, any feature that can split every example in the right proportions, such as
# position, gives a local optimum. So one stage adds a ridge regulariser of this strength on the
# standardised features. It spreads the weight over features that go with those already found.
RIDGE = 0.2
TEACHER_TOLERANCE = 1e-3  # loose, since the teacher need only rank the states
# The score that it costs to overrule a pseudo-label, where the edges hold hard constraints. The
# teacher did not see those and may have broken them, so its labels cannot be binding.
OVERRULING_COST = 30
# Lower bounds on the shares that add up to more than this leave no freedom, and so are proportions.
NEARLY_ALL = 0.99
# A teacher whose beliefs differ by less than this among an example's variables tells none apart.
LEAST_SPREAD = 1e-4


def _existing_states(bucket: Bucket, batch: Batch, num_variables: int) -> np.ndarray:
    """(examples, variables, states) a mask of the states that are not padding."""
    num_states = np.atleast_2d(bucket.graphs.num_states)[batch.graph_ids][:, :num_variables, None]
    return np.arange(bucket.graphs.max_states)[None, None] < num_states


def _has_only_tags(bucket: Bucket, batch: Batch) -> np.ndarray:
    """(examples,) whether the label is only tags or proportions, the same for every variable."""
    label = as_label(batch.labels)  # one interface for states, masks, soft labels and `Shares`
    is_favoured = as_mask(label._likeliest(), bucket.graphs.max_states)
    exists = _existing_states(bucket, batch, is_favoured.shape[1])
    # (examples, states) whether some variable's label allows the state, and some forbids it.
    allows, forbids = ((exists & mask).any(1) for mask in (is_favoured, ~is_favoured))
    is_uniform = ~(allows & forbids).any(1) & (batch.weights > 0)
    if not is_uniform.any():
        return is_uniform
    # Tags leave each variable a choice among some of the labels. States that are always allowed
    # together are hidden states of one label, so only one state of each such set is counted.
    distinct = np.unique(allows[is_uniform], axis=1, return_index=True)[1]
    is_choice = (allows[:, distinct].sum(1) > 1) & forbids.any(1)
    bounds = label._bounds()  # the `Shares`, if any; `_binds` says if they constrain anything
    return is_uniform & (is_choice if bounds is None else is_choice | bounds._binds())


def _without_inputs(batch: Batch) -> Batch:
    """The batch in NumPy, without its inputs, which may be too large to copy to the host."""
    return to_host(replace(batch, inputs=None))


def _host_batches(data: Dataset) -> Iterator[tuple[Bucket, Batch]]:
    """Every batch with its bucket, with the graphs and the labels in NumPy."""
    for bucket in data.buckets:
        bucket = replace(bucket, graphs=to_host(bucket.graphs))
        yield from ((bucket, _without_inputs(batch)) for batch in bucket.batches)


def _has_proportions(data: Dataset) -> bool:
    """Whether some example is labelled only by proportions.

    Tags also bound the states' shares, but only loosely and from below. Proportions bound a share
    from above, or have lower bounds that account for nearly all the variables.
    """
    for bucket, batch in _host_batches(data):
        if (bounds := as_label(batch.labels)._bounds()) is not None:
            is_bounded_above = ((bounds.at_most > 0) & (bounds.at_most < 1)).any(1)
            is_full = bounds.at_least.sum(1) > NEARLY_ALL
            if (_has_only_tags(bucket, batch) & (is_bounded_above | is_full)).any():
                return True
    return False


def needs_teacher(trainer: Trainer, params: Params, data: TrainingData) -> bool:
    """Whether to self-train: some example has only proportions, or only tags on a graph with edges.

    A caller who brings an optimizer or sets up the clamped problem gets the plain objective. So
    does a run whose labels cannot be read on the host of one process.
    """
    given = trainer.optimizer, trainer.clamped_counting, trainer.clamped_loss
    is_default = all(option is None for option in (*given, trainer.hidden_temperature))
    is_local = trainer.mesh is None or not getattr(trainer.mesh, "is_multi_process", False)
    if not (is_default and is_local and trainer.criterion == "program"):
        return False
    if not isinstance(data, Dataset) or not is_concrete(params, data, vars(trainer)):
        return False
    if data.buckets[0].batches[0].labels is None:
        return False
    return _has_proportions(data) or any(
        bucket.graphs.factors and not bucket.is_complete and _has_only_tags(bucket, batch).any()
        for bucket, batch in _host_batches(data)
    )


def trained_teacher(
    run: Callable[[Trainer, Params], Fit], trainer: Trainer, params: Params, data: Dataset
) -> Fit:
    """Train the unaries alone, in up to three stages. `run(trainer, params)` trains on `data`.

    The first stage maximises the likelihood, and the last has a sharper clamped problem. With
    proportions, one with a ridge comes between. A stage that fails or is interrupted is the last.
    """
    weights, _ = Statistics.split(params)  # leaves out what is not trained, such as running means
    # The user's regularization C for each weight; 2 and 0 ask for the L2 norm and no L1 term.
    strengths = check_regulariser(weights, trainer.regularization, 2, 0).smooth

    def stage(params: Params, clamped_temperature: float, ridge: float, deviations: Params) -> Fit:
        # A ridge on standardised features is, on the raw ones, in proportion to their variances.
        regularization = jax.tree.map(lambda c, x: c + ridge * x, strengths, deviations)
        stage_trainer = replace(
            trainer,
            criterion=functools.partial(Unaries.of, clamped_temperature),  # the loss without edges
            regularization=regularization,
            temperature=1.0,
            task_loss=None,
            tolerance=TEACHER_TOLERANCE,
        )
        return run(stage_trainer, params)

    zeros = jax.tree.map(lambda w: full(np.shape(w), 0), weights)
    fit = stage(params, 1.0, 0, zeros)
    if fit.status < Status.INTERRUPTED and _has_proportions(data):  # it has not failed
        # For each weight, its feature's summed squared deviations from each example's mean.
        deviations = sensitivity(trainer.model, fit.params, data).deviations
        fit = stage(fit.params, SHARP_TEMPERATURE, RIDGE, deviations)
    if fit.status < Status.INTERRUPTED:
        fit = stage(fit.params, SHARP_TEMPERATURE, 0, zeros)
    return fit


def starting_point(trainer: Trainer, teacher: Params, params: Params, data: Dataset) -> Params:
    """The last stage's first parameters: the teacher's, for each weight that moves the unaries.

    The other weights keep the caller's values, since the teacher's regulariser took them to zero.
    """
    (taught, statistics), given = Statistics.split(teacher), Statistics.split(params)[0]
    # For each weight, the sum of the unaries' squared derivatives in it.
    squares = sensitivity(trainer.model, teacher, data).squares

    def chosen(square: np.ndarray, taught: Array, given: HostOrDevice) -> np.ndarray:
        return np.where(square > 0, taught, np.asarray(given, taught.dtype))

    return statistics.join(jax.tree.map(chosen, squares, taught, given))


def stored_teacher(state: TrainState, params: Params) -> Params | None:
    """The teacher that a resumed run's state holds, in the structure of `params`; or None."""
    if state.teacher is None:
        return None
    if (teacher := tree_from_same_shapes(to_host(params), state.teacher)) is None:
        raise ValueError("the state comes from parameters of other shapes")
    return teacher


class _TeacherOutput(NamedTuple):
    """What the teacher's parameters give for the examples of one batch."""

    beliefs: HostOrDevice  # (examples, variables, states) of the clamped problem, without edges
    is_constrained: HostOrDevice  # (examples,) a factor forbids a joint state, or all but does


@quick_jit()  # `jax.jit`, with compiler options that shorten compilation
def _run_teacher(
    model: ModelArgument, params: Params, bucket: Bucket, criterion: Unaries
) -> list[_TeacherOutput]:
    """The teacher's output for each batch of a bucket. `model` is wrapped so `jit` can take it."""

    def of_example(example: Example, sizes: None) -> _TeacherOutput:
        # `_parameters` is the array of scores that a factor object holds.
        factors = [x._parameters for name, x in example.potentials.items() if name != UNARY]
        largest = jnp.array([abs(x).max(initial=0) for x in factors], float).max(initial=0)
        _, beliefs = criterion.clamped_problem(example)
        # A score of magnitude LEAST_PENALTY or more is taken to stand for a hard constraint.
        return _TeacherOutput(beliefs, ~(largest < LEAST_PENALTY))

    (weights, statistics), no_messages = Statistics.split(params), (None,) * len(bucket.batches)
    # `part.map` runs the model on each example, here with no random key, and then `of_example`.
    part = TrainingBucket(unwrap_model(model), statistics, None, bucket, criterion, no_messages)
    return [output for output, _ in part.map(weights, of_example)]


def _relabelled(bucket: Bucket, batch: Batch, output: _TeacherOutput) -> Likelihood | Shares:
    """The batch's labels, with the teacher's likeliest states in place of tags or proportions.

    The result is a `Likelihood`, which has a score for each state of each variable. It is inside
    `Shares` if the batch's labels had bounds.
    """
    label, states = as_label(batch.labels), np.arange(bucket.graphs.max_states)[None, None]
    allowed, given_scores = as_mask(batch.labels, states.size), label._scores()
    exists = _existing_states(bucket, batch, allowed.shape[1])
    beliefs = output.beliefs[:, : allowed.shape[1]]
    # Unaries that do not read the input give all variables the same beliefs. They cannot say where
    # anything is, so such an example keeps its label.
    spread = beliefs.max(1, where=exists, initial=0) - beliefs.min(1, where=exists, initial=1)
    is_taught = _has_only_tags(bucket, batch) & (spread > LEAST_SPREAD).any(1)
    # A pseudo-label scores 0 for the likeliest state, and forbids or all but forbids the others.
    others = np.where(output.is_constrained, -OVERRULING_COST, -np.inf)[:, None, None]
    taught = np.where(states == beliefs.argmax(2)[..., None], 0, others)
    scores = np.where(is_taught[:, None, None], taught, 0 if given_scores is None else given_scores)
    labels = Likelihood(np.where(allowed, scores, -np.inf).astype(beliefs.dtype))
    if (bounds := label._bounds()) is None:
        return labels
    # Pseudo-labels need not meet an example's bounds on shares, so those are opened to [0, 1].
    at_least = np.where(is_taught[:, None], 0, bounds.at_least)
    at_most = np.where(is_taught[:, None], 1, bounds.at_most)
    return Shares(labels, at_least, at_most, bounds.sizes)


def _with_simplest_labels(bucket: Bucket, batches: list[Batch], labels: list[Labels]) -> Bucket:
    """The bucket with these labels, one for each batch, in the form that is quickest to train on.

    `Shares` that bound nothing become a `Likelihood`, and one with no scores becomes a mask. Masks
    that leave every variable one state make the bucket complete, so it needs no clamped inference.
    """
    is_complete = False
    if not any(x._bounds() is not None and x._bounds()._binds().any() for x in labels):
        labels = [x if x._bounds() is None else x.labels for x in labels]
        if not any(x._scores().any() for x in labels):
            labels = [x._states() for x in labels]  # the masks of the allowed states
            is_complete = all(map(functools.partial(_is_complete, bucket), batches, labels))
    relabelled = (replace(batch, labels=x) for batch, x in zip(bucket.batches, labels, strict=True))
    return replace(bucket, batches=tuple(relabelled), is_complete=is_complete)


def _is_complete(bucket: Bucket, batch: Batch, mask: np.ndarray) -> np.bool_:
    """Whether a mask leaves at most one state to each variable of each example that has weight."""
    num_allowed = (mask & _existing_states(bucket, batch, mask.shape[1])).sum(2)
    return (num_allowed <= 1)[batch.weights > 0].all()


def with_pseudo_labels(trainer: Trainer, teacher: Params, data: Dataset) -> Dataset:
    """The data set, with the teacher's labels where there were only tags or proportions."""
    model = wrap_model(trainer.model)

    def taught(bucket: Bucket) -> Bucket:
        criterion = Unaries.of(SHARP_TEMPERATURE, bucket)
        outputs = to_host(_run_teacher(model, teacher, bucket, criterion))
        bucket = replace(bucket, graphs=to_host(bucket.graphs))
        batches = [_without_inputs(batch) for batch in bucket.batches]
        labels = [_relabelled(bucket, *pair) for pair in zip(batches, outputs, strict=True)]
        return _with_simplest_labels(bucket, batches, labels)

    return replace(data, buckets=tuple(map(taught, data.buckets)))
