"""Choose a minibatch with fixed shapes and no stored order.

An epoch interleaves the batches of a data set in proportion to their sizes, and a minibatch is the
next stretch of it. Within a batch, examples come in a new random order each epoch. The choice
depends on the key and the step alone, so it survives a restart and a change in the number of
devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_STRIPES = 64


class Share(NamedTuple):
    """One batch's part in the epoch."""

    places: np.ndarray  # in the epoch, ascending
    capacity: int  # the most examples that it gives to one minibatch
    stripes: int  # consecutive draws cycle through the residues of this number

    def capacity_per_device(self, devices: int) -> int:
        """When examples are dealt to the devices in turn."""
        if devices == 1 or self.stripes % devices:
            return self.capacity
        return -(-self.capacity // devices) + 1


def shares(sizes: list[int], batch_size: int) -> list[Share]:
    total = sum(sizes)
    times = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    result = []
    for places in np.split(np.argsort(np.argsort(times, kind="stable")), np.cumsum(sizes)[:-1]):
        ends = np.searchsorted(np.concatenate([places, places + total]), places + batch_size)
        capacity = int((ends - np.arange(len(places))).max())
        stripes = 1 << (max(1, min(capacity, len(places) // 4, MAX_STRIPES)).bit_length() - 1)
        result.append(Share(places.astype(np.int32), capacity, stripes))
    return result


def _shuffle(keys: Array, index: Array, size: Array, largest: int) -> Array:
    """A keyed permutation of range(size): a Feistel network, repeated until it lands in range."""
    half = max(1, -(-(largest - 1).bit_length() // 2))
    mask = jnp.uint32((1 << half) - 1)

    def encrypt(x: Array) -> Array:
        left, right = x >> half, x & mask
        for round_key in keys.T:
            mixed = (right ^ round_key) * jnp.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA77)
            left, right = right, left ^ ((mixed >> 16) & mask)
        return (left << half) | right

    size = size.astype(jnp.uint32)
    first = encrypt(index.astype(jnp.uint32))
    last = lax.while_loop(
        lambda x: (x >= size).any(), lambda x: jnp.where(x >= size, encrypt(x), x), first
    )
    return last.astype(jnp.int32)


def draw(key: Array, share: Share, total: int, batch_size: int, cursor: Array) -> Array:
    """(capacity,) rows of the batch, or -1, for the minibatch at `cursor` = (epoch, place)."""
    size = len(share.places)
    epoch, place = cursor
    twice = jnp.concatenate([share.places, share.places + total])
    first, last = jnp.searchsorted(twice, jnp.stack([place, place + batch_size]))
    turn = first + jnp.arange(share.capacity, dtype=first.dtype)
    epochs, index = epoch + turn // size, turn % size
    position, stripe = jnp.divmod(index, share.stripes)

    def round_keys(epoch: Array, stripe: Array) -> Array:
        return jax.random.bits(
            jax.random.fold_in(key, epoch * MAX_STRIPES + stripe), (4,), jnp.uint32
        )

    length = -((stripe - size) // share.stripes)
    shuffled = _shuffle(
        jax.vmap(round_keys)(epochs, stripe), position, length, -(-size // share.stripes)
    )
    return jnp.where(turn < last, shuffled * share.stripes + stripe, -1)


def cursor_at(step: Array, total: int, batch_size: int) -> Array:
    """divmod(step × batch_size, total), without overflowing 32 bits."""
    epochs, rest = jnp.divmod(step, total)
    quotient, place = jnp.zeros_like(step), jnp.zeros_like(step)
    for bit in bin(batch_size)[2:]:
        carry, place = jnp.divmod(2 * place + int(bit) * rest, total)
        quotient = 2 * quotient + carry
    return jnp.stack([epochs * batch_size + quotient, place])
