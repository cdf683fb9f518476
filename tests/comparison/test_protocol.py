"""Tests of the tuning budget and the separation of test rows in a comparison."""

from collections import Counter

import numpy as np
import pytest

from tests.data.helpers import create_classification_dataset
from unalike.comparison import protocol
from unalike.comparison.result import serialize_comparison
from unalike.comparison.setup import ComparisonOptions, ComparisonSetup

pytestmark = pytest.mark.usefixtures("short_training")


def run_on_dataset(dataset, options):
    return protocol.run_comparison(ComparisonSetup(dataset, options))[0]


def generate_blobs(row_count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=row_count)
    return rng.normal(size=(row_count, 3)) + 6 * np.eye(3)[y], y


def test_tuning_budgets_are_equal_and_final_seeds_are_new_and_paired():
    results = serialize_comparison(
        run_on_dataset(
            create_classification_dataset(generate_blobs(200), generate_blobs(50, 1)), ComparisonOptions(seed_count=3)
        )
    )
    tuning_trials = [trial for trial in results["trials"] if trial["stage"] == "tuning"]
    assert Counter(trial["method"] for trial in tuning_trials[12:]) == dict.fromkeys(results["methods"], 3)
    assert len(results["methods"]) == 8
    for name, method in results["methods"].items():
        method_trials = [trial for trial in results["trials"] if trial["method"] == name]
        assert [trial["seed"] for trial in method_trials if trial["stage"] == "final"] == [1, 2, 3]
        best_score = max(trial["validation_score"] for trial in method_trials if trial["stage"] == "tuning")
        assert method["settings"] in [
            trial["settings"] for trial in method_trials[:-3] if trial["validation_score"] == best_score
        ]
    assert {trial["seed"] for trial in tuning_trials} == {0}


def test_test_rows_do_not_influence_tuning_or_recommendation():
    x, y = generate_blobs(50, 1)
    original_results, perturbed_results = (
        serialize_comparison(
            run_on_dataset(
                create_classification_dataset(generate_blobs(200), test_split),
                ComparisonOptions(["decov"], 2, label_noise=0.2),
            )
        )
        for test_split in [(x, y), (100 * x, np.roll(y, 1))]
    )
    assert (original_results["trials"], original_results["recommended"]) == (
        perturbed_results["trials"],
        perturbed_results["recommended"],
    )
    assert original_results["methods"]["plain"]["test_scores"] != perturbed_results["methods"]["plain"]["test_scores"]


def test_label_noise_excludes_cross_validation_test_rows():
    runs = run_on_dataset(
        create_classification_dataset(generate_blobs(600)), ComparisonOptions(["decov"], 1, label_noise=0.3)
    )
    assert runs.collect_scores("test")["plain"].shape == (1, 600)
    assert runs.collect_scores("test")["plain"].mean() > 0.95
    assert runs.collect_scores("validation")["plain"].mean() < 0.8
