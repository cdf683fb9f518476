"""Register Python functions as custom operators that are opaque to `torch.compile` and support `torch.vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unalike.kernels.precision import disable_autocast

# `torch.library.custom_op` would add tens of microseconds to every call, and import the compiler on the first call.
_LIBRARY = torch.library.Library("unalike", "FRAGMENT")


def is_eager_tensor(tensor: Tensor) -> bool:
    """Return whether no tracer, transform or subclass is active for `tensor`, so a call can bypass the dispatcher."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def disable_compilation[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply `torch.compiler.disable` to `function`, but defer the one-second compiler import to the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def register_operator[Function: Callable[..., Any]](
    fake_implementation: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Return a decorator that registers an annotated function as `torch.ops.unalike.<name>`, with autocast disabled.

    `fake_implementation` accepts the same arguments and returns empty tensors with the shapes of the results.
    """

    def decorator(function: Function) -> Any:
        name = function.__name__.lstrip("_")

        def run_without_autocast(tensor: Tensor, *args: Any) -> Any:
            with disable_autocast(tensor):
                return function(tensor, *args)

        def apply_vmap_rule(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
            results = [
                op(*(arg.select(d, i) if isinstance(d, int) else arg for arg, d in zip(args, in_dims, strict=True)))
                for i in range(info.batch_size)
            ]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(torch.stack(outputs) for outputs in zip(*results, strict=True)), (0,) * len(results[0])

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, run_without_autocast, "CompositeExplicitAutograd")
        op = getattr(torch.ops.unalike, name).default
        torch.library.register_fake(op, fake_implementation, lib=_LIBRARY)
        torch.library.register_vmap(op, apply_vmap_rule, lib=_LIBRARY)
        return lambda tensor, *args: (run_without_autocast if is_eager_tensor(tensor) else op)(tensor, *args)

    return decorator


class TransformableFunction(torch.autograd.Function):
    """An autograd function that defines `setup_context` and supports `torch.func`. Call it with `apply_function`."""

    generate_vmap_rule = True
    apply_eager: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = cls.forward(*inputs)
            cls.setup_context(ctx, inputs, output)
            return output

        # With `setup_context`, torch binds the arguments to a signature on every call, which costs more than a kernel.
        methods = {"forward": staticmethod(forward), "backward": staticmethod(cls.backward)}
        cls.apply_eager = type(cls.__name__, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def apply_function(function: type[TransformableFunction], tensor: Tensor, *args: Any) -> Any:
    """Return `function.apply(tensor, *args)`, using the low-overhead path if `tensor` is an eager tensor."""
    return function.apply_eager(tensor, *args) if is_eager_tensor(tensor) else function.apply(tensor, *args)
