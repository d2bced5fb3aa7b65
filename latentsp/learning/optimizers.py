"""Optax optimizers as users pass them: what they are made of, and what they take."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

_PLUMBING = ("chain", "scale", "identity", "init_empty_state", "with_extra_args_support")
_REFUSED = {"lookahead": "keeps two sets of parameters", "sophia": "needs second derivatives"}


def _functions(part: Any, seen: set[int]) -> Iterator[Callable]:
    """The functions that a transformation closes over, as a chain does over its parts."""
    if id(part) in seen:
        return
    seen.add(id(part))
    inner: Any = ()
    if inspect.ismethod(part):
        inner = getattr(part.__self__, "inner_opt", ())
    elif inspect.isfunction(part) and part.__module__.startswith("optax."):
        yield part
        inner = inspect.getclosurevars(part).nonlocals.values()
    elif isinstance(part, tuple | list | dict):
        inner = part.values() if isinstance(part, dict) else part
    for own in inner:
        yield from _functions(own, seen)


def _makers(optimizer: optax.GradientTransformation) -> list[str]:
    return [f.__qualname__.partition(".")[0] for f in _functions(optimizer.update, set())]


def name_of(optimizer: optax.GradientTransformation) -> str:
    """Such as "scale_by_adam in optax 0.2.9". Rates and schedules are left out: they may change."""
    public = (n for n in _makers(optimizer) if hasattr(optax, n) or hasattr(optax.contrib, n))
    parts = dict.fromkeys(n for n in public if n not in _PLUMBING and not n.endswith("_schedule"))
    return f"{', '.join(parts) or 'plain steps'} in optax {optax.__version__}"


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.01); got {optimizer!r}"
        )
    for name, reason in _REFUSED.items():
        if any(name in maker for maker in _makers(optimizer)):
            raise ValueError(
                f"train cannot use optax's {name}, which {reason}: use it in a loop of your own "
                "round latentsp.loss"
            )


def init(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """Its state, as arrays whose types are not weak, so that a step does not change them."""
    arrays = jax.tree.map(jnp.asarray, optimizer.init(params))
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, arrays)


def _gradient_at(objective: Callable[[Any], Array], params: Any, step: int) -> Any:
    return jax.grad(objective)(params)


def update(
    optimizer: optax.GradientTransformation,
    gradient: Any,
    state: Any,
    params: Any,
    objective: Callable[[Any], Array],
    extras: dict[str, Any],
) -> tuple[Any, Any]:
    """Offer the objective to line searches, and its gradient to SAM, which takes nothing else."""
    offered = extras | {"value_fn": objective}
    if "sam" in _makers(optimizer):
        offered = {"grad_fn": functools.partial(_gradient_at, objective)}
    taken = inspect.signature(optimizer.update).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in taken.values()):
        offered = {name: value for name, value in offered.items() if name in taken}
    with jax.numpy_dtype_promotion("standard"):  # optax's own code needs it
        return optimizer.update(gradient, state, params, **offered)
