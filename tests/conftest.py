import os
from pathlib import Path

# The tests use small tensors, so the cores are reserved for pytest's workers. Subprocesses inherit this setting.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)
if worker_id := os.environ.get("PYTEST_XDIST_WORKER"):
    # numba's cache has no lock, so two workers that compile a kernel for different types could write the same file.
    os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / f"numba-{worker_id}")

# Each worker loads torch and the trainers, which takes over a gigabyte.
MAX_WORKER_COUNT = 4


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Use one worker per core for the full suite. Paths given as arguments run in this process, which starts faster."""
    return 0 if config.args_source is pytest.Config.ArgsSource.ARGS else min(os.cpu_count(), MAX_WORKER_COUNT)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


# CUDA variants are not collected without a GPU, so that a skipped test always has another cause.
@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def short_training(monkeypatch):
    """Limit each run to two epochs, for tests of the protocol that do not depend on the scores."""
    from unalike.comparison import protocol
    from unalike.training.schedule import Schedule

    monkeypatch.setattr(protocol, "create_default_schedule", lambda *_: Schedule(2, 32))


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs the CLI in a temporary directory and returns its output, or raises SystemExit."""
    from unalike.cli import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["unalike", *map(str, arguments)])
        try:
            main()
        except SystemExit as exit_error:
            if exit_error.code:
                raise
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run_command
