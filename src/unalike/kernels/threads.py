"""Run a kernel in parallel on `torch.get_num_threads()` threads.

numba's thread pool ignores `torch.set_num_threads` and aborts in a forked worker. A separate pool also competes with
torch's threads, which busy-wait after each operation. Kernels therefore run on torch's OpenMP threads where those are
accessible.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any

import torch

# A shorter chunk of work does not amortize the cost of dispatching it to another thread.
_MIN_CHUNK_SECONDS = 5e-5
_CHUNKS_PER_THREAD = 8
_OpenMPCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_gomp_parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None
_IMPORT_PROCESS_ID = os.getpid()


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of `process_id`. A forked child inherits no threads, so it needs a new pool."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="unalike")


def _run_on_thread_pool(worker: Callable[[], None], thread_count: int) -> None:
    futures = [_get_thread_pool(os.getpid()).submit(worker) for _ in range(thread_count - 1)]
    worker()
    for future in futures:
        if not future.cancel():
            future.result()


def _run_on_openmp(worker: Callable[[], None], thread_count: int) -> None:
    errors: list[BaseException] = []

    def run_worker(_: Any) -> None:
        try:
            worker()
        except BaseException as error:  # ctypes would print the exception and continue.
            errors.append(error)

    _gomp_parallel(_OpenMPCallback(run_worker), None, thread_count, 0)  # type: ignore[misc]
    if errors:
        raise errors[0]


def run_parallel(kernel: Callable[..., None], *args: Any, task_count: int, estimated_seconds: float) -> None:
    """Call `kernel(*args, start, stop)` on chunks that partition `range(task_count)`.

    `estimated_seconds` is the approximate total cost, which determines the number of chunks.
    """
    thread_count = torch.get_num_threads()
    chunk_count = min(task_count, thread_count * _CHUNKS_PER_THREAD, int(estimated_seconds / _MIN_CHUNK_SECONDS))
    if thread_count == 1 or chunk_count < 2:
        kernel(*args, 0, task_count)
        return
    # Chunks are scheduled dynamically, so a descheduled thread delays at most one chunk.
    chunk_counter = count()

    def process_chunks() -> None:
        while (chunk_index := next(chunk_counter)) < chunk_count:
            kernel(*args, task_count * chunk_index // chunk_count, task_count * (chunk_index + 1) // chunk_count)

    # OpenMP deadlocks in a forked child.
    can_use_openmp = _gomp_parallel and os.getpid() == _IMPORT_PROCESS_ID
    (_run_on_openmp if can_use_openmp else _run_on_thread_pool)(process_chunks, thread_count)
