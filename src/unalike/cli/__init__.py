"""The command-line interface, whose commands import their implementations lazily so that `--help` needs no torch."""

import io
import signal
import sys

import typer

from unalike.cli.audit import run_audit
from unalike.cli.compare import run_compare
from unalike.cli.inspect import run_inspect
from unalike.cli.predict import run_embed, run_predict
from unalike.cli.reproduce import run_reproduce
from unalike.cli.shrink import run_export, run_shrink
from unalike.errors import InputError

app = typer.Typer(
    help="Feature diversity for PyTorch: measure and prune redundant units, regularize them, and evaluate the effect.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("inspect")(run_inspect)
app.command("shrink")(run_shrink)
app.command("export")(run_export)
app.command("compare")(run_compare)
app.command("predict")(run_predict)
app.command("embed")(run_embed)
app.command("audit")(run_audit)
app.command("reproduce")(run_reproduce)


def main() -> None:
    """Run the command line. Invalid input prints one line to standard error and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # The default SIGTERM handler skips cleanup, which would leak worker processes and temporary files.
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app()
    except InputError as error:
        sys.exit("Error: " + " ".join(str(error).splitlines()))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
