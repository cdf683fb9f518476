"""The methods that `compare` evaluates, and their hyperparameter grids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from unalike.comparison.verdict import BASELINE_METHOD
from unalike.errors import InputError, create_unknown_name_error
from unalike.penalties import PENALTIES
from unalike.training.schedule import Schedule
from unalike.training.supervised_run import Regularizers

DEFAULT_METHODS = ("wld-blocks", "wld-logdet", "wld-direct", "decov")
#: For each control, the `Regularizers` field that it sets and the candidate values.
CONTROLS = {
    "dropout": ("dropout", (0.1, 0.3, 0.5)),
    "label-smoothing": ("label_smoothing", (0.05, 0.1, 0.3)),
    "activation-norm": ("norm_weight", (3e-4, 3e-3, 3e-2)),
}
_INPUT_LASSO_WEIGHTS = (0.003, 0.03, 0.1)
_PENALTY_STRENGTHS = (0.03, 0.1, 0.3)
_WEIGHT_DECAYS = (0.01, 0.3, 3.0)


@dataclass(frozen=True)
class TrialSettings:
    """The hyperparameters of one training run."""

    schedule: Schedule
    regularizers: Regularizers = Regularizers()  # noqa: RUF009


def resolve_method_names(requested_names: Sequence[str] | None, is_regression: bool) -> list[str]:
    """Return the baseline, the controls that apply to the task, and `requested_names` or `DEFAULT_METHODS`."""
    valid_names = [BASELINE_METHOD, *CONTROLS, *PENALTIES]
    for name in requested_names or ():
        if name not in valid_names:
            raise create_unknown_name_error("method", name, valid_names)
        if is_regression and _requires_class_labels(name):
            raise InputError(f"The method {name} requires class labels, but the task is regression.")
    if requested_names is not None and not requested_names:
        raise InputError("--methods is empty. Name at least one method, or omit the option.")
    names = dict.fromkeys([BASELINE_METHOD, *CONTROLS, *(requested_names or DEFAULT_METHODS)])
    return [name for name in names if not (is_regression and _requires_class_labels(name))]


def _requires_class_labels(method: str) -> bool:
    return method == "label-smoothing" or (method in PENALTIES and PENALTIES[method]().needs_labels)


def create_baseline_grid(schedule: Schedule, include_input_lasso: bool) -> list[TrialSettings]:
    """Return the first tuning round: the baseline's candidates, centred on the learning rate of `schedule`."""
    learning_rates = [float(f"{schedule.learning_rate * factor:.1g}") for factor in (1 / 3, 1, 10 / 3)]
    grid = [
        TrialSettings(replace(schedule, learning_rate=learning_rate, weight_decay=weight_decay))
        for learning_rate in learning_rates
        for weight_decay in _WEIGHT_DECAYS
    ]
    if include_input_lasso:
        central_schedule = grid[len(grid) // 2].schedule
        grid += [TrialSettings(central_schedule, Regularizers(input_lasso=weight)) for weight in _INPUT_LASSO_WEIGHTS]
    return grid


def create_method_grid(method: str, best_baseline: TrialSettings) -> list[TrialSettings]:
    """Return the second tuning round: three variations of `best_baseline` for `method`, which may be the baseline."""
    schedule, regularizers = best_baseline.schedule, best_baseline.regularizers
    overrides: list[dict[str, Any]]
    if method == BASELINE_METHOD:
        decay_factor = 0.1 if schedule.weight_decay == _WEIGHT_DECAYS[0] else 3
        overrides = [
            {"learning_rate": schedule.learning_rate / 2},
            {"learning_rate": schedule.learning_rate * 2},
            {"weight_decay": round(schedule.weight_decay * decay_factor, 6)},
        ]
        return [replace(best_baseline, schedule=replace(schedule, **override)) for override in overrides]
    field_name, values = CONTROLS.get(method, ("strength", _PENALTY_STRENGTHS))
    overrides = [{field_name: value, "penalty": None if method in CONTROLS else method} for value in values]
    return [replace(best_baseline, regularizers=replace(regularizers, **override)) for override in overrides]
