"""Run a model in eval mode, and restore its state afterwards."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from unalike.tracing.hook_points import disable_attention_fast_path


def _is_buffer_unchanged(buffer: Tensor, snapshot: Tensor) -> bool:
    if buffer.layout == torch.strided:
        return buffer.is_meta or torch.equal(buffer, snapshot)
    # torch.equal does not accept sparse tensors.
    actual, expected = (tensor.to_sparse_coo().coalesce() for tensor in (buffer, snapshot))
    return torch.equal(actual.indices(), expected.indices()) and torch.equal(actual.values(), expected.values())


def _disable_compilation() -> AbstractContextManager[Any]:
    """Return a context in which compiled modules run eagerly, because compiled code would skip hooks.

    Importing the compiler takes seconds, and no module is compiled unless it has already been imported.
    """
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, with fused attention and compilation disabled, for the duration of the block.

    The training flags, the buffers and torch's RNG state are restored on exit. The gradient mode is not changed.
    """
    training_flags = {module: module.training for module in model.modules()}
    buffer_snapshots = [
        (module, name, buffer, buffer.detach().clone())
        for module in training_flags
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    cuda_devices = {weight.device for weight in model.parameters() if weight.is_cuda}
    with disable_attention_fast_path(), _disable_compilation(), torch.random.fork_rng(devices=list(cuda_devices)):
        try:
            for module in training_flags:
                module.training = False  # Some adapters override `eval()` to merge their weights.
            yield
        finally:
            for module, training in training_flags.items():
                module.training = training
            for module, name, buffer, snapshot in buffer_snapshots:
                module._buffers[name] = buffer
                # A redundant in-place write would invalidate a pending backward pass.
                if not _is_buffer_unchanged(buffer, snapshot):
                    with torch.no_grad():
                        (buffer if buffer.shape == snapshot.shape else buffer.resize_as_(snapshot)).copy_(snapshot)
