"""Test whether training with each LDM estimator lowers the held-out LDM.

    python benchmarks/ldm_training.py IMAGES.npz [UNIT_COUNT [ESTIMATOR_PREFIX]]

This trains an MLP for each weight and seed, and measures `ldm_probe` on the test images. Nothing is tuned.
"""

import sys
import warnings

import numpy as np
import torch
from measure import print_header, print_row
from torch import nn

import unalike
from unalike import functional
from unalike.penalties import LDM, LDMCritics
from unalike.seeding import use_seed
from unalike.training.loop import train_model
from unalike.training.schedule import Schedule

SEED_COUNT = 3
WEIGHTS = {"ldm": (0.01, 0.1, 1.0), "ldm-critics": (0.1, 1.0, 10.0), "attach ldm": (0.3,), "attach ldm-critics": (0.3,)}


def train_and_evaluate(data, unit_count, estimator_name, weight, seed):
    (x, y), (x_test, y_test) = data
    class_count = int(y.max()) + 1
    penalty = LDMCritics(class_count, seed=seed) if estimator_name.endswith("critics") else LDM()
    with use_seed(seed):
        body = nn.Sequential(nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, unit_count), nn.ReLU())
        model = nn.Sequential(body, nn.Linear(unit_count, class_count))

    attachment = estimator_name.startswith("attach") and unalike.attach(model, penalty=penalty, strength=weight)

    def compute_loss(row_indices):
        if attachment:
            attachment.feed(labels=y[row_indices])
            return nn.functional.cross_entropy(model(x[row_indices]), y[row_indices])
        h = body(x[row_indices])
        return nn.functional.cross_entropy(model[1](h), y[row_indices]) + (
            weight and weight * penalty(h, y[row_indices])
        )

    train_model(model, compute_loss, np.arange(len(x)), Schedule(max(1, 60_000 // len(x)), 128, 1e-3), seed)
    with torch.no_grad():
        h = body(x_test)
        accuracy = 100 * (model[1](h).argmax(1) == y_test).float().mean()
        return functional.ldm_probe(h, y_test), accuracy, h.any(0).sum(), *getattr(penalty, "terms", {}).values()


def main():
    warnings.simplefilter("ignore")  # The table itself shows whether the critics saturate.
    arrays, unit_count = np.load(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 64
    data = [
        (torch.tensor(arrays[f"x_{split}"]).flatten(1) / 127.5 - 1, torch.tensor(arrays[f"y_{split}"]).long())
        for split in ("train", "test")
    ]
    print_header("Units", "Estimator", "Weight", "Held-out LDM", "Accuracy", "Live units", "Critics' JS terms")
    settings = [
        (estimator_name, weight)
        for estimator_name in WEIGHTS
        for weight in WEIGHTS[estimator_name]
        if estimator_name.startswith("".join(sys.argv[3:]))
    ]
    for estimator_name, weight in [("none", 0), *settings]:
        scores = np.array(
            [
                [float(value) for value in train_and_evaluate(data, unit_count, estimator_name, weight, seed)]
                for seed in range(SEED_COUNT)
            ]
        )
        mean, deviation = scores.mean(0), scores.std(0, ddof=1)
        cells = [f"{mean[0]:.2f} ± {deviation[0]:.2f}", f"{mean[1]:.1f}", f"{mean[2]:.0f}"]
        print_row(unit_count, estimator_name, weight, *cells, " / ".join(f"{term:.2f}" for term in mean[3:]))


if __name__ == "__main__":
    main()
