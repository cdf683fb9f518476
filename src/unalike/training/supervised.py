"""Train and evaluate networks on labeled rows, with any of the regularizers that `compare` supports."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.preprocessing import ModelInputs
from unalike.devices import cast_like
from unalike.penalties.registry import resolve_penalty
from unalike.regularization import capture
from unalike.training.loop import History, train_runs
from unalike.training.metrics import compute_validation_score
from unalike.training.penalized_losses import LossFunction, add_penalty_term, attach_penalty
from unalike.training.perceptrons import StackedPerceptronLoss, is_stackable_perceptron
from unalike.training.schedule import Schedule
from unalike.training.stack import ModelStack
from unalike.training.supervised_run import SupervisedRun

_INFERENCE_BATCH_ELEMENTS = 2**20


def create_default_schedule(row_shape: tuple[int, ...], row_count: int, fine_tuning: bool = False) -> Schedule:
    """Return a schedule whose epoch count and batch size are derived from `row_count` and `row_shape`."""
    if fine_tuning:
        return Schedule(int(np.clip(round(10_000 / row_count), 2, 8)), min(32, row_count), learning_rate=3e-4)
    is_table = len(row_shape) == 1
    batch_size = int(np.clip(2 ** round(np.log2(row_count / 8)), 16, 128))
    if is_table:
        batch_size = int(np.clip(2 ** np.floor(np.log2(row_count / 100)), batch_size, 1024))
    epoch_count = round((4000 if is_table else 900) / max(1, row_count / batch_size))
    return Schedule(int(np.clip(epoch_count, 4, 30)), batch_size)


def iter_batches(inputs: Any, row_indices: Array, model: nn.Module, batch_size: int | None = None) -> Iterator[Tensor]:
    """Yield `inputs[row_indices]` in order, in batches with the device and dtype of `model`.

    The default `batch_size` is derived from `inputs.shape`.
    """
    batch_size = batch_size or max(1, _INFERENCE_BATCH_ELEMENTS // max(256, int(np.prod(inputs.shape[1:]))))
    parameter = next(model.parameters())
    return (
        cast_like(inputs[row_indices[start : start + batch_size]], parameter)
        for start in range(0, len(row_indices), batch_size)
    )


@torch.no_grad()
def compute_outputs(model: nn.Module, inputs: ModelInputs, row_indices: Array) -> Tensor:
    """Return the outputs of `model` for `inputs[row_indices]`, on the CPU."""
    return torch.cat([model(batch).cpu() for batch in iter_batches(inputs, row_indices, model)])


def score_model(
    metric: str, model: nn.Module, inputs: ModelInputs, targets: Array, row_indices: Array
) -> tuple[float, float]:
    """Return `compute_validation_score` for the outputs of `model` on the rows `row_indices`."""
    return compute_validation_score(metric, compute_outputs(model, inputs, row_indices).numpy(), targets[row_indices])


@torch.no_grad()
def compute_embeddings(model: nn.Module, inputs: ModelInputs, row_indices: Array) -> Tensor:
    """Return the input features of the head of `model`, averaged over spatial or sequence positions, on the CPU."""
    embeddings = []
    with capture(model) as features:
        for batch in iter_batches(inputs, row_indices, model):
            model(batch)
            (h,) = features.values()
            embeddings.append(h.reshape(len(batch), -1, h.shape[1]).mean(1).cpu())
    return torch.cat(embeddings)


def fit_networks(runs: Sequence[SupervisedRun]) -> list[History]:
    """Train the models of `runs` in place, and return their histories.

    Built-in MLPs with equal input shapes, row counts, epoch counts and batch sizes are trained as one stack.
    """
    if not runs or not all(map(is_stackable_perceptron, runs)):
        return list(map(_fit_single_network, runs))
    sizes = {(run.inputs.shape[1:], len(run.row_indices), run.schedule.epochs, run.schedule.batch_size) for run in runs}
    if len(sizes) > 1:
        return [history for run in runs for history in fit_networks([run])]
    stack = ModelStack([run.model for run in runs])
    try:
        return train_runs(runs, StackedPerceptronLoss(runs, stack), stack)
    finally:
        stack.release()


def _fit_single_network(run: SupervisedRun) -> History:
    model, regularizers, first_weight = run.model, run.regularizers, next(run.model.parameters())

    def compute_task_loss(x: Tensor, y: Tensor) -> Tensor:
        return regularizers.compute_loss(model(x), y, first_weight)

    def compute_batch_loss(row_indices: Array) -> Tensor:
        x = cast_like(run.inputs[row_indices], first_weight)
        return loss_function(x, cast_like(torch.from_numpy(run.targets[row_indices]), first_weight))

    loss_function: LossFunction = compute_task_loss
    with ExitStack() as exit_stack:
        if regularizers.strength:
            penalty = resolve_penalty(regularizers.penalty)
            loss_function = exit_stack.enter_context(
                attach_penalty(loss_function, model, run.layer, penalty, strength=regularizers.strength)
            )
        if regularizers.norm_weight:
            loss_function = exit_stack.enter_context(
                add_penalty_term(loss_function, model, run.layer, regularizers.compute_norm_term)
            )
        return train_runs([run], compute_batch_loss)[0]
