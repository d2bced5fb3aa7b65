"""A neural chunker over word pieces, whose last layer is a CRF that can only emit valid BIO tags.

Each word's first piece carries its tag, so the mask has holes. Run it with the extra "test".
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import latentsp as lsp


class Tagger(nn.Module):
    tags: tuple[str, ...]
    vocabulary: int
    width: int = 32

    @nn.compact
    def __call__(self, pieces, is_training=False):
        """One sentence's potentials, from (pieces, features) indices."""
        drop, size = nn.Dropout(0.3, deterministic=not is_training), len(self.tags)
        x = drop(nn.Embed(self.vocabulary, self.width)(pieces).sum(1))
        for _ in range(2):
            x += drop(nn.relu(nn.Conv(self.width, (5,))(x)))
        # "I-X" may only follow "B-X" or "I-X", and so cannot start a sentence.
        allowed = np.array([[b[0] != "I" or a[2:] == b[2:] for b in self.tags] for a in self.tags])
        edges = self.param("edges", nn.initializers.zeros, (size, size))
        start = self.param("start", nn.initializers.zeros, size)
        return {
            "unary": nn.Dense(size)(x),
            "edges": edges + np.where(allowed, 0, -np.inf),
            "start": start + np.where(allowed[self.tags.index("O")], 0, -np.inf),
        }


def fit(net, batches, optimizer):
    """Each batch is (pieces, mask, tags). A tag may be -1 for unknown, and anything if masked."""

    def loss(params, key, pieces, mask, tags):
        potentials = net.apply(params, pieces, True, rngs={"dropout": key})
        return lsp.loss(lsp.sequence(mask, len(net.tags)), potentials, tags)

    @jax.jit
    def step(params, state, key, *batch):
        keys, each = jax.random.split(key, len(batch[0])), jax.vmap(loss, (None, 0, 0, 0, 0))
        gradient = jax.grad(lambda params: each(params, keys, *batch).mean())(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.jit(net.init)(jax.random.key(0), batches[0][0][0])
    state = optimizer.init(params)
    for number, batch in enumerate(batches):
        params, state = step(params, state, jax.random.key(number), *batch)
    return params


def tag(net, params, pieces, masks):
    def best(pieces, mask):
        return lsp.decode(lsp.sequence(mask, len(net.tags)), net.apply(params, pieces)).labels

    return np.asarray(jax.jit(jax.vmap(best))(pieces, masks))


def main():
    """Pieces 1 to 4 are words of names, 5 to 9 are other words, and 0 continues a word."""
    pieces = np.random.default_rng(0).integers(10, size=(101, 16, 12, 1))
    mask, is_name = pieces[..., 0] > 0, pieces[..., 0] < 5
    tags = np.full(mask.shape, -100)
    for row in np.ndindex(mask.shape[:2]):
        names = is_name[row][mask[row]]
        tags[row][mask[row]] = names * (1 + np.append(False, names[:-1]))
    net = Tagger(("O", "B-NAME", "I-NAME"), vocabulary=10)
    params = fit(net, list(zip(pieces, mask, tags, strict=True))[1:], optax.adam(0.01))
    return np.mean((tag(net, params, pieces[0], mask[0]) == tags[0])[mask[0]])


if __name__ == "__main__":
    print(f"{main():.1%} of held-out words")
