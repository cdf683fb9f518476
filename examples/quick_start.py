"""Use `attach` in a plain training loop, and print the features' effective rank with and without it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import unalike
from unalike.diagnostics.redundancy import effective_rank

x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
x = x.float() / 16

for is_regularized in (False, True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if is_regularized:
        unalike.attach(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(200):
        row_indices = torch.randint(1400, (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[row_indices]), y[row_indices]).backward()
        optimizer.step()

    with torch.no_grad(), unalike.capture(model.eval(), "1") as features:
        accuracy = (model(x[1400:]).argmax(1) == y[1400:]).float().mean()
    h = features["1"].double()
    print(f"attach={is_regularized}: accuracy {accuracy:.3f}, effective rank {effective_rank(h.T @ h):.1f}")
