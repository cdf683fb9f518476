"""Define the classifier system, and CNNs with Bag-of-Features, max or average pooling."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unalike.errors import InputError, create_unknown_name_error
from unalike.models.networks import AveragePool
from unalike.nn import BagOfFeatures
from unalike.systems.system import System
from unalike.systems.validation import require_targets, validate_class_indices

_POOLING_NAMES = ("bof", "max", "average")


class Classifier(System):
    """A network that returns logits and is trained with cross-entropy.

    Args:
        network: The module that maps inputs to logits.
        layer: The name of the layer of `network` that a penalty acts on. The default is the input of its head.
        augment: A transform that is applied to each training batch.
        label_smoothing: The fraction of each target's probability that is distributed uniformly over the classes.
    """

    def __init__(
        self,
        network: nn.Module,
        layer: str | None = None,
        augment: Callable[[Tensor], Tensor] | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing < 1:
            raise InputError(f"label_smoothing must be at least 0 and less than 1, got {label_smoothing!r}.")
        self.network, self.augment, self.label_smoothing = network, augment, label_smoothing
        self.layer = layer and f"network.{layer}"

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        logits = self(x if self.augment is None else self.augment(x))
        return nn.functional.cross_entropy(logits, require_targets(self, y), label_smoothing=self.label_smoothing)

    def check(self, x: Tensor, y: Tensor | None) -> None:
        validate_class_indices(self, y, self(x).shape[1])

    def predict(self, x: Any) -> Tensor:
        """Return the index of the most probable class for each row of `x`."""
        return self.each(lambda batch: self(batch).argmax(1), x)

    def accuracy(self, x: Any, y: Any) -> float:
        """Return the fraction of the rows of `x` whose predicted class equals the label in `y`."""
        is_correct = self.each(lambda batch, labels: self(batch).argmax(1) == labels.view(len(batch)), x, y)
        return float(is_correct.double().mean())


def pooled_cnn(
    channels: int,
    classes: int,
    pooling: str = "bof",
    *,
    filters: int = 64,
    codewords: int = 64,
    trunk: nn.Module | Sequence[int | str] = (32, 32, "pool"),
    as_printed: bool = False,
) -> Classifier:
    """Build a CNN for images of any size: a trunk, one more convolution, global pooling and a 512-unit dense layer.

    Args:
        channels: The channel count of the images or, if `trunk` is a module, of its output.
        classes: The number of classes.
        pooling: "bof" for Bag-of-Features pooling, "max" or "average".
        filters: The filter count of the last convolution.
        codewords: The codebook size of the Bag-of-Features layer.
        trunk: A backbone module, or a sequence of filter counts for 3 x 3 convolutions and "pool" for 2 x 2 max
            pooling.
        as_printed: Whether the Bag-of-Features histogram sums to 1, as in the paper, instead of to `codewords`.

    Returns:
        The untrained classifier.

    Example:
        >>> pooled_cnn(1, 10, "max")(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 10])
    """
    if pooling not in _POOLING_NAMES:
        raise create_unknown_name_error("pooling", pooling, _POOLING_NAMES)
    layers: list[nn.Module] = [trunk] if isinstance(trunk, nn.Module) else []
    for layer_spec in [*(() if isinstance(trunk, nn.Module) else trunk), filters]:
        if layer_spec == "pool":
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        elif isinstance(layer_spec, int):
            layers += [nn.Conv2d(channels, layer_spec, 3, padding=1), nn.ReLU()]
            channels = layer_spec
        else:
            raise InputError(f'Each entry of trunk must be a filter count or "pool", got {layer_spec!r}.')
    pool: nn.Module = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()) if pooling == "max" else AveragePool()
    if pooling == "bof":
        pool = BagOfFeatures(filters, codewords, as_printed=as_printed)
    width = codewords if pooling == "bof" else filters
    head = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, classes))
    body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return Classifier(nn.Sequential(OrderedDict(body=body, pool=pool, head=head)))
