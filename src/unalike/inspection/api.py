"""The `inspect` entry point."""

from typing import Any

from torch import nn

from unalike.batching.batch import ForwardFunction
from unalike.batching.iteration import LabelFunction, iter_batches
from unalike.batching.reservoir import ReservoirSampler
from unalike.compression.config import DEFAULT_LIMITS
from unalike.compression.estimate import PruningEstimate, estimate_pruning
from unalike.errors import InputError, get_first_line
from unalike.inspection.activation_profile import ProfileSettings, profile_activations
from unalike.inspection.matrix import profile_matrix
from unalike.inspection.report import Inspection
from unalike.tracing.hook_points import LayerSelection, unwrap_model

#: The limits on the calibration data of the pruning estimate.
MAX_CALIBRATION_SAMPLE_COUNT, MAX_CALIBRATION_BYTES = 1024, 256 * 2**20
# A model with fewer parameters is cheap to run, so its estimate uses the sample limit of `shrink`.
_SMALL_MODEL_PARAMETER_COUNT = 10**6


def create_calibration_sampler(model: nn.Module) -> ReservoirSampler:
    """Return an empty sampler for the calibration data of the pruning estimate, with limits suited to `model`."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    is_small_model = parameter_count < _SMALL_MODEL_PARAMETER_COUNT
    max_sample_count = DEFAULT_LIMITS.max_sample_count if is_small_model else MAX_CALIBRATION_SAMPLE_COUNT
    return ReservoirSampler(max_sample_count, MAX_CALIBRATION_BYTES)


def _try_estimate_pruning(model: nn.Module, sampler: ReservoirSampler) -> PruningEstimate:
    """Return the pruning estimate for `model`, or an estimate whose `reason` describes the exception."""
    try:
        return estimate_pruning(model, sampler.get_batches())
    except Exception as error:  # Copying, differentiating or pruning an arbitrary model can raise any exception.
        return PruningEstimate(
            reason=f"shrink does not support this model: {type(error).__name__}: {get_first_line(error)}"
        )


def inspect(
    model: nn.Module | Any,
    data: Any = None,
    layers: LayerSelection | None = None,
    *,
    estimate: bool = True,
    forward: ForwardFunction | None = None,
    labels: LabelFunction | Any = None,
    batch_size: int = 64,
    positions: int = 16,
    max_rows: int = 2048,
    tau: float = 0.95,
    duplicate_above: float = 0.999,
    unit_dim: int | None = None,
) -> Inspection:
    """Measure the redundancy of each layer of `model` on `data`, without modifying the model.

    Args:
        model: A module, which runs in eval mode, or a `(samples, units)` embedding matrix. For a matrix, `data` holds
            the optional labels.
        data: The model's inputs, as a training loop feeds them: tensors, arrays or DataFrames, optionally in a tuple
            or a mapping; a dataset; or an iterable of batches. Class labels add the columns `ldm`, `rf` and
            `within_class`.
        layers: Modules, layer names as the table prints them, or glob patterns such as "blocks.*". The default is
            every layer of a small model. For a large model it is each block, the hidden units inside each block, the
            head's input and the output.
        estimate: Whether to estimate, on a bounded sample, what `shrink` would prune. This takes most of the time.
        forward: A function `forward(model, batch)` that runs the model, if its signature is ambiguous.
        labels: A function `labels(batch)` that returns a batch's labels. For a matrix, the labels themselves.
        batch_size: The batch size for data that is not batched yet. It does not affect the result.
        positions: The number of rows sampled from each feature map or sequence. They depend on the sample's index.
        max_rows: The number of rows kept per layer for the metrics that cannot be computed in a streaming pass.
        tau: The fraction of rows whose spread reaches `theta_sq`.
        duplicate_above: The absolute correlation above which two units are duplicates.
        unit_dim: The unit axis, as in `attach`. The default is inferred from the forward pass.

    Returns:
        An `Inspection` with the metrics table, the findings and the pruning estimate.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(4, 3))
        >>> model[0].weight.data[1] = 0
        >>> inspect(model, torch.randn(50, 4)).layers["0"].dead
        [1]
        >>> inspect(torch.randn(500, 3) @ torch.randn(3, 64)).advice[0].kind
        'collapse'
    """
    settings = ProfileSettings(positions, max_rows, tau, duplicate_above, unit_dim)
    if not isinstance(model, nn.Module):
        if layers is not None or forward is not None:
            raise InputError(f"layers and forward require model to be a torch.nn.Module, got {type(model).__name__}.")
        matrix, data = model if isinstance(model, tuple) and len(model) == 2 else (model, data)
        profile = profile_matrix(matrix, labels if data is None else data, settings)
        return Inspection.from_profile(profile, "the embeddings")
    if labels is not None and not callable(labels):
        raise InputError("With a model, labels must be a function of a batch. Pass a label array as data=(x, y).")
    model = unwrap_model(model)
    batches = iter_batches(data, model, batch_size, forward, labels)
    if not estimate:
        return Inspection.from_profile(profile_activations(model, batches, layers, settings), type(model).__name__)
    sampler = create_calibration_sampler(model)
    profile = profile_activations(model, sampler.fill_from(batches), layers, settings)
    return Inspection.from_profile(profile, type(model).__name__, _try_estimate_pruning(model, sampler))
