"""Tests of unit axis inference and of the selection of rows by masks, labels and subsampling."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import unalike
from tests import references
from tests.references import compute_regularized_gradient, compute_relative_error
from tests.regularization.helpers import SmallClassifier, compute_gradients, copy_and_attach, create_batch


def compute_diversified_gradient(h, g, **settings):
    """Return the gradient of `h` after `diversify` has regularized the task gradient `g`."""
    h = h.clone().requires_grad_()
    unalike.diversify(h, **settings).backward(g)
    return h.grad


@pytest.mark.parametrize(
    ("layers", "shape", "axis", "unit_dim"),
    [
        ([nn.Conv2d(5, 5, 1), nn.Tanh()], (3, 5, 2, 5), 1, None),
        ([nn.Conv1d(5, 5, 1), nn.Tanh()], (3, 5, 5), 1, None),
        ([nn.Linear(5, 5), nn.Tanh()], (3, 5, 5), 2, None),
        ([nn.LayerNorm(5), nn.Tanh()], (3, 5, 2, 5), 3, None),
        ([nn.Linear(5, 5), nn.Tanh()], (3, 4, 5), 1, 1),
    ],
)
def test_unit_axis_is_inferred_or_overridden(layers, shape, axis, unit_dim):
    model = nn.Sequential(*layers)
    activations = []
    model[1].register_forward_hook(lambda _, __, h: (h.retain_grad(), activations.append(h))[1])
    unalike.attach(model, "1", unit_dim=unit_dim)
    g = torch.randn(shape)
    model(torch.randn(shape)).backward(g)
    actual, g, h = (tensor.movedim(axis, -1).flatten(0, -2) for tensor in (activations[0].grad, g, activations[0]))
    assert compute_relative_error(actual, compute_regularized_gradient(g, h)) < 1e-5


def test_rows_with_zero_task_gradient_are_excluded():
    h, g = torch.randn(4, 10, 6), torch.randn(4, 10, 6)
    g[:, 3:] = 0
    result = compute_diversified_gradient(h, g)
    assert not result[:, 3:].any()
    assert (
        compute_relative_error(
            result[:, :3].flatten(0, 1), compute_regularized_gradient(g[:, :3].flatten(0, 1), h[:, :3].flatten(0, 1))
        )
        < 1e-5
    )


def test_subsampling_preserves_strength_and_varies_between_steps():
    h, g = torch.randn(500, 6, requires_grad=True), torch.randn(500, 6)
    model, row_masks = nn.Sequential(nn.Identity()), []
    unalike.attach(model, "0", max_rows=40)
    for _ in range(2):
        (result,) = torch.autograd.grad(model(h), h, g)
        row_masks.append(row_mask := (result != g).any(1))
        assert row_mask.sum() == 40
        assert compute_relative_error(result[row_mask], compute_regularized_gradient(g[row_mask], h[row_mask])) < 1e-5
    assert not torch.equal(*row_masks)


class TokenClassifier(SmallClassifier):
    def forward(self, x, attention_mask=None, labels=None):
        return super().forward(x)


@pytest.mark.parametrize("max_rows", [1024, 10])
@pytest.mark.parametrize("input_method", ["keyword", "feed"])
def test_gradient_is_invariant_to_padding_length(input_method, max_rows):
    model = TokenClassifier()
    x, y = torch.randn(4, 12, 6), torch.randint(2, (4, 12))
    results = []
    for length in (7, 12):
        attached_model = copy_and_attach(model, penalty="ldm", max_rows=max_rows)
        mask = torch.arange(length) < torch.tensor([[7], [3], [5], [6]])
        inputs = x[:, :length].clone().requires_grad_()
        if input_method == "feed":
            unalike.attachments(attached_model)[0].feed(y[:, :length], mask)
        model_kwargs = {"attention_mask": mask, "labels": y[:, :length]} if input_method == "keyword" else {}
        attached_model(inputs, **model_kwargs).sin().sum().backward()  # The padding also has a non-zero gradient.
        results.append(inputs.grad[:, :7])
        assert unalike.attachments(attached_model)[0].stats["rows"] == min(21, max_rows)
    assert compute_relative_error(*results) < 1e-6


def test_capture_excludes_padding():
    model, x = TokenClassifier(), torch.randn(2, 5, 6)
    mask = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]])
    with unalike.capture(model, "first") as features:
        model(x, attention_mask=mask)
    assert torch.equal(features["first"], model.first(x)[mask == 1])
    assert features.labels("first", torch.tensor([7, 9])).tolist() == [7, 7, 9, 9, 9, 9]


def test_fed_labels_expire_after_one_backward_pass():
    model = SmallClassifier()
    attachment = unalike.attach(model, penalty="ldm")
    attachment.feed(labels=create_batch()[1])
    with torch.no_grad():
        model(create_batch()[0])
    compute_gradients(model)
    with pytest.raises(unalike.InputError, match="needs labels"):
        compute_gradients(model)


def test_labels_are_saved_per_forward_pass():
    model = TokenClassifier()
    unalike.attach(model, penalty="ldm")
    inputs = [create_batch()[0].requires_grad_() for _ in range(3)]
    y = create_batch()[1]
    (model(inputs[0], labels=y).sin().sum() + model(inputs[1], labels=y.roll(1)).sin().sum()).backward()
    model(inputs[2], labels=y).sin().sum().backward()
    assert torch.equal(inputs[0].grad, inputs[2].grad)
    assert not torch.equal(inputs[0].grad, inputs[1].grad)


def test_image_labels_are_broadcast_to_positions():
    h, g, y = torch.randn(6, 3, 2, 2), torch.randn(6, 3, 2, 2), torch.arange(6) % 2
    actual, g, h = (
        tensor.movedim(1, -1).flatten(0, 2)
        for tensor in (compute_diversified_gradient(h, g, penalty="ldm", labels=y), g, h)
    )
    assert (
        compute_relative_error(
            actual, compute_regularized_gradient(g, h, lambda z: references.ldm(z, y.repeat_interleave(4)))
        )
        < 1e-4
    )


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_batches_below_the_minimum_row_count_are_not_regularized(row_count):
    model = SmallClassifier()
    assert torch.equal(compute_gradients(copy_and_attach(model), row_count), compute_gradients(model, row_count))


@pytest.mark.parametrize(
    ("penalty", "h"),
    [
        ("decov", 5 * torch.linalg.qr(torch.cat([torch.ones(64, 1), torch.eye(64)[:, :8]], 1)).Q[:, 1:]),
        ("wld-direct", torch.arange(3.0).expand(16, 3) - 1 + 0.001 * torch.arange(16)[:, None]),
        (unalike.functional.activation_norm, torch.linspace(-1, 3, 96).view(16, 6)),
        ("wld-logdet", torch.zeros(16, 6)),
    ],
)
def test_minimized_penalty_adds_a_negligible_gradient(penalty, h):
    g = torch.randn(h.shape)
    assert compute_relative_error(compute_diversified_gradient(h, g, penalty=penalty), g) < 0.01


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_gradient_is_invariant_to_feature_scale(scale):
    h, g = torch.randn(16, 6), torch.randn(16, 6)
    assert compute_relative_error(compute_diversified_gradient(h * scale, g), compute_diversified_gradient(h, g)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_matches_the_reference_and_propagates_overflow(dtype):
    h, g = torch.randn(16, 300).to(dtype), (9000 * torch.randn(16, 300)).to(dtype)
    with torch.autocast("cpu", dtype):
        assert (
            compute_relative_error(compute_diversified_gradient(h, g), compute_regularized_gradient(g.double(), h))
            < 0.01
        )
    g[0, 0] = torch.inf
    assert not compute_diversified_gradient(h, g).isfinite().all()


def test_layer_with_multiple_outputs_requires_select():
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 5)})
    x = torch.randn(7, 4, 3)
    attachment = unalike.attach(model, "rnn")
    with pytest.raises(unalike.InputError, match=r"\(float32 tensor \(7, 4, 5\), \(.*select="):
        model.rnn(x)
    attachment.remove()
    attachment = unalike.attach(model, "rnn", select=(0, 0))
    packed, _ = model.rnn(pack_padded_sequence(x, [7, 4, 2, 1]))
    packed.data.sum().backward()
    assert attachment.stats["rows"] == 14


def test_batch_first_mask_is_transposed_for_time_first_features():
    h, g, mask = torch.randn(7, 4, 3), torch.randn(7, 4, 3), torch.rand(4, 7) < 0.7
    assert torch.equal((compute_diversified_gradient(h, g, mask=mask) != g).any(2), mask.T)
    with pytest.raises(unalike.InputError, match="mask of shape"):
        compute_diversified_gradient(h, g, mask=mask[:, :5])


@pytest.mark.parametrize(("layer", "select", "lengths"), [("rnn", 0, [6]), ("head", None, [7, 6])])
def test_mask_is_aligned_when_sequence_length_equals_batch_size(layer, select, lengths):
    model = nn.ModuleDict({"rnn": nn.GRU(3, 5), "head": nn.Linear(5, 2)})
    attachment = unalike.attach(model, layer, select=select)
    for length in lengths:
        mask = (torch.arange(length) < 3).expand(6, -1)
        attachment.feed(mask=mask)
        model.head(model.rnn(torch.randn(length, 6, 3))[0])[:3].sum().backward()
        assert attachment.stats["rows"] == 18
    with unalike.capture(model, "rnn", select=0, mask=mask) as features:
        output, _ = model.rnn(torch.randn(6, 6, 3))
    assert torch.equal(features["rnn"], output[:3].flatten(0, 1))
    assert features.labels("rnn", torch.arange(6)).tolist() == [*range(6)] * 3


def test_layer_called_twice_requires_a_call_selector():
    def create_shared_activation_model():
        activation = nn.Tanh()
        return nn.Sequential(first_layer, activation, second_layer, activation)

    first_layer, second_layer = nn.Linear(6, 12), nn.Linear(12, 3)
    reference_model = nn.Sequential(first_layer, nn.Tanh(), second_layer, nn.Tanh())
    with pytest.raises(unalike.InputError, match="called twice"):
        compute_gradients(copy_and_attach(create_shared_activation_model(), "1"))
    for call, layers in [(0, "1"), (1, "3"), ("all", ["1", "3"])]:
        assert torch.equal(
            compute_gradients(copy_and_attach(create_shared_activation_model(), "1", call=call)),
            compute_gradients(copy_and_attach(reference_model, layers)),
        )
    with torch.no_grad():
        copy_and_attach(create_shared_activation_model(), "1", call=1)(create_batch()[0])
    model = create_shared_activation_model()
    with pytest.raises(unalike.InputError, match="called twice"), unalike.capture(model, "1"):
        model(create_batch()[0])
    with unalike.capture(model, "1", call=1) as features:
        output = model(create_batch()[0])
    assert torch.equal(features["1"], output)
