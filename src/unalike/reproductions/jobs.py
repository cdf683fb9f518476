"""Define the jobs of an experiment, and the context that loads their data and trains their systems."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from unalike.reproductions.datasets import DatasetSpec, DatasetSplits, create_synthetic_splits, load_splits
from unalike.reproductions.methods import NO_PENALTY, Factory, Method
from unalike.seeding import use_seed
from unalike.systems import Schedule, System, fit_together
from unalike.training.loop import History

#: The outputs of one run by name: scalar metrics, and the arrays that the plots need.
RunMetrics = dict[str, Any]

_SMOKE_EPOCH_COUNT = 2


@dataclass(unsafe_hash=True)
class ExperimentContext:
    """The data source, device and checkpoint location with which a job runs.

    Args:
        is_smoke_test: Whether to use synthetic data and shorten all training.
        data_directories: The directories that are searched for datasets.
        device: The device to train on.
        bf16: Whether to train under bfloat16 autocast.
        checkpoint_prefix: The path prefix of this task's checkpoint files, or None for no checkpoints.
    """

    is_smoke_test: bool = False
    data_directories: tuple[Path, ...] = ()
    device: str = "cpu"
    bf16: bool = False
    checkpoint_prefix: Path | None = field(default=None, compare=False)
    _fit_count: int = field(default=0, compare=False)

    def get_splits(self, spec: DatasetSpec) -> DatasetSplits:
        """Return the training, validation and test rows of `spec`, which are synthetic in a smoke test."""
        return create_synthetic_splits(spec) if self.is_smoke_test else load_splits(spec, self.data_directories)

    def clamp_count(self, count: int, smoke_limit: int) -> int:
        """Return `count`, or at most `smoke_limit` in a smoke test."""
        return min(count, smoke_limit) if self.is_smoke_test else count

    def build_model[Model: nn.Module](self, factory: Callable[..., Model], seed: int, *args: Any) -> Model:
        """Return `factory(*args)` on `device`. All methods that use the same `seed` get the same initial weights."""
        with use_seed(seed):
            return factory(*args).to(self.device)

    def fit_systems(
        self,
        systems: Sequence[System],
        training_data: Sequence[Any],
        seeds: Sequence[int],
        schedule: Schedule,
        method: Method = NO_PENALTY,
        **options: Any,
    ) -> list[History]:
        """Train `systems` with `fit_together` on `training_data`, which is [x] or [x, y], passing on `options`."""
        self._fit_count += 1
        if "batches" not in options:
            schedule = replace(schedule, epochs=self.clamp_count(schedule.epochs, _SMOKE_EPOCH_COUNT))
        checkpoint = self.checkpoint_prefix and self.checkpoint_prefix.with_suffix(f".{self._fit_count}.pt")
        options = {"penalty": method.penalty and method.penalty(), "checkpoint": checkpoint} | options
        options |= {"seeds": seeds, "schedule": schedule, "weight": method.weight, "bf16": self.bf16}
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            histories = fit_together(systems, *training_data, **options)
        # Training skips a penalty that is not finite. Such a run has not tested the method, so it counts as diverged.
        if any("was not finite" in str(warning.message) for warning in caught_warnings):
            return [replace(history, diverged=True) for history in histories]
        return histories


class Job:
    """A training and evaluation procedure that is repeated over seeds. Its repr must be unique in an experiment."""

    #: Whether all seeds train as one stacked model.
    is_stacked = False
    #: The metrics that are reported, as NaN, even if no seed returns them.
    expected_metrics: Sequence[str] = ()

    def list_datasets(self) -> list[DatasetSpec]:
        """Return the datasets that the job reads."""
        return [self.dataset] if hasattr(self, "dataset") else []

    def describe_hyperparameters(self) -> str:
        """Return the hyperparameters that distinguish this job from the other tuning candidates."""
        return str(getattr(self, "method", ""))

    def run_seeds(self, context: ExperimentContext, seeds: Sequence[int]) -> list[RunMetrics]:
        """Return the metrics of each of `seeds`. Tuning selects the candidate with the highest "validation" metric."""
        return [self.run_seed(context, seed) for seed in seeds]

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        """Train and evaluate with `seed`. A subclass overrides either this method or `run_seeds`."""
        raise NotImplementedError


#: The job, or the tuning candidates, of each setting and method.
JobGrid = Mapping[str, Mapping[str, Job | Sequence[Job]]]


@dataclass(frozen=True)
class TrainingJob(Job):
    """A job that trains the model that `network` creates on `dataset`."""

    dataset: DatasetSpec
    network: Factory
    schedule: Schedule
    method: Method = field(default=NO_PENALTY, kw_only=True)


def build_job_grid(jobs_by_setting: Mapping[str, Any], candidates_by_method: Mapping[str, Sequence[Method]]) -> JobGrid:
    """Return a copy of each setting's job for each candidate of each method."""
    return {
        setting: {
            method_name: [replace(job, method=method) for method in candidates]
            for method_name, candidates in candidates_by_method.items()
        }
        for setting, job in jobs_by_setting.items()
    }
