"""Build a `Model` from a user's potentials, and turn its beliefs back into marginals.

Potentials are keyed by "unary" and by *group*, a set of factors whose scores arrive in one array
with a row for each factor. Once `Checked`, each is a `Factor`: a dense `Table`, or a structured
kind such as `Potts`, with one array, `_parameters`. A model holds one array for each *family*, a
set of groups that the algorithms treat alike, with a row of *entries* for each factor: the scores
that it can take. It also holds one array for the *nodes*, which receive messages: the variables,
and in a region graph the *inner regions*, the factors whose variables all lie in a larger factor.

Everything here stays in NumPy if its arguments are NumPy arrays, and then compiles nothing:
`namespace` picks `numpy` or `jax.numpy` to suit them. In `take`, `add_at` and `set_at`, an index
of -1 is padding and is skipped.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from latentsp.core.arrays import add_at, namespace, per_row, resize, set_at, take
from latentsp.core.axes import Axes, Entries, HostOrDevice
from latentsp.core.numerics import cancelling_sum, in_three_parts, two_sum
from latentsp.core.semirings import finite  # replaces -inf by 0
from latentsp.factors.base import Factor
from latentsp.factors.cardinality import Cardinality
from latentsp.factors.table import Table
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.skeleton import Form  # a family's table shape and inner regions
from latentsp.model.counting import Counting, CountingRule
from latentsp.model.evidence import CheckedLabel, with_evidence
from latentsp.model.model import Model, Scores
from latentsp.model.packing import join_rows, pack_nodes, unpack_nodes, unpack_rows
from latentsp.model.potentials import Checked, as_table, by_row, dtype_of, is_shared, real_states

# By key, what rounding lost when duplicate factors were added to that key's tables. The loss is
# the sum of two arrays in the shape of the tables, the larger first.
RoundingErrors = dict[str, tuple[HostOrDevice, HostOrDevice]]
# By key, dense tables of probabilities, or a structured potential that holds their equivalent.
MarginalsByKey = dict[str, HostOrDevice | Factor]


class Merged(NamedTuple):
    """Scores by key, once factors on the same variables are added up and padding is made safe."""

    potentials: Checked  # has every key of the graph; the unaries include the evidence
    constant: HostOrDevice  # the total score of the factors that have no variables
    errors: RoundingErrors  # what rounding lost in adding up duplicate factors


def _all_rows(graph: Graph, name: str, values: HostOrDevice) -> HostOrDevice:
    """Broadcast (factors or 1, ...) values to a row for each factor of the group `name`."""
    return namespace(values).broadcast_to(values, (graph.shapes[name][0], *values.shape[1:]))


def _all_tables(graph: Graph, name: str, potential: Factor) -> HostOrDevice:
    """The potential written out as a dense table for each factor of the group `name`."""
    shape = graph.shapes[name]
    return _all_rows(graph, name, by_row(shape, as_table(shape, potential)))


def _with_every_key(graph: Graph, potentials: Checked) -> Checked:
    """The potentials, with scores of zero under every key that the user left out."""
    dtype, complete = dtype_of(potentials), dict(potentials)
    for name, (size, *shape) in graph.shapes.items():
        if name == UNARY and name not in complete:
            complete[name] = Table.of_shape(np.zeros((size, *shape), dtype), tuple(shape))
        # A dense table on many variables is too large. A `Cardinality` can give them one score.
        elif name not in complete and graph.groups[name].is_high_arity:
            complete[name] = Cardinality(np.zeros(1, dtype))
        elif name not in complete:
            complete[name] = Table.of_shape(np.zeros(shape, dtype), tuple(shape))
    return complete


def _without_padding(graph: Graph, potentials: Checked) -> Checked:
    """Overwrite the groups' padding, which may hold anything, even NaN.

    A factor that is padding, and so is False in `group.real`, scores 0. In a table, a state that
    its variable lacks scores -inf.
    """
    cleaned: Checked = {}
    shared: dict[tuple, HostOrDevice] = {}
    for name, group in graph.groups.items():
        potential = potentials[name]
        values = potential._parameters
        xp = namespace(values, group.real)
        if isinstance(potential, Table) and graph.is_ragged:  # variables differ in their states
            exists = real_states(graph, name)
            values = xp.where(exists, _all_tables(graph, name, potential), -np.inf)
        elif is_shared(graph.shapes[name], potential):
            # One table serves all the factors, so zero only its invalid scores. The result must
            # not depend on the graph, or `vmap` would copy the table for each example.
            safe = namespace(values).where(potential._is_bad(values), 0, values)
            # Groups given the same array keep one array, so that they can share a row later.
            safe = shared.setdefault((id(values), type(potential)), safe)
            cleaned[name] = potential._with_parameters(safe)
            continue
        cleaned[name] = potential._with_parameters(xp.where(per_row(group.real, values), values, 0))
    return cleaned


def _addends(values: HostOrDevice, rows: HostOrDevice, size: int) -> list[HostOrDevice]:
    """Scatter-add `values` at `rows` of `size` zero rows, and return the result as a few addends.

    Several values may go to one row, where a huge one would round the others away. So each value
    is first split into a coarse, a fine and a remaining part, and the parts are scattered apart.
    """
    zeros = np.zeros((size, *values.shape[1:]), values.dtype)
    if len(rows) == 1:
        return [add_at(zeros, rows, values)]
    # For each value: the total magnitude and the number of the values that go to the same row.
    magnitudes = take(add_at(zeros, rows, abs(finite(values))), rows)
    counts = take(add_at(np.zeros(size, values.dtype), rows, 1), rows)
    parts = in_three_parts(values, magnitudes, per_row(counts, magnitudes))
    return [add_at(zeros, rows, part) for part in parts]


def _add_duplicates(graph: Graph, given: Checked) -> tuple[Checked, RoundingErrors]:
    """Add each duplicate factor's table to that of the first factor on the same variables.

    Each of `graph.merges` adds the `source_rows` of the key `source` to the `target_rows` of the
    key `target`, which is "unary" for one-variable factors. `two_sum` returns a sum and its exact
    rounding error, so the totals are rounded only once even if huge terms cancel.
    """
    merged, errors = dict(given), {}
    for target in dict.fromkeys(merge.target for merge in graph.merges):
        total = _all_tables(graph, target, given[target])
        # `lost` collects the rounding errors of `total`, and `rest` collects those of `lost`.
        lost = rest = np.zeros((1,) * total.ndim, total.dtype)
        for merge in (merge for merge in graph.merges if merge.target == target):
            tables = take(_all_tables(graph, merge.source, given[merge.source]), merge.source_rows)
            tables = tables.transpose(0, *(1 + axis for axis in merge.axes))  # the target's order
            tables = resize(tables, (len(tables), *total.shape[1:]))
            for addend in _addends(tables, merge.target_rows, len(total)):
                total, error = two_sum(total, addend)
                lost, error = two_sum(lost, error)
                rest = rest + error
        total, lost = two_sum(total, lost)
        total, rest = two_sum(total, rest)
        errors[target] = lost, rest
        merged[target] = Table.of_shape(total, total.shape[1:])
    return merged, errors


@np.errstate(over="ignore", invalid="ignore")  # NumPy must be as silent as JAX is
def merge_potentials(graph: Graph, potentials: Checked, evidence: CheckedLabel) -> Merged:
    """Fill in missing keys, clean the padding, add up duplicate factors, and apply the evidence."""
    merged = _with_every_key(graph, potentials)
    merged |= _without_padding(graph, merged)
    # Only dense tables can be added to other factors, or send messages to inner regions.
    needs_table = graph.groups if graph.is_region_graph else {m.source for m in graph.merges}
    for name in needs_table:
        merged[name] = as_table(graph.shapes[name], merged[name])
    xp = namespace(merged, graph, evidence)
    merged, errors = _add_duplicates(graph, merged)
    unary = with_evidence(graph, merged[UNARY]._parameters, evidence)
    # A factor on no variables adds to every labelling. Huge ones may cancel, so sum them with care.
    constants = [
        xp.where(group.real, _all_tables(graph, name, merged[name]), 0)
        for name, group in graph.groups.items()
        if group.arity == 0
    ]
    constant = cancelling_sum(xp.concatenate(constants)) if constants else np.zeros((), unary.dtype)
    return Merged(merged | {UNARY: merged[UNARY]._with_parameters(unary)}, constant, errors)


def _node_scores(graph: Graph, merged: Checked) -> HostOrDevice:
    """The (nodes, states) scores: the unaries, and then the flattened tables of inner regions."""
    layers = {UNARY: merged[UNARY]._parameters}
    if graph.skeleton.num_nodes == graph.num_variables:  # there are no inner regions
        return layers[UNARY]
    takes_part = {UNARY: np.ones(graph.num_variables, bool)}
    for name in graph.layers[1:]:  # the groups in which some rows are inner regions
        tables = _all_tables(graph, name, merged[name])
        tables = namespace(tables, graph).where(real_states(graph, name), tables, -np.inf)
        layers[name] = tables.reshape(len(tables), math.prod(tables.shape[1:]))
        takes_part[name] = graph.groups[name].inner  # a mask of those rows
    nodes, takes_part = pack_nodes(graph, layers, -np.inf), pack_nodes(graph, takes_part)
    # The other rows of those groups are held in state 0 with score 0, where they add nothing.
    idle = np.where(np.arange(graph.node_states) == 0, 0, -np.inf).astype(nodes.dtype)
    return namespace(nodes, takes_part).where(takes_part[:, None], nodes, idle[None])


def _kind_of(graph: Graph, names: tuple[str, ...], form: Form, merged: Checked) -> Factor:
    """The kind of factor, as a potential without its array, for the family of the groups `names`.

    A structured kind such as `Potts` is kept only if all the groups agree in it and in their
    shapes. Otherwise the family is written out as dense tables.
    """
    shapes = {graph.groups[name].shape for name in names}
    kinds = {(jax.tree.structure(merged[n]), merged[n]._row_shape(form.shape)) for n in names}
    if len(kinds) > 1 or len(shapes) > 1 or isinstance(merged[names[0]], Table):
        return Table(None, form)  # `form` has a table shape that fits all the groups
    return merged[names[0]]._with_parameters(None)


def _family_entries(graph: Graph, index: int, kind: Factor, merged: Checked) -> Entries:
    """The (factors, entries) scores of family `index`; a single row if all its factors agree."""
    names, family = graph.families[index], graph.skeleton.families[index]
    # Groups that were given the very same table, as a grid's often are, share one row.
    is_same = len({(id(merged[n]._parameters), graph.groups[n].shape) for n in names}) == 1
    if is_same and is_shared(graph.shapes[names[0]], merged[names[0]]):
        names = names[:1]
    parts = []
    for name in names:
        shape = graph.shapes[name]
        if isinstance(kind, Table):
            values = by_row(shape, as_table(shape, merged[name]))
            # A table of lower arity than its family gets further axes with one allowed state.
            values = values.reshape(values.shape + (1,) * (1 + family.form.arity - values.ndim))
        else:
            values = by_row(shape, merged[name])
        parts.append(values if len(names) == 1 else _all_rows(graph, name, values))
    is_one_for_all = len(names) == 1 and is_shared(graph.shapes[names[0]], merged[names[0]])
    num_rows = 1 if is_one_for_all else len(family.children)  # `children` has a row per factor
    return kind._entries(join_rows(parts, num_rows, -np.inf))


def _lost(
    graph: Graph, kinds: tuple[Factor, ...], merged: Checked, errors: RoundingErrors
) -> tuple[HostOrDevice, ...]:
    """Lay out the rounding errors of merging like the model's scores: the nodes, then each family.

    Each array has the errors' two parts on a first axis, or is (1, 1) zeros if nothing was merged.
    """

    def arranged(family: int, names: tuple[str, ...], part: int) -> HostOrDevice:
        """One part of the errors of the keys `names`. A `family` of -1 stands for the nodes."""
        as_scores = {}
        for name in names:
            like = merged[name]._parameters
            values = errors[name][part] if name in errors else np.zeros(like.shape, like.dtype)
            as_scores[name] = merged[name]._with_parameters(values)
        # Scores are padded with -inf, which `finite` turns into an error of 0.
        if family < 0:
            return finite(_node_scores(graph, as_scores))
        return finite(_family_entries(graph, family, kinds[family], as_scores))

    return tuple(
        namespace(errors, graph).stack([arranged(family, names, part) for part in (0, 1)])
        if errors.keys() & names
        else np.zeros((1, 1), dtype_of(merged))
        for family, names in enumerate([graph.layers, *graph.families], -1)
    )


def build_model(
    graph: Graph,
    potentials: Checked,
    evidence: CheckedLabel,
    temperature: HostOrDevice,
    counting: CountingRule,
    numbers: Counting | None = None,
) -> Model:
    """The model that the algorithms solve, in the floating type of the potentials.

    `numbers` are the counting numbers that `counting` gives on this graph, if they are known.
    """
    merged, constant, errors = merge_potentials(graph, potentials, evidence)
    pairs = zip(graph.families, graph.skeleton.families, strict=True)
    kinds = tuple(_kind_of(graph, names, family.form, merged) for names, family in pairs)
    entries = tuple(_family_entries(graph, i, kind, merged) for i, kind in enumerate(kinds))
    scores, dtype = Scores(_node_scores(graph, merged), entries, constant), constant.dtype
    # Whether the upper bound on ln Z may use the tree-reweighted entropy.
    is_reweighted = ~counting.is_named("uniform") & (not graph.is_region_graph)
    numbers = jax.tree.map(lambda x: x.astype(dtype), numbers or counting.numbers(graph, dtype))
    return Model(
        graph.skeleton,  # the graph as index arrays, without its names
        kinds,
        scores,
        temperature.astype(dtype),
        numbers,
        is_reweighted,
        offset_size=abs(constant),  # bounds allow for rounding in a constant of this size
        remainder=np.zeros(2, dtype),  # will hold the rounding error of adding to the constant
        lost=_lost(graph, kinds, merged, errors),  # to restore scores that huge ones rounded away
    )


def spread_over_merges(graph: Graph, tables: dict[str, HostOrDevice]) -> dict[str, HostOrDevice]:
    """Complete dense marginals by key, for the factors that inference did not see.

    A duplicate factor gets the marginals of the factor that it was added to. A factor without
    variables gets 1, and a group that holds only padding gets zeros.
    """
    spread = dict(tables)
    for merge in graph.merges:
        shape = graph.shapes[merge.source]
        rows = take(tables[merge.target], merge.target_rows)
        rows = rows.transpose(0, *(1 + np.argsort(merge.axes)).tolist())  # the source's order
        rows = resize(rows, (len(rows), *shape[1:]))
        so_far = spread.get(merge.source, np.zeros(shape, rows.dtype))
        spread[merge.source] = set_at(so_far, merge.source_rows, rows)
    dtype = tables[UNARY].dtype
    for name, group in graph.groups.items():
        if group.arity == 0:
            spread[name] = group.real.astype(dtype)
        elif name not in spread and not group.is_high_arity:
            spread[name] = np.zeros(graph.shapes[name], dtype)
    return spread


def _as_structured(potential: Factor, shape: Axes, tables: HostOrDevice) -> Factor:
    """Turn dense marginals into the gradient in the parameters of a structured potential."""
    num_entries = potential._entries(by_row(shape, potential)).shape[1]
    # Many joint states take the same score, or entry. An entry's probability is the sum of theirs.
    entry_of_state = potential._table_of_entries(shape[1:], num_entries).ravel()
    flat = tables.reshape(len(tables), len(entry_of_state))
    entries = add_at(np.zeros((num_entries, len(flat)), flat.dtype), entry_of_state, flat.T).T
    # The entries are linear in the parameters, and `_gradient` is the transpose of that map.
    return potential._with_parameters(potential._gradient(entries, potential._row_shape(shape[1:])))


def _from_families(
    graph: Graph, potentials: Checked, model: Model, beliefs: Scores
) -> MarginalsByKey:
    """Split the families' beliefs by group, in the form in which each family was solved."""
    marginals, rows = {}, unpack_rows(graph, beliefs.entries)
    for names, kind in zip(graph.families, model.kinds, strict=True):
        for name in names:
            shape = graph.shapes[name]
            if isinstance(kind, Table):
                # The family's tables may be larger than this group's, and may have more axes.
                padded = rows[name].reshape(shape[0], *kind.form.shape)
                cropped = resize(padded, shape + (1,) * (padded.ndim - len(shape)))
                marginals[name] = cropped.reshape(shape)
            elif name in potentials:  # structured: turn the entries' beliefs into a gradient
                gradient = kind._gradient(rows[name], potentials[name]._row_shape(shape[1:]))
                marginals[name] = kind._with_parameters(gradient)
    return marginals


def marginals_of(
    graph: Graph, potentials: Checked, model: Model, beliefs: Scores
) -> MarginalsByKey:
    """Turn a model's beliefs into marginals in the form of the user's potentials.

    This is the transpose of `build_model`, so the result is the gradient of the log-partition
    function in the potentials. It has a row for every factor, even where they share a table.
    """
    marginals = _from_families(graph, potentials, model, beliefs)
    # Variables and inner regions are nodes, whose beliefs are flattened tables.
    for name, nodes in unpack_nodes(graph, beliefs.nodes).items():
        tables = nodes[:, : math.prod(graph.shapes[name][1:])].reshape(graph.shapes[name])
        is_node = graph.num_states > 0 if name == UNARY else graph.groups[name].inner
        xp = namespace(tables, is_node)
        marginals[name] = xp.where(per_row(is_node, tables), tables, marginals.get(name, 0))
    marginals = spread_over_merges(graph, marginals)
    for name, potential in potentials.items():
        shape, is_table = graph.shapes[name], isinstance(potential, Table)
        if name not in marginals:  # a high-arity group with no factors
            zeros = np.zeros((0, *potential._row_shape(shape[1:])), beliefs.nodes.dtype)
            marginals[name] = zeros if is_table else potential._with_parameters(zeros)
        elif not is_table and not isinstance(marginals[name], Factor):  # it was solved as tables
            marginals[name] = _as_structured(potential, shape, marginals[name])
    return marginals
