"""Define the network that scores candidate targets for `EnergyRegressor`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.kernels import threads
from unalike.kernels.operators import register_operator
from unalike.kernels.precision import disable_autocast

# Below this ratio of candidates to width, few candidates lie on the same linear piece, so the kernel saves nothing.
_MIN_CANDIDATES_PER_UNIT = 4
_SECONDS_PER_SCORE = 2e-9
_SIMD_LANE_COUNT = 16


def _convert_to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in tensors]


def _create_fake_outputs(packed_weights: Tensor, context: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return context.new_empty(()), torch.empty_like(packed_weights), torch.empty_like(context)


@register_operator(_create_fake_outputs)
def _compute_nce_loss_and_gradients(
    packed_weights: Tensor, context: Tensor, y: Tensor, offsets: Tensor, log_noise_density: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed NCE loss and its gradients with respect to `packed_weights` and `context`."""
    from unalike.kernels import piecewise_linear  # The import is deferred because numba is slow to import.

    weight_array, context_array, target_array, offset_array, density_array = _convert_to_arrays(
        packed_weights, context, y, offsets, log_noise_density
    )
    order = offset_array.argsort()
    loss, weight_gradient, context_gradient = piecewise_linear.compute_contrastive_loss(
        weight_array, context_array, target_array, offset_array[order], density_array[order], int(order.argmin())
    )
    loss_tensor = torch.from_numpy(np.array(loss, np.float32))
    return loss_tensor, torch.from_numpy(weight_gradient), torch.from_numpy(context_gradient)


class Scorer(nn.Module):
    """The score f(h, y): `depth` ReLU layers on the concatenation of the features h and an embedding of the target y.

    For fixed h, the score is piecewise linear in y. On a CPU in float32, a kernel exploits this to score many
    candidates without passing each through the layers.
    """

    def __init__(self, feature_count: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.join = nn.Linear(1, width), nn.Linear(feature_count + width, width)
        self.layers: Any = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.read = nn.Linear(width, 1, bias=False)
        self.features, self.width = feature_count, width

    def compute_context(self, features: Tensor) -> Tensor:
        """Return the contribution of `features` to the first layer, which is the same for all candidates of a row."""
        with disable_autocast(features):
            return nn.functional.linear(
                features.to(self.join.weight.dtype), self.join.weight[:, : self.features], self.join.bias
            )

    def forward(self, context: Tensor, y: Tensor) -> Tensor:
        """Return the scores of the candidates `y`, which have shape (candidates, rows)."""
        with disable_autocast(context):
            embedding = torch.addcmul(self.embed.bias, y[..., None], self.embed.weight[:, 0]).relu()
            activations = (nn.functional.linear(embedding, self.join.weight[:, self.features :]) + context).relu()
            for layer in self.layers:
                activations = layer(activations).relu()
            return self.read(activations)[..., 0]

    def _should_use_kernel(self, context: Tensor, candidate_count: int) -> bool:
        is_supported = context.is_cpu and context.dtype == torch.float32 and not torch.compiler.is_compiling()
        return is_supported and candidate_count >= _MIN_CANDIDATES_PER_UNIT * self.width

    def _pack_kernel_inputs(self, context: Tensor) -> list[Tensor]:
        """Return the weights and `context` in the padded layout that `kernels.piecewise_linear` expects."""
        basis_vector = torch.eye(self.width, 1)
        hidden_weights = [self.join.weight[:, self.features :], *(layer.weight for layer in self.layers)]
        weights = torch.stack([self.embed.weight * basis_vector.T, *hidden_weights, self.read.weight * basis_vector])
        zero_bias = torch.zeros(self.width)
        biases = torch.stack([self.embed.bias, zero_bias, *(layer.bias for layer in self.layers), zero_bias])
        packed_weights = torch.cat([weights.mT, biases[:, None]], 1)
        return [nn.functional.pad(tensor, (0, -self.width % _SIMD_LANE_COUNT)) for tensor in (packed_weights, context)]

    def compute_nce_loss(self, context: Tensor, y: Tensor, offsets: Tensor, log_noise_density: Tensor) -> Tensor:
        """Return the mean cross-entropy over each row's candidates `y + offsets`, of which the first is correct."""
        if not self._should_use_kernel(context, len(offsets)):
            return -(self(context, y + offsets[:, None]) - log_noise_density[:, None]).log_softmax(0)[0].mean()
        packed_weights, context = self._pack_kernel_inputs(context)
        loss, weight_gradient, context_gradient = _compute_nce_loss_and_gradients(
            packed_weights.detach(), context.detach(), y.detach(), offsets, log_noise_density
        )
        # `surrogate - surrogate.detach()` is zero, but passes the kernel's gradients to autograd.
        surrogate = (packed_weights * weight_gradient).sum() + (context * context_gradient).sum()
        return (loss + (surrogate - surrogate.detach())) / len(y)

    @torch.no_grad()
    def score_grid(self, context: Tensor, grid: Tensor) -> Tensor:
        """Return the scores of the ascending targets `grid`, with shape (rows, grid points)."""
        if not self._should_use_kernel(context, len(grid)):
            return torch.cat([self(context, chunk[:, None].expand(-1, len(context))) for chunk in grid.split(256)]).T
        from unalike.kernels import piecewise_linear

        scores = context.new_empty(len(context), len(grid))
        threads.run_parallel(
            piecewise_linear.compute_scores,
            *_convert_to_arrays(*self._pack_kernel_inputs(context), grid),
            scores.numpy(),
            task_count=len(scores),
            estimated_seconds=_SECONDS_PER_SCORE * scores.numel(),
        )
        return scores
