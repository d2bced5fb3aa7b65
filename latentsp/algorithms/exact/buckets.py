"""Mini-bucket elimination on the host (Dechter and Rish, 2003; Liu and Ihler, 2011).

A variable's *rank* is its index in the order of elimination, and its *bucket* holds the tables in
which no variable has a lower rank. Where their joint table would be too large, they are split among
several *clusters* (mini-buckets), each of which sums or maximises the variable out alone. That
gives an upper bound, which matching the clusters' beliefs tightens. With no split it is exact.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from latentsp.core.axes import Axes
from latentsp.model.tables import Term

CALL_COST = 1000  # one call of NumPy takes about as long as working through this many entries
NO_VALUES = np.empty(0)  # the values of a message that has not been sent yet, or has been freed


@dataclass(eq=False)
class _BucketTable:
    """Scores in a bucket: one of the model's terms, or a message from an earlier bucket."""

    scope: Axes  # the ranks of its variables, ascending
    values: np.ndarray
    sender: "_Cluster | None" = None  # None for a term of the model


@dataclass(eq=False)
class _Cluster:
    """Tables that are added up, before the bucket's variable is eliminated from their sum."""

    scope: Axes  # the ranks of its variables, ascending, so the bucket's variable comes first
    inputs: list[tuple[_BucketTable, Axes]]  # each with a shape that broadcasts over the scope
    message: _BucketTable = field(init=False)  # the result, which goes to a later bucket
    shift: np.ndarray | float = 0.0  # scores that matching moved here from the other clusters
    outside: np.ndarray | float = 0.0  # the reply from the cluster that receives `message`

    def joint(self) -> np.ndarray:
        """The sum of the inputs and the shift, with an axis for each variable of the scope."""
        total = self.shift
        for table, shape in self.inputs:
            total = total + table.values.reshape(shape)
        return np.asarray(total)


def _finite(x: np.ndarray) -> np.ndarray:
    """Replace -inf by 0, so that subtracting the result cannot give NaN."""
    return np.where(x > -np.inf, x, 0)


def _peaking_at_zero(scores: np.ndarray) -> np.ndarray:
    return scores - _finite(scores.max())


def _reduced_onto(table: np.ndarray, scope: Axes, kept: Iterable[int], weight: float) -> np.ndarray:
    """Eliminate the variables of `scope` that are not `kept` from a table of scores.

    The result is weight × logsumexp(table / weight) over their axes, or the maximum at weight 0.
    """
    axes = tuple(axis for axis, variable in enumerate(scope) if variable not in kept)
    if len(axes) > 1:  # NumPy reduces one long axis far faster than many short ones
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
        exponents = table - _finite(top)
        exponents /= weight
        return top + weight * np.log(np.exp(exponents, out=exponents).sum(0))


def _summed_onto(table: np.ndarray, scope: Axes, kept: Axes) -> np.ndarray:
    """Sum the variables of `scope` that are not `kept` out of a table of probabilities."""
    axis = 0
    for variable in scope:  # from the front, so that each sum adds long contiguous stretches
        if variable in kept:
            axis += 1
        else:
            table = table.sum(axis)
    return table


class Buckets:
    """A model's terms, sorted into buckets and clusters, and the passes of messages over them.

    Args:
        terms: dense tables of scores, each with its variables.
        order: all of those variables, in the order of elimination.
        max_entries: the size of joint table above which a bucket is split.
    """

    def __init__(self, terms: Iterable[Term], order: Sequence[int], max_entries: float) -> None:
        self.order, self.max_entries = order, max_entries
        rank_of = {variable: rank for rank, variable in enumerate(order)}
        self.counts = [1] * len(order)  # each variable's number of states, by rank
        # Each term's table, and the permutation that sorted its axes by rank.
        self.given: list[tuple[_BucketTable, list[int]]] = []
        tables_by_rank: list[list[_BucketTable]] = [[] for _ in order]
        for scope, values in terms:
            ranks = [rank_of[variable] for variable in scope]
            axes = sorted(range(len(ranks)), key=ranks.__getitem__)
            table = _BucketTable(tuple(sorted(ranks)), values.transpose(axes))
            self.given.append((table, axes))
            tables_by_rank[min(ranks)].append(table)
            for rank, count in zip(ranks, values.shape, strict=True):
                self.counts[rank] = count

        # Each cluster's message joins the bucket of the first variable that is left in it.
        self.buckets: list[list[_Cluster]] = []
        for tables in tables_by_rank:
            self.buckets.append(self._split(tables))
            for cluster in self.buckets[-1]:
                cluster.message = _BucketTable(cluster.scope[1:], NO_VALUES, sender=cluster)
                if cluster.message.scope:
                    tables_by_rank[cluster.scope[1]].append(cluster.message)
        clusters = [cluster for bucket in self.buckets for cluster in bucket]
        self.is_exact = len(clusters) == len(order)  # no bucket was split
        # The rough cost of one pass over all the buckets, in table entries. Each cluster's table is
        # built and then reduced, with a call of NumPy for each input and about two more.
        self.work = sum(2 * self._size(c.scope) + CALL_COST * (2 + len(c.inputs)) for c in clusters)

    def _size(self, scope: Iterable[int]) -> int:
        """The number of joint states of the variables with these ranks."""
        return math.prod(map(self.counts.__getitem__, scope))

    def _shape(self, scope: Axes, subset: Iterable[int]) -> Axes:
        """The shape in which a table on a `subset` of the scope broadcasts over the whole."""
        return tuple(self.counts[rank] if rank in subset else 1 for rank in scope)

    def _split(self, tables: list[_BucketTable]) -> list[_Cluster]:
        """Divide a bucket's tables among clusters whose joint tables fit in `max_entries`.

        From the largest down, each table joins the cluster that it enlarges least, or starts a new
        one if it fits in none. A cluster lists its tables smallest first, to keep early sums small.
        """
        tables.sort(key=lambda table: self._size(table.scope))
        scopes, members = [set().union(*(table.scope for table in tables))], [tables]
        if self._size(scopes[0]) > self.max_entries:
            scopes, members = [], []
            for table in reversed(tables):
                # The factor by which each cluster would grow. At 1 the table always fits.
                growths = [self._size(set(table.scope) - scope) for scope in scopes]
                fitting = [
                    (growth, i)
                    for i, growth in enumerate(growths)
                    if growth == 1 or growth * self._size(scopes[i]) <= self.max_entries
                ]
                if not fitting:
                    scopes.append(set())
                    members.append([])
                chosen = min(fitting)[1] if fitting else -1
                scopes[chosen].update(table.scope)
                members[chosen].insert(0, table)
        clusters = []
        for ranks, inputs in zip(scopes, members, strict=True):
            scope = tuple(sorted(ranks))
            clusters.append(_Cluster(scope, [(t, self._shape(scope, t.scope)) for t in inputs]))
        return clusters

    def _matched(self, bucket: list[_Cluster], weight: float) -> list[np.ndarray]:
        """The clusters' joint tables, shifted to agree on the variables that all of them hold.

        This is moment matching: each cluster's log-belief in those variables is moved to the mean.
        The shifts add up to zero, so no labelling's score changes. `weight` is each cluster's part
        of the temperature.
        """
        joints = [cluster.joint() for cluster in bucket]
        if len(bucket) == 1:
            return joints
        common = set.intersection(*(set(cluster.scope) for cluster in bucket))
        beliefs = [
            _peaking_at_zero(_reduced_onto(joint + cluster.outside, cluster.scope, common, weight))
            for cluster, joint in zip(bucket, joints, strict=True)
        ]
        mean = sum(beliefs) / len(bucket)
        for cluster, joint, belief in zip(bucket, joints, beliefs, strict=True):
            change = np.reshape(mean - _finite(belief), self._shape(cluster.scope, common))
            cluster.shift = cluster.shift + change
            joint += change
        return joints

    def _send(self, bucket: list[_Cluster], weight: float) -> Iterator[float]:
        """Eliminate the bucket's variable from each cluster, and store the resulting message.

        A message is stored less its maximum, and that maximum is yielded.
        """
        for cluster, joint in zip(bucket, self._matched(bucket, weight), strict=True):
            sent = _reduced_onto(joint, cluster.scope, cluster.scope[1:], weight)
            top = float(sent.max())
            cluster.message.values = sent - top if top > -np.inf else sent
            yield top

    def upward(self, temperature: float, maximised: Collection[int] = ()) -> float:
        """Eliminate every variable, and return an upper bound on ε ln Σ exp(θ / ε).

        The temperature ε is 0 or 1, and is always 0 for the `maximised` variables. A bucket's
        clusters divide it equally among them, which gives a bound by Hölder's inequality.
        """
        peaks: list[float] = []
        for variable, bucket in zip(self.order, self.buckets, strict=True):
            peaks += self._send(bucket, 0 if variable in maximised else temperature / len(bucket))
        return math.fsum(peaks)

    def downward(self, temperature: float) -> list[np.ndarray]:
        """After `upward`, reply to each message with what the rest of the model believes.

        The next `upward` matches beliefs that include these replies. Returns each variable's
        log-beliefs, by rank: the mean over its clusters.
        """
        log_beliefs = []
        for bucket in reversed(self.buckets):
            weight, by_cluster = temperature / len(bucket), []
            for cluster in bucket:
                scope = cluster.scope
                # The cluster's log-belief is its scores over its weight; at 0, its max-marginals.
                belief = (cluster.joint() + cluster.outside) / (weight or 1)
                by_cluster.append(_reduced_onto(belief, scope, scope[:1], temperature))
                for table, _ in cluster.inputs:
                    if (child := table.sender) is not None:
                        marginal = _reduced_onto(belief, scope, table.scope, temperature)
                        child_weight = temperature / len(self.buckets[child.scope[0]]) or 1
                        # Return to the child's scale of scores, and leave out what it sent.
                        reply = child_weight * marginal - _finite(table.values)
                        # The new first axis is for the variable that the child eliminated.
                        child.outside = _peaking_at_zero(reply)[None]
            log_beliefs.append(np.mean([_peaking_at_zero(x) for x in by_cluster], 0))
        return log_beliefs[::-1]

    def marginals(self) -> list[np.ndarray]:
        """Each term's exact marginals, after `upward(1)` with no bucket split.

        Unlike `downward` this passes probabilities, and so takes one exponential for each cluster.
        It frees each message once it has been used.
        """
        marginals: dict[_BucketTable, np.ndarray] = {}
        for (cluster,) in reversed(self.buckets):
            joint, cluster.message.values = cluster.joint(), NO_VALUES
            joint -= _finite(joint.max(0))
            np.exp(joint, out=joint)
            # P(cluster) = P(its variable | the others) × P(the others), and the latter is the
            # marginal of its message. Each sum is at least 1, unless every state is forbidden.
            joint *= marginals.pop(cluster.message, 1) / np.maximum(joint.sum(0), 1)
            for table, _ in cluster.inputs:
                marginals[table] = _summed_onto(joint, cluster.scope, table.scope)
            del joint  # before the next one is built, which may be as large
        return [marginals[table].transpose(np.argsort(axes)) for table, axes in self.given]

    def sampling_gains(self, rank: int, states: np.ndarray) -> np.ndarray:
        """What each state of the variable of this rank adds to each partial sample's score.

        `states` is (variables, samples), filled in for the higher ranks, and the result is (the
        variable's states, samples). In a partial sample's score, messages stand in for the
        variables not yet chosen. Choosing one replaces its bucket's messages by the bucket's
        inputs, so a complete sample's score is exact.
        """

        def at_samples(table: _BucketTable, scope: Axes) -> np.ndarray:
            """Index the table's last axes, which are those of `scope`, by the samples' states."""
            index = np.zeros(states.shape[1] if scope else 1, np.intp)
            for i in scope:
                index *= self.counts[i]
                index += states[i]
            return table.values.reshape(-1, self._size(scope)).take(index, 1)

        gains = np.zeros((self.counts[rank], states.shape[1]))
        for cluster in self.buckets[rank]:
            gains -= _finite(at_samples(cluster.message, cluster.message.scope))
            for table, _ in cluster.inputs:
                gains += at_samples(table, table.scope[1:])
        return gains

    def labelling(self, floor: float) -> list[int]:
        """After `upward`, give each variable its best state given those of higher rank.

        The states are returned by rank. Scores are raised to `floor`, so that a finite floor still
        gives a sensible choice where every state breaks a constraint.
        """
        states = [0] * len(self.order)
        for rank, bucket in reversed(list(enumerate(self.buckets))):
            rows = []  # each table's scores for this variable, with the others at their states
            for cluster in bucket:
                for table, _ in cluster.inputs:
                    index: tuple = slice(None), *map(states.__getitem__, table.scope[1:])
                    rows.append(table.values[index])
            states[rank] = int(np.maximum(rows, floor).sum(0).argmax())
        return states
