"""Tests of the Bag-of-Features pooling layer."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.dispatch import MaxTensorSizeRecorder
from tests.references import compute_relative_error
from unalike import InputError
from unalike.functional import codebook_correlation
from unalike.nn import BagOfFeatures


def compute_reference_histogram(layer, positions):
    assignments = (-(positions[:, :, None] - layer.codebook).norm(dim=3) / layer.scales).softmax(2)
    return len(layer.codebook) * assignments.mean(1)


def compute_output_and_gradients(forward, layer, x):
    x = x.clone().requires_grad_()
    histograms = forward(x)
    return histograms, *torch.autograd.grad(
        (histograms * torch.arange(histograms.shape[1], device=x.device)).sum(), [x, *layer.parameters()]
    )


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("shape", [(3, 6, 5, 7), (2, 6, 3, 2, 4), (4, 11, 6)])
def test_values_and_gradients_match_the_formula(shape, offset, device):
    layer, x = BagOfFeatures(6, 5).to(device), torch.randn(shape, device=device) + offset
    actual = compute_output_and_gradients(layer, layer, x)
    float64_layer = deepcopy(layer).double()
    expected = compute_output_and_gradients(
        lambda x: compute_reference_histogram(float64_layer, x if x.ndim == 3 else x.flatten(2).mT),
        float64_layer,
        x.double(),
    )
    assert max(map(compute_relative_error, actual, expected)) < 1e-4
    assert torch.allclose(actual[0].mean(1), torch.ones((), device=device))


def test_position_equal_to_a_codeword_matches_the_formula():
    layer = BagOfFeatures(128, 4)
    x = 10 * torch.randn(1, 4, 128)
    layer.codebook.data = x[0].clone()
    layer.raw_scales.data.fill_(100)
    actual = compute_output_and_gradients(layer, layer, x)
    assert (
        max(
            map(
                compute_relative_error,
                actual,
                compute_output_and_gradients(lambda x: compute_reference_histogram(layer, x), layer, x),
            )
        )
        < 1e-4
    )


@pytest.mark.parametrize(("as_printed", "bin_value"), [(False, 1.0), (True, 0.25)])
def test_equal_codewords_produce_a_uniform_histogram_at_any_distance(as_printed, bin_value):
    layer = BagOfFeatures(3, 4, as_printed=as_printed)
    layer.codebook.data.fill_(1)
    assert torch.allclose(layer(100 * torch.randn(2, 5, 3)), torch.tensor(bin_value), atol=1e-3)


def test_format_1_state_dict_reproduces_its_stored_outputs():
    state_dict = load_file(Path(__file__).with_name("format_1.safetensors"))
    x, expected = state_dict.pop("x"), state_dict.pop("output")
    model, reloaded_model = (nn.Sequential(BagOfFeatures(3, 4, quadrants=True), nn.Linear(16, 2)) for _ in range(2))
    model.load_state_dict(state_dict)
    reloaded_model.load_state_dict(model.state_dict())
    assert compute_relative_error(model(x), expected) < 1e-6
    assert torch.equal(reloaded_model(x), model(x))
    assert "0.total" not in state_dict


def test_pickled_layer_without_total_has_histograms_that_sum_to_one():
    layer, x = BagOfFeatures(3, 4), torch.randn(2, 9, 3)
    assert torch.allclose(deepcopy(layer)(x).sum(1), torch.tensor(4.0))
    del layer.total
    assert torch.allclose(deepcopy(layer)(x).sum(1), torch.tensor(1.0))


def test_loading_a_partial_state_dict_preserves_total():
    model = nn.Sequential(nn.Linear(2, 3), BagOfFeatures(3, 4))
    model.load_state_dict(model[:1].state_dict(), strict=False)
    assert model[1].total == 4


def test_padding_is_excluded_from_the_histogram():
    layer, x = BagOfFeatures(3, 4), torch.randn(2, 9, 3)
    padded_input = torch.cat([x, torch.full((2, 4, 3), torch.nan)], 1).requires_grad_()
    mask = (torch.arange(13) < 9).long().expand(2, -1)
    layer_copy = deepcopy(layer)
    histograms = layer_copy(padded_input, mask)
    assert torch.allclose(histograms, layer(x), atol=1e-6)
    histograms[:, 0].sum().backward()
    assert layer_copy.codebook.grad.isfinite().all()
    assert not layer(x, torch.zeros(2, 9)).any()


def test_quadrants_are_pooled_separately():
    layer, x = BagOfFeatures(3, 4, quadrants=True), torch.randn(2, 3, 4, 6)
    assert (
        compute_relative_error(layer(x)[:, 4:8], compute_reference_histogram(layer, x[:, :, :2, 3:].flatten(2).mT))
        < 1e-5
    )
    assert layer(x[:, :, :1, :1]).shape == (2, layer.out_features)


def test_kmeans_initializes_the_codebook_once():
    centroids = torch.tensor([[0.0, 0], [10, 0]])
    x = centroids.repeat(50, 1)[None] + 0.01 * torch.randn(1, 100, 2)
    layer = BagOfFeatures(2, 2)
    layer(x)
    assert torch.allclose(layer.codebook[layer.codebook[:, 0].argsort()], centroids, atol=0.01)
    assert torch.allclose(layer.scales, torch.tensor(1.0), atol=0.01)
    loaded_layer = BagOfFeatures(2, 2)
    loaded_layer.load_state_dict(layer.state_dict())
    assert torch.equal(loaded_layer(x + 3), layer(x + 3))
    assert torch.equal(loaded_layer.codebook, layer.codebook)


def test_codewords_are_distinct_with_fewer_positions_than_codewords():
    layer = BagOfFeatures(3, 16)
    assert layer(torch.zeros(1, 2, 3)).isfinite().all()
    assert len(layer.codebook.unique(dim=0)) == 16


def test_no_intermediate_tensor_is_larger_than_the_input():
    layer, x = BagOfFeatures(32, 16).eval(), torch.randn(4, 50, 32, requires_grad=True)

    with MaxTensorSizeRecorder() as size_recorder:
        layer(x).square().sum().backward()
    assert size_recorder.max_element_count == x.numel()


def test_autocast_and_compilation_preserve_outputs_and_gradients():
    layer, x = BagOfFeatures(6, 5), torch.randn(3, 8, 6)
    expected = compute_output_and_gradients(layer, layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert max(map(compute_relative_error, compute_output_and_gradients(layer, layer, x), expected)) < 1e-6
    compiled_layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert max(map(compute_relative_error, compute_output_and_gradients(compiled_layer, layer, x), expected)) < 1e-5


def test_optimization_reaches_the_lower_bound_of_the_penalty():
    codebook = torch.randn(64, 16, requires_grad=True)
    optimizer = torch.optim.Adam([codebook], 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        codebook_correlation(codebook).backward()
        optimizer.step()
    assert codebook_correlation(codebook).item() == pytest.approx(64**2 / 15 - 64, rel=1e-4)


def test_invalid_input_or_mask_shape_raises():
    with pytest.raises(InputError, match="6 channels on axis 1"):
        BagOfFeatures(6, 5)(torch.ones(2, 3, 3, 6))
    with pytest.raises(InputError, match="mask of shape"):
        BagOfFeatures(6, 5)(torch.ones(2, 3, 6), torch.ones(2, 4))
