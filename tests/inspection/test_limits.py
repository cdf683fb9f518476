"""Wide layers, the memory budget, and the report on layers that cannot be assessed."""

import numpy as np
import pytest
import torch
from torch import nn

import unalike
from tests import references
from tests.inspection.helpers import assert_inspections_match, inspect_without_estimate
from unalike.batching import streaming_statistics
from unalike.functional import probes
from unalike.inspection import activation_profile


def test_model_without_measurable_layers_raises_input_error():
    with pytest.raises(unalike.InputError, match="No layer was measured"):
        inspect_without_estimate(nn.Identity(), torch.randn(50, 4))


def test_skipped_layer_makes_the_result_inconclusive(monkeypatch):
    monkeypatch.setattr(activation_profile, "MAX_UNIT_COUNT", 7)
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3)), torch.randn(50, 6)
    assert inspect_without_estimate(model, x).summary() == [
        "The result is inconclusive: '0' could not be assessed.",
        "'0' was skipped: its 8 units exceed the limit of 7.",
    ]
    with pytest.raises(unalike.InputError, match="exceed the limit"):
        inspect_without_estimate(model, x, "0")


def test_insufficient_rows_make_the_result_inconclusive_without_findings():
    inspection = inspect_without_estimate(nn.Sequential(nn.Linear(6, 30), nn.ReLU()), torch.randn(3, 6))
    assert not inspection.findings
    assert inspection.summary()[0].startswith("The result is inconclusive")


@pytest.mark.parametrize("output_activation", [nn.Identity(), nn.Softmax(1)])
def test_binary_head_logits_are_not_duplicates(output_activation):
    model = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 2), output_activation)
    for layer in model[:2]:
        layer.weight.data[1] = -2 * layer.weight.data[0]
    inspection = inspect_without_estimate(model, torch.randn(50, 6))
    assert list(inspection.findings) == ["0"]
    assert inspection.table["duplicate_units"].sum() == 1


@pytest.mark.parametrize("row_count", [60, 400])
def test_sampled_metrics_of_a_wide_layer_match_streamed_metrics(monkeypatch, row_count):
    features = torch.randn(row_count, 20) @ torch.randn(20, 300) + torch.randn(row_count, 300) + 3
    features[:, 7], features[:, 290], features[:, 150] = 1, 2 - features[:, 4], 3 * features[:, 4]
    model = nn.Sequential(nn.LeakyReLU(1.0))
    streamed_inspection = inspect_without_estimate(model, features)
    monkeypatch.setattr("unalike.inspection.selection.LayerSelector.max_exact_unit_count", 100)
    monkeypatch.setattr("unalike.inspection.layers._CORRELATION_BLOCK_SIZE", 128)
    sampled_inspection = inspect_without_estimate(model, features)
    assert_inspections_match(sampled_inspection, streamed_inspection)
    layer = sampled_inspection.layers["0"]
    assert (layer.dead, layer.duplicates) == ([7], [[4, 150, 290]])
    assert np.allclose(layer.correlations, features.T.corrcoef().nan_to_num(), atol=1e-4)
    exact_similarity = references.wld_direct(features[:60] / features.square().mean().sqrt()) / (300 * 299)
    assert layer.values["wld_similarity"] == pytest.approx(exact_similarity.item(), abs=0.02)


def test_exceeding_the_memory_budget_lowers_max_rows(monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), torch.randn(600, 16)
    expected = inspect_without_estimate(model, x, max_rows=256)
    budget_bytes = 3 * streaming_statistics.StreamingStatistics(16, 16, 256, 2048).max_bytes
    monkeypatch.setattr(activation_profile, "MEMORY_BUDGET_BYTES", budget_bytes)
    inspection = inspect_without_estimate(model, x, max_rows=1024)
    assert inspection.table.equals(expected.table)
    assert "max_rows was lowered to 256" in inspection.notes[0]
    monkeypatch.setattr(activation_profile, "MEMORY_BUDGET_BYTES", budget_bytes // 2)
    with pytest.raises(unalike.InputError, match="Select fewer layers with layers="):
        inspect_without_estimate(model, x)


@pytest.mark.parametrize("row_count", [5, 40])
def test_probe_solver_handles_wide_and_tall_matrices(row_count):
    residuals, diagonal, right_hand_side = (
        torch.randn(row_count, 12).double(),
        torch.rand(12).double() + 0.1,
        torch.randn(12, 3).double(),
    )
    assert torch.allclose(
        (residuals.T @ residuals + diagonal.diag())
        @ probes._solve_diagonal_plus_gram(residuals, diagonal, right_hand_side),
        right_hand_side,
    )
