"""Time each penalty's forward and backward pass against a baseline: python benchmarks/penalties.py [ROWSxUNITS ...]"""

import sys
from functools import partial

import baselines
import torch
from measure import print_header, print_row, time_calls

from unalike import functional

SHAPES = ["32x16", "100x700", "4096x512", "256x2048"]
PENALTY_NAMES = ["wld_direct", "wld_logdet", "wld_det", "decov", "vcreg"]


def run_forward_backward(penalty, h):
    h.grad = None
    penalty(h).backward()


def create_penalty_calls(name, h):
    """Return the forward and backward pass of the penalty `name` in unalike and in the baseline."""
    implementations = getattr(functional, name), getattr(baselines, f"compute_{name}")
    return [partial(run_forward_backward, penalty, h) for penalty in implementations]


def measure_penalty(name, shape):
    h = torch.randn(*map(int, shape.split("x"))).relu().requires_grad_()
    calls = create_penalty_calls(name, h)
    (_, milliseconds, _), (_, baseline_milliseconds, _) = time_calls(*calls, duration_seconds=0.6, warmup_count=1)
    return f"{milliseconds:.3g} ms, {baseline_milliseconds / milliseconds:.1f}x"


def main():
    torch._dynamo.config.recompile_limit = 100
    torch.manual_seed(0)
    shapes = sys.argv[1:] or SHAPES
    print_header("Rows x units", *(shape.replace("x", " x ") for shape in shapes))
    for name in PENALTY_NAMES:
        print_row(f"`{name}`", *(measure_penalty(name, shape) for shape in shapes))


if __name__ == "__main__":
    main()
