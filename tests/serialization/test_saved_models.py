"""End-to-end tests from a data file through `compare` to predictions and embeddings."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import timm
from PIL import Image

import unalike
from unalike.serialization.metadata import validate_metadata

pytestmark = [pytest.mark.usefixtures("short_training"), pytest.mark.filterwarnings("ignore:Missing cells")]
FAST_OPTIONS = ("--methods", "decov", "--seeds", 2, "--jobs", 1, "--out", "run")
FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


def create_table(row_count=240, seed=0):
    rng = np.random.default_rng(seed)
    town, size = rng.choice(["01", "Köln", "Oslo"], row_count), rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            "size": np.where(rng.random(row_count) < 0.05, np.nan, size),
            "town": town,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=row_count), "D"),
            "patient": [f"p{i // 6}" for i in range(row_count)],
            "big": size > 0,
            "price": 500 + 100 * (town == "Oslo") + rng.normal(size=row_count),
            "label": pd.Series(town).map({"01": "=1+1", "Köln": "<script>", "Oslo": "NA"}),
        }
    )


def read_results():
    return json.loads(Path("run/results.json").read_text())


def test_tabular_model_supports_predict_embed_and_inspect(cli):
    create_table().to_csv("train.csv", index=False)
    test_table = create_table(60, 1)
    test_table.to_parquet("test.parquet")
    output = cli(
        "compare",
        "train.csv",
        "--test",
        "test.parquet",
        "--group",
        "big",
        "--metric",
        "balanced-accuracy",
        *FAST_OPTIONS,
    )
    assert "excluded as identifiers (1): 'id'" in output
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "model.json",
        "model.safetensors",
        "report.html",
        "results.json",
    ]
    assert "<script>" not in Path("run/report.html").read_text()
    results = read_results()
    assert results["references"]["boosting"]["test_score"] == results["references"]["linear"]["test_score"] == 1
    assert list(results["gaps"]["group big"]["table"]) == ["False", "True"]

    model = unalike.load("run")
    predictions = model.predict(test_table)
    recalls = (test_table["label"] == predictions).groupby(test_table["label"]).mean()
    assert recalls.mean() > 0.9

    test_table[test_table.columns[-2::-1]].rename(columns=str.upper).to_excel("new.xlsx", index=False)
    for name in ("out.csv", "out.xlsx", "out.parquet"):
        cli("predict", "run", "new.xlsx", "--out", name, "--proba")
    output_table = pd.read_parquet("out.parquet")
    assert output_table["prediction"].tolist() == predictions.tolist()
    assert np.allclose(output_table.iloc[:, 1:], model.predict_proba("test.parquet"))
    assert set(pd.read_csv("out.csv", keep_default_na=False)["prediction"]) == {"'=1+1", "<script>", "NA"}
    cells = openpyxl.load_workbook("out.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(name, "s") for name in predictions]

    cli("embed", "run", "new.xlsx", "--out", "features.npy")
    assert np.allclose(np.load("features.npy"), model.embed(test_table), atol=1e-5)
    assert np.isfinite(model.predict_proba(test_table.assign(town="Lima", size=np.nan, day=None))).all(axis=None)
    with pytest.raises(SystemExit, match="already exists"):
        cli("predict", "run", "new.xlsx", "--out", "out.csv")
    with pytest.raises(unalike.InputError, match=r"no column .* 'town'"):
        model.predict(test_table.drop(columns="town"))

    cli("inspect", "run", "train.csv", "--out", "inspection")
    assert json.loads(Path("inspection/results.json").read_text())["models"]["run"]["body.3"]["ldm"] > 0


def test_regression_supports_temporal_split_and_transfer_evaluation(cli):
    create_table(1200).to_csv("data.tsv.gz", sep="\t", index=False)
    output = cli(
        "compare",
        "data.tsv.gz",
        "--target",
        "price",
        "--split-by",
        "day",
        "--reuse",
        "label",
        "--group",
        "town",
        *FAST_OPTIONS,
    )
    results = read_results()
    assert "Task: regression" in output
    assert "Reuse on label, by nearest neighbour" in output
    assert (results["metric"], "label-smoothing" in results["methods"]) == ("r2", False)
    assert not {"day", "label"} & set(results["data"]["columns"])
    assert min(results["reuse"]["measures"]["probe"]["methods"]["decov"]["test_scores"]) > 0.9
    assert results["reuse"]["measures"]["neighbour"]["methods"]["plain, whitened"]["role"] == "control"
    assert results["gaps"]["group town"]["table"]["Oslo"]["test_error"] < 15
    assert np.abs(unalike.load("run").predict("data.tsv.gz") - create_table(1200)["price"]).mean() < 10


def test_custom_factory_is_imported_only_when_passed_explicitly(cli, monkeypatch):
    Path("custom_models.py").write_text(
        "from torch import nn\n\ndef build(inputs, outputs):\n"
        "    return nn.Sequential(nn.Linear(inputs, 7), nn.Tanh(), nn.Linear(7, outputs))\n"
    )
    create_table().to_csv("data.csv", index=False)
    monkeypatch.setattr(sys, "path", sys.path[:])
    cli("compare", "data.csv", "--test", "data.csv", "--model", "custom_models:build", *FAST_OPTIONS)
    del sys.modules["custom_models"]
    with pytest.raises(SystemExit, match="--model"):
        cli("predict", "run", "data.csv", "--out", "out.csv")
    assert "custom_models" not in sys.modules
    cli("embed", "run", "data.csv", "--out", "out.csv", "--model", "custom_models:build")
    assert pd.read_csv("out.csv").shape == (240, 7)
    assert unalike.load("run", sys.modules.pop("custom_models").build).embed("data.csv").shape == (240, 7)


@pytest.mark.parametrize("model_options", [(), ("--model", "timm/test_resnet"), ("--model", "test_resnet", "--frozen")])
def test_image_model_supports_predict_and_inspect(cli, monkeypatch, model_options):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create_model(name, **options))
    rng = np.random.default_rng(0)
    for split_name, image_count in (("train", 12), ("test", 4)):
        for brightness, name in enumerate(["dark", "light"]):
            Path("images", split_name, name).mkdir(parents=True)
            for i in range(image_count):
                pixels = rng.integers(100, size=(20 + i, 25, 3)) + 150 * brightness
                Image.fromarray(pixels.astype(np.uint8)).save(f"images/{split_name}/{name}/{i}.png")
    cli("compare", "images", "--image-size", 16, "--reuse", "images", *model_options, *FAST_OPTIONS)
    cli("predict", "run", "images/test", "--out", "out.csv")
    output_table, results = pd.read_csv("out.csv"), read_results()
    is_correct = [Path(file).parent.name == name for name, file in output_table.to_numpy()]
    assert len(is_correct) == 8
    assert output_table["prediction"].tolist() == unalike.load("run").predict("images/test").tolist()
    assert results["reuse"]["measures"]["neighbour"]["methods"]["plain"]["test_scores"] == [1, 1]
    cli("inspect", "run", "images/train", "--beside", "test_resnet", "--out", "inspection")
    assert "layer4" in json.loads(Path("inspection/results.json").read_text())["models"]["test_resnet"]


def test_audit_command_reports_groups_and_classes(cli):
    create_table().to_csv("data.csv", index=False)
    output = cli(
        "audit", "data.csv", "--target", "big", "--group", "label,town", "--model", "linear", "--runs", 4, "--jobs", 1
    )
    results = json.loads(Path("unalike-audit/results.json").read_text())
    assert list(results["groups"]["label"]) == ["<script>", "=1+1", "NA"]
    assert list(results["curves"]["class"]) == ["20"]  # The largest size is half of the 40 patients.
    assert "only 4 runs" in output
    assert "<script>" not in Path("unalike-audit/report.html").read_text()
    cli("audit", "iris", "--penalty", "decov", "--runs", 2, "--sizes", 30, "--jobs", 1)
    assert json.loads(Path("unalike-audit-2/results.json").read_text())["classes"]["setosa"]["gap"] < 0.2


def test_format_1_model_returns_the_recorded_predictions():
    expected = pd.read_csv(FORMAT_1_DIRECTORY / "expected.csv", keep_default_na=False)
    model = unalike.load(FORMAT_1_DIRECTORY)
    assert model.predict(FORMAT_1_DIRECTORY / "rows.csv").tolist() == expected["prediction"].tolist()
    assert np.allclose(model.predict_proba(FORMAT_1_DIRECTORY / "rows.csv"), expected.iloc[:, 1:], atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": 3}, "newer unalike"),
        ({"weights_sha256": ""}, "corrupted"),
        ({"architecture": "os:getcwd"}, "imports nothing"),
        ({"classes": ["a"]}, "Cannot load"),
    ],
)
def test_modified_metadata_is_rejected(overrides, message, tmp_path):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "model")
    (tmp_path / "model/model.json").write_text(
        json.dumps(json.loads((FORMAT_1_DIRECTORY / "model.json").read_text()) | overrides)
    )
    with pytest.raises(unalike.InputError, match=message):
        unalike.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format"], True, "format is invalid: Expected `int`, got `bool`"),
        (["target_scale", 1], float("nan"), r"target_scale\[1\] is invalid: Expected a finite `float`"),
        (["preprocessing", "columns", 0, "scale"], float("inf"), r"preprocessing\.columns\[0\]\.scale is invalid"),
        (["preprocessing", "columns", 0, "centre"], "0", r"preprocessing\.columns\[0\]\.centre is invalid"),
        (["preprocessing", "columns", 0, "spread"], 0, r"preprocessing\.columns\[0\]\.spread must be positive"),
        (["columns", 0, "kind"], "text", r"columns\[0\]\.kind is invalid"),
        (["columns", 0, "extra"], 1, r"columns\[0\] is invalid: .* unknown field `extra`"),
    ],
)
def test_schema_error_names_the_invalid_field(path, value, message):
    container = metadata = json.loads((FORMAT_1_DIRECTORY / "model.json").read_text())
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    with pytest.raises(ValueError, match=message):
        validate_metadata(metadata)
