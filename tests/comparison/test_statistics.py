"""Tests of the confidence intervals and verdicts on simulated scores."""

import numpy as np
import pytest
from scipy import stats

from unalike.comparison.statistics import PairedScores
from unalike.comparison.verdict import compute_verdict, recommend_method

CONTROLS = ["c1", "c2", "c3"]
METHODS = ["plain", *CONTROLS, "d1", "d2", "d3", "d4"]
SIMULATION_COUNT = 2000


def simulate_scores(rng, seed_noise, row_noise, gains=None, instability_factor=1.0, row_count=300, seed_count=5):
    """Return 0/1 scores on rows that all seeds share, for methods whose accuracies differ only by `gains`."""
    shared_effect = rng.normal(size=row_count) + rng.normal(0, 0.1, (seed_count, 1))
    scores = {}
    for name in METHODS:
        method_seed_noise = seed_noise * (instability_factor if name == "d1" else 1)
        latent_scores = (
            shared_effect + rng.normal(0, row_noise, row_count) + rng.normal(0, method_seed_noise, (seed_count, 1))
        )
        latent_std = np.sqrt(1.01 + row_noise**2 + method_seed_noise**2 + 0.3**2)
        threshold = latent_std * stats.norm.isf(0.75 + (gains or {}).get(name, 0))
        scores[name] = (latent_scores + rng.normal(0, 0.3, (seed_count, row_count)) > threshold).astype(float)
    return scores


REGIMES = {"seeds dominate": (0.3, 0.0), "rows dominate": (0.0, 0.6), "both": (0.1, 0.3)}


@pytest.mark.parametrize("regime", [*REGIMES, "one unstable method"])
def test_false_positive_rate_is_near_alpha(regime):
    rng = np.random.default_rng(0)
    noise_levels, instability_factor = (REGIMES[regime], 1) if regime in REGIMES else ((0.03, 0.0), 10)
    verdicts = [
        compute_verdict(simulate_scores(rng, *noise_levels, instability_factor=instability_factor), CONTROLS)
        for _ in range(SIMULATION_COUNT)
    ]
    false_positive_rate = np.mean(
        [verdict.outcome in ("helps", "controls-match", "control-helps") for verdict in verdicts]
    )
    print(f"false positive rate, {regime}: {false_positive_rate:.1%}")
    assert false_positive_rate <= 0.065


@pytest.mark.parametrize("regime", REGIMES)
def test_gain_of_four_standard_errors_is_detected(regime):
    rng = np.random.default_rng(1)
    null_simulations = (simulate_scores(rng, *REGIMES[regime]) for _ in range(500))
    gain = 4 * np.std(
        [scores[name].mean() - scores["plain"].mean() for scores in null_simulations for name in METHODS[1:]]
    )
    verdicts = [
        compute_verdict(simulate_scores(rng, *REGIMES[regime], {"d2": gain}), CONTROLS) for _ in range(SIMULATION_COUNT)
    ]
    power = np.mean([(verdict.outcome, verdict.method) == ("helps", "d2") for verdict in verdicts])
    print(f"power, {regime}: {power:.1%}")
    assert power >= 0.8


def test_single_variance_source_matches_paired_t_test():
    rng = np.random.default_rng(2)
    row_scores = rng.normal(size=50)
    row_estimate = PairedScores({"a": np.tile(row_scores, (4, 1)), "b": np.zeros((4, 50))}).estimate_difference(
        "a", "b"
    )
    assert row_estimate.compute_interval(1) == pytest.approx(
        tuple(stats.ttest_1samp(row_scores, 0).confidence_interval())
    )
    seed_scores = rng.normal(size=(6, 1))
    seed_estimate = PairedScores({"a": np.tile(seed_scores, 5000), "b": np.zeros((6, 5000))}).estimate_difference(
        "a", "b"
    )
    assert seed_estimate.compute_interval(1) == pytest.approx(
        tuple(stats.ttest_1samp(seed_scores[:, 0], 0).confidence_interval()), rel=1e-4
    )


def test_duplicates_within_cluster_do_not_narrow_interval():
    scores = {name: np.random.default_rng(seed).normal(size=(3, 30)) for seed, name in enumerate("ab")}
    duplicated_scores = PairedScores(
        {name: np.tile(method_scores, 4) for name, method_scores in scores.items()}, None, np.tile(np.arange(30), 4)
    )
    assert duplicated_scores.estimate_difference("a", "b").compute_interval(1) == pytest.approx(
        PairedScores(scores).estimate_difference("a", "b").compute_interval(1)
    )


def test_cross_validation_uses_nadeau_bengio_variance():
    fold_scores = np.array([0.1, 0.5, -0.2, 0.3, 0.9])
    folds = np.repeat(np.arange(5), 40)
    paired_scores = PairedScores({"a": np.tile(fold_scores[folds], (3, 1)), "b": np.zeros((3, 200))}, folds)
    difference = paired_scores.estimate_difference("a", "b")
    assert difference.standard_error**2 == pytest.approx((1 / 5 + 1 / 4) * fold_scores.var(ddof=1))
    assert difference.degrees_of_freedom == pytest.approx(4)


@pytest.mark.parametrize(
    ("gains", "expected_outcome", "expected_method"),
    [
        ({}, "no-difference", "plain"),
        ({"d1": 0.15}, "helps", "d1"),
        ({"d1": 0.1, "c2": 0.15}, "controls-match", "c2"),
        ({"c2": 0.15}, "control-helps", "c2"),
        ({"d1": -0.2, "d2": -0.2, "d3": -0.2, "d4": -0.2}, "hurts", "plain"),
    ],
)
def test_simulated_gains_give_expected_outcome_and_recommendation(gains, expected_outcome, expected_method):
    scores = simulate_scores(np.random.default_rng(3), 0.02, 0.1, gains)
    assert compute_verdict(scores, CONTROLS).outcome == expected_outcome
    assert recommend_method(scores) == expected_method


def test_one_seed_gives_no_verdict():
    scores = simulate_scores(np.random.default_rng(3), 0, 0, {"d1": 0.2}, seed_count=1)
    assert compute_verdict(scores, CONTROLS).outcome == "too-few-seeds"
