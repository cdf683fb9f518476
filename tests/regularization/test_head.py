"""Tests of default layer detection in custom models."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import SmallClassifier, compute_gradients, copy_and_attach, create_batch


class CustomForwardClassifier(SmallClassifier):
    """A `SmallClassifier` with additional `modules`, whose forward pass is `function(model, x)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def compute_features(model, x):
    return model.act(model.first(x))


def run_with_shape_checks(model, x):
    assert x.dim() == 2
    if x.shape[1] != 6:
        raise ValueError
    row_count, _ = x.shape
    return F.log_softmax(model.head(compute_features(model, x).view(row_count, -1)), 1)


class LowRankAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(12, 2), nn.Linear(2, 3)

    def forward(self, x):
        return self.base(x) + 0.5 * self.up(self.down(x))


class CosineClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 12))

    def forward(self, x):
        return 10 * F.linear(F.normalize(x), F.normalize(self.weight))


@pytest.mark.parametrize(
    ("function", "modules"),
    [
        (run_with_shape_checks, {"unused": nn.Linear(12, 12)}),
        (lambda model, x: (model.head(h := compute_features(model, x)), h), {}),
        (lambda model, x: {"features": (h := compute_features(model, x)), "logits": model.head(h)}, {}),
        (
            lambda model, x: (model.head(h := compute_features(model, x)), model.aux(h) if model.training else None),
            {"aux": nn.Linear(12, 3)},
        ),
        (SmallClassifier.forward, {"head": LowRankAdapter(nn.Linear(12, 3))}),
        (SmallClassifier.forward, {"head": CosineClassifier()}),
    ],
)
def test_head_is_detected(function, modules):
    assert unalike.attach(CustomForwardClassifier(function, **modules)).layers == ["head"]


def test_model_with_multiple_heads_raises_with_their_names():
    model = CustomForwardClassifier(
        lambda model, x: (model.head(h := compute_features(model, x)), model.decoder(h)), decoder=nn.Linear(12, 6)
    )
    with pytest.raises(unalike.InputError, match="several heads: 'head', 'decoder'"):
        unalike.attach(model)


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)),
        nn.Linear(3, 3),
        CustomForwardClassifier(lambda model, x: compute_features(model, x) @ model.head.weight.T),
    ],
)
def test_model_without_a_head_raises_with_candidates(model):
    with pytest.raises(unalike.InputError, match="Candidates"):
        unalike.attach(model)


def test_head_detection_has_no_side_effects():
    def run_with_side_effects(model, x):
        model.call_count += 1
        model.recorded_inputs.append(x)
        return model.head(model.norm(compute_features(model, x + torch.randn(6))))

    model = CustomForwardClassifier(run_with_side_effects, norm=nn.BatchNorm1d(12))
    model.register_buffer("call_count", torch.zeros(()))
    model.recorded_inputs = []
    rng_state = torch.get_rng_state()
    unalike.attach(model)
    assert (model.call_count, model.recorded_inputs, model.norm.num_batches_tracked) == (0, [], 0)
    assert torch.equal(rng_state, torch.get_rng_state())


# Each forward function applies `regularize` to the tensor that is expected to be the default layer.
DROPOUT_FORWARDS = {
    "module": lambda model, x, regularize: model.head(model.drop(regularize(compute_features(model, x)))),
    "function": lambda model, x, regularize: model.head(
        F.dropout(regularize(compute_features(model, x)), 0.5, model.training)
    ),
    "function after a function": lambda model, x, regularize: model.head(
        F.dropout(regularize(model.first(x).relu()), 0.5, model.training)
    ),
    "shared module": lambda model, x, regularize: model.head(model.drop(regularize(model.first(model.drop(x)).tanh()))),
    "two in a row": lambda model, x, regularize: model.head(
        model.drop(F.dropout(regularize(compute_features(model, x)), 0.2).flatten(1))
    ),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("case", DROPOUT_FORWARDS)
def test_default_layer_precedes_dropout(case, is_compiled):
    model = CustomForwardClassifier(
        lambda model, x: DROPOUT_FORWARDS[case](model, x, lambda h: h), drop=nn.Dropout(0.5)
    )
    reference_model = deepcopy(model)
    reference_model.function = lambda model, x: DROPOUT_FORWARDS[case](model, x, unalike.diversify)
    unalike.attach(model)
    torch.compiler.reset()
    results = []
    for tested_model in (
        torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model,
        reference_model,
    ):
        torch.manual_seed(5)
        results.append(compute_gradients(tested_model))
    assert compute_relative_error(*results) < 1e-6
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_default_layer_precedes_dropout_in_the_previous_block():
    body = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.5))
    model = nn.Sequential(body, nn.Sequential(nn.Linear(12, 3)))
    results = []
    for layer in (None, "0.1"):
        attached_model = copy_and_attach(model, layer)
        torch.manual_seed(5)
        results.append(compute_gradients(attached_model))
    assert torch.equal(*results)


def test_capture_intercepts_the_input_of_functional_dropout():
    model = CustomForwardClassifier(
        lambda model, x: DROPOUT_FORWARDS["function after a function"](model, x, lambda h: h)
    )
    with unalike.capture(model) as features:
        model(create_batch()[0])
    assert torch.equal(features["head"], compute_features(model, create_batch()[0]))
