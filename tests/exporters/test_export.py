"""Exported files keep every output, accept the sizes that the model accepts, and are never silently wrong."""

import zipfile
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import unalike
from unalike.batching.batch import Batch
from unalike.errors import InputError
from unalike.exporters.api import export_network
from unalike.exporters.dimensions import find_dynamic_dimensions
from unalike.exporters.programs import KeywordModel
from unalike.exporters.result import ExportResult
from unalike.exporters.verification import ReferenceModel, format_error
from unalike.serialization.signatures import infer_input_signature


class FunctionModel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x, **other_inputs):
        return self.function(self.linear(x), **other_inputs)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def export_model(model, path, **inputs):
    return export_network(model, infer_input_signature(Batch((), inputs)), path)


def run_file(path, **inputs):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(**inputs)
    session = onnxruntime.InferenceSession(path)
    arrays = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.from_numpy(array) for output, array in zip(session.get_outputs(), arrays, strict=True)}


def find_dynamic_axes(model, **inputs):
    signature = infer_input_signature(Batch((), inputs))
    reference = ReferenceModel(KeywordModel(model, signature))
    return {dimension.axes for dimension in find_dynamic_dimensions(signature, reference.accepts_shapes)}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_file_keeps_every_output_and_contains_no_local_path(suffix, tmp_path):
    def compute_outputs(hidden):
        heads = {"first": {"logits": hidden.tanh()}, "second": {"logits": hidden[:, :2]}}
        return heads | {"label": hidden.argmax(1), "mask": hidden > 0, "x": -hidden, "linear": hidden.exp()}

    model, x = FunctionModel(compute_outputs), torch.randn(7, 4)
    result = export_model(model, tmp_path / f"model{suffix}", x=x)
    expected = compute_outputs(model.linear(x))
    expected |= {f"{name}.logits": expected.pop(name)["logits"] for name in ("first", "second")}
    expected["x_output"] = expected.pop("x")
    assert set(result.outputs) == set(expected)
    torch.testing.assert_close(run_file(result.path, x=x), expected)
    content = result.path.read_bytes()
    if suffix == ".pt2":
        with zipfile.ZipFile(result.path) as archive:
            content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    for path in (tmp_path, *(Path(file).parent for file in (torch.__file__, unalike.__file__, __file__))):
        assert bytes(path) not in content


def test_probing_does_not_confuse_axes_of_equal_size():
    convolution = nn.Conv2d(8, 2, 3)
    assert find_dynamic_axes(convolution, input=torch.randn(8, 8, 8, 8)) == {((0, 0),), ((0, 2),), ((0, 3),)}
    classifier = nn.Sequential(convolution, nn.Flatten(), nn.Linear(72, 2))
    assert find_dynamic_axes(classifier, input=torch.randn(8, 8, 8, 8)) == {((0, 0),)}


def test_mask_varies_with_its_sequence_although_the_model_slices_it():
    model = FunctionModel(lambda hidden, mask: hidden * mask[:, : hidden.shape[1], None])
    axes = find_dynamic_axes(model, x=torch.randn(5, 6, 4), mask=torch.ones(5, 6))
    assert axes == {((0, 0), (1, 0)), ((0, 1), (1, 1))}


@pytest.mark.parametrize("query_count", [6, 9])
def test_two_towers_have_independent_sample_counts(query_count, tmp_path):
    model = FunctionModel(lambda hidden, queries: hidden @ queries.T)
    result = export_model(model, tmp_path / "model.pt2", x=torch.randn(6, 4), queries=torch.randn(query_count, 4))
    assert result.shapes["x"][0] != result.shapes["queries"][0]
    inputs = {"queries": torch.randn(1, 4), "x": torch.randn(20, 4)}
    torch.testing.assert_close(run_file(result.path, **inputs)["output"], model(**inputs))


def test_recurrent_model_has_a_dynamic_length(tmp_path):
    model = nn.LSTM(4, 3, batch_first=True)
    result, x = export_model(model, tmp_path / "model.onnx", input=torch.randn(5, 6, 4)), torch.randn(2, 50, 4)
    torch.testing.assert_close(run_file(result.path, input=x)["output_0"], model(x)[0])


def test_onnx_file_rejects_lengths_beyond_a_branch(tmp_path):
    model = FunctionModel(lambda hidden: 2 * hidden if hidden.shape[1] > 5000 else hidden)
    result, x = export_model(model, tmp_path / "model.onnx", x=torch.randn(5, 12, 4)), torch.randn(1, 5001, 4)
    assert "requires size <= 5000" in str(result)
    torch.testing.assert_close(run_file(result.path, x=x[:, :5000])["output"], model(x[:, :5000]))
    with pytest.raises(Exception, match="x_exceeds_max_size"):
        run_file(result.path, x=x)


@pytest.mark.parametrize(
    "takes_branch",
    [lambda shape: shape[1] % 17 == 0, lambda shape: shape[1] == 1, lambda shape: shape[0] * shape[1] > 10**5],
    ids=["multiple", "one", "product"],
)
def test_onnx_file_fixes_a_length_on_which_the_model_branches(takes_branch, tmp_path):
    # The branch changes only the output that is a million times smaller.
    model = FunctionModel(lambda hidden: (1e6 * hidden, 2 * hidden if takes_branch(hidden.shape) else hidden.clone()))
    result = export_model(model, tmp_path / "model.onnx", x=torch.randn(5, 12, 4))
    assert "fixes axis 1 of x at 12" in str(result)
    assert onnxruntime.InferenceSession(result.path).get_inputs()[0].shape[1:] == [12, 4]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda hidden: hidden / len(hidden), "only valid for some batch sizes"),
        (lambda hidden: hidden + torch.randn_like(hidden), "outputs differ"),
        (lambda hidden: hidden if hidden.sum() > 0 else -hidden, "torch cannot export.*data-dependent"),
    ],
    ids=["constant-batch-size", "randomness", "data-dependent-branch"],
)
def test_invalid_graph_is_not_written(function, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(FunctionModel(function), tmp_path / "model.pt2", x=torch.randn(5, 4))
    assert not (tmp_path / "model.pt2").exists()


@pytest.mark.parametrize(("suffix", "file_dtype"), [(".onnx", torch.float32), (".pt2", torch.bfloat16)])
def test_half_precision_model_with_a_signature_from_0_3_0(suffix, file_dtype, tmp_path):
    entry = {"name": "input", "dtype": "bfloat16", "shape": [8, 5, 4], "vary": [0], "limit": None}
    model, x = nn.Linear(4, 3).bfloat16(), torch.randn(2, 9, 4).bfloat16()
    expected = model(x).to(file_dtype)
    result = export_network(model, [entry | {"place": 0, "in_mapping": False}], tmp_path / f"model{suffix}")
    torch.testing.assert_close(run_file(result.path, input=x.to(file_dtype))["output"], expected, atol=0.02, rtol=0)


def test_error_message_includes_every_line_and_cause_without_ansi_codes():
    error = RuntimeError("Failed at \x1b[96mstep 2/3\x1b[0m.\nSee below.")
    error.__cause__ = NotImplementedError("No ONNX function for aten.histc.")
    assert format_error(error) == "Failed at step 2/3. See below. Cause: No ONNX function for aten.histc."


def test_summary_reports_a_slowdown_only_beyond_the_timing_noise():
    fields = {"timed_inputs": "x (3, 4)", "shapes": {"x": ("batch", 4)}, "verified_shape_count": 5, "notes": []}
    result = ExportResult(
        Path("model.onnx"), ["x"], ["y"], 0.0, (1.0, 2.0), latency_quartiles=((0.9, 1.1), (1.9, 2.1)), **fields
    )
    assert "slower than PyTorch on this CPU, and takes 2.0 times as long" in str(result)
    assert "slower" not in str(replace(result, latency_quartiles=((0.9, 1.9), (1.1, 2.1))))
