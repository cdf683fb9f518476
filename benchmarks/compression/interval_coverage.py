"""Simulate how often the 95% interval of `shrink` covers the change on fresh rows.

Usage: OMP_NUM_THREADS=1 python benchmarks/compression/interval_coverage.py [--runs-per-cell 24] [--first-seed 100000]

Each run draws calibration rows in one of four arrangements for a small trained MLP with one of four output types, calls
`shrink`, and measures the change on 20,000 fresh rows with code that is independent of the library. Two runs in three
use the default `max_change`, and the third uses `flops`. The exit status is 1 if a group's coverage is below 90%.
"""

import argparse
import itertools
import sys
import time
from functools import cache

import pandas as pd
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import unalike

ARRANGEMENTS = ("sorted", "duplicated", "imbalanced", "small")
OUTPUT_TYPES = ("softmax", "multi-label", "regression", "mixed")
FEATURE_COUNT, CLASS_COUNT, LABEL_COUNT, WIDTH = 12, 6, 4, 96
TARGET_SCALES = torch.tensor([1.0, 30.0, 0.1])
TEACHERS_PER_OUTPUT_TYPE = 3
FRESH_ROW_COUNT = 20_000
MIN_COVERAGE = 0.9


class Teacher(nn.Module):
    """An MLP on Gaussian classes. The type of each output follows from its last operation, or from `kind=`."""

    def __init__(self, output_type):
        super().__init__()
        self.output_type = output_type
        self.body = nn.Sequential(nn.Linear(FEATURE_COUNT, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
        self.class_head = nn.Linear(WIDTH, CLASS_COUNT)
        self.label_head = nn.Linear(WIDTH, LABEL_COUNT)
        self.value_head = nn.Linear(WIDTH, 1 if output_type == "mixed" else len(TARGET_SCALES))
        self.register_buffer("centers", torch.randn(CLASS_COUNT, FEATURE_COUNT))

    def forward(self, rows):
        features = self.body(rows)
        if self.output_type == "softmax":
            return self.class_head(features).softmax(1)
        if self.output_type == "multi-label":
            return self.label_head(features).sigmoid()
        if self.output_type == "regression":
            return self.value_head(features) * TARGET_SCALES
        return self.class_head(features).softmax(1), functional.softplus(self.value_head(features))


def draw_rows(teacher, row_count, is_imbalanced=False):
    """Return rows and their classes. Imbalanced class frequencies fall from 67% to 0.3%."""
    weights = 3.0 ** -torch.arange(CLASS_COUNT) if is_imbalanced else torch.ones(CLASS_COUNT)
    classes = torch.multinomial(weights, row_count, replacement=True)
    return teacher.centers[classes] + torch.randn(row_count, FEATURE_COUNT), classes


@cache
def train_teacher(output_type, seed):
    torch.manual_seed(seed)
    teacher, directions = Teacher(output_type), torch.randn(FEATURE_COUNT, LABEL_COUNT) / FEATURE_COUNT**0.5
    optimizer = torch.optim.Adam(teacher.parameters(), 5e-3)
    for _ in range(150):
        rows, classes = draw_rows(teacher, 128)
        features, projections = teacher.body(rows), rows @ directions
        values = teacher.value_head(features)
        losses = {
            "softmax": functional.cross_entropy(teacher.class_head(features), classes),
            "multi-label": functional.binary_cross_entropy_with_logits(
                teacher.label_head(features), (projections > 0.5).float()
            ),
            "regression": functional.mse_loss(values, projections[:, : values.shape[1]].sin()),
        }
        optimizer.zero_grad()
        (losses["softmax"] + losses["regression"] if output_type == "mixed" else losses[output_type]).backward()
        optimizer.step()
    return teacher.eval().requires_grad_(False)


def draw_calibration_data(teacher, arrangement, run_index):
    if arrangement == "sorted":  # One run in four has more rows than `shrink` keeps.
        rows, classes = draw_rows(teacher, (300, 600, 1500, 10_000)[run_index % 4])
        return DataLoader(TensorDataset(rows[classes.argsort()]), batch_size=256)
    if arrangement == "duplicated":  # Each row occurs 1 to 12 times, in half of the runs with noise.
        rows, _ = draw_rows(teacher, (60, 100, 200)[run_index // 2 % 3])
        rows = rows.repeat_interleave(torch.randint(1, 13, (len(rows),)), 0)
        return (rows + (0, 0.01)[run_index % 2] * torch.randn_like(rows))[torch.randperm(len(rows))]
    if arrangement == "imbalanced":
        return draw_rows(teacher, (150, 300, 600, 1500)[run_index % 4], is_imbalanced=True)[0]
    return draw_rows(teacher, (32, 48, 64, 100)[run_index % 4])[0]


def measure_change(output_type, expected, actual):
    """Return the change as docs/guides/shrink.md defines it."""
    if output_type == "mixed":
        return max(map(measure_change, ("softmax", "regression"), expected, actual))
    differences = (expected - actual).abs().double()
    if output_type == "softmax":
        return float(differences.sum(1).mean() / 2)
    if output_type == "multi-label":
        return float(max(differences.mean(0).max(), differences.sum() / (2 * expected.sum())))
    return float((differences.square().mean(0) / expected.var(0)).max())


def simulate_run(arrangement, output_type, run_index, first_seed, seed):
    teacher = train_teacher(output_type, first_seed + run_index // 4 % TEACHERS_PER_OUTPUT_TYPE)
    torch.manual_seed(seed)
    data = draw_calibration_data(teacher, arrangement, run_index)
    result = unalike.shrink(
        teacher,
        data,
        flops=0.3 if run_index % 3 == 2 else None,
        kind={"regression": "values", "multi-label": "multi_label"}.get(output_type),
        seed=seed,
        progress=False,
    )
    fresh_rows, _ = draw_rows(teacher, FRESH_ROW_COUNT, is_imbalanced=arrangement == "imbalanced")
    with torch.no_grad():
        fresh_change = measure_change(output_type, teacher(fresh_rows), result.model(fresh_rows))
    lower_bound, upper_bound = result.interval
    is_pruned = result.flops_kept < 1
    return {
        "arrangement": arrangement,
        "output_type": output_type,
        "is_pruned": is_pruned,
        # An unpruned copy is trivially covered, so it is not counted.
        "is_covered": float(lower_bound <= fresh_change <= upper_bound) if is_pruned else None,
        "is_understated": float(fresh_change > upper_bound) if is_pruned else None,
        "upper_ratio": upper_bound / result.change if is_pruned else None,
        "test_exceeds_limit": None if result.limit is None else float(result.change > result.limit),
        "fresh_exceeds_limit": None if result.limit is None else float(fresh_change > result.limit),
        "flops_kept": None if result.limit is None else result.flops_kept,
    }


def summarize_runs(runs):
    """Return one row for each arrangement, for each output type and for all runs."""
    groups = pd.concat([runs.assign(group=group) for group in (runs.arrangement, runs.output_type, "all")])
    return groups.groupby("group", sort=False).agg(
        pruned_runs=("is_pruned", "sum"),
        coverage=("is_covered", "mean"),
        understated=("is_understated", "mean"),
        median_upper_ratio=("upper_ratio", "median"),
        test_exceeds_limit=("test_exceeds_limit", "mean"),
        fresh_exceeds_limit=("fresh_exceeds_limit", "mean"),
        flops_kept=("flops_kept", "mean"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs-per-cell", type=int, default=24)
    parser.add_argument("--first-seed", type=int, default=100_000)
    arguments = parser.parse_args()
    cells = itertools.product(ARRANGEMENTS, OUTPUT_TYPES, range(arguments.runs_per_cell))
    runs = [simulate_run(*cell, arguments.first_seed, seed) for seed, cell in enumerate(cells, arguments.first_seed)]
    table = summarize_runs(pd.DataFrame(runs))
    print(table.to_string(float_format="{:.3f}".format))
    print(f"{len(runs)} runs in {time.process_time():.0f} CPU seconds.")
    return int(table.coverage.min() < MIN_COVERAGE)


if __name__ == "__main__":
    sys.exit(main())
