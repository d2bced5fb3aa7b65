"""`sequence`, a chain over the True positions of a mask.

The other builders need concrete arrays. This one writes the graph and its *skeleton* (the arrays of
indices that the algorithms loop over) directly. No shape depends on the mask's values, so the mask
may be traced.
"""

import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from latentsp.core.arrays import as_array, is_concrete, namespace, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.meshes import in_any_mesh
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY, Graph, Group, Merge
from latentsp.graphs.skeleton import Family, Skeleton, Walk


def _check_mask(given: ArrayLike) -> HostOrDevice:
    """The mask as a vector of booleans, on the host unless it is traced."""
    mask = to_host(as_array(given))
    if mask.ndim != 1:
        hint = "; for a batch, call sequence inside jax.vmap" if mask.ndim > 1 else ""
        raise ValueError(f"mask must have shape (T,); got {mask.shape}{hint}")
    if not isinstance(mask.shape[0], int):
        raise ValueError(
            f"sequence needs a fixed length, not the symbolic {mask.shape[0]}, because the shapes "
            "of its graph are static: export one function for each length, and pad with False"
        )
    if is_concrete(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"mask must hold booleans, or 0 and 1; got {mask[~np.isin(mask, (0, 1))][0]}"
        )
    return mask.astype(bool)


def _group(scopes: HostOrDevice, real: HostOrDevice, states: int) -> Group:
    """A group of factors, with padding where `real` is False. A row of padding holds variable 0."""
    xp, arity, nowhere = namespace(real), scopes.shape[1], np.zeros(len(scopes), bool)
    outer = real if arity > 1 else nowhere  # one-variable factors are merged into the unary scores
    is_parent = outer[:, None] & (np.arange(arity) == 0)[None]  # the earlier end of each edge
    return Group(
        scopes=xp.where(real[:, None], scopes, 0),
        real=real,
        outer=outer,  # the rows that pass messages
        inner=nowhere,  # this, `regions` and `region_axes` are for region graphs only
        rooted=is_parent.astype(np.int32),  # 1 at the factor's variable nearest to the root
        regions={},
        shape=(states,) * arity,
        region_axes=(),
    )


@in_any_mesh  # lets it run under explicit mesh axes, or inside `shard_map`
def sequence(mask: ArrayLike, num_states: int) -> Graph:
    """A chain over the True positions of a (T,) mask, which may be traced.

    Neighbours join across a hole. Whatever the other positions hold in potentials and labels is
    ignored, NaN and -100 included; their marginals are 0, and their decoded labels -1. One
    compilation serves every mask of a length. For a batch, call this inside `jax.vmap`.

    Args:
        mask: (T,) booleans, or 0 and 1.
        num_states: K.

    Returns:
        A graph whose potentials are "unary", (T, K); "edges", (K, K), or (T - 1, K, K) with row i
        for the step into position i + 1; and "start" and "end", (K,), which score the first and
        last True positions.

    Raises:
        ValueError: if the mask is not a vector of booleans, or its length is symbolic.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> graph = lsp.sequence([True, False, True], 2)
    >>> lsp.decode(graph, {"start": [0, 1], "edges": 1 - np.eye(2)}).labels.tolist()
    [1, -1, 0]
    """
    is_real = _check_mask(mask)
    xp, size = namespace(is_real), len(is_real)  # `xp` is NumPy, or `jax.numpy` if traced
    template = chain(min(size, 2), num_states)  # a short, plain chain supplies the static fields
    places, states = np.arange(size, dtype=np.int32), template.max_states

    # `latest` is the last True position at or before each position, or -1. Edge i joins position
    # i + 1 to `latest[i]`, and is real if both exist. `rank` numbers the True positions from 0.
    true_places = xp.where(is_real, places, -1)
    latest = np.maximum.accumulate(true_places) if xp is np else lax.cummax(true_places)
    is_edge = is_real[1:] & (latest[:-1] >= 0)
    edges = _group(xp.stack([latest[:-1], places[1:]], 1), is_edge, states)
    rank = xp.where(is_real, xp.cumsum(is_real, dtype=np.int32) - 1, 0)

    # "start" and "end" are one-variable factors on the first and last True positions, or on -1 if
    # there is none. Their scores are merged into the unary scores there.
    count = is_real.sum(dtype=np.int32)
    first, last = xp.where(is_real, places, size).min(initial=size), true_places.max(initial=-1)
    ends = {"end": last[None], "start": xp.where(count > 0, first, -1)[None]}
    end_groups = {name: _group(place[None], place >= 0, states) for name, place in ends.items()}
    merges = tuple(
        # Add row 0 of the group `name` to row `place` of the unary scores, with its axis as it is.
        Merge(np.zeros(1, np.int32), place, name, UNARY, (0,))
        for name, place in ends.items()
        if size
    )

    # The chain is a tree that is rooted at `first`, and is walked one edge at a time. The edges are
    # the only family (array of factors); a mask shorter than 2 has none.
    has_parent = (rank > 0).astype(np.int32)
    has_child = (is_real & (places != last)).astype(np.int32)
    children = xp.where(is_edge[:, None], edges.scopes, -1)  # each edge's variables, or -1
    families = tuple(Family(children, edges.rooted, f.form) for f in template.skeleton.families)
    # The walk takes one edge in each step, and -1 where there is none.
    rows = tuple(xp.where(is_edge, places[:-1], -1)[:, None] for _ in families)
    skeleton = Skeleton(
        families,
        is_variable=is_real,
        colours=rank % 2,  # variables of one colour share no edge
        rank=rank,
        degrees=has_parent + has_child,
        as_root=1 - has_parent,  # in how many spanning forests it is a root
        num_regions=xp.maximum(2 * count - 1, 0),  # `count` variables, and one edge fewer
        num_forests=template.num_forests,  # 1, as a chain is its only spanning forest
        schedule=None,  # only a loopy graph stores the steps of a sweep
        walk=Walk(rows, roots=xp.where(is_real, first, places), num_colours=2),
    )
    return Graph(
        num_states=is_real.astype(np.int32) * states,  # 0 states marks a variable as padding
        groups={"edges": edges} | end_groups,
        merges=merges,
        colours={UNARY: skeleton.colours},
        rank=rank,
        depth=rank,  # the distance from the root
        num_forests=template.num_forests,
        max_states=states,
        factors=template.factors,  # the groups that pass messages: "edges", if there are any
        layers=template.layers,  # what receives messages: only the variables
        is_region_graph=False,
        is_forest=True,
        is_chain=True,
        is_ragged=False,  # every real variable has all the states
        skeleton=skeleton,
        families=template.families,
    )
