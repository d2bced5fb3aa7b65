"""`TrainState`, from which training resumes, and the conversions to and from its stored form.

A `TrainState` holds each tree, such as the optimizer's state, as a flat dict of arrays by their
paths. A file of it therefore names no class of optax's. To resume, the arrays are put back into a
*template*: a fresh tree of the wanted structure.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from latentsp.core.arrays import as_array
from latentsp.core.pytree import pytree, static
from latentsp.data.batches import Dataset
from latentsp.data.statistics import Statistics
from latentsp.learning.evaluation.objective import Store
from latentsp.learning.optimizers import optax_states
from latentsp.learning.optimizers.preconditioner import Preconditioner

VERSION = 2  # of the layout of a `TrainState`
Arrays = dict[str, Array]  # a tree's leaves by their paths, such as ".pairs.moves"
Tree = Any  # any pytree of arrays


@pytree
class TrainState:
    """All that training needs to go on, apart from the parameters. `save` can write it.

    Only `step` and `optimizer_state` are public.

    Attributes:
        step: the number of steps taken, over all the calls that led to this state.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> first = lsp.train(lsp.linear, params, data, check_every=1, callback=lambda fit: True)
    >>> rest = lsp.train(lsp.linear, first.params, data, state=first.state)
    >>> int(rest.state.step) - int(rest.steps)
    1
    """

    # A field that is added later needs a default, which is what older files and pickles get.
    step: Array
    key: Array  # the raw data of the random key for minibatches and dropout
    # `optimizer`, `messages` and `stopping` are `Arrays`. In version 1 the first two are tuples.
    optimizer: Any  # the optimizer's state
    messages: Any  # each is (examples, factors, positions, states), or Lagrange multipliers
    kind: str = static(default="")  # the optimizer's name, which a resumed run must match
    stopping: Any = None  # the history from which the step rule decides when to stop
    allows_exact: bool = static(default=False)  # `counting=None` may solve a loopy graph exactly
    version: int = static(default=1)  # a state that was stored without this field has version 1
    multipliers: Array | None = None  # these enforce a data set's bounds on the states' frequencies
    teacher: Arrays | None = None  # the parameters that gave pseudo-labels to tagged examples

    def optimizer_state(self, optimizer: optax.GradientTransformation, params: Any) -> Any:
        """The state of an optax optimizer, in optax's own classes.

        Args:
            optimizer: the one that was trained with, or one made of the same parts.
            params: the parameters; only their structure, shapes and types matter.

        Returns:
            What `optimizer.update` would take next.

        Raises:
            ValueError: if the state comes from another optimizer, or from other parameters.

        >>> import optax
        >>> import numpy as np
        >>> import latentsp as lsp
        >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
        >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
        >>> adam = optax.adam(0.1)
        >>> state = lsp.Trainer(lsp.linear, optimizer=adam).init(params, data)
        >>> state.optimizer_state(adam, params)[0].mu["edges"].shape
        (2, 2)
        """
        weights, _ = Statistics.split(params)  # a network's running statistics are not optimised
        template = jax.eval_shape(functools.partial(optax_states.init, optimizer), weights)
        return _optax_state(migration(self).for_optax(self, template), template)


class Migration:
    """Converts a `TrainState` to the current layout.

    This base class is for states that have that layout already. `latentsp.io` adds a subclass to
    `MIGRATIONS` for each older one.
    """

    def for_optax(self, state: TrainState, template: optax.OptState) -> TrainState:
        """Convert the state, for a user's optimizer whose own state is like `template`."""
        return state

    def for_default(
        self,
        state: TrainState,
        params: optax.Params,
        make_preconditioner: Callable[[], Preconditioner],
        temperature: Array,
    ) -> TrainState:
        """Convert the state for the default L-BFGS or Adam, making any preconditioner it lacks."""
        return state

    def saved_messages(self, state: TrainState, data: Dataset, template: Store) -> Store | None:
        """The saved messages, arranged like `template`; None if they do not fit the data."""
        return tree_from_same_shapes(template, state.messages)


MIGRATIONS = {VERSION: Migration()}  # by the version that each reads


def migration(state: TrainState) -> Migration:
    if state.version not in MIGRATIONS:
        raise ValueError(f"the state has layout {state.version}: a newer latentsp wrote it")
    return MIGRATIONS[state.version]


def named(tree: Tree) -> Arrays:
    """The tree's leaves by their paths. Renaming a field of the tree changes the stored form."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def tree_from_arrays(template: Tree, arrays: Arrays | None) -> Tree:
    """Put the arrays into a tree like `template`, or return None if the paths differ.

    The arrays are cast to the template's types, but keep their shapes.
    """
    expected = named(template)
    if arrays is None or expected.keys() != arrays.keys():
        return None
    pairs = ((arrays[name], old.dtype) for name, old in expected.items())
    typed = (new if new.dtype == dtype else as_array(new, dtype) for new, dtype in pairs)
    return jax.tree.unflatten(jax.tree.structure(template), typed)


def tree_from_same_shapes(template: Tree, arrays: Arrays | None) -> Tree:
    """Put the arrays into a tree like `template`, or return None if paths or shapes differ."""
    arrays = arrays or {}
    expected = {name: x.shape for name, x in named(template).items()}
    given = {name: x.shape for name, x in arrays.items()}
    return tree_from_arrays(template, arrays) if expected == given else None


def check_kind(state: TrainState, kind: str) -> None:
    if state.kind != kind:
        raise ValueError(f"the state comes from another optimizer: {state.kind}, not {kind}")


def _nearest_count(name: str, state: TrainState) -> Array:
    """A value for the schedule's count at the path `name`, which the saved state lacks.

    It is copied from the saved count with the most similar path. The number of steps is only the
    fallback, since under `optax.MultiSteps` an optimizer makes fewer updates than there are steps.
    """
    paths = [path for path in state.optimizer if path.endswith((".count", ".gradient_step"))]
    nearest = max(paths, key=lambda path: len(os.path.commonprefix([path, name])), default=None)
    return state.step if nearest is None else state.optimizer[nearest]


def _optax_state(state: TrainState, template: optax.OptState) -> optax.OptState:
    """The saved optimizer's arrays, in the classes of `template`.

    A run may resume with a schedule in place of a constant rate, or the reverse. Only a schedule
    has a step count, so missing counts are filled in, and spare ones are dropped.
    """
    check_kind(state, optax_states.kind_of(template))  # a name made from the classes of its state
    links, nesting = optax_states.flatten_chain(template)  # the parts of an `optax.chain`
    counts = {
        name: state.optimizer[name] if name in state.optimizer else _nearest_count(name, state)
        for name in named(links)
        if name.endswith(".count")
    }
    others = {name: x for name, x in state.optimizer.items() if not name.endswith(".count")}
    if (filled := tree_from_same_shapes(links, others | counts)) is None:
        raise ValueError(
            "the state comes from another optimizer, or from parameters of other shapes"
        )
    return jax.tree.unflatten(nesting, filled)
