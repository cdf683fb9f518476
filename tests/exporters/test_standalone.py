"""Inference without unalike: exported files, and the formulas in docs/guides/saved_models.md."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from scipy.special import softmax

import unalike
from tests.data.helpers import load_data
from unalike.data import preprocessing
from unalike.data.arrays import infer_array_schema
from unalike.inference.predictor import Backbone, Predictor
from unalike.inference.standalone import StandaloneModel
from unalike.models.architectures import Architecture
from unalike.serialization.storage import serialize_predictor

pytestmark = pytest.mark.filterwarnings("ignore:Missing cells|Cells with a value")

ONNX_RUNTIME_SCRIPT = """
import json, sys
sys.modules["unalike"] = sys.modules["torch"] = None
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
np.save("outputs.npy", session.run(None, dict(np.load("inputs.npz")))[0])
print(session.get_modelmeta().custom_metadata_map["legend"])
"""


def create_table(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "town": rng.choice(["Oslo", "Bern", "Rome", "Lima"][: 3 + seed], row_count),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**7, size=row_count), "s"),
            "income": rng.standard_cauchy(row_count) * 1e4,
            "reading": 1e9 + rng.normal(size=row_count),  # float32 cannot resolve this noise.
            "member": rng.choice(["gold", "plain"], row_count),
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(10**4, size=row_count), "D"),
            "dose": np.where(rng.random(row_count) < 0.2, "unknown", rng.random(row_count).round(4).astype(str)),
        }
    )
    nullable_columns = list(frame) if seed else ["town", "seen", "income"]
    frame[nullable_columns] = frame[nullable_columns].mask(rng.random((row_count, len(nullable_columns))) < 0.1)
    return frame.assign(label=rng.choice([*"abc"], row_count))


def create_untrained_predictor(frame, **options):
    data, mlp = load_data(frame), Architecture("mlp")
    preprocessing_config = preprocessing.fit_preprocessing(data.features, data.columns, np.arange(len(data)))
    network = mlp.build(preprocessing.get_input_shape(preprocessing_config), len(data.classes) or 1).eval()
    network.head.weight.data *= 30  # This makes the predictions as confident as a trained model's.
    return Predictor(mlp, network, data.columns, preprocessing_config, data.classes, **options)


def save_predictor(model, directory):
    for name, content in serialize_predictor(model).items():
        (directory / name).write_bytes(content)


def parse_column(frame, name):
    """Return the column `name` as the guide specifies it: numbers, days since 1970 or case-folded text."""
    if name.endswith("\twords"):
        return frame["dose"].where(frame["dose"] == "unknown")
    if name in ("seen", "born"):
        return (frame[name] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return frame[name].str.casefold() if name in ("town", "member") else pd.to_numeric(frame[name], errors="coerce")


def build_exported_inputs(legend, frame):
    numbers = [parse_column(frame, name) for name in legend["numbers"]]
    codes = [
        np.where(parse_column(frame, name).isna(), -2, pd.Index(categories).get_indexer(parse_column(frame, name)))
        for name, categories in legend["categories"].items()
    ]
    return {name: np.stack(arrays, 1) for name, arrays in {"numbers": numbers, "categories": codes}.items() if arrays}


def test_documented_formulas_reproduce_the_predictions(tmp_path):
    save_predictor(create_untrained_predictor(create_table(200, 0)), tmp_path)
    frame, values = create_table(500, 1), []
    for entry in json.loads((tmp_path / "model.json").read_text())["preprocessing"]["columns"]:
        x = parse_column(frame, entry["name"])
        if "categories" in entry:
            values += [x == category for category in entry["categories"]]
        else:
            column_features = [
                (np.arcsinh((x - entry["centre"]) / (3 * entry["spread"])) - entry["mean"]) * entry["scale"]
            ]
            for days in entry.get("cycles", []):
                column_features += [np.sin(2 * np.pi * x / days), np.cos(2 * np.pi * x / days)]
            values += [value.fillna(0) for value in column_features]
        if entry["missing"]:
            values.append(x.isna())
    x, weights = np.array(values, float).T, safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for layer in ("body.0", "body.2", "head"):
        output = x @ weights[f"network.{layer}.weight"].T + weights[f"network.{layer}.bias"]
        x = output.clip(0)
    np.testing.assert_allclose(softmax(output, 1), unalike.load(tmp_path).predict_proba(frame), atol=1e-5, rtol=0)


def test_onnx_export_reproduces_the_predictions_without_unalike(tmp_path, cli):
    model, frame = create_untrained_predictor(create_table(200, 0)), create_table(500, 1)
    save_predictor(model, tmp_path)
    cli("export", tmp_path, "--out", "model.onnx")
    legend = StandaloneModel(model).legend
    np.savez("inputs.npz", **build_exported_inputs(legend, frame))
    output = subprocess.run([sys.executable, "-c", ONNX_RUNTIME_SCRIPT], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(output) == legend
    np.testing.assert_allclose(np.load("outputs.npy"), model.predict_proba(frame), atol=1e-5, rtol=0)


@pytest.mark.parametrize("columns", [["income", "reading"], ["town", "member"]])
def test_pt2_export_of_regression_with_one_column_kind_matches_predict(columns, tmp_path):
    model = create_untrained_predictor(
        create_table(200, 0)[columns].assign(label=np.arange(200) ** 0.5), target_scale=(5000.0, 100.0)
    )
    save_predictor(model, tmp_path)
    unalike.export(tmp_path, tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2", extra_files=(extra_files := {"legend": ""})).module()
    for frame in (create_table(50, 1), create_table(1, 1)):
        arrays = build_exported_inputs(json.loads(extra_files["legend"]), frame)
        actual = program(**{name: torch.tensor(array) for name, array in arrays.items()})["prediction"]
        np.testing.assert_allclose(actual.detach(), model.predict(frame), atol=100 * 1e-5, rtol=0)


@pytest.mark.parametrize("has_backbone", [False, True])
def test_standalone_image_model_matches_predict_proba(has_backbone):
    pixels = np.random.default_rng(0).integers(256, size=(20, 3, 8, 8), dtype=np.uint8)
    preprocessing_config, cnn, row_indices = (
        preprocessing.fit_preprocessing(pixels, [], np.arange(20)),
        Architecture("cnn"),
        np.arange(20),
    )
    model = Predictor(cnn, cnn.build(preprocessing_config["shape"], 3).eval(), [], preprocessing_config, [*"abc"])
    if has_backbone:
        features = (backbone := Backbone(model.network, preprocessing_config))(pixels)
        feature_preprocessing_config, mlp = (
            preprocessing.fit_preprocessing(features, infer_array_schema(features), row_indices),
            Architecture("mlp"),
        )
        model = Predictor(mlp, mlp.build([3], 2).eval(), [], feature_preprocessing_config, [*"ab"], backbone=backbone)
    actual = StandaloneModel(model)(images=torch.tensor(pixels).float())["probabilities"]
    np.testing.assert_allclose(actual.detach(), model.predict_proba(pixels), atol=1e-5, rtol=0)
