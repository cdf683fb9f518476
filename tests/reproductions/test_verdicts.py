"""Test how claims are evaluated against measured scores."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from unalike.reproductions.baselines import Baseline
from unalike.reproductions.catalog import EXPERIMENTS
from unalike.reproductions.experiment import Claim, Design, Experiment
from unalike.reproductions.methods import BASELINE_METHOD
from unalike.reproductions.report import build_tables, format_summary
from unalike.reproductions.verdicts import classify_interval, evaluate_claims

LOWER_ERROR_CLAIM = Claim("", "s", "error", "new", direction=-1)
SMALLER_GAP_CLAIM = Claim("", "s", "gap", "new", direction=-1, guard_metric="error")
PUBLISHED_BASELINE = Baseline("s", "error", 8.0, random_guess_score=90)


def create_experiment(claim, baselines=(PUBLISHED_BASELINE,)):
    return Experiment("test", "", "", Design({}, ""), [claim], baselines)


def compute_verdict(method_scores, claim=LOWER_ERROR_CLAIM, baselines=(PUBLISHED_BASELINE,)):
    return evaluate_claims(create_experiment(claim, baselines), {"s": method_scores})[0].verdict


def create_seed_values(mean):
    return [mean - 0.1, mean, mean + 0.1]


def create_error_scores(mean):
    return {"error": create_seed_values(mean)}


@pytest.mark.parametrize(
    ("published", "interval", "expected"),
    [
        ((10, 9), (-0.5, -0.1), "reproduced"),
        ((10, 9), (-0.9, 0.4), "not reproduced"),
        ((10, 9), (0.0, 0.0), "not reproduced"),
        ((10, 9), (-1.1, 0.4), "inconclusive"),
        (None, (-0.1, 0.4), "inconclusive"),
        (None, (0.1, 0.4), "not reproduced"),
        ((10, 9), (math.nan, math.nan), "inconclusive"),
    ],
)
def test_interval_and_published_effect_determine_the_verdict(published, interval, expected):
    assert classify_interval(Claim("", "", "error", "new", BASELINE_METHOD, -1, published), *interval) == expected


def test_interval_is_paired_and_controls_get_extra_results():
    baseline_errors, method_errors = [5.0, 9.0, 7.0], [4.0, 8.2, 6.1]
    scores = {
        BASELINE_METHOD: {"error": baseline_errors},
        "new": {"error": method_errors},
        "control": {"error": baseline_errors},
    }
    claim_result, control_result = evaluate_claims(create_experiment(LOWER_ERROR_CLAIM), {"s": scores})
    expected_interval = stats.ttest_rel(method_errors, baseline_errors).confidence_interval()
    assert (claim_result.interval_low, claim_result.interval_high) == pytest.approx(expected_interval)
    assert claim_result.verdict == "reproduced"
    assert (control_result.claim.method, control_result.verdict) == ("control", "extra")


@pytest.mark.parametrize(("baseline_error", "expected"), [(3, "reproduced"), (9.9, "reproduced"), (10.1, "not tested")])
def test_baseline_error_may_exceed_the_published_error_by_25_percent(baseline_error, expected):
    scores = {BASELINE_METHOD: create_error_scores(baseline_error), "new": create_error_scores(baseline_error - 1)}
    assert compute_verdict(scores) == expected


@given(st.floats(10.01, 100), st.lists(st.floats(0, 100), min_size=3, max_size=3))
def test_claim_is_not_tested_if_the_baseline_misses_its_threshold(baseline_error, method_errors):
    scores = {BASELINE_METHOD: create_error_scores(baseline_error), "new": {"error": method_errors}}
    assert compute_verdict(scores) == "not tested"


@pytest.mark.parametrize(("published_accuracy", "expected"), [(92, 90), (30, 24)])
def test_accuracy_threshold_limits_both_the_error_ratio_and_the_accuracy_ratio(published_accuracy, expected):
    assert Baseline("s", "accuracy", published_accuracy, is_error=False).threshold == pytest.approx(expected)


@pytest.mark.parametrize(
    ("baseline_scores", "baselines"),
    [
        (create_error_scores(8), []),
        (create_error_scores(8), [Baseline("another", "error", 8)]),
        (create_error_scores(8), [PUBLISHED_BASELINE, Baseline("s", "never measured", 8)]),
        (create_error_scores(8), [Baseline("s", "error", 7.9, is_published=False)]),
        ({"error": [8, 8, None]}, [PUBLISHED_BASELINE]),
        (create_error_scores(8) | {"diverged": [0, 1, 0]}, [PUBLISHED_BASELINE]),
    ],
)
def test_claim_is_not_tested_if_a_baseline_is_missing_or_invalid(baseline_scores, baselines):
    scores = {BASELINE_METHOD: baseline_scores, "new": create_error_scores(7)}
    assert compute_verdict(scores, baselines=baselines) == "not tested"


@pytest.mark.parametrize(
    ("metric_scores", "expected"),
    [
        (create_error_scores(48), "not reproduced"),
        (create_error_scores(50), "collapsed"),
        ({"error": [None, 1, 1], "diverged": [1, 0, 0]}, "diverged"),
        (create_error_scores(7) | {"diverged": [1, 0, 0]}, "diverged"),
    ],
)
def test_method_that_fails_to_train_is_reported_as_collapsed_or_diverged(metric_scores, expected):
    assert compute_verdict({BASELINE_METHOD: create_error_scores(8), "new": metric_scores}) == expected


def test_claim_against_a_collapsed_method_is_not_tested():
    scores = {BASELINE_METHOD: create_error_scores(8), "new": create_error_scores(7), "old": create_error_scores(89)}
    assert compute_verdict(scores, Claim("", "s", "error", "new", "old", -1)) == "not tested"


@pytest.mark.parametrize("is_error", [True, False])
@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (create_seed_values(7.5), "reproduced"),
        ([7, 9, 8.3], "inconclusive"),
        (create_seed_values(12), "not reproduced"),
    ],
)
def test_smaller_gap_is_reproduced_only_if_the_error_does_not_rise(errors, expected, is_error):
    def convert_errors(values):
        return [value if is_error else 100 - value for value in values]

    scores = {
        BASELINE_METHOD: {"error": convert_errors(create_seed_values(8)), "gap": create_seed_values(6)},
        "new": {"error": convert_errors(errors), "gap": create_seed_values(2)},
    }
    baseline = Baseline("s", "error", *convert_errors([8]), is_error=is_error)
    assert compute_verdict(scores, SMALLER_GAP_CLAIM, [baseline]) == expected


def test_every_smaller_gap_claim_has_a_guard_metric_with_a_baseline():
    gap_claims = [
        (claim, {baseline.metric for baseline in experiment.baselines if baseline.setting == claim.setting})
        for experiment in EXPERIMENTS.values()
        for claim in experiment.claims
        if "gap" in claim.metric and claim.direction < 0 and isinstance(claim.baseline, str)
    ]
    assert gap_claims
    assert all(claim.guard_metric in baseline_metrics for claim, baseline_metrics in gap_claims)


def test_collapsed_control_is_not_counted_as_a_claim():
    scores = {
        BASELINE_METHOD: create_error_scores(8),
        "new": create_error_scores(7),
        "control": create_error_scores(89),
    }
    experiment, results = create_experiment(LOWER_ERROR_CLAIM), {"scale": "cpu", "scores": {"s": scores}}
    assert format_summary(experiment, results) == "Claims: 1 reproduced."
    assert build_tables(experiment, results)["s: error"][-1][-1] == "collapsed"
