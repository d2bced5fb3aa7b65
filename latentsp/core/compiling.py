"""`jax.jit` for the programs that users wait for."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from latentsp.core.arrays import is_outermost

# On jaxlib 0.10, XLA's earlier way of emitting CPU kernels compiles ours in half the time and in
# less memory, and they run as fast. Later versions have dropped it.
QUICK = {"xla_cpu_use_fusion_emitters": False}
# These save another fifth, and slow a sweep by a tenth or more: worth it in a short run with up to
# this many entries.
QUICKEST = QUICK | {"xla_llvm_disable_expensive_passes": True, "xla_backend_optimization_level": 1}
MAX_ENTRIES = 2**21


def _options(arguments: tuple, runs_long: bool) -> dict:
    """Only a program that is not inside another one can have compiler options."""
    is_supported = jax.__version_info__[:2] == (0, 10) and jax.default_backend() == "cpu"
    if not (is_supported and is_outermost(arguments)):
        return {}
    entries = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(arguments))
    return QUICKEST if entries <= MAX_ENTRIES and not runs_long else QUICK


def quick_jit(*static: str, runs_long: bool = False) -> Callable[[Callable], Callable]:
    """A decorator like `jax.jit`, in which the arguments with these names are static."""

    def decorate(function: Callable) -> Callable:
        @functools.cache
        def jitted(**options: Any) -> Callable:
            return jax.jit(function, static_argnames=static, compiler_options=options)

        return functools.wraps(function)(
            lambda *given: jitted(**_options(given, runs_long))(*given)
        )

    return decorate
