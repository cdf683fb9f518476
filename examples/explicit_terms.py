"""Add penalties to the loss with absolute weights, as the papers do, on a CNN with Bag-of-Features pooling."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import unalike
from unalike import functional

x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
x = x.float().view(-1, 1, 8, 8) / 16

torch.manual_seed(0)
pool = unalike.nn.BagOfFeatures(channels=16, codewords=32, quadrants=True)
model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), pool, nn.BatchNorm1d(pool.out_features), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(150):
    row_indices = torch.randint(1400, (64,))
    with unalike.capture(model, ["1", "3"]) as features:
        loss = nn.functional.cross_entropy(model(x[row_indices]), y[row_indices])
    # The feature map has one row per position, so the labels are repeated to match.
    loss = loss + 1e-2 * functional.ldm(features["1"], features.labels("1", y[row_indices]))
    loss = loss + functional.wld_loss(features["3"], "logdet")
    loss = loss + 1e-4 * pool.penalty()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"accuracy {(model.eval()(x[1400:]).argmax(1) == y[1400:]).float().mean():.3f}")
