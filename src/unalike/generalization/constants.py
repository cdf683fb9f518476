"""Estimate the constants of the Rademacher bounds from a model and its training data."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.errors import InputError
from unalike.generalization.bound import Bound
from unalike.generalization.rademacher import Loss, multilayer_bound

PLUG_IN_NOTE = (
    "The constants are plug-in estimates from this model and data. The theorem requires constants that are fixed in "
    "advance and hold for every input, so this value is a diagnostic, not a certificate."
)
# The constants of GELU and SiLU are rounded up.
_LIPSCHITZ_CONSTANTS = {
    nn.ReLU: 1.0,
    nn.ReLU6: 1.0,
    nn.Tanh: 1.0,
    nn.Sigmoid: 0.25,
    nn.Softplus: 1.0,
    nn.GELU: 1.13,
    nn.SiLU: 1.1,
}
_IGNORED_MODULE_TYPES = (nn.Flatten, nn.Dropout, nn.Identity)
_BATCH_SIZE = 4096


def _flatten_sequential(module: nn.Module) -> list[nn.Module]:
    """Return the modules of nested `nn.Sequential` containers in call order, without `_IGNORED_MODULE_TYPES`."""
    if type(module).forward is nn.Sequential.forward:
        return [leaf for child in module._modules.values() if child is not None for leaf in _flatten_sequential(child)]
    return [] if type(module) in _IGNORED_MODULE_TYPES else [module]


def _get_lipschitz_constant(activation: nn.Module) -> float | None:
    if type(activation) is nn.LeakyReLU:
        return max(1.0, abs(activation.negative_slope))
    return _LIPSCHITZ_CONSTANTS.get(type(activation))


def _get_weight_and_bias(layer: Any) -> tuple[Tensor, Tensor]:
    weight = layer.weight.detach().cpu().double()
    return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().cpu().double()


def _convert_to_tensor(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    return None if values is None else torch.tensor(np.asarray(values))


def model_bound(model: nn.Module, x: Any, y: Any = None, loss: Loss | None = None, delta: float = 0.05) -> Bound:
    """Compute the Rademacher bound that applies to `model`, with constants from its weights and training data.

    The constants are plug-in estimates, so the result is a diagnostic, not a certificate.

    Args:
        model: An `nn.Sequential` of linear layers with one activation between consecutive layers. Any other
            architecture raises an InputError.
        x: The training inputs.
        y: The training targets, which only the squared loss requires.
        loss: "squared", "hinge", "logistic" or "cross-entropy". The default is "squared" for floating-point targets,
            and otherwise "logistic" for one output and "cross-entropy" for several.
        delta: The probability that the bound fails.

    Returns:
        The bound on the excess risk, from `multilayer_bound`.
    """
    modules = _flatten_sequential(model)
    for position, module in enumerate(modules):
        if not (_get_lipschitz_constant(module) if position % 2 else type(module) is nn.Linear):
            raise InputError(
                f"The theorems do not support {type(module).__name__} at position {position}. model must be an "
                "nn.Sequential of linear layers with one activation between consecutive layers."
            )
    if len(modules) < 3 or len(modules) % 2 == 0:
        raise InputError("model must have at least one hidden layer and must end with a linear layer.")
    layers, activations = [_get_weight_and_bias(layer) for layer in modules[::2]], deepcopy(modules[1::2])
    x, y = (_convert_to_tensor(values) for values in (x, y))
    if y is not None and len(y) != len(x):
        raise InputError(f"x and y must have the same length: len(x)={len(x):,}, len(y)={len(y):,}.")
    if x.ndim < 2 or not len(x) or x[0].numel() != layers[0][0].shape[1] or not x.isfinite().all():
        raise InputError(f"x must have finite rows of {layers[0][0].shape[1]} values, got shape {tuple(x.shape)}.")
    output_count = len(layers[-1][0])
    if loss is None:
        classification_loss: Loss = "logistic" if output_count == 1 else "cross-entropy"
        loss = "squared" if y is not None and y.is_floating_point() else classification_loss

    max_squared_input_norm, min_variances = 0.0, [torch.inf] * len(activations)
    for batch in x.flatten(1).split(_BATCH_SIZE):
        h = batch.double()
        max_squared_input_norm = max(max_squared_input_norm, float(h.square().sum(1).max()))
        for i, ((weight, bias), activation) in enumerate(zip(layers, activations, strict=False)):
            h = activation(h @ weight.T + bias)
            # The proof assumes non-negative units. Absolute values extend it to signed activations such as tanh.
            min_variances[i] = min(min_variances[i], float(h.abs().var(1).min()) if h.shape[1] > 1 else 0.0)
    first_weight, first_bias = layers[0]
    max_first_row_norm = float((first_weight.square().sum(1) + first_bias.square()).max().sqrt())
    bound = multilayer_bound(
        samples=len(x),
        widths=[len(weight) for weight, _ in layers[:-1]],
        c1=(max_squared_input_norm + bool(first_bias.any())) ** 0.5,
        weight_bounds=[max_first_row_norm, *(float(weight.abs().max()) for weight, _ in layers[1:])],
        d_min_sq=min_variances,
        c2=None if y is None or loss != "squared" else float(y.abs().max()),
        loss=loss,
        outputs=output_count,
        biases=[float(bias.abs().max()) for _, bias in layers[1:]],
        lipschitz=max(_get_lipschitz_constant(activation) or 0 for activation in activations),
        phi0=max(abs(float(activation(torch.zeros(1)))) for activation in activations),
        delta=delta,
    )
    return replace(bound, note=PLUG_IN_NOTE)
