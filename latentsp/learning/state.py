"""What training needs in order to go on, and how it is put back into a run."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import as_array, is_concrete, to_host
from latentsp.core.pytree import pytree, static
from latentsp.core.status import warn
from latentsp.data.batches import Dataset
from latentsp.data.statistics import Statistics
from latentsp.graphs import version1
from latentsp.learning import optimizers
from latentsp.learning.objective import Store


@pytree
class TrainState:
    """All that training needs to go on, apart from the parameters. `save` can write it.

    Only `step` and `optimizer_state` are public.

    Attributes:
        step: how many have been taken, over all the calls that led to this state.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> first = lsp.train(lsp.linear, params, data, check_every=1, callback=lambda fit: True)
    >>> rest = lsp.train(lsp.linear, first.params, data, state=first.state)
    >>> int(rest.state.step) - int(rest.steps)
    1
    """

    step: Array
    key: Array  # raw key data
    optimizer: tuple[Array, ...]  # flat, so that a file of any optimizer's state needs no classes
    messages: tuple[Array, ...]  # flat too; each is (examples, factors, positions, states)
    kind: str = static(default="")  # the optimizer's name; the first release did not store it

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
        template = jax.eval_shape(
            functools.partial(optimizers.init, optimizer), Statistics.split(params)[0]
        )
        return saved_optimizer(self, template, optimizers.name_of(optimizer))


def refill(template: Any, leaves: Sequence[Any]) -> Any:
    """`template` with these leaves, or None if they do not fit."""
    expected, structure = jax.tree.flatten(template)
    if [x.shape for x in expected] != [np.shape(x) for x in leaves]:
        return None
    pairs = zip(leaves, expected, strict=True)
    typed = (new if new.dtype == old.dtype else as_array(new, old.dtype) for new, old in pairs)
    return jax.tree.unflatten(structure, typed)


def saved_optimizer(state: TrainState, template: Any, kind: str) -> Any:
    (saved, _, written_by), (own, _, read_by) = (x.partition(" in ") for x in (state.kind, kind))
    if saved not in ("", own):
        if written_by == read_by or not (written_by and read_by):
            raise ValueError(f"the state comes from another optimizer: {saved}, not {own}")
        # Optax may have renamed or rearranged an optimizer's parts.
        warn(f"the state comes from {state.kind}, and is resumed with {kind}")
    if (memory := refill(template, state.optimizer)) is None:
        raise ValueError(
            "the state comes from another optimizer, or from parameters of other shapes"
        )
    return memory


def _from_version1(data: Dataset, store: Store, leaves: Sequence[Any]) -> list[np.ndarray]:
    """Where the store has messages, these have (examples, slots, states) for each layer."""
    saved, converted = iter(to_host(leaves)), []
    for bucket, batches in zip(to_host(data).buckets, store, strict=True):
        graphs = [bucket.graph(index) for index in range(len(bucket.sizes))]
        for batch, pair in zip(bucket.batches, batches, strict=True):
            for _ in (messages for messages in pair or () if messages.arrays):
                by_layer = dict(zip(sorted(graphs[0].layers), saved, strict=False))
                converted += jax.tree.leaves(
                    version1.in_factor_order(graphs, batch.graph_ids, by_layer)
                )
    return converted


def warm_store(data: Dataset, cold: Store, leaves: Sequence[Any]) -> Store:
    """The saved messages in the place of the `cold` ones, if they are for these examples."""
    if any(np.ndim(leaf) == 3 for leaf in leaves):
        if not is_concrete(data, leaves):
            warn(
                "messages saved by the first release start afresh under jit; to keep them, first "
                "resume once outside it"
            )
            return cold
        leaves = _from_version1(data, cold, leaves)
    if (warm := refill(cold, leaves)) is None:
        warn("the state's messages are for other examples, so messages start afresh")
    return cold if warm is None else warm
