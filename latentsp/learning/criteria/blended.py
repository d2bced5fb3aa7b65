"""Program 1 with *blending*: messages take only a few sweeps between two steps of the weights.

The loss is that of `Program1`, the objective of Schwing et al. (2012): the value of the *free
problem*, over all labellings, less that of the *clamped problem*, over those that agree with the
labels. They add the task losses ℓ and ℓᶜ to the scores θ. Here the two are swept side by side, and
the loss and its gradient b − d, the difference of their beliefs, are read off the last sweep.

The criterion serves one *bucket*: examples whose graphs are padded to one shape. A *skeleton* is a
graph's index arrays, and its schedule is the order in which a sweep goes.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from latentsp.algorithms.message_passing.blending import BlendedGraphs, BlendedProblems, blend
from latentsp.algorithms.message_passing.block_descent import BlockDescent
from latentsp.algorithms.message_passing.difference import Difference
from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import full, is_concrete, resize, to_host
from latentsp.core.axes import Incoming, PerState, Scalar
from latentsp.core.pytree import pytree
from latentsp.core.semirings import peak
from latentsp.core.status import Status, flag, worst
from latentsp.data.batches import Bucket
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.skeleton import Skeleton
from latentsp.graphs.union import disjoint_union
from latentsp.learning.criteria.base import Effort, Example, ExampleLoss
from latentsp.learning.criteria.program1 import Program1, at_the_labels, differ_only_in_unaries
from latentsp.model.build import build_model
from latentsp.model.counting import Counting
from latentsp.model.evidence import allowed_states, as_label
from latentsp.model.messages import Messages, pack_messages, unpack_messages
from latentsp.model.model import Model, Scores

# A check of convergence may take this many times the sweeps that the solver allows a problem that
# is not blended. More would let slower messages converge, and waste more on those that never do.
CHECK_FACTOR = 10


@jax.custom_jvp
def _with_gradient(value: Scalar, scores: tuple[Array, ...], gradient: tuple[Array, ...]) -> Scalar:
    """`value`, which automatic differentiation will take to have this `gradient` in `scores`."""
    return value


@_with_gradient.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    (value, _, gradient), (_, score_tangents, _) = primals, tangents
    return value, optax.tree.sum([g * dx for g, dx in zip(gradient, score_tangents, strict=True)])


def can_blend(program: Program1, bucket: Bucket) -> bool:
    """Whether plain sweeps, with one set of counting numbers, serve both of a bucket's problems."""
    return (
        program.free.algorithm == BlockDescent()  # convex message passing, a node at a time
        and program.free.counting is program.clamped.counting
        and program.hidden_temperature is None
        # Bounds on how many variables take each state would need Lagrange multipliers too.
        and all(as_label(batch.labels)._bounds() is None for batch in bucket.batches)
        # A family is a set of factors of one form. None may be over many variables.
        and not any(family.form.is_high_arity for family in bucket.graphs.skeleton.families)
    )


@pytree
class Blended(Program1):
    """`Program1` for the examples of one bucket, with both problems swept side by side.

    `free.solver` says how far both are swept in a step. `clamped.solver` sets how far they may be
    swept in a check of convergence. A task loss on the factors falls back on `Program1`'s methods.
    """

    counting_numbers: Counting  # the entropies' weights, with a first axis for the bucket's graphs
    union: Skeleton | None  # the examples' graphs as one, if they differ and are evaluated together

    @classmethod
    def of(cls, program: Program1, bucket: Bucket, is_whole: bool) -> Self:
        """Work out once, and not in every step, what depends only on the bucket's graphs.

        `is_whole` says that each evaluation sees all the bucket's examples on one device.
        """
        rule, dtype = program.free.counting, jnp.result_type(float)
        graph_ids = np.arange(len(bucket.sizes))  # `sizes` has a row for each distinct graph
        graph_of_example = [batch.graph_ids for batch in bucket.batches]
        if not is_concrete(rule, bucket.graphs, graph_of_example):  # traced graphs stay as they are
            numbers = jax.vmap(lambda index: rule.numbers(bucket.graph(index), dtype))(graph_ids)
            return cls(**vars(program), counting_numbers=numbers, union=None)

        rule, bucket = to_host(rule), replace(bucket, graphs=to_host(bucket.graphs))
        by_graph = [rule.numbers(bucket.graph(index), dtype) for index in graph_ids.tolist()]
        numbers = jax.tree.map(lambda *x: np.stack(x), *by_graph)
        skeleton, union = bucket.graphs.skeleton, None
        if skeleton.schedule is not None and bucket.is_stacked and is_whole:
            # Sweeping one large graph is quicker than `vmap` over many different ones.
            states = bucket.graph(0).node_states
            union = disjoint_union(skeleton, np.concatenate(graph_of_example), states)
        return cls(**vars(program), counting_numbers=numbers, union=union)

    def with_effort(self, effort: Effort) -> Self:
        """With as many sweeps as the optimizer asks of this evaluation: more if it is a check."""
        step_sweeps = self.free.solver.max_sweeps * effort.factor
        scaled = replace(self.free, solver=replace(self.free.solver, max_sweeps=step_sweeps))
        # The base class supplies the tolerance, and the clamped solver for its own methods.
        adjusted = Program1.with_effort(replace(self, free=scaled), effort)
        check_limit = effort.sweep_limit(self.clamped.solver.max_sweeps, CHECK_FACTOR)
        sweeps = jnp.where(effort.is_check, jnp.maximum(step_sweeps, check_limit), step_sweeps)
        solver = Solver(sweeps, adjusted.free.solver.tolerance)
        return replace(adjusted, free=replace(self.free, solver=solver))

    def _model_and_unaries(self, example: Example) -> tuple[Model, PerState, PerState]:
        """The model that both problems share, and their unaries: θ + ℓ, and θ + ℓᶜ clamped."""
        graph, potentials, labels, losses, _, graph_id = example  # `losses` is (ℓ, ℓᶜ)
        # A constant index where there is one graph keeps the numbers out of the examples' `vmap`.
        numbers = jax.tree.map(lambda x: x[graph_id if len(x) > 1 else 0], self.counting_numbers)
        model = build_model(
            graph, potentials, None, self.free.temperature, self.free.counting, numbers
        )

        def plus(unaries: PerState, scores: PerState | None) -> PerState:
            if scores is None:
                return unaries
            return unaries + resize(scores, unaries.shape).astype(unaries.dtype)

        # `model.nodes` is θ's unaries. A loss is a dict; `_parameters` is the array of its entry.
        free, clamped = (
            plus(model.nodes, loss[UNARY]._parameters if loss else None) for loss in losses
        )
        allowed = resize(allowed_states(graph, labels), free.shape, fill=True)
        clamped = plus(clamped, as_label(labels)._scores())  # a soft label's log-likelihoods
        return model, free, jnp.where(allowed, clamped, -jnp.inf)

    def _sweep(
        self,
        graph: Graph,
        model: Model,
        unaries: tuple[PerState, ...],
        messages: tuple[Messages, ...],
    ) -> tuple[Difference, tuple[tuple[Incoming, ...], ...]]:
        """Sweep one or two problems, which have the model's factors and these `unaries`.

        Returns the first problem's value and beliefs less any second one's, and each one's new
        messages. The value is that of centred scores: each row's `peak`, its largest score, is
        taken off first, so that large offsets cost no precision.
        """
        entries = tuple(x - peak(x) for x in model.scores.entries)  # the factors' scores
        start = tuple(pack_messages(graph, x, model.nodes.dtype) for x in messages)
        shared = model.kinds, entries, model.temperature, model.counting
        problems = BlendedProblems(
            *shared, tuple(x - peak(x) for x in unaries), start, self.free.solver
        )
        return blend(BlendedGraphs(model.skeleton, self.union), lax.stop_gradient(problems))

    def clamped_problem(self, example: Example) -> tuple[Scalar, PerState]:
        """The clamped problem's value and its beliefs d, for bounding the states' total counts.

        Those bounds act through Lagrange multipliers on the unaries. The value omits what centring
        took off the factors, since no multiplier can change that.
        """
        if not differ_only_in_unaries(example):
            return super().clamped_problem(example)
        model, _, clamped = self._model_and_unaries(example)
        swept, _ = self._sweep(example.graph, model, (clamped,), example.messages[1:])
        d = resize(swept.beliefs[0], example.graph.shapes[UNARY])
        return swept.value + peak(clamped).sum(), d

    def term(self, example: Example, is_complete: bool = False) -> ExampleLoss:
        """One example's loss and new messages. `is_complete`: every variable has a single label."""
        if not differ_only_in_unaries(example):
            return super().term(example, is_complete)
        graph = example.graph
        model, free, clamped = self._model_and_unaries(example)
        # Complete labels leave nothing to infer, so then only the free problem is swept.
        unaries = (free,) if is_complete else (free, clamped)
        swept, messages = self._sweep(graph, model, unaries, example.messages[: len(unaries)])
        # Undo the centring of the unaries. That of the factors is the same in both, and cancels.
        value = swept.value + (peak(free) - peak(clamped)).sum()
        # `swept.beliefs` is b − d. With complete labels it is b, and their score supplies −d.
        value = _with_gradient(value, model.arrays, swept.beliefs)
        if is_complete:
            entries = tuple(x - peak(x) for x in model.scores.entries)
            centred = Scores(clamped - peak(clamped), entries, constant=full((), 0, free.dtype))
            value -= at_the_labels(replace(model, scores=centred), example.labels).value

        # `constant` is added to every labelling's score, so -inf there forbids them all.
        is_infeasible = (value == jnp.inf) | (model.scores.constant == -jnp.inf)
        status = worst(
            self._input_status(example),  # bad scores, labels or settings
            flag(~(swept.residual <= self.free.solver.tolerance), Status.NOT_CONVERGED),
            flag(is_infeasible, Status.INFEASIBLE),
        )
        kept = [unpack_messages(graph, x) for x in messages]  # by the user's names of the factors
        return ExampleLoss(value, (kept[0], Messages({}) if is_complete else kept[1]), status)
