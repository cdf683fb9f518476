"""Observe the activations of many layers during a forward pass, without modifying or retaining them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.batching.eval_mode import use_eval_mode
from unalike.batching.feature_grids import mark_input_axes
from unalike.tracing.axis_roles import AxisTracer, TensorRecord
from unalike.tracing.hook_points import HookPoint

# These keys hold the primary output of an embedding model, so they take precedence over its other outputs.
_EMBEDDING_KEYS = ("sentence_embedding", "pooler_output")


@dataclass
class ActivationRecord:
    """The tensor at a hook point in one call of its module."""

    hook_point: HookPoint
    #: The number of earlier calls of the module in the same forward pass.
    call_index: int
    features: Tensor
    tensor_record: TensorRecord


def _iter_dense_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the strided, non-nested tensors in `value`, starting with those under `_EMBEDDING_KEYS` in a mapping."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, Mapping):
        yield from _iter_dense_tensors([*(value[key] for key in _EMBEDDING_KEYS if key in value), *value.values()])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iter_dense_tensors(item)


def _find_features(value: Any) -> Tensor | None:
    """Return the first floating-point tensor in `value` that has at least two axes, or None."""
    tensors = _iter_dense_tensors(value)
    return next((tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 1), None)


class ActivationObserver:
    """Runs batches through `model`, and calls `on_activation` with the features at each hook point.

    Features that do not depend on the model's inputs are skipped.
    """

    def __init__(self, model: nn.Module, on_activation: Callable[[ActivationRecord], None]) -> None:
        self.model, self.on_activation = model, on_activation
        #: The tracer of the most recent forward pass.
        self.axis_tracer = AxisTracer(model)
        # This is None outside `run_batch`, so that the hooks ignore the probe runs of `iter_batches`.
        self._call_counts: Counter[HookPoint] | None = None

    def run_batch(self, batch: Batch) -> list[TensorRecord]:
        """Run one forward pass on `batch`, and return the record of each output tensor."""
        self.axis_tracer, self._call_counts = AxisTracer(self.model), Counter()
        mark_input_axes(self.axis_tracer, batch)
        try:
            with self.axis_tracer:
                output = batch.run_model(self.model)
        finally:
            self._call_counts = None
        return [self.axis_tracer[tensor] for tensor in _iter_dense_tensors(output)]

    def _report_activation(
        self, hook_point: HookPoint, _: nn.Module, args: Any, kwargs: dict[str, Any], *output: Any
    ) -> None:
        if self._call_counts is None:
            return
        self._call_counts[hook_point] += 1
        with torch._C.DisableTorchFunction():  # The callback's operations must not be traced as the model's.
            features = _find_features(output or (args, list(kwargs.values())))
            if features is not None and (record := self.axis_tracer[features]).depends_on_input:
                self.on_activation(ActivationRecord(hook_point, self._call_counts[hook_point] - 1, features, record))


@contextmanager
def observe_activations(
    model: nn.Module, hook_points: Iterable[HookPoint], on_activation: Callable[[ActivationRecord], None]
) -> Iterator[ActivationObserver]:
    """Yield an observer of `hook_points`, with `model` in eval mode and gradients disabled.

    On exit the hooks are removed, and the training flags, the buffers and torch's RNG state are restored.
    """
    observer = ActivationObserver(model, on_activation)
    with ExitStack() as stack, use_eval_mode(model), torch.no_grad():
        for hook_point in hook_points:
            module = model.get_submodule(hook_point.module)
            is_output = hook_point.at == "output"
            register_hook: Any = module.register_forward_hook if is_output else module.register_forward_pre_hook
            stack.enter_context(register_hook(partial(observer._report_activation, hook_point), with_kwargs=True))
        yield observer
