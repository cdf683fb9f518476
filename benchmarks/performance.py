"""Write every table of docs/results/performance.md: python -m benchmarks.performance IMAGE_DIRECTORY

Each section comes from a script in this directory, which prints its table when run by itself.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measure import describe_machine
from benchmarks.pages import DOCS_DIRECTORY, replace_section

PAGE_PATH = DOCS_DIRECTORY / "results/performance.md"


def write_section(section, content):
    print(content, flush=True)
    PAGE_PATH.write_text(
        replace_section(PAGE_PATH.read_text(encoding="utf-8"), section, content.strip()), encoding="utf-8"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory of at least 256 photographs")
    image_directory, start = parser.parse_args().images, time.monotonic()
    write_section("run", "The last run did not finish, so the tables may come from two.")
    for section in ("calls", "linear_algebra", "startup", "training", "penalties", "scaling", "systems"):
        # Separate processes keep one script's threads, hooks and memory from affecting another.
        command = [
            sys.executable,
            Path(__file__).with_name(f"{section}.py"),
            *([image_directory] if section == "calls" else []),
        ]
        write_section(section, subprocess.check_output(command, text=True))
    write_section(
        "run", f"The tables come from one run of {(time.monotonic() - start) / 60:.0f} minutes: {describe_machine()}."
    )


if __name__ == "__main__":
    main()
