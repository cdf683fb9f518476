"""Run tasks in parallel and store each task's record on disk, so that an interrupted job can resume."""

import io
import threading
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import scipy
import sklearn
import torch
from threadpoolctl import threadpool_limits

from unalike.arrays import Array
from unalike.jobs.files import write_atomically
from unalike.jobs.fingerprints import compute_fingerprint, hash_package_source
from unalike.jobs.output_directories import (
    JOURNAL_DIRECTORY_NAME,
    DirectoryPath,
    OutputDirectory,
    create_writable_directory,
)

TaskRecord = dict[str, Array]
ProgressCallback = Callable[[int, int], None]

# RNG states and thread counts are process-wide, and a Dask worker may run several threads in one process.
_PROCESS_LOCK = threading.RLock()


def _run_exclusively(
    group_index: int, single_threaded: bool, function: Callable[..., list[TaskRecord]], *args: Any
) -> tuple[int, list[TaskRecord]]:
    """Call `function` while no other task runs in this process, and return `group_index` with its records."""
    with _PROCESS_LOCK:
        if not single_threaded:
            return group_index, function(*args)
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with threadpool_limits(1):
                return group_index, function(*args)
        finally:
            torch.set_num_threads(previous_thread_count)


def _run_single_task(
    function: Callable[[Any, Any], TaskRecord], shared_input: Any, group: Sequence[Any]
) -> list[TaskRecord]:
    return [function(shared_input, group[0])]


class Journal:
    """A task runner that caches finished tasks under a fingerprint of their dependencies.

    Args:
        output_directory: The directory for the cache, or None to disable caching. An `OutputDirectory` deletes the
            cache when it publishes the result.
        dependencies: The data, the settings and the user's code. A change to them, to unalike or to the numerical
            libraries starts a separate journal.
        n_jobs: joblib's worker count. `joblib.parallel_config` selects the backend.
        progress: A callback that receives the number of finished tasks and `task_count`.
        task_count: The total number of tasks that will be run.
        single_threaded: Whether each task uses one thread, which makes results bit-identical across backends.
    """

    def __init__(
        self,
        output_directory: DirectoryPath | None,
        dependencies: Any,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        task_count: int,
        single_threaded: bool = True,
    ) -> None:
        self.directory = None
        if output_directory is not None:
            fingerprint = compute_fingerprint(hash_package_source(), np, scipy, sklearn, torch, dependencies)
            self.directory = Path(output_directory).absolute() / JOURNAL_DIRECTORY_NAME / fingerprint
            create_writable_directory(self.directory)
            if isinstance(output_directory, OutputDirectory):
                output_directory.journal_directories.append(self.directory)
        self.n_jobs, self.progress, self.task_count = n_jobs, progress, task_count
        self.single_threaded, self.finished_count = single_threaded, 0

    def _get_record_path(self, task: object) -> Path | None:
        return self.directory and self.directory / f"{sha256(repr(task).encode()).hexdigest()[:32]}.npz"

    def _update_progress(self, increment: int) -> None:
        self.finished_count += increment
        if self.progress is not None:
            self.progress(self.finished_count, self.task_count)

    def run_tasks(
        self, function: Callable[[Any, Any], TaskRecord], tasks: Sequence[Any], get_shared_input: Callable[[Any], Any]
    ) -> list[TaskRecord]:
        """Return `function(get_shared_input(task), task)` for each task, in order. Each task needs a unique repr."""
        groups = [[task] for task in tasks]
        return self.run_groups(partial(_run_single_task, function), groups, lambda group: get_shared_input(group[0]))

    def _load_records(self, group: Sequence[Any]) -> list[TaskRecord] | None:
        records = []
        for task in group:
            if (path := self._get_record_path(task)) is None or not path.exists():
                return None
            with np.load(path, allow_pickle=False) as archive:
                records.append(dict(archive))
        return records

    def run_groups(
        self,
        function: Callable[[Any, Any], list[TaskRecord]],
        groups: Sequence[Sequence[Any]],
        get_shared_input: Callable[[Any], Any],
    ) -> list[TaskRecord]:
        """Call `function` once for each group of tasks, and return all records. A partly cached group is rerun."""
        records_by_group = {
            index: records for index, group in enumerate(groups) if (records := self._load_records(group))
        }
        self._update_progress(sum(map(len, records_by_group.values())))
        calls = [
            joblib.delayed(_run_exclusively)(index, self.single_threaded, function, get_shared_input(group), group)
            for index, group in enumerate(groups)
            if index not in records_by_group
        ]
        for index, records in joblib.Parallel(self.n_jobs, return_as="generator_unordered", batch_size=1)(calls):
            for task, record in zip(groups[index], records, strict=True):
                if (path := self._get_record_path(task)) is not None:
                    buffer = io.BytesIO()
                    np.savez(buffer, allow_pickle=False, **record)
                    write_atomically(path, buffer.getvalue())
            records_by_group[index] = records
            self._update_progress(len(records))
        return [record for index in range(len(groups)) for record in records_by_group[index]]
