"""Load pretrained backbones and compute their frozen features."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from unalike.errors import InputError, get_first_line, import_optional_module
from unalike.reproductions.datasets import DatasetSpec, Split
from unalike.reproductions.jobs import ExperimentContext
from unalike.reproductions.networks import prepend_normalization
from unalike.seeding import use_seed
from unalike.systems import Classifier

# This is the smallest image size that Inception accepts.
_SMOKE_IMAGE_SIZE = 75


@dataclass(frozen=True)
class PretrainedBackbone:
    """A pretrained timm model without its head.

    Args:
        name: The timm model name.
        image_size: The size to which input images are resized.
        is_pooled: Whether the output is the spatial mean of the last feature map instead of the map.
        test_noise: The standard deviation of Gaussian noise on the test images, for pixel values in [-1, 1].
    """

    name: str
    image_size: int
    is_pooled: bool = False
    test_noise: float = 0.0

    def build_network(self, context: ExperimentContext) -> torch.nn.Sequential:
        """Build the backbone with its input normalization on `context.device`. A smoke test downloads no weights."""
        timm, options = import_optional_module("timm", "images"), {} if self.is_pooled else {"global_pool": ""}
        try:
            with use_seed(0):
                network = timm.create_model(self.name, pretrained=not context.is_smoke_test, num_classes=0, **options)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot load the weights of {self.name}: {get_first_line(error)}") from error
        mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        image_size = context.clamp_count(self.image_size, _SMOKE_IMAGE_SIZE)
        return prepend_normalization(network, size=image_size, mean=mean, std=std).to(context.device)


@lru_cache(maxsize=1)
def compute_frozen_features(
    backbone: PretrainedBackbone, spec: DatasetSpec, context: ExperimentContext
) -> tuple[Split, Split]:
    """Return the features of the training and test images of `spec`. The latest result is cached in each process."""
    system, splits = Classifier(backbone.build_network(context)), context.get_splits(spec)
    with use_seed(0):
        test_features = system.each(lambda x: system(x + backbone.test_noise / 2 * torch.randn_like(x)), splits.test.x)
    train_features = system.each(system, splits.train.x)
    return Split(train_features.numpy(), splits.train.y), Split(test_features.numpy(), splits.test.y)
