"""The measurements of an audit of a trained model or of a training algorithm."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.auditing.breakdown import ErrorBreakdown, PredictionOutcomes
from unalike.auditing.retraining import SupersampleExperiment, SupersampleRuns
from unalike.generalization import class_bounds, overall_bounds, specificity_bounds, subtask_bound
from unalike.jobs.output_directories import serialize_table


class AuditMeasurements:
    """The data of an `Audit`, which documents the attributes."""

    def __init__(self, breakdown: ErrorBreakdown, notes: list[str]) -> None:
        self.breakdown, self.notes = breakdown, notes
        self.findings, self.cells = breakdown.findings, breakdown.cells
        self.worst, self.most_overfit = breakdown.worst, breakdown.most_overfit

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json."""
        return {"format": 1, **self.breakdown.to_dict(), "notes": list(self.notes)}


class ModelAuditMeasurements(AuditMeasurements):
    """The data of a `ModelAudit`, which documents the attributes."""

    def __init__(self, breakdown: ErrorBreakdown, notes: list[str]) -> None:
        super().__init__(breakdown, notes)
        self.table, self.overall = next(iter(self.cells.values())), breakdown.overall
        self.groups = dict(breakdown.marginals)
        self.classes = self.groups.pop("class")


def _collect_outcomes(runs: SupersampleRuns, class_indices: Array, is_training_split: bool) -> PredictionOutcomes:
    """Return every run's outcomes on the pair members that it trained on, or on those that it held out."""
    draw_count, run_count, train_size = runs.masks.shape
    member_indices = (runs.masks if is_training_split else 1 - runs.masks).astype(int)[..., None]
    row_indices = np.take_along_axis(runs.row_pairs[:, None], member_indices, -1).ravel()
    predictions = np.take_along_axis(runs.predictions, member_indices, -1).ravel()
    run_indices = np.repeat(np.arange(draw_count * run_count), train_size)
    return PredictionOutcomes(row_indices, run_indices, predictions != class_indices[row_indices])


def _compute_group_bounds(runs: SupersampleRuns, class_indices: Array, row_groups: pd.Series) -> pd.DataFrame:
    """Return the generalization bounds for each distinct value of `row_groups`, including groups that no pair has."""
    group_indices, group_names = pd.factorize(row_groups, sort=True, use_na_sentinel=False)
    table = class_bounds(runs.predictions, class_indices[runs.row_pairs], runs.masks, group_indices[runs.row_pairs])
    return table.reindex(range(len(group_names))).fillna({"rows": 0}).set_axis(group_names.rename(row_groups.name))


class TrainingAuditMeasurements(AuditMeasurements):
    """The data of a `TrainingAudit`, which documents the attributes."""

    def __init__(
        self,
        experiment: SupersampleExperiment,
        runs_by_size: Mapping[int, SupersampleRuns],
        groups: pd.DataFrame,
        notes: list[str],
    ) -> None:
        class_indices, max_size = experiment.class_indices, max(runs_by_size)
        max_size_runs = runs_by_size[max_size]
        row_keys = pd.DataFrame({"class": experiment.classes[class_indices], **groups})
        test_outcomes = _collect_outcomes(max_size_runs, class_indices, is_training_split=False)
        train_outcomes = _collect_outcomes(max_size_runs, class_indices, is_training_split=True)
        super().__init__(ErrorBreakdown(row_keys, experiment.clusters, test_outcomes, train_outcomes), notes)
        bound_inputs = max_size_runs.predictions, class_indices[max_size_runs.row_pairs], max_size_runs.masks
        self.curves: dict[str, pd.DataFrame] = {}
        with warnings.catch_warnings(action="ignore"):  # `audit` has already warned if there are too few runs.
            for name in row_keys:
                tables_by_size = {
                    size: _compute_group_bounds(runs, class_indices, row_keys[name])
                    for size, runs in runs_by_size.items()
                }
                self.curves[name] = pd.concat(tables_by_size, names=["size"])
            self.overall = overall_bounds(*bound_inputs)
            self.specificity = specificity_bounds(*bound_inputs).rename(index=dict(enumerate(experiment.classes)))
        self.groups = {name: table.loc[max_size] for name, table in self.curves.items()}
        self.classes = self.groups.pop("class")
        self.table = next(iter(self.groups.values()), self.classes)

    def subtask(self, classes: Sequence[Hashable] | Mapping[Any, float]) -> pd.Series:
        """Compute the generalization gap and its bounds for a subset or a reweighting of the classes.

        Args:
            classes: The classes that occur in deployment, or a mapping of classes to their weights.

        Returns:
            The gap and its bounds, as from `generalization.subtask_bound`.
        """
        return subtask_bound(self.classes, classes)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json."""
        return super().to_dict() | {
            "classes": serialize_table(self.classes),
            "groups": {name: serialize_table(table) for name, table in self.groups.items()},
            "overall": serialize_table(self.overall),
            "specificity": serialize_table(self.specificity),
            "curves": {
                name: {str(size): serialize_table(table.loc[size]) for size in table.index.unique(0)}
                for name, table in self.curves.items()
            },
        }
