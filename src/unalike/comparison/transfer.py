"""Evaluate how well a network's frozen features transfer to labels that it was not trained on."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.preprocessing import ModelInputs
from unalike.jobs.journal import TaskRecord
from unalike.training.supervised import compute_embeddings

#: The display name of each reuse measure, by its key in results.json.
REUSE_MEASURES = {"probe": "linear probe", "neighbour": "nearest neighbour", "whitened": "whitened nearest neighbour"}
#: This cap applies separately to the training rows and the test rows.
MAX_REUSE_ROW_COUNT = 20_000
_COVARIANCE_SHRINKAGE = 0.01
_QUERY_BATCH_SIZE = 1024


@dataclass(frozen=True)
class ReuseTask:
    """A classification task whose probes are fitted on `train_indices` and scored on `test_indices`."""

    inputs: ModelInputs
    labels: Array
    train_indices: Array
    test_indices: Array


def _find_nearest_neighbours(references: Tensor, queries: Tensor) -> Array:
    """Return, for each row of `queries`, the index of the row of `references` with the highest cosine similarity."""
    references = nn.functional.normalize(references.float())
    return torch.cat([(batch @ references.T).argmax(1) for batch in queries.float().split(_QUERY_BATCH_SIZE)]).numpy()


def compute_reuse_scores(model: nn.Module, task: ReuseTask) -> TaskRecord:
    """Return, for each of `REUSE_MEASURES`, 1 for each correctly classified test row of `task` and 0 otherwise."""
    train_features, test_features = (
        compute_embeddings(model, task.inputs, row_indices).double().nan_to_num(0, 0, 0)
        for row_indices in (task.train_indices, task.test_indices)
    )
    train_labels, mean = task.labels[task.train_indices], train_features.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh((train_features - mean).T @ (train_features - mean))
    whitening = eigenvectors * (eigenvalues + _COVARIANCE_SHRINKAGE * eigenvalues.mean()).clamp_min(1e-30).rsqrt()
    probe = LinearDiscriminantAnalysis("lsqr", shrinkage=_COVARIANCE_SHRINKAGE)
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about classes with a single row.
        probe.fit(train_features.numpy(), train_labels)
    predictions_by_measure = {
        "probe": probe.predict(test_features.numpy()),
        "neighbour": train_labels[_find_nearest_neighbours(train_features, test_features)],
        "whitened": train_labels[
            _find_nearest_neighbours((train_features - mean) @ whitening, (test_features - mean) @ whitening)
        ],
    }
    return {
        measure: np.asarray(predictions == task.labels[task.test_indices], float)
        for measure, predictions in predictions_by_measure.items()
    }
