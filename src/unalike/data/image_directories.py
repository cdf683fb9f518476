"""Load image datasets that have one subdirectory per class."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from unalike.data.dataset import DataRequest, RawDataset
from unalike.data.images import ImageFiles, find_images
from unalike.errors import InputError, format_names

_TRAIN_DIRECTORY_NAMES = ("train", "training")
_TEST_DIRECTORY_NAMES = ("test", "testing", "val", "valid", "validation")


def get_class_names(root: Path, image_paths: Sequence[Path]) -> list[str | None]:
    """Return the class directory of each of `image_paths` under `root`, or None for an image outside one.

    Split directories such as `train` and `test` are not classes, unless `root` also has an ordinary class directory
    and they contain their images directly.
    """
    split_names = (*_TRAIN_DIRECTORY_NAMES, *_TEST_DIRECTORY_NAMES)
    directories_by_image = [path.relative_to(root).parts[:-1] for path in image_paths]
    directory_chains = set(filter(None, directories_by_image))
    is_split = all(names[0].lower() in split_names for names in directory_chains) or any(
        names[0].lower() in split_names and len(names) > 1 for names in directory_chains
    )
    if is_split:
        directories_by_image = [
            names[1:] if names and names[0].lower() in split_names else () for names in directories_by_image
        ]
    return [names[0] if names else None for names in directories_by_image]


def load_image_directory(request: DataRequest) -> RawDataset:
    """Load the class subdirectories of `request.data`, or those of its `train` and `test` or `val` subdirectories."""
    if request.target is not None or request.annotations or request.column_kinds:
        raise InputError(
            f"The image directory {request.data} has no columns, so options that name a column do not apply. "
            "Its subdirectories are the classes."
        )
    root = Path(request.data)
    subdirectories = {entry.name.lower(): entry for entry in root.iterdir() if entry.is_dir()}
    train_directory, test_directory = (
        next((subdirectories[name] for name in names if name in subdirectories), None)
        for names in (_TRAIN_DIRECTORY_NAMES, _TEST_DIRECTORY_NAMES)
    )
    # A class can also be named "train", but its directory then has no subdirectories.
    is_split = train_directory is not None and any(entry.is_dir() for entry in train_directory.iterdir())
    split_directories = [train_directory, request.test or test_directory] if is_split else [root, request.test]
    paths_by_split: list[list[Path]] = []
    labels, notes = [], []
    if is_split and (
        unused_names := [name for name, entry in subdirectories.items() if entry not in split_directories]
    ):
        notes.append(f"Skipped directories outside the training and test splits: {format_names(unused_names)}.")
    for directory in filter(None, split_directories):
        image_paths, split_notes = find_images(directory)
        if unlabeled_names := [path.name for path in image_paths if path.parent == directory]:
            if len(unlabeled_names) == len(image_paths):
                raise InputError(f"The images of {directory} must be in one subdirectory per class.")
            split_notes.append(f"Skipped images outside the class subdirectories: {format_names(unlabeled_names)}.")
        paths_by_split.append([path for path in image_paths if path.parent != directory])
        labels += [path.relative_to(directory).parts[0] for path in paths_by_split[-1]]
        notes += split_notes
    files = ImageFiles(tuple(path for split_paths in paths_by_split for path in split_paths))
    return RawDataset(files, pd.Series(labels), len(files) - len(paths_by_split[0]), notes=notes)
