"""Measure the peak memory of all `compare` processes on a 1,000,000 x 100 table: python benchmarks/memory.py"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
from pyarrow import csv


def measure_megabytes(process):
    """Return the proportional set size of `process` and its children, in which shared pages count once."""
    total_bytes = 0
    for member_process in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total_bytes += member_process.memory_full_info().pss
    return total_bytes / 1e6


def write_table(path):
    x = np.random.default_rng(0).standard_normal((100, 1_000_000), np.float32)
    csv.write_csv(pyarrow.table({f"x{i}": column for i, column in enumerate(x)} | {"label": x[0] * x[1] > x[2]}), path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_table(Path(directory, "table.csv"))
        command = [sys.executable, "-m", "unalike", "compare", "table.csv", "--methods", "wld-direct", "--seeds", "1"]
        peak_megabytes = 0
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                peak_megabytes = max(peak_megabytes, measure_megabytes(psutil.Process(job.pid)))
                time.sleep(0.2)
    if job.returncode:
        sys.exit(job.returncode)
    print(f"A peak of {peak_megabytes:,.0f} MB.")
