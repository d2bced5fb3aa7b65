"""What training measures on the data before it starts, with no inference.

Above all, the default optimizers' preconditioner needs JᵀJ, where J is the Jacobian of all the
scores θ in the weights. For a *probe* v, a vector of random signs, Jᵀv is the gradient of <v, θ>,
and its outer product with itself has the mean JᵀJ. So J is never formed.

A data set holds its examples in *buckets*, whose graphs are padded to one shape, and within those
in batches. An `Objective` holds the user's model and each bucket's criterion, which is its loss. A
*task loss* gives the cost of each wrong prediction, as scores that are added to the model's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from latentsp.core.arrays import namespace, per_row, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.data import sharding
from latentsp.data.batches import Batch, Bucket, Dataset, map_batches
from latentsp.data.mapping import map_bucket, takes_key
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.criteria.base import Criterion
from latentsp.learning.evaluation.examples import Params
from latentsp.learning.evaluation.objective import Objective
from latentsp.model.evidence import as_label, as_mask
from latentsp.model.potentials import Checked, is_shared

GOLDEN_PRIME = 0x9E3779B1  # near 2³² / φ, so that its multiples spread evenly over 32 bits


class Survey(NamedTuple):
    """Weighted sums over examples, so that the surveys of parts of the data add up."""

    samples: Array  # (probes, weights) Jᵀv, for the model's Jacobian J and random signs v
    variables: Array  # the number of variables
    costs: Array  # the sum of the magnitudes of the task losses' finite entries
    num_costs: Array  # how many of those entries are not zero

    def typical_cost(self) -> Array:
        """The mean of the task losses' entries that are not zero; 0 if there are none."""
        return self.costs / namespace(self).where(self.num_costs > 0, self.num_costs, 1)


def _hash(bits: Array) -> Array:
    """Scramble 32-bit integers by two rounds of xor-shift and multiply. The top bits mix best."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    return (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)


def random_signs(seed: Array, shape: tuple[int, ...]) -> Array:
    """An array of ±1, each a hash of the 32-bit seed and of the entry's indices.

    This is not `jax.random.rademacher`, for two reasons. The signs that JAX draws depend on the
    array's shape, so padding an example would change them, and with them the course of training.
    And the hash compiles far sooner than JAX's generator. The signs need only be uncorrelated.
    """
    bits = jnp.broadcast_to(_hash(seed), shape)
    for axis in range(len(shape)):
        stride = np.uint32(GOLDEN_PRIME ** (axis + 1) % 2**32)
        bits += stride * lax.broadcasted_iota(np.uint32, shape, axis)
    return jnp.where(_hash(bits) >> 31 > 0, 1.0, -1.0).astype(float)


def _signed_sum(
    graph: Graph, potentials: Checked, probe: Array, example_id: Array, has_inputs: bool
) -> Array:
    """One example's <v, θ>, over the variables and factors that are not padding.

    Scores that may be the same in every example, a shared table or any from a model without inputs,
    get the same signs in every example. Under `vmap` they are then summed only once. One more sign
    for the whole example keeps the examples uncorrelated.
    """
    total = jnp.zeros((), float)
    for index, (name, potential) in enumerate(sorted(potentials.items())):
        scores = potential._parameters.astype(float)  # the one array that the factor object holds
        # A padding variable has no states; a named group of factors has a mask of its real rows.
        is_real = graph.num_states > 0 if name == UNARY else graph.groups[name].real
        seed = _hash(probe * np.uint32(len(potentials)) + np.uint32(index + 1))
        # `seed + example_id` differs from example to example, and `~seed` is common to all.
        example_sign = random_signs(seed + example_id, ())
        if is_shared(graph.shapes[name], potential):
            # n factors use this one table, and a sum of n independent signs is about √n in size.
            scale = jnp.sqrt(is_real.sum().astype(float)) * example_sign
            total += scale * (random_signs(~seed, scores.shape) * scores).sum()
        else:
            signs = random_signs(seed + example_id if has_inputs else ~seed, scores.shape)
            signed = (jnp.where(per_row(is_real, signs), signs, 0) * scores).sum()
            total += signed if has_inputs else example_sign * signed
    return total


def _probed(params: Params, objective: Objective, bucket: Bucket, probe: Array) -> Array:
    """<v, θ> over one bucket's examples, for the probe v that has this number."""
    has_inputs = bool(jax.tree.leaves([batch.inputs for batch in bucket.batches]))

    def of_example(graph: Graph, potentials: Checked, id_and_weight: tuple[Array, Array]) -> Array:
        example_id, weight = id_and_weight
        signed = _signed_sum(graph, potentials, probe, example_id.astype(np.uint32), has_inputs)
        return jnp.sqrt(weight.astype(float)) * signed  # a root, since JᵀJ squares it

    sums = map_bucket(
        bucket,
        objective.model,
        objective.statistics.join(params),  # the weights, with any of BatchNorm's running means
        # With a key a network is in its training mode, where BatchNorm rescales its inputs.
        jax.random.key(probe) if takes_key(objective.model) else None,
        [None] * len(bucket.batches),  # no messages
        lambda example, *_: (example.ids, example.weights),  # becomes `id_and_weight`
        of_example,
    )
    return jnp.concatenate(sums).sum()


def _counts(bucket: Bucket, criterion: Criterion, example: Batch) -> Array:
    """(3,) one example's part of the survey's `variables`, `costs` and `num_costs`."""
    assert example.labels is not None
    losses = jax.tree.leaves(criterion.extra_potentials(dict(example.shapes), example.labels))
    # The leading zero keeps the list from being empty where there is no task loss.
    costs = jnp.concatenate([jnp.zeros(1, float), *(abs(x).ravel().astype(float) for x in losses)])
    costs = jnp.where(costs < jnp.inf, costs, 0)
    variables = (bucket.graph(example.graph_ids).num_states > 0).sum()
    weight = example.weights.astype(float)
    return weight * jnp.array([variables, costs.sum(), (costs > 0).sum()], float)


def survey(objective: Objective, data: Dataset, params: Params, probes: int) -> Survey:
    """Measure a `Survey` at these weights, on every device that holds some of the examples."""

    def on_device(data: Dataset, _: tuple, replicated: tuple) -> tuple[tuple, Survey]:
        objective, params = replicated

        def sample(probe: Array) -> Array:
            """Jᵀv for one probe, as a flat vector."""
            probed = data
            if objective.batch_size is not None:
                # A gradient over all the examples may not fit in memory, so use one minibatch.
                no_messages, step = map_batches(lambda *_: None, data), probe.astype(np.int32)
                probed, *_ = objective.draw_minibatch(data, no_messages, jax.random.key(0), step)

            def total(params: Params) -> Array:
                sums = [_probed(params, objective, bucket, probe) for bucket in probed.buckets]
                return jnp.stack(sums).sum()

            return ravel_pytree(jax.grad(total)(params))[0].astype(float)

        samples = lax.map(sample, jnp.arange(probes, dtype=np.uint32))
        counts = [
            jax.vmap(functools.partial(_counts, bucket, criterion))(batch)
            for bucket, criterion in zip(data.buckets, objective.criteria, strict=True)
            for batch in bucket.batches
        ]
        result = Survey(samples, *jnp.concatenate(counts).sum(0))
        return (), result if objective.mesh is None else lax.psum(result, sharding.AXIS)

    # Each device gets its own examples, and all of the last argument. All return the same sum.
    return sharding.spread(on_device, objective.mesh, data)(data, (), (objective, params))[1]


def has_labels(objective: Objective, data: Dataset) -> HostOrDevice:
    """Whether there is anything to learn from. With concrete data this compiles nothing.

    There is if the data set bounds the states' shares (the fraction of the variables in each), if
    the criterion needs no labels, or if the label of some example of nonzero weight favours a state
    over another or bounds the shares. `_binds` says whether bounds constrain anything.
    """
    reasons = [] if data.shares is None else [to_host(data.shares)._binds()]
    for bucket, criterion in to_host(tuple(zip(data.buckets, objective.criteria, strict=True))):
        reasons.append(~criterion.needs_labels())
        xp, states = namespace(bucket), bucket.graphs.max_states  # NumPy, unless it is traced
        for batch in bucket.batches:
            num_states = xp.atleast_2d(bucket.graphs.num_states)[batch.graph_ids]
            label = as_label(batch.labels)  # one interface for every form of label
            is_favoured = as_mask(label._likeliest(), states)  # (examples, variables, states)
            num_states = num_states[:, : is_favoured.shape[1], None]
            exists = np.arange(states, dtype=np.int32)[None, None] < num_states
            teaches = (~is_favoured & exists).any((1, 2))
            if (bounds := label._bounds()) is not None:
                teaches = teaches | bounds._binds()
            reasons.append((teaches & (batch.weights != 0)).any())
    return namespace(reasons).array(reasons).any()
