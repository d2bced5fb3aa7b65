"""The public builders of factor graphs: `factor_graph`, `chain` and `grid`.

A *group* is the factors under one name. Its scores go under the same key in the potentials.
"""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from latentsp.graphs.compiler import compile_graph, draft_groups
from latentsp.graphs.graph import Graph
from latentsp.graphs.validation import check_groups, check_num_states

# Data sets repeat the sizes of their chains and grids, so those are cached. Larger ones than this
# are not, because they would hold too much memory.
MAX_CACHED_VARIABLES = 20_000
# A grid with at least this many pixels on each side is decoded by an algorithm for grids alone,
# which is compiled for each shape. Smaller ones are decoded like any graph, padded so that similar
# sizes share a compiled program.
MIN_WAVEFRONT_SIDE = 32


def factor_graph(num_states: ArrayLike, factors: Mapping[str, ArrayLike] | None = None) -> Graph:
    """Compile a factor graph.

    Args:
        num_states: (N,) the number of states of each variable.
        factors: named groups of factors, each (F, arity) variable indices. Factors on the same
            variables are merged: their scores add.

    Returns:
        A graph whose potentials have the key "unary" and one for each group.

    Raises:
        ValueError: if a count is not a positive integer, a group is ragged or is called "unary",
            or a row repeats a variable or has one out of range.
        TypeError: if `factors` is not a dict.

    >>> import latentsp as lsp
    >>> lsp.factor_graph([2, 2, 3], {"edges": [(0, 1)], "triples": [(0, 1, 2)]}).shapes
    {'unary': (3, 3), 'edges': (1, 2, 2), 'triples': (1, 2, 2, 3)}
    """
    counts = check_num_states(num_states)  # an int32 vector
    return _build(counts, check_groups(factors, len(counts)), int(counts.max(initial=1)))


def chain(length: int, num_states: int) -> Graph:
    """A chain of variables.

    Args:
        length: the number of variables, which may be 0.
        num_states: of every variable.

    Returns:
        A graph with the group "edges", whose row i joins variables i and i + 1.

    Raises:
        ValueError: if either is not a suitable integer.

    >>> import latentsp as lsp
    >>> lsp.chain(3, 2).scopes["edges"].tolist()
    [[0, 1], [1, 2]]
    """
    shape = (check_count("length", length, 0),)
    return _lattice(shape, check_count("num_states", num_states, 1), neighbours=None)


def grid(shape: tuple[int, ...], num_states: int, *, neighbours: int = 4) -> Graph:
    """A grid of (height, width) or (depth, height, width) variables, in row-major order.

    Args:
        shape: two or three sizes.
        num_states: of every variable.
        neighbours: 4 or 8, within one image or slice.

    Returns:
        A graph whose groups "horizontal" and "vertical" join each pixel to the one on its right and
        the one below, and "depth" to the same one in the next slice. With 8 neighbours, "diagonal"
        and "antidiagonal" join it to those below right and below left. Each group's rows are in the
        row-major order of their first pixel.

    Raises:
        ValueError: if a size or a count is not a suitable integer.

    >>> import latentsp as lsp
    >>> lsp.grid((2, 3, 4), 5)
    Graph(variables=24, states=5, depth=12, horizontal=18, vertical=16)
    """
    if np.shape(shape) not in ((2,), (3,)):
        raise ValueError(
            f"a grid's shape must be (height, width) or (depth, height, width); got {shape}"
        )
    if neighbours not in (4, 8):
        raise ValueError(f"neighbours must be 4 or 8; got {neighbours}")
    names = ("depth", "height", "width")[-len(shape) :]
    sizes = tuple(check_count(name, size, 0) for name, size in zip(names, shape, strict=True))
    return _lattice(sizes, check_count("num_states", num_states, 1), neighbours)


def check_count(name: str, value: int, least: int) -> int:
    """The argument called `name` as an int. Raises ValueError unless it is one, `least` or more."""
    if not hasattr(value, "__index__") or np.ndim(value) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}")
    return operator.index(value)


def _build(
    counts: np.ndarray,
    scopes: dict[str, np.ndarray],
    max_states: int,
    colours: np.ndarray | None = None,
) -> Graph:
    """Compile checked numbers of states and scopes. `colours` is a colouring to try first.

    Variables of one colour share no factor, so message passing can update them together.
    """
    # `merges` says which factors repeat another's variables, and so have their scores added to it.
    groups, merges = draft_groups(counts, scopes, max_states)
    return compile_graph(counts, groups, merges, max_states, colours=colours)


def _lattice(shape: tuple[int, ...], num_states: int, neighbours: int | None) -> Graph:
    """A grid, or a chain if `neighbours` is None. A small one comes from the cache."""
    is_small = math.prod(shape) <= MAX_CACHED_VARIABLES
    build = _build_lattice if is_small else _build_lattice.__wrapped__  # the latter skips the cache
    return build(shape, num_states, neighbours)


@functools.lru_cache(maxsize=256)
def _build_lattice(shape: tuple[int, ...], num_states: int, neighbours: int | None) -> Graph:
    pixel = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    # For each group, the first and the second pixels of its edges, as two shifted views.
    pairs = {"horizontal" if neighbours else "edges": (pixel[..., :-1], pixel[..., 1:])}
    colours = None
    if neighbours:
        pairs["vertical"] = pixel[..., :-1, :], pixel[..., 1:, :]
    if len(shape) == 3:
        pairs["depth"] = pixel[:-1], pixel[1:]
    if neighbours == 8:
        pairs["diagonal"] = pixel[..., :-1, :-1], pixel[..., 1:, 1:]
        pairs["antidiagonal"] = pixel[..., :-1, 1:], pixel[..., 1:, :-1]
        # Four colours, one for each pixel of a 2×2 square. Odd slices swap the columns' colours.
        *slices, row, column = np.indices(shape)
        colours = (2 * (row % 2) + (column + sum(slices)) % 2).ravel()
    scopes = {name: np.stack(pairs[name], -1).reshape(-1, 2) for name in sorted(pairs)}
    graph = _build(np.full(pixel.size, num_states, np.int32), scopes, num_states, colours)
    # Recording the shape in `lattice` is what lets decoding use its algorithm for grids.
    has_wavefront = neighbours == 4 and len(shape) == 2 and min(shape) >= MIN_WAVEFRONT_SIDE
    return replace(graph, lattice=shape) if has_wavefront else graph
