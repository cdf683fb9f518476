import importlib
import sys

import numpy as np
import pytest
import torch

from unalike import InputError
from unalike.data.preprocessing import MatrixInputs
from unalike.models.architectures import Architecture
from unalike.training.schedule import Schedule
from unalike.training.supervised import compute_embeddings, compute_outputs, fit_networks
from unalike.training.supervised_run import Regularizers, SupervisedRun

PROJECT_FILES = {
    "user_net.py": """
import json, pathlib, random
from torch import nn
from user_parts.blocks import Block

def build(inputs, outputs):
    width = json.loads(pathlib.Path("config.json").read_text())["width"]
    model = nn.Sequential(nn.Linear(inputs, width), Block(), nn.Linear(width, outputs))
    model.run_name = random.random()
    return model
""",
    "user_parts/__init__.py": "",
    "user_parts/blocks.py": """
from torch import nn
from . import scales

class Block(nn.Module):
    def forward(self, x):
        if self.training:
            from user_noise import SIZE
            x = x + SIZE
        return x.relu() * scales.GAIN
""",
    "user_parts/scales.py": "GAIN = 1",
    "user_noise.py": "SIZE = 0",
    "unrelated.py": "",
    "config.json": '{"width": 4}',
}


@pytest.fixture
def fingerprint_files(tmp_path, monkeypatch):
    """Return a function that writes files and fingerprints their factory, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "user_parts").mkdir()

    def write_and_fingerprint(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        fingerprint = Architecture("user_net:build").compute_fingerprint((3,), 2)
        for name in [name for name in sys.modules if name.startswith("user_")]:
            del sys.modules[name]
        return fingerprint

    return write_and_fingerprint


@pytest.mark.parametrize(
    "modified_files",
    [
        {"user_parts/blocks.py": PROJECT_FILES["user_parts/blocks.py"].replace("relu", "tanh")},
        {"user_parts/scales.py": "GAIN = 2"},
        {"user_noise.py": "SIZE = 1"},
        {"config.json": '{"width": 5}'},
    ],
)
def test_factory_fingerprint_depends_on_imported_modules_and_config_files(fingerprint_files, modified_files):
    initial_fingerprint = fingerprint_files(PROJECT_FILES)
    assert fingerprint_files({"unrelated.py": "x = 1"}) == initial_fingerprint
    assert fingerprint_files(modified_files) != initial_fingerprint


def test_factory_file_that_shadows_imported_module_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "json.py").write_text("def loads(): ...")
    with pytest.raises(InputError, match="Rename the file"):
        Architecture(f"{tmp_path / 'json.py'}:loads").build((3,), 2)


@pytest.mark.parametrize(
    ("name", "width"), [("levit_128s", 384), ("deit_tiny_distilled_patch16_224", 192), ("dla34", 512)]
)
def test_timm_models_with_nonstandard_heads_train_and_reload(name, width):
    pytest.importorskip("timm")
    architecture, shape, row_indices = Architecture.from_name(name), (3, 64, 64), np.arange(4)
    model, reloaded_model = (architecture.build(shape, 3, pretrained=False) for _ in range(2))
    inputs, initial_weight = MatrixInputs(torch.rand(4, *shape).numpy()), next(model.parameters()).clone()
    regularizers = Regularizers(penalty="decov", strength=0.3)
    fit_networks(
        [
            SupervisedRun(
                model, row_indices, Schedule(1, 4), 0, inputs=inputs, targets=row_indices % 3, regularizers=regularizers
            )
        ]
    )
    assert not next(model.parameters()).equal(initial_weight)
    assert compute_embeddings(model, inputs, row_indices).shape == (4, width)
    reloaded_model.eval().load_state_dict(model.state_dict())
    torch.testing.assert_close(
        compute_outputs(reloaded_model, inputs, row_indices), compute_outputs(model, inputs, row_indices)
    )
