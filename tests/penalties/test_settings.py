"""Tests of the assignment and validation of penalty settings."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch

import unalike
from tests import references
from tests.references import compute_relative_error
from tests.regularization.helpers import (
    SmallClassifier,
    compute_expected_gradients,
    compute_gradients,
    copy_and_attach,
    create_batch,
)
from unalike import penalties
from unalike.penalties import LDMCritics, Penalty, WLDLogDet

PENALTY_CLASSES = [getattr(penalties, name) for name in penalties.__all__ if name not in ("PENALTIES", "Penalty")]
SETTINGS = [(penalty_class, name) for penalty_class in PENALTY_CLASSES for name in penalty_class().settings]


def create_different_value(value):
    if isinstance(value, str):
        return {"sum": "mean", "mean": "sum", "logdet": "direct"}[value]
    if isinstance(value, tuple):
        return (8,)
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value * 1.5


@pytest.mark.parametrize(("penalty_class", "name"), SETTINGS)
def test_assigning_a_setting_equals_passing_it_to_the_constructor(penalty_class, name):
    modified_penalty = penalty_class()
    value = create_different_value(getattr(modified_penalty, name))
    setattr(modified_penalty, name, value)
    inputs = (torch.randn(12, 3, dtype=torch.float64), torch.arange(12) % 2)[: 1 + penalty_class.needs_labels]
    assert pickle.loads(pickle.dumps(modified_penalty))(*inputs) == penalty_class(**{name: value})(*inputs)


@pytest.mark.parametrize(("penalty_class", "name"), SETTINGS)
@pytest.mark.parametrize("invalid_value", [-1, float("nan"), "much", None])
def test_invalid_setting_value_raises_immediately(penalty_class, name, invalid_value):
    with pytest.raises(unalike.InputError, match=name):
        penalty_class(**{name: invalid_value})
    penalty = penalty_class()
    with pytest.raises(unalike.InputError, match=name):
        setattr(penalty, name, invalid_value)
    assert penalty.settings == penalty_class().settings


@pytest.mark.parametrize(
    ("penalty_class", "name", "value", "message"),
    [
        (WLDLogDet, "gama", np.float32(3), "Did you mean 'gamma'"),
        (WLDLogDet, "strength", 0.5, "Choose from 'gamma', 'eps'"),
        (penalties.EBMSpread, "reducton", "mean", "Did you mean 'reduction'"),
        (penalties.WLDDet, "as_printd", True, "Did you mean 'as_printed'"),
        (penalties.DeCov, "gamma", 2, "has no settings"),
    ],
)
def test_unknown_setting_raises(penalty_class, name, value, message):
    with pytest.raises(unalike.InputError, match=message):
        setattr(penalty_class(), name, value)


def test_settings_of_a_user_defined_formula_are_not_validated():
    penalty = Penalty(lambda h, gamma: gamma * h.sum(), gamma=-1)
    penalty.gamma = -2
    assert penalty(torch.ones(2, 2)) == -8


def test_setting_change_affects_the_attachment_but_not_a_model_copy():
    baseline_model = SmallClassifier()
    model = copy_and_attach(baseline_model)
    model_copy = deepcopy(model)
    unalike.attachments(model)[0].penalty.gamma = 5.0
    assert (
        compute_relative_error(
            compute_gradients(model),
            compute_expected_gradients(baseline_model, lambda h: references.wld_blocks(h, gamma=5.0)),
        )
        < 1e-4
    )
    assert compute_relative_error(compute_gradients(model_copy), compute_expected_gradients(baseline_model)) < 1e-4


def test_setting_change_affects_every_layer():
    model, penalty = SmallClassifier(), WLDLogDet()
    expected = compute_gradients(copy_and_attach(model, ["first", "act"], WLDLogDet(gamma=1.0)))
    unalike.attach(model, ["first", "act"], penalty)
    penalty.gamma = 1.0
    assert torch.equal(compute_gradients(model), expected)


def test_setting_change_affects_compiled_code():
    penalty, h = WLDLogDet(), torch.randn(9, 4)
    compiled_penalty = torch.compile(penalty, backend="eager", fullgraph=True)
    compiled_penalty(h)
    penalty.gamma = 1.0
    assert compute_relative_error(compiled_penalty(h), references.wld_logdet(h, gamma=1.0)) < 1e-5


def test_built_critics_accept_a_new_learning_rate_and_reject_a_new_class_count():
    critics = LDMCritics(3, (8,))
    critics(*create_batch())
    critics.learning_rate = 1e-30
    initial_weights = deepcopy(critics.get_extra_state()["critics"])
    critics(*create_batch())
    torch.testing.assert_close(critics.get_extra_state()["critics"], initial_weights, rtol=0, atol=1e-20)
    with pytest.raises(unalike.InputError, match="once the critics are built"):
        critics.classes = 5
