"""Time the penalties on 256 x 384 features, with ten times the rows or units, on one thread and under contention.

python benchmarks/scaling.py
"""

import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from measure import measure_peak_megabytes, print_header, print_row, time_calls
from penalties import run_forward_backward

from unalike import functional


@contextmanager
def occupy_one_core():
    """Keep one core busy from another thread within the block."""
    stop_event, values = threading.Event(), np.random.default_rng(0).random(10**6)

    def sort_until_stopped():
        while not stop_event.is_set():
            np.sort(values)

    (thread := threading.Thread(target=sort_until_stopped)).start()
    yield
    stop_event.set()
    thread.join()


def measure_cost(name, row_count, unit_count):
    call = partial(
        run_forward_backward, getattr(functional, name), torch.randn(row_count, unit_count).relu().requires_grad_()
    )
    return time_calls(call, duration_seconds=0.5, warmup_count=1)[0][1], measure_peak_megabytes(call)


def main():
    print_header(
        "Penalty",
        "256 x 384: ms, MB",
        "Ten times the rows",
        "Ten times the units",
        "One thread",
        "Beside a busy thread",
    )
    for name in ("wld_blocks", "wld_direct", "wld_logdet", "decov"):
        base_cost, *scaled_costs = (measure_cost(name, *shape) for shape in ((256, 384), (2560, 384), (256, 3840)))
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        single_thread_milliseconds = measure_cost(name, 256, 384)[0]
        torch.set_num_threads(thread_count)
        with occupy_one_core():
            contended_milliseconds = measure_cost(name, 256, 384)[0]
        scaling_cells = (
            f"{milliseconds / base_cost[0]:.0f}x the time, {megabytes:.0f} MB"
            for milliseconds, megabytes in scaled_costs
        )
        print_row(
            f"`{name}`",
            f"{base_cost[0]:.2g}, {base_cost[1]:.0f}",
            *scaling_cells,
            f"{single_thread_milliseconds / base_cost[0]:.1f}x",
            f"{contended_milliseconds / base_cost[0]:.1f}x",
        )


if __name__ == "__main__":
    main()
