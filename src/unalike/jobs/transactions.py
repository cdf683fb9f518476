"""Replace several files of a directory in one transaction.

The directory may also contain the user's files, so it cannot be replaced by a rename. All new files are written to a
staging directory, then the old files are moved out, and then the new ones are moved in. The directory therefore never
contains both old and new files.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from unalike.jobs.files import FileContent, write_atomically, write_new_file

_STAGING_DIRECTORY_NAME = ".unalike-swap"
# This file lists the new files. The transaction is uncommitted for as long as it exists.
_MANIFEST_FILE_NAME = "pending.json"


def _move_file(name: str, source_directory: Path, target_directory: Path) -> None:
    """Move the file with the relative path `name`. Its new parents are created, and empty parents are removed."""
    (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        (source_directory / name).replace(target_directory / name)
    finally:
        for directory in (source_directory, target_directory):
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (directory / parent).rmdir()


def replace_files_atomically(
    directory: Path,
    files: Mapping[str, FileContent],
    outdated_names: Iterable[str],
    verify_directory: Callable[[Path], None] | None = None,
) -> None:
    """Write `files` to `directory` and delete `outdated_names`. The last file is removed first and written last.

    Args:
        directory: The destination.
        files: The content of each file, keyed by its relative path.
        outdated_names: The relative paths of the files to delete.
        verify_directory: A function that receives the directory of the staged files. If it raises, nothing is replaced.
    """
    staging_directory = directory / _STAGING_DIRECTORY_NAME
    new_directory, old_directory = staging_directory / "new", staging_directory / "old"
    try:
        new_directory.mkdir(parents=True)
        old_directory.mkdir()
        for name, content in files.items():
            (new_directory / name).parent.mkdir(parents=True, exist_ok=True)
            write_new_file(new_directory / name, content, directory / name)
        if verify_directory is not None:
            verify_directory(new_directory)
        write_atomically(staging_directory / _MANIFEST_FILE_NAME, json.dumps(list(files)))
        for name in [*reversed(list(files)), *outdated_names]:
            if (directory / name).is_file():
                _move_file(name, directory, old_directory)
        for name in files:
            _move_file(name, new_directory, directory)
        (staging_directory / _MANIFEST_FILE_NAME).unlink()
    finally:
        recover_interrupted_write(directory)


def filter_contained_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return those `names` that are files inside `directory`. Names that were read from a file may point outside it."""
    resolved_directory = directory.resolve()
    return [
        name
        for name in names
        if (directory / name).is_file() and (directory / name).parent.resolve().is_relative_to(resolved_directory)
    ]


def has_interrupted_write(directory: Path) -> bool:
    """Return whether `directory` has an uncommitted transaction."""
    return (directory / _STAGING_DIRECTORY_NAME / _MANIFEST_FILE_NAME).exists()


def recover_interrupted_write(directory: Path) -> None:
    """Roll back an uncommitted transaction in `directory` and delete the staging directory. This is idempotent."""
    staging_directory = directory / _STAGING_DIRECTORY_NAME
    manifest_path = staging_directory / _MANIFEST_FILE_NAME
    if has_interrupted_write(directory):
        new_directory, old_directory = staging_directory / "new", staging_directory / "old"
        for name in filter_contained_files(directory, json.loads(manifest_path.read_bytes())):
            if not (new_directory / name).exists():
                _move_file(name, directory, new_directory)
        for path in [path for path in old_directory.rglob("*") if path.is_symlink() or path.is_file()]:
            _move_file(str(path.relative_to(old_directory)), old_directory, directory)
        manifest_path.unlink()
    shutil.rmtree(staging_directory, ignore_errors=True)
