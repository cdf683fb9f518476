"""The inference cost of a model: FLOPs, parameters, activation memory and latency."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from scipy.special import stdtrit
from torch import nn

from unalike.batching.batch import Batch
from unalike.tracing.flops import count_layer_flops
from unalike.tracing.interceptor import OperationCall, OperationInterceptor, register_output_hook, remove_hooks_on_exit

# Timing needs this many runs of each model, and continues to the target count unless that exceeds the timeout.
_MIN_RUN_COUNT, _TARGET_RUN_COUNT, _TIMEOUT_SECONDS = 3, 8, 5.0
# Timing lasts at least the minimum, and up to the maximum while the interval's bounds differ by more than the ratio.
_MIN_TIMING_SECONDS, _MAX_TIMING_SECONDS, _MAX_INTERVAL_RATIO = 0.3, 1.5, 1.25
# Consecutive runs are correlated, so the interval is computed from this many blocks of runs.
_BLOCK_COUNT = 8


def count_flops(model: nn.Module, batch: Batch) -> int:
    """Return the FLOPs of one forward pass of `model` on `batch`. One multiply-accumulate counts as 2."""
    return sum(count_layer_flops(model, batch).values())


def count_parameters(model: nn.Module) -> int:
    """Return the number of parameter elements in `model`. Tied weights count once."""
    return sum(parameter.numel() for parameter in model.parameters())


def measure_activation_bytes(model: nn.Module, batch: Batch, layer_names: Iterable[str]) -> tuple[int, dict[str, int]]:
    """Return the bytes that a forward pass allocates in total, and the bytes that are live after each named layer."""
    live_storages: WeakValueDictionary[int, Any] = WeakValueDictionary()
    parameter_pointers = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    allocated_bytes, live_bytes_by_layer = 0, {}

    def record_allocations(call: OperationCall) -> None:
        nonlocal allocated_bytes
        for storage in (output.untyped_storage() for output in call.outputs if output.layout == torch.strided):
            if storage.data_ptr() not in live_storages and storage.data_ptr() not in parameter_pointers:
                live_storages[storage.data_ptr()] = storage
                allocated_bytes += storage.nbytes()

    def record_live_bytes(layer_name: str, *_: Any) -> None:
        live_bytes_by_layer[layer_name] = sum(storage.nbytes() for storage in live_storages.values())

    handles = [
        register_output_hook(model.get_submodule(name), partial(record_live_bytes, name)) for name in layer_names
    ]
    with remove_hooks_on_exit(handles), torch.no_grad(), OperationInterceptor(record_allocations):
        batch.run_model(model)
    return allocated_bytes, live_bytes_by_layer


@dataclass(frozen=True)
class LatencyComparison:
    """The latencies of a teacher and a student in seconds. Each pair has the teacher's value first.

    Attributes:
        medians: The median latency of each model. Their ratio is the speedup.
        quartiles: The lower and the upper quartile of each model's latency.
        speedup_interval: The 95% confidence interval of the speedup, under the machine's load during the timing.
        run_count: The number of timed runs of each model.
    """

    medians: tuple[float, float]
    quartiles: tuple[tuple[float, float], tuple[float, float]]
    speedup_interval: tuple[float, float]
    run_count: int


def _summarize_durations(durations: list[tuple[float, float]]) -> LatencyComparison:
    """Return the statistics of `durations`, which has one (teacher, student) pair for each run."""
    lower, medians, upper = np.quantile(durations, [0.25, 0.5, 0.75], axis=0).tolist()
    blocks = np.array_split(np.array(durations), min(_BLOCK_COUNT, len(durations)))
    log_speedups = -np.diff(np.log([np.median(block, axis=0) for block in blocks]))
    margin = float(np.exp(stdtrit(len(blocks) - 1, 0.975) * log_speedups.std(ddof=1) / np.sqrt(len(blocks))))
    speedup = medians[0] / medians[1]
    quartiles = (lower[0], upper[0]), (lower[1], upper[1])
    return LatencyComparison((medians[0], medians[1]), quartiles, (speedup / margin, speedup * margin), len(durations))


def _time_forward_pass(model: nn.Module, batch: Batch) -> float:
    device = next(model.parameters()).device
    start_time = perf_counter()
    batch.run_model(model)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return max(perf_counter() - start_time, 1e-9)


@torch.no_grad()
def compare_latencies(teacher: nn.Module, student: nn.Module, batch: Batch) -> LatencyComparison:
    """Time both models on `batch` after one warm-up run. They alternate, so that a change in load affects both."""
    for model in (teacher, student):
        _time_forward_pass(model, batch)
    durations: list[tuple[float, float]] = []
    start_time, checkpoint_seconds = perf_counter(), _MIN_TIMING_SECONDS
    while True:
        durations.append((_time_forward_pass(teacher, batch), _time_forward_pass(student, batch)))
        elapsed_seconds = perf_counter() - start_time
        required_count = _TARGET_RUN_COUNT if elapsed_seconds < _TIMEOUT_SECONDS else _MIN_RUN_COUNT
        if len(durations) < required_count or elapsed_seconds < checkpoint_seconds:
            continue
        comparison = _summarize_durations(durations)
        lower_bound, upper_bound = comparison.speedup_interval
        if upper_bound <= _MAX_INTERVAL_RATIO * lower_bound or elapsed_seconds >= _MAX_TIMING_SECONDS:
            return comparison
        checkpoint_seconds = min(2 * elapsed_seconds, _MAX_TIMING_SECONDS)
