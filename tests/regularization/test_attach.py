"""Tests of the gradients, the lifecycle and the argument validation of `attach`."""

import gc
import pickle
import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import unalike
from tests import references
from tests.references import compute_relative_error
from tests.regularization.helpers import (
    SmallClassifier,
    compute_expected_gradients,
    compute_gradients,
    copy_and_attach,
    count_hooks,
    create_batch,
    flatten_gradients,
)


@pytest.mark.parametrize(
    ("penalty", "reference"),
    [
        (None, references.wld_blocks),
        ("wld-logdet", references.wld_logdet),
        ("wld-det", references.wld_logdet),
        ("wld-direct", references.wld_direct),
        ("decov", references.decov),
        (unalike.penalties.WLDDirect(gamma=1.0), lambda h: references.wld_direct(h, 1.0)),
        (lambda h: (h**3).sum(), lambda h: (h**3).sum()),
    ],
)
def test_regularized_gradient_matches_the_reference(penalty, reference, device):
    model = SmallClassifier().to(device)
    actual = compute_gradients(copy_and_attach(model, penalty=penalty, strength=0.5))
    assert compute_relative_error(actual, compute_expected_gradients(deepcopy(model).cpu(), reference, 0.5)) < 1e-5
    assert compute_relative_error(actual, compute_gradients(model)) > 0.01


def test_outputs_state_dict_keys_and_rng_state_are_unchanged():
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(0.5), nn.Linear(12, 3))
    results = []
    for model_copy in (model, copy_and_attach(model, max_rows=8)):
        torch.manual_seed(3)
        output = model_copy(create_batch()[0])
        output.sum().backward()
        results.append((output.tolist(), torch.rand(1).item(), list(model_copy.state_dict())))
    assert results[0] == results[1]


@pytest.mark.parametrize("scale", [65536.0, 0.25])
def test_regularized_gradient_is_invariant_to_loss_scaling(scale):
    model = copy_and_attach(SmallClassifier())
    assert compute_relative_error(compute_gradients(model, loss_scale=scale), compute_gradients(model)) < 1e-6


class CheckpointedClassifier(SmallClassifier):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [None, "act"])
def test_gradient_checkpointing_applies_the_penalty_gradient_once(reentrant, layer):
    model = CheckpointedClassifier()
    model.reentrant = reentrant
    expected = compute_expected_gradients(model)
    attachment = unalike.attach(model, layer)
    assert compute_relative_error(compute_gradients(model), expected) < 1e-5
    assert attachment.stats["pushes"] == 1


@pytest.mark.parametrize("copy_model", [deepcopy, lambda model: pickle.loads(pickle.dumps(model)), AveragedModel])
def test_model_copies_have_independent_attachments(copy_model):
    model = copy_and_attach(SmallClassifier())
    expected = compute_gradients(model)
    model_copy = copy_model(model)
    assert torch.equal(compute_gradients(model_copy), expected)
    (copied_attachment,) = unalike.attachments(model_copy)
    copied_attachment.strength = 0.9
    model.eval()
    assert not torch.equal(compute_gradients(model_copy), expected)
    assert (copied_attachment.stats["pushes"], unalike.attachments(model)[0].stats["pushes"]) == (3, 1)
    unalike.detach(model_copy)
    assert count_hooks(model_copy) == 0
    assert torch.equal(compute_gradients(model.train()), expected)


def test_remove_restores_the_original_model():
    model = SmallClassifier()
    expected_gradients, expected_attributes = compute_gradients(model), set(vars(model))
    attachment = unalike.attach(model)
    compute_gradients(model)
    attachment.remove()
    attachment.remove()
    assert torch.equal(compute_gradients(model), expected_gradients)
    assert set(vars(model)) == expected_attributes
    assert count_hooks(model) == 0
    assert b"unalike" not in pickle.dumps(model)


def test_deleted_model_is_freed_without_the_cycle_collector():
    model = SmallClassifier()
    unalike.attach(model, "act")
    compute_gradients(model)
    model_ref = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert model_ref() is None
    finally:
        gc.enable()


def test_inplace_activation_does_not_change_the_saved_features():
    model, inplace_model = SmallClassifier(), SmallClassifier(inplace=True)
    inplace_model.load_state_dict(model.state_dict())
    assert torch.equal(
        compute_gradients(copy_and_attach(inplace_model, "first")), compute_gradients(copy_and_attach(model, "first"))
    )


def test_pause_zero_strength_and_eval_mode_disable_the_penalty_gradient():
    model = SmallClassifier()
    baseline_gradients = compute_gradients(model)
    attachment = unalike.attach(model)
    with attachment.paused():
        assert torch.equal(compute_gradients(model), baseline_gradients)
        model_copy = deepcopy(model)
    assert torch.equal(compute_gradients(model.eval()), baseline_gradients)
    assert torch.equal(compute_gradients(model.train()), compute_gradients(model_copy))
    assert compute_relative_error(compute_gradients(model), baseline_gradients) > 0.01
    attachment.strength = 0
    assert torch.equal(compute_gradients(model), baseline_gradients)


def test_stats_and_repr_describe_the_attachment():
    model = SmallClassifier()
    attachment = unalike.attach(model, penalty="decov")
    compute_gradients(model)
    h = model.act(model.first(create_batch()[0])).detach()
    penalty = references.decov(h / h.square().mean().sqrt()).item()
    assert attachment.stats == pytest.approx({"pushes": 1, "penalty": penalty, "rows": 24, "relative_push": 0.3})
    assert "'head'" in repr(attachment)


def test_diversify_matches_the_reference_gradient():
    model = SmallClassifier()
    expected = compute_expected_gradients(model)
    x, y = create_batch()
    model.zero_grad()
    nn.functional.cross_entropy(model.head(unalike.diversify(model.act(model.first(x)))), y).backward()
    assert compute_relative_error(flatten_gradients(model), expected) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": "frist"}, "Did you mean 'first'"),
        ({"penalty": "wld-logdt"}, "Did you mean 'wld-logdet'"),
        ({"penalty": unalike.penalties.DeCov}, "instance"),
        ({"layer": nn.ReLU()}, "not part of the model"),
        ({"strength": -1}, "strength"),
        ({"strength": float("nan")}, "strength"),
        ({"layer": "act", "at": "inputs"}, "at must be"),
        ({"layer": []}, "empty"),
    ],
)
def test_invalid_arguments_raise_without_registering_hooks(arguments, message):
    model = SmallClassifier()
    with pytest.raises(unalike.InputError, match=message):
        unalike.attach(model, **arguments)
    assert count_hooks(model) == 0
