"""Tune and run the jobs of an experiment, resuming from a journal."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain, groupby, islice
from os import PathLike
from typing import Any

import joblib
import numpy as np
import torch

from unalike.jobs.journal import Journal, ProgressCallback, TaskRecord
from unalike.jobs.tuning import FIRST_FINAL_SEED, Tuner
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Design, Experiment, Measurements
from unalike.reproductions.jobs import ExperimentContext, Job

_SMOKE_SEED_COUNT = 2
_MAX_SMOKE_METHOD_COUNT = 20
#: A (setting, method) pair.
_JobKey = tuple[str, str]
#: A (job, seed) pair.
_Task = tuple[Job, int]


def _run_task_group(context: ExperimentContext, tasks: Sequence[_Task]) -> list[TaskRecord]:
    """Run `tasks`, which are the seeds of one job that train together, and delete their checkpoints afterwards."""
    group_id = sha256(repr(tasks).encode()).hexdigest()[:32]
    checkpoint_directory = context.checkpoint_prefix
    group_context = replace(context, checkpoint_prefix=checkpoint_directory and checkpoint_directory / group_id)
    get_time = time.process_time if context.device == "cpu" else time.monotonic
    start_time = get_time()
    # The gradient of the determinant as printed is denormal, which is 100 times slower on a CPU. The warnings about
    # the printed formulas are expected.
    torch.set_flush_denormal(True)
    try:
        with warnings.catch_warnings(action="ignore"):
            metrics_per_seed = tasks[0][0].run_seeds(group_context, [seed for _, seed in tasks])
    finally:
        torch.set_flush_denormal(False)
    for path in checkpoint_directory.glob(f"{group_id}.*.pt") if checkpoint_directory else ():
        path.unlink()
    timing = {"seconds": (get_time() - start_time) / len(tasks)}
    return [{name: np.asarray(value) for name, value in (metrics | timing).items()} for metrics in metrics_per_seed]


def _find_best_index(records: list[TaskRecord]) -> int:
    """Return the index of the record with the highest validation score. The last record wins a tie."""
    scores = np.nan_to_num([record["validation"] for record in records], nan=-np.inf)
    return int(np.flatnonzero(scores == scores.max())[-1])


def _summarize_datasets(design: Design, context: ExperimentContext) -> dict[DatasetSpec, tuple[str, Any]]:
    """Load every dataset of `design` before any training, and return the description and fingerprint of each."""
    summaries = {}
    for spec in design.list_datasets():
        splits = context.get_splits(spec)
        sizes = {"training": len(splits.train.y), "validation": len(splits.validation.y), "test": len(splits.test.y)}
        size_text = ", ".join(f"{size:,} {split_name}" for split_name, size in sizes.items() if size)
        summaries[spec] = f"{spec.name}: {size_text} rows of {splits.origin}", joblib.hash(splits, coerce_mmap=True)
    return summaries


def _add_records(measurements: Measurements, key: _JobKey, job: Job, records: list[TaskRecord]) -> None:
    """Add `records` to `measurements`. NaN fills the scores and the ends of curves that a diverged run lacks."""
    setting, method = key
    measurements.jobs.setdefault(setting, {})[method] = job
    for metric in dict.fromkeys(chain(job.expected_metrics, *records)):
        if metric in ("validation", "seconds"):
            continue
        if arrays := [record[metric] for record in records if np.ndim(record.get(metric, 0))]:
            max_length = max(map(len, arrays))
            measurements.arrays.setdefault(setting, {}).setdefault(method, {})[metric] = [
                array if len(array) == max_length else np.append(array, [math.nan] * (max_length - len(array)))
                for array in arrays
            ]
        else:
            scores = [float(record.get(metric, math.nan)) for record in records]
            measurements.scores.setdefault(setting, {}).setdefault(method, {})[metric] = scores


def _select_jobs(
    experiment: Experiment, design: Design, is_smoke_test: bool
) -> tuple[dict[_JobKey, Sequence[Job]], dict[_JobKey, Job]]:
    """Return the candidates whose results are reported, and the jobs that only run once to test their network.

    The second dictionary is empty unless `is_smoke_test`. It has one job for each setting outside `smoke_settings`.
    """
    candidates = design.get_candidates()
    if not is_smoke_test:
        return candidates, {}
    smoke_settings = experiment.smoke_settings or list(design.jobs)[:1]
    reported_candidates: dict[_JobKey, Sequence[Job]] = {}
    unreported_jobs = {}
    for setting, jobs_by_method in design.jobs.items():
        keys = [(setting, method) for method in islice(jobs_by_method, _MAX_SMOKE_METHOD_COUNT)]
        if setting in smoke_settings:
            reported_candidates |= {key: candidates[key][:1] for key in keys}
        else:
            unreported_jobs[keys[0]] = candidates[keys[0]][0]
    # One method keeps two candidates, so that the smoke test covers tuning.
    tuned_keys = [key for key in reported_candidates if len(candidates[key]) > 1][:1]
    return reported_candidates | {key: candidates[key][:2] for key in tuned_keys}, unreported_jobs


def run_experiment(
    experiment: Experiment,
    scale: str,
    context: ExperimentContext,
    n_jobs: int = 1,
    output_directory: PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
) -> tuple[Measurements, dict[str, Any]]:
    """Select each method's hyperparameters on the tuning seed, and run the selected jobs on the final seeds.

    Args:
        experiment: The experiment to run.
        scale: "smoke", "cpu" or "paper".
        context: The data source and device.
        n_jobs: The number of worker processes.
        output_directory: The directory that keeps finished runs and checkpoints for resuming, or None.
        progress: The callback that is notified of finished runs, or None.

    Returns:
        The measurements, and the run's metadata under its keys in results.json.
    """
    design = experiment.get_design(scale)
    seed_count = context.clamp_count(design.seed_count, _SMOKE_SEED_COUNT)
    candidates, unreported_jobs = _select_jobs(experiment, design, context.is_smoke_test)
    tuning_candidates = {key: jobs for key, jobs in candidates.items() if len(jobs) > 1}
    dataset_summaries = _summarize_datasets(design, context)
    device_type = torch.device(context.device).type
    dataset_fingerprints = [fingerprint for _, fingerprint in dataset_summaries.values()]
    dependencies = dataset_fingerprints, context.is_smoke_test, context.bf16, device_type
    task_count = sum(map(len, tuning_candidates.values())) + seed_count * len(candidates) + len(unreported_jobs)
    journal = Journal(output_directory, dependencies, n_jobs, progress, task_count)
    context = replace(context, checkpoint_prefix=journal.directory)
    run_seconds: list[float] = []

    def run_trials(trials: list[tuple[_JobKey, Job, int]]) -> list[TaskRecord]:
        task_groups = []
        for (_, job), job_trials in groupby(trials, key=lambda trial: trial[:2]):
            tasks = [(job, seed) for *_, seed in job_trials]
            task_groups += [tasks] if job.is_stacked else [[task] for task in tasks]
        records = journal.run_groups(_run_task_group, task_groups, lambda _: context)
        run_seconds.extend(float(record["seconds"]) for record in records)
        return records

    run_trials([(key, job, FIRST_FINAL_SEED) for key, job in unreported_jobs.items()])
    tuner = Tuner(run_trials, _find_best_index)
    tuned_jobs = tuner.select_settings(tuning_candidates)
    final_jobs = {key: tuned_jobs.get(key, jobs[0]) for key, jobs in candidates.items()}
    measurements = Measurements()
    for key, records in tuner.run_final_seeds(final_jobs, seed_count).items():
        _add_records(measurements, key, final_jobs[key], records)
    experiment.derive_scores(measurements)
    return measurements, {
        "seeds": seed_count,
        "device": device_type,
        "bf16": context.bf16,
        "minutes": round(sum(run_seconds) / 60, 1),
        "data": list(dict.fromkeys(description for description, _ in dataset_summaries.values())),
        "chosen": [
            f"{setting}, {method}: {job.describe_hyperparameters()}" for (setting, method), job in tuned_jobs.items()
        ],
    }
