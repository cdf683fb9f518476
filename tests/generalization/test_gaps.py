import numpy as np
import pytest

from unalike import InputError
from unalike.generalization import class_gaps


def simulate_split(rng, error_rates, rows_per_class):
    labels = np.repeat(np.arange(len(error_rates)), rows_per_class)
    return np.where(rng.random(len(labels)) < np.asarray(error_rates)[labels], -1, labels), labels


def test_interval_matches_newcombe_example():
    # Example (a) of Newcombe (1998): 56/70 against 48/80.
    gaps = class_gaps(1 * (np.arange(80) < 48), np.zeros(80), 1 * (np.arange(70) < 56), np.zeros(70))
    assert gaps.table.loc[0, ["gap", "low", "high"]].tolist() == pytest.approx([0.2, 0.0524, 0.3339], abs=1e-4)


def test_equal_true_gaps_are_attributed_to_noise():
    rng = np.random.default_rng(0)
    gaps = class_gaps(*simulate_split(rng, [0.1] * 1000, 200), *simulate_split(rng, [0.25] * 1000, 50))
    assert gaps.noise_share > 0.9
    assert np.allclose(gaps.summary["observed"], gaps.summary["noise_alone"], rtol=0.1)
    assert gaps.summary.loc["worst 10%", "observed"] == pytest.approx(gaps.table["gap"].nlargest(100).mean())
    assert 0.93 < ((gaps.table["low"] < 0.15) & (gaps.table["high"] > 0.15)).mean() < 0.97


def test_different_true_gaps_are_not_attributed_to_noise():
    rng = np.random.default_rng(0)
    assert (
        class_gaps(*simulate_split(rng, [0] * 20, 500), *simulate_split(rng, np.linspace(0, 0.6, 20), 500)).noise_share
        < 0.03
    )


def test_class_absent_from_one_split_has_nan_gap():
    gaps = class_gaps([*"abc"], [*"abc"], [*"bbd"], [*"abd"])
    assert gaps.table["test_rows"].to_dict() == {"a": 1, "b": 1, "c": 0, "d": 1}
    assert gaps.table["gap"].isna().tolist() == [False, False, True, True]
    assert gaps.summary.loc["mean", "observed"] == 0.5


def test_gaps_by_group_require_groups_for_both_splits():
    assert class_gaps([0, 1], [0, 1], [1, 1], [0, 1], [*"fm"], [*"fm"]).table["gap"].to_dict() == {"f": 1, "m": 0}
    with pytest.raises(InputError, match="both splits"):
        class_gaps([0], [0], [0], [0], ["f"])
