"""Assertions on inspection results."""

from functools import partial

import pandas as pd
import pytest
import torch

import unalike
from unalike import functional

inspect_without_estimate = partial(unalike.inspect, estimate=False)


def assert_layer_matches_features(inspection, name, features, labels=None):
    """Assert that the statistics of layer `name` are those of `features`, whose last axis is the unit axis."""
    rows = features.detach().flatten(0, -2).double()
    row = inspection.table.loc[name]
    assert (row["rows"], row["units"]) == rows.shape
    assert inspection.layers[name].spectrum == pytest.approx(
        (torch.linalg.svdvals(rows) / len(rows) ** 0.5).numpy(), abs=1e-4
    )
    if labels is not None:
        assert row["rf"] == pytest.approx(functional.rf_statistic(rows, labels).item(), rel=1e-3)


def assert_inspections_match(actual, expected):
    pd.testing.assert_frame_equal(actual.table, expected.table, rtol=2e-3, atol=1e-4)
    assert actual.notes == expected.notes
