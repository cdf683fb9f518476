"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from unalike.errors import InputError

#: The content of a file, or the path of a file to copy.
FileContent = str | bytes | Path


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block, such as a full disk, to an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror or error}.") from error


def write_new_file(path: Path, content: FileContent, replaced_path: Path) -> None:
    """Create `path` and sync `content` to disk. The file gets the mode of `replaced_path`, if that exists."""
    with path.open("xb") as file:
        if replaced_path.exists():  # The mode is set before the write because the content may be private.
            shutil.copymode(replaced_path, path)
        if isinstance(content, Path):
            with content.open("rb") as source_file:
                shutil.copyfileobj(source_file, file)
        else:
            file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically. An existing file keeps its mode, and a symbolic link is preserved."""
    with translate_write_errors(path):
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            return
        resolved_path = path.resolve()
        temporary_path = resolved_path.with_name(f".unalike-{uuid4().hex}.partial")
        try:
            write_new_file(temporary_path, content, resolved_path)
            temporary_path.replace(resolved_path)
        finally:
            temporary_path.unlink(missing_ok=True)
