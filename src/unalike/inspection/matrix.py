"""Profile an embedding matrix as the output of an identity model."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.batching.iteration import iter_batches
from unalike.batching.nested import is_array
from unalike.errors import InputError
from unalike.inspection.activation_profile import ActivationProfile, ProfileSettings, profile_activations

_LAYER_NAME = "embeddings"
_BATCH_SIZE = 1024


def _validate_matrix(matrix: Any) -> Any:
    """Return `matrix` as a dense, two-dimensional floating-point tensor or array."""
    if not (is_array(matrix) or isinstance(matrix, list)):
        raise InputError(f"model must be a torch.nn.Module or a matrix of embeddings, got {type(matrix).__name__}.")
    if isinstance(matrix, Tensor):
        matrix = matrix.detach().to_dense() if matrix.is_floating_point() else matrix.to_dense().float()
    else:
        try:
            matrix = np.asarray(matrix)
            matrix = matrix if matrix.dtype.kind == "f" else matrix.astype(float)
        except (TypeError, ValueError) as error:
            raise InputError(f"The embeddings must be numeric: {error}") from error
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise InputError(f"The embeddings must have the shape (samples, units), got {tuple(matrix.shape)}.")
    return matrix


def profile_matrix(matrix: Any, labels: Any, settings: ProfileSettings) -> ActivationProfile:
    """Return the statistics of a `(samples, units)` matrix. `labels` has one entry per row, or is None."""
    matrix = _validate_matrix(matrix)
    if labels is not None:
        labels = labels if isinstance(labels, Tensor) else np.asarray(labels)
        if tuple(labels.shape) not in ((len(matrix),), (len(matrix), 1)):
            raise InputError(f"There are {len(matrix):,} embeddings, but labels has the shape {tuple(labels.shape)}.")
    model = nn.Sequential(OrderedDict({_LAYER_NAME: nn.Identity()}))
    # Batches are cast to the dtype of the model's state, so this buffer preserves float64.
    model.register_buffer("precision", torch.zeros((), dtype=torch.float64 if matrix.itemsize == 8 else torch.float32))
    data = matrix if labels is None else (matrix, labels)
    profile = profile_activations(model, iter_batches(data, model, _BATCH_SIZE), _LAYER_NAME, settings)
    profile.layers[_LAYER_NAME].role = "matrix"
    return profile
