"""Audit a trained model from its predictions, without any training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import is_regressor
from torch import nn

from unalike.arrays import Array
from unalike.auditing.breakdown import ErrorBreakdown, PredictionOutcomes
from unalike.auditing.report import ModelAudit
from unalike.auditing.rows import (
    assign_clusters,
    build_group_frame,
    count_rows,
    is_fitted,
    select_top_classes,
    validate_labels,
)
from unalike.batching.eval_mode import use_eval_mode
from unalike.batching.iteration import iter_batches
from unalike.data.row_hashes import hash_rows
from unalike.data.targets import encode_class_labels
from unalike.devices import convert_to_numpy
from unalike.errors import InputError, format_names
from unalike.inference.predictor import Predictor

_BATCH_SIZE = 64
# If a larger fraction of the test rows occurs in the training rows, the leakage is the first finding and not a note.
_LEAKAGE_FINDING_THRESHOLD = 0.01


@dataclass(frozen=True)
class SplitPredictions:
    """The labels, predictions and groups of the training or the test split."""

    labels: Array
    predictions: Array
    groups: pd.DataFrame
    #: The result of `assign_clusters`.
    clusters: Array
    #: The result of `hash_rows`, or None if the inputs are not available.
    row_hashes: Array | None


def compute_logits(model: nn.Module, inputs: Any) -> Array:
    """Return the (rows, classes) outputs of `model` on `inputs`, in any format that `iter_batches` accepts."""
    batch_logits = []
    with use_eval_mode(model), torch.no_grad():
        for batch in iter_batches(inputs, model, _BATCH_SIZE):
            output = batch.run_model(model)
            logits = getattr(output, "logits", output)
            if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
                raise InputError(
                    "The module must return a logit for each class. Otherwise, pass a function from rows to labels."
                )
            batch_logits.append(logits.cpu().float())
    return torch.cat(batch_logits).numpy()


def _run_model(model: Any, x: Any) -> Any:
    """Return the labels or class scores that `model` predicts for `x`, or `x` itself if `model` is None."""
    if model is None:
        return x
    is_estimator = hasattr(model, "__sklearn_tags__")
    if (is_estimator and is_regressor(model)) or (isinstance(model, Predictor) and not model.classes):
        raise InputError("An audit requires a classifier, but the model is a regressor.")
    if is_estimator and not is_fitted(model):
        raise InputError("With test=, the model is audited without training, but it has not been fitted.")
    if isinstance(model, Predictor):
        return np.array(model.classes)[select_top_classes(model.predict_proba(x).to_numpy())]
    if hasattr(model, "predict"):
        return model.predict(x)
    network = model if callable(model) else getattr(model, "network", None)
    if isinstance(network, nn.Module):
        return compute_logits(network, x)
    if not callable(model):
        raise InputError("The model must have a predict method, or be a torch module or a function of the rows.")
    return model(x)


def predict_split(
    split_name: str, model: Any, x: Any, y: Any, groups: Any = None, subjects: Any = None
) -> SplitPredictions:
    """Validate one split and return the predictions of `model` on it. If `model` is None, `x` holds the predictions."""
    if x is None or not (row_count := count_rows(x)):
        raise InputError(f"There are no {split_name} rows.")
    labels = validate_labels(y, row_count, f"The {split_name} y")
    group_frame = build_group_frame(groups, row_count)
    row_hashes = None if model is None else hash_rows(x)
    clusters = assign_clusters(row_hashes, labels, subjects)
    outputs = convert_to_numpy(_run_model(model, x))
    if outputs.ndim == 2 and outputs.shape[1] > 1 and outputs.dtype.kind == "f":
        if not np.isin(labels, np.arange(outputs.shape[1])).all():
            raise InputError(f"The model returns {outputs.shape[1]:,} scores per row, so y must contain their indices.")
        outputs = select_top_classes(outputs)
    predictions = validate_labels(outputs, row_count, f"The {split_name} predictions")
    return SplitPredictions(labels, predictions, group_frame, clusters, row_hashes)


def _normalize_class_names(splits: list[SplitPredictions]) -> tuple[Array, Array]:
    """Return the concatenated labels and predictions of `splits`, with one representation for each class.

    A saved model predicts "1" for a class that is 1 in a DataFrame and 1.0 in a file.
    """
    labels, predictions = [split.labels for split in splits], [split.predictions for split in splits]
    arrays = [*labels, *predictions]
    if all(array.dtype.kind in "biuf" for array in arrays):
        return np.concatenate(labels), np.concatenate(predictions)
    raw_names = pd.Series(np.concatenate([array.astype(str) for array in arrays]))
    class_indices, _ = encode_class_labels(raw_names, "y")
    if (class_indices < 0).any():
        raise InputError("A label or a prediction is empty.")
    # The labels precede the predictions, so the representation in the labels takes precedence.
    class_names = raw_names.groupby(class_indices).transform("first").str.strip().to_numpy(object)
    return class_names[: len(class_names) // 2], class_names[len(class_names) // 2 :]


def _concatenate_groups(splits: list[SplitPredictions]) -> pd.DataFrame:
    """Concatenate the groups of the test split and the optional training split, which must have equal attributes."""
    frames = [split.groups for split in splits]
    attribute_names = (*frames[0], *frames[-1])
    if len(frames[0].columns) == len(frames[-1].columns) == 1 and "group" in attribute_names:
        # An unnamed array has the default name "group", and takes the name from the other split.
        attribute_name = max(attribute_names, key=lambda name: name != "group")
        frames = [frame.set_axis([attribute_name], axis=1) for frame in frames]
    if set(frames[0]) != set(frames[-1]):
        test_names, train_names = (format_names(frame) or "nothing" for frame in frames)
        raise InputError(f"The test rows are grouped by {test_names}, but the training rows by {train_names}.")
    return pd.concat(frames, ignore_index=True)


def _report_leakage(result: ModelAudit, is_leaked: Array, is_error: Array) -> None:
    """Add a finding or a note to `result` on the test rows that also occur in the training rows."""
    message = f"{is_leaked.sum():,} of the {len(is_leaked):,} test rows also occur in the training rows."
    if is_leaked.mean() > _LEAKAGE_FINDING_THRESHOLD:
        unseen_sentence = (
            "" if is_leaked.all() else f" The error on the other rows is {is_error[~is_leaked].mean():.1%}."
        )
        result.findings.insert(0, f"{message} This leakage can bias errors and gaps downward.{unseen_sentence}")
    elif is_leaked.any():
        result.notes.append(message)


def audit_predictions(test_split: SplitPredictions, train_split: SplitPredictions | None) -> ModelAudit:
    """Compute the errors on `test_split`, and the generalization gaps if `train_split` is passed."""
    splits_by_name = {"test": test_split, "training": train_split} if train_split else {"test": test_split}
    splits = list(splits_by_name.values())
    row_keys = _concatenate_groups(splits)
    labels, predictions = _normalize_class_names(splits)
    row_keys.insert(0, "class", labels)
    notes = ["The model was not retrained. The audit assumes that it was not trained on the test rows."]
    outcomes_by_split, row_offset = {}, 0
    for split_name, split in splits_by_name.items():
        row_indices = row_offset + np.arange(len(split.labels))
        row_offset += len(row_indices)
        true_classes, predicted_classes = set(labels[row_indices]), set(predictions[row_indices])
        if true_classes.isdisjoint(predicted_classes) and (
            len(true_classes) > 1 or predicted_classes.isdisjoint(labels)
        ):
            predicted_names, true_names = (
                format_names(sorted(map(str, classes))) for classes in (predicted_classes, true_classes)
            )
            raise InputError(f"The predictions are {predicted_names}, but the {split_name} labels are {true_names}.")
        if unknown_classes := sorted(map(str, predicted_classes - set(labels))):
            notes.append(
                f"These {split_name} predictions match no label, and count as errors: {format_names(unknown_classes)}."
            )
        if (cluster_count := len(np.unique(split.clusters))) < len(row_indices):
            notes.append(
                f"The {len(row_indices):,} {split_name} rows count as {cluster_count:,} subjects or distinct rows "
                "in the confidence intervals."
            )
        is_error = labels[row_indices] != predictions[row_indices]
        outcomes_by_split[split_name] = PredictionOutcomes(row_indices, np.zeros_like(row_indices), is_error)
    clusters = np.concatenate([split.clusters for split in splits])
    test_outcomes = outcomes_by_split["test"]
    result = ModelAudit(ErrorBreakdown(row_keys, clusters, test_outcomes, outcomes_by_split.get("training")), notes)
    if train_split and train_split.row_hashes is not None and test_split.row_hashes is not None:
        _report_leakage(result, np.isin(test_split.row_hashes, train_split.row_hashes), test_outcomes.is_error)
    return result
