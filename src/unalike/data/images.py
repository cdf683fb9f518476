"""Find image files, and decode, resize and crop them lazily."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from unalike.data import limits
from unalike.data.memory_maps import allocate_temporary_array
from unalike.errors import InputError, format_names

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aiff")
AUDIO_HINT = "unalike does not decode audio. Apply the model's feature extractor, and pass its output in Python."
DEFAULT_IMAGE_SIZE = 48
_DECODE_BATCH_SIZE = 256
_DECODE_THREAD_COUNT = min(os.cpu_count() or 1, 16)

#: (height, width) in pixels.
ImageSize = tuple[int, int]


@dataclass(frozen=True)
class CropConfig:
    """A pretrained model's evaluation crop: resize to the input size divided by `share`, then crop to the input size.

    The field names are keys of model.json, and the arithmetic is part of that format. timm's transforms cannot replace
    it: they round differently for non-square input sizes, and timm is an optional dependency.
    """

    #: timm's `crop_pct`.
    share: float
    #: "center" fits the shorter side, "border" fits the longer side and pads, and "squash" fits both sides.
    mode: str
    interpolation: str
    #: The RGB color of the padding.
    fill: Sequence[int]

    def compute_scaled_size(self, image_size: ImageSize, output_size: ImageSize) -> ImageSize:
        """Return the size to which an image of `image_size` is resized before it is cropped to `output_size`."""
        height, width = (math.floor(side / self.share) for side in output_size)
        image_height, image_width = image_size
        if self.mode == "squash":
            return height, width
        if self.mode == "border":
            factor = min(height / image_height, width / image_width)
            return max(1, round(image_height * factor)), max(1, round(image_width * factor))
        return max(height, image_height * width // image_width), max(width, image_width * height // image_height)


def compute_center_offset(image_size: ImageSize, output_size: ImageSize) -> tuple[int, int]:
    """Return the (top, left) offset of a center crop. It is negative on an axis where `output_size` is larger."""
    top, left = (
        round((image_side - output_side) / 2) if image_side >= output_side else -((output_side - image_side) // 2)
        for image_side, output_side in zip(image_size, output_size, strict=True)
    )
    return top, left


def _load_cropped_image(path: Path, size: ImageSize, crop: CropConfig | None) -> Image.Image:
    image = open_image(path, max(size))
    if crop is None:
        return ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    scaled_size = crop.compute_scaled_size((image.height, image.width), size)
    top, left = compute_center_offset(scaled_size, size)
    canvas = Image.new("RGB", size[::-1], tuple(crop.fill))
    canvas.paste(image.resize(scaled_size[::-1], Image.Resampling[crop.interpolation.upper()]), (-left, -top))
    return canvas


def open_image(path: Path, output_side: int) -> Image.Image:
    """Decode `path` to RGB, applying its EXIF orientation and compositing any transparency onto white.

    A large JPEG is decoded at a reduced resolution, of at least 4 * `output_side` pixels per side.
    """
    try:
        with Image.open(path, formats=_PILLOW_FORMATS) as image_file:
            image_file.draft("RGB", (4 * output_side,) * 2)
            image = ImageOps.exif_transpose(image_file)
            # Pillow decodes a 16-bit PGM file to the 32-bit mode "I", with values up to 65,535.
            is_16_bit = image.mode.startswith("I;16") or (image.mode, image_file.format) == ("I", "PPM")
            if image.mode in ("I", "F") and not is_16_bit:
                raise ValueError("32-bit pixels have no defined range. Save it with 8 or 16 bits, or use an .npz file.")
            if is_16_bit:  # Image.convert would clip 16-bit grayscale instead of rescaling it.
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from error


@dataclass(frozen=True)
class ImageFiles:
    """A lazy uint8 array of shape (len(paths), 3, height, width), which decodes the files that are indexed."""

    paths: tuple[Path, ...]
    size: ImageSize = (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE)
    crop: CropConfig | None = None
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), 3, *self.size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: Any) -> NDArray[np.uint8]:
        with ThreadPoolExecutor(_DECODE_THREAD_COUNT) as pool:  # Pillow releases the GIL while decoding.
            images = list(pool.map(lambda index: _load_cropped_image(self.paths[index], self.size, self.crop), indices))
        return np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2)

    def decode_all(self) -> NDArray[np.uint8]:
        """Decode all files into one array, so that training does not decode them again in each epoch."""
        limits.check_limit("The image directory", "decoded bytes", int(np.prod(self.shape)), limits.MAX_DECODED_BYTES)
        pixels = allocate_temporary_array(self.shape, np.uint8)
        for start in range(0, len(self), _DECODE_BATCH_SIZE):
            stop = min(start + _DECODE_BATCH_SIZE, len(self))
            pixels[start:stop] = self[range(start, stop)]
        return pixels


def _create_no_images_error(directory: Path, file_paths: list[Path]) -> InputError:
    suffixes = sorted({path.suffix.lower() for path in file_paths})
    if audio_suffixes := [suffix for suffix in suffixes if suffix in _AUDIO_SUFFIXES]:
        return InputError(f"{directory} contains audio files ({', '.join(audio_suffixes)}). {AUDIO_HINT}")
    content = f"Its files have the suffixes {format_names(suffixes)}." if suffixes else "It has no files."
    return InputError(
        f"There are no images in {directory}. {content} A data directory must contain {', '.join(_PILLOW_FORMATS)} "
        "images. For a table or for texts, pass one file."
    )


def find_images(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the sorted image paths under `directory`, and a note listing any other files. Hidden files are ignored."""
    file_paths = [
        path
        for entry in sorted(directory.iterdir())
        for path in ([entry] if entry.is_file() else sorted(entry.rglob("*")))
        if path.is_file() and not any(name.startswith((".", "__MACOSX")) for name in path.relative_to(directory).parts)
    ]
    image_paths = [path for path in file_paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if not image_paths:
        raise _create_no_images_error(directory, file_paths)
    limits.check_limit(directory, "images", len(image_paths), limits.MAX_ROW_COUNT)
    skipped_paths = [
        str(path.relative_to(directory)) for path in file_paths if path.suffix.lower() not in IMAGE_SUFFIXES
    ]
    return image_paths, [f"Skipped files that are not images: {format_names(skipped_paths)}."] if skipped_paths else []
