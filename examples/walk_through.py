"""Run inspect, shrink, attach and compare_runs on an MLP for scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import unalike

images, digits = load_digits(return_X_y=True)
splits = train_test_split(images.astype("float32") / 16, digits, test_size=0.25, random_state=0)
x, x_test, y, y_test = map(torch.tensor, splits)


def train_model(seed, regularize=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    if regularize:
        regularize(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for row_indices in torch.randint(len(x), (200, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[row_indices]), y[row_indices]).backward()
        optimizer.step()
    return model.eval()


def is_correct(model):
    return model(x_test).argmax(1) == y_test


print("1. How much of it is redundant, and where?")
model = train_model(0)
print(unalike.inspect(model, (x, y)))

print("\n2. Can I have it without the redundant part?")
result = unalike.shrink(model, x)
print(result)
print(
    f"Test accuracy: {is_correct(model).float().mean():.3f} before, {is_correct(result.model).float().mean():.3f} after"
)

print("\n3. Can I train its units apart?")
regularized_model = train_model(0, unalike.attach)
baseline_rank, regularized_rank = (
    unalike.inspect(network, x, layers="3", estimate=False).table.effective_rank.iloc[0]
    for network in (model, regularized_model)
)
print(f"Effective rank of the last hidden layer: {baseline_rank:.0f} without attach, {regularized_rank:.0f} with it")

print("\n4. Did that help?")
print(unalike.compare_runs(lambda seed, regularize: is_correct(train_model(seed, regularize)), ["wld-blocks"], seeds=3))
