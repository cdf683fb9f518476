"""Define autoencoders for dimensionality reduction, compression and denoising."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.errors import InputError, create_unknown_name_error
from unalike.functional.validation import validate_positive
from unalike.models.networks import build_dense_layers
from unalike.seeding import use_seed
from unalike.systems.inputs import TensorSource
from unalike.systems.system import System

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}
_SSIM_WINDOW_SIZE = 11


class Encoding(System):
    """A system that learns a representation, called the code, with its `encoder`."""

    encoder: nn.Module

    def code(self, x: Tensor) -> Tensor:
        """Return the differentiable codes of the batch `x`."""
        return self.encoder(x)

    def encode(self, x: Any) -> Tensor:
        """Return the code of each row of the array, tensor or DataFrame `x`, computed in eval mode."""
        return self.each(self.code, x)

    def neighbour_accuracy(self, x: Any, y: Any, x_test: Any, y_test: Any, k: int = 3) -> float:
        """Compute the test accuracy of a k-nearest-neighbor classifier on the codes.

        Args:
            x: The training inputs.
            y: The training labels.
            x_test: The test inputs.
            y_test: The test labels.
            k: The number of neighbors.

        Returns:
            The accuracy from 0 to 1, or NaN if any code is not finite.
        """
        from sklearn.neighbors import KNeighborsClassifier

        train_codes, test_codes = (self.encode(inputs).flatten(1).double() for inputs in (x, x_test))
        if not (train_codes.isfinite().all() and test_codes.isfinite().all()):
            return math.nan
        classifier = KNeighborsClassifier(k).fit(train_codes.numpy(), np.asarray(y))
        return classifier.score(test_codes.numpy(), np.asarray(y_test))


class Autoencoder(Encoding):
    """An encoder and a decoder that are trained with mean squared error. A penalty acts on the code.

    Args:
        encoder: The module that maps inputs to codes.
        decoder: The module that maps codes to rows of the input's shape.
        noise: The standard deviation of Gaussian input noise, which the autoencoder learns to remove.
    """

    def __init__(self, encoder: nn.Module, decoder: nn.Module, noise: float = 0.0) -> None:
        super().__init__()
        self.encoder, self.decoder, self.noise = encoder, decoder, validate_positive("noise", noise, allow_zero=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.code(x))

    def corrupted(self, x: Tensor) -> Tensor:
        """Return the batch `x` plus Gaussian noise of standard deviation `noise`."""
        return x + self.noise * torch.randn_like(x) if self.noise else x

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        return nn.functional.mse_loss(self(self.corrupted(x)).to(x.dtype), x)

    def check(self, x: Tensor, y: Tensor | None) -> None:
        if (output_shape := self(x).shape) != x.shape:
            raise InputError(
                f"The decoder returns rows of shape {tuple(output_shape[1:])}, but the input rows have shape "
                f"{tuple(x.shape[1:])}."
            )

    def reconstruct(self, x: Any) -> Tensor:
        """Return the reconstruction of each row of `x`, without adding noise."""
        return self.each(self, x)

    def reconstruction_error(self, x: Any) -> Tensor:
        """Return the mean squared reconstruction error of each row of `x`, which is high for outliers."""
        return self.each(lambda batch: (self(batch) - batch).square().reshape(len(batch), -1).mean(1), x)

    def scores(self, x: Any, data_range: float | None = None, seed: int = 0) -> dict[str, float]:
        """Add noise to `x`, reconstruct it, and score the reconstructions against `x`.

        Args:
            x: The clean input rows.
            data_range: The range of pixel values, as in `reconstruction_scores`.
            seed: The seed of the noise.

        Returns:
            The result of `reconstruction_scores`.
        """
        with use_seed(seed):
            reconstructions = self.each(lambda batch: self(self.corrupted(batch)), x)
        return reconstruction_scores(reconstructions, self._prepare_inputs(x), data_range)


def reconstruction_scores(made: Any, clean: Any, data_range: float | None = None) -> dict[str, float]:
    """Compute the RMSE of reconstructions and, for images, their PSNR and SSIM.

    Args:
        made: The reconstructions.
        clean: The original rows. uint8 values are divided by 255.
        data_range: The maximum minus the minimum possible pixel value. The default is 1 if `clean` lies in [0, 1],
            and the range of `clean` otherwise.

    Returns:
        `rmse` over all values. Inputs of shape (rows, channels, height, width) also get the mean `psnr` and, if both
        sides have at least 11 pixels, the mean `ssim`.
    """
    predictions = made.detach().cpu() if isinstance(made, Tensor) else torch.tensor(np.array(made, order="C"))
    predictions = predictions / 255 if predictions.dtype == torch.uint8 else predictions.float()
    source = TensorSource(clean, "x", reference=predictions)
    targets = source[np.arange(len(source))]
    if predictions.shape != targets.shape:
        raise InputError(f"made has shape {tuple(predictions.shape)}, but clean has shape {tuple(targets.shape)}.")
    from torchmetrics.functional import image, mean_squared_error

    scores = {"rmse": float(mean_squared_error(predictions.flatten(), targets.flatten(), squared=False))}
    if targets.ndim != 4:
        return scores
    low, high = map(float, targets.aminmax())
    data_range = validate_positive("data_range", data_range or (1.0 if low >= 0 and high <= 1 else high - low))
    scores["psnr"] = float(image.peak_signal_noise_ratio(predictions, targets, data_range=data_range, dim=(1, 2, 3)))
    if min(targets.shape[2:]) >= _SSIM_WINDOW_SIZE:
        batch_sums = [
            image.structural_similarity_index_measure(*batch_pair, data_range=data_range, reduction="sum")
            for batch_pair in zip(predictions.split(64), targets.split(64), strict=True)
        ]
        scores["ssim"] = float(sum(batch_sums)) / len(targets)
    return scores


def _create_activation(name: str) -> nn.Module:
    if name not in _ACTIVATIONS:
        raise create_unknown_name_error("activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]()


def _create_autoencoder(encoder: nn.Module, decoder: nn.Module, noise: float, row_shape: Sequence[int]) -> Autoencoder:
    """Create an autoencoder with `row_shape` set, so that it accepts a single row even if `fit` is never called."""
    autoencoder = Autoencoder(encoder, decoder, noise)
    autoencoder.row_shape = tuple(row_shape)
    return autoencoder


def dense_autoencoder(
    shape: int | Sequence[int],
    code: int,
    hidden: Sequence[int] = (256, 128),
    *,
    bottleneck: str = "linear",
    output: str = "linear",
    noise: float = 0.0,
) -> Autoencoder:
    """Build an autoencoder whose encoder is a multilayer perceptron and whose decoder has the same widths in reverse.

    Args:
        shape: The shape of one row: a column count, or (channels, height, width).
        code: The number of units in the bottleneck.
        hidden: The widths of the encoder's hidden layers.
        bottleneck: The activation of the bottleneck: "linear", "relu", "leaky-relu", "sigmoid" or "tanh".
        output: The activation of the output layer, with the same choices.
        noise: The standard deviation of Gaussian input noise, which the autoencoder learns to remove.

    Returns:
        The untrained autoencoder.
    """
    shape = tuple(np.atleast_1d(shape).tolist())
    encoder_widths, decoder_widths = [math.prod(shape), *hidden], [code, *hidden[::-1]]
    encoder = nn.Sequential(
        nn.Flatten(),
        *build_dense_layers(encoder_widths),
        nn.Linear(encoder_widths[-1], code),
        _create_activation(bottleneck),
    )
    decoder = nn.Sequential(
        *build_dense_layers(decoder_widths),
        nn.Linear(decoder_widths[-1], encoder_widths[0]),
        _create_activation(output),
        nn.Unflatten(1, shape),
    )
    return _create_autoencoder(encoder, decoder, noise, shape)


def conv_autoencoder(
    shape: Sequence[int],
    filters: Sequence[int] = (16, 4),
    decoder_filters: Sequence[int] | None = None,
    *,
    output: str = "linear",
    flat: bool = True,
    noise: float = 0.0,
) -> Autoencoder:
    """Build an autoencoder of 3 x 3 convolutions with stride 2, transposed convolutions, and an output convolution.

    Args:
        shape: The shape of one image, (channels, height, width).
        filters: The filter count of each encoder layer.
        decoder_filters: The filter count of each transposed convolution. The default is `filters` in reverse.
        output: The activation of the output layer: "linear", "relu", "leaky-relu", "sigmoid" or "tanh".
        flat: Whether to flatten the last feature map, so that each of its values is a unit of the code. Otherwise
            the units are its channels.
        noise: The standard deviation of Gaussian input noise, which the autoencoder learns to remove.

    Returns:
        The untrained autoencoder.
    """
    decoder_filters = filters[::-1] if decoder_filters is None else decoder_filters
    if len(shape) != 3 or not filters or len(decoder_filters) != len(filters):
        raise InputError(
            "shape must be (channels, height, width), and filters and decoder_filters must have the same non-zero "
            f"length, got shape={shape}, filters={filters} and decoder_filters={decoder_filters}."
        )
    channel_count, map_sizes = shape[0], [tuple(shape[1:])]
    encoder_layers: list[nn.Module] = []
    for filter_count in filters:
        encoder_layers += [nn.Conv2d(channel_count, filter_count, 3, 2, 1), nn.ReLU()]
        channel_count = filter_count
        map_sizes.append(tuple((length + 1) // 2 for length in map_sizes[-1]))
    decoder_layers: list[nn.Module] = [nn.Unflatten(1, (channel_count, *map_sizes[-1]))] if flat else []
    for filter_count, (height, width) in zip(decoder_filters, map_sizes[-2::-1], strict=True):
        output_padding = (1 - height % 2, 1 - width % 2)
        decoder_layers += [nn.ConvTranspose2d(channel_count, filter_count, 3, 2, 1, output_padding), nn.ReLU()]
        channel_count = filter_count
    encoder = nn.Sequential(*encoder_layers, nn.Flatten()) if flat else nn.Sequential(*encoder_layers)
    decoder_layers += [nn.Conv2d(channel_count, shape[0], 3, padding=1), _create_activation(output)]
    autoencoder = _create_autoencoder(encoder, nn.Sequential(*decoder_layers), noise, shape)
    return autoencoder.to(memory_format=torch.channels_last)
