"""Measure the table of docs/results/compression.md.

    python benchmarks/compression/run.py DATA IMAGENET [--tasks ...] [--stages ...]

DATA contains flowers/ and text/, and IMAGENET the photographs of EliSchwartz/imagenet-sample-images. Each finished
stage is stored in --out and is not rerun. Times are CPU times, so set OMP_NUM_THREADS=1.
"""

import argparse
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import peers
import psutil
import torch
from tasks import TASKS, compute_logits

import unalike
from unalike.batching.iteration import iter_batches
from unalike.compression.profiling import compare_latencies


class StageProfiler:
    """A replacement for the progress bar that records each stage's CPU seconds and peak memory increase in GB."""

    def __init__(self):
        self.seconds, self.memory = Counter(), Counter()
        self.stage, self.stage_start = "Reading", time.process_time()

    def report_progress(self, stage, *_):
        now = time.process_time()
        self.seconds[self.stage] += now - self.stage_start
        self.stage, self.stage_start = stage.split()[0], now

    @contextmanager
    def profile_stages(self, _):
        process, stop_event = psutil.Process(), threading.Event()
        initial_bytes = process.memory_info().rss

        def sample_memory():
            while not stop_event.wait(0.05):
                self.memory[self.stage] = max(
                    self.memory[self.stage], (process.memory_info().rss - initial_bytes) / 1e9
                )

        threading.Thread(target=sample_memory, daemon=True).start()
        yield self.report_progress
        self.report_progress("Done")
        stop_event.set()


def estimate_forward_seconds(task):
    """Return the CPU time of a forward pass over the calibration data, extrapolated from a fifth of it."""
    timed_batches = task.calibration_batches[2::5]
    with torch.no_grad():
        compute_logits(task.model, timed_batches[0])
        start = time.process_time()
        for batch in timed_batches:
            compute_logits(task.model, batch)

    def count_elements(batches):
        return sum((batch["input_ids"] if isinstance(batch, dict) else batch).numel() for batch in batches)

    return (time.process_time() - start) * count_elements(task.calibration_batches) / count_elements(timed_batches)


def run_shrink(task, model_directory):
    forward_seconds, profiler = estimate_forward_seconds(task), StageProfiler()
    with patch("unalike.compression.api.show_progress", profiler.profile_stages):
        result = unalike.shrink(task.model, task.calibration_batches, flops=task.flops)
    seconds = profiler.seconds.total()
    print(result, flush=True)
    result.save(model_directory, overwrite=True)
    return {
        "score": task.score(result.model),
        "flops": result.flops_kept,
        "change": result.change,
        "pass_seconds": forward_seconds,
        "passes": seconds / forward_seconds,
        "passes_without_distillation": (seconds - profiler.seconds["Distilling"]) / forward_seconds,
        "memory": max(profiler.memory.values()),
        "stages": {
            stage: [round(stage_seconds), round(profiler.memory[stage], 2)]
            for stage, stage_seconds in profiler.seconds.items()
        },
    }


def measure_speedup(task, model_directory):
    student = unalike.load(model_directory, model=task.model).network
    batch = next(iter_batches([task.test_batches[len(task.test_batches) // 2]], task.model, 1))
    with patch("unalike.compression.profiling.perf_counter", time.process_time):
        timed_batch = batch.select_samples(range(max(1, batch.size // 4)))
        teacher_latency, student_latency = compare_latencies(task.model, student, timed_batch).medians
    return {"speedup": teacher_latency / student_latency, "threads": torch.get_num_threads()}


STAGES = {
    "shrink": run_shrink,
    "original": lambda task, _: {"score": task.score(task.model)},
    "torch-pruning": lambda task, _: peers.evaluate_torch_pruning(task),
    "fewer-blocks": lambda task, _: peers.evaluate_depth_truncation(task) if task.blocks else {},
    "latency": measure_speedup,
}


def print_table(output_directory):
    print("| Task | FLOPs kept | Original | shrink | Faster | Torch-Pruning | Fewer blocks | Passes | Memory, GB |")
    print("|---" * 9 + "|")
    for name in TASKS:
        paths = {stage: output_directory / f"{name}.{stage}.json" for stage in STAGES}
        if not all(path.exists() for path in paths.values()):
            continue
        shrink_result, teacher_result, torch_pruning_result, truncation_result, latency_result = (
            json.loads(path.read_text()) for path in paths.values()
        )
        peer_cells = [
            "{score:,.1f} ({setting}, {flops:.2f})".format(**peer) if peer else ""
            for peer in (torch_pruning_result, truncation_result)
        ]
        cells = [
            name,
            f"{shrink_result['flops']:.2f}",
            f"{teacher_result['score']:.1f}",
            f"{shrink_result['score']:.1f}",
        ]
        cells += [
            f"{latency_result['speedup']:.1f}x",
            *peer_cells,
            "{passes_without_distillation:.1f} / {passes:.1f}".format(**shrink_result),
        ]
        print("| " + " | ".join([*cells, f"{shrink_result['memory']:.1f}"]) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("imagenet", type=Path)
    parser.add_argument("--out", type=Path, default=Path("unalike-shrunk-benchmark"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    options = parser.parse_args()
    options.out.mkdir(exist_ok=True)
    for name in options.tasks:
        pending_stages = [stage for stage in options.stages if not (options.out / f"{name}.{stage}.json").exists()]
        task = TASKS[name](options) if pending_stages else None
        for stage in pending_stages:
            measurements = STAGES[stage](task, options.out / name)
            print(name, stage, measurements, flush=True)
            (options.out / f"{name}.{stage}.json").write_text(json.dumps(measurements))
    print_table(options.out)


if __name__ == "__main__":
    main()
