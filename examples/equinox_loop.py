"""An Equinox network and a ring CRF in a loop of your own. Needs `pip install equinox`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import latentsp as lsp

RING = lsp.factor_graph([2] * 12, {"edges": [(i, (i + 1) % 12) for i in range(12)]})


class Tagger(eqx.Module):
    network: eqx.nn.MLP
    table: jax.Array

    def __call__(self, x):
        return {"unary": jax.vmap(self.network)(x), "edges": self.table}


def batch_loss(tagger, inputs, labels, messages):
    def one(x, y, warm):
        return lsp.loss_with_messages(RING, tagger(x), y, warm, solver=lsp.Solver(max_sweeps=2))

    values, info = jax.vmap(one)(inputs, labels, messages)
    return values.mean(), info.messages


def main():
    rng = np.random.default_rng(0)
    truth = (np.arange(12) + rng.integers(12, size=(96, 1))) % 12 // 6
    inputs = (truth + 0.5 * rng.normal(size=truth.shape))[..., None]
    labels = np.where(rng.random(truth.shape) < 0.5, -1, truth)

    tagger = Tagger(eqx.nn.MLP(1, 2, 16, 1, key=jax.random.key(0)), jnp.zeros((2, 2)))
    optimizer = optax.adam(0.03)
    state = optimizer.init(eqx.filter(tagger, eqx.is_array))
    # Messages of zeros, in the shapes that the loss returns, are a cold start.
    _, shapes = eqx.filter_eval_shape(batch_loss, tagger, inputs[:64], labels[:64], None)
    messages = jax.tree.map(jnp.zeros_like, shapes)

    @eqx.filter_jit
    def step(tagger, state, messages):
        gradient = eqx.filter_grad(batch_loss, has_aux=True)
        gradients, messages = gradient(tagger, inputs[:64], labels[:64], messages)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(tagger, updates), state, messages

    for _ in range(150):
        tagger, state, messages = step(tagger, state, messages)
    marginals = jax.vmap(lambda x: lsp.infer(RING, tagger(x)).marginals["unary"])(inputs[64:])
    return np.mean(marginals.argmax(-1) == truth[64:])


if __name__ == "__main__":
    print(f"test accuracy {main():.1%}")
