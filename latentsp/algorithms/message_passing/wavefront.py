"""Best labellings on a grid, by sequential tree-reweighted messages (TRW-S; Kolmogorov, 2006).

An ordinary sweep, over a checkerboard's two colours, moves information only to the next pixel in
each step. Here a step updates one anti-diagonal, so one *pass* over the diagonals moves it across
the whole image. Passes go down (from the top left corner) and up in turn. A *block* is a few such
round trips and then a rounding pass, which picks a labelling and checks convergence.

Arrays are skewed to (diagonals, ..., rows), with pixel (i, j) at diagonal i + j and row i. An
`axis` of 0 means the horizontal edges, and 1 means the vertical ones. The model stores its edges in
arrays called *families*, with a row of scores (`entries`) for each edge, or one row for them all.
"""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms import bound
from latentsp.algorithms.base import Best, Problem
from latentsp.algorithms.message_passing.block_descent import BlockDescent, shrinkage_of
from latentsp.algorithms.message_passing.penalties import PRUNED
from latentsp.algorithms.solver import Solver
from latentsp.core import loops
from latentsp.core.arrays import at_step, resize
from latentsp.core.axes import Axes, Incoming, Scalar
from latentsp.core.lanes import any_in_batch
from latentsp.core.numerics import largest
from latentsp.core.pytree import select
from latentsp.core.semirings import finite
from latentsp.factors.base import Factor
from latentsp.graphs.graph import Graph
from latentsp.model.model import Model

ROUND_TRIPS = 3  # in a block; more spend less on rounding, and notice convergence later
# Finite scores are clipped at this many times the lowest score that is no penalty (such as -1e9).
# A still lower one would round away the messages that are added to it.
CLIP_RATIO = 10

ByAxis = tuple[Array, ...]  # an array for the horizontal edges, and one for the vertical edges


class _SkewedGrid(NamedTuple):
    unary: Array  # (diagonals, states, rows)
    tables: ByAxis  # (diagonals, entries, rows) at each edge's upper or left pixel
    kinds: tuple[Factor, ...]  # the kind of factor along each axis, such as a table or Potts


class _PassKind(NamedTuple):
    is_down: Scalar
    has_turned: Scalar  # the pass before went the other way
    is_rounding: Scalar  # it fixes each pixel given those before it, and changes no message
    is_last: Scalar  # it stores what each pixel gave its edges, in place of the messages


class _WavefrontState(NamedTuple):
    number: Scalar  # of the next pass
    last_number: Scalar  # of the final pass; huge until it is known when the run ends
    stored: ByAxis  # (diagonals, states, rows) what each pixel got in the last pass, in its order
    labels: Array  # (diagonals, rows) the best labelling so far
    score: Scalar  # of that labelling
    duals: Array  # (2,) the dual after the last pass, and at the last rounding
    converged: Scalar


def _shifted_rows(x: Array, by: Scalar) -> Array:
    """Move row i of a (states or entries, rows) array to row i + by, where `by` is -1, 0 or 1."""
    return lax.dynamic_slice_in_dim(jnp.pad(x, ((0, 0), (1, 1))), 1 - by, x.shape[1], 1)


def _across_edges(
    grid: _SkewedGrid, axis: int, is_down: Scalar, diagonal: Scalar, given: Array
) -> Array:
    """The (states, rows) messages to the next diagonal, if this one's pixels give edges `given`."""
    # A table lies at its edge's upper or left pixel. Going up, that is one diagonal back, and for a
    # vertical edge it is one row back too. A table that all the edges share has no such axes.
    tables, back = grid.tables[axis], 1 - is_down.astype(jnp.int32)
    entries = tables[0] if len(tables) == 1 else at_step(tables, diagonal - back)
    entries = _shifted_rows(entries, back) if axis and len(tables) > 1 else entries
    # `_across` is the max-product message out of one end of each edge, given that into the other.
    return grid.kinds[axis]._across(entries, given, is_down)


@dataclass(frozen=True)
class Wavefront(BlockDescent):
    """General message passing (`BlockDescent`), but with TRW-S to seek a grid's best labelling."""

    shape: Axes  # the image's height and width
    # For each axis, where the model keeps its edges: in which family, and from which row of it on.
    directions: tuple[tuple[int, int], ...]

    name = "wavefront"  # as `decode` reports it

    @classmethod
    def on(cls, graph: Graph) -> "Wavefront":
        """The algorithm for a grid, whose groups of edges are "horizontal" and "vertical"."""
        places: dict[str, tuple[int, int]] = {}
        for family, names in enumerate(graph.families):  # each joins some groups, end to end
            starts = itertools.accumulate((graph.groups[name].size for name in names), initial=0)
            places |= {name: (family, start) for name, start in zip(names, starts, strict=False)}
        return cls(graph.lattice, (places["horizontal"], places["vertical"]))

    def best(self, problem: Problem) -> Best:
        """What `decode` calls: the best labelling found, and a bound on every labelling's score."""
        # Penalties (scores such as -1e9) are shrunk to moderate ones with the same best labellings,
        # and then clipped for the passes.
        shrinkage = shrinkage_of(problem.model)
        model = shrinkage.of_model(problem.model)
        # `gap_scales` says how far below its factor's best a score may lie and be no penalty. Its
        # row PRUNED measures the scores with the penalties left out, as if they were forbidden.
        floor = -CLIP_RATIO * problem.gap_scales.ordinary_limit[PRUNED]
        scores = jax.tree.map(
            lambda x: jnp.where(x > -jnp.inf, jnp.maximum(x, floor), x), model.scores
        )
        clipped = replace(model, scores=scores)
        grid = self._skewed_grid(clipped)

        no_messages, infinity = jnp.zeros_like(grid.unary), jnp.full_like(floor, jnp.inf)
        no_labels = jnp.zeros((len(grid.unary), self.shape[0]), jnp.int32)
        start = _WavefrontState(
            number=jnp.int32(0),
            last_number=jnp.int32(2**30),
            stored=(no_messages, no_messages),
            labels=no_labels,
            score=-infinity,
            duals=jnp.stack([infinity] * 2),
            converged=infinity < 0,  # false
        )
        one_pass = functools.partial(self._one_pass, grid, problem.solver)
        end = loops.while_loop(lambda state: state.number <= state.last_number, one_pass, start)

        labels = resize(self._unskewed(end.labels).ravel(), model.nodes.shape[:1])  # add padding
        messages = self._as_lambda(clipped, end.stored)
        # The certificate holds for any messages, so it is given the scores without clipping.
        dual, excess, is_tight = bound.certificate(model, messages, labels, shrinkage)
        return Best(
            labels=labels,
            bound=dual,  # no labelling scores more
            excess=excess,  # the most by which any labelling beats this one
            is_tight=is_tight,  # whether floating-point error accounts for that, which is a proof
            converged=end.converged,
            # If the labels pay a penalty, a later search seeks some that do not. The passes keep no
            # beliefs, so it prefers no state. It forbids any loss of the smallest penalty or more.
            preference=jnp.zeros_like(model.nodes),
            penalty=problem.gap_scales.least_pruned[PRUNED],
        )

    def _one_pass(
        self, grid: _SkewedGrid, solver: Solver, state: _WavefrontState
    ) -> _WavefrontState:
        """Take the next pass. After the last block's rounding, one more round trip ends the run."""
        place, is_last = state.number % (2 * ROUND_TRIPS + 1), state.number == state.last_number
        # A block's first pass goes down, like the rounding pass before it.
        kind = _PassKind(
            is_down=place % 2 == 0,
            has_turned=place > 0,
            is_rounding=place == 2 * ROUND_TRIPS,
            is_last=is_last,
        )
        one_diagonal = functools.partial(self._one_diagonal, grid, kind, state.stored)
        from_outside = (jnp.zeros_like(grid.unary[0]),) * 2
        steps = np.arange(len(grid.unary), dtype=np.int32)
        stored, labels, terms = loops.scan(one_diagonal, from_outside, steps)[1]

        # The terms add up to the labelling's score in a rounding pass, and otherwise to the dual.
        total, (dual, earlier_dual) = terms.sum(), state.duals
        improves = kind.is_rounding & ((total > state.score) | (state.score == -jnp.inf))
        labels, score = select(improves, (labels, total), (state.labels, state.score))
        # Stop once a whole block has hardly lowered the dual, or the score has reached the dual.
        # Under `vmap`, all the examples end together. Each pass counts as a sweep.
        least_decrease = solver.tolerance * abs(dual)
        has_stalled = (earlier_dual - dual <= least_decrease) & (solver.tolerance > 0)
        converged = has_stalled | ~(dual > score) | state.converged
        may_end = ~any_in_batch(~converged) | (state.number + 1 >= solver.max_sweeps)
        ends = kind.is_rounding & may_end
        duals = jnp.where(kind.is_rounding, dual, jnp.stack([total, earlier_dual]))
        converged = jnp.where(kind.is_rounding, converged, state.converged)
        last_number = jnp.where(ends, state.number + 2, state.last_number)

        # An example that has converged waits unchanged until its batch takes the last round trip.
        waits = state.converged & (state.number < state.last_number - 1)
        results = select(waits, state[2:], (stored, labels, score, duals, converged))
        return _WavefrontState(state.number + 1, last_number, *results)

    def _one_diagonal(
        self, grid: _SkewedGrid, kind: _PassKind, stored: ByAxis, behind: ByAxis, step: Scalar
    ) -> tuple[ByAxis, tuple[ByAxis, Array, Array]]:
        """Update a diagonal, given the messages from the one `behind` it, as a step of a `scan`.

        The carry is the messages to the next diagonal. The outputs are what to store for the next
        pass, the pixels' best states if this pass is rounding, and their terms of the pass's total.
        """
        rows, step_from_end = np.arange(self.shape[0], dtype=np.int32), len(grid.unary) - 1 - step
        diagonal = jnp.where(kind.is_down, step, step_from_end)
        direction = 2 * kind.is_down.astype(jnp.int32) - 1  # 1 going down, and -1 going up
        # The messages from the diagonal ahead were stored by the previous pass, in its own order.
        ahead = at_step(stored, jnp.where(kind.has_turned, step_from_end, step))
        so_far = at_step(grid.unary, diagonal) + behind[0] + behind[1]
        total = so_far + ahead[0] + ahead[1]

        # Rounding fixes each pixel at its best state, and counts only the scores up to that pixel.
        best = loops.cond(
            kind.is_rounding, lambda: lax.argmax(total, 0, jnp.int32), lambda: 0 * rows
        )
        is_best = np.arange(len(total), dtype=np.int32)[:, None] == best[None]
        total = jnp.where(kind.is_rounding, jnp.where(is_best, so_far, -jnp.inf), total)
        top = largest(total, 0)
        is_inside = (diagonal >= rows) & (diagonal - rows < self.shape[1])
        terms, messages, to_store = jnp.where(is_inside, top[0], 0), [], []

        # An edge leads to the next column if it is horizontal, and to the next row if vertical.
        for axis, neighbour in enumerate([diagonal - rows + direction, direction + rows]):
            # Each pixel lies on two chains, its row and its column, and gives each of them half of
            # its total. A pixel that rounding has fixed allows only its best state.
            given = jnp.where(
                total > -jnp.inf, (total - finite(top)) / 2 - finite(ahead[axis]), -jnp.inf
            )
            only_best = jnp.where(is_best, 0, -jnp.inf).astype(given.dtype)
            given = jnp.where(kind.is_rounding, only_best, given)
            has_edge = is_inside & (neighbour >= 0) & (neighbour < self.shape[1 - axis])
            sent = jnp.where(
                has_edge[None], _across_edges(grid, axis, kind.is_down, diagonal, given), 0
            )
            # Each message is shifted to peak at 0, and the shift goes into the total.
            shift = largest(sent, 0)
            terms += shift[0]
            messages.append(sent - finite(shift))
            received = jnp.where(kind.is_rounding, ahead[axis], behind[axis])
            to_store.append(jnp.where(kind.is_last, given, received))
        onward = messages[0], _shifted_rows(messages[1], direction)  # vertical ones change row
        return onward, (tuple(to_store), best, terms)

    def _as_lambda(self, model: Model, given: ByAxis) -> tuple[Incoming, ...]:
        """The messages λ from pixels to edges, in the model's layout, for the certificate.

        `given` is what each pixel gave its edges to the left and above, in the last pass upwards.
        That is λ at an edge's second pixel. At its first pixel, λ cancels what the edge passes on.
        """
        by_family: list[dict[int, Array]] = [{} for _ in model.factors]  # keyed by first row
        for axis, (family, start) in enumerate(self.directions):
            # The first column has no edge to the left, and the first row has none above.
            with_an_edge = self._unskewed(given[axis][::-1])[axis:, 1 - axis :]
            at_second = with_an_edge.reshape(-1, given[0].shape[1])
            _, kind, entries = model.factors[family]
            entries = entries if len(entries) == 1 else entries[start : start + len(at_second)]
            # The max-product message from each edge's second pixel to its first.
            passed_on = kind._across(entries.T, at_second.T, is_first=jnp.array(False)).T
            at_first = jnp.where(passed_on > -jnp.inf, -finite(passed_on), passed_on)
            by_family[family][start] = jnp.stack([at_first, at_second], 1)
        joined = (jnp.concatenate([parts[start] for start in sorted(parts)]) for parts in by_family)
        return tuple(
            resize(messages, family.children.shape)  # pad to the family's (edges, 2) nodes
            for messages, family in zip(joined, model.skeleton.families, strict=True)
        )

    def _skewed_grid(self, model: Model) -> _SkewedGrid:
        height, width = self.shape
        return _SkewedGrid(
            self._skewed(model.nodes[: height * width].reshape(height, width, -1)),
            tuple(self._skewed_tables(model, axis) for axis in (0, 1)),
            tuple(model.kinds[family] for family, _ in self.directions),
        )

    def _skewed_tables(self, model: Model, axis: int) -> Array:
        """One axis's tables as (diagonals, entries, rows), or (1, entries, 1) if shared."""
        family, start = self.directions[axis]
        entries = model.scores.entries[family]
        if len(entries) == 1:
            return entries[..., None]
        rows, columns = self.shape[0] - axis, self.shape[1] - 1 + axis  # of these edges
        return self._skewed(entries[start : start + rows * columns].reshape(rows, columns, -1))

    def _skewed(self, pixels: Array) -> Array:
        """(diagonals, ..., rows) from (rows, columns, ...), with zeros outside the image."""
        (height, width), rest = self.shape, pixels.shape[2:]
        # Reading padded rows back with a length of one less shifts row i to the right by i.
        flat = resize(jnp.asarray(pixels), (height, width + height)).reshape(-1, *rest)
        return jnp.moveaxis(flat[:-height].reshape(height, -1, *rest), 0, -1)

    def _unskewed(self, skewed: Array) -> Array:
        """The inverse of `_skewed`."""
        (height, width), rest = self.shape, skewed.shape[1:-1]
        flat = resize(jnp.moveaxis(skewed, -1, 0).reshape(-1, *rest), [height * (height + width)])
        return flat.reshape(height, -1, *rest)[:, :width]
