"""Mini-bucket elimination on the host (Dechter and Rish, 2003; Liu and Ihler, 2011).

A variable's *bucket* holds the terms in which it comes first. Where their joint table would be too
large, they are split among several *clusters*, each of which sums or maximises the variable out
alone. That gives an upper bound, which matching the clusters' beliefs tightens. With no split it is
exact.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentsp.core.axes import Axes
from latentsp.model.tables import Term

CALL_COST = 1000  # entries that take as long as one call of NumPy with its bookkeeping


@dataclass(eq=False)
class _Table:
    scope: Axes  # places in the order, ascending
    values: Any = None
    sender: "_Cluster | None" = None  # if it is a message


@dataclass(eq=False)
class _Cluster:
    scope: Axes
    inputs: list[tuple[_Table, Axes]]  # each with the shape in which it is added
    message: _Table = field(init=False)
    shift: np.ndarray | float = 0.0  # moved here from the bucket's other clusters
    outside: np.ndarray | float = 0.0  # the message from its parent

    def joint(self) -> np.ndarray:
        total = self.shift
        for table, shape in self.inputs:
            total = total + table.values.reshape(shape)
        return np.asarray(total)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(x > -np.inf, x, 0)


def _onto(table: np.ndarray, scope: Axes, kept: Iterable[int], weight: float) -> np.ndarray:
    """weight × logsumexp(table / weight) over the other variables, or at weight 0 the maximum."""
    axes = tuple(axis for axis, variable in enumerate(scope) if variable not in kept)
    if len(axes) > 1:  # NumPy reduces one long axis far sooner than many short ones
        rest = [axis for axis in range(len(scope)) if axis not in axes]
        shape = [table.shape[axis] for axis in rest]
        table = table.transpose(*axes, *rest).reshape(-1, *shape)
    elif axes:
        table = np.moveaxis(table, axes[0], 0) if axes[0] else table
    else:
        return table
    top = table.max(0)
    if not weight:
        return top
    with np.errstate(divide="ignore"):
        return top + weight * np.log(np.exp((table - _finite(top)) / weight).sum(0))


class Buckets:
    """`order` lists the terms' variables. `work` counts the entries that a pass touches."""

    def __init__(self, terms: Iterable[Term], order: Sequence[int], max_entries: float) -> None:
        self.order, place = order, {variable: i for i, variable in enumerate(order)}
        self.counts, self.max_entries = [1] * len(order), max_entries
        waiting: list[list[_Table]] = [[] for _ in order]
        for scope, values in terms:
            places = [place[variable] for variable in scope]
            axes = sorted(range(len(places)), key=places.__getitem__)
            waiting[min(places)].append(_Table(tuple(sorted(places)), values.transpose(axes)))
            for i, count in zip(places, values.shape, strict=True):
                self.counts[i] = count
        self.buckets: list[list[_Cluster]] = []
        for tables in waiting:
            self.buckets.append(self._split(tables))
            for cluster in self.buckets[-1]:
                cluster.message = _Table(cluster.scope[1:], sender=cluster)
                if cluster.message.scope:
                    waiting[cluster.scope[1]].append(cluster.message)
        clusters = [cluster for bucket in self.buckets for cluster in bucket]
        self.is_exact = len(clusters) == len(order)
        self.work = sum(2 * self._size(c.scope) + CALL_COST * (2 + len(c.inputs)) for c in clusters)

    def _size(self, scope: Iterable[int]) -> int:
        return math.prod(map(self.counts.__getitem__, scope))

    def _shape(self, scope: Axes, own: Iterable[int]) -> Axes:
        return tuple(self.counts[i] if i in own else 1 for i in scope)

    def _split(self, tables: list[_Table]) -> list[_Cluster]:
        """From the largest, each table joins the cluster that it enlarges least."""
        tables.sort(key=lambda table: self._size(table.scope))
        groups = [(set().union(*(table.scope for table in tables)), tables)]
        if self._size(groups[0][0]) > self.max_entries:
            groups = []
            for table in reversed(tables):
                growths = [self._size(set(table.scope) - scope) for scope, _ in groups]
                fitting = [
                    (growth, i)
                    for i, growth in enumerate(growths)
                    if growth == 1 or growth * self._size(groups[i][0]) <= self.max_entries
                ]
                if not fitting:
                    groups.append((set(), []))
                scope, own = groups[min(fitting)[1] if fitting else -1]
                scope.update(table.scope)
                own.insert(0, table)
        ordered = ((tuple(sorted(scope)), own) for scope, own in groups)
        return [_Cluster(s, [(t, self._shape(s, t.scope)) for t in own]) for s, own in ordered]

    def _matched(self, bucket: list[_Cluster], weight: float) -> list[np.ndarray]:
        """The clusters' joint tables, once they agree on the variables that all of them hold."""
        joints = [cluster.joint() for cluster in bucket]
        if len(bucket) == 1:
            return joints
        common = set.intersection(*(set(cluster.scope) for cluster in bucket))
        pairs = list(zip(bucket, joints, strict=True))
        beliefs = [_onto(joint + c.outside, c.scope, common, weight) for c, joint in pairs]
        mean = sum(belief - _finite(belief.max()) for belief in beliefs) / len(bucket)
        for (cluster, joint), belief in zip(pairs, beliefs, strict=True):
            change = np.reshape(
                mean - _finite(belief - _finite(belief.max())), self._shape(cluster.scope, common)
            )
            cluster.shift = cluster.shift + change
            joint += change
        return joints

    def upward(self, temperature: float) -> float:
        """At least ε ln Σ exp(θ / ε), for ε of 0 or 1."""
        terms = []
        for bucket in self.buckets:
            weight = temperature / len(bucket)
            for cluster, joint in zip(bucket, self._matched(bucket, weight), strict=True):
                sent = _onto(joint, cluster.scope, cluster.scope[1:], weight)
                terms.append(float(sent.max()))
                cluster.message.values = sent - terms[-1] if terms[-1] > -np.inf else sent
        return math.fsum(terms)

    def downward(self, temperature: float) -> list[np.ndarray]:
        """Send each cluster what the rest believes. Returns each variable's log-beliefs."""
        found = []
        for bucket in reversed(self.buckets):
            weight, own = temperature / len(bucket), []
            for cluster in bucket:
                belief = (cluster.joint() + cluster.outside) / (weight or 1)
                own.append(_onto(belief, cluster.scope, cluster.scope[:1], temperature))
                for table, _ in cluster.inputs:
                    if (child := table.sender) is not None:
                        marginal = _onto(belief, cluster.scope, table.scope, temperature)
                        share = temperature / len(self.buckets[child.scope[0]]) or 1
                        outside = share * marginal - _finite(table.values)
                        child.outside = (outside - _finite(outside.max()))[None]
            found.append(np.mean([x - _finite(x.max()) for x in own], 0))
        return found[::-1]

    def labelling(self, floor: float) -> list[int]:
        """Each variable's best state given those after it. No score counts as less than `floor`."""
        states = [0] * len(self.order)
        for place, bucket in reversed(list(enumerate(self.buckets))):
            tables = (table for cluster in bucket for table, _ in cluster.inputs)
            rows = np.array([t.values[:, *map(states.__getitem__, t.scope[1:])] for t in tables])
            states[place] = int(np.maximum(rows, floor).sum(0).argmax())
        return states
