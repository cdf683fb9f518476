"""Intercept the torch operations and the module calls of a forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from unalike.tracing.operations import get_operation_name


class RunnableBatch(Protocol):
    """Inputs that can be passed through a model, such as a `unalike.batching.batch.Batch`."""

    def run_model(self, model: nn.Module) -> Any:
        """Return the output of `model` on these inputs."""


def find_instances[T](
    values: Iterable[Any], instance_type: type[T], max_depth: float = math.inf, search_mappings: bool = False
) -> list[T]:
    """Return the instances of `instance_type` in `values` and its nested containers, in depth-first order.

    Args:
        values: The values to search.
        instance_type: The class of the values to collect.
        max_depth: The number of container levels to search below `values`.
        search_mappings: Whether to search mappings and dataclasses in addition to tuples and lists.
    """
    instances = []
    for value in values:
        if isinstance(value, instance_type):
            instances.append(value)
        elif max_depth < 1:
            continue
        elif isinstance(value, (tuple, list)):  # A union would be rebuilt for every argument of every operation.
            instances += find_instances(value, instance_type, max_depth - 1, search_mappings)
        elif search_mappings:
            mapping = vars(value) if hasattr(value, "__dataclass_fields__") else value
            if isinstance(mapping, Mapping):
                instances += find_instances(mapping.values(), instance_type, max_depth - 1, search_mappings)
    return instances


@dataclass(slots=True)
class OperationCall:
    """One completed call of a torch operation."""

    #: The name from `get_operation_name`.
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The tensors in `args` and `kwargs`.
    input_tensors: list[Tensor]
    #: The tensors that the call returned or, for an item assignment, the tensor that it modified.
    outputs: list[Tensor]

    def get_argument(self, position: int, name: str, default: Any = None) -> Any:
        """Return the argument that was passed at `position` or by the keyword `name`, or else `default`."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def first_argument(self) -> Any:
        """The argument that torch names `input`."""
        return self.get_argument(0, "input")


class OperationInterceptor(TorchFunctionMode):
    """A context manager that reports each torch operation that returns a tensor or assigns into one.

    Operations in compiled code are not reported.

    Args:
        on_operation: Called with an `OperationCall` after the operation has run. The operations that the callback
            itself runs are not reported.
        max_depth: The number of tuple and list levels to search for tensors in each argument and in the result.
    """

    def __init__(self, on_operation: Callable[[OperationCall], None], max_depth: float = 1) -> None:
        super().__init__()
        self.on_operation = on_operation
        self.max_depth = max_depth
        self.is_paused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self.is_paused or torch.compiler.is_compiling():
            return result
        name = get_operation_name(function)
        if outputs := find_instances([args[0] if name == "setitem" else result], Tensor, self.max_depth):
            input_tensors = find_instances((*args, *kwargs.values()), Tensor, self.max_depth)
            self.on_operation(OperationCall(name, function, args, kwargs, input_tensors, outputs))
        return result

    @contextmanager
    def pause_interception(self) -> Iterator[None]:
        """Report no operations inside the block, so that a module hook's own computations are not traced."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False


@contextmanager
def remove_hooks_on_exit(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    """Remove the hooks of `handles` when the block exits, also after an exception."""
    with ExitStack() as stack:
        for handle in handles:
            stack.callback(handle.remove)
        yield


def register_input_hook(module: nn.Module, callback: Callable[[Any], None]) -> RemovableHandle:
    """Register `callback(first_argument)` to run before each call of `module`."""

    def run_callback(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        callback(next(iter((*args, *kwargs.values())), None))

    return module.register_forward_pre_hook(run_callback, with_kwargs=True)


def register_output_hook(module: nn.Module, callback: Callable[[Any, Any], Any]) -> RemovableHandle:
    """Register `callback(first_argument, output)` to run after each call of `module`.

    A return value other than None replaces the module's output.
    """

    def run_callback(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        return callback(next(iter((*args, *kwargs.values())), None), output)

    return module.register_forward_hook(run_callback, with_kwargs=True)
