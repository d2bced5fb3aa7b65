"""The E step for rows with few missing cells: list the ways to fill them in (Ibrahim, 1990).

Given a row's known cells, its conditional probability tables fall into independent *components*:
two tables are connected if they involve the same missing cell. A *completion* gives a state to each
missing cell of one component, and so picks one entry from each of the component's tables. Scattered
missing cells leave small components, with far fewer completions than a junction tree has entries.

In this file, `codes` is (rows, variables): the index of each cell's state, or -1 if it is missing.
`network.scopes()` gives each table's variables as columns of `codes`, with the parents first, and
`network.entries` is all the tables' probabilities in one vector.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from latentsp.model.network import Network, ancestral_order

# The list holds one term for each completion and each of its tables. Rows that are not listed need
# message passing. That costs more than this many terms for each row and each entry of the tables,
# so a list up to that length is worthwhile.
TERMS_PER_ENTRY = 8
SMALLEST_LIMIT = 2**22  # This many terms are always allowed, being quicker than any compilation.
LARGEST_LIMIT = 2**25  # No more terms than this are allowed. They take 400 MB.


def _relevant_tables(network: Network, codes: np.ndarray) -> np.ndarray:
    """(rows, variables): the known cells and their ancestors. Other tables sum out to 1."""
    is_relevant, scopes = codes >= 0, network.scopes()
    for name in reversed(ancestral_order(network.parents)):
        *parents, child = scopes[name]
        is_relevant[:, parents] |= is_relevant[:, [child]]
    return is_relevant


def _components(network: Network, is_relevant: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """(rows, variables): the component of each variable's table, and of its cell if missing.

    The components of all the rows are numbered together.
    """
    # There is a node for each row and variable. A relevant table is linked to its missing parents.
    nodes = np.arange(is_missing.size).reshape(is_missing.shape)
    links = [np.zeros((2, 0), int)]
    for *parents, child in network.scopes().values():
        for parent in parents:
            is_linked = is_missing[:, parent] & is_relevant[:, child]
            links.append(nodes[:, [parent, child]][is_linked].T)
    ends = np.concatenate(links, 1)
    adjacency = sparse.coo_array((np.ones(ends.shape[1], bool), ends), (nodes.size, nodes.size))
    _, components = sparse.csgraph.connected_components(adjacency, directed=False)
    return components.reshape(nodes.shape)


def _number_completions(
    components: np.ndarray, is_missing: np.ndarray, num_states: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Number each component's completions in mixed radix, with a digit for each missing cell.

    Returns:
        The (components,) number of completions, and the (rows, variables) stride, or place value,
        of each missing cell's digit. Both are floats, and are capped above `LARGEST_LIMIT`, so
        that they cannot overflow and a capped component is never listed.
    """
    sizes, strides = np.ones(components.max() + 1), np.ones(is_missing.shape)
    for variable, radix in enumerate(num_states):
        affected = components[is_missing[:, variable], variable]
        strides[is_missing[:, variable], variable] = sizes[affected]
        sizes[affected] = np.minimum(sizes[affected] * radix, 2 * LARGEST_LIMIT)
    return sizes, strides


def _affordable_rows(terms_per_row: np.ndarray, num_entries: int) -> np.ndarray:
    """(rows,) which rows to list: the cheapest ones, for as long as their terms fit the limit."""
    worthwhile = TERMS_PER_ENTRY * len(terms_per_row) * num_entries
    limit = np.clip(worthwhile, SMALLEST_LIMIT, LARGEST_LIMIT)
    cheapest_first = np.argsort(terms_per_row)
    is_affordable = np.empty(len(terms_per_row), bool)
    is_affordable[cheapest_first] = terms_per_row[cheapest_first].cumsum() <= limit
    return is_affordable


def _picked_entries(
    network: Network,
    codes: np.ndarray,
    is_used: np.ndarray,
    components: np.ndarray,
    sizes: np.ndarray,
    strides: np.ndarray,
) -> sparse.csr_array:
    """(completions, entries of all the tables), with a 1 where a completion picks an entry.

    Args:
        network, codes: the tables, and the rows' cells with -1 for a missing one.
        is_used, components: (rows, variables) whether each table is listed, and its component.
        sizes: (components,) the number of completions of each, or 0 if it is not listed.
        strides: (rows, variables) the place value of a missing cell in a completion's number.
    """
    num_states = list(map(len, network.states.values()))
    first_completions = sizes.cumsum() - sizes
    # For each table, an array of its shape that holds its indices into `network.entries`.
    entry_indices = network.by_table(np.arange(len(network.entries)))
    terms = []
    for name, scope in network.scopes().items():
        child = scope[-1]
        # This table has one term for each row that uses it and each completion of its component.
        # Find each term's row, and the number of its completion within that component.
        users = np.flatnonzero(is_used[:, child])
        repeats = sizes[components[users, child]]
        row = users.repeat(repeats)
        number = np.arange(len(row)) - (repeats.cumsum() - repeats).repeat(repeats)
        # A missing cell's state is its digit in that number, and a known cell keeps its state.
        states = (
            np.where(codes[row, v] < 0, number // strides[row, v] % num_states[v], codes[row, v])
            for v in scope
        )
        completion = first_completions[components[row, child]] + number
        terms.append(np.array((completion, entry_indices[name][*states]), np.int32))
    coordinates, shape = np.concatenate(terms, 1), (sizes.sum(), len(network.entries))
    return sparse.csr_array((np.ones(coordinates.shape[1]), coordinates), shape)


class Completions(NamedTuple):
    """The completions of all the listed rows, one component after another."""

    is_listed: np.ndarray  # (rows,) False for a row that has too many completions
    picks: sparse.csr_array  # (completions, entries of the tables): 1 where one picks that entry
    sizes: np.ndarray  # (components,) the number of completions of each
    row_of: np.ndarray  # (components,) the row that each belongs to

    @classmethod
    def of(cls, network: Network, codes: np.ndarray) -> Self:
        """List the completions of as many rows as is worthwhile. `codes` is -1 where missing."""
        is_relevant = _relevant_tables(network, codes)
        is_missing = is_relevant & (codes < 0)
        components = _components(network, is_relevant, is_missing)
        num_states = list(map(len, network.states.values()))
        sizes, strides = _number_completions(components, is_missing, num_states)

        terms_per_row = (sizes[components] * is_relevant).sum(1)
        is_listed = _affordable_rows(terms_per_row, len(network.entries))
        is_used = is_relevant & is_listed[:, None]
        row_of = np.full(len(sizes), -1)  # It stays -1 for a component with no table in use.
        row_of[components[is_used]] = is_used.nonzero()[0]
        is_kept = row_of >= 0
        sizes = np.where(is_kept, sizes, 0).astype(np.int32)

        picks = _picked_entries(
            network, codes, is_used, components, sizes, strides.astype(np.int32)
        )
        return cls(is_listed, picks, sizes[is_kept], row_of[is_kept])

    def e_step(self, log_entries: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The expected count of each entry, and each row's log-likelihood (0 if it is not listed).

        `log_entries` has the logarithms of the tables' entries, and `weights` each row's weight.
        """
        log_probabilities = self.picks @ log_entries  # of each completion
        # Take a softmax over each component's completions, after subtracting their maximum.
        firsts = self.sizes.cumsum() - self.sizes
        peaks = np.maximum.reduceat(log_probabilities, firsts)
        masses = np.exp(log_probabilities - np.where(peaks > -np.inf, peaks, 0).repeat(self.sizes))
        # A total is at least 1 already, unless it is 0 because every completion is impossible.
        totals = np.maximum(np.add.reduceat(masses, firsts), 1)
        weighted_posteriors = masses * (weights[self.row_of] / totals).repeat(self.sizes)
        log_likelihoods = np.bincount(self.row_of, peaks + np.log(totals), len(weights))
        return weighted_posteriors @ self.picks, log_likelihoods.astype(float)
