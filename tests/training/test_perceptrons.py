from collections import OrderedDict
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from unalike.data.preprocessing import MatrixInputs
from unalike.models.architectures import Architecture
from unalike.models.networks import build_mlp
from unalike.training.perceptrons import is_stackable_perceptron
from unalike.training.schedule import Schedule
from unalike.training.supervised import fit_networks
from unalike.training.supervised_run import Regularizers, SupervisedRun

REGULARIZER_SETTINGS = [
    Regularizers(),
    Regularizers(),
    Regularizers(label_smoothing=0.2),
    Regularizers(norm_weight=0.05),
    Regularizers(input_lasso=0.03),
    Regularizers(penalty="wld-logdet", strength=0.5),
    Regularizers(penalty="decov", strength=0.2, norm_weight=0.01),
]


def create_runs(targets, settings, device="cpu"):
    inputs = MatrixInputs(np.random.default_rng(0).normal(size=(50, 4)))
    return [
        SupervisedRun(
            build_mlp([4], 3, regularizers.dropout, (9, 7)).double().to(device),
            inputs=inputs,
            targets=targets,
            row_indices=np.arange(i, 41 + i),
            schedule=Schedule(3, 10, 0.01 * (1 + i // 2)),
            regularizers=regularizers,
            seed=i,
        )
        for i, regularizers in enumerate(settings)
    ]


def copy_as_unstackable(run):
    """Return a copy of `run` whose model is an `nn.Sequential`, which is not recognized as the built-in MLP."""
    return replace(run, model=nn.Sequential(OrderedDict(deepcopy(run.model._modules))))


@pytest.mark.parametrize("targets", [np.arange(50) % 3, np.sin(np.arange(150.0)).reshape(50, 3)])
def test_stacked_training_equals_individual_training(targets, device):
    stacked_runs = create_runs(targets, REGULARIZER_SETTINGS, device)
    individual_runs = list(map(copy_as_unstackable, stacked_runs))
    for run, history, reference_run, expected in zip(
        stacked_runs, fit_networks(stacked_runs), individual_runs, fit_networks(individual_runs), strict=True
    ):
        assert history.train_loss == pytest.approx(expected.train_loss)
        torch.testing.assert_close(run.model.state_dict(), reference_run.model.state_dict())


def test_regularizers_match_their_definitions():
    outputs, y, weight, h = torch.randn(6, 3), torch.arange(6) % 3, torch.randn(5, 4), torch.randn(6, 7)
    regularizers = Regularizers(label_smoothing=0.2, input_lasso=0.5, norm_weight=3.0)
    expected = nn.CrossEntropyLoss(label_smoothing=0.2)(outputs, y) + 0.5 * weight.norm(dim=0).sum()
    torch.testing.assert_close(regularizers.compute_loss(outputs, y, weight), expected)
    torch.testing.assert_close(regularizers.compute_norm_term(h), 3 * h.norm(dim=1).square().mean())


def test_stacked_dropout_matches_torch_dropout():
    (run,) = create_runs(np.arange(50) % 3, [Regularizers(dropout=0.4, penalty="decov", strength=0.3)])
    reference_run = copy_as_unstackable(run)
    fit_networks([run])
    torch.manual_seed(run.seed)
    fit_networks([reference_run])
    torch.testing.assert_close(run.model.state_dict(), reference_run.model.state_dict())


def test_diverged_member_does_not_affect_other_members():
    stacked_runs = create_runs(np.arange(50) % 3, [Regularizers(norm_weight=float("inf")), Regularizers()])
    reference_run = copy_as_unstackable(stacked_runs[1])
    assert [history.diverged for history in fit_networks(stacked_runs)] == [True, False]
    fit_networks([reference_run])
    torch.testing.assert_close(stacked_runs[1].model.state_dict(), reference_run.model.state_dict())


def test_factory_mlp_is_not_stackable():
    (run,) = create_runs(np.arange(50) % 3, [Regularizers()])
    factory_architecture = Architecture(
        "user:factory", factory=lambda input_count, output_count: build_mlp([input_count], output_count)
    )
    assert is_stackable_perceptron(replace(run, model=Architecture("mlp").build([4], 3)))
    assert not is_stackable_perceptron(replace(run, model=factory_architecture.build([4], 3)))
