"""Compare Bag-of-Features pooling with global max pooling on images."""

import torch
from sklearn.datasets import load_digits

from unalike import penalties, systems

digits = load_digits()
x, y = digits.images[:, None] / 16, digits.target  # Any (rows, channels, height, width) array

for pooling in ("max", "bof"):
    torch.manual_seed(0)
    cnn = systems.pooled_cnn(channels=1, classes=10, pooling=pooling, filters=16, codewords=32, trunk=(16, "pool"))
    penalty_options = {"penalty": penalties.CodebookCorrelation(), "weight": 1e-3} if pooling == "bof" else {}
    systems.fit(
        cnn,
        x[:1400],
        y[:1400],
        schedule=systems.Schedule(epochs=20, batch_size=64, learning_rate=0.01),
        **penalty_options,
    )
    print(f"{pooling}: accuracy {cnn.accuracy(x[1400:], y[1400:]):.3f}")
