"""Print text, tables and progress bars to the terminal, without interpreting user data as markup."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table


def _replace_unprintable_characters(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def print_line(text: str = "", style: str | None = None) -> None:
    """Print `text` in the rich `style`, with unprintable characters replaced by "?"."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(_replace_unprintable_characters(text), style=style)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` as a table, with the first row as the header."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(_replace_unprintable_characters, row))
    Console(markup=False, highlight=False, emoji=False).print(table)


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that accepts the finished and total run counts. The bar appears on its first call."""
    progress = Progress(label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=Console(stderr=True))
    task_id = progress.add_task(label)

    def update_progress(finished_count: int, total_count: int) -> None:
        progress.update(task_id, completed=finished_count, total=total_count)
        progress.start()

    try:
        yield update_progress
    finally:
        if progress.live.is_started:
            progress.stop()
