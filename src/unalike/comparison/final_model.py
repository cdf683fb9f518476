"""Retrain the recommended method on all of the user's rows, after the comparison's scores are computed.

No validation rows remain for early stopping, so the epoch count is fixed in advance. On a table, a longer run with
input noise usually beats the compared runs, and the validation rows detect the cases in which it does not.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.comparison.methods import TrialSettings
from unalike.comparison.setup import ComparisonSetup
from unalike.comparison.trials import TrainingProblem, create_supervised_run
from unalike.data.preprocessing import MatrixInputs
from unalike.data.splits import subsample_indices
from unalike.devices import validate_device
from unalike.errors import InputError
from unalike.inference.predictor import Predictor
from unalike.jobs.journal import Journal, TaskRecord
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.seeding import use_seed
from unalike.training.metrics import compute_row_scores
from unalike.training.supervised import compute_outputs, fit_networks

#: The (epoch multiplier, input noise) candidates for a table. The multiplier scales the compared runs' mean best
#: epoch. The first candidate is the default.
TABLE_RECIPES = ((3, 0.15), (3, 0.0), (1, 0.0))
_MAX_STD_ROW_COUNT = 10_000


@dataclass(frozen=True)
class RefitTask:
    """A training run without early stopping, which evaluates a recipe on a fold or trains the final model."""

    settings: TrialSettings
    #: The standard deviation of the Gaussian noise on each input, as a fraction of that input's standard deviation.
    input_noise: float
    #: The fold on which the recipe is evaluated, or None for the final model.
    fold_index: int | None = None


class _NoisyInputs(MatrixInputs):
    """An input matrix that adds new Gaussian noise on every access."""

    def __init__(self, clean_inputs: MatrixInputs, train_indices: Array, input_noise: float) -> None:
        super().__init__(clean_inputs.values)
        self.noise_std = input_noise * clean_inputs[subsample_indices(train_indices, _MAX_STD_ROW_COUNT)].std(0)
        self.generator = torch.Generator().manual_seed(FIRST_FINAL_SEED)

    def __getitem__(self, row_indices: Array) -> Tensor:
        batch = super().__getitem__(row_indices)
        return batch + self.noise_std * torch.randn(batch.shape, generator=self.generator)


def _train_network(problem: TrainingProblem, task: RefitTask) -> nn.Module:
    validate_device(problem.device)  # This initializes a GPU, so that `use_seed` seeds it too.
    with use_seed(0):
        run = create_supervised_run(problem, task.settings, FIRST_FINAL_SEED)
        run.validate = None
        if task.input_noise and isinstance(problem.inputs, MatrixInputs):
            run.inputs = _NoisyInputs(problem.inputs, problem.split.train, task.input_noise)
        fit_networks([run])
    return run.model


def _evaluate_recipe(problem: TrainingProblem, task: RefitTask) -> TaskRecord:
    validation_indices = problem.split.validation
    outputs = compute_outputs(_train_network(problem, task), problem.inputs, validation_indices).numpy()
    return {"scores": compute_row_scores(problem.metric, outputs, problem.targets[validation_indices])}


def _train_final_weights(problem: TrainingProblem, task: RefitTask) -> TaskRecord:
    return {name: tensor.cpu().numpy() for name, tensor in _train_network(problem, task).state_dict().items()}


def select_recipe_index(scores: Array) -> int:
    """Return the best recipe in (recipes, rows) `scores` that beats recipe 0 by over one standard error, or 0."""
    gains = scores - scores[0]
    is_significant = gains.mean(1) > gains.std(1) / np.sqrt(gains.shape[1])
    return int(np.where(is_significant, gains.mean(1), 0).argmax())


def count_refit_runs(setup: ComparisonSetup) -> int:
    """Return the total number of training runs in `select_refit_task` and `train_final_model`."""
    return 1 + (len(TABLE_RECIPES) * len(setup.problems) if isinstance(setup.problems[0].inputs, MatrixInputs) else 0)


def select_refit_task(
    setup: ComparisonSetup, settings: TrialSettings, final_records: list[TaskRecord], journal: Journal
) -> RefitTask:
    """Select the epoch count and input noise for the method with `settings` and `final_records`."""
    mean_best_epoch = round(np.mean([record["best_epoch"] + 1 for record in final_records]))

    def create_task(epoch_multiplier: int, input_noise: float) -> RefitTask:
        schedule = replace(settings.schedule, epochs=epoch_multiplier * mean_best_epoch)
        return RefitTask(replace(settings, schedule=schedule), input_noise)

    if not isinstance(setup.problems[0].inputs, MatrixInputs):
        return create_task(1, 0.0)
    candidates = [create_task(*recipe) for recipe in TABLE_RECIPES]
    fold_tasks = [replace(task, fold_index=index) for task in candidates for index in range(len(setup.problems))]
    records = journal.run_tasks(_evaluate_recipe, fold_tasks, lambda task: setup.problems[task.fold_index])
    scores = np.concatenate([record["scores"] for record in records]).reshape(len(candidates), -1)
    return candidates[select_recipe_index(scores)]


def train_final_model(setup: ComparisonSetup, task: RefitTask, journal: Journal) -> Predictor:
    """Run `task` on all rows outside a test set that the user passed, and return the model with its preprocessing."""
    fold = setup.refit_fold
    (record,) = journal.run_tasks(_train_final_weights, [task], lambda _: fold.problem)
    state_dict = {name: torch.tensor(array) for name, array in record.items()}
    if not all(tensor.isfinite().all() for tensor in state_dict.values()):
        raise InputError("Training diverged to non-finite weights, so there is no model to save.")
    with use_seed(0):
        network = setup.architecture.build(fold.problem.inputs.shape[1:], fold.problem.output_count, pretrained=False)
    network.load_state_dict(state_dict)
    return Predictor(
        setup.architecture,
        network.eval(),
        setup.columns,
        fold.preprocessing_config,
        setup.dataset.classes,
        fold.target_scale,
        setup.backbone,
        training_data=setup.training_data,
    )
