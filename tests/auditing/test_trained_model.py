"""Tests of `unalike.audit` on a trained model."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import unalike
from benchmarks import false_claims


def create_predictions(counts_by_cell):
    """Return predictions, labels and groups with each (class, group) cell's (row count, error count)."""
    rows = [
        ("no" if (label == "yes") == (i < error_count) else "yes", label, group)
        for (label, group), (row_count, error_count) in counts_by_cell.items()
        for i in range(row_count)
    ]
    table = pd.DataFrame(rows, columns=["prediction", "label", "sex"])
    return table["prediction"], table["label"], table["sex"]


# Group "f" has the lower overall error, because few of its rows are in class "yes", where its error is the highest.
TEST_COUNTS = {("no", "f"): (900, 9), ("no", "m"): (600, 60), ("yes", "f"): (100, 60), ("yes", "m"): (400, 120)}
TRAIN_COUNTS = {("no", "f"): (900, 9), ("no", "m"): (600, 60), ("yes", "f"): (100, 60), ("yes", "m"): (400, 0)}


def test_worst_cell_is_detected_in_group_with_lowest_error(tmp_path):
    result = unalike.audit(None, *create_predictions(TRAIN_COUNTS), test=create_predictions(TEST_COUNTS))
    assert result.groups["sex"]["test_error"].to_dict() == {"f": 0.069, "m": 0.18}
    assert (result.worst, result.most_overfit) == ({"sex": ("yes", "f")}, {"sex": ("yes", "m")})
    for cell, (row_count, error_count) in TEST_COUNTS.items():
        interval = result.table.loc[cell, ["test_low", "test_high"]].tolist()
        assert interval == pytest.approx(list(binomtest(error_count, row_count).proportion_ci()))
    assert result.table["gap"].tolist() == pytest.approx([0, 0, 0, 0.3])
    assert "class 'yes' with sex 'f', with an error of 60.0%" in str(result)
    result.save(tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["worst"] == {"sex": ["yes", "f"]}


def test_small_cell_is_candidate_but_not_worst():
    result = unalike.audit(None, test=create_predictions(TEST_COUNTS | {("yes", "x"): (2, 2)}))
    assert result.worst == {"sex": None}
    assert "could be class 'yes' with sex 'f', or class 'yes' with sex 'x'." in str(result)
    assert "gap" not in result.table


def test_cell_missing_from_test_split_has_zero_test_rows(tmp_path):
    result = unalike.audit(
        None, *create_predictions(TRAIN_COUNTS | {("yes", np.nan): (5, 1)}), test=create_predictions(TEST_COUNTS)
    )
    assert result.table["test_rows"].tolist() == [900, 600, 100, 400, 0]
    assert result.worst == {"sex": ("yes", "f")}
    result.save(tmp_path)


X = np.random.default_rng(0).normal(size=(300, 2))
Y = 1 * (X[:, 0] + X[:, 1] / 2 > 0)


class KeywordInputModel(nn.Module):
    def forward(self, values):
        return SimpleNamespace(logits=torch.stack([-values[:, 0], values[:, 0]], 1))


def test_all_model_types_are_audited_without_training(monkeypatch):
    estimator = LogisticRegression().fit([[-1, 0], [1, 0]], [0, 1])
    monkeypatch.setattr(LogisticRegression, "fit", lambda *_: pytest.fail("trained"))
    module = nn.Sequential(nn.Dropout(0.9), nn.Linear(2, 2, bias=False))
    module[1].weight.data = torch.tensor([[-1.0, 0], [1, 0]])
    expected = [np.mean((X[label == Y, 0] > 0) != label) for label in (0, 1)]
    for model, x in [
        (estimator, X),
        (module, pd.DataFrame(X)),
        (KeywordInputModel(), {"values": torch.tensor(X)}),
        (lambda x: np.where(x[:, 0] > 0, "1", "0"), X),
        (estimator.predict_proba, X),
    ]:
        assert unalike.audit(model, x, Y, test=(x, Y)).classes["test_error"].tolist() == pytest.approx(expected)
    assert module.training


def test_duplicate_test_rows_do_not_narrow_intervals():
    def predict_sign(x):
        return x[:, 0] > 0

    unique_row_table, duplicated_row_table = (
        unalike.audit(predict_sign, test=(np.tile(X, (repeat_count, 1)), np.tile(Y, repeat_count))).table
        for repeat_count in (1, 5)
    )
    pd.testing.assert_frame_equal(
        unique_row_table.drop(columns="test_rows"), duplicated_row_table.drop(columns="test_rows")
    )


def test_train_test_leakage_is_first_finding():
    labels = np.random.default_rng(1).integers(2, size=300)
    model = KNeighborsClassifier(1).fit(X[:200], labels[:200])
    first_finding = unalike.audit(model, X[:200], labels[:200], test=(X[50:], labels[50:])).findings[0]
    assert first_finding.startswith("150 of the 250 test rows also occur")
    assert f"other rows is {1 - model.score(X[200:], labels[200:]):.1%}" in first_finding


@pytest.mark.parametrize(
    ("model", "test_split", "message"),
    [
        (LogisticRegression(), (X, Y), "not been fitted"),
        (Ridge().fit(X, Y), (X, Y), "regressor"),
        (None, (X[:, 0], Y), "has continuous values"),
        (None, (Y, np.where(Y, "yes", "no")), "predictions are '0', '1', but the test labels are 'no', 'yes'"),
        (nn.Linear(2, 2), (X, Y + 1), "their indices"),
        (nn.Linear(2, 1), (X, Y), "a logit for each class"),
        (None, (Y, Y[:5]), "each of the 300 rows"),
        (nn.Linear(2, 2), None, "test="),
    ],
)
def test_invalid_arguments_raise_input_error(model, test_split, message):
    with pytest.raises(unalike.InputError, match=message):
        unalike.audit(model, test=test_split) if test_split else unalike.audit(model, X, Y)


def test_splits_with_different_attributes_raise_input_error():
    with pytest.raises(unalike.InputError, match="grouped by nothing, but the training rows by 'sex'"):
        unalike.audit(None, *create_predictions(TRAIN_COUNTS), test=create_predictions(TEST_COUNTS)[:2])


@pytest.mark.parametrize("name", false_claims.AUDIT_SCENARIOS)
def test_false_positive_rate_is_near_alpha(name):
    for simulate_claim in (false_claims.is_worst_cell_claimed, false_claims.is_any_cell_claimed):
        assert false_claims.estimate_rate(simulate_claim, false_claims.AUDIT_SCENARIOS[name], 300) <= 0.065
