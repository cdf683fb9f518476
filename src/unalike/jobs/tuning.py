"""Tune hyperparameters on one seed and evaluate them on new seeds, so that selection does not bias the scores."""

from collections.abc import Callable, Mapping, Sequence

from unalike.jobs.journal import TaskRecord

TUNING_SEED = 0
FIRST_FINAL_SEED = 1


class Tuner[Key, Settings]:
    """A hyperparameter search for several methods, each identified by a key.

    Args:
        run_trials: A function that runs a list of (key, settings, seed) trials and returns their records in order.
        find_best_index: A function that returns the index of the best record among one key's tuning records.
    """

    def __init__(
        self,
        run_trials: Callable[[list[tuple[Key, Settings, int]]], Sequence[TaskRecord]],
        find_best_index: Callable[[list[TaskRecord]], int],
    ) -> None:
        self.run_trials, self.find_best_index = run_trials, find_best_index
        self.tuning_records: dict[Key, list[tuple[Settings, TaskRecord]]] = {}

    def select_settings(self, candidates: Mapping[Key, Sequence[Settings]]) -> dict[Key, Settings]:
        """Run `candidates` and return each key's best settings, including those of previous calls."""
        trials = [(key, settings, TUNING_SEED) for key, grid in candidates.items() for settings in grid]
        for (key, settings, _), record in zip(trials, self.run_trials(trials), strict=True):
            self.tuning_records.setdefault(key, []).append((settings, record))
        best_indices = {
            key: self.find_best_index([record for _, record in self.tuning_records[key]]) for key in candidates
        }
        return {key: self.tuning_records[key][index][0] for key, index in best_indices.items()}

    def run_final_seeds(self, settings_by_key: Mapping[Key, Settings], seed_count: int) -> dict[Key, list[TaskRecord]]:
        """Return each key's records on `seed_count` new seeds. All keys use the same seeds."""
        seeds = range(FIRST_FINAL_SEED, FIRST_FINAL_SEED + seed_count)
        trials = [(key, settings, seed) for key, settings in settings_by_key.items() for seed in seeds]
        records = iter(self.run_trials(trials))
        return {key: [next(records) for _ in seeds] for key in settings_by_key}
