"""Classify a data argument as a file, a directory or a public dataset, without importing pandas or torch."""

from difflib import get_close_matches
from pathlib import Path

from unalike.data.images import IMAGE_SUFFIXES
from unalike.errors import InputError

SKLEARN_DATASET_NAMES = ("digits", "iris", "wine", "breast-cancer", "diabetes")
TORCHVISION_CLASS_NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_PUBLIC_DATASET_NAMES = (*SKLEARN_DATASET_NAMES, *TORCHVISION_CLASS_NAMES)
OPENML_PREFIX = "openml:"


def is_public_dataset(name: str) -> bool:
    """Return whether `name` denotes a public dataset. A local file or image directory with that name shadows it."""
    return name.startswith(OPENML_PREFIX) or (name in _PUBLIC_DATASET_NAMES and not _contains_data(Path(name)))


def _contains_data(path: Path) -> bool:
    """Return whether `path` is a file or has images in subdirectories, which excludes an output directory."""
    return path.is_file() or any(entry.suffix.lower() in IMAGE_SUFFIXES for entry in path.glob("*/**/*"))


def is_data_source(name: str) -> bool:
    """Return whether `name` denotes a file, a directory or a public dataset, as opposed to a column."""
    return Path(name).exists() or is_public_dataset(name)


def check_paths_exist(*paths: Path | None) -> None:
    """Raise `InputError` if one of `paths` does not exist. Arguments that are not a `Path` are skipped."""
    for path in paths:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"There is no file {path}.{_format_suggestion(path)}")


def _format_suggestion(path: Path) -> str:
    """Return a "Did you mean" sentence with the closest sibling of `path` or public dataset name, or ""."""
    names = [entry.name for entry in path.parent.glob("*")] + list(
        _PUBLIC_DATASET_NAMES if len(path.parts) == 1 else ()
    )
    close_matches = get_close_matches(path.name, names, n=1, cutoff=0.8)
    return f" Did you mean {path.with_name(close_matches[0])}?" if close_matches else ""
