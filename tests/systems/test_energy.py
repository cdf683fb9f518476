"""Test the energy-based regressor, generator and incremental classifier."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import unalike
from unalike import InputError
from unalike.systems import (
    EnergyGenerator,
    EnergyRegressor,
    IncrementalClassifier,
    Langevin,
    Schedule,
    class_stream,
    fit,
)
from unalike.systems.scorer import Scorer


def build_encoder(input_width=1, width=16):
    return nn.Sequential(nn.Linear(input_width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())


@given(st.integers(1, 40), st.integers(1, 4), st.integers(160, 400), st.integers(1, 5), st.integers(0, 99))
def test_piecewise_linear_kernel_matches_dense_scoring(width, depth, candidate_count, row_count, seed):
    torch.manual_seed(seed)
    scorer = Scorer(3, width, depth)
    reference_scorer = deepcopy(scorer).double()
    features, y, offsets, log_noise_density = (
        torch.randn(row_count, 3),
        torch.randn(row_count),
        2 * torch.randn(candidate_count),
        torch.randn(candidate_count),
    )
    offsets[0] = 0
    logits = (
        reference_scorer(reference_scorer.compute_context(features.double()), (y + offsets[:, None]).double()).T
        - log_noise_density
    )
    expected = nn.functional.cross_entropy(logits, torch.zeros(row_count, dtype=torch.long))
    actual = scorer.compute_nce_loss(scorer.compute_context(features), y, offsets, log_noise_density)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [
        torch.autograd.grad(3 * loss, list(module.parameters()))
        for loss, module in ((actual, scorer), (expected, reference_scorer))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3, check_dtype=False)
    grid = offsets.sort().values
    expected_scores = reference_scorer(
        reference_scorer.compute_context(features.double()), grid.double()[:, None].expand(-1, row_count)
    ).T
    torch.testing.assert_close(
        scorer.score_grid(scorer.compute_context(features), grid), expected_scores.float(), atol=1e-5, rtol=1e-4
    )


def test_nan_weights_yield_a_nan_loss():
    system = EnergyRegressor(build_encoder(), 16, (0, 1))
    system.scorer.layers[0].weight.data[0, 0] = torch.nan
    assert system.loss(torch.rand(4, 1), torch.rand(4)).isnan()


def test_regressor_learns_a_gaussian_with_unscaled_targets(device):
    x = torch.rand(2000, 1) * 2 - 1
    y = 5000 + 300 * x[:, 0] + 100 * torch.randn(2000)
    system = EnergyRegressor(build_encoder(), 16, (4000, 6000), width=16, candidates=256).to(device)
    fit(system, x, y, schedule=Schedule(15, 64, 0.01))
    assert system.log_likelihood(x, y).mean() == pytest.approx(-stats.norm(0, 100).entropy(), abs=0.06)
    assert system.predict([[0.5]]).item() == pytest.approx(5150, abs=25)
    assert system.predict([[0.0]], (0.05, 0.95))[0].tolist() == pytest.approx([4836, 5164], abs=35)
    assert torch.trapezoid(system.density([[0.2]])[0].double(), system.grid()) == pytest.approx(1, abs=1e-3)
    assert system.log_likelihood([[0.0]], [9000.0]) == -math.inf


def test_targets_outside_the_span_raise():
    with pytest.raises(InputError, match="y ranges from 0 to 9, outside span"):
        fit(EnergyRegressor(build_encoder(), 16, (0, 5)), torch.rand(10, 1), torch.arange(10.0))


def test_unclipped_langevin_chain_samples_the_gibbs_distribution():
    sampler = Langevin(400, step_size=0.01, noise=math.sqrt(0.02), clip=None, span=None)
    *_, x = sampler.chain(lambda x: (x - 3).square().sum(1), torch.zeros(4000, 1))
    assert (x.mean().item(), x.var().item()) == pytest.approx((3, 0.5), abs=0.04)


def test_generator_learns_two_clusters(device):
    x = torch.tensor([[2.0, 8.0], [8.0, 2.0]]).repeat(256, 1) + 0.3 * torch.randn(512, 2)
    system = EnergyGenerator(build_encoder(2, 32), 32, [2], span=(0, 10), buffer=256).to(device)
    fit(system, x, schedule=Schedule(25, 64, 0.02))
    nearest_cluster = torch.cdist(system.sample(200, 100), x[:2]).min(1)
    assert nearest_cluster.values.median() < 0.8
    assert 0.2 < nearest_cluster.indices.float().mean() < 0.8


def test_attachment_does_not_affect_langevin_steps():
    baseline_system = EnergyGenerator(build_encoder(2), 16, [2], sampler=Langevin(3), buffer=8)
    attached_system = deepcopy(baseline_system)
    attachment = unalike.attach(attached_system, attached_system.layer)
    for system in (baseline_system, attached_system):
        torch.manual_seed(1)
        system.loss(torch.rand(8, 2)).backward()
    assert torch.equal(baseline_system.replay, attached_system.replay)
    assert attachment.stats["pushes"] == 2


@pytest.mark.parametrize(("tasks", "negative_classes"), [(None, {0: 2, 2: 0}), ([[0, 1], [2, 3]], {0: 1, 2: 3})])
def test_negative_class_comes_from_the_task_or_the_batch(tasks, negative_classes):
    system, x, y = IncrementalClassifier(build_encoder(), 16, 4, tasks), torch.randn(4, 1), [0, 2, 2, 0]
    energies = system(x)
    expected = (
        sum(
            nn.functional.softplus(energies[i, label] - energies[i, negative_classes[label]])
            for i, label in enumerate(y)
        )
        / 4
    )
    torch.testing.assert_close(system.loss(x, torch.tensor(y)), expected)
    assert set(system.predict(100 * torch.randn(50, 1)).tolist()) <= {0, 2}


def test_single_class_batch_yields_zero_gradients():
    system = IncrementalClassifier(build_encoder(), 16, 3)
    system.loss(torch.randn(4, 1), torch.ones(4).long()).backward()
    assert all(parameter.grad.eq(0).all() for parameter in system.parameters())


def test_class_stream_follows_the_task_order():
    y, tasks = np.repeat(np.arange(6), [5, 9, 3, 20, 7, 7]), [[4, 1], [0, 5], [2, 3]]
    assert [set(y[row_indices].ravel()) for row_indices in class_stream(y, tasks, 5, 16)] == list(map(set, tasks))
    gradual_labels = y[class_stream(y, tasks, 50, 64, gradual=True)]
    assert np.bincount(gradual_labels.ravel()) / gradual_labels.size == pytest.approx([1 / 6] * 6, abs=0.015)
    assert set(gradual_labels[0, 0]) <= {4, 1, 0}
    assert {1, 0} <= set(gradual_labels[0, -1])
