import importlib
import sys
import threading

import pytest
import torch

from unalike.jobs.fingerprints import compute_fingerprint

PROJECT_FILES = {
    "entry.py": """
import torch
import knobs
from parts.blocks import Block

@torch.no_grad()
def build():
    from parts import late
    return [Block(knobs.WIDTH) for _ in range(late.DEPTH)]

def unrelated():
    return 1
""",
    "knobs.py": "WIDTH = 2",
    "parts/__init__.py": "",
    "parts/late.py": "from .deeper import DEPTH",
    "parts/deeper.py": "DEPTH = 3",
    "parts/blocks.py": """
import functools, torch

@functools.cache
def gain():
    return 4

class Block(torch.nn.Linear):
    @property
    def shift(self):
        return 5

    @staticmethod
    def act(x):
        return x.relu()

    def forward(self, x):
        return gain() * self.act(x) + self.shift
""",
}


@pytest.fixture
def import_project(tmp_path, monkeypatch):
    """Return a function that writes the project with one text replacement and reimports it."""

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("entry", "knobs", "parts")]:
            del sys.modules[name]

    def load_project(old_text="", new_text=""):
        (tmp_path / "parts").mkdir(exist_ok=True)
        for name, text in PROJECT_FILES.items():
            (tmp_path / name).write_text(text.replace(old_text, new_text))
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("entry")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load_project
    unload_modules()


@pytest.mark.parametrize("edit", [("= 2", "= 7"), ("= 3", "= 7"), ("n 4", "n 7"), ("n 5", "n 7"), ("relu", "tanh")])
def test_editing_a_referenced_definition_changes_the_fingerprint(import_project, edit):
    assert compute_fingerprint(import_project().build) != compute_fingerprint(import_project(*edit).build)


def test_unrelated_edit_changes_only_the_module_fingerprint(import_project):
    assert compute_fingerprint(import_project().build) == compute_fingerprint(
        import_project("return 1", "return 7").build
    )
    assert compute_fingerprint(import_project()) != compute_fingerprint(import_project("return 1", "return 7"))


def test_reassigning_a_module_attribute_changes_the_fingerprint(import_project):
    entry = import_project()
    initial_fingerprint = compute_fingerprint(entry.build)
    entry.knobs.WIDTH = 7
    assert compute_fingerprint(entry.build) != initial_fingerprint


def test_network_fingerprint_depends_on_weights_and_layers():
    def fingerprint_network(seed, activation):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2).bfloat16(), torch.nn.BatchNorm1d(2), activation())
        model.lock = threading.Lock()
        return compute_fingerprint(model)

    assert fingerprint_network(0, torch.nn.ReLU) == fingerprint_network(0, torch.nn.ReLU)
    assert (
        len(
            {
                fingerprint_network(0, torch.nn.ReLU),
                fingerprint_network(1, torch.nn.ReLU),
                fingerprint_network(0, torch.nn.Tanh),
            }
        )
        == 3
    )
