"""Train a learner repeatedly on halves of a supersample, which is a set of row pairs."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_regressor
from torch import nn

from unalike.arrays import Array
from unalike.auditing.learners import BuiltinLearner
from unalike.auditing.rows import select_rows
from unalike.errors import InputError
from unalike.generalization.supersamples import balanced_masks, validate_run_count
from unalike.inference.predictor import Predictor
from unalike.jobs.journal import Journal, ProgressCallback, TaskRecord
from unalike.jobs.output_directories import DirectoryPath
from unalike.seeding import use_seed

#: A run's training set size, draw index, and run index within that draw.
RetrainingTask = tuple[int, int, int]


@dataclass(frozen=True)
class SupersampleExperiment:
    """A learner, its data, and the number of supersamples to draw and of runs on each."""

    learner: Any
    x: Any
    #: Each row's index into `classes`.
    class_indices: Array
    classes: Array
    #: Each row's cluster index, counted from 0. Rows with the same index are not independent.
    clusters: Array
    run_count: int
    draw_count: int
    seed: int

    def __post_init__(self) -> None:
        learner = self.learner
        is_trained_model = isinstance(learner, nn.Module | Predictor)
        if is_trained_model or inspect.isclass(learner) or not (hasattr(learner, "fit") or callable(learner)):
            raise InputError(
                "learner must be a scikit-learn estimator, or a function (x_train, y_train, x) -> labels. "
                "To audit a trained model, pass test=(X_test, y_test)."
            )
        if hasattr(learner, "__sklearn_tags__") and is_regressor(learner):
            raise InputError("An audit requires a classifier, but learner is a regressor.")
        if len(self.classes) < 2:
            raise InputError(f"An audit requires class labels of at least 2 classes, but y has {len(self.classes)}.")
        if self.draw_count < 1:
            raise InputError(f"draws must be at least 1, got {self.draw_count}.")
        validate_run_count(self.run_count)

    def draw_supersample(self, train_size: int, draw_index: int) -> tuple[Array, Array]:
        """Return (train_size, 2) row pairs, and (run_count, train_size) masks that select each run's pair members."""
        rng = np.random.default_rng([self.seed, train_size, draw_index])
        shuffled_indices = rng.permutation(len(self.class_indices))
        # Only one row per cluster is used. Otherwise a held-out row could have a duplicate in the training set.
        independent_indices = shuffled_indices[~pd.Index(self.clusters[shuffled_indices]).duplicated()]
        row_pairs = independent_indices[: 2 * train_size].reshape(train_size, 2)
        return row_pairs, balanced_masks(self.run_count, train_size, rng)


@dataclass
class SupersampleRuns:
    """All runs at one training set size n. The predictions are class indices."""

    row_pairs: Array  # (draws, n, 2)
    masks: Array  # (draws, runs, n)
    predictions: Array  # (draws, runs, n, 2)


def _fit_predict(learner: Any, x_train: Any, y_train: Array, x_query: Any, seed: int) -> Any:
    if hasattr(learner, "fit"):
        model = clone(learner)
        seed_parameters = {
            name: seed for name, value in model.get_params().items() if name.endswith("random_state") and value is None
        }
        return model.set_params(**seed_parameters).fit(x_train, y_train).predict(x_query)
    accepts_seed = "seed" in inspect.signature(learner).parameters
    with use_seed(seed):
        return learner(x_train, y_train, x_query, **({"seed": seed} if accepts_seed else {}))


def _run_stack(experiment: SupersampleExperiment, tasks: Sequence[RetrainingTask]) -> list[TaskRecord]:
    """Run `tasks`, which share one supersample. Only a `BuiltinLearner` receives more than one task."""
    learner = experiment.learner
    row_pairs, masks = experiment.draw_supersample(*tasks[0][:2])
    train_indices_by_run = [
        np.where(masks[run_index] == 1, row_pairs[:, 1], row_pairs[:, 0]) for *_, run_index in tasks
    ]
    seeds = [int(np.random.default_rng([experiment.seed, *task]).integers(2**31)) for task in tasks]
    x_query = select_rows(experiment.x, row_pairs.ravel())
    if isinstance(learner, BuiltinLearner):
        x_train_by_run = [experiment.x[train_indices] for train_indices in train_indices_by_run]
        predictions_by_run = learner.fit_predict_stack(x_train_by_run, x_query, seeds)
    else:
        train_indices = train_indices_by_run[0]
        y_train = experiment.classes[experiment.class_indices[train_indices]]
        predictions_by_run = [
            _fit_predict(learner, select_rows(experiment.x, train_indices), y_train, x_query, seeds[0])
        ]
    return [_create_record(np.asarray(labels), experiment.classes, row_pairs) for labels in predictions_by_run]


def _create_record(predicted_labels: Array, classes: Array, row_pairs: Array) -> TaskRecord:
    if predicted_labels.shape != (row_pairs.size,):
        raise InputError(
            f"learner must return one label for each of {row_pairs.size} rows, got shape {predicted_labels.shape}."
        )
    class_indices = pd.Index(classes).get_indexer(predicted_labels)
    if (class_indices < 0).any():
        raise InputError(f"learner predicted {predicted_labels[class_indices.argmin()]!r}, which is not a class of y.")
    return {"predictions": class_indices.astype(np.int32).reshape(row_pairs.shape)}


def run_supersamples(
    experiment: SupersampleExperiment,
    train_sizes: Sequence[int],
    n_jobs: int | None,
    output_directory: DirectoryPath | None,
    progress: ProgressCallback | None,
) -> dict[int, SupersampleRuns]:
    """Run `experiment` at each of `train_sizes`, caching finished runs in `output_directory`."""
    learner, run_count, draw_count = experiment.learner, experiment.run_count, experiment.draw_count
    stacks: list[tuple[RetrainingTask, ...]] = []
    for size, draw_index in product(train_sizes, range(draw_count)):
        stack_size = learner.get_stack_size(size) if isinstance(learner, BuiltinLearner) else 1
        stacks += batched([(size, draw_index, run_index) for run_index in range(run_count)], stack_size)
    # The runs of a draw do not depend on `draw_count`, so it is excluded from the fingerprint.
    dependencies = replace(experiment, draw_count=1, learner=clone(learner) if hasattr(learner, "fit") else learner)
    journal = Journal(output_directory, dependencies, n_jobs, progress, len(train_sizes) * draw_count * run_count)
    records = iter(journal.run_groups(_run_stack, stacks, lambda _: experiment))
    runs_by_size = {}
    for size in train_sizes:
        row_pairs, masks = zip(*(experiment.draw_supersample(size, index) for index in range(draw_count)), strict=True)
        predictions = [[next(records)["predictions"] for _ in range(run_count)] for _ in range(draw_count)]
        runs_by_size[size] = SupersampleRuns(np.stack(row_pairs), np.stack(masks), np.array(predictions))
    return runs_by_size
