"""Train one system, or several as a stack, with the shared training loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass, replace
from functools import partial
from os import PathLike
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.errors import DivergenceError, InputError
from unalike.functional.validation import validate_positive
from unalike.jobs.fingerprints import compute_fingerprint, hash_package_source
from unalike.models.module_fingerprints import compute_module_fingerprints
from unalike.nn import BagOfFeatures
from unalike.penalties import LDMCritics
from unalike.penalties.registry import PenaltyLike, resolve_penalty
from unalike.penalties.weights import CodebookCorrelation, WeightPenalty
from unalike.seeding import use_seed
from unalike.systems.generation import EnergyGenerator
from unalike.systems.inputs import TensorSource, create_tensor_sources, get_column_names, select_columns
from unalike.systems.system import System, use_eval_mode
from unalike.systems.validation import translate_shape_errors, validate_class_indices
from unalike.training.checkpoints import Checkpoint
from unalike.training.finite_guard import suppress_non_finite
from unalike.training.loop import History, TrainingRun, train_runs
from unalike.training.penalized_losses import LossFunction, add_penalty_term, attach_penalty, needs_labels
from unalike.training.schedule import Schedule
from unalike.training.stack import ModelStack
from unalike.training.supervised import create_default_schedule

_LINEAR_LAYER_TYPES: tuple[type[nn.Module], ...] = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def fit(
    system: System,
    x: Any,
    y: Any = None,
    *,
    seed: int = 0,
    schedule: Schedule | None = None,
    penalty: PenaltyLike = None,
    strength: float | None = None,
    weight: float | None = None,
    max_rows: int | None = None,
    validate: Callable[[Any], float] | None = None,
    track: Callable[[Any], Mapping[str, float]] | None = None,
    rows: Any = None,
    batches: Array | None = None,
    bf16: bool = False,
    checkpoint: str | PathLike[str] | None = None,
) -> History:
    """Train `system` in place on its current device, and leave it in eval mode.

    Args:
        system: The system to train.
        x: An array, tensor or DataFrame of input rows. uint8 values are pixels and are divided by 255.
        y: The targets, if the system or the penalty requires them.
        seed: The seed of the batch order and of any noise.
        schedule: The optimizer and learning-rate schedule. The default is AdamW for up to 30 epochs.
        penalty: A penalty name, module or function, which is applied to `system.layer` through `attach`.
        strength: The norm of the penalty's gradient, as a fraction of the task gradient's. The default is 0.3.
        weight: If set, `weight * penalty` is added to the loss instead, as in the papers. A penalty on weights
            requires this.
        max_rows: The maximum number of samples or spatial positions on which the penalty is computed.
        validate: Maps the system to a score after each epoch, where higher is better. The weights of the best epoch
            are restored at the end.
        track: Maps the system to named metrics after each epoch, which are stored in `History.tracked`.
        rows: The training rows, as indices or a boolean mask. The default is all rows.
        batches: The row indices of every batch, with shape (epochs, batches, batch size). It excludes `rows`.
        bf16: Whether to compute the loss under bfloat16 autocast.
        checkpoint: A file to which the training state is saved every two minutes. If it exists, training resumes.

    Returns:
        The training loss, validation score and tracked metrics of each epoch.

    Raises:
        DivergenceError: Training diverged, and no epoch has a finite validation score.

    Example:
        >>> from unalike.systems import dense_autoencoder
        >>> history = fit(dense_autoencoder(8, 2), torch.rand(64, 8), penalty="wld-logdet", schedule=Schedule(3, 16))
        >>> len(history.train_loss)
        3
    """
    shared_arguments = {name: value for name, value in locals().items() if name not in ("system", "seed", "rows")}
    (history,) = fit_together([system], seeds=[seed], rows=None if rows is None else [rows], **shared_arguments)
    if history.diverged and not np.isfinite(history.validation_score).any():
        raise DivergenceError("Training diverged. Lower the learning rate or the penalty's weight, or standardize x.")
    return history


def fit_together(
    systems: Sequence[System],
    x: Any,
    y: Any = None,
    *,
    seeds: Sequence[int] | None = None,
    schedule: Schedule | None = None,
    penalty: PenaltyLike = None,
    strength: float | None = None,
    weight: float | None = None,
    max_rows: int | None = None,
    validate: Callable[[Any], float] | None = None,
    track: Callable[[Any], Mapping[str, float]] | None = None,
    rows: Sequence[Array] | None = None,
    batches: Array | None = None,
    bf16: bool = False,
    checkpoint: str | PathLike[str] | None = None,
) -> list[History]:
    """Train systems that differ only in their initial weights as one stacked model, which is faster for small ones.

    The systems must support `torch.vmap`, and the penalty must have no trainable parameters.

    Args:
        systems: The systems to train in place.
        x: An array, tensor or DataFrame of input rows. uint8 values are pixels and are divided by 255.
        y: The targets, if the systems or the penalty require them.
        seeds: One seed per system. The default is 0, 1, 2 and so on.
        schedule: The optimizer and learning-rate schedule, as in `fit`.
        penalty: A penalty name, module or function, as in `fit`.
        strength: The norm of the penalty's gradient, as a fraction of the task gradient's. The default is 0.3.
        weight: If set, `weight * penalty` is added to the loss instead of using `attach`.
        max_rows: The maximum number of samples or spatial positions on which the penalty is computed.
        validate: Maps a system to a score after each epoch, as in `fit`.
        track: Maps a system to named metrics after each epoch, as in `fit`.
        rows: The training rows of each system, as indices or a boolean mask. All systems need the same row count.
        batches: The row indices of every batch, with shape (epochs, batches, batch size). It excludes `rows`.
        bf16: Whether to compute the loss under bfloat16 autocast.
        checkpoint: A file to which the training state is saved every two minutes. If it exists, training resumes.

    Returns:
        One `History` per system.
    """
    seeds = range(len(systems)) if seeds is None else seeds
    _validate_systems(systems, seeds)
    lead_system = systems[0]
    x = select_columns(x, lead_system.column_names)
    sources = create_tensor_sources(lead_system, x, y)
    rows = _resolve_training_indices(len(sources[0]), rows, batches, len(systems))
    if schedule is None:
        schedule = create_default_schedule(sources[0].row_shape, len(rows[0]))
        schedule = schedule if batches is None else replace(schedule, epochs=len(batches))
    if schedule.patience and validate is None:
        raise InputError(f"schedule.patience={schedule.patience} requires validate=.")
    if batches is not None and (rows[0].ndim != 3 or len(batches) != schedule.epochs):
        raise InputError(
            f"batches must have shape ({schedule.epochs} epochs, batches, batch size), got {rows[0].shape}."
        )
    if weight is not None and (penalty is None or strength is not None):
        raise InputError("weight= adds a term to the loss. It requires penalty= and cannot be combined with strength=.")
    if penalty is not None and not (isinstance(penalty, WeightPenalty) and weight is not None):
        penalty = resolve_penalty(penalty)
    if len(systems) > 1:
        _validate_stackable(systems, penalty)
    checkpoint_file = None
    if checkpoint is not None:
        arguments = {"rows": rows, "seeds": list(seeds), "schedule": schedule, "strength": strength, "weight": weight}
        arguments |= {"max_rows": max_rows, "bf16": bf16, "validate": _get_code_object(validate), "track": bool(track)}
        arguments |= {"data": [source.values for source in sources], "unalike": hash_package_source()}
        fingerprints = {name: compute_fingerprint(value) for name, value in arguments.items()}
        checkpoint_file = Checkpoint(checkpoint, lambda: fingerprints | _compute_system_fingerprints(systems, penalty))
    # This check comes last, because its forward pass can cache values that would enter the fingerprints.
    _validate_data(lead_system, sources, penalty)
    for system in systems:
        system.column_names, system.row_shape = get_column_names(x) or lead_system.column_names, sources[0].row_shape
    with ExitStack() as exit_stack, use_seed(seeds[0]):
        loss_function: LossFunction = lead_system.loss
        if weight is not None:
            weight = validate_positive("weight", weight, allow_zero=True)
            loss_function = exit_stack.enter_context(_add_weighted_penalty(lead_system, penalty, weight, max_rows))
        elif penalty is not None or strength is not None:
            loss_function = exit_stack.enter_context(
                attach_penalty(
                    loss_function, lead_system, lead_system.layer, penalty, strength=strength, max_rows=max_rows
                )
            )
        model_stack = None
        if len(systems) > 1:
            model_stack = ModelStack(systems)
            exit_stack.callback(model_stack.release)

        compute_batch_loss = loss_function if y is not None else lambda inputs: loss_function(inputs, None)

        def compute_loss(*indices_per_system: Array) -> Tensor:
            with torch.autocast(sources[0].reference.device.type, torch.bfloat16, enabled=bf16):
                batch = [source[np.concatenate(indices_per_system)] for source in sources]
                if model_stack is None:
                    return compute_batch_loss(*batch)
                stacked_batch = (tensor.unflatten(0, (len(indices_per_system), -1)) for tensor in batch)
                return model_stack.map_members(compute_batch_loss, *stacked_batch)

        # A penalty module is part of the run, so that it is checkpointed and is in eval mode during validation.
        penalty_modules = [penalty] if isinstance(penalty, nn.Module) else []
        runs = [
            TrainingRun(
                nn.ModuleList([system, *penalty_modules]),
                row_indices=row_indices,
                schedule=schedule,
                seed=seed,
                validate=validate and partial(validate, system),
                track=track and partial(track, system),
            )
            for system, row_indices, seed in zip(systems, rows, seeds, strict=True)
        ]
        histories = train_runs(runs, compute_loss, model_stack, checkpoint_file)
    for penalty_module in penalty_modules:
        penalty_module.train()
    return histories


@contextmanager
def _add_weighted_penalty(system: System, penalty: Any, weight: float, max_rows: int | None) -> Iterator[LossFunction]:
    """Yield the loss of `system` plus `weight * penalty`.

    A `WeightPenalty` is summed over the trainable codebooks, or over the trainable linear and convolutional weights.
    Any other penalty is computed on the features of `system.layer`.
    """
    if not isinstance(penalty, WeightPenalty):
        with add_penalty_term(system.loss, system, system.layer, penalty, weight=weight, max_rows=max_rows) as loss:
            yield loss
        return
    layer_types, parameter_name = (
        ((BagOfFeatures,), "codebook") if isinstance(penalty, CodebookCorrelation) else (_LINEAR_LAYER_TYPES, "weight")
    )
    layers = [
        module
        for module in system.modules()
        if isinstance(module, layer_types) and getattr(module, parameter_name).requires_grad
    ]
    if not layers:
        raise InputError(f"{type(penalty).__name__} acts on a trainable {parameter_name}, but the system has none.")
    with suppress_non_finite(penalty) as compute_penalty:
        yield (
            lambda x, y: (
                system.loss(x, y) + weight * sum(compute_penalty(getattr(layer, parameter_name)) for layer in layers)
            )
        )


def _resolve_training_indices(
    row_count: int, rows: Sequence[Any] | None, batches: Any, system_count: int
) -> list[Array]:
    """Return each system's training row indices. With `batches`, they have shape (epochs, batches, batch size)."""
    if rows is not None and batches is not None:
        raise InputError("batches= specifies the rows of every batch, so it cannot be combined with rows=.")
    all_indices = np.arange(row_count)
    if rows is None:
        rows = [all_indices if batches is None else batches] * system_count
    try:
        indices_per_system = [all_indices[np.asarray(selection)] for selection in rows]
    except IndexError as error:
        raise InputError(f"{'rows' if batches is None else 'batches'} must index rows of x: {error}.") from error
    shapes = {indices.shape for indices in indices_per_system}
    if len(indices_per_system) != system_count or len(shapes) > 1 or not indices_per_system[0].size:
        raise InputError("rows must select the same number of rows for each system, and at least one.")
    return indices_per_system


def _validate_systems(systems: Sequence[System], seeds: Sequence[int]) -> None:
    if not systems or len(seeds) != len(systems):
        raise InputError(
            "systems must not be empty, and seeds must have one entry per system: "
            f"len(seeds)={len(seeds)}, len(systems)={len(systems)}."
        )
    for system in systems:
        if not isinstance(system, System):
            raise InputError(
                f"Expected a System, got {type(system).__name__}. Wrap the network in Classifier, or subclass System."
            )
    if any(system.column_names != systems[0].column_names for system in systems):
        raise InputError("Systems that train together must have the same column_names, in the same order.")


def _validate_data(system: System, sources: Sequence[TensorSource], penalty: Any) -> None:
    all_indices = np.arange(len(sources[0]))
    targets = sources[1][all_indices] if len(sources) > 1 else None
    with use_eval_mode(system), translate_shape_errors(sources[0].row_shape):
        system.check(sources[0][all_indices[:2]], targets)
    if needs_labels(penalty):
        if targets is None:
            raise InputError("The penalty requires class labels: pass y.")
        validate_class_indices(system, targets)


def _get_code_object(callback: Any) -> Any:
    """Return the code object of `callback`. Its closure is excluded, as it may hold logs or timers that change."""
    function = getattr(callback, "func", callback)
    return getattr(function, "__code__", type(function).__name__)


def _compute_system_fingerprints(systems: Sequence[System], penalty: Any) -> dict[str, str]:
    """Return the fingerprints of the current settings of `systems` and `penalty`, keyed by description."""
    fingerprints = {} if isinstance(penalty, nn.Module) else {"penalty": compute_fingerprint(penalty)}
    modules_by_label = {f"system {index}": system for index, system in enumerate(systems)} | {"penalty": penalty}
    for label, module in modules_by_label.items():
        if isinstance(module, nn.Module):
            fingerprints |= {f"{name} of {label}": value for name, value in compute_module_fingerprints(module).items()}
    return fingerprints


def _validate_stackable(systems: Sequence[System], penalty: Any) -> None:
    """Raise unless the code of `systems[0]` can run under `torch.vmap` on the weights of all `systems`."""

    def is_setting(name: str, value: Any) -> bool:
        has_setting_type = isinstance(value, int | float | str | tuple | FunctionType) or is_dataclass(value)
        return has_setting_type and name not in ("training", "row_shape")

    def describe_module(module: nn.Module) -> tuple[str, dict[str, str]]:
        settings = {name: compute_fingerprint(value) for name, value in vars(module).items() if is_setting(name, value)}
        return repr(module), settings

    def describe_system(system: System) -> list[Any]:
        return list(map(describe_module, system.modules()))

    if any(describe_system(system) != describe_system(systems[0]) for system in systems[1:]):
        raise InputError("Systems that train together may differ only in their weights.")
    for module in (penalty, *systems[0].modules()):
        if isinstance(module, BagOfFeatures | EnergyGenerator | LDMCritics):
            raise InputError(f"{type(module).__name__} cannot train in a stack. Call fit for each system.")
