"""Tune each method, run it on new seeds, and retrain the method that the validation scores recommend."""

from dataclasses import dataclass, field
from itertools import groupby
from os import PathLike

import numpy as np

from unalike.arrays import Array
from unalike.comparison.final_model import RefitTask, count_refit_runs, select_refit_task, train_final_model
from unalike.comparison.methods import TrialSettings, create_baseline_grid, create_method_grid
from unalike.comparison.reference_models import evaluate_reference_model
from unalike.comparison.setup import ComparisonSetup
from unalike.comparison.trials import Trial, run_trials, split_into_stacks
from unalike.comparison.verdict import BASELINE_METHOD, recommend_method
from unalike.inference.predictor import Predictor
from unalike.jobs.journal import Journal, ProgressCallback, TaskRecord
from unalike.jobs.tuning import FIRST_FINAL_SEED, TUNING_SEED, Tuner
from unalike.training.reference_models import REFERENCE_MODEL_NAMES
from unalike.training.supervised import create_default_schedule

#: Each row's fold index (None without cross-validation) and cluster index (None if the rows are independent).
RowLayout = tuple[Array | None, Array | None]


@dataclass
class ComparisonRuns:
    """The records of all training runs of a comparison."""

    setup: ComparisonSetup
    trial_records: dict[Trial, TaskRecord] = field(default_factory=dict)
    #: Each reference model's records, one per fold.
    reference_records: dict[str, list[TaskRecord]] = field(default_factory=dict)
    recommended_method: str = BASELINE_METHOD
    #: The task that trained the final model.
    refit_task: RefitTask = field(init=False)

    def get_final_records(self, method: str) -> dict[Trial, TaskRecord]:
        """Return the records of the final runs of `method`, ordered by fold."""
        return {
            trial: record
            for trial, record in self.trial_records.items()
            if (trial.method, trial.stage) == (method, "final")
        }

    def get_selected_settings(self, method: str) -> TrialSettings:
        """Return the settings that tuning selected for `method` in the largest number of folds."""
        selected_settings = [trial.settings for trial in self.get_final_records(method)]
        return max(selected_settings, key=selected_settings.count)

    def collect_scores(self, key: str) -> dict[str, Array]:
        """Return each method's (seeds, rows) scores under `key` of its final records, concatenated over folds."""

        def concatenate_folds(method: str, seed: int) -> Array:
            records = [record for trial, record in self.get_final_records(method).items() if trial.seed == seed]
            return np.concatenate([record[key] for record in records if key in record])

        seeds = range(FIRST_FINAL_SEED, FIRST_FINAL_SEED + self.setup.options.seed_count)
        return {method: np.array([concatenate_folds(method, seed) for seed in seeds]) for method in self.setup.methods}

    def get_row_layout(self, indices_by_fold: list[Array]) -> RowLayout:
        """Return the layout of the rows in the concatenation of `indices_by_fold`."""
        fold_count = len(indices_by_fold)
        folds = np.repeat(np.arange(fold_count), list(map(len, indices_by_fold))) if fold_count > 1 else None
        clusters = self.setup.split_plan.clusters
        return folds, None if clusters is None else clusters[np.concatenate(indices_by_fold)]


def _find_best_record_index(records: list[TaskRecord]) -> int:
    """Return the index of the record with the best validation score, ranking diverged runs last."""
    sort_keys = [(not record["diverged"], *record["best_score"]) for record in records]
    return sort_keys.index(max(sort_keys))


def run_comparison(
    setup: ComparisonSetup,
    *,
    n_jobs: int | None = 1,
    output_directory: PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
) -> tuple[ComparisonRuns, Predictor]:
    """Run all trials of `setup` and train the recommended model, caching finished runs in `output_directory`."""
    runs, problems, methods = ComparisonRuns(setup), setup.problems, setup.methods
    fold_indices, seed_count = range(len(problems)), setup.options.seed_count
    architecture, input_shape = setup.architecture, problems[0].inputs.shape[1:]
    schedule = create_default_schedule(input_shape, len(problems[0].split.train), architecture.is_fine_tuned)
    baseline_grid = create_baseline_grid(
        schedule, include_input_lasso=architecture.name == "mlp" and bool(setup.columns)
    )
    reference_names = REFERENCE_MODEL_NAMES if setup.columns else ()
    reference_tasks = [(fold_index, name) for name in reference_names for fold_index in fold_indices]
    runs_per_fold = len(baseline_grid) + sum(
        len(create_method_grid(method, baseline_grid[0])) + seed_count for method in methods
    )
    task_count = len(problems) * runs_per_fold + len(reference_tasks) + count_refit_runs(setup)
    dependencies = problems, setup.noisy_labels, architecture.compute_fingerprint(input_shape, problems[0].output_count)
    journal = Journal(output_directory, dependencies, n_jobs, progress, task_count)

    def run_and_record_trials(trial_specs: list[tuple[tuple[int, str], TrialSettings, int]]) -> list[TaskRecord]:
        trials = [
            Trial(fold_index, method, settings, seed, "tuning" if seed == TUNING_SEED else "final")
            for (fold_index, method), settings, seed in trial_specs
        ]
        # All tuning runs of a fold can share a stack. Final runs are stacked only with runs of the same method.
        groups = groupby(trials, lambda trial: (trial.fold_index, trial.method if trial.stage == "final" else None))
        stacks = [
            stack for (fold_index, _), group in groups for stack in split_into_stacks(problems[fold_index], list(group))
        ]
        records = journal.run_groups(run_trials, stacks, lambda stack: problems[stack[0].fold_index])
        runs.trial_records |= zip(trials, records, strict=True)
        return records

    # Each fold is tuned separately, so that no test row influences the settings under which it is scored.
    tuner = Tuner(run_and_record_trials, _find_best_record_index)
    best_baselines = tuner.select_settings({(index, BASELINE_METHOD): baseline_grid for index in fold_indices})
    method_grids = {
        (fold_index, method): create_method_grid(method, best_baselines[fold_index, BASELINE_METHOD])
        for fold_index in fold_indices
        for method in methods
    }
    tuner.run_final_seeds(tuner.select_settings(method_grids), seed_count)

    reference_records = journal.run_tasks(evaluate_reference_model, reference_tasks, lambda task: problems[task[0]])
    for (_, name), record in zip(reference_tasks, reference_records, strict=True):
        runs.reference_records.setdefault(name, []).append(record)

    validation_layout = runs.get_row_layout([split.validation for split in setup.split_plan.splits])
    runs.recommended_method = recommend_method(runs.collect_scores("validation"), *validation_layout)
    final_records = list(runs.get_final_records(runs.recommended_method).values())
    selected_settings = runs.get_selected_settings(runs.recommended_method)
    runs.refit_task = select_refit_task(setup, selected_settings, final_records, journal)
    return runs, train_final_model(setup, runs.refit_task, journal)
