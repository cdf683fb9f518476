"""Build the papers' image classifiers from an input shape and a class count."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn

from unalike.errors import import_optional_module
from unalike.models.networks import AveragePool, build_mlp

_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class InputNormalization(nn.Module):
    """A layer that standardizes its input with `mean` and `std`, and resizes it to `size` unless that is None.

    The defaults are the ImageNet statistics of pixel values in [0, 1].
    """

    def __init__(self, size: int | None = None, mean: Tensor = _IMAGENET_MEAN, std: Tensor = _IMAGENET_STD) -> None:
        super().__init__()
        self.size, self.mean, self.std = size, nn.Buffer(mean.clone()), nn.Buffer(std.clone())

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        return x if self.size is None else nn.functional.interpolate(x, self.size, mode="bilinear")


def _import_timm(submodule: str = "") -> Any:
    return import_optional_module(f"timm{submodule}", "images")


def prepend_normalization(*layers: nn.Module, **options: Any) -> nn.Sequential:
    """Return `InputNormalization(**options)` followed by `layers`, in channels-last memory format."""
    return nn.Sequential(InputNormalization(**options), *layers).to(memory_format=torch.channels_last)


def build_timm_resnet(input_shape: Sequence[int], class_count: int, name: str) -> nn.Sequential:
    """Build the untrained timm ResNet `name`. For images up to 32 pixels, its stem is a single 3 x 3 convolution."""
    if name == "resnext29_8x16":
        resnet = _import_timm(".models.resnet")
        architecture = {"layers": (3, 3, 3), "channels": (64, 128, 256), "cardinality": 8, "base_width": 16}
        network = resnet.ResNet(resnet.Bottleneck, num_classes=class_count, **architecture)
        network.layer4 = nn.Identity()
    else:
        network = _import_timm().create_model(name, num_classes=class_count)
    if input_shape[-1] <= 32:
        network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return prepend_normalization(network)


def build_cifar_resnet(input_shape: Sequence[int], class_count: int, blocks_per_stage: int) -> nn.Sequential:
    """Build the CIFAR ResNet of He et al., with 6 `blocks_per_stage` + 2 layers and stages of 16, 32 and 64 filters."""
    block_class = _import_timm(".models.resnet").BasicBlock
    layers = [nn.Conv2d(input_shape[0], 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [block_class(16, 16) for _ in range(blocks_per_stage)]
    for in_channels, out_channels in ((16, 32), (32, 64)):
        shortcut = nn.Conv2d(in_channels, out_channels, 1, stride=2)
        layers.append(block_class(in_channels, out_channels, stride=2, downsample=shortcut))
        layers += [block_class(out_channels, out_channels) for _ in range(blocks_per_stage - 1)]
    return prepend_normalization(*layers, AveragePool(), nn.Linear(64, class_count))


def _build_whitening_layers() -> list[nn.Module]:
    """Build fixed layers that output 24 nearly uncorrelated maps of unit variance at half the image resolution.

    They compute the discrete cosine transform of 4 x 4 patches: all 16 luminance frequencies, and the lowest 4 of each
    of two chrominance channels. These approximate the principal components of photographs, so SGD needs fewer epochs.
    """
    color_basis, spatial_basis = (dct(np.eye(size), norm="ortho", axis=0) for size in (3, 4))
    basis = torch.tensor(np.einsum("ac,ui,vj->auvcij", color_basis, spatial_basis, spatial_basis))
    convolution = nn.Conv2d(3, 24, 4, stride=2, bias=False).requires_grad_(False)
    convolution.weight.copy_(torch.cat([basis[0].flatten(0, 1), basis[1:, :2, :2].flatten(0, 2)]))
    return [convolution, nn.BatchNorm2d(24, eps=0.01, affine=False)]


def build_small_cnn(input_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Build a CNN for CIFAR on a CPU: patch whitening, three 2 x 2 convolutions, and a dense layer of 256 features."""

    def build_block(in_channels: int, out_channels: int, *pooling: nn.Module) -> list[nn.Module]:
        return [nn.Conv2d(in_channels, out_channels, 2, bias=False), *pooling, nn.BatchNorm2d(out_channels), nn.ReLU()]

    body = [*build_block(24, 64, nn.MaxPool2d(2)), *build_block(64, 96), *build_block(96, 192), nn.MaxPool2d(3, 2)]
    dense_layers = [nn.Flatten(), nn.Linear(192 * 2 * 2, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU()]
    return prepend_normalization(*_build_whitening_layers(), *body, *dense_layers, nn.Linear(256, class_count))


def build_mixer(
    input_shape: Sequence[int], class_count: int, is_gated: bool, image_size: int, width: int, block_count: int
) -> nn.Sequential:
    """Build an MLP-Mixer, or a gMLP if `is_gated`, on 8 x 8 patches of images that are resized to `image_size`."""
    mlp_mixer = _import_timm(".models.mlp_mixer")
    gmlp_options = {"block_layer": mlp_mixer.SpatialGatingBlock, "mlp_layer": mlp_mixer.GatedMlp, "mlp_ratio": 4}
    network = mlp_mixer.MlpMixer(
        class_count,
        image_size,
        patch_size=8,
        num_blocks=block_count,
        embed_dim=width,
        **(gmlp_options if is_gated else {}),
    )
    return prepend_normalization(network, size=None if image_size == input_shape[-1] else image_size)


def apply_glorot_init[Network: nn.Module](network: Network) -> Network:
    """Apply Glorot initialization to `network`. With torch's default, deep or narrow ReLU networks train poorly."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network


def build_glorot_mlp(input_shape: Sequence[int], class_count: int, hidden_widths: Sequence[int]) -> nn.Sequential:
    """Build a ReLU multilayer perceptron with Glorot initialization."""
    return apply_glorot_init(build_mlp(input_shape, class_count, hidden_widths=hidden_widths))
