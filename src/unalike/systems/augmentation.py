"""Augment image batches with random flips, shifts and zooms."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Jitter:
    """An augmentation that flips, shifts and zooms each image of a batch independently.

    Args:
        shift: The maximum integer pixel offset along each axis. The uncovered area is filled with zeros.
        zoom: The minimum and maximum side length of the crop, as a fraction of the image's. A crop that is smaller
            than the image has a uniformly random position in it.
        flip: Whether to mirror each image horizontally with probability 0.5.
    """

    shift: int = 0
    zoom: tuple[float, float] = (1.0, 1.0)
    flip: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        """Return a randomly transformed copy of the (batch, channels, height, width) images `x`."""
        batch_size, _, height, width = x.shape
        scale = x.new_empty(batch_size, 1).uniform_(*self.zoom)
        pixel_offsets = torch.randint(-self.shift, self.shift + 1, (batch_size, 2), device=x.device)
        crop_offsets = (1 - scale).relu() * x.new_empty(batch_size, 2).uniform_(-1, 1)
        center = 2 * pixel_offsets / x.new_tensor([width, height]) + crop_offsets
        flip_sign = torch.where(torch.rand_like(scale) < 0.5 * self.flip, -1, 1)
        theta = torch.cat([torch.diag_embed(torch.cat([scale * flip_sign, scale], 1)), center[..., None]], 2)
        # bfloat16 has too few digits to represent the pixel coordinates of a large image.
        with torch.autocast(x.device.type, enabled=False):
            grid = nn.functional.affine_grid(theta, list(x.shape), align_corners=False)
            return nn.functional.grid_sample(x, grid, align_corners=False)
