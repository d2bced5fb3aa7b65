"""A lower temperature for the outputs y than for the hidden variables h, round any algorithm.

The entropy ε_y H(y) + ε_h H(h | y) equals ε_h H(y, h) − (ε_h − ε_y) H(y). Replacing the last term
by its tangent leaves ordinary inference at ε_h, with a *bonus* of (ε_h − ε_y) log b(y) added to the
scores. Each *round* does that with the last round's beliefs b. The rounds only raise the value, and
end at a local optimum.

On a forest in which each connected set of hidden variables touches at most one output, the first
b(y) is the true distribution of the outputs, and is a forest itself. The second round then takes a
*shortcut*: it solves that forest at ε_y, which gives the bonus of the true optimum.

A `Scores` holds scores, or beliefs, for the nodes and for each *family*: factors that are stored as
one array. The graph's index arrays, `model.skeleton`, give each family's (factors, positions) nodes
as its `children`, with -1 for padding.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from latentsp.algorithms.base import Algorithm, Problem, Solution
from latentsp.core import loops
from latentsp.core.arrays import add_at, take
from latentsp.core.axes import HostOrDevice, Incoming, PerFactor, PerNode, PerState, Scalar
from latentsp.core.pytree import not_differentiable, select
from latentsp.core.semirings import finite
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.counting import with_factors
from latentsp.model.model import Model, Scores
from latentsp.model.packing import pack_nodes

MAX_ROUNDS = 300  # each is a whole inference; beliefs that still move then have not converged
SMALLEST_BELIEF = 1e-30  # stands in for 0, so that every bonus is finite


class _Bonus(NamedTuple):
    """What turns beliefs into the bonus (ε_h − ε_y) log b(y)."""

    counting: Scores  # the counting number of each node and factor in the entropy H(y)
    hidden_temperature: Scalar
    output_temperature: Scalar

    def log_outputs(self, beliefs: Scores) -> Scores:
        """log b(y) as scores: each node's and factor's log-belief, times its counting number."""
        return jax.tree.map(
            lambda c, b: c * jnp.log(jnp.maximum(b, SMALLEST_BELIEF)), self.counting, beliefs
        )

    def added_to(self, model: Model, beliefs: Scores, is_first: Scalar | bool = False) -> Model:
        """The model plus the bonus of these beliefs. The first round has no bonus."""
        scale = jnp.where(is_first, 0, self.hidden_temperature - self.output_temperature)
        logs = self.log_outputs(beliefs)
        scores = jax.tree.map(lambda x, log: x + scale * log, model.scores, logs)
        return replace(model, scores=scores)

    def outputs_alone(self, model: Model, beliefs: Scores) -> Model:
        """The shortcut's model: the scores ε_h log b(y), at the temperature ε_y."""
        scores = jax.tree.map(
            lambda b, log: jnp.where(b > 0, self.hidden_temperature * log, -jnp.inf),
            beliefs,
            self.log_outputs(beliefs),
        )
        return replace(model, scores=scores, temperature=self.output_temperature)


class _BonusRound(NamedTuple):
    """What the loop carries from one round to the next."""

    number: Scalar
    beliefs: Scores
    messages: tuple[Incoming, ...]
    is_settled: Scalar


def hidden_nodes(graph: Graph, hidden: HostOrDevice) -> PerNode:
    """Extend a mask of variables to all nodes. A region is hidden if any variable in it is.

    The nodes come in `layers`: the variables, and then any inner regions of a region graph.
    """
    inner = {
        name: take(hidden, graph.groups[name].scopes, fill=False).any(1)
        for name in graph.layers[1:]
    }
    return pack_nodes(graph, {UNARY: hidden, **inner})


def _output_factors(model: Model, hidden: PerNode) -> list[PerFactor]:
    """For each family, the factors that hold only outputs and have a table to take a bonus.

    A row that is not `is_real` is unused, and a high-arity factor is too large to have a table.
    """
    return [
        family.is_real
        & ~take(hidden, family.children, fill=False).any(1)
        & (not family.form.is_high_arity)
        for family in model.skeleton.families
    ]


def _output_counting(model: Model, hidden: PerNode) -> Scores:
    """The counting numbers of the outputs' entropy H(y), shaped to multiply log-beliefs.

    A factor of outputs keeps its number. Any other factor hands its number to each output variable
    that it holds, and a hidden node counts for nothing.
    """
    families = list(zip(_output_factors(model, hidden), model.counting.factors, strict=True))
    handed_on = tuple(jnp.where(is_output, 0, c) for is_output, c in families)
    of_variables = with_factors(model.skeleton, model.counting.nodes, handed_on)  # summed by node
    nodes = jnp.where(model.skeleton.is_variable, of_variables, model.counting.nodes)
    nodes = jnp.where(hidden, 0, nodes)
    factors = tuple(jnp.where(is_output, c, 0)[:, None] for is_output, c in families)
    return Scores(nodes[:, None], factors, jnp.zeros_like(model.scores.constant))


def _has_shortcut(model: Model, hidden: PerNode) -> Scalar:
    """Whether, in each tree of a forest, factors that hold only outputs connect all the outputs."""
    is_output = (model.skeleton.is_variable & ~hidden).astype(jnp.int32)
    walk = model.skeleton.walk  # only a forest has one; its `roots` give each node's root
    assert walk is not None
    # A factor on k outputs makes k − 1 links, and in a forest each link joins two components.
    families = zip(model.skeleton.families, _output_factors(model, hidden), strict=True)
    links = sum(
        (of_outputs[:, None] & (f.children[:, 1:] >= 0)).sum() for f, of_outputs in families
    )
    components = is_output.sum() - links
    trees_with_outputs = (add_at(0 * is_output, walk.roots, is_output) > 0).sum()
    return components == trees_with_outputs


@jax.custom_jvp
def _zero_with_no_second_derivative(x: Scalar) -> Scalar:
    """0, with a first derivative of 0. Asking for a second derivative raises."""
    return jnp.zeros_like(x)


_zero_with_no_second_derivative.defjvp(
    lambda x, dx: (0 * not_differentiable(x[0]), jnp.zeros_like(dx[0]))
)


def _one_round(
    algorithm: Algorithm,
    problem: Problem,
    bonus: _Bonus,
    has_shortcut: Scalar | bool,
    last: _BonusRound,
) -> _BonusRound:
    """Solve the problem with the bonus of the last round's beliefs, or take the shortcut."""
    model = bonus.added_to(problem.model, last.beliefs, last.number == 0)
    takes_shortcut = has_shortcut & (last.number == 1)
    if has_shortcut is not False:  # it is known only at run time, so both models are built
        both = bonus.outputs_alone(problem.model, last.beliefs), model
        # Both have the same graph, so it is left out of the leaf-by-leaf choice.
        shortcut, usual = (replace(m, skeleton=None) for m in both)  # type: ignore[arg-type]
        model = replace(select(takes_shortcut, shortcut, usual), skeleton=model.skeleton)
    prepared = algorithm.prepare(Problem(model, problem.solver, last.messages))
    solution = algorithm.solve(prepared)
    beliefs = algorithm.beliefs(prepared.model, solution)
    change = abs(beliefs.nodes - last.beliefs.nodes).max(initial=0)
    is_settled = takes_shortcut | (change <= problem.solver.tolerance)
    return _BonusRound(last.number + 1, beliefs, solution.messages, is_settled)


def solve_with_two_temperatures(
    algorithm: Algorithm, problem: Problem, output_temperature: Scalar, hidden: PerNode
) -> tuple[Solution, PerState]:
    """Solve with two temperatures, and give the solution and the nodes' beliefs.

    The model's temperature is that of the `hidden` nodes. Its factors must be dense tables, so that
    they can take a bonus, unless they are of high arity.
    """
    model = problem.model.with_every_row()  # factors that share a table get different bonuses
    # Asking for a derivative in the temperatures or in the counting numbers will raise.
    hidden_temperature, output_temperature, _ = not_differentiable(
        (model.temperature, output_temperature, model.counting)
    )
    fixed = lax.stop_gradient(model)
    output_temperature = output_temperature.astype(hidden_temperature.dtype)
    bonus = _Bonus(_output_counting(fixed, hidden), hidden_temperature, output_temperature)
    # Only a forest has a `walk`, and the exact algorithms keep no messages.
    is_exact_on_forest = model.skeleton.walk is not None and not algorithm.keeps_messages
    has_shortcut = is_exact_on_forest and _has_shortcut(fixed, hidden)

    no_beliefs = jax.tree.map(jnp.zeros_like, fixed.scores)
    last = loops.while_loop(
        lambda last: ~last.is_settled & (last.number < MAX_ROUNDS),
        functools.partial(
            _one_round, algorithm, problem._replace(model=fixed), bonus, has_shortcut
        ),
        _BonusRound(jnp.int32(0), no_beliefs, lax.stop_gradient(problem.start), jnp.array(False)),
        like=fixed,  # inside a caller's `shard_map`, the carry varies over devices as this does
    )

    # One more solution, with the last bonus held fixed, gives a value that can be differentiated.
    final = Problem(bonus.added_to(model, last.beliefs), problem.solver, last.messages)
    solution = algorithm.evaluate(algorithm.prepare(final))
    # A fixed bonus is right for the first derivative only. Multiplying the value by 1 + zero makes
    # that derivative depend on `zero`, so that asking for a second one raises.
    every_score = sum(finite(x).sum() for x in jax.tree.leaves(model.scores))
    zero = _zero_with_no_second_derivative(every_score)
    converged = solution.converged & last.is_settled
    solution = solution._replace(value=solution.value * (1 + zero), converged=converged)
    return solution, last.beliefs.nodes
