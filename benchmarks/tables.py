"""Run `compare`, `predict` and `embed` with their defaults on every table in a directory.

    python benchmarks/tables.py TABLE_DIRECTORY OUTPUT_DIRECTORY

A table is NAME.csv.gz, or NAME_train.csv.gz with NAME_test.csv.gz. Finished comparisons are reused.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from measure import print_header, print_row


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "unalike", *map(str, arguments)], check=True, stdout=sys.stderr)


def main(table_directory, output_directory):
    print_header("Table", "Verdict", "Recommended", "Its score", "Linear", "Boosting", "Minutes")
    for path in sorted(path for path in table_directory.glob("*.csv.gz") if "_test" not in path.name):
        name = path.name.removesuffix(".csv.gz").removesuffix("_train")
        test_path = path.with_name(path.name.replace("_train", "_test")) if "_train" in path.name else None
        run_directory, minutes = output_directory / name, ""
        if not (run_directory / "results.json").exists():
            start = time.perf_counter()
            run_command("compare", path, *(["--test", test_path] if test_path else []), "--out", run_directory)
            minutes = f"{(time.perf_counter() - start) / 60:.1f}"
        for command in ("predict", "embed"):
            run_command(
                command, run_directory, test_path or path, "--out", run_directory / f"{command}.parquet", "--overwrite"
            )
        results = json.loads((run_directory / "results.json").read_text())
        recommended_score = 100 * np.mean(results["methods"][results["recommended"]]["test_scores"])
        reference_scores = (f"{100 * model['test_score']:.2f}" for model in results["references"].values())
        print_row(
            name,
            results["verdict"]["outcome"],
            results["recommended"],
            f"{recommended_score:.2f}",
            *reference_scores,
            minutes,
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
