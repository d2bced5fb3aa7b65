"""Independent answers: enumeration, and generic solvers on the primal problem. No latentsp here."""

import itertools

import numpy as np
import pytest
from scipy import linalg, optimize, special


class Model:
    """A small model with random scores."""

    def __init__(self, num_states, groups, seed=0, scale=1.0):
        self.num_states = list(num_states)
        self.groups = {name: np.array(rows) for name, rows in groups.items()}
        rng, counts = np.random.default_rng(seed), np.array(num_states)
        self.potentials = {"unary": rng.normal(size=(len(counts), counts.max()))}
        for name, rows in self.groups.items():
            self.potentials[name] = scale * rng.normal(size=(len(rows), *counts[rows].max(0)))

    def regions(self, potentials=None):
        """(key, row, scope, table) for every variable and factor."""
        potentials = self.potentials if potentials is None else potentials
        scopes = {"unary": np.arange(len(self.num_states))[:, None], **self.groups}
        for name, rows in scopes.items():
            for row, scope in enumerate(rows.tolist()):
                window = tuple(slice(self.num_states[i]) for i in scope)
                yield name, row, scope, np.asarray(potentials[name][row], float)[window]

    def scores(self, potentials=None, allowed=None):
        """The score of every labelling, as an array with an axis for each variable."""
        states = np.indices(self.num_states)
        total = sum(table[tuple(states[scope])] for _, _, scope, table in self.regions(potentials))
        for i, mask in enumerate([] if allowed is None else self.mask(allowed)):
            total = np.where(mask[states[i]], total, -np.inf)
        return total

    def scale(self):
        """The largest score that is not a penalty."""
        return max(abs(t[t > -1e8]).max(initial=0) for *_, t in self.regions())

    def mask(self, labels):
        labels = np.asarray(labels)
        if labels.ndim == 2:
            return labels
        return (labels[:, None] < 0) | (labels[:, None] == np.arange(max(self.num_states)))

    def shaped(self, tables):
        result = {name: np.zeros(np.shape(value)) for name, value in self.potentials.items()}
        for (name, row, _, _), table in zip(self.regions(), tables, strict=True):
            result[name][(row, *map(slice, table.shape))] = table
        return result

    def enumerate(self, potentials=None, allowed=None, temperature=1.0):
        """ε ln Σ exp(θ / ε), and the marginals."""
        scores = self.scores(potentials, allowed) / temperature
        p, axes = special.softmax(scores), list(range(scores.ndim))
        tables = [np.einsum(p, axes, scope) for _, _, scope, _ in self.regions()]
        return temperature * special.logsumexp(scores), self.shaped(tables)

    def _polytope(self, regions, agree):
        """A x = b: each region sums to 1, and agrees with the regions inside it."""
        ends = np.cumsum([0] + [table.size for *_, table in regions])
        ids = [
            np.arange(a, b).reshape(r[3].shape)
            for a, b, r in zip(ends, ends[1:], regions, strict=False)
        ]
        rows = [np.isin(np.arange(ends[-1]), own) * 1.0 for own in ids]
        for (child, small), (parent, large) in itertools.permutations(
            zip(regions, ids, strict=True), 2
        ):
            if set(child[2]) < set(parent[2]) and (len(child[2]) == 1 or agree(parent, child)):
                front = np.moveaxis(
                    large, [parent[2].index(i) for i in child[2]], range(small.ndim)
                )
                for state in np.ndindex(small.shape):
                    rows.append(
                        np.isin(np.arange(ends[-1]), front[state])
                        - 1.0 * (np.arange(ends[-1]) == small[state])
                    )
        return np.array(rows), (np.arange(len(rows)) < len(ids)) * 1.0, ids

    def relax(
        self, counting=None, temperature=1.0, potentials=None, allowed=None, agree=lambda *_: False
    ):
        """max Σ <b, θ> + ε Σ c H(b) over the local polytope, and that b."""
        regions = list(self.regions(potentials))
        matrix, target, ids = self._polytope(regions, agree)
        theta = np.concatenate([table.ravel() for *_, table in regions])
        if temperature == 0:
            best = optimize.linprog(-theta, A_eq=matrix, b_eq=target)
            return -best.fun, self.shaped([best.x[own] for own in ids])

        mask = self.mask(np.full(len(self.num_states), -1) if allowed is None else allowed)
        start, weight = [], []
        for name, row, scope, table in regions:
            inside = np.ones(table.shape)
            for i, states in zip(scope, np.indices(table.shape), strict=True):
                inside *= mask[i][states]
            start.append(inside.ravel() / inside.sum())
            number = (
                1.0
                if counting is None
                else np.broadcast_to(counting[name], len(self.potentials[name]))[row]
            )
            weight.append(np.full(table.size, temperature * number))
        start, weight = np.concatenate(start), np.concatenate(weight)
        free = start > 0
        basis, b, c = linalg.null_space(matrix[:, free]), start[free], weight[free]
        for _ in range(200):  # Newton's method within the affine hull, staying positive
            gradient = basis.T @ (theta[free] - c * np.log(b) - c)
            step = basis @ np.linalg.solve(basis.T @ (basis * (c / b)[:, None]), gradient)
            b = b + step / max(1, 1.5 * (-step / b).max())
        start[free] = b
        return theta[free] @ b - c @ (b * np.log(b)), self.shaped([start[own] for own in ids])


def approx(expected, **tolerances):
    """`pytest.approx` for one number, which may be a JAX array."""
    return pytest.approx(float(expected), **tolerances)


def assert_trees_close(actual, expected, atol=1e-4):
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=atol, rtol=0, err_msg=name)


def slope(function, point, direction, step=1e-5):
    """A central difference along `direction`, for dicts of arrays."""
    ahead, behind = ({k: v + s * direction[k] for k, v in point.items()} for s in (step, -step))
    return (function(ahead) - function(behind)) / (2 * step)


def dot(a, b):
    return sum(np.vdot(a[k], b[k]) for k in a)


def forest(seed=0, scale=1.0):
    """Two trees and an isolated variable, with a triple and mixed state counts."""
    groups = {"edges": [(1, 0), (3, 4), (3, 5), (7, 6)], "triples": [(2, 1, 3)]}
    return Model([2, 3, 2, 3, 1, 2, 3, 2, 2], groups, seed, scale)


def loopy(seed=0, scale=1.0):
    groups = {"edges": [(0, 1), (2, 1), (3, 4), (4, 0)], "triples": [(0, 2, 3), (1, 3, 4)]}
    return Model([2, 3, 2, 2, 3], groups, seed, scale)


def lattice(seed=0, scale=1.0, states=2):
    """A 3×3 grid."""
    horizontal = [(i, i + 1) for i in range(9) if i % 3 < 2]
    return Model(
        [states] * 9,
        {"horizontal": horizontal, "vertical": [(i, i + 3) for i in range(6)]},
        seed,
        scale,
    )


def path(seed=0, scale=1.0):
    return Model([3] * 5, {"edges": [(i, i + 1) for i in range(4)]}, seed, scale)


def chain_likelihood(unary, pair, labels):
    """The negative log-likelihood of fully labelled chains in float64, and its two gradients."""
    alphas, betas = unary.copy(), np.zeros_like(unary)
    for t in range(1, unary.shape[1]):
        alphas[:, t] += np.logaddexp.reduce(alphas[:, t - 1, :, None] + pair, 1)
        betas[:, -t - 1] = np.logaddexp.reduce(pair + (unary + betas)[:, -t, None], 2)
    log_z = np.logaddexp.reduce(alphas[:, -1], 1)[:, None, None]
    joint = alphas[:, :-1, :, None] + pair + (unary + betas)[:, 1:, None] - log_z[..., None]
    chosen = np.eye(len(pair))[labels]
    counts = np.einsum("nti,ntj->ij", chosen[:, :-1], chosen[:, 1:])
    value = log_z.sum() - (chosen * unary).sum() - (counts * pair).sum()
    return value, np.exp(alphas + betas - log_z) - chosen, np.exp(joint).sum((0, 1)) - counts


class LinearChains:
    """The regularised likelihood of scores `x @ weights` and one table, for SciPy to minimise."""

    def __init__(self, x, labels, strength=1.0):
        self.x, self.labels, self.strength = x, labels, strength
        self.states = labels.max() + 1

    def __call__(self, weights, pair):
        value, unary, table = chain_likelihood(self.x @ weights, pair, self.labels)
        value += self.strength * ((weights**2).sum() + (pair**2).sum()) / 2
        emit = np.einsum("ntd,ntk->dk", self.x, unary)
        return value, emit + self.strength * weights, table + self.strength * pair

    def minimum(self):
        """SciPy's, in coordinates that make the columns orthonormal."""
        size, states = self.x.shape[-1], self.states
        rows = np.concatenate(
            [self.x.reshape(-1, size), np.sqrt(10 * self.strength) * np.eye(size)]
        )
        basis = np.linalg.inv(np.linalg.qr(rows, mode="r")) * np.sqrt(len(rows))

        def in_basis(flat):
            weights, pair = np.split(flat.reshape(-1, states), [size])
            value, emit, table = self(basis @ weights, pair)
            return value, np.concatenate([basis.T @ emit, table]).ravel()

        start = np.zeros((size + states) * states)
        return optimize.minimize(in_basis, start, jac=True, method="BFGS", tol=1e-4).fun


def within_shares(model, at_least, at_most, sizes=None, allowed=None, temperature=1.0):
    """max <p, θ> + ε H(p) over distributions whose expected shares are within the bounds.

    Returns the value, and the scores whose marginals are p's. SciPy minimises the dual.
    """
    sizes = np.ones(len(model.num_states)) if sizes is None else np.asarray(sizes, float)
    weights, states = sizes / sizes.mean(), len(at_least)
    limits = np.concatenate([at_least, -np.asarray(at_most)]) * len(sizes)

    def tilted(both):
        unary = model.potentials["unary"] + np.outer(weights, both[:states] - both[states:])
        return model.potentials | {"unary": unary}

    def dual(both):
        value, marginals = model.enumerate(tilted(both), allowed, temperature)
        counts = weights @ marginals["unary"]
        return value - both @ limits, np.concatenate([counts, -counts]) - limits

    options = {"ftol": 1e-15, "gtol": 1e-9}
    best = optimize.minimize(
        dual, 0 * limits, jac=True, bounds=[(0, None)] * len(limits), options=options
    )
    return best.fun, tilted(best.x)
