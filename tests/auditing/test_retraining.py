"""Tests of `unalike.audit` on a training algorithm."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import ExtraTreeClassifier

import unalike

RNG = np.random.default_rng(0)
GROUP = RNG.choice(["clean", "<noisy>"], 400)
X = pd.DataFrame({"x": RNG.normal(size=400), "offset": 50.0 * (GROUP == "clean")})
Y = np.where(np.where(GROUP == "clean", X["x"] > 0, RNG.random(400) < 0.5), "yes", "no")


def test_memorized_group_has_largest_gap(tmp_path):
    result = unalike.audit(
        KNeighborsClassifier(1), X, Y, pd.Series(GROUP, name="kind"), sizes=[50, 200], draws=2, runs=30
    )
    assert result.groups["kind"]["gap"].to_dict() == pytest.approx({"<noisy>": 0.5, "clean": 0}, abs=0.08)
    assert result.classes.index.tolist() == ["no", "yes"]
    assert result.curves["kind"].index.unique("size").tolist() == [50, 200]
    assert result.specificity.loc["no", "gap"] == pytest.approx(result.classes.loc["yes", "gap"])
    assert result.subtask(["no"])["gap"] == pytest.approx(result.classes.loc["no", "gap"])
    result.to_html(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert "It could be class &#39;" in html
    assert html.index("&lt;noisy&gt;") < html.index("<img") < html.index("Bounds on")
    assert result.cells["kind"]["test_error"].xs("<noisy>", level=1).mean() == pytest.approx(0.5, abs=0.08)
    assert (result.cells["kind"]["train_error"] == 0).all()
    assert result.worst == {"kind": None}
    assert "<noisy>" not in html


def test_stochastic_estimator_is_reproducible_across_worker_counts():
    tables = [unalike.audit(ExtraTreeClassifier(), X, Y, runs=30, n_jobs=n_jobs).classes for n_jobs in (1, 2)]
    pd.testing.assert_frame_equal(*tables)


class SimulatedInterrupt(Exception):
    pass


def test_cached_runs_are_reused_only_for_same_learner_and_data(tmp_path):
    def create_learner(neighbor_count):
        return lambda x, y, x_query: KNeighborsClassifier(neighbor_count).fit(x, y).predict(x_query)

    def interrupt_at_run_12(finished_count, _):
        if finished_count == 12:
            raise SimulatedInterrupt

    with pytest.raises(SimulatedInterrupt):
        unalike.audit(create_learner(1), X, Y, runs=30, resume=tmp_path, progress=interrupt_at_run_12)
    for neighbor_count, x, expected_cached_count in [(1, X, 12), (3, X, 0), (1, X * 2, 0)]:
        finished_counts = []
        result = unalike.audit(
            create_learner(neighbor_count),
            x,
            Y,
            runs=30,
            resume=tmp_path,
            progress=lambda finished_count, _, finished_counts=finished_counts: finished_counts.append(finished_count),
        )
        assert finished_counts[0] == expected_cached_count
        pd.testing.assert_frame_equal(
            result.classes, unalike.audit(create_learner(neighbor_count), x, Y, runs=30).classes
        )


def test_low_run_count_warns():
    with pytest.warns(UserWarning, match="only 4 runs"):
        unalike.audit(KNeighborsClassifier(1), X, Y, runs=4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learner": Ridge()}, "regressor"),
        ({"learner": lambda x, y, x_query: np.zeros(len(x_query))}, "not a class"),
        ({"y": RNG.random(400)}, "class labels"),
        ({"groups": GROUP[:5]}, "each of the 400 rows"),
        ({"runs": 5}, "even"),
        ({"sizes": [300]}, "half of the rows"),
    ],
)
def test_invalid_arguments_raise_input_error(overrides, message):
    with pytest.raises(unalike.InputError, match=message):
        unalike.audit(**{"learner": KNeighborsClassifier(1), "X": X, "y": Y} | overrides)


def predict_nearest_neighbor(x, y, x_query):
    def parse_rows(rows):
        return np.array([row.split() for row in rows], float) if isinstance(rows, list) else rows

    return KNeighborsClassifier(1).fit(parse_rows(x), y).predict(parse_rows(x_query))


@pytest.mark.parametrize(
    "convert_rows", [np.asarray, pd.DataFrame, csr_array, lambda x: [f"{x0} {x1}" for x0, x1 in x]]
)
def test_duplicate_rows_do_not_mask_memorization(convert_rows):
    rng = np.random.default_rng(1)
    row_indices = rng.permutation(np.repeat(np.arange(200), 5))
    result = unalike.audit(
        predict_nearest_neighbor,
        convert_rows(rng.normal(size=(200, 2))[row_indices]),
        rng.integers(2, size=200)[row_indices],
        runs=30,
    )
    assert result.classes["gap"].mean() == pytest.approx(0.5, abs=0.08)
    assert result.classes["rows"].sum() == 200


def test_rows_of_one_subject_do_not_mask_memorization():
    rng = np.random.default_rng(2)
    patient_ids = np.repeat(np.arange(200), 4)
    x, y = (
        rng.normal(size=(200, 3))[patient_ids] + rng.normal(0, 1e-3, (800, 3)),
        rng.integers(2, size=200)[patient_ids],
    )
    assert unalike.audit(predict_nearest_neighbor, x, y, subjects=patient_ids, runs=30).classes[
        "gap"
    ].mean() == pytest.approx(0.5, abs=0.08)


def test_equal_rows_of_discrete_features_count_as_independent():
    rng = np.random.default_rng(3)
    x = rng.integers(6, size=(600, 2))
    result = unalike.audit(ExtraTreeClassifier(), x, x[:, 0] + rng.normal(size=600) > 2.5, runs=30)
    assert result.classes["rows"].sum() == 600


def test_group_count_above_limit_raises_before_training(monkeypatch):
    monkeypatch.setattr("unalike.data.limits.MAX_CLASS_COUNT", 50)
    with pytest.raises(unalike.InputError, match="51 groups"):
        unalike.audit(lambda *_: pytest.fail("trained"), X, Y, np.arange(400) % 51)


def test_retraining_is_logged_before_first_run(capsys):
    def interrupt_immediately(*_):
        raise SimulatedInterrupt

    with (
        pytest.raises(SimulatedInterrupt),
        pytest.warns(UserWarning, match="already fitted, but the audit retrains clones"),
    ):
        unalike.audit(KNeighborsClassifier(1).fit(X, Y), X, Y, progress=interrupt_immediately)
    assert "trains new models: 40 runs" in capsys.readouterr().err


def test_variance_between_runs_widens_intervals():
    def predict_constant(x, y, x_query, seed):
        return np.full(len(x_query), ["no", "yes"][seed % 2])

    error_table = unalike.audit(predict_constant, X, Y, runs=30).cells["class"]
    # Each run's error on a class is 0 or 1, so the effective sample size is 30 runs, not 200 rows.
    assert (error_table["test_high"] - error_table["test_low"]).min() > 2 * 1.96 * np.sqrt(0.2 / 30)
