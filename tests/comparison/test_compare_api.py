"""Tests of `unalike.compare` and its result."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import unalike

pytestmark = pytest.mark.usefixtures("short_training")


def create_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count).round(3)
    return pd.DataFrame({"x": x, "site": rng.choice(["a", "b"], row_count), "ill": np.where(x > 0, "yes", "no")})


def test_dataframe_api_matches_cli_on_equivalent_csv(cli):
    train_table, test_table = create_table(120, 0), create_table(40, 1)
    comparison = unalike.compare(train_table, "ill", test=test_table, methods="decov", seeds=2, groups="site")
    assert not list(Path().iterdir())
    pd.testing.assert_frame_equal(train_table, create_table(120, 0))
    train_table.to_csv("train.csv", index=False)
    test_table.to_csv("test.csv", index=False)
    options = "--target ill --test test.csv --methods decov --seeds 2 --group site --jobs 1"
    cli("compare", "train.csv", *options.split())
    saved_results = json.loads(Path("unalike-results/results.json").read_text())
    assert comparison.verdict.outcome == saved_results["verdict"]["outcome"]
    assert saved_results["verdict"]["text"] in str(comparison)
    assert comparison.to_dict()["gaps"] == saved_results["gaps"]
    assert comparison.table["test"].to_dict() == {
        name: np.mean(method["test_scores"]) for name, method in saved_results["methods"].items()
    }

    comparison.save("saved")
    assert list(unalike.load("saved").predict(test_table)) == list(comparison.model.predict(test_table))
    with pytest.raises(unalike.InputError, match="already holds"):
        comparison.save("saved")


@pytest.mark.parametrize(("target_kind", "seeds"), [("rare class", 2), ("regression", 1), ("learnable", 1)])
def test_report_warns_if_model_does_not_beat_constant_predictor(target_kind, seeds):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    y = {"rare class": np.arange(400) % 10 == 0, "regression": rng.normal(size=400), "learnable": x > 0}[target_kind]
    table = pd.DataFrame({"x": x, "y": y})
    comparison = unalike.compare(table[:200], test=table[200:], methods="decov", seeds=seeds)
    if target_kind == "regression":
        expected = r2_score(y[200:], np.full(200, y[:200].mean()))
    else:
        expected = np.mean(y[200:] == (y[:200].mean() > 0.5))
    assert comparison.to_dict()["constant"]["test_score"] == pytest.approx(
        expected, abs=0.02 if target_kind == "regression" else 0
    )
    assert ("no better than a constant" in str(comparison)) == (target_kind != "learnable")
    assert ("Recommended" in str(comparison)) == (target_kind == "learnable")


def test_group_count_above_limit_raises_before_training(monkeypatch):
    monkeypatch.setattr("unalike.data.limits.MAX_CLASS_COUNT", 50)
    table = create_table(120, 0).assign(site=np.arange(120) % 51)
    with pytest.raises(unalike.InputError, match=r"'site'.* 51 .* limit of 50"):
        unalike.compare(table, "ill", groups="site", progress=lambda *_: pytest.fail("trained"))
