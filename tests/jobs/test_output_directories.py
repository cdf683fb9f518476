import errno
import json
import os
import shutil
import stat
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from unalike import InputError
from unalike.jobs.files import write_atomically
from unalike.jobs.journal import Journal
from unalike.jobs.output_directories import lock_output_directory


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(files, command="compare", directory="out"):
    with lock_output_directory(directory, command, overwrite=True) as output:
        output.publish(files, {"of": list(files.values())})


def read_directory(directory="out"):
    return {path.name: path.is_file() and path.read_text() for path in Path(directory).iterdir()}


def test_concurrent_jobs_get_separate_directories():
    publish({"model.json": "kept"}, directory="run-2")
    with (
        lock_output_directory(None, "compare", default_name="run") as first_output,
        lock_output_directory(None, "audit", default_name="run", overwrite=True) as second_output,
    ):
        assert (first_output.path.name, second_output.path.name) == ("run", "run-3")
        with (
            pytest.raises(InputError, match="Another unalike job"),
            lock_output_directory("run", "inspect", overwrite=True),
        ):
            pass
    assert os.listdir() == ["run-2"]


def test_overwriting_removes_only_the_same_commands_files():
    publish({"model.json": "model", "old.png": "old"})
    Path("out/mine.png").write_text("mine")
    publish({"model.json": "newer"})
    publish({"report.html": "layers"}, "inspect")
    assert set(read_directory()) == {"model.json", "mine.png", "report.html", "results.json"}


def test_replacing_a_user_file_requires_overwrite():
    Path("plot.png").write_text("mine")
    with pytest.raises(InputError, match=r"already holds plot\.png"), lock_output_directory(".", "reproduce") as output:
        output.publish({"plot.png": "ours"}, {})
    assert read_directory(".") == {"plot.png": "mine"}


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_interrupted_publish_preserves_the_previous_result(monkeypatch, function_name):
    publish({"model.json": "old", "report.html": "old", "old.png": "old"})
    initial_content, original_function = read_directory(), getattr(os, function_name)
    for failing_call_index in count():
        call_counter = count()

        def raise_disk_full(*arguments, failing_call_index=failing_call_index, call_counter=call_counter):
            if next(call_counter) == failing_call_index:
                shutil.copytree("out", f"killed-{failing_call_index}")  # This simulates a killed process.
                raise OSError(errno.ENOSPC, "No space left on device")
            return original_function(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, function_name, raise_disk_full)
            try:
                publish({"model.json": "new", "report.html": "new", "new.png": "new"})
                break
            except InputError:
                pass
        assert read_directory() == initial_content
        assert not {"old", "new"} <= set(read_directory(f"killed-{failing_call_index}").values())
        with lock_output_directory(f"killed-{failing_call_index}", "compare", overwrite=True):
            pass
        assert read_directory(f"killed-{failing_call_index}") == initial_content
    assert failing_call_index >= 5
    assert json.loads(read_directory()["results.json"])["of"] == ["new"] * 3


def test_publish_preserves_journals_of_other_jobs():
    def run_job(command, data, finish):
        finished_counts = []
        with lock_output_directory("out", command, overwrite=True) as output:
            journal = Journal(output, data, 1, lambda finished_count, _: finished_counts.append(finished_count), 1)
            journal.run_tasks(lambda *_: {"score": np.ones(1)}, [0], lambda _: None)
            if finish:
                output.publish({}, {})
        return finished_counts[0]

    assert run_job("compare", "first", finish=False) == 0
    assert run_job("compare", "second", finish=True) == run_job("audit", "third", finish=True) == 0
    assert run_job("compare", "first", finish=True) == 1
    assert list(read_directory()) == ["results.json"]


@pytest.mark.skipif(os.name == "nt", reason="needs file modes and links")
def test_file_modes_and_symlinks_are_preserved():
    publish({"model.json": "old"})
    Path("out/model.json").chmod(0o600)
    publish({"model.json": "new"})
    Path("link").symlink_to("out/model.json")
    write_atomically(Path("link"), "newest")
    assert read_directory()["model.json"] == "newest"
    assert stat.S_IMODE(Path("out/model.json").stat().st_mode) == 0o600


def test_failed_write_preserves_the_previous_file(monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(Path("file"), "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(Path("file"), "new")
    assert read_directory(".") == {"file": "old"}
