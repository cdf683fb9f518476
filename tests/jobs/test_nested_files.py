"""Transactions over files in subdirectories."""

import json
from pathlib import Path

import pytest

from unalike import InputError
from unalike.jobs.output_directories import lock_output_directory


def publish_files(directory, files, inputs=()):
    with lock_output_directory(directory, "shrink", overwrite=True, inputs=inputs) as output_directory:
        output_directory.publish(files, {})


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("failing_call_index", range(7))
def test_failed_rename_restores_the_previous_tree(failing_call_index, tmp_path, monkeypatch):
    publish_files(tmp_path, {"a/b/old": "1", "a/common": "2"})
    expected_tree, replace_path, calls = read_tree(tmp_path), Path.replace, []

    def replace_or_fail(path, target):
        calls.append(path)
        if len(calls) == failing_call_index + 1:
            raise OSError("injected failure")
        return replace_path(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(InputError, match="injected failure"):
        publish_files(tmp_path, {"c/new": "3", "a/common": "4"})
    assert read_tree(tmp_path) == expected_tree


def test_previous_result_cannot_name_files_outside_its_directory(tmp_path):
    (outside_path := tmp_path / "outside").write_text("1")
    publish_files(tmp_path / "output", {})
    results = {"command": "shrink", "files": ["../outside", str(outside_path)]}
    (tmp_path / "output" / "results.json").write_text(json.dumps(results))
    publish_files(tmp_path / "output", {})
    assert outside_path.read_text() == "1"


def test_input_inside_the_output_directory_is_not_replaced(tmp_path):
    (data_path := tmp_path / "vocab.txt").write_text("data")
    publish_files(tmp_path, {"other.txt": "1"}, [data_path])
    with pytest.raises(InputError, match="would overwrite the input"):
        publish_files(tmp_path, {"vocab.txt": "1"}, [data_path])
    assert data_path.read_text() == "data"
