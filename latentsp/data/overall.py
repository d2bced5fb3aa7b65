"""Check bounds on the states' *shares*, the fractions of a whole data set's variables in each.

`Shares` holds the bounds, `at_least` and `at_most`, for each state, and `sizes`, which say how much
each variable counts. A variable with no states is padding, and counts for nothing.
"""

from dataclasses import replace

import numpy as np

from latentsp.core.arrays import as_array, is_concrete, namespace, resize, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.containers import by_position
from latentsp.data.bucketing import CheckedExample
from latentsp.model.evidence import allowed_states, at_padded_size
from latentsp.model.shares import Shares, completed, raise_on_faults


def _sizes(example: CheckedExample, given: HostOrDevice | None) -> HostOrDevice:
    """How much each of the example's variables counts: as given or else 1, and 0 for padding."""
    counts = to_host(example.graph.num_states)
    if given is None:
        return as_array(counts > 0, float)
    # If the user padded the graph, the sizes may still have its old length, and get zeros added.
    sizes = to_host(as_array(at_padded_size(example.graph, given, 0), float))
    if sizes.shape != counts.shape or is_concrete(sizes) and not (sizes >= 0).all():
        raise ValueError(
            f"shares: the sizes of example {example.id} must be {len(counts)} numbers, none of "
            "them negative"
        )
    return namespace(sizes, counts).where(counts > 0, sizes, 0)


def check_overall_shares(
    shares: Shares, examples: list[CheckedExample], weights: HostOrDevice
) -> tuple[list[CheckedExample], Shares]:
    """Check that the examples' labels can meet a data set's `shares`.

    The results are the examples with their variables' sizes, scaled so that the positive ones
    have a mean of 1; and `Shares` that hold only the bounds.
    """
    if not isinstance(shares, Shares):
        raise TypeError(f"shares must be Shares(at_least=..., at_most=...); got {shares!r}")
    if shares.labels is not None:
        raise ValueError("shares cannot have labels; give those to dataset as `labels`")
    given = [None] * len(examples) if shares.sizes is None else by_position(shares.sizes)
    if len(given) != len(examples):
        raise ValueError(f"shares: there are {len(examples)} examples but {len(given)} sizes")
    sizes = list(map(_sizes, examples, given))
    counts = np.array(list(map(len, sizes)))  # each example's number of variables
    states = max(example.graph.max_states for example in examples)
    # For each example, the (variables, states) mask of what its labels allow, padded to `states`.
    masks = [
        resize(allowed_states(to_host(example.graph), example.labels), (count, states), fill=False)
        for example, count in zip(examples, counts.tolist(), strict=True)
    ]
    # The whole data set is checked as one example, without the variables that do not count.
    # `completed` checks shapes and fills in missing bounds; `raise_on_faults` checks feasibility.
    xp = namespace(sizes, masks, weights)
    joined = xp.concatenate(sizes)
    weighted = joined * as_array(xp.repeat(weights, counts), float)
    is_counted = weighted > 0
    whole = completed(replace(shares, sizes=weighted), xp.concatenate(masks), is_counted, "shares")
    if is_concrete(whole):
        # `completed` masked out the states that the bounds forbid, but the examples keep them,
        # so check the original masks. The long sums of sizes are taken in float64.
        original = replace(whole, labels=np.concatenate(masks), sizes=whole.sizes.astype(float))
        raise_on_faults(original, is_counted, "shares")
    mean = joined.sum() / as_array((joined > 0).sum(), float)
    examples = [e._replace(sizes=x / mean) for e, x in zip(examples, sizes, strict=True)]
    return examples, Shares(at_least=whole.at_least, at_most=whole.at_most)
