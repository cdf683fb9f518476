"""Simulate the false positive rate and the power of `compare_runs` and `audit`: python benchmarks/false_claims.py"""

from dataclasses import dataclass

import numpy as np

from unalike.auditing.rates import ALPHA, ErrorRates, identify_worst_cells
from unalike.comparison.user_run_result import compute_run_verdict

SIMULATION_COUNT = 2000


@dataclass(frozen=True)
class ComparisonScenario:
    """Methods of equal quality. The method at index 1 has `seed_noise_ratio` times the seed noise."""

    score_type: str
    method_count: int = 3
    seed_count: int = 5
    row_noise: float = 0.3
    seed_noise_ratio: float = 1

    def simulate_scores(self, rng, gain=0.0, row_count=200):
        seed_noise = np.full((1 + self.method_count, 1, 1), 0.1)
        seed_noise[1] *= self.seed_noise_ratio
        shared_effect = rng.normal(size=row_count) + rng.normal(0, 0.1, (self.seed_count, 1))
        row_effect = rng.normal(0, self.row_noise, (1 + self.method_count, 1, row_count))
        seed_effect = seed_noise * rng.normal(size=(1 + self.method_count, self.seed_count, 1))
        latent_scores = (
            shared_effect
            + row_effect
            + seed_effect
            + rng.normal(0, 0.3, (1 + self.method_count, self.seed_count, row_count))
        )
        latent_scores[-1] += gain
        values = np.exp(latent_scores) / 1000 if self.score_type == "skewed scores" else 1.0 * (latent_scores > 0)
        return dict(enumerate(values.mean(2, keepdims=True) if self.score_type == "accuracy" else values))


# A scalar score does not reveal the sampling noise of the rows, so those methods are equal on the given test set.
COMPARISON_SCENARIOS = {
    "Right or wrong for each row, 3 methods": ComparisonScenario("hits"),
    "Right or wrong for each row, 1 method, 3 seeds": ComparisonScenario("hits", method_count=1, seed_count=3),
    "A skewed score for each row, 1 method": ComparisonScenario("skewed scores", method_count=1),
    "Right or wrong for each row, one of 3 methods 5 times as noisy": ComparisonScenario("hits", seed_noise_ratio=5),
    "One number, 3 methods": ComparisonScenario("accuracy", row_noise=0),
    "One number, 1 method, 3 seeds": ComparisonScenario("accuracy", method_count=1, seed_count=3, row_noise=0),
    "One number, one of 3 methods 5 times as noisy": ComparisonScenario("accuracy", row_noise=0, seed_noise_ratio=5),
}


def is_difference_claimed(scenario, rng):
    return compute_run_verdict(scenario.simulate_scores(rng), ()).outcome != "no-difference"


def is_gain_detected(scenario, rng):
    verdict = compute_run_verdict(scenario.simulate_scores(rng, gain=1.0), ())
    return (verdict.outcome, verdict.method) == ("helps", scenario.method_count)


#: Each cell's test row count and true test error. No scenario has a single worst or most overfit cell.
AUDIT_SCENARIOS = {
    "2 equal cells of 500 rows": ([500, 500], [0.2, 0.2]),
    "2 equal cells, of 5,000 rows and of 3": ([5000, 3], [0.1, 0.1]),
    "4 cells, the worst two tied": ([4000, 2000, 1000, 300], [0.05, 0.05, 0.35, 0.35]),
    "40 equal cells of 2 to 2,000 rows": (np.geomspace(2, 2000, 40).round(), [0.15] * 40),
}


def _simulate_audit(row_counts, error_rates, rng, training_error=0.02):
    row_counts = np.array(row_counts, int)
    test = ErrorRates(rng.binomial(row_counts, error_rates) / row_counts, row_counts)
    train = ErrorRates(rng.binomial(2 * row_counts, training_error) / (2 * row_counts), 2 * row_counts)
    return identify_worst_cells(test, None, ALPHA), identify_worst_cells(test, train, ALPHA)


def is_worst_cell_claimed(scenario, rng):
    """Return whether a cell is reported as the worst when there are no training rows."""
    return _simulate_audit(*scenario, rng)[0].worst_index is not None


def is_any_cell_claimed(scenario, rng):
    """Return whether a cell is reported as the worst or the most overfit when there are training rows."""
    selection = _simulate_audit(*scenario, rng)[1]
    return selection.worst_index is not None or selection.most_overfit_index is not None


def is_worst_cell_detected(scenario, rng):
    """Return whether the last cell is reported as the worst when its error is 15 points higher."""
    row_counts, error_rates = scenario
    return (
        _simulate_audit(row_counts, [*error_rates[:-1], error_rates[-1] + 0.15], rng)[1].worst_index
        == len(row_counts) - 1
    )


def estimate_rate(is_event, scenario, simulation_count=SIMULATION_COUNT):
    rng = np.random.default_rng(0)
    return np.mean([is_event(scenario, rng) for _ in range(simulation_count)])


if __name__ == "__main__":
    print("| Each run returns | False claims |\n|---|---|")
    for name, scenario in COMPARISON_SCENARIOS.items():
        print(f"| {name} | {estimate_rate(is_difference_claimed, scenario):.1%} |")
    print("\n| Cells | A false worst | Either claim false, with gaps | 15 points worse is found |\n|---|---|---|---|")
    for name, scenario in AUDIT_SCENARIOS.items():
        rates = (
            estimate_rate(is_event, scenario)
            for is_event in (is_worst_cell_claimed, is_any_cell_claimed, is_worst_cell_detected)
        )
        print(f"| {name} | {' | '.join(f'{event_rate:.1%}' for event_rate in rates)} |")
