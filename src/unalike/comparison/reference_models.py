"""Evaluate a linear model and gradient boosting, to detect tables on which they beat a neural network."""

import warnings
from typing import Any

import numpy as np

from unalike.arrays import Array
from unalike.comparison.trials import TrainingProblem
from unalike.data.splits import subsample_indices
from unalike.jobs.journal import TaskRecord
from unalike.training.metrics import compute_row_scores, compute_validation_score
from unalike.training.reference_models import create_reference_candidates

#: This cap bounds memory use, because scikit-learn copies its training rows to float64.
MAX_REFERENCE_ROW_COUNT = 100_000
_PREDICTION_BATCH_SIZE = 20_000


def evaluate_reference_model(problem: TrainingProblem, task: tuple[int, str]) -> TaskRecord:
    """Tune the model in the (fold index, model name) `task`, and return its validation and test scores per row.

    The record is empty if the training targets are constant.
    """
    split, is_regression = problem.split, problem.metric == "r2"
    train_indices = subsample_indices(split.train, MAX_REFERENCE_ROW_COUNT)

    def predict_outputs(model: Any, row_indices: Array) -> Array:
        batches = (
            problem.inputs[row_indices[start : start + _PREDICTION_BATCH_SIZE]].numpy()
            for start in range(0, len(row_indices), _PREDICTION_BATCH_SIZE)
        )
        if is_regression:
            return np.concatenate([model.predict(batch) for batch in batches])[:, None]
        probabilities = np.zeros((len(row_indices), problem.output_count))
        probabilities[:, model.classes_] = np.concatenate([model.predict_proba(batch) for batch in batches])
        return np.log(probabilities.clip(1e-30))

    def score_on_validation(model: Any) -> Any:
        outputs = predict_outputs(model, split.validation)
        return compute_validation_score(problem.metric, outputs, problem.targets[split.validation])

    if len(np.unique(problem.targets[train_indices])) < 2:
        return {}
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about slow convergence.
        x, y = problem.inputs[train_indices].numpy(), problem.targets[train_indices].ravel()
        models = [model.fit(x, y) for model in create_reference_candidates(task[1], is_regression, len(train_indices))]
    best_model = max(models, key=score_on_validation)
    return {
        split_name: compute_row_scores(problem.metric, predict_outputs(best_model, indices), problem.targets[indices])
        for split_name, indices in (("validation", split.validation), ("test", split.test))
    }
