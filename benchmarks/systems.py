"""Time the papers' layers, systems and bounds against baselines: python benchmarks/systems.py"""

import warnings

import energy
import numpy as np
import torch
from measure import compare_speed, print_header
from sklearn.metrics import mutual_info_score

from unalike.generalization import balanced_masks, class_bounds
from unalike.nn import BagOfFeatures
from unalike.penalties import LDM, LDMCritics


def pool_by_broadcasting(layer, x):
    positions = x.flatten(2).transpose(1, 2)
    distances = (positions[:, :, None] - layer.codebook).norm(dim=3)
    return (-distances / layer.scales).softmax(2).mean(1) * layer.total


def benchmark_pooling(shape, codeword_count):
    layer, x = BagOfFeatures(shape[1], codeword_count), torch.randn(shape).relu().requires_grad_()
    compare_speed(
        f"Bag of Features, {' x '.join(map(str, shape))}, {codeword_count} codewords",
        "Broadcasting",
        lambda: layer(x).square().sum().backward(),
        lambda: pool_by_broadcasting(layer, x).square().sum().backward(),
    )


def benchmark_ldm(row_count, unit_count, class_count):
    h, labels = torch.randn(row_count, unit_count).relu().requires_grad_(), torch.randint(class_count, (row_count,))
    gaussian, critics = LDM(), LDMCritics(class_count)
    name = f"Gaussian LDM, {row_count} x {unit_count}, {class_count} classes"
    compare_speed(name, "The critics", lambda: gaussian(h, labels).backward(), lambda: critics(h, labels).backward())


def compute_information_with_sklearn(predictions, labels, masks):
    """Compute the three mutual information terms of each pair, without the permutation null."""
    for i in range(len(labels)):
        losses = 1 * (predictions[:, i] != labels[i])
        for label in set(labels[i]):
            mutual_info_score(losses @ ((labels[i] == label) * [1, -1]), masks[:, i])
        mutual_info_score(losses @ [2, 1], masks[:, i])
        mutual_info_score(predictions[:, i] @ [1000, 1], masks[:, i])


def benchmark_bounds(run_count, pair_count, class_count):
    rng = np.random.default_rng(0)
    labels, masks = rng.integers(class_count, size=(pair_count, 2)), balanced_masks(run_count, pair_count)
    predictions = np.where(
        rng.random((run_count, pair_count, 2)) < 0.7, labels, rng.integers(class_count, size=(run_count, pair_count, 2))
    )
    compare_speed(
        f"`class_bounds`, {run_count} runs, {pair_count:,} pairs, {class_count} classes",
        "scikit-learn, in a loop",
        lambda: class_bounds(predictions, labels, masks),
        lambda: compute_information_with_sklearn(predictions, labels, masks),
    )


def main():
    warnings.simplefilter("ignore")  # The critics saturate on these widths.
    torch.manual_seed(0)
    print_header("Call", "unalike, ms", "Baseline", "Baseline, ms", "Speed-up")
    benchmark_pooling((32, 32, 7, 7), 32)
    benchmark_pooling((128, 64, 8, 8), 64)
    benchmark_ldm(128, 64, 10)
    benchmark_ldm(128, 512, 100)
    energy.benchmark_energy_models()
    benchmark_bounds(30, 150, 10)
    benchmark_bounds(40, 1500, 100)


if __name__ == "__main__":
    main()
