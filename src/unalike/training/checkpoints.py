"""Save the training state to disk, so that an interrupted run can resume."""

import time
from collections.abc import Callable, Mapping
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from unalike.errors import InputError, format_names
from unalike.jobs.files import write_atomically
from unalike.seeding import get_rng_states, set_rng_states

_SAVE_INTERVAL_SECONDS = 120
# These keys are a stored format. With them, an outdated checkpoint is rejected with the names of its mismatches.
_FILE_KEYS = {"identity", "changing", "random", "state"}


def _find_mismatched_names(left: Mapping[str, str], right: Mapping[str, str]) -> list[str]:
    return [name for name in {**left, **right} if left.get(name) != right.get(name)]


class Checkpoint:
    """The checkpoint file of one training run.

    Args:
        path: The path of the file.
        compute_fingerprints: Returns a fingerprint of each dependency of the run, by name. Those that change during
            training, such as a counter or a running mean, are treated as state and need not match on resumption.
    """

    def __init__(self, path: str | PathLike[str], compute_fingerprints: Callable[[], dict[str, str]]) -> None:
        self.path, self._last_save_time = Path(path), time.monotonic()
        self._compute_fingerprints, self._initial_fingerprints = compute_fingerprints, compute_fingerprints()
        self._mutable_names: set[str] = set()
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def load(self) -> dict[str, Any] | None:
        """Return the saved state and restore the random number generators, or return None if there is no file."""
        if not self.path.exists():
            return None
        format_message = f"{self.path} is not a checkpoint that this version of unalike can read. Name another file."
        try:
            contents = torch.load(self.path, "cpu", weights_only=True)
        except Exception as error:  # Unpickling errors have no common base class.
            raise InputError(format_message) from error
        if not isinstance(contents, dict) or contents.keys() != _FILE_KEYS:
            raise InputError(format_message)
        self._mutable_names = set(contents["changing"])
        mismatched_names = _find_mismatched_names(contents["identity"], self._initial_fingerprints)
        if conflicting_names := [name for name in mismatched_names if name not in self._mutable_names]:
            raise InputError(
                f"{self.path} contains no checkpoint of this data and these settings: "
                f"it differs in {format_names(conflicting_names)}. Name another file."
            )
        set_rng_states(contents["random"])
        return contents["state"]

    def should_save(self, is_last_epoch: bool) -> bool:
        """Return whether a save is due. A run that finishes within the first save interval never writes a file."""
        elapsed_seconds = time.monotonic() - self._last_save_time
        return elapsed_seconds > _SAVE_INTERVAL_SECONDS or (is_last_epoch and self.path.exists())

    def save(self, state: dict[str, Any]) -> None:
        """Write `state`, the fingerprints and the random number generator states atomically."""
        self._mutable_names.update(_find_mismatched_names(self._initial_fingerprints, self._compute_fingerprints()))
        contents = {
            "identity": self._initial_fingerprints,
            "changing": sorted(self._mutable_names),
            "random": get_rng_states(),
            "state": state,
        }
        buffer = BytesIO()
        torch.save(contents, buffer)
        write_atomically(self.path, buffer.getvalue())
        self._last_save_time = time.monotonic()
