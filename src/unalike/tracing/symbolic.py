"""Trace one module's `forward` without data, to find the data flow between its submodules.

`torch.fx` fails on a branch or a loop that depends on a size, which most real heads contain. Only the data flow is
needed here, so every size evaluates to 1 and both sides of each branch are explored. The trace runs on a copy without
weights and does not modify the model. Its values are not tensors, so they receive torch's operations through their own
`__torch_function__` and not through an `OperationInterceptor`.
"""

import copy
import dis
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from unalike.tracing.interceptor import find_instances
from unalike.tracing.operations import PRODUCT_CATEGORIES, Category, Tracer, classify_operation, get_operation_name

_MAX_RUN_COUNT = 64
_MAX_BRANCH_COUNT = 24
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_UNREFLECTED_OPERATORS = ("neg", "abs", "invert", "getitem", "eq", "ne", "lt", "le", "gt", "ge")


@dataclass(eq=False)
class SymbolicNode:
    """A value in the data-flow graph of a forward pass."""

    #: "input", "weight", "module", "other" (a size, buffer, vector or extra argument), or the name of a function.
    operation: str
    inputs: list["SymbolicNode"] = field(default_factory=list, repr=False)
    #: The qualified name of the submodule, if `operation` is "module".
    module_name: str = ""

    @property
    def category(self) -> Category | None:
        """The category of `operation` in the table of operations."""
        return classify_operation(self.operation, Tracer.SYMBOLIC)

    @property
    def preserves_features(self) -> bool:
        """Whether the operation only copies, casts or reshapes its first input."""
        return self.category in (Category.COPY, Category.CAST, Category.RESHAPE)

    @property
    def is_matrix_product(self) -> bool:
        """Whether the operation is a function that can apply a weight matrix."""
        return self.category is Category.LINEAR or self.category in PRODUCT_CATEGORIES


@dataclass
class SymbolicTrace:
    """One execution path of a forward pass: its return values, and the submodules that it calls, in call order."""

    outputs: list[SymbolicNode] = field(default_factory=list)
    called_modules: list[str] = field(default_factory=list)


class _TensorProxy:
    """A placeholder for a tensor, or for any value that is derived from one, which records the operations on it."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, node: SymbolicNode, choose_branch: Callable[[], bool]) -> None:
        self._node, self._choose_branch = node, choose_branch

    def _derive_proxy(self, operation: str, *operands: Any) -> "_TensorProxy":
        return _TensorProxy(SymbolicNode(operation, _find_nodes(operands)), self._choose_branch)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> "_TensorProxy":
        operation = get_operation_name(function, strip_underscores=False)
        return _find_proxies((args, kwargs))[0]._derive_proxy(operation, args, kwargs)

    def __getattr__(self, name: str) -> "_TensorProxy":
        if name.startswith("__"):
            raise AttributeError(name)
        is_size_query = classify_operation(name, Tracer.SYMBOLIC) is Category.SIZE_QUERY
        return self._derive_proxy("other") if is_size_query else self._derive_proxy(name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> "_TensorProxy":
        ignores_arguments = self._node.operation == "other" or self._node.category is Category.CAST
        argument_nodes = [] if ignores_arguments else _find_nodes((args, kwargs))
        return _TensorProxy(SymbolicNode(self._node.operation, self._node.inputs + argument_nodes), self._choose_branch)

    def __iter__(self) -> Iterator["_TensorProxy"]:
        # Tuple unpacking requires an exact item count, which only the caller's bytecode contains.
        caller_frame = sys._getframe(1)
        instructions = dis.get_instructions(caller_frame.f_code)
        instruction = next(instruction for instruction in instructions if instruction.offset >= caller_frame.f_lasti)
        item_count = instruction.argval if instruction.opname == "UNPACK_SEQUENCE" else 1
        return (self._derive_proxy("getitem", self) for _ in range(item_count))

    def __bool__(self) -> bool:
        return self._choose_branch()

    def __index__(self) -> int:
        return 1

    def __len__(self) -> int:
        return 1

    def __setitem__(self, key: Any, value: Any) -> None:
        self._node = SymbolicNode("setitem", _find_nodes((self, value)))

    def keys(self) -> list[str]:
        """Return no keys, so that `**proxy` expands to no arguments."""
        return []


def _create_operator_method(operation: str) -> Callable[..., _TensorProxy]:
    return lambda self, *operands: self._derive_proxy(operation, self, operands)


for _operator in _BINARY_OPERATORS + _UNREFLECTED_OPERATORS:
    setattr(_TensorProxy, f"__{_operator}__", _create_operator_method(_operator))
for _operator in _BINARY_OPERATORS:
    setattr(_TensorProxy, f"__r{_operator}__", _create_operator_method(_operator))


def _find_proxies(value: Any) -> list[_TensorProxy]:
    return find_instances([value], _TensorProxy, search_mappings=True)


def _find_nodes(value: Any) -> list[SymbolicNode]:
    return [proxy._node for proxy in _find_proxies(value)]


def join_module_path(parent: str, child: str) -> str:
    """Return the qualified name of the submodule `child` of `parent`. Either name may be empty."""
    return f"{parent}.{child}" if parent and child else parent or child


class _SymbolicTracer:
    """The state of the execution path that is being traced."""

    def __init__(self, training: bool) -> None:
        self.training = training
        self.trace = SymbolicTrace()
        #: The outcomes of the first branch conditions of this path. Later conditions evaluate to False.
        self.branch_prefix: list[bool] = []
        self.branch_outcomes: list[bool] = []

    def choose_branch(self) -> bool:
        """Return the outcome of the next branch condition, and record it."""
        branch_index = len(self.branch_outcomes)
        if branch_index == _MAX_BRANCH_COUNT:
            raise RecursionError(f"forward evaluates more than {_MAX_BRANCH_COUNT} conditions on tensor values.")
        self.branch_outcomes.append(branch_index < len(self.branch_prefix) and self.branch_prefix[branch_index])
        return self.branch_outcomes[-1]

    def create_proxy(self, operation: str) -> _TensorProxy:
        return _TensorProxy(SymbolicNode(operation), self.choose_branch)

    def create_symbolic_copy(self, module: nn.Module, path: str) -> nn.Module:
        """Return a copy of `module` without weights or hooks, whose submodules only record their calls."""

        def record_call(*args: Any, **kwargs: Any) -> _TensorProxy:
            self.trace.called_modules.append(path)
            return _TensorProxy(SymbolicNode("module", _find_nodes((args, kwargs)), path), self.choose_branch)

        state = {
            name: copy.copy(value) if type(value) in (list, dict, set) else value
            for name, value in vars(module).items()
        }
        state |= vars(nn.Module()) | {
            "training": self.training,
            "forward": record_call,
            "_compiled_call_impl": None,
        }
        for name, parameter in module._parameters.items():
            is_matrix = parameter is not None and not nn.parameter.is_lazy(parameter) and parameter.ndim > 1
            proxy = self.create_proxy("weight" if is_matrix else "other")
            state["_parameters"][name] = None if parameter is None else proxy
        for name, buffer in module._buffers.items():
            state[name] = None if buffer is None else self.create_proxy("other")
        for name, child in module._modules.items():
            child_path = join_module_path(path, name)
            state["_modules"][name] = None if child is None else self.create_symbolic_copy(child, child_path)
        symbolic_copy = object.__new__(type(module))
        vars(symbolic_copy).update(state)
        return symbolic_copy


def trace_symbolically(module: nn.Module, path: str, training: bool) -> list[SymbolicTrace]:
    """Return one trace for each explored execution path of `module.forward` that raises no exception.

    Args:
        module: The module to trace. Calls of its submodules are recorded but not entered.
        path: The qualified name of `module` in the model.
        training: The value of the `training` attribute during the trace.
    """
    tracer = _SymbolicTracer(training)
    symbolic_copy = tracer.create_symbolic_copy(module, path)
    forward = type(module).forward
    extra_parameters = list(inspect.signature(forward).parameters.values())[2:]
    required_names = [
        parameter.name
        for parameter in extra_parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    traces: list[SymbolicTrace] = []
    branch_prefixes: list[list[bool]] = [[]]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        for branch_prefix in branch_prefixes:
            tracer.trace, tracer.branch_prefix, tracer.branch_outcomes = SymbolicTrace(), branch_prefix, []
            # A path that is unreachable with real data may raise any exception.
            with suppress(Exception):
                extra_arguments = {name: tracer.create_proxy("other") for name in required_names}
                output = forward(symbolic_copy, tracer.create_proxy("input"), **extra_arguments)
                tracer.trace.outputs = _find_nodes(output)
                traces.append(tracer.trace)
            unexplored_prefixes = [
                [*tracer.branch_outcomes[:branch_index], True]
                for branch_index in range(len(branch_prefix), len(tracer.branch_outcomes))
            ]
            branch_prefixes.extend(unexplored_prefixes[: _MAX_RUN_COUNT - len(branch_prefixes)])
    return traces
