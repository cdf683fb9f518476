"""Lock a job's output directory before the job runs, and publish its result atomically."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from unalike.errors import InputError
from unalike.jobs.files import FileContent, translate_write_errors
from unalike.jobs.input_protection import InputOverwriteError, resolve_input_paths, validate_output_path
from unalike.jobs.transactions import (
    filter_contained_files,
    has_interrupted_write,
    recover_interrupted_write,
    replace_files_atomically,
)

RESULTS_FILE_NAME = "results.json"
REPORT_FILE_NAME = "report.html"
#: This subdirectory contains one journal for each job that has not yet published its result.
JOURNAL_DIRECTORY_NAME = "unalike-runs"
_LOCK_FILE_NAME = ".unalike-lock"
_RESULT_FILE_NAMES = (RESULTS_FILE_NAME, REPORT_FILE_NAME, "model.json", "model.safetensors")
_CHECKPOINT_FILE_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_MODEL_WRITING_COMMANDS = ("shrink", "compare")
DirectoryPath = str | PathLike[str]


class DirectoryInUseError(InputError):
    """The directory is locked by another job, or already contains a result."""


@dataclass
class OutputDirectory:
    """A directory that `lock_output_directory` has locked for one job."""

    path: Path
    command: str
    overwrite: bool
    #: The resolved files and directories that the job reads, which `publish` never replaces.
    input_paths: tuple[Path, ...] = ()
    #: The journals that this job has opened. Other jobs' journals in the directory are never deleted.
    journal_directories: list[Path] = field(default_factory=list)

    def __fspath__(self) -> str:
        return str(self.path)

    def publish(
        self,
        files: Mapping[str, FileContent],
        results: dict[str, Any] | None = None,
        verify_directory: Callable[[Path], None] | None = None,
    ) -> None:
        """Write `files`, and `results` as results.json, in one transaction. Then delete this job's journals.

        `verify_directory` receives the directory of the staged files, and aborts the transaction by raising.
        """
        if results is not None:
            content = results | {"command": self.command, "files": list(files)}
            results_json = json.dumps(content, indent=1, allow_nan=False, ensure_ascii=False) + "\n"
            files = {**files, RESULTS_FILE_NAME: results_json}
        with translate_write_errors(self.path):
            previous_names = self._list_previous_files()
            validate_output_path(self.path, self.input_paths, [*files, *previous_names])
            if not self.overwrite:
                _reject_existing_files(self.path, *files)
            replace_files_atomically(self.path, files, previous_names, verify_directory)
        for journal_directory in self.journal_directories:
            shutil.rmtree(journal_directory, ignore_errors=True)

    def _list_previous_files(self) -> list[str]:
        """Return the file names of a previous result of the same command. Other commands' files are excluded."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # results.json is absent or lists no files.
            previous_results = json.loads((self.path / RESULTS_FILE_NAME).read_bytes())
            if previous_results["command"] == self.command:
                return filter_contained_files(self.path, previous_results["files"])
        return []


def _reject_existing_files(directory: Path, *names: str) -> None:
    for name in names:
        if (directory / name).exists():
            raise DirectoryInUseError(f"{directory} already holds {name}. Name another --out, or add --overwrite.")


def _reject_foreign_checkpoint(directory: Path) -> None:
    """Raise if `directory` has weights that unalike did not write. They may be the source of a model in memory."""
    for name in _CHECKPOINT_FILE_NAMES:
        if (directory / name).exists() and not (directory / "model.json").exists():
            raise InputOverwriteError(
                f"{directory} already holds {name}, a checkpoint that unalike did not write and never overwrites. "
                "Name another output directory (--out)."
            )


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _remove_lock_file(path: Path) -> None:
    # The file is unlinked while locked, so that filelock detects a stale lock in a job that has just opened it.
    with suppress(OSError):  # Windows cannot unlink an open file. There filelock removes it on release.
        path.unlink()


@contextmanager
def _lock_directory(
    directory: Path, command: str, overwrite: bool, input_paths: tuple[Path, ...]
) -> Iterator[OutputDirectory]:
    protected_names = () if overwrite else _RESULT_FILE_NAMES
    with ExitStack() as exit_stack:
        with translate_write_errors(directory):
            validate_output_path(directory, input_paths, _RESULT_FILE_NAMES)
            if command in _MODEL_WRITING_COMMANDS and not has_interrupted_write(directory):
                _reject_foreign_checkpoint(directory)
            _reject_existing_files(directory, *protected_names)
            for path in (*reversed(directory.parents), directory):
                if not path.exists():
                    exit_stack.callback(_remove_if_empty, path)
            directory.mkdir(parents=True, exist_ok=True)
            try:
                exit_stack.enter_context(FileLock(directory / _LOCK_FILE_NAME, timeout=0))
            except Timeout:
                message = f"Another unalike job is writing to {directory}. Wait, or name another --out."
                raise DirectoryInUseError(message) from None
            exit_stack.callback(_remove_lock_file, directory / _LOCK_FILE_NAME)
            exit_stack.callback(_remove_if_empty, directory / JOURNAL_DIRECTORY_NAME)
            recover_interrupted_write(directory)
            # Another job may have published its result between the first check and the lock.
            _reject_existing_files(directory, *protected_names)
        yield OutputDirectory(directory, command, overwrite, input_paths)


@contextmanager
def lock_output_directory(
    directory: DirectoryPath | None,
    command: str,
    *,
    default_name: str = "unalike",
    overwrite: bool = False,
    inputs: Iterable[object] = (),
) -> Iterator[OutputDirectory]:
    """Lock a directory within the block.

    The lock is released if the process dies. A newly created directory that is still empty on exit is removed.

    Args:
        directory: A path, or an `OutputDirectory` that the caller has already locked. None selects the first unused
            directory among `default_name`, `default_name-2`, and so on.
        command: The name of the job's command, such as "compare".
        default_name: The directory name to use if `directory` is None.
        overwrite: Whether to allow replacing a previous result in `directory`, or in `default_name`.
        inputs: The files and directories that the job reads, which are never replaced, whatever `overwrite` is. Values
            that are not existing paths are ignored.
    """
    input_paths = resolve_input_paths(inputs)
    if isinstance(directory, OutputDirectory):
        yield directory
        return
    with ExitStack() as exit_stack:
        if directory is not None:
            yield exit_stack.enter_context(_lock_directory(Path(directory), command, overwrite, input_paths))
            return
        for attempt in count(1):
            path = Path(default_name if attempt == 1 else f"{default_name}-{attempt}")
            with suppress(DirectoryInUseError, InputOverwriteError):
                output_directory = exit_stack.enter_context(
                    _lock_directory(path, command, overwrite and attempt == 1, input_paths)
                )
                break
        yield output_directory


def create_writable_directory(directory: Path) -> None:
    """Create `directory` and verify that it is writable, so that a job fails before its computation starts."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()


def serialize_table(table: pd.DataFrame) -> dict[str, Any]:
    """Return the rows of `table` as JSON-compatible dictionaries keyed by its index, with None for NaN."""
    return json.loads(table.to_json(orient="index", double_precision=15))
