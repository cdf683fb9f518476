"""The findings of `inspect` on collapsed and healthy features, layer selection, and `SideBySide`."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import unalike
from unalike.diagnostics.redundancy import count_principal_components, estimate_null_component_count


def get_severities_by_kind(inspection):
    return {finding.kind: finding.weight for finding in inspection.advice}


def create_low_rank_matrix(row_count, unit_count, rank=3):
    return torch.randn(row_count, rank) @ torch.randn(rank, unit_count) / rank**0.5


@pytest.mark.parametrize(("row_count", "unit_count"), [(50, 64), (50, 384), (2000, 64), (300, 1200)])
@pytest.mark.parametrize("noise_std", [0.1, 0.1**0.5])
def test_noisy_rank_three_matrix_is_reported_as_collapsed(row_count, unit_count, noise_std):
    inspection = unalike.inspect(
        create_low_rank_matrix(row_count, unit_count) + noise_std * torch.randn(row_count, unit_count)
    )
    assert get_severities_by_kind(inspection) == {"collapse": "matters"}
    assert "collapsed onto 3 directions" in inspection.findings["embeddings"]


def test_high_mean_cosine_is_reported_as_a_cone():
    inspection = unalike.inspect((1 + 0.084 * torch.randn(500, 128)).numpy())
    assert inspection.table["mean_cosine"].item() == pytest.approx(1 / (1 + 0.084**2), abs=1e-3)
    assert get_severities_by_kind(inspection) == {"cone": "matters"}
    assert "mean cosine of 0.993" in str(inspection)


@pytest.mark.parametrize(
    ("row_count", "unit_count"), [(50, 8), (50, 768), (200, 200), (120, 1536), (5000, 64), (50_000, 32)]
)
@pytest.mark.parametrize("distribution", ["isotropic", "decaying", "rectified", "offset"])
def test_full_rank_matrix_has_no_findings(row_count, unit_count, distribution):
    features = torch.randn(row_count, unit_count)
    matrices_by_distribution = {
        "isotropic": features,
        "decaying": features / torch.arange(1, unit_count + 1) ** 0.5,
        "rectified": features.relu(),
        "offset": features + 2,
    }
    inspection = unalike.inspect(matrices_by_distribution[distribution])
    assert not inspection.advice
    assert inspection.summary()[0].startswith("No measured layer is collapsed")


def test_units_active_on_the_same_single_row_are_not_duplicates():
    features = torch.randn(50, 12)
    features[1:, :2] = 0
    assert not unalike.inspect(features).advice


@pytest.mark.parametrize(("row_count", "unit_count"), [(50, 500), (200, 200), (3000, 100)])
def test_directions_allowed_matches_independent_units(row_count, unit_count):
    features = np.random.default_rng(0).normal(size=(row_count, unit_count))
    measured_count = count_principal_components(0.95, np.linalg.svd(features - features.mean(0), compute_uv=False) ** 2)
    assert estimate_null_component_count(0.95, row_count, unit_count) == pytest.approx(measured_count, abs=2)
    assert unalike.inspect(features).table["directions"].item() == measured_count


def test_low_rank_explained_by_classes_has_normal_severity():
    y = torch.arange(300) % 4
    features = torch.randn(4, 64)[y] + 0.25 * torch.randn(300, 64)
    class_names = np.array(["a", "b", "c", "d"])[y]
    assert get_severities_by_kind(unalike.inspect(features)) == {"collapse": "matters"}
    assert get_severities_by_kind(unalike.inspect(features, y[torch.randperm(300)])) == {"collapse": "matters"}
    for inspection in (
        unalike.inspect(features, y),
        unalike.inspect((features, y)),
        unalike.inspect(pd.DataFrame(features), labels=class_names),
    ):
        assert get_severities_by_kind(inspection) == {"collapse": "normal"}
    assert [text.get_text() for text in inspection.plot_embedding().legends[0].texts] == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(5),), "shape \\(samples, units\\)"),
        ((torch.ones(5, 3), [0, 1]), "5 embeddings, but labels"),
        ((pd.DataFrame({"id": ["a", "b"], "x": [1, 2]}),), "must be numeric"),
        (("emb.npy",), "or a matrix"),
        ((nn.Linear(2, 2),), "data must be"),
    ],
)
def test_invalid_matrix_arguments_raise_input_error(arguments, message):
    with pytest.raises(unalike.InputError, match=message):
        unalike.inspect(*arguments)


@pytest.mark.parametrize(("rank", "severity"), [(5, "normal"), (1, "matters")])
def test_head_input_collapse_is_severe_only_if_rank_is_too_low_for_the_classes(rank, severity):
    model = nn.Sequential(nn.Linear(rank, 64), nn.Linear(64, 20))
    inspection = unalike.inspect(model, (torch.randn(400, rank), torch.arange(400) % 20), "0", estimate=False)
    assert get_severities_by_kind(inspection)["collapse"] == severity


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up_projection, self.activation, self.down_projection = (
            nn.LayerNorm(8),
            nn.Linear(8, 12),
            nn.ReLU(),
            nn.Linear(12, 8),
        )
        self.up_projection.bias.data[:2] = -100

    def forward(self, x):
        return x + self.down_projection(self.activation(self.up_projection(self.norm(x))))


class DeepNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stem = nn.Linear(8, 3), nn.Linear(8, 8)
        self.body = nn.Sequential(*(nn.Sequential(*(ResidualBlock() for _ in range(3))) for _ in range(2)))

    def forward(self, x):
        return self.head(self.body(self.stem(x)).mean(1))


BLOCK_NAMES = [f"body.{stage}.{block}" for stage in range(2) for block in range(3)]


def test_large_model_is_reported_by_block_with_merged_findings():
    inspection = unalike.inspect(DeepNetwork(), torch.randn(60, 5, 8), estimate=False)
    block_layer_names = [name for block in BLOCK_NAMES for name in (f"{block}.down_projection (input)", block)]
    assert list(inspection.table.index) == ["body.0.0 (input)", *block_layer_names, "head (input)", "(output)"]
    assert inspection.layers["body.1"] is inspection.layers["body.1.2"]
    (finding,) = inspection.advice
    assert (finding.kind, sorted(finding.layers)) == ("dead", block_layer_names[::2])
    assert str(finding).startswith("Dead units in 6 layers")
    assert "shrink" in finding.advice


@pytest.mark.parametrize(
    ("pattern", "expected_names"),
    [
        ("body.*", ["body.0", "body.1"]),
        ("body.?.?", BLOCK_NAMES),
        ("1.2.down_projection (input)", ["body.1.2.down_projection (input)"]),
        ("*.[12].up_projection", [f"{block}.up_projection" for block in BLOCK_NAMES if not block.endswith("0")]),
        (
            ["head", "body.1.*.down_projection (input)"],
            [*(f"{block}.down_projection (input)" for block in BLOCK_NAMES[3:]), "head"],
        ),
    ],
)
def test_glob_patterns_and_suffixes_select_layers(pattern, expected_names):
    assert list(unalike.inspect(DeepNetwork(), torch.randn(12, 5, 8), pattern, estimate=False).layers) == expected_names


def test_unmatched_pattern_raises_input_error():
    with pytest.raises(unalike.InputError, match=r"No layer matches 'blocks\.\*'"):
        unalike.inspect(DeepNetwork(), torch.randn(12, 5, 8), "blocks.*")


def test_side_by_side_describes_the_differences():
    features = torch.randn(400, 32)
    healthy_inspection, collapsed_inspection = unalike.inspect(features), unalike.inspect(features[:, :2].repeat(1, 16))
    sentences = unalike.SideBySide({"old": healthy_inspection, "new": collapsed_inspection}).summary()
    assert (
        f"new uses fewer directions than old in 'embeddings': 2 versus {healthy_inspection.table['directions'].item()}."
        in sentences
    )
    assert "new has more duplicate units than old in 'embeddings': 30 versus 0." in sentences
    equivalent_comparison = unalike.SideBySide({"old": healthy_inspection, "new": unalike.inspect(features.flip(1))})
    assert equivalent_comparison.summary() == ["old and new have similar metrics in every common layer."]
