"""Test the autoencoders, their scores and the other representation learners."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from unalike import systems
from unalike.systems import Schedule, conv_autoencoder, dense_autoencoder, fit, reconstruction_scores


def test_scores_of_constant_images_match_the_closed_form():
    clean = torch.full((2, 3, 16, 16), 0.5, dtype=torch.float64)
    reconstructions = clean + torch.tensor([0.1, 0.01]).view(2, 1, 1, 1)
    ssim = [(2 * 0.5 * brightness + 1e-4) / (0.25 + brightness * brightness + 1e-4) for brightness in (0.6, 0.51)]
    expected = {"rmse": math.sqrt(0.0101 / 2), "psnr": (20 + 40) / 2, "ssim": sum(ssim) / 2}
    assert reconstruction_scores(reconstructions, clean) == pytest.approx(expected, rel=1e-3)


def test_linear_autoencoder_reaches_the_error_of_pca():
    x = torch.randn(256, 6) * torch.tensor([3, 2, 0.5, 0.4, 0.3, 0.2])
    system = dense_autoencoder(6, 2, hidden=())
    fit(system, x, schedule=Schedule(40, 32, 0.03, 0.0))
    pca_error = torch.linalg.svdvals(x - x.mean(0))[2:].square().sum() / x.numel()
    assert system.scores(x) == pytest.approx({"rmse": pca_error.sqrt().item()}, rel=0.01)


def test_denoising_autoencoder_learns_the_wiener_filter():
    system = dense_autoencoder(1, 1, hidden=(), noise=1.0)
    fit(system, torch.randn(2048, 1), schedule=Schedule(20, 128, 0.05, 0.0))
    assert system.reconstruct([[2.0]]).item() == pytest.approx(1.0, abs=0.1)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 3), st.booleans())
def test_conv_autoencoder_preserves_any_input_shape(height, width, layer_count, flat):
    x = torch.rand(2, 3, height, width)
    assert conv_autoencoder(x.shape[1:], [4] * layer_count, flat=flat).reconstruct(x).shape == x.shape


def test_neighbour_accuracy_uses_distances_between_codes():
    system = systems.Autoencoder(nn.Linear(2, 1, bias=False), nn.Linear(1, 2))
    system.encoder.weight.data = torch.tensor([[1.0, 0.0]])
    assert system.neighbour_accuracy([[0, 9], [1, 0]], [0, 1], [[0.1, 0], [0.9, 9], [0.8, 0]], [0, 1, 0], k=1) == 2 / 3


def test_beta_vae_loss_includes_the_weighted_kl_divergence():
    system, x = systems.BetaVAE(nn.Identity(), 3, nn.Linear(2, 3), 2, beta=4), torch.randn(5, 3)
    nn.init.zeros_(system.decoder.weight)
    mean, log_variance = system.posterior(x).chunk(2, 1)
    normal = torch.distributions.Normal
    divergence = torch.distributions.kl_divergence(normal(mean, (log_variance / 2).exp()), normal(0, 1))
    torch.testing.assert_close(system.loss(x), ((system.decoder.bias - x).square().sum() + 4 * divergence.sum()) / 5)


def test_supervised_contrastive_loss_matches_its_definition():
    system, x, y = systems.SupervisedContrastive(nn.Identity(), 4, lambda x: x), torch.randn(5, 4), [0, 1, 0, 2, 1]
    embeddings, labels, expected = nn.functional.normalize(system.projection(x)).repeat(2, 1), y * 2, 0
    for i in range(10):
        normalizer = sum((embeddings[i] @ embeddings[j] / 0.1).exp() for j in range(10) if j != i)
        terms = [
            embeddings[i] @ embeddings[j] / 0.1 - normalizer.log()
            for j in range(10)
            if j != i and labels[j] == labels[i]
        ]
        expected -= sum(terms) / len(terms) / 10
    torch.testing.assert_close(system.loss(x, torch.tensor(y)), expected)


def test_infogan_discriminator_head_gets_only_the_discriminator_gradient():
    system, x = systems.InfoGAN(nn.Identity(), 2, nn.Linear(14, 2), 14), torch.randn(6, 2)
    nn.init.zeros_(system.generator.weight)
    discriminator_losses = nn.functional.softplus(system.judge(system.generator.bias)) + nn.functional.softplus(
        -system.judge(x)
    )
    actual, expected = (
        torch.autograd.grad(loss, system.judge.weight) for loss in (system.loss(x), discriminator_losses.mean())
    )
    torch.testing.assert_close(actual, expected)


def test_classify_codes_applies_label_noise_only_to_the_training_rows():
    y = torch.arange(400) % 2
    data, learner = (y[:, None].float(), y), systems.Autoencoder(nn.Linear(1, 4), nn.Linear(4, 1))
    options = {"label_noise": 0.2, "schedule": Schedule(20, 50, 0.05)}
    assert systems.classify_codes(learner, systems.Classifier(nn.Linear(4, 2)), data, data, **options) == {
        "train": 0.8,
        "test": 1.0,
    }
