"""The training loop, for one model or a stack of models."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.devices import ensure_contiguous_batch_norm_inputs
from unalike.training.checkpoints import Checkpoint
from unalike.training.schedule import Schedule
from unalike.training.stack import ModelStack


@dataclass
class History:
    """The per-epoch record of a training run.

    Attributes:
        train_loss: The mean training loss of each epoch.
        validation_score: The validation score after each epoch, or an empty list without validation.
        best_epoch: The zero-based epoch with the highest validation score, or the last epoch without validation.
        diverged: Whether training stopped because the loss or a trainable parameter became non-finite.
        tracked: The per-epoch values of each metric that the `track` callback returned, by name.
    """

    train_loss: list[float] = field(default_factory=list)
    validation_score: list[float] = field(default_factory=list)
    best_epoch: int = 0
    diverged: bool = False
    tracked: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class TrainingRun:
    """A model with its training configuration and progress.

    Args:
        model: The model to train.
        row_indices: The indices of the training rows, which are shuffled every epoch. An array of shape
            (epochs, batches, batch size) specifies every batch instead.
        schedule: The optimizer settings and learning-rate schedule.
        seed: The seed of the batch order.
        validate: Returns a validation score, where higher is better. In a tuple, later entries break ties. Without
            it, the last epoch is the best epoch.
        track: Returns metrics to record in `History.tracked` after each epoch.
    """

    model: nn.Module
    row_indices: Array
    schedule: Schedule
    seed: int
    validate: Callable[[], float | tuple[float, ...]] | None = None
    track: Callable[[], Mapping[str, float]] | None = None

    def __post_init__(self) -> None:
        self.history = History()
        self.best_score: tuple[float, ...] = (-math.inf,)
        self.best_state_dict: dict[str, Any] | None = None
        self.plateau_count, self.is_stopped = 0, False
        self._shuffle_rng = np.random.default_rng(self.seed)
        # A frozen module in eval mode must remain in eval mode, or its batch-norm statistics would be updated.
        self._frozen_eval_modules = [
            module
            for module in self.model.modules()
            if {parameter.requires_grad for parameter in module.parameters()} == {False} and not module.training
        ]

    def begin_epoch(self) -> None:
        """Set the model to training mode, except for frozen modules that started in eval mode."""
        self.model.train()
        for module in self._frozen_eval_modules:
            module.eval()

    def sample_batches(self, epoch: int) -> Sequence[Array]:
        """Return the row indices of each batch of `epoch`. Call it once per epoch, in order: it advances the RNG."""
        if self.row_indices.ndim == 3:
            return list(self.row_indices[epoch])
        batch_count = max(1, round(len(self.row_indices) / self.schedule.batch_size))
        return np.array_split(self._shuffle_rng.permutation(self.row_indices), batch_count)

    def finish_epoch(self, epoch: int, loss: float) -> None:
        """Record the mean `loss` of `epoch`, validate the model, and update the best epoch and early stopping."""
        history = self.history
        # The loss of the last step predates that step's update, so the parameters are checked too.
        parameter_sums = (
            parameter.detach().sum(dtype=torch.float32)
            for parameter in self.model.parameters()
            if parameter.requires_grad
        )
        if not (math.isfinite(loss) and math.isfinite(sum(parameter_sums))):
            history.diverged = self.is_stopped = True
            return
        history.train_loss.append(loss)
        self.model.eval()
        for name, value in (self.track() if self.track else {}).items():
            history.tracked.setdefault(name, []).append(float(value))
        if self.validate is None:
            history.best_epoch = epoch
            return
        raw_score = self.validate()
        score = tuple(map(float, raw_score if isinstance(raw_score, tuple) else [raw_score]))
        history.validation_score.append(score[0])
        if score > self.best_score:
            self.best_score, history.best_epoch = score, epoch
            # Tensors are cloned, because `deepcopy` of a stack member's view would copy the entire stack.
            self.best_state_dict = {
                name: value.clone() if isinstance(value, Tensor) else deepcopy(value)
                for name, value in self.model.state_dict().items()
            }
        elif plateau_epoch_count := self.schedule.patience:
            epochs_since_best = epoch - history.best_epoch
            if epochs_since_best == plateau_epoch_count:
                self.plateau_count += 1
            self.is_stopped = epochs_since_best == 2 * plateau_epoch_count

    def restore_best_epoch(self) -> None:
        """Load the weights of the best epoch and set the model to eval mode."""
        if self.best_state_dict is not None:
            self.model.load_state_dict(self.best_state_dict)
            self.model.train()  # Some models, such as LeViT, cache values derived from their weights until this call.
        self.model.eval()

    def state_dict(self) -> dict[str, Any]:
        """Return the progress and the model weights, under the keys of the checkpoint format."""
        return {
            "best": self.best_score,
            "weights": self.best_state_dict,
            "stalls": self.plateau_count,
            "stopped": self.is_stopped,
            "history": vars(self.history),
            "model": self.model.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the progress and the model weights from the result of `state_dict`."""
        self.model.load_state_dict(state.pop("model"))
        self.best_score, self.best_state_dict = state["best"], state["weights"]
        self.plateau_count, self.is_stopped = state["stalls"], state["stopped"]
        self.history = History(**state["history"])


def _build_parameter_groups(runs: Sequence[TrainingRun], stack: ModelStack | None) -> list[dict[str, Any]]:
    """Return the optimizer's parameter groups. The "run" entry of a group indexes the run that sets its rate."""

    def get_schedule_key(index: int) -> tuple[Schedule, int | None]:
        schedule = runs[index].schedule
        # With `patience`, the learning rate depends on the run's validation scores.
        return schedule, index if schedule.patience else None

    groups = []
    # Adjacent runs that always have the same learning rate use the same parameter groups.
    for _, index_group in groupby(range(len(runs)), get_schedule_key):
        run_indices = list(index_group)
        first_run = runs[run_indices[0]]
        parameters = [parameter for parameter in first_run.model.parameters() if parameter.requires_grad]
        member_slice = slice(run_indices[0], run_indices[-1] + 1)
        tensors = parameters if stack is None else stack.create_parameter_views(member_slice)
        matrices = [tensor for tensor, parameter in zip(tensors, parameters, strict=True) if parameter.ndim > 1]
        vectors = [tensor for tensor, parameter in zip(tensors, parameters, strict=True) if parameter.ndim <= 1]
        schedule_groups = first_run.schedule.build_parameter_groups(matrices, vectors)
        groups += [group | {"run": run_indices[0]} for group in schedule_groups]
    return groups


def _train_epoch(
    runs: Sequence[TrainingRun],
    compute_loss: Callable[..., Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Sequence[Sequence[Array]],
    epoch: int,
) -> list[float]:
    """Take one optimizer step per batch, and return the mean loss of each run."""
    losses = []
    for step, row_indices_by_run in enumerate(batches, epoch * len(batches)):
        for group in optimizer.param_groups:
            run = runs[group["run"]]
            group["lr"] = run.schedule.compute_learning_rate(step, len(batches), run.plateau_count)
            for parameter in group["params"]:
                parameter.grad = None
        loss = compute_loss(*row_indices_by_run)
        loss.backward(torch.ones_like(loss))
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(len(losses), -1).mean(0).tolist()


def train_runs(
    runs: Sequence[TrainingRun],
    compute_loss: Callable[..., Tensor],
    stack: ModelStack | None = None,
    checkpoint: Checkpoint | None = None,
) -> list[History]:
    """Train the models of `runs` in place, and leave each in eval mode with the weights of its best epoch.

    Args:
        runs: A single run, or one run per member of `stack`. Members may differ in learning rate, weight decay, rows
            and seed.
        compute_loss: Accepts one batch of row indices per run, and returns one loss per run.
        stack: The stack of the runs' models.
        checkpoint: Receives the training state every few minutes. Training resumes from the state that it contains.

    Returns:
        The history of each run.
    """
    optimizer = runs[0].schedule.build(_build_parameter_groups(runs, stack))
    start_epoch, epoch_count = 0, runs[0].schedule.epochs
    if checkpoint and (state := checkpoint.load()):
        for run, run_state in zip(runs, state["runs"], strict=True):
            run.load_state_dict(run_state)
        optimizer.load_state_dict(state["optimizer"])
        start_epoch = state["epochs"]
    for epoch in range(epoch_count):
        # Batches are also sampled for skipped epochs, so that a resumed run has the same batch order.
        batches = list(zip(*(run.sample_batches(epoch) for run in runs), strict=True))
        if epoch < start_epoch or all(run.is_stopped for run in runs):
            continue
        for run in runs:
            run.begin_epoch()
        with ensure_contiguous_batch_norm_inputs(runs[0].model):
            mean_losses = _train_epoch(runs, compute_loss, optimizer, batches, epoch)
        for run, mean_loss in zip(runs, mean_losses, strict=True):
            if not run.is_stopped:
                run.finish_epoch(epoch, mean_loss)
        if checkpoint and checkpoint.should_save(is_last_epoch=epoch == epoch_count - 1):
            run_states = [run.state_dict() for run in runs]
            checkpoint.save({"epochs": epoch + 1, "runs": run_states, "optimizer": optimizer.state_dict()})
    for run in runs:
        run.restore_best_epoch()
    return [run.history for run in runs]


def train_model(
    model: nn.Module,
    compute_loss: Callable[[Array], Tensor],
    row_indices: Array,
    schedule: Schedule,
    seed: int,
    validate: Callable[[], tuple[float, ...]] | None = None,
) -> History:
    """Train `model` in place, and leave it in eval mode with the weights of its best epoch.

    `compute_loss` accepts a batch of `row_indices`. The other arguments are those of `TrainingRun`.
    """
    return train_runs([TrainingRun(model, row_indices, schedule, seed, validate)], compute_loss)[0]
