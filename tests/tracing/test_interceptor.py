"""The interceptor reports normalized operations, and the table classifies them for each tracer."""

import gc
import math
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn

from unalike.tracing.axis_roles import AxisTracer
from unalike.tracing.interceptor import OperationInterceptor, find_instances
from unalike.tracing.operations import OPERATION_TABLE, Category, Tracer, classify_operation
from unalike.tracing.symbolic import trace_symbolically


@pytest.mark.parametrize(
    ("run_operation", "expected_name"),
    [
        (lambda x: x + x, "add"),
        (lambda x: x.add_(1), "add"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x.T, "T"),
        (lambda x: x[0], "getitem"),
        (lambda x: nn.functional.relu(x, inplace=True), "relu"),
    ],
)
def test_operation_names_are_normalized(run_operation, expected_name):
    x, calls = torch.ones(2, 2), []
    with OperationInterceptor(calls.append):
        output = run_operation(x)
    (call,) = calls
    assert call.name == expected_name
    assert call.input_tensors[0] is x
    assert call.outputs[0] is output


def test_item_assignment_reports_modified_tensor_as_output():
    x, calls = torch.ones(2), []
    with OperationInterceptor(calls.append):
        x[0] = 3
    (call,) = calls
    assert call.name == "setitem"
    assert call.outputs[0] is x


def test_paused_operations_and_non_tensor_results_are_not_reported():
    x, calls = torch.ones(2), []
    with OperationInterceptor(calls.append) as interceptor:
        x.size()
        with interceptor.pause_interception():
            x.exp()
        torch.cat([x, x], dim=0)
    (call,) = calls
    assert (call.name, len(call.input_tensors), call.get_argument(1, "dim")) == ("cat", 2, 0)


@pytest.mark.parametrize(
    ("max_depth", "search_mappings", "expected"),
    [(1, False, [0, 1]), (math.inf, False, [0, 1, 2]), (math.inf, True, [0, 1, 2, 3, 4])],
)
def test_find_instances_respects_depth_and_container_options(max_depth, search_mappings, expected):
    @dataclass
    class ModelOutput:
        logits: Tensor

    x = torch.arange(5).unbind()
    values = [x[0], "text", (x[1], [x[2]]), {"key": x[3]}, ModelOutput(x[4])]
    assert [tensor.item() for tensor in find_instances(values, Tensor, max_depth, search_mappings)] == expected


def test_table_assigns_one_category_to_every_listed_operation():
    for category, _, patterns in OPERATION_TABLE:
        for name in filter(str.isidentifier, patterns.split()):
            assert {classify_operation(name, tracer) for tracer in Tracer} - {None} == {category}, name


@pytest.mark.parametrize(
    ("name", "tracer", "expected"),
    [
        ("conv_transpose2d", Tracer.AXIS_ROLES, Category.CONVOLUTION),
        ("conv_transpose2d", Tracer.COUPLED_UNITS, None),
        ("adaptive_avg_pool2d", Tracer.COUPLED_UNITS, Category.RESAMPLE),
        ("max_unpool2d", Tracer.COUPLED_UNITS, None),
        ("group_norm", Tracer.STRUCTURE, None),
    ],
)
def test_classification_depends_on_tracer(name, tracer, expected):
    assert classify_operation(name, tracer) is expected


def test_symbolic_tracer_keeps_trailing_underscores():
    class AdditionModel(nn.Module):
        def forward(self, x):
            return torch.add(x, 1), x.add_(1)

    (trace,) = trace_symbolically(AdditionModel(), "", training=False)
    assert [node.category for node in trace.outputs] == [Category.ADD, None]


def test_axis_tracer_is_freed_without_garbage_collection():
    model = nn.Linear(2, 2)
    gc.disable()
    try:
        with AxisTracer(model) as tracer:
            model(torch.ones(3, 2))
        tracer_reference = weakref.ref(tracer)
        del tracer
        assert tracer_reference() is None
    finally:
        gc.enable()
