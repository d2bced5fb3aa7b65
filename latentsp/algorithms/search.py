"""Find a feasible labelling on the host, by propagation and bounded backtracking.

A variable's remaining states are the bits of an integer. The search branches on the variable with
the fewest states for each conflict that its constraints have caused, and restarts now and then.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentsp.factors.constraints import Constraint, as_bits
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.build import Merged
from latentsp.model.potentials import by_row

MAX_REVISIONS = 2_000_000  # about ten seconds


def _is_allowed(entries: Any, penalty: float) -> np.ndarray:
    """Which entries are less than `penalty` below the best of their row."""
    with np.errstate(invalid="ignore", over="ignore"):
        return entries - entries.max(1, keepdims=True) > -penalty


def _constraints(graph: Graph, merged: Merged, penalty: float) -> list[Constraint]:
    found = []
    for name, group in graph.groups.items():
        potential, takes_part = merged.potentials[name], group.outer | group.inner
        if takes_part.any():
            entries = potential._entries(by_row(graph.shapes[name], potential))
            allowed = np.broadcast_to(_is_allowed(entries, penalty), (group.size, entries.shape[1]))
            for row in np.flatnonzero(takes_part & ~allowed.all(1)):
                found.append(
                    potential._constraint(group.scopes[row].tolist(), group.shape, allowed[row])
                )
    return found


@dataclass
class Outcome:
    labels: np.ndarray | None
    is_proof: bool  # without labels: the search was complete, so none exist


class _Search:
    def __init__(self, graph: Graph, merged: Merged, penalty: float) -> None:
        self.constraints = _constraints(graph, merged, penalty)
        self.domains = list(
            map(as_bits, _is_allowed(merged.potentials[UNARY]._parameters, penalty))
        )
        self.sizes = np.array([domain.bit_count() for domain in self.domains])
        self.watchers: list[list[int]] = [[] for _ in self.domains]
        for index, constraint in enumerate(self.constraints):
            for variable in constraint.scope:
                self.watchers[variable].append(index)
        self.conflicts = np.array([len(watchers) for watchers in self.watchers])
        self.trail: list[tuple[int, int]] = []
        self.revisions = 0

    def restrict(self, variable: int, domain: int) -> list[int]:
        self.trail.append((variable, self.domains[variable]))
        self.domains[variable], self.sizes[variable] = domain, domain.bit_count()
        return self.watchers[variable]

    def undo(self, mark: int) -> None:
        while len(self.trail) > mark:
            variable, domain = self.trail.pop()
            self.domains[variable], self.sizes[variable] = domain, domain.bit_count()

    def propagate(self, changed: list[int]) -> bool:
        queue = dict.fromkeys(changed)
        while queue:
            index = next(iter(queue))
            constraint = self.constraints[index]
            self.revisions += 1 + len(constraint.scope) // 8
            before = [self.domains[variable] for variable in constraint.scope]
            for variable, old, new in zip(
                constraint.scope, before, constraint.revise(before), strict=True
            ):
                if not new:
                    self.conflicts[list(constraint.scope)] += 1
                    return False
                if new != old:
                    queue.update(dict.fromkeys(self.restrict(variable, new)))
            del queue[index]
        return True

    def best_state(self, variable: int, preference: np.ndarray) -> int:
        states = (k for k in range(preference.shape[1]) if self.domains[variable] >> k & 1)
        return max(states, key=preference[variable].__getitem__)

    def descend(self, preference: np.ndarray, patience: float) -> bool | None:
        """True for a solution, False for a proof that there is none, None on giving up."""
        decisions: list[tuple[int, int, int]] = []
        while (urgency := np.where(self.sizes > 1, self.conflicts / self.sizes, 0)).any():
            variable = int(urgency.argmax())
            bit = 1 << self.best_state(variable, preference)
            decisions.append((len(self.trail), variable, bit))
            consistent = self.propagate(self.restrict(variable, bit))
            while not consistent:
                if not decisions:
                    return False
                if (patience := patience - 1) < 0 or self.revisions > MAX_REVISIONS:
                    self.undo(decisions[0][0])
                    return None
                mark, variable, bit = decisions.pop()
                self.undo(mark)
                consistent = self.propagate(self.restrict(variable, self.domains[variable] & ~bit))
        return True


def find_feasible(graph: Graph, merged: Merged, preference: np.ndarray, penalty: float) -> Outcome:
    """Search, trying each variable's states in descending order of the (N, K) `preference`.

    A score that lies `penalty` or more below the best of its factor counts as forbidden.
    """
    search = _Search(graph, merged, penalty)
    if not all(search.domains) or not search.propagate(list(range(len(search.constraints)))):
        return Outcome(None, True)
    rng = np.random.default_rng(0)
    for restart in itertools.count(1):
        # Mostly short runs, ever less faithful to a preference that may be what misleads them.
        noise = rng.random(preference.shape) * (restart - 1) / 4
        found = search.descend(preference + noise, 20 * (restart & -restart))
        if found is not None or search.revisions > MAX_REVISIONS:
            break
    if not found:
        return Outcome(None, found is False)
    labels = [search.best_state(variable, preference) for variable in range(len(preference))]
    return Outcome(np.array(labels, np.int32), True)
