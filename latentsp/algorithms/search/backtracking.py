"""Find a feasible labelling on the host, by constraint propagation and bounded backtracking.

A variable's *domain* is its remaining states, as the bits of an integer. To *revise* a constraint
is to remove from its variables' domains the states that it no longer supports. The search branches
on the variable with the least ratio of remaining states to conflicts (failures of its constraints),
and restarts now and then.

The model comes as NumPy `Tables`, in which each variable's and factor's best score is 0. A finite
threshold also forbids *penalties*: huge negative scores, such as -1e9, that stand for constraints.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from latentsp.algorithms.search.base import Method, SearchState
from latentsp.factors.constraints import Constraint, as_bits
from latentsp.model.tables import Tables

MAX_REVISIONS = 2_000_000  # the search gives up after this many, which take about ten seconds
SHORTEST_RUN = 20  # the conflicts after which the shortest runs restart


def _constraints(tables: Tables, threshold: float) -> list[Constraint]:
    """A constraint for each factor that forbids something, by a score of -`threshold` or less."""
    constraints = []
    for part in tables.parts:  # factors of one kind, each with a row of scores in `entries`
        shape = len(part.scopes), part.entries.shape[1]  # the factors may share one row of entries
        allowed = np.broadcast_to(part.entries > -threshold, shape)
        for row in np.flatnonzero(~allowed.all(1)):
            scope = part.scopes[row].tolist()
            # The kind, such as a table or Potts, knows which joint states take each entry.
            constraints.append(part.kind._constraint(scope, part.shape, allowed[row]))
    return constraints


@dataclass
class Feasibility:
    """The result of `find_feasible`."""

    labels: np.ndarray | None  # a feasible labelling, if one was found
    is_proof: bool  # the search did not give up, so if it found no labels then none exist


class _ConstraintSearch:
    """The domains during a depth-first search, in which scores ≤ -`threshold` are forbidden."""

    def __init__(
        self, tables: Tables, threshold: float, max_revisions: int = MAX_REVISIONS
    ) -> None:
        self.revisions, self.max_revisions = 0, max_revisions
        self.constraints = _constraints(tables, threshold)
        self.domains = list(map(as_bits, tables.unary > -threshold))
        self.sizes = np.array([domain.bit_count() for domain in self.domains])
        self.constraints_on: list[list[int]] = [[] for _ in self.domains]  # by variable
        for index, constraint in enumerate(self.constraints):
            for variable in constraint.scope:
                self.constraints_on[variable].append(index)
        # How often each variable's constraints have failed, counting each once from the start.
        self.conflicts = np.array([len(indices) for indices in self.constraints_on])
        self.trail: list[tuple[int, int]] = []  # (variable, its earlier domain), for `undo`

    def restrict(self, variable: int, domain: int) -> list[int]:
        """Give a variable a smaller domain. Returns the constraints that then need revising."""
        self.trail.append((variable, self.domains[variable]))
        self.domains[variable], self.sizes[variable] = domain, domain.bit_count()
        return self.constraints_on[variable]

    def undo(self, trail_length: int) -> None:
        """Restore the domains to what they were when the trail had this length."""
        while len(self.trail) > trail_length:
            variable, domain = self.trail.pop()
            self.domains[variable], self.sizes[variable] = domain, domain.bit_count()

    def propagate(self, to_revise: list[int]) -> bool:
        """Revise these constraints and all that they affect. False if a domain becomes empty."""
        queue = dict.fromkeys(to_revise)  # an ordered set
        while queue:
            index = next(iter(queue))
            constraint = self.constraints[index]
            self.revisions += 1 + len(constraint.scope) // 8  # 8 variables count as one more
            before = [self.domains[variable] for variable in constraint.scope]
            after = constraint.revise(before)
            for variable, old, new in zip(constraint.scope, before, after, strict=True):
                if not new:
                    self.conflicts[list(constraint.scope)] += 1
                    return False
                if new != old:
                    queue.update(dict.fromkeys(self.restrict(variable, new)))
            del queue[index]  # only now, so that its own changes do not queue it again
        return True

    def propagate_all(self) -> bool:
        """Revise every constraint. False if that shows that no labelling is feasible."""
        return all(self.domains) and self.propagate(list(range(len(self.constraints))))

    def best_state(self, variable: int, preference: np.ndarray) -> int:
        """The state in the variable's domain with the highest `preference`."""
        states = (k for k in range(preference.shape[1]) if self.domains[variable] >> k & 1)
        return max(states, key=preference[variable].__getitem__)

    def descend(self, preference: np.ndarray, conflicts_left: int) -> bool | None:
        """One run of depth-first search, which gives up after the given number of conflicts.

        Returns True if any choice from the remaining domains is feasible, False for a proof that
        no labelling is, and None on giving up.
        """
        decisions: list[tuple[int, int, int]] = []  # (the trail's length before, variable, bit)
        # A variable that is decided, or is in no constraint, has no urgency.
        while (urgency := np.where(self.sizes > 1, self.conflicts / self.sizes, 0)).any():
            variable = int(urgency.argmax())
            bit = 1 << self.best_state(variable, preference)
            decisions.append((len(self.trail), variable, bit))
            consistent = self.propagate(self.restrict(variable, bit))
            while not consistent:
                if not decisions:
                    return False
                conflicts_left -= 1
                if conflicts_left < 0 or self.revisions > self.max_revisions:
                    self.undo(decisions[0][0])
                    return None
                # Take back the last decision, and rule out the state that it chose.
                trail_length, variable, bit = decisions.pop()
                self.undo(trail_length)
                consistent = self.propagate(self.restrict(variable, self.domains[variable] & ~bit))
        return True


def find_feasible(
    tables: Tables, preference: np.ndarray, threshold: float, max_revisions: int = MAX_REVISIONS
) -> Feasibility:
    """Search, trying each variable's states in descending order of the (N, K) `preference`.

    A score that lies `threshold` or more below the best of its factor counts as forbidden.
    """
    search = _ConstraintSearch(tables, threshold, max_revisions)
    if not search.propagate_all():
        return Feasibility(labels=None, is_proof=True)
    rng = np.random.default_rng(0)
    for run in itertools.count(1):
        # The preference may be what misleads the search, so each restart adds more noise to it.
        noise = rng.random(preference.shape) * (run - 1) / 4
        length = run & -run  # 1, 2, 1, 4, 1, 2, 1, 8, ...: mostly short runs, and a few long ones
        found = search.descend(preference + noise, SHORTEST_RUN * length)
        if found is not None or search.revisions > max_revisions:
            break
    if not found:
        return Feasibility(labels=None, is_proof=found is False)
    labels = [search.best_state(variable, preference) for variable in range(len(preference))]
    return Feasibility(np.array(labels, np.int32), is_proof=True)


def propagated(tables: Tables) -> Tables:
    """The tables with a unary of -inf for each state that constraint propagation rules out."""
    search, states = _ConstraintSearch(tables, np.inf), range(tables.unary.shape[1])
    domains = search.domains if search.propagate_all() else [0] * len(search.domains)
    is_left = np.array([[domain >> k & 1 for k in states] for domain in domains], bool)
    unary = np.where(is_left.reshape(tables.unary.shape), tables.unary, -np.inf)
    return replace(tables, unary=unary)


class Backtracking(Method[SearchState]):
    """Repairs the best labelling so far, if it breaks a hard constraint or pays a penalty.

    `decode` calls `run` if `suits` is true. That labelling, the incumbent, is `search.labels`.
    `search.offer` replaces it by a better one, and `search.tighten` lowers the bound on all scores.
    """

    name = "backtracking"

    def suits(self, search: SearchState) -> bool:
        if search.labels is None:
            return False
        # `worst` is the lowest score that it gets from any one variable or factor.
        return search.tables.worst(search.labels) <= -search.penalty_threshold

    def run(self, search: SearchState) -> None:
        tables = search.tables
        is_incumbent = np.arange(tables.unary.shape[1])[None] == np.c_[search.labels]
        # Try to avoid the penalties too. Failing that, any finite score is better than -inf.
        thresholds = [search.penalty_threshold]
        if search.score == -np.inf:
            thresholds.append(np.inf)
        for threshold in thresholds:
            found = find_feasible(tables, is_incumbent.astype(float), threshold)
            if found.labels is not None:
                search.candidates.append(found.labels)  # a start for a later local search
                search.offer(found.labels, self.name)
                return
            if not found.is_proof:
                return
            search.tighten(-threshold)  # every labelling has a term this low, and none is positive
