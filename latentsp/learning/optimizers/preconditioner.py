"""A linear change of the weights, after which the objective is about equally curved every way.

The curvature is modelled as M = κ JᵀJ / ε + C. Here J is the Jacobian of the scores with respect to
the weights at the starting point, ε is the temperature, C is the regulariser's curvature, and κ is
a small constant. JᵀJ is estimated from a *survey* of the data: the products Jᵀv for a few *probes*
v, which are vectors of random signs.

The diagonal of M undoes the scales of features. A feature that lies far from zero, such as a year,
also moves scores almost as a bias does, so the weights that move them most get a dense block of M.
For this the weights are laid out as a table, with a row for each feature and a column for each
state. All the columns use the same block.
"""

from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from latentsp.algorithms.message_passing.cooling import COOLING
from latentsp.core.arrays import IN_BOUNDS, as_array, full, namespace, set_at, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree
from latentsp.learning.evaluation.survey import Survey
from latentsp.learning.optimizers.regulariser import PinnedMask

# κ = 1 / (KAPPA_OFFSET + variables / 4). It is so small that the weights of rare features keep
# about the same curvature, C, which L-BFGS learns for all of them at once.
KAPPA_OFFSET = 5000
MAX_ROWS = 256  # of the dense block, which is factorised once and multiplied at every step
# Each probe gives the dense block one sample from each column. More samples estimate it better.
SAMPLES_PER_ROW = 5  # the number to aim for
FEWEST_SAMPLES_PER_ROW = 4  # if the probes give fewer, the block gets fewer rows
FEWEST_PROBES = 16  # for a usable estimate of the diagonal
MOST_PROBES = 128  # since each costs a backward pass through the model
MAX_SAMPLE_ENTRIES = 2**23  # bounds probes × weights, and so the memory
MAX_SPREAD = 100  # the largest ratio of curvatures within a row whose weights get one scale
RESOLUTION = 100  # rounding errors, below which a feature cannot be told from a mix of the others


def flat(tree: optax.Params) -> Array:
    """The leaves as one vector, in the default floating-point type."""
    return ravel_pytree(tree)[0].astype(float)


def unflat(vector: Array, like: optax.Params) -> optax.Params:
    """The inverse of `flat`, for a tree with the shapes and types of `like`."""
    values, unravel = ravel_pytree(like)
    return unravel(vector.astype(values.dtype))


@pytree
class Preconditioner:
    """A factor R of the modelled curvature, M = RᵀR. Saved states hold these fields by name.

    R multiplies each weight by its scale, and then each column of the dense block by `root`. In
    preconditioned coordinates, a move of the weights Δw is R Δw, and a gradient g is R⁻ᵀ g.
    """

    scales: Array  # (weights,) the square roots of M's diagonal
    block: Array  # (rows, columns) the indices of the dense block's weights in the flat vector
    root: Array  # (rows, rows) upper triangular
    inverse: Array  # of `root`
    temperature: Array  # ε, at which the run starts
    kappa: Array  # κ
    size: Array  # roughly the objective at zero weights, if every label were known
    is_resolved: Array  # False if rounding hides the curvature along a mix of regularised weights

    def _multiply_block(self, matrix: Array, vector: Array) -> Array:
        """The vector, with each column of its dense block multiplied by the matrix."""
        block = jnp.asarray(vector).at[self.block]  # valid indices, so `IN_BOUNDS` skips checks
        product = jnp.matmul(matrix, block.get(**IN_BOUNDS), precision="highest")
        return block.set(product, **IN_BOUNDS)

    def transform_move(self, move: Array) -> Array:
        """R Δw: a move of the weights, in preconditioned coordinates."""
        return self._multiply_block(self.root, move * self.scales)

    def untransform_move(self, move: Array) -> Array:
        """The move of the weights that a preconditioned move stands for."""
        return self._multiply_block(self.inverse, move) / self.scales

    def transform_gradient(self, gradient: Array) -> Array:
        """R⁻ᵀ g: a gradient, in preconditioned coordinates."""
        return self._multiply_block(self.inverse.T, gradient / self.scales)

    @property
    def safe_step_size(self) -> Array:
        """Newton's step as a multiple of the preconditioned gradient, at the worst curvature.

        The true curvature is at most about JᵀJ / (10 ε), and so at most about M / (10 κ).
        """
        return 10 * self.kappa

    def safe_step_gain(self, gradient: Array, is_pinned: PinnedMask) -> Array:
        """About what a step would gain if the objective were as curved as it can be."""
        slope = self.projection(is_pinned)(self.transform_gradient(gradient))
        return self.safe_step_size * jnp.square(slope).sum()

    def projection(self, is_pinned: PinnedMask) -> Callable[[Array], Array]:
        """The orthogonal projection onto the preconditioned moves that change no pinned weight.

        A weight is pinned if an L1 term holds it at zero. Outside the dense block its entry is just
        zeroed. Inside, the allowed moves are spanned by the other weights' columns of `root`.
        """
        if is_pinned is None:
            return lambda vector: vector
        mask = ravel_pytree(is_pinned)[0]

        def basis(is_row_pinned: Array) -> Array:
            # The number of allowed columns is not static. So a pinned column is replaced by a unit
            # vector in extra rows, which keeps the rank full and is cut off after the QR.
            allowed = jnp.where(is_row_pinned[None], 0, self.root)
            stacked = jnp.concatenate([allowed, jnp.diag(is_row_pinned.astype(float))])
            return jnp.linalg.qr(stacked)[0][: len(is_row_pinned)]

        bases = jax.vmap(basis, 1)(mask[self.block])  # an orthonormal Q for each column

        def project(vector: Array) -> Array:
            # Q Qᵀ times each column k of the block.
            in_block = jnp.einsum(
                "kij,klj,lk->ik", bases, bases, vector[self.block], precision="highest"
            )
            return jnp.where(mask, 0, vector).at[self.block].set(in_block)

        return project


def _weight_table(params: optax.Params) -> np.ndarray:
    """Indices into the flat weights, with a row for each feature and a column for each state.

    The number of states is taken to be the size of axis that the most arrays have. An array with no
    axis of that size is left out. A small model, or one with no matrix, has a single column.
    """
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(params)]
    offsets = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
    indices = np.arange(offsets[-1], dtype=np.int32)
    arrays_with_size = Counter(size for shape in shapes for size in set(shape))
    matrices = [shape for shape in shapes if len(shape) > 1 and all(shape)]
    # Last axes are listed first, so that they win a tie.
    candidates = [size for shape in matrices for size in shape[::-1] if size > 1]
    if not candidates or len(indices) <= MOST_PROBES // FEWEST_SAMPLES_PER_ROW:
        return indices[:, None]
    columns, rows = max(candidates, key=arrays_with_size.__getitem__), []
    for shape, leaf in zip(shapes, np.split(indices, offsets[1:-1]), strict=True):
        if axes := [axis for axis, size in enumerate(shape) if size == columns]:
            rows.append(np.moveaxis(leaf.reshape(shape), axes[-1], -1).reshape(-1, columns))
    return np.concatenate(rows)


def num_probes(params: optax.Params) -> int:
    """How many random vectors a survey should multiply by the Jacobian."""
    rows, columns = _weight_table(params).shape
    wanted = -(-SAMPLES_PER_ROW * min(rows, MAX_ROWS) // columns)  # rounded up
    within_memory = MAX_SAMPLE_ENTRIES // max(optax.tree.size(params), 1)
    return max(min(wanted, MOST_PROBES, within_memory), FEWEST_PROBES)


def _num_block_rows(params: optax.Params) -> int:
    rows, columns = _weight_table(params).shape
    return min(rows, MAX_ROWS, num_probes(params) * columns // FEWEST_SAMPLES_PER_ROW)


def identity_preconditioner(params: optax.Params) -> Preconditioner:
    """The preconditioner that changes nothing, with arrays of an estimated one's shapes."""
    rows = _num_block_rows(params)
    scales, one = full(optax.tree.size(params), 1), full((), 1)
    block, identity = as_array(_weight_table(params)[:rows]), as_array(np.eye(rows), float)
    return Preconditioner(
        scales, block, identity, identity, one, one, one, is_resolved=full((), True, bool)
    )


def first_temperature(survey: Survey, temperature: Array, may_cool: HostOrDevice) -> Array:
    """The temperature at which training starts, which is never 0.

    If the task loss's typical size is well above the user's `temperature`, the run starts at that
    size and cools. Without `may_cool`, it does so only for temperature 0.
    """
    survey, temperature = to_host((survey, temperature))
    xp, typical_cost = namespace(survey, temperature, may_cool), survey.typical_cost()
    # COOLING is the factor by which one stage of cooling lowers the temperature.
    cools = (temperature < COOLING * typical_cost) & (may_cool | (temperature == 0))
    first = xp.where(cools, typical_cost, temperature)
    return xp.where(first > 0, first, 1).astype(first.dtype)


def estimate_preconditioner(
    survey: Survey, added_curvature: HostOrDevice, params: optax.Params, temperature: Array
) -> Preconditioner:
    """Factorise M = κ JᵀJ / ε + C, where `added_curvature` is the diagonal C.

    `survey.samples` is (probes, weights): Jᵀv for each vector v of random signs. Unless the
    arguments are traced, the work is done in NumPy, which compiles nothing.
    """
    survey, added_curvature, temperature = to_host((survey, added_curvature, temperature))
    xp, dtype = namespace(survey, added_curvature, temperature), survey.samples.dtype
    samples = xp.where(xp.isfinite(survey.samples), survey.samples, 0)
    # `survey.variables` is the number of variables in the data set, by the examples' weights.
    kappa = 1 / (KAPPA_OFFSET + survey.variables / 4)
    # After this scaling, samplesᵀ samples estimates κ JᵀJ / ε.
    samples = samples * xp.sqrt(kappa / temperature / len(samples)).astype(dtype)
    curvatures = xp.square(samples).sum(0) + added_curvature

    # The dense block takes the most curved rows. Its columns use one factor, so the weights of a
    # row must have one scale. That suits only an *even* row, whose curvatures are similar.
    table = xp.asarray(_weight_table(params))
    least, most = curvatures[table].min(1), curvatures[table].max(1)
    is_even = (least > 0) & (most / MAX_SPREAD <= least)
    chosen = xp.argsort(-xp.where(is_even, least, 0), stable=True)[: _num_block_rows(params)]
    block, is_even = table[chosen], is_even[chosen]
    pooled = xp.where(is_even[:, None], curvatures[block].mean(1, keepdims=True), curvatures[block])
    curvatures = set_at(curvatures, block, pooled)
    scales = xp.sqrt(xp.where(curvatures > 0, curvatures, 1))

    # Every column gives samples of the same block. An uneven row gets no samples and a ridge of 1,
    # so the block leaves it alone.
    scaled = xp.where(is_even[None, :, None], samples[:, block] / scales[block][None], 0)
    scaled = scaled.swapaxes(1, 2).reshape(-1, len(block)) / np.sqrt(block.shape[1], dtype=dtype)
    ridge = xp.where(is_even, xp.sqrt(added_curvature[block].mean(1)) / scales[block[:, 0]], 1)
    least_ridge = RESOLUTION * np.finfo(dtype).eps  # keeps `root` invertible
    # rootᵀ root = scaledᵀ scaled + ridge². QR keeps twice the digits that this product would.
    root = xp.linalg.qr(xp.concatenate([scaled, xp.diag(xp.maximum(ridge, least_ridge))]), mode="r")
    # Where `least_ridge` is all that a regularised row has, rounding hides its true curvature.
    is_hidden = (ridge > 0) & (ridge < least_ridge) & (abs(xp.diag(root)) < 2 * least_ridge)
    size = xp.maximum(temperature, survey.typical_cost()) * survey.variables
    return Preconditioner(
        scales, block, root, xp.linalg.inv(root), temperature, kappa, size, ~is_hidden.any()
    )
