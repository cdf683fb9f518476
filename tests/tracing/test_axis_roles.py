"""Axis roles and tensor identities are inferred from the executed operations."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import unalike
from tests.inspection.helpers import assert_inspections_match, assert_layer_matches_features, inspect_without_estimate
from tests.regularization.helpers import count_hooks

# Sample, position and unit axes all use this size, so that their roles cannot be inferred from shapes.
AXIS_SIZE = 4


class RandomSequenceModel(nn.Module):
    """Random layers on a masked sequence, declared in shuffled order. `activations` stores them with units last."""

    def __init__(self, seed, declaration_seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        self.layer_types = rng.choices(["linear", "conv", "time first", "flat", "heads"], k=4)
        factories = {
            "conv": lambda: nn.Conv1d(AXIS_SIZE, AXIS_SIZE, 1),
            "time first": lambda: nn.GRU(AXIS_SIZE, AXIS_SIZE),
        }
        layers = [
            (f"layer{index}", factories.get(layer_type, lambda: nn.Linear(AXIS_SIZE, AXIS_SIZE))())
            for index, layer_type in enumerate(self.layer_types)
        ]
        layers += [
            ("act", nn.Tanh()),
            ("head", nn.Linear(AXIS_SIZE, 3)),
            ("unused", nn.Conv2d(AXIS_SIZE, AXIS_SIZE, 1)),
        ]
        random.Random(declaration_seed).shuffle(layers)
        for name, layer in layers:
            self.add_module(name, layer)

    def forward(self, x, attention_mask):
        self.activations = []
        for index, layer_type in enumerate(self.layer_types):
            layer = getattr(self, f"layer{index}")
            if layer_type == "conv":
                x = self.act(layer(x.mT)).mT
            elif layer_type == "time first":
                x = self.act(layer(x.transpose(0, 1))[0]).transpose(0, 1)
            elif layer_type == "flat":
                x = self.act(layer(x.flatten(0, 1))).view(x.shape)
            elif layer_type == "heads":
                x = self.act(layer(x).unflatten(2, (2, 2)).transpose(1, 2).contiguous().transpose(1, 2).flatten(2))
            else:
                x = self.act(layer(x))
            self.activations.append(x)
        return self.head(nn.functional.normalize(x[:, 0]))


def create_sequences(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, AXIS_SIZE + 1, (20, 1), generator=generator)
    return (
        torch.randn(20, AXIS_SIZE, AXIS_SIZE, generator=generator),
        torch.arange(AXIS_SIZE) < lengths,
        torch.arange(20) % 2,
    )


@pytest.mark.parametrize("seed", range(8))
def test_measurements_are_invariant_to_batch_size_and_declaration_order(seed):
    data = create_sequences(seed)
    settings = {"positions": 2, "max_rows": 25}
    expected = inspect_without_estimate(RandomSequenceModel(seed, 0), data, **settings)
    for declaration_seed, batch_size in enumerate([1, AXIS_SIZE, random.Random(seed).randint(2, 19)], 1):
        assert_inspections_match(
            inspect_without_estimate(
                RandomSequenceModel(seed, declaration_seed), data, batch_size=batch_size, **settings
            ),
            expected,
        )


@pytest.mark.parametrize("seed", range(8))
def test_shared_activation_axes_are_traced_per_call(seed):
    model, (x, mask, _) = RandomSequenceModel(seed, seed), create_sequences(seed)
    inspection = inspect_without_estimate(model, (x, mask), batch_size=AXIS_SIZE)
    model(x, mask)
    for name, features in zip(["act", "act#2", "act#3", "act#4"], model.activations, strict=True):
        assert_layer_matches_features(inspection, name, features[mask])
    assert_layer_matches_features(inspection, "head (input)", nn.functional.normalize(model.activations[-1][:, 0]))


@pytest.mark.parametrize("seed", range(4))
def test_capture_and_attach_infer_same_axes_in_every_forward_pass(seed):
    model, (x, _, _) = RandomSequenceModel(seed, seed), create_sequences(seed)
    penalty_inputs = []
    attachment = unalike.attach(model, "act#2", lambda h: penalty_inputs.append(h) or unalike.functional.decov(h))
    for _ in range(3):
        with unalike.capture(model, "act#2") as features:
            model(x[:AXIS_SIZE], None)
        model.activations[1].square().sum().backward()
        expected = model.activations[1].flatten(0, 1)
        assert torch.allclose(features["act#2"].T @ features["act#2"], expected.T @ expected, atol=1e-5)
        assert torch.allclose(penalty_inputs[-1].T.corrcoef(), expected.T.corrcoef(), atol=1e-4)
    attachment.remove()
    assert count_hooks(model) == 0


def test_capture_recovers_from_exception_in_direct_submodule_call():
    submodel = RandomSequenceModel(0, 0)
    submodel.layer_types, submodel.layer0 = ["conv"], nn.Conv1d(AXIS_SIZE, AXIS_SIZE, 1)
    x = create_sequences(0)[0]
    with unalike.capture(nn.ModuleDict({"inner": submodel}), "inner.act") as features:
        with pytest.raises(RuntimeError):
            submodel(x[..., :3], None)
        assert not torch.overrides.has_torch_function([x])
        submodel(x, None)
    assert torch.equal(features["inner.act"], submodel.activations[0].flatten(0, 1))


def test_vector_reshaped_to_feature_map_uses_channels_as_units():
    model, x = nn.Sequential(nn.Linear(6, 27), nn.Unflatten(1, (3, 3, 3)), nn.Tanh()), torch.randn(40, 6)
    assert_layer_matches_features(inspect_without_estimate(model, x), "2", model(x).movedim(1, -1))


def test_memory_reuse_drops_no_batch():
    class NormalizedMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(6, 32), nn.Linear(32, 3)

        def forward(self, x):
            return self.head(nn.functional.normalize(self.hidden(x).relu()))

    for batch_size in (4, 16):
        assert (
            inspect_without_estimate(NormalizedMLP(), torch.randn(256, 6), batch_size=batch_size).table["rows"].tolist()
            == [256] * 3
        )


@pytest.mark.parametrize("parametrize", [parametrizations.spectral_norm, parametrizations.orthogonal])
def test_weight_parametrizations_are_not_reported_as_layers(parametrize):
    model, x = nn.Sequential(parametrize(nn.Linear(6, 8)), nn.Tanh()).eval(), torch.randn(30, 6)
    inspection = inspect_without_estimate(model, x)
    assert list(inspection.layers) == ["0", "1"]
    assert_layer_matches_features(inspection, "0", model[0](x))


def test_compiled_submodule_is_measured():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3)), torch.randn(30, 6)
    model[0].compile(backend="eager")
    assert_layer_matches_features(inspect_without_estimate(model, x), "0.1", model[0](x))


def test_display_names_are_valid_layer_selectors():
    model, data = RandomSequenceModel(1, 1), create_sequences(1)
    inspection = inspect_without_estimate(model, data)
    assert {"act#3", "head (input)"} < set(inspection.layers)
    for name in ("act#3", "head (input)"):
        assert inspect_without_estimate(model, data, name).table.equals(inspection.table.loc[[name]])
    assert_inspections_match(inspect_without_estimate(model, data, list(inspection.layers)), inspection)
    with pytest.raises(unalike.InputError, match="'act#5': never called"):
        inspect_without_estimate(model, data, "act#5")
