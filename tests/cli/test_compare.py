"""Tests of `unalike compare`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.usefixtures("short_training")
FAST_OPTIONS = ("--methods", "wld-logdet", "--seeds", 2, "--jobs", 1)


def test_digits_comparison_writes_results_and_self_contained_report(cli):
    output = cli("compare", "digits", *FAST_OPTIONS)
    results = json.loads(Path("unalike-results/results.json").read_text())
    assert results["format"] == 1
    assert results["recommended"] in results["methods"]
    assert all(
        len(method["test_scores"]) == 2 and min(method["test_scores"]) > 0.85 for method in results["methods"].values()
    )
    assert results["verdict"]["text"] in output
    html = Path("unalike-results/report.html").read_text()
    assert html.index(results["verdict"]["text"]) < html.index("<img")
    assert set(re.findall(r'(?:src|href)="(\w+):', html)) == {"data"}


def test_image_comparison_replaces_result_only_with_overwrite(cli):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).integers(100, size=(60, 5, 7, 3), dtype=np.uint8) + 100 * np.uint8(
        y[:, None, None, None]
    )
    np.savez("images.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    Path("out").mkdir()
    Path("out/results.json").write_text("earlier")
    with pytest.raises(SystemExit, match="already holds"):
        cli("compare", "images.npz", "--out", "out")
    assert Path("out/results.json").read_text() == "earlier"
    cli("compare", "images.npz", *FAST_OPTIONS, "--out", "out", "--overwrite")
    assert json.loads(Path("out/results.json").read_text())["model"] == "cnn"


def test_column_names_are_escaped_in_terminal_and_html(cli):
    Path("t.csv").write_text("<script>,[/red],label\n" + "".join(f"{i / 3},{i % 4},{i % 2}\n" for i in range(30)))
    assert "[/red]" in cli("compare", "t.csv", "--test", "t.csv", *FAST_OPTIONS)
    html = Path("unalike-results/report.html").read_text()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "30 of the 30 test rows also occur" in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "no file absent.csv"),
        (["t.csv", "--target", "lable"], "Did you mean 'label'"),
        (["t.csv", "--target", "same"], "single class"),
        (["t.csv"], "not finite"),
        (["broken.npz"], "Cannot read broken.npz"),
        (["digits", "--methods", "decof"], "Did you mean 'decov'"),
        (["digits", "--label-noise", "40"], "label-noise"),
        (["digits", "--device", "gpu"], "device 'gpu'"),
        (["digits", "--out", "t.csv/inside"], "Cannot write"),
    ],
)
def test_invalid_input_exits_with_single_line_message(cli, arguments, message):
    Path("t.csv").write_text("x,w,same,label\n1,2,s,a\n3,4,s,b\n")
    if len(arguments) == 1:
        Path("t.csv").write_text("x,label\n1,a\n-inf,b\n")
    Path("broken.npz").write_text("not an archive")
    with pytest.raises(SystemExit, match=message) as exit_info:
        cli("compare", *arguments)
    assert "\n" not in exit_info.value.code


@pytest.mark.parametrize(("statement", "heavy_module"), [("import unalike.cli", "torch"), ("unalike.attach", "pandas")])
def test_imports_are_lazy(statement, heavy_module):
    program = f"import sys, unalike; {statement}; sys.exit({heavy_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_sheet_and_column_options_are_applied(cli):
    table = pd.DataFrame({"x": np.sin(range(60)), "zone": np.arange(60) % 7, "label": np.arange(60) % 2})
    with pd.ExcelWriter("book.xlsx") as writer:
        pd.concat([table, table]).to_excel(writer, sheet_name="all", index=False)
        table.to_excel(writer, sheet_name="some", index=False)
    table[:20].to_csv("test.csv", index=False)
    cli("compare", "book.xlsx", "--test", "test.csv", "--sheet", "some", "--column", "zone=category", *FAST_OPTIONS)
    data_summary = json.loads(Path("unalike-results/results.json").read_text())["data"]
    assert (data_summary["rows"], data_summary["columns"]) == (80, {"x": "number", "zone": "category"})
