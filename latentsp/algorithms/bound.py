"""Upper bounds on ε ln Σ exp(θ / ε) and on the best score, which hold for any messages λ.

The tree-reweighted entropy is a mean over spanning forests, of the roots' entropies and of
conditional entropies H(factor | its parent variable). It is no smaller than the true entropy. By
Gibbs' inequality each conditional entropy is at most its cross-entropy with the factor's current
belief. That term is linear, so it moves to the parent variable, and every *region* (a node or a
factor) can then be maximised alone. At a fixed point nothing is lost. If no factor has a parent,
the same formula is the dual for uniform counting numbers.

The bounds allow for floating-point rounding. Each term is raised by the rounding of that term alone
before it is added, so a huge score costs precision only where a labelling takes it.

Models here are centred: each region's best score is 0, and the rest is in a constant. A *penalty*
is a huge finite negative score, and a `Shrinkage` replaces those by moderate ones. The factors come
in *families*, each with a `kind` that computes its messages μ, `entries` that are its scores, and
`children` that are its (factors, positions) nodes. A *slot* is one position of one factor. The
graph's arrays, in `model.skeleton`, are padded: a child of -1, or a factor that is not `is_real`.
`finite(x)` is x with 0 in place of -inf, and `epsilon(x)` is the relative spacing of its floats.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from latentsp.core.arrays import add_at, rows_at, take
from latentsp.core.axes import Entries, Incoming, PerFactor, PerNode, PerSlot, PerState, Scalar
from latentsp.core.numerics import accurate_sum, epsilon, largest, summed
from latentsp.core.semirings import LogDomain, MaxPlus, finite
from latentsp.core.slicing import map_in_slices
from latentsp.factors.base import Factor
from latentsp.graphs.skeleton import Family
from latentsp.model.evidence import as_mask
from latentsp.model.model import LEAST_PENALTY, Factors, Model
from latentsp.model.shrinking import NEGLIGIBLE, Shrinkage, is_resolved

ROUNDINGS = 4  # the rounding errors allowed for in each term, apart from those of long sums
# In a proof of optimality, a region may miss its best score by this many times its rounding error.
# A larger number proves more labellings, and each less precisely.
PROOF_TOLERANCE = 8


def raised(x: Array, roundings: Array | float = ROUNDINGS) -> Array:
    """x plus the most that this many roundings could have taken from it. -inf stays -inf."""
    return x + roundings * epsilon(x) * abs(finite(x))


def entropy_rounding(model: Model) -> Scalar:
    """What exp, log and a sum over the states can lose, in two logsumexps for each region."""
    per_region = 2 * (ROUNDINGS + math.sqrt(model.nodes.shape[1])) * epsilon(model.nodes)
    return per_region * model.temperature * model.skeleton.num_regions.astype(model.nodes.dtype)


def _plus_constant(model: Model, total: Scalar) -> Scalar:
    """Add the model's constant, a sum of offsets whose magnitudes total `offset_size`; round up."""
    total += model.scores.constant
    return raised(total, 1) + 2 * epsilon(total) * jnp.nan_to_num(model.offset_size)


def rounded_up_total(
    model: Model, shrinkage: Shrinkage, terms: list[Array], slack: Scalar | float = 0
) -> Scalar:
    """An upper bound on the model's constant plus the sum of the terms, with penalties unshrunk.

    The terms are vectors of shrunk scores. `slack` is the most that their sum may already have lost
    to rounding, beyond the usual `ROUNDINGS` of each.
    """
    total = accurate_sum(jnp.concatenate(list(map(raised, terms))))
    total = raised(raised(total, 1) + slack, 1)
    restored = shrinkage.restored(total)  # with the penalties paid at their true size
    return _plus_constant(model, jnp.where(restored == total, total, raised(restored)))


def bound_on_pruned(model: Model, gap: Scalar) -> Scalar:
    """A value beside which all the labellings that lose `gap` in some region are negligible.

    To lose `gap` is to score that far below the region's best. There are at most states ** nodes
    such labellings, and none scores more than the constant less the gap. A term `NEGLIGIBLE`
    temperatures below a logsumexp is lost in its rounding.
    """
    log_count = model.skeleton.num_nodes * math.log(model.nodes.shape[1])
    return _plus_constant(model, raised(model.temperature * (log_count + NEGLIGIBLE) - gap))


def _node_roundings(model: Model) -> Array:
    """(nodes, 1) the rounding errors to allow for in each node's sum over its slots."""
    return (ROUNDINGS + model.degrees() / 2)[:, None]


def smooth_bound(
    model: Model,
    messages: tuple[Incoming, ...],
    ordinary_limit: Scalar,
    shrinkage: Shrinkage | None = None,
) -> Scalar:
    """An upper bound on ε ln Σ exp(θ / ε), from messages for the scores after any `shrinkage`.

    A message below −`ordinary_limit` is taken to come from a penalty. `model.is_reweighted` says
    whether the tree-reweighted entropy may be used.
    """
    shrinkage = shrinkage or Shrinkage.none(model.temperature)
    model = shrinkage.of_model(model)
    is_reweighted, dtype = model.is_reweighted & (model.temperature > 0), model.nodes.dtype
    num_forests, roundings = model.skeleton.num_forests.astype(dtype), _node_roundings(model)

    def of_factors(
        kind: Factor, family: Family, entries: Entries, lam: Incoming
    ) -> tuple[PerFactor, Incoming]:
        """Each factor's term of the bound, and the linear terms that it moves to its nodes."""
        # The fractions of the forests in which each slot's node is the parent, and that hold the
        # factor at all. Without reweighting no node is a parent, and every factor counts fully.
        as_parent = jnp.where(is_reweighted, family.rooted.astype(dtype) / num_forests, 0)
        rho = jnp.where(is_reweighted & family.is_real, family.rho(num_forests), 1)
        # A message as large as a penalty would cancel against it below, and leave only rounding.
        lam = jnp.where(is_reweighted & (lam > -jnp.inf), jnp.maximum(lam, -ordinary_limit), lam)
        # `ring.total` is a logsumexp at the temperature ε ρ, which `_messages` uses too.
        ring, high_lam = LogDomain(model.temperature * rho), raised(lam, 2 * ROUNDINGS)
        marginal = kind._messages(ring, entries, high_lam) + high_lam  # μ + λ, in each slot
        total = ring.total(marginal[:, 0], 1)
        # This is ε ρ log b, where b is the factor's current belief about the slot's node.
        log_belief = raised(finite(marginal)) + raised(-finite(total))[:, None, None]
        moved = (as_parent / rho[:, None])[..., None] * log_belief - finite(lam)
        moved = raised(moved, rows_at(roundings, family.children))
        return jnp.where(family.is_real, total, 0), jnp.where(marginal > -jnp.inf, moved, marginal)

    # `ordinary_limit` is never negative, but it is known only after the sweeps. Testing it stops
    # XLA from computing this array before them, which would add to the peak memory.
    node_scores = jnp.where(ordinary_limit < 0, jnp.inf, raised(model.nodes, roundings))
    terms: list[Array] = []
    for (family, kind, entries), lam in zip(model.factors, messages, strict=True):
        # Large arrays go a slice of factors at a time, to save memory.
        totals, moved = map_in_slices(functools.partial(of_factors, kind), family, entries, lam)
        node_scores = add_at(node_scores, family.children, moved)
        terms.append(totals)
    # A node's entropy counts for the fraction of the forests in which it is a root.
    as_root = jnp.where(is_reweighted, model.skeleton.as_root.astype(dtype) / num_forests, 1)
    terms.append(LogDomain(model.temperature * as_root).total(node_scores, 1))
    return rounded_up_total(model, shrinkage, terms, entropy_rounding(model))


def pays_little(model: Model, labels: PerNode) -> Scalar:
    """Whether no term of the labelling is so large that its rounding could hide other scores.

    A proof of optimality allows for the rounding of ordinary scores, and not for that of a penalty.
    """
    # The addends are the model's constant, which is skipped, and the labelling's regions' scores.
    paid = abs(finite(model.addends(labels)[1:])).max(initial=0)
    scores = jnp.concatenate([x.ravel() for x in model.arrays])
    smallest_loss = -jnp.where(scores < 0, scores, -jnp.inf).max(initial=-jnp.inf)
    # A loss of less than LEAST_PENALTY is ordinary, and the proof allows for the rounding of one in
    # every region. A term that is no larger than their sum adds no more rounding than that.
    is_ordinary = paid <= LEAST_PENALTY * model.skeleton.num_regions.astype(paid.dtype)
    # A larger one is harmless if the floating type still holds it to a small absolute error.
    is_accurate = is_ordinary | is_resolved(size=paid, temperature=jnp.zeros_like(paid))
    # Even a huge term hides nothing if every score that is not 0 exceeds its rounding.
    return is_accurate | (smallest_loss > epsilon(paid) * paid)


class _RegionScores(NamedTuple):
    """For each of some regions, three of its scores once the messages are added to them.

    A factor's scores become θ_p + Σ λ and a node's θ_r − Σ λ, which changes no labelling's total.
    """

    best: Array  # over all the region's states
    rival: Array  # the best over the states that differ from the labelling's
    labelled: Array  # at the labelling's state
    error_scale: Array  # times the floats' spacing, this bounds the rounding error of `labelled`


def _factor_scores(
    factors: Factors, lam: Incoming, terms: PerFactor, is_label: PerState, roundings: Array
) -> tuple[_RegionScores, Incoming, PerSlot]:
    """One family's `_RegionScores`; then −λ for its nodes' scores; and λ at each slot's label.

    `terms` is each factor's score at the labelling, and `is_label` marks each node's state in it.
    """
    family, kind, entries = factors
    high_lam, is_slot_label = raised(lam, 2 * ROUNDINGS), take(is_label, family.children, fill=True)
    max_marginals = kind._messages(MaxPlus(), entries, high_lam) + high_lam
    is_possible = max_marginals > -jnp.inf  # a state that the factor forbids, its node forbids too
    minus_lam = raised(-finite(lam), rows_at(roundings, family.children))
    minus_lam = jnp.where(is_possible, minus_lam, max_marginals)
    is_counted = is_slot_label & (family.children >= 0)[..., None]
    lam_at_labels = summed(jnp.where(is_counted, lam, 0), 2)[..., 0]
    # Any other joint state differs from the labelling in at least one slot.
    rival = largest(jnp.where(is_slot_label, -jnp.inf, max_marginals).reshape(len(lam), -1))[:, 0]
    scores = _RegionScores(
        best=jnp.where(family.is_real, largest(max_marginals[:, 0])[:, 0], 0),
        rival=jnp.where(family.is_real, rival, -jnp.inf),
        labelled=terms + lam_at_labels.sum(1),
        error_scale=ROUNDINGS * (abs(terms) + abs(lam_at_labels).sum(1)),
    )
    return scores, minus_lam, lam_at_labels


def certificate(
    model: Model,
    messages: tuple[Incoming, ...],
    labels: PerNode,
    shrinkage: Shrinkage | None = None,
) -> tuple[Scalar, Scalar, Scalar]:
    """Compare a labelling with the dual at temperature 0, region by region.

    The messages are for the scores after any `shrinkage`. The results are the dual, which no
    labelling's score exceeds; the most by which any labelling beats this one; and whether rounding
    accounts for that excess in every region, which proves this labelling the best.
    """
    shrinkage = shrinkage or Shrinkage.none(model.temperature)
    model = shrinkage.of_model(model)
    states, (node_terms, factor_terms) = model.node_states(labels), model.terms(labels)
    # `as_mask` is one-hot. Below, `plus_slots` adds each slot's value to the node in that slot.
    is_label, roundings = as_mask(states, model.nodes.shape[1]), _node_roundings(model)
    regions, minus_lams, lams_at_labels = [], [], []
    for factors, lam, terms in zip(model.factors, messages, factor_terms, strict=True):
        scores, minus_lam, lam_at_labels = _factor_scores(factors, lam, terms, is_label, roundings)
        regions.append(scores)
        minus_lams.append(minus_lam)
        lams_at_labels.append(lam_at_labels)
    node_scores = model.plus_slots(raised(model.nodes, roundings), minus_lams)
    nodes = _RegionScores(
        best=largest(node_scores)[:, 0],
        rival=largest(jnp.where(is_label, -jnp.inf, node_scores))[:, 0],
        labelled=model.plus_slots(node_terms, [-x for x in lams_at_labels]),
        error_scale=roundings[:, 0]
        * model.plus_slots(abs(node_terms), list(map(abs, lams_at_labels))),
    )
    bests, rivals, labelled, error_scales = map(list, zip(*regions, nodes, strict=True))

    # Another labelling gains at most each region's excess: what its rival has over the label.
    errors = epsilon(node_scores) * jnp.concatenate(error_scales)
    excess = jnp.maximum(raised(jnp.concatenate(rivals)) - jnp.concatenate(labelled) + errors, 0)
    is_tight = (excess <= PROOF_TOLERANCE * (errors + errors.mean())).all()
    is_tight &= pays_little(model, labels)
    total = raised(accurate_sum(excess))
    # `sizes` are the shrunk penalties. An excess above half of one may mean that the labelling pays
    # a penalty that another avoids, and the true excess is then huge.
    is_known = (total < jnp.where(shrinkage.sizes > 0, shrinkage.sizes / 2, jnp.inf)).all()
    return rounded_up_total(model, shrinkage, bests), jnp.where(is_known, total, jnp.inf), is_tight
