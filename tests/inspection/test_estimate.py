"""The pruning estimate of `inspect`, and the `unalike inspect` command."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import unalike
from unalike.batching.iteration import iter_batches
from unalike.inspection import api


def create_mlp_with_duplicate_units():
    """Return an MLP with 32 independent hidden units and one exact duplicate of each."""
    model = nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 48))
    nn.init.orthogonal_(model[0].weight)
    for parameter in model[0].parameters():
        parameter.data[32:] = parameter.data[:32]
    model[2].weight.data = torch.linalg.qr(torch.randn(48, 32)).Q.repeat(1, 2)
    return model


def test_estimate_is_printed_first_and_matches_shrink():
    model, x = create_mlp_with_duplicate_units(), torch.randn(600, 48)
    inspection = unalike.inspect(model, x)
    assert inspection.removable == pytest.approx(0.5, abs=0.02)
    assert inspection.table["removable"].dropna().to_dict() == {"1": 0.5}
    assert str(inspection).splitlines()[:2] == [
        "About 50% of this model's FLOPs are redundant on this data. The prunable units are in '1' (50% of its units).",
        "To prune them: unalike.shrink(model, data)",
    ]
    assert unalike.shrink(model, x, distill=False).model[0].out_features == 32


def test_removable_is_none_if_the_estimate_is_disabled_or_impossible():
    model, x = create_mlp_with_duplicate_units(), torch.randn(600, 48)
    for inspection in (
        unalike.inspect(model, x, estimate=False),
        undersampled_inspection := unalike.inspect(model, x[:20]),
    ):
        assert inspection.removable is None
        assert "removable" not in inspection.table
    assert undersampled_inspection.summary()[0].startswith(
        "There is no estimate of the redundant FLOPs. shrink needs at least"
    )


def test_uncopyable_model_is_measured_without_an_estimate():
    model = create_mlp_with_duplicate_units()
    model.lock = threading.Lock()
    inspection = unalike.inspect(model, torch.randn(100, 48))
    assert inspection.summary()[0].startswith("There is no estimate")
    assert inspection.table.loc["1", "duplicate_units"] == 32


def test_calibration_sample_is_bounded_and_independent_of_batch_size(monkeypatch):
    monkeypatch.setattr(api, "MAX_CALIBRATION_SAMPLE_COUNT", 100)
    x = torch.arange(1000.0)[:, None]
    samples = []
    for batch_size in (1, 37, 1000):
        sampler = api.create_calibration_sampler(nn.Linear(1000, 1000))
        assert sum(batch.size for batch in sampler.fill_from(iter_batches(x, nn.Linear(1, 1), batch_size))) == 1000
        samples.append(torch.cat([batch.args[0] for batch in sampler.get_batches()]))
    assert all(torch.equal(sample, samples[0]) for sample in samples)
    assert len(samples[0]) == 100
    assert 400 < samples[0].mean() < 600


def test_command_inspects_embedding_files_with_optional_labels(cli):
    y = np.arange(200) % 2
    embeddings = np.random.default_rng(0).normal(size=(200, 32)) + 9 * y[:, None]
    np.save("emb.npy", embeddings)
    np.save("y.npy", y)
    np.savez("both.npz", embeddings=embeddings, labels=y)
    assert "This is a problem" in cli("inspect", "emb.npy")
    for arguments in (["emb.npy", "y.npy"], ["emb.npy", "--target", "y.npy"], ["both.npz"]):
        assert "This is expected" in cli("inspect", *arguments, "--overwrite")


def test_command_compares_two_checkpoints(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("two_nets.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 48))"
    )
    model = create_mlp_with_duplicate_units()
    safetensors.torch.save_model(model, "a.safetensors")
    model[0].reset_parameters()
    safetensors.torch.save_model(model, "b.safetensors")
    np.save("my rows.npy", torch.randn(400, 48).numpy())
    factory_name = "two_nets:build"
    output = cli(
        "inspect",
        factory_name,
        "my rows.npy",
        "--weights",
        "a.safetensors",
        "--beside",
        factory_name,
        "--beside-weights",
        "b.safetensors",
    )
    assert "To prune them: unalike shrink two_nets:build 'my rows.npy' --weights a.safetensors" in output
    assert "b.safetensors has fewer duplicate units than a.safetensors" in output
    results = json.loads(Path("unalike-inspection/results.json").read_text())
    assert results["summaries"]["a.safetensors"]["removable"] == pytest.approx(0.5, abs=0.02)
    html = Path("unalike-inspection/report.html").read_text()
    section_markers = ["About 50%", "Duplicate units", "Redundancy by layer", "<h2>Layers", "<details>", "theta sq"]
    assert sorted(section_markers, key=html.index) == section_markers


def test_save_writes_the_same_results_as_the_command(cli):
    np.save("embeddings.npy", embeddings := np.random.default_rng(0).normal(size=(50, 4)))
    cli("inspect", "embeddings.npy", "--out", "command")
    unalike.SideBySide({"embeddings.npy": unalike.inspect(embeddings)}).save("python")
    assert Path("python/results.json").read_text() == Path("command/results.json").read_text()
