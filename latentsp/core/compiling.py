"""`jax.jit` with XLA options that shorten compilation, for the programs that users wait for."""

import functools
from collections.abc import Callable

import jax

from latentsp.core.arrays import is_outermost

CompilerOptions = dict[str, bool | int]

# On jaxlib 0.10, XLA's earlier CPU code generator compiles this package's programs in half the time
# and in less memory, and they run as fast. Later versions have dropped the option.
QUICK_OPTIONS: CompilerOptions = {"xla_cpu_use_fusion_emitters": False}
# Optimising less saves another fifth of the compilation, but slows message passing by a tenth or
# more. That pays only for a short run on small arrays.
QUICKEST_OPTIONS: CompilerOptions = QUICK_OPTIONS | {
    "xla_llvm_disable_expensive_passes": True,
    "xla_backend_optimization_level": 1,
}
# A call counts as small if its arguments hold at most this many numbers in all.
MAX_SMALL_CALL_SIZE = 2**21


def _compiler_options(arguments: tuple, runs_long: bool) -> CompilerOptions:
    """The options for one call. JAX allows none for a call that is traced inside another."""
    is_supported = jax.__version_info__[:2] == (0, 10) and jax.default_backend() == "cpu"
    if not (is_supported and is_outermost(arguments)):
        return {}
    size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(arguments))
    return QUICKEST_OPTIONS if size <= MAX_SMALL_CALL_SIZE and not runs_long else QUICK_OPTIONS


def quick_jit(*static: str, runs_long: bool = False) -> Callable[[Callable], Callable]:
    """A decorator like `jax.jit`, which chooses the compiler options for each call.

    `static` names the static arguments. `runs_long` says that the function loops for so long that
    it is worth optimising fully even on small arrays. The decorated function takes positional
    arguments only.
    """

    def decorate(function: Callable) -> Callable:
        @functools.cache
        def jitted(**options: bool | int) -> Callable:
            return jax.jit(function, static_argnames=static, compiler_options=options)

        @functools.wraps(function)
        def call(*arguments: object) -> object:
            return jitted(**_compiler_options(arguments, runs_long))(*arguments)

        return call

    return decorate
