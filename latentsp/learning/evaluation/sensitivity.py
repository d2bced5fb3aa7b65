"""How far each weight moves the unary scores, summed over a data set.

Let J be the Jacobian of the unaries in the weights, and v a *probe*: a vector of random signs. The
mean of (Jᵀv)² over probes estimates each weight's sum of squared derivatives, and Jᵀv is only the
gradient of <v, unaries>, so J is never formed.

The sum goes one *bucket* at a time: a set of examples whose graphs are padded to one shape.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from latentsp.core.arrays import to_host
from latentsp.core.compiling import quick_jit
from latentsp.core.semirings import finite
from latentsp.data.batches import Bucket, Dataset
from latentsp.data.mapping import ModelFunction, map_bucket
from latentsp.data.statistics import Statistics
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.evaluation.examples import ModelArgument, Params, unwrap_model, wrap_model
from latentsp.learning.evaluation.survey import random_signs
from latentsp.model.build import merge_potentials
from latentsp.model.potentials import Checked

PROBES = 32  # more would make the estimates less noisy, and each costs gradients of the model


class Sensitivity(NamedTuple):
    """Two trees like the weights. In a linear model, each entry is a sum over all the variables."""

    squares: Params  # of the square of the weight's feature
    deviations: Params  # of the feature's squared distance from its mean in the variable's example


@quick_jit()  # `jax.jit`, with compiler options that shorten compilation
def _of_bucket(
    model: ModelArgument, weights: Params, statistics: Statistics, bucket: Bucket
) -> Sensitivity:
    """`model` is wrapped so that `jit` can take it. `statistics` are its untrained parameters."""

    def signed_sum(weights: Params, probe: Array, centring: Array) -> Array:
        """<v, unaries> over the bucket. If `centring` is 1, v has mean 0 within each example."""

        def of_example(graph: Graph, potentials: Checked, id_and_weight: tuple) -> Array:
            example_id, example_weight = id_and_weight
            # The (N, K) array of unaries, with any factors on a single variable added in.
            unary = merge_potentials(graph, potentials, evidence=None).potentials[UNARY]._parameters
            is_real = (graph.num_states > 0).astype(float)[:, None]  # padding has no states
            seed = example_id.astype(np.uint32) * PROBES + probe
            signs = is_real * random_signs(seed, unary.shape)
            # Centring the signs over the variables has the same effect as centring the features.
            totals = centring * is_real * signs.sum(0, keepdims=True)
            signs -= totals / jnp.maximum(is_real.sum(), 1)
            # The gradient will be squared, which turns this root into the example's weight.
            scale = jnp.sqrt(example_weight.astype(float))
            return scale * (signs * finite(unary).astype(float)).sum()  # `finite` zeroes -inf

        sums = map_bucket(
            bucket,
            unwrap_model(model),
            statistics.join(weights),
            None,  # no random key
            [None] * len(bucket.batches),  # no messages
            lambda example, *_: (example.ids, example.weights),  # becomes `id_and_weight`
            of_example,
        )
        return jnp.concatenate(sums).sum()

    def mean_square(centring: Array) -> Params:
        def add_probe(probe: Array, total: Params) -> Params:
            gradient = jax.grad(signed_sum)(weights, probe.astype(np.uint32), centring)
            return jax.tree.map(lambda x, g: x + g.astype(float) ** 2 / PROBES, total, gradient)

        zeros = optax.tree.zeros_like(weights, jnp.result_type(float))
        return lax.fori_loop(0, PROBES, add_probe, zeros)

    # A loop over centring = 0 and 1 compiles the model once for both results.
    both = lax.map(mean_square, jnp.arange(2.0))
    return Sensitivity(*(jax.tree.map(lambda x, i=i: x[i], both) for i in (0, 1)))


def sensitivity(model: ModelFunction, params: Params, data: Dataset) -> Sensitivity:
    """The estimates at these parameters, as NumPy arrays."""
    wrapped, (weights, statistics) = wrap_model(model), Statistics.split(params)
    by_bucket = [_of_bucket(wrapped, weights, statistics, bucket) for bucket in data.buckets]
    return jax.tree.map(lambda *x: sum(x), *to_host(by_bucket))
