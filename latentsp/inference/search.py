"""Find a feasible labelling on the host, by propagation and bounded backtracking.

A variable's remaining states are the bits of an integer. The search branches on the variable with
the fewest states for each conflict that its constraints have caused, and restarts now and then.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from latentsp.graphs.graph import Graph
from latentsp.inference.scores import Scores, rows_of
from latentsp.inference.structured import Counts

MAX_REVISIONS = 2_000_000  # about ten seconds


def _bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class _AllowedTuples:
    def __init__(self, scope: list[int], allowed: np.ndarray) -> None:
        self.scope = scope
        columns = np.nonzero(allowed)
        self.supports = [
            [(1 << state, _bits(column == state)) for state in range(size)]
            for column, size in zip(columns, allowed.shape, strict=True)
        ]

    def revise(self, domains: list[int]) -> list[int]:
        """The states of each variable that some allowed tuple still supports."""
        alive = -1
        for domain, supports in zip(domains, self.supports, strict=True):
            alive &= sum(tuples for bit, tuples in supports if domain & bit)
        return [
            sum(bit for bit, tuples in supports if tuples & alive) for supports in self.supports
        ]


class _AllowedCounts:
    def __init__(self, scope: list[int], allowed: np.ndarray) -> None:
        self.scope = scope
        self.counts = _bits(allowed[np.minimum(np.arange(len(scope) + 1), len(allowed) - 1)])

    def revise(self, domains: list[int]) -> list[int]:
        on, undecided = sum(not d & 1 for d in domains), sum(d & 1 and d > 1 for d in domains)
        reachable = (self.counts >> on) & ((2 << undecided) - 1)
        keep = (1 if reachable & ((1 << undecided) - 1) else 0) | (-2 if reachable >> 1 else 0)
        return [0 if not reachable else d & keep if d & 1 and d > 1 else d for d in domains]


def _constraints(graph: Graph, scores: Scores) -> list[_AllowedTuples | _AllowedCounts]:
    found: list[_AllowedTuples | _AllowedCounts] = []

    def add(kind: type, name: str, takes_part: np.ndarray, values: np.ndarray) -> None:
        allowed, scopes = values > -np.inf, np.asarray(graph.groups[name].scopes)
        binding = np.asarray(takes_part) & ~allowed.reshape(len(allowed), -1).all(1)
        found.extend(kind(scopes[row].tolist(), allowed[row]) for row in np.flatnonzero(binding))

    for name, factors in scores.factors.items():
        group, values = graph.groups[name], np.asarray(factors.values)
        if isinstance(factors, Counts):
            add(
                _AllowedCounts,
                name,
                group.outer,
                np.broadcast_to(values, (group.size, values.shape[1])),
            )
        elif values.min() == -np.inf:
            add(_AllowedTuples, name, group.outer, np.asarray(rows_of(graph, name, factors)))
    for layer in graph.layers[1:]:
        tables = np.asarray(scores.nodes[layer]).reshape(graph.shapes[layer])
        add(_AllowedTuples, layer, graph.groups[layer].inner, tables)
    return found


@dataclass
class Outcome:
    labels: np.ndarray | None
    is_proof: bool  # without labels: the search was complete, so none exist


class _Search:
    def __init__(self, graph: Graph, scores: Scores) -> None:
        self.constraints = _constraints(graph, scores)
        self.domains = [_bits(row) for row in np.asarray(scores.unary) > -np.inf]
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
                    self.conflicts[constraint.scope] += 1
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


def find_feasible(graph: Graph, scores: Scores, preference: np.ndarray) -> Outcome:
    """Search, trying each variable's states in descending order of the (N, K) `preference`."""
    search = _Search(graph, scores)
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
