"""Tests of higher-order gradients, stacked models, duplicate attachments and inactivity warnings."""

import warnings
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import SmallClassifier, compute_gradients, copy_and_attach, create_batch
from unalike.regularization.inactivity import NotPushedWarning


def test_create_graph_returns_unregularized_first_and_second_derivatives():
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1))
    results = []
    for tested_model in (model, copy_and_attach(model)):
        x = create_batch()[0].requires_grad_()
        (first_derivative,) = torch.autograd.grad(tested_model(x).sum(), x, create_graph=True)
        (second_derivative,) = torch.autograd.grad(first_derivative.square().sum(), x, create_graph=True)
        results.append(
            torch.cat(
                [
                    first_derivative,
                    second_derivative,
                    grad(lambda x, tested_model=tested_model: tested_model(x).sum())(x.detach()),
                ]
            )
        )
    assert torch.equal(*results)


@pytest.mark.parametrize("differentiation_method", ["backward", "func.grad"])
def test_stacked_models_are_regularized_independently(differentiation_method):
    models = [SmallClassifier() for _ in range(3)]
    models[0].head.weight.data *= 50
    expected = torch.stack([compute_gradients(copy_and_attach(model)) for model in models])
    base_model = copy_and_attach(models[0])
    weights, _ = stack_module_state(models)
    x, y = create_batch()

    def compute_loss(weights):
        return nn.functional.cross_entropy(functional_call(base_model, weights, (x,)), y)

    if differentiation_method == "backward":
        grads = torch.autograd.grad(vmap(compute_loss)(weights).sum(), list(weights.values()))
    else:
        grads = vmap(grad(compute_loss))(weights).values()
    actual = torch.cat([gradient.flatten(1) for gradient in grads], 1)
    assert max(map(compute_relative_error, actual, expected)) < 1e-4


def test_second_attachment_to_the_same_tensor_raises():
    model = copy_and_attach(SmallClassifier())
    with pytest.raises(unalike.InputError, match="already"):
        unalike.attach(model, "head", at="input")
    with pytest.raises(unalike.InputError, match="already"):
        unalike.attach(SmallClassifier(), ["act", "act"])
    with pytest.raises(unalike.InputError, match="already"):
        unalike.attach(nn.Sequential(model))
    unalike.attach(model, "act")
    with pytest.raises(unalike.InputError, match="already"):
        compute_gradients(model)


def test_frozen_batch_norm_does_not_disable_the_attachment():
    model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12).eval(), nn.Linear(12, 3))
    assert compute_relative_error(compute_gradients(copy_and_attach(model, "1")), compute_gradients(model)) > 0.01


def test_evaluation_does_not_change_the_graph_or_the_stats():
    model = SmallClassifier()
    attachment = unalike.attach(model)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            model(create_batch()[0])
    assert "PenaltyGradient" not in str(model.eval()(create_batch()[0]).grad_fn.next_functions)
    assert attachment.stats == {"pushes": 0}


def train_model(model, row_count=24, step_count=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(step_count):
        compute_gradients(model, row_count)
        optimizer.step()


@pytest.mark.parametrize(
    ("modify_model", "row_count", "cause"),
    [
        (nn.Module.eval, 24, "eval mode"),
        (lambda model: setattr(model, "head", nn.Linear(12, 3)), 24, "replaced"),
        (lambda model: model.first.requires_grad_(False), 24, "frozen"),
        (lambda model: None, 2, "fewer than 4 rows"),
    ],
)
def test_inactivity_warns_once_with_its_cause(modify_model, row_count, cause):
    model = copy_and_attach(SmallClassifier())
    modify_model(model)
    with pytest.warns(NotPushedWarning, match=cause) as warning_records:
        train_model(model, row_count, step_count=6)
    assert len(warning_records) == 1


def test_inactive_layer_warns_without_an_optimizer():
    model = SmallClassifier()
    model.unused = nn.Linear(2, 2)
    unalike.attach(model, ["act", "unused"])
    for _ in range(3):
        compute_gradients(model)
        with torch.no_grad():
            model.first.weight -= 0.1 * model.first.weight.grad
    with pytest.warns(NotPushedWarning, match="'unused': that layer is never called"):
        compute_gradients(model)


def test_inactivity_after_regularized_steps_warns():
    model = copy_and_attach(SmallClassifier())
    train_model(model)
    with pytest.warns(NotPushedWarning, match="eval mode"):
        train_model(model.eval(), step_count=50)


def test_expected_inactivity_does_not_warn():
    model = copy_and_attach(SmallClassifier())
    untrained_copy = deepcopy(model)
    with warnings.catch_warnings(action="error"):
        with unalike.attachments(model)[0].paused():
            train_model(model)
        train_model(model, step_count=5)
        train_model(model, row_count=2, step_count=1)
        train_model(SmallClassifier())
    assert unalike.attachments(untrained_copy)[0].stats == {"pushes": 0}


def test_data_parallel_replica_raises():
    model = copy_and_attach(SmallClassifier())
    with pytest.raises(unalike.InputError, match="DataParallel"):
        model._replicate_for_data_parallel()(create_batch()[0])
