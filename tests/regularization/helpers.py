"""A small classifier, a seeded batch and gradient helpers for the regularization tests."""

from copy import deepcopy

import numpy as np
import torch
from scipy.stats import entropy
from torch import nn

import unalike
from tests import references


class SmallClassifier(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.first = nn.Linear(6, 12)
        self.act = nn.ReLU(inplace)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.act(self.first(x)))


def create_batch(row_count=24):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(row_count, 6, generator=generator), torch.randint(3, (row_count,), generator=generator)


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def compute_gradients(model, row_count=24, loss_scale=1.0):
    x, y = create_batch(row_count)
    weight = next(model.parameters())
    model.zero_grad()
    (loss_scale * nn.functional.cross_entropy(model(x.to(weight)), y.to(weight.device))).backward()
    return flatten_gradients(model) / loss_scale


def copy_and_attach(model, *args, **kwargs):
    model_copy = deepcopy(model)
    unalike.attach(model_copy, *args, **kwargs)
    return model_copy


def compute_expected_gradients(model, penalty=references.wld_blocks, strength=0.3):
    """Return the gradients of a `SmallClassifier`, with the penalty gradient from the reference implementation."""
    x, y = create_batch()
    model.zero_grad()
    h = model.act(model.first(x.to(model.head.weight)))
    h.register_hook(lambda g: references.compute_regularized_gradient(g, h, penalty, strength))
    nn.functional.cross_entropy(model.head(h), y.to(h.device)).backward()
    return flatten_gradients(model)


def compute_rank_and_correlation(h):
    h = h.detach().double().numpy()
    absolute_correlations = np.abs(np.corrcoef(h[:, h.std(0) > 0].T))
    return {
        "effective_rank": np.exp(entropy(np.linalg.svd(h, compute_uv=False))),
        "correlation": absolute_correlations[np.triu_indices_from(absolute_correlations, 1)].mean(),
    }


def count_hooks(model):
    hook_dict_names = [
        "_forward_hooks",
        "_forward_pre_hooks",
        "_forward_pre_hooks_with_kwargs",
        "_forward_hooks_always_called",
    ]
    return sum(len(getattr(module, name)) for module in model.modules() for name in hook_dict_names)
