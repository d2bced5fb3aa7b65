"""Start, call and identify whatever optax optimizer the user passes.

An optax optimizer is only a pair of functions, so it is recognised by the classes in its state.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import PyTreeDef

ValueFunction = Callable[[optax.Params], Array]  # from the weights to a scalar

# The optimizers that `train` cannot use, by the class of their state.
_REFUSED = {
    "LookaheadState": "lookahead, which keeps two sets of parameters",
    "SophiaState": "sophia, which needs second derivatives",
}


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def is_rate_state(node: Any) -> bool:
    """Whether a state has a learning rate's form: empty if constant, or a schedule's step count."""
    return _is_named_tuple(node) and node._fields in ((), ("count",))


def _class_names(state: optax.OptState) -> Iterator[str]:
    """The names of the named tuples in a state, at any depth, apart from learning rates' states."""
    for node in jax.tree.leaves(state, is_leaf=_is_named_tuple):
        if _is_named_tuple(node) and not is_rate_state(node):
            yield type(node).__name__
            yield from _class_names(tuple(node))


def flatten_chain(state: optax.OptState) -> tuple[list[optax.OptState], PyTreeDef]:
    """The state of each link of an `optax.chain`, however chains are nested; and the nesting."""
    return jax.tree.flatten(state, is_leaf=lambda node: type(node) is not tuple)


def kind_of(state: optax.OptState) -> str:
    """The optimizer's name in a saved state, such as "ScaleByAdamState, EmptyState".

    A schedule counts as empty, so that a run can resume with a constant rate in its place.
    """
    links, _ = flatten_chain(state)
    names = ("/".join(dict.fromkeys(_class_names(link))) or "EmptyState" for link in links)
    return ", ".join(names)


def init(optimizer: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    """Check the optimizer, and make a first state whose types a step will not change."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.01); got {optimizer!r}"
        )
    state = jax.tree.map(jnp.asarray, optimizer.init(params))
    for name in _REFUSED.keys() & _class_names(state):
        raise ValueError(
            f"train cannot use optax's {_REFUSED[name]}: use it in a loop of your own round "
            "latentsp.loss"
        )
    # Python numbers have become weakly typed arrays, and `astype` gives them ordinary types.
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, state)


def _gradient_at(objective: ValueFunction, params: optax.Params, step: int) -> optax.Updates:
    """The `grad_fn` of optax's SAM, which also passes the number of its inner step."""
    return jax.grad(objective)(params)


def update(
    optimizer: optax.GradientTransformation,
    gradient: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    objective: ValueFunction,
    extras: dict[str, Any],
) -> tuple[optax.Updates, optax.OptState]:
    """Call `optimizer.update` with as many of the keywords in `extras` as it accepts.

    Line searches also get the objective, as `value_fn`. Sharpness-aware minimisation (SAM) gets the
    objective's gradient function instead, and accepts nothing else.
    """
    keywords = extras | {"value_fn": objective}
    if "SAMState" in _class_names(state):
        keywords = {"grad_fn": functools.partial(_gradient_at, objective)}
    accepted = inspect.signature(optimizer.update).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        keywords = {name: value for name, value in keywords.items() if name in accepted}
    with jax.numpy_dtype_promotion("standard"):  # optax fails under strict promotion
        return optimizer.update(gradient, state, params, **keywords)
