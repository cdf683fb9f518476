"""Tests of the retraining of the model that `compare` saves."""

import numpy as np
import pandas as pd
import pytest

import unalike
from unalike.comparison import final_model

pytestmark = pytest.mark.usefixtures("short_training")


def create_table(row_count, seed=0):
    x = np.random.default_rng(seed).normal(size=row_count)
    return pd.DataFrame({"x": x, "label": np.where(x > 0, "up", "down")})


@pytest.mark.parametrize("has_test_set", [False, True])
def test_saved_model_trains_on_all_rows_outside_user_test_set(has_test_set, monkeypatch):
    recorded_runs, fit_networks = [], final_model.fit_networks
    monkeypatch.setattr(final_model, "fit_networks", lambda runs: recorded_runs.extend(runs) or fit_networks(runs))
    train_table, test_table, progress_calls = create_table(1000), create_table(50, 1), []
    comparison = unalike.compare(
        train_table,
        test=test_table if has_test_set else None,
        methods="decov",
        seeds=1,
        progress=lambda *progress_args: progress_calls.append(progress_args),
    )
    *recipe_runs, final_run = recorded_runs
    assert final_run.row_indices.tolist() == list(range(1000))
    assert [len(run.row_indices) for run in recipe_runs] == 3 * [800 if has_test_set else 640]
    assert comparison.model.network.head.weight.equal(final_run.model.head.weight)
    assert comparison.model.preprocessing_config["columns"][0]["centre"] == pytest.approx(train_table["x"].median())
    assert comparison.to_dict()["saved_model"]["epochs"] == len(final_run.history.train_loss)
    assert f"from scratch on all 1,000 rows{' outside the test set' if has_test_set else ','}" in str(comparison)
    assert (comparison.model.predict(test_table) == test_table["label"]).mean() > 0.9
    assert progress_calls[-1][0] == progress_calls[-1][1]


def test_input_noise_is_disabled_for_noiseless_regression_target(monkeypatch):
    monkeypatch.setattr(final_model, "TABLE_RECIPES", ((3, 1.0), (3, 0.0)))
    train_table = create_table(1000).assign(label=lambda table: 3 * table["x"])
    assert unalike.compare(train_table, methods="decov", seeds=1).to_dict()["saved_model"]["input_noise"] == 0


def test_default_recipe_is_replaced_only_on_significant_gain():
    default_scores = np.tile([0.0, 1.0], 50)
    insignificant_scores, better_scores, best_scores = 1 - default_scores, default_scores.copy(), default_scores.copy()
    insignificant_scores[1], better_scores[:8], best_scores[:12] = 1, 1, 1
    assert final_model.select_recipe_index(np.stack([default_scores, default_scores, insignificant_scores])) == 0
    assert final_model.select_recipe_index(np.stack([default_scores, better_scores, best_scores])) == 2
