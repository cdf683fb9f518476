"""Define class-incremental learning with an energy-based model (Li et al., 2022)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.errors import InputError
from unalike.systems.system import System
from unalike.systems.validation import require_targets, validate_class_indices, validate_feature_count


class IncrementalClassifier(System):
    """The energy E(x, y) = head(encoder(x) * gate(y)), trained against one negative class per row.

    The negative class comes from the current task or batch. Unlike a softmax over all classes, the loss therefore
    never raises the energy of earlier classes.

    Args:
        encoder: Maps inputs to a tensor of shape (rows, `features`), which a penalty acts on.
        features: The width of the encoder's output.
        classes: The total number of classes over all tasks.
        tasks: The class indices of each task. The negative class is drawn from the row's task or, if `tasks` is None,
            from the classes in the batch.
    """

    #: The mask of the classes that have occurred in training.
    seen: Tensor
    #: The task index of each class.
    task_of: Tensor

    def __init__(
        self, encoder: nn.Module, features: int, classes: int, tasks: Sequence[Sequence[int]] | None = None
    ) -> None:
        super().__init__()
        self.encoder, self.gates, self.head = encoder, nn.Embedding(classes, features), nn.Linear(features, 1)
        self.is_aware = tasks is not None
        tasks = [range(classes)] if tasks is None else tasks
        class_task_pairs = sorted((int(label), task_index) for task_index, task in enumerate(tasks) for label in task)
        if [label for label, _ in class_task_pairs] != list(range(classes)):
            raise InputError(f"tasks must contain each class from 0 to {classes - 1} exactly once.")
        self.register_buffer("task_of", torch.tensor([task_index for _, task_index in class_task_pairs]))
        self.register_buffer("seen", torch.zeros(classes, dtype=torch.bool))

    def forward(self, x: Tensor) -> Tensor:
        """Return the energies of the batch `x`, with shape (rows, classes)."""
        gates = self.gates.weight.softmax(1) * self.head.in_features
        return nn.functional.linear(self.encoder(x), gates * self.head.weight) + self.head.bias

    def check(self, x: Tensor, y: Tensor | None) -> None:
        validate_class_indices(self, y, len(self.seen))
        validate_feature_count(self.encoder(x), self.head.in_features)

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        y = require_targets(self, y)
        is_target = y[:, None] == torch.arange(len(self.seen), device=y.device)
        if self.training:
            self.seen |= is_target.any(0)
        is_candidate = ~is_target & (self.task_of[y, None] == self.task_of if self.is_aware else is_target.any(0))
        negative_classes = (torch.rand(is_candidate.shape, device=y.device) + is_candidate).argmax(1)
        energies = self(x).gather(1, torch.stack([y, negative_classes], 1))
        has_negative = is_candidate.any(1)
        losses = nn.functional.softplus(energies[:, 0] - energies[:, 1]) * has_negative
        return losses.sum() / has_negative.sum().clamp_min(1)

    def predict(self, x: Any) -> Tensor:
        """Return the class with the lowest energy for each row of `x`, among the classes that occurred in training."""
        if not self.seen.any():
            raise InputError("The system has not been trained on any class. Call fit before predict.")
        return self.each(lambda batch: self(batch).masked_fill(~self.seen, torch.inf).argmin(1), x)


def class_stream(
    y: Any, tasks: Sequence[Sequence[int]], steps: int, batch_size: int, *, gradual: bool = False, seed: int = 0
) -> Array:
    """Sample the batches of a class-incremental stream for `fit(batches=...)`, with one epoch per task.

    Args:
        y: The class label of each row.
        tasks: The classes of each task, in order of arrival.
        steps: The number of batches per task.
        batch_size: The number of rows per batch. Rows are sampled with replacement.
        gradual: Whether to remove the task boundaries. Each class's frequency then rises and falls linearly over the
            length of two tasks.
        seed: The seed of the sampling.

    Returns:
        Row indices with shape (tasks, `steps`, `batch_size`).
    """
    labels, class_order, rng = np.asarray(y), np.concatenate(tasks), np.random.default_rng(seed)
    indices_per_class = [np.flatnonzero(labels == label) for label in class_order]
    class_sizes = np.array(list(map(len, indices_per_class)))
    if not class_sizes.all():
        raise InputError(f"y has no row of class {class_order[class_sizes.argmin()]}.")
    task_sizes = np.array(list(map(len, tasks)))
    task_starts = np.cumsum(task_sizes) - task_sizes
    shape = (len(tasks), steps, batch_size)
    # A position is a real-valued index into `class_order`.
    positions = task_starts[:, None, None] + task_sizes[:, None, None] * rng.random(shape)
    if gradual:
        step_centers = task_starts[:, None] + task_sizes[:, None] * (np.arange(steps) + 0.5) / steps
        # Positions are reflected at both ends, so that the first and last classes are as frequent as the others.
        positions = np.abs(step_centers[..., None] + task_sizes.mean() * rng.triangular(-1, 0, 1, shape))
        positions = len(class_order) - np.abs(len(class_order) - positions)
    class_indices = positions.astype(int).clip(0, len(class_order) - 1)
    class_starts = np.cumsum(class_sizes) - class_sizes
    return np.concatenate(indices_per_class)[class_starts[class_indices] + rng.integers(class_sizes[class_indices])]
