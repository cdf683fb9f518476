"""Tests of the features and gradients that `capture` exposes."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unalike
from tests import references
from tests.references import compute_relative_error
from tests.regularization.helpers import SmallClassifier, count_hooks, create_batch, flatten_gradients


def compute_capture_gradients(model, layer="first", forward=None, on_captured=lambda: None):
    x, y = create_batch()
    model.zero_grad()
    with unalike.capture(model, layer) as features:
        loss = nn.functional.cross_entropy((forward or model)(x), y)
        on_captured()
    (loss + 0.1 * unalike.functional.decov(features[layer])).backward()
    return flatten_gradients(model)


def compute_reference_gradients(model):
    x, y = create_batch()
    model.zero_grad()
    h = model.first(x)
    (nn.functional.cross_entropy(model.head(h.relu()), y) + 0.1 * references.decov(h)).backward()
    return flatten_gradients(model)


@pytest.mark.parametrize("inplace", [False, True])
def test_gradients_match_an_explicit_loss_term(inplace):
    model = SmallClassifier(inplace)
    assert compute_relative_error(compute_capture_gradients(model), compute_reference_gradients(model)) < 1e-5
    assert count_hooks(model) == 0
    assert compute_relative_error(compute_capture_gradients(deepcopy(model)), compute_reference_gradients(model)) < 1e-5


def test_no_grad_forward_does_not_overwrite_captured_features():
    model = SmallClassifier()
    assert (
        compute_relative_error(
            compute_capture_gradients(model, on_captured=torch.no_grad()(lambda: model(torch.ones(2, 6)))),
            compute_reference_gradients(model),
        )
        < 1e-5
    )


def test_model_copied_inside_capture_does_not_overwrite_captured_features():
    model = SmallClassifier()
    assert (
        compute_relative_error(
            compute_capture_gradients(model, on_captured=lambda: deepcopy(model)(torch.ones(2, 6))),
            compute_reference_gradients(model),
        )
        < 1e-5
    )


def test_only_non_reentrant_checkpointing_is_supported():
    model = SmallClassifier()
    assert (
        compute_relative_error(
            compute_capture_gradients(model, forward=lambda x: checkpoint(model, x, use_reentrant=False)),
            compute_reference_gradients(model),
        )
        < 1e-5
    )
    with pytest.raises(unalike.InputError, match="reentrant"):
        compute_capture_gradients(model, forward=lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True))
    assert count_hooks(model) == 0


def test_frozen_layer_raises_unless_gradients_are_disabled():
    model = SmallClassifier()
    model.first.requires_grad_(False)
    with pytest.raises(unalike.InputError, match="frozen"):
        compute_capture_gradients(model)
    with torch.no_grad(), unalike.capture(model, ["first", "act"]) as features:
        model(create_batch()[0])
    assert torch.equal(features["act"], features["first"].relu())


def test_layer_that_is_never_called_raises():
    model = SmallClassifier()
    model.unused = nn.Linear(2, 2)
    with pytest.raises(unalike.InputError, match="did not reach the output of 'unused'"):
        compute_capture_gradients(model, "unused")


def test_feature_map_has_one_row_per_position():
    model = nn.Sequential(nn.Conv2d(2, 5, 1))
    x = torch.randn(3, 2, 4, 5)
    with unalike.capture(model, "0") as features:
        output = model(x)
    assert torch.equal(features["0"], output.permute(0, 2, 3, 1).reshape(60, 5))
    assert torch.equal(features.labels("0", torch.arange(3)), torch.arange(3).repeat_interleave(20))
    assert torch.equal(features.raw("0")[0], output)
