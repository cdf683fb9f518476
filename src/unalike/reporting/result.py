"""The base class of every job's result."""

from abc import ABC, abstractmethod
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from unalike.jobs.files import write_atomically
from unalike.jobs.output_directories import REPORT_FILE_NAME, lock_output_directory

_FLOAT_FORMAT = "{:.4g}".format


class JobResult(ABC):
    """A result that can be printed, displayed in a notebook, rendered as HTML and saved to a directory."""

    #: The command that results.json records. Saving replaces only files that the same command wrote.
    command_name: ClassVar[str]
    #: The separator between the printed paragraphs and tables.
    _paragraph_separator: ClassVar[str] = "\n\n"

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the measurements as JSON-compatible values."""

    @abstractmethod
    def format_summary(self) -> list[str]:
        """Return the paragraphs that `print` shows."""

    def get_summary_tables(self) -> list[pd.DataFrame]:
        """Return the tables that `print` shows after the paragraphs."""
        return []

    @abstractmethod
    def render_html(self) -> str:
        """Return the report as a self-contained HTML page."""

    def serialize_results(self) -> dict[str, Any]:
        """Return the content of results.json."""
        return self.to_dict()

    def serialize_files(self) -> dict[str, str | bytes]:
        """Return the content of each file that `save` writes in addition to results.json, keyed by file name."""
        return {REPORT_FILE_NAME: self.render_html()}

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """Return the report as a self-contained HTML page.

        Args:
            path: A file to which the page is also written.
        """
        html = self.render_html()
        if path is not None:
            write_atomically(Path(path), html)
        return html

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Write report.html, results.json and the model, if there is one, to a directory in one transaction.

        Args:
            folder: The output directory. It is created if it does not exist.
            overwrite: Whether to replace a result that the directory already contains.
        """
        with lock_output_directory(folder, self.command_name, overwrite=overwrite) as output_directory:
            output_directory.publish(self.serialize_files(), self.serialize_results())

    def __repr__(self) -> str:
        tables = [table.to_string(float_format=_FLOAT_FORMAT) for table in self.get_summary_tables()]
        return self._paragraph_separator.join([*self.format_summary(), *tables])

    def _repr_html_(self) -> str:
        paragraphs = [f"<p>{escape(paragraph)}</p>" for paragraph in self.format_summary()]
        tables = [table.to_html(float_format=_FLOAT_FORMAT) for table in self.get_summary_tables()]
        return "".join([*paragraphs, *tables])
