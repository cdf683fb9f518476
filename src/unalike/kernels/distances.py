"""Euclidean distances between rows and codewords, computed without a rows x codewords x channels tensor."""

from typing import Any

import torch
from torch import Tensor

from unalike.kernels.operators import TransformableFunction, apply_function
from unalike.kernels.precision import disable_autocast


class _DistanceFunction(TransformableFunction):
    @staticmethod
    def forward(x: Tensor, codebook: Tensor) -> Tensor:
        squared_distances = torch.addmm(codebook.square().sum(1), x, codebook.T, alpha=-2)
        squared_distances = squared_distances + torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
        # The expanded square suffers cancellation near a codeword, so the smallest distance is computed directly.
        nearest_indices = squared_distances.min(1).indices
        nearest_distances = torch.linalg.vector_norm(codebook[nearest_indices] - x, dim=1, keepdim=True)
        return squared_distances.clamp_min(0).sqrt().scatter(1, nearest_indices[:, None], nearest_distances)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        x, codebook, distances = ctx.saved_tensors
        # The gradient at a distance of zero is defined as zero.
        weights = grad_output / distances.masked_fill(distances == 0, torch.inf)
        with disable_autocast(x):
            x_grad = torch.addmm(x * weights.sum(1, keepdim=True), weights, codebook, alpha=-1)
            return x_grad, torch.addmm(codebook * weights.sum(0)[:, None], weights.T, x, alpha=-1)


def compute_distances(x: Tensor, codebook: Tensor) -> Tensor:
    """Return the (rows, codewords) Euclidean distances between the float32 or float64 rows of `x` and `codebook`."""
    centroid = codebook.detach().mean(0)  # A common offset would also cause cancellation.
    with disable_autocast(x):
        return apply_function(_DistanceFunction, x - centroid, codebook - centroid)
