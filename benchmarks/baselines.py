"""The fastest implementations of the penalties in stock PyTorch and lightly."""

import os
from functools import cache
from importlib import import_module

import torch

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"


@torch.compile(dynamic=False)
def _compute_similarity(x):
    differences = x[:, None] - x[None]
    return torch.exp(-differences * differences).mean(2)


@torch.compile(dynamic=False)
def _compute_similarity_gradient(x, weights):
    differences = x[:, None] - x[None]
    return (weights[:, :, None] * differences * torch.exp(-differences * differences)).sum(1) * (-2 / x.shape[1])


class CompiledSimilarity(torch.autograd.Function):
    """The similarity matrix of (units, batch) features, with compiled forward and closed-form backward passes."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _compute_similarity(x.detach())

    @staticmethod
    def backward(ctx, upstream_gradient):
        return _compute_similarity_gradient(
            ctx.saved_tensors[0].detach(), (upstream_gradient + upstream_gradient.T).contiguous()
        )


class CholeskyLogdet(torch.autograd.Function):
    """A log-determinant whose backward pass is one inverse, which is cheaper than differentiating Cholesky."""

    @staticmethod
    def forward(ctx, matrix):
        ctx.factor = torch.linalg.cholesky(matrix)
        return 2 * ctx.factor.diagonal().log().sum()

    @staticmethod
    def backward(ctx, upstream_gradient):
        return upstream_gradient * torch.cholesky_inverse(ctx.factor)


def compute_similarity(h, gamma=10.0):
    return CompiledSimilarity.apply((h.T * gamma**0.5).contiguous())


def compute_wld_direct(h):
    return compute_similarity(h).sum() - h.shape[1]


def compute_wld_logdet(h, eps=1e-3):
    return -CholeskyLogdet.apply(compute_similarity(h) + eps * torch.eye(h.shape[1], device=h.device))


def compute_wld_det(h):
    return -torch.exp(-compute_wld_logdet(h) / h.shape[1])


@cache
def _import_lightly_losses():
    return import_module("lightly.loss.vicreg_loss")


def compute_decov(h):
    """Return lightly's covariance loss, which differs from DeCov by a constant factor."""
    return _import_lightly_losses().covariance_loss(h)


def compute_vcreg(h):
    return _import_lightly_losses().variance_loss(h) + 0.04 * _import_lightly_losses().covariance_loss(h)
