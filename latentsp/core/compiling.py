"""`jax.jit` for the programs that users wait for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from latentsp.core.arrays import is_concrete

# On jaxlib 0.10 these compile our programs in 40% of the time, and slow a sweep by up to a tenth.
# Later versions have dropped the earlier way of emitting CPU kernels, which is most of the gain.
QUICK_TO_COMPILE = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
    "xla_backend_optimization_level": 1,
}
MAX_ENTRIES = 2**22  # in the arguments; a larger problem runs for longer than it compiles


def _takes_options(arguments: tuple) -> bool:
    """Only a program that is not inside another one can have compiler options."""
    is_supported = jax.__version_info__[:2] == (0, 10) and jax.default_backend() == "cpu"
    is_small = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(arguments)) <= MAX_ENTRIES
    return is_supported and is_small and is_concrete(arguments, jax.device_put(np.int32(0)))


def quick_jit(*static: str) -> Callable[[Callable], Callable]:
    """A decorator like `jax.jit`, in which the arguments with these names are static."""

    def decorate(function: Callable) -> Callable:
        plain = jax.jit(function, static_argnames=static)
        quick = jax.jit(function, static_argnames=static, compiler_options=QUICK_TO_COMPILE)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return (quick if _takes_options(arguments) else plain)(*arguments)

        return call

    return decorate
