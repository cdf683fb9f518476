"""Tests of the critic-based LDM estimator."""

import io
import math
from copy import deepcopy

import pytest
import torch

import unalike
from tests.regularization.helpers import SmallClassifier, compute_gradients, create_batch, flatten_gradients
from unalike.penalties import LDMCritics


def sample_bits(row_count):
    return torch.randint(2, (row_count, 2))


def sample_xor(row_count):
    h = sample_bits(row_count)
    return h.float(), h[:, 0] ^ h[:, 1]


def create_duplicate_sampler(unit_count):
    return lambda row_count: ((y := sample_bits(row_count)[:, 0])[:, None].float().expand(-1, unit_count), y)


def sample_correlated_units(row_count):
    return torch.randn(row_count, 2) @ torch.tensor([[1, 0.8], [0, 0.6]]), sample_bits(row_count)[:, 0]


def train_critics(sample_batch, step_count=400, row_count=256, **settings):
    critics = LDMCritics(hidden=(32, 32), learning_rate=0.02, **{"classes": 2} | settings)
    for _ in range(step_count):
        critics(*sample_batch(row_count))
    return critics.eval()


@pytest.mark.parametrize(
    ("sample_batch", "marginal", "conditional"),
    [
        (sample_xor, 0, 0.215762),
        (create_duplicate_sampler(2), 0.215762, 0),
        (create_duplicate_sampler(3), 0.380396, 0),
        (sample_correlated_units, 0.134, 0.134),
    ],
)
def test_trained_critics_estimate_the_exact_divergences(sample_batch, marginal, conditional):
    critics = train_critics(sample_batch)
    assert critics(*sample_batch(40_000)).item() == pytest.approx(marginal - conditional, abs=0.015)
    assert [term.item() for term in critics.terms.values()] == pytest.approx([marginal, conditional], abs=0.015)


def test_replay_buffer_preserves_the_conditional_term_with_100_classes():
    def sample_batch(row_count):
        return sample_correlated_units(row_count)[0], torch.randint(100, (row_count,))

    conditional_means = []
    for memory in (8, 0):
        critics = train_critics(sample_batch, row_count=128, classes=100, memory=memory).train()
        conditional_means.append(
            sum((critics(*sample_batch(128)), critics.terms["js_conditional"])[1] for _ in range(30)) / 30
        )
    assert conditional_means[0] > 0.08 > conditional_means[1]


def test_gradient_with_respect_to_feature_scale_is_near_zero():
    critics = train_critics(sample_correlated_units)
    h, y = sample_correlated_units(40_000)
    scale = torch.ones((), requires_grad=True)
    critics(h * scale, y).backward()
    assert abs(scale.grad) < 0.03


def test_saturated_critics_warn():
    with pytest.warns(UserWarning, match="upper bound"):
        train_critics(
            lambda row_count: (torch.randn(row_count, 1).sign().expand(-1, 12), sample_bits(row_count)[:, 0]), 600
        )


def test_softplus_critic_is_bounded_by_half_of_log_2():
    def sample_batch(row_count):
        return torch.randn(row_count, 1).sign().expand(-1, 12), sample_bits(row_count)[:, 0]

    critics = train_critics(sample_batch, as_printed=True)
    critics(*sample_batch(4000))
    assert 0.1 < critics.terms["js_marginal"].item() <= math.log(2) / 2


def test_critics_train_independently_of_the_model_and_retain_no_graph():
    critics = LDMCritics(3, (8,))
    h, y = create_batch()
    h.requires_grad_()
    rng_state = torch.get_rng_state()
    first_value, second_value = critics(h, y), critics(h, y)
    assert h.grad is None
    (first_value + second_value).backward()
    assert h.grad.any()
    assert not list(critics.parameters())
    assert torch.equal(rng_state, torch.get_rng_state())
    assert deepcopy(critics)(h, y) == critics(h, y)  # deepcopy would fail on a tensor with a graph.


def test_only_finite_training_calls_update_the_critics():
    critics = LDMCritics(3, (8,))
    critics(*create_batch())
    with torch.no_grad():
        assert critics(*create_batch()) == critics(*create_batch())
    assert critics(torch.full((24, 6), torch.inf), create_batch()[1]).isnan()
    assert critics.eval()(*create_batch()) == critics(*create_batch())


def test_attachment_with_critics_resumes_from_a_checkpoint():
    def compute_labeled_gradients(model):
        unalike.attachments(model)[0].feed(labels=create_batch()[1])
        return compute_gradients(model)

    model = SmallClassifier()
    resumed_model = deepcopy(model)
    attachment = unalike.attach(model, penalty=LDMCritics(3, (8,)))
    for _ in range(3):
        compute_labeled_gradients(model)
    buffer = io.BytesIO()
    torch.save(attachment.state_dict(), buffer)
    buffer.seek(0)
    unalike.attach(resumed_model, penalty=LDMCritics(3, (8,))).load_state_dict(torch.load(buffer, weights_only=True))
    for _ in range(2):
        assert torch.equal(compute_labeled_gradients(resumed_model), compute_labeled_gradients(model))
    assert {"js_marginal", "js_conditional"} < set(attachment.stats)
    assert flatten_gradients(model).isfinite().all()


@pytest.mark.parametrize("labels", [torch.zeros(24), torch.arange(24)])
def test_value_is_finite_with_one_class_or_only_singleton_classes(labels):
    assert LDMCritics(24, (8,))(create_batch()[0], labels).isfinite()


def test_labels_out_of_range_raise():
    with pytest.raises(unalike.InputError, match="classes="):
        LDMCritics(2)(*create_batch())
