"""`Factor`, the base class of every kind of factor. A new kind is one subclass in one file.

An instance is a *potential*: the scores of one group of factors, which a user gives in place of the
group's tables. It holds one array, its *parameters*. They give each factor a row of *entries*, the
scores that the factor can take, and each joint state of its variables takes one of those entries.
A dense table has an entry for every joint state, while `Potts` has two: equal and unequal.

A new kind is a `@pytree` class (from `latentsp.core.pytree`) with exactly one array field. Any
other field must be declared `= static()`. It supplies `_row_shape`, `_entry_of` and `_messages`,
and inference, decoding and training then work. This kind has pairs of variables, with one score if
both are in state 0 and another if not:

>>> from latentsp.core.pytree import pytree
>>> @pytree
... class BothOff(Factor):
...     scores: Array  # (2,) for the whole group, or (factors, 2)
...
...     def _row_shape(self, shape):
...         return (2,)
...
...     def _entry_of(self, states, count):
...         return states.sum(-1).clip(max=1)  # entry 0 if both are in state 0, and else entry 1
...
...     def _messages(self, ring, entries, incoming):
...         other = incoming[:, ::-1]  # at each position, what the other variable sends
...         both_off, not_both = entries[:, :1], entries[:, 1:]
...         other_off, other_on = other[..., 0], ring.total(other[..., 1:], 2)
...         if_off = ring.plus(ring.times(both_off, other_off), ring.times(not_both, other_on))
...         if_on = ring.times(not_both, ring.total(other, 2))
...         return jnp.stack([if_off] + [if_on] * (incoming.shape[2] - 1), 2)
>>> import latentsp as lsp
>>> result = lsp.infer(lsp.chain(2, 3), {"edges": BothOff(np.log([4.0, 1.0]))})
>>> round(float(np.exp(result.log_partition)))  # one joint state of weight 4, and 8 of weight 1
12

To test a kind against enumeration, call `check_factor` in tests/suite.py, as tests/test_seams.py
does. tests/newcomers.py has another example, for any number of variables.
"""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.core.arrays import resize
from latentsp.core.axes import Axes, Entries, HostOrDevice, Incoming, PerFactor
from latentsp.core.semirings import LogDomain, MaxPlus, Semiring, finite
from latentsp.factors.constraints import AllowedTuples, Constraint
from latentsp.factors.kernels import FactorByFactor, Kernel, SlotBySlot
from latentsp.graphs.skeleton import Form


class Factor:
    """A kind of factor. A subclass must supply `_row_shape`, `_entry_of` and `_messages`.

    The other methods have defaults. The whole package calls these methods; their underscores only
    keep them out of the public interface of the classes that users see.

    The algorithms shift and prune entries without knowing their kind, so any entry may arrive as
    any number or as -inf. They also replace the potential's array by None. So only `_row_shape` and
    `_check` may look at that array; the other methods get their numbers as arguments.

    In shapes, `positions` counts a factor's variables (its arity), and `states` is the largest
    number of states in the whole graph. A *slot* is one position of one factor.
    """

    # What a subclass must supply.

    def _row_shape(self, shape: Axes) -> Axes:
        """The shape of one factor's parameters, given the `shape` of its dense table.

        `shape` has the number of states at each position. A user gives parameters of shape
        (factors, *row_shape), or of shape row_shape for all the factors of a group.
        """
        raise NotImplementedError

    def _entry_of(self, states: HostOrDevice, count: int) -> HostOrDevice:
        """Which entry each joint state takes. This defines what the kind means.

        Args:
            states: (..., positions) integers, in NumPy or in JAX. Use operations that both have.
            count: the number of entries of one factor.

        Returns:
            (...) integers from 0 to count - 1.
        """
        raise NotImplementedError

    def _messages(self, ring: Semiring, entries: Entries, incoming: Incoming) -> Incoming:
        """The message μ from each factor to each of its variables, in differentiable JAX code.

        μ[f, j, k] is the semiring's sum, over the joint states x with x[j] = k, of the product of
        entries[f, _entry_of(x)] and incoming[f, i, x[i]] for every position i other than j. It must
        not depend on incoming[f, j], and must not be normalised.

        Args:
            ring: the arithmetic, so that one method serves every temperature. Combine values only
                by `ring.times(a, b)`, `ring.plus(*terms)` and `ring.total(x, axis)`, whose
                identities are `ring.one` and `ring.zero`. Keep the factors on axis 0 of their
                operands, since each may have its own temperature, and give `axis` as 1 or more.
            entries: (factors or 1, entries). A single row serves all the factors.
            incoming: (factors, positions, states), the messages λ from the variables. A state that
                a variable lacks needs no special care, because its message rules it out.

        Returns:
            (factors, positions, states).
        """
        raise NotImplementedError

    # Override these if the parameters have other limits, or are not themselves the entries.

    def _check(self, shape: Axes) -> None:
        """Raise a `ValueError` if this potential cannot stand for dense tables of this shape."""

    def _is_bad(self, parameters: HostOrDevice) -> HostOrDevice:
        """A mask, in the parameters' shape, of the invalid ones: by default, NaN and +inf."""
        return ~(parameters < np.inf)

    def _entries(self, parameters: HostOrDevice) -> Entries:
        """The (factors, entries) scores, as a linear function of (factors, *row_shape) parameters.

        NumPy parameters must give NumPy entries. Override this and `_gradient` together.
        """
        return parameters.reshape(len(parameters), np.prod(parameters.shape[1:], dtype=int))

    def _gradient(self, of_entries: Entries, row_shape: Axes) -> HostOrDevice:
        """The transpose of `_entries`, from (factors, entries) to (factors, *row_shape).

        It turns the entries' probabilities into the marginals that a user gets for this kind.
        """
        return of_entries.reshape(len(of_entries), *row_shape)

    # These follow from `_messages` and `_entry_of`. Override one only to save time or memory.

    def _total(self, ring: Semiring, entries: Entries, incoming: Incoming) -> PerFactor:
        """For each factor, the sum over all joint states of the entry times all incoming messages.

        The arguments are those of `_messages`, and the result is (factors,).
        """
        mu = self._messages(ring, entries, incoming)
        return ring.total(ring.times(mu[:, 0], incoming[:, 0]), 1)

    def _beliefs(self, temperature: PerFactor, entries: Entries, incoming: Incoming) -> Entries:
        """Each factor's belief b_p ∝ exp((θ_p + Σ λ) / ε c_p), as the probability of each entry.

        `temperature` is (factors,) and holds ε c_p: the temperature times the counting number.
        `entries`, which is θ_p, and the result are (factors, entries). `incoming`, which is λ, is
        (factors, positions, states). The belief is the gradient of `_total`.
        """
        ring = LogDomain(temperature)  # its sum is t · logsumexp(x / t); `finite` turns -inf to 0
        return jax.grad(lambda x: finite(self._total(ring, x, incoming)).sum())(entries)

    def _read(
        self, temperature: Array, entries: Array, incoming: Array
    ) -> tuple[Array, Array, Array | tuple[Array, ...]]:
        """`_total`, `_beliefs` and the beliefs' marginal at each position, in one pass.

        Training calls this with the factors on the last axis, which vectorises best. Before that
        axis come the lanes, which are problems that are solved side by side.

        Args:
            temperature: (lanes or 1, factors).
            entries: (entries, lanes or 1, factors or 1).
            incoming: (positions, states, lanes, factors).

        Returns:
            The (lanes, factors) totals, the (entries, lanes, factors) beliefs, and for each
            position a (states, lanes, factors) marginal.
        """

        def one_lane(t: PerFactor, entries: Array, incoming: Array) -> tuple[Array, Array, Array]:
            def total(entries: Entries, incoming: Incoming) -> tuple[Array, PerFactor]:
                totals = self._total(LogDomain(t), entries, incoming)
                return finite(totals).sum(), totals

            # The gradient in the entries is the belief, and in the messages it is the marginals.
            factors_first = entries.T, jnp.moveaxis(incoming, -1, 0)
            (beliefs, marginals), totals = jax.grad(total, (0, 1), has_aux=True)(*factors_first)
            return totals, beliefs.T, jnp.moveaxis(marginals, 0, -1)

        t, entries = (
            jnp.broadcast_to(x, x.shape[:-2] + incoming.shape[-2:]) for x in (temperature, entries)
        )
        return jax.vmap(one_lane, -2, -2)(t, entries, incoming)

    def _across(self, entries: Array, given: Array, is_first: Array) -> Array:
        """For factors on two variables: the max-product message out of one end, to decode grids.

        Args:
            entries: (entries, factors or 1).
            given: (states, factors), the message into the other end.
            is_first: a scalar flag, true if `given` enters at position 0.

        Returns:
            (states, factors).
        """
        mu = self._messages(MaxPlus(), entries.T, jnp.stack([given.T] * 2, 1))
        return jnp.where(is_first, mu[:, 1], mu[:, 0]).T

    def _kernel(self, form: Form, port: int) -> Kernel:
        """The code with which the message-passing loop computes μ at some positions.

        `form` gives the factors' shape. A *port* is a set of positions that are computed together,
        and `form.ports[port]` lists them. Both default kernels call `_messages`: once for each
        slot, or once for each factor if it has so many variables that this would repeat much work.
        """
        return (FactorByFactor if form.is_high_arity else SlotBySlot)(self._messages)

    def _constraint(self, scope: Sequence[int], shape: Axes, allowed: np.ndarray) -> Constraint:
        """One factor as a hard constraint, for the search for a feasible labelling.

        `scope` lists the factor's variables, `shape` is that of its dense table, and `allowed` has
        a flag for each entry. The default lists every joint state, so a kind for high-arity factors
        should override it.
        """
        return AllowedTuples(scope, allowed[self._table_of_entries(shape, len(allowed))])

    # A new kind need not override the rest.

    @property
    def _parameters(self) -> HostOrDevice:
        """The value of the one array field, whatever its name."""
        # Stopping at the first level finds the field even if it holds a nested list or None.
        (array,) = jax.tree.leaves(self, is_leaf=lambda node: node is not self)
        return array

    def _with_parameters(self, array: HostOrDevice | None) -> Self:
        """A copy of this potential with another value in its array field."""
        structure = jax.tree.structure(self, is_leaf=lambda node: node is not self)
        return jax.tree.unflatten(structure, [array])

    def _table_of_entries(self, shape: Axes, count: int) -> np.ndarray:
        """An array of this shape that says which of the `count` entries each joint state takes."""
        with jax.ensure_compile_time_eval():  # in case `_entry_of` calls JAX while under `jit`
            states = np.moveaxis(np.indices(shape, np.int32), 0, -1)
            return np.asarray(self._entry_of(states, count))


def resize_states(messages: Array, size: int, axis: int = -1) -> Array:
    """Crop the axis of states to `size`, or pad it with zeros.

    The padding's value does not matter, because a node's scores forbid the states that it lacks.
    """
    return resize(jnp.asarray(messages), (*messages.shape[:axis], size))
