"""Stack models of the same architecture, so that they are computed in one batched pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class ModelStack:
    """Stores each parameter and buffer of all `members` in one tensor, and replaces the members' tensors with views.

    Each member remains an ordinary module, which can be evaluated and saved individually while the stack trains.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self.members = list(members)
        self.tensors: dict[str, Tensor] = {}
        tensors_by_member = [dict(member.named_parameters()) | dict(member.named_buffers()) for member in members]
        for name, first_tensor in tensors_by_member[0].items():
            stacked_tensor = torch.stack([tensors[name].detach() for tensors in tensors_by_member])
            stacked_tensor = _transpose_matrices(_transpose_matrices(stacked_tensor).contiguous())
            for tensors, view in zip(tensors_by_member, stacked_tensor, strict=True):
                tensors[name].data = view
            self.tensors[name] = stacked_tensor.detach().requires_grad_(first_tensor.requires_grad)
            if first_tensor.requires_grad:
                self.tensors[name].register_post_accumulate_grad_hook(partial(self._move_gradient_to_views, name))
        self._views: dict[str, list[tuple[slice, Tensor]]] = {}

    def create_parameter_views(self, member_slice: slice) -> list[Tensor]:
        """Return views of the trainable parameters of `member_slice`. Each backward pass sets their gradients."""
        views = []
        for name, stacked_tensor in self.tensors.items():
            if stacked_tensor.requires_grad:
                views.append(_transpose_matrices(stacked_tensor.detach())[member_slice])
                self._views.setdefault(name, []).append((member_slice, views[-1]))
        return views

    def _move_gradient_to_views(self, name: str, stacked_tensor: Any) -> None:
        grad, stacked_tensor.grad = _transpose_matrices(stacked_tensor.grad).contiguous(), None
        for member_slice, view in self._views[name]:
            view.grad = grad if len(view) == len(grad) else grad[member_slice]

    def map_members(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Call `function` under `torch.vmap` with each member's tensors and its slice of each of `inputs`.

        `function` must use the first member, whose parameters and buffers are substituted.
        """
        function_module = _FunctionModule(self.members[0], function)

        def call_member(tensors: dict[str, Tensor], *member_inputs: Tensor) -> Any:
            return torch.func.functional_call(function_module, tensors, member_inputs, tie_weights=False)

        prefixed_tensors = {f"member.{name}": tensor for name, tensor in self.tensors.items()}
        return torch.vmap(call_member, randomness="different")(prefixed_tensors, *inputs)

    def release(self) -> None:
        """Copy each member's tensors to separate storage and free the stacked tensors."""
        self.tensors, self._views = {}, {}  # The gradient hooks form a reference cycle with these.
        for member in self.members:
            for tensor in (*member.parameters(), *member.buffers()):
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def _transpose_matrices(stacked_tensor: Tensor) -> Tensor:
    """Convert a stacked tensor between its logical layout and its storage layout.

    Matrices are stored transposed to match the layout of their batched gradients, which avoids a copy in every step.
    """
    return stacked_tensor.mT if stacked_tensor.ndim == 3 else stacked_tensor


class _FunctionModule(nn.Module):
    """Wraps `function` in a module, because `functional_call` can only call a module's `forward`."""

    def __init__(self, member: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.member, self.function = member, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)
