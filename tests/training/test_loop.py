from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from unalike.training.loop import TrainingRun, train_model, train_runs
from unalike.training.schedule import Schedule
from unalike.training.stack import ModelStack


def test_training_restores_best_epoch():
    model, weight_by_epoch = nn.Linear(1, 1), []

    def validate():
        weight_by_epoch.append(model.weight.item())
        return ([0.1, 0.9, 0.9, 0.3][len(weight_by_epoch) - 1],)

    history = train_model(model, lambda _: model.weight.sum(), np.arange(8), Schedule(4, 4), 0, validate)
    assert history.best_epoch == 1
    assert model.weight.item() == weight_by_epoch[1] != weight_by_epoch[3]


def test_epoch_uses_every_row_once():
    model, batches = nn.Linear(1, 1), []
    train_model(
        model,
        lambda row_indices: batches.append(row_indices) or model.weight.sum(),
        np.arange(5, 22),
        Schedule(1, 4),
        0,
    )
    assert sorted(np.concatenate(batches)) == list(range(5, 22))
    assert min(map(len, batches)) == 4


def test_divergence_is_recorded():
    model = nn.Linear(1, 1)
    assert train_model(model, lambda _: model.weight.sum() * torch.inf, np.arange(8), Schedule(4, 4), 0).diverged


@pytest.mark.parametrize(
    ("name", "create_optimizer"),
    [
        ("sgd", partial(torch.optim.SGD, momentum=0.9)),
        ("nesterov", partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        ("adam", torch.optim.Adam),
    ],
)
def test_optimizers_with_step_decay_match_torch_loop(name, create_optimizer):
    model, x = nn.Linear(3, 2), torch.randn(8, 3)
    reference_model = deepcopy(model)
    schedule = Schedule(6, 8, 0.1, 0.01, name, drops=(2, 4), drop=5)
    train_model(model, lambda row_indices: model(x[row_indices]).square().mean(), np.arange(8), schedule, 0)
    optimizer = create_optimizer(reference_model.parameters(), lr=0.1, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.2)
    for _ in range(6):
        optimizer.zero_grad()
        reference_model(x).square().mean().backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_plateau_reduces_learning_rate_and_then_stops_training():
    model, weight_by_epoch = nn.Linear(1, 1), []
    schedule = Schedule(20, 8, 1.0, 0.0, "sgd", momentum=0.0, drops=(), drop=2, patience=2)
    train_model(
        model,
        lambda _: model.weight.sum(),
        np.arange(8),
        schedule,
        0,
        lambda: weight_by_epoch.append(model.weight.item()) or (0,),
    )
    assert -np.diff(weight_by_epoch) == pytest.approx([1, 1, 0.5, 0.5])


def test_stacked_training_equals_individual_training():
    x = torch.randn(24, 3, dtype=torch.float64)
    stacked_models = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double() for _ in range(3)]
    individual_models = deepcopy(stacked_models)
    schedules = [Schedule(3, 8, 0.01, 0.5), Schedule(3, 8, 0.01, 0.5), Schedule(3, 8, 0.1, 0.0)]
    stack = ModelStack(stacked_models)

    def compute_loss(model, batch):
        return (model(batch)[:, 0] - batch[:, 0]).square().mean()

    runs = [TrainingRun(model, np.arange(24), schedules[seed], seed) for seed, model in enumerate(stacked_models)]
    train_runs(
        runs,
        lambda *row_indices: stack.map_members(partial(compute_loss, stacked_models[0]), x[np.stack(row_indices)]),
        stack,
    )
    for seed, model in enumerate(individual_models):
        train_model(
            model, lambda indices, model=model: compute_loss(model, x[indices]), np.arange(24), schedules[seed], seed
        )
        torch.testing.assert_close(stacked_models[seed](x), model(x), atol=1e-6, rtol=0)
