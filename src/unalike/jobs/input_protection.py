"""Reject an output path that would overwrite one of a job's inputs."""

from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path

from unalike.errors import InputError


class InputOverwriteError(InputError):
    """The output path is an input of the job. `overwrite` does not permit this."""


def resolve_input_paths(inputs: Iterable[object]) -> tuple[Path, ...]:
    """Return the absolute paths of those `inputs` that exist. Names, arrays and None are ignored."""
    paths = []
    for value in inputs:
        with suppress(OSError):  # A name that is not a path can exceed the file system's length limit.
            if isinstance(value, str | PathLike) and value and Path(value).exists():
                paths.append(Path(value).resolve())
    return tuple(paths)


def _is_same_file(first_path: Path, second_path: Path) -> bool:
    """Return whether both paths exist and are one file, even through links or on a case-insensitive file system."""
    try:
        return first_path.samefile(second_path)
    except OSError:
        return False


def _is_within(path: Path, directory: Path) -> bool:
    return any(_is_same_file(ancestor, directory) for ancestor in (path, *path.parents))


def _list_link_targets(directory: Path) -> list[Path]:
    """Return the targets of the symbolic links directly in `directory`, or an empty list if it is a file."""
    try:
        return [path.resolve() for path in directory.iterdir() if path.is_symlink()]
    except OSError:
        return []


def validate_output_path(output_path: Path, inputs: Iterable[object], file_names: Iterable[str] = ()) -> None:
    """Raise `InputOverwriteError` if writing to `output_path` would replace any part of `inputs`.

    Args:
        output_path: The output file or directory. It may be a subdirectory of an input directory.
        inputs: The files and directories that the job reads. Values that are not existing paths are ignored.
        file_names: The relative paths that the job writes or deletes in the directory `output_path`.
    """
    resolved_output = output_path.resolve()
    # The last component is not resolved, because a transaction replaces a symbolic link and not its target.
    written_paths = [(resolved_output / name).parent.resolve() / Path(name).name for name in file_names]
    replaced_paths = [path for path in written_paths if path.exists() and not path.is_symlink()]
    for input_path in resolve_input_paths(inputs):
        for protected_path in (input_path, *_list_link_targets(input_path)):
            is_replaced = not _is_within(resolved_output, protected_path) and any(
                _is_within(path, protected_path) for path in replaced_paths
            )
            if is_replaced or _is_same_file(resolved_output, protected_path):
                raise InputOverwriteError(
                    f"Writing to {output_path} would overwrite the input {input_path}. Name another --out."
                )
