"""Optimizer settings and the learning-rate schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from unalike.errors import InputError, create_unknown_name_error
from unalike.functional.validation import validate_positive

_OPTIMIZER_NAMES = ("adamw", "adam", "sgd", "nesterov")


@dataclass(frozen=True)
class Schedule:
    """The training duration, optimizer and learning-rate schedule.

    The default is AdamW with cosine decay and a linear warm-up over the first 5% of the steps.

    Args:
        epochs: The number of passes over the training rows.
        batch_size: The target batch size. Rows are split into batches of nearly equal size, so that there is no small
            final batch with noisy statistics.
        learning_rate: The peak learning rate.
        weight_decay: The weight decay. "adamw" excludes biases and normalization parameters. The other optimizers
            apply it to every parameter as an L2 term in the gradient.
        optimizer: "adamw", "adam", "sgd" or "nesterov".
        momentum: The momentum of SGD, or beta1 of Adam and AdamW.
        drops: The epochs at which the learning rate is divided by `drop`, instead of the warm-up and cosine decay.
            `()` keeps the rate constant.
        drop: The divisor for `drops` and `patience`.
        patience: The number of epochs without a better validation score after which the learning rate is divided by
            `drop`. Training stops after twice that number.
    """

    epochs: int
    batch_size: int
    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    optimizer: str = "adamw"
    momentum: float = 0.9
    drops: tuple[int, ...] | None = None
    drop: float = 10.0
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.optimizer not in _OPTIMIZER_NAMES:
            raise create_unknown_name_error("optimizer", self.optimizer, _OPTIMIZER_NAMES)
        for name in ("epochs", "batch_size"):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise InputError(f"{name} must be a positive integer, got {value!r}.")
        validate_positive("learning_rate", self.learning_rate)
        validate_positive("weight_decay", self.weight_decay, allow_zero=True)

    def compute_learning_rate(self, step: int, steps_per_epoch: int, plateau_count: int = 0) -> float:
        """Compute the learning rate of one optimizer step.

        Args:
            step: The zero-based index of the step, counted over all epochs.
            steps_per_epoch: The number of batches in an epoch.
            plateau_count: The number of times that `patience` epochs have passed without improvement.

        Returns:
            The learning rate.
        """
        # torch's built-in schedulers apply one schedule to all parameter groups, but stack members have separate
        # schedules and plateaus. `LambdaLR` would still need this formula, and adds overhead to every step.
        step_count = steps_per_epoch * self.epochs
        if self.drops is None:
            factor = min(1.0, 20 * (step + 1) / step_count) * (1 + math.cos(math.pi * step / step_count)) / 2
        else:
            factor = self.drop ** -sum(step >= epoch * steps_per_epoch for epoch in self.drops)
        return self.learning_rate * factor / self.drop**plateau_count

    def build_parameter_groups(self, matrices: Sequence[Tensor], vectors: Sequence[Tensor]) -> list[dict[str, Any]]:
        """Assign a weight decay to each parameter.

        Args:
            matrices: The parameters with two or more dimensions.
            vectors: The other parameters, which "adamw" excludes from weight decay.

        Returns:
            The parameter groups for `build`.
        """
        if self.optimizer != "adamw":
            return [{"params": [*matrices, *vectors], "weight_decay": self.weight_decay}]
        return [{"params": matrices, "weight_decay": self.weight_decay}, {"params": vectors, "weight_decay": 0.0}]

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Build the optimizer.

        Args:
            groups: The parameter groups, in the format of `torch.optim`.

        Returns:
            The optimizer, set to the peak learning rate.
        """
        if self.optimizer in ("sgd", "nesterov"):
            return torch.optim.SGD(groups, self.learning_rate, self.momentum, nesterov=self.optimizer == "nesterov")
        optimizer_class = torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam
        return optimizer_class(groups, self.learning_rate, (self.momentum, 0.999), fused=True)
