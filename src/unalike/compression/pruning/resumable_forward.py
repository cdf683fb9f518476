"""Forward passes that suspend at each layer, for any forward code.

Each batch's pass is a coroutine. A layer can therefore be refitted on all batches before any of them passes through
it, while the model still runs only once per batch.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.tracing.interceptor import register_input_hook, register_output_hook, remove_hooks_on_exit
from unalike.tracing.linear_layers import RefittableLayer


class ResumableForward(greenlet):
    """The forward pass of `model` on `batch`, for use inside `suspend_at_layers`.

    Attributes:
        activation: The input or output of the layer at which the pass is suspended.
        skip_tensors: For each pending layer, the other term of the residual sum to which it contributes.
    """

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(partial(batch.run_model, model))
        self.activation: Tensor | None = None
        self.skip_tensors: dict[str, Tensor] = {}
        self._target_index = self._layer_index = -1

    def run_to_layer(self, layer_index: int) -> Tensor | None:
        """Resume until the layer at `layer_index`, and return its activation, or None if the batch bypasses it."""
        self._target_index = layer_index
        if self._layer_index < layer_index and not self.dead:
            self.activation = None
            self.switch()
        return self.activation if self._layer_index == layer_index else None

    def visit_layer(self, layer_index: int, layer_name: str, activation: Tensor) -> None:
        """Suspend the pass if it has reached or passed its target layer. The layer's hook calls this."""
        if layer_index >= self._target_index:
            self._layer_index, self.activation = layer_index, activation
            assert self.parent is not None
            self.parent.switch()
        self.skip_tensors.pop(layer_name, None)


def _get_current_pass() -> ResumableForward:
    current_pass = getcurrent()
    assert isinstance(current_pass, ResumableForward)
    return current_pass


@contextmanager
def suspend_at_layers(
    model: nn.Module, layers: Mapping[str, RefittableLayer], side: Literal["input", "output"]
) -> Iterator[list[ResumableForward]]:
    """Make the passes of `model` suspend at the `side` of each of `layers`.

    The caller appends its passes to the yielded list, and they are terminated on exit.
    """

    def visit_layer(layer_index: int, layer_name: str, *hook_arguments: Any) -> None:
        _get_current_pass().visit_layer(layer_index, layer_name, hook_arguments[-1])

    def store_skip_tensor(layer_name: str, *hook_arguments: Any) -> None:
        _get_current_pass().skip_tensors[layer_name] = hook_arguments[-1]

    hook_registrars: dict[str, Any] = {"input": register_input_hook, "output": register_output_hook}
    handles = [
        hook_registrars[connection.side](model.get_submodule(connection.module_name), partial(store_skip_tensor, name))
        for name, layer in layers.items()
        if (connection := layer.residual_connection)
    ]
    handles += [
        hook_registrars[side](model.get_submodule(name), partial(visit_layer, layer_index, name))
        for layer_index, name in enumerate(layers)
    ]
    forward_passes: list[ResumableForward] = []
    with remove_hooks_on_exit(handles):
        try:
            yield forward_passes
        finally:
            for forward_pass in reversed(forward_passes):
                forward_pass.throw()
