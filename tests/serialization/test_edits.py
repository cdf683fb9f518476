"""Structural edits: their effects and their derivation from stored sizes and shapes."""

from types import SimpleNamespace

import torch
from torch import nn

from unalike.serialization.edits import (
    SetAttribute,
    SetConfigField,
    SliceTensor,
    apply_edits,
    derive_edits,
    get_module_sizes,
    load_resized_weights,
)


def build_mlp(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))


def test_edits_change_tensors_attributes_and_the_config():
    edits = [
        SliceTensor("0.weight", 0, [1, 3]),
        SetAttribute("0", "out_features", 2),
        SetConfigField("hidden_size", 2),
    ]
    model = build_mlp(6)
    model.config = SimpleNamespace(hidden_size=6)
    expected_weight = model[0].weight.detach()[[1, 3]]
    apply_edits(model, edits)
    assert torch.equal(model[0].weight, expected_weight)
    assert model[0].out_features == model.config.hidden_size == 2


def test_slicing_preserves_ties_and_does_not_modify_the_old_storage():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    storage_alias, expected = model[0].weight.detach(), model[0].weight.detach().clone()
    apply_edits(model, [SliceTensor("0.weight", 0, [4, 0])])
    assert model[1].weight is model[0].weight
    assert torch.equal(model[1].weight, expected[[4, 0]])
    assert torch.equal(storage_alias, expected)


def test_stored_sizes_and_shapes_are_replayed_as_edits():
    stored_model, model = build_mlp(3), build_mlp(6)
    sizes, weights = get_module_sizes(stored_model), stored_model.state_dict()
    assert derive_edits(model, sizes, weights) == [
        SliceTensor("0.weight", 0, [0, 1, 2]),
        SliceTensor("0.bias", 0, [0, 1, 2]),
        SliceTensor("2.weight", 1, [0, 1, 2]),
        SetAttribute("0", "out_features", 3),
        SetAttribute("2", "in_features", 3),
    ]
    load_resized_weights(model, sizes, weights)
    assert get_module_sizes(model) == sizes
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_stored_sizes_set_only_integer_attributes():
    assert derive_edits(build_mlp(6), {"0": {"training": 0, "forward": 1}}, {}) == []
