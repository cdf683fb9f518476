"""Tests that interrupted, parallel and distributed jobs give the same results as an uninterrupted serial job."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster

import unalike
from unalike.comparison import methods

COMMAND = ("compare", "data.npz", "--methods", "wld-direct", "--seeds", "2")


def save_data(seed=0):
    x = np.random.default_rng(seed).normal(size=(80, 3))
    y = 1 * (x[:, 0] > 0)
    np.savez("data.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])


def read_output_files(output_directory):
    return [Path(output_directory, name).read_bytes() for name in ("results.json", "model.json", "model.safetensors")]


def count_cached_runs():
    return len(list(Path("killed").rglob("*.npz")))


def test_resumed_parallel_and_dask_jobs_match_serial_job(cli, monkeypatch):
    save_data()
    cli(*COMMAND, "--jobs", 1, "--out", "serial")
    # The remaining jobs in this process use memory-mapped inputs.
    monkeypatch.setattr("unalike.data.memory_maps._MIN_MEMORY_MAP_BYTES", 0)

    for kill_threshold in sorted(random.Random(0).sample(range(1, 30), 2)):
        with subprocess.Popen([sys.executable, "-m", "unalike", *COMMAND, "--jobs", "1", "--out", "killed"]) as process:
            while count_cached_runs() < kill_threshold and process.poll() is None:
                time.sleep(0.005)
            process.kill()
    assert count_cached_runs() >= kill_threshold
    cli(*COMMAND, "--jobs", 2, "--out", "killed")
    assert read_output_files("killed") == read_output_files("serial")

    with LocalCluster(host="127.0.0.1", n_workers=1, threads_per_worker=2, dashboard_address=None) as cluster:
        cli(*COMMAND, "--dask", cluster.scheduler_address, "--out", "cluster")
        assert cluster.scheduler.n_tasks > 0
    assert read_output_files("cluster") == read_output_files("serial")


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize(
    ("seed", "extra_options", "should_resume"), [(0, (), True), (1, (), False), (0, ("--metric", "auc"), False)]
)
def test_job_resumes_only_with_same_data_and_options(cli, monkeypatch, seed, extra_options, should_resume):
    save_data()
    with monkeypatch.context() as patch:
        patch.setattr("unalike.comparison.result.serialize_comparison", lambda _: sys.exit("killed"))
        with pytest.raises(SystemExit, match="killed"):
            cli(*COMMAND, "--jobs", 1, "--out", "killed")
    save_data(seed)
    monkeypatch.setattr("unalike.comparison.trials.fit_networks", lambda *_: sys.exit("trained again"))
    if should_resume:
        assert "Recommended" in cli(*COMMAND, "--jobs", 1, "--out", "killed")
    else:
        with pytest.raises(SystemExit, match="trained again"):
            cli(*COMMAND, *extra_options, "--jobs", 1, "--out", "killed")


@pytest.mark.usefixtures("short_training")
def test_diverged_runs_are_reported_without_aborting_job(cli, monkeypatch):
    save_data()
    monkeypatch.setitem(methods.CONTROLS, "activation-norm", ("norm_weight", (1e39,)))
    assert "3 runs diverged" in cli(*COMMAND, "--jobs", 1, "--out", "run")
    results = json.loads(Path("run/results.json").read_text())
    assert {trial["method"] for trial in results["trials"] if trial["diverged"]} == {"activation-norm"}
    assert results["recommended"] != "activation-norm"


@pytest.mark.usefixtures("short_training")
def test_editing_factory_dependency_invalidates_cached_runs(cli, monkeypatch):
    save_data()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_factory.py").write_text("from my_layers import stack\ndef build(i, o):\n    return stack(i, o)\n")

    def count_resumed_runs(activation):
        layers = f"nn.Linear(i, 4), nn.{activation}(), nn.Linear(4, o)"
        Path("my_layers.py").write_text(f"from torch import nn\ndef stack(i, o):\n    return nn.Sequential({layers})\n")
        for name in ("my_factory", "my_layers"):
            sys.modules.pop(name, None)
        finished_counts = []

        def interrupt_after_two_runs(finished_count, _):
            finished_counts.append(finished_count)
            if finished_count >= 2:
                sys.exit()

        with pytest.raises(SystemExit):
            unalike.compare("data.npz", model="my_factory:build", out="killed", progress=interrupt_after_two_runs)
        return finished_counts[0]

    assert [count_resumed_runs(activation) for activation in ("ReLU", "ReLU", "Tanh")] == [0, 2, 0]


@pytest.mark.usefixtures("short_training")
def test_inspect_preserves_cached_runs_of_interrupted_job(cli):
    save_data()
    unalike.compare("data.npz", methods="decov", seeds=1, out="serial")
    with pytest.raises(SystemExit):
        unalike.compare("data.npz", out="killed", progress=lambda finished_count, _: finished_count and sys.exit())
    initial_cached_count = count_cached_runs()
    cli("inspect", "serial", "data.npz", "--out", "killed")
    assert count_cached_runs() == initial_cached_count > 0
