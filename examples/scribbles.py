"""Segment a photograph from three scribbles, by a minimum cut. Run it with the extra "plot"."""

import numpy as np
from matplotlib import cbook, image

import latentsp as lsp

photo = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))[::2, ::2]
scribbles = np.full(photo.shape[:2], -1)
scribbles[70:150, 125:130] = 1  # the face
scribbles[10:290, 235:240] = scribbles[10:290, 15:20] = scribbles[280:285, 15:240] = 0

known, colours = scribbles.ravel(), photo.reshape(-1, 3).astype(float)
bins = (colours // 32 @ [64, 8, 1]).astype(int)
counts = np.stack([np.bincount(bins[known == side], minlength=512) + 0.5 for side in (0, 1)], 1)
graph, potentials = lsp.grid(photo.shape[:2], 2), {"unary": np.log(counts / counts.sum(0))[bins]}
for name, (a, b) in ((name, pairs.T) for name, pairs in graph.scopes.items()):
    contrast = np.square(colours[a] - colours[b]).sum(1)
    potentials[name] = lsp.Potts(50 * np.exp(-contrast / (2 * contrast.mean())))

best = lsp.decode(graph, potentials, known)
face = np.reshape(best.labels, scribbles.shape)
image.imsave("face.png", np.where(face[..., None], photo, photo // 4))
print(f"Saved face.png: {face.mean():.0%} of the pixels, by {best.method}; optimal: {best.optimal}")
