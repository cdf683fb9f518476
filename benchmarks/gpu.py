"""Run the CUDA benchmarks from a clone: PYTHONPATH=src python benchmarks/gpu.py"""

import sys
from functools import partial

import linear_algebra
import timm
import torch
from measure import format_quartiles, print_header, print_row, time_calls, time_once
from penalties import create_penalty_calls
from training import PENALTIES, create_training_step

import unalike
from unalike import functional
from unalike.kernels import cholesky


def measure_gpu_megabytes(call):
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    call()
    return f"{(torch.cuda.max_memory_allocated() - initial_bytes) / 2**20:.0f}"


def benchmark_penalties(kernels, device, shape=(256, 2048)):
    h = torch.randn(shape, device=device).relu().requires_grad_()
    matrix = functional.rbf_similarity(h.detach()) + 1e-3 * torch.eye(shape[1], device=device)
    # Each implementation's factorization and inverse are timed, so that they can be subtracted.
    factorization_quartiles = time_calls(
        lambda: cholesky.compute_logdet(matrix.clone(), True),
        lambda: torch.cholesky_inverse(torch.linalg.cholesky(matrix)),
    )
    for name in ("wld_direct", "wld_logdet"):
        call, baseline_call = create_penalty_calls(name, h)
        quartiles, baseline_quartiles = time_calls(call, baseline_call)
        speedup_without_factorization = (baseline_quartiles[1] - factorization_quartiles[1][1]) / (
            quartiles[1] - factorization_quartiles[0][1]
        )
        ratios = (
            f"{baseline_quartiles[1] / quartiles[1]:.1f}x",
            f"{speedup_without_factorization:.1f}x" if name == "wld_logdet" else "",
        )
        print_row(
            kernels,
            name,
            format_quartiles(quartiles),
            format_quartiles(baseline_quartiles),
            *ratios,
            measure_gpu_megabytes(call),
        )


def benchmark_resnet50(kernels, device, shape=(256, 3, 224, 224)):
    model = timm.create_model("resnet50").to(device, memory_format=torch.channels_last)
    x = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    baseline_quartiles, *regularized_quartiles = time_calls(
        *(create_training_step(model, x, penalty, bf16=True) for penalty in (None, *PENALTIES)), duration_seconds=3
    )
    print_row(
        kernels,
        format_quartiles(baseline_quartiles),
        *(f"{quartiles[1] / baseline_quartiles[1] - 1:+.2%}" for quartiles in regularized_quartiles),
    )


def benchmark_shrink_and_inspect(device, name="resnet50", shape=(512, 3, 224, 224)):
    """Time each call on an untrained model and random images, in seconds and in forward passes over the images."""
    model, batches = timm.create_model(name).to(device).eval(), torch.randn(shape, device=device).split(64)
    with torch.no_grad():
        (forward_quartiles,) = time_calls(lambda: [model(batch) for batch in batches])
    calls = {
        "`inspect`, without the estimate": partial(unalike.inspect, estimate=False),
        "`inspect`": unalike.inspect,
        "`shrink` to half the FLOPs": partial(unalike.shrink, flops=0.5, progress=False),
    }
    for label, call in calls.items():
        elapsed_seconds = time_once(
            partial(call, model, list(batches))
        )  # Its result is on the CPU, so the device has finished.
        print_row(label, f"{elapsed_seconds:.1f}", f"{1e3 * elapsed_seconds / forward_quartiles[1]:.1f}")


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for benchmark, headings in {
        benchmark_penalties: (
            "256 x 2048",
            "unalike, ms",
            "Baseline, ms",
            "Speed-up",
            "Without the factorisation",
            "MB",
        ),
        benchmark_resnet50: ("bf16 ResNet-50 step, ms", *(f"With `{name}`" for name in PENALTIES)),
    }.items():
        print_header("Kernels", *headings)
        for kernels in ("torch", "triton"):
            unalike.use_cuda_kernels(kernels)
            benchmark(kernels, "cuda")
    linear_algebra.main("cuda")
    print_header("ResNet-50, 512 images", "Seconds", "Forward passes")
    benchmark_shrink_and_inspect("cuda")


if __name__ == "__main__":
    main()
