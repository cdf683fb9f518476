"""Contract tests for every class in `unalike.penalties`. A new class requires only a reference and an oracle."""

import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import unalike
from tests import references
from tests.penalties.oracles import ORACLES
from tests.references import compute_relative_error, compute_value_and_grad
from unalike import penalties
from unalike.penalties.weights import WeightPenalty

PENALTY_CLASS_NAMES = [name for name in penalties.__all__ if name not in ("PENALTIES", "Penalty")]
# LDMCritics is a learned estimator without a closed form. test_critics.py compares it with exact divergences.
FORMULA_CLASS_NAMES = [name for name in PENALTY_CLASS_NAMES if name != "LDMCritics"]
parametrize_penalties = pytest.mark.parametrize("name", PENALTY_CLASS_NAMES)
parametrize_formulas = pytest.mark.parametrize("name", FORMULA_CLASS_NAMES)


def bind_labels(function, needs_labels):
    """Bind labels to `function` if it needs them. With at least four rows, they include a singleton class."""
    return (
        (lambda h: function(h, torch.arange(len(h)).remainder(3).masked_fill(torch.arange(len(h)) == 3, 7)))
        if needs_labels
        else function
    )


def create_penalty_function(name):
    """Return the penalty `name`, after a pickle round trip, as a function of the features only."""
    penalty = pickle.loads(pickle.dumps(getattr(penalties, name)())).eval()
    return bind_labels(penalty, penalty.needs_labels)


def create_reference_function(name):
    penalty = getattr(penalties, name)()
    return bind_labels(getattr(references, penalty.formula.__name__), penalty.needs_labels)


@parametrize_formulas
@pytest.mark.parametrize("shape", [(24, 7), (9, 21)])
def test_value_and_gradient_match_the_reference(name, shape, device):
    h = torch.randn(shape) + torch.randn(shape[0], 1)
    value, grad = compute_value_and_grad(create_penalty_function(name), h.to(device))
    expected_value, expected_grad = compute_value_and_grad(create_reference_function(name), h.double())
    assert compute_relative_error(value, expected_value) < 1e-5
    assert compute_relative_error(grad, expected_grad) < 1e-4


@parametrize_penalties
def test_gradient_matches_finite_differences(name):
    assert torch.autograd.gradcheck(
        create_penalty_function(name), torch.randn(7, 4, dtype=torch.float64, requires_grad=True)
    )


@parametrize_formulas
def test_value_matches_the_closed_form(name):
    for settings, inputs, expected in ORACLES[name]:
        value = getattr(penalties, name)(**settings)(*inputs)
        assert value.item() == pytest.approx(expected, rel=1e-3, abs=1e-4), settings


@parametrize_penalties
def test_penalty_is_documented_in_the_guide(name):
    assert f"`{name}" in (Path(__file__).parents[2] / "docs/guides/penalties.md").read_text()


@parametrize_penalties
@pytest.mark.parametrize("input_type", ["map", "tokens", "recurrent"])
def test_attaches_to_multiple_layers_of_maps_and_sequences(name, input_type):
    penalty = getattr(penalties, name)()
    layer = {"map": nn.Conv2d(4, 4, 1), "tokens": nn.Linear(4, 4), "recurrent": nn.GRU(4, 4, batch_first=True)}[
        input_type
    ]
    model = nn.ModuleList([layer, pickle.loads(pickle.dumps(layer))])
    select = 0 if input_type == "recurrent" else None
    if isinstance(penalty, WeightPenalty):
        with pytest.raises(unalike.InputError, match="is a weight penalty"):
            unalike.attach(model, "0", penalty)
        return
    attachment = unalike.attach(model, ["0", "1"], penalty, select=select)
    attachment.feed(labels=torch.arange(6) % 2)
    x = torch.randn((6, 4, 1, 5) if input_type == "map" else (6, 5, 4))
    for module in model:
        x = module(x) if select is None else module(x)[0]
    x.sin().sum().backward()
    for layer in "01":
        assert (attachment.stats[f"{layer}/rows"], attachment.stats[f"{layer}/pushes"]) == (30, 1)
        assert attachment.stats[f"{layer}/relative_push"] > 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@parametrize_penalties
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_autocast_and_half_precision_compute_in_at_least_float32(name, dtype, device):
    h = torch.randn(16, 300, device=device).to(dtype)
    compute_dtype = torch.promote_types(dtype, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        value, grad = compute_value_and_grad(create_penalty_function(name), h)
    expected_value, expected_grad = compute_value_and_grad(create_penalty_function(name), h.to(compute_dtype))
    assert (value.dtype, grad.dtype) == (compute_dtype, dtype)
    assert torch.equal(value, expected_value)
    assert compute_relative_error(grad, expected_grad) < 0.02


DEGENERATE_TRANSFORMS = {
    "dead units": lambda h: h * (torch.arange(h.shape[1]) % 2),
    "all dead": torch.zeros_like,
    "constant": torch.ones_like,
    "duplicate units": lambda h: h[:, :2].repeat(1, 200),
    "duplicate rows": lambda h: h[:1].repeat(16, 1),
    "one row": lambda h: h[:1],
    "one unit": lambda h: h[:, :1],
    "a huge outlier": lambda h: h.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1e9)),
}


@parametrize_penalties
@pytest.mark.parametrize("unit_count", [6, 400])
@pytest.mark.parametrize("case", DEGENERATE_TRANSFORMS)
def test_degenerate_features_have_a_finite_value_and_gradient(name, case, unit_count):
    value, grad = compute_value_and_grad(
        create_penalty_function(name), DEGENERATE_TRANSFORMS[case](torch.randn(16, unit_count))
    )
    assert value.isfinite()
    assert grad.isfinite().all()


@parametrize_penalties
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("non_finite_value", [float("nan"), float("inf")])
def test_non_finite_features_propagate_to_value_and_gradient(name, non_finite_value, dtype):
    h = torch.randn(8, 400, dtype=dtype)
    h[3, 5] = non_finite_value
    value, grad = compute_value_and_grad(create_penalty_function(name), h)
    assert not value.isfinite()
    assert not grad.isfinite().all()


@parametrize_formulas
@given(row_count=st.integers(2, 20), unit_count=st.integers(2, 20), seed=st.integers(0, 99))
def test_value_is_invariant_to_unit_permutation(name, row_count, unit_count, seed):
    torch.manual_seed(seed)
    h = torch.randn(row_count, unit_count, dtype=torch.float64)
    penalty = create_penalty_function(name)
    assert penalty(h[:, torch.randperm(unit_count)]) == pytest.approx(float(penalty(h)), abs=1e-9)


@parametrize_formulas
def test_vmap_and_compilation_match_eager_gradients(name):
    penalty = create_penalty_function(name)
    stacked_features = torch.randn(3, 12, 5)
    expected = torch.stack([compute_value_and_grad(penalty, h)[1] for h in stacked_features])
    assert compute_relative_error(torch.vmap(torch.func.grad(penalty))(stacked_features), expected) < 1e-5
    assert (
        compute_relative_error(
            compute_value_and_grad(lambda h: torch.vmap(penalty)(h).sum(), stacked_features)[1], expected
        )
        < 1e-5
    )
    torch.compiler.reset()
    compiled_penalty = torch.compile(penalty, backend="aot_eager", fullgraph=True)
    assert compute_relative_error(compute_value_and_grad(compiled_penalty, stacked_features[0])[1], expected[0]) < 1e-5
