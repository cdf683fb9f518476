"""The progress of the compression pipeline: a bar in a terminal, and plain lines in a pipe or a log file."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from threading import Event, Thread
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

#: A function that accepts a description of the current task, its completed step count and its total step count.
ProgressCallback = Callable[[str, int, int], None]

# A run that ends before the first line is due prints nothing.
_FIRST_LINE_SECONDS, _LINE_INTERVAL_SECONDS = 5.0, 10.0
_INITIAL_DESCRIPTION = "Reading"


@contextmanager
def _show_bar(console: Console) -> Iterator[ProgressCallback]:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task_id = bar.add_task(_INITIAL_DESCRIPTION, total=None)

        def update_bar(description: str, completed_count: int, total_count: int) -> None:
            bar.update(task_id, description=description, completed=completed_count, total=total_count)

        yield update_bar


@contextmanager
def _print_lines() -> Iterator[ProgressCallback]:
    """Print the current task periodically from a thread, so that lines also appear during one long step."""
    status, start_time, finished_event = _INITIAL_DESCRIPTION, monotonic(), Event()

    def update_status(description: str, completed_count: int, total_count: int) -> None:
        nonlocal status
        status = f"{description} {completed_count}/{total_count}" if total_count > 1 else description

    def print_until_finished() -> None:
        timeout = _FIRST_LINE_SECONDS
        with suppress(OSError, ValueError):  # A closed pipe or file ends the lines, but not the compression.
            while not finished_event.wait(timeout):
                print(f"[{timedelta(seconds=round(monotonic() - start_time))}] {status}", file=sys.stderr, flush=True)
                timeout = _LINE_INTERVAL_SECONDS

    thread = Thread(target=print_until_finished, name="unalike-progress", daemon=True)
    thread.start()
    try:
        yield update_status
    finally:
        finished_event.set()
        thread.join()


def show_progress(is_enabled: bool) -> AbstractContextManager[ProgressCallback]:
    """Return a context that yields a callback, which reports progress on standard error if `is_enabled`."""
    if not is_enabled:
        return nullcontext(lambda *_: None)
    console = Console(stderr=True)
    return _show_bar(console) if console.is_terminal or console.is_jupyter else _print_lines()
