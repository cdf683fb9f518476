"""Tests of state isolation between calls, state changes before the backward pass, and non-finite gradients."""

import gc
import warnings
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import (
    SmallClassifier,
    compute_gradients,
    copy_and_attach,
    create_batch,
    flatten_gradients,
)
from unalike.penalties import LDMCritics, WLDDirect, WLDLogDet
from unalike.regularization.gradient_regularizer import GradientRegularizer
from unalike.regularization.inactivity import NotPushedWarning


def compute_added_gradient(h, penalty=None, **settings):
    h = h.clone().requires_grad_()
    unalike.diversify(h, penalty, **settings).sum().backward()
    return h.grad - 1


def test_diversify_does_not_depend_on_earlier_calls():
    h, state = torch.randn(200, 6), torch.get_rng_state()
    first_gradient = compute_added_gradient(h, max_rows=16)
    compute_added_gradient(2 * h + 1, max_rows=16)
    assert torch.equal(compute_added_gradient(h, max_rows=16), first_gradient)
    assert torch.equal(torch.get_rng_state(), state)


def test_diversify_samples_every_row_as_the_features_change():
    h = torch.randn(64, 6)
    row_masks = torch.stack(
        [compute_added_gradient(h + 1e-3 * torch.randn(64, 6), max_rows=16).any(1) for _ in range(60)]
    )
    assert (row_masks.sum(1) == 16).all()
    assert row_masks.any(0).all()


def test_diversify_requires_a_critics_instance_and_does_not_retain_it():
    labels = torch.arange(32) % 2
    with pytest.raises(unalike.InputError, match="LDMCritics"):
        compute_added_gradient(torch.randn(32, 4), "ldm-critics", labels=labels)
    for unit_count in (4, 6):
        critics = LDMCritics(2, (8,))
        for _ in range(2):
            assert compute_added_gradient(torch.randn(32, unit_count), critics, labels=labels).any()
        assert critics.get_extra_state()["steps"] == 2
    critics_ref = weakref.ref(critics)
    del critics
    gc.collect()
    assert critics_ref() is None


def test_loading_the_state_of_another_penalty_raises():
    state = unalike.attach(SmallClassifier(), penalty=LDMCritics(3, (8,))).state_dict()
    with pytest.raises(unalike.InputError, match="different penalty"):
        unalike.attach(SmallClassifier(), penalty=unalike.functional.decov).load_state_dict(state)


class CheckpointedClassifier(SmallClassifier):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("change", ["remove", "pause", "unpause", "attach", "eval"])
def test_attachment_may_change_before_checkpoint_recomputation(change):
    model, (x, y) = CheckpointedClassifier(), create_batch()
    # The penalty gradient applies only if the attachment is active in the forward pass and unpaused in the backward.
    expected = compute_gradients(copy_and_attach(model, "act") if change == "eval" else model)
    model.zero_grad()
    with ExitStack() as exit_stack:
        attachment = None if change == "attach" else unalike.attach(model, "act")
        if change == "unpause":
            exit_stack.enter_context(attachment.paused())
        loss = nn.functional.cross_entropy(model(x), y)
        {
            "remove": lambda: attachment.remove(),
            "pause": lambda: exit_stack.enter_context(attachment.paused()),
            "unpause": exit_stack.close,
            "attach": lambda: unalike.attach(model, "act"),
            "eval": model.eval,
        }[change]()
        loss.backward()
    assert compute_relative_error(flatten_gradients(model), expected) < 1e-6


def compute_sqrt_penalty(h):
    return h.sqrt().sum()


def compute_overflowing_penalty(h):
    return (100 * h).exp().sum()


@pytest.mark.parametrize("penalty", [compute_sqrt_penalty, compute_overflowing_penalty])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_non_finite_penalty_gradient_warns_and_is_skipped(penalty, is_compiled, device):
    baseline_model = SmallClassifier().to(device)
    model = copy_and_attach(baseline_model, penalty=penalty)
    with pytest.warns(NotPushedWarning, match=f"penalty {penalty.__name__} is not finite"):
        actual = compute_gradients(torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model)
    assert compute_relative_error(actual, compute_gradients(baseline_model)) < 1e-6
    assert unalike.attachments(model)[0].stats["relative_push"] == 0


def test_singular_similarity_matrix_warns_and_is_skipped(device):
    with pytest.warns(NotPushedWarning, match=r"WLDLogDet\(gamma=10.0, eps=0\)"):
        assert not compute_added_gradient(torch.randn(9, 1, device=device).repeat(1, 4), WLDLogDet(eps=0)).any()


def test_non_finite_features_do_not_corrupt_a_finite_task_gradient():
    h, g = torch.randn(2, 9, 4)
    h[0, 0] = torch.inf
    regularizer = GradientRegularizer(WLDDirect(), 0.3, 64, False)
    with pytest.warns(NotPushedWarning, match="features"):
        assert torch.equal(regularizer(g, h, None, None), g)
    assert torch.equal(regularizer.regularize_with_mask(g, h, torch.ones(9, dtype=torch.bool)), g)


@pytest.mark.parametrize("penalty", [WLDDirect(), compute_sqrt_penalty])
def test_task_gradient_overflow_propagates_without_a_warning(penalty):
    h, g = torch.randn(2, 9, 4)
    g[0, 0] = torch.inf
    with warnings.catch_warnings(action="error"):
        assert not GradientRegularizer(penalty, 0.3, 64, False)(g, h, None, None).isfinite().all()
