"""Compare a reloaded network with the one that was saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from unalike.batching.batch import Batch
from unalike.batching.eval_mode import use_eval_mode
from unalike.batching.nested import find_arrays, move_to_model_device
from unalike.errors import get_first_line
from unalike.seeding import use_seed

# The tolerance is relative to a tensor's largest magnitude. It is at least this many rounding errors of the dtype.
_RELATIVE_TOLERANCE, _ROUNDING_ERROR_COUNT = 1e-4, 4


def get_module_types(network: nn.Module) -> dict[str, type]:
    """Return the class of each module by name. A parametrized module has the class from which its own was generated."""
    return {name: type_before_parametrizations(module) for name, module in network.named_modules()}


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = max(_RELATIVE_TOLERANCE, _ROUNDING_ERROR_COUNT * torch.finfo(expected.dtype).eps)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


class ReloadVerifier:
    """The outputs of a network on calibration samples, with which reloaded networks are compared."""

    def __init__(
        self, network: nn.Module, batches: Sequence[Batch], select_output: Callable[[Any], Any] | None = None
    ) -> None:
        """Run `network` on `batches`. `select_output` selects the tensors to compare, and the default is all."""
        self._batches, self._select_output = batches, select_output
        self._device = next(network.parameters()).device
        self._expected_outputs = self._compute_outputs(network)

    def _compute_outputs(self, network: nn.Module) -> list[Tensor]:
        tensors = []
        with use_eval_mode(network), torch.no_grad(), use_seed(0):
            for batch in self._batches:
                # The user may have moved or cast the network since the batch was prepared.
                args, kwargs = batch.args, batch.kwargs
                if batch.forward is None:
                    args, kwargs = move_to_model_device((args, kwargs), network)
                output = replace(batch, args=args, kwargs=kwargs).run_model(network)
                arrays = find_arrays(output if self._select_output is None else self._select_output(output))
                tensors += [array.cpu().to_dense() for _, array in arrays if isinstance(array, Tensor)]
        return tensors

    def find_difference(self, reload_network: Callable[[], nn.Module]) -> str | None:
        """Return why the result of `reload_network` does not reproduce the outputs, or None if it does."""
        try:
            with use_seed(0):
                actual_outputs = self._compute_outputs(reload_network().to(self._device))
        except Exception as error:  # Third-party constructors and forward passes can raise any exception.
            return get_first_line(error).split(". ")[0].removesuffix(".")
        is_equal = len(actual_outputs) == len(self._expected_outputs) and all(
            map(_are_close, actual_outputs, self._expected_outputs)
        )
        return None if is_equal else "its outputs on the calibration samples differ"
