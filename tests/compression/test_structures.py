"""The coupling of units in the structures that pruning can easily break."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import unalike
from unalike.batching.iteration import iter_batches
from unalike.compression.config import DEFAULT_LIMITS
from unalike.compression.evaluation.outputs import create_output_reader
from unalike.compression.pruning.model_structure import ModelStructure
from unalike.tracing.linear_layers import extract_input_rows, extract_rows, get_weight_matrix


class FunctionalModel(nn.Module):
    """A module with the named `layers`, whose forward pass is `forward_function(module, x)`."""

    def __init__(self, forward_function, **layers):
        super().__init__()
        self.forward_function = forward_function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.forward_function(self, x)


def trace_structure(model, x):
    batch = next(iter_batches(x, model.eval(), len(x)))
    output_reader = create_output_reader(model, batch, None, "values")
    return ModelStructure(model, batch, output_reader, DEFAULT_LIMITS.max_layer_columns)


def get_group_widths(structure):
    return {(*sorted(group.producers), "->", *sorted(group.consumers)): group.width for group in structure.groups}


def test_fused_gate_and_value_rows_are_pruned_in_pairs():
    def forward(model, x):
        gate, value = model.up(x).chunk(2, -1)
        return model.down(gate.sigmoid() * value)

    model = FunctionalModel(forward, up=nn.Linear(4, 12), down=nn.Linear(6, 2))
    (group,) = trace_structure(model, torch.randn(5, 4)).groups
    assert group.producers["up"].tolist() == [[unit, unit + 6] for unit in range(6)]


def test_channels_are_traced_through_depthwise_squeeze_excite_and_flatten():
    def forward(model, x):
        x = model.depthwise(model.norm(model.expand(x)).relu())
        gate = model.excite(model.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return model.head((x * gate).flatten(1))

    layers = {"expand": nn.Conv2d(3, 8, 1), "norm": nn.BatchNorm2d(8), "depthwise": nn.Conv2d(8, 8, 3, groups=8)}
    layers |= {"squeeze": nn.Conv2d(8, 4, 1), "excite": nn.Conv2d(4, 8, 1), "head": nn.Linear(32, 2)}
    structure = trace_structure(FunctionalModel(forward, **layers), torch.randn(5, 3, 4, 4))
    expected_widths = {("excite", "expand", "->", "head", "squeeze"): 8, ("squeeze", "->", "excite"): 4}
    assert get_group_widths(structure) == expected_widths
    assert structure.groups[0].consumers["head"][1].tolist() == [4, 5, 6, 7]


def test_residual_sum_couples_its_terms_and_records_the_branch_scale():
    def forward(model, x):
        x = model.stem(x).relu()
        return model.head(x + model.norm(model.fc2(model.fc1(x).relu())))

    layers = {"stem": nn.Linear(4, 8), "fc1": nn.Linear(8, 6), "fc2": nn.Linear(6, 8), "head": nn.Linear(8, 2)}
    model = FunctionalModel(forward, norm=nn.BatchNorm1d(8), **layers)
    nn.init.uniform_(model.norm.weight, 0.5, 2)
    structure = trace_structure(model, torch.randn(9, 4))
    assert get_group_widths(structure) == {("fc2", "stem", "->", "fc1", "head"): 8, ("fc1", "->", "fc2"): 6}
    scale = structure.layers["fc2"].residual_connection.scale
    torch.testing.assert_close(scale, model.norm.weight.detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (lambda model, x: x.cumsum(1), "cumsum, which has no pruning rule"),
        (lambda model, x: nn.functional.layer_norm(x, (8,)), "normalized"),
        (lambda model, x: x.reshape(-1, 2, 4).reshape(-1, 8), "does not support fewer units"),
        (lambda model, x: x / x.shape[1], "does not support fewer units"),
        (lambda model, x: model.auxiliary(model.auxiliary(x)), "reused"),
        (lambda model, x: x + model.auxiliary(x).sum() * 0 if model.training else x, "does not support fewer units"),
    ],
)
def test_layer_before_an_unsupported_operation_is_reported_as_unprunable(operation, reason):
    def forward(model, x):
        return model.head(model.fc3(model.fc2(operation(model, model.fc1(x).relu())).relu()).relu())

    layers = {"fc1": nn.Linear(4, 8), "auxiliary": nn.Linear(8, 8), "fc2": nn.Linear(8, 16), "fc3": nn.Linear(16, 16)}
    model = FunctionalModel(forward, head=nn.Linear(16, 2), **layers)
    result = unalike.shrink(model, torch.randn(64, 4), flops=0.8, distill=False)
    assert result.model.fc1.out_features == 8
    assert reason in result.left_alone["fc1"]
    assert result.flops_kept <= 0.8


def test_tied_weights_remain_tied():
    def forward(model, x):
        return model.decoder(model.down(model.up(model.embedding(x)).relu()))

    model = FunctionalModel(
        forward, embedding=nn.Embedding(20, 16), up=nn.Linear(16, 64), down=nn.Linear(64, 16), decoder=nn.Linear(16, 20)
    )
    model.decoder.weight = model.embedding.weight
    student = unalike.shrink(model, torch.randint(20, (64, 5)), flops=0.5).model
    assert student.decoder.weight is student.embedding.weight
    torch.testing.assert_close(student.embedding.weight, model.embedding.weight)
    assert student.up.out_features < 32


def test_backbone_that_runs_without_gradients_is_not_pruned():
    def forward(model, x):
        with torch.no_grad():
            x = model.fc2(model.fc1(x).relu()).relu()
        return model.head(model.fc3(x).relu())

    layers = {"fc1": nn.Linear(4, 32), "fc2": nn.Linear(32, 16), "fc3": nn.Linear(16, 64), "head": nn.Linear(64, 2)}
    result = unalike.shrink(FunctionalModel(forward, **layers), torch.randn(100, 4), flops=0.8)
    assert result.model.fc1.out_features == 32
    assert "no gradient" in result.left_alone["fc1"]


def test_model_without_prunable_groups_raises():
    with pytest.raises(unalike.InputError, match=r"No units.*'0' is not pruned, because its units are normalized"):
        unalike.shrink(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)), torch.randn(64, 4))


def test_unsplittable_batches_are_held_out_intact():
    def forward(model, graph):
        node_features, adjacency = graph
        return model.fc2(adjacency @ model.fc1(node_features).relu())

    model = FunctionalModel(forward, fc1=nn.Linear(4, 64), fc2=nn.Linear(64, 2))
    graphs = [(torch.randn(40, 4), torch.rand(40, 40).lt(0.1).float()) for _ in range(12)]
    result = unalike.shrink(model, graphs, flops=0.5, forward=lambda model, batch: model(batch))
    assert (result.samples, result.held_out) == (360, 120)
    assert result.change < 0.05
    with pytest.raises(unalike.InputError, match="at least 4 batches"):
        unalike.shrink(model, graphs[:3], forward=lambda model, batch: model(batch))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(1, 2),
    st.sampled_from([0, 1, "same"]),
    st.sampled_from(["zeros", "reflect"]),
)
def test_patches_times_weight_matrix_equal_the_convolution(ndim, kernel_size, stride, dilation, padding, padding_mode):
    stride = 1 if padding == "same" else stride
    layer_type = getattr(nn, f"Conv{ndim}d")
    layer = layer_type(2, 3, kernel_size, stride, padding, dilation, bias=False, padding_mode=padding_mode)
    x = torch.randn(2, 2, *(6, 7, 5)[:ndim])
    expected = extract_rows(layer(x).detach(), 1)
    patches = extract_input_rows(layer, x, torch.arange(len(expected)))
    torch.testing.assert_close(patches @ get_weight_matrix(layer).T, expected)
