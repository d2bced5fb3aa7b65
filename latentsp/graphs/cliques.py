"""Plan variable elimination as one loop of fixed shape, without padding cliques to the largest.

To eliminate a variable, the tables that hold it are added two at a time, smallest first. Each
addition is a *sum*. The last sum is the variable's clique, and summing the variable out of the
clique gives a message, which is one more table for a later variable.

A compiled loop needs arrays of one shape, so every sum is cut into *tiles*. A tile holds all the
states of the variable for a few *rows*, which are joint states of the sum's other variables. A
*step* of the loop computes a fixed number of tiles, from any sums whose inputs are ready.

For example, take a triangle of binary variables a, b and c. Eliminating a takes two sums,
s = θ_a + θ_ab and then s + θ_ac, and leaves a message over (b, c). A tile of binary variables has
16 rows, so the clique fills 4 rows of one tile. A clique with six other variables has 64 rows, and
takes 4 tiles.

All tables live in one *flat array*: two constants, the nodes' scores, the factors' dense tables,
and then the tiles. A tile is stored as (states + 1, rows), and the extra state holds its part of
the message. This file computes only the indices into that array, in NumPy. They are the *plan*, a
`Cliques`, which is kept in the graph's *skeleton*: its index arrays, without names or scores.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentsp.core.arrays import resize
from latentsp.core.axes import Axes
from latentsp.core.sizes import power_of_two
from latentsp.graphs.graph import Graph
from latentsp.graphs.skeleton import NOWHERE, Cliques, Inputs

# The first entries of the flat array. Padding reads the -inf. A variable with only one table has
# the 0 added to that table, so that every clique is the result of a sum.
CONSTANTS = (-math.inf, 0.0)
# The most rows in a tile, unless one variable has more states. More rows pad small tables more, and
# fewer rows mean more tiles, which makes the plan larger.
MAX_ROWS = 16
# The smallest table is added to whichever of this many next smallest ones gives the smallest sum.
# More candidates may find smaller sums, but take longer to compare.
CANDIDATES = 8
# The most entries that a step computes, so that its temporary arrays stay in the cache.
MAX_STEP_ENTRIES = 2**12
# A step may be left part empty while sums wait for their inputs. Steps are therefore made small
# enough for an average level of the dependency graph to fill about this many.
STEPS_PER_LEVEL = 3


class CliqueSizes(NamedTuple):
    """The array sizes of a plan. Graphs whose plans have the same sizes share a compiled loop."""

    tiles: int  # in one step
    steps: int
    sums: int
    neighbours: int  # the most that a variable has when it is eliminated


class _FlatTable(NamedTuple):
    """Where a table lies in the flat array: an entry is at start + Σ state × stride."""

    strides: dict[int, int]  # variable -> stride
    start: int  # counted from the first tile of `source` if there is one, and else from 0
    source: int = -1  # the index of the sum that computes this table; -1 for the model's scores
    level: int = 0  # the length of the longest series of sums that must be computed to get it


class _Sum(NamedTuple):
    """One addition of two tables, on the way to eliminating `variable`."""

    variable: int
    strides: dict[int, int]  # each other variable -> its stride in the result
    rows: int  # the number that each tile uses; the rest are padding
    tiles: int  # the number that the result takes
    level: int  # one more than the higher level of its two inputs
    inputs: tuple[_FlatTable, _FlatTable]


def _rows_in_a_tile(states: int) -> int:
    """A power of `states`, so that tiles are full when every variable has that many states."""
    # No higher power is needed: even with 2 states, the fourth reaches MAX_ROWS.
    return max([states, *(states**n for n in (2, 3, 4) if states**n <= MAX_ROWS)])


def _strides(variables: list[int], shape: Axes) -> dict[int, int]:
    """Each variable's stride in a row-major table. An axis with variable -1 is left out."""
    return {v: math.prod(shape[axis + 1 :]) for axis, v in enumerate(variables) if v >= 0}


def _score_tables(graph: Graph) -> tuple[list[_FlatTable], int]:
    """Locate the model's scores in the flat array. Returns their tables, and the index after them.

    After the constants comes a (nodes, states) array, whose nodes are the variables and then any
    inner regions: sets of variables that lie inside a factor of a region graph, with a state for
    each joint state. Then each family (an array of factors of one shape) has its dense tables.
    """
    node_size, variables = graph.node_states, np.flatnonzero(graph.num_states).tolist()
    start = len(CONSTANTS)
    tables = [_FlatTable({v: 1}, start + v * node_size) for v in variables]
    for name in graph.layers[1:]:  # the named groups of regions that have inner ones
        group, first_node = graph.groups[name], graph.first_nodes[name]
        for row in np.flatnonzero(group.inner).tolist():  # `scopes[row]` is that region's variables
            strides = _strides(group.scopes[row].tolist(), group.shape)
            tables.append(_FlatTable(strides, start + (first_node + row) * node_size))
    start += graph.skeleton.num_nodes * node_size
    for family in graph.skeleton.families:
        shape, rows = family.form.shape, np.flatnonzero(family.is_real)  # real rows are not padding
        scopes = family.children[rows, : len(shape)].tolist()  # each factor's variables
        for row, scope in zip(rows.tolist(), scopes, strict=True):
            tables.append(_FlatTable(_strides(scope, shape), start + row * math.prod(shape)))
        start += len(family.children) * math.prod(shape)
    return tables, start


class _CliquePlanner:
    """Runs bucket elimination on the tables' shapes alone, and records the sums that it takes."""

    def __init__(self, graph: Graph) -> None:
        self.num_states, self.max_states = graph.num_states.tolist(), graph.max_states
        self.num_nodes = graph.skeleton.num_nodes  # the variables, and any inner regions
        self.tile_rows = _rows_in_a_tile(self.max_states)
        self.message_offset = self.max_states * self.tile_rows  # within a tile, after the states
        self.tile_size = self.message_offset + self.tile_rows
        self.sums: list[_Sum] = []
        # For each eliminated variable, the index of its last sum, and its number of sums.
        self.cliques: list[tuple[int, int]] = []

        # A table waits in the bucket of whichever of its variables is eliminated first. Padding, in
        # the order (-1) or among the variables (no states), is skipped.
        order = [v for v in graph.elimination_order.tolist() if v >= 0 and self.num_states[v]]
        bucket_of = {variable: index for index, variable in enumerate(order)}
        buckets: list[list[_FlatTable]] = [[] for _ in order]
        tables, self.tiles_start = _score_tables(graph)
        for table in tables:
            buckets[min(map(bucket_of.__getitem__, table.strides))].append(table)
        for variable, bucket in zip(order, buckets, strict=True):
            message = self._eliminate(variable, bucket)
            if message.strides:  # a message over no variable ends a connected component
                buckets[min(map(bucket_of.__getitem__, message.strides))].append(message)

    def _add(self, variable: int, first: _FlatTable, second: _FlatTable) -> _FlatTable:
        """Record the sum of two tables, and return the layout of the result.

        The variables other than `variable` are placed in turn, those with most states first. Each
        varies within a tile if the tile has enough rows left, and otherwise from tile to tile.
        """
        others = (first.strides.keys() | second.strides.keys()) - {variable}
        rows, tiles, strides = 1, 1, {}
        for other in sorted(others, key=lambda v: (-self.num_states[v], v)):
            if rows * self.num_states[other] <= self.tile_rows:
                strides[other] = rows
                rows *= self.num_states[other]
            else:
                strides[other] = tiles * self.tile_size
                tiles *= self.num_states[other]
        level = 1 + max(first.level, second.level)
        self.sums.append(_Sum(variable, strides, rows, tiles, level, (first, second)))
        return _FlatTable(strides | {variable: self.tile_rows}, 0, len(self.sums) - 1, level)

    def _eliminate(self, variable: int, bucket: list[_FlatTable]) -> _FlatTable:
        """Record the sums that add up the variable's tables, and return the resulting message."""
        tie_breakers = itertools.count()

        def size(variables: Iterable[int]) -> int:
            return math.prod(map(self.num_states.__getitem__, variables))

        def queue_entry(table: _FlatTable) -> tuple[int, int, int, _FlatTable]:
            """Sorts small tables first, and among equals the one that is ready soonest."""
            return size(table.strides), table.level, next(tie_breakers), table

        zero = _FlatTable({}, CONSTANTS.index(0))  # a lone table is added to this, to make a sum
        queue = sorted(map(queue_entry, bucket if len(bucket) > 1 else [*bucket, zero]))
        additions = len(queue) - 1
        for _ in range(additions):
            # Add the smallest table to the candidate that gives the smallest result.
            first = queue.pop(0)[-1]
            sizes = [size(first.strides | table.strides) for *_, table in queue[:CANDIDATES]]
            second = queue.pop(sizes.index(min(sizes)))[-1]
            total = self._add(variable, first, second)
            bisect.insort(queue, queue_entry(total))
        self.cliques.append((total.source, additions))
        # The message is over the other variables, and lies after the states in each of the tiles.
        return total._replace(strides=self.sums[-1].strides, start=self.message_offset)

    def best_tiles_per_step(self) -> int:
        """A step size that leaves most steps full, although sums must wait for their inputs."""
        tiles, levels = sum(s.tiles for s in self.sums), max(s.level for s in self.sums)
        most_in_cache = MAX_STEP_ENTRIES // self.tile_size
        return power_of_two(min(tiles // (STEPS_PER_LEVEL * levels), most_in_cache))

    def first_tiles(self, tiles_per_step: int) -> np.ndarray:
        """The index of each sum's first tile, among all the tiles in the order of computation.

        Sums follow each other by level. The tiles of a step are computed at once, so a sum begins
        no sooner than the step after the one that finishes its inputs.
        """
        starts, end = [0] * len(self.sums), 0
        for index in sorted(range(len(self.sums)), key=lambda i: self.sums[i].level):
            sources = (table.source for table in self.sums[index].inputs if table.source >= 0)
            inputs_end = max((starts[i] + self.sums[i].tiles for i in sources), default=0)
            first_step = -(-inputs_end // tiles_per_step)  # rounded up
            starts[index] = max(end, first_step * tiles_per_step)
            end = starts[index] + self.sums[index].tiles
        return np.array(starts)

    def sizes(self, tiles_per_step: int) -> CliqueSizes:
        """The smallest array sizes that hold the plan."""
        end = (self.first_tiles(tiles_per_step) + [s.tiles for s in self.sums]).max()
        steps = int(-(-end // tiles_per_step))
        neighbours = max(len(s.strides) for s in self.sums)
        return CliqueSizes(tiles_per_step, steps, len(self.sums), neighbours)

    def plan(self, sizes: CliqueSizes) -> Cliques:
        """Write the recorded sums as arrays of indices, padded to `sizes`."""
        sums, first_tiles = self.sums, self.first_tiles(sizes.tiles)
        sum_starts = self.tiles_start + first_tiles * self.tile_size  # in the flat array

        def by_neighbour(lists: Iterator[list[int]], fill: int) -> np.ndarray:
            """A (sums, neighbours) array, from a list for each sum."""
            return np.array([row + [fill] * (sizes.neighbours - len(row)) for row in lists], int)

        # Each sum's other variables, with their strides in its result and their numbers of states.
        # Padding is variable -1, which has one state.
        neighbours = by_neighbour((list(s.strides) for s in sums), -1)
        strides = by_neighbour((list(s.strides.values()) for s in sums), 1)
        num_states = np.concatenate([self.num_states, [1]])[neighbours]

        # For each tile: its sum, its number within that sum, and its index among all the tiles.
        num_tiles = np.array([s.tiles for s in sums])
        tile_sums = np.repeat(np.arange(len(sums)), num_tiles)
        tile_numbers = np.arange(len(tile_sums)) - (np.cumsum(num_tiles) - num_tiles)[tile_sums]
        tile_indices = first_tiles[tile_sums] + tile_numbers

        # `row_states` is (sums, rows, neighbours): the state of each neighbour in each row of a
        # tile. It is 0 for a neighbour that varies from tile to tile.
        rows, states = np.arange(self.tile_rows), np.arange(self.max_states)
        row_states = rows[None, :, None] // strides[:, None] % num_states[:, None]
        has_row = rows[None] < np.array([[s.rows] for s in sums])
        has_state = states[None] < np.array([[self.num_states[s.variable]] for s in sums])

        def by_step(per_tile: np.ndarray, fill: int) -> np.ndarray:
            """A padded (steps, tiles) array, from a value for each tile."""
            table = np.full(sizes.steps * sizes.tiles, fill, np.int32)
            table[tile_indices] = per_tile
            return table.reshape(sizes.steps, sizes.tiles)

        def pad_sums(per_sum: np.ndarray, fill: int) -> np.ndarray:
            """Append `fill` until there is a row for each of the `sizes.sums` sums."""
            return resize(per_sum.astype(np.int32), [sizes.sums], fill)

        def pad_cliques(per_clique: np.ndarray, fill: int) -> np.ndarray:
            """Append `fill` until there is a row for each node, the most cliques there can be."""
            return resize(per_clique.astype(np.int32), [self.num_nodes], fill)

        def inputs(side: int) -> Inputs:
            """Where every sum reads its first (0) or second (1) table in the flat array.

            An index is the total of three offsets: for the tile, the state, and the row.
            """
            tables = [s.inputs[side] for s in sums]
            pairs = list(zip(sums, tables, strict=True))
            # A variable that the input lacks has stride 0 there, which broadcasts the input.
            input_strides = by_neighbour(
                ([table.strides.get(v, 0) for v in s.strides] for s, table in pairs), 0
            )
            state_strides = np.array([[table.strides.get(s.variable, 0)] for s, table in pairs])
            state_offsets = state_strides * states[None]
            row_offsets = (row_states * input_strides[:, None]).sum(2)

            # A tile reads from the start of the input, moved by each neighbour that varies from
            # tile to tile. The model's scores have source -1, which picks the appended 0.
            sources = np.array([table.source for table in tables])
            input_starts = np.concatenate([sum_starts, [0]])[sources] + [
                table.start for table in tables
            ]
            tile_offsets = input_starts[tile_sums]
            across_tiles = np.where(strides >= self.tile_size, input_strides, 0)
            for axis in np.flatnonzero(across_tiles.any(0)):
                stride, count = strides[tile_sums, axis], num_states[tile_sums, axis]
                neighbour_states = tile_numbers * self.tile_size // stride % count
                tile_offsets += neighbour_states * across_tiles[tile_sums, axis]
            # NOWHERE is so negative that any index with it is negative, which marks padding.
            return Inputs(
                tiles=by_step(tile_offsets, 0),
                states=pad_sums(np.where(has_state, state_offsets, NOWHERE), NOWHERE),
                rows=pad_sums(np.where(has_row, row_offsets, NOWHERE), NOWHERE),
                sources=pad_sums(sources, -1),
            )

        # A variable's last sum is its clique, and a clique with no neighbour is a root of the tree.
        last_sums, additions = np.array(self.cliques).T
        is_root = np.isin(np.arange(len(sums)), last_sums) & (neighbours < 0).all(1)
        return Cliques(
            sums=by_step(tile_sums, -1),
            inputs=(inputs(0), inputs(1)),
            # A root's message is a scalar, which goes into the log partition function.
            roots=pad_sums(np.where(is_root, sum_starts + self.message_offset, -1), -1),
            # The rest have a row for each clique, in the order of elimination.
            variables=pad_cliques(np.array([sums[i].variable for i in last_sums]), -1),
            starts=pad_cliques(sum_starts[last_sums], 0),
            neighbours=pad_cliques(neighbours[last_sums], -1),
            strides=pad_cliques(strides[last_sums], 0),
            additions=pad_cliques(additions, 0),  # its number of sums, to bound rounding error
        )


def sizes_of(cliques: Cliques) -> CliqueSizes:
    """The sizes that a finished plan was padded to."""
    steps, tiles = cliques.sums.shape[-2:]
    return CliqueSizes(tiles, steps, cliques.roots.shape[-1], cliques.neighbours.shape[-1])


def with_cliques(graphs: Sequence[Graph], least: CliqueSizes | None = None) -> list[Graph]:
    """Add a plan of elimination to graphs of one shape, and pad all the plans to the same sizes.

    Those sizes are `least` if every plan fits in it, and otherwise as large as the plans need.
    The graphs must be solved alike, so if one has no order of elimination, all lose theirs.
    """
    if any(graph.elimination_order is None for graph in graphs):
        return [replace(graph, elimination_order=None) for graph in graphs]
    planners = list(map(_CliquePlanner, graphs))
    tiles_per_step = least.tiles if least else max(p.best_tiles_per_step() for p in planners)
    needed = [planner.sizes(tiles_per_step) for planner in planners] + ([least] if least else [])
    sizes = CliqueSizes(*np.max(needed, axis=0).tolist())
    return [
        replace(graph, skeleton=replace(graph.skeleton, cliques=planner.plan(sizes)))
        for graph, planner in zip(graphs, planners, strict=True)
    ]
