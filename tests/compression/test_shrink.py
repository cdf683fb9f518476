"""The contract of `shrink`, on small networks with known redundancy."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import unalike
from unalike import InputError
from unalike.batching.iteration import iter_batches
from unalike.compression import api
from unalike.compression.config import ResourceLimits
from unalike.compression.estimate import estimate_pruning


def build_mlp(width=64, output_count=4, seed=0, gain=6.0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, output_count)
    )
    model[-1].weight.data *= gain
    return model


def generate_inputs(sample_count=600, seed=1):
    return 2 * torch.randn(sample_count, 6, generator=torch.Generator().manual_seed(seed))


def compute_total_variation(teacher, student, x):
    with torch.no_grad():
        return float((teacher(x).softmax(1) - student(x).softmax(1)).abs().sum(1).mean() / 2)


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_pruning_dead_and_duplicate_units_preserves_outputs(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 5))
    layer, unit_indices = model[0], torch.randperm(40)
    active_units, dead_units, duplicate_units = unit_indices[:16], unit_indices[16:24], unit_indices[24:]
    source_units, scales = active_units[torch.randint(16, (16,))], 0.2 + 3 * torch.rand(16)
    layer.bias.data[dead_units] = -100
    layer.weight.data[duplicate_units] = scales[:, None] * layer.weight.data[source_units]
    layer.bias.data[duplicate_units] = scales * layer.bias.data[source_units]
    result = unalike.shrink(model, torch.randn(6000, 24), max_change=1e-6, kind="values")
    assert result.model[0].out_features == 16
    x_test = torch.randn(200, 24)
    torch.testing.assert_close(result.model(x_test), model(x_test), atol=1e-3, rtol=0)


def test_pruning_linearly_dependent_channels_preserves_outputs():
    torch.manual_seed(0)
    low_rank_layer = nn.Conv2d(8, 32, 1)  # Its 32 channels have rank 8.
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), low_rank_layer, nn.Conv2d(32, 4, 3, stride=2, padding=1))
    result = unalike.shrink(model, torch.randn(200, 3, 10, 10), max_change=1e-4, kind="values", multiple=4)
    assert result.model[2].out_channels <= 12  # Zero padding turns the biases into a ninth dimension.
    x_test = torch.randn(20, 3, 10, 10)
    torch.testing.assert_close(result.model(x_test), model(x_test), atol=1e-3, rtol=0)


@pytest.mark.parametrize("target_fraction", [0.6, 0.2])
def test_flops_target_is_met_according_to_torch_flop_counter(target_fraction):
    model, x = build_mlp(128), generate_inputs()
    result = unalike.shrink(model, x, flops=target_fraction)
    actual_fraction = count_flops(result.model, x) / count_flops(model, x)
    assert 0.8 * target_fraction < actual_fraction <= target_fraction
    assert result.flops_kept == pytest.approx(actual_fraction)
    assert result.parameters.after == sum(parameter.numel() for parameter in result.model.parameters())
    assert (result.table.after % 8 == 0).all()


def test_reported_change_generalizes_to_new_samples():
    model, x_test = build_mlp(), generate_inputs(20_000, seed=99)
    results = [unalike.shrink(model, generate_inputs(seed=seed), distill=False, seed=seed) for seed in range(20)]
    assert all(result.change <= 0.02 and result.flops_kept < 0.9 for result in results)
    ratios = [compute_total_variation(model, result.model, x_test) / result.change for result in results]
    assert sum(1 / 1.5 < ratio < 1.5 for ratio in ratios) >= 19


def test_reconstruction_outperforms_masking_the_same_units():
    model, x, x_test = build_mlp(), generate_inputs(), generate_inputs(seed=2)
    result = unalike.shrink(model, x, flops=0.3, distill=False)
    distances = torch.cdist(model[0].weight, result.model[0].weight)
    masked_model = deepcopy(model)
    masked_model[2].weight.data[:, distances.min(1).values > 1e-2] = 0
    masked_change = compute_total_variation(model, masked_model, x_test)
    assert compute_total_variation(model, result.model, x_test) < 0.7 * masked_change


def test_distillation_lowers_the_change():
    model, x, x_test = build_mlp(), generate_inputs(3000), generate_inputs(3000, seed=2)
    pruned_result, distilled_result = (unalike.shrink(model, x, flops=0.1, distill=epochs) for epochs in (False, 20))
    assert pruned_result.unhealed_change is None
    assert distilled_result.unhealed_change == pytest.approx(pruned_result.change)
    pruned_change = compute_total_variation(model, pruned_result.model, x_test)
    assert compute_total_variation(model, distilled_result.model, x_test) < 0.95 * pruned_change
    assert distilled_result.stages.status.to_dict() == {"pruning": "applied", "distillation": "applied"}
    assert distilled_result.stages.change.tolist() == [distilled_result.unhealed_change, distilled_result.change]


def test_original_model_is_unmodified_and_not_aliased():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 32), nn.Linear(32, 3)
    )
    model[0].requires_grad_(False)
    x = generate_inputs()
    state_dict, rng_state = deepcopy(model.state_dict()), torch.get_rng_state()
    student = unalike.shrink(model, x, flops=0.5).model
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not student.training
    expected_flags = [parameter.requires_grad for parameter in model.parameters()]
    assert [parameter.requires_grad for parameter in student.parameters()] == expected_flags
    assert [type(module) for module in student.modules()] == [type(module) for module in model.modules()]
    for tensor in student.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), state_dict, atol=0, rtol=0)
    for module in (*model.modules(), *student.modules()):
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_student_has_no_attachment_or_compile_wrapper():
    model = build_mlp()
    unalike.attach(model)
    student = unalike.shrink(torch.compile(model, backend="eager"), generate_inputs(), flops=0.5).model
    assert type(student) is nn.Sequential
    assert not unalike.attachments(student)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in student.modules())
    assert len(unalike.attachments(model)) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_is_preserved(dtype):
    model = build_mlp().to(dtype)
    result = unalike.shrink(model, generate_inputs(), flops=0.5, kind="scores")
    assert {parameter.dtype for parameter in result.model.parameters()} == {dtype}
    assert result.change < 0.05
    assert compute_total_variation(model, result.model, generate_inputs(seed=2).to(dtype)) < 0.05


def test_shrink_runs_on_the_model_device(device):
    model, x = build_mlp().to(device), generate_inputs(2000)
    result = unalike.shrink(model, x, flops=0.5)
    assert compute_total_variation(model, result.model, x.to(device)) < 0.05


def test_seeded_result_is_reproducible_in_inference_mode():
    model, x = build_mlp(), generate_inputs()
    expected = unalike.shrink(model, x, flops=0.5)
    with torch.inference_mode():
        actual = unalike.shrink(model, x.clone(), flops=0.5)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())


def test_labels_only_add_the_output_type_and_the_accuracy():
    model, x = build_mlp(), generate_inputs()
    unlabeled_result = unalike.shrink(model, x, flops=0.2, kind="scores")
    labeled_result = unalike.shrink(model, (x, model(x).argmax(1)), flops=0.2)
    torch.testing.assert_close(unlabeled_result.model.state_dict(), labeled_result.model.state_dict())
    assert unlabeled_result.accuracy is None
    by_class = labeled_result.by_class
    assert labeled_result.accuracy == pytest.approx((1, (by_class.rows * by_class.agreement).sum() / 150))
    assert by_class.agreement.is_monotonic_increasing


def test_max_change_limits_the_decrease_in_a_user_score():
    model, x = build_mlp(), generate_inputs(seed=5)

    def score_agreement(network):
        return 100 * float((network(x).argmax(1) == model(x).argmax(1)).float().mean())

    result = unalike.shrink(model, generate_inputs(), score=score_agreement, max_change=8)
    assert result.score == pytest.approx((100, score_agreement(result.model)))
    assert 92 <= result.score.after < 100
    assert result.flops_kept < 0.5


@pytest.mark.parametrize(
    ("output_activation", "gain", "expected_kind"),
    [
        (nn.Identity(), 6, "unknown"),
        (nn.Softmax(1), 6, "probabilities"),
        (nn.LogSoftmax(1), 0.1, "scores"),
        (nn.Tanh(), 6, "values"),
        (nn.Identity(), 0.1, "unknown"),
    ],
)
def test_output_type_is_inferred_and_reported(output_activation, gain, expected_kind):
    model = nn.Sequential(build_mlp(gain=gain), output_activation)
    result = unalike.shrink(model, generate_inputs(100), flops=0.5, distill=False)
    assert result.kind == expected_kind
    assert expected_kind in str(result)


def test_change_of_values_is_the_fraction_of_variance_unexplained():
    model, x_test = build_mlp(output_count=1), generate_inputs(20_000, seed=3)
    model[-1].bias.data += 50
    result = unalike.shrink(model, generate_inputs(3000), flops=0.1)
    with torch.no_grad():
        expected = float((model(x_test) - result.model(x_test)).square().mean() / model(x_test).var())
    assert result.change == pytest.approx(expected, rel=0.25)


def test_unreachable_max_change_returns_an_unpruned_copy():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    result = unalike.shrink(model, torch.randn(200, 16), max_change=1e-6)
    assert (result.flops_kept, result.change) == (1, 0)
    assert "Nothing could be pruned" in str(result)
    assert "Nothing could be pruned" in result.to_html()
    assert result.stages.reason.tolist() == ["no size was within max_change=1e-06", "nothing was pruned"]


def test_data_sorted_by_class_is_split_at_random():
    model, x = build_mlp(), generate_inputs()
    result = unalike.shrink(model, x[model(x).argmax(1).argsort()], flops=0.5, kind="scores")
    assert set(result.by_class.index) == set(model(x).argmax(1).tolist())


def test_low_memory_limits_give_a_similar_change(monkeypatch):
    model, x = build_mlp(), generate_inputs(2000)
    default_result = unalike.shrink(model, x, flops=0.3, distill=False)
    monkeypatch.setattr(api, "DEFAULT_LIMITS", ResourceLimits(covariance_bytes=0, reconstruction_bytes=2**20))
    limited_result = unalike.shrink(model, x, flops=0.3, distill=False)
    assert limited_result.change != default_result.change
    assert limited_result.change == pytest.approx(default_result.change, rel=0.3)


def test_infinite_iterator_is_subsampled(monkeypatch):
    monkeypatch.setattr(api, "DEFAULT_LIMITS", ResourceLimits(max_sample_count=320, max_stream_sample_count=3200))
    result = unalike.shrink(build_mlp(), iter(lambda: torch.randn(32, 6), None), flops=0.5)
    assert result.samples + result.held_out == 320
    assert "first 3,200 samples, of which 320 were used" in str(result)


def test_estimate_approximates_the_flops_that_shrink_removes():
    model, x = build_mlp(128), generate_inputs()
    estimate = estimate_pruning(model, list(iter_batches(x, model, 64)))
    assert estimate.flops_fraction == pytest.approx(1 - unalike.shrink(model, x).flops_kept, abs=0.1)
    assert sum(estimate.flops_fraction_by_layer.values()) == pytest.approx(estimate.flops_fraction)
    assert set(estimate.unit_fraction_by_layer) == {"2", "4"}
    assert "at least 32 samples" in estimate_pruning(model, list(iter_batches(x[:9], model, 64))).reason


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (generate_inputs(20), {}, "at least 32 samples, got 20"),
        ([], {}, "no samples"),
        (generate_inputs(), {"flops": 0.01}, "the minimum is 0.031"),
        (generate_inputs().index_fill(0, torch.tensor([300]), torch.nan), {}, "not all finite"),
        (torch.ones(100, 6), {"kind": "values"}, "same output for every sample"),
        (generate_inputs(), {"flops": 25}, "fraction of the FLOPs"),
        (generate_inputs(), {"max_change": 2}, "2% is 0.02"),
        (generate_inputs(), {"flops": 0.5, "max_change": 0.1}, "not both"),
        (generate_inputs(), {"kind": "score"}, "Did you mean 'scores'"),
        (generate_inputs(), {"uniform": True}, "requires a Transformers model"),
        (generate_inputs(), {"distill": -1}, "distill must be True, False or"),
    ],
)
def test_invalid_input_raises_with_the_cause(data, options, message):
    with pytest.raises(InputError, match=message):
        unalike.shrink(build_mlp(), data, **options)
