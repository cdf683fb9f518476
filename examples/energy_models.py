"""Train energy-based models for regression, generation and class-incremental learning."""

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits, make_moons
from sklearn.preprocessing import scale
from torch import nn

from unalike import systems


def create_encoder(input_width):
    return nn.Sequential(nn.Linear(input_width, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU())


torch.manual_seed(0)

x, y = load_diabetes(return_X_y=True)
x = scale(x)
regressor = systems.EnergyRegressor(create_encoder(10), features=64, span=(0, 400))
systems.fit(regressor, x[:340], y[:340], penalty="ebm-spread", schedule=systems.Schedule(10, 32))
lower_bounds, upper_bounds = regressor.predict(x[340:], quantiles=(0.05, 0.95)).numpy().T
print(f"90% intervals cover {np.mean((lower_bounds <= y[340:]) & (y[340:] <= upper_bounds)):.2f}")

moons = make_moons(1024, noise=0.05, random_state=0)[0]
generator = systems.EnergyGenerator(create_encoder(2), features=64, shape=[2], span=(-2, 3))
systems.fit(generator, moons, schedule=systems.Schedule(15, 64, 0.02))
print("new rows", generator.sample(3))

x, y = load_digits(return_X_y=True)
tasks = [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
wide_encoder = nn.Sequential(nn.Linear(64, 400), nn.ReLU())  # A narrow encoder forgets earlier tasks.
learner = systems.IncrementalClassifier(wide_encoder, features=400, classes=10, tasks=tasks)
for task in tasks:
    row_indices = np.flatnonzero(np.isin(y[:1400], task))
    systems.fit(learner, x[row_indices] / 16, y[row_indices], schedule=systems.Schedule(8, 32, 1e-3))
print(f"accuracy on all classes {np.mean(learner.predict(x[1400:] / 16).numpy() == y[1400:]):.2f}")
