"""A Flax network under a loopy CRF, trained with most labels hidden. Needs `pip install flax`."""

import flax.linen as nn
import jax
import numpy as np
import optax
from scipy import ndimage

import latentsp as lsp


class Segmenter(nn.Module):
    @nn.compact
    def __call__(self, image, key):
        features = nn.relu(nn.Conv(8, (3, 3), dtype="bfloat16")(image))
        features = nn.Dropout(0.1)(features, deterministic=key is None, rng=key)
        smoothness = lsp.Potts(self.param("smoothness", nn.initializers.zeros, ()))
        unary = nn.Dense(2)(features).reshape(-1, 2)
        return {"unary": unary, "horizontal": smoothness, "vertical": smoothness}


def model(params, image, key):
    return Segmenter().apply(params, image, key)


def main():
    rng, graph = np.random.default_rng(0), lsp.grid((12, 12), 2)
    masks = ndimage.gaussian_filter(rng.normal(size=(64, 12, 12)), (0, 3, 3)) > 0
    images, truth = (masks + 0.6 * rng.normal(size=masks.shape))[..., None], masks.reshape(64, -1)
    labels = np.where(rng.random(truth.shape) < 0.8, -1, truth)

    fit = lsp.train(
        model,
        Segmenter().init(jax.random.key(0), images[0], None),
        lsp.dataset(graph, images[:48], labels[:48]),
        optimizer=optax.adam(0.02),
        batch_size=8,
        sweeps_per_step=2,
        max_steps=150,
    )
    predicted = lsp.predict(model, fit.params, lsp.dataset(graph, images[48:]))
    return np.mean(predicted == truth[48:])


if __name__ == "__main__":
    print(f"test accuracy {main():.1%}")
