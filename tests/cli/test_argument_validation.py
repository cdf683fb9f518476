"""Argument validation that runs before torch is imported."""

import subprocess
import sys
from pathlib import Path

import pytest

from unalike.cli import argument_validation
from unalike.comparison.methods import resolve_method_names
from unalike.penalties import PENALTIES
from unalike.reproductions.catalog import EXPERIMENTS
from unalike.training import metric_names, metrics

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "serialization/format_1"
MODULE_LISTING_SCRIPT = """
import sys
from unalike.cli import main
try:
    main()
except SystemExit as exit_error:
    print(exit_error.code)
print(*sys.modules)
"""


def run_cli_in_subprocess(working_directory, *arguments):
    """Run the CLI in a subprocess, and return its exit message and the names of the modules that it imported."""
    command = [sys.executable, "-c", MODULE_LISTING_SCRIPT, *map(str, arguments)]
    *_, message, module_names = subprocess.check_output(command, cwd=working_directory, text=True).splitlines()
    return message, set(module_names.split())


def test_duplicated_names_match_the_registries():
    assert tuple(PENALTIES) == argument_validation.PENALTY_NAMES
    assert tuple(metrics.METRICS) == metric_names.METRIC_NAMES
    assert tuple(EXPERIMENTS) == argument_validation.EXPERIMENT_NAMES
    assert tuple(resolve_method_names(list(PENALTIES), is_regression=False)) == argument_validation.METHOD_NAMES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "digts"], "Did you mean digits?"),
        (["compare", "--methods", "decv"], "Did you mean 'decov'?"),
        (["compare", "--metric", "acuracy"], "Did you mean 'accuracy'"),
        (["audit", "patiens.csv"], "Did you mean patients.csv?"),
        (["audit", "patients.csv", "--penalty", "ldn"], "Did you mean 'ldm'?"),
        (["predict", "nowhere", "patients.csv", "--out", "out.csv"], "no saved model in nowhere"),
        (["shrink", "resnet18", "nowhere"], "no file nowhere"),
        (["inspect", "resnet18", "nowhere"], "no file nowhere"),
        (["reproduce", "overhed"], "Did you mean 'overhead'?"),
    ],
)
def test_typo_is_rejected_before_torch_is_imported(arguments, message, tmp_path):
    (tmp_path / "patients.csv").touch()
    exit_message, module_names = run_cli_in_subprocess(tmp_path, *arguments)
    assert message in exit_message
    assert not module_names & {"torch", "pandas"}


def test_predict_imports_no_training_dependencies(tmp_path):
    _, module_names = run_cli_in_subprocess(
        tmp_path, "predict", FORMAT_1_DIRECTORY, FORMAT_1_DIRECTORY / "rows.csv", "--out", "out.csv"
    )
    assert (tmp_path / "out.csv").exists()
    assert not module_names & {"torch._dynamo", "scipy.stats", "sklearn", "numba", "matplotlib"}
