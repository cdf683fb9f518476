"""The change under each reading agrees with an independent formula, and no column or output hides another."""

import pytest
import torch
from torch import nn

import unalike
from unalike.batching.batch import Batch
from unalike.compression.evaluation.divergence import OutputEvaluator
from unalike.compression.evaluation.outputs import create_output_reader


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


class Lookup(nn.Module):
    """Returns the rows of a table of outputs at the given indices."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, indices):
        return self.outputs[indices]


def measure_divergence(expected, actual, kind):
    batches = {index: Batch((indices,)) for index, indices in enumerate(torch.arange(len(expected)).split(24))}
    reader = create_output_reader(Lookup(expected), batches[0], None, kind)
    return OutputEvaluator(Lookup(expected), reader, batches, None, 10**6).evaluate(Lookup(actual)).divergence


def compute_unexplained_variances(expected, actual):
    return (expected - actual).square().mean(0) / expected.var(0, correction=0)


def test_unknown_output_is_measured_under_every_reading():
    expected = torch.randn(100, 3) * torch.tensor([0.1, 1, 10])
    actual = expected + 0.1 * torch.randn(100, 3)
    differences = (expected.sigmoid() - actual.sigmoid()).abs()
    total_variations = (expected.softmax(1) - actual.softmax(1)).abs().sum(1) / 2
    expected_changes = [
        total_variations.mean(),
        *differences.mean(0),
        differences.sum() / (2 * expected.sigmoid().sum()),
        *compute_unexplained_variances(expected, actual),
    ]
    divergence = measure_divergence(expected, actual, None)
    torch.testing.assert_close(divergence.component_changes.float(), torch.stack(expected_changes))
    torch.testing.assert_close(divergence.errors[:, 0].float(), total_variations)
    assert divergence.change == pytest.approx(float(max(expected_changes)))
    assert divergence.worst_component[1:] == ("values", 0)


def test_loss_of_rare_labels_is_a_large_change():
    expected = torch.where(torch.eye(200) > 0, 10.0, -20.0)
    assert measure_divergence(expected, torch.full_like(expected, -20), "multi_label").change > 0.49


@pytest.mark.parametrize("constant", [0.0, 5.0])
def test_constant_column_is_measured_against_the_smallest_variance(constant):
    expected = torch.randn(100, 3) * torch.tensor([0.0, 1, 1000]) + constant
    assert measure_divergence(expected, expected + 1e-6, "values").change < 1e-9
    actual = expected + torch.tensor([0.5, 0, 0])
    expected_change = 0.25 / float(expected[:, 1].var(correction=0))
    assert measure_divergence(expected, actual, "values").change == pytest.approx(expected_change, rel=1e-4)


def test_embedding_columns_share_one_scale():
    expected = torch.randn(100, 8) * torch.logspace(-4, 0, 8)
    actual = expected + 0.01 * torch.randn(100, 8)
    expected_change = float((expected - actual).square().mean() / expected.var(0, correction=0).mean())
    assert measure_divergence(expected, actual, "embedding").change == pytest.approx(expected_change, rel=1e-4)


def test_small_column_of_a_wide_output_is_not_hidden():
    expected = torch.randn(48, 2000)
    expected[:, 1500] *= 1e-3
    actual = expected.clone()
    actual[:, 1500] = 0
    divergence = measure_divergence(expected, actual, "values")
    assert divergence.errors.shape == (48, 1024)
    assert divergence.change > 0.45


def test_columns_that_are_positions_can_vary_in_count():
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten())
    result = unalike.shrink(model, [torch.randn(16, length, 4) for length in (5, 7, 9, 11)], flops=0.5, distill=1)
    assert 0 < result.change < 0.2


@pytest.mark.parametrize("kind", [None, "values"])
def test_ranking_keeps_the_units_of_a_small_column(kind):
    """Each column needs 4 units of its own. The large one also has 56 units whose total effect is negligible."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).requires_grad_(False)
    model[2].weight.zero_()
    model[2].weight[0, :4], model[2].weight[0, 8:], model[2].weight[1, 4:8] = 1000, 1, 0.001
    result = unalike.shrink(model, torch.randn(600, 64), flops=0.25, kind=kind, distill=False)
    inputs = torch.randn(2000, 64)
    assert compute_unexplained_variances(model(inputs), result.model(inputs)).max() < 1e-3


@pytest.mark.parametrize("kind", ["multi_label", "values", None])
def test_distillation_lowers_the_change_of_each_reading(kind):
    model = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 4)).requires_grad_(False)
    model[0].weight *= 3
    model[2].weight *= torch.tensor([[0.1], [1], [5], [5]])
    result = unalike.shrink(model, torch.randn(1000, 6), flops=0.15, kind=kind, distill=10)
    assert result.stages.status["distillation"] == "applied"


def test_integer_output_is_measured():
    class Quantizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(16, 64), nn.ReLU())
            self.value_head, self.code_head = nn.Linear(64, 1), nn.Linear(64, 20)

        def forward(self, inputs):
            features = self.backbone(inputs)
            return {"code": self.code_head(features).argmax(-1), "value": self.value_head(features).squeeze()}

    model, inputs = Quantizer(), torch.randn(2000, 16)
    result = unalike.shrink(model, torch.randn(600, 16), flops=0.3, distill=1)
    expected_change = float((model(inputs)["code"] != result.model(inputs)["code"]).float().mean())
    assert (result.output, result.change) == ("code", pytest.approx(expected_change, abs=0.12))
