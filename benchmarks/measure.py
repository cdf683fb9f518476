"""Time and memory measurements, applied identically to unalike and to its baselines."""

import platform
import re
import time
from pathlib import Path
from statistics import quantiles

import torch


def time_calls(*calls, duration_seconds=1.0, warmup_count=2):
    """Return each call's quartiles in milliseconds. The calls are interleaved, so that drift affects them equally.

    A call that takes over two seconds is timed once.
    """
    milliseconds_by_call = [[] for _ in calls]
    for call in calls * warmup_count:
        call()
    for _ in range(3):
        for call, milliseconds in zip(calls, milliseconds_by_call, strict=True):
            if milliseconds and milliseconds[-1] > 2000:
                continue
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            deadline = time.perf_counter() + duration_seconds / 3
            while (start := time.perf_counter()) < deadline:
                call()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                milliseconds.append(1e3 * (time.perf_counter() - start))
    return [
        quantiles(milliseconds, method="inclusive") if milliseconds[1:] else milliseconds * 3
        for milliseconds in milliseconds_by_call
    ]


def time_once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _read_status_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_peak_megabytes(call, warmup_count=0):
    """Return the peak increase in resident memory during `call`, in MB. This requires Linux and glibc."""
    import ctypes

    for _ in range(warmup_count):
        call()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Memory that earlier calls freed would otherwise hide the increase.
    Path("/proc/self/clear_refs").write_text("5")
    initial_megabytes = _read_status_megabytes("VmRSS")
    call()
    return _read_status_megabytes("VmHWM") - initial_megabytes


def format_quartiles(quartiles):
    first_quartile, median, third_quartile = (float(f"{value:.3g}") for value in quartiles)
    return f"{median:g}" if first_quartile == third_quartile else f"{median:g} ({first_quartile:g}-{third_quartile:g})"


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = processor[1] if processor else platform.machine()
    instruction_set = torch.backends.cpu.get_cpu_capability()
    return f"{name} with {instruction_set}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_speedup(name, baseline_name, quartiles, baseline_quartiles):
    """Print a table row that compares `quartiles` with `baseline_quartiles`."""
    print_row(
        name,
        format_quartiles(quartiles),
        baseline_name,
        format_quartiles(baseline_quartiles),
        f"{baseline_quartiles[1] / quartiles[1]:.1f}x",
    )


def compare_speed(name, baseline_name, call, baseline_call):
    """Time `call` and `baseline_call`, and print their table row."""
    print_speedup(name, baseline_name, *time_calls(call, baseline_call, warmup_count=1))
