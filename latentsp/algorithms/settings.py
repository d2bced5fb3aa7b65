"""The checked options of one inference, the choice of algorithm, and the problem that they pose.

The options include the *counting numbers*, which weight the entropies of the variables and factors.
They are given as arrays, or as the name of a rule: "trw", "bethe" or "uniform".
"""

from dataclasses import replace

import numpy as np
from jax.typing import ArrayLike

from latentsp.algorithms.base import Algorithm, Problem, Solution
from latentsp.algorithms.exact.chain import Chain
from latentsp.algorithms.exact.forest import Forest
from latentsp.algorithms.exact.junction import JunctionTree
from latentsp.algorithms.exact.recursion import Recursion
from latentsp.algorithms.message_passing.block_descent import BlockDescent, FixedSweeps
from latentsp.algorithms.shares.bounded import Bounded
from latentsp.algorithms.shares.multipliers import Bounds
from latentsp.algorithms.solver import Solver, check_solver
from latentsp.core.arrays import as_array, is_concrete
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static
from latentsp.core.status import Status, flag, worst
from latentsp.graphs.graph import Graph
from latentsp.model.build import build_model
from latentsp.model.counting import CountingArgument, CountingRule, check_counting
from latentsp.model.evidence import as_label
from latentsp.model.messages import Messages, pack_messages, pack_multipliers
from latentsp.model.potentials import Checked, has_bad_scores


def choose_algorithm(graph: Graph, counting: CountingArgument, solver: Solver) -> Algorithm:
    """An exact algorithm for a narrow graph, unless the counting numbers ask for another answer.

    A graph is *narrow* if a junction tree can solve it cheaply. One that the user built as a
    junction tree is always solved exactly. The rest get message passing: `BlockDescent` runs to
    convergence, and `FixedSweeps` for a set number of sweeps.
    """
    # On a forest, "trw" and "bethe" are exact too.
    is_exact_on_forests = counting is None or (isinstance(counting, str) and counting != "uniform")
    if graph.is_forest and (is_exact_on_forests or graph.is_junction_tree):
        return Chain() if graph.is_chain else Forest()
    if graph.is_junction_tree or (graph.is_narrow and counting is None):
        return JunctionTree()
    return FixedSweeps() if solver.unroll else BlockDescent()


@pytree
class Settings:
    """The options of one inference, as `check_settings` leaves them."""

    temperature: HostOrDevice
    counting: CountingRule  # the name of a rule, or the user's counting numbers
    solver: Solver
    algorithm: Algorithm = static()  # not a leaf, so changing it recompiles
    # Whether penalties (scores such as -1e9) are replaced by moderate ones, which takes long to
    # compile. If not, one that is paid and rounds other scores away makes the status NOT_CONVERGED.
    shrinks_penalties: bool = static(default=True)

    @property
    def is_exact(self) -> bool:
        return isinstance(self.algorithm, Recursion)  # the base class of the exact algorithms

    def pose(
        self,
        graph: Graph,
        potentials: Checked,  # the user's scores by name, after validation
        evidence: HostOrDevice | None,  # a label object, states with -1 for unknown, or a mask
        messages: Messages | None = None,  # from an earlier result, for a warm start
    ) -> tuple[Algorithm, Problem]:
        """The algorithm to run, and its problem, which still needs `Algorithm.prepare`."""
        model = build_model(graph, potentials, evidence, self.temperature, self.counting)
        if not self.shrinks_penalties:
            # `lost` holds rounding errors that only shrinking needs, and None turns shrinking off.
            model = replace(model, lost=None)
        # The skeleton is the graph's index arrays. A junction tree needs no schedule of sweeps, and
        # the others need no cliques. Without the unused part, more graphs share a compiled program.
        if isinstance(self.algorithm, JunctionTree):
            model = replace(model, skeleton=replace(model.skeleton, schedule=None))
        else:
            model = replace(model, skeleton=replace(model.skeleton, cliques=None))
        algorithm, messages = self.algorithm.suited_to(model), messages or Messages({})
        start = (  # an array for each set of factors that are stored together; zeros if cold
            pack_messages(graph, messages, model.nodes.dtype) if algorithm.keeps_messages else ()
        )
        problem = Problem(model, self.solver, start)
        if (shares := as_label(evidence)._bounds()) is None:
            return algorithm, problem
        # The evidence bounds each state's share of the variables. `Bounded` meets the bounds by
        # running the algorithm with Lagrange multipliers added to the scores.
        multipliers = pack_multipliers(graph, messages, model.nodes.dtype)
        bounds = Bounds.of(shares, model.nodes)
        return Bounded(algorithm), problem._replace(bounds=bounds, multipliers=multipliers)

    def outcome(self, solution: Solution) -> HostOrDevice:
        """The solution's status. A fixed number of sweeps, if asked for, counts as converged."""
        return solution._replace(converged=solution.converged | bool(self.solver.unroll)).status

    def status(
        self, graph: Graph, potentials: Checked, evidence: HostOrDevice | None
    ) -> HostOrDevice:
        """The worst status of bad inputs, or OK. Traced inputs could not raise an error."""
        is_sound = (self.temperature >= 0) & (self.temperature < np.inf)
        is_sound &= (self.solver.max_sweeps >= 1) & (self.solver.tolerance >= 0)
        return worst(
            flag(has_bad_scores(graph, potentials), Status.BAD_SCORES),
            flag(as_label(evidence)._is_bad(graph), Status.BAD_LABELS),
            flag(~is_sound | self.counting.is_bad(graph), Status.BAD_SETTING),
        )


def check_non_negative(value: ArrayLike, name: str) -> HostOrDevice:
    """The value as a float scalar. Unless it is traced, it must be finite and not negative."""
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar; got shape {np.shape(value)}")
    if is_concrete(value) and not 0 <= np.asarray(value) < np.inf:
        raise ValueError(f"{name} must be finite and not negative; got {value}")
    return as_array(value, float)


def check_settings(
    graph: Graph, temperature: ArrayLike, counting: CountingArgument, solver: Solver
) -> Settings:
    """Check a user's options, and choose the algorithm for them."""
    checked = (
        check_non_negative(temperature, "temperature"),
        check_counting(graph, counting),
        check_solver(solver),
    )
    return Settings(*checked, choose_algorithm(graph, counting, solver))
