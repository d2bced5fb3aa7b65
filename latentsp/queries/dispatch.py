"""Run a query on the host as far as possible, so that new graphs reuse a compiled program.

A query is a function of a graph and checked arguments. It builds a model, calls one jitted function
that sees no names and no exact sizes, and unpacks what that returns. With concrete arguments all
but that call runs in NumPy, on a graph whose arrays are padded to one of a few standard sizes, so
that graphs of similar size give the jitted function the same shapes. Otherwise the whole query is
traced. `Checked` potentials are a dict that has passed `check_potentials`.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from latentsp.core.arrays import is_concrete, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.status import Status
from latentsp.graphs.graph import Graph
from latentsp.graphs.padded_sizes import with_padded_sizes
from latentsp.model.potentials import Checked, raise_on_bad_scores

T = TypeVar("T")

_jitted = functools.cache(jax.jit)  # one wrapper for each query, which keeps its traces


def run_query(query: Callable[..., T], graph: Graph, potentials: Checked, *arguments: object) -> T:
    """Call `query(graph, potentials, *arguments)`, in NumPy if they are all concrete."""
    if is_concrete(graph, potentials):
        raise_on_bad_scores(graph, potentials)  # NaN or +inf
    if not is_concrete(graph, potentials, arguments):
        return _jitted(query)(graph, potentials, *arguments)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # silent, as JAX is
        result = query(with_padded_sizes(graph), *to_host((potentials, *arguments)))
    return jax.device_put(result)


def nan_unless_converged(status: HostOrDevice, value: HostOrDevice) -> HostOrDevice:
    """Make the value NaN, and its gradient too, if a traced status says NOT_CONVERGED.

    This is for a query that returns only a number, and so has no other way to fail under `jit`. A
    concrete status issues a warning instead.
    """
    if is_concrete(status):
        return value
    return value * jnp.where(status == Status.NOT_CONVERGED.value, jnp.nan, 1).astype(value.dtype)
