"""Define the representation learners that the LDM paper compares with, and the classifier stage that scores codes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.data.splits import corrupt_labels
from unalike.seeding import use_seed
from unalike.systems.autoencoders import Encoding
from unalike.systems.classifiers import Classifier
from unalike.systems.fitting import fit
from unalike.systems.validation import require_targets, validate_class_indices
from unalike.training.schedule import Schedule


class BetaVAE(Encoding):
    """A beta-VAE (Higgins et al., 2017), whose code is the posterior mean.

    The loss is the summed squared error plus `beta` times the KL divergence of the posterior from a standard normal.

    Args:
        encoder: Maps inputs to a tensor of shape (rows, `features`).
        features: The width of the encoder's output.
        decoder: Maps a tensor of shape (rows, `code`) to rows of the input's shape.
        code: The number of latent units.
        beta: The weight of the KL divergence.
    """

    def __init__(self, encoder: nn.Module, features: int, decoder: nn.Module, code: int, beta: float = 4.0) -> None:
        super().__init__()
        self.encoder, self.posterior, self.decoder, self.beta = encoder, nn.Linear(features, 2 * code), decoder, beta

    def code(self, x: Tensor) -> Tensor:
        return self.posterior(self.encoder(x)).chunk(2, 1)[0]

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        mean, log_variance = self.posterior(self.encoder(x)).to(x.dtype).chunk(2, 1)
        reconstructions = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return ((reconstructions - x).square().sum() + self.beta * kl_divergence) / len(x)


class InfoGAN(Encoding):
    """An InfoGAN (Chen et al., 2016), whose generator and discriminator are updated simultaneously.

    The code is the auxiliary head's prediction of the category logits and of the continuous latent variables.

    Args:
        encoder: The body of the discriminator, which maps inputs to a tensor of shape (rows, `features`).
        features: The width of the encoder's output.
        generator: Maps a tensor of shape (rows, `latent`) to rows of the input's shape.
        latent: The width of the generator's input: a one-hot category, the continuous variables, and Gaussian noise.
        categories: The number of categories.
        continuous: The number of continuous variables, which are uniform on [-1, 1].
    """

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        generator: nn.Module,
        latent: int,
        categories: int = 10,
        continuous: int = 2,
    ) -> None:
        super().__init__()
        self.encoder, self.generator = encoder, generator
        # `judge` is the discriminator head and `guess` is the auxiliary head. Both names are state-dict keys.
        self.judge, self.guess = nn.Linear(features, 1), nn.Linear(features, categories + continuous)
        self.sizes = categories, continuous, latent - categories - continuous

    def code(self, x: Tensor) -> Tensor:
        return self.guess(self.encoder(x))

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        category_count, continuous_count, noise_count = self.sizes
        categories = torch.randint(category_count, (len(x),), device=x.device)
        continuous_codes = x.new_empty(len(x), continuous_count).uniform_(-1, 1)
        noise = x.new_empty(len(x), noise_count).normal_()
        one_hot_categories = nn.functional.one_hot(categories, category_count).to(x)
        fake_inputs = self.generator(torch.cat([one_hot_categories, continuous_codes, noise], 1))
        # The discriminator's parameters are detached here, so that the generator's loss does not update them.
        generator_logits = fake_inputs
        for module in (self.encoder, self.judge):
            detached_parameters = {name: parameter.detach() for name, parameter in module.named_parameters()}
            generator_logits = torch.func.functional_call(module, detached_parameters, (generator_logits,))
        category_logits, predicted_codes = (
            self.code(fake_inputs).to(x.dtype).split([category_count, continuous_count], 1)
        )
        category_loss = nn.functional.cross_entropy(category_logits, categories)
        information_loss = category_loss + 0.1 * (predicted_codes - continuous_codes).square().sum(1).mean()
        fake_losses = nn.functional.softplus(self.judge(self.encoder(fake_inputs.detach())))
        real_losses = nn.functional.softplus(-self.judge(self.encoder(x)))
        return (fake_losses + real_losses).mean() + nn.functional.softplus(-generator_logits).mean() + information_loss


class SupervisedContrastive(Encoding):
    """A supervised contrastive learner (Khosla et al., 2020), which trains on two augmented views of each row.

    Args:
        encoder: Maps inputs to codes of shape (rows, `features`).
        features: The width of the encoder's output.
        augment: The random transform that creates the views.
        temperature: The divisor of the cosine similarities.
    """

    def __init__(
        self, encoder: nn.Module, features: int, augment: Callable[[Tensor], Tensor], temperature: float = 0.1
    ) -> None:
        super().__init__()
        self.encoder, self.augment, self.temperature = encoder, augment, temperature
        self.projection = nn.Sequential(nn.Linear(features, features), nn.ReLU(), nn.Linear(features, 128))

    def check(self, x: Tensor, y: Tensor | None) -> None:
        validate_class_indices(self, y)

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        y = require_targets(self, y).repeat(2)
        views = self.augment(torch.cat([x, x]))
        embeddings = nn.functional.normalize(self.projection(self.encoder(views)).to(x.dtype))
        is_diagonal = torch.eye(len(embeddings), dtype=torch.bool, device=embeddings.device)
        logits = embeddings @ embeddings.T / self.temperature
        log_probabilities = logits.masked_fill(is_diagonal, -torch.inf).log_softmax(1)
        is_positive_pair = (y[:, None] == y) & ~is_diagonal
        return -(log_probabilities.masked_fill(~is_positive_pair, 0).sum(1) / is_positive_pair.sum(1)).mean()


def classify_codes(
    learner: Encoding,
    classifier: Classifier,
    train: tuple[Any, Any],
    test: tuple[Any, Any],
    *,
    feature_noise: float = 0.0,
    label_noise: float = 0.0,
    seed: int = 0,
    schedule: Schedule | None = None,
    bf16: bool = False,
) -> dict[str, float]:
    """Train `classifier` on the frozen codes of `learner`, which is the second stage of the LDM paper's protocol.

    Args:
        learner: A trained `Autoencoder`, `BetaVAE`, `InfoGAN` or `SupervisedContrastive`.
        classifier: The classifier to train in place. Its inputs are the codes.
        train: The training inputs and their class labels.
        test: The test inputs and their class labels. No noise is added to them.
        feature_noise: The standard deviation of Gaussian noise that is added to the training inputs before encoding.
        label_noise: The fraction of the training labels that are changed to another class.
        seed: The seed of the noise and of the training.
        schedule: The training schedule of the classifier.
        bf16: Whether to train under bfloat16 autocast.

    Returns:
        The accuracy on the noisy training data under "train", and on the test data under "test".
    """
    with use_seed(seed):
        codes = learner.each(lambda x: learner.code(x + feature_noise * torch.randn_like(x)), train[0])
    labels = corrupt_labels(np.asarray(train[1]), label_noise, seed)
    fit(classifier, codes, labels, seed=seed, schedule=schedule, bf16=bf16)
    return {"train": classifier.accuracy(codes, labels), "test": classifier.accuracy(learner.encode(test[0]), test[1])}
