"""The measurements of `compare`, and their serialization to results.json."""

from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.comparison.methods import CONTROLS, TrialSettings
from unalike.comparison.protocol import ComparisonRuns, RowLayout
from unalike.comparison.statistics import PairedScores
from unalike.comparison.transfer import REUSE_MEASURES
from unalike.comparison.verdict import BASELINE_METHOD, Verdict, compute_verdict
from unalike.generalization import class_gaps
from unalike.inference.predictor import Predictor
from unalike.jobs.output_directories import serialize_table
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.training.metrics import compute_row_scores
from unalike.version import __version__

#: The content of results.json.
SerializedComparison = dict[str, Any]

FORMAT_VERSION = 1
_WHITENED_BASELINE = "plain, whitened"
_SCHEDULE_FIELDS = ("epochs", "batch_size", "learning_rate", "weight_decay")
_TABLE_COLUMNS = ["role", "validation", "test", "difference", "low", "high", "effective_rank", "dead_units"]


class ComparisonMeasurements:
    """The data of a `Comparison`, which documents the attributes."""

    def __init__(self, runs: ComparisonRuns, model: Predictor) -> None:
        self.runs, self.model, self.recommended = runs, model, runs.recommended_method
        self._results = serialize_comparison(runs)
        self.verdict = _compute_verdict_with_controls(runs.collect_scores("test"), _get_test_layout(runs))
        self.notes: list[str] = self._results["data"]["notes"]
        table = pd.DataFrame.from_dict(self._results["methods"], orient="index").rename_axis("method")
        table[["validation", "test"]] = table[["validation_scores", "test_scores"]].map(np.mean)
        table[["low", "high"]] = [interval or (np.nan, np.nan) for interval in table["interval"]]
        self.table = table[_TABLE_COLUMNS]

    def to_dict(self) -> SerializedComparison:
        """Return the content of results.json."""
        return deepcopy(self._results)


def _get_test_layout(runs: ComparisonRuns) -> RowLayout:
    return runs.get_row_layout([split.test for split in runs.setup.split_plan.splits])


def _compute_verdict_with_controls(scores: dict[str, Array], layout: RowLayout) -> Verdict:
    controls = [name for name in scores if name in (*CONTROLS, _WHITENED_BASELINE)]
    return compute_verdict(scores, controls, *layout)


def _serialize_settings(settings: TrialSettings) -> dict[str, Any]:
    schedule = {name: getattr(settings.schedule, name) for name in _SCHEDULE_FIELDS}
    return schedule | {name: value for name, value in asdict(settings.regularizers).items() if value}


def serialize_scores(scores: dict[str, Array], verdict: Verdict) -> dict[str, Any]:
    """Serialize `verdict`, and each method's role, mean score per seed, and difference from the first method."""
    baseline = next(iter(scores))
    methods = {
        name: {
            "role": "baseline" if name == baseline else "control" if name in verdict.controls else "diversity",
            "test_scores": method_scores.mean(1).tolist(),
            "difference": float(method_scores.mean() - scores[baseline].mean()),
            "interval": verdict.intervals.get(name),
        }
        for name, method_scores in scores.items()
    }
    return {"verdict": {"outcome": verdict.outcome, "method": verdict.method, "text": verdict.text}, "methods": methods}


def _compare_with_references(runs: ComparisonRuns, network_scores: Array, layout: RowLayout) -> dict[str, Any]:
    """Return each reference model's scores and its difference from the (seeds, rows) `network_scores`."""
    results_by_model = {}
    for name, records in runs.reference_records.items():
        if not all(records):
            continue
        validation_scores, test_scores = (
            np.concatenate([record[split_name] for record in records]) for split_name in ("validation", "test")
        )
        interval = None
        if len(network_scores) > 1:
            scores = {"reference": np.broadcast_to(test_scores, network_scores.shape), "network": network_scores}
            estimate = PairedScores(scores, *layout).estimate_difference("reference", "network")
            interval = estimate.compute_interval(len(runs.reference_records))
        results_by_model[name] = {
            "validation_score": float(validation_scores.mean()),
            "test_score": float(test_scores.mean()),
            "difference": float(test_scores.mean() - network_scores.mean()),
            "interval": interval,
        }
    return results_by_model


def _compare_with_constant(runs: ComparisonRuns, network_scores: Array, layout: RowLayout) -> dict[str, Any]:
    """Compare `network_scores` with always predicting the majority class, or the mean, of the training rows."""
    fold_scores = []
    for problem in runs.setup.problems:
        train_targets, test_targets = problem.targets[problem.split.train], problem.targets[problem.split.test]
        if problem.metric == "r2":
            constant_output = np.zeros(1)  # A regression target is standardized, so its mean is 0.
        else:
            constant_output = np.log1p(np.bincount(train_targets, minlength=problem.output_count))
        outputs = np.broadcast_to(constant_output, (len(test_targets), len(constant_output)))
        fold_scores.append(compute_row_scores(problem.metric, outputs, test_targets))
    constant_scores = np.concatenate(fold_scores)
    # A single seed is repeated, so that the interval covers only the row variance.
    network_scores = np.resize(network_scores, (max(len(network_scores), 2), len(constant_scores)))
    scores = {"network": network_scores, "constant": np.broadcast_to(constant_scores, network_scores.shape)}
    gain = PairedScores(scores, *layout).estimate_difference("network", "constant")
    return {"test_score": float(constant_scores.mean()), "lead": gain.mean, "interval": gain.compute_interval(1)}


def _serialize_reuse(runs: ComparisonRuns) -> dict[str, Any] | None:
    reuse_source = runs.setup.options.reuse
    if reuse_source is None:
        return None
    indices_by_fold = [problem.reuse_task.test_indices for problem in runs.setup.problems if problem.reuse_task]
    layout = runs.get_row_layout(indices_by_fold) if isinstance(reuse_source, str) else (None, None)
    scores_by_measure = {measure: runs.collect_scores(measure) for measure in REUSE_MEASURES}
    # Whitening the baseline's features requires no training, so it is an additional control.
    scores_by_measure["neighbour"][_WHITENED_BASELINE] = scores_by_measure["whitened"][BASELINE_METHOD]
    measures = {
        measure: serialize_scores(scores, _compute_verdict_with_controls(scores, layout))
        for measure, scores in scores_by_measure.items()
    }
    return {"name": reuse_source if isinstance(reuse_source, str) else reuse_source.name, "measures": measures}


def _collect_predictions(runs: ComparisonRuns, split_name: str, labels: Array) -> pd.DataFrame:
    """Return the predictions of the recommended method's first final seed, with `labels`, indexed by row.

    A row that is in the split `split_name` of several folds keeps the prediction of the first.
    """
    final_records = runs.get_final_records(runs.recommended_method)
    records = [record for trial, record in final_records.items() if trial.seed == FIRST_FINAL_SEED]
    fold_frames = []
    for fold, record in zip(runs.setup.folds, records, strict=True):
        row_indices, (target_mean, target_std) = getattr(fold.problem.split, split_name), fold.target_scale
        predictions = target_mean + target_std * record[f"{split_name}_predictions"]
        fold_frames.append(pd.DataFrame({"prediction": predictions, "label": labels[row_indices]}, row_indices))
    frame = pd.concat(fold_frames)
    return frame[~frame.index.duplicated()].sort_index()


def _compute_gap_tables(runs: ComparisonRuns) -> dict[str, Any]:
    """Return the serialized generalization gaps of the recommended method, by class and by each group column."""
    setup, dataset = runs.setup, runs.setup.dataset
    train_frame = _collect_predictions(runs, "train", setup.noisy_labels)
    test_frame = _collect_predictions(runs, "test", dataset.labels)
    frames = train_frame, test_frame
    groupings = {}
    if not setup.is_regression:
        groupings["class"] = [np.array(dataset.classes)[frame["label"]] for frame in frames]
    for column_name, group_names in setup.groups.items():
        groupings[f"group {column_name}"] = [group_names[frame.index] for frame in frames]
    gap_tables = {}
    for name, (train_groups, test_groups) in groupings.items():
        if setup.is_regression:
            train_errors, test_errors = ((frame["prediction"] - frame["label"]).abs() for frame in frames)
            table = train_errors.groupby(train_groups).agg(train_rows="size", train_error="mean")
            table = table.join(test_errors.groupby(test_groups).agg(test_rows="size", test_error="mean"), how="outer")
            gap_tables[name] = {"table": serialize_table(table.assign(gap=table["test_error"] - table["train_error"]))}
        elif np.isin(test_groups, train_groups).any():
            gaps = class_gaps(
                train_frame["prediction"],
                train_frame["label"],
                test_frame["prediction"],
                test_frame["label"],
                train_groups,
                test_groups,
            )
            gap_tables[name] = {"table": serialize_table(gaps.table), "summary": serialize_table(gaps.summary)}
    return gap_tables


def serialize_comparison(runs: ComparisonRuns) -> SerializedComparison:
    """Return the content of results.json: the verdict, each method's scores and settings, the data and the trials."""
    setup = runs.setup
    dataset, options, splits = setup.dataset, setup.options, setup.split_plan.splits
    test_scores, validation_scores = runs.collect_scores("test"), runs.collect_scores("validation")
    layout = _get_test_layout(runs)
    test_results = serialize_scores(test_scores, _compute_verdict_with_controls(test_scores, layout))
    for name, method_results in test_results["methods"].items():
        final_records = runs.get_final_records(name).values()
        method_results["settings"] = _serialize_settings(runs.get_selected_settings(name))
        method_results["validation_scores"] = validation_scores[name].mean(1).tolist()
        for key in ("effective_rank", "dead_units"):
            method_results[key] = float(np.mean([record[key] for record in final_records]))
    return {
        "format": FORMAT_VERSION,
        "version": __version__,
        "recommended": runs.recommended_method,
        "saved_model": {
            "rows": len(setup.refit_fold.problem.split.train),
            "epochs": runs.refit_task.settings.schedule.epochs,
            "input_noise": runs.refit_task.input_noise,
        },
        "verdict": test_results["verdict"],
        "metric": setup.metric,
        "seeds": options.seed_count,
        "label_noise": options.label_noise,
        "model": f"{setup.architecture.name} (frozen)" if options.frozen else setup.architecture.name,
        "data": {
            "name": dataset.name,
            "rows": len(dataset),
            "classes": dataset.classes,
            "columns": {column.name: column.kind for column in setup.columns},
            "folds": len(splits),
            "split": {split_name: len(row_indices) for split_name, row_indices in vars(splits[0]).items()},
            "notes": dataset.notes + setup.split_plan.notes,
        },
        "methods": test_results["methods"],
        "references": _compare_with_references(runs, test_scores[runs.recommended_method], layout),
        "constant": _compare_with_constant(runs, test_scores[runs.recommended_method], layout),
        "reuse": _serialize_reuse(runs),
        "gaps": _compute_gap_tables(runs),
        "trials": [
            {
                "method": trial.method,
                "stage": trial.stage,
                "fold": trial.fold_index,
                "seed": trial.seed,
                "settings": _serialize_settings(trial.settings),
                "validation_score": float(record["best_score"][0]),
                "best_epoch": int(record["best_epoch"]) + 1,
                "diverged": bool(record["diverged"]),
            }
            for trial, record in runs.trial_records.items()
        ],
    }
