"""Train a denoising autoencoder on images, and classify its codes by nearest neighbours."""

import torch
from sklearn.datasets import load_digits

from unalike import systems

digits = load_digits()
x, y = digits.images[:, None] / 16, digits.target  # Any (rows, channels, height, width) array

torch.manual_seed(0)
autoencoder = systems.dense_autoencoder(x.shape[1:], code=10, noise=0.2)
systems.fit(autoencoder, x[:1400], penalty="wld-logdet")

print(autoencoder.scores(x[1400:]))
print(f"3-NN accuracy {autoencoder.neighbour_accuracy(x[:1400], y[:1400], x[1400:], y[1400:]):.3f}")
