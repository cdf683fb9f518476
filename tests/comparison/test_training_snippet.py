"""Tests that the code in a report trains to the same weights as the comparison's training loop."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from unalike.comparison.training_snippet import generate_training_code
from unalike.training.schedule import Schedule
from unalike.training.supervised import fit_networks
from unalike.training.supervised_run import Regularizers, SupervisedRun

SCHEDULE = {"epochs": 6, "batch_size": 8, "learning_rate": 0.02, "weight_decay": 0.3}


class Net(nn.Module):
    def __init__(self, output_count):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Tanh()), nn.Linear(6, output_count)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize(
    ("regularizer_settings", "is_regression"),
    [
        ({}, True),
        ({"penalty": "decov", "strength": 0.3}, False),
        ({"penalty": "ldm", "strength": 0.3}, False),
        ({"dropout": 0.3}, False),
        ({"label_smoothing": 0.1}, False),
        ({"norm_weight": 0.1, "input_lasso": 0.1}, False),
    ],
)
def test_generated_code_reproduces_training_loop_weights(regularizer_settings, is_regression):
    x = torch.randn(60, 3)
    y = x[:, :1] ** 2 if is_regression else (x[:, 0] > 0).long()
    snippet_model = Net(1 if is_regression else 2)
    reference_model = copy.deepcopy(snippet_model)
    reference_model.head = nn.Sequential(nn.Dropout(regularizer_settings.get("dropout", 0)), reference_model.head)
    snippet_scores, reference_scores = (iter([1, 2, 3, 5, 5, 4]) for _ in range(2))  # Epoch 4 is the best.

    namespace = {}
    exec(generate_training_code(SCHEDULE | regularizer_settings, is_regression), namespace)
    torch.manual_seed(1)
    namespace["train"](snippet_model, x, y, lambda _: next(snippet_scores))
    run_options = {"inputs": x, "targets": y.numpy(), "regularizers": Regularizers(**regularizer_settings)}
    torch.manual_seed(1)
    fit_networks(
        [
            SupervisedRun(
                reference_model, np.arange(60), Schedule(**SCHEDULE), 1, lambda: next(reference_scores), **run_options
            )
        ]
    )
    torch.testing.assert_close(list(snippet_model.parameters()), list(reference_model.parameters()), atol=1e-4, rtol=0)
