"""The built-in MLP and CNN. Their layer names and order are part of the saved-model format."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

DEFAULT_HIDDEN_WIDTHS = (256, 128)


class AveragePool(nn.Module):
    """Global average pooling whose gradient has the channels-last layout, for which torch's pooling is slower."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).flatten(1, -2).mean(1)


class Perceptron(nn.Sequential):
    """The MLP that `build_mlp` returns for tabular inputs. `training.perceptrons` stacks models of this type."""


def append_linear_head(
    body: nn.Module, feature_count: int, output_count: int, dropout: float
) -> OrderedDict[str, nn.Module]:
    """Return the layers "body", "dropout" and "head" as the argument of an `nn.Sequential`."""
    return OrderedDict(body=body, dropout=nn.Dropout(dropout), head=nn.Linear(feature_count, output_count))


def build_dense_layers(widths: Sequence[int]) -> list[nn.Module]:
    """Return a linear layer and a ReLU for each pair of consecutive `widths`."""
    return [layer for fan_in, fan_out in pairwise(widths) for layer in (nn.Linear(fan_in, fan_out), nn.ReLU())]


def build_mlp(
    input_shape: Sequence[int],
    output_count: int,
    dropout: float = 0.0,
    hidden_widths: Sequence[int] = DEFAULT_HIDDEN_WIDTHS,
) -> nn.Sequential:
    """Build a multilayer perceptron, which flattens its inputs if `input_shape` has several dimensions."""
    layers = build_dense_layers([math.prod(input_shape), *hidden_widths])
    if len(input_shape) == 1:
        return Perceptron(append_linear_head(nn.Sequential(*layers), hidden_widths[-1], output_count, dropout))
    body = nn.Sequential(nn.Flatten(), *layers)
    return nn.Sequential(append_linear_head(body, hidden_widths[-1], output_count, dropout))


def build_cnn(input_shape: Sequence[int], output_count: int, dropout: float = 0.0) -> nn.Sequential:
    """Build a CNN whose blocks halve the feature map until it is at most 4 x 4, followed by one dense layer."""
    channel_count, height, width = input_shape
    layers: list[nn.Module] = []
    filter_count = 16
    while not layers or max(height, width) > 4:
        convolution = nn.Conv2d(channel_count, filter_count, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(filter_count), nn.ReLU()]
        channel_count, filter_count = filter_count, min(2 * filter_count, 128)
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    feature_count = DEFAULT_HIDDEN_WIDTHS[-1]
    body = nn.Sequential(*layers, nn.Flatten(), *build_dense_layers([channel_count * height * width, feature_count]))
    body = body.to(memory_format=torch.channels_last)
    return nn.Sequential(append_linear_head(body, feature_count, output_count, dropout))
