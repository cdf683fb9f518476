"""Time imports and commands in new processes: python benchmarks/startup.py"""

import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import quantiles

from measure import format_quartiles, print_header, print_row

TIMING_TEMPLATE = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
STATEMENTS_AFTER_TORCH_IMPORT = {
    "`import unalike` with `attach` and the penalties, beyond torch": "import unalike; unalike.attach",
    "A first `wld_logdet`, once cached": "import unalike; unalike.functional.wld_logdet(torch.rand(64, 512))",
}
SAVED_MODEL_DIRECTORY = Path(__file__).parents[1] / "tests/serialization/format_1"


def time_python_process(*arguments, expected_status=0):
    """Return the formatted quartiles of five runs of Python with `arguments`."""
    durations = []
    for _ in range(5):
        start = time.perf_counter()
        process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        durations.append(time.perf_counter() - start)
        if process.returncode != expected_status:
            sys.exit(process.stderr)
    return format_quartiles(quantiles(durations, method="inclusive"))


def main():
    print_header("", "Seconds")
    for name, code in STATEMENTS_AFTER_TORCH_IMPORT.items():
        durations = [
            float(subprocess.check_output([sys.executable, "-c", TIMING_TEMPLATE.format(code)])) for _ in range(4)
        ]
        print_row(name, format_quartiles(quantiles(durations[1:], method="inclusive")))
    print_row("`unalike --help`", time_python_process("-m", "unalike", "--help"))
    print_row(
        "`unalike compare` rejecting a mistyped path",
        time_python_process("-m", "unalike", "compare", "digts", expected_status=1),
    )
    print_row("Python with `import torch`", time_python_process("-c", "import torch"))
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "rows.csv"), Path(directory, "out.csv")
        header, *lines = (SAVED_MODEL_DIRECTORY / "rows.csv").read_text().splitlines()
        input_path.write_text("\n".join([header, *islice(cycle(lines), 500)]))
        print_row(
            "`unalike predict`, 500 rows",
            time_python_process(
                "-m", "unalike", "predict", SAVED_MODEL_DIRECTORY, input_path, "--out", output_path, "--overwrite"
            ),
        )


if __name__ == "__main__":
    main()
