"""Plan variable elimination as one table of steps, each over a clique padded to one shape.

A *clique* is the variable that a step sums out, on axis 0, and the neighbours that it then has. Its
*inputs* are factors, and the messages of earlier steps. An input that lacks an axis is stored in
that axis's *face*: a table over the other axes, and so far smaller than the clique.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latentsp.core.axes import Axes
from latentsp.graphs.ordering import TooLargeError
from latentsp.graphs.skeleton import Cliques, Inputs, Skeleton


class _Tree(NamedTuple):
    cliques: list[list[int]]
    parents: list[int]  # the step that takes each one's message; -1 for none
    homes: list[list[int]]  # for each family, the step that takes each factor; -1 for none
    is_tight: bool  # some factor spans its whole clique


def _scopes(skeleton: Skeleton) -> list[list[list[int]]]:
    return [f.children.tolist() for f in skeleton.families]


def _eliminate(skeleton: Skeleton, counts: list[int]) -> _Tree:
    """In descending order of rank. A clique lists its neighbours with the most states first."""
    order = np.argsort(-skeleton.rank, kind="stable")
    step, spans = np.argsort(order).tolist(), [{v} for v in order.tolist()]
    homes = [
        [min((step[v] for v in row if v >= 0), default=-1) for row in rows]
        for rows in _scopes(skeleton)
    ]
    held = [
        (home, {v for v in row if v >= 0})
        for own, rows in zip(homes, _scopes(skeleton), strict=True)
        for home, row in zip(own, rows, strict=True)
        if home >= 0
    ]
    for home, scope in held:
        spans[home] |= scope
    cliques, parents = [], []
    for variable, span in zip(order.tolist(), spans, strict=True):
        others = sorted(span - {variable}, key=lambda v: (-counts[v], v))
        cliques.append([variable, *others])
        parents.append(min((step[v] for v in others), default=-1))
        if others:
            spans[parents[-1]].update(others)
    width = max(map(len, cliques), default=0)
    return _Tree(cliques, parents, homes, any(len(scope) == width for _, scope in held))


def _shape(trees: Sequence[_Tree], counts: Sequence[list[int]]) -> Axes:
    """With a last axis of 1 there is one face, as large as the clique, which fits any input."""
    sizes = [[own[v] for v in c] for t, own in zip(trees, counts, strict=True) for c in t.cliques]
    shape = [max(column) for column in zip(*_padded(sizes, max(map(len, sizes)), 1), strict=True)]
    has_faces = 1 < len(shape) <= shape[-1] and not any(tree.is_tight for tree in trees)
    return tuple(shape if has_faces else [*shape, 1])


def _padded(rows: list[list[int]], width: int, fill: int) -> list[list[int]]:
    return [row + [fill] * (width - len(row)) for row in rows]


def _inputs(
    tree: _Tree, shape: Axes, steps: list[int], scopes: list[list[int]], width: int
) -> Inputs:
    faces, axes = [], []
    for step, scope in zip(steps, scopes, strict=True):
        clique = tree.cliques[step] if step >= 0 else []
        own = [clique.index(v) if v in clique else -1 for v in scope]
        lacking = max(set(range(1, len(shape))) - set(own))
        faces.append(len(shape) - 1 - lacking)
        axes.append([axis - (axis > lacking) for axis in own])
    table = np.array(_padded(axes, width, -1), np.int32).reshape(len(axes), width)
    return Inputs(np.array(steps, np.int32), np.array(faces, np.int32), table)


def _fits(tree: _Tree, counts: list[int], shape: Axes) -> bool:
    """Each clique lies within the shape, and leaves an axis out of each of its factors."""
    own = [[counts[v] for v in clique] for clique in tree.cliques]
    width = len(shape) - (tree.is_tight or shape[-1] == 1)
    return all(len(sizes) <= width and all(map(operator.le, sizes, shape)) for sizes in own)


def plan_cliques(
    skeletons: Sequence[Skeleton], num_states: Sequence[np.ndarray], shape: Axes | None = None
) -> list[Cliques]:
    """Plan skeletons of one shape, so that their plans have one shape too: by default the least."""
    counts = [np.maximum(own, 1).tolist() for own in num_states]
    trees = [_eliminate(*pair) for pair in zip(skeletons, counts, strict=True)]
    if shape and not all(_fits(*pair, shape) for pair in zip(trees, counts, strict=True)):
        raise TooLargeError(f"its cliques have shape {_shape(trees, counts)}, and must fit {shape}")
    shape, planned = shape or _shape(trees, counts), []
    for skeleton, tree in zip(skeletons, trees, strict=True):
        parts = zip(tree.homes, _scopes(skeleton), skeleton.families, strict=True)
        cliques = Cliques(
            np.array(_padded(tree.cliques, len(shape), -1), np.int32),
            _inputs(tree, shape, tree.parents, [c[1:] for c in tree.cliques], len(shape) - 1),
            tuple(_inputs(tree, shape, homes, rows, f.form.arity) for homes, rows, f in parts),
            shape,
        )
        planned.append(cliques)
    return planned


def entries_of(cliques: Cliques) -> int:
    return len(cliques.variables) * math.prod(cliques.shape)
