"""Tests of the feature metrics that the trainer callbacks log."""

import pickle

import pytest
import torch

import unalike
from tests.regularization.helpers import (
    SmallClassifier,
    compute_gradients,
    compute_rank_and_correlation,
    copy_and_attach,
    create_batch,
)
from unalike.integrations.attachment_state import collect_feature_metrics
from unalike.integrations.metrics import compute_feature_metrics, enable_feature_history
from unalike.penalties import WLDDirect
from unalike.regularization.feature_history import FeatureHistory
from unalike.regularization.gradient_regularizer import GradientRegularizer


def compute_metrics_from_batches(*batches):
    history = FeatureHistory(256)
    for rows in batches:
        history.add_batch(rows, None)
    return compute_feature_metrics(history)


@pytest.mark.parametrize("unit_count", [5, 300])
def test_history_accumulates_small_batches_and_evicts_the_oldest(unit_count):
    h = torch.randn(400, unit_count).relu() + torch.randn(400, 1)
    h[:, 0] = 0.1
    actual = compute_metrics_from_batches(*h.split(8))
    assert actual == pytest.approx(compute_rank_and_correlation(h[-256:]) | {"measured_rows": 256}, rel=1e-5)


def test_duplicate_units_have_effective_rank_one_and_correlation_one():
    h, rng_state = torch.randn(300, 1).repeat(1, 1500), torch.get_rng_state()
    assert compute_metrics_from_batches(h) == pytest.approx(
        {"effective_rank": 1, "correlation": 1, "measured_rows": 256}, rel=1e-3
    )
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_undefined_metrics_are_omitted():
    assert compute_metrics_from_batches() == compute_metrics_from_batches(torch.full((9, 3), torch.inf)) == {}
    assert compute_metrics_from_batches(torch.zeros(9, 3)) == {"effective_rank": 0, "measured_rows": 9}


def test_masked_regularization_records_only_the_selected_rows():
    (g, h), row_mask = torch.randn(2, 12, 4), torch.arange(12) % 3 > 0
    regularizer = GradientRegularizer(WLDDirect(), 0.3, 64, False)
    regularizer.feature_history = FeatureHistory(256)
    regularizer.regularize_with_mask(g, h, row_mask)
    assert torch.equal(regularizer.feature_history.get_valid_rows(), h[row_mask])


def test_metrics_match_inspect_and_do_not_change_gradients():
    model = copy_and_attach(SmallClassifier(), ["first", "act"])
    expected = compute_gradients(model)
    enable_feature_history(model)
    assert torch.equal(compute_gradients(model), expected)
    logged_metrics, table = (
        collect_feature_metrics(model),
        unalike.inspect(model, create_batch()[0], ["first", "act"]).table,
    )
    for layer in ("first", "act"):
        for name in ("effective_rank", "correlation"):
            assert logged_metrics[f"unalike/{layer}/{name}"] == pytest.approx(table.loc[layer, name], rel=1e-3)
    assert collect_feature_metrics(pickle.loads(pickle.dumps(model))) == {}
