"""Check, convert and pad the potentials that a user gives, and name what is wrong with them.

Potentials are a dict whose keys are "unary" and the names of the graph's *groups*. A group is a set
of factors whose scores arrive together: as dense tables of shape (factors, *states), or as a
structured potential such as `Potts`, whose one array holds its parameters. Without the first axis,
one row is shared by all the factors. `shapes` maps each key to the shape of its dense tables.

Either form becomes a `Factor`. Its array is `_parameters`, `_with_parameters` copies it with
another array, and `_row_shape` gives one factor's part of that array from the shape of its table.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentsp.core.arrays import as_array, namespace, resize, to_host
from latentsp.core.axes import Axes, HostOrDevice
from latentsp.factors.base import Factor
from latentsp.factors.table import Table
from latentsp.graphs.graph import UNARY, Graph

GivenPotential = Any  # scores as an array or nested lists, or a structured potential
Potentials = Mapping[str, GivenPotential]
Checked = dict[str, Factor]  # checked potentials, in which each plain array has become a `Table`


def _check_structured(full: Axes, name: str, potential: Factor) -> Factor:
    """Check a structured potential for the key `name`, whose dense tables have the shape `full`."""
    kind = type(potential).__name__
    potential = potential._with_parameters(as_array(potential._parameters))
    if name == UNARY:
        raise ValueError(f"potentials[{name!r}]: {kind} does not fit factors of arity 1")
    try:
        potential._check(full[1:])  # the kind's own limits, such as that `Potts` needs pairs
    except ValueError as error:
        raise ValueError(f"potentials[{name!r}]: {error}") from None
    row = potential._row_shape(full[1:])
    if potential._parameters.shape not in (row, (full[0], *row)):
        raise ValueError(
            f"potentials[{name!r}]: {kind} has shape {potential._parameters.shape}; "
            f"expected {(full[0], *row)}, or {row} to share it"
        )
    return potential


def _check_table(full: Axes, name: str, potential: GivenPotential) -> Factor:
    """Wrap scores in a `Table`. They have the shape `full`, or are one table for a whole group."""
    table = as_array(potential)
    if table.shape == full or (name != UNARY and table.shape == full[1:]):
        return Table.of_shape(table, full[1:])
    if name != UNARY and full[0] == 0:  # an empty group has no variables, so any shape will do
        return Table.of_shape(np.zeros(full, table.dtype), full[1:])
    expected = f"{full}" if name == UNARY else f"{full}, or {full[1:]} to share one table"
    hint = ""
    if sorted(table.shape) in (sorted(full), sorted(full[1:])):
        hint = ". Is it transposed?"
    elif full[0] == 2 and len(full) > 3:  # edges given as (2, E) make two factors of arity E
        hint = f". The group's scopes have shape (2, {len(full) - 1}): are they transposed?"
    raise ValueError(f"potentials[{name!r}] has shape {table.shape}; expected {expected}{hint}")


def grid_shape(shapes: Mapping[str, Axes]) -> Axes:
    """The (height, width) or (depth, height, width) of a graph from `grid`; () for another graph.

    A grid has a group of edges for each axis. Along an axis of length L, its N variables form
    N / L lines, and each line has one edge fewer than it has variables.
    """
    size = shapes[UNARY][0]
    names = ["depth", "vertical", "horizontal"] if "depth" in shapes else ["vertical", "horizontal"]
    lines = [size - shapes[name][0] if name in shapes else 0 for name in names]
    if any(count <= 0 or size % count for count in lines):
        return ()
    shape = tuple(size // count for count in lines)
    return shape if math.prod(shape) == size else ()


def _flat_unaries(shapes: Mapping[str, Axes], unary: GivenPotential) -> HostOrDevice:
    """Flatten a grid's (height, width, states) unaries, or a volume's, to (variables, states)."""
    table, (size, states) = as_array(unary), shapes[UNARY]
    if table.ndim <= 2 or not (shape := grid_shape(shapes)):
        return table
    if table.shape != (full := (*shape, states)):
        hint = ". Is it transposed?" if sorted(table.shape) == sorted(full) else ""
        raise ValueError(
            f"potentials[{UNARY!r}] has shape {table.shape}; expected {(size, states)}, or {full} "
            f"with the states last{hint}"
        )
    return table.reshape(size, states)


def _refuse_grid_unaries(potentials: Potentials) -> None:
    """Refuse unaries in the shape of a grid, for a graph that has been padded.

    A grid's shape is inferred from its numbers of edges, which padding has changed.
    """
    unary = potentials.get(UNARY, ()) if isinstance(potentials, Mapping) else ()
    if len(shape := as_array(() if isinstance(unary, Factor) else unary).shape) > 2:
        raise ValueError(
            f"potentials[{UNARY!r}] has shape {shape}; a graph from pad_graphs needs "
            "(variables, states), so flatten a grid's unaries before padding them"
        )


def check_potentials(graph: Graph, potentials: Potentials) -> Checked:
    """Check the potentials' keys and shapes, and give them one floating type, at least float32."""
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph; got {type(graph).__name__}")
    if graph.is_one_of_many:  # it comes from `pad_graphs`
        _refuse_grid_unaries(potentials)
    return check_against_shapes(graph.shapes, potentials)


def check_against_shapes(shapes: Mapping[str, Axes], potentials: Potentials) -> Checked:
    """Check potentials against a graph's shapes, and convert them to one floating type."""
    if not isinstance(potentials, Mapping):
        shape = getattr(potentials, "shape", None)
        kind = type(potentials).__name__ if shape is None else f"an array of shape {shape}"
        raise TypeError(
            f"potentials must be a dict with keys from {list(shapes)}, such as "
            f"{{'unary': scores}}; got {kind}"
        )
    checked = {}
    for name, potential in potentials.items():
        if name not in shapes:
            raise ValueError(f"unknown potentials key {name!r}; the graph has {list(shapes)}")
        if name == UNARY and not isinstance(potential, Factor):
            potential = _flat_unaries(shapes, potential)
        check = _check_structured if isinstance(potential, Factor) else _check_table
        checked[name] = check(shapes[name], name, potential)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(checked)]
    if any(given.kind in "cOSU" for given in dtypes):  # complex numbers, objects or strings
        raise TypeError("potentials must be real numbers")
    # The widest float decides. With only integers, JAX's default floating type is used.
    float_bytes = [given.itemsize for given in dtypes if jnp.issubdtype(given, jnp.floating)]
    dtype = np.float32 if float_bytes and max(float_bytes) <= 4 else float
    return jax.tree.map(lambda leaf: as_array(leaf, dtype), checked)


def dtype_of(potentials: Checked) -> np.dtype:
    """The floating type of checked potentials, or JAX's default if there are none."""
    leaves = jax.tree.leaves(potentials)
    return leaves[0].dtype if leaves else jax.dtypes.canonicalize_dtype(float)


def is_shared(shape: Axes, potential: Factor) -> bool:
    """Whether one row of parameters serves all the factors of a group with this shape."""
    return potential._parameters.ndim == len(potential._row_shape(shape[1:]))


def by_row(shape: Axes, potential: Factor) -> HostOrDevice:
    """The potential's array with a first axis of factors, which is 1 if they share a row."""
    return potential._parameters[None] if is_shared(shape, potential) else potential._parameters


def as_table(shape: Axes, potential: Factor) -> Table:
    """Write a potential out as dense tables. Shared parameters give one shared table."""
    if isinstance(potential, Table):
        return potential
    # The entries are the distinct scores of each factor, and each joint state takes one of them.
    entries = potential._entries(by_row(shape, potential))
    tables = entries[:, potential._table_of_entries(shape[1:], entries.shape[1])]
    return Table.of_shape(tables[0] if is_shared(shape, potential) else tables, shape[1:])


def with_low_arity_tables(graph: Graph, potentials: Checked) -> Checked:
    """Write every potential out as dense tables, unless it has too many variables for that."""
    high_arity = {name for name, group in graph.groups.items() if group.is_high_arity}
    return {
        name: potential if name in high_arity else as_table(graph.shapes[name], potential)
        for name, potential in potentials.items()
    }


def add_potentials(shapes: Mapping[str, Axes], potentials: Checked, extra: Checked) -> Checked:
    """The sum of two sets of potentials, in the floating type of the first.

    A key that both of them have is written out as dense tables.
    """
    total, dtype = dict(potentials), dtype_of(potentials)
    for name, addend in jax.tree.map(lambda x: x.astype(dtype), extra).items():
        if name in total:
            shape = shapes[name]
            first, second = (as_table(shape, p).scores for p in (total[name], addend))
            # If only one of the two is a shared table, it needs an axis of factors.
            ndim = max(first.ndim, second.ndim)
            first, second = (x[(None,) * (ndim - x.ndim)] for x in (first, second))
            addend = Table.of_shape(first + second, shape[1:])
        total[name] = addend
    return total


def pad_checked(shapes: Mapping[str, Axes], potentials: Checked) -> Checked:
    """Extend one example's checked potentials with zeros to the shapes of a padded graph."""
    extended: Checked = {}
    for name, potential in potentials.items():
        row = potential._row_shape(shapes[name][1:])
        full = row if is_shared(shapes[name], potential) else (shapes[name][0], *row)
        values = resize(potential._parameters, full)
        is_table = isinstance(potential, Table)
        extended[name] = (
            Table.of_shape(values, row) if is_table else potential._with_parameters(values)
        )
    return extended


def pad_unchecked(shapes: Mapping[str, Axes], potentials: Potentials) -> Potentials:
    """Extend unchecked potentials, of the size that a graph had before `pad_graphs`, to `shapes`.

    The filler is NaN. Padding ignores it, but if the potentials were too small even for the
    original graph, it lands on a real entry and is reported as a bad score.
    """

    def fill(name: str, potential: GivenPotential) -> GivenPotential:
        is_structured, full = isinstance(potential, Factor), shapes.get(name, ())
        values = as_array(potential._parameters if is_structured else potential)
        if is_structured and full:
            full = (full[0], *potential._row_shape(full[1:]))
        shape = full[1:] if values.ndim < len(full) else full  # a shared row, or one per factor
        if values.ndim != len(shape) or np.greater(values.shape, shape).any():
            return potential  # the check that follows names the wrong shape
        if values.shape == shape:
            return potential
        if values.dtype.kind in "biu":  # booleans and integers cannot hold NaN
            values = values.astype(float)
        values = resize(values, shape, np.nan)
        return potential._with_parameters(values) if is_structured else values

    _refuse_grid_unaries(potentials)
    return {name: fill(name, potential) for name, potential in potentials.items()}


def real_states(graph: Graph, name: str) -> HostOrDevice:
    """The states that this key's variables have, as a mask that broadcasts against its tables."""
    if name == UNARY:
        return np.arange(graph.max_states, dtype=np.int32)[None] < graph.num_states[:, None]
    group = graph.groups[name]
    mask = np.ones((1,) * (1 + group.arity), bool)
    if graph.is_ragged:  # some variable has fewer states than the others
        counts = namespace(graph.num_states, group.scopes).asarray(graph.num_states)[group.scopes]
        # `counts` is (factors, arity). On each axis, keep the states below that variable's count.
        for axis, states in enumerate(np.indices(group.shape, np.int32, sparse=True)):
            limits = counts[:, axis].reshape(group.size, *[1] * group.arity)
            mask = mask & (states[None] < limits)
    return mask


def _bad_parameters(graph: Graph, name: str, potential: Factor) -> HostOrDevice:
    """A mask of the potential's parameters that are invalid, such as NaN, and are not padding."""
    bad = potential._is_bad(by_row(graph.shapes[name], potential))
    in_use = real_states(graph, name) if isinstance(potential, Table) else np.True_
    if name != UNARY:
        is_real = graph.groups[name].real  # False for the factors that are padding
        in_use = in_use & is_real.reshape(len(is_real), *[1] * (bad.ndim - 1))
    # A shared parameter is in use if any of the factors uses it.
    return bad[0] & in_use.any(0) if is_shared(graph.shapes[name], potential) else bad & in_use


def has_bad_scores(graph: Graph, potentials: Checked) -> HostOrDevice:
    """Whether any score outside the padding is NaN or +inf. This also works under `jit`."""
    flags = [_bad_parameters(graph, name, p).any() for name, p in potentials.items()]
    return namespace(flags).array(flags, bool).any()


def raise_on_bad_scores(graph: Graph, potentials: Checked) -> None:
    """Raise a `ValueError` that locates the first NaN or +inf of concrete potentials."""
    graph, potentials = to_host((graph, potentials))
    for name, potential in potentials.items():
        if (bad := _bad_parameters(graph, name, potential)).any():
            place = tuple(np.argwhere(bad)[0].tolist())
            value = float(potential._parameters[place])
            raise ValueError(
                f"potentials[{name!r}] holds {'NaN' if np.isnan(value) else f'{value:+}'} "
                f"at {place}; scores must be finite, or -inf to forbid a state"
            )
