"""Run the user's model on the examples of one bucket, and put each in the form a criterion takes.

A bucket holds examples whose graphs are padded to one shape, in batches whose inputs have one
shape. A *criterion* is the loss of one example. It usually compares the *free problem*, inference
over all labellings, with the *clamped problem*, over those that agree with the labels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax import Array

from latentsp.core.arrays import resize
from latentsp.core.pytree import CLASSES, pytree, static
from latentsp.data.batches import Batch, Bucket
from latentsp.data.mapping import ModelFunction, map_bucket
from latentsp.data.statistics import Statistics
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.criteria.base import NO_MESSAGES, Criterion, Example, MessagePair
from latentsp.model.evidence import pad_labels
from latentsp.model.potentials import Checked, add_potentials, check_against_shapes, pad_checked

T = TypeVar("T")
Params = Any  # a pytree of arrays, in whatever structure the user's model takes
Changes = tuple[Array, ...]  # how far the model moved each running statistic, such as BatchNorm's


@pytree
class StaticModel:
    """Lets a plain function be passed to a jitted one, as a static part of the program."""

    function: ModelFunction = static()


ModelArgument = StaticModel | ModelFunction  # a model in a form that a jitted function can take


def wrap_model(model: ModelFunction) -> ModelArgument:
    """A model that is one of this package's pytree `CLASSES` stays so; its arrays are traced."""
    return model if type(model) in CLASSES else StaticModel(model)


def unwrap_model(model: ModelArgument) -> ModelFunction:
    return model.function if isinstance(model, StaticModel) else model


class TrainingBucket(NamedTuple):
    """One bucket, with all that evaluating its examples needs apart from the weights."""

    model: ModelFunction
    statistics: Statistics  # the model's parameters that are carried along and not trained
    key: Array | None  # for dropout and the like
    bucket: Bucket
    criterion: Criterion
    messages: tuple[MessagePair | None, ...]  # for each batch, where its examples' sweeps start
    # (states,) if the data set bounds the states' shares: what their Lagrange multipliers add to a
    # variable's scores in the clamped problem, for each unit of that variable's size.
    multiplier_scores: Array | None = None

    def map(self, params: Params, function: Callable[[Example, Any], T]) -> list[tuple[T, Changes]]:
        """For each batch, `function(example, sizes)` of all its examples, and their `Changes`.

        `sizes` says how much each variable counts in the data set's shares; None if it has none.
        """
        padded = self.bucket.graph(0).shapes

        def pad(example: Batch, messages: MessagePair | None, new_statistics: Any) -> tuple:
            """Bring one example from its batch's shapes to the bucket's."""
            assert example.labels is not None
            # Scores made from the labels, such as a task loss: one dict for each problem.
            extras = self.criterion.extra_potentials(dict(example.shapes), example.labels)
            return (
                tuple(pad_checked(padded, x) for x in extras),
                pad_labels(example.labels, padded),
                None if example.sizes is None else resize(example.sizes, padded[UNARY][:1]),
                messages,
                example.graph_ids,
                self.statistics.changes(new_statistics),
            )

        def apply(graph: Graph, potentials: Checked, from_pad: tuple) -> tuple[T, Changes]:
            """`potentials` is the model's checked output: a dict of factor objects by name."""
            extras, labels, sizes, messages, graph_id, changes = from_pad
            if self.multiplier_scores is not None:
                free_extra, clamped_extra = extras
                added = sizes[:, None] * resize(self.multiplier_scores, padded[UNARY][1:])[None]
                unaries = check_against_shapes(padded, {UNARY: added})
                extras = free_extra, add_potentials(padded, clamped_extra, unaries)
            example = Example(graph, potentials, labels, extras, messages or NO_MESSAGES, graph_id)
            return function(example, sizes), changes

        # `map_bucket` runs the model on each example, then `pad`, and then `apply`.
        variables = self.statistics.join(params)  # the parameters in the form that the model takes
        return map_bucket(self.bucket, self.model, variables, self.key, self.messages, pad, apply)
