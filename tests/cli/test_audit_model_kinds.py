"""Tests that `unalike audit` treats its files and options alike for every kind of trained model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import unalike
from unalike.comparison import protocol
from unalike.data.writing import serialize_output_table
from unalike.serialization.storage import serialize_predictor
from unalike.training.schedule import Schedule

CLASS_NAMES = np.array(["+ve", "-ve"])
FACTORY_NAME = f"{__name__}:build_linear_model"


def build_linear_model():
    return nn.Linear(3, 3)


def create_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count).round(3)
    texts = [" ".join(f"w{i}" for i in rng.integers(1, 20, rng.integers(5, 9))) for _ in range(row_count)]
    return pd.DataFrame(
        {
            "x": x,
            "site": rng.choice(["a", "b"], row_count),
            "text": texts,
            "label": CLASS_NAMES[1 * (x + rng.normal(size=row_count) > 0)],
            "guess": rng.choice(CLASS_NAMES, row_count),
        }
    )


def save_text_model(directory, bias=0.0, **config_options):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    options = {"id2label": dict(enumerate(CLASS_NAMES.tolist())), **sizes, **config_options}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, initializer_range=1.0, **options))
    nn.init.constant_(model.classifier.bias, bias)
    model.save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(20)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0").save_pretrained(directory)
    return model.eval()


def predict_texts(model, texts):
    token_ids = [torch.tensor([[int(word[1:]) for word in text.split()]]) for text in texts]
    return np.array([model(ids).logits.argmax().item() for ids in token_ids])


def write_files(directory, files):
    Path(directory).mkdir()
    for name, content in files.items():
        Path(directory, name).write_bytes(content)


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    create_table(100, 0).to_csv(directory / "train.csv", index=False)
    create_table(40, 1).to_csv(directory / "test.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(protocol, "create_default_schedule", lambda *_: Schedule(2, 32))
        options = {"test": directory / "test.csv", "methods": "decov", "seeds": 1, "out": directory / "compare"}
        unalike.compare(directory / "train.csv", **options)
    save_text_model(directory / "text")
    return directory


@pytest.fixture(params=["compare", "text", "predictions"])
def source_options(request, models_directory):
    return (
        ("--predictions", "guess") if request.param == "predictions" else ("--model", models_directory / request.param)
    )


@pytest.fixture
def run_audit(cli):
    def run_command(*arguments):
        cli("audit", *arguments, "--out", "audit", "--overwrite")
        return json.loads(Path("audit/results.json").read_text())

    return run_command


def test_sheet_is_read_from_both_workbooks_and_rejected_for_csv(run_audit, source_options):
    for file_name, row_count in (("first.xlsx", 20), ("second.xlsx", 24)):
        with pd.ExcelWriter(file_name) as writer:
            create_table(40, 2).to_excel(writer, sheet_name="raw", index=False)
            create_table(row_count, row_count).to_excel(writer, sheet_name="clean", index=False)
    errors = run_audit("first.xlsx", "--test", "second.xlsx", "--sheet", "Clean", *source_options)["overall_error"]
    assert (errors["train_rows"], errors["test_rows"]) == (20, 24)
    create_table(20, 2).to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit, match="not a workbook"):
        run_audit("rows.csv", "--sheet", "clean", *source_options)


def test_subjects_are_merged_inferred_and_ignored(run_audit, source_options):
    row_indices = np.arange(120)
    # Each family has two wards, and each ward has two families, so they form 6 connected components.
    table = create_table(120, 3).assign(family=row_indices // 10, ward=2 * (row_indices // 20) + row_indices % 2)
    table.to_csv("rows.csv", index=False)
    results = run_audit("rows.csv", "--column", "Family=subject", "--column", "ward=subject", *source_options)
    assert "count as 6 subjects" in " ".join(results["notes"])
    create_table(120, 3).assign(patient_id=row_indices % 8).to_csv("rows.csv", index=False)
    assert "count as 8 subjects" in " ".join(run_audit("rows.csv", *source_options)["notes"])
    results = run_audit("rows.csv", "--column", "patient_id=ignore", *source_options)
    assert "count as 8 subjects" not in " ".join(results["notes"])


def test_reordered_copy_of_training_file_is_rejected(run_audit, source_options):
    create_table(30, 4).to_csv("first.csv", index=False)
    create_table(30, 4)[::-1].to_csv("second.csv", index=False, sep=";")
    with pytest.raises(SystemExit, match="identical to the training rows"):
        run_audit("first.csv", "--test", "second.csv", *source_options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--runs 40", "--runs"),
        ("--draws 2 --jobs 1", "--draws or --jobs"),
        ("--task regression", "--task regression"),
        ("--task clasification", "clasification"),
        ("--data-dir .", "--data-dir"),
        ("--factory module:build", "--factory"),
        ("--weights rows.csv", "--weights"),
        ("--preprocessing imagenet", "--preprocessing"),
        ("--text-column missing", "--text-column|missing"),
        ("--column site=date", "site"),
        ("--column missing=subject", "missing"),
        ("--column label=subject", "target column"),
        ("--group missing", "missing"),
    ],
)
def test_option_without_effect_is_rejected(run_audit, source_options, arguments, message):
    create_table(20, 5).to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        run_audit("rows.csv", *source_options, *arguments.split())


def test_text_pairs_and_groups_stay_aligned_after_dropped_rows(run_audit):
    model = save_text_model("model")
    table = create_table(60, 6).assign(second=create_table(60, 7)["text"])
    table.loc[3, "text"], table.loc[8, "label"] = "", ""
    table.to_json("rows.jsonl", orient="records", lines=True)
    options = ("--model", "model", "--text-column", "text", "--text-column", "second", "--group", "site")
    results, table = run_audit("rows.jsonl", *options), table.drop([3, 8])
    predictions = predict_texts(model, table["text"] + " " + table["second"])
    assert 0 < predictions.mean() < 1
    expected = (table["label"] != CLASS_NAMES[predictions]).groupby([table["label"], table["site"]]).mean()
    assert {tuple(row["cell"]): row["test_error"] for row in results["cells"]["site"]} == pytest.approx(dict(expected))
    assert "'text' and 'second'" in " ".join(results["notes"])


@pytest.mark.parametrize(
    ("class_names", "labels", "expected_indices"),
    [
        (["no", "yes"], [0.0, 1.0], [0, 1]),
        (["no", "yes"], [1], [1]),
        (["no", "yes"], ["YES", "No"], [1, 0]),
        (["1", "2", "3"], [1.0, 2.0], [0, 1]),
        (["no", "yes"], [1, 2], None),
        (["no", "yes"], ["no", "y"], None),
    ],
)
def test_labels_are_class_names_or_output_indices(run_audit, class_names, labels, expected_indices):
    model, table = save_text_model("model", id2label=dict(enumerate(class_names))), create_table(31, 8)
    table.assign(label=np.resize(labels, 31)).to_csv("rows.csv", index=False)
    if expected_indices is None:
        with pytest.raises(SystemExit, match="not among the model's classes"):
            run_audit("rows.csv", "--model", "model")
        return
    expected = (predict_texts(model, table["text"]) != np.resize(expected_indices, 31)).mean()
    assert run_audit("rows.csv", "--model", "model")["overall_error"]["test_error"] == pytest.approx(expected)


def test_nan_outputs_are_rejected(run_audit, models_directory):
    table = create_table(20, 9)
    table.assign(scored=["NaN", *table["guess"][1:]]).to_csv("rows.csv", index=False)
    save_text_model("text", bias=torch.nan)
    for options in (("--model", "text"), ("--predictions", "scored")):
        with pytest.raises(SystemExit, match="NaN"):
            run_audit("rows.csv", *options)
    predictor = unalike.load(models_directory / "compare")
    predictor.network.register_forward_hook(lambda _module, _inputs, output: output * torch.nan)
    with pytest.raises(unalike.InputError, match="NaN"):
        unalike.audit(predictor, test=(table, table["label"]))


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_model_without_one_class_per_row_is_rejected(run_audit, problem_type):
    save_text_model("model", problem_type=problem_type)
    create_table(20, 9).to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit, match=r"regressor|multi-label"):
        run_audit("rows.csv", "--model", "model")


def test_training_rows_are_recognized_by_content(run_audit, models_directory):
    predictor = unalike.load(models_directory / "compare")
    write_files("shrunk", serialize_predictor(replace(predictor, is_shrunk=True)))
    create_table(100, 0)[::-1].to_excel("renamed.xlsx", index=False)
    create_table(100, 10).to_csv("train.csv", index=False)
    for arguments in (("renamed.xlsx",), ("train.csv", "--test", "renamed.xlsx")):
        with pytest.raises(SystemExit, match=r"was trained on train\.csv"):
            run_audit(*arguments, "--model", "shrunk")
    assert run_audit("train.csv", "--model", "shrunk")["overall_error"]["test_rows"] == 100


def test_copy_of_model_from_release_0_3_0_keeps_training_file_name(run_audit, models_directory):
    shutil.copytree(models_directory / "compare", "original")
    metadata = json.loads(Path("original/model.json").read_text())
    del metadata["training_data"]
    Path("original/model.json").write_text(json.dumps(metadata))
    write_files("copy", serialize_predictor(unalike.load("original")))
    with pytest.raises(SystemExit, match=r"was trained on train\.csv"):
        run_audit(models_directory / "train.csv", "--model", "copy")


def test_escaped_prediction_file_aligns_with_table_that_has_totals(run_audit):
    table = create_table(30, 11)[["site", "x", "label", "guess"]]
    Path("rows.csv").write_text(table.to_csv(index=False) + f",,,\nTotal,{table['x'].sum():.3f},,\n")
    content = serialize_output_table(pd.DataFrame({"prediction": table["guess"]}), Path("predictions.csv"))
    assert b"'+ve" in content
    Path("predictions.csv").write_bytes(content)
    errors = run_audit("rows.csv", "--predictions", "predictions.csv")["overall_error"]
    assert errors["test_error"] == pytest.approx((table["label"] != table["guess"]).mean())


def test_factory_with_weights_is_audited_on_both_splits_of_archive(run_audit, monkeypatch):
    model, x, y = build_linear_model(), torch.randn(50, 3), np.arange(50) % 3
    monkeypatch.setattr("unalike.loading.models.import_factory", lambda _: build_linear_model)
    safetensors.torch.save_model(model, "weights.safetensors")
    np.savez("rows.npz", x_train=x[:30].numpy(), y_train=y[:30], x_test=x[30:].numpy(), y_test=y[30:].astype(float))
    errors = run_audit("rows.npz", "--model", FACTORY_NAME, "--weights", "weights.safetensors")["overall_error"]
    is_error = model(x).argmax(1).numpy() != y
    assert (errors["train_error"], errors["test_error"]) == pytest.approx((is_error[:30].mean(), is_error[30:].mean()))


def test_timm_model_is_audited_on_split_image_directory(run_audit):
    import timm

    model = timm.create_model("test_resnet", num_classes=2).eval()
    nn.init.zeros_(model.fc.weight)
    model.fc.bias.data = torch.tensor([0.0, 1.0])
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    Path("model").mkdir()
    timm.models._hub.save_for_hf(model, "model", {"label_names": ["dog", "cat"]}, safe_serialization=True)
    rng = np.random.default_rng(0)
    for directory, image_count in (("train/dog", 2), ("train/cat", 6), ("test/dog", 3), ("test/cat", 2)):
        Path("images", directory).mkdir(parents=True)
        for index in range(image_count):
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(f"images/{directory}/{index}.png")
    errors = run_audit("images", "--model", "model")["overall_error"]
    assert (errors["train_error"], errors["test_error"]) == pytest.approx((2 / 8, 3 / 5))
    with pytest.raises(SystemExit, match="identical to the training rows"):
        run_audit("images/test", "--test", "images/test", "--model", "model")


def test_retraining_uses_requested_column_with_few_subjects(run_audit):
    create_table(60, 12).assign(ward=np.arange(60) % 3).to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit, match="at least 4 independent rows or subjects, got 3"):
        run_audit("rows.csv", "--model", "linear", "--column", "ward=subject", "--jobs", 1)
