"""Time the linear algebra of `shrink`, and the scaling of `inspect` with depth: python benchmarks/linear_algebra.py"""

from functools import partial
from itertools import pairwise
from unittest.mock import patch

import torch
from measure import print_header, print_row, time_calls
from torch import nn

import unalike
from unalike.compression.pruning import reconstruction as reconstruction
from unalike.compression.pruning.elimination import OptimalBrainSurgeonSolver, eliminate_units, list_candidate_widths
from unalike.compression.pruning.moments import Moments

TRAIN_ROW_COUNT, VALIDATION_ROW_COUNT = 4096, 512


def measure_matmul_throughput(dtype, device):
    """Return the throughput of a large matrix product, in FLOPs per millisecond."""
    matrix = torch.randn(2048, 2048, dtype=dtype, device=device)
    return 2 * 2048**3 / time_calls(lambda: matrix @ matrix)[0][1]


def compute_moments(x, y, origin):
    moments = Moments(origin)
    for rows, targets in zip(x.split(1024), y.split(1024), strict=True):
        moments.add_rows(rows, rows.new_ones(len(rows)), targets)
    return moments


def benchmark_layer(input_count, output_count, device="cpu"):
    """Time the three steps for one layer. The FLOP counts are theoretical, and count a symmetric product once."""
    x, weights = (
        torch.randn(TRAIN_ROW_COUNT + VALIDATION_ROW_COUNT, input_count, device=device).relu(),
        torch.randn(output_count, input_count, device=device),
    )
    y = x @ weights.T / input_count**0.5 + torch.randn(len(x), output_count, device=device)
    accumulate_moments = partial(compute_moments, x[:TRAIN_ROW_COUNT], y[:TRAIN_ROW_COUNT], x.mean(0))
    train_moments, validation_moments = (
        accumulate_moments(),
        compute_moments(x[TRAIN_ROW_COUNT:], y[TRAIN_ROW_COUNT:], x.mean(0)),
    )
    widths = list_candidate_widths(input_count, 8)

    def rank_units():
        eliminate_units(
            [
                OptimalBrainSurgeonSolver(
                    train_moments.get_gram_matrix()[:-1, :-1].clone(), weights, x[TRAIN_ROW_COUNT:], 0.01, input_count
                )
            ],
            widths,
        )

    def reconstruct_weights():
        reconstruction._solve_weight_update(train_moments, validation_moments, x.new_ones(output_count), False)

    with patch.object(
        reconstruction, "compute_damped_cholesky", wraps=reconstruction.compute_damped_cholesky
    ) as cholesky_spy:
        reconstruct_weights()
    update_flops = sum(
        (previous_width - next_width) * next_width * (next_width + 2 * output_count)
        for previous_width, next_width in pairwise(widths)
    )
    steps = [
        (accumulate_moments, TRAIN_ROW_COUNT * input_count * (input_count + 2 * output_count), torch.float32),
        (rank_units, input_count**3 + update_flops, torch.float64),
        (
            reconstruct_weights,
            cholesky_spy.call_count * input_count**2 * (input_count / 3 + 4 * output_count),
            torch.float32,
        ),
    ]
    cells = []
    for call, flops, dtype in steps:
        ((_, median, _),) = time_calls(call, warmup_count=1)
        cells.append(f"{median:,.0f} ms, {median * measure_matmul_throughput(dtype, device) / flops:.1f}x")
    print_row(f"{input_count:,} x {output_count:,}", *cells)


class ResidualBlock(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x):
        return x + super().forward(x)


def benchmark_inspect_depth(estimate, device="cpu"):
    x = torch.randn(1024, 32, device=device)
    models = [
        nn.Sequential(*(ResidualBlock(32) for _ in range(block_count)), nn.Linear(32, 10)).to(device)
        for block_count in (12, 120)
    ]
    calls = [partial(unalike.inspect, model, x, estimate=estimate) for model in models]
    calls[0]()
    shallow_seconds, deep_seconds = (quartiles[1] / 1e3 for quartiles in time_calls(*calls, warmup_count=0))
    print_row(
        "With the estimate" if estimate else "Without",
        f"{shallow_seconds:.2g}",
        f"{deep_seconds:.2g}",
        f"{deep_seconds / shallow_seconds:.0f}x",
    )


def main(device="cpu"):
    torch.manual_seed(0)
    print_header("Inputs x outputs", "Covariance", "Elimination, in float64", "Refit")
    for shape in [(768, 768), (3072, 768)]:
        benchmark_layer(*shape, device)
    print_header("`inspect`, 1,024 rows", "12 residual blocks, s", "120 blocks, s", "Growth")
    for estimate in (False, True):
        benchmark_inspect_depth(estimate, device)


if __name__ == "__main__":
    main()
