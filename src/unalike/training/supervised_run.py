"""The specification of a supervised training run: its data and its regularizers."""

from dataclasses import dataclass

from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.preprocessing import ModelInputs
from unalike.penalties.registry import PenaltyLike
from unalike.training.loop import TrainingRun

# This constant keeps the gradient of the group lasso finite at an all-zero column.
_LASSO_EPS = 1e-12


@dataclass(frozen=True)
class Regularizers:
    """The regularization settings of a supervised run.

    The methods accept the tensors of one network, or of several networks stacked along a leading axis, and return one
    value per network.

    Attributes:
        dropout: The dropout probability. Dropout is part of the network, so the code that builds it applies this value.
        label_smoothing: The label smoothing of the cross-entropy.
        norm_weight: The loss weight of the mean squared L2 norm of the features.
        input_lasso: The loss weight of the group lasso on the first layer's columns, which disables irrelevant inputs.
        penalty: The diversity penalty.
        strength: The norm of the penalty gradient relative to the task gradient. 0 disables `penalty`.
    """

    dropout: float = 0.0
    label_smoothing: float = 0.0
    norm_weight: float = 0.0
    input_lasso: float = 0.0
    penalty: PenaltyLike = None
    strength: float = 0.0

    def compute_loss(self, outputs: Tensor, y: Tensor, first_weight: Tensor) -> Tensor:
        """Return the task loss plus the group lasso on `first_weight`.

        The task loss is the mean squared error for floating-point `y`, and the cross-entropy for class indices.
        """
        if y.is_floating_point():
            loss = nn.functional.mse_loss(outputs, y, reduction="none").mean((-2, -1))
        else:
            row_losses = nn.functional.cross_entropy(
                outputs.flatten(0, -2), y.flatten(), reduction="none", label_smoothing=self.label_smoothing
            )
            loss = row_losses.view(y.shape).mean(-1)
        if self.input_lasso:
            column_norms = first_weight.square().sum(-2).add(_LASSO_EPS).sqrt()
            loss = loss + self.input_lasso * column_norms.sum(-1)
        return loss

    def compute_norm_term(self, features: Tensor) -> Tensor:
        """Return `norm_weight` times the mean squared L2 norm of the (samples, units) `features`."""
        return (features * features).sum((-2, -1)) * (self.norm_weight / features.shape[-2])


@dataclass(kw_only=True)
class SupervisedRun(TrainingRun):
    """A training run with its inputs, targets and regularizers.

    Attributes:
        inputs: The model inputs, indexed by `row_indices`.
        targets: Class indices, or floating-point targets of shape (rows, outputs).
        regularizers: The regularization settings.
        layer: The layer that the penalty and the norm term apply to. The default is the input of the head.
    """

    inputs: ModelInputs
    targets: Array
    regularizers: Regularizers
    layer: str | None = None
