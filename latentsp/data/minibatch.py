"""Choose each training step's minibatch under `jit`, with fixed shapes and no stored order.

A data set stacks its examples in *batches*, one for each shape. An epoch interleaves the batches in
proportion to their sizes, and a minibatch is the next `batch_size` places of the epoch. Within a
batch, examples come in a new random order each epoch. The choice depends on the key and the step
alone, so it survives a restart and a change in the number of devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_MODULUS = 64  # the most devices over which `Quota.modulus` spreads a minibatch evenly
LEAST_CLASS_SIZE = 4  # rows in a residue class, so that shuffling within it has something to mix
FEISTEL_ROUNDS = 4  # more rounds mix better, and take longer


class Quota(NamedTuple):
    """What one batch of the data set contributes to an epoch, and to a minibatch."""

    places: np.ndarray  # the places in the epoch that this batch fills, ascending
    capacity: int  # the most examples that it gives to one minibatch
    # A power of two. Consecutive draws cycle through the residue classes of the rows modulo this
    # number, and only the rows within a class are shuffled. Row j is on device j % devices, so
    # any number of devices that divides the modulus gets even parts of a minibatch.
    modulus: int

    def capacity_per_device(self, devices: int) -> int:
        """The most examples of one minibatch that can lie on the same device."""
        if devices == 1 or self.modulus % devices:
            return self.capacity
        return -(-self.capacity // devices) + 1  # one more, as the cycle restarts with each epoch


def quotas(sizes: list[int], batch_size: int) -> list[Quota]:
    """The quota of each batch, given the batches' sizes and the size of a minibatch."""
    total = sum(sizes)
    # Space each batch's draws evenly over the time from 0 to 1. A draw's place is its rank in time.
    times = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    ranks = np.argsort(np.argsort(times, kind="stable"))
    quotas = []
    for places in np.split(ranks, np.cumsum(sizes)[:-1]):
        # Count this batch's draws in a minibatch that starts at each of them. It may wrap round.
        ends = np.searchsorted(np.concatenate([places, places + total]), places + batch_size)
        capacity = int((ends - np.arange(len(places))).max())
        # Use no more residue classes than a minibatch has draws, and keep each one large enough.
        limit = max(1, min(capacity, len(places) // LEAST_CLASS_SIZE, MAX_MODULUS))
        modulus = 1 << (limit.bit_length() - 1)  # rounded down to a power of two
        quotas.append(Quota(places.astype(np.int32), capacity, modulus))
    return quotas


def _shuffle(keys: Array, index: Array, size: Array, largest: int) -> Array:
    """For each i, element `index[i]` of the permutation of `range(size[i])` that `keys[i]` picks.

    No order is stored between steps, so `jax.random.permutation` would have to shuffle all the
    examples at every step only to read a few of them. It also needs a static size. A Feistel
    network is a keyed bijection that is evaluated at just the indices wanted, so its cost grows
    with the minibatch and not with the data set. `largest` is a static bound on the sizes.
    """
    half_bits = max(1, -(-(largest - 1).bit_length() // 2))
    mask = jnp.uint32((1 << half_bits) - 1)

    def encrypt(x: Array) -> Array:
        """Permute the integers of 2 × `half_bits` bits. Any hash of `right` gives a bijection."""
        left, right = x >> half_bits, x & mask
        for round_key in keys.T:
            # Multiplying by a large odd number mixes bits upwards, and shifting brings them down.
            mixed = (right ^ round_key) * jnp.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA77)
            left, right = right, left ^ ((mixed >> 16) & mask)
        return (left << half_bits) | right

    # Encrypting again until the result is in range ("cycle walking") permutes `range(size)`.
    size = size.astype(jnp.uint32)
    first = encrypt(index.astype(jnp.uint32))
    last = lax.while_loop(
        lambda x: (x >= size).any(), lambda x: jnp.where(x >= size, encrypt(x), x), first
    )
    return last.astype(jnp.int32)


def draw(key: Array, quota: Quota, total: int, batch_size: int, cursor: Array) -> Array:
    """The rows of one batch that are in a minibatch, padded with -1 to the quota's capacity.

    The minibatch starts at `cursor` = (epoch, place in it), and an epoch has `total` examples.
    """
    size = len(quota.places)
    epoch, place = cursor
    # The minibatch holds this batch's draws from `first` to `last`, which may reach the next epoch.
    two_epochs = jnp.concatenate([quota.places, quota.places + total])
    first, last = jnp.searchsorted(two_epochs, jnp.stack([place, place + batch_size]))
    draws = first + jnp.arange(quota.capacity, dtype=first.dtype)
    epochs, index = epoch + draws // size, draws % size
    # A draw keeps its residue. Its position among the rows with that residue is shuffled.
    position, residue = jnp.divmod(index, quota.modulus)

    def round_keys(epoch: Array, residue: Array) -> Array:
        # A residue is below MAX_MODULUS, so each epoch and residue class gets a key of its own.
        class_key = jax.random.fold_in(key, epoch * MAX_MODULUS + residue)
        return jax.random.bits(class_key, (FEISTEL_ROUNDS,), jnp.uint32)

    class_size = -((residue - size) // quota.modulus)  # (size − residue) / modulus, rounded up
    largest_class = -(-size // quota.modulus)
    shuffled = _shuffle(jax.vmap(round_keys)(epochs, residue), position, class_size, largest_class)
    return jnp.where(draws < last, shuffled * quota.modulus + residue, -1)


def cursor_at(step: Array, total: int, batch_size: int) -> Array:
    """The (epoch, place) at which a step's minibatch starts: divmod(step × batch_size, total).

    The product could overflow 32 bits, so it is built bit by bit and reduced as it grows.
    """
    cycles, rest = jnp.divmod(step, total)  # `total` steps take exactly `batch_size` epochs
    quotient, place = jnp.zeros_like(step), jnp.zeros_like(step)
    for bit in bin(batch_size)[2:]:
        carry, place = jnp.divmod(2 * place + int(bit) * rest, total)
        quotient = 2 * quotient + carry
    return jnp.stack([cycles * batch_size + quotient, place])
