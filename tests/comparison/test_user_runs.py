"""Tests of `unalike.compare_runs`."""

import json
import random

import joblib
import numpy as np
import pytest
import torch
from distributed import Client
from scipy import stats
from torch import nn

import unalike
from benchmarks import false_claims

X = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def run_training(seed, regularize):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    regularize(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[:64]), Y[:64]).backward()
        optimizer.step()
    return model(X[64:]).softmax(1)[range(32), Y[64:]]


def test_scores_match_user_function_with_method_attached(tmp_path):
    comparison = unalike.compare_runs(
        run_training, {"decov": lambda model: unalike.attach(model, penalty="decov"), "<idle>": id}, seeds=2
    )
    torch.manual_seed(2)
    expected_scores = run_training(2, lambda model: unalike.attach(model, penalty="decov"))
    assert comparison.scores["decov"][1] == pytest.approx(expected_scores.tolist())
    assert (comparison.scores["<idle>"] == comparison.scores["plain"]).all()
    assert (comparison.scores["decov"] != comparison.scores["plain"]).any()
    assert (unalike.compare_runs(run_training, "decov", seeds=2).scores["decov"] == comparison.scores["decov"]).all()
    comparison.to_html(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert comparison.verdict.text in html
    assert "<idle>" not in html


def create_noisy_run(gain, row_count=None, scale=1.0):
    return lambda seed: (
        scale * (np.random.default_rng([seed, round(100 * abs(gain))]).normal(gain, 0.1, row_count) + seed)
    )


def test_scalar_scores_match_paired_t_test():
    comparison = unalike.compare_runs({"old": create_noisy_run(0), "new": create_noisy_run(0.5)}, seeds=8)
    expected = stats.ttest_rel(comparison.scores["new"][:, 0], comparison.scores["old"][:, 0]).confidence_interval()
    assert comparison.table.loc["new", ["low", "high"]].tolist() == pytest.approx(list(expected))
    assert (comparison.verdict.outcome, comparison.verdict.method) == ("helps", "new")
    assert "against old" in str(comparison)


@pytest.mark.parametrize("row_count", [None, 50])
def test_verdict_is_scale_invariant_and_respects_higher_is_better(row_count):
    def compare_at_scale(scale, **options):
        return unalike.compare_runs(
            {"new": create_noisy_run(0.5, row_count, scale), "plain": create_noisy_run(0, row_count, scale)}, **options
        )

    unit_scale_result, small_scale_result, loss_result = (
        compare_at_scale(1),
        compare_at_scale(1e-6),
        compare_at_scale(1, higher_is_better=False),
    )
    assert [comparison.verdict.outcome for comparison in (unit_scale_result, small_scale_result, loss_result)] == [
        "helps",
        "helps",
        "hurts",
    ]
    assert small_scale_result.verdict.intervals["new"] == pytest.approx(
        1e-6 * np.array(unit_scale_result.verdict.intervals["new"])
    )
    assert loss_result.verdict.intervals["new"] == pytest.approx(unit_scale_result.verdict.intervals["new"])


def test_method_below_control_gives_controls_match():
    runs = {"plain": create_noisy_run(0, 50), "dropout": create_noisy_run(0.6, 50), "custom": create_noisy_run(0.5, 50)}
    assert unalike.compare_runs(runs, controls="dropout").verdict.outcome == "controls-match"


def test_seed_independent_scalar_scores_give_no_verdict():
    assert unalike.compare_runs({"plain": lambda _: 0.8, "new": lambda _: 0.9}).verdict.outcome == "too-few-seeds"


def test_rows_of_one_subject_count_as_one_observation():
    def create_duplicated_run(gain):
        return lambda seed: np.repeat(create_noisy_run(gain, 20)(seed), 3)

    unique_row_result = unalike.compare_runs({"plain": create_noisy_run(0, 20), "new": create_noisy_run(0.1, 20)})
    duplicated_row_result = unalike.compare_runs(
        {"plain": create_duplicated_run(0), "new": create_duplicated_run(0.1)}, subjects=np.repeat(range(20), 3)
    )
    assert duplicated_row_result.verdict.intervals["new"] == pytest.approx(unique_row_result.verdict.intervals["new"])


def test_global_generators_are_paired_by_seed_and_restored():
    def sample_global_generators(_):
        return [random.random(), np.random.random(), torch.rand(1).item()]  # noqa: NPY002

    initial_states = random.getstate(), torch.get_rng_state().tolist()
    scores = unalike.compare_runs({"plain": sample_global_generators, "same": sample_global_generators}, seeds=2).scores
    assert (scores["plain"] == scores["same"]).all()
    assert (scores["plain"][0] != scores["plain"][1]).all()
    assert initial_states == (random.getstate(), torch.get_rng_state().tolist())


def test_interrupted_call_resumes_unless_code_changed(tmp_path):
    def count_cached_runs(training_function, interrupt_count):
        finished_counts = []

        def record_progress(finished_count, _):
            finished_counts.append(finished_count)
            if finished_count == interrupt_count:
                raise TimeoutError

        try:
            unalike.compare_runs(training_function, "decov", seeds=2, out=tmp_path, progress=record_progress)
        except TimeoutError:
            assert interrupt_count
        return finished_counts[0]

    assert count_cached_runs(run_training, interrupt_count=3) == 0
    assert count_cached_runs(lambda seed, regularize: 1 - run_training(seed, regularize), interrupt_count=1) == 0
    assert count_cached_runs(run_training, interrupt_count=None) == 3
    saved_results = json.loads((tmp_path / "results.json").read_text())
    assert saved_results["verdict"] == unalike.compare_runs(run_training, "decov", seeds=2).to_dict()["verdict"]


def test_dask_cluster_matches_local_results():
    with Client(processes=False, n_workers=1, dashboard_address=None), joblib.parallel_config("dask"):
        distributed_result = unalike.compare_runs(run_training, "decov", seeds=2, n_jobs=-1)
    assert distributed_result.to_dict() == unalike.compare_runs(run_training, "decov", seeds=2).to_dict()


def run_without_training(seed, regularize):
    regularize(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    return 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda seed, regularize: 0.5,), "never called regularize"),
        ((run_without_training,), "never applied a penalty gradient"),
        ((run_training, ["decof"]), "Did you mean 'decov'"),
        ((run_training, []), "nothing to compare"),
        (({"plain": create_noisy_run(0), "new": lambda _: {"accuracy": 1}},), "new returned dict"),
        (({"plain": create_noisy_run(0), "new": lambda _: np.ones((3, 2))},), r"shape \(3, 2\)"),
        (({"plain": create_noisy_run(0), "new": lambda _: np.nan},), "not finite on seed 1"),
        (({"plain": create_noisy_run(0, 4), "new": create_noisy_run(0, 5)},), "same test rows"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(unalike.InputError, match=message):
        unalike.compare_runs(*arguments)


@pytest.mark.parametrize("name", false_claims.COMPARISON_SCENARIOS)
def test_false_positive_rate_is_low_and_power_is_high(name):
    scenario = false_claims.COMPARISON_SCENARIOS[name]
    # At a true rate of 5%, the rate in 150 simulations exceeds 10% with probability 1/300.
    assert false_claims.estimate_rate(false_claims.is_difference_claimed, scenario, 150) <= 0.1
    assert false_claims.estimate_rate(false_claims.is_gain_detected, scenario, 20) >= 0.7
