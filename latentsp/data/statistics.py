"""Separate a neural network's running statistics, such as BatchNorm's means, from its weights.

Both arrive in the one pytree `params`. The optimizer trains the weights. The other leaves are
*carried*: the model returns new values for them, which are kept for the next step.

Flax and Equinox each mark carried leaves in their own way. Both are optional, so this file must not
import them, and looks them up in `sys.modules` instead. That misses nothing, because a program that
holds a library's objects has imported the library already.
"""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.core.arrays import is_random_key
from latentsp.core.pytree import pytree, static  # a `static()` field is not a pytree leaf

ParameterTree = Any  # the user's pytree `params`, or a part of it


def _is_carried_class(node: ParameterTree) -> bool:
    """Whether this is a Flax NNX variable other than a `Param`, or an Equinox `State`."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox.nn")
    if nnx and isinstance(node, nnx.Variable):
        return not isinstance(node, nnx.Param)
    return bool(equinox and isinstance(node, equinox.State))


def _is_collection(node: ParameterTree, name: Hashable, is_inside_params: bool) -> bool:
    """Whether `node[name]` is a Flax Linen collection other than "params", and so is carried.

    Linen's variables are a dict of collections, each of them a dict. Inside "params", the keys
    name layers and weights, and so mean nothing here. A model that does not use Linen may also
    keep running statistics under Linen's name for them, "batch_stats".
    """
    is_beside_params = isinstance(node.get("params"), Mapping) and isinstance(node[name], Mapping)
    if name == "batch_stats":
        return is_beside_params or not is_inside_params
    # Linen's dicts have no class to tell them by. Without Linen, such a dict holds weights.
    uses_linen = "flax.linen" in sys.modules
    return uses_linen and name != "params" and is_beside_params and not is_inside_params


def _is_carried(node: ParameterTree, is_inside_params: bool = False) -> list[bool]:
    """For each leaf of the tree, in order, whether it is carried and not trained."""
    if _is_carried_class(node):
        return [True] * len(jax.tree.leaves(node))
    flags: list[bool] = []
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)  # one level down
    for path, child in children:
        name = getattr(path[0], "key", None) if path and isinstance(node, Mapping) else None
        if not path:  # `node` is itself a leaf
            flags.append(False)
        elif name is not None and name in node and _is_collection(node, name, is_inside_params):
            flags += [True] * len(jax.tree.leaves(child))
        else:
            flags += _is_carried(child, is_inside_params or name == "params")
    return flags


@pytree
class Statistics:
    """The carried leaves of the parameters, and how they fit among the weights."""

    leaves: tuple[Array, ...] = ()
    structure: Any = static(default=None)  # the parameters' treedef; None if all are weights
    # For each leaf of the parameters, its key path if it is carried, and None if it is a weight.
    paths: tuple[tuple | None, ...] = static(default=())

    @classmethod
    def split(cls, params: ParameterTree) -> tuple[ParameterTree, Self]:
        """The parameters with None in place of each carried leaf, and those leaves."""
        if not any(flags := _is_carried(params)):
            return params, cls()
        pairs, structure = jax.tree.flatten_with_path(params)
        rows = [(path, leaf, flag) for (path, leaf), flag in zip(pairs, flags, strict=True)]
        weights = jax.tree.unflatten(structure, (None if flag else x for _, x, flag in rows))
        carried = (jnp.asarray(x) for _, x, flag in rows if flag)
        # A weakly typed leaf, such as a Python scalar, would change its type at the first update.
        strong = tuple(x.astype(x.dtype) if jax.typeof(x).weak_type else x for x in carried)
        paths = tuple(path if flag else None for path, _, flag in rows)
        return weights, cls(strong, structure, paths)

    def join(self, weights: ParameterTree) -> ParameterTree:
        """Undo `split`: put the carried leaves back among the weights."""
        if self.structure is None:
            return weights
        trained, carried = iter(jax.tree.leaves(weights)), iter(self.leaves)
        leaves = (next(trained if path is None else carried) for path in self.paths)
        return jax.tree.unflatten(self.structure, leaves)

    def no_changes(self) -> tuple[Array, ...]:
        """Floating zeros in the shape of each carried leaf."""
        return tuple(jnp.zeros(leaf.shape, float) for leaf in self.leaves)

    def changes(self, returned: ParameterTree) -> tuple[Array, ...]:
        """How far the state that a model has `returned` lies from each carried leaf.

        The model may return any subtree of the parameters, so a returned leaf is matched with the
        carried leaf whose key path ends in the same way. Random keys are left unchanged.
        """
        changes, paths = list(self.no_changes()), [path for path in self.paths if path is not None]
        pairs = zip(jax.tree.leaves_with_path(returned), _is_carried(returned), strict=True)
        found = 0
        for (suffix, new), is_carried in pairs:
            places = [i for i, p in enumerate(paths) if p[len(p) - len(suffix) :] == suffix]
            # A returned leaf that matches nothing is ignored, unless it is marked as carried.
            if len(places) > 1 or is_carried and not places:
                raise ValueError(
                    f"the model returns the state {jax.tree_util.keystr(suffix)}, which fits "
                    f"{len(places)} of the running statistics in params; it must fit one"
                )
            if places and not is_random_key(new):
                (i,) = places
                changes[i] = jnp.asarray(new).astype(float) - self.leaves[i].astype(float)
            found += len(places)
        if jax.tree.leaves(returned) and not found:
            raise ValueError(
                "the model returns a state, but params holds no running statistics of those names: "
                'keep them under "batch_stats", as NNX variables, or in an Equinox State'
            )
        return tuple(changes)

    def moved(self, changes: tuple[Array, ...]) -> Self:
        """Move each carried leaf by the weighted mean of the examples' changes to it.

        `changes` holds a weighted sum for each leaf, and then the sum of the examples' weights.
        """

        def move(leaf: Array, total: Array) -> Array:
            if is_random_key(leaf):
                return leaf
            new = leaf.astype(float) + total / jnp.where(changes[-1] > 0, changes[-1], 1)
            new = new if jnp.issubdtype(leaf.dtype, jnp.floating) else new.round()
            # An unchanged value is kept as it is, since a float would round a large integer.
            return jnp.where(total == 0, leaf, new.astype(leaf.dtype))

        return replace(self, leaves=tuple(map(move, self.leaves, changes)))
