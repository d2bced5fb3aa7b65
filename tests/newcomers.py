"""A factor kind and an algorithm that the package does not have, written against its seams."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from latentsp.algorithms import bound
from latentsp.algorithms.adjoints import Unrolled
from latentsp.algorithms.base import Algorithm, Best, Solution
from latentsp.core.arrays import take
from latentsp.core.pytree import pytree
from latentsp.core.semirings import entropy, finite, log_softmax
from latentsp.factors.base import Factor


@pytree
class Parity(Factor):
    """One score for an even sum of states, and one for an odd sum."""

    scores: object

    def _row_shape(self, shape):
        return (2,)

    def _entry_of(self, states, count):
        return states.sum(-1) % 2

    def _messages(self, ring, entries, incoming):
        _, arity, states = incoming.shape
        even, odd = (ring.total(incoming[..., start::2], 2) for start in (0, 1))
        messages = []
        for target in range(arity):
            totals = entries  # by the parity of the positions that are still to come
            for j in set(range(arity)) - {target}:
                kept, flipped = (
                    ring.times(totals, even[:, j, None]),
                    ring.times(totals[:, ::-1], odd[:, j, None]),
                )
                totals = ring.plus(kept, flipped)
            messages.append(totals[:, jnp.arange(states) % 2])
        return jnp.stack(messages, 1)


def _expected_score(model, beliefs):
    total = model.scores.constant + (beliefs * finite(model.nodes)).sum()
    for family, kind, entries in model.factors:
        tables = finite(entries)[:, kind._table_of_entries(family.form.shape, entries.shape[1])]
        tables = jnp.broadcast_to(tables, (len(family.children), *family.form.shape))
        own = take(beliefs, family.children)
        own = own.at[..., 0].add((family.children < 0).astype(own.dtype))  # no variable: one state
        for position, size in enumerate(family.form.shape):
            tables = jnp.einsum("fk...,fk->f...", tables, own[:, position, :size])
        total += jnp.where(family.is_real, tables, 0).sum()
    return total


def _no_messages(model):
    shapes = ((*family.children.shape, model.nodes.shape[1]) for family in model.skeleton.families)
    return tuple(jnp.zeros(shape, model.nodes.dtype) for shape in shapes)


@dataclass(frozen=True)
class MeanField(Algorithm):
    """Independent beliefs, improved one colour at a time."""

    turns: int = 150

    @property
    def adjoint(self):
        return Unrolled()

    def solve(self, problem):
        model, colours = problem.model, problem.model.skeleton.colours

        def update(logs, turn):
            fields = jax.grad(_expected_score, 1)(model, jnp.exp(logs))
            new = log_softmax(
                jnp.where(model.nodes > -jnp.inf, fields, -jnp.inf), model.temperature[None]
            )
            new = jnp.where((colours == turn % (colours.max() + 1))[:, None], new, logs)
            return new, abs(jnp.exp(new) - jnp.exp(logs)).max()

        start = log_softmax(model.nodes, model.temperature[None])
        logs, changes = lax.scan(update, start, jnp.arange(self.turns, dtype=jnp.int32))
        converged = changes[-10:].max() <= problem.solver.tolerance
        solution = Solution(model.scores.constant, converged, jnp.int32(self.turns), (), logs)
        return solution._replace(value=self.lagrangian(model, solution))

    def lagrangian(self, model, solution):
        spread = model.temperature * entropy(solution.state).sum()
        return _expected_score(model, jnp.exp(solution.state)) + spread

    def log_beliefs(self, model, solution):
        return solution.state

    def bound(self, model, solution, beliefs):
        return bound.smooth_bound(model, _no_messages(model), jnp.inf)

    def best(self, problem):
        model = problem.model
        solution = self.solve(
            problem._replace(model=replace(model, temperature=0.1 + 0 * model.temperature))
        )
        labels = solution.state.argmax(1).astype(jnp.int32)
        proof = bound.certificate(model, _no_messages(model), labels)
        return Best(
            labels, *proof, solution.converged, jnp.exp(solution.state), jnp.inf + model.temperature
        )
